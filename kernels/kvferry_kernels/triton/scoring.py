"""Edits logits before sampling and scores them after it, in two launches each, with no sort and no wait on the host.

Scoring reads the vocabulary once, and keeps each tile's best key. Each of the likeliest tokens then costs one tile: its
own, which is read again for the key that comes next.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvferry_kernels.interface import Adjustments, check_scoring
from kvferry_kernels.triton.sampling import load_tile

_TILE = 2048
_EDIT_TILE = 1024
_EDIT_PROGRAMS = 4  # for each row, since how many entries it has is known only on the device
_INF = tl.constexpr(float("inf"))
_NO_KEY = tl.constexpr(-(2**63) + 1)


@triton.jit(do_not_specialize=["mask_stride"], do_not_specialize_on_alignment=["mask_rows", "masks"])
def mask_kernel(
    out: tl.tensor, logits: tl.tensor, stride: tl.tensor, mask_rows: tl.tensor, masks: tl.tensor,
    mask_stride: tl.tensor,
    VOCABULARY: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    row, start = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE
    token, mask = start + tl.arange(0, TILE), tl.load(mask_rows + row)
    logit = load_tile(logits + row * stride, start, VOCABULARY, TILE)
    if mask >= 0:
        word = tl.load(masks + mask * mask_stride + token // 32, token < VOCABULARY, 0)
        logit = tl.where((word >> (token % 32)) & 1 != 0, logit, -_INF)
    tl.store(out + row * VOCABULARY + token, logit, token < VOCABULARY)


@triton.jit(do_not_specialize_on_alignment=["starts", "tokens", "penalties", "biases"])
def edit_kernel(
    out: tl.tensor, starts: tl.tensor, tokens: tl.tensor, penalties: tl.tensor, biases: tl.tensor,
    VOCABULARY: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0)
    out += row.to(tl.int64) * VOCABULARY
    end = tl.load(starts + row + 1)
    for start in range(tl.load(starts + row) + tl.program_id(1) * TILE, end, tl.num_programs(1) * TILE):
        entry = start + tl.arange(0, TILE)
        token = tl.load(tokens + entry, entry < end, -1)
        real = (token >= 0) & (token < VOCABULARY)
        logit, penalty = tl.load(out + token, real, -_INF), tl.load(penalties + entry, real, 1.0)
        edited = tl.where(logit > 0, logit / penalty, logit * penalty) + tl.load(biases + entry, real, 0.0)
        tl.store(out + token, edited, logit > -_INF)


def adjust(logits: Tensor, adjustments: Adjustments) -> Tensor:
    count, vocabulary = logits.shape
    adjustments.check(count, vocabulary)
    out, masks = logits.new_empty(logits.shape, dtype=torch.float32), adjustments.masks
    mask_kernel[(count, triton.cdiv(vocabulary, _TILE))](
        out, logits, logits.stride(0), adjustments.mask_rows, masks, masks.stride(0), VOCABULARY=vocabulary, TILE=_TILE
    )
    # Also with no entries, so that the first call compiles all that a later one needs.
    edit_kernel[(count, _EDIT_PROGRAMS)](
        out, adjustments.starts, adjustments.tokens, adjustments.penalties, adjustments.biases,
        VOCABULARY=vocabulary, TILE=_EDIT_TILE, num_warps=8,
    )  # fmt: skip
    return out


@triton.jit
def _keys(logit: tl.tensor, start: tl.tensor, VOCABULARY: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    """A distinct int64 for each token of a tile: larger for a larger logit, then for a lower token. NaN has one too."""
    token, bits = start + tl.arange(0, TILE), logit.to(tl.int32, bitcast=True)
    ordered = tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)
    return tl.where(token < VOCABULARY, (ordered.to(tl.int64) << 32) + (VOCABULARY - 1 - token), _NO_KEY)


@triton.jit
def summarize_kernel(
    peaks: tl.tensor, sums: tl.tensor, keys: tl.tensor, logits: tl.tensor, stride: tl.tensor,
    VOCABULARY: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    row, start = tl.program_id(0), tl.program_id(1) * TILE
    logit = load_tile(logits + row.to(tl.int64) * stride, start, VOCABULARY, TILE)
    peak, slot = tl.max(logit, 0), row * tl.num_programs(1) + tl.program_id(1)
    tl.store(peaks + slot, peak)
    tl.store(sums + slot, tl.sum(tl.where(logit == -_INF, 0.0, tl.exp(logit - peak)), 0))
    tl.store(keys + slot, tl.max(_keys(logit, start, VOCABULARY, TILE), 0))


@triton.jit(do_not_specialize=["top"], do_not_specialize_on_alignment=["tokens"])
def rank_kernel(
    logprobs: tl.tensor, ids: tl.tensor, peaks: tl.tensor, sums: tl.tensor, keys: tl.tensor, logits: tl.tensor,
    stride: tl.tensor, tokens: tl.tensor, top: tl.tensor,
    VOCABULARY: tl.constexpr, TILE: tl.constexpr, TILES: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    row, tile = tl.program_id(0), tl.arange(0, WIDTH)
    logits += row.to(tl.int64) * stride
    logprobs += row * (1 + top)
    slot, real = row * TILES + tile, tile < TILES
    highest = tl.load(peaks + slot, real, -_INF)
    peak = tl.max(highest, 0)
    log_sum = tl.log(tl.sum(tl.load(sums + slot, real, 0.0) * tl.exp(highest - peak), 0))
    given = tl.load(tokens + row)
    logit = tl.load(logits + given, (given >= 0) & (given < VOCABULARY), -_INF).to(tl.float32)
    tl.store(logprobs, logit - peak - log_sum)

    best_keys = tl.load(keys + slot, real, _NO_KEY)
    for rank in range(top):
        best = tl.max(best_keys, 0)
        token = VOCABULARY - 1 - best.to(tl.int32)
        tl.store(ids + row * top + rank, token)
        tl.store(logprobs + 1 + rank, tl.load(logits + token).to(tl.float32) - peak - log_sum)
        start = token // TILE * TILE
        others = _keys(load_tile(logits, start, VOCABULARY, TILE), start, VOCABULARY, TILE)
        best_keys = tl.where(best_keys == best, tl.max(tl.where(others < best, others, _NO_KEY), 0), best_keys)


def score(logits: Tensor, tokens: Tensor, top: int) -> tuple[Tensor, Tensor]:
    check_scoring(logits, tokens, top)
    count, vocabulary = logits.shape
    tiles = triton.cdiv(vocabulary, _TILE)
    summary = [logits.new_empty((count, tiles), dtype=dtype) for dtype in (torch.float32, torch.float32, torch.int64)]
    logprobs, ids = logits.new_empty((count, 1 + top), dtype=torch.float32), tokens.new_empty((count, top))
    summarize_kernel[(count, tiles)](*summary, logits, logits.stride(0), VOCABULARY=vocabulary, TILE=_TILE)
    rank_kernel[(count,)](
        logprobs, ids, *summary, logits, logits.stride(0), tokens, top,
        VOCABULARY=vocabulary, TILE=_TILE, TILES=tiles, WIDTH=triton.next_power_of_2(tiles), num_warps=8,
    )  # fmt: skip
    return logprobs, ids
