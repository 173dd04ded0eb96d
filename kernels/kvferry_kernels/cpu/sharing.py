"""Finds which single rows of a step read the same pages, so that attention reads those once.

Rows are sorted by their block tables, which puts those with a common prefix side by side, and cut into bundles. One
that would keep one core busy while others wait is cut again, by position, into splits. The plan is made on the tape,
since a replay has new seats and positions, and it serves every later layer that has the same table and reach.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvferry_kernels.cpu.compiler import Floats, Ints, Longs, Routine, native
from kvferry_kernels.cpu.intrinsics import at
from kvferry_kernels.cpu.pages import Pages
from kvferry_kernels.cpu.tape import Tape

_FEWEST_SHARED = 48  # tokens; fewer are read again sooner than another product is started
_READING_COST = 2  # of a token, where a row's arithmetic on it costs 1

# A member is a row, and the positions that its run sees. It has those before COMMON in common with the member before.
ROW, FIRST, END, COMMON, MEMBER_WORDS = range(5)
# A job is one split of a bundle of SIZE members from START. STATES counts the rows that earlier split jobs hold.
START, SIZE, SPLIT, SPLITS, STATES, JOB_WORDS = range(6)


class Sight(NamedTuple):
    """What each row of a step sees."""

    positions: Ints
    seats: Ints
    window: int
    chunk: int


class Plan(NamedTuple):
    members: Longs
    jobs: Longs  # those that are not needed have a SIZE of 0
    finished: Longs  # [jobs, KV heads]: how many splits of the bundle that starts at a job have ended, over all layers
    most_jobs: int


class _Tables(NamedTuple):
    data: Ints
    stride: int
    page_size: int


@native
def first_seen(sight: Sight, position: int) -> int:
    first = max(0, position - sight.window + 1) if sight.window else 0
    return max(first, position - position % sight.chunk) if sight.chunk else first


@native
def _compare(one: Longs, other: Longs, seats: Ints, tables: _Tables) -> tuple[int, int]:
    """Where the whole pages that two members have in common end, and a number that is negative if `one` sorts first."""
    if one[FIRST] != other[FIRST]:
        return 0, one[FIRST] - other[FIRST]
    own, others = at(tables.data, seats[one[ROW]] * tables.stride), at(tables.data, seats[other[ROW]] * tables.stride)
    page, end = one[FIRST] // tables.page_size, min(one[END], other[END]) // tables.page_size
    while page < end and own[page] == others[page]:
        page += 1
    return page * tables.page_size, own[page] - others[page] if page < end else one[END] - other[END]


@native
def _sort_rows(members: Longs, sight: Sight, tables: _Tables, rows: int, most: int) -> None:
    """A run is up to `most` consecutive rows of one seat. Its members compare equal, and stay together."""
    seats, positions, row = sight.seats, sight.positions, 0
    while row < rows:
        size, low, high, new = 1, 0, row, at(members, rows * MEMBER_WORDS)
        while size < min(most, rows - row) and seats[row + size] == seats[row]:
            if positions[row + size] != positions[row] + size:
                break
            size += 1
        new[ROW], new[FIRST], new[END] = row, 0, 0
        if seats[row] >= 0:
            new[FIRST], new[END] = first_seen(sight, positions[row]), positions[row] + size
        while low < high:
            middle = (low + high) // 2
            if _compare(new, at(members, middle * MEMBER_WORDS), seats, tables)[1] < 0:
                high = middle
            else:
                low = middle + 1
        for word in range(row * MEMBER_WORDS - 1, low * MEMBER_WORDS - 1, -1):
            members[word + size * MEMBER_WORDS] = members[word]
        for nth in range(size):
            member = at(members, (low + nth) * MEMBER_WORDS)
            member[ROW], member[FIRST], member[END] = row + nth, new[FIRST], new[END]
            member[COMMON] = new[END] if nth else 0
        row += size


@native
def _cost(member: Longs) -> int:
    return member[END] - member[FIRST] + _READING_COST * (member[END] - max(member[FIRST], member[COMMON]))


@Routine
def _plan(
    task: int, workspace: Floats, plan: Plan, sight: Sight, tables: _Tables, rows: int, most: int, heads: int
) -> None:
    members, total, size = plan.members, 1, 0
    _sort_rows(members, sight, tables, rows, most)
    for index in range(rows):
        member = at(members, index * MEMBER_WORDS)
        if size == most:
            member[COMMON] = 0
        elif index and not member[COMMON]:
            common = _compare(member, at(member, -MEMBER_WORDS), sight.seats, tables)[0]
            member[COMMON] = common if common - member[FIRST] >= _FEWEST_SHARED else 0
        size = size + 1 if member[COMMON] else 1
        total += _cost(member)

    jobs, states, start, cost = 0, 0, 0, 0
    for end in range(1, rows + 1):
        cost += _cost(at(members, (end - 1) * MEMBER_WORDS))
        if end == rows or not members[end * MEMBER_WORDS + COMMON]:
            splits = cost * (plan.most_jobs - rows + 1) // total + 1
            for split in range(splits):
                job = at(plan.jobs, (jobs + split) * JOB_WORDS)
                job[START], job[SIZE], job[SPLIT], job[SPLITS], job[STATES] = start, end - start, split, splits, states
            states += splits * (end - start) if splits > 1 else 0
            jobs, start, cost = jobs + splits, end, 0
    for index in range(jobs, plan.most_jobs):
        plan.jobs[index * JOB_WORDS + SIZE] = 0
    for index in range(jobs * heads):
        plan.finished[index] = 0


def plan_rows(tape: Tape, sight: Sight, pages: Pages, rows: int, most: int, shares: int) -> Plan:
    """Bundle the first `rows` rows, `most` at most together, and split what has over one in `shares` of the work."""
    given = sight, _Tables(pages.table, pages.table_stride, pages.page_size), (rows, most, pages.kv_heads)
    key = shares, *(each.data_ptr() if isinstance(each, Tensor) else each for part in given for each in part)
    if key not in tape.plans:
        jobs = rows + shares - 1
        sizes = (rows + 1) * MEMBER_WORDS, jobs * JOB_WORDS, jobs * pages.kv_heads  # One more member is being sorted.
        members, listed, finished = (torch.from_numpy(np.empty(size, np.int64)) for size in sizes)
        tape.plans[key] = Plan(members, listed, finished, jobs)
        tape.add(_plan, 1, tape.plans[key], *given)
    return tape.plans[key]


ROUTINES = (_plan,)
