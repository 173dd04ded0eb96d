"""The directory in Redis of which worker holds which pages. It is a hint: no answer depends on it.

Each worker owns one Redis stream, which is a snapshot of its pages followed by batches of changes. A reader that starts
at the beginning, or that fell behind, meets a snapshot first, so catching up and following are the same read. The
worker writes a new snapshot when the changes outgrow what it holds, and whenever the stream is not as it left it.

A page travels as one 64-bit record: 60 bits that stand for its key and group, and 4 that say where it is.
"""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray
from redis.asyncio import Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import RedisError

from kvferry_protocol.errors import SetupError
from kvferry_protocol.keys import KEY_BYTES
from kvferry_protocol.logs import log
from kvferry_protocol.messages import Tier

Records = NDArray[np.int64]

VERSION = 2
PLACE_MASK = 15
PLACES: dict[Tier | None, int] = {None: 0, "device": 1, "host": 2, "disk": 3}
BATCH_SECONDS = 0.1
HEARTBEAT_SECONDS = 2.0
EXPIRY_SECONDS = 20
RETRY_SECONDS = 1.0
TIMEOUT_SECONDS = 5.0
MAX_PENDING_PAGES = 2**18
BLOCK_SECONDS = 10
_ENTRY_PAGES = 2**13  # each side handles one entry without yielding, so entries stay small
_PAGE_ID = np.dtype({"names": ["head", "group"], "formats": ["<i8", "u1"], "offsets": [0, KEY_BYTES]})
_GROUP_STEP = np.int64(0x1E3779B97F4A7C15)  # any odd number with mixed bits
_ENTRY_OVERHEAD_BYTES = 32
_SLACK_BYTES = 2**16


def stream_name(worker_id: str) -> str:
    return f"kvferry:v{VERSION}:pages:{worker_id}"


def page_names(heads: Records, groups: Any) -> Records:
    """The records, with no place yet, of the pages whose keys start with the 8 bytes of `heads`."""
    return (heads + np.multiply(groups, _GROUP_STEP)) & ~PLACE_MASK


def page_records(tiers: Mapping[bytes, Tier | None]) -> Records:
    """The record of each page id and its tier."""
    pages = np.frombuffer(b"".join(tiers), _PAGE_ID)
    places = np.frombuffer(bytes(map(PLACES.__getitem__, tiers.values())), np.uint8)
    return page_names(pages["head"], pages["group"]) | places


@dataclass(frozen=True, slots=True)
class Update:
    """A change to one worker's pages. If `reset` is set, all that was known of them is void."""

    reset: bool
    records: Records  # at most one for a page
    lapsed: bool = False  # Redis has been away for long: what it said is now only a guess, until the next snapshot


class Link:
    """A Redis client that never retries behind our back, and that logs each outage once."""

    def __init__(self, url: str) -> None:
        try:
            # Callers set the deadlines. The library's own uses `wait_for`, which loses cancellations in Python 3.11.
            self.redis: Redis = Redis.from_url(url, protocol=2, retry=Retry(NoBackoff(), 0), socket_timeout=None)
        except ValueError:
            # The library's message may quote the URL, which may hold a password.
            raise SetupError("--redis-url must look like redis://[:PASSWORD@]HOST:PORT, rediss:// or unix://") from None
        self._down = False

    def worked(self) -> None:
        if self._down:
            log.info("Redis is back")
        self._down = False

    async def failed(self, error: Exception) -> None:
        if not self._down:
            log.warning("serving without Redis until it answers: %s", str(error) or "it timed out")
        self._down = True
        await asyncio.sleep(RETRY_SECONDS)


class Publisher:
    """A worker's side. All calls are on the event loop.

    `snapshot` gives the id and tier of every page that the worker holds; of two tiers for one page the later counts. It
    is read a little at a time while the worker goes on, so it must bear changes, but it need not reflect them.
    """

    def __init__(self, url: str, worker_id: str, snapshot: Callable[[], Iterable[tuple[bytes, Tier]]]) -> None:
        self._link = Link(url)
        self._stream = stream_name(worker_id)
        self._snapshot = snapshot
        # Where each changed page is now. None means that a snapshot is due, so changes need not be kept.
        self._pending: dict[bytes, Tier | None] | None = None
        self._changed = asyncio.Event()
        self._sequence = 0  # entry ids count up, so that followers do not depend on Redis's clock
        self._entries = 0
        self._stream_bytes = 0
        self._snapshot_bytes = 0

    def placed(self, page_id: bytes, tier: Tier | None) -> None:
        """Note the fastest tier that holds a page, or that none does."""
        pending = self._pending
        if pending is None:
            return
        if not pending:
            self._changed.set()
        pending[page_id] = tier
        if len(pending) > MAX_PENDING_PAGES:
            self._pending = None

    async def run(self) -> None:
        """Publish until cancelled."""
        async with self._link.redis:
            while True:
                try:
                    await self._publish()
                except (RedisError, OSError) as error:
                    self._pending = None
                    await self._link.failed(error)
                    continue
                self._link.worked()
                if self._pending is not None:
                    with contextlib.suppress(TimeoutError):
                        async with asyncio.timeout(HEARTBEAT_SECONDS):
                            await self._changed.wait()
                await asyncio.sleep(BATCH_SECONDS)

    async def _publish(self) -> None:
        changes = self._pending if self._stream_bytes <= 2 * self._snapshot_bytes + _SLACK_BYTES else None
        reset = changes is None
        if reset:
            async with asyncio.timeout(TIMEOUT_SECONDS):
                await self._link.redis.ping()  # an absent Redis should not cost a snapshot at every try
            self._entries = self._stream_bytes = 0
        self._pending = {}
        self._changed.clear()

        entries: list[dict[Any, bytes]] = [{b"reset": b""}] if reset else []
        pages = iter(self._snapshot() if changes is None else changes.items())
        while tiers := dict(islice(pages, _ENTRY_PAGES)):
            entries.append({b"pages": page_records(tiers).astype("<i8").tobytes()})
            await asyncio.sleep(0)
        self._entries += len(entries)
        self._stream_bytes += sum(len(entry.get(b"pages", b"")) + _ENTRY_OVERHEAD_BYTES for entry in entries)

        transaction: Any = self._link.redis.pipeline()
        if reset:
            self._snapshot_bytes = self._stream_bytes
            transaction.unlink(self._stream)
        for entry in entries:
            self._sequence += 1
            transaction.xadd(self._stream, entry, id=f"{self._sequence}-0", nomkstream=not reset)
        transaction.expire(self._stream, EXPIRY_SECONDS)
        transaction.xlen(self._stream)
        async with asyncio.timeout(TIMEOUT_SECONDS):
            *_, length = await transaction.execute()
        if length != self._entries:  # Redis was emptied, or came back from an older copy
            self._pending = None


class Follower:
    """A gateway's side. It reads only the workers that it is told to, since membership never comes from Redis."""

    def __init__(self, url: str) -> None:
        self._link = Link(url)
        self._readers: dict[str, Callable[[Update], None]] = {}
        self._positions: dict[Any, Any] = {}
        self._joined = asyncio.Event()

    def follow(self, worker_id: str, apply: Callable[[Update], None]) -> None:
        """Call `apply` with the worker's latest snapshot, and then with every change."""
        self._readers[stream_name(worker_id)] = apply
        self._positions[stream_name(worker_id)] = b"0"
        self._joined.set()

    def forget(self, worker_id: str) -> None:
        self._readers.pop(stream_name(worker_id), None)
        self._positions.pop(stream_name(worker_id), None)

    async def run(self) -> None:
        """Follow until cancelled."""
        async with self._link.redis:
            while True:
                self._joined.clear()
                async with asyncio.TaskGroup() as tasks:
                    reading = tasks.create_task(self._read())
                    await self._joined.wait()
                    reading.cancel()  # a blocked read knows nothing of the new stream

    async def _read(self) -> None:
        heard = time.monotonic()
        while self._positions:
            try:
                async with asyncio.timeout(BLOCK_SECONDS + TIMEOUT_SECONDS):
                    streams: Any = await self._link.redis.xread(self._positions, count=16, block=BLOCK_SECONDS * 1000)
            except (RedisError, OSError) as error:
                if time.monotonic() - heard > EXPIRY_SECONDS:
                    self._lapse()
                await self._link.failed(error)
                continue
            heard = time.monotonic()
            self._link.worked()
            for name, entries in streams:
                stream = name.decode()
                for position, fields in entries:
                    if stream not in self._readers or self._joined.is_set():  # it may be starting over
                        break
                    self._positions[stream] = position
                    pages = fields.get(b"pages", b"")
                    self._readers[stream](Update(b"reset" in fields, np.frombuffer(pages, "<i8", len(pages) // 8)))
                    await asyncio.sleep(0)

    def _lapse(self) -> None:
        for stream, position in self._positions.items():
            if position != b"0":
                self._positions[stream] = b"0"
                self._readers[stream](Update(False, np.zeros(0, np.int64), lapsed=True))
