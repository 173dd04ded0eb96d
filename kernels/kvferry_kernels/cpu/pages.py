"""The layout of a page, and rotating queries and keys on their way to it.

A head's keys are `[head_dim, page_size]` and its values `[page_size, head_dim]`, so that each is the right-hand side of
a matrix product as it lies. So are the rows that are scanned, which are `[size, page_size]`. Other rows are picked one
by one, so each is contiguous.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from numpy import float32
from torch import Tensor

from kvferry_kernels.cpu.compiler import Floats, Ints, Routine, Stored, native
from kvferry_kernels.cpu.intrinsics import LANES, at, narrow
from kvferry_kernels.cpu.product import Rows
from kvferry_kernels.cpu.tape import Tape, rows_of, split_work
from kvferry_kernels.interface import Batch, PagedKV, PagedRows, Rope

LAYOUT = "keys-transposed"
_TASK_ELEMENTS = 8192
_TASK_ANGLES = 512


class Pages(NamedTuple):
    """A `PagedKV` as routines take it."""

    keys: Stored
    key_stride: int
    values: Stored
    value_stride: int
    table: Ints
    table_stride: int
    kv_heads: int
    page_size: int
    head_dim: int


class RowPages(NamedTuple):
    """A `PagedRows` as routines take it."""

    data: Stored
    block_stride: int
    token_stride: int
    element_stride: int
    table: Ints
    table_stride: int
    page_size: int
    size: int


def _check_page_size(page_size: int) -> None:
    if page_size % LANES:
        raise ValueError(f"on a CPU the page size must be a multiple of {LANES}, not {page_size}")


def page_views(keys: Tensor, values: Tensor, kv_heads: int, head_dim: int) -> tuple[Tensor, Tensor]:
    keys, values = keys.unflatten(1, (kv_heads, head_dim, -1)), values.unflatten(1, (kv_heads, -1, head_dim))
    _check_page_size(values.shape[2])
    return keys.transpose(2, 3), values


def pages_of(cache: PagedKV) -> Pages:
    _, kv_heads, page_size, head_dim = cache.keys.shape
    key_strides, value_strides = cache.keys.stride(), cache.values.stride()
    if key_strides[2:] != (1, page_size) or value_strides[2:] != (head_dim, 1):
        raise ValueError("the keys and values of a cache must come from page_views")
    keys, values, table = cache.keys, cache.values, cache.table
    return Pages(keys, key_strides[0], values, value_strides[0], table, table.stride(0), kv_heads, page_size, head_dim)


def scanned_view(buffer: Tensor, size: int) -> Tensor:
    _check_page_size(buffer.shape[1] // size)
    return buffer.unflatten(1, (size, -1)).mT


def row_pages_of(cache: PagedRows) -> RowPages:
    (_, page_size, size), (block, token, element) = cache.rows.shape, cache.rows.stride()
    return RowPages(cache.rows, block, token, element, cache.table, cache.table.stride(0), page_size, size)


@native
def row_at(pages: RowPages, seat: int, position: int) -> Stored:
    page, token = divmod(position, pages.page_size)
    block = pages.table[seat * pages.table_stride + page]
    return at(pages.data, block * pages.block_stride + token * pages.token_stride)


@Routine
def _rotation(
    task: int,
    workspace: Floats,
    out: Floats,
    positions: Ints,
    frequencies: Floats,
    magnitude: float,
    growth: float,
    period: int,
    half: int,
    rows: int,
    each: int,
) -> None:
    for row in range(task * each, min(rows, (task + 1) * each)):
        scale = magnitude * (1 + growth * math.log(1 + (positions[row] + 1) // period))
        for index in range(half):
            angle = float32(positions[row]) * frequencies[index]  # The C library reduces even a huge one exactly.
            out[2 * row * half + index] = math.cos(angle) * scale
            out[(2 * row + 1) * half + index] = math.sin(angle) * scale


def rotation(tape: Tape, positions: Tensor, rope: Rope) -> Tensor:
    rows, half = positions.shape[0], rope.frequencies.shape[0]
    out = tape.empty(rows, 2 * half)
    tasks, each = split_work(rows, half, _TASK_ANGLES)
    scaling = rope.magnitude, rope.growth, rope.period
    tape.add(_rotation, tasks, out, positions, rope.frequencies, *scaling, half, rows, each)
    return out


@native
def _rotate(out: Floats, x: Floats, cos_sin: Floats, half: int) -> None:
    for index in range(half):
        out[index] = x[index] * cos_sin[index] - x[half + index] * cos_sin[half + index]
    for index in range(half):
        out[half + index] = x[half + index] * cos_sin[index] + x[index] * cos_sin[half + index]


@native
def _rotate_heads(rotated: Floats, x: Floats, cos_sin: Floats, heads: int, head_dim: int, turned: int) -> None:
    for head in range(heads):
        _rotate(rotated, at(x, head * head_dim), cos_sin, turned // 2)
        for index in range(turned):
            x[head * head_dim + index] = rotated[index]


@Routine
def _rotate_rows(
    task: int, workspace: Floats, q: Rows, cos_sin: Rows, heads: int, head_dim: int, turned: int, rows: int, each: int
) -> None:
    for row in range(task * each, min(rows, (task + 1) * each)):
        angles = at(cos_sin.data, row * cos_sin.stride)
        _rotate_heads(workspace, at(q.data, row * q.stride), angles, heads, head_dim, turned)


def rotate(tape: Tape, q: Tensor, cos_sin: Tensor) -> None:
    (rows, heads, head_dim), turned = q.shape, cos_sin.shape[1]
    if cos_sin.shape[0] != rows or turned > head_dim:
        raise ValueError(f"a rotation of shape {tuple(cos_sin.shape)} does not fit {rows} rows of heads of {head_dim}")
    tasks, each = split_work(rows, heads * head_dim, _TASK_ELEMENTS)
    tape.add(_rotate_rows, tasks, rows_of(q), rows_of(cos_sin), heads, head_dim, turned, rows, each)


@Routine
def _rope_and_store(
    task: int,
    rotated: Floats,
    q: Rows,
    k: Rows,
    v: Rows,
    cos_sin: Rows,
    pages: Pages,
    positions: Ints,
    seats: Ints,
    heads: int,
    rows: int,
    each: int,
) -> None:
    head_dim, page_size = pages.head_dim, pages.page_size
    for row in range(task * each, min(rows, (task + 1) * each)):
        angles = at(cos_sin.data, row * cos_sin.stride)
        _rotate_heads(rotated, at(q.data, row * q.stride), angles, heads, head_dim, head_dim)
        if seats[row] < 0:
            continue
        page, token = divmod(positions[row], page_size)
        block = pages.table[seats[row] * pages.table_stride + page]
        for head in range(pages.kv_heads):
            _rotate(rotated, at(k.data, row * k.stride + head * head_dim), angles, head_dim // 2)
            key = at(pages.keys, block * pages.key_stride + head * head_dim * page_size + token)
            for index in range(head_dim):
                narrow(key, index * page_size, rotated[index])
            value = at(pages.values, block * pages.value_stride + (head * page_size + token) * head_dim)
            for index in range(head_dim):
                narrow(value, index, v.data[row * v.stride + head * head_dim + index])


def rope_and_store(tape: Tape, q: Tensor, k: Tensor, v: Tensor, cos_sin: Tensor, cache: PagedKV, batch: Batch) -> None:
    rows, heads, head_dim = q.shape
    pages = pages_of(cache)
    stored = (rows, pages.kv_heads, head_dim)
    if not k.shape == v.shape == stored or cos_sin.shape != (rows, head_dim) or head_dim != pages.head_dim:
        raise ValueError(f"q, k, v and cos_sin must fit a cache of {pages.kv_heads} heads of size {pages.head_dim}")
    tasks, each = split_work(rows, heads * head_dim, _TASK_ELEMENTS)
    inputs = rows_of(q), rows_of(k), rows_of(v), rows_of(cos_sin)
    tape.add(_rope_and_store, tasks, *inputs, pages, batch.positions, batch.seats, heads, rows, each)


@Routine
def _store_rows(
    task: int, workspace: Floats, x: Rows, pages: RowPages, positions: Ints, seats: Ints, rows: int, each: int
) -> None:
    for row in range(task * each, min(rows, (task + 1) * each)):
        if seats[row] >= 0:
            target = row_at(pages, seats[row], positions[row])
            for index in range(pages.size):
                narrow(target, index * pages.element_stride, x.data[row * x.stride + index])


def store_rows(tape: Tape, x: Tensor, cache: PagedRows, batch: Batch) -> None:
    (rows, size), pages = x.shape, row_pages_of(cache)
    if size != pages.size:
        raise ValueError(f"the cache takes rows of {pages.size}, not {size}")
    tasks, each = split_work(rows, size, _TASK_ELEMENTS)
    tape.add(_store_rows, tasks, rows_of(x), pages, batch.positions, batch.seats, rows, each)


ROUTINES = (_rotation, _rotate_rows, _rope_and_store)
