"""Lends cached pages to readers.

A lease pins slab room only. Device pages are gathered unpinned and checked afterwards, so no reader can keep the
scheduler from memory that it has promised, and the step loop never waits for the slab.
"""

from __future__ import annotations

from collections.abc import Callable, Container
from itertools import takewhile

from kvferry_engine.cache.pool import Page, Pool
from kvferry_engine.signals import Signal
from kvferry_engine.transfer.slab import Slab
from kvferry_protocol.keys import split_page_id
from kvferry_protocol.messages import Grant, Lease, Message, Release, Released

LEASE_SECONDS = 10.0
ANSWER_SECONDS = 1.0  # a reader hears at least this often whether its pages are still coming


class Reader:
    """The leases of one connection."""

    def __init__(self, send: Callable[[Message], None]) -> None:
        self.send = send
        self.leases: dict[int, int] = {}  # the bytes of each
        self.closed = False
        self.changed = Signal()

    def close(self) -> None:
        self.closed = True
        self.changed.notify()


class Holder:
    def __init__(self, pool: Pool, slab: Slab, live_requests: Container[str], progress: Signal) -> None:
        self.bytes_sent = 0
        self._pool, self._slab, self._live_requests, self._progress = pool, slab, live_requests, progress

    async def lend(self, lease: Lease, reader: Reader) -> None:
        names = [split_page_id(page) for page in lease.pages]
        names = list(takewhile(lambda name: name[1] < len(self._pool.layout.groups), names))

        def coming() -> bool:
            return bool(names) and (lease.request_id in self._live_requests or bool(self._pool.find(*names[0])))

        await self._progress.until(lambda: not coming() or self._pool.find(*names[0]), ANSWER_SECONDS)
        pages = [page for page in takewhile(bool, (self._pool.find(*name) for name in names)) if page]
        room = await self._slab.take([page.group for page in pages], ANSWER_SECONDS) if pages else []
        try:
            granted = await self._gather(pages[: len(room)], room)
            reader.send(Grant(lease.id, granted, coming()))
            if granted:
                reader.leases[lease.id] = sum(map(len, granted)) * self._slab.block_bytes
                await reader.changed.until(lambda: reader.closed or lease.id not in reader.leases, LEASE_SECONDS)
        finally:
            reader.leases.pop(lease.id, None)
            self._slab.give_back(room)
            self._progress.notify()

    def release(self, release: Release, reader: Reader) -> None:
        size = reader.leases.pop(release.id, 0)
        self.bytes_sent += size
        reader.send(Released(release.id, held=size > 0))
        reader.changed.notify()

    async def _gather(self, pages: list[Page], room: list[list[int]]) -> list[list[int]]:
        """The slab blocks of those first pages that were not evicted before their copy was done."""
        if pages:
            await self._slab.gather(room, [page.blocks for page in pages])
        return room[: len(list(takewhile(lambda page: self._pool.find(page.key, page.group) is page, pages)))]
