"""Attention over pages in place, with a softmax that is carried from one span of pages to the next.

A task takes the queries that share one KV head, for one single row or for a few consecutive rows of a chunk. It reads
only the table entries and the values that one of those rows can see. When there are too few single rows to occupy the
cores, each row's context is cut into splits, which a second call merges.
"""

from __future__ import annotations

from typing import NamedTuple

from numpy import float32
from torch import Tensor

from kvferry_kernels.cpu.compiler import Floats, Ints, Routine, native
from kvferry_kernels.cpu.intrinsics import LANES, address, at, exp, larger, longs_at, prefetch, widen
from kvferry_kernels.cpu.pages import Pages, pages_of
from kvferry_kernels.cpu.product import CACHE_LINE, RUN_WORDS, Rows, Runs, multiply, set_run
from kvferry_kernels.cpu.tape import Tape, rows_of
from kvferry_kernels.interface import Attend, Batch, PagedKV

_SPAN_TOKENS = 256
_TASK_QUERIES = 96
UNSEEN = float32(-1e30)  # Finite, so that a query that has seen nothing yet needs no special case.
_RUNS_FLOATS = 2 * RUN_WORDS * _SPAN_TOKENS // LANES

# A query's state is a row of floats: the weighted sum of values, the largest score, and the sum of the weights.
PEAK, TOTAL = 0, 1


class _Layer(NamedTuple):
    positions: Ints
    seats: Ints
    sinks: Floats
    scale: float
    window: int
    chunk: int
    group: int  # query heads for each KV head


@native
def _first_seen(layer: _Layer, position: int) -> int:
    first = max(0, position - layer.window + 1) if layer.window else 0
    return max(first, position - position % layer.chunk) if layer.chunk else first


@native
def weigh(scores: Floats, count: int, first: int, end: int, state: Floats, head_dim: int) -> None:
    """Turn one query's scores into weights, which are 0 outside `first` to `end`, and bring its state into step."""
    for token in range(min(first, count)):
        scores[token] = UNSEEN
    for token in range(max(end, 0), count):
        scores[token] = UNSEEN
    old = state[head_dim + PEAK]
    peak = larger(old, UNSEEN / float32(2))
    for token in range(count):
        peak = larger(peak, scores[token])
    total = float32(0)
    for token in range(count):
        weight = exp(scores[token] - peak)
        scores[token] = weight
        total += weight
    if peak > old:
        fade = exp(old - peak)
        for index in range(head_dim):
            state[index] *= fade
        state[head_dim + TOTAL] *= fade
        state[head_dim + PEAK] = peak
    state[head_dim + TOTAL] += total


@native
def _attend(
    workspace: Floats,
    states: Rows,
    q: Rows,
    pages: Pages,
    layer: _Layer,
    head: int,
    row: int,
    rows: int,
    first: int,
    end: int,
) -> None:
    """Fill the states of the queries of KV head `head` in `rows` rows, over positions `first` to `end`."""
    head_dim, page_size, count = pages.head_dim, pages.page_size, rows * layer.group
    span_pages = max(1, _SPAN_TOKENS // page_size)
    runs = longs_at(address(workspace, 0))
    zeros = Rows(at(workspace, _RUNS_FLOATS), 0)
    queries = Rows(at(zeros.data, page_size), head_dim)
    scores = Rows(at(queries.data, count * head_dim), span_pages * page_size + LANES)
    for token in range(page_size):
        zeros.data[token] = 0
    for query in range(count):
        source = at(
            q.data, (row + query // layer.group) * q.stride + (head * layer.group + query % layer.group) * head_dim
        )
        state = at(states.data, query * states.stride)
        for index in range(head_dim):
            queries.data[query * head_dim + index] = source[index] * layer.scale
            state[index] = 0
        state[head_dim + PEAK], state[head_dim + TOTAL] = UNSEEN, 0
    if first >= end:
        return

    table = at(pages.table, layer.seats[row] * pages.table_stride)
    keys, values = at(pages.keys, head * head_dim * page_size), at(pages.values, head * head_dim * page_size)
    first_page, end_page = first // page_size, (end + page_size - 1) // page_size
    # Scoring a span prefetches its values, and summing those prefetches the next span's keys. This starts the chain.
    for page in range(first_page, min(end_page, first_page + span_pages)):
        start = table[page] * pages.key_stride
        for line in range(address(keys, start), address(keys, start + head_dim * page_size), CACHE_LINE):
            prefetch(line)
    for span in range(first_page, end_page, span_pages):
        taken, base = min(span_pages, end_page - span), span * page_size
        for page in range(taken):
            block = table[span + page]
            set_run(runs, 0, block * pages.key_stride, head_dim, address(values, block * pages.value_stride))
            page_scores = Rows(at(scores.data, page * page_size), scores.stride)
            multiply(page_scores, queries, Runs(keys, runs, 1, page_size, LANES), zeros, count, page_size // LANES)
        for offset in range(rows):
            position = layer.positions[row + offset]
            low, high = max(first, _first_seen(layer, position)) - base, min(end, position + 1) - base
            for query in range(offset * layer.group, (offset + 1) * layer.group):
                state = at(states.data, query * states.stride)
                weigh(at(scores.data, query * scores.stride), taken * page_size, low, high, state, head_dim)
        for page in range(taken):
            start = base + page * page_size
            low, high = max(first - start, 0), min(end - start, page_size)
            ahead = address(keys, table[min(span + span_pages + page, end_page - 1)] * pages.key_stride)
            set_run(runs, page, table[span + page] * pages.value_stride + low * head_dim, high - low, ahead)
        weights = Rows(at(scores.data, max(first - base, 0)), scores.stride)
        multiply(states, weights, Runs(values, runs, taken, head_dim, LANES), states, count, head_dim // LANES)
        for index in range(head_dim - head_dim % LANES, head_dim):  # what is left over of an unusual head size
            for token in range(max(first, base), min(end, base + taken * page_size)):
                value = widen(
                    values, table[token // page_size] * pages.value_stride + token % page_size * head_dim + index
                )
                for query in range(count):
                    states.data[query * states.stride + index] += (
                        scores.data[query * scores.stride + token - base] * value
                    )


@native
def _finish(out: Floats, splits: Rows, count: int, layer: _Layer, head: int, head_dim: int) -> None:
    """Write one query's result from the states of its `count` splits. One that saw nothing gives zeros."""
    sink = layer.sinks[head] if address(layer.sinks, 0) else UNSEEN
    peak = sink
    for split in range(count):
        peak = larger(peak, splits.data[split * splits.stride + head_dim + PEAK])
    total = exp(sink - peak)
    for split in range(count):
        state = at(splits.data, split * splits.stride + head_dim)
        total += state[TOTAL] * exp(state[PEAK] - peak)
    for index in range(head_dim):
        out[index] = 0
    for split in range(count):
        state = at(splits.data, split * splits.stride)
        share = exp(state[head_dim + PEAK] - peak) / total
        for index in range(head_dim):
            out[index] += state[index] * share


@Routine
def _attention(
    task: int,
    workspace: Floats,
    out: Rows,
    partial: Rows,
    q: Rows,
    pages: Pages,
    layer: _Layer,
    single_rows: int,
    splits: int,
    chunk_starts: Ints,
    chunks: int,
    pieces: int,
    piece_rows: int,
) -> None:
    """Tasks are each chunk's pieces, latest and so costliest first, and then each single row's splits."""
    work, head = divmod(task, pages.kv_heads)
    if work < chunks * pieces:
        chunk, piece = divmod(work, pieces)
        row = chunk_starts[chunk] + (pieces - 1 - piece) * piece_rows
        rows, split, splits = min(piece_rows, chunk_starts[chunk + 1] - row), 0, 1
        if rows <= 0:
            return
    else:
        row, split = divmod(work - chunks * pieces, splits)
        rows = 1
    first, end = 0, 0
    if layer.seats[row] >= 0:
        first, end = _first_seen(layer, layer.positions[row]), layer.positions[row + rows - 1] + 1
    count = rows * layer.group
    states = Rows(workspace, partial.stride)
    if splits > 1:
        length = ((end - first) // (splits * pages.page_size) + 1) * pages.page_size
        start = first - first % pages.page_size + split * length
        first, end = max(first, start), end if split == splits - 1 else min(end, start + length)
        states = Rows(
            at(partial.data, (task - chunks * pieces * pages.kv_heads) * count * states.stride), states.stride
        )
    _attend(at(workspace, count * states.stride), states, q, pages, layer, head, row, rows, first, end)
    if splits == 1:
        for query in range(count):
            query_head = head * layer.group + query % layer.group
            target = at(out.data, (row + query // layer.group) * out.stride + query_head * pages.head_dim)
            _finish(target, Rows(at(states.data, query * states.stride), 0), 1, layer, query_head, pages.head_dim)


@Routine
def _merge(
    row: int, workspace: Floats, out: Rows, partial: Rows, layer: _Layer, heads: int, head_dim: int, splits: int
) -> None:
    for head in range(heads):
        states = Rows(at(partial.data, (row * splits * heads + head) * partial.stride), heads * partial.stride)
        _finish(at(out.data, row * out.stride + head * head_dim), states, splits, layer, head, head_dim)


def attention(tape: Tape, q: Tensor, cache: PagedKV, batch: Batch, attend: Attend) -> Tensor:
    rows, heads, head_dim = q.shape
    pages, singles = pages_of(cache), batch.single_rows
    if head_dim != pages.head_dim or heads % pages.kv_heads:
        raise ValueError(f"{heads} heads of size {head_dim} cannot read {pages.kv_heads} of size {pages.head_dim}")
    group = heads // pages.kv_heads
    layer = _Layer(batch.positions, batch.seats, attend.sinks, attend.scale, attend.window, attend.chunk, group)
    chunks = batch.chunk_starts.shape[0] - 1 if rows > singles else 0
    piece_rows = max(1, _TASK_QUERIES // group)
    pieces = -(-batch.longest_chunk // piece_rows)
    splits = -(-2 * tape.cores // (singles * pages.kv_heads)) if singles and not chunks and tape.cores > 1 else 1
    state_size = head_dim + -head_dim % LANES + LANES
    out = tape.empty(rows, heads * head_dim)
    partial = Rows(tape.empty(singles * splits * heads, state_size) if splits > 1 else None, state_size)
    tasks = (chunks * pieces + singles * splits) * pages.kv_heads
    plan = singles, splits, batch.chunk_starts, chunks, pieces, piece_rows
    tape.add(_attention, tasks, rows_of(out), partial, rows_of(q), pages, layer, *plan)
    if splits > 1:
        tape.add(_merge, singles, rows_of(out), partial, layer, heads, head_dim, splits)
    return out


ROUTINES = (_attention, _merge)
