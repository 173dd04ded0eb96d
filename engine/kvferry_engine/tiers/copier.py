"""Copies blocks between the device and the slab, beside the model's work and strictly in the order asked."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from kvferry_engine.cache.arena import Arena
from kvferry_engine.cache.layout import Place, Stored
from kvferry_engine.cache.pool import Page
from kvferry_kernels.devices import Device
from kvferry_kernels.hicache import LayerTable, copy_all_layers, copy_all_layers_mla, copy_one_layer, copy_one_layer_mla

# Its result, called on the thread that launches steps, makes the work queued next wait for one layer's copy.
Gate = Future[Callable[[], None]]


class _Route(NamedTuple):
    """What one launch copies of a block, with a table for each buffer."""

    group: int | None  # None for all
    cache: list[LayerTable]
    host: list[LayerTable]
    writes: bool  # to the slab


class Copier:
    def __init__(self, arena: Arena, slab: Tensor, device: Device) -> None:
        self._layout, self._share, self._device = arena.layout, arena.share, device
        blocks = slab.view(-1, arena.layout.slots, arena.layout.buffers, arena.layout.slot_bytes)
        self._sides = arena.buffers, blocks.permute(2, 1, 0, 3).unbind()  # each buffer is [slots, blocks, slot bytes]
        self._routes = self._plan_routes()
        self._thread = ThreadPoolExecutor(1, "copy")
        # These compile the kernels now, while no block is in use.
        blank = [Page(group, list(range(entry.blocks))) for group, entry in enumerate(self._layout.groups)]
        self.last: Future[None] = Future()  # done when all that was asked so far is
        for page in blank:
            self.to_host([page], [page])
            self.to_device([page], [page]).result()
            self.to_device_by_layer([page], [page])
        self.last.result()

    def to_host(self, targets: Sequence[Page], sources: Sequence[Page]) -> Future[None]:
        self.last = self._thread.submit(self._copy, targets, sources, to_host=True)
        return self.last

    def to_device(self, targets: Sequence[Page], sources: Sequence[Page]) -> Future[None]:
        self.last = self._thread.submit(self._copy, targets, sources, to_host=False)
        return self.last

    def to_device_by_layer(self, targets: Sequence[Page], sources: Sequence[Page]) -> list[Gate]:
        """One gate for each layer, so that a step can start on the first while later ones are still on their way."""
        lanes: list[list[tuple[int, int]]] = [[] for _ in range(self._layout.lanes)]
        for target, source in zip(targets, sources, strict=True):
            pairs = zip(target.blocks, source.blocks, strict=True)
            for lane, pair in enumerate(pairs, self._layout.groups[target.group].first_lane):
                lanes[lane].append(pair)
        indices = [torch.tensor(pairs, dtype=torch.int64).view(-1, 2).T.contiguous() for pairs in lanes]
        layers = zip(self._layout.layers, self._layout.places, strict=True)
        gates = [self._thread.submit(self._copy_layer, kind, place, indices[place.lane]) for kind, place in layers]
        self.last = self._thread.submit(self._device.finish_aside)
        return gates

    def in_turn(self, work: Callable[[], None]) -> None:
        """Write to the slab from the host, in order with the copies."""
        self.last = self._thread.submit(work)

    async def settle(self) -> None:
        """Wait for all that was asked so far."""
        if not self.last.done():
            await asyncio.shield(asyncio.wrap_future(self.last))

    def close(self) -> None:
        self._thread.shutdown()

    def _plan_routes(self) -> list[_Route]:
        """Whole slots are copied alike for all groups. A share of the heads lies elsewhere in the blocks of each."""
        share, routes = self._share, []
        if share.whole:
            cache, host = ([LayerTable(buffer.unbind()) for buffer in side] for side in self._sides)
            return [_Route(None, cache, host, share.writes(share.kinds[0]))]
        for group, kind in enumerate(share.kinds):
            cache, host = (
                [LayerTable([find(kind, place).within(buffer) for place in share.places(kind)]) for buffer in side]
                for side, find in zip(self._sides, (share.on_device, share.in_slab), strict=True)
            )
            routes.append(_Route(group, cache, host, share.writes(kind)))
        return routes

    def _copy(self, targets: Sequence[Page], sources: Sequence[Page], *, to_host: bool) -> None:
        for group, cache, host, writes in self._routes:
            blocks = [
                list(chain.from_iterable(page.blocks for page in pages if group in (None, page.group)))
                for pages in (targets, sources)
            ]
            if not blocks[0] or (to_host and not writes):
                continue
            (dst, src), (dst_indices, src_indices) = (host, cache) if to_host else (cache, host), torch.tensor(blocks)
            with self._device.aside():
                if self._layout.buffers == 1:
                    copy_all_layers_mla(dst[0], dst_indices, src[0], src_indices)
                else:
                    copy_all_layers(dst[0], dst[1], dst_indices, src[0], src[1], src_indices)
        self._device.finish_aside()

    def _copy_layer(self, kind: Stored, place: Place, indices: Tensor) -> Callable[[], None]:
        places = self._share.on_device(kind, place), self._share.in_slab(kind, place)
        dst, src = ([own.within(buffer) for buffer in side] for own, side in zip(places, self._sides, strict=True))
        with self._device.aside():
            dst_indices, src_indices = self._device.upload(indices)
            if self._layout.buffers == 1:
                copy_one_layer_mla(dst[0], dst_indices, src[0], src_indices)
            else:
                copy_one_layer(dst[0], dst[1], dst_indices, src[0], src[1], src_indices)
            return self._device.mark()
