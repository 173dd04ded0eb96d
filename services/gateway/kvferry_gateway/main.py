"""Starts the gateway, and serves until SIGTERM or SIGINT.

It then closes its port, so that probes fail and proxies try another gateway, and finishes the requests that it has,
however long they take: the deadline belongs to whoever sent the signal. It follows the workers until the last one ends.
"""

from __future__ import annotations

import asyncio
import gc
import os
import signal
import socket
import sys

import uvicorn
import uvloop

from kvferry_gateway.access import Tenants
from kvferry_gateway.answers import Service
from kvferry_gateway.app import create_app
from kvferry_gateway.fleet import Fleet
from kvferry_gateway.idle import bounded_protocol, raise_descriptor_limit
from kvferry_gateway.listening import api_keys
from kvferry_gateway.metrics import Metrics
from kvferry_gateway.model_text import ModelText
from kvferry_protocol.logs import configure_logging, log
from kvferry_protocol.model_files import model_folder, text_digest
from kvferry_protocol.settings import GatewaySettings
from kvferry_protocol.sockets import bind

KEEP_ALIVE_SECONDS = 120  # longer than proxies keep an idle connection, so that they close it and not we


def main(settings: GatewaySettings, listener: socket.socket | None = None) -> None:
    configure_logging("gateway", settings.log_level)
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # its thread pool spins, and we encode one text at a time
    raise_descriptor_limit()
    with listener or bind(settings.host, settings.port, listen=True) as listener:
        host, port, *_ = listener.getsockname()
        service, tenants, server = build(settings, api_keys(settings, host))
        # Uvicorn raises the signal again once it has stopped, and this keeps that from killing the process.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: setattr(server, "should_exit", True))
        gc.freeze()  # or every full collection would walk all that was imported, while streams wait
        # The event loop waits this long for the GIL, several times a turn, while a thread renders a prompt.
        sys.setswitchinterval(0.0005)
        log.info("serving %s on %s port %d", service.model, host, port)
        uvloop.run(serve(service, tenants, server, listener))


def build(settings: GatewaySettings, keys: list[str]) -> tuple[Service, Tenants, uvicorn.Server]:
    secret = settings.fleet_secret.get_secret_value()
    tenants = Tenants(keys, secret, settings.tenants_file, settings.api_key_file)
    model = settings.served_model_name or settings.model
    folder = model_folder(settings, weights=False)
    redis_url = settings.redis_url.get_secret_value() if settings.redis_url else None
    fleet = Fleet(
        settings.workers,
        secret,
        redis_url,
        settings.routing_policy,
        text_digest(folder),
        restart_seconds=settings.restart_timeout,
        wake_seconds=settings.wake_timeout,
    )
    text = ModelText(folder, settings.chat_template, settings.tool_call_parser, settings.reasoning_parser)
    service = Service(model, text, fleet, Metrics(fleet, model), settings.disaggregate)
    config = uvicorn.Config(
        create_app(service, tenants, settings.disable_auth),
        http=bounded_protocol(),
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
    )
    return service, tenants, uvicorn.Server(config)


async def serve(service: Service, tenants: Tenants, server: uvicorn.Server, listener: socket.socket) -> None:
    async with asyncio.TaskGroup() as tasks:
        membership = tasks.create_task(service.fleet.run())
        reloading = tasks.create_task(tenants.follow(service.metrics.expect))
        await server.serve([listener])
        reloading.cancel()
        membership.cancel()
