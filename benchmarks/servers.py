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


def core_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class Server:
    """A server's process. Entering it waits until it is ready; unless a subclass knows better, /health says when."""

    start_seconds = 300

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
                if self.process.poll() is not None or time.perf_counter() - self.launched > self.start_seconds:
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
    """It has `slots` requests at once, each with a KV cache of its own of `slot_tokens`."""

    def __init__(self, program: Path, gguf: Path, *flags: object, slots: int = 32, slot_tokens: int = 4096) -> None:
        port = free_port()
        usual = f"-t {core_count()} -np {slots} -c {slots * slot_tokens} -fa on --cache-prompt --offline"
        command = [program, "-m", gguf, *usual.split(), "--host", "127.0.0.1", "--port", port, *flags]
        libraries = [str(program.parent.parent / "lib"), *filter(None, [os.environ.get("LD_LIBRARY_PATH")])]
        super().__init__(command, port, {"LD_LIBRARY_PATH": os.pathsep.join(libraries)})

    def copy_slot(self, source: int, targets: Sequence[int]) -> None:
        """Needs --slot-save-path."""
        for slot, action in [(source, "save"), *((target, "restore") for target in targets)]:
            with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=30)) as connection:
                connection.request("POST", f"/slots/{slot}?action={action}", json.dumps({"filename": "slot"}))
                if (response := connection.getresponse()).status != 200:
                    raise BenchmarkError(f"llama.cpp did not {action} a slot: {response.read()!r}")


class Vllm(Server):
    """vLLM's CPU build, with a KV cache of `kv_tokens`. `program` is bin/vllm in its Python environment.

    By default it keeps a core for its scheduler. Here one process schedules and computes, with a thread on every core.
    """

    start_seconds = 900  # it compiles the model
    BLOCK_TOKENS = 128

    def __init__(self, program: Path, model: object, kv_tokens: int, token_bytes: int, *flags: object) -> None:
        port = free_port()
        kv_bytes = (kv_tokens + self.BLOCK_TOKENS) * token_bytes * 2  # one block is never used; float32
        # With a length of -1, launches of any KV size share their compiled kernels.
        usual = (
            "--dtype float32 --distributed-executor-backend uni --max-num-batched-tokens 512 --max-num-seqs 32 "
            f"--max-model-len -1 --enable-prompt-tokens-details --kv-cache-memory-bytes {kv_bytes}"
        )
        env = {
            "LD_PRELOAD": " ".join(map(str, program.parent.parent.glob("lib/libiomp5.so"))),
            "KMP_BLOCKTIME": "5",
            "OMP_NUM_THREADS": str(core_count()),
            "VLLM_CPU_OMP_THREADS_BIND": "nobind",
            "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
            "VLLM_HOST_IP": "127.0.0.1",
            "VLLM_NO_USAGE_STATS": "1",
        }
        super().__init__(
            [program, "serve", model, *usual.split(), "--host", "127.0.0.1", "--port", port, *flags], port, env
        )


def find_llama_server(path: Path) -> Path:
    """`path` is llama-server itself, or a folder with one somewhere inside: a build, or a Python environment."""
    found = [path] if path.is_file() else sorted(path.glob("**/bin/llama-server"))
    if not found:
        raise BenchmarkError(f"there is no bin/llama-server under {path}; docs/benchmarks.md says how to build one")
    return found[0].resolve()
