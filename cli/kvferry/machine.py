"""What `kvferry serve` needs of this machine: sockets, GPUs and Redis. It avoids torch, which is slow to import."""

from __future__ import annotations

import os
import shutil
import socket
import subprocess
from functools import partial
from pathlib import Path
from urllib.parse import quote

from pydantic import SecretStr

from kvferry.children import Children
from kvferry.plan import LOOPBACK, new_secret
from kvferry.supervisor import Post, Supervisor


def worker_socket() -> socket.socket:
    """A free port, held but not listening: the worker listens once it can serve."""
    bound = socket.socket()
    bound.bind((LOOPBACK, 0))
    bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # so that a successor can take the port at once
    return bound


def is_listening(family: socket.AddressFamily, address: str | tuple[str, int]) -> bool:
    with socket.socket(family) as probe:
        probe.settimeout(1)
        try:
            probe.connect(address)
        except OSError:
            return False
        return True


def visible_gpus() -> list[str]:
    """The GPUs that workers may use, as CUDA_VISIBLE_DEVICES names them."""
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if listed is not None:
        return listed.replace(",", " ").split()
    if shutil.which("nvidia-smi") is None:
        return []
    # Indices, which CUDA and nvidia-smi may order differently, but which cover the same GPUs in both.
    query = subprocess.run(["nvidia-smi", "--query-gpu=index", "--format=csv,noheader"], capture_output=True, text=True)
    return query.stdout.split() if query.returncode == 0 else []


async def start_redis(children: Children, supervisor: Supervisor) -> SecretStr | None:
    """Start a Redis that only this fleet can reach, and return its URL; None if there is no Redis to start."""
    program = shutil.which("redis-server") or shutil.which("valkey-server")
    if program is None:
        return None
    password = new_secret().get_secret_value()
    address, config = children.folder / "redis.sock", children.folder / "redis.conf"
    lines = [
        "port 0",
        f"unixsocket {_quoted(address)}",
        f"dir {_quoted(children.folder)}",
        f"requirepass {password}",
        'save ""',
        "logfile /dev/null",  # its start-up advice is about persistence, which is off
    ]
    config.write_text("\n".join(lines) + "\n")
    start = partial(children.start, [program, str(config)], os.environ)
    await supervisor.add(Post("redis", start, partial(is_listening, socket.AF_UNIX, str(address))))
    return SecretStr(f"unix://:{password}@{quote(str(address))}")


def _quoted(path: Path) -> str:
    return '"' + "".join(f"\\x{byte:02x}" for byte in os.fsencode(path)) + '"'
