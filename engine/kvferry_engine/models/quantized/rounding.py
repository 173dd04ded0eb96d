"""Makes quantized matrices: by rounding plain ones, or at random. Every worker gets the same codes."""

from __future__ import annotations

from functools import cache

import torch
from torch import Tensor
from torch.nn.functional import pad

from kvferry_engine.models.checkpoint import DummyCheckpoint, cut_from
from kvferry_engine.models.quantized.joining import gathered
from kvferry_engine.models.quantized.schemes import Kind
from kvferry_kernels.matrices import Format, Matrix, Quantized, rearranged

_SLICE_WEIGHTS = 2**18  # as float32, a slice and its temporaries stay in the processor's cache
_LEAST_SCALE = 2.0**-100  # for a group of zeros
_REFITS = 2


def quantized(weight: Tensor, kind: Kind) -> Matrix:
    """Round a matrix or a stack, a few rows at a time."""
    *outer, inputs = weight.shape
    kind = _fitting(kind, inputs)
    matrices = weight if weight.dim() == 3 else (weight,)
    slices = (rows for matrix in matrices for rows in matrix.split(max(_SLICE_WEIGHTS // inputs, 1)))
    rounding = _in_nibbles if kind.format == "int4" else _in_bytes
    whole = gathered((rounding(rows.float().contiguous(), kind) for rows in slices), weight.numel() // inputs)
    return rearranged(whole, lambda rows: rows.unflatten(0, outer))


def _fitting(kind: Kind, inputs: int) -> Kind:
    return Kind("int8") if kind.format in ("int4", "fp4") and inputs % 2 else kind


def _grouped(rows: Tensor, kind: Kind) -> Tensor:
    group = min(kind.group or rows.shape[1], rows.shape[1])
    return pad(rows, (0, -rows.shape[1] % group)).unflatten(1, (-1, group))


def _in_bytes(rows: Tensor, kind: Kind) -> Quantized:
    groups = _grouped(rows, kind)
    scales = (groups.abs().amax(2, keepdim=True) / (448 if kind.format == "fp8" else 127)).clamp_(min=_LEAST_SCALE)
    steps = (groups / scales).flatten(1)[:, : rows.shape[1]]
    codes = steps.to(torch.float8_e4m3fn) if kind.format == "fp8" else steps.round_().char()
    return Quantized(kind.format, codes, scales[..., 0], groups.shape[2])


def _in_nibbles(rows: Tensor, kind: Kind) -> Quantized:
    """From each group's range, take in turn the best codes for the scale and the best scale for the codes."""
    groups = _grouped(rows, kind)
    low, high = groups.amin(2, keepdim=True).clamp_(max=0), groups.amax(2, keepdim=True).clamp_(min=0)
    scales = ((high - low) / 15).clamp_(min=_LEAST_SCALE)
    zeros = (-low / scales).round_()
    for _ in range(_REFITS):
        steps = (groups / scales).round_().clamp_(-zeros, 15 - zeros)
        fit = (groups * steps).sum(2, keepdim=True) / steps.square().sum(2, keepdim=True).clamp_(min=1)
        scales = fit.clamp_(min=_LEAST_SCALE)
    codes = steps.add_(zeros).byte().flatten(1)[:, : rows.shape[1]]
    return Quantized("int4", codes[:, ::2] | codes[:, 1::2] << 4, scales[..., 0], groups.shape[2], zeros[..., 0].byte())


def random_matrix(name: str, shape: tuple[int, ...], kind: Kind) -> Quantized:
    """Weights of about the size of `DummyCheckpoint`'s, which never exist as floats."""
    *outer, inputs = shape
    kind = _fitting(kind, inputs)
    (noise, scale), group = _random_codes(kind.format), min(kind.group or inputs, inputs)
    codes = cut_from(noise, name, (*outer, inputs // 2 if kind.format in ("int4", "fp4") else inputs))
    scales = torch.full((*outer, -(-inputs // group)), scale, dtype=torch.uint8 if kind.format == "fp4" else None)
    zeros = torch.full_like(scales, 8, dtype=torch.uint8) if kind.format == "int4" else None
    return Quantized(kind.format, codes, scales, group, zeros)


@cache
def _random_codes(format: Format) -> tuple[Tensor, float]:
    noise = DummyCheckpoint().noise
    if format in ("int8", "fp8"):
        row = _in_bytes(noise.float()[None], Kind(format))
        return row.codes[0], row.scales.item()
    lowest = 1 if format == "int4" else 0  # as many codes above the zero as below it
    low, high = torch.randint(lowest, 16, (2, len(noise)), generator=torch.Generator().manual_seed(0)).byte()
    return low | high << 4, 2**-8 if format == "int4" else 127 - 7
