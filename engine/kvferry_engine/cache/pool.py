"""The blocks of one tier, and the radix tree of the pages in them.

A page's key hashes its whole prefix, so a dictionary of keys is the tree. Requests release their pages from the tail,
which makes least-recently-used eviction take leaves before their parents. Each group has its own dictionary, so a
node can lose its window pages and keep its full-attention ones.

The pool also keeps the ledger that admission rests on: `room` is what is left after reservations and after the pages
that someone pays for. Every held page is paid for or covered by its holder's reservation, so whoever stays within
`room` or a reservation can always allocate.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence

from kvferry_engine.cache.layout import Layout
from kvferry_protocol.keys import page_id


class Page:
    __slots__ = ("blocks", "group", "holders", "key", "payers")

    def __init__(self, group: int, blocks: list[int]) -> None:
        self.group = group
        self.blocks = blocks
        self.key = b""  # set once the page is whole; from then on nothing writes to it
        self.holders = 0
        self.payers = 0


class Pool:
    def __init__(
        self, layout: Layout, blocks: int, host_only: Sequence[int] = (), *, spare_first: bool = False
    ) -> None:
        """`host_only` has the blocks in a page of each group that follows the layout's.

        With `spare_first`, spare pages' blocks are reused before free ones, which may not be mapped yet.
        """
        self.page_blocks = [*(group.blocks for group in layout.groups), *host_only]
        self._spare_first = spare_first
        self.layout = layout
        self.blocks = blocks
        self.room = blocks
        self.pinned_pages = 0
        self.pinned_blocks = 0
        self.named: Callable[[Page], None] = lambda page: None
        self.evicted: Callable[[Page, bool], None] = lambda page, spare: None  # told before its blocks are reused
        self.kept: Callable[[bytes, int], None] = lambda key, group: None  # told what each request leaves, tail first
        self._free = list(reversed(range(blocks)))
        self._cached: list[dict[bytes, Page]] = [{} for _ in self.page_blocks]
        # Cached pages that nobody holds, oldest first. Spare ones are those after which no request is likely to resume.
        self._idle: OrderedDict[Page, None] = OrderedDict()
        self._spare: OrderedDict[Page, None] = OrderedDict()

    def find(self, key: bytes, group: int) -> Page | None:
        return self._cached[group].get(key)

    def holds(self, key: bytes, group: int) -> bool:
        return key in self._cached[group]

    @property
    def used_blocks(self) -> int:
        return self.blocks - len(self._free)

    def page_ids(self) -> Iterator[bytes]:
        return (page_id(key, group) for group, cached in enumerate(self._cached) for key in list(cached))

    def allocate(self, group: int) -> Page:
        """A blank page, which the caller must `hold` at once."""
        count = self.page_blocks[group]
        wanted = len(self._free) + count if self._spare_first else 0
        while len(self._free) < count or (self._spare and len(self._free) < wanted):
            spare = bool(self._spare)
            page, _ = (self._spare if spare else self._idle).popitem(last=False)
            del self._cached[page.group][page.key]
            self._recycle(page)
            self.evicted(page, spare)
        return Page(group, [self._free.pop() for _ in range(count)])

    def hold(self, page: Page, *, pay: bool = True) -> None:
        if not page.holders:
            self._unlist(page)
            self.pinned_pages += 1
            self.pinned_blocks += len(page.blocks)
        page.holders += 1
        if pay:
            if not page.payers:
                self.room -= len(page.blocks)
            page.payers += 1

    def release(self, page: Page, *, paid: bool = True) -> None:
        if paid:
            page.payers -= 1
            if not page.payers:
                self.room += len(page.blocks)
        page.holders -= 1
        if page.holders:
            return
        self.pinned_pages -= 1
        self.pinned_blocks -= len(page.blocks)
        if page.key and self.name(page, page.key):
            self._idle[page] = None
        else:
            self._recycle(page)

    def name(self, page: Page, key: bytes) -> bool:
        """Enter a whole page in the tree. While another request holds a twin of it, that stays and this is False."""
        page.key = key
        cached = self._cached[page.group]
        twin = cached.get(key)
        if twin is page:
            return True
        if twin:
            if twin.holders:
                return False
            self._unlist(twin)
            self._recycle(twin)
        cached[key] = page
        self.named(page)
        return True

    def touch(self, key: bytes, group: int, *, spare: bool = False) -> None:
        """Make a cached page the last of the idle pages to be evicted, or the last of the spare ones."""
        page = self.find(key, group)
        if page and not page.holders:
            self._unlist(page)
            (self._spare if spare else self._idle)[page] = None

    def _unlist(self, page: Page) -> None:
        self._idle.pop(page, None)
        self._spare.pop(page, None)

    def _recycle(self, page: Page) -> None:
        self._free.extend(reversed(page.blocks))
