"""The dense products that `functional.linear` cannot make without copying an operand or rounding the result."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvferry_kernels.reference import DenseWeight

_ROWS, _OUTPUTS = 64, 16  # there are few outputs, so narrow tiles spread the weights over more processors


@triton.jit(do_not_specialize=["rows"])
def wide_linear_kernel(
    out: tl.tensor, x: tl.tensor, matrix: tl.tensor, bias: tl.tensor, x_stride: tl.tensor, rows: tl.tensor,
    HEIGHT: tl.constexpr, DEPTH: tl.constexpr, ROWS: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr,
) -> None:  # fmt: skip
    output = (tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS))[None, :]
    row = (tl.program_id(1) * ROWS + tl.arange(0, ROWS))[:, None].to(tl.int64)
    total = tl.zeros([ROWS, OUTPUTS], tl.float32)
    for done in range(0, DEPTH, INPUTS):
        depth = done + tl.arange(0, INPUTS)
        given = tl.load(x + row * x_stride + depth[None, :], (row < rows) & (depth < DEPTH)[None, :], 0.0)
        weights = tl.load(matrix + output * DEPTH + depth[:, None], (output < HEIGHT) & (depth < DEPTH)[:, None], 0.0)
        total = tl.dot(given, weights, total, input_precision="ieee")
    if bias is not None:
        total += tl.load(bias + output, output < HEIGHT, 0.0).to(tl.float32)
    tl.store(out + row * HEIGHT + output, total, (row < rows) & (output < HEIGHT))


def wide_linear(x: Tensor, weight: DenseWeight) -> Tensor:
    """The order of each sum is fixed, so a row's scores do not depend on the size of its batch."""
    rows, (height, depth) = len(x), weight.matrix.shape
    out = x.new_empty((rows, height), dtype=torch.float32)
    wide_linear_kernel[(triton.cdiv(height, _OUTPUTS), triton.cdiv(rows, _ROWS))](
        out, x, weight.matrix, weight.bias, x.stride(0), rows,
        HEIGHT=height, DEPTH=depth, ROWS=_ROWS, OUTPUTS=_OUTPUTS, INPUTS=32 if x.dtype == torch.float32 else 128,
    )  # fmt: skip
    return out


def linear_heads(x: Tensor, weight: DenseWeight) -> Tensor:
    out = x.new_empty((len(x), *weight.matrix.shape[:2]))
    torch.bmm(x.transpose(0, 1), weight.matrix.mT, out=out.transpose(0, 1))  # BLAS takes these strides as they are
    return out
