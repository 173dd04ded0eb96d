"""Joins matrices as they are read or made, so that only one part is alive beside the whole. It never rounds a code."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import replace

import torch

from kvferry_kernels.matrices import Matrix, Quantized, dense, joinable, rearranged


def gathered(parts: Iterable[Matrix], outputs: int) -> Matrix:
    """One matrix with the `outputs` that the parts have between them, in the smallest form that holds them all."""
    whole, start = None, 0
    for part in parts:
        size = len(part.codes if isinstance(part, Quantized) else part)
        if size == outputs:
            return part
        if whole is None:
            whole = rearranged(part, lambda rows: rows.new_empty((outputs, rows.shape[1])))
        whole, alike = _alike(whole, part)
        if isinstance(whole, Quantized):
            for name in ("codes", "scales") if whole.zeros is None else ("codes", "scales", "zeros"):
                getattr(whole, name)[start : start + size] = getattr(alike, name)
        else:
            whole[start : start + size] = dense(alike)
        start += size
    assert whole is not None
    return whole


def _alike(first: Matrix, second: Matrix) -> tuple[Matrix, Matrix]:
    if isinstance(first, Quantized) and isinstance(second, Quantized):
        if joinable((first, second)):
            return first, second
        # A group of all the columns can be cut anywhere.
        group = math.gcd(*(part.group for part in (first, second) if part.group < part.columns)) or first.columns
        finer = [_regrouped(part, group) for part in (first, second)]
        if {first.format, second.format} == {"int4", "int8"}:
            finer = [_in_bytes(part) for part in finer]
        if joinable(finer):
            return finer[0], finer[1]
    first, second = dense(first), dense(second)
    return first.to(torch.promote_types(first.dtype, second.dtype)), second


def _regrouped(matrix: Quantized, group: int) -> Quantized:
    old = torch.arange(0, matrix.columns, group) // matrix.group
    zeros = None if matrix.zeros is None else matrix.zeros[:, old]
    return replace(matrix, scales=matrix.scales[:, old], zeros=zeros, group=group)


def _in_bytes(matrix: Quantized) -> Quantized:
    if matrix.zeros is None:
        return matrix
    codes = torch.stack((matrix.codes & 15, matrix.codes >> 4), -1).flatten(-2)
    codes -= matrix.zeros.repeat_interleave(matrix.group, -1)[:, : matrix.columns]
    return replace(matrix, format="int8", codes=codes.view(torch.int8), zeros=None)
