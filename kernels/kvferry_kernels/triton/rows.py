"""Moves rows to where a table says: into the pages of `PagedRows`, or to chosen rows of a plain buffer."""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from kvferry_kernels.interface import Batch, PagedRows
from kvferry_kernels.triton import fp8
from kvferry_kernels.triton.elementwise import launch_over, tile_of


@triton.jit
def load_rows(
    rows: tl.tensor, block_stride: tl.tensor, block: tl.tensor, position: tl.tensor, readable: tl.tensor,
    SIZE: tl.constexpr, WIDTH: tl.constexpr, PAGE: tl.constexpr, DTYPE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`[positions, WIDTH]` from `PagedRows`, with zeros for whatever is not `readable`."""
    column = tl.arange(0, WIDTH)[None, :]
    offset = block.to(tl.int64) * block_stride + position % PAGE * SIZE
    return fp8.widened(tl.load(rows + offset[:, None] + column, readable[:, None] & (column < SIZE), 0.0), DTYPE)


def product_width(size: int) -> int:
    """`size`, padded to what `tl.dot` takes."""
    return max(16, int(triton.next_power_of_2(size)))


@triton.jit(do_not_specialize=["rows", "table_stride"], do_not_specialize_on_alignment=["positions", "seats", "table"])
def store_rows_kernel(
    x: tl.tensor, cache: tl.tensor, table: tl.tensor, positions: tl.tensor, seats: tl.tensor, x_stride: tl.tensor,
    block_stride: tl.tensor, table_stride: tl.tensor, rows: tl.tensor,
    SIZE: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr, PAGE: tl.constexpr,
) -> None:  # fmt: skip
    row, column, mask = tile_of(rows, SIZE, ROWS, WIDTH)
    seat, position = tl.load(seats + row, row < rows, -1), tl.load(positions + row, row < rows, 0)
    block = tl.load(table + seat * table_stride + position // PAGE, seat >= 0, 0).to(tl.int64)
    to = cache + block * block_stride + position % PAGE * SIZE + column
    fp8.store(to, tl.load(x + row * x_stride + column, mask), mask & (seat >= 0))


def store_rows(x: Tensor, cache: PagedRows, batch: Batch) -> None:
    launch_over(
        store_rows_kernel, x, fp8.for_storing(cache.rows), cache.table, batch.positions, batch.seats,
        x.stride(0), cache.rows.stride(0), cache.table.stride(0), PAGE=cache.rows.shape[1],
    )  # fmt: skip


@triton.jit(do_not_specialize=["rows"], do_not_specialize_on_alignment=["places"])
def put_rows_kernel(
    x: tl.tensor, out: tl.tensor, places: tl.tensor, x_stride: tl.tensor, out_stride: tl.tensor, rows: tl.tensor,
    SIZE: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    row, column, mask = tile_of(rows, SIZE, ROWS, WIDTH)
    place = tl.load(places + row, row < rows, -1).to(tl.int64)
    mask &= place >= 0
    tl.store(out + place * out_stride + column, tl.load(x + row * x_stride + column, mask), mask)


def put_rows(x: Tensor, out: Tensor, places: Tensor) -> None:
    launch_over(put_rows_kernel, x, out, places, x.stride(0), out.stride(0))
