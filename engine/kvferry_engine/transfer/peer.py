"""A reader's link to one holder: a connection for leases, and the holder's place in the NIXL agent.

A read that times out may still write to its target. That room stays quarantined until NIXL says that the read is done
or the holder is gone, and until then no other read goes to that holder, so each can tie up one batch at most.
"""

from __future__ import annotations

import asyncio
from contextlib import suppress
from itertools import count
from typing import NoReturn, TypeVar

from kvferry_engine.cache.pool import Page
from kvferry_engine.tiers.slab import Slab
from kvferry_engine.transfer.agent import Agent, Blocks
from kvferry_engine.transfer.errors import FetchError
from kvferry_protocol.messages import (
    Announce,
    Describe,
    FromWorker,
    Grant,
    Lease,
    Release,
    Released,
    SlabAddress,
    Source,
)
from kvferry_protocol.wire import Connection, WireError, connect

WAIT_SECONDS = 5.0  # for any one answer, read or slab room
SILENCE_SECONDS = 30.0  # a holder sends its status every second, and one that was cut off never says that it has gone

Answer = TypeVar("Answer", Grant, Released)


class Peer:
    def __init__(self, source: Source, agent: Agent, slab: Slab) -> None:
        self._source, self._agent, self._slab = source, agent, slab
        self._connection: Connection[FromWorker]
        self._address: SlabAddress
        self._opened = asyncio.Event()
        self._failure: FetchError | None = None
        self._answers: dict[int, asyncio.Queue[Grant | Released | None]] = {}
        self._ids = count()
        self._reading = asyncio.Lock()
        self._quarantine: asyncio.Task[None] | None = None

    async def run(self, secret: str, fingerprint: str) -> None:
        """Keep the link until it fails, and return once nothing of it is left."""
        try:
            self._connection = await connect(self._source.host, self._source.port, secret)
            try:
                await self._open(fingerprint)
                while True:
                    async with asyncio.timeout(SILENCE_SECONDS):
                        message = await self._connection.receive()
                    if isinstance(message, Grant | Released) and message.id in self._answers:
                        self._answers[message.id].put_nowait(message)
                    elif isinstance(message, Grant):  # whoever asked has stopped waiting
                        self._connection.send(Release(message.id))
            finally:
                self._connection.close()
        except FetchError as error:
            self._failure = self._failure or error
        except OSError as error:
            self._failure = self._failure or FetchError("unreachable", str(error) or "it did not answer")
        self._opened.set()
        for answers in self._answers.values():
            answers.put_nowait(None)
        async with self._reading:
            if self._quarantine:
                await self._quarantine
            with suppress(FetchError):  # NIXL drops a dead peer by itself, and may never have had this one
                await self._agent.remove_peer(self._source.worker_id)

    async def lease(self, request_id: str, pages: list[bytes]) -> Grant:
        await self._opened.wait()
        lease = Lease(next(self._ids), request_id, pages)
        try:
            return await self._ask(lease, Grant)
        except asyncio.CancelledError:
            self._connection.send(Release(lease.id))  # in case its grant has just arrived
            raise

    async def read(self, grant: Grant, groups: list[int]) -> list[Page]:
        """End a lease by reading as many of its pages as there is room for. The caller releases them from the slab."""
        try:
            async with self._reading:
                self._check()
                self._check_grant(grant, groups)
                room = await self._slab.take(groups[: len(grant.blocks)], WAIT_SECONDS)
                if not room:
                    raise FetchError("slab_full", "the slab stayed full")
                await self._transfer(room, grant.blocks[: len(room)])
        except FetchError:
            self._connection.send(Release(grant.id))
            raise
        try:
            if not (await self._ask(Release(grant.id, len(room)), Released)).held:
                raise FetchError("lease", "the lease ran out during the read")
        except FetchError:
            self._slab.release(room)
            raise
        return room

    async def _open(self, fingerprint: str) -> None:
        async with asyncio.timeout(WAIT_SECONDS):
            holder = await self._connection.receive()
            if not isinstance(holder, Announce) or holder.worker_id != self._source.worker_id:
                raise WireError("another worker has taken its address")
            if holder.fingerprint != fingerprint or holder.transport is None:
                raise WireError("it has a different model or cannot transfer pages")
            self._connection.send(Describe())
            while not isinstance(address := await self._connection.receive(), SlabAddress):
                pass
            await self._agent.add_peer(self._source.worker_id, address)
        self._address = address
        self._opened.set()

    async def _transfer(self, room: list[Page], sources: Blocks) -> None:
        """On a failure this releases the room, as soon as nothing can write to it."""

        async def release() -> None:
            await asyncio.gather(reading, return_exceptions=True)
            self._slab.release(room)

        targets = [page.blocks for page in room]
        reading = asyncio.create_task(self._agent.read(self._source.worker_id, self._address, targets, sources))
        try:
            async with asyncio.timeout(WAIT_SECONDS):
                await asyncio.shield(reading)
        except (FetchError, TimeoutError) as error:
            self._quarantine = asyncio.create_task(release())
            self._fail(error if isinstance(error, FetchError) else FetchError("timeout", "a read timed out"))

    async def _ask(self, question: Lease | Release, kind: type[Answer]) -> Answer:
        self._check()
        answers = self._answers[question.id] = asyncio.Queue()
        self._connection.send(question)
        try:
            async with asyncio.timeout(WAIT_SECONDS):
                answer = await answers.get()
        except TimeoutError:
            self._fail(FetchError("timeout", "it stopped answering"))
        finally:
            del self._answers[question.id]
        if not isinstance(answer, kind):
            self._fail(FetchError("unreachable", "it answered out of turn"))
        return answer

    def _check_grant(self, grant: Grant, groups: list[int]) -> None:
        """Only blocks of the holder's slab are read, and no more of them than the room that they go to."""
        sizes = [self._slab.pool.page_blocks[group] for group in groups[: len(grant.blocks)]]
        if list(map(len, grant.blocks)) != sizes or max(map(max, grant.blocks)) >= self._address.blocks:
            self._fail(FetchError("transfer", "it granted blocks that are not those of such pages in its slab"))

    def _check(self) -> None:
        if self._failure:
            raise FetchError(self._failure.reason, str(self._failure))

    def _fail(self, error: FetchError) -> NoReturn:
        """End the link. The first failure is the one reported."""
        self._failure = self._failure or error
        self._connection.close()
        raise FetchError(self._failure.reason, str(self._failure))
