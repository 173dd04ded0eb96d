"""A worker's one host buffer: the host tier, and the source and target of every transfer and disk access.

It is page-first, so a run of blocks is one run of bytes. Pages are held only while something reads or writes them.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import accumulate, takewhile

from kvferry_engine.cache.arena import Arena
from kvferry_engine.cache.pool import Page, Pool
from kvferry_engine.ranks.leading import Followers
from kvferry_engine.signals import Signal
from kvferry_engine.tiers.copier import Copier
from kvferry_kernels.devices import Device
from kvferry_protocol.messages import MAX_LEASE_PAGES

# One lease, read or write takes no more than this, or a quarter of the slab, so that several can go on at once.
_BATCH_BYTES = 16 * 2**20


class Slab:
    def __init__(
        self, arena: Arena, blocks: int, device: Device, on_device: Pool, followers: Followers | None = None
    ) -> None:
        layout = arena.layout
        self.pool = Pool(layout, blocks, on_device.page_blocks[len(layout.groups) :], spare_first=True)
        self.block_bytes = layout.block_bytes
        if followers:
            self.memory, self.copier = followers.share_slab(arena, blocks * layout.block_bytes, device)
        else:
            self.memory = device.host_empty(blocks * layout.block_bytes)
            self.copier = Copier(arena, self.memory, device)
        self.freed = Signal()
        self._on_device = on_device
        self._page_blocks = on_device.page_blocks
        self._batch_blocks = max(
            min(blocks // 4, _BATCH_BYTES // layout.block_bytes, MAX_LEASE_PAGES), *self._page_blocks
        )
        self._bytes = self.memory.numpy().data

    def batch(self, groups: Iterable[int]) -> int:
        """How many of these groups' pages, from the first, make one batch."""
        totals = accumulate(self._page_blocks[group] for group in groups)
        return sum(1 for _ in takewhile(self._batch_blocks.__ge__, totals))

    def fits(self, group: int) -> bool:
        return self._page_blocks[group] <= self.pool.room

    def blank(self, groups: Iterable[int]) -> list[Page]:
        """Hold room for as many of these groups' pages as fit. Copies asked for earlier may still touch it."""
        pages = []
        for group in takewhile(self.fits, groups):
            pages.append(self.pool.allocate(group))
            self.pool.hold(pages[-1])
        return pages

    async def take(self, groups: Sequence[int], seconds: float) -> list[Page]:
        """Like `blank`, but waits up to `seconds` for the first page, and then until nothing else touches the room."""
        await self.freed.until(lambda: self.fits(groups[0]), seconds)
        pages = self.blank(groups)
        await self.copier.settle()
        return pages

    def release(self, pages: Sequence[Page]) -> None:
        """Let go of pages in prefix order. Those that the device has too are the first to be evicted from here."""
        for page in reversed(pages):
            self.pool.release(page)
            if self._on_device.find(page.key, page.group):
                self.pool.touch(page.key, page.group, spare=True)
        self.freed.notify()

    def size(self, pages: Iterable[Page]) -> int:
        return sum(len(page.blocks) for page in pages) * self.block_bytes

    def buffers(self, page: Page) -> list[memoryview]:
        return [self._bytes[block * self.block_bytes : (block + 1) * self.block_bytes] for block in page.blocks]
