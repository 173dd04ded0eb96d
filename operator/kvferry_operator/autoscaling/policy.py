"""How many workers each role should have. It does no I/O and reads no clock, so a simulation runs it unchanged.

A role gets the fewest workers that would have met its target over the last minutes, with the load's growth carried
forward to when a new worker would be ready. It grows at once, and shrinks only to the most that it has lately wanted.
"""

from __future__ import annotations

import math
from bisect import bisect_left
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from kvferry_operator.autoscaling.reading import Load
from kvferry_protocol.settings import Role

WINDOW_SECONDS = 600.0
LEAST_SECONDS = 30.0  # a shorter history is taken to follow quiet, so that one request is not a trend
SIZING_SECONDS = 10.0
CALM_SECONDS = 120.0  # before shrinking, or two start-ups if that is longer
LATE_SHARE = 0.05  # of the work, that may miss the target
QUEUE_SHARE = 0.5  # of the first-token target, that may be spent queueing; the rest computes the prompt
MOST_BUSY = 0.95
MOST_FULL = 0.95
NOISE = 1.25  # a load that grew by less is steady
MOST_GROWTH = 2.0


class Goal(NamedTuple):
    least: int
    most: int
    first_token_seconds: float
    inter_token_seconds: float
    idle_seconds: float
    startup_seconds: float


class Decision(NamedTuple):
    replicas: int
    reason: str


class Policy:
    """One role's. Give it every load, in order."""

    def __init__(self, role: Role) -> None:
        self._role = role
        self._loads: deque[Load] = deque()
        self._wishes: deque[tuple[float, int]] = deque()
        self._known: tuple[int, ...] = ()  # the count last seen, and the one last decided
        self._needed_at = self._sized_at = -math.inf
        self._need = Decision(0, "")

    def decide(self, load: Load, replicas: int, goal: Goal) -> Decision:
        """`replicas` counts workers that are still starting, so that they are not asked for twice."""
        now = load.at
        # A count that was found, or that someone else set, is given its time too. A write that failed leaves the last.
        if replicas not in self._known:
            self._wishes = deque([(now, replicas)])
            self._needed_at = now if replicas else self._needed_at
        if load.active or (replicas and self._role == "decode" and not load.decodes):
            self._needed_at = now
        self._loads.append(load)
        while self._loads[0].at <= now - WINDOW_SECONDS:
            self._loads.popleft()
        decision = self._unbounded(now, replicas, goal)
        if decision.replicas > goal.most:
            decision = Decision(goal.most, decision.reason if replicas <= goal.most else "maxReplicas is lower")
        elif decision.replicas < goal.least:
            decision = Decision(goal.least, decision.reason if replicas >= goal.least else "minReplicas is higher")
        self._known = replicas, decision.replicas
        return decision

    def _unbounded(self, now: float, replicas: int, goal: Goal) -> Decision:
        if now - self._needed_at >= goal.idle_seconds:
            self._loads.clear()
            self._wishes.clear()
            self._need = Decision(0, "")
            return Decision(0, f"no request came for {goal.idle_seconds:g} s")
        if not replicas:
            return Decision(1, "a request came")
        if now - self._sized_at >= SIZING_SECONDS:
            self._sized_at = now
            self._need = (_size_prefill if self._role == "prefill" else _size_decode)(list(self._loads), goal)
            self._wishes.append((now, min(self._need.replicas, goal.most)))
        while self._wishes and self._wishes[0][0] < now - max(CALM_SECONDS, 2 * goal.startup_seconds):
            self._wishes.popleft()
        if self._need.replicas > replicas:
            return self._need
        kept = max((wish for _, wish in self._wishes), default=replicas)
        return Decision(max(min(kept, replicas), 1), "fewer workers meet the targets")


def _size_prefill(loads: Sequence[Load], goal: Goal) -> Decision:
    allowed_seconds = QUEUE_SHARE * goal.first_token_seconds
    growth = _growth([load.prompt_work for load in loads], loads, goal)
    arrivals = [(load.prompt_work * growth, load.seconds) for load in loads]
    busy = sum(work for work, _ in arrivals) / max(sum(load.seconds for load in loads), LEAST_SECONDS)
    # More workers than prompts would not help: one prompt is computed by one worker, however long it takes.
    useful = max(load.requests for load in loads)
    counts = range(max(math.ceil(busy / MOST_BUSY), 1), min(goal.most, useful))
    steady = counts.start + bisect_left(counts, True, key=lambda count: _keeps_up(arrivals, count, allowed_seconds))

    # A queue that has stood for a while is a surge, which the window would be slow to show.
    recent = _last(loads, LEAST_SECONDS)
    standing = min(load.queued_work for load in recent)
    if len(recent) < len(loads) and standing > goal.first_token_seconds * max(loads[-1].prefills, 1):
        rate = sum(load.prompt_work for load in recent) / sum(load.seconds for load in recent)
        surge = math.ceil(rate / MOST_BUSY + standing / max(goal.startup_seconds, CALM_SECONDS))
        steady = max(steady, surge)
    return Decision(min(steady, useful), "prompts queue for too long")


def _keeps_up(arrivals: list[tuple[float, float]], workers: int, allowed_seconds: float) -> bool:
    """Replay the work through a queue that this many workers empty."""
    queue = late = total = 0.0
    allowed = allowed_seconds * workers
    for work, seconds in arrivals:
        queue = max(queue + work - workers * seconds, 0)
        total += work
        if queue > allowed:
            late += min(work, queue - allowed)
    return late <= LATE_SHARE * max(total, 0)


def _size_decode(loads: Sequence[Load], goal: Goal) -> Decision:
    room = _usual_peak([load.room / MOST_FULL for load in loads], loads, goal)
    # Steps shorten by less than in proportion to added workers, so this nears the count from one side and never passes
    # it. A worker with one request is as fast as it gets, whatever the target.
    shares = [min(load.decodes * load.token_seconds / goal.inter_token_seconds, load.requests) for load in loads]
    pace = min(_usual_peak(shares, loads, goal), max(load.requests for load in loads))
    return Decision(
        math.ceil(max(room, pace)), "the KV cache or the seats are full" if room > pace else "steps are slow"
    )


def _usual_peak(needs: list[float], loads: Sequence[Load], goal: Goal) -> float:
    """What all but the highest needs come to, or what has stood throughout the last moments if that is more."""
    if loads[-1].at - loads[0].at < SIZING_SECONDS:
        return 0
    ranked = sorted(needs)
    usual = ranked[int((len(ranked) - 1) * (1 - LATE_SHARE))]
    recent = needs[-len(_last(loads, LEAST_SECONDS)) :]
    return max(usual, min(recent), sum(recent) / len(recent) * _growth(needs, loads, goal))


def _growth(amounts: list[float], loads: Sequence[Load], goal: Goal) -> float:
    """By how much the load will exceed the window's mean when a worker that starts now is ready."""
    span, half = loads[-1].at - loads[0].at, len(amounts) // 2
    if span < WINDOW_SECONDS / 2:
        return 1
    earlier, later = sum(amounts[:half]), sum(amounts[-half:])
    if later <= NOISE * max(earlier, 0) or earlier <= 0:
        return 1
    slope = (later - earlier) / (span / 2)
    return min(1 + slope * (span / 2 + goal.startup_seconds) / ((earlier + later) / 2), MOST_GROWTH)


def _last(loads: Sequence[Load], seconds: float) -> Sequence[Load]:
    return loads[bisect_left(loads, loads[-1].at - seconds, key=lambda load: load.at) :]
