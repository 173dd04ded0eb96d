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
from collections.abc import Awaitable, Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from pydantic import SecretStr
from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from kvferry import machine
from kvferry.children import Child, Children
from kvferry.kept_secret import fit_to_disk
from kvferry.plan import LOOPBACK, Member, ServeSettings, check_gpus, new_secret, plan_gateway, plan_workers
from kvferry.supervisor import POLL_SECONDS, Post, Supervisor
from kvferry_gateway.listening import api_keys
from kvferry_protocol.errors import SetupError
from kvferry_protocol.model_files import has_chat_template
from kvferry_protocol.model_types import supported_model_folder
from kvferry_protocol.settings import WorkerSettings, env_name
from kvferry_protocol.sockets import bind

# How long the gateway and then the workers get to stop. After SIGTERM, the deadline belongs to whoever sent it.
_PATIENT_SECONDS = None, 30.0
_PROMPT_SECONDS = 1.0, 4.0
_REDIS_SECONDS = 1.0


def main(settings: ServeSettings) -> None:
    began = time.monotonic()
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # or Ctrl-C would wait for the threads of a download
    settings = fit_to_disk(_fit_to_install(settings), _say)
    gpus = [] if settings.device == "cpu" else machine.visible_gpus()
    check_gpus(settings, gpus)
    with bind(settings.host, settings.port, listen=True) as listener:
        address, port, *_ = listener.getsockname()
        _check_before_download(settings)
        changes = {
            # Children get the folder, so they all load one revision and none of them asks the hub again.
            "model": str(
                supported_model_folder(settings, settings.hf_overrides, weights=settings.load_format != "dummy")
            ),
            "revision": None,
            "served_model_name": settings.served_model_name or settings.model,
            "port": port,
            "api_key": [SecretStr(key) for key in api_keys(settings, address)],
        }
        if settings.disk_cache_dir and changes["api_key"] and not settings.api_key:
            _say("That key is new at every launch, and so is its cache. Pass --api-key to reuse the pages on disk.")
        if (settings.tenants_file or settings.api_key_file) and not changes["api_key"]:
            changes["api_key"] = [new_secret()]  # the launcher's own, for /fleet
        gc.collect()  # the hub client leaves its progress bars open, and they redraw themselves until collected
        host = {"0.0.0.0": LOOPBACK, "::": "::1"}.get(address, address)
        with contextlib.suppress(asyncio.CancelledError):
            asyncio.run(_serve(settings.model_copy(update=changes), gpus, listener, host, began))


def _check_before_download(settings: ServeSettings) -> None:
    """Workers check their sizes too, but only once the weights are here."""
    sizes = sorted({settings.ranks(role) for role in settings.roles})
    if (sizes != [1] or settings.enable_dp_attention) and not os.path.isdir(settings.model):
        from kvferry_engine.loading import check_config  # only now, since it takes seconds

        folder = supported_model_folder(settings, settings.hf_overrides, weights=False)
        for size in sizes:
            check_config(folder, settings, size)


def _fit_to_install(settings: ServeSettings) -> ServeSettings:
    if settings.prefill and find_spec("nixl") is None:
        _say("NIXL is not installed (it has wheels for Linux only), so serving with --prefill 0.")
        settings = settings.model_copy(update={"prefill": 0})
    if settings.disaggregate == "always" and not settings.prefill:
        raise SetupError("--disaggregate always needs a prefill worker, and this fleet has --prefill 0")
    return settings


async def _serve(settings: ServeSettings, gpus: list[str], listener: socket.socket, host: str, began: float) -> None:
    task = asyncio.current_task()
    assert task is not None
    signals: list[int] = []

    def signalled(number: int) -> None:
        signals.append(number)
        task.cancel()  # so a second signal cuts short the wait for the children, which are then killed

    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, signalled, number)
    supervisor, ready = Supervisor(_say), False
    async with Children(_relay) as children:
        try:
            await _start(children, supervisor, settings, gpus, listener, host)
            await _await_ready(supervisor, settings, host)
            print(_greeting(settings, host, time.monotonic() - began), flush=True)
            ready = True
            await supervisor.watch()
        finally:
            try:
                if len(signals) < 2:
                    await _stop(supervisor, patient=ready and signals == [signal.SIGTERM])
            finally:
                await supervisor.stop({"gateway", "prefill", "decode", "redis"}, 0)


async def _stop(supervisor: Supervisor, *, patient: bool) -> None:
    """No process sees one that it relies on vanish. While the gateway has streams, workers are still restarted."""
    gateway_seconds, worker_seconds = _PATIENT_SECONDS if patient else _PROMPT_SECONDS
    if patient:
        _say("Stopping once the requests in progress have ended. A second signal stops at once.")
    await supervisor.stop({"gateway"}, gateway_seconds)
    await supervisor.stop({"prefill", "decode"}, worker_seconds)
    await supervisor.stop({"redis"}, _REDIS_SECONDS)


async def _start(
    children: Children,
    supervisor: Supervisor,
    settings: ServeSettings,
    gpus: list[str],
    listener: socket.socket,
    host: str,
) -> None:
    if settings.redis_url is None:
        url = await machine.start_redis(children, supervisor)
        if url is None:
            _say("Neither redis-server nor valkey-server is on the PATH, so routing by the gateway's own index.")
        settings = settings.model_copy(update={"redis_url": url})
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(machine.worker_socket()) for _ in settings.roles]
        ports = [bound.getsockname()[1] for bound in sockets]
        workers = plan_workers(settings, ports, gpus, children.folder / "cores")
        for member, bound in zip(workers, sockets, strict=True):
            listening = partial(machine.is_listening, socket.AF_INET, bound.getsockname())
            await supervisor.add(Post(member.command, _starter(children, member, bound), listening))
    start = _starter(children, plan_gateway(settings, ports), listener)
    await supervisor.add(Post("gateway", start, lambda: _connected_roles(settings, host) is not None))


def _starter(children: Children, member: Member, first: socket.socket) -> Callable[[], Awaitable[Child]]:
    """Starts `member` on `first`, and later on a new socket at that address."""
    settings_names = {env_name(name) for name in ServeSettings.model_fields | WorkerSettings.model_fields}
    inherited = {name: value for name, value in os.environ.items() if name not in settings_names}
    host, port, *_ = first.getsockname()
    unused = [first]

    async def start() -> Child:
        # The socket belongs to the child alone, so that its port closes if it dies.
        with unused.pop() if unused else bind(host, port, listen=member.command == "gateway") as bound:
            # -P keeps the user's working folder off the import path.
            command = [sys.executable, "-P", "-m", "kvferry", member.command, "--listener-fd", str(bound.fileno())]
            return await children.start(command, inherited | member.env, [bound.fileno()])

    return start


async def _await_ready(supervisor: Supervisor, settings: ServeSettings, host: str) -> None:
    """Wait until the gateway is connected to every worker, so that the first request already finds the whole fleet."""
    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
    console = Console(stderr=True, soft_wrap=True)
    _say(f"Loading {settings.served_model_name} into {settings.prefill} prefill and {settings.decode} decode workers.")
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        line = progress.add_task("Starting")
        missing = Counter(settings.listed_roles)
        while missing:
            progress.update(line, description=f"Waiting for {', '.join(missing.elements())}")
            await asyncio.sleep(POLL_SECONDS)
            for post, child in supervisor.children.items():
                if child.ended.done() and post.name != "redis":
                    raise SetupError(f"{post.name} did not start: {child.ended.result()}")
            missing = Counter(settings.listed_roles) - Counter(
                await asyncio.to_thread(_connected_roles, settings, host)
            )


def _connected_roles(settings: ServeSettings, host: str) -> list[str] | None:
    """None if the gateway does not answer."""
    keys = settings.api_key
    headers = {"Authorization": f"Bearer {keys[0].get_secret_value()}".encode()} if keys else {}
    with contextlib.closing(http.client.HTTPConnection(host, settings.port, timeout=1)) as connection:
        try:
            connection.request("GET", "/fleet", headers=headers)
            response = connection.getresponse()
            body = response.read()
        except (OSError, http.client.HTTPException):
            return None
    if response.status != 200:
        raise SetupError(f"the gateway answered /fleet with status {response.status}: {body.decode(errors='replace')}")
    return [worker["role"] for worker in json.loads(body)["workers"]]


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
