"""Latent attention with an online softmax, over all that a row can see or over the positions selected for it.

All heads share a token's key, and its value is part of that key, so one read of a tile serves both products. Queries
are the columns of those products: keys and latents then fill the tensor cores' long side, however few the heads are.
Nothing is read that no query can see. Scores are kept in units of log 2.
"""

from __future__ import annotations

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvferry_kernels.interface import Batch, Latents
from kvferry_kernels.triton import fp8
from kvferry_kernels.triton.attention import LOG2_E, MOST_SPLITS, NO_SCORE, Tiles, find_tile, merge_splits
from kvferry_kernels.triton.card import Card
from kvferry_kernels.triton.rows import load_rows, product_width

PARTIAL_BYTES = 256 * 2**20
_LEAST_SPAN = 128
_LARGEST_LATENT, _LARGEST_ROTARY = 512, 64

# By the card's shared memory. They were chosen to fit, not by timing.
_TILES = {227: Tiles(32, 64, 8, 4), 99: Tiles(32, 32, 8, 2), 0: Tiles(16, 32, 4, 1)}
_FP8_TILES = {99: Tiles(32, 16, 8, 4), 0: Tiles(16, 32, 4, 1)}  # widening passes a whole tile through registers
_FOR_FLOAT32 = Tiles(16, 16, 8, 1)  # exact products do not run on tensor cores


@triton.jit
def _load_queries(q: tl.tensor, offset: tl.tensor, SIZE: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    element = tl.arange(0, WIDTH)[:, None]
    return tl.load(q + offset[None, :] + element, element < SIZE, 0.0)


@triton.jit
def _attend(
    query: tl.tensor, rotary_query: tl.tensor, latents: tl.tensor, rotaries: tl.tensor, pages: tl.tensor,
    listed: tl.tensor, latent_stride: tl.tensor, rotary_stride: tl.tensor, scale: tl.tensor, low: tl.tensor,
    high: tl.tensor, last: tl.tensor,
    LATENT: tl.constexpr, ROTARY: tl.constexpr, PAGE: tl.constexpr, KEYS: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """The results as columns, and the log of each softmax's total.

    [low, high) are positions, or entries of `listed` if there is one. Each query sees none beyond its `last`.
    """
    weighted = tl.zeros(query.shape, tl.float32)
    peak, total = tl.full([query.shape[1]], NO_SCORE, tl.float32), tl.zeros([query.shape[1]], tl.float32)
    # With FP8, a loop that asks for its own stages needs a third fewer registers.
    stages: tl.constexpr = None if latents.dtype.element_ty == query.dtype else 4
    # With the largest tiles, what Triton would hoist out of the loop does not fit in registers.
    for start in tl.range(low, high, KEYS, num_stages=stages, disable_licm=KEYS >= 64):
        position = start + tl.arange(0, KEYS)
        readable = position < high
        if listed is not None:
            position = tl.load(listed + position, readable, -1)
            readable = position >= 0
        block = tl.load(pages + position // PAGE, readable, 0)
        latent = load_rows(latents, latent_stride, block, position, readable, LATENT, query.shape[0], PAGE, query.dtype)
        rotary = load_rows(
            rotaries, rotary_stride, block, position, readable, ROTARY, rotary_query.shape[0], PAGE, query.dtype
        )

        scores = tl.dot(latent, query, tl.dot(rotary, rotary_query, input_precision="ieee"), input_precision="ieee")
        scores = tl.where(readable[:, None] & (position[:, None] <= last), scores * scale, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 0))
        shares, decay = tl.exp2(scores - new_peak[None, :]), tl.exp2(peak - new_peak)
        weighted = tl.dot(tl.trans(latent), shares.to(latent.dtype), weighted * decay[None, :], input_precision="ieee")
        peak, total = new_peak, total * decay + tl.sum(shares, 0)
    total = tl.maximum(total, 1e-30)  # a query that saw nothing gives zeros
    return weighted * (1 / total)[None, :], peak + tl.log2(total)


@triton.jit
def _store_results(out: tl.tensor, vector: tl.tensor, real: tl.tensor, results: tl.tensor, SIZE: tl.constexpr) -> None:
    element = tl.arange(0, results.shape[0])[:, None]
    tl.store(out + (vector * SIZE)[None, :] + element, results, real[None, :] & (element < SIZE))


@triton.jit(
    do_not_specialize=["chunks", "table_stride"],
    do_not_specialize_on_alignment=["positions", "seats", "table", "chunk_starts"],
)
def latent_chunks_kernel(
    chunk_starts: tl.tensor, chunks: tl.tensor, out: tl.tensor, q: tl.tensor, q_rotary: tl.tensor,
    latents: tl.tensor, rotaries: tl.tensor, table: tl.tensor, positions: tl.tensor, seats: tl.tensor,
    q_stride: tl.tensor, q_rotary_stride: tl.tensor, latent_stride: tl.tensor, rotary_stride: tl.tensor,
    table_stride: tl.tensor, scale: tl.tensor,
    HEADS: tl.constexpr, LATENT: tl.constexpr, ROTARY: tl.constexpr, WIDTH: tl.constexpr, ROTARY_WIDTH: tl.constexpr,
    PAGE: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """Dense attention. A chunk's queries are numbered by row, then head, and cut into tiles."""
    # Backwards, because a chunk's last tiles have the most to read and should start first.
    chunk, tile = find_tile(chunk_starts, chunks, tl.num_programs(0) - 1 - tl.program_id(0), HEADS, QUERIES)
    first_row = tl.load(chunk_starts + chunk)
    count = (tl.load(chunk_starts + chunk + 1) - first_row) * HEADS
    if tile * QUERIES >= count:
        return

    # Queries past the chunk's end repeat its last one, and are not stored.
    numbers = tile * QUERIES + tl.arange(0, QUERIES)
    number = tl.minimum(numbers, count - 1)
    row, head = (first_row + number // HEADS).to(tl.int64), number % HEADS
    last = tl.load(positions + first_row) + number // HEADS
    results, _ = _attend(
        _load_queries(q, row * q_stride + head * LATENT, LATENT, WIDTH),
        _load_queries(q_rotary, row * q_rotary_stride + head * ROTARY, ROTARY, ROTARY_WIDTH),
        latents, rotaries, table + tl.load(seats + first_row) * table_stride, None, latent_stride, rotary_stride,
        scale, 0, tl.max(last, 0) + 1, last[None, :], LATENT, ROTARY, PAGE, KEYS,
    )  # fmt: skip
    _store_results(out, row * HEADS + head, numbers < count, results, LATENT)


@triton.jit(
    do_not_specialize=["splits", "least", "table_stride"],
    do_not_specialize_on_alignment=["positions", "seats", "table"],
)
def latent_rows_kernel(
    partials: tl.tensor, log_totals: tl.tensor, used_splits: tl.tensor, splits: tl.tensor, least: tl.tensor,
    selected: tl.tensor, selected_stride: tl.tensor, out: tl.tensor, q: tl.tensor, q_rotary: tl.tensor,
    latents: tl.tensor, rotaries: tl.tensor, table: tl.tensor, positions: tl.tensor, seats: tl.tensor,
    q_stride: tl.tensor, q_rotary_stride: tl.tensor, latent_stride: tl.tensor, rotary_stride: tl.tensor,
    table_stride: tl.tensor, scale: tl.tensor,
    HEADS: tl.constexpr, LATENT: tl.constexpr, ROTARY: tl.constexpr, WIDTH: tl.constexpr, ROTARY_WIDTH: tl.constexpr,
    PAGE: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr, TOP_K: tl.constexpr,
) -> None:  # fmt: skip
    """Some heads of one row attend to one split of its context or selection. An only split needs no merging."""
    tiles = (HEADS + QUERIES - 1) // QUERIES
    row, split = (tl.program_id(0) // tiles).to(tl.int64), tl.program_id(1)
    # The cuts are worked out on the device, so that one recorded launch suits every length.
    end = tl.load(positions + row) + 1
    count = tl.minimum(end, TOP_K) if TOP_K else end
    span = tl.maximum(tl.cdiv(count, splits), least)
    used = tl.where(tl.load(seats + row) >= 0, tl.cdiv(count, span), 0)
    tl.store(used_splits + row, used, (split == 0) & (tl.program_id(0) % tiles == 0))
    if split >= used and splits > 1:
        return

    heads = tl.program_id(0) % tiles * QUERIES + tl.arange(0, QUERIES)
    head, high = tl.minimum(heads, HEADS - 1), tl.where(used > 0, tl.minimum((split + 1) * span, count), 0)
    results, log_total = _attend(
        _load_queries(q, row * q_stride + head * LATENT, LATENT, WIDTH),
        _load_queries(q_rotary, row * q_rotary_stride + head * ROTARY, ROTARY, ROTARY_WIDTH),
        latents, rotaries, table + tl.load(seats + row) * table_stride,
        None if selected is None else selected + row * selected_stride, latent_stride, rotary_stride,
        scale, split * span, high, end - 1, LATENT, ROTARY, PAGE, KEYS,
    )  # fmt: skip
    vector = row * HEADS + heads
    if splits == 1:
        _store_results(out, vector, heads < HEADS, results, LATENT)
    else:
        _store_results(partials, vector * splits + split, heads < HEADS, results, LATENT)
        tl.store(log_totals + vector * splits + split, log_total, heads < HEADS)


def _attend_rows(rows: int, selected: Tensor | None, card: Card, options: dict[str, Any]) -> None:
    """The first `rows` rows, one by one."""
    out, heads, size = options["out"], options["HEADS"], options["LATENT"]
    queries = min(options["QUERIES"], product_width(heads))
    programs, top_k = rows * triton.cdiv(heads, queries), 0 if selected is None else selected.shape[1]

    # Splits occupy the card. Contexts, unlike selections, also split so that a long one does not hold up the step.
    wanted = 2 * card.processors // programs if top_k else max(4, 4 * card.processors // programs)
    reach = top_k or options["table"].shape[1] * options["PAGE"]
    room = PARTIAL_BYTES // (4 * rows * heads * (size + 1))
    splits = max(1, min(wanted, triton.cdiv(reach, _LEAST_SPAN), room, MOST_SPLITS))

    merged = rows if splits > 1 else 0  # merging no rows still compiles the kernel, so that no later step waits
    partials = out.new_empty((merged, heads, splits, size), dtype=torch.float32)
    log_totals = out.new_empty((merged, heads, splits), dtype=torch.float32)
    used = out.new_empty(rows, dtype=torch.int32)
    latent_rows_kernel[(programs, splits)](
        partials, log_totals, used, splits, _LEAST_SPAN, selected, 0 if selected is None else selected.stride(0),
        TOP_K=top_k, **options | {"QUERIES": queries},
    )  # fmt: skip
    merge_splits(out, partials, log_totals, used)


def latent_attention(
    q: Tensor, q_rotary: Tensor, cache: Latents, batch: Batch, scale: float, selected: Tensor | None, card: Card
) -> Tensor:
    (rows, heads, size), rotary = q.shape, q_rotary.shape[2]
    if size > _LARGEST_LATENT or rotary > _LARGEST_ROTARY:
        raise ValueError(
            f"latents of size {size} with {rotary} rotary elements are not supported; "
            f"the largest are {_LARGEST_LATENT} with {_LARGEST_ROTARY}"
        )
    out, table = q.new_empty(q.shape), cache.latent.table
    latents, rotaries = (fp8.for_loading(part.rows, card) for part in (cache.latent, cache.rotary))
    tiles = _FOR_FLOAT32 if q.dtype == torch.float32 else card.best(_TILES if latents.dtype == q.dtype else _FP8_TILES)
    options = dict(  # noqa: C408
        out=out, q=q, q_rotary=q_rotary, latents=latents, rotaries=rotaries, table=table, positions=batch.positions,
        seats=batch.seats, q_stride=q.stride(0), q_rotary_stride=q_rotary.stride(0), latent_stride=latents.stride(0),
        rotary_stride=rotaries.stride(0), table_stride=table.stride(0), scale=scale * LOG2_E.value,
        HEADS=heads, LATENT=size, ROTARY=rotary, WIDTH=product_width(size), ROTARY_WIDTH=product_width(rotary),
        PAGE=latents.shape[1], QUERIES=tiles.queries, KEYS=tiles.keys, num_warps=tiles.warps, num_stages=tiles.stages,
    )  # fmt: skip

    alone = batch.single_rows if selected is None else rows  # rows with selections of their own share no keys
    if alone:
        _attend_rows(alone, selected, card, options)
    if alone < rows:
        chunks = len(batch.chunk_starts) - 1
        programs = (rows - alone) * heads // tiles.queries + chunks
        latent_chunks_kernel[(programs,)](batch.chunk_starts, chunks, **options)
    return out
