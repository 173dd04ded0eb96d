"""Products with `Quantized` matrices, which are expanded a tile at a time and never in the card's memory.

Weights are the left operand, which an H100's tensor cores take from registers, and they fill its long side however few
the rows are. Nothing is summed with atomics, so a step repeats bit for bit.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvferry_kernels.matrices import Format, Quantized
from kvferry_kernels.reference import DenseWeight
from kvferry_kernels.triton import fp8
from kvferry_kernels.triton.card import Card
from kvferry_kernels.triton.elementwise import launch_over, tile_of

_EMBEDDED = 1024  # columns, by one program
_LEAST_SPAN = 512  # fewer inputs would not repay filling a program's pipeline
_WHOLE = tl.constexpr(0x4B000000)  # the bits of 2.0**23: a small number added to them is added to the float too


class Tiles(NamedTuple):
    rows: int
    outputs: int
    inputs: int
    warps: int
    stages: int


# By the card's shared memory. They were chosen to compile without spilling registers, not by timing.
FOR_FEW_ROWS = {99: Tiles(16, 64, 128, 4, 4), 0: Tiles(16, 64, 128, 4, 2)}
_FOR_SOME_ROWS = {99: Tiles(64, 64, 64, 4, 4), 0: Tiles(64, 64, 64, 4, 2)}
FOR_MANY_ROWS = {227: Tiles(128, 128, 64, 8, 4), 99: Tiles(128, 128, 32, 8, 3), 0: Tiles(128, 128, 64, 8, 2)}
FOR_FLOAT32 = Tiles(16, 32, 32, 4, 2)  # exact products do not run on tensor cores


@dataclass(frozen=True, slots=True)
class CodedWeight(DenseWeight):
    """A `Quantized` matrix on the card. `matrix` holds its codes."""

    format: Format
    scales: Tensor
    zeros: Tensor | None
    order: Tensor | None
    group: int
    columns: int

    def arguments(self, inputs: int) -> dict[str, Any]:
        """What `_dequantized` needs for tiles that are `inputs` wide."""
        run = inputs if self.group >= self.columns else math.gcd(self.group, inputs)
        return {
            "matrices": self.matrix, "scales": self.scales, "zeros": self.zeros,
            "FORMAT": self.format, "DEPTH": self.columns, "GROUP": self.group, "RUN": run, "INPUTS": inputs,
        }  # fmt: skip


def pack(matrix: Quantized, bias: Tensor | None, device: torch.device, dtype: torch.dtype, card: Card) -> CodedWeight:
    def moved(part: Tensor) -> Tensor:
        # A view of a checkpoint may start at any address, which would narrow every load.
        return part.to(device, copy=True, memory_format=torch.contiguous_format)

    codes, bias = fp8.for_loading(moved(matrix.codes), card), None if bias is None else moved(bias.to(dtype))
    zeros, order = (None if part is None else moved(part) for part in (matrix.zeros, matrix.order))
    return CodedWeight(codes, bias, matrix.format, moved(matrix.scales), zeros, order, matrix.group, matrix.columns)


@triton.jit
def _biased(number: tl.tensor) -> tl.tensor:
    """`number + 2.0**23`. A card converts integers to floats far more slowly than it adds."""
    return (number.to(tl.int32) + _WHOLE).to(tl.float32, bitcast=True)


@triton.jit
def _per_column(
    per_group: tl.tensor, output: tl.tensor, start: tl.tensor,
    DEPTH: tl.constexpr, GROUP: tl.constexpr, RUN: tl.constexpr, INPUTS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The scales or zeros of a tile, loaded once for each RUN of columns, which never crosses a group."""
    groups: tl.constexpr = (DEPTH + GROUP - 1) // GROUP
    group = 0 if groups == 1 else tl.minimum((start + tl.arange(0, INPUTS // RUN) * RUN) // GROUP, groups - 1)[None, :]
    loaded = tl.load(per_group + output[:, None] * groups + group)
    if RUN < INPUTS:
        loaded = tl.broadcast_to(loaded[:, :, None], output.shape[0], INPUTS // RUN, RUN)
        loaded = tl.reshape(loaded, output.shape[0], INPUTS)
    return loaded


@triton.jit
def _dequantized(
    matrices: tl.tensor, scales: tl.tensor, zeros: tl.tensor, output: tl.tensor, start: tl.tensor,
    FORMAT: tl.constexpr, DEPTH: tl.constexpr, GROUP: tl.constexpr, RUN: tl.constexpr, INPUTS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The float32 weights of each `output` in INPUTS columns from `start`. Those past the last column are finite."""
    in_byte: tl.constexpr = 2 if FORMAT == "int4" or FORMAT == "fp4" else 1
    byte = (tl.multiple_of(start // in_byte, INPUTS // in_byte) + tl.arange(0, INPUTS // in_byte))[None, :]
    at = matrices + output[:, None] * (DEPTH // in_byte) + byte
    codes = tl.load(at) if DEPTH % INPUTS == 0 else tl.load(at, byte < DEPTH // in_byte, 0.0)
    if in_byte == 2:
        codes = tl.interleave(codes & 15, codes >> 4)
    scale = _per_column(scales, output, start, DEPTH, GROUP, RUN, INPUTS)

    if FORMAT == "fp8":
        weights = fp8.widened(codes, tl.float32)
    elif FORMAT == "fp4":
        # These are the bits of a float16 that is 2**14 times too small.
        bits = codes.to(tl.uint16)
        weights = (((bits & 7) << 9) | ((bits & 8) << 12)).to(tl.float16, bitcast=True).to(tl.float32)
        scale = ((scale.to(tl.int32) + 14) << 23).to(tl.float32, bitcast=True)
    elif FORMAT == "int8":
        weights = _biased(codes.to(tl.int32) + 128) - (2.0**23 + 128)
    elif zeros is None:
        weights = _biased(codes) - 2.0**23
    else:
        weights = _biased(codes) - _biased(_per_column(zeros, output, start, DEPTH, GROUP, RUN, INPUTS))
    return weights * scale


@triton.jit
def coded_product(
    x: tl.tensor, real: tl.tensor, matrices: tl.tensor, scales: tl.tensor, zeros: tl.tensor, output: tl.tensor,
    first: tl.tensor, end: tl.tensor,
    FORMAT: tl.constexpr, DEPTH: tl.constexpr, GROUP: tl.constexpr, RUN: tl.constexpr, INPUTS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`[rows, outputs]` over the tiles of inputs [first, end). `x` is a column of pointers to rows, some `real`."""
    total = tl.zeros([output.shape[0], x.shape[0]], tl.float32)
    for tile in range(first, end):
        depth = (tile * INPUTS + tl.arange(0, INPUTS))[None, :]
        given = tl.load(x + depth, real if DEPTH % INPUTS == 0 else real & (depth < DEPTH), 0.0)
        weights = _dequantized(matrices, scales, zeros, output, tile * INPUTS, FORMAT, DEPTH, GROUP, RUN, INPUTS)
        total = tl.dot(weights.to(given.dtype), tl.trans(given), total, input_precision="ieee")
    return tl.trans(total)


@triton.jit(do_not_specialize=["rows", "span"])
def coded_linear_kernel(
    out: tl.tensor, partials: tl.tensor, x: tl.tensor, bias: tl.tensor, x_stride: tl.tensor, rows: tl.tensor,
    span: tl.tensor, matrices: tl.tensor, scales: tl.tensor, zeros: tl.tensor,
    HEIGHT: tl.constexpr, ROWS: tl.constexpr, OUTPUTS: tl.constexpr, FORMAT: tl.constexpr, DEPTH: tl.constexpr,
    GROUP: tl.constexpr, RUN: tl.constexpr, INPUTS: tl.constexpr,
) -> None:  # fmt: skip
    """One split of `span` tiles of inputs. Programs that read the same weights are neighbours, and share the cache."""
    row, split = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None].to(tl.int64), tl.program_id(2)
    output = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    total = coded_product(
        x + row * x_stride, row < rows, matrices, scales, zeros, tl.minimum(output, HEIGHT - 1).to(tl.int64),
        split * span, tl.minimum(split * span + span, tl.cdiv(DEPTH, INPUTS)), FORMAT, DEPTH, GROUP, RUN, INPUTS,
    )  # fmt: skip
    inside = (output < HEIGHT)[None, :]
    if bias is not None:
        total += tl.where(split == 0, tl.load(bias + output[None, :], inside, 0.0).to(tl.float32), 0.0)
    if tl.num_programs(2) == 1:
        tl.store(out + row * HEIGHT + output[None, :], total, (row < rows) & inside)
    else:
        tl.store(partials + (split * rows + row) * HEIGHT + output[None, :], total, (row < rows) & inside)


@triton.jit(do_not_specialize=["splits", "rows"])
def sum_splits_kernel(
    out: tl.tensor, partials: tl.tensor, splits: tl.tensor, rows: tl.tensor,
    SIZE: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    row, column, mask = tile_of(rows, SIZE, ROWS, WIDTH)
    total = tl.zeros([ROWS, WIDTH], tl.float32)
    for split in tl.range(splits, num_stages=3):
        total += tl.load(partials + (split * rows + row) * SIZE + column, mask, 0.0)
    tl.store(out + row * SIZE + column, total, mask)


def _multiply(x: Tensor, weight: CodedWeight, tiles: Tiles, card: Card) -> Tensor:
    rows, height, steps = len(x), len(weight.matrix), triton.cdiv(weight.columns, tiles.inputs)
    grid = triton.cdiv(rows, tiles.rows), triton.cdiv(height, tiles.outputs)
    # Few rows wait on memory, and only many programs keep enough reads in flight. So the inputs are split too.
    wanted = card.processors * (4 if tiles.rows <= 16 else 2) // max(1, grid[0] * grid[1])
    span = triton.cdiv(steps, max(1, min(wanted, weight.columns // _LEAST_SPAN)))
    splits = triton.cdiv(steps, span)

    out = x.new_empty((rows, height))
    partials = x.new_empty((splits, rows if splits > 1 else 0, height), dtype=torch.float32)
    coded_linear_kernel[(*grid, splits)](
        out, partials, x, weight.bias, x.stride(0), rows, span, HEIGHT=height, ROWS=tiles.rows, OUTPUTS=tiles.outputs,
        num_warps=tiles.warps, num_stages=tiles.stages, **weight.arguments(tiles.inputs),
    )  # fmt: skip
    if splits > 1 or not rows:
        launch_over(sum_splits_kernel, out, partials, splits)
    return out


def linear(x: Tensor, weight: CodedWeight, card: Card, *, first: bool) -> Tensor:
    """The `first` call for a weight also runs all its kernels on no rows, so that no later step waits to compile."""
    if weight.order is not None:
        x = x.index_select(1, weight.order)
    tables = FOR_FEW_ROWS, _FOR_SOME_ROWS, FOR_MANY_ROWS
    few, some, many = (FOR_FLOAT32 if x.dtype == torch.float32 else card.best(table) for table in tables)
    if first:
        for tiles in (few, some, many):
            _multiply(x[:0], weight, tiles, card)
    return _multiply(x, weight, few if len(x) <= few.rows else some if len(x) <= some.rows else many, card)


@triton.jit(do_not_specialize_on_alignment=["tokens"])
def coded_embed_kernel(
    out: tl.tensor, tokens: tl.tensor, matrices: tl.tensor, scales: tl.tensor, zeros: tl.tensor,
    FORMAT: tl.constexpr, DEPTH: tl.constexpr, GROUP: tl.constexpr, RUN: tl.constexpr, INPUTS: tl.constexpr,
) -> None:  # fmt: skip
    row, start = tl.program_id(0).to(tl.int64), tl.program_id(1) * INPUTS
    token = tl.load(tokens + row + tl.arange(0, 1)).to(tl.int64)
    weights = _dequantized(matrices, scales, zeros, token, start, FORMAT, DEPTH, GROUP, RUN, INPUTS)
    column = (start + tl.arange(0, INPUTS))[None, :]
    tl.store(out + row * DEPTH + column, weights, column < DEPTH)


def embed(tokens: Tensor, weight: CodedWeight, dtype: torch.dtype) -> Tensor:
    out = tokens.new_empty((len(tokens), weight.columns), dtype=dtype)
    coded_embed_kernel[(len(tokens), triton.cdiv(weight.columns, _EMBEDDED))](
        out, tokens.contiguous(), **weight.arguments(_EMBEDDED)
    )
    return out
