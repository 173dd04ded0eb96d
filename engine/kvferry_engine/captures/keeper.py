"""The host's side of captures: it sends rows to the gateway, and keeps them in slab pages for later requests.

Keeping only saves work. A page for which there is no room is not kept, and whoever needs it computes from there.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np

from kvferry_engine.captures.track import Track
from kvferry_engine.request import Request
from kvferry_engine.tiers.tiers import Tiers
from kvferry_protocol.messages import ROWS_BYTES, Rows


class Keeper:
    def __init__(self, tiers: Tiers) -> None:
        self._tiers, self._slab = tiers, tiers.slab
        self._page_size = tiers.device.layout.page_size
        self._spare_blocks = tiers.slab.pool.blocks // 2  # for pages being filled; the rest is for transfers

    def record(self, request: Request, track: Track, rows: np.ndarray) -> None:
        """Take the next rows from a step that has been committed."""
        data, size, start = rows.data.cast("B"), track.capture.row_bytes, track.recorded
        self.send(request, track, data)
        while data:
            index, offset = divmod(start, self._page_size)
            count = min(self._page_size - offset, len(data) // size)
            if not offset:
                self._open(track)
            if track.page:
                self._slab.copier.in_turn(
                    partial(_write, self._slab.buffers(track.page), offset * size, data[: count * size])
                )
                if offset + count == self._page_size:
                    self._slab.pool.name(track.page, request.keys[index])
                    self._close(track)
            data, start = data[count * size :], start + count

    @staticmethod
    def send(request: Request, track: Track, data: memoryview) -> None:
        """Pass on those of a track's next rows that the gateway wants."""
        size, start = track.capture.row_bytes, track.recorded
        track.recorded += len(data) // size
        while request.sampling and track.sent < track.recorded:
            end = min(track.sent + max(ROWS_BYTES // size, 1), track.recorded)
            piece = bytes(data[(track.sent - start) * size : (end - start) * size])
            request.send(Rows(request.id, track.capture.kind, track.sent, piece))
            request.owe(len(piece))
            track.sent = end

    def end(self, request: Request) -> None:
        """Leave a request's pages as the most recent, tail first, so that the head of a prefix lasts longest."""
        for track in request.tracks:
            self._close(track)
            for key in reversed(request.keys[: track.recorded // self._page_size]):
                self._slab.pool.touch(key, track.capture.group)
                self._tiers.device.kept(key, track.capture.group)

    def _open(self, track: Track) -> None:
        group = track.capture.group
        if self._slab.pool.page_blocks[group] <= self._spare_blocks and (pages := self._slab.blank([group])):
            track.page = pages[0]
            self._spare_blocks -= len(track.page.blocks)

    def _close(self, track: Track) -> None:
        if track.page:
            self._spare_blocks += len(track.page.blocks)
            self._slab.release([track.page])
            track.page = None


def _write(blocks: Sequence[memoryview], offset: int, data: memoryview) -> None:
    """Copy `data` to `offset` in the page that these blocks make up."""
    size = len(blocks[0])
    for number, block in enumerate(blocks):
        part = data[max(number * size - offset, 0) : max((number + 1) * size - offset, 0)]
        start = max(offset - number * size, 0)
        block[start : start + len(part)] = part
