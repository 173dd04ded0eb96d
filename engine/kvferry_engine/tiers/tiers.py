"""Knows which tiers hold each page, and moves pages between the device and the slab.

The scheduler evicts and admits without waiting. The copies that this calls for are collected, and `flush` queues them
before anything else can write to the blocks concerned. Its `Barrier` tells the next step what to wait for.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from itertools import takewhile
from typing import NamedTuple

from kvferry_engine.cache.pool import Page, Pool
from kvferry_engine.tiers.copier import Gate
from kvferry_engine.tiers.disk import Disk
from kvferry_engine.tiers.slab import Slab
from kvferry_protocol.keys import page_id, split_page_id
from kvferry_protocol.logs import log
from kvferry_protocol.messages import Tier

DISK_SECONDS = 5.0  # for one batch

Name = tuple[bytes, int]  # a page's key and group


class Barrier(NamedTuple):
    evictions: Future[None]  # until this is done, a step could overwrite a page that is being written back
    loads: Sequence[Gate]  # for each layer, or empty


class Tiers:
    def __init__(self, device: Pool, slab: Slab, disk: Disk | None) -> None:
        self.device, self.slab, self.disk = device, slab, disk
        self.placed: Callable[[bytes, Tier | None], None] | None = None  # told each page's fastest tier as it changes
        self._kv_groups = len(device.layout.groups)  # gateways route by these alone, and not by captures
        self._evicted: list[Page] = []
        self._loads: list[tuple[Page, Page]] = []  # on the device, and in the slab
        self._barrier: Barrier | None = None
        self._stuck_reads: set[asyncio.Task[int]] = set()
        device.named = slab.pool.named = self._announce
        device.evicted = self._write_back
        slab.pool.evicted = lambda page, spare: self._announce(page)
        if disk:
            disk.changed = lambda page: self._place(*split_page_id(page))

    def tier(self, key: bytes, group: int) -> Tier | None:
        if self.device.find(key, group):
            return "device"
        if self.slab.pool.find(key, group):
            return "host"
        return "disk" if self.disk and not self._stuck_reads and page_id(key, group) in self.disk.pages else None

    def holds(self, key: bytes, group: int) -> bool:
        return self.tier(key, group) is not None

    def snapshot(self) -> Iterator[tuple[bytes, Tier]]:
        """Slowest tier first, so that a page's last mention is its fastest. Tiers may change while this is read."""
        tiers: dict[Tier, Iterable[bytes]] = {
            "disk": list(self.disk.pages if self.disk else ()),
            "host": self.slab.pool.page_ids(),
            "device": self.device.page_ids(),
        }
        return ((page, tier) for tier, pages in tiers.items() for page in pages if page[-1] < self._kv_groups)

    def load(self, target: Page, source: Page) -> None:
        """Have the next `flush` copy a slab page to a device page, which counts as cached from now on."""
        self.slab.pool.hold(source)
        self.device.name(target, source.key)
        self._loads.append((target, source))

    def flush(self) -> None:
        slab, copier = self.slab, self.slab.copier
        if self._barrier:  # no step took it, and since then the blocks of its loads may have changed hands
            self._barrier = Barrier(copier.last, ())
        if self._evicted:
            # The latest evicted come first: they are the heads of their prefixes, and the room may not do for all.
            sources, self._evicted = self._evicted[::-1], []
            if targets := slab.blank(page.group for page in sources):
                copier.to_host(targets, sources[: len(targets)])
                for target, source in zip(targets, sources, strict=False):
                    slab.pool.name(target, source.key)
                slab.release(targets)
            self._barrier = Barrier(copier.last, ())
        if self._loads:
            targets, sources = map(list, zip(*self._loads, strict=True))
            self._loads = []
            self._barrier = Barrier(copier.last, copier.to_device_by_layer(targets, sources))
            asyncio.wrap_future(copier.last).add_done_callback(lambda _: slab.release(sources))

    def barrier(self) -> Barrier | None:
        """What the step that is submitted next must wait for. Later steps follow it, and need not."""
        barrier, self._barrier = self._barrier, None
        return barrier

    async def stage(self, names: Sequence[Name], seconds: float) -> list[Page]:
        """Hold in the slab as many of these pages as can be had, from the first, and at most a batch.

        Device pages are copied unpinned and checked afterwards, so that staging never keeps the scheduler from memory
        that it has promised. This waits up to `seconds` for room.
        """
        slab = self.slab
        await slab.freed.until(lambda: slab.fits(names[0][1]) or slab.pool.find(*names[0]), seconds)
        names = list(dict.fromkeys(names[: slab.batch(group for _, group in names)]))
        for name in names:
            slab.pool.touch(*name)  # so that room for the others is not made by evicting these
        pages: dict[Name, Page] = {}
        for key, group in takewhile(lambda name: self.holds(*name), names):
            page = slab.pool.find(key, group)
            if not (page and page.holders) and not slab.fits(group):
                break
            pages[key, group] = page or slab.pool.allocate(group)
            slab.pool.hold(pages[key, group])
        on_device = {
            name: source for name, page in pages.items() if not page.key and (source := self.device.find(*name))
        }
        on_disk = {name: page for name, page in pages.items() if not page.key and name not in on_device}
        if on_device:
            slab.copier.to_host([pages[name] for name in on_device], list(on_device.values()))
        await slab.copier.settle()
        filled = [name for name, source in on_device.items() if self.device.find(*name) is source]
        for name in filled + await self._read(on_disk):
            slab.pool.name(pages[name], name[0])
        staged = list(takewhile(lambda page: page.key, pages.values()))
        slab.release(list(pages.values())[len(staged) :])
        return staged

    async def _read(self, targets: dict[Name, Page]) -> list[Name]:
        """The names of those first pages that the disk gave in time."""
        if not targets or not self.disk:
            return []
        payloads = [(page_id(*name), self.slab.buffers(page)) for name, page in targets.items()]
        reading = asyncio.create_task(self.disk.read(payloads))
        await asyncio.wait([reading], timeout=DISK_SECONDS)
        if reading.done():
            return list(targets)[: reading.result()]

        def thaw(_: object) -> None:
            self._stuck_reads.remove(reading)
            self.slab.release(list(targets.values()))

        log.warning("a read from the disk cache is stuck; going without the disk until it ends")
        self._stuck_reads.add(reading)
        for page in targets.values():
            self.slab.pool.hold(page)  # the read may yet write to it
        reading.add_done_callback(thaw)
        return []

    def _write_back(self, page: Page, spare: bool) -> None:
        self._announce(page)
        if spare or self.slab.pool.holds(page.key, page.group):
            self.slab.pool.touch(page.key, page.group, spare=spare)
            # Nothing is to be copied, but a load into these blocks may still be queued.
            self._barrier = Barrier(self.slab.copier.last, ())
        else:
            self._evicted.append(page)

    def _announce(self, page: Page) -> None:
        self._place(page.key, page.group)

    def _place(self, key: bytes, group: int) -> None:
        if self.placed and group < self._kv_groups:
            self.placed(page_id(key, group), self.tier(key, group))
