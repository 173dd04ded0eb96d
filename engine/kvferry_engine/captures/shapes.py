"""The sizes of captures. Pure functions."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import get_args

from kvferry_engine.cache.layout import Layout
from kvferry_protocol.messages import CaptureKind
from kvferry_protocol.settings import EngineSettings

KINDS: tuple[CaptureKind, ...] = get_args(CaptureKind)
_STEP_BYTES = 2**26


@dataclass(frozen=True, slots=True)
class Capture:
    """One kind that a worker returns."""

    kind: CaptureKind
    layers: int
    width: int
    group: int  # the same whatever else is enabled, since the disk and peers know pages by it

    @property
    def row_bytes(self) -> int:
        return 4 * self.layers * self.width


def enabled(settings: EngineSettings, shapes: Mapping[CaptureKind, tuple[int, int]], layout: Layout) -> list[Capture]:
    return [
        Capture(kind, *shapes[kind], group)
        for group, kind in enumerate(KINDS, len(layout.groups))
        if kind in shapes and getattr(settings, f"enable_return_{kind}")
    ]


def page_blocks(captures: list[Capture], layout: Layout) -> list[int]:
    """The blocks in a page of each kind's group, or 0 for a kind that is off."""
    sizes = {capture.kind: layout.page_size * capture.row_bytes for capture in captures}
    return [-(-sizes.get(kind, 0) // layout.block_bytes) for kind in KINDS]


def step_rows(captures: list[Capture], least: int, most: int) -> int:
    """How many rows one step may record."""
    return min(max(_STEP_BYTES // sum(capture.row_bytes for capture in captures), least), most) if captures else 0
