"""The part of each block that one rank keeps on its device: that of its own KV heads.

The slab's blocks have all heads whatever the number of ranks, so workers of any size share pages. A head of a page is
one run of bytes, and so are a rank's heads together.
"""

from __future__ import annotations

from kvferry_engine.cache.layout import LayerCache, Layout, Place, Stored
from kvferry_kernels.ranks import ALONE, Ranks


def _heads(kind: Stored) -> int:
    return kind.kv_heads if isinstance(kind, LayerCache) else 1  # a latent cannot be divided


class Share:
    def __init__(self, layout: Layout, ranks: Ranks = ALONE) -> None:
        self.ranks = ranks
        self._layout = layout
        self.kinds = list(dict.fromkeys(layout.layers))  # one for each group
        self.whole = all(len(ranks.heads(_heads(kind))) == _heads(kind) for kind in self.kinds)
        # Any block serves any group, so it has room for the one that is divided least.
        self.slot_bytes = max(self._scaled(kind, layout.slot_bytes) for kind in self.kinds)
        self.block_bytes = layout.buffers * layout.slots * self.slot_bytes

    def on_device(self, kind: Stored, place: Place) -> Place:
        """Where this rank keeps its heads of the layer at `place`."""
        return Place(place.lane, place.slot, self._scaled(kind, place.offset), self._scaled(kind, place.size))

    def in_slab(self, kind: Stored, place: Place) -> Place:
        """Where those heads lie among all."""
        skipped = place.size // _heads(kind) * self.ranks.heads(_heads(kind)).start
        return Place(place.lane, place.slot, place.offset + skipped, self._scaled(kind, place.size))

    def places(self, kind: Stored) -> list[Place]:
        """Every place that a block has for a layer of this kind."""
        layout = self._layout
        size = layout.places[layout.layers.index(kind)].size
        offsets = range(0, layout.slot_bytes, size)
        return [Place(0, slot, offset, size) for slot in range(layout.slots) for offset in offsets]

    def writes(self, kind: Stored) -> bool:
        """Of the ranks that hold the same heads, the first copies them to the slab."""
        return self.ranks.dp_attention or self.ranks.rank * _heads(kind) % self.ranks.size == 0

    def _scaled(self, kind: Stored, size: int) -> int:
        return size * len(self.ranks.heads(_heads(kind))) // _heads(kind)
