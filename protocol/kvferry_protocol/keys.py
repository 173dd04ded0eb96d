"""Page keys: a page is named by everything that its KV depends on.

A key hashes its parent's key and the page's tokens, and the chain starts from the model fingerprint and the tenant's
salt. Equal keys therefore mean an equal model, tenant and prefix, in any process.
"""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from hashlib import sha256

KEY_BYTES = 16


def root_key(fingerprint: str, salt: bytes) -> bytes:
    return sha256(fingerprint.encode() + b"\0" + salt).digest()[:KEY_BYTES]


def page_keys(parent: bytes, tokens: Sequence[int], page_size: int) -> list[bytes]:
    """The keys of the whole pages in `tokens`, which follow the page (or root) named `parent`."""
    data = array("I", tokens).tobytes()
    page_bytes = 4 * page_size
    keys = []
    for end in range(page_bytes, len(data) + 1, page_bytes):
        parent = sha256(parent + data[end - page_bytes : end]).digest()[:KEY_BYTES]
        keys.append(parent)
    return keys


def page_id(key: bytes, group: int) -> bytes:
    """The name of one group's page, in Redis and between workers."""
    return key + group.to_bytes()


def split_page_id(page: bytes) -> tuple[bytes, int]:
    return page[:KEY_BYTES], page[KEY_BYTES]
