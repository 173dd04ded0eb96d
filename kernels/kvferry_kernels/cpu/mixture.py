"""A mixture of experts: choosing them, and running each chosen one once, on all the rows that chose it.

A choice is one row's pick of one expert. Choices are sorted by expert into groups, and a task takes some outputs of one
group. There are tasks for as many groups as any routing could make. A row's outputs are summed in the order in which it
chose them, so its result depends neither on its batch nor on the threads.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from numpy import float32
from torch import Tensor

from kvferry_kernels.cpu.compiler import Floats, Ints, Routine, native
from kvferry_kernels.cpu.intrinsics import LANES, address, at, exp, larger, longs_at
from kvferry_kernels.cpu.linear import (
    PackedWeight,
    Panels,
    count_parts,
    even_rows,
    matrix_of,
    most_block_rows,
    multiply_panels,
    part_of,
)
from kvferry_kernels.cpu.product import IntRows, Rows
from kvferry_kernels.cpu.rowwise import TASK_ELEMENTS, Gate, gate_of, gate_row, sigmoid
from kvferry_kernels.cpu.tape import Tape, rows_of, split_work
from kvferry_kernels.interface import Experts, Grouping, Router

_INT32 = np.dtype(np.int32)
_GATE_FLOATS = 1 << 20  # of a thread's workspace, for a block's gates, and as many for what they multiply


class _Groups(NamedTuple):
    experts: Ints  # [groups]
    starts: Ints  # [groups + 1]: each one's first place in the sorted order. Those that no row needs are empty.
    places: Ints  # [rows, top_k]: where each choice is in that order
    most: int
    top_k: int


@Routine
def _merits(
    row: int, sums: Floats, out: Rows, logits: Rows, bias: Floats, groups: int, top_groups: int, size: int
) -> None:
    """What a `Grouping` ranks experts by. Here a group is one of its runs of `size` experts."""
    merits = at(out.data, row * out.stride)
    for expert in range(groups * size):
        merits[expert] = sigmoid(logits.data[row * logits.stride + expert]) + bias[expert]
    for group in range(groups):
        best = second = float32(-math.inf)
        for expert in range(group * size, (group + 1) * size):
            best, second = larger(best, merits[expert]), larger(second, min(best, merits[expert]))
        sums[group] = best + second
    for group in range(groups):
        better = 0
        for other in range(groups):
            better += sums[other] >= sums[group] if other < group else sums[other] > sums[group]
        if better >= top_groups:
            for expert in range(group * size, (group + 1) * size):
                merits[expert] = -math.inf


def _grouped_merits(tape: Tape, logits: Tensor, grouping: Grouping) -> Tensor:
    (rows, count), groups = logits.shape, grouping.groups
    if not 0 < 2 * groups <= count or count % groups or grouping.bias.shape != (count,):
        raise ValueError(f"{groups} equal groups of two or more experts, or their biases, do not fit {count} logits")
    out = tape.empty(rows, count)
    tape.add(_merits, rows, rows_of(out), rows_of(logits), grouping.bias, groups, grouping.top_groups, count // groups)
    return out


@Routine
def _route(
    task: int,
    workspace: Floats,
    chosen: Ints,
    shares: Floats,
    logits: Rows,
    merits: Rows,
    scales: Floats,
    experts: int,
    top_k: int,
    softmax: int,
    normalize: int,
    rows: int,
    each: int,
) -> None:
    for row in range(task * each, min(rows, (task + 1) * each)):
        best, scores = at(chosen, row * top_k), at(shares, row * top_k)
        for expert in range(experts):
            score, rank = merits.data[row * merits.stride + expert], min(expert, top_k)
            while rank and score > scores[rank - 1]:
                if rank < top_k:
                    best[rank], scores[rank] = best[rank - 1], scores[rank - 1]
                rank -= 1
            if rank < top_k:
                best[rank], scores[rank] = expert, score
        peak, total = float32(-math.inf), float32(1e-20)
        for rank in range(top_k):
            scores[rank] = logits.data[row * logits.stride + best[rank]]
            peak = larger(peak, scores[rank])
        for rank in range(top_k):
            scores[rank] = exp(scores[rank] - peak) if softmax else sigmoid(scores[rank])
            total += scores[rank]
        for rank in range(top_k):
            if softmax or normalize:
                scores[rank] /= total
            if address(scales, 0):
                scores[rank] *= scales[best[rank]]


def route(tape: Tape, logits: Tensor, router: Router) -> tuple[Tensor, Tensor]:
    (rows, count), top_k = logits.shape, router.top_k
    if not 0 < top_k <= count or (router.scales is not None and router.scales.shape != (count,)):
        raise ValueError(f"a router that takes {top_k} experts, or its scales, do not fit {count} logits")
    chosen, shares = tape.empty(rows, top_k, dtype=_INT32), tape.empty(rows, top_k)
    tasks, each = split_work(rows, count, TASK_ELEMENTS)
    merits = _grouped_merits(tape, logits, router.grouping) if router.grouping else logits
    rule = router.scales, count, top_k, router.shares == "softmax", bool(router.grouping and router.grouping.normalize)
    tape.add(_route, tasks, chosen, shares, rows_of(logits), rows_of(merits), *rule, rows, each)
    return chosen, shares


@native
def _choice(chosen: IntRows, row: int, rank: int, experts: int) -> int:
    """Nothing can be raised from here, so an expert that does not exist must at least touch no foreign memory."""
    return min(max(chosen.data[row * chosen.stride + rank], 0), experts - 1)


@Routine
def _sort(task: int, workspace: Floats, groups: _Groups, chosen: IntRows, experts: int, rows: int) -> None:
    tally = longs_at(address(workspace, 0))  # first each expert's choices, then its next free place
    for expert in range(experts):
        tally[expert] = 0
    for row in range(rows):
        for rank in range(groups.top_k):
            tally[_choice(chosen, row, rank, experts)] += 1
    group, place = 0, 0
    for expert in range(experts):
        if tally[expert]:
            groups.experts[group], groups.starts[group] = expert, place
            tally[expert], place, group = place, place + tally[expert], group + 1
    for rest in range(group, groups.most + 1):
        groups.starts[rest] = place
    for row in range(rows):
        for rank in range(groups.top_k):
            expert = _choice(chosen, row, rank, experts)
            groups.places[row * groups.top_k + rank] = tally[expert]
            tally[expert] += 1


@native
def _share(shares: Rows, row: int, rank: int) -> float32:
    return shares.data[row * shares.stride + rank] if address(shares.data, 0) else float32(1)


@Routine
def _spread(
    task: int, workspace: Floats, out: Rows, x: Rows, shares: Rows, groups: _Groups, size: int, rows: int, each: int
) -> None:
    for row in range(task * each, min(rows, (task + 1) * each)):
        for rank in range(groups.top_k):
            target = at(out.data, groups.places[row * groups.top_k + rank] * out.stride)
            share = _share(shares, row, rank)
            for index in range(size):
                target[index] = x.data[row * x.stride + index] * share


@Routine
def _project(
    task: int,
    workspace: Floats,
    out: Rows,
    x: Rows,
    stack: Panels,
    groups: _Groups,
    gate: Gate,
    size: int,
    block_rows: int,
    parts: int,
) -> None:
    """Fill a part of a group's `size` outputs. A stack with twice as many holds gates, which are applied at once."""
    group, part = divmod(task, parts)
    start, stop = groups.starts[group], groups.starts[group + 1]
    if start == stop:
        return
    weight = matrix_of(stack, groups.experts[group])
    first, end = part_of(size, part, parts)
    column, end_column = first * LANES, min(size, end * LANES)
    each = even_rows(stop - start, block_rows)
    for row in range(start, stop, each):
        rows, block = min(each, stop - row), Rows(at(x.data, row * x.stride), x.stride)
        target = Rows(at(out.data, row * out.stride + column), out.stride)
        if stack.outputs == size:
            multiply_panels(weight, workspace, target, block, rows, first, end)
            continue
        gates = Rows(workspace, (end - first + 1) * LANES)
        ups = Rows(at(gates.data, rows * gates.stride), gates.stride)
        up_first, up_lane = divmod(size + column, LANES)
        spare = at(ups.data, rows * ups.stride)
        multiply_panels(weight, spare, gates, block, rows, first, end)
        multiply_panels(weight, spare, ups, block, rows, up_first, (size + end_column + LANES - 1) // LANES)
        for index in range(rows):
            gated, up = at(target.data, index * out.stride), at(ups.data, index * ups.stride + up_lane)
            gate_row(gated, at(gates.data, index * gates.stride), up, end_column - column, gate)


@Routine
def _sum(
    task: int, workspace: Floats, out: Rows, x: Rows, shares: Rows, groups: _Groups, size: int, rows: int, each: int
) -> None:
    for row in range(task * each, min(rows, (task + 1) * each)):
        total = at(out.data, row * out.stride)
        for index in range(size):
            total[index] = 0
        for rank in range(groups.top_k):
            source = at(x.data, groups.places[row * groups.top_k + rank] * x.stride)
            share = _share(shares, row, rank)
            for index in range(size):
                total[index] += source[index] * share


def experts(tape: Tape, x: Tensor, experts: Experts[PackedWeight], chosen: Tensor, shares: Tensor) -> Tensor:
    gate_up, down = experts.gate_up, experts.down
    (rows, hidden), top_k, count, inner = x.shape, chosen.shape[1], down.shape[0], down.shape[-1]
    if (gate_up.shape, down.shape) != ((count, 2 * inner, hidden), (count, hidden, inner)):
        raise ValueError(f"stacks of shapes {gate_up.shape} and {down.shape} are not experts for rows of {hidden}")
    if gate_up.order is not None or down.order is not None:
        raise ValueError("a matrix whose columns have an order serves only `linear`")
    if not chosen.shape == shares.shape == (rows, top_k):
        raise ValueError(f"each of {rows} rows needs its chosen experts and as many shares")
    out, choices = tape.empty(rows, hidden), rows * top_k
    if not rows:
        return out
    most = min(count, choices)
    owners, starts, places = tape.empty(2 * most + 1 + choices, dtype=_INT32).tensor_split((most, 2 * most + 1))
    groups = _Groups(owners, starts, places, most, top_k)
    # The experts' outputs overwrite their inputs.
    wide, gated = rows_of(tape.empty(choices, hidden + -hidden % LANES)), rows_of(tape.empty(choices, inner))
    before, after = (rows_of(shares), (None, 0)) if experts.shares_scale_input else ((None, 0), rows_of(shares))
    tasks, each = split_work(rows, top_k * hidden, TASK_ELEMENTS)
    gate = gate_of(experts.activation)
    sharing = tape.cores // math.gcd(tape.cores, top_k)  # Even one row's groups then give each core as many tasks.

    tape.add(_sort, 1, groups, rows_of(chosen), count, rows)
    tape.add(_spread, tasks, wide, rows_of(x), before, groups, hidden, rows, each)
    for target, source, stack, size in ((gated, wide, gate_up, inner), (wide, gated, down, hidden)):
        panels = stack.panels
        block_rows = max(1, min(most_block_rows(panels.columns, stack.format), _GATE_FLOATS // (size + 2 * LANES)))
        parts = count_parts(sharing, min(block_rows, choices // most), panels.columns * panels.outputs // size, size)
        plan = groups, gate, size, block_rows, parts
        tape.add(_project, most * parts, target, source, panels, *plan, format=stack.format)
    tape.add(_sum, tasks, rows_of(out), wide, after, groups, hidden, rows, each)
    return out


ROUTINES = (_route, _sort, _spread, _project, _sum)
