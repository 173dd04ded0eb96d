"""Starts servers on this machine, on free ports and on the cores that this process may use, and stops them again."""

from __future__ import annotations

import http.client
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, Self

import psutil

from benchmarks.client import BenchmarkError

KVFERRY = [sys.executable, "-m", "kvferry"]
START_SECONDS = 300


def core_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class Server:
    """A server's process. Entering it waits until it is ready; unless a subclass knows better, /health says when."""

    def __init__(self, command: Sequence[object], port: int, env: Mapping[str, str] | None = None) -> None:
        self.port = port
        self._log = tempfile.NamedTemporaryFile(suffix=".log")  # noqa: SIM115 (closed by `stop`)
        self.launched = time.perf_counter()
        self.process = subprocess.Popen(
            list(map(str, command)),
            env={**os.environ, **(env or {})},
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=subprocess.STDOUT,
        )

    def __enter__(self) -> Self:
        try:
            while not self._is_ready():
                if self.process.poll() is not None or time.perf_counter() - self.launched > START_SECONDS:
                    raise BenchmarkError(f"{self.process.args!r} did not start:\n{self.log()[-4000:]}")
                time.sleep(0.05)
        except BaseException:
            self.stop()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    def stop(self) -> None:
        self.process.terminate()
        self.process.wait()
        self._log.close()

    def log(self) -> str:
        return Path(self._log.name).read_text(errors="replace")

    def get(self, path: str, api_key: str | None = None) -> tuple[int, bytes]:
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=30)) as connection:
            connection.request("GET", path, headers={"Authorization": f"Bearer {api_key}"} if api_key else {})
            response = connection.getresponse()
            return response.status, response.read()

    def processes(self) -> list[psutil.Process]:
        root = psutil.Process(self.process.pid)
        return [root, *root.children(recursive=True)]

    def cpu_seconds(self) -> float:
        return sum(sum(process.cpu_times()[:2]) for process in self.processes())

    def _is_ready(self) -> bool:
        try:
            return self.get("/health")[0] == 200
        except OSError:
            return False


class Kvferry(Server):
    """`kvferry serve MODEL FLAGS...`"""

    def __init__(self, model: object, *flags: object, env: Mapping[str, str] | None = None) -> None:
        super().__init__([*KVFERRY, "serve", model, "--port", 0, *flags], 0, env)

    def workers(self, api_key: str | None = None) -> list[dict[str, Any]]:
        return json.loads(self.get("/fleet", api_key)[1])["workers"]

    def _is_ready(self) -> bool:
        ready = re.search(r"^Ready at http://\S+:(\d+) ", self.log(), re.MULTILINE)
        self.port = int(ready[1]) if ready else 0
        return ready is not None


class LlamaCpp(Server):
    def __init__(self, program: Path, gguf: Path) -> None:
        port = free_port()
        flags = f"-t {core_count()} -np 32 -c 131072 -fa on --cache-prompt --offline --host 127.0.0.1 --port {port}"
        libraries = [str(program.parent.parent / "lib"), *filter(None, [os.environ.get("LD_LIBRARY_PATH")])]
        super().__init__([program, "-m", gguf, *flags.split()], port, {"LD_LIBRARY_PATH": os.pathsep.join(libraries)})


def find_llama_server(path: Path) -> Path:
    """`path` is llama-server itself, or a folder with one somewhere inside: a build, or a Python environment."""
    found = [path] if path.is_file() else sorted(path.glob("**/bin/llama-server"))
    if not found:
        raise BenchmarkError(f"there is no bin/llama-server under {path}; docs/benchmarks.md says how to build one")
    return found[0].resolve()
