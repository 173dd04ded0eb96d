"""Writes to disk, in the background, the pages that ended requests leave behind."""

from __future__ import annotations

import asyncio
from collections import OrderedDict
from itertools import islice

from kvferry_engine.signals import Signal
from kvferry_engine.tiers.disk import Disk
from kvferry_engine.tiers.tiers import Name, Tiers
from kvferry_protocol.keys import page_id

_MOST_QUEUED = 2**18  # a disk that is slower than the model loses the oldest
_LOOK_AHEAD = 256
_ROOM_SECONDS = 1.0


class Saver:
    def __init__(self, tiers: Tiers, disk: Disk, progress: Signal) -> None:
        self._tiers, self._disk, self._progress = tiers, disk, progress
        self._queue: OrderedDict[Name, None] = OrderedDict()
        self._queued = Signal()

    @property
    def unsaved_pages(self) -> int:
        return len(self._queue)

    def keep(self, key: bytes, group: int) -> None:
        """Pages come tail first, so that the head of a prefix is the last that the disk evicts."""
        self._queue[key, group] = None
        self._queue.move_to_end((key, group))
        if len(self._queue) > _MOST_QUEUED:
            self._queue.popitem(last=False)
        self._queued.notify()

    async def run(self) -> None:
        tiers, disk = self._tiers, self._disk
        while True:
            await self._queued.until(lambda: self._queue, None)
            batch, stored = [], []
            for name in list(islice(self._queue, _LOOK_AHEAD)):
                on_disk = page_id(*name) in disk.pages
                if not on_disk and tiers.holds(*name):
                    batch.append(name)
                    continue
                if batch:
                    break
                del self._queue[name]
                if on_disk:
                    stored.append(page_id(*name))
            disk.touch(stored)
            if batch:
                pages = await tiers.stage(batch, _ROOM_SECONDS)
                await disk.write([(page_id(page.key, page.group), tiers.slab.buffers(page)) for page in pages])
                tiers.slab.release(pages[::-1])
                for name in batch[: len(pages)]:
                    self._queue.pop(name, None)
            self._progress.notify()
            await asyncio.sleep(0)  # nothing above need have waited
