"""Notes, by the card's own clock, when each replayed step begins and ends."""

from __future__ import annotations

import time
from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kvferry_kernels.interface import Kernels


class _Replay(NamedTuple):
    rows: int
    began: Any
    ended: Any


class Timeline:
    def __init__(self, kernels: Kernels[Any]) -> None:
        """Watches the graphs that `kernels` capture from now on."""
        self._kernels, self._capture, self._on_card = kernels, kernels.capture, kernels.device.type == "cuda"
        self._replays: list[_Replay] = []
        kernels.capture = self._watched  # type: ignore[method-assign]

    def clear(self) -> None:
        self._replays.clear()

    def idle_and_step_seconds(self, streams: int) -> tuple[float, float]:
        """The mean time between the graphs of `streams` rows, and from the start of one to that of the next.

        Sampling and staging lie between graphs, so they count as idle. The first half may have prompts among them.
        """
        rows = self._kernels.captured_rows(streams)
        steps = [pair for pair in pairwise(self._replays) if pair[0].rows == pair[1].rows == rows]
        steps = steps[len(steps) // 2 :]
        assert steps, f"no two graphs of {rows} rows followed each other"
        idle = sum(self._seconds(first.ended, second.began) for first, second in steps)
        whole = sum(self._seconds(first.began, second.began) for first, second in steps)
        return idle / len(steps), whole / len(steps)

    def _watched(self, forward: Callable[[], Tensor]) -> Callable[[], Tensor]:
        replay = self._capture(forward)

        def watched() -> Tensor:
            began, logits = self._now(), replay()
            self._replays.append(_Replay(len(logits), began, self._now()))
            return logits

        return watched

    def _now(self) -> Any:
        return (
            torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True))
            if self._on_card
            else time.perf_counter()
        )

    def _seconds(self, began: Any, ended: Any) -> float:
        if not self._on_card:
            return float(ended - began)
        ended.synchronize()
        return float(began.elapsed_time(ended)) / 1000
