"""A mixture of experts: routing, then grouping, two grouped products and a weighted sum.

A pair is one choice of one row, numbered `row * top_k + rank`. Launch shapes depend on the number of pairs and never on
what was chosen, so one graph suits every routing. Nothing is summed with atomics, so a step repeats bit for bit.
"""

from __future__ import annotations

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvferry_kernels.interface import Experts, Router
from kvferry_kernels.reference import DenseWeight
from kvferry_kernels.triton import quantized
from kvferry_kernels.triton.card import Card
from kvferry_kernels.triton.elementwise import apply_gate, gate_constants, launch_over, tile_of
from kvferry_kernels.triton.quantized import FOR_FLOAT32, CodedWeight, Tiles, coded_product

_ROUTED_LOGITS = 512  # by one program
_SCANNED_PAIRS = 2048  # at a time
_FEW_PAIRS = 16  # for each expert, on average

# For plain weights, with `outputs` of the gate and as many of `up`.
# With few pairs for each expert the time goes in reading weights, and narrow tiles spread even one row over every
# processor. With many it goes in arithmetic. Both were chosen to compile without spilling registers, not by timing.
_FOR_FEW_PAIRS = {99: Tiles(16, 32, 128, 4, 4), 0: Tiles(16, 32, 128, 4, 2)}
_FOR_MANY_PAIRS = {227: Tiles(128, 128, 64, 8, 4), 99: Tiles(128, 64, 64, 8, 3), 0: Tiles(128, 64, 64, 8, 2)}


@triton.jit
def _best(rank: tl.tensor, free: tl.tensor, expert: tl.tensor, EXPERTS: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Each row's largest free rank, and the lowest expert that has it."""
    rank = tl.where(rank == rank, rank, float("inf"))  # NaN equals no maximum, which would leave nothing to choose
    best = tl.max(tl.where(free, rank, float("-inf")), 1, keep_dims=True)
    return best, tl.min(tl.where(free & (rank == best), expert, EXPERTS - 1), 1, keep_dims=True)


@triton.jit
def _in_best_groups(
    rank: tl.tensor, expert: tl.tensor, EXPERTS: tl.constexpr, GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr
) -> tl.tensor:
    """`rank`, with -inf for the experts of the other groups."""
    group, worth = expert // (EXPERTS // GROUPS), tl.zeros(rank.shape, tl.float32)
    for number in range(GROUPS):
        first, leader = _best(rank, group == number, expert, EXPERTS)
        second, _ = _best(rank, (group == number) & (expert != leader), expert, EXPERTS)
        worth = tl.where(group == number, first + second, worth)
    barred = tl.broadcast_to(expert < EXPERTS, rank.shape)
    for _turn in range(TOP_GROUPS):
        barred &= group != _best(worth, barred, expert, EXPERTS)[1] // (EXPERTS // GROUPS)
    return tl.where(barred, float("-inf"), rank)


@triton.jit(do_not_specialize=["rows"])
def route_kernel(
    chosen: tl.tensor, shares: tl.tensor, logits: tl.tensor, scales: tl.tensor, bias: tl.tensor,
    logits_stride: tl.tensor, rows: tl.tensor,
    EXPERTS: tl.constexpr, TOP_K: tl.constexpr, SOFTMAX: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr,
    RANKS: tl.constexpr, GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr, NORMALIZE: tl.constexpr,
) -> None:  # fmt: skip
    row, expert, real = tile_of(rows, EXPERTS, ROWS, WIDTH)
    logits += row * logits_stride
    merit = tl.load(logits + expert, real, 0.0).to(tl.float32)
    if bias is not None:
        merit = tl.sigmoid(merit) + tl.load(bias + expert, expert < EXPERTS, 0.0)
        merit = _in_best_groups(merit, expert, EXPERTS, GROUPS, TOP_GROUPS)
    free, ranks = tl.broadcast_to(expert < EXPERTS, ROWS, WIDTH), tl.arange(0, RANKS)[None, :]
    winners = tl.zeros([ROWS, RANKS], tl.int32)
    for rank in range(TOP_K):
        _, winner = _best(merit, free, expert, EXPERTS)
        free &= expert != winner
        winners = tl.where(ranks == rank, winner, winners)

    pair, mask = row * TOP_K + ranks, (row < rows) & (ranks < TOP_K)
    scores = tl.where(ranks < TOP_K, tl.load(logits + winners, mask, 0.0).to(tl.float32), float("-inf"))
    if SOFTMAX:
        share = tl.exp(scores - tl.max(scores, 1, keep_dims=True))
        share /= tl.sum(share, 1, keep_dims=True)
    else:
        share = tl.sigmoid(scores)
    if NORMALIZE:
        share /= tl.sum(share, 1, keep_dims=True) + 1e-20
    if scales is not None:
        share *= tl.load(scales + winners)
    tl.store(chosen + pair, winners, mask)
    tl.store(shares + pair, share, mask)


def route(logits: Tensor, router: Router) -> tuple[Tensor, Tensor]:
    rows, count = logits.shape
    chosen, shares = (logits.new_empty((rows, router.top_k), dtype=dtype) for dtype in (torch.int32, torch.float32))
    width = triton.next_power_of_2(count)
    tile_rows, grouping = max(1, _ROUTED_LOGITS // width), router.grouping
    route_kernel[(triton.cdiv(rows, tile_rows),)](
        chosen, shares, logits, router.scales, grouping and grouping.bias, logits.stride(0), rows,
        EXPERTS=count, TOP_K=router.top_k, SOFTMAX=router.shares == "softmax", ROWS=tile_rows, WIDTH=width,
        RANKS=triton.next_power_of_2(router.top_k), GROUPS=grouping and grouping.groups,
        TOP_GROUPS=grouping and grouping.top_groups, NORMALIZE=grouping and grouping.normalize,
    )  # fmt: skip
    return chosen, shares


@triton.jit(do_not_specialize=["pairs"])
def group_kernel(order: tl.tensor, counts: tl.tensor, chosen: tl.tensor, pairs: tl.tensor, WIDTH: tl.constexpr) -> None:
    """Sort the pairs by expert. Each program lists one expert's, after leaving room for those of lower experts."""
    expert, lanes = tl.program_id(0), tl.arange(0, WIDTH)
    lower = tl.zeros([WIDTH], tl.int32)
    for start in range(0, pairs, WIDTH):
        lower += (tl.load(chosen + start + lanes, start + lanes < pairs, expert) < expert).to(tl.int32)
    order += tl.sum(lower, 0)
    count = 0
    for start in range(0, pairs, WIDTH):
        mine = (tl.load(chosen + start + lanes, start + lanes < pairs, -1) == expert).to(tl.int32)
        tl.store(order + count + tl.cumsum(mine, 0) - 1, start + lanes, mine != 0)
        count += tl.sum(mine, 0)
    tl.store(counts + expert, count)


@triton.jit
def _find_work(
    counts: tl.tensor, EXPERTS: tl.constexpr, LANES: tl.constexpr, PAIRS: tl.constexpr, COLUMNS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """This program's expert, its places in the order as [start, end), and which of `COLUMNS` tiles of outputs it makes.

    Programs that read the same weights are neighbours, so that all but one of them find those in the cache.
    """
    lane = tl.arange(0, LANES)
    count = tl.load(counts + lane, lane < EXPERTS, 0)
    programs = tl.cdiv(count, PAIRS) * COLUMNS
    passed = tl.cumsum(programs, 0) <= tl.program_id(0)
    expert, start = tl.sum(passed.to(tl.int32), 0), tl.sum(tl.where(passed, count, 0), 0)
    program = tl.program_id(0) - tl.sum(tl.where(passed, programs, 0), 0)
    size = tl.load(counts + expert, expert < EXPERTS, 0)
    tiles = tl.maximum(tl.cdiv(size, PAIRS), 1)
    return expert.to(tl.int64), start + program % tiles * PAIRS, start + size, program // tiles


@triton.jit
def _affine(total: tl.tensor, share: tl.tensor, bias: tl.tensor, offset: tl.tensor, mask: tl.tensor) -> tl.tensor:
    if share is not None:
        total *= share
    if bias is not None:
        total += tl.load(bias + offset, mask, 0.0).to(tl.float32)
    return total


@triton.jit
def product_kernel(
    out: tl.tensor, x: tl.tensor, matrices: tl.tensor, bias: tl.tensor, input_shares: tl.tensor, order: tl.tensor,
    counts: tl.tensor, x_stride: tl.tensor, scales: tl.tensor, zeros: tl.tensor,
    EXPERTS: tl.constexpr, LANES: tl.constexpr, TOP_K: tl.constexpr, HEIGHT: tl.constexpr, DEPTH: tl.constexpr,
    PAIRS: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, GATE: tl.constexpr, ALPHA: tl.constexpr,
    LIMIT: tl.constexpr, FORMAT: tl.constexpr, GROUP: tl.constexpr, RUN: tl.constexpr,
) -> None:  # fmt: skip
    """Multiply by each pair's `[HEIGHT, DEPTH]` matrix.

    With a GATE there are two such matrices, and rows go in and come out grouped. Without, grouped rows become pairs.
    """
    expert, start, end, tile = _find_work(counts, EXPERTS, LANES, PAIRS, (HEIGHT + OUTPUTS - 1) // OUTPUTS)
    if start >= end:
        return
    place = (start + tl.arange(0, PAIRS))[:, None].to(tl.int64)
    output = (tile * OUTPUTS + tl.arange(0, OUTPUTS))[None, :]
    real, inside = place < end, output < HEIGHT
    pair = tl.load(order + place, real, 0).to(tl.int64)
    origin = expert * (HEIGHT if GATE is None else 2 * HEIGHT)
    x += (place if GATE is None else pair // TOP_K) * x_stride

    if FORMAT is None:
        depth = tl.arange(0, INPUTS)
        x += depth[None, :]
        matrices += origin * DEPTH + (output * DEPTH + depth[:, None])
        total, up = tl.zeros([PAIRS, OUTPUTS], tl.float32), tl.zeros([PAIRS, OUTPUTS], tl.float32)
        for done in range(0, DEPTH, INPUTS):
            left = tl.full([INPUTS], True, tl.int1) if DEPTH % INPUTS == 0 else depth < DEPTH - done
            given, mask = tl.load(x + done, real & left[None, :], 0.0), inside & left[:, None]
            total = tl.dot(given, tl.load(matrices + done, mask, 0.0), total, input_precision="ieee")
            if GATE is not None:
                up = tl.dot(given, tl.load(matrices + (HEIGHT * DEPTH + done), mask, 0.0), up, input_precision="ieee")
    else:
        # The outputs of the gate and of `up` alternate in one tile.
        parts: tl.constexpr = 1 if GATE is None else 2
        lane = tl.arange(0, parts * OUTPUTS)
        read = origin + (tl.minimum(tile * OUTPUTS + lane // parts, HEIGHT - 1) + lane % parts * HEIGHT)
        steps: tl.constexpr = (DEPTH + INPUTS - 1) // INPUTS
        total = coded_product(x, real, matrices, scales, zeros, read, 0, steps, FORMAT, DEPTH, GROUP, RUN, INPUTS)
        if GATE is not None:
            total, up = tl.split(tl.reshape(total, PAIRS, OUTPUTS, 2))

    share = None if input_shares is None else tl.load(input_shares + pair)
    total = _affine(total, share, bias, origin + output, inside)
    if GATE is not None:
        total = apply_gate(total, _affine(up, share, bias, origin + HEIGHT + output, inside), GATE, ALPHA, LIMIT)
    tl.store(out + (pair if GATE is None else place) * HEIGHT + output, total, real & inside)


@triton.jit(do_not_specialize=["rows"])
def sum_pairs_kernel(
    out: tl.tensor, results: tl.tensor, shares: tl.tensor, rows: tl.tensor,
    SIZE: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr, TOP_K: tl.constexpr,
) -> None:  # fmt: skip
    row, column, mask = tile_of(rows, SIZE, ROWS, WIDTH)
    total = tl.zeros([ROWS, WIDTH], tl.float32)
    for rank in tl.static_range(TOP_K):
        result = tl.load(results + (row * TOP_K + rank) * SIZE + column, mask, 0.0).to(tl.float32)
        if shares is not None:
            result *= tl.load(shares + row * TOP_K + rank, row < rows, 0.0)
        total += result
    tl.store(out + row * SIZE + column, total, mask)


def _product_options(weight: DenseWeight, x: Tensor, card: Card, *, few: bool, gated: bool) -> dict[str, Any]:
    """The arguments of `product_kernel` that follow from how a weight is stored."""
    exact = x.dtype == torch.float32
    if isinstance(weight, CodedWeight):
        tiles = FOR_FLOAT32 if exact else card.best(quantized.FOR_FEW_ROWS if few else quantized.FOR_MANY_ROWS)
        options = weight.arguments(tiles.inputs) | {"OUTPUTS": tiles.outputs // 2 if gated else tiles.outputs}
    else:
        tiles = FOR_FLOAT32 if exact else card.best(_FOR_FEW_PAIRS if few else _FOR_MANY_PAIRS)
        options = dict.fromkeys(("scales", "zeros", "FORMAT", "GROUP", "RUN"))
        options |= {"matrices": weight.matrix, "DEPTH": x.shape[1], "INPUTS": tiles.inputs, "OUTPUTS": tiles.outputs}
    return options | {"PAIRS": tiles.rows, "num_warps": tiles.warps, "num_stages": tiles.stages}


def mix(x: Tensor, experts: Experts[DenseWeight], chosen: Tensor, shares: Tensor, card: Card, *, first: bool) -> Tensor:
    """The `first` call for some experts also compiles the tiles that it does not need, so that no later step waits."""
    (rows, top_k), (count, hidden, _) = chosen.shape, experts.down.matrix.shape
    pairs, inner, shares = rows * top_k, experts.gate_up.matrix.shape[1] // 2, shares.contiguous()
    order, counts = chosen.new_empty(pairs), chosen.new_empty(count)
    group_kernel[(count,)](order, counts, chosen.contiguous(), pairs, WIDTH=_SCANNED_PAIRS, num_warps=8)

    input_shares, output_shares = (shares, None) if experts.shares_scale_input else (None, shares)
    gated, results = x.new_empty((pairs, inner)), x.new_empty((pairs, hidden))

    def multiply(pairs: int, *, few: bool) -> None:
        busy = min(count, pairs)  # there are most tiles if so many experts each leave one pair over for a tile
        for out, given, weight, scaling, activation in (
            (gated, x, experts.gate_up, input_shares, experts.activation),
            (results, gated, experts.down, None, None),
        ):
            options = _product_options(weight, given, card, few=few, gated=activation is not None)
            most_tiles = busy + (pairs - busy) // options["PAIRS"]
            product_kernel[(most_tiles * triton.cdiv(out.shape[1], options["OUTPUTS"]),)](
                out, given, bias=weight.bias, input_shares=scaling, order=order, counts=counts,
                x_stride=given.stride(0), EXPERTS=count, LANES=triton.next_power_of_2(count), TOP_K=top_k,
                HEIGHT=out.shape[1], **options, **gate_constants(activation),
            )  # fmt: skip

    few = pairs <= count * _FEW_PAIRS
    if first:
        multiply(0, few=not few)
    multiply(pairs, few=few)
    return launch_over(sum_pairs_kernel, x.new_empty(x.shape), results, output_shares, TOP_K=top_k)
