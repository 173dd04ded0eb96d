"""What the gateway believes that one worker holds. A wrong belief costs time and never changes an answer.

There are three sources: what the worker published in Redis, what this gateway saw it compute (which Redis may not know
yet, or at all), and what it has been asked to compute.
"""

from __future__ import annotations

from collections import Counter, OrderedDict
from collections.abc import Sequence

from kvferry_protocol.directory import Update
from kvferry_protocol.keys import split_page_id
from kvferry_protocol.reach import Reach, needed_pages, resume_point

# Without Redis nothing reports evictions, so the gateway forgets the oldest pages beyond this many in a group.
MAX_SEEN_PAGES = 2**16


class PageIndex:
    def __init__(self, reaches: Sequence[Reach], page_size: int) -> None:
        self._reaches = reaches
        self._page_size = page_size
        self._published: list[set[bytes]] = [set() for _ in reaches]
        self._seen: list[OrderedDict[bytes, None]] = [OrderedDict() for _ in reaches]
        self._coming: Counter[bytes] = Counter()

    @property
    def published_pages(self) -> int:
        return sum(map(len, self._published))

    def apply(self, update: Update) -> None:
        """Take in the worker's own word, which replaces what the gateway saw."""
        if update.reset:
            self._published = [set() for _ in self._reaches]
            self._seen = [OrderedDict() for _ in self._reaches]
        for page_ids, change in ((update.removed, set.discard), (update.added, set.add)):
            for key, group in map(split_page_id, page_ids):
                if group < len(self._reaches):
                    change(self._published[group], key)
                    self._seen[group].pop(key, None)

    def expect(self, keys: Sequence[bytes]) -> None:
        """The worker was asked for these pages. Each call is undone by one call of `stop_expecting`."""
        self._coming.update(keys)

    def stop_expecting(self, keys: Sequence[bytes]) -> None:
        for key in keys:
            if (count := self._coming.pop(key)) > 1:
                self._coming[key] = count - 1

    def saw(self, keys: Sequence[bytes]) -> None:
        """The worker got to the end of `keys`, so it holds whatever each group needs to resume there."""
        for reach, published, seen in zip(self._reaches, self._published, self._seen, strict=True):
            # Last page first, since a prefix is of no use once its start is forgotten.
            for index in reversed(needed_pages(reach, len(keys), self._page_size)):
                if (key := keys[index]) not in published:
                    seen[key] = None
                    seen.move_to_end(key)
            while len(seen) > MAX_SEEN_PAGES:
                seen.popitem(last=False)

    def held_tokens(self, keys: Sequence[bytes]) -> int:
        """How far into `keys` the worker could resume now."""
        return self._page_size * resume_point(self._reaches, keys, self._page_size, self._holds)

    def expected_tokens(self, keys: Sequence[bytes]) -> int:
        """How far into `keys` the worker could resume once it has done what it was asked."""
        return self._page_size * resume_point(self._reaches, keys, self._page_size, self._will_hold)

    def _holds(self, key: bytes, group: int) -> bool:
        return key in self._published[group] or key in self._seen[group]

    def _will_hold(self, key: bytes, group: int) -> bool:
        return key in self._published[group] or key in self._seen[group] or key in self._coming
