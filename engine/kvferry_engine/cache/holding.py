"""The pages that one admitted request holds, and its reservation for the rest of its prompt.

A request pays for the pages that it will still need when its prompt ends, and those it shares are paid for once. Window
pages that it only passes through are covered by its reservation, shared or not, because letting go of a shared page
frees nothing for the page that replaces it.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from kvferry_engine.cache.pool import Page, Pool
from kvferry_protocol.reach import Reach, needed_pages


@dataclass(slots=True)
class _Run:
    """One group's pages, by index."""

    reach: Reach
    pages: dict[int, Page]
    first: int  # earlier pages have been released
    lasting: int  # pages from here on are paid for
    judged: int  # earlier pages have been made spare, or kept for a resume point


class Holding:
    def __init__(self, pool: Pool, keys: list[bytes], point: int, length: int, in_flight: int) -> None:
        """Plan to take a prompt of `length` tokens on from `point` pages. `keys` is the request's own, growing list."""
        self._pool = pool
        self._keys = keys
        self._page_size = page_size = pool.layout.page_size
        self._prompt_pages = -(-length // page_size)
        self._named = point
        self._listed = 0
        self._runs = []
        self._reserved = 0
        self.page_count = point
        self.next_change = 0  # `advance` has nothing to do at fewer tokens
        self.resume_points = {point}  # the windows before these stay cached longest
        self.cost = 0  # in blocks of the pool's room
        in_flight = min(in_flight, length - point * page_size)
        for number, group in enumerate(pool.layout.groups):
            needed = needed_pages(group.reach, point, page_size)
            hits = {index: page for index in needed if (page := pool.find(keys[index], number))}
            lasting = group.reach.first_visible(length) // page_size
            most = min(group.reach.most_pages(length, in_flight, page_size), self._prompt_pages - needed.start)
            paid = sum(index >= lasting and page.payers > 0 for index, page in hits.items())
            self._runs.append(_Run(group.reach, hits, needed.start, lasting, needed.start))
            self._reserved += group.blocks * most
            self.cost += group.blocks * (most - paid)

    def acquire(self) -> None:
        """Hold the cached pages and reserve for the others. The pool must have room for `cost`."""
        self._pool.room -= self._reserved
        for run in self._runs:
            for index, page in run.pages.items():
                self._hold(run, index, page)

    def missing(self) -> list[tuple[int, int]]:
        """The (index, group) of each page that the starting point needs and the cache lacked, in prefix order."""
        return sorted(
            (index, group)
            for group, run in enumerate(self._runs)
            for index in range(run.first, self.page_count)
            if index not in run.pages
        )

    def awaits(self, index: int) -> bool:
        """Whether some group's page at `index` is among the missing."""
        return any(run.first <= index < self.page_count and index not in run.pages for run in self._runs)

    def add(self, index: int, group: int) -> Page:
        run = self._runs[group]
        page = run.pages[index] = self._pool.allocate(group)
        self._hold(run, index, page)
        return page

    def grow(self, tokens: int) -> None:
        """Have pages for `tokens` tokens. Past the prompt they come out of the pool's room, which the caller checks."""
        while self.page_count * self._page_size < tokens:
            for group in range(len(self._runs)):
                self.add(self.page_count, group)
            self.page_count += 1

    def unlisted(self) -> Iterator[tuple[int, int, Page]]:
        """The (index, group, page) of each page that the block tables have not been told of."""
        listed, self._listed = self._listed, self.page_count
        return (
            (index, group, run.pages[index])
            for group, run in enumerate(self._runs)
            for index in range(max(listed, run.first), self.page_count)
        )

    def advance(self, computed: int) -> None:
        """Cache the pages that are whole after `computed` tokens, and let go of those that no later token sees."""
        pool, page_size = self._pool, self._page_size
        whole = computed // page_size
        for group, run in enumerate(self._runs):
            for index in range(self._named, whole):
                pool.name(run.pages[index], self._keys[index])
            while run.first < run.reach.first_visible(computed) // page_size:
                pool.release(run.pages.pop(run.first), paid=run.first >= run.lasting)
                run.first += 1
            # The window before the last whole page is not spare yet: the answer may end here.
            while run.judged < run.reach.first_visible(whole * page_size) // page_size:
                if not any(run.judged in needed_pages(run.reach, point, page_size) for point in self.resume_points):
                    pool.touch(self._keys[run.judged], group, spare=True)
                run.judged += 1
        self._named = whole
        self.next_change = (whole + 1) * page_size
        for run in self._runs:  # a window may leave a page before the next is whole
            while run.first < run.reach.first_visible(self.next_change - 1) // page_size:
                self.next_change -= 1

    def end_reservation(self) -> None:
        self._pool.room += self._reserved
        self._reserved = 0

    def release(self) -> None:
        """Give everything back, tail first. Kept windows age together with the full pages beside them."""
        self.end_reservation()
        points = self.resume_points | {self._named}
        order: set[tuple[int, int]] = set()
        for group, run in enumerate(self._runs):
            order.update((index, group) for index in run.pages)
            for point in points:
                needed = needed_pages(run.reach, point, self._page_size)
                order.update((index, group) for index in range(needed.start, min(point, run.first)))
        for index, group in sorted(order, reverse=True):
            run = self._runs[group]
            if page := run.pages.pop(index, None):
                self._pool.release(page, paid=index >= run.lasting)
            else:
                self._pool.touch(self._keys[index], group)
            if index < self._named:
                self._pool.kept(self._keys[index], group)

    def held(self, group: int) -> int:
        return len(self._runs[group].pages)

    def _hold(self, run: _Run, index: int, page: Page) -> None:
        self._pool.hold(page, pay=index >= run.lasting)
        if run.lasting <= index < self._prompt_pages:
            self._reserved -= len(page.blocks)
            self._pool.room += len(page.blocks)
