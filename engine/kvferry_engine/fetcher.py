"""Brings an admitted request the pages that its device lacks: from the slab, then the disk, then a peer.

A fetch only saves work. Whatever goes wrong, it just ends, and the request computes from what it got.
"""

from __future__ import annotations

import asyncio
import time
from collections import Counter, deque
from collections.abc import Awaitable, Callable

from kvferry_engine.cache.pool import Page
from kvferry_engine.meter import Meter
from kvferry_engine.request import Request
from kvferry_engine.tiers.tiers import Name, Tiers
from kvferry_engine.transfer.errors import FetchError
from kvferry_engine.transfer.peers import Peers
from kvferry_protocol.keys import page_id
from kvferry_protocol.logs import log
from kvferry_protocol.messages import FetchFailure, Origin

_BATCHES_AT_ONCE = 2  # one is read while the other is gathered or scattered
_ROOM_SECONDS = 5.0
_RATE_SECONDS = 60.0
_TIMED_BYTES = 2**20  # the time of a smaller batch is mostly latency, and says little of a rate

Wanted = list[tuple[int, int]]  # the index and group of each page
Stage = Callable[[list[Name]], Awaitable[list[Page]]]  # holds in the slab as many pages as it can, from the first


class Fetcher:
    def __init__(self, tiers: Tiers) -> None:
        self.peers: Peers | None = None  # None where NIXL is not installed
        self.bytes_received = 0
        self.failures: Counter[FetchFailure] = Counter()
        self.peer_meter, self.disk_meter = Meter(_RATE_SECONDS), Meter(_RATE_SECONDS)
        self._tiers = tiers
        self._abandoned: set[asyncio.Task[list[Page]]] = set()

    def load_from_slab(self, request: Request) -> None:
        """These pages count as there at once: the step that reads them waits for their copy, layer by layer."""
        for index, group in request.holding.missing():
            if source := self._tiers.slab.pool.find(request.keys[index], group):
                self._tiers.load(request.holding.add(index, group), source)
                request.origins[index] = "host"

    async def fetch(self, request: Request) -> None:
        missing = request.holding.missing()
        local = [(index, group) for index, group in missing if self._tiers.holds(request.keys[index], group)]
        await self._bring(request, local, "disk", self.from_tiers)
        missing = request.holding.missing()
        stage = self.from_peer(request) if missing else None
        if request.source and stage and await self._bring(request, missing, "peer", stage):
            rate = f" at {self.peer_meter.rate / 1e9:.2f} GB/s" if self.peer_meter.rate else ""
            log.info("request %s fetched %d pages from %s%s", request.id, len(missing), request.source.worker_id, rate)

    def from_peer(self, request: Request) -> Stage | None:
        """Stages pages from a request's source, if it has one. It gives none while they are still being computed."""
        source, peers = request.source, self.peers
        if not source or not peers:
            return None
        left = asyncio.get_running_loop().create_future()
        request.interrupt = left.cancel

        async def stage(names: list[Name]) -> list[Page]:
            peer = peers.get(source)
            leasing = asyncio.create_task(peer.lease(request.id, [page_id(*name) for name in names]))
            await asyncio.wait([leasing, left], return_when=asyncio.FIRST_COMPLETED)
            if leasing.cancel():  # it was not done, so the request has left, and others wait for its room
                return []
            grant = leasing.result()
            if not grant.blocks and not grant.coming:
                raise FetchError("not_held", "it does not have the rest")
            if not grant.blocks:
                return []
            began, reading = time.perf_counter(), asyncio.create_task(peer.read(grant, [group for _, group in names]))
            await asyncio.wait([reading, left], return_when=asyncio.FIRST_COMPLETED)
            if not reading.done():  # a read cannot be stopped, but it touches only the slab, so it can end by itself
                self._abandoned.add(reading)
                reading.add_done_callback(self._discard)
                return []
            pages = reading.result()
            self.bytes_received += self._tiers.slab.size(pages)
            self._measure(self.peer_meter, pages, began)
            for page, (key, _) in zip(pages, names, strict=False):
                self._tiers.slab.pool.name(page, key)
            return pages

        return stage

    async def from_tiers(self, names: list[Name]) -> list[Page]:
        on_disk = self._tiers.tier(*names[0]) == "disk"
        began = time.perf_counter()
        pages = await self._tiers.stage(names, _ROOM_SECONDS)
        if not pages and self._tiers.holds(*names[0]):
            raise FetchError("slab_full", "the slab stayed full")
        if not pages:
            raise FetchError("disk", "a page was evicted or damaged")
        if on_disk:
            self._measure(self.disk_meter, pages, began)
        return pages

    async def _bring(self, request: Request, wanted: Wanted, origin: Origin, stage: Stage) -> bool:
        """Pass pages through the slab, batch by batch."""
        slab, queue = self._tiers.slab, deque(wanted)
        errors: list[FetchError] = []

        async def work() -> None:
            while queue and not errors and not request.leaving:
                batch = [queue.popleft() for _ in range(slab.batch(group for _, group in queue))]
                try:
                    while batch and not request.leaving:
                        pages = await stage([(request.keys[index], group) for index, group in batch])
                        await self._scatter(request, batch[: len(pages)], pages, origin)
                        del batch[: len(pages)]
                except FetchError as error:
                    errors.append(error)

        if wanted:
            await asyncio.gather(*(work() for _ in range(_BATCHES_AT_ONCE)))
        if errors and not request.leaving:
            self.failures[errors[0].reason] += 1
            source = request.source.worker_id if request.source and origin == "peer" else "its disk"
            log.warning("request %s could not fetch all its pages from %s: %s", request.id, source, errors[0])
        return not errors and not request.leaving

    async def _scatter(self, request: Request, wanted: Wanted, sources: list[Page], origin: Origin) -> None:
        if not sources:
            return
        targets = [request.holding.add(index, group) for index, group in wanted]
        self._tiers.flush()  # what those evicted must be written back before they are overwritten
        await asyncio.wrap_future(self._tiers.slab.copier.to_device(targets, sources))
        for (index, _), page in zip(wanted, targets, strict=True):
            self._tiers.device.name(page, request.keys[index])
            request.origins[index] = origin
        self._tiers.slab.release(sources)

    def _discard(self, reading: asyncio.Task[list[Page]]) -> None:
        self._abandoned.remove(reading)
        if not reading.cancelled() and not reading.exception():
            self._tiers.slab.release(reading.result())

    def _measure(self, meter: Meter, pages: list[Page], began: float) -> None:
        if (size := self._tiers.slab.size(pages)) >= _TIMED_BYTES:
            meter.add(size, time.perf_counter() - began)
