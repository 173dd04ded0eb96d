"""The device's KV cache and block tables. It is layer-first, so attention finds one layer's pages close together."""

from __future__ import annotations

from typing import Any

import torch

from kvferry_engine.cache.layout import LatentCache, Layout
from kvferry_engine.cache.share import Share
from kvferry_kernels.devices import Device
from kvferry_kernels.interface import Kernels, PagedKV, PagedRows
from kvferry_kernels.ranks import ALONE, Ranks


class Arena:
    def __init__(
        self, layout: Layout, blocks: int, seats: int, max_model_len: int, device: Device, ranks: Ranks = ALONE
    ) -> None:
        self.layout, self.share = layout, Share(layout, ranks)
        memory = device.empty(blocks * self.share.block_bytes)
        self.buffers = memory.view(layout.buffers, layout.slots, blocks, self.share.slot_bytes).unbind()
        pages = -(-max_model_len // layout.page_size)
        self.tables = torch.zeros((layout.lanes, seats, pages), dtype=torch.int32, device=device.place)

    def layer_views(self, kernels: Kernels[Any]) -> list[PagedKV | tuple[PagedRows, ...]]:
        views: list[PagedKV | tuple[PagedRows, ...]] = []
        for layer, place in zip(self.layout.layers, self.layout.places, strict=True):
            pages = [
                self.share.on_device(layer, place).within(buffer).view(kernels.kv_dtype) for buffer in self.buffers
            ]
            table = self.tables[place.lane]
            if isinstance(layer, LatentCache):
                regions = pages[0].split_with_sizes([size * self.layout.page_size for size in layer.parts], 1)
                parts = zip(regions, layer.parts, (False, False, True), strict=False)  # only index keys are scanned
                rows = [kernels.row_view(region, size, scanned=scanned) for region, size, scanned in parts]
                views.append(tuple(PagedRows(part, table) for part in rows))
            else:
                heads = len(self.share.ranks.heads(layer.kv_heads))
                views.append(PagedKV(*kernels.page_views(pages[0], pages[1], heads, layer.head_dim), table))
        return views
