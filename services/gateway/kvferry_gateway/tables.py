"""One hash table of directory records for each worker, all in one array, so that one lookup asks every worker.

They are cuckoo tables: a record is in one of the two slots that its name gives, so a lookup never loops. A page costs
20 to 40 bytes, and a table grows alone, so that no pause is longer than one worker's share.
"""

from __future__ import annotations

import numpy as np

from kvferry_protocol.directory import PLACE_MASK, Records

_LEAST_SLOTS = 2**10
_MOST_LOAD = 0.4  # insertion starts to fail at a half
_MOST_KICKS = 200
_ROOMY_SLOTS = 2**16  # in a smaller table, good records may collide by chance


class Tables:
    """Tables are numbered from 0, and removing one renumbers those after it."""

    def __init__(self) -> None:
        self._slots: Records = np.zeros(0, np.int64)
        self._starts: Records = np.zeros(0, np.int64)
        self._masks: Records = np.zeros(0, np.int64)

    def add(self) -> None:
        self._starts, self._masks = np.append(self._starts, 0), np.append(self._masks, -1)
        self._allot(len(self._starts) - 1, _LEAST_SLOTS)

    def remove(self, table: int) -> None:
        self._starts, self._masks = np.delete(self._starts, table), np.delete(self._masks, table)

    def slots(self, table: int) -> Records:
        """A view, which is good until a table is added or grows. An empty slot is 0."""
        start = self._starts[table]
        return self._slots[start : start + self._masks[table] + 1]

    def places(self, tables: Records | slice, names: Records) -> Records:
        """`[names, tables]`: where each page is, or 0. `names` is one column for all tables, or one for each."""
        starts, masks = self._starts[tables], self._masks[tables]
        first, second = (self._slots.take(starts + slot) ^ names for slot in _choices(names, masks))
        # Only a record of the same name leaves nothing but its place.
        nearest = np.minimum(np.minimum(first.view(np.uint64), second.view(np.uint64)), PLACE_MASK + 1)
        return nearest.view(np.int64) & PLACE_MASK

    def put(self, table: int, records: Records, most_pages: int) -> None:
        """Enter records of distinct pages; one without a place removes its page. At most `most_pages` will be there."""
        slots = self.slots(table)
        new = records & PLACE_MASK != 0
        kept = records * new
        for slot in _choices(records, len(slots) - 1):
            found = (slots[slot] ^ records) & ~PLACE_MASK == 0
            slots[slot[found]] = kept[found]
            new &= ~found
        homeless, size = records[new], len(slots)
        while most_pages > size * _MOST_LOAD or len(homeless := _insert(slots, homeless)):
            if size >= _ROOMY_SLOTS and most_pages <= size * _MOST_LOAD / 4:
                break  # only damaged records collide in so sparse a table, and no size would part them
            homeless, size = np.concatenate([homeless, slots[slots != 0]]), 2 * size
            slots = self._allot(table, size)

    def _allot(self, table: int, size: int) -> Records:
        """Move a table to the first gap that fits `size` slots, and empty it."""
        self._masks[table], free = -1, 0
        for start, mask in sorted(zip(self._starts.tolist(), self._masks.tolist(), strict=True)):
            if mask >= 0:
                if start - free >= size:
                    break
                free = start + mask + 1
        if free + size > len(self._slots):
            self._slots.resize(free + size, refcheck=False)  # in place, since a copy would double the memory
        self._starts[table], self._masks[table] = free, size - 1
        slots = self.slots(table)
        slots[:] = 0
        return slots


def _choices(records: Records, mask: Records | int) -> tuple[Records, Records]:
    return records >> 4 & mask, records >> 34 & mask


def _insert(slots: Records, records: Records) -> Records:
    """Returns the records, new or old, that found no slot."""
    mask = len(slots) - 1
    first, second = _choices(records, mask)
    targets = np.where(slots[first] == 0, first, second)
    for _ in range(_MOST_KICKS):
        if not len(records):
            break
        before = slots[targets]
        slots[targets] = records
        # Of several records for one slot, one stays. The others move on, as does the record that was there.
        records = np.where(slots[targets] == records, before, records)
        moving = records != 0
        records = records[moving]
        first, second = _choices(records, mask)
        targets = first + second - targets[moving]
    return records
