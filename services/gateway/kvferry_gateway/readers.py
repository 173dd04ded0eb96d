"""Drops a client that has stopped reading. Uvicorn would wait for it for ever, even to close its connection."""

from __future__ import annotations

import asyncio
import contextlib
import fcntl
import sys
import termios

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

READ_SECONDS = 60.0
_CHECKS = 12


class ImpatientProtocol(HttpToolsProtocol):
    _check: asyncio.TimerHandle | None = None

    def pause_writing(self) -> None:
        super().pause_writing()
        self._watch()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._watch()  # what is left may be too little to pause for

    def resume_writing(self) -> None:
        super().resume_writing()
        self._watch()

    def connection_lost(self, exc: Exception | None) -> None:
        if self._check:
            self._check.cancel()
        super().connection_lost(exc)

    def _watch(self, last_bytes: int = 0, idle_checks: int = 0) -> None:
        if self._check:
            self._check.cancel()
        if unsent_bytes := self.transport.get_write_buffer_size():
            unsent_bytes += self._kernel_bytes()
        idle_checks = idle_checks + 1 if unsent_bytes >= last_bytes > 0 else 0
        if idle_checks == _CHECKS:
            self.transport.abort()
        elif unsent_bytes:
            self._check = self.loop.call_later(READ_SECONDS / _CHECKS, self._watch, unsent_bytes, idle_checks)

    def _kernel_bytes(self) -> int:
        """Linux holds megabytes, and takes no more until a third have gone, which a slow client needs minutes for."""
        with contextlib.suppress(OSError, ValueError):  # macOS does not say, and a closed socket cannot
            descriptor = self.transport.get_extra_info("socket").fileno()
            return int.from_bytes(fcntl.ioctl(descriptor, termios.TIOCOUTQ, bytes(4)), sys.byteorder)
        return 0
