"""The device's side of captures: a buffer that a step's layers write to, and its copy to the host."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvferry_engine.captures.shapes import Capture
from kvferry_engine.captures.track import Track
from kvferry_engine.models.stream import Sink
from kvferry_engine.request import Request
from kvferry_kernels.devices import Device
from kvferry_protocol.messages import CaptureKind


class Take(NamedTuple):
    """A run of a step's rows that one request wants."""

    request: Request
    track: Track
    row: int
    rows: int


Recorded = list[tuple[Request, Track, np.ndarray]]  # each array is int32 [rows, layers, width]


class Recorder:
    def __init__(self, captures: list[Capture], rows: int, device: Device) -> None:
        self._device = device
        self._buffers = {
            capture: torch.full((rows, capture.layers, capture.width), -1, dtype=torch.int32, device=device.place)
            for capture in captures
        }

    def __len__(self) -> int:
        return len(self._buffers)

    @staticmethod
    def takes(request: Request, start: int, end: int, row: int) -> list[Take]:
        """What to record of positions `start` to `end`, which begin at `row` of the step."""
        takes = []
        for track in request.tracks:
            if track.scheduled < end:
                takes.append(Take(request, track, row + track.scheduled - start, end - track.scheduled))
                track.scheduled = end
        return takes

    def places(self, takes: Sequence[Take], rows: int) -> list[list[int]]:
        """For each kind, where in its buffer each of a step's rows goes."""
        lists = []
        for capture in self._buffers:
            places, used = [-1] * rows, 0
            for _, track, row, count in takes:
                if track.capture is capture:
                    places[row : row + count] = range(used, used + count)
                    used += count
            lists.append(places)
        return lists

    def sinks(self, places: Tensor) -> dict[CaptureKind, Sink]:
        return {capture.kind: Sink(out, row) for (capture, out), row in zip(self._buffers.items(), places, strict=True)}

    def download(self, takes: Sequence[Take]) -> Callable[[], Recorded]:
        """Queue the copy, ahead of the next step's writes. The call that it returns waits for it."""
        copies = []
        for capture, buffer in self._buffers.items():
            if own := [take for take in takes if take.track.capture is capture]:
                copies.append((own, self._device.snapshot(buffer[: sum(take.rows for take in own)])))

        def wait() -> Recorded:
            return [
                (take.request, take.track, rows.numpy())
                for own, copy in copies
                for take, rows in zip(own, copy().split([take.rows for take in own]), strict=True)
            ]

        return wait
