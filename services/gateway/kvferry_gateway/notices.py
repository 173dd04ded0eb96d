"""Shares the records of suspect requests among gateways, through one Redis stream. No request ever waits for it."""

from __future__ import annotations

import asyncio
import contextlib
from collections import deque
from typing import Any

import msgspec
from redis.exceptions import RedisError

from kvferry_gateway.suspects import MAX_RECORDS, MEMORY_SECONDS, Record, Suspects
from kvferry_protocol.directory import BLOCK_SECONDS, TIMEOUT_SECONDS, VERSION, Link

STREAM = f"kvferry:v{VERSION}:suspects"
_BATCH = 256
_DECODER = msgspec.msgpack.Decoder(tuple[bytes, Record])


class Notices:
    def __init__(self, url: str, suspects: Suspects) -> None:
        self._link = Link(url)
        self._suspects = suspects
        self._unsent: deque[bytes] = deque(maxlen=MAX_RECORDS)
        self._posted = asyncio.Event()
        suspects.publish = self._post

    async def run(self) -> None:
        """Send and receive until cancelled."""
        async with self._link.redis, asyncio.TaskGroup() as tasks:
            tasks.create_task(self._send())
            await self._receive()

    def _post(self, digest: bytes, record: Record) -> None:
        self._unsent.append(msgspec.msgpack.encode((digest, record)))
        self._posted.set()

    async def _send(self) -> None:
        while True:
            while not self._unsent:
                self._posted.clear()
                await self._posted.wait()
            batch = [self._unsent.popleft() for _ in range(min(len(self._unsent), _BATCH))]
            transaction: Any = self._link.redis.pipeline()
            for notice in batch:
                transaction.xadd(STREAM, {b"notice": notice}, maxlen=MAX_RECORDS)
            transaction.expire(STREAM, MEMORY_SECONDS)
            try:
                async with asyncio.timeout(TIMEOUT_SECONDS):
                    await transaction.execute()
            except (RedisError, OSError) as error:
                self._unsent += batch  # records carry their time, so their order does not matter
                await self._link.failed(error)

    async def _receive(self) -> None:
        position = b"0"
        while True:
            try:
                async with asyncio.timeout(BLOCK_SECONDS + TIMEOUT_SECONDS):
                    streams: Any = await self._link.redis.xread({STREAM: position}, _BATCH, BLOCK_SECONDS * 1000)
            except (RedisError, OSError) as error:
                position = b"0"  # the next Redis may have another clock
                await self._link.failed(error)
                continue
            self._link.worked()
            for _, entries in streams:
                position = entries[-1][0]
                for _, fields in entries:
                    with contextlib.suppress(msgspec.DecodeError, UnicodeDecodeError):
                        self._suspects.hear(*_DECODER.decode(fields.get(b"notice", b"")))
