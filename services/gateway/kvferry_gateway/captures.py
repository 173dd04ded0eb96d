"""Rows of top-k indices and routed experts, on their way from a worker to a choice. It does no I/O.

A choice gets one row for each of its tokens but the last, in order and once, however many workers it takes. A row is
given out only when the token after it is certain to be part of the choice. The bytes stay in the worker's messages.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import NamedTuple

from kvferry_gateway.errors import ApiError
from kvferry_protocol.messages import Announce, CaptureKind, Rows

_VALUE_BYTES = 4
_SOURCES: dict[CaptureKind, str] = {"dsa_topk_indices": "sparse attention", "routed_experts": "routed experts"}


class Capture(NamedTuple):
    """Consecutive rows of one kind, as little-endian int32."""

    kind: CaptureKind
    start: int
    row_shape: tuple[int, int]  # layers, width
    parts: list[memoryview]

    @property
    def size(self) -> int:
        return sum(map(len, self.parts))

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.size // row_bytes(self.row_shape), *self.row_shape


def row_bytes(row_shape: tuple[int, int]) -> int:
    return row_shape[0] * row_shape[1] * _VALUE_BYTES


def offers(announce: Announce, kinds: Collection[CaptureKind]) -> bool:
    return all(map(announce.captures.get, kinds))


def row_shapes(announce: Announce, kinds: Iterable[CaptureKind]) -> dict[CaptureKind, tuple[int, int]]:
    """Refuses a kind that the worker cannot return."""
    shapes = {}
    for kind in kinds:
        field = f"return_{kind}"
        if kind not in announce.captures:
            raise ApiError(f"{field} cannot be used, since this model has no {_SOURCES[kind]}", param=field)
        if not (shape := announce.captures[kind]):
            flag = f"--enable-{field.replace('_', '-')}"
            raise ApiError(f"{field} is off; serve with {flag}, or give LLM enable_{field}=True", param=field)
        shapes[kind] = shape
    return shapes


def join_captures(captures: Iterable[Capture]) -> list[Capture]:
    """One for each kind."""
    joined: dict[CaptureKind, Capture] = {}
    for capture in captures:
        if capture.kind in joined:
            joined[capture.kind].parts.extend(capture.parts)
        else:
            joined[capture.kind] = capture._replace(parts=list(capture.parts))
    return list(joined.values())


class Cursor:
    """How far one choice's rows have been given out."""

    def __init__(self, starts: Mapping[CaptureKind, int]) -> None:
        self.starts = dict(starts)  # of the rows that are still to come
        self._first = starts

    def release(self, arrived: list[Rows], announce: Announce, end: int, *, last: bool) -> list[Capture]:
        """Take the rows before position `end` out of `arrived`. By the `last` call, every kind has been given."""
        captures, kept = [], []
        for kind, shape in row_shapes(announce, self.starts).items():
            capture, size = Capture(kind, self.starts[kind], shape, []), row_bytes(shape)
            for rows in (rows for rows in arrived if rows.kind == kind):
                data = memoryview(rows.data)
                if count := max(min(len(data) // size, end - rows.start), 0):
                    self._expect(kind, rows.start == self.starts[kind])
                    capture.parts.append(data[: count * size])
                    self.starts[kind] += count
                if rest := data[count * size :]:
                    kept.append(Rows(rows.id, kind, rows.start + count, bytes(rest)) if count else rows)
            self._expect(kind, not last or self.starts[kind] >= end)
            if capture.parts or (last and capture.start == self._first[kind]):
                captures.append(capture)
        arrived[:] = kept
        return captures

    def _expect(self, kind: CaptureKind, in_order: bool) -> None:
        """Rows at the wrong positions would spoil a training run without a sign, so the request fails instead."""
        if not in_order:
            raise ApiError(f"the worker did not send row {self.starts[kind]} of {kind}", status=500)


def regroup(parts: Iterable[memoryview], size: int) -> Iterator[memoryview]:
    """The same bytes in runs of `size`, and then the rest. Only a run that spans parts is copied."""
    run: list[memoryview] = []
    room = size
    for part in parts:
        while part:
            run.append(part[:room])
            part, room = part[room:], room - len(run[-1])
            if not room:
                yield _joined(run)
                run, room = [], size
    if run:
        yield _joined(run)


def _joined(run: list[memoryview]) -> memoryview:
    return run[0] if len(run) == 1 else memoryview(b"".join(run))
