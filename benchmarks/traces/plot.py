"""Draws the hit rates of a replay as an SVG bar chart."""

from __future__ import annotations

from typing import NamedTuple

from benchmarks.svg import box, text
from benchmarks.traces.simulation import Result

_SERIES = {"One pooled cache": "#8a8f98", "Cache-aware routing": "#1f6fb2", "Round-robin": "#d98324"}
_WIDTH, _LEFT, _LONGEST, _TOP, _BAR = 760, 200, 330, 72, 13
_ROW = 4 * _BAR


class Case(NamedTuple):
    trace: str
    share: float
    workers: int
    pooled: Result
    routed: Result
    round_robin: Result


def plot(cases: list[Case]) -> str:
    height = _TOP + _ROW * len(cases)
    scale = _LONGEST / (max(result.hit_rate for case in cases for result in case[3:]) or 1)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {height}" font-family="sans-serif">',
        box(0, 0, _WIDTH, height, "#fff"),
        text(12, 26, "Simulation: share of prompt tokens that no worker computed", size=16),
    ]
    for number, (name, colour) in enumerate(_SERIES.items()):
        parts += [box(_LEFT + 160 * number, 44, 11, 11, colour), text(_LEFT + 160 * number + 16, 54, name)]
    for number, case in enumerate(cases):
        top = _TOP + _ROW * number
        parts.append(text(12, top + 16, case.trace))
        parts.append(text(12, top + 31, f"{case.workers} workers, {case.share:.0%} capacity"))
        for place, (result, colour) in enumerate(zip(case[3:], _SERIES.values(), strict=True)):
            label, length, y = f"{result.hit_rate:.1%}", result.hit_rate * scale, top + _BAR * place
            if result is case.routed:
                label += f" (busiest worker: {result.busiest:.2f} of the mean)"
            parts += [box(_LEFT, y, length, _BAR - 1, colour), text(_LEFT + length + 5, y + 10, label, size=11)]
    return "\n".join([*parts, "</svg>\n"])
