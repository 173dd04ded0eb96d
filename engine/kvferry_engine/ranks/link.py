"""Whole messages of bytes between two processes. The standard library's connections would also offer to unpickle."""

from __future__ import annotations

import os
import select
import socket
import struct
from collections.abc import Sequence

_LENGTH = struct.Struct("Q")


class Link:
    """One end, which owns its descriptor. One thread may send on it while another receives."""

    def __init__(self, descriptor: int) -> None:
        self._file = open(descriptor, "r+b", buffering=0, closefd=False)  # noqa: SIM115 (it lives as long as we do)

    def __del__(self) -> None:
        self.close()

    @staticmethod
    def pair() -> tuple[Link, Link]:
        ends = [end.detach() for end in socket.socketpair()]
        for end in ends:
            os.set_blocking(end, True)  # a program may have given its sockets a default timeout
        return Link(ends[0]), Link(ends[1])

    def fileno(self) -> int:
        return self._file.fileno()

    def send_bytes(self, message: bytes) -> None:
        rest = memoryview(_LENGTH.pack(len(message)) + message)
        while rest:
            rest = rest[self._file.write(rest) :]

    def recv_bytes(self) -> bytes:
        """Raises `EOFError` once the other end has closed."""
        return self._read(*_LENGTH.unpack(self._read(_LENGTH.size)))

    def close(self) -> None:
        if not self._file.closed:
            os.close(self.fileno())
            self._file.close()

    def _read(self, size: int) -> bytes:
        parts = []
        while size:
            if not (part := self._file.read(size)):
                raise EOFError
            parts.append(part)
            size -= len(part)
        return b"".join(parts)


def readable(links: Sequence[Link], seconds: float) -> list[Link]:
    """Those that have a message or have closed, after waiting up to `seconds` for one."""
    poller = select.poll()
    for link in links:
        poller.register(link, select.POLLIN)
    ready = dict(poller.poll(1000 * seconds))
    return [link for link in links if link.fileno() in ready]
