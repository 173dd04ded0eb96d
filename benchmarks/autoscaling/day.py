"""Makes a day of traffic from a trace. Sizes, order and bursts are the trace's; only its clock is bent."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from benchmarks.traces.trace import PAGE_SIZE, Trace

DAY_SECONDS = 86_400
PEAK_TO_TROUGH = 4


class Day(NamedTuple):
    seconds: np.ndarray
    prompt_tokens: np.ndarray
    new_tokens: np.ndarray  # of the prompt, after the prefix that an earlier request had
    answer_tokens: np.ndarray


def reshape(trace: Trace, peak_per_second: float, seconds: int = DAY_SECONDS) -> Day:
    """The rate is a sine with its peak at noon. The trace repeats, each time with a cold cache."""
    seen: set[bytes] = set()
    new = []
    for arrival in trace.arrivals:
        new.append(max(arrival.prompt_tokens - PAGE_SIZE * len(seen.intersection(arrival.keys)), 1))
        seen.update(arrival.keys)
    times, prompts, answers = np.array([arrival[:3] for arrival in trace.arrivals]).T
    count = len(times)
    places = (times - times[0]) / (times[-1] - times[0]) * (count - 1)  # in requests, at the trace's mean rate

    clock = np.arange(seconds + 1)
    swing = (1 - np.cos(2 * np.pi * clock / seconds)) / 2
    due = np.cumsum(peak_per_second * (1 + (PEAK_TO_TROUGH - 1) * swing) / PEAK_TO_TROUGH)
    laps, rows = np.divmod(np.arange(int(due[-1])), count)
    arrivals = np.interp(laps * count + places[rows], due, clock)
    return Day(arrivals, prompts[rows], np.array(new, float)[rows], np.maximum(answers[rows], 1))
