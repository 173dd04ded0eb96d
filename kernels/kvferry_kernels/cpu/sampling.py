"""Sampling in a few passes over the vocabulary, without sorting it.

Top-k finds its cut by bisection, for a small k among the stretches with the highest peaks alone. Top-p needs no cut:
the winner is drawn first and then checked, and if it is not kept, then neither is anything less likely, so the draw is
repeated among the likelier tokens with the same noise.
"""

from __future__ import annotations

import math

from numpy import dtype, float32, int32, int64, uint32
from torch import Tensor

from kvferry_kernels.cpu.compiler import Floats, Ints, Longs, Routine, native
from kvferry_kernels.cpu.intrinsics import at, exp, float_from_bits, larger
from kvferry_kernels.cpu.product import Rows
from kvferry_kernels.cpu.tape import Tape, rows_of
from kvferry_kernels.cpu.team import WORKSPACE_FLOATS
from kvferry_kernels.interface import SamplingRows

_LARGEST_VOCABULARY = WORKSPACE_FLOATS // 3
_STRETCH = 1024
_GLANCE = 256  # tokens that one vectorized test rules out together
_INFINITY_BITS = 0x7F800000


@native
def _first_largest(logits: Floats, size: int) -> int:
    best, best_start = logits[0], 0
    for start in range(0, size, _STRETCH):
        stretch, peak = at(logits, start), best
        for token in range(min(_STRETCH, size - start)):
            peak = larger(peak, stretch[token])
        if peak > best:
            best, best_start = peak, start
    for token in range(best_start, size):
        if logits[token] == best:
            return token
    return 0


@native
def _mix(word: uint32) -> uint32:
    word = uint32(uint32(word ^ (word >> uint32(16))) * uint32(0x85EBCA6B))
    word = uint32(uint32(word ^ (word >> uint32(13))) * uint32(0xC2B2AE35))
    return uint32(word ^ (word >> uint32(16)))


@native
def _top_k_cut(scores: Floats, size: int, top_k: int) -> float32:
    """A score that the `top_k` best tokens and their ties reach, and no other. No score is positive."""
    low, high = 0, _INFINITY_BITS  # Floats of one sign are ordered as their bits are.
    while low < high:
        middle = (low + high) // 2
        cut, reached = -float_from_bits(middle), int32(0)
        for token in range(size):
            reached = int32(reached + int32(scores[token] >= cut))
        if reached == top_k:
            return cut
        if reached > top_k:
            high = middle
        else:
            low = middle + 1
    return -float_from_bits(low)


@native
def _small_top_k_cut(spare: Floats, scores: Floats, size: int, top_k: int) -> float32:
    """`_top_k_cut`, for a `top_k` below the number of stretches. `spare` has room for twice the scores."""
    stretches = (size + _GLANCE - 1) // _GLANCE
    peaks = at(spare, size)
    for index in range(stretches):
        stretch = at(scores, index * _GLANCE)
        peak = stretch[0]
        for token in range(min(_GLANCE, size - index * _GLANCE)):
            peak = larger(peak, stretch[token])
        peaks[index] = peak
    floor, count = _top_k_cut(peaks, stretches, top_k), 0  # Each stretch that reaches it has a token that does.
    for index in range(stretches):
        if peaks[index] >= floor:
            for token in range(index * _GLANCE, min(size, (index + 1) * _GLANCE)):
                if scores[token] >= floor:
                    spare[count] = scores[token]
                    count += 1
    return larger(floor, _top_k_cut(spare, count, top_k))


@native
def _weight_above(scores: Floats, weights: Floats, size: int, floor: float32) -> float:
    total = 0.0
    for start in range(0, size, _STRETCH):
        part = float32(0)
        for token in range(start, min(size, start + _STRETCH)):
            part += weights[token] * float32(scores[token] > floor)
        total += float(part)
    return total


@native
def _draw(
    scores: Floats, weights: Floats, uniforms: Floats, size: int, floor: float32, min_p: float32, likeliest: int
) -> int:
    """The token with the largest score plus noise, of those above `floor` that weigh at least `min_p`."""
    winner, best = likeliest, -math.log(-math.log(uniforms[likeliest]))
    bar = float32(0.999 * math.exp(best))
    for start in range(0, size, _GLANCE):
        # The noise is at most -log(1 - uniform), which rules out nearly every token without taking a logarithm.
        count, hopeful = min(_GLANCE, size - start), int32(0)
        own_weights, own_uniforms = at(weights, start), at(uniforms, start)
        for nth in range(count):
            hopeful = int32(hopeful + int32(own_weights[nth] >= (float32(1) - own_uniforms[nth]) * bar))
        for token in range(start, start + count if hopeful else start):
            if weights[token] >= larger(min_p, (float32(1) - uniforms[token]) * bar) and scores[token] > floor:
                noisy = scores[token] - math.log(-math.log(uniforms[token]))
                if noisy > best or (noisy == best and token < winner):
                    winner, best, bar = token, noisy, float32(0.999 * math.exp(noisy))
    return winner


@Routine
def _sample(
    row: int,
    workspace: Floats,
    out: Ints,
    logits: Rows,
    size: int,
    temperatures: Floats,
    top_ks: Ints,
    top_ps: Floats,
    seeds: Longs,
    positions: Ints,
    min_ps: Floats,
) -> None:
    source, temperature = at(logits.data, row * logits.stride), temperatures[row]
    out[row] = likeliest = _first_largest(source, size)
    if temperature <= 0:
        return
    scores, weights, uniforms = workspace, at(workspace, size), at(workspace, 2 * size)
    peak = source[likeliest]
    for token in range(size):
        scores[token] = (source[token] - peak) / temperature
    cut, top_k = float32(-math.inf), int64(top_ks[row])
    if 0 < top_k < size // (2 * _GLANCE):
        cut = _small_top_k_cut(weights, scores, size, top_k)
    elif 0 < top_k < size:
        cut = _top_k_cut(scores, size, top_k)
    for token in range(size):
        weights[token] = exp(scores[token]) * float32(scores[token] >= cut)
    low = _mix(uint32(uint32(seeds[row]) ^ _mix(uint32(int64(positions[row]) + 0x9E3779B9))))
    high = _mix(uint32(uint32(seeds[row] >> 32) ^ low))
    for token in range(size):
        bits = _mix(uint32(_mix(uint32(uint32(token) ^ low)) ^ high))
        uniforms[token] = (float32(int32(bits >> uint32(9))) + float32(0.5)) * float32(2.0**-23)

    floor = float32(-math.inf)
    winner = _draw(scores, weights, uniforms, size, floor, min_ps[row], likeliest)
    if top_ps[row] < 1:
        allowed = top_ps[row] * _weight_above(scores, weights, size, floor)
        while (
            winner != likeliest
            and scores[winner] < 0
            and _weight_above(scores, weights, size, scores[winner]) >= allowed
        ):
            winner = _draw(scores, weights, uniforms, size, scores[winner], min_ps[row], likeliest)
    out[row] = winner


def sample(tape: Tape, logits: Tensor, rows: SamplingRows) -> Tensor:
    count, size = logits.shape
    if size > _LARGEST_VOCABULARY:
        raise ValueError(f"a vocabulary may have {_LARGEST_VOCABULARY:,} tokens on a CPU, not {size:,}")
    out = tape.empty(count, dtype=dtype(int32))
    settings = rows.temperature, rows.top_k, rows.top_p, rows.seed, rows.position, rows.min_p
    tape.add(_sample, count, out, rows_of(logits), size, *settings)
    return out


ROUTINES = (_sample,)
