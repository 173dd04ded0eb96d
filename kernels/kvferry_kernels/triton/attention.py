"""Paged attention with an online softmax, reading pages in place.

A program holds the queries of the heads that share one KV head, so each key is read once for the whole group. It reads
neither a table entry nor a token that none of its queries can see: those may be stale, or hold any bits. Scores are
kept in units of log 2.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvferry_kernels.interface import Attend, Batch, PagedKV
from kvferry_kernels.triton import fp8
from kvferry_kernels.triton.card import Card

LOG2_E = tl.constexpr(math.log2(math.e))
NO_SCORE = tl.constexpr(-1e30)  # finite, so that a query that has seen nothing yet never computes inf - inf
MOST_SPLITS = 64


class Tiles(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int  # a key's address comes from a load itself, so Triton spends two stages on each tile in flight


# For 16-bit queries, by padded head size and then by the card's shared memory. They were chosen to fit, not by timing.
_CHUNK_TILES = {
    64: {99: Tiles(128, 64, 8, 5), 0: Tiles(128, 64, 8, 2)},
    128: {227: Tiles(128, 64, 8, 5), 99: Tiles(128, 32, 8, 5), 0: Tiles(128, 32, 8, 2)},
    256: {227: Tiles(128, 32, 8, 3), 99: Tiles(64, 32, 8, 3), 0: Tiles(64, 32, 8, 1)},
    512: {99: Tiles(32, 32, 8, 3), 0: Tiles(32, 16, 8, 1)},
}
_FP8_CHUNK_TILES = _CHUNK_TILES | {256: _CHUNK_TILES[256] | {99: Tiles(64, 16, 8, 3)}}  # widening takes registers


@triton.jit
def first_seen(position: tl.tensor, WINDOW: tl.constexpr, CHUNK: tl.constexpr) -> tl.tensor:
    first = position * 0
    if WINDOW:
        first = tl.maximum(first, position - WINDOW + 1)
    if CHUNK:
        first = tl.maximum(first, position - position % CHUNK)
    return first


@triton.jit
def absorb(
    weighted: tl.tensor, peak: tl.tensor, total: tl.tensor, query: tl.tensor, keys: tl.tensor, values: tl.tensor,
    pages: tl.tensor, block_stride: tl.tensor, scale: tl.tensor, start: tl.tensor, low: tl.tensor, high: tl.tensor,
    first: tl.tensor, last: tl.tensor,
    EDGE: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr, KEYS: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """Add the tile of keys from position `start` to a running softmax.

    At an EDGE only positions in [low, high) are read, and each query takes those in its own [first, last].
    """
    position = start + tl.arange(0, KEYS)
    column = tl.arange(0, query.shape[1])[None, :]
    readable = (position >= low) & (position < high) if EDGE else tl.full([KEYS], True, tl.int1)
    block = tl.load(pages + position // PAGE, readable, 0).to(tl.int64)
    offset = (block * block_stride + position % PAGE * DIM)[:, None] + column
    mask = readable[:, None] & (column < DIM)

    key = fp8.widened(tl.load(keys + offset, mask, 0.0), query.dtype)
    scores = tl.dot(query, tl.trans(key), input_precision="ieee") * scale
    if EDGE:
        scores = tl.where((position[None, :] >= first) & (position[None, :] <= last), scores, float("-inf"))
    new_peak = tl.maximum(peak, tl.max(scores, 1))
    shares, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
    value = fp8.widened(tl.load(values + offset, mask, 0.0), query.dtype)
    weighted = tl.dot(shares.to(value.dtype), value, weighted * decay[:, None], input_precision="ieee")
    return weighted, new_peak, total * decay + tl.sum(shares, 1)


@triton.jit
def nothing_seen(QUERIES: tl.constexpr, WIDTH: tl.constexpr) -> tuple[tl.tensor, ...]:
    """A running softmax: the weighted sum of values, the peak score, and the total of the weights."""
    peak = tl.full([QUERIES], NO_SCORE, tl.float32)
    return tl.zeros([QUERIES, WIDTH], tl.float32), peak, tl.zeros([QUERIES], tl.float32)


@triton.jit
def _with_sink(total: tl.tensor, peak: tl.tensor, sinks: tl.tensor, head: tl.tensor) -> tl.tensor:
    if sinks is not None:
        total += tl.exp2(tl.minimum(tl.load(sinks + head) * LOG2_E - peak, 126.0))
    return total


@triton.jit
def find_tile(
    chunk_starts: tl.tensor, chunks: tl.tensor, tile: tl.tensor, GROUP: tl.constexpr, QUERIES: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """The chunk that a program serves, and which of its tiles.

    Chunk c's tiles are numbered from `queries before it // QUERIES + c`. That leaves each chunk enough, wastes at most
    one, and needs no table from the host.
    """
    origin = tl.load(chunk_starts)
    chunk, beyond, first_tile = tile * 0, chunks, tile * 0
    while beyond - chunk > 1:
        middle = (chunk + beyond) // 2
        middle_tile = (tl.load(chunk_starts + middle) - origin) * GROUP // QUERIES + middle
        if middle_tile <= tile:
            chunk, first_tile = middle, middle_tile
        else:
            beyond = middle
    return chunk, tile - first_tile


@triton.jit(
    do_not_specialize=["chunks", "table_stride"],
    do_not_specialize_on_alignment=["positions", "seats", "table", "chunk_starts"],
)
def chunks_kernel(
    out: tl.tensor, chunk_starts: tl.tensor, chunks: tl.tensor, q: tl.tensor, keys: tl.tensor, values: tl.tensor,
    table: tl.tensor, positions: tl.tensor, seats: tl.tensor, sinks: tl.tensor, q_stride: tl.tensor,
    block_stride: tl.tensor, table_stride: tl.tensor, scale: tl.tensor,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr, WINDOW: tl.constexpr,
    CHUNK: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """A chunk's queries for one KV head are numbered by row, then head, and cut into tiles."""
    # Backwards, because a chunk's last tiles have the most to read and should start first.
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    kv_head = program % KV_HEADS
    chunk, tile = find_tile(chunk_starts, chunks, program // KV_HEADS, GROUP, QUERIES)
    first_row = tl.load(chunk_starts + chunk)
    count = (tl.load(chunk_starts + chunk + 1) - first_row) * GROUP
    if tile * QUERIES >= count:
        return

    # Queries past the chunk's end repeat its last one, and are not stored.
    numbers = tile * QUERIES + tl.arange(0, QUERIES)
    number = tl.minimum(numbers, count - 1)
    row, head = (first_row + number // GROUP).to(tl.int64), kv_head * GROUP + number % GROUP
    column = tl.arange(0, WIDTH)[None, :]
    query = tl.load(q + (row * q_stride + head * DIM)[:, None] + column, column < DIM, 0.0)
    pages = table + tl.load(seats + first_row) * table_stride
    keys += kv_head * (PAGE * DIM)
    values += kv_head * (PAGE * DIM)

    origin = tl.load(positions + first_row)
    earliest = origin + tile * QUERIES // GROUP
    high = origin + (tl.minimum(tile * QUERIES + QUERIES, count) - 1) // GROUP + 1
    low = first_seen(earliest, WINDOW, CHUNK)
    last = (origin + number // GROUP)[:, None]
    first = first_seen(last, WINDOW, CHUNK)

    # The inner tiles of keys are seen whole by every query, and need no masks. The edges lie on both sides of them.
    inner_start = tl.cdiv(first_seen(high - 1, WINDOW, CHUNK), KEYS)
    inner_tiles = tl.maximum((earliest + 1) // KEYS - inner_start, 0)
    weighted, peak, total = nothing_seen(QUERIES, WIDTH)
    for inner in range(inner_start, inner_start + inner_tiles):
        weighted, peak, total = absorb(
            weighted, peak, total, query, keys, values, pages, block_stride, scale,
            inner * KEYS, low, high, first, last, False, DIM, PAGE, KEYS,
        )  # fmt: skip
    for edge in range(low // KEYS, tl.cdiv(high, KEYS) - inner_tiles):
        start = tl.where(edge < inner_start, edge, edge + inner_tiles) * KEYS
        weighted, peak, total = absorb(
            weighted, peak, total, query, keys, values, pages, block_stride, scale,
            start, low, high, first, last, True, DIM, PAGE, KEYS,
        )  # fmt: skip

    result = weighted * (1 / _with_sink(total, peak, sinks, head))[:, None]
    to = out + ((row * (KV_HEADS * GROUP) + head) * DIM)[:, None] + column
    tl.store(to, result, (numbers < count)[:, None] & (column < DIM))


@triton.jit(do_not_specialize=["splits"])
def merge_splits_kernel(
    out: tl.tensor, partials: tl.tensor, log_totals: tl.tensor, used_splits: tl.tensor, splits: tl.tensor,
    sinks: tl.tensor, HEADS: tl.constexpr, DIM: tl.constexpr, MAX_SPLITS: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    vector = tl.program_id(0)  # numbered by row, then head
    used = tl.load(used_splits + vector // HEADS)
    split, column = tl.arange(0, MAX_SPLITS), tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    slot = vector * splits + split
    log_total = tl.load(log_totals + slot, split < used, NO_SCORE)
    partial = tl.load(partials + slot[:, None] * DIM + column, (split < used)[:, None] & (column < DIM)[None, :], 0.0)
    peak = tl.max(log_total, 0)
    weight = tl.exp2(log_total - peak)  # all ones for padding, whose partials are all zeros
    total = _with_sink(tl.sum(weight, 0), peak, sinks, vector % HEADS)
    tl.store(out + vector * DIM + column, tl.sum(partial * weight[:, None], 0) / total, column < DIM)


def merge_splits(
    out: Tensor, partials: Tensor, log_totals: Tensor, used_splits: Tensor, sinks: Tensor | None = None
) -> None:
    """Join the first `used_splits[row]` splits of each row. Padding uses none."""
    rows, heads, splits, size = partials.shape
    width = min(max(16, triton.next_power_of_2(size)), 128)
    merge_splits_kernel[(rows * heads, triton.cdiv(size, width))](
        out,
        partials,
        log_totals,
        used_splits,
        splits,
        sinks,
        HEADS=heads,
        DIM=size,
        MAX_SPLITS=MOST_SPLITS,
        WIDTH=width,
    )


def launch_options(
    q: Tensor, cache: PagedKV, batch: Batch, attend: Attend, card: Card, tiles: dict[int, dict[int, Tiles]]
) -> dict[str, Any]:
    """The arguments that the kernels for chunks and for single rows have in common."""
    _, kv_heads, page_size, head_dim = cache.keys.shape
    width = max(16, triton.next_power_of_2(head_dim))
    if width > max(tiles):
        raise ValueError(f"attention heads of size {head_dim} are not supported; the largest is {max(tiles)}")
    # Exact float32 products do not run on tensor cores, and have room for only the smallest tiles.
    exact = Tiles(16, 16, max(4, width // 64), 1)
    chosen = exact if q.dtype == torch.float32 else card.best(tiles[max(width, min(tiles))])
    return dict(  # noqa: C408
        q=q, keys=fp8.for_loading(cache.keys, card), values=fp8.for_loading(cache.values, card),
        table=cache.table, positions=batch.positions, seats=batch.seats,
        q_stride=q.stride(0), block_stride=cache.keys.stride(0), table_stride=cache.table.stride(0),
        scale=attend.scale * LOG2_E.value,
        KV_HEADS=kv_heads, GROUP=q.shape[1] // kv_heads, DIM=head_dim, PAGE=page_size,
        WINDOW=attend.window, CHUNK=attend.chunk, QUERIES=chosen.queries, KEYS=chosen.keys, WIDTH=width,
        num_warps=chosen.warps, num_stages=chosen.stages,
    )  # fmt: skip


def attend_chunks(out: Tensor, q: Tensor, cache: PagedKV, batch: Batch, attend: Attend, card: Card) -> None:
    table = _CHUNK_TILES if cache.keys.dtype == q.dtype else _FP8_CHUNK_TILES
    options = launch_options(q, cache, batch, attend, card, table)
    chunks = len(batch.chunk_starts) - 1
    tiles = (len(q) - batch.single_rows) * options["GROUP"] // options["QUERIES"] + chunks
    chunks_kernel[(tiles * options["KV_HEADS"],)](out, batch.chunk_starts, chunks, sinks=attend.sinks, **options)
