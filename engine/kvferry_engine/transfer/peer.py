"""A reader's link to one holder: a connection for leases, and the holder's place in the NIXL agent.

A read that times out may still write to its target. That room stays quarantined until NIXL says that the read is done
or the holder is gone, and until then no other read goes to that holder, so each can tie up one batch at most.
"""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from itertools import count
from typing import TypeVar

from kvferry_engine.transfer.agent import Agent, TransferError
from kvferry_engine.transfer.slab import Blocks, Slab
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

Answer = TypeVar("Answer", Grant, Released)


class Peer:
    def __init__(self, source: Source, agent: Agent, slab: Slab) -> None:
        self._source, self._agent, self._slab = source, agent, slab
        self._connection: Connection[FromWorker]
        self._address: SlabAddress
        self._opened = asyncio.Event()
        self._failure: OSError | None = None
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
                    message = await self._connection.receive()
                    if isinstance(message, Grant | Released) and message.id in self._answers:
                        self._answers[message.id].put_nowait(message)
            finally:
                self._connection.close()
        except OSError as error:
            self._failure = self._failure or error
        self._opened.set()
        for answers in self._answers.values():
            answers.put_nowait(None)
        async with self._reading:
            if self._quarantine:
                await self._quarantine
            with suppress(TransferError):  # NIXL drops a dead peer by itself, and may never have had this one
                await self._agent.remove_peer(self._source.worker_id)

    async def lease(self, request_id: str, pages: list[bytes]) -> Grant:
        await self._opened.wait()
        return await self._ask(Lease(next(self._ids), request_id, pages), Grant)

    @asynccontextmanager
    async def read(self, grant: Grant, groups: list[int]) -> AsyncIterator[Blocks]:
        """End a lease by reading as many of its pages as there is room for. They lie in the slab while this is held."""
        try:
            async with self._reading:
                self._check()
                room = await self._slab.take(groups[: len(grant.blocks)], WAIT_SECONDS)
                if not room:
                    raise TimeoutError("the slab stayed full")
                await self._transfer(room, grant.blocks[: len(room)])
        except OSError:
            self._connection.send(Release(grant.id))
            raise
        try:
            if not (await self._ask(Release(grant.id), Released)).held:
                raise TimeoutError("the lease ran out during the read")
            yield room
        finally:
            self._slab.give_back(room)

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
            await self._agent.add_peer(address)
        self._address = address
        self._opened.set()

    async def _transfer(self, room: Blocks, sources: Blocks) -> None:
        """On a failure this gives the room back, as soon as nothing can write to it."""

        async def give_back() -> None:
            await asyncio.gather(reading, return_exceptions=True)
            self._slab.give_back(room)

        reading = asyncio.create_task(self._agent.read(self._source.worker_id, self._address, room, sources))
        try:
            async with asyncio.timeout(WAIT_SECONDS):
                await asyncio.shield(reading)
        except OSError as error:
            self._quarantine = asyncio.create_task(give_back())
            raise self._fail(error if reading.done() else TimeoutError("a read timed out")) from error

    async def _ask(self, question: Lease | Release, kind: type[Answer]) -> Answer:
        self._check()
        answers = self._answers[question.id] = asyncio.Queue()
        self._connection.send(question)
        try:
            async with asyncio.timeout(WAIT_SECONDS):
                answer = await answers.get()
        except TimeoutError as error:
            raise self._fail(TimeoutError("it stopped answering")) from error
        finally:
            del self._answers[question.id]
        if not isinstance(answer, kind):
            raise self._fail(WireError(str(self._failure or "it answered out of turn")))
        return answer

    def _check(self) -> None:
        if self._failure:
            raise ConnectionError(str(self._failure) or "it did not answer")

    def _fail(self, error: OSError) -> OSError:
        self._failure = self._failure or error
        self._connection.close()
        return error
