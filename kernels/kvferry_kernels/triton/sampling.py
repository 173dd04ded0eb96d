"""Sampling in three launches, with no sort and nothing decided on the host.

Top-k and top-p both come down to a floor: the smallest logit that is kept. The first kernel finds each row's floor by
bisection, the second finds the best kept token in each tile of the vocabulary, and the third the best tile. Whatever
the logits hold, NaN included, the search ends and the token is inside the vocabulary.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvferry_kernels.interface import SamplingRows

_SEARCH_TILE = 8192
_DRAW_TILE = 2048
_INF = tl.constexpr(float("inf"))
_COLDEST = tl.constexpr(1e-30)  # a GPU divides by multiplying with a reciprocal, which must stay finite


@triton.jit
def load_tile(logits: tl.tensor, start: tl.tensor, VOCABULARY: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    token = start + tl.arange(0, TILE)
    return tl.load(logits + token, token < VOCABULARY, -_INF).to(tl.float32)


@triton.jit
def _weigh_above(
    logits: tl.tensor, pivot: tl.tensor, peak: tl.tensor, rate: tl.tensor,
    BY_SHARE: tl.constexpr, VOCABULARY: tl.constexpr, TILE: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """The count or the share of the logits above `pivot`, the least of them, and the greatest of the others."""
    weight = tl.zeros([TILE], tl.float32)
    next_up, next_down = tl.full([TILE], _INF, tl.float32), tl.full([TILE], -_INF, tl.float32)
    for start in tl.range(0, VOCABULARY, TILE, num_stages=3):
        logit = load_tile(logits, start, VOCABULARY, TILE)
        above = logit > pivot
        weight += tl.where(above, tl.exp((logit - peak) * rate) if BY_SHARE else 1.0, 0.0)
        next_up = tl.where(above & (logit < next_up), logit, next_up)
        next_down = tl.where((logit <= pivot) & (logit > next_down), logit, next_down)
    return tl.sum(weight, 0), tl.min(next_up, 0), tl.max(next_down, 0)


@triton.jit
def _raise_floor(
    logits: tl.tensor, low: tl.tensor, limit: tl.tensor, peak: tl.tensor, rate: tl.tensor,
    BY_SHARE: tl.constexpr, VOCABULARY: tl.constexpr, TILE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The least logit, from `low` up, above which lies less weight than `limit`.

    Both ends move to logits that exist, so the search is exact without taking a pass for each bit of a float.
    """
    high = tl.minimum(peak, 3e38)
    while low < high:
        middle = low * 0.5 + high * 0.5
        pivot = tl.where((middle > low) & (middle < high), middle, low)
        weight, next_up, next_down = _weigh_above(logits, pivot, peak, rate, BY_SHARE, VOCABULARY, TILE)
        if weight < limit:
            high = next_down
        else:
            low = next_up
    return low


@triton.jit(do_not_specialize_on_alignment=["temperatures", "top_ks", "top_ps"])
def find_floor_kernel(
    bounds: tl.tensor, logits: tl.tensor, stride: tl.tensor, temperatures: tl.tensor, top_ks: tl.tensor,
    top_ps: tl.tensor,
    VOCABULARY: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """Store the peak and the floor of each row that is not greedy."""
    row = tl.program_id(0)
    temperature = tl.load(temperatures + row)
    if temperature <= 0:
        return
    logits += row.to(tl.int64) * stride
    rate, top_k, top_p = 1 / tl.maximum(temperature, _COLDEST), tl.load(top_ks + row), tl.load(top_ps + row)

    peaks, floors = tl.full([TILE], -_INF, tl.float32), tl.full([TILE], _INF, tl.float32)
    for start in tl.range(0, VOCABULARY, TILE, num_stages=3):
        logit = load_tile(logits, start, VOCABULARY, TILE)
        peaks = tl.maximum(peaks, logit)
        floors = tl.minimum(floors, tl.where(logit > -_INF, logit, _INF))
    peak, floor = tl.max(peaks, 0), tl.min(floors, 0)

    if (top_k > 0) & (top_k < VOCABULARY):
        floor = _raise_floor(logits, floor, top_k.to(tl.float32), peak, rate, False, VOCABULARY, TILE)
    if top_p < 1:
        shares = tl.zeros([TILE], tl.float32)
        for start in tl.range(0, VOCABULARY, TILE, num_stages=3):
            logit = load_tile(logits, start, VOCABULARY, TILE)
            shares += tl.where(logit >= floor, tl.exp((logit - peak) * rate), 0.0)
        floor = _raise_floor(logits, floor, top_p * tl.sum(shares, 0), peak, rate, True, VOCABULARY, TILE)
    tl.store(bounds + 2 * row, peak)
    tl.store(bounds + 2 * row + 1, floor)


@triton.jit
def _mix(word: tl.tensor) -> tl.tensor:
    word = (word ^ (word >> 16)) * 0x85EBCA6B
    word = (word ^ (word >> 13)) * 0xC2B2AE35
    return word ^ (word >> 16)


@triton.jit
def _gumbel(seed: tl.tensor, position: tl.tensor, token: tl.tensor) -> tl.tensor:
    """`reference.gumbel`, in wrapping 32-bit arithmetic."""
    low = _mix(seed.to(tl.uint32) ^ _mix(position.to(tl.uint32) + 0x9E3779B9))
    high = _mix((seed >> 32).to(tl.uint32) ^ low)
    bits = _mix(_mix(token.to(tl.uint32) ^ low) ^ high)
    return -tl.log(-tl.log(((bits >> 9).to(tl.float32) + 0.5) * 2.0**-23))


@triton.jit(do_not_specialize_on_alignment=["temperatures", "seeds", "positions", "min_ps"])
def draw_kernel(
    best_scores: tl.tensor, best_tokens: tl.tensor, bounds: tl.tensor, logits: tl.tensor, stride: tl.tensor,
    temperatures: tl.tensor, seeds: tl.tensor, positions: tl.tensor, min_ps: tl.tensor,
    VOCABULARY: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    row, start = tl.program_id(0), tl.program_id(1) * TILE
    scores = load_tile(logits + row.to(tl.int64) * stride, start, VOCABULARY, TILE)
    temperature = tl.load(temperatures + row)
    if temperature > 0:
        peak, floor = tl.load(bounds + 2 * row), tl.load(bounds + 2 * row + 1)
        noise = _gumbel(tl.load(seeds + row), tl.load(positions + row), start + tl.arange(0, TILE))
        scaled = (scores - peak) / tl.maximum(temperature, _COLDEST)
        kept = (scores >= floor) & (scaled >= tl.log(tl.load(min_ps + row)))
        scores = tl.where(kept, scaled + noise, -_INF)
    score, index = tl.max(scores, 0, return_indices=True)
    slot = row * tl.num_programs(1) + tl.program_id(1)
    tl.store(best_scores + slot, score)
    tl.store(best_tokens + slot, tl.minimum(start + index, VOCABULARY - 1))


@triton.jit
def pick_kernel(
    tokens: tl.tensor, best_scores: tl.tensor, best_tokens: tl.tensor, TILES: tl.constexpr, WIDTH: tl.constexpr
) -> None:
    first, tile = tl.program_id(0) * TILES, tl.arange(0, WIDTH)
    best = tl.argmax(tl.load(best_scores + first + tile, tile < TILES, -_INF), 0)
    tl.store(tokens + tl.program_id(0), tl.load(best_tokens + first + tl.minimum(best, TILES - 1)))


def sample(logits: Tensor, rows: SamplingRows) -> Tensor:
    count, vocabulary = logits.shape
    tiles = triton.cdiv(vocabulary, _DRAW_TILE)
    bounds, best_scores = (logits.new_empty((count, size), dtype=torch.float32) for size in (2, tiles))
    best_tokens, tokens = (logits.new_empty(shape, dtype=torch.int32) for shape in ((count, tiles), (count,)))
    find_floor_kernel[(count,)](
        bounds, logits, logits.stride(0), rows.temperature, rows.top_k, rows.top_p,
        VOCABULARY=vocabulary, TILE=_SEARCH_TILE, num_warps=16,
    )  # fmt: skip
    draw_kernel[(count, tiles)](
        best_scores, best_tokens, bounds, logits, logits.stride(0), rows.temperature, rows.seed, rows.position,
        rows.min_p,
        VOCABULARY=vocabulary, TILE=_DRAW_TILE, num_warps=8,
    )  # fmt: skip
    pick_kernel[(count,)](
        tokens, best_scores, best_tokens, TILES=tiles, WIDTH=triton.next_power_of_2(tiles), num_warps=1
    )
    return tokens
