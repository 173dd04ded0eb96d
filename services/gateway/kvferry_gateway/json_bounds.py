"""The depth and the number of values of a client's JSON, found before it is decoded.

A decoder holds the GIL from first byte to last, and takes far longer for a value than for a byte. This reads a piece at
a time, so other threads get their turns. Text that is not JSON is measured rightly as far as a decoder would read it.
"""

from __future__ import annotations

from typing import NamedTuple

import msgspec
import numpy as np

from kvferry_gateway.errors import ApiError

MAX_DEPTH = 256  # room for the deepest schema, and well within Python's stack
MAX_VALUES = 2**18
_PIECE_BYTES = 2**17
_UNMARKED = bytes(set(range(256)) - set(b'"[]{},'))
_AS_LISTS = bytes.maketrans(b"{}", b"[]")
_STEPS = bytes.maketrans(b"[]", b"\x01\xff")


class Shape(NamedTuple):
    depth: int
    values: int  # an empty list or object counts twice
    heavy: int  # lists, objects and strings, keys included


def measure(data: bytes) -> Shape:
    deepest = depth = commas = containers = quotes = 0
    escape = b""
    for start in range(0, len(data), _PIECE_BYTES):
        piece = escape + data[start : start + _PIECE_BYTES]
        if b"\\" in piece:
            piece = piece.replace(b"\\\\", b"").replace(b'\\"', b"")
        escape = b"\\" if piece.endswith(b"\\") else b""
        parts = piece.translate(_AS_LISTS, _UNMARKED).split(b'"')
        marks = b"".join(parts[quotes % 2 :: 2])
        quotes += len(parts) - 1
        commas += marks.count(b",")
        if steps := marks.translate(_STEPS, b","):
            depths = np.frombuffer(steps, np.int8).cumsum()
            deepest, depth = max(deepest, depth + int(depths.max())), depth + int(depths[-1])
            containers += steps.count(1)
    return Shape(deepest, 1 + commas + containers, containers + quotes // 2)


def check(data: bytes, what: str, *, token_ids: int = 0, param: str | None = None) -> bool:
    """Refuse JSON that is past the limits. It may have `token_ids` more numbers; the result says whether it has."""
    if len(data) < MAX_VALUES and data.count(b"[") + data.count(b"{") <= MAX_DEPTH:
        return False
    shape = measure(data)
    if shape.depth > MAX_DEPTH:
        raise ApiError(f"{what} is nested too deeply; JSON may have {MAX_DEPTH} levels", param=param)
    if shape.values > MAX_VALUES + token_ids or shape.heavy > 2 * MAX_VALUES:
        raise too_many_values(what, param, token_ids)
    return shape.values > MAX_VALUES


def decode_ids(data: bytes) -> list[int] | list[list[int]] | None:
    """Millions of token ids, in a list or a list of lists, a piece at a time. None for any other JSON value."""
    if not data.startswith(b"[") or data.translate(None, b"0123456789,[] \t\r\n"):
        return None
    if data.find(b"[", 1) < 0:
        return _decode_row(data[1:-1])
    rows: list[list[int]] = []
    for piece in data[1:-1].split(b"]"):
        before, opened, row = piece.partition(b"[")
        if before.strip() not in (b"", b",") or b"[" in row:
            return None
        if opened:
            rows.append(_decode_row(row))
    return rows


def _decode_row(data: bytes) -> list[int]:
    ids: list[int] = []
    start = 0
    while start < len(data):
        end = comma if (comma := data.find(b",", start + _PIECE_BYTES)) >= 0 else len(data)
        ids += msgspec.json.decode(b"[%b]" % data[start:end])
        start = end + 1
    return ids


def too_many_values(what: str, param: str | None, token_ids: int = 0) -> ApiError:
    besides = f", besides {token_ids:,} token ids" if token_ids else ""
    return ApiError(f"{what} may hold at most {MAX_VALUES:,} JSON values{besides}", param=param)
