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
from functools import partial

import torch
import uvloop

from kvferry_engine.data_parallel.runner import LockstepRunner
from kvferry_engine.data_parallel.siblings import Siblings, listen_beside
from kvferry_engine.loading import Policy, load, start_ranks
from kvferry_engine.ranks.group import Group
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
    _tune_malloc()
    configure_logging(policy.role, settings.log_level)
    for number in _STOP_SIGNALS:
        signal.signal(number, lambda *_: os._exit(0))
    # Other ranks listen on the ports after this one's, unless somebody else chose it and those may be taken.
    settings = settings.model_copy(update={"port": 0}) if listener else settings
    listener = listener or bind(settings.host, settings.port, listen=False)
    if ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
        os.environ["UCX_NET_DEVICES"] = "lo"  # NIXL has no authentication, so it must be no more open than we are
    if settings.enable_dp_attention and settings.tensor_parallel_size > 1:
        group = start_ranks(settings, policy, run_sibling)
        assert group
        worker = _sibling(settings, policy, group, listener)
    else:
        worker = Worker(settings, policy.role, load(settings, policy, group=start_ranks(settings, policy)))
    _run(worker, listener)


def run_sibling(settings: WorkerSettings, policy: Policy, group: Group) -> None:
    """Be a rank other than 0 in data-parallel attention. It takes its signals from rank 0, which also ends it."""
    _tune_malloc()
    listener = listen_beside(settings, group.ranks.rank)
    _run(_sibling(settings, policy, group, listener), listener)


def _tune_malloc() -> None:
    if sys.platform == "linux":
        # Grammars are made on one thread and freed on another, and an arena for each would each grow to hold them all.
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)


def _sibling(settings: WorkerSettings, policy: Policy, group: Group, listener: socket.socket) -> Worker:
    with group.starting():
        siblings = Siblings.meet(group, listener)
    loaded = load(settings, policy, group=group, runner=partial(LockstepRunner, siblings.lockstep))
    return Worker(settings, policy.role, loaded, siblings=siblings)


def _run(worker: Worker, listener: socket.socket) -> None:
    torch.set_num_threads(1)  # torch's own threads would spin against those of the kernels
    sys.setswitchinterval(0.0005)  # so that the event loop cannot keep the device's thread from launching a step
    gc.freeze()
    uvloop.run(_serve(worker, listener))


async def _serve(worker: Worker, listener: socket.socket) -> None:
    group = worker.engine.loaded.group
    signals = _signals(group)
    try:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(worker.serve(listener))
            tasks.create_task(watch(worker.engine))
            if await signals.get() == signal.SIGTERM:
                ends = tasks.create_task(worker.drain()), tasks.create_task(signals.get())
                await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
            await worker.save(_SAVE_SECONDS)
            if not (group and group.ranks.rank):
                _exit(group, 0)
    except Exception:
        if not (group and group.watch.verdict()):  # the loss of a rank is logged by name, and explains the rest
            sys.excepthook(*sys.exc_info())
        _exit(group, 1)


def _signals(group: Group | None) -> asyncio.Queue[int]:
    """Ranks that serve requests of their own hear of each signal from rank 0, and so once, whoever else was sent it."""
    signals: asyncio.Queue[int] = asyncio.Queue()
    loop = asyncio.get_running_loop()
    links = [link for link, _ in group.links] if group and group.ranks.dp_attention else []

    def signalled(number: int) -> None:
        signals.put_nowait(number)
        for link in links:
            link.send_bytes(bytes([number]))

    if group and group.ranks.rank:
        loop.add_reader(links[0].fileno(), lambda: signals.put_nowait(links[0].recv_bytes()[0]))
    else:
        for number in _STOP_SIGNALS:
            loop.add_signal_handler(number, signalled, number)
    return signals


def _exit(group: Group | None, status: int) -> None:
    if group:
        group.close()
    os._exit(status)  # an orderly exit would wait for threads that a frozen peer can block
