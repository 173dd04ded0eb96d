"""Captures in replies. A reply may hold hundreds of megabytes of them, so base64 is made a short piece at a time."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import zip_longest
from typing import Any

import msgspec
from pybase64 import b64encode

from kvferry_gateway.captures import Capture, regroup, row_bytes
from kvferry_gateway.deltas import Delta

PIECE_BYTES = 3 * 2**18  # 1 MiB of base64, made in under a millisecond; a multiple of 3, so that pieces concatenate
MAX_WHOLE_BYTES = 2**28  # of base64 in a reply that is not streamed
_GAP = b"\0"  # JSON never holds this byte


def base64_bytes(size: int) -> int:
    return -(-size // 3) * 4


def capture_field(capture: Capture, *, gap: bool) -> dict[str, Any]:
    """For one of `in_pieces`, or else with a `gap` that `fill_gaps` fills."""
    data = msgspec.Raw(b'"%b"' % (_GAP if gap else b"".join(map(b64encode, capture.parts))))
    return {"start": capture.start, "shape": capture.shape, "dtype": "int32", "data": data}


def fill_gaps(document: bytes, choices: list[Delta]) -> tuple[int, Iterator[bytes]]:
    """The length of the whole reply, and its pieces."""
    captures = [capture for choice in choices for capture in choice.captures]
    texts = document.split(_GAP)

    def pieces() -> Iterator[bytes]:
        yield texts[0]
        for capture, text in zip(captures, texts[1:], strict=True):
            yield from map(b64encode, regroup(capture.parts, PIECE_BYTES))
            yield text

    return sum(map(len, texts)) + sum(base64_bytes(capture.size) for capture in captures), pieces()


def in_pieces(delta: Delta) -> Iterator[Delta]:
    """Deltas with at most one piece of each kind. All else is in the last, so no row follows a finish reason."""
    groups = (list(filter(None, group)) for group in zip_longest(*map(_pieces, delta.captures)))
    pieces = next(groups, [])
    for following in groups:
        yield Delta(delta.index, "", [], captures=pieces)
        pieces = following
    yield msgspec.structs.replace(delta, captures=pieces)


def _pieces(capture: Capture) -> Iterator[Capture]:
    size = row_bytes(capture.row_shape)
    rows = max(PIECE_BYTES // size, 1)
    if not capture.parts:
        yield capture
    for number, run in enumerate(regroup(capture.parts, rows * size)):
        yield Capture(capture.kind, capture.start + number * rows, capture.row_shape, [run])
