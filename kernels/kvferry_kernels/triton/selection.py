"""Sparse attention's choice of positions: score every key that a row can see, then keep the best without sorting.

Launch shapes follow the table's width, and the work follows each row's position. A row that sees at most `top_k`
positions takes them all, and is not scored. A step's rows take turns in one buffer of scores, whose size is bounded.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvferry_kernels.interface import Batch, PagedRows
from kvferry_kernels.triton import fp8
from kvferry_kernels.triton.card import Card
from kvferry_kernels.triton.rows import load_rows, product_width

SCORE_BYTES = 256 * 2**20
_LEAST_SPAN = tl.constexpr(256)  # fewer keys would not repay a program's loading of its queries
_SCANNED = 4096  # scores at a time


class Tiles(NamedTuple):
    queries: int  # the heads of as many rows of a chunk as fit
    keys: int
    warps: int
    stages: int


# By the card's shared memory. They were chosen to fit, not by timing.
_TILES = {227: Tiles(128, 128, 8, 5), 99: Tiles(128, 64, 8, 3), 0: Tiles(128, 64, 4, 2)}
_FP8_TILES = _TILES | {99: Tiles(128, 32, 8, 3)}  # widening takes registers
_FOR_FLOAT32 = Tiles(16, 32, 8, 1)  # exact products do not run on tensor cores


@triton.jit(
    do_not_specialize=["first_row", "end_row", "table_stride"],
    do_not_specialize_on_alignment=["positions", "seats", "table"],
)
def index_scores_kernel(
    scores: tl.tensor, q: tl.tensor, head_weights: tl.tensor, keys: tl.tensor, table: tl.tensor, positions: tl.tensor,
    seats: tl.tensor, scores_stride: tl.tensor, q_stride: tl.tensor, weights_stride: tl.tensor,
    block_stride: tl.tensor, table_stride: tl.tensor, first_row: tl.tensor, end_row: tl.tensor,
    HEADS: tl.constexpr, LANES: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr, PAGE: tl.constexpr,
    TOP_K: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """Score one split of the contexts of `ROWS` rows. Those that share a seat read its keys once."""
    origin = first_row + tl.program_id(0) * ROWS
    row = origin + tl.arange(0, ROWS)
    length = tl.load(positions + row, row < end_row, 0) + 1
    waiting = tl.load(seats + row, (row < end_row) & (length > TOP_K), -1)
    span = tl.cdiv(tl.maximum(tl.cdiv(tl.max(length, 0), tl.num_programs(1)), _LEAST_SPAN), KEYS) * KEYS
    low = tl.program_id(1) * span
    waiting = tl.where(length > low, waiting, -1)
    seat = tl.max(waiting, 0)
    if seat < 0:
        return

    lane, column = tl.arange(0, ROWS * LANES), tl.arange(0, WIDTH)[:, None]
    owner, head = (origin + lane // LANES).to(tl.int64), lane % LANES
    real = (owner < end_row) & (head < HEADS)
    query = tl.load(q + (owner * q_stride + head * SIZE)[None, :] + column, real[None, :] & (column < SIZE), 0.0)
    weight = tl.load(head_weights + owner * weights_stride + head, real, 0.0)[None, :]
    scores += ((row - first_row).to(tl.int64) * scores_stride)[None, :]
    while seat >= 0:
        seen = tl.where(waiting == seat, length, 0)
        high = tl.minimum(tl.max(seen, 0), low + span)
        for start in range(low, high, KEYS):
            position = start + tl.arange(0, KEYS)
            block = tl.load(table + seat * table_stride + position // PAGE, position < high, 0)
            key = load_rows(keys, block_stride, block, position, position < high, SIZE, WIDTH, PAGE, query.dtype)
            votes = tl.maximum(tl.dot(key, query, input_precision="ieee"), 0.0) * weight
            score = tl.sum(tl.reshape(votes, KEYS, ROWS, LANES), 2)
            tl.store(scores + position[:, None], score, position[:, None] < seen[None, :])
        waiting = tl.where(waiting == seat, -1, waiting)
        seat = tl.max(waiting, 0)


@triton.jit
def _ordered(scores: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Unsigned integers that order as the scores do. The two zeros are equal, and a NaN has a place like any other."""
    score = tl.load(scores, mask, 0.0)
    bits = tl.where(score == 0, 0, score.to(tl.int32, bitcast=True))
    return (bits ^ ((bits >> 31) | -(2**31))).to(tl.uint32, bitcast=True)


@triton.jit(do_not_specialize=["first_row"], do_not_specialize_on_alignment=["positions", "seats"])
def keep_best_kernel(
    out: tl.tensor, scores: tl.tensor, positions: tl.tensor, seats: tl.tensor, scores_stride: tl.tensor,
    first_row: tl.tensor, TOP_K: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """Find one row's lowest winning score a byte at a time, then list the winners in order."""
    row, lanes, digits = first_row + tl.program_id(0), tl.arange(0, WIDTH), tl.arange(0, 256)
    length = tl.where(tl.load(seats + row) >= 0, tl.load(positions + row) + 1, 0)
    scores += tl.program_id(0).to(tl.int64) * scores_stride
    out += row.to(tl.int64) * TOP_K

    # In the bits that are `known`, scores above `floor` win, and so do `wanted` of the `tied` ones that equal it.
    floor, known, shift = tl.full([], 0, tl.uint32), tl.full([], 0, tl.uint32), tl.full([], 32, tl.uint32)
    wanted, tied = tl.minimum(length, TOP_K), length
    while (tied > wanted) & (shift > 0):
        shift -= 8
        counts = tl.zeros([256], tl.int32)
        for start in range(0, length, WIDTH):
            inside = start + lanes < length
            score = _ordered(scores + start + lanes, inside)
            counts += tl.histogram(((score >> shift) & 255).to(tl.int32), 256, inside & (score & known == floor))
        digit = tl.sum((tl.cumsum(counts, 0, reverse=True) >= wanted).to(tl.int32), 0) - 1
        wanted -= tl.sum(tl.where(digits > digit, counts, 0), 0)
        tied = tl.sum(tl.where(digits == digit, counts, 0), 0)
        floor |= digit.to(tl.uint32) << shift
        known |= tl.full([], 255, tl.uint32) << shift

    winners, ties, scored = 0, 0, tl.where(length > TOP_K, length, 0)
    for start in range(0, length, WIDTH):
        inside = start + lanes < length
        score = _ordered(scores + start + lanes, start + lanes < scored) & known
        above, level = inside & (score > floor), inside & (score == floor)
        both = above.to(tl.int32) + (level.to(tl.int32) << 16)  # one scan counts the two
        so_far, in_all = tl.cumsum(both, 0), tl.sum(both, 0)
        tie = ties + (so_far >> 16)
        place = winners + (so_far & 0xFFFF) + tl.minimum(tie, wanted) - 1
        tl.store(out + place, start + lanes, above | (level & (tie <= wanted)))
        winners += in_all & 0xFFFF
        ties += in_all >> 16
    for start in range(length, TOP_K, WIDTH):
        tl.store(out + start + lanes, -1, start + lanes < TOP_K)


def select(q: Tensor, head_weights: Tensor, keys: PagedRows, batch: Batch, top_k: int, card: Card) -> Tensor:
    (rows, heads, size), page_size = q.shape, keys.rows.shape[1]
    reach = triton.cdiv(keys.table.shape[1] * page_size, 16) * 16  # aligned, whatever the table's width
    turn = min(rows, max(1, SCORE_BYTES // (4 * reach)))
    out, scores = q.new_empty((rows, top_k), dtype=torch.int32), q.new_empty((turn, reach), dtype=torch.float32)
    tiles, lanes = (
        _FOR_FLOAT32 if q.dtype == torch.float32 else card.best(_TILES if keys.rows.dtype == q.dtype else _FP8_TILES),
        product_width(heads),
    )

    for low, high, together in (0, batch.single_rows, 1), (batch.single_rows, rows, max(1, tiles.queries // lanes)):
        for first in range(low, high, turn):
            end = min(first + turn, high)
            programs = triton.cdiv(end - first, together)
            splits = min(max(8, 8 * card.processors // programs), triton.cdiv(reach, _LEAST_SPAN.value))
            index_scores_kernel[(programs, splits)](
                scores, q, head_weights, fp8.for_loading(keys.rows, card), keys.table, batch.positions, batch.seats,
                reach, q.stride(0), head_weights.stride(0), keys.rows.stride(0), keys.table.stride(0), first, end,
                HEADS=heads, LANES=lanes, SIZE=size, WIDTH=product_width(size), PAGE=page_size, TOP_K=top_k,
                ROWS=together, KEYS=tiles.keys, num_warps=tiles.warps, num_stages=tiles.stages,
            )  # fmt: skip
            keep_best_kernel[(end - first,)](
                out, scores, batch.positions, batch.seats, reach, first, TOP_K=top_k, WIDTH=_SCANNED, num_warps=8
            )
    return out
