"""A worker that speaks the real protocol and does no arithmetic. A first token comes at once, and more on `step`."""

from __future__ import annotations

import asyncio
import random
from contextlib import closing, suppress

from kvferry_gateway.router import NO_STATUS
from kvferry_protocol.messages import (
    STATUS_SECONDS,
    Accepted,
    Announce,
    Cancel,
    Fill,
    Filled,
    Generate,
    Output,
    Started,
    Tokens,
    ToWorker,
)
from kvferry_protocol.reach import Full
from kvferry_protocol.settings import Role
from kvferry_protocol.wire import Connection, accept

SECRET = "the-control-benchmark"


class IdleWorker:
    """It serves one gateway, and draws its answers from `tokens`."""

    _connection: Connection[ToWorker]

    def __init__(self, role: Role, vocab_size: int, tokens: list[int]) -> None:
        self._announce = Announce(role, role, "none", 16, [Full()], 2**15, vocab_size, "", "none", "tcp", seats=256)
        self._tokens, self._rng = tokens, random.Random(0)
        self._running: set[str] = set()

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(OSError), closing(writer):
            self._connection = await accept(reader, writer, SECRET)
            self._connection.send(self._announce)
            reporting = asyncio.create_task(self._report())
            try:
                while True:
                    self._handle(await self._connection.receive())
            finally:
                reporting.cancel()

    def step(self) -> None:
        tokens = self._rng.choices(self._tokens, k=len(self._running))
        self._connection.send(Tokens([Output(id, [token]) for id, token in zip(self._running, tokens, strict=True)]))

    def _handle(self, message: ToWorker) -> None:
        send = self._connection.send
        if isinstance(message, Cancel):
            self._running.discard(message.id)
        elif isinstance(message, Fill | Generate):
            send(Accepted(message.id))
            send(Started(message.id, 0))
            if isinstance(message, Fill):
                send(Filled(message.id))
                return
            self._running.add(message.id)
            send(Tokens([Output(message.id, self._tokens[:1], "length" if message.sampling.max_tokens == 1 else None)]))

    async def _report(self) -> None:
        while True:
            self._connection.send(NO_STATUS)
            await asyncio.sleep(STATUS_SECONDS)
