"""Runs the launcher's child processes, and makes sure that none of them, nor their folder, outlives it.

A launcher that is killed cannot tidy up, and only Linux can signal a child when its parent dies. So the children join
the process group of a small shell, the warden, which waits for the end of a pipe that only the launcher holds. However
the launcher ends, the kernel closes the pipe, and the warden removes the folder and kills the group.
"""

from __future__ import annotations

import asyncio
import contextlib
import signal
import subprocess
import tempfile
from collections.abc import Callable, Mapping, Sequence
from itertools import groupby
from pathlib import Path
from typing import Self

from kvferry.plan import ERROR_PREFIX

STOP_SECONDS = 5.0
_LONGEST_LINE_BYTES = 2**24
_WARDEN = 'trap "" HUP INT TERM; read -r _; rm -rf -- "$1"; kill -s KILL 0'


class Child:
    def __init__(self, name: str, process: asyncio.subprocess.Process, show: Callable[[str], None]) -> None:
        self.name = name
        self.process = process
        self.ended = asyncio.create_task(self._follow(show))

    def stop(self) -> asyncio.Task[str]:
        with contextlib.suppress(ProcessLookupError):
            self.process.terminate()
        return self.ended

    async def _follow(self, show: Callable[[str], None]) -> str:
        """Pass on the child's output until it ends, and say why it did."""
        assert self.process.stdout is not None
        error = ""
        async for data in self.process.stdout:
            line = data.decode(errors="replace")
            if error or line.startswith(ERROR_PREFIX):
                error += line
            else:
                show(line)
        status = await self.process.wait()
        if error:
            return error.removeprefix(ERROR_PREFIX).strip()
        if status == -signal.SIGKILL:
            return "it was killed, perhaps for lack of memory"
        return (
            f"it got signal {-status} ({signal.strsignal(-status)})"
            if status < 0
            else f"it exited with status {status}"
        )


class Children:
    def __init__(self, show: Callable[[str], None]) -> None:
        self._show = show
        self.all: list[Child] = []

    async def __aenter__(self) -> Self:
        self.folder = Path(tempfile.mkdtemp(prefix="kvferry-"))
        self._warden = subprocess.Popen(
            ["/bin/sh", "-c", _WARDEN, "kvferry-warden", self.folder], stdin=subprocess.PIPE, process_group=0
        )
        return self

    async def __aexit__(self, *_: object) -> None:
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(STOP_SECONDS):
                    # Last first, so that no child sees one that it relies on vanish.
                    for _name, alike in groupby(reversed(self.all), key=lambda child: child.name):
                        await asyncio.wait([child.stop() for child in alike])
        finally:
            self._warden.communicate()
            await asyncio.gather(*(child.ended for child in self.all))

    async def start(
        self, name: str, command: Sequence[str], env: Mapping[str, str], pass_fds: Sequence[int] = ()
    ) -> Child:
        process = await asyncio.create_subprocess_exec(
            *command,
            env=env,
            pass_fds=pass_fds,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            limit=_LONGEST_LINE_BYTES,
            process_group=self._warden.pid,
        )
        self.all.append(Child(name, process, self._show))
        return self.all[-1]
