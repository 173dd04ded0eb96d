"""`kvferry serve`: starts a fleet on this machine, says when it is ready, and ends when it can no longer answer."""

from __future__ import annotations

import asyncio
import contextlib
import gc
import http.client
import json
import os
import shlex
import signal
import socket
import sys
import time
from collections import Counter
from importlib.util import find_spec
from pathlib import Path

from pydantic import SecretStr
from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from kvferry import machine
from kvferry.children import Child, Children
from kvferry.kept_secret import fit_to_disk
from kvferry.plan import LOOPBACK, Member, ServeSettings, plan_gateway, plan_workers
from kvferry_gateway.listening import api_keys
from kvferry_protocol.errors import SetupError
from kvferry_protocol.model_files import has_chat_template, model_folder
from kvferry_protocol.settings import WorkerSettings, env_name
from kvferry_protocol.sockets import bind

POLL_SECONDS = 0.1


def main(settings: ServeSettings) -> None:
    began = time.monotonic()
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # or Ctrl-C would wait for the threads of a download
    settings = fit_to_disk(_fit_to_install(settings), _say)
    with bind(settings.host, settings.port, listen=True) as listener:
        address, port, *_ = listener.getsockname()
        changes = {
            # Children get the folder, so they all load one revision and none of them asks the hub again.
            "model": str(model_folder(settings, weights=settings.load_format != "dummy")),
            "revision": None,
            "served_model_name": settings.served_model_name or settings.model,
            "port": port,
            "api_key": [SecretStr(key) for key in api_keys(settings, address)],
        }
        if settings.disk_cache_dir and changes["api_key"] and not settings.api_key:
            _say("That key is new at every launch, and so is its cache. Pass --api-key to reuse the pages on disk.")
        gc.collect()  # the hub client leaves its progress bars open, and they redraw themselves until collected
        host = {"0.0.0.0": LOOPBACK, "::": "::1"}.get(address, address)
        with contextlib.suppress(asyncio.CancelledError):
            asyncio.run(_serve(settings.model_copy(update=changes), listener, host, began))


def _fit_to_install(settings: ServeSettings) -> ServeSettings:
    if settings.prefill and find_spec("nixl") is None:
        _say("NIXL is not installed (it has wheels for Linux only), so serving with --prefill 0.")
        settings = settings.model_copy(update={"prefill": 0})
    if settings.disaggregate == "always" and not settings.prefill:
        raise SetupError("--disaggregate always needs a prefill worker, and this fleet has --prefill 0")
    return settings


async def _serve(settings: ServeSettings, listener: socket.socket, host: str, began: float) -> None:
    task = asyncio.current_task()
    assert task is not None
    for number in (signal.SIGINT, signal.SIGTERM):  # a second signal cuts short the wait for the children
        asyncio.get_running_loop().add_signal_handler(number, task.cancel)
    async with Children(_relay) as children:
        await _start(children, settings, listener)
        await _await_ready(children, settings, host)
        print(_greeting(settings, host, time.monotonic() - began), flush=True)
        await _watch(children)


async def _start(children: Children, settings: ServeSettings, listener: socket.socket) -> None:
    if settings.redis_url is None:
        url = await machine.start_redis(children)
        if url is None:
            _say("Neither redis-server nor valkey-server is on the PATH, so routing by the gateway's own index.")
        settings = settings.model_copy(update={"redis_url": url})
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(machine.worker_socket()) for _ in settings.roles]
        ports = [bound.getsockname()[1] for bound in sockets]
        gpus = [] if settings.device == "cpu" else machine.visible_gpus()
        members = [*plan_workers(settings, ports, gpus, children.folder / "cores"), plan_gateway(settings, ports)]
        for member, bound in zip(members, [*sockets, listener], strict=True):
            await _start_member(children, member, bound)
    listener.close()  # each socket now belongs to one child, so that its port closes if it dies


async def _start_member(children: Children, member: Member, bound: socket.socket) -> None:
    settings_names = {env_name(name) for name in ServeSettings.model_fields | WorkerSettings.model_fields}
    inherited = {name: value for name, value in os.environ.items() if name not in settings_names}
    # -P keeps the user's working folder off the import path.
    command = [sys.executable, "-P", "-m", "kvferry", member.command, "--listener-fd", str(bound.fileno())]
    await children.start(member.command, command, inherited | member.env, [bound.fileno()])


async def _await_ready(children: Children, settings: ServeSettings, host: str) -> None:
    """Wait until the gateway is connected to every worker, so that the first request already finds the whole fleet."""
    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
    console = Console(stderr=True, soft_wrap=True)
    _say(f"Loading {settings.served_model_name} into {settings.prefill} prefill and {settings.decode} decode workers.")
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        line = progress.add_task("Starting")
        missing = Counter(settings.roles)
        while missing:
            progress.update(line, description=f"Waiting for {', '.join(missing.elements())}")
            await asyncio.sleep(POLL_SECONDS)
            for child in children.all:
                if child.ended.done() and child.name != "redis":
                    raise SetupError(f"{child.name} did not start: {child.ended.result()}")
            missing = Counter(settings.roles) - Counter(await asyncio.to_thread(_connected_roles, settings, host))


def _connected_roles(settings: ServeSettings, host: str) -> list[str]:
    keys = settings.api_key
    headers = {"Authorization": f"Bearer {keys[0].get_secret_value()}".encode()} if keys else {}
    with contextlib.closing(http.client.HTTPConnection(host, settings.port, timeout=1)) as connection:
        try:
            connection.request("GET", "/fleet", headers=headers)
            response = connection.getresponse()
            body = response.read()
        except (OSError, http.client.HTTPException):
            return []
    if response.status != 200:
        raise SetupError(f"the gateway answered /fleet with status {response.status}: {body.decode(errors='replace')}")
    return [worker["role"] for worker in json.loads(body)["workers"]]


async def _watch(children: Children) -> None:
    """Carry on while there is a gateway and a decode worker, since no answer depends on anything else."""
    alive: dict[asyncio.Task[str], Child] = {child.ended: child for child in children.all}
    while True:
        ended, _ = await asyncio.wait(alive, return_when=asyncio.FIRST_COMPLETED)
        for task in ended:
            news = f"{alive.pop(task).name} stopped: {task.result()}"
            if not {"gateway", "decode"} <= {child.name for child in alive.values()}:
                raise SetupError(news)
            _say(f"{news}. Serving on without it.")


def _greeting(settings: ServeSettings, host: str, seconds: float) -> str:
    url = f"http://{f'[{host}]' if ':' in host else host}:{settings.port}"
    chats = settings.chat_template or has_chat_template(Path(settings.model))
    prompt = {"messages": [{"role": "user", "content": "Hello!"}]} if chats else {"prompt": "Once upon a time"}
    body = {"model": settings.served_model_name, **prompt, "max_tokens": 64}
    path = "/v1/chat/completions" if chats else "/v1/completions"
    lines = [f"curl {shlex.quote(url + path)}", "-H 'Content-Type: application/json'"]
    if settings.api_key:
        lines.append("-H 'Authorization: Bearer YOUR_KEY'")
    lines.append(f"-d {shlex.quote(json.dumps(body))}")
    command = " \\\n    ".join(lines)
    return f"Ready at {url} after {seconds:.1f} s. Try this, or press Ctrl-C to stop:\n\n  {command}\n"


def _say(text: str) -> None:
    _relay(text + "\n")


def _relay(line: str) -> None:
    # Under a progress display sys.stderr is rich's, which prints above it. A closed stderr must not stall the children.
    with contextlib.suppress(OSError):
        sys.stderr.write(line)
