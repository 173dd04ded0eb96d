"""Which workers exist. Addresses come from DNS alone, and a worker counts only while it is connected.

A worker that leaves DNS keeps its connection, so its streams finish, but it gets new work only if no other can take it.
One that drains gets none, and its connection is closed once no request of this gateway needs it.

With data-parallel attention DNS gives a worker's first rank, which names the ports of the others. Requests are routed
to each rank as to a worker of its own, but the ranks join together and are lost together.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
import math
import socket
import time
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple
from urllib.parse import urlsplit

from kvferry_gateway.captures import offers
from kvferry_gateway.errors import ApiError
from kvferry_gateway.notices import Notices
from kvferry_gateway.router import Policy, Router
from kvferry_gateway.suspects import Suspects
from kvferry_gateway.worker import SilenceError, Worker
from kvferry_protocol import wire
from kvferry_protocol.directory import Follower
from kvferry_protocol.errors import SetupError
from kvferry_protocol.logs import log
from kvferry_protocol.messages import Announce, CaptureKind, FromWorker
from kvferry_protocol.settings import Role

RESOLVE_SECONDS = 1.0
RECONNECT_SECONDS = 0.2
WORKER_WAIT_SECONDS = 10.0

Address = tuple[str, int]
_HERE: Address = ("this process", 0)


class _Greeted(NamedTuple):
    connection: wire.Connection[FromWorker]
    announce: Announce
    address: Address


def parse_address(text: str) -> Address:
    with contextlib.suppress(ValueError):
        parts = urlsplit(f"//{text}")
        if parts.hostname and parts.port and parts.netloc == text and parts.hostname.encode("idna"):
            return parts.hostname, parts.port
    raise SetupError(f"--workers takes HOST:PORT, such as 127.0.0.1:8100 or [::1]:8100, but got {text!r}")


async def resolve(name: Address) -> set[Address]:
    try:
        found = await asyncio.get_running_loop().getaddrinfo(*name, type=socket.SOCK_STREAM)
    except OSError:  # a headless Service has no records until a pod is ready
        return set()
    return {(str(address[0]), name[1]) for *_, address in found}


class Fleet:
    def __init__(
        self,
        names: Sequence[str],
        secret: str,
        redis_url: str | None,
        policy: Policy,
        text_digest: str,
        *,
        restart_seconds: float = 0,
        wake_seconds: float = 0,
    ) -> None:
        """Requests wait for a decode worker until `restart_seconds` after the last one went.

        New ones wait for `wake_seconds` at least, where workers are started on demand.
        """
        self.held = self.ever_held = 0  # requests that wait for a decode worker, which is how that demand shows
        self._wake_seconds = wake_seconds
        self.suspects = Suspects(secret)
        self._notices = Notices(redis_url, self.suspects) if redis_url else None
        self._restart_seconds = restart_seconds
        self._decode_left = -math.inf
        self.workers: dict[str, Worker] = {}
        self.routers: dict[str, Router] = {}  # by fingerprint
        self._policy = policy
        self._listed: dict[Address, set[Address]] = {parse_address(name): set() for name in names}
        self._secret = secret
        self._text_digest = text_digest
        self._follower = Follower(redis_url) if redis_url else None
        self._tended: set[Address] = set()
        self._in_use: set[str] = set()  # the id of each worker's first rank, until its last has gone
        self._joined = asyncio.Event()

    async def run(self) -> None:
        """Keep a connection to every worker until cancelled."""
        async with asyncio.TaskGroup() as tasks:
            if self._follower and self._notices:
                tasks.create_task(self._follower.run())
                tasks.create_task(self._notices.run())
            for name in self._listed:
                tasks.create_task(self._discover(name, tasks))

    async def attach(self, connection: wire.Connection[FromWorker]) -> None:
        """Use a worker of this very process until cancelled. It has no address, and silence does not mean its loss."""
        announce = await connection.receive()
        assert isinstance(announce, Announce)
        await self._use([_Greeted(connection, announce, _HERE)])

    def able(
        self, role: Role, tokens: int = 0, fingerprint: str | None = None, captures: Collection[CaptureKind] = ()
    ) -> list[Worker]:
        """The workers that could take a request of `tokens` tokens."""
        workers = [
            worker
            for worker in self.workers.values()
            if worker.announce.role == role
            and not worker.draining
            and worker.announce.max_model_len >= tokens
            and fingerprint in (None, worker.announce.fingerprint)
            and (not captures or offers(worker.announce, captures))
        ]
        return [worker for worker in workers if self.lists(worker)] or workers

    async def decoders(
        self, tokens: int = 0, fingerprint: str | None = None, captures: Collection[CaptureKind] = ()
    ) -> list[Worker]:
        """Like `able`, but waits a while for a decode worker if there is none."""
        if workers := self.able("decode", tokens, fingerprint, captures):
            return workers
        draining = any(worker.draining and worker.announce.role == "decode" for worker in self.workers.values())
        gone_seconds = 0 if draining else time.monotonic() - self._decode_left
        seconds = max(WORKER_WAIT_SECONDS, self._restart_seconds - gone_seconds)
        if fingerprint is None and not self.able("decode"):
            seconds = max(seconds, self._wake_seconds)
        self.held += 1
        self.ever_held += 1
        try:
            async with asyncio.timeout(seconds):
                while not (workers := self.able("decode", tokens, fingerprint, captures)):
                    self._joined.clear()
                    await self._joined.wait()
        except TimeoutError:
            message = f"no decode worker could take the request within {seconds:.0f} s; try again"
            raise ApiError(message, status=503, code="no_worker") from None
        finally:
            self.held -= 1
        return workers

    def lists(self, worker: Worker) -> bool:
        first = worker.ranks[0].source
        return self._is_listed((first.host, first.port))

    def with_ranks(self, worker_ids: Iterable[str]) -> set[str]:
        """Those of these workers that are connected, and every rank that would die with one of them."""
        return {rank.id for each in worker_ids if each in self.workers for rank in self.workers[each].ranks}

    def _is_listed(self, address: Address) -> bool:
        return address == _HERE or any(address in addresses for addresses in self._listed.values())

    async def _discover(self, name: Address, tasks: asyncio.TaskGroup) -> None:
        while True:
            if (addresses := await resolve(name)) != self._listed[name]:
                self._listed[name] = addresses
                for worker in self.workers.values():
                    worker.member.set("listed", self.lists(worker))
            for address in self._listed[name] - self._tended:
                self._tended.add(address)
                tasks.create_task(self._tend(address))
            await asyncio.sleep(RESOLVE_SECONDS)

    async def _tend(self, address: Address) -> None:
        last_complaint = drained = None
        while self._is_listed(address):
            try:
                drained = await self._visit(address, drained)
                last_complaint = None
            except OSError as error:
                if (complaint := str(error) or "it does not answer") != last_complaint:
                    # A worker refuses connections while it loads its model, which is no cause for alarm.
                    level = logging.DEBUG if isinstance(error, ConnectionRefusedError) else logging.WARNING
                    log.log(level, "cannot use the worker at %s:%d: %s", *address, complaint)
                last_complaint = complaint
            await asyncio.sleep(RECONNECT_SECONDS)
        self._tended.remove(address)

    async def _visit(self, address: Address, drained: str | None) -> str | None:
        """Use the worker there, unless it is the one that has `drained`. Returns its id if it has drained."""
        with contextlib.ExitStack() as stack:
            first = await self._greet(address, 0, stack)
            worker_id, ranks = first.announce.worker_id, [first]
            for rank, port in enumerate(first.announce.rank_ports[1:] if worker_id != drained else (), 1):
                ranks.append(await self._greet((address[0], port), rank, stack))
            if worker_id != drained and worker_id not in self._in_use:
                drained = worker_id if await self._use(ranks) else None
        if drained == worker_id:  # it exits once nobody is connected
            await asyncio.sleep(RESOLVE_SECONDS)
        while worker_id in self._in_use:  # it has several addresses, and another is in use
            await asyncio.sleep(RESOLVE_SECONDS)
        return drained

    async def _greet(self, address: Address, rank: int, stack: contextlib.ExitStack) -> _Greeted:
        connection = stack.enter_context(contextlib.closing(await wire.connect(*address, self._secret)))
        async with asyncio.timeout(wire.HANDSHAKE_SECONDS):
            announce = await connection.receive()
        if not isinstance(announce, Announce):
            raise wire.WireError("it did not announce itself")
        if announce.text_digest not in ("", self._text_digest):
            raise wire.WireError("it serves a model with another tokenizer or chat template")
        if announce.rank != rank:
            raise wire.WireError(f"port {address[1]} belongs to rank {announce.rank} of a worker, not to rank {rank}")
        return _Greeted(connection, announce, address)

    async def _use(self, greeted: Sequence[_Greeted]) -> bool:
        """Returns whether the worker left by draining, and is no longer needed.

        No rank can take a step without the others, so the loss of one is the loss of all, and counts as one crash.
        """
        ranks = [self._add(*each) for each in greeted]
        first, patient = ranks[0], greeted[0].address == _HERE
        self._in_use.add(first.id)
        for worker in ranks:
            worker.ranks = ranks
            worker.member.set("listed", self.lists(worker))
        self.suspects.pardon(first.id)
        self._joined.set()
        listening = {asyncio.create_task(worker.listen(self._needs, patient=patient)): worker for worker in ranks}
        try:
            while listening:
                ended, _ = await asyncio.wait(listening, return_when=asyncio.FIRST_COMPLETED)
                for task in ended:
                    worker = listening[task]
                    try:
                        task.result()
                    except OSError as error:
                        log.warning("%s worker %s left: %s", worker.announce.role, worker.id, error)
                        if not worker.draining:
                            self._blame(ranks, silent=worker.quiet or isinstance(error, SilenceError))
                        return False
                    log.info("%s worker %s has drained", worker.announce.role, worker.id)
                    self._remove(listening.pop(task))
                    worker.connection.close()
            return True
        finally:
            self._in_use.remove(first.id)
            for task, worker in listening.items():
                if not task.cancel() and not task.cancelled():
                    task.exception()
                self._remove(worker)

    def _add(self, connection: wire.Connection[FromWorker], announce: Announce, address: Address) -> Worker:
        worker_id, fingerprint = announce.worker_id, announce.fingerprint
        log.info("%s worker %s joined from %s:%d", announce.role, worker_id, *address)
        if self.routers.keys() - {fingerprint}:
            log.warning("worker %s differs from others in weights or settings, and shares no page with them", worker_id)
        router = self.routers.setdefault(fingerprint, Router(announce, self._policy))
        worker = self.workers[worker_id] = Worker(connection, router.add(announce), *address)
        if self._follower:
            self._follower.follow(worker_id, worker.index.apply)
        return worker

    def _remove(self, worker: Worker) -> None:
        worker.lose_jobs()
        if worker.announce.role == "decode":
            self._decode_left = time.monotonic()
        del self.workers[worker.id]
        router = self.routers[worker.announce.fingerprint]
        router.remove(worker.member)
        if not router.members:
            del self.routers[worker.announce.fingerprint]
        if self._follower:
            self._follower.forget(worker.id)

    def _blame(self, ranks: Sequence[Worker], *, silent: bool) -> None:
        """A request cannot have silenced a worker that never answered it."""
        jobs = (job for worker in ranks for job in worker.jobs.values())
        present = {job.conduct for job in jobs if job.working and (job.accepted if silent else job.sent)}
        decodes = ranks[0].announce.role == "decode"
        (self.suspects.decode_crashed if decodes else self.suspects.prefill_crashed)(ranks[0].id, present)

    def _needs(self, worker: Worker) -> bool:
        """Whether a request is at work there, or has yet to fetch from there."""
        jobs = (job for each in self.workers.values() for job in each.jobs.values() if job.working)
        return any(job.worker is worker or (worker in job.sources and job.resumed_tokens is None) for job in jobs)
