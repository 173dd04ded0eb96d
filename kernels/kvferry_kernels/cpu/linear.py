"""Packed matrices and what reads them. A panel holds 16 outputs for each input in turn, so it is read as one stream."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from kvferry_kernels.cpu.codes import fill_panels, pack_codes
from kvferry_kernels.cpu.compiler import Floats, Ints, Longs, Routine, Stored, native, native_unless_coded
from kvferry_kernels.cpu.intrinsics import LANES, address, at, longs_at, widen
from kvferry_kernels.cpu.memory import Arena
from kvferry_kernels.cpu.product import (
    RUN_WORDS,
    TILE_ROWS,
    TILE_VECTORS,
    WIDE_TILE_ROWS,
    Rows,
    Runs,
    expand,
    header_size,
    multiply,
    set_run,
)
from kvferry_kernels.cpu.tape import Tape, rows_of, split_work
from kvferry_kernels.matrices import Format, Matrix, Quantized

_BLOCK_BYTES = 256 << 10  # of input rows, which should stay in a core's second-level cache while panels pass by
_FEWEST_BLOCK_ROWS = 4 * TILE_ROWS
_TASK_PRODUCTS = 6 << 20  # about 0.15 ms
_MEMORY_BOUND_ROWS = 8  # With fewer rows than this, a panel takes as long as with this many.
_TASK_ELEMENTS = 4096
_STREAM_AHEAD = 1024  # elements
_EXPANDING_ROWS = 2 * TILE_ROWS  # More rows than this share a panel of codes that is decoded once, into the workspace,
_FEWEST_CODED_BLOCK_ROWS = 32 * TILE_ROWS  # which costs little once it serves this many.
_EXPANDED_PANELS = TILE_VECTORS if WIDE_TILE_ROWS == TILE_ROWS else 1
_MOST_CODED_COLUMNS = 80 << 10  # so that those panels fit the workspace


class Panels(NamedTuple):
    """A matrix as routines take it, or a stack of them with one more dimension in front of both tensors."""

    data: Stored  # [panels, rows, LANES], the last padded with zeros; a row is a column, unless it holds codes
    bias: Floats  # [panels * LANES]
    columns: int
    outputs: int
    panel_size: int  # in elements
    group_size: int  # likewise, of codes


@dataclass(frozen=True, slots=True)
class PackedWeight:
    panels: Panels
    shape: tuple[int, ...]
    format: Format | None = None
    order: Tensor | None = None


def pack(arena: Arena, dtype: torch.dtype, weight: Matrix, bias: Tensor | None) -> PackedWeight:
    *stack, outputs, inputs = shape = tuple(weight.shape)
    padded_bias = arena.zeros((*stack, outputs + -outputs % LANES), torch.float32)
    if bias is not None:
        padded_bias[..., :outputs] = bias.detach().to(dtype)
    if not isinstance(weight, Quantized):
        data = arena.zeros((*stack, -(-outputs // LANES), inputs, LANES), dtype)
        fill_panels(data.unsqueeze(-3), weight.detach().unsqueeze(-2))
        return PackedWeight(Panels(data, padded_bias, inputs, outputs, inputs * LANES, 0), shape)
    if weight.columns > _MOST_CODED_COLUMNS:
        raise ValueError(f"on a CPU a quantized matrix has at most {_MOST_CODED_COLUMNS} columns, not {weight.columns}")
    data, group_size = pack_codes(arena, weight)
    panels = Panels(data, padded_bias, weight.columns, outputs, data.shape[-2] * LANES, group_size)
    return PackedWeight(panels, shape, weight.format, None if weight.order is None else weight.order.contiguous())


def most_block_rows(inputs: int, format: Format | None = None) -> int:
    return max(_FEWEST_CODED_BLOCK_ROWS if format else _FEWEST_BLOCK_ROWS, _BLOCK_BYTES // (4 * inputs))


def count_parts(cores: int, rows: int, inputs: int, outputs: int) -> int:
    """Into how many tasks to cut the outputs of a block of rows: a multiple of `cores`, if there are tiles enough."""
    parts = -(-max(rows, _MEMORY_BOUND_ROWS) * inputs * outputs // _TASK_PRODUCTS)
    return min(parts + -parts % cores, -(-outputs // (LANES * TILE_VECTORS)))


@native
def matrix_of(stack: Panels, index: int) -> Panels:
    skipped = index * ((stack.outputs + LANES - 1) // LANES)
    data, bias = at(stack.data, skipped * stack.panel_size), at(stack.bias, skipped * LANES)
    return Panels(data, bias, stack.columns, stack.outputs, stack.panel_size, stack.group_size)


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
def _set_groups(runs: Longs, weight: Panels, ahead: int, panels: int) -> int:
    """Make a run of each group of a panel of codes, for reading that many panels side by side. Gives their number."""
    groups = 0
    for offset in range(0, weight.panel_size, weight.group_size):
        size = min(weight.group_size, weight.panel_size - offset) - header_size(weight.data)
        set_run(runs, groups, offset, size // LANES, ahead + offset * panels)
        groups += 1
    return groups


@native
def _after_runs(workspace: Floats, runs: int) -> Floats:
    return at(workspace, (2 * RUN_WORDS * runs + LANES - 1) // LANES * LANES)


def _multiply_codes(weight: Panels, workspace: Floats, out: Rows, x: Rows, rows: int, first: int, end: int) -> None:
    runs, size = longs_at(address(workspace, 0)), weight.columns * LANES
    expanding = rows > _EXPANDING_ROWS
    # One row of one panel would wait for its own sums, and not for memory.
    each = _EXPANDED_PANELS if expanding else TILE_VECTORS
    for panel in range(first, end, each):
        count, codes = min(each, end - panel), at(weight.data, panel * weight.panel_size)
        ahead = address(codes, count * weight.panel_size)
        groups = _set_groups(runs, weight, ahead, count)
        target, bias = Rows(at(out.data, (panel - first) * LANES), out.stride), Rows(at(weight.bias, panel * LANES), 0)
        if expanding:
            floats = _after_runs(workspace, groups)
            for nth in range(count):
                expand(at(floats, nth * size), at(codes, nth * weight.panel_size), runs, groups)
            set_run(runs, 0, 0, weight.columns, ahead)
            multiply(target, x, Runs(floats, runs, 1, LANES, size), bias, rows, count)
        else:
            multiply(target, x, Runs(codes, runs, groups, LANES, weight.panel_size), bias, rows, count)


@native_unless_coded(_multiply_codes)
def multiply_panels(weight: Panels, workspace: Floats, out: Rows, x: Rows, rows: int, first: int, end: int) -> None:
    """Fill `out`, from its first column, with the outputs of panels `first` to `end`. Takes all the workspace."""
    runs, panel_size = longs_at(address(workspace, 0)), weight.panel_size
    right = Runs(weight.data, runs, 1, LANES, panel_size)
    # A few rows wait for memory, which serves one stream best. Many rows have time to fetch the next panels whole.
    streaming = rows <= TILE_ROWS
    panel = first
    while panel < end:
        count = 1 if streaming else min(TILE_VECTORS, end - panel)
        ahead = panel * panel_size + (_STREAM_AHEAD if streaming else count * panel_size)
        set_run(runs, 0, panel * panel_size, weight.columns, address(weight.data, ahead))
        target, bias = Rows(at(out.data, (panel - first) * LANES), out.stride), Rows(at(weight.bias, panel * LANES), 0)
        multiply(target, x, right, bias, rows, count)
        panel += count


@Routine
def _linear(
    task: int, workspace: Floats, out: Rows, x: Rows, weight: Panels, rows: int, block_rows: int, parts: int
) -> None:
    block, part = divmod(task, parts)
    row = block * block_rows
    first, end = part_of(weight.outputs, part, parts)
    target = Rows(at(out.data, row * out.stride + first * LANES), out.stride)
    source = Rows(at(x.data, row * x.stride), x.stride)
    multiply_panels(weight, workspace, target, source, min(block_rows, rows - row), first, end)


@Routine
def _reorder(task: int, workspace: Floats, out: Rows, x: Rows, order: Ints, columns: int, rows: int, each: int) -> None:
    for row in range(task * each, min(rows, (task + 1) * each)):
        for column in range(columns):
            out.data[row * out.stride + column] = x.data[row * x.stride + order[column]]


def linear(tape: Tape, x: Tensor, weight: PackedWeight) -> Tensor:
    (rows, inputs), panels = x.shape, weight.panels
    if inputs != weight.shape[-1]:
        raise ValueError(f"the matrix takes rows of {weight.shape[-1]} inputs, not {inputs}")
    if weight.order is not None:
        given, x = x, tape.empty(rows, panels.columns)
        tasks, each = split_work(rows, panels.columns, _TASK_ELEMENTS)
        tape.add(_reorder, tasks, rows_of(x), rows_of(given), weight.order, panels.columns, rows, each)
    padded = panels.outputs + -panels.outputs % LANES
    out = tape.empty(rows, padded)
    if rows:
        block_rows = even_rows.py_func(rows, most_block_rows(inputs, weight.format))
        parts = count_parts(tape.cores, min(rows, block_rows), inputs, padded)
        tasks = -(-rows // block_rows) * parts
        tape.add(_linear, tasks, rows_of(out), rows_of(x), panels, rows, block_rows, parts, format=weight.format)
    return out if padded == panels.outputs else out[:, : panels.outputs]


@Routine
def _linear_heads(task: int, workspace: Floats, out: Rows, x: Rows, stack: Panels, rows: int, blocks: int) -> None:
    """Works on copies: a head's rows lie so far apart that they evict each other, and leave no room for padding."""
    head, block = divmod(task, blocks)
    first, end, panels = rows * block // blocks, rows * (block + 1) // blocks, (stack.outputs + LANES - 1) // LANES
    results = Rows(workspace, (panels + 1) * LANES)
    inputs = Rows(at(results.data, (end - first) * results.stride), stack.columns + LANES)
    for row in range(end - first):
        source = at(x.data, (first + row) * x.stride + head * stack.columns)
        for index in range(stack.columns):
            inputs.data[row * inputs.stride + index] = source[index]
    spare = at(inputs.data, ((end - first) * inputs.stride + LANES - 1) // LANES * LANES)
    multiply_panels(matrix_of(stack, head), spare, results, inputs, end - first, 0, panels)
    for row in range(end - first):
        target = at(out.data, (first + row) * out.stride + head * stack.outputs)
        for index in range(stack.outputs):
            target[index] = results.data[row * results.stride + index]


def linear_heads(tape: Tape, x: Tensor, stack: PackedWeight) -> Tensor:
    (rows, heads, inputs), outputs = x.shape, stack.panels.outputs
    if stack.shape != (heads, outputs, inputs) or stack.order is not None:
        raise ValueError(f"a stack of shape {stack.shape} does not take {heads} heads of {inputs} inputs")
    out = tape.empty(rows, heads, outputs)
    blocks = -(-rows // most_block_rows(inputs + outputs))
    tape.add(_linear_heads, heads * blocks, rows_of(out), rows_of(x), stack.panels, rows, blocks, format=stack.format)
    return out


def _expanded_panel(weight: Panels, workspace: Floats, panel: int) -> Floats:
    runs = longs_at(address(workspace, 0))
    groups = _set_groups(runs, weight, 0, 1)
    floats = _after_runs(workspace, groups)
    expand(floats, at(weight.data, panel * weight.panel_size), runs, groups)
    return floats


@native_unless_coded(_expanded_panel)
def _plain_panel(weight: Panels, workspace: Floats, panel: int) -> Stored:
    return at(weight.data, panel * weight.panel_size)


@Routine
def _embed(task: int, workspace: Floats, out: Rows, tokens: Ints, weight: Panels, rows: int, each: int) -> None:
    for row in range(task * each, min(rows, (task + 1) * each)):
        # Nothing can be raised from here, so a token that does not exist must at least read no foreign memory.
        panel, lane = divmod(min(max(tokens[row], 0), weight.outputs - 1), LANES)
        source = at(_plain_panel(weight, workspace, panel), lane)
        for index in range(weight.columns):
            out.data[row * out.stride + index] = widen(source, index * LANES)


def embed(tape: Tape, tokens: Tensor, weight: PackedWeight) -> Tensor:
    if weight.order is not None:
        raise ValueError("a matrix whose columns have an order serves only `linear`")
    rows, panels = tokens.shape[0], weight.panels
    out = tape.empty(rows, panels.columns)
    tasks, each = split_work(rows, panels.columns, _TASK_ELEMENTS)
    tape.add(_embed, tasks, rows_of(out), tokens, panels, rows, each, format=weight.format)
    return out


ROUTINES = (_linear, _embed)
