"""The indexer of sparse attention: scoring a row's context, and keeping its best positions without a sort.

A score is the same sum whichever task computes it, so a selection depends neither on its batch nor on the threads.
A tape knows only how long a context could be, so rows go in waves that share one buffer of bounded size.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy import float32, int32
from torch import Tensor

from kvferry_kernels.cpu.compiler import Floats, Ints, Routine, native
from kvferry_kernels.cpu.intrinsics import LANES, address, at, larger, longs_at, ordinal
from kvferry_kernels.cpu.pages import RowPages, row_at, row_pages_of
from kvferry_kernels.cpu.product import IntRows, Rows, Runs, multiply, set_run
from kvferry_kernels.cpu.tape import Tape, rows_of
from kvferry_kernels.interface import Batch, PagedRows

_INT32 = np.dtype(np.int32)
_WAVE_SCORES = 4 << 20  # 16 MiB
_SPAN_TOKENS = 128


class _Wave(NamedTuple):
    scores: Ints  # [rows of a wave, longest]: the `ordinal` of each position's score
    longest: int
    positions: Ints
    seats: Ints
    top_k: int
    first_row: int


@native
def _context(wave: _Wave, row: int) -> int:
    return min(wave.positions[row] + 1, wave.longest) if wave.seats[row] >= 0 else 0


@Routine
def _index(
    task: int, workspace: Floats, wave: _Wave, q: Rows, head_weights: Rows, keys: RowPages, heads: int, splits: int
) -> None:
    """Score whole pages. What the unwritten tokens of the last one give stays in columns that nobody reads."""
    place, split = divmod(task, splits)
    row, page_size = wave.first_row + place, keys.page_size
    if _context(wave, row) <= wave.top_k:
        return
    seat, pages = wave.seats[row], (_context(wave, row) + page_size - 1) // page_size
    first, end = pages * split // splits * page_size, pages * (split + 1) // splits * page_size
    span = max(1, _SPAN_TOKENS // page_size) * page_size
    runs, zeros = longs_at(address(workspace, 0)), Rows(at(workspace, LANES), 0)
    totals = at(zeros.data, page_size)
    products, queries = Rows(at(totals, span), span + LANES), Rows(at(q.data, row * q.stride), keys.size)
    for token in range(page_size):
        zeros.data[token] = 0
    for start in range(first, end, span):
        count = min(span, end - start)
        for token in range(0, count, page_size):
            ahead = row_at(keys, seat, min(start + token + page_size, end - page_size))
            set_run(runs, 0, 0, keys.size, address(ahead, 0))
            page = Runs(row_at(keys, seat, start + token), runs, 1, page_size, LANES)
            multiply(Rows(at(products.data, token), products.stride), queries, page, zeros, heads, page_size // LANES)
        for token in range(count):
            totals[token] = 0
        for head in range(heads):
            weight, own = head_weights.data[row * head_weights.stride + head], at(products.data, head * products.stride)
            for token in range(count):
                totals[token] += weight * larger(own[token], float32(0))
        scores = at(wave.scores, place * wave.longest + start)
        for token in range(count):
            scores[token] = ordinal(totals[token])


@native
def _cutoff(scores: Ints, count: int, top_k: int) -> tuple[int, int]:
    """By bisection, a score that `top_k` reach, and how many of those that equal it may be kept."""
    low, high, above = -(2**31), 2**31, 0
    while high - low > 1:
        middle, reached = int32((low + high) >> 1), int32(0)
        for position in range(count):
            reached = int32(reached + (scores[position] >= middle))
        if reached == top_k:
            return int(middle), top_k
        if reached > top_k:
            low = int(middle)
        else:
            high, above = int(middle), int(reached)
    return low, top_k - above


@Routine
def _keep_best(place: int, workspace: Floats, wave: _Wave, out: IntRows) -> None:
    row = wave.first_row + place
    count, kept, scores = _context(wave, row), at(out.data, row * out.stride), at(wave.scores, place * wave.longest)
    if count <= wave.top_k:
        for position in range(wave.top_k):
            kept[position] = position if position < count else -1
        return
    cutoff, ties = _cutoff(scores, count, wave.top_k)
    taken = position = 0
    while taken < wave.top_k:  # Without a branch on the score, which no processor could predict.
        tie = scores[position] == cutoff
        kept[taken] = position
        taken += (scores[position] > cutoff) | (tie & (ties > 0))
        ties -= tie
        position += 1


def select(tape: Tape, q: Tensor, head_weights: Tensor, cache: PagedRows, batch: Batch, top_k: int) -> Tensor:
    (rows, heads, size), keys = q.shape, row_pages_of(cache)
    if size != keys.size or head_weights.shape != (rows, heads):
        raise ValueError(f"each head needs a query that fits keys of {keys.size}, and a weight")
    if keys.token_stride != 1:
        raise ValueError("the keys to select among must come from row_view, and be scanned")
    longest, splits = cache.table.shape[1] * keys.page_size, 2 * tape.cores
    each = max(1, min(rows, _WAVE_SCORES // longest))
    out, scores = tape.empty(rows, top_k, dtype=_INT32), tape.empty(each, longest, dtype=_INT32)
    for first in range(0, rows, each):
        wave, count = _Wave(scores, longest, batch.positions, batch.seats, top_k, first), min(each, rows - first)
        tape.add(_index, count * splits, wave, rows_of(q), rows_of(head_weights), keys, heads, splits)
        tape.add(_keep_best, count, wave, rows_of(out))
    return out
