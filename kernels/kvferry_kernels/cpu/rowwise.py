"""Operations on one row at a time, as plain loops that the compiler vectorizes."""

from __future__ import annotations

import math

from numpy import float32
from torch import Tensor

from kvferry_kernels.cpu.compiler import Floats, Ints, Routine, native
from kvferry_kernels.cpu.intrinsics import address, at, exp
from kvferry_kernels.cpu.product import Rows
from kvferry_kernels.cpu.tape import Tape, rows_of, split_work
from kvferry_kernels.interface import Activation

_TASK_ELEMENTS = 8192

# Either activation is x * sigmoid(x * (a + b * x * x)), with these a and b.
GATE_TERMS: dict[Activation, tuple[float, float]] = {
    "silu": (1.0, 0.0),
    "gelu_tanh": (math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi)),
}


@Routine
def _rms_norm(
    task: int,
    workspace: Floats,
    out: Rows,
    x: Rows,
    residual: Rows,
    weight: Floats,
    eps: float,
    heads: int,
    size: int,
    rows: int,
    each: int,
) -> None:
    for row in range(task * each, min(rows, (task + 1) * each)):
        for head in range(heads):
            source = at(x.data, row * x.stride + head * size)
            if address(residual.data, 0):
                total = at(residual.data, row * residual.stride + head * size)
                for index in range(size):
                    total[index] += source[index]
                source = total
            squares = float32(0)
            for index in range(size):
                squares += source[index] * source[index]
            scale = float32(1 / math.sqrt(squares / size + eps))
            target = at(out.data, row * out.stride + head * size)
            for index in range(size):
                target[index] = source[index] * scale * weight[index]


def rms_norm(tape: Tape, x: Tensor, weight: Tensor, eps: float, residual: Tensor | None) -> Tensor:
    shape = x.shape
    if weight.shape != shape[-1:] or (residual is not None and residual.shape != shape):
        raise ValueError(f"the weight or the residual does not fit an activation of shape {tuple(shape)}")
    rows, heads, size = shape[0], math.prod(shape[1:-1]), shape[-1]
    out = tape.empty(*shape)
    added = (None, 0) if residual is None else rows_of(residual)
    tasks, each = split_work(rows, heads * size, _TASK_ELEMENTS)
    tape.add(_rms_norm, tasks, rows_of(out), rows_of(x), added, weight, eps, heads, size, rows, each)
    return out


@native
def gate_row(out: Floats, gate: Floats, up: Floats, size: int, linear_term: float, cubic_term: float) -> None:
    for index in range(size):
        value = gate[index]
        argument = value * (linear_term + cubic_term * value * value)
        small = exp(-abs(argument))
        out[index] = value * up[index] * (small if argument < 0 else float32(1)) / (float32(1) + small)


@Routine
def _gated(
    task: int, workspace: Floats, out: Rows, x: Rows, size: int, linear: float, cubic: float, rows: int, each: int
) -> None:
    for row in range(task * each, min(rows, (task + 1) * each)):
        gate = at(x.data, row * x.stride)
        gate_row(at(out.data, row * out.stride), gate, at(gate, size), size, linear, cubic)


def gated(tape: Tape, x: Tensor, activation: Activation) -> Tensor:
    rows, size = x.shape[0], x.shape[1] // 2
    out = tape.empty(rows, size)
    tasks, each = split_work(rows, size, _TASK_ELEMENTS)
    tape.add(_gated, tasks, rows_of(out), rows_of(x), size, *GATE_TERMS[activation], rows, each)
    return out


@Routine
def _take_rows(
    task: int, workspace: Floats, out: Rows, x: Rows, last: int, size: int, chosen: Ints, rows: int, each: int
) -> None:
    for row in range(task * each, min(rows, (task + 1) * each)):
        source = at(x.data, min(max(chosen[row], 0), last) * x.stride)
        for index in range(size):
            out.data[row * out.stride + index] = source[index]


def take_rows(tape: Tape, x: Tensor, chosen: Tensor) -> Tensor:
    rows, (available, size) = chosen.shape[0], x.shape
    out = tape.empty(rows, size)
    tasks, each = split_work(rows, size, _TASK_ELEMENTS)
    tape.add(_take_rows, tasks, rows_of(out), rows_of(x), available - 1, size, chosen, rows, each)
    return out


ROUTINES = (_rms_norm, _gated, _take_rows)
