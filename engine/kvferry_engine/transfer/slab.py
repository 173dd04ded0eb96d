"""A worker's one host buffer for travelling pages. It is page-first, so a run of blocks is one run of bytes."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain

import torch

from kvferry_engine.cache.arena import Arena
from kvferry_engine.signals import Signal
from kvferry_kernels.devices import Device
from kvferry_kernels.hicache import LayerTable, copy_all_layers

# One lease or read takes no more than this, or a quarter of the slab, so that several can go on at once.
_BATCH_BYTES = 64 * 2**20

Blocks = Sequence[Sequence[int]]  # the blocks of each of several pages


class Slab:
    def __init__(self, arena: Arena, blocks: int, device: Device) -> None:
        layout = arena.layout
        self.blocks = blocks
        self.block_bytes = layout.block_bytes
        self.memory = device.host_empty(blocks * layout.block_bytes)
        self.pinned_pages = 0
        self.freed = Signal()
        self._page_blocks = [group.blocks for group in layout.groups]
        self._batch_blocks = max(min(blocks // 4, _BATCH_BYTES // layout.block_bytes), *self._page_blocks)
        self._free = list(reversed(range(blocks)))
        self._device = device
        halves = self.memory.view(blocks, layout.slots, 2, layout.slot_bytes).unbind(2)
        self._host = [LayerTable(half.unbind(1)) for half in halves]
        self._cache = [LayerTable(half.unbind(0)) for half in (arena.keys, arena.values)]
        self._copier = ThreadPoolExecutor(1, "copy")
        self._copy(self._cache, [[0]], self._host, [[0]])  # compiles the kernel now, while no block is in use

    def batch(self, groups: Iterable[int], most_blocks: int | None = None) -> list[int]:
        """The block counts of as many of these groups' pages, from the first, as make one batch."""
        left = self._batch_blocks if most_blocks is None else min(self._batch_blocks, most_blocks)
        counts = []
        for group in groups:
            left -= self._page_blocks[group]
            if left < 0:
                break
            counts.append(self._page_blocks[group])
        return counts

    async def take(self, groups: Sequence[int], seconds: float) -> list[list[int]]:
        """Room for as many of these groups' pages as fit, waiting up to `seconds` for the first."""
        await self.freed.until(lambda: self._page_blocks[groups[0]] <= len(self._free), seconds)
        pages = [[self._free.pop() for _ in range(count)] for count in self.batch(groups, len(self._free))]
        self.pinned_pages += len(pages)
        return pages

    def give_back(self, pages: Blocks) -> None:
        self._free += sorted(chain(*pages), reverse=True)  # so that they are next taken as runs
        self.pinned_pages -= len(pages)
        self.freed.notify()

    async def gather(self, targets: Blocks, on_device: Blocks) -> None:
        await asyncio.wrap_future(self._copier.submit(self._copy, self._host, targets, self._cache, on_device))

    async def scatter(self, on_device: Blocks, sources: Blocks) -> None:
        await asyncio.wrap_future(self._copier.submit(self._copy, self._cache, on_device, self._host, sources))

    def _copy(self, dst: list[LayerTable], dst_blocks: Blocks, src: list[LayerTable], src_blocks: Blocks) -> None:
        dst_indices, src_indices = torch.tensor([list(chain(*dst_blocks)), list(chain(*src_blocks))])
        with self._device.aside():
            copy_all_layers(dst[0], dst[1], dst_indices, src[0], src[1], src_indices)
