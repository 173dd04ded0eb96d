"""The operations that treat each element alone: sums, the soft cap and the gated activation.

A program takes `_TILE` elements, as part of a long row or as several short ones. Row offsets are 64-bit because a
step's activations can pass 2**31 elements.
"""

from __future__ import annotations

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from kvferry_kernels.interface import Activation, ClampedSwiglu

_TILE = 2048


@triton.jit
def tile_of(rows: tl.tensor, SIZE: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The rows and columns of this program's tile, and which of its elements exist."""
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None].to(tl.int64)
    column = (tl.program_id(1) * WIDTH + tl.arange(0, WIDTH))[None, :]
    return row, column, (row < rows) & (column < SIZE)


def launch_over(kernel: triton.JITFunction[Any], out: Tensor, *arguments: Any, **constants: Any) -> Tensor:
    """Cover `out` with the tiles of a kernel that calls `tile_of`."""
    rows, size = out.shape
    width = min(triton.next_power_of_2(size), _TILE)
    grid = (triton.cdiv(rows, _TILE // width), triton.cdiv(size, width))
    kernel[grid](out, *arguments, rows, SIZE=size, ROWS=_TILE // width, WIDTH=width, **constants)
    return out


@triton.jit(do_not_specialize=["rows"])
def add_kernel(
    out: tl.tensor, x: tl.tensor, y: tl.tensor, x_stride: tl.tensor, y_stride: tl.tensor, scale: tl.tensor,
    rows: tl.tensor, SIZE: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    row, column, mask = tile_of(rows, SIZE, ROWS, WIDTH)
    total = tl.load(x + row * x_stride + column, mask).to(tl.float32)
    if y is not None:
        total += tl.load(y + row * y_stride + column, mask).to(tl.float32)
    tl.store(out + row * SIZE + column, total * scale, mask)


def add(x: Tensor, y: Tensor | None, scale: float) -> Tensor:
    y_stride = 0 if y is None else y.stride(0)
    return launch_over(add_kernel, x.new_empty(x.shape), x, y, x.stride(0), y_stride, float(scale))


@triton.jit(do_not_specialize=["rows"])
def soft_cap_kernel(
    x: tl.tensor, x_stride: tl.tensor, cap: tl.tensor, rows: tl.tensor,
    SIZE: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    row, column, mask = tile_of(rows, SIZE, ROWS, WIDTH)
    element = x + row * x_stride + column
    doubled = tl.load(element, mask, 0.0).to(tl.float32) * (2 / cap)
    tl.store(element, (2 * tl.sigmoid(doubled) - 1) * cap, mask)  # tanh(y) is 2 * sigmoid(2y) - 1


def soft_cap(x: Tensor, cap: float) -> None:
    launch_over(soft_cap_kernel, x, x.stride(0), float(cap))


@triton.jit
def apply_gate(
    gate: tl.tensor, up: tl.tensor, GATE: tl.constexpr, ALPHA: tl.constexpr, LIMIT: tl.constexpr
) -> tl.tensor:
    if GATE == "clamped":
        gate, up = tl.minimum(gate, LIMIT), tl.minimum(tl.maximum(up, -LIMIT), LIMIT) + 1
        opening = ALPHA * gate
    elif GATE == "gelu_tanh":
        opening = 1.5957691216057308 * (gate + 0.044715 * gate * gate * gate)  # (1 + tanh(y)) / 2 is sigmoid(2y)
    else:
        tl.static_assert(GATE == "silu")
        opening = gate
    return gate * tl.sigmoid(opening) * up


def gate_constants(activation: Activation | None) -> dict[str, Any]:
    """An activation, as `apply_gate` takes it."""
    if isinstance(activation, ClampedSwiglu):
        return {"GATE": "clamped", "ALPHA": float(activation.alpha), "LIMIT": float(activation.limit)}
    return {"GATE": activation, "ALPHA": None, "LIMIT": None}


@triton.jit(do_not_specialize=["rows"])
def gated_kernel(
    out: tl.tensor, gates: tl.tensor, ups: tl.tensor, gate_stride: tl.tensor, up_stride: tl.tensor, rows: tl.tensor,
    SIZE: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr, GATE: tl.constexpr, ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
) -> None:  # fmt: skip
    row, column, mask = tile_of(rows, SIZE, ROWS, WIDTH)
    gate = tl.load(gates + row * gate_stride + column, mask, 0.0).to(tl.float32)
    up = tl.load(ups + row * up_stride + column, mask, 0.0).to(tl.float32)
    tl.store(out + row * SIZE + column, apply_gate(gate, up, GATE, ALPHA, LIMIT), mask)


def gated(gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
    out = gate.new_empty(gate.shape)
    return launch_over(gated_kernel, out, gate, up, gate.stride(0), up.stride(0), **gate_constants(activation))
