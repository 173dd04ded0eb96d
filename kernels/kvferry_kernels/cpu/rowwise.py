"""Operations on one row at a time, as plain loops that the compiler vectorizes."""

from __future__ import annotations

import math
from typing import NamedTuple

from numpy import float32
from torch import Tensor

from kvferry_kernels.cpu.compiler import Floats, Ints, Routine, native
from kvferry_kernels.cpu.intrinsics import address, at, exp, larger
from kvferry_kernels.cpu.product import IntRows, Rows
from kvferry_kernels.cpu.tape import Tape, rows_of, split_work
from kvferry_kernels.interface import Activation, ClampedSwiglu

TASK_ELEMENTS = 8192


class Gate(NamedTuple):
    """Every activation is `g * sigmoid(g * (linear + cubic * g * g)) * (u + shift)`, with g and u clamped."""

    linear: float
    cubic: float = 0.0
    limit: float = math.inf
    shift: float = 0.0


_GATES = {"silu": Gate(1.0), "gelu_tanh": Gate(math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi))}


def gate_of(activation: Activation) -> Gate:
    if isinstance(activation, ClampedSwiglu):
        return Gate(activation.alpha, limit=activation.limit, shift=1.0)
    return _GATES[activation]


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
    tasks, each = split_work(rows, heads * size, TASK_ELEMENTS)
    tape.add(_rms_norm, tasks, rows_of(out), rows_of(x), added, weight, eps, heads, size, rows, each)
    return out


@Routine
def _layer_norm(
    task: int,
    workspace: Floats,
    out: Rows,
    x: Rows,
    weight: Floats,
    bias: Floats,
    eps: float,
    size: int,
    rows: int,
    each: int,
) -> None:
    for row in range(task * each, min(rows, (task + 1) * each)):
        source, target = at(x.data, row * x.stride), at(out.data, row * out.stride)
        total, squares = float32(0), float32(0)
        for index in range(size):
            total += source[index]
        mean = total / float32(size)
        for index in range(size):
            squares += (source[index] - mean) * (source[index] - mean)
        scale = float32(1 / math.sqrt(squares / size + eps))
        for index in range(size):
            target[index] = (source[index] - mean) * scale * weight[index] + bias[index]


def layer_norm(tape: Tape, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    rows, size = x.shape
    if not weight.shape == bias.shape == (size,):
        raise ValueError(f"the weight or the bias does not fit rows of {size}")
    out = tape.empty(rows, size)
    tasks, each = split_work(rows, size, TASK_ELEMENTS)
    tape.add(_layer_norm, tasks, rows_of(out), rows_of(x), weight, bias, eps, size, rows, each)
    return out


@Routine
def _add(
    task: int, workspace: Floats, out: Rows, x: Rows, y: Rows, scale: float, size: int, rows: int, each: int
) -> None:
    for row in range(task * each, min(rows, (task + 1) * each)):
        for index in range(size):
            added = y.data[row * y.stride + index] if address(y.data, 0) else float32(0)
            out.data[row * out.stride + index] = (x.data[row * x.stride + index] + added) * scale


def add(tape: Tape, x: Tensor, y: Tensor | None, scale: float) -> Tensor:
    rows, size = x.shape
    if y is not None and y.shape != x.shape:
        raise ValueError(f"cannot add activations of shapes {tuple(x.shape)} and {tuple(y.shape)}")
    out = tape.empty(rows, size)
    tasks, each = split_work(rows, size, TASK_ELEMENTS)
    tape.add(_add, tasks, rows_of(out), rows_of(x), (None, 0) if y is None else rows_of(y), scale, size, rows, each)
    return out


@Routine
def _soft_cap(task: int, workspace: Floats, x: Rows, cap: float, size: int, rows: int, each: int) -> None:
    slope = float32(-2) / cap
    for row in range(task * each, min(rows, (task + 1) * each)):
        values = at(x.data, row * x.stride)
        for index in range(size):
            small = exp(abs(values[index]) * slope)
            values[index] = (-cap if values[index] < 0 else cap) * (float32(1) - small) / (float32(1) + small)


def soft_cap(tape: Tape, x: Tensor, cap: float) -> None:
    rows, size = x.shape
    tasks, each = split_work(rows, size, TASK_ELEMENTS)
    tape.add(_soft_cap, tasks, rows_of(x), cap, size, rows, each)


@native
def sigmoid(value: float32) -> float32:
    small = exp(-abs(value))
    return (small if value < 0 else float32(1)) / (float32(1) + small)


@native
def gate_row(out: Floats, gates: Floats, ups: Floats, size: int, gate: Gate) -> None:
    for index in range(size):
        value = gate.limit if gates[index] > gate.limit else gates[index]
        up = gate.limit if ups[index] > gate.limit else larger(-gate.limit, ups[index])
        out[index] = value * (up + gate.shift) * sigmoid(value * (gate.linear + gate.cubic * value * value))


@Routine
def _gated(
    task: int, workspace: Floats, out: Rows, gates: Rows, ups: Rows, gate: Gate, size: int, rows: int, each: int
) -> None:
    for row in range(task * each, min(rows, (task + 1) * each)):
        target = at(out.data, row * out.stride)
        gate_row(target, at(gates.data, row * gates.stride), at(ups.data, row * ups.stride), size, gate)


def gated(tape: Tape, gates: Tensor, ups: Tensor, activation: Activation) -> Tensor:
    rows, size = gates.shape
    if ups.shape != gates.shape:
        raise ValueError(f"a gate of shape {tuple(gates.shape)} cannot multiply one of {tuple(ups.shape)}")
    out = tape.empty(rows, size)
    tasks, each = split_work(rows, size, TASK_ELEMENTS)
    tape.add(_gated, tasks, rows_of(out), rows_of(gates), rows_of(ups), gate_of(activation), size, rows, each)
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
    tasks, each = split_work(rows, size, TASK_ELEMENTS)
    tape.add(_take_rows, tasks, rows_of(out), rows_of(x), available - 1, size, chosen, rows, each)
    return out


@Routine
def _put_rows(
    task: int, workspace: Floats, out: IntRows, capacity: int, x: IntRows, size: int, places: Ints, rows: int, each: int
) -> None:
    for row in range(task * each, min(rows, (task + 1) * each)):
        if 0 <= places[row] < capacity:
            target = at(out.data, places[row] * out.stride)
            for index in range(size):
                target[index] = x.data[row * x.stride + index]


def put_rows(tape: Tape, x: Tensor, out: Tensor, places: Tensor) -> None:
    rows, size = x.shape
    if out.shape[1:] != (size,) or places.shape != (rows,):
        raise ValueError(f"{rows} rows of {size} need a place each, among rows of the same size")
    tasks, each = split_work(rows, size, TASK_ELEMENTS)
    tape.add(_put_rows, tasks, rows_of(out), out.shape[0], rows_of(x), size, places, rows, each)


ROUTINES = (_rms_norm, _add, _soft_cap, _gated, _take_rows, _put_rows)
