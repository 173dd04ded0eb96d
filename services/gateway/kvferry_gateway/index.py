"""What the gateway believes that the workers of one fingerprint hold. A wrong belief costs time, never an answer.

A belief is what a worker published in Redis, or else what this gateway saw it compute, which Redis may not know yet or
at all. Workers evict a prefix from its end, so a full-attention group is searched by probing and not read page by page.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kvferry_gateway.tables import Tables
from kvferry_protocol.directory import PLACE_MASK, PLACES, Records, Update, page_names
from kvferry_protocol.keys import KEY_BYTES
from kvferry_protocol.reach import Full, Reach, needed_pages

# Nothing reports that a page which was only seen is evicted. So its place is an era, one of these last eight values,
# and an era's pages are forgotten once the worker has been seen to compute as much as it can hold.
_FIRST_ERA, _ERAS = 8, 8
_ROUND_PROBES = 512  # up to this many, a round costs little more than its NumPy calls
_LEAST_PROBES = 7  # for each worker in a round
_QUARTERS = np.array([[0.125], [0.375], [0.625], [0.875]])
_ENDS_AND_BETWEEN = np.array([[0], [0.3], [0.6], [1 - 1e-9]])
_HOST_SHARES, _DISK_SHARES = ((np.arange(PLACE_MASK + 1) == place) / 4 for place in (PLACES["host"], PLACES["disk"]))


class Match(NamedTuple):
    """For each worker, how far into a prompt it could resume, and about what share of that is off its device."""

    pages: Records
    host_share: np.ndarray
    disk_share: np.ndarray


class Index:
    def __init__(self, reaches: Sequence[Reach], page_size: int) -> None:
        self.reaches = reaches
        self.page_size = page_size
        self.tables = Tables()
        self._workers: list[WorkerIndex] = []

    def add(self, capacity_pages: int) -> WorkerIndex:
        self.tables.add()
        self._workers.append(WorkerIndex(self, len(self._workers), capacity_pages))
        return self._workers[-1]

    def remove(self, worker: WorkerIndex) -> None:
        self.tables.remove(worker.number)
        self._workers.remove(worker)
        worker.number = -1
        for number, other in enumerate(self._workers):
            other.number = number

    def match(self, keys: Sequence[bytes]) -> Match:
        """The resume point of `keys` on every worker, in the order in which they were added."""
        heads = _heads(keys)
        points = np.full(len(self._workers), len(keys))
        for group, reach in enumerate(self.reaches):
            if isinstance(reach, Full) and keys:
                points = np.minimum(points, self._run_lengths(page_names(heads, group)))
        if not points.any():
            return Match(points, np.zeros(len(points)), np.zeros(len(points)))
        local = [group for group, reach in enumerate(self.reaches) if not isinstance(reach, Full)]
        if local:
            points = self._with_windows(points, heads, local)
        # The group that looks back furthest stands for all, and four of its pages for the rest.
        group = min(range(len(self.reaches)), key=lambda n: self.reaches[n].first_visible(len(keys) * self.page_size))
        places = self._sample(heads, group, points, _QUARTERS)
        return Match(points, _HOST_SHARES.take(places).sum(axis=0), _DISK_SHARES.take(places).sum(axis=0))

    def _run_lengths(self, names: Records) -> Records:
        """How many of these pages, from the first, each worker has. Each round narrows that down to one stride."""
        lengths = np.zeros(len(self._workers), np.int64)
        holders = self.tables.places(slice(None), names[:1]).nonzero()[0]
        probes = max(_LEAST_PROBES, _ROUND_PROBES // max(len(holders), 1))
        found, span = np.ones(len(holders), np.int64), len(names) - 1
        while span and len(holders):
            stride = -(-(span + 1) // (probes + 1))
            wanted = found + np.arange(stride - 1, span, stride)[:, None]
            held = np.zeros((len(wanted) + 1, len(holders)), bool)  # the last row ends every run
            held[:-1] = self.tables.places(holders, names.take(wanted, mode="clip"))
            found += stride * held.argmin(axis=0)
            span = stride - 1
        lengths[holders] = np.minimum(found, len(names))
        return lengths

    def _with_windows(self, points: Records, heads: Records, local: list[int]) -> Records:
        """Move each point back to where every group that looks back only so far has its pages."""
        whole = np.ones(len(points), bool)
        for group in local:
            needs_none = self._firsts(group, points) == points
            whole &= needs_none | self._sample(heads, group, points, _ENDS_AND_BETWEEN).all(axis=0)
        if not len(lacking := np.flatnonzero(~whole)):
            return points
        # Windows are kept here and there along a prefix, so these workers are read page by page.
        ends = np.arange(points[lacking].max() + 1)
        possible = ends[:, None] <= points[lacking]
        gaps = np.zeros(possible.shape, np.int32)
        for group in local:
            places = self.tables.places(lacking, page_names(heads[: ends[-1], None], group))
            np.cumsum(places == 0, axis=0, out=gaps[1:])
            possible &= gaps == gaps[self._firsts(group, ends)]
        points[lacking] = ends[-1] - possible[::-1].argmax(axis=0)
        return points

    def _firsts(self, group: int, points: Records) -> Records:
        """The first page that a group needs to resume at each point."""
        reach = self.reaches[group]
        if isinstance(reach, Full):
            return np.zeros_like(points)
        return np.array([reach.first_visible(end) for end in (points * self.page_size).tolist()]) // self.page_size

    def _sample(self, heads: Records, group: int, points: Records, shares: np.ndarray) -> Records:
        """The places of the pages that lie `shares` of the way through what each worker needs at its point."""
        firsts = self._firsts(group, points)
        wanted = firsts + ((points - firsts) * shares).astype(np.int64)
        return self.tables.places(slice(None), page_names(heads.take(wanted, mode="clip"), group))


class WorkerIndex:
    """One worker's part of an index."""

    def __init__(self, index: Index, number: int, capacity_pages: int) -> None:
        self.number = number  # -1 once the worker has left
        self.published_pages = 0
        self._index = index
        self._pages = 0
        self._era, self._era_pages = 0, 0.0
        self._most_era_pages = capacity_pages / (_ERAS - 1)

    def apply(self, update: Update) -> None:
        """Take in the worker's own word, which replaces what the gateway saw."""
        if update.reset:
            self._index.tables.slots(self.number)[:] = 0
            self._pages = self.published_pages = 0
        if update.lapsed:
            slots = self._index.tables.slots(self.number)
            published = (slots & PLACE_MASK > 0) & (slots & PLACE_MASK < _FIRST_ERA)
            slots[published] = slots[published] & ~PLACE_MASK | _FIRST_ERA + self._era
            self.published_pages = 0
        before, after = self._places(update.records & ~PLACE_MASK), update.records & PLACE_MASK
        self.published_pages += _count(after) - _count((before > 0) & (before < _FIRST_ERA))
        self._put(update.records, _count(after) - _count(before))

    def saw(self, keys: Sequence[bytes]) -> None:
        """The worker got to the end of `keys`, so it holds whatever each group needs to resume there."""
        if self.number < 0:
            return
        heads, index = _heads(keys), self._index
        needs = (needed_pages(reach, len(keys), index.page_size) for reach in index.reaches)
        names = np.concatenate([page_names(heads[needed.start :], group) for group, needed in enumerate(needs)])
        while self._era_pages >= self._most_era_pages:
            self._begin_era()
        before, place = self._places(names), _FIRST_ERA + self._era
        unpublished = (before == 0) | ((before >= _FIRST_ERA) & (before != place))
        self._era_pages += _count(unpublished)
        self._put(names[unpublished] | place, _count(before == 0))

    def _begin_era(self) -> None:
        self._era, self._era_pages = (self._era + 1) % _ERAS, self._era_pages - self._most_era_pages
        slots = self._index.tables.slots(self.number)
        expired = slots & PLACE_MASK == _FIRST_ERA + self._era
        slots[expired] = 0
        self._pages -= _count(expired)

    def _places(self, names: Records) -> Records:
        return self._index.tables.places(slice(self.number, self.number + 1), names)

    def _put(self, records: Records, more_pages: int) -> None:
        self._pages += more_pages
        if len(records):
            self._index.tables.put(self.number, records, self._pages)


def _heads(keys: Sequence[bytes]) -> Records:
    return np.frombuffer(b"".join(keys), "<i8")[:: KEY_BYTES // 8]


def _count(values: np.ndarray) -> int:
    return int(np.count_nonzero(values))
