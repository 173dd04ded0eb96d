"""The copy on a CPU: one compiled call for all layers, on the calling thread alone, so that a step keeps its cores."""

from __future__ import annotations

from typing import Any

import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.typing import NDArray

from kvferry_kernels.hicache.plan import Copy


@intrinsic
def _move(typing_context: Any, dst: Any, src: Any, size: Any) -> Any:
    """`memmove` between two integer addresses."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        dst, src = (builder.inttoptr(address, ir.IntType(8).as_pointer()) for address in arguments[:2])
        cgutils.raw_memmove(builder, dst, src, arguments[2], 1)

    return types.void(types.int64, types.int64, types.int64), generate


@njit("void(int64[:, ::1], int64[::1], int64[::1], int64)", nogil=True, cache=True)
def _copy_rows(
    buffers: NDArray[np.int64], dst_indices: NDArray[np.int64], src_indices: NDArray[np.int64], row_bytes: int
) -> None:
    # Rows outermost: a page-first slab is then read or written in address order.
    for row in range(len(dst_indices)):
        for buffer in range(len(buffers)):
            dst = buffers[buffer, 0] + buffers[buffer, 1] * dst_indices[row]
            src = buffers[buffer, 2] + buffers[buffer, 3] * src_indices[row]
            _move(dst, src, row_bytes)


def run(copy: Copy) -> None:
    buffers = np.empty((copy.layers, len(copy.parts), 4), np.int64)  # address and stride of destination, then source
    for part, (dst, src) in enumerate(copy.parts):
        buffers[:, part, 0], buffers[:, part, 1] = dst.addresses, dst.stride_bytes
        buffers[:, part, 2], buffers[:, part, 3] = src.addresses, src.stride_bytes
    _copy_rows(buffers.reshape(-1, 4), copy.dst_indices.long().numpy(), copy.src_indices.long().numpy(), copy.row_bytes)
