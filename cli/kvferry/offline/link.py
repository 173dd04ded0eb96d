"""A connection between a gateway and a worker on one event loop. Messages pass as they are, so none is encoded."""

from __future__ import annotations

import asyncio
from typing import Any

from kvferry_protocol.messages import FromWorker, Message, ToWorker
from kvferry_protocol.wire import Connection, Incoming


class _End(Connection[Incoming]):
    def __init__(self, inbox: asyncio.Queue[Any], outbox: asyncio.Queue[Any]) -> None:
        self._inbox, self._outbox = inbox, outbox

    def send(self, message: Message) -> None:
        self._outbox.put_nowait(message)

    async def receive(self) -> Incoming:
        return await self._inbox.get()

    def close(self) -> None:
        """Both ends stop with their loop, so neither needs telling."""


def link() -> tuple[Connection[FromWorker], Connection[ToWorker]]:
    """The gateway's end and the worker's."""
    up: asyncio.Queue[FromWorker] = asyncio.Queue()
    down: asyncio.Queue[ToWorker] = asyncio.Queue()
    return _End(up, down), _End(down, up)
