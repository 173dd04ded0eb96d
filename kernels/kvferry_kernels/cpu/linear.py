"""Packed matrices and what reads them. A panel holds 16 outputs for each input in turn, so it is read as one stream."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from kvferry_kernels.cpu.compiler import Floats, Ints, Routine, Stored, native
from kvferry_kernels.cpu.intrinsics import address, at, longs_at, widen
from kvferry_kernels.cpu.memory import Arena
from kvferry_kernels.cpu.product import LANES, TILE_ROWS, TILE_VECTORS, Rows, Runs, multiply, set_run
from kvferry_kernels.cpu.tape import Tape, rows_of, split_work

_BLOCK_BYTES = 256 << 10  # of input rows, which should stay in a core's second-level cache while panels pass by
_FEWEST_BLOCK_ROWS = 4 * TILE_ROWS
_TASK_PRODUCTS = 6 << 20  # about 0.15 ms
_MEMORY_BOUND_ROWS = 8  # With fewer rows than this, a panel takes as long as with this many.
_STREAM_AHEAD = 1024  # elements


class PackedWeight(NamedTuple):
    """A matrix, or a stack of them with one more dimension in front of both tensors."""

    panels: Stored  # [panels, inputs, LANES], the last padded with zeros
    bias: Floats  # [panels * LANES]
    inputs: int
    outputs: int

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.panels.shape[:-3], self.outputs, self.inputs)


def pack(arena: Arena, dtype: torch.dtype, weight: Tensor, bias: Tensor | None) -> PackedWeight:
    *stack, outputs, inputs = weight.shape
    whole, rest = divmod(outputs, LANES)
    panels = arena.zeros((*stack, whole + bool(rest), inputs, LANES), dtype)
    weight = weight.detach()
    panels[..., :whole, :, :] = weight[..., : whole * LANES, :].unflatten(-2, (whole, LANES)).mT
    if rest:
        panels[..., whole, :, :rest] = weight[..., whole * LANES :, :].mT
    padded_bias = arena.zeros((*stack, outputs + -outputs % LANES), torch.float32)
    if bias is not None:
        padded_bias[..., :outputs] = bias.detach().to(dtype)
    return PackedWeight(panels, padded_bias, inputs, outputs)


def most_block_rows(inputs: int) -> int:
    return max(_FEWEST_BLOCK_ROWS, _BLOCK_BYTES // (4 * inputs))


def count_parts(cores: int, rows: int, inputs: int, outputs: int) -> int:
    """Into how many tasks to cut the outputs of a block of rows: a multiple of `cores`, if there are tiles enough."""
    parts = -(-max(rows, _MEMORY_BOUND_ROWS) * inputs * outputs // _TASK_PRODUCTS)
    return min(parts + -parts % cores, -(-outputs // (LANES * TILE_VECTORS)))


@native
def matrix_of(stack: PackedWeight, index: int) -> PackedWeight:
    skipped = index * ((stack.outputs + LANES - 1) // LANES * LANES)
    return PackedWeight(at(stack.panels, skipped * stack.inputs), at(stack.bias, skipped), stack.inputs, stack.outputs)


@native
def even_rows(rows: int, most: int) -> int:
    """The height, in whole tiles, that cuts `rows` into the fewest blocks of about `most`."""
    blocks = (rows + most - 1) // most
    return (rows + blocks * TILE_ROWS - 1) // (blocks * TILE_ROWS) * TILE_ROWS


@native
def part_of(outputs: int, part: int, parts: int) -> tuple[int, int]:
    """The first panel of a part, and the one after its last."""
    panels = (outputs + LANES - 1) // LANES
    tiles = (panels + TILE_VECTORS - 1) // TILE_VECTORS
    return tiles * part // parts * TILE_VECTORS, min(panels, tiles * (part + 1) // parts * TILE_VECTORS)


@native
def multiply_panels(
    workspace: Floats, out: Rows, x: Rows, rows: int, weight: PackedWeight, first: int, end: int
) -> None:
    """Fill `out`, from its first column, with the outputs of panels `first` to `end`."""
    runs = longs_at(address(workspace, 0))
    panel_size = weight.inputs * LANES
    right = Runs(weight.panels, runs, 1, LANES, panel_size)
    # A few rows wait for memory, which serves one stream best. Many rows have time to fetch the next panels whole.
    streaming = rows <= TILE_ROWS
    panel = first
    while panel < end:
        count = 1 if streaming else min(TILE_VECTORS, end - panel)
        ahead = panel * panel_size + (_STREAM_AHEAD if streaming else count * panel_size)
        set_run(runs, 0, panel * panel_size, weight.inputs, address(weight.panels, ahead))
        target, bias = Rows(at(out.data, (panel - first) * LANES), out.stride), Rows(at(weight.bias, panel * LANES), 0)
        multiply(target, x, right, bias, rows, count)
        panel += count


@Routine
def _linear(
    task: int, workspace: Floats, out: Rows, x: Rows, weight: PackedWeight, rows: int, block_rows: int, parts: int
) -> None:
    block, part = divmod(task, parts)
    row = block * block_rows
    first, end = part_of(weight.outputs, part, parts)
    target = Rows(at(out.data, row * out.stride + first * LANES), out.stride)
    source = Rows(at(x.data, row * x.stride), x.stride)
    multiply_panels(workspace, target, source, min(block_rows, rows - row), weight, first, end)


def linear(tape: Tape, x: Tensor, weight: PackedWeight) -> Tensor:
    rows, inputs = x.shape
    if inputs != weight.inputs:
        raise ValueError(f"the matrix takes rows of {weight.inputs} inputs, not {inputs}")
    padded = weight.outputs + -weight.outputs % LANES
    out = tape.empty(rows, padded)
    if rows:
        block_rows = even_rows.py_func(rows, most_block_rows(inputs))
        parts = count_parts(tape.cores, min(rows, block_rows), inputs, padded)
        tape.add(_linear, -(-rows // block_rows) * parts, rows_of(out), rows_of(x), weight, rows, block_rows, parts)
    return out if padded == weight.outputs else out[:, : weight.outputs]


@Routine
def _linear_heads(
    task: int, workspace: Floats, out: Rows, x: Rows, stack: PackedWeight, rows: int, blocks: int
) -> None:
    """Works on copies: a head's rows lie so far apart that they evict each other, and leave no room for padding."""
    head, block = divmod(task, blocks)
    first, end, panels = rows * block // blocks, rows * (block + 1) // blocks, (stack.outputs + LANES - 1) // LANES
    results = Rows(at(workspace, LANES), (panels + 1) * LANES)
    inputs = Rows(at(results.data, (end - first) * results.stride), stack.inputs + LANES)
    for row in range(end - first):
        source = at(x.data, (first + row) * x.stride + head * stack.inputs)
        for index in range(stack.inputs):
            inputs.data[row * inputs.stride + index] = source[index]
    multiply_panels(workspace, results, inputs, end - first, matrix_of(stack, head), 0, panels)
    for row in range(end - first):
        target = at(out.data, (first + row) * out.stride + head * stack.outputs)
        for index in range(stack.outputs):
            target[index] = results.data[row * results.stride + index]


def linear_heads(tape: Tape, x: Tensor, stack: PackedWeight) -> Tensor:
    rows, heads, inputs = x.shape
    if stack.shape != (heads, stack.outputs, inputs):
        raise ValueError(f"a stack of shape {stack.shape} does not take {heads} heads of {inputs} inputs")
    out = tape.empty(rows, heads, stack.outputs)
    blocks = -(-rows // most_block_rows(inputs + stack.outputs))
    tape.add(_linear_heads, heads * blocks, rows_of(out), rows_of(x), stack, rows, blocks)
    return out


@Routine
def _embed(task: int, workspace: Floats, out: Rows, tokens: Ints, weight: PackedWeight, rows: int, each: int) -> None:
    for row in range(task * each, min(rows, (task + 1) * each)):
        # Nothing can be raised from here, so a token that does not exist must at least read no foreign memory.
        panel, lane = divmod(min(max(tokens[row], 0), weight.outputs - 1), LANES)
        source = at(weight.panels, panel * weight.inputs * LANES + lane)
        for index in range(weight.inputs):
            out.data[row * out.stride + index] = widen(source, index * LANES)


def embed(tape: Tape, tokens: Tensor, weight: PackedWeight) -> Tensor:
    rows = tokens.shape[0]
    out = tape.empty(rows, weight.inputs)
    tasks, each = split_work(rows, weight.inputs, 4096)
    tape.add(_embed, tasks, rows_of(out), tokens, weight, rows, each)
    return out


ROUTINES = (_linear, _embed)
