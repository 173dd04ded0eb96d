"""The disk tier: a bounded folder of page files that one worker at a time owns. Any failure in it is only a miss.

Workers may be given the same `--disk-cache-dir`. Each locks the first free subfolder for its role, so a restarted fleet
finds what the last one left. A page's key names its model, so another model's pages are never read, and age out.
"""

from __future__ import annotations

import asyncio
import errno
import fcntl
import os
import shutil
from collections import OrderedDict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import compress, count
from pathlib import Path

from kvferry_engine.tiers.page_files import HEADER_BYTES, VERSION, list_pages, read_page, touch_pages, write_page
from kvferry_protocol.errors import SetupError
from kvferry_protocol.logs import log
from kvferry_protocol.private_folder import private_folder

_DEFAULT_BYTES = 64 * 2**30

Payloads = Sequence[tuple[bytes, list[memoryview]]]  # page ids, each with its bytes in the slab


class Disk:
    def __init__(self, root: str, role: str, capacity: int | None, sharers: int) -> None:
        self._claim = partial(_claim, root, role)
        self.folder, self._lock = self._claim()
        self.changed: Callable[[bytes], None] = lambda page: None
        self.pages = OrderedDict(list_pages(self.folder))  # the size of each file, least recently used first
        self.used = sum(self.pages.values())
        share = (shutil.disk_usage(self.folder).free // sharers + self.used) // 2
        self.capacity = capacity or min(share, _DEFAULT_BYTES)
        self._readers = ThreadPoolExecutor(2, "disk-read")
        self._writer = ThreadPoolExecutor(1, "disk-write")
        self._failing = False
        self._evict(self.capacity)

    async def read(self, payloads: Payloads) -> int:
        """Fill as many payloads as can be, from the first. A page that cannot be read is dropped."""

        def read() -> int:
            return next(
                (n for n, payload in enumerate(payloads) if not read_page(self.folder, *payload)), len(payloads)
            )

        done = await asyncio.wrap_future(self._readers.submit(read))
        if done < len(payloads) and payloads[done][0] in self.pages:
            log.warning("dropped a missing or damaged page from the disk cache in %s", self.folder)
            self._drop(payloads[done][0])
        return done

    async def write(self, payloads: Payloads) -> None:
        """Store pages that are not here yet, as the most recently used. Only one call may run at a time."""
        sizes = [HEADER_BYTES + sum(map(len, payload)) for _, payload in payloads]
        while sum(sizes) > self.capacity:
            payloads, sizes = payloads[1:], sizes[1:]
        self._evict(self.capacity - sum(sizes))
        writes = (asyncio.wrap_future(self._writer.submit(write_page, self.folder, *payload)) for payload in payloads)
        errors = await asyncio.gather(*writes, return_exceptions=True)
        for (page, _), size, error in zip(payloads, sizes, errors, strict=True):
            self.pages[page] = size
            self.used += size
            if error:
                self._drop(page)
            else:
                self.changed(page)
        failure = next(filter(None, errors), None)
        if failure and not self._failing:
            log.warning("the disk cache in %s cannot take new pages: %s", self.folder, failure)
        self._failing = failure is not None
        if isinstance(failure, FileNotFoundError):
            self._start_afresh()
        elif isinstance(failure, OSError) and failure.errno in (errno.ENOSPC, errno.EDQUOT):
            # A disk that is full takes new pages in place of old ones.
            self._evict(max(self.used - sum(compress(sizes, errors)), 0))

    def touch(self, pages: Sequence[bytes]) -> None:
        for page in pages:
            self.pages.move_to_end(page)
        self._writer.submit(touch_pages, self.folder, pages)

    def close(self) -> None:
        self._writer.shutdown()
        os.close(self._lock)

    def _start_afresh(self) -> None:
        """Someone deleted the folder."""
        self._evict(0)
        with suppress(SetupError, OSError):
            old_lock, (self.folder, self._lock) = self._lock, self._claim()
            os.close(old_lock)

    def _evict(self, most_bytes: int) -> None:
        while self.used > most_bytes:
            self._drop(next(iter(self.pages)))

    def _drop(self, page: bytes) -> None:
        self.used -= self.pages.pop(page)
        self._writer.submit(os.unlink, self.folder / page.hex())
        self.changed(page)


def _claim(root: str, role: str) -> tuple[Path, int]:
    for number in count():
        folder = private_folder(root, f"v{VERSION}", f"{role}-{number}")
        lock = os.open(folder / "lock", os.O_RDWR | os.O_CREAT, 0o600)
        with suppress(BlockingIOError):
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            break
        os.close(lock)
    return folder, lock
