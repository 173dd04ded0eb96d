"""A worker as a process: its start, its signals and its exit."""

from __future__ import annotations

import asyncio
import ctypes
import gc
import ipaddress
import os
import signal
import socket
import sys

import torch
import uvloop

from kvferry_engine.loading import Policy, load
from kvferry_engine.watchdog import watch
from kvferry_engine.worker import Worker
from kvferry_protocol.logs import configure_logging
from kvferry_protocol.settings import WorkerSettings
from kvferry_protocol.sockets import bind

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
_M_ARENA_MAX = -8
_SAVE_SECONDS = 3.0  # less than the launcher waits before it kills


def run_worker(settings: WorkerSettings, policy: Policy, listener: socket.socket | None) -> None:
    """Load the model and serve. The socket listens only once the worker can answer.

    SIGTERM drains the worker, however long that takes: the deadline belongs to whoever sent it. SIGINT, or a second
    signal, does not wait for requests.
    """
    if sys.platform == "linux":
        # Grammars are made on one thread and freed on another, and an arena for each would each grow to hold them all.
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)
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
    uvloop.run(_serve(worker, listener))


async def _serve(worker: Worker, listener: socket.socket) -> None:
    signals: asyncio.Queue[int] = asyncio.Queue()
    for number in _STOP_SIGNALS:
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, number)
    try:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(worker.serve(listener))
            tasks.create_task(watch(worker.engine))
            if await signals.get() == signal.SIGTERM:
                ends = tasks.create_task(worker.drain()), tasks.create_task(signals.get())
                await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
            await worker.save(_SAVE_SECONDS)
            _exit()
    except Exception:
        sys.excepthook(*sys.exc_info())
        _exit(status=1)


def _exit(*_: object, status: int = 0) -> None:
    os._exit(status)  # an orderly exit would wait for threads that a frozen peer can block
