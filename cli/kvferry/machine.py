"""What `kvferry serve` needs of this machine: sockets, GPUs and Redis. It avoids torch, which is slow to import."""

from __future__ import annotations

import os
import shutil
import socket
import subprocess
from contextlib import suppress
from functools import partial
from pathlib import Path
from urllib.parse import quote

from pydantic import SecretStr

from kvferry.children import Children
from kvferry.plan import GPU_VARIABLES, LOOPBACK, new_secret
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
    """The GPUs that workers may use, as `GPU_VARIABLES` name them."""
    for name in GPU_VARIABLES:
        if name in os.environ:
            return os.environ[name].replace(",", " ").split()
    if shutil.which("nvidia-smi") is None:
        return [str(index) for index in range(count_amd_gpus())]
    # Indices, which CUDA and nvidia-smi may order differently, but which cover the same GPUs in both.
    query = subprocess.run(["nvidia-smi", "--query-gpu=index", "--format=csv,noheader"], capture_output=True, text=True)
    return query.stdout.split() if query.returncode == 0 else []


def count_amd_gpus(root: Path = Path("/")) -> int:
    """The driver lists every card of the machine, but a container has the device files of its own alone."""
    if (listed := os.environ.get("ROCR_VISIBLE_DEVICES")) is not None:
        return len(listed.replace(",", " ").split())
    count = 0
    for file in root.glob("sys/class/kfd/kfd/topology/nodes/*/properties"):
        with suppress(PermissionError):  # another container's
            node = dict(line.split() for line in file.read_text().splitlines())
            count += int(node["simd_count"]) > 0 and (root / f"dev/dri/renderD{node['drm_render_minor']}").exists()
    return count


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
