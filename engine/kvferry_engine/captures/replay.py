"""Sends a request the rows that were captured before it came, from the slab, the disk or its source."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable
from itertools import islice

from kvferry_engine.cache.pool import Page
from kvferry_engine.captures.keeper import Keeper
from kvferry_engine.captures.track import Track
from kvferry_engine.fetcher import Fetcher
from kvferry_engine.request import Request
from kvferry_engine.signals import Signal
from kvferry_engine.tiers.tiers import Tiers
from kvferry_engine.transfer.errors import FetchError
from kvferry_protocol.logs import log


class Replayer:
    def __init__(
        self, tiers: Tiers, fetcher: Fetcher, progress: Signal, prompts: Callable[[], Iterable[Request]]
    ) -> None:
        """`prompts` gives the requests whose prompts the scheduler has yet to finish."""
        self._tiers, self._fetcher, self._progress, self._prompts = tiers, fetcher, progress, prompts
        self._page_size = tiers.device.layout.page_size

    async def replay(self, request: Request) -> None:
        """Advance the request's tracks up to the first page that nobody has. It stops early if the request ends."""
        slab, page_size = self._tiers.slab, self._page_size
        request.extend_keys(page_size)
        wanted = deque(
            (index, track)
            for index in range(request.whole_pages(page_size))
            for track in request.tracks
            if index * page_size >= track.recorded
        )
        from_peer = self._fetcher.from_peer(request)

        def may_go_on() -> bool:
            return request.ended or not (request.paused or self._coming(request, *wanted[0]))

        while wanted and await self._progress.until(may_go_on, None) and not request.ended:
            batch = islice(wanted, slab.batch(track.capture.group for _, track in wanted))
            names = [(request.keys[index], track.capture.group) for index, track in batch]
            stage = self._fetcher.from_tiers if self._tiers.holds(*names[0]) else from_peer
            if not stage:
                return
            try:
                pages = await stage(names)
            except FetchError as error:
                if error.reason != "not_held" and not request.ended:  # a source may well have KV without captures
                    self._fetcher.failures[error.reason] += 1
                log.info(
                    "request %s computes its captures from token %d: %s", request.id, wanted[0][0] * page_size, error
                )
                return
            for page in pages:
                self._pass_on(request, wanted.popleft()[1], page)
            slab.release(pages)

    def _pass_on(self, request: Request, track: Track, page: Page) -> None:
        if request.sampling and not request.ended:
            slab, size = self._tiers.slab, self._page_size * track.capture.row_bytes
            *whole, last = slab.buffers(page)  # a page of experts may be a small part of its one block
            Keeper.send(request, track, memoryview(b"".join([*whole, last[: size - len(whole) * slab.block_bytes]])))
        else:
            track.recorded += self._page_size
        track.scheduled = track.recorded

    def _coming(self, request: Request, index: int, track: Track) -> bool:
        """Whether another request is about to record a page that no tier has, so that a burst computes it once."""
        key, end = request.keys[index], (index + 1) * self._page_size
        return not self._tiers.holds(key, track.capture.group) and any(
            other.keys[index : index + 1] == [key]
            and not other.paused
            and own.capture is track.capture
            and own.recorded < end
            for other in self._prompts()
            for own in other.tracks
        )
