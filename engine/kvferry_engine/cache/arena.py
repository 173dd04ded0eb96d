"""The device's KV cache and block tables. It is layer-first, so attention finds one layer's pages close together."""

from __future__ import annotations

from typing import Any

import torch

from kvferry_engine.cache.layout import Layout
from kvferry_kernels.devices import Device
from kvferry_kernels.interface import Kernels, PagedKV


class Arena:
    def __init__(self, layout: Layout, blocks: int, seats: int, max_model_len: int, device: Device) -> None:
        self.layout = layout
        memory = device.empty(blocks * layout.block_bytes)
        self.keys, self.values = memory.view(2, layout.slots, blocks, layout.slot_bytes)
        pages = -(-max_model_len // layout.page_size)
        self.tables = torch.zeros((layout.lanes, seats, pages), dtype=torch.int32, device=device.place)

    def layer_views(self, kernels: Kernels[Any]) -> list[PagedKV]:
        views = []
        for layer, place in zip(self.layout.layers, self.layout.places, strict=True):
            keys, values = (place.within(half).view(kernels.dtype) for half in (self.keys, self.values))
            keys, values = kernels.page_views(keys, values, layer.kv_heads, layer.head_dim)
            views.append(PagedKV(keys, values, self.tables[place.lane]))
        return views
