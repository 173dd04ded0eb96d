"""The disk tier's format, version 1: one file for each page, named by its id in hex.

A file is `kvferry`, the version byte, the page's id, a CRC-32 of the payload (big-endian), and the payload: the page's
blocks as they lie in the slab. Nothing is synced, since a torn file fails its checksum. These calls block.
"""

from __future__ import annotations

import os
import time
import zlib
from collections.abc import Sequence
from functools import reduce
from pathlib import Path

from kvferry_protocol.keys import KEY_BYTES

VERSION = 1
_MAGIC = b"kvferry" + VERSION.to_bytes()
HEADER_BYTES = len(_MAGIC) + KEY_BYTES + 1 + 4


def _header(page: bytes, payload: Sequence[memoryview]) -> bytes:
    return _MAGIC + page + reduce(lambda checksum, part: zlib.crc32(part, checksum), payload, 0).to_bytes(4)


def write_page(folder: Path, page: bytes, payload: Sequence[memoryview]) -> None:
    with open(folder / page.hex(), "wb", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
        file.writelines([_header(page, payload), *payload])
    touch_pages(folder, [page])


def read_page(folder: Path, page: bytes, payload: Sequence[memoryview]) -> bool:
    """Fill `payload`, and say whether it is now the page."""
    header = bytearray(HEADER_BYTES)
    try:
        with open(folder / page.hex(), "rb", buffering=0) as file:
            size = os.readv(file.fileno(), [header, *payload])
    except OSError:
        return False
    return size == HEADER_BYTES + sum(map(len, payload)) and header == _header(page, payload)


def touch_pages(folder: Path, pages: Sequence[bytes]) -> None:
    for page in pages:
        now = time.time_ns()  # finer than the file system's own clock, so that the order of use survives a restart
        os.utime(folder / page.hex(), ns=(now, now))


def list_pages(folder: Path) -> list[tuple[bytes, int]]:
    """The id and file size of each page, least recently used first."""
    files = [(path.stat(), path.name) for path in folder.glob("[0-9a-f]" * 2 * (KEY_BYTES + 1))]
    return [(bytes.fromhex(name), stat.st_size) for stat, name in sorted(files, key=lambda file: file[0].st_mtime_ns)]
