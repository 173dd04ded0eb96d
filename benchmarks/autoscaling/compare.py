"""A day under the operator's own policy, and the search for the smallest fixed fleet that does as well."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable
from functools import cache
from typing import NamedTuple, get_args

from benchmarks.autoscaling.day import Day
from benchmarks.autoscaling.fleet import MOST_WORKERS, STARTUP_SECONDS, Fleet, Outcome
from kvferry_operator.autoscaling.loop import POLL_SECONDS
from kvferry_operator.autoscaling.policy import Goal, Policy
from kvferry_operator.autoscaling.reading import load_between
from kvferry_protocol.settings import Role

MET = 0.95
MOST = MOST_WORKERS // 2  # the rest is room for those that drain


class Targets(NamedTuple):
    first_token_seconds: float
    inter_token_seconds: float


class Scaled(NamedTuple):
    outcome: Outcome
    counts: list[tuple[int, int]]  # of prefill and decode, at the start and after each change


def autoscaled(day: Day, seconds: float, targets: Targets) -> Scaled:
    """It starts from one worker of each role, and knows nothing of the day."""
    fleet, goal = Fleet(day, 1, 1), Goal(1, MOST, *targets, idle_seconds=900, startup_seconds=STARTUP_SECONDS)
    policies = {role: Policy(role) for role in get_args(Role)}
    before, counts = fleet.reading(), [(1, 1)]
    while fleet.now < seconds:
        fleet.advance(POLL_SECONDS)
        after = fleet.reading()
        load, before = load_between(before, after), after
        for role, policy in policies.items():
            replicas = fleet.replicas(role)
            if (wanted := policy.decide(load, replicas, goal).replicas) != replicas:
                fleet.scale(role, wanted)
                counts.append((fleet.replicas("prefill"), fleet.replicas("decode")))
    return Scaled(fleet.finish(*targets), counts)


def smallest_fixed(day: Day, seconds: float, targets: Targets) -> tuple[int, int, Outcome] | None:
    """The fewest workers in all, in whichever split. It assumes only that one more worker never does harm."""

    @cache
    def run(prefills: int, decodes: int) -> Outcome:
        fleet = Fleet(day, prefills, decodes)
        while fleet.now < seconds:
            fleet.advance(min(600, seconds - fleet.now))
            if fleet.late(targets.first_token_seconds) > 1 - MET:
                return Outcome(0, 0)  # the rest of the day cannot make up for it
        return fleet.finish(*targets)

    def meets(prefills: int, decodes: int) -> bool:
        return run(prefills, decodes).met >= MET

    if not meets(MOST, MOST):
        return None
    least_prefills, least_decodes = _least(lambda n: meets(n, MOST)), _least(lambda n: meets(MOST, n))
    for spare in range(2 * MOST):
        splits = ((least_prefills + more, least_decodes + spare - more) for more in range(spare + 1))
        if split := next((split for split in splits if max(split) <= MOST and meets(*split)), None):
            return *split, run(*split)
    return None


def _least(meets: Callable[[int], bool]) -> int:
    return 1 + bisect_left(range(1, MOST), True, key=meets)
