"""Matrices on their way to `Kernels.pack`: plain tensors, or codes and scales in one of four formats.

Every published format is rewritten into one of these without rounding. Rearranging their outputs is exact too.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

Format = Literal["int8", "fp8", "int4", "fp4"]

GROUP_STEP = 16
FP4_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)


@dataclass(frozen=True, slots=True)
class Quantized:
    """An `[outputs, inputs]` matrix, or a stack of them. Each output has a scale for every `group` of its columns.

    | Format | Codes                            | Scales  | A weight is                           |
    | int8   | int8                             | float32 | code * scale                          |
    | fp8    | float8_e4m3fn, never NaN         | float32 | code * scale                          |
    | int4   | uint8, the even column low       | float32 | (code - zero) * scale                 |
    | fp4    | likewise                         | uint8   | FP4_VALUES[code] * 2 ** (scale - 127) |
    """

    format: Format
    codes: Tensor  # [..., outputs, columns], or half as many columns in 4 bits
    scales: Tensor  # [..., outputs, ceil(columns / group)]
    group: int  # a multiple of GROUP_STEP, or all the columns; the last group may be short
    zeros: Tensor | None = None  # uint8 like `scales`, in int4 alone
    # [columns] int32: the input that each column multiplies, if that is not its own. An input may be named twice, by
    # columns of zeros that fill a group. Only a matrix for `linear` has one.
    order: Tensor | None = None

    @property
    def columns(self) -> int:
        return self.codes.shape[-1] * (2 if self.format in ("int4", "fp4") else 1)

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.codes.shape[:-1], self.columns if self.order is None else int(self.order.max()) + 1)

    def map(self, change: Callable[[Tensor], Tensor]) -> Quantized:
        """Apply to codes, scales and zeros alike a change that leaves their last dimension alone."""
        zeros = None if self.zeros is None else change(self.zeros)
        return replace(self, codes=change(self.codes), scales=change(self.scales), zeros=zeros)

    def dequantize(self) -> Tensor:
        """The float32 weights."""

        def spread(per_group: Tensor) -> Tensor:
            return per_group.float().repeat_interleave(self.group, -1)[..., : self.columns]

        codes, scales = self.codes, spread(self.scales)
        if self.format in ("int4", "fp4"):
            codes = torch.stack((codes & 15, codes >> 4), -1).flatten(-2)
        if self.format == "fp4":
            codes, scales = scales.new_tensor(FP4_VALUES)[codes.int()], torch.exp2(scales - 127)
        weights = (codes.float() if self.zeros is None else codes - spread(self.zeros)) * scales
        return weights if self.order is None else weights.new_zeros(self.shape).index_add_(-1, self.order, weights)


Matrix = Tensor | Quantized


def dense(matrix: Matrix) -> Tensor:
    return matrix.dequantize() if isinstance(matrix, Quantized) else matrix


def rearranged(matrix: Matrix, change: Callable[[Tensor], Tensor]) -> Matrix:
    """Pick, reorder or regroup outputs by a `change` that leaves the last dimension alone."""
    return matrix.map(change) if isinstance(matrix, Quantized) else change(matrix)


def joinable(matrices: Sequence[Matrix]) -> bool:
    first = matrices[0]
    if not isinstance(first, Quantized):
        return not any(isinstance(matrix, Quantized) for matrix in matrices)
    return all(
        isinstance(matrix, Quantized)
        and (matrix.format, matrix.group, matrix.order is None) == (first.format, first.group, first.order is None)
        and (first.order is None or matrix.order is None or torch.equal(matrix.order, first.order))
        for matrix in matrices
    )
