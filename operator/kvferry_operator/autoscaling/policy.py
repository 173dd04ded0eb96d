"""How many workers each role should have. It does no I/O and reads no clock, so a simulation runs it unchanged.

A role gets the fewest workers that would have met its target over the last half hour, with the load's growth carried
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

WINDOW_SECONDS = 1800.0  # long, since every worker that comes and goes costs a start-up; surges are seen apart
LEAST_SECONDS = 30.0  # a shorter history is taken to follow quiet, so that one request is not a trend
SIZING_SECONDS = 30.0
CALM_SECONDS = 120.0  # before shrinking, or two start-ups if that is longer
LATE_SHARE = 0.05  # that may miss a target
MOST_BUSY = 0.97  # of prefill's time, on average
MOST_FULL = 0.92  # of decode's room
# What makes a surge, if it lasts: a queue of this many first-token targets, or this many times the room there is.
SURGE_TARGETS, SURGE_ROOM = 3, 1.8
NOISE = 1.5  # a load that grew by less within the window is steady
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
            need = (_size_prefill if self._role == "prefill" else _size_decode)(list(self._loads), goal)
            # One request is served by one worker of a role, however long it takes.
            self._need = need._replace(replicas=min(need.replicas, max(load.requests for load in self._loads)))
            self._wishes.append((now, min(self._need.replicas, goal.most)))
        while self._wishes and self._wishes[0][0] < now - max(CALM_SECONDS, 2 * goal.startup_seconds):
            self._wishes.popleft()
        if self._need.replicas > replicas:
            return self._need
        kept = max((wish for _, wish in self._wishes), default=replicas)
        return Decision(max(min(kept, replicas), 1), "fewer workers meet the targets")


def _size_prefill(loads: Sequence[Load], goal: Goal) -> Decision:
    works = [load.prompt_work for load in loads]
    growth = _growth(works, loads, goal)
    arrivals = [(load.prompt_work * growth, load.seconds) for load in loads]
    counts = range(max(math.ceil(_mean(works, loads) * growth / MOST_BUSY), 1), goal.most)
    need = counts.start + bisect_left(counts, True, key=lambda n: _keeps_up(arrivals, n, goal.first_token_seconds))
    recent = _last(loads, LEAST_SECONDS)
    standing = min(load.queued_work for load in recent)
    if len(recent) < len(loads) and standing > SURGE_TARGETS * goal.first_token_seconds * loads[-1].prefills:
        need = max(need, math.ceil(_mean(works[-len(recent) :], recent) + standing / WINDOW_SECONDS))
    return Decision(need, "prompts queue for too long")


def _size_decode(loads: Sequence[Load], goal: Goal) -> Decision:
    works = [load.room * load.seconds for load in loads]
    room = math.ceil(_mean(works, loads) * _growth(works, loads, goal) / MOST_FULL)
    recent = _last(loads, LEAST_SECONDS)
    standing = min(load.room for load in recent)
    if len(recent) < len(loads) and standing > SURGE_ROOM * loads[-1].decodes:
        room = max(room, math.ceil(standing))
    # Steps shorten by less than in proportion to added workers, so this nears the count from one side and never passes
    # it. A worker with one request is as fast as it gets, whatever the target.
    shares = [min(load.decodes * load.token_seconds / goal.inter_token_seconds, load.requests) for load in loads]
    usual = sorted(shares)[int((len(shares) - 1) * (1 - LATE_SHARE))]
    pace = math.ceil(max(usual, min(shares[-len(recent) :]))) if len(recent) < len(loads) else 0
    return Decision(room, "the KV cache or the seats are full") if room > pace else Decision(pace, "steps are slow")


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


def _mean(works: list[float], loads: Sequence[Load]) -> float:
    return sum(works) / max(sum(load.seconds for load in loads), LEAST_SECONDS)


def _last(loads: Sequence[Load], seconds: float) -> Sequence[Load]:
    return loads[bisect_left(loads, loads[-1].at - seconds, key=lambda load: load.at) :]
