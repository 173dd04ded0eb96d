"""The process around an engine: it serves gateways and readers, and publishes the pages that it holds."""

from __future__ import annotations

import asyncio
import gc
import ipaddress
import os
import secrets
import signal
import socket
import sys
from contextlib import closing, suppress
from importlib.util import find_spec

import torch
import uvloop

from kvferry_engine.engine import Engine
from kvferry_engine.loading import Loaded, Policy, load
from kvferry_engine.tiers.disk import Disk
from kvferry_engine.transfer.agent import Agent, transports
from kvferry_engine.transfer.holder import Reader
from kvferry_engine.transfer.peers import Peers
from kvferry_protocol.directory import Publisher
from kvferry_protocol.errors import SetupError
from kvferry_protocol.logs import configure_logging, log
from kvferry_protocol.messages import (
    STATUS_SECONDS,
    Announce,
    Cancel,
    Describe,
    Fill,
    Generate,
    Lease,
    Release,
    Taken,
    ToWorker,
)
from kvferry_protocol.settings import Role, WorkerSettings
from kvferry_protocol.sizes import format_size
from kvferry_protocol.sockets import bind
from kvferry_protocol.wire import Connection, accept

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
_SAVE_SECONDS = 3.0  # less than the launcher waits before it kills


class Worker:
    def __init__(self, settings: WorkerSettings, role: Role, loaded: Loaded, *, alone: bool = False) -> None:
        """A worker that is `alone` has no peers, and so no NIXL agent, which would open a port."""
        self.id = f"{role}-{secrets.token_hex(6)}"
        disk = None
        if settings.disk_cache_dir:
            disk = Disk(settings.disk_cache_dir, role, settings.disk_cache_size, settings.local_workers)
            log.info("disk cache: %s of %s used in %s", format_size(disk.used), format_size(disk.capacity), disk.folder)
        elif settings.disk_cache_size:
            raise SetupError("--disk-cache-size needs --disk-cache-dir")
        self.engine = engine = Engine(loaded, disk)
        self._settings = settings
        self._secret = settings.fleet_secret.get_secret_value()
        self._connections: set[Connection[ToWorker]] = set()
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
        saver = self.engine.saver
        await self.engine.progress.until(lambda: not saver or not saver.unsaved_pages, seconds)

    async def serve_until_signalled(self, listener: socket.socket) -> None:
        stop = asyncio.Event()
        for number in _STOP_SIGNALS:
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self.serve(listener))
            await stop.wait()
            await self.save(_SAVE_SECONDS)
            _exit()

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
        self._connections.add(connection)
        connection.send(self.announcement)
        connection.send(self.engine.status())
        try:
            with suppress(OSError):
                while True:
                    self._handle(await connection.receive(), reader)
        finally:
            self._connections.remove(connection)
            connection.close()
            reader.close()
            for request in [request for request in self.engine.requests.values() if request.send is reader.send]:
                self.engine.cancel(request)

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
                reader.send(peers.agent.address)

    async def _report(self) -> None:
        engine = self.engine
        status = engine.status()
        while True:
            await engine.progress.until(lambda: engine.idle and engine.status() != status, STATUS_SECONDS)  # noqa: B023
            status = engine.status()
            for connection in self._connections:
                connection.send(status)


def run_worker(settings: WorkerSettings, policy: Policy, listener: socket.socket | None) -> None:
    """Load the model and serve until SIGTERM or SIGINT. The socket listens only once the worker can answer."""
    configure_logging(policy.role, settings.log_level)
    for number in _STOP_SIGNALS:
        signal.signal(number, _exit)
    listener = listener or bind(settings.host, settings.port, listen=False)
    if ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
        os.environ["UCX_NET_DEVICES"] = "lo"  # NIXL has no authentication, so it must be no more open than we are
    worker = Worker(settings, policy.role, load(settings, policy))
    torch.set_num_threads(1)  # torch's own threads would spin against those of the kernels
    sys.setswitchinterval(0.0005)  # so that the event loop cannot keep the device's thread from launching a step
    gc.freeze()
    uvloop.run(worker.serve_until_signalled(listener))


def _exit(*_: object) -> None:
    os._exit(0)  # an orderly exit would wait for threads that a frozen peer can block
