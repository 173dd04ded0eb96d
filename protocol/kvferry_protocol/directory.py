"""The directory in Redis of which worker holds which pages. It is a hint: no answer depends on it.

Each worker owns one Redis stream, which is a snapshot of its pages followed by batches of changes. A reader that starts
at the beginning, or that fell behind, meets a snapshot first, so catching up and following are the same read. The
worker writes a new snapshot when the changes outgrow what it holds, and whenever the stream is not as it left it.
"""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from redis.asyncio import Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import RedisError

from kvferry_protocol.errors import SetupError
from kvferry_protocol.keys import KEY_BYTES
from kvferry_protocol.logs import log

VERSION = 1
BATCH_SECONDS = 0.1
HEARTBEAT_SECONDS = 2.0
EXPIRY_SECONDS = 20
RETRY_SECONDS = 1.0
TIMEOUT_SECONDS = 5.0
MAX_PENDING_PAGES = 2**18
_BLOCK_SECONDS = 10
_PAGE_BYTES = KEY_BYTES + 1
_ENTRY_BYTES = _PAGE_BYTES * 2**14  # a reader applies one entry without yielding, so entries stay small
_ENTRY_OVERHEAD_BYTES = 32
_SLACK_BYTES = 2**16


def stream_name(worker_id: str) -> str:
    return f"kvferry:v{VERSION}:pages:{worker_id}"


@dataclass(frozen=True, slots=True)
class Update:
    """A change to one worker's pages. If `reset` is set, all that was known of them is void."""

    reset: bool
    added: list[bytes]
    removed: list[bytes]


class _Link:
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
    """A worker's side. `snapshot` gives the id of every page that it holds; all calls are on the event loop."""

    def __init__(self, url: str, worker_id: str, snapshot: Callable[[], Iterable[bytes]]) -> None:
        self._link = _Link(url)
        self._stream = stream_name(worker_id)
        self._snapshot = snapshot
        # Whether each changed page is now held. None means that a snapshot is due, so changes need not be kept.
        self._pending: dict[bytes, bool] | None = None
        self._changed = asyncio.Event()
        self._sequence = 0  # entry ids count up, so that followers do not depend on Redis's clock
        self._entries = 0
        self._stream_bytes = 0
        self._held_bytes = 0

    def added(self, page_id: bytes) -> None:
        self._note(page_id, True)

    def removed(self, page_id: bytes) -> None:
        self._note(page_id, False)

    async def run(self) -> None:
        """Publish until cancelled."""
        async with self._link.redis:
            while True:
                try:
                    async with asyncio.timeout(TIMEOUT_SECONDS):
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

    def _note(self, page_id: bytes, held: bool) -> None:
        pending = self._pending
        if pending is None:
            return
        if not pending:
            self._changed.set()
        pending[page_id] = held
        if len(pending) > MAX_PENDING_PAGES:
            self._pending = None

    async def _publish(self) -> None:
        pending = self._pending
        reset = pending is None or self._stream_bytes > 2 * self._held_bytes + _SLACK_BYTES
        if pending is None or reset:
            await self._link.redis.ping()  # an absent Redis should not cost a snapshot at every try
            added, removed = b"".join(self._snapshot()), b""
            self._entries = self._stream_bytes = self._held_bytes = 0
        else:
            added = b"".join(page for page, held in pending.items() if held)
            removed = b"".join(page for page, held in pending.items() if not held)
        self._pending = {}
        self._changed.clear()

        entries: list[dict[Any, Any]] = [{b"reset": b""}] if reset else []
        for field, pages in ((b"-", removed), (b"+", added)):
            entries += ({field: pages[start : start + _ENTRY_BYTES]} for start in range(0, len(pages), _ENTRY_BYTES))
        self._entries += len(entries)
        self._stream_bytes += len(added) + len(removed) + _ENTRY_OVERHEAD_BYTES * len(entries)
        self._held_bytes = max(0, self._held_bytes + len(added) - len(removed))

        transaction = self._link.redis.pipeline()
        if reset:
            transaction.unlink(self._stream)
        for entry in entries:
            self._sequence += 1
            transaction.xadd(self._stream, entry, id=f"{self._sequence}-0", nomkstream=not reset)
        transaction.expire(self._stream, EXPIRY_SECONDS)
        transaction.xlen(self._stream)
        *_, length = await transaction.execute()
        if length != self._entries:  # Redis was emptied, or came back from an older copy
            self._pending = None


class Follower:
    """A gateway's side. It reads only the workers that it is told to, since membership never comes from Redis."""

    def __init__(self, url: str) -> None:
        self._link = _Link(url)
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
        while self._positions:
            try:
                async with asyncio.timeout(_BLOCK_SECONDS + TIMEOUT_SECONDS):
                    streams: Any = await self._link.redis.xread(self._positions, count=16, block=_BLOCK_SECONDS * 1000)
            except (RedisError, OSError) as error:
                await self._link.failed(error)
                continue
            self._link.worked()
            for name, entries in streams:
                stream = name.decode()
                for position, fields in entries:
                    if stream not in self._readers or self._joined.is_set():  # it may be starting over
                        break
                    self._positions[stream] = position
                    self._readers[stream](Update(b"reset" in fields, _split(fields, b"+"), _split(fields, b"-")))
                    await asyncio.sleep(0)


def _split(fields: dict[bytes, bytes], field: bytes) -> list[bytes]:
    pages = fields.get(field, b"")
    return [pages[start : start + _PAGE_BYTES] for start in range(0, len(pages), _PAGE_BYTES)]
