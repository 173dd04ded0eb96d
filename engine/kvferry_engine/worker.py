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
from contextlib import suppress
from importlib.util import find_spec

import torch
import uvloop

from kvferry_engine.engine import Engine
from kvferry_engine.loading import Loaded, Policy, load
from kvferry_engine.transfer.agent import Agent, transports
from kvferry_engine.transfer.ferry import Ferry
from kvferry_engine.transfer.fetcher import Fetcher
from kvferry_engine.transfer.holder import Holder, Reader
from kvferry_engine.transfer.slab import Slab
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
    ToWorker,
)
from kvferry_protocol.settings import Role, WorkerSettings
from kvferry_protocol.sockets import bind
from kvferry_protocol.wire import Connection, accept


class Worker:
    def __init__(self, settings: WorkerSettings, role: Role, loaded: Loaded) -> None:
        self.id = f"{role}-{secrets.token_hex(6)}"
        self.engine = engine = Engine(loaded)
        self._settings = settings
        self._secret = settings.fleet_secret.get_secret_value()
        self._connections: set[Connection[ToWorker]] = set()
        self._tasks = asyncio.TaskGroup()
        if find_spec("nixl"):
            slab = Slab(loaded.arena, loaded.sizes.slab_blocks, loaded.device)
            agent = Agent(self.id, slab)
            holder = Holder(engine.pool, slab, engine.requests, engine.progress)
            engine.ferry = Ferry(
                slab, agent, holder, Fetcher(engine.pool, slab, agent, self._secret, loaded.fingerprint)
            )
        elif role == "prefill":
            raise SetupError("a prefill worker hands its pages over through NIXL, which is not installed")
        self.announcement = Announce(
            worker_id=self.id,
            role=role,
            fingerprint=loaded.fingerprint,
            page_size=settings.page_size,
            reaches=engine.pool.layout.reaches,
            max_model_len=loaded.sizes.max_model_len,
            vocab_size=loaded.vocab_size,
            text_digest=loaded.text_digest,
            device=loaded.device.name,
            transport=transports() if engine.ferry else None,
        )

    async def serve(self, listener: socket.socket) -> None:
        """Serve until cancelled. A fault in any part ends the whole worker, which could otherwise strand requests."""

        def connected(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            self._tasks.create_task(self._converse(reader, writer))

        async with self._tasks:
            self._tasks.create_task(self._report())
            if self._settings.redis_url:
                publisher = Publisher(self._settings.redis_url.get_secret_value(), self.id, self.engine.pool.page_ids)
                self.engine.pool.watcher = publisher
                self._tasks.create_task(publisher.run())
            server = await asyncio.start_server(connected, sock=listener)
            log.info(
                "%s is ready on %s; transports: %s", self.id, self.announcement.device, self.announcement.transport
            )
            try:
                await self.engine.run()
            finally:
                server.close()

    async def _converse(self, stream: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            connection = await accept(stream, writer, self._secret)
        except OSError as error:
            log.debug("refused a connection: %s", error)  # every TCP probe ends here
            return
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
        engine, ferry = self.engine, self.engine.ferry
        match message:
            case Fill() | Generate():
                engine.submit(message, reader.send)
            case Cancel():
                if (request := engine.requests.get(message.id)) and request.send is reader.send:
                    engine.cancel(request)
            case Lease() if ferry:
                self._tasks.create_task(ferry.holder.lend(message, reader))
            case Release() if ferry:
                ferry.holder.release(message, reader)
            case Describe() if ferry:
                reader.send(ferry.agent.address)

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
    for number in (signal.SIGTERM, signal.SIGINT):
        # Nothing needs saving, and an orderly exit would wait for threads that a frozen peer can block.
        signal.signal(number, lambda *_: os._exit(0))
    listener = listener or bind(settings.host, settings.port, listen=False)
    if ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
        os.environ["UCX_NET_DEVICES"] = "lo"  # NIXL has no authentication, so it must be no more open than we are
    worker = Worker(settings, policy.role, load(settings, policy))
    torch.set_num_threads(1)  # torch's own threads would spin against those of the kernels
    sys.setswitchinterval(0.0005)  # so that the event loop cannot keep the device's thread from launching a step
    gc.freeze()
    uvloop.run(worker.serve(listener))
