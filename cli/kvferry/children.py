"""Runs the launcher's child processes, and makes sure that none of them, nor their folder, outlives it.

A launcher that is killed cannot tidy up, and only Linux can signal a child when its parent dies. So the children join
the process group of a small shell, the warden, which waits for the end of a pipe that only the launcher holds. However
the launcher ends, the kernel closes the pipe, and the warden removes the folder and kills the group.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Self

from kvferry.plan import ERROR_PREFIX

_LAST_WORDS_SECONDS = 0.25
_LONGEST_LINE_BYTES = 2**24
_WARDEN = 'trap "" HUP INT TERM; read -r _; rm -rf -- "$1"; kill -s KILL 0'


class Child:
    def __init__(self, process: asyncio.subprocess.Process, output: int, show: Callable[[str], None]) -> None:
        self.process = process
        self.began = time.monotonic()
        self._error = ""
        self._relaying = asyncio.create_task(self._relay(output, show))
        self.ended = asyncio.create_task(self._follow())

    async def stop(self, seconds: float | None) -> None:
        """Send SIGTERM, and SIGKILL if it is still there after `seconds`."""
        with contextlib.suppress(ProcessLookupError):
            self.process.terminate()
            if not (await asyncio.wait([self.ended], timeout=seconds))[0]:
                self.process.kill()
        await asyncio.shield(self.ended)

    async def _relay(self, output: int, show: Callable[[str], None]) -> None:
        lines = asyncio.StreamReader(_LONGEST_LINE_BYTES)
        with open(output, "rb", buffering=0) as pipe:
            loop = asyncio.get_running_loop()
            transport, _ = await loop.connect_read_pipe(lambda: asyncio.StreamReaderProtocol(lines), pipe)
            with contextlib.closing(transport):
                async for data in lines:
                    line = data.decode(errors="replace")
                    if self._error or line.startswith(ERROR_PREFIX):
                        self._error += line
                    else:
                        show(line)

    async def _follow(self) -> str:
        """Wait until the child ends, and say why it did."""
        status = await self.process.wait()
        await asyncio.wait([self._relaying], timeout=_LAST_WORDS_SECONDS)  # a child of its own may keep the pipe open
        if self._error:
            return self._error.removeprefix(ERROR_PREFIX).strip()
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
        self._living: list[Child] = []

    async def __aenter__(self) -> Self:
        self.folder = Path(tempfile.mkdtemp(prefix="kvferry-"))
        self._warden = subprocess.Popen(
            ["/bin/sh", "-c", _WARDEN, "kvferry-warden", self.folder], stdin=subprocess.PIPE, process_group=0
        )
        return self

    async def __aexit__(self, *_: object) -> None:
        self._warden.communicate()
        await asyncio.gather(*(child.ended for child in self._living))

    async def start(self, command: Sequence[str], env: Mapping[str, str], pass_fds: Sequence[int] = ()) -> Child:
        ours, theirs = os.pipe()  # with a pipe of asyncio's, `wait` would last until every grandchild had closed it
        try:
            process = await asyncio.create_subprocess_exec(
                *command,
                env=env,
                pass_fds=pass_fds,
                stdin=subprocess.DEVNULL,
                stdout=theirs,
                stderr=theirs,
                process_group=self._warden.pid,
            )
        except BaseException:
            os.close(ours)
            raise
        finally:
            os.close(theirs)
        child = Child(process, ours, self._show)
        self._living = [*(other for other in self._living if not other.ended.done()), child]
        return child
