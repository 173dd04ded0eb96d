"""What a step of answers takes, by its rows. Measured as steps run, and estimated for sizes not run lately."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable

_SAMPLES = 5
_LIFETIME = 500  # steps; a size that once seemed slow is then tried again
_ROW_SHARE = 0.03  # of what a row of a prompt takes: no row is quite free, even while the weights are the limit


def _bucket(context: int) -> int:
    """Contexts within a factor of two share their measurements, and so do all short ones."""
    return (context // 512).bit_length()


class Costs:
    def __init__(self, step_seconds: float, row_seconds: Callable[[], float], padded: Callable[[int], int]) -> None:
        """A step of one row takes `step_seconds`, and a prompt `row_seconds()` a row. Steps run at `padded` sizes."""
        self._step_seconds, self._row_seconds, self._padded = step_seconds, row_seconds, padded
        self._samples: dict[tuple[int, int], deque[float]] = {}
        self._measured: dict[tuple[int, int], tuple[float, int]] = {}  # seconds, and until which step they hold
        self._steps = 0

    def add(self, rows: int, context: int, seconds: float) -> None:
        """`context` is the tokens of all the step's requests."""
        key = self._padded(rows), _bucket(context)
        samples = self._samples.setdefault(key, deque(maxlen=_SAMPLES))
        self._steps += 1
        if key in self._measured and self._measured[key][1] < self._steps:
            del self._measured[key]
            samples.clear()
        samples.append(seconds)
        if len(samples) > 2:  # the first may have recorded its pass, and any may have been interrupted
            usual = sorted(samples)[(len(samples) - 1) // 2]
            self._measured[key] = usual, self._steps + _LIFETIME
            self._step_seconds = min(self._step_seconds, usual)  # start-up may have shared the device

    def curve(self, rows: int, context: int, most_extra: int) -> list[float]:
        """The seconds of a step of `rows` rows, and of each larger one up to `most_extra` more."""
        row_seconds, bucket = self._row_seconds(), _bucket(context)
        curve: list[float] = []
        ideal = 0.0
        for size in map(self._padded, range(rows, rows + most_extra + 1)):
            # Either reading the weights or the arithmetic is the limit.
            before, ideal = ideal, max(self._step_seconds, size * row_seconds) + size * row_seconds * _ROW_SHARE
            seconds, expiry = self._measured.get((size, bucket), (0.0, -1))
            if expiry < self._steps:
                curve.append((curve[-1] if curve else 0) + ideal - before)
            else:
                curve.append(max(seconds, curve[0] * (1 + (size - rows) / rows * _ROW_SHARE)) if curve else seconds)
        return curve
