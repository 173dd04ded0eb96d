"""Sorts a model's layers into groups, and lays the groups' pages over equal blocks.

A block is a number of slots in each of a model's buffers: keys and values, or the one of latent attention. A slot holds
one page of one or more layers. A group's page takes one or more whole blocks, so any free block serves any group, and
the split of memory follows demand.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from kvferry_protocol.reach import Full, Reach

if TYPE_CHECKING:
    from torch import Tensor

# Larger blocks mean fewer block tables and less bookkeeping. They may leave this share of a page unused.
_MOST_PADDING = 1 / 16


@dataclass(frozen=True, slots=True)
class LayerCache:
    """What one layer stores, and for how long."""

    reach: Reach
    kv_heads: int
    head_dim: int
    buffers: ClassVar[int] = 2

    @property
    def width(self) -> int:
        """The elements of one token in each buffer."""
        return self.kv_heads * self.head_dim


@dataclass(frozen=True, slots=True)
class LatentCache:
    """What a layer of latent attention stores. A page holds all its tokens' latents, then each other part likewise."""

    latent: int
    rotary: int
    index_key: int  # 0 without an indexer
    reach: ClassVar[Reach] = Full()
    buffers: ClassVar[int] = 1

    @property
    def parts(self) -> list[int]:
        return [size for size in (self.latent, self.rotary, self.index_key) if size]

    @property
    def width(self) -> int:
        return sum(self.parts)


Stored = LayerCache | LatentCache


@dataclass(frozen=True, slots=True)
class Group:
    reach: Reach
    blocks: int  # in one page
    first_lane: int  # each of a page's blocks is listed in a block table of its own, called a lane


@dataclass(frozen=True, slots=True)
class Place:
    """Where in a block one layer lies, which is the same in each buffer."""

    lane: int
    slot: int
    offset: int
    size: int

    def within(self, buffer: Tensor) -> Tensor:
        """The layer's `[blocks, size]` part of a buffer of `[slots, blocks, slot bytes]`."""
        return buffer[self.slot, :, self.offset : self.offset + self.size]


class Layout:
    def __init__(self, layers: Sequence[Stored], page_size: int, element_bytes: int) -> None:
        self.layers = list(layers)
        self.page_size = page_size
        (self.buffers,) = {kind.buffers for kind in layers}  # no model mixes the two
        sizes = {kind: kind.width * page_size * element_bytes for kind in layers}
        self.slot_bytes = math.lcm(*sizes.values())
        slots_needed = {kind: -(-layers.count(kind) * size // self.slot_bytes) for kind, size in sizes.items()}
        self.slots = max(
            slots
            for slots in range(1, max(slots_needed.values()) + 1)
            if all(-needed % slots <= needed * _MOST_PADDING for needed in slots_needed.values())
        )
        self.block_bytes = self.buffers * self.slots * self.slot_bytes

        groups: dict[Stored, Group] = {}
        self.lanes = 0
        for kind, needed in slots_needed.items():
            groups[kind] = Group(kind.reach, -(-needed // self.slots), self.lanes)
            self.lanes += groups[kind].blocks
        self.groups = list(groups.values())
        self.reaches = [group.reach for group in self.groups]

        self.places = []
        for index, kind in enumerate(layers):
            slot, offset = divmod(layers[:index].count(kind) * sizes[kind], self.slot_bytes)
            lane, slot = divmod(slot, self.slots)
            self.places.append(Place(groups[kind].first_lane + lane, slot, offset, sizes[kind]))

    def most_blocks(self, length: int, in_flight: int) -> int:
        """The most blocks held at once by a request of `length` tokens, `in_flight` of them being computed."""
        return sum(group.blocks * group.reach.most_pages(length, in_flight, self.page_size) for group in self.groups)
