"""Lends pages to readers, from any tier. A lease pins slab room only, so the step loop never waits for a reader."""

from __future__ import annotations

from collections.abc import Callable
from itertools import takewhile

from kvferry_engine.cache.pool import Page
from kvferry_engine.signals import Signal
from kvferry_engine.tiers.tiers import Tiers
from kvferry_protocol.keys import split_page_id
from kvferry_protocol.messages import Grant, Lease, Message, Release, Released

LEASE_SECONDS = 10.0
ANSWER_SECONDS = 1.0  # a reader hears at least this often whether its pages are still coming
_MOST_LEASES = 2**14  # a fetch has two at a time


class Reader:
    """The leases of one connection."""

    def __init__(self, send: Callable[[Message], None]) -> None:
        self.send = send
        self.leases: dict[int, list[Page]] = {}
        self.is_peer = False  # and not a gateway
        self.closed = False
        self.changed = Signal()

    def close(self) -> None:
        self.closed = True
        self.changed.notify()


class Holder:
    def __init__(self, tiers: Tiers, filling: Callable[[str], bool], progress: Signal) -> None:
        """`filling` says whether this worker is still filling pages for a request id."""
        self.bytes_sent = 0
        self.lending = 0  # leases asked for and not yet ended
        self._tiers, self._filling, self._progress = tiers, filling, progress

    async def lend(self, lease: Lease, reader: Reader) -> None:
        if self.lending >= _MOST_LEASES:
            reader.send(Grant(lease.id, []))
            return
        self.lending += 1
        self._progress.notify()
        try:
            await self._lend(lease, reader)
        finally:
            self.lending -= 1
            self._progress.notify()

    async def _lend(self, lease: Lease, reader: Reader) -> None:
        tiers = self._tiers
        groups = {group for group, blocks in enumerate(tiers.slab.pool.page_blocks) if blocks}
        names = list(takewhile(lambda name: name[1] in groups, map(split_page_id, lease.pages)))

        def ready() -> bool:
            return bool(names) and tiers.holds(*names[0])

        def coming() -> bool:
            return ready() or (bool(names) and self._filling(lease.request_id))

        await self._progress.until(lambda: ready() or not coming(), ANSWER_SECONDS)
        pages = await tiers.stage(names, ANSWER_SECONDS) if ready() else []
        reader.send(Grant(lease.id, [page.blocks for page in pages], coming()))
        if pages:
            reader.leases[lease.id] = pages
            await reader.changed.until(lambda: reader.closed or lease.id not in reader.leases, LEASE_SECONDS)
            reader.leases.pop(lease.id, None)
            tiers.slab.release(pages)

    def release(self, release: Release, reader: Reader) -> None:
        pages = reader.leases.pop(release.id, [])
        self.bytes_sent += self._tiers.slab.size(pages[: release.pages])
        reader.send(Released(release.id, held=bool(pages)))
        reader.changed.notify()
