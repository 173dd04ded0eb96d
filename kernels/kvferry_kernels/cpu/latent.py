"""Latent attention. All heads share a token's row, so even one row of queries makes two matrix products.

A task takes some heads of one row, whether it is single or in a chunk. It copies the tokens that the row attends to, a
span at a time, and reads no others. A head's sums are never divided among tasks, so a result depends neither on its
batch nor on the threads.
"""

from __future__ import annotations

from typing import NamedTuple

from numpy import float32
from torch import Tensor

from kvferry_kernels.cpu.attention import PEAK, TOTAL, UNSEEN, weigh
from kvferry_kernels.cpu.compiler import Floats, Ints, Routine, native
from kvferry_kernels.cpu.intrinsics import LANES, address, at, longs_at, prefetch, widen
from kvferry_kernels.cpu.pages import RowPages, row_at, row_pages_of
from kvferry_kernels.cpu.product import CACHE_LINE, IntRows, Rows, Runs, multiply, set_run
from kvferry_kernels.cpu.tape import Tape, rows_of
from kvferry_kernels.interface import Batch, Latents

# At DeepSeek's sizes a task's queries, states and span then fit a second-level cache of 512 KiB.
_TASK_HEADS = 64
_SPAN_TOKENS = 72
_TOKENS_AHEAD = 4


class _Part(NamedTuple):
    """The queries for one part of the key, and where that part is."""

    q: Rows
    pages: RowPages


@native
def _pack_queries(panels: Floats, panel_size: int, part: _Part, row: int, first: int, heads: int, scale: float) -> None:
    """Lay heads out as the outputs of a packed matrix, padded with zeros."""
    size = part.pages.size
    for head in range(heads + -heads % LANES):
        source = at(part.q.data, row * part.q.stride + (first + head) * size)
        target = at(panels, head // LANES * panel_size + head % LANES)
        for index in range(size):
            target[index * LANES] = source[index] * scale if head < heads else float32(0)


@native
def _gather(span: Rows, pages: RowPages, seat: int, selected: Ints, first: int, count: int, end: int) -> None:
    """Copy `count` of the `end` tokens that a row attends to. Without `selected`, those are its first positions."""
    sparse = address(selected, 0) != 0
    for token in range(first, first + count):
        later = min(token + _TOKENS_AHEAD, end - 1)
        ahead = row_at(pages, seat, selected[later] if sparse else later)
        for line in range(address(ahead, 0), address(ahead, pages.size), CACHE_LINE):
            prefetch(line)
        source = row_at(pages, seat, selected[token] if sparse else token)
        target = at(span.data, (token - first) * span.stride)
        for index in range(pages.size):
            target[index] = widen(source, index)


@Routine
def _latent_attention(
    task: int,
    workspace: Floats,
    out: Rows,
    latent: _Part,
    rotary: _Part,
    positions: Ints,
    seats: Ints,
    selections: IntRows,
    top_k: int,
    scale: float,
    all_heads: int,
    each: int,
) -> None:
    row, share = divmod(task, (all_heads + each - 1) // each)
    first, heads, seat = share * each, min(each, all_heads - share * each), seats[row]
    size, key_size = latent.pages.size, latent.pages.size + rotary.pages.size
    selected, end = at(selections.data, row * selections.stride), positions[row] + 1 if seat >= 0 else 0
    if top_k:
        end = min(end, top_k)
        while end and selected[end - 1] < 0:
            end -= 1

    padded, panel_size = size + -size % LANES, key_size * LANES
    runs, zeros = longs_at(address(workspace, 0)), Rows(at(workspace, LANES), 0)
    queries = at(zeros.data, each)
    # An odd number of cache lines in a row spreads a column over the whole cache.
    span = Rows(at(queries, each * key_size), ((key_size + LANES - 1) // LANES | 1) * LANES)
    states = Rows(at(span.data, _SPAN_TOKENS * span.stride), padded + LANES)
    scores = Rows(at(states.data, each * states.stride), each)
    weights = Rows(at(scores.data, _SPAN_TOKENS * each), _SPAN_TOKENS)
    for head in range(each):
        state = at(states.data, head * states.stride)
        for index in range(padded):
            state[index] = 0
        zeros.data[head], state[padded + PEAK], state[padded + TOTAL] = 0, UNSEEN, 0
    _pack_queries(queries, panel_size, latent, row, first, heads, scale)
    _pack_queries(at(queries, size * LANES), panel_size, rotary, row, first, heads, scale)

    for start in range(0, end, _SPAN_TOKENS):
        count = min(_SPAN_TOKENS, end - start)
        _gather(span, latent.pages, seat, selected, start, count, end)
        _gather(Rows(at(span.data, size), span.stride), rotary.pages, seat, selected, start, count, end)
        set_run(runs, 0, 0, key_size, address(queries, panel_size))
        multiply(scores, span, Runs(queries, runs, 1, LANES, panel_size), zeros, count, (heads + LANES - 1) // LANES)
        for head in range(heads):
            own = at(weights.data, head * weights.stride)
            for token in range(count):
                own[token] = scores.data[token * scores.stride + head]
            weigh(own, count, 0, count, at(states.data, head * states.stride), padded)
        set_run(runs, 0, 0, count, address(span.data, 0))
        multiply(states, weights, Runs(span.data, runs, 1, span.stride, LANES), states, heads, padded // LANES)

    for head in range(heads):
        state, target = at(states.data, head * states.stride), at(out.data, row * out.stride + (first + head) * size)
        factor = float32(1) / state[padded + TOTAL] if end else float32(0)
        for index in range(size):
            target[index] = state[index] * factor


def latent_attention(
    tape: Tape, q: Tensor, q_rotary: Tensor, cache: Latents, batch: Batch, scale: float, selected: Tensor | None
) -> Tensor:
    rows, heads, size = q.shape
    latent, rotary = row_pages_of(cache.latent), row_pages_of(cache.rotary)
    if size != latent.size or q_rotary.shape != (rows, heads, rotary.size):
        raise ValueError(f"the queries must fit latents of {latent.size} and rotary keys of {rotary.size}")
    if not latent.element_stride == rotary.element_stride == 1:
        raise ValueError("latents must come from row_view, and not be scanned")
    if selected is not None and (selected.shape[0] != rows or not selected.shape[1]):
        raise ValueError(f"{rows} rows cannot attend to a selection of shape {tuple(selected.shape)}")
    out = tape.empty(rows, heads, size)
    each = min(_TASK_HEADS, -(-heads // LANES) * LANES)
    while each > LANES and rows * -(-heads // each) < tape.cores:
        each -= LANES
    parts = (*rows_of(q), *latent), (*rows_of(q_rotary), *rotary)
    selections = (None, 0, 0) if selected is None else (*rows_of(selected), selected.shape[1])
    plan = batch.positions, batch.seats, selections, scale, heads, each
    tape.add(_latent_attention, rows * -(-heads // each), rows_of(out), *parts, *plan)
    return out
