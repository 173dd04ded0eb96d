"""The network around an engine: it serves gateways and readers, and publishes the pages that it holds."""

from __future__ import annotations

import asyncio
import secrets
import socket
import time
from contextlib import closing, suppress
from importlib.util import find_spec

from kvferry_engine.backlog import Backlog
from kvferry_engine.data_parallel.lockstep import Stage
from kvferry_engine.data_parallel.siblings import Siblings
from kvferry_engine.engine import Engine
from kvferry_engine.loading import Loaded
from kvferry_engine.tiers.disk import Disk
from kvferry_engine.transfer.agent import Agent, transports
from kvferry_engine.transfer.holder import Reader
from kvferry_engine.transfer.peers import Peers
from kvferry_protocol.directory import Publisher
from kvferry_protocol.errors import SetupError
from kvferry_protocol.logs import log
from kvferry_protocol.messages import (
    STATUS_SECONDS,
    Announce,
    Cancel,
    Describe,
    Fill,
    Generate,
    Lease,
    Release,
    Status,
    Taken,
    ToWorker,
)
from kvferry_protocol.settings import Role, WorkerSettings
from kvferry_protocol.sizes import format_size
from kvferry_protocol.wire import Connection, accept

LINGER_SECONDS = 30.0


class Worker:
    def __init__(
        self,
        settings: WorkerSettings,
        role: Role,
        loaded: Loaded,
        *,
        alone: bool = False,
        siblings: Siblings | None = None,
    ) -> None:
        """A worker that is `alone` has no peers, and so no NIXL agent, which would open a port.

        One with `siblings` is one rank of data-parallel attention.
        """
        self.id = f"{role}-{siblings.token}-{siblings.rank}" if siblings else f"{role}-{secrets.token_hex(6)}"
        self._lockstep = siblings.lockstep if siblings else None
        disk = None
        if settings.disk_cache_dir:
            ranks = len(siblings.ports) if siblings else 1
            capacity = settings.disk_cache_size and -(-settings.disk_cache_size // ranks)
            disk = Disk(settings.disk_cache_dir, role, capacity, settings.local_workers * ranks)
            log.info("disk cache: %s of %s used in %s", format_size(disk.used), format_size(disk.capacity), disk.folder)
        elif settings.disk_cache_size:
            raise SetupError("--disk-cache-size needs --disk-cache-dir")
        limits = loaded.limits
        backlog = Backlog(limits.seats, limits.tokens, settings.max_queued_requests, settings.max_queued_tokens)
        speculates = settings.speculation == "auto"
        self.engine = engine = Engine(loaded, backlog, disk, self._lockstep, speculates=speculates)
        self._settings = settings
        self._secret = settings.fleet_secret.get_secret_value()
        self._readers: set[Reader] = set()
        self._tasks = asyncio.TaskGroup()
        slab, layout = engine.tiers.slab, engine.pool.layout
        if not alone and find_spec("nixl"):
            engine.fetcher.peers = Peers(Agent(self.id, slab), slab, self._secret, loaded.fingerprint)
        elif role == "prefill":
            raise SetupError("a prefill worker hands its pages over through NIXL, which is not installed")
        self.announcement = Announce(
            worker_id=self.id,
            role=role,
            fingerprint=loaded.fingerprint,
            page_size=settings.page_size,
            reaches=layout.reaches,
            max_model_len=loaded.sizes.max_model_len,
            vocab_size=loaded.vocab_size,
            text_digest=loaded.text_digest,
            device=loaded.device.name,
            transport=transports() if engine.fetcher.peers else None,
            page_bytes=[group.blocks * layout.block_bytes for group in layout.groups],
            capacity_bytes={
                "device": engine.pool.blocks * layout.block_bytes,
                "host": len(slab.memory),
                "disk": disk.capacity if disk else 0,
            },
            step_tokens=loaded.limits.tokens,
            seats=loaded.limits.seats,
            captures=dict.fromkeys(loaded.capturable)
            | {each.kind: (each.layers, each.width) for each in loaded.captures},
            rank=siblings.rank if siblings else 0,
            rank_ports=siblings.ports if siblings else [],
        )

    async def run(self) -> None:
        """Work until cancelled. A fault in any part ends the whole worker, which could otherwise strand requests."""
        async with self._tasks:
            self._tasks.create_task(self._report())
            if self._settings.redis_url:
                publisher = Publisher(self._settings.redis_url.get_secret_value(), self.id, self.engine.tiers.snapshot)
                self.engine.tiers.placed = publisher.placed
                self._tasks.create_task(publisher.run())
            await self.engine.run()

    async def serve(self, listener: socket.socket) -> None:
        """Like `run`, for all who connect to `listener`."""

        def connected(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            self._tasks.create_task(self._admit(reader, writer))

        async def listen() -> None:
            with closing(await asyncio.start_server(connected, sock=listener)):
                announced = self.announcement
                log.info("%s is ready on %s; transports: %s", self.id, announced.device, announced.transport)
                await asyncio.Future()

        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(listen())  # it starts once `run` has, since connections join the tasks of that
            await self.run()

    async def save(self, seconds: float) -> None:
        """Wait until the disk has the pages of the requests that have ended, but no longer than `seconds`."""
        saver, deadline = self.engine.saver, time.monotonic() + seconds
        await self.engine.progress.until(lambda: not saver or not saver.unsaved_pages, seconds)
        if self._lockstep:  # the first rank to exit ends them all
            await self._lockstep.reach(Stage.SAVED, deadline - time.monotonic())

    async def drain(self) -> None:
        """Take no more requests, and return once nobody needs this worker, while `run` goes on.

        Gateways leave when their streams have ended or moved. One that never leaves is waited for only while there is
        work, or a peer fetches now and then.
        """
        engine = self.engine
        log.info("%s is draining", self.id)
        engine.draining = True
        self._broadcast(engine.status())

        def quiet() -> bool:
            return engine.idle and not engine.holder.lending

        def released() -> bool:
            return quiet() and all(reader.is_peer for reader in self._readers)

        while not released():
            await engine.progress.until(quiet, None)
            if not await engine.progress.until(lambda: released() or not quiet(), LINGER_SECONDS):
                break
        log.info("%s has drained", self.id)
        if self._lockstep:  # the other ranks cannot finish their requests without this one
            await self._lockstep.reach(Stage.DRAINED)

    async def _admit(self, stream: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            connection = await accept(stream, writer, self._secret)
        except OSError as error:
            log.debug("refused a connection: %s", error)  # every TCP probe ends here
            return
        await self.converse(connection)

    async def converse(self, connection: Connection[ToWorker]) -> None:
        """Serve one gateway or reader until it leaves, and then cancel its requests."""
        reader = Reader(connection.send)
        self._readers.add(reader)
        connection.send(self.announcement)
        connection.send(self.engine.status())
        try:
            with suppress(OSError):
                while True:
                    self._handle(await connection.receive(), reader)
        finally:
            self._readers.remove(reader)
            connection.close()
            reader.close()
            for request in [request for request in self.engine.requests.values() if request.send is reader.send]:
                self.engine.cancel(request)
            self.engine.progress.notify()

    def _handle(self, message: ToWorker, reader: Reader) -> None:
        engine, peers = self.engine, self.engine.fetcher.peers
        match message:
            case Fill() | Generate():
                engine.submit(message, reader.send)
            case Cancel() if (request := engine.requests.get(message.id)) and request.send is reader.send:
                engine.cancel(request)
            case Taken() if (request := engine.requests.get(message.id)) and request.send is reader.send:
                engine.taken(request, message.size)
            case Lease() if peers:
                self._tasks.create_task(engine.holder.lend(message, reader))
            case Release() if peers:
                engine.holder.release(message, reader)
            case Describe() if peers:
                reader.is_peer = True
                reader.send(peers.agent.address)

    async def _report(self) -> None:
        engine = self.engine
        status = engine.status()
        while True:
            await engine.progress.until(lambda: engine.idle and engine.status() != status, STATUS_SECONDS)  # noqa: B023
            status = engine.status()
            self._broadcast(status)

    def _broadcast(self, status: Status) -> None:
        for reader in self._readers:
            reader.send(status)
