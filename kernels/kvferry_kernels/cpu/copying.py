"""Copies rows between buffers of any type, on the calling thread alone and without the GIL."""

from __future__ import annotations

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from torch import Tensor

from kvferry_kernels.cpu.compiler import Floats, Longs, Routine
from kvferry_kernels.cpu.intrinsics import instruction


@instruction(types.none, types.int64, types.int64, types.int64)
def _move(builder: Any, element: Any, dst: Any, src: Any, size: Any) -> None:
    """`memmove` between two integer addresses."""
    dst, src = (builder.inttoptr(address, ir.IntType(8).as_pointer()) for address in (dst, src))
    cgutils.raw_memmove(builder, dst, src, size, 1)


@Routine
def _copy_rows(rows: int, workspace: Floats, buffers: Longs, count: int, dsts: Longs, srcs: Longs, size: int) -> None:
    # Rows outermost: a page-first slab is then read or written in address order.
    for row in range(rows):
        for at in range(0, 4 * count, 4):
            _move(buffers[at] + buffers[at + 1] * dsts[row], buffers[at + 2] + buffers[at + 3] * srcs[row], size)


def copy_rows(buffers: Tensor, dst_indices: Tensor, src_indices: Tensor, row_bytes: int) -> None:
    """`buffers` is contiguous int64 `[count, 4]`: the address and stride of a destination, then of its source."""
    dsts, srcs = (indices.long().contiguous() for indices in (dst_indices, src_indices))
    packed = _copy_rows.arguments.pack(buffers.data_ptr(), len(buffers), dsts.data_ptr(), srcs.data_ptr(), row_bytes)
    _copy_rows.entry()(packed, len(dsts), None)
