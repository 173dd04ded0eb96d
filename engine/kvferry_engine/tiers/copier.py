"""Copies blocks between the device and the slab, beside the model's work and strictly in the order asked."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain

import torch
from torch import Tensor

from kvferry_engine.cache.arena import Arena
from kvferry_engine.cache.layout import Place
from kvferry_engine.cache.pool import Page
from kvferry_kernels.devices import Device
from kvferry_kernels.hicache import LayerTable, copy_all_layers, copy_all_layers_mla, copy_one_layer, copy_one_layer_mla

# Its result, called on the thread that launches steps, makes the work queued next wait for one layer's copy.
Gate = Future[Callable[[], None]]


class Copier:
    def __init__(self, arena: Arena, slab: Tensor, device: Device) -> None:
        self._layout, self._device = arena.layout, device
        blocks = slab.view(-1, arena.layout.slots, arena.layout.buffers, arena.layout.slot_bytes)
        self._sides = arena.buffers, blocks.permute(2, 1, 0, 3).unbind()  # each buffer is [slots, blocks, slot bytes]
        self._cache, self._host = ([LayerTable(buffer.unbind()) for buffer in side] for side in self._sides)
        self._thread = ThreadPoolExecutor(1, "copy")
        # These compile the kernels now, while no block is in use.
        blank = [Page(group, list(range(entry.blocks))) for group, entry in enumerate(self._layout.groups)]
        self.last = self.to_host(blank[:1], blank[:1])  # done when all that was asked so far is
        self.to_device(blank[:1], blank[:1])
        for page in blank:
            self.to_device_by_layer([page], [page])
        self.last.result()

    def to_host(self, targets: Sequence[Page], sources: Sequence[Page]) -> Future[None]:
        self.last = self._thread.submit(self._copy, self._host, targets, self._cache, sources)
        return self.last

    def to_device(self, targets: Sequence[Page], sources: Sequence[Page]) -> Future[None]:
        self.last = self._thread.submit(self._copy, self._cache, targets, self._host, sources)
        return self.last

    def to_device_by_layer(self, targets: Sequence[Page], sources: Sequence[Page]) -> list[Gate]:
        """One gate for each layer, so that a step can start on the first while later ones are still on their way."""
        lanes: list[list[tuple[int, int]]] = [[] for _ in range(self._layout.lanes)]
        for target, source in zip(targets, sources, strict=True):
            pairs = zip(target.blocks, source.blocks, strict=True)
            for lane, pair in enumerate(pairs, self._layout.groups[target.group].first_lane):
                lanes[lane].append(pair)
        indices = [torch.tensor(pairs, dtype=torch.int64).view(-1, 2).T.contiguous() for pairs in lanes]
        gates = [self._thread.submit(self._copy_layer, place, indices[place.lane]) for place in self._layout.places]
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

    def _copy(
        self, dst: list[LayerTable], targets: Sequence[Page], src: list[LayerTable], sources: Sequence[Page]
    ) -> None:
        dst_indices, src_indices = torch.tensor(
            [list(chain.from_iterable(page.blocks for page in pages)) for pages in (targets, sources)]
        )
        with self._device.aside():
            if self._layout.buffers == 1:
                copy_all_layers_mla(dst[0], dst_indices, src[0], src_indices)
            else:
                copy_all_layers(dst[0], dst[1], dst_indices, src[0], src[1], src_indices)
        self._device.finish_aside()

    def _copy_layer(self, place: Place, indices: Tensor) -> Callable[[], None]:
        dst, src = ([place.within(buffer) for buffer in side] for side in self._sides)
        with self._device.aside():
            dst_indices, src_indices = self._device.upload(indices)
            if self._layout.buffers == 1:
                copy_one_layer_mla(dst[0], dst_indices, src[0], src_indices)
            else:
                copy_one_layer(dst[0], dst[1], dst_indices, src[0], src[1], src_indices)
            return self._device.mark()
