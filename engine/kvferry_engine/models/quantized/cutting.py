"""Cuts a rank's part out of a matrix. It never rounds a code, so the parts of any number of ranks are one model."""

from __future__ import annotations

import math
from dataclasses import replace

import torch
from torch import Tensor

from kvferry_kernels.matrices import GROUP_STEP, Matrix, Quantized, rearranged

Kept = range | Tensor | None  # which outputs; None is all of them


def picked(tensor: Tensor, kept: Kept, dim: int = -1) -> Tensor:
    if isinstance(kept, range):
        return tensor.narrow(dim, kept.start, len(kept))
    return tensor if kept is None else tensor.index_select(dim, kept.to(tensor.device))


def with_outputs(matrix: Matrix, kept: Kept) -> Matrix:
    return matrix if kept is None else rearranged(matrix, lambda rows: picked(rows, kept, -2))


def with_inputs(matrix: Matrix, kept: range) -> Matrix:
    """A cut inside a group makes the groups smaller. One that no size of group fits expands the part."""
    if not isinstance(matrix, Quantized):
        return picked(matrix, kept)
    if len(kept) == matrix.shape[-1]:
        return matrix
    if matrix.order is not None:
        return _scattered(matrix, matrix.order, kept)
    in_one = kept.start // matrix.group == (kept.stop - 1) // matrix.group
    group, in_byte = len(kept) if in_one else math.gcd(kept.start, matrix.group), _in_byte(matrix)
    if (group % GROUP_STEP and not in_one) or kept.start % in_byte or kept.stop % in_byte:
        return picked(matrix.dequantize(), kept)
    codes = matrix.codes[..., kept.start // in_byte : kept.stop // in_byte]
    return _regrouped(matrix, codes, torch.arange(kept.start, kept.stop, group) // matrix.group, group)


def _in_byte(matrix: Quantized) -> int:
    return matrix.columns // matrix.codes.shape[-1]


def _regrouped(matrix: Quantized, codes: Tensor, old_groups: Tensor, group: int) -> Quantized:
    zeros = None if matrix.zeros is None else picked(matrix.zeros, old_groups)
    return replace(matrix, codes=codes, scales=picked(matrix.scales, old_groups), zeros=zeros, group=group)


def _scattered(matrix: Quantized, order: Tensor, kept: range) -> Quantized:
    """With act-order, some of each group's columns are kept. Columns of zeros fill them up to whole smaller groups."""
    columns = ((order >= kept.start) & (order < kept.stop)).nonzero()[:, 0]
    counts = (columns // matrix.group).bincount()
    in_byte = _in_byte(matrix)

    def row_bytes(group: int) -> int:
        return int((-(-counts // group)).sum()) * (group // in_byte + matrix.scales.itemsize + 1)

    group = min(range(GROUP_STEP, matrix.group + 1, GROUP_STEP), key=row_bytes)
    old_groups = torch.repeat_interleave(-(-counts // group))
    padding = -counts % group
    places = torch.arange(len(columns)) + (padding.cumsum(0) - padding).repeat_interleave(counts)
    part = _regrouped(matrix, matrix.codes, old_groups, group)

    old = matrix.codes.view(torch.uint8)
    zeros = old.new_zeros(part.scales.shape) if part.zeros is None else part.zeros
    codes = zeros.repeat_interleave(group, -1)
    codes[:, places] = old[:, columns] if in_byte == 1 else old[:, columns // 2] >> (columns % 2 * 4).byte() & 15
    codes = codes.view(matrix.codes.dtype) if in_byte == 1 else codes[:, ::2] | codes[:, 1::2] << 4
    inputs = order.new_zeros(len(old_groups) * group)
    inputs[places] = order[columns] - kept.start
    return replace(part, codes=codes, order=inputs)
