"""Bounds what a connection can hold while it has no request in progress, which needs no key.

Uvicorn times out only a connection that is silent after a response, and it keeps headers of any length.
"""

from __future__ import annotations

import asyncio
import contextlib
import resource
from typing import Any

from kvferry_gateway.errors import ApiError
from kvferry_gateway.readers import ImpatientProtocol

HEAD_SECONDS = 20.0
MAX_HEAD_BYTES = 64 * 2**10
MAX_IDLE = 8192
_TOO_LARGE = ApiError("the headers are over the limit of 64 KiB", status=431, code="headers_too_large").body()
_REFUSAL = (
    b"HTTP/1.1 431 Request Header Fields Too Large\r\n"
    b"content-type: application/json\r\ncontent-length: %d\r\nconnection: close\r\n\r\n%b"
) % (len(_TOO_LARGE), _TOO_LARGE)


def raise_descriptor_limit() -> None:
    """The usual soft limit of 1,024 is there for programs that call `select`, and is too few for a server."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):  # macOS allows less than its hard limit says
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 2**16)), hard))


def bounded_protocol() -> type[asyncio.Protocol]:
    """For one server, whose idle connections may take half of the process's descriptors."""
    descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return type("Connection", (_Connection,), {"idle": {}, "max_idle": min(MAX_IDLE, descriptors // 2)})


class _Connection(ImpatientProtocol):
    idle: dict[_Connection, None]  # the longest idle first
    max_idle: int
    _head_timer: asyncio.TimerHandle | None = None
    _head_bytes = 0  # received since the parser last passed anything on

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._rest()
        self._expect_head()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_waiting()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        while data and not self.transport.is_closing():
            room = MAX_HEAD_BYTES - self._head_bytes
            piece, data = data[:room], data[room:]
            self._head_bytes += len(piece)
            super().data_received(piece)
            if self._head_bytes == MAX_HEAD_BYTES:
                if self in self.idle and not self.transport.is_closing():
                    self.transport.write(_REFUSAL)
                self._drop()
        if self in self.idle:  # that was a part of a head, or of the body of a request that was refused
            self._expect_head()

    def on_headers_complete(self) -> None:
        self._head_bytes = 0
        self._stop_waiting()
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)

    def on_response_complete(self) -> None:
        super().on_response_complete()
        if self.cycle.response_complete and not self.transport.is_closing():
            self._rest()

    def _rest(self) -> None:
        self.idle[self] = None
        if len(self.idle) > self.max_idle:
            next(iter(self.idle))._drop()

    def _expect_head(self) -> None:
        """The time runs from the first byte, so that a trickle does not extend it."""
        self._head_timer = self._head_timer or self.loop.call_later(HEAD_SECONDS, self._drop)

    def _stop_waiting(self) -> None:
        self.idle.pop(self, None)
        if self._head_timer:
            self._head_timer.cancel()
            self._head_timer = None

    def _drop(self) -> None:
        self._stop_waiting()
        self.transport.close()
