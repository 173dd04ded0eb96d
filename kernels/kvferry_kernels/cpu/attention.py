"""Attention over pages in place, with a softmax that is carried from one span of pages to the next.

A task takes the queries that share one KV head, for a few consecutive rows of a chunk or for a bundle of single rows
(see `sharing.py`). It reads only the table entries and the values that one of those rows can see, each once.
Of the tasks that split a bundle's context, the last to finish merges their states.
"""

from __future__ import annotations

from typing import NamedTuple

from numpy import float32
from torch import Tensor

from kvferry_kernels.cpu.compiler import Floats, Ints, Longs, Routine, native
from kvferry_kernels.cpu.intrinsics import LANES, address, at, atomic_increment, exp, larger, longs_at, prefetch, widen
from kvferry_kernels.cpu.pages import Pages, pages_of
from kvferry_kernels.cpu.product import CACHE_LINE, RUN_WORDS, Rows, Runs, multiply, set_run
from kvferry_kernels.cpu.sharing import (
    COMMON,
    END,
    FIRST,
    JOB_WORDS,
    MEMBER_WORDS,
    ROW,
    SIZE,
    SPLIT,
    SPLITS,
    START,
    STATES,
    Plan,
    Sight,
    first_seen,
    plan_rows,
)
from kvferry_kernels.cpu.tape import Tape, rows_of
from kvferry_kernels.interface import Attend, Batch, PagedKV

_SPAN_TOKENS = 256
_TASK_QUERIES = 96
_FEWEST_QUERIES = 24  # in a piece of a chunk that is cut finer to occupy the cores
UNSEEN = float32(-1e30)  # Finite, so that a query that has seen nothing yet needs no special case.
_RUNS_FLOATS = 2 * RUN_WORDS * _SPAN_TOKENS // LANES

# A query's state is a row of floats: the weighted sum of values, the largest score, and the sum of the weights.
PEAK, TOTAL = 0, 1


class _Layer(NamedTuple):
    sinks: Floats
    scale: float
    group: int  # query heads for each KV head


class _Queries(NamedTuple):
    """The queries of one KV head in some members' rows."""

    members: Longs
    rows: int
    head: int
    scaled: Floats
    states: Rows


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
def _begin(own: _Queries, q: Rows, layer: _Layer, head_dim: int) -> None:
    for query in range(own.rows * layer.group):
        row = own.members[query // layer.group * MEMBER_WORDS + ROW]
        source = at(q.data, row * q.stride + (own.head * layer.group + query % layer.group) * head_dim)
        scaled, state = at(own.scaled, query * head_dim), at(own.states.data, query * own.states.stride)
        for index in range(head_dim):
            scaled[index] = source[index] * layer.scale
            state[index] = 0
        state[head_dim + PEAK], state[head_dim + TOTAL] = UNSEEN, 0


@native
def _attend(workspace: Floats, own: _Queries, pages: Pages, sight: Sight, group: int, first: int, end: int) -> None:
    """Add positions `first` to `end`, whose pages all the rows have in common, to their states."""
    head_dim, page_size, count = pages.head_dim, pages.page_size, own.rows * group
    head, queries, states = own.head, Rows(own.scaled, head_dim), own.states
    span_pages = max(1, _SPAN_TOKENS // page_size)
    runs = longs_at(address(workspace, 0))
    zeros = Rows(at(workspace, _RUNS_FLOATS), 0)
    scores = Rows(at(zeros.data, page_size), span_pages * page_size + LANES)
    for token in range(page_size):
        zeros.data[token] = 0

    table = at(pages.table, sight.seats[own.members[ROW]] * pages.table_stride)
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
        for offset in range(own.rows):
            position = sight.positions[own.members[offset * MEMBER_WORDS + ROW]]
            low, high = max(first, first_seen(sight, position)) - base, min(end, position + 1) - base
            for query in range(offset * group, (offset + 1) * group):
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
def _attend_all(
    workspace: Floats, own: _Queries, pages: Pages, sight: Sight, group: int, split: int, splits: int
) -> None:
    """Members' tables form a tree. Take one split of each branch, with all the rows that pass through it."""
    for start in range(own.rows):
        members = at(own.members, start * MEMBER_WORDS)
        # What comes before `known` is read with an earlier member.
        known, end, rows = max(members[FIRST], members[COMMON]), members[END], 0
        while end > known:
            rows += 1
            first = max(known, members[rows * MEMBER_WORDS + COMMON]) if start + rows < own.rows else known
            if first < end:
                page, count = first // pages.page_size, (end - 1) // pages.page_size + 1 - first // pages.page_size
                low = max(first, (page + count * split // splits) * pages.page_size)
                high = min(end, (page + count * (split + 1) // splits) * pages.page_size)
                scaled = at(own.scaled, start * group * pages.head_dim)
                states = Rows(at(own.states.data, start * group * own.states.stride), own.states.stride)
                if low < high:
                    branch = _Queries(members, rows, own.head, scaled, states)
                    _attend(workspace, branch, pages, sight, group, low, high)
                end = first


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
    sight: Sight,
    layer: _Layer,
    plan: Plan,
    chunk_starts: Ints,
    chunks: int,
    pieces: int,
    piece_rows: int,
) -> None:
    """Tasks are each chunk's pieces, latest and so costliest first, and then the jobs of the single rows."""
    work, head = divmod(task, pages.kv_heads)
    index = work - chunks * pieces
    if index < 0:
        chunk, piece = divmod(work, pieces)
        row = chunk_starts[chunk] + (pieces - 1 - piece) * piece_rows
        rows, split, splits, held = min(piece_rows, chunk_starts[chunk + 1] - row), 0, 1, 0
        members = longs_at(address(workspace, 0))
        for nth in range(rows):
            member = at(members, nth * MEMBER_WORDS)
            end = sight.positions[row + rows - 1] + 1 if sight.seats[row] >= 0 else 0
            member[ROW], member[FIRST], member[END] = row + nth, first_seen(sight, sight.positions[row]), end
            member[COMMON] = end if nth else 0
    else:
        job = at(plan.jobs, index * JOB_WORDS)
        rows, split, splits, held = job[SIZE], job[SPLIT], job[SPLITS], job[STATES]
        members = at(plan.members, job[START] * MEMBER_WORDS)
    if rows <= 0:
        return
    count, size = rows * layer.group, partial.stride
    scaled = at(workspace, piece_rows * LANES)
    states = at(scaled, count * size)
    spare = at(states, count * size)
    if splits > 1:
        states = at(partial.data, (held * layer.group * pages.kv_heads + head * splits * count) * size)
    own = _Queries(members, rows, head, scaled, Rows(at(states, split * count * size), size))
    _begin(own, q, layer, pages.head_dim)
    _attend_all(spare, own, pages, sight, layer.group, split, splits)
    if splits == 1 or atomic_increment(plan.finished, (index - split) * pages.kv_heads + head) % splits == 0:
        for query in range(count):
            row = members[query // layer.group * MEMBER_WORDS + ROW]
            query_head = head * layer.group + query % layer.group
            target = at(out.data, row * out.stride + query_head * pages.head_dim)
            _finish(target, Rows(at(states, query * size), count * size), splits, layer, query_head, pages.head_dim)


def attention(tape: Tape, q: Tensor, cache: PagedKV, batch: Batch, attend: Attend) -> Tensor:
    rows, heads, head_dim = q.shape
    pages, singles = pages_of(cache), batch.single_rows
    if head_dim != pages.head_dim or heads % pages.kv_heads:
        raise ValueError(f"{heads} heads of size {head_dim} cannot read {pages.kv_heads} of size {pages.head_dim}")
    group = heads // pages.kv_heads
    sight = Sight(batch.positions, batch.seats, attend.window, attend.chunk)
    chunks = batch.chunk_starts.shape[0] - 1 if rows > singles else 0
    most_rows, shares = max(1, _TASK_QUERIES // group), -(-2 * tape.cores // pages.kv_heads) if tape.cores > 1 else 1
    pieces = max(1, -(-batch.longest_chunk // most_rows), min(shares, batch.longest_chunk * group // _FEWEST_QUERIES))
    piece_rows = -(-batch.longest_chunk // pieces)
    if singles > 1 and shares > 1:
        shares *= 2  # Bundles differ in cost, and so need finer shares than one row's equal splits do.
    plan = plan_rows(tape, sight, pages, singles, most_rows, shares) if singles else Plan(None, None, None, 0)
    state_size = head_dim + -head_dim % LANES + LANES
    out = tape.empty(rows, heads * head_dim)
    # A bundle that is split has at least a share of the work, and so at most two splits for each share.
    held = 2 * shares * min(singles, most_rows) * heads
    partial = Rows(tape.empty(held, state_size) if singles and shares > 1 else None, state_size)
    tasks = (chunks * pieces + plan.most_jobs) * pages.kv_heads
    given = rows_of(out), partial, rows_of(q), pages, sight, _Layer(attend.sinks, attend.scale, group), plan
    tape.add(_attention, tasks, *given, batch.chunk_starts, chunks, pieces, piece_rows)
    return out


ROUTINES = (_attention,)
