"""Attention for rows that attend one by one. Contexts are cut into splits, and a second launch merges those.

A product on the tensor cores takes 16 queries, and one row's heads seldom fill it. So rows that read the same pages in
a split, as one seat's drafts and seats with a common prefix do, fill the rest and share one read. Each program finds
this out from seats, positions and tables, so that one recorded launch suits every batch.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvferry_kernels.interface import Attend, Batch, PagedKV
from kvferry_kernels.triton.attention import (
    MOST_SPLITS,
    Tiles,
    absorb,
    first_seen,
    launch_options,
    merge_splits,
    nothing_seen,
)
from kvferry_kernels.triton.card import Card

BAND = tl.constexpr(32)  # rows are taken in bands of this many, which cut their contexts alike and may share reads
_COMPARED = tl.constexpr(16)  # pages at a time

_TILES = {
    64: {99: Tiles(16, 128, 4, 5), 0: Tiles(16, 128, 4, 2)},
    128: {99: Tiles(16, 64, 4, 5), 0: Tiles(16, 64, 4, 2)},
    256: {99: Tiles(16, 32, 4, 5), 0: Tiles(16, 32, 4, 2)},
    512: {99: Tiles(16, 32, 8, 3), 0: Tiles(16, 16, 8, 1)},
}
_FP8_TILES = _TILES | {64: _TILES[64] | {99: Tiles(16, 64, 4, 5)}}  # widening takes registers


@triton.jit
def _with_same_pages(
    peers: tl.tensor, tables: tl.tensor, pages: tl.tensor, first: tl.tensor, end: tl.tensor
) -> tl.tensor:  # fmt: skip
    """Those of `peers` whose `tables` equal `pages` in [first, end). Strangers are told by the last entry alone."""
    peers &= tl.load(tables + end - 1, peers, 0) == tl.load(pages + end - 1)
    if tl.sum(peers.to(tl.int32), 0) > 1:
        while first < end - 1:
            index = tl.minimum(first + tl.arange(0, _COMPARED), end - 1)[None, :]
            differs = tl.load(tables[:, None] + index, peers[:, None], 0) != tl.load(pages + index)
            peers &= tl.max(differs.to(tl.int32), 1) == 0
            first += _COMPARED
    return peers


@triton.jit(
    do_not_specialize=["splits", "least", "table_stride"],
    do_not_specialize_on_alignment=["positions", "seats", "table"],
)
def single_rows_kernel(
    partials: tl.tensor, log_totals: tl.tensor, used_splits: tl.tensor, splits: tl.tensor, least: tl.tensor,
    q: tl.tensor, keys: tl.tensor, values: tl.tensor, table: tl.tensor, positions: tl.tensor, seats: tl.tensor,
    q_stride: tl.tensor, block_stride: tl.tensor, table_stride: tl.tensor, scale: tl.tensor,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr, WINDOW: tl.constexpr,
    CHUNK: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr, WIDTH: tl.constexpr, PACK: tl.constexpr,
) -> None:  # fmt: skip
    """Attend to one split of one row's context, for up to PACK rows, leaving the results for `merge_splits_kernel`."""
    row, kv_head, split = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS, tl.program_id(2)
    seat, position = tl.load(seats + row), tl.load(positions + row)
    band = row // BAND * BAND + tl.arange(0, BAND)
    present = band < tl.num_programs(0) // KV_HEADS
    band_seats, band_last = tl.load(seats + band, present, -1), tl.load(positions + band, present, 0)
    band_first = first_seen(band_last, WINDOW, CHUNK)

    # Splits begin at multiples of `span`. A context that does not begin at 0 may therefore touch one more.
    longest = tl.max(tl.where(band_seats >= 0, band_last + 1 - band_first, 0), 0)
    span = tl.cdiv(tl.maximum(tl.cdiv(longest, splits - 1 if WINDOW + CHUNK else splits), least), KEYS) * KEYS
    low, high = first_seen(position, WINDOW, CHUNK), position + 1
    used = tl.where(seat >= 0, position // span - low // span + 1, 0)
    tl.store(used_splits + row, used, (split == 0) & (kv_head == 0) & (tl.program_id(1) == 0))
    if split >= used:
        return
    start = (low // span + split) * span
    end, pages = start + span, table + seat * table_stride

    number = tl.program_id(1) * QUERIES + tl.arange(0, QUERIES)  # by row, then head
    rows, last = tl.zeros_like(number) + row, tl.zeros_like(number) + position
    stored = number < GROUP
    if PACK > 1:
        # Being peers is an equivalence, so all their programs agree on which of them does the work.
        inside = (band_seats >= 0) & (band_first < end) & (band_last >= start)
        covering = inside & (band_first <= start) & (band_last >= end - 1)
        if (low <= start) & (high >= end):
            tables = table + band_seats * table_stride
            peers = _with_same_pages(covering, tables, pages, start // PAGE, tl.cdiv(end, PAGE))
        else:
            peers = inside & ~covering & (band_seats == seat) & (band_last - band == position - row)
        if tl.sum(peers.to(tl.int32), 0) > 1:
            place = tl.sum((peers & (band < row)).to(tl.int32), 0)
            if place % PACK != 0:
                return
            member = tl.cumsum(peers.to(tl.int32), 0) - 1 - place
            member = tl.where(peers & (member < PACK), member, -1)
            found = tl.max(tl.where(member[None, :] == (number // GROUP)[:, None], band[None, :], -1), 1)
            stored, rows = found >= 0, tl.maximum(found, row)
            last = tl.load(positions + rows)
            low, high = first_seen(tl.min(last, 0), WINDOW, CHUNK), tl.max(last, 0) + 1

    head, column = kv_head * GROUP + number % GROUP, tl.arange(0, WIDTH)[None, :]
    mask = stored[:, None] & (column < DIM)
    query = tl.load(q + (rows * q_stride + head * DIM)[:, None] + column, mask, 0.0)
    keys += kv_head * (PAGE * DIM)
    values += kv_head * (PAGE * DIM)

    first = first_seen(last, WINDOW, CHUNK)
    weighted, peak, total = nothing_seen(QUERIES, WIDTH)
    for tile in range(tl.maximum(start, low) // KEYS, tl.cdiv(tl.minimum(end, high), KEYS)):
        weighted, peak, total = absorb(
            weighted, peak, total, query, keys, values, pages, block_stride, scale,
            tile * KEYS, low, high, first[:, None], last[:, None], True, DIM, PAGE, KEYS,
        )  # fmt: skip

    slot = (rows * (KV_HEADS * GROUP) + head) * splits + start // span - first // span
    tl.store(partials + slot[:, None] * DIM + column, weighted * (1 / total)[:, None], mask)
    tl.store(log_totals + slot, peak + tl.log2(total), stored)


def attend_single_rows(out: Tensor, q: Tensor, cache: PagedKV, batch: Batch, attend: Attend, card: Card) -> None:
    options = launch_options(q, cache, batch, attend, card, _TILES if cache.keys.dtype == q.dtype else _FP8_TILES)
    rows, (_, heads, head_dim) = batch.single_rows, q.shape
    programs, group, queries = rows * options["KV_HEADS"], options["GROUP"], options["QUERIES"]

    # A small batch is split finely to occupy the card. A large one still splits, so that one long context among many
    # short ones does not hold up the step.
    least = 128 if programs < card.processors else 512
    reach = min(limit for limit in (cache.table.shape[1] * options["PAGE"], attend.window, attend.chunk) if limit)
    splits = min(max(4, 16 * card.processors // programs), triton.cdiv(reach, least))
    splits = min(splits + bool(attend.window or attend.chunk), MOST_SPLITS)

    partials = q.new_empty((rows, heads, splits, head_dim), dtype=torch.float32)
    log_totals = q.new_empty((rows, heads, splits), dtype=torch.float32)
    used_splits = q.new_empty(rows, dtype=torch.int32)
    single_rows_kernel[(programs, triton.cdiv(group, queries), splits)](
        partials, log_totals, used_splits, splits, least, PACK=max(1, queries // group), **options
    )
    merge_splits(out, partials, log_totals, used_splits, attend.sinks)
