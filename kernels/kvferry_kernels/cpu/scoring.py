"""Edits logits before sampling and scores them after it. A task is one row, which it reads from memory once."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numpy import dtype, float32, float64, int32
from torch import Tensor

from kvferry_kernels.cpu.compiler import Floats, Ints, Routine, native
from kvferry_kernels.cpu.intrinsics import F32, I32, at, exp, instruction, larger
from kvferry_kernels.cpu.product import Rows
from kvferry_kernels.cpu.tape import Tape, rows_of
from kvferry_kernels.interface import Adjustments, check_scoring

_WORD_BITS = 32
_STRETCH = 256


class _Edits(NamedTuple):
    starts: Ints
    tokens: Ints
    penalties: Floats
    biases: Floats


@instruction(types.none, None, None, types.int32)
def _copy_allowed(builder: Any, element: Any, target: Any, source: Any, word: Any) -> None:
    """Copy 32 logits, with -inf for each whose bit is clear. The compiler would not vectorize so short a loop."""
    floats, ints = ir.VectorType(F32, _WORD_BITS), ir.VectorType(I32, _WORD_BITS)
    words = builder.shuffle_vector(builder.insert_element(ints(None), word, I32(0)), ints(None), ints(None))
    bits = builder.and_(words, ints([1 << bit for bit in range(_WORD_BITS)]))
    logits = builder.load(builder.bitcast(source, floats.as_pointer()), align=4)
    kept = builder.select(builder.icmp_unsigned("!=", bits, ints(None)), logits, floats([-math.inf] * _WORD_BITS))
    builder.store(kept, builder.bitcast(target, floats.as_pointer()), align=4)


@Routine
def _adjust(
    row: int,
    workspace: Floats,
    out: Floats,
    logits: Rows,
    size: int,
    edits: _Edits,
    mask_rows: Ints,
    masks: Ints,
    mask_stride: int,
) -> None:
    source, target = at(logits.data, row * logits.stride), at(out, row * size)
    if mask_rows[row] < 0:
        for token in range(size):
            target[token] = source[token]
    else:
        mask, whole = at(masks, mask_rows[row] * mask_stride), size // _WORD_BITS
        for word in range(whole):
            _copy_allowed(at(target, word * _WORD_BITS), at(source, word * _WORD_BITS), mask[word])
        for token in range(whole * _WORD_BITS, size):
            target[token] = source[token] if mask[whole] >> token % _WORD_BITS & 1 else float32(-math.inf)
    for entry in range(edits.starts[row], edits.starts[row + 1]):
        token = edits.tokens[entry]
        if 0 <= token < size and target[token] > -math.inf:
            logit, penalty = target[token], edits.penalties[entry]
            # One of the two terms is zero. A branch on the sign would be mispredicted half the time.
            above, below = larger(logit, float32(0)), larger(-logit, float32(0))
            target[token] = above / penalty - below * penalty + edits.biases[entry]


def adjust(tape: Tape, logits: Tensor, adjustments: Adjustments) -> Tensor:
    count, size = logits.shape
    adjustments.check(count, size)
    out, masks = tape.empty(count, size), adjustments.masks
    edits = adjustments.starts, adjustments.tokens, adjustments.penalties, adjustments.biases
    tape.add(_adjust, count, out, rows_of(logits), size, edits, adjustments.mask_rows, masks, masks.stride(0))
    return out


@native
def _rank(ids: Ints, best: Floats, top: int, logits: Floats, peaks: Floats, size: int) -> None:
    """Insertion into a sorted list, which passes over each stretch whose peak would not enter it."""
    for start in range(0, size, _STRETCH):
        if start < top or peaks[start // _STRETCH] > best[top - 1]:
            for token in range(start, min(size, start + _STRETCH)):
                logit = logits[token]
                if token < top or logit > best[top - 1]:
                    rank = min(token, top - 1)
                    while rank > 0 and logit > best[rank - 1]:
                        ids[rank], best[rank] = ids[rank - 1], best[rank - 1]
                        rank -= 1
                    ids[rank], best[rank] = token, logit


@Routine
def _score(
    row: int, workspace: Floats, logprobs: Floats, ids: Ints, logits: Rows, size: int, tokens: Ints, top: int
) -> None:
    source, out = at(logits.data, row * logits.stride), at(logprobs, row * (1 + top))
    peaks, peak = workspace, float32(-math.inf)
    for start in range(0, size, _STRETCH):
        stretch, highest = at(source, start), float32(-math.inf)
        for token in range(min(_STRETCH, size - start)):
            highest = larger(highest, stretch[token])
        peaks[start // _STRETCH], peak = highest, larger(peak, highest)
    total = 0.0
    for start in range(0, size, _STRETCH):
        stretch, part = at(source, start), float32(0)
        for token in range(min(_STRETCH, size - start)):
            part += exp(stretch[token] - peak)
        total += float(part)
    out[0] = source[tokens[row]] if 0 <= tokens[row] < size else float32(-math.inf)
    if top:
        _rank(at(ids, row * top), at(out, 1), top, source, peaks, size)
    for column in range(1 + top):
        out[column] = float64(out[column]) - peak - math.log(total)  # float32 could lose the logarithm beside the peak


def score(tape: Tape, logits: Tensor, tokens: Tensor, top: int) -> tuple[Tensor, Tensor]:
    count, size = logits.shape
    check_scoring(logits, tokens, top)
    logprobs, ids = tape.empty(count, 1 + top), tape.empty(count, top, dtype=dtype(int32))
    tape.add(_score, count, logprobs, ids, rows_of(logits), size, tokens, top)
    return logprobs, ids


ROUTINES = (_adjust, _score)
