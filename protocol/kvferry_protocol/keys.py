"""Page keys: a page is named by everything that its KV depends on.

A key hashes its parent's key and the page's tokens, and the chain starts from the model fingerprint and the tenant's
salt. Equal keys therefore mean an equal model, tenant and prefix, in any process.
"""

from __future__ import annotations

from array import array
from bisect import bisect_left
from collections.abc import Sequence
from hashlib import blake2b
from struct import iter_unpack

KEY_BYTES = 16


def root_key(fingerprint: str, salt: bytes) -> bytes:
    return blake2b(fingerprint.encode() + b"\0" + salt).digest()[:KEY_BYTES]


def page_keys(parent: bytes, tokens: Sequence[int], page_size: int) -> list[bytes]:
    """The keys of the whole pages in `tokens`, which follow the page (or root) named `parent`."""
    whole_pages = memoryview(array("I", tokens))[: len(tokens) - len(tokens) % page_size]
    keys = []
    for (page,) in iter_unpack(f"{4 * page_size}s", whole_pages):
        parent = blake2b(parent + page).digest()[:KEY_BYTES]
        keys.append(parent)
    return keys


def shared_pages(keys: Sequence[bytes], others: Sequence[bytes]) -> int:
    """How many first pages two requests share. Keys are chained, so once they differ they never agree again."""
    return bisect_left(range(min(len(keys), len(others))), True, key=lambda page: keys[page] != others[page])


def page_id(key: bytes, group: int) -> bytes:
    """The name of one group's page, in Redis and between workers."""
    return key + group.to_bytes()


def split_page_id(page: bytes) -> tuple[bytes, int]:
    return page[:KEY_BYTES], page[KEY_BYTES]
