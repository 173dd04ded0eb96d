"""Quantized matrices as the product reads them: how a panel of codes is laid out, and how it is decoded in registers.

A panel is rows of 16 bytes, one for each output, so it is still read as one stream. Each group is a run that opens with
its scales and zeros, and a row of 4-bit codes holds two columns. Decoding gives the same float32 weights whether they
are used at once or kept for many rows. They are those of `Quantized.dequantize`, except that int4 saves an instruction
by rounding `zero * scale` to float32 first, which is exact for the 16-bit scales of published checkpoints.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from llvmlite import ir
from torch import Tensor

from kvferry_kernels.cpu.compiler import CODE_TYPES
from kvferry_kernels.cpu.intrinsics import F32, FP8_FACTOR, I32, I64, LANES, VECTOR, call, load, small_float
from kvferry_kernels.cpu.memory import Arena
from kvferry_kernels.matrices import Format, Quantized

_FORMATS = {element: format for format, element in CODE_TYPES.items()}
_HEADER_ROWS = {"int8": 4, "fp8": 4, "int4": 5, "fp4": 1}
_BYTES, _WORDS = ir.VectorType(ir.IntType(8), LANES), ir.VectorType(I32, LANES)
_FP4_EXPONENT = 14  # `small_float` gives an FP4 code's value divided by 2 to this power


def _columns_per_row(format: Format) -> int:
    return 2 if format in ("int4", "fp4") else 1


def row_shape(element: Any) -> tuple[int, int]:
    """The rows that open a run of `element`, and the columns in each row after those."""
    format = _FORMATS.get(element)
    return (_HEADER_ROWS[format], _columns_per_row(format)) if format else (0, 1)


def fill_panels(panels: Tensor, source: Tensor) -> None:
    """Copy `[..., outputs, a, b]` to `[..., panels, a, b, LANES]`."""
    whole, rest = divmod(source.shape[-3], LANES)
    panels[..., :whole, :, :, :] = source[..., : whole * LANES, :, :].unflatten(-3, (whole, LANES)).movedim(-3, -1)
    if rest:
        panels[..., whole, :, :, :rest] = source[..., whole * LANES :, :, :].movedim(-3, -1)


def pack_codes(arena: Arena, matrix: Quantized) -> tuple[Tensor, int]:
    """The bytes, `[..., panels, rows, LANES]`, and how many a whole group of one panel takes."""
    codes, header = matrix.codes.view(torch.uint8), _HEADER_ROWS[matrix.format]
    *stack, outputs, code_rows = codes.shape
    each = matrix.group // _columns_per_row(matrix.format)
    whole, rest = divmod(code_rows, each)
    groups = whole + bool(rest)
    if matrix.scales.shape != (*stack, outputs, groups):
        raise ValueError(f"{outputs} outputs in {groups} groups cannot have scales of {tuple(matrix.scales.shape)}")
    panels = arena.zeros((*stack, -(-outputs // LANES), groups * header + code_rows, LANES), torch.uint8)
    for first, count, rows in ((0, whole, each), (whole, groups - whole, rest)):
        if not count:
            continue
        runs = panels.narrow(-2, first * (header + each), count * (header + rows)).unflatten(-2, (count, -1))
        fill_panels(runs[..., header:, :], codes.narrow(-1, first * each, count * rows).unflatten(-1, (count, rows)))
        scales = runs[..., :1, :] if matrix.format == "fp4" else runs.flatten(-2)[..., None, :64].view(torch.float32)
        fill_panels(scales, matrix.scales[..., first : first + count, None])
        if matrix.zeros is not None:
            fill_panels(runs[..., header - 1 : header, :], matrix.zeros[..., first : first + count, None])
    return panels, (header + each) * LANES


def decoder(builder: Any, element: Any, run: Any) -> Callable[[Any, int], Any]:
    """Read the scales that open a run. The result gives the weights of the nth column of the row at an offset."""
    format = _FORMATS[element]
    codes = builder.gep(run, [I64(_HEADER_ROWS[format] * LANES)])
    if format == "fp4":
        exponents = builder.add(builder.zext(load(builder, run, _BYTES), _WORDS), _WORDS(_FP4_EXPONENT))
        scales = builder.bitcast(builder.shl(exponents, _WORDS(23)), VECTOR)
    else:
        scales = load(builder, run, VECTOR)
    if format == "fp8":
        scales = builder.fmul(scales, VECTOR([F32(FP8_FACTOR)] * LANES))
    if format == "int4":
        zeros = builder.uitofp(load(builder, builder.gep(codes, [I64(-LANES)]), _BYTES), VECTOR)
        lowest = builder.fneg(builder.fmul(zeros, scales))

    def decode(offset: Any, nth: int) -> Any:
        row = load(builder, builder.gep(codes, [offset]), _BYTES)
        if format == "int8":
            values = builder.sitofp(row, VECTOR)
        elif format == "int4":
            words = builder.zext(row, _WORDS)
            words = builder.lshr(words, _WORDS(4)) if nth else builder.and_(words, _WORDS(15))
            return call(builder, "llvm.fmuladd.v16f32", VECTOR, builder.sitofp(words, VECTOR), scales, lowest)
        else:
            values = small_float(builder, row, 4, 3) if format == "fp8" else small_float(builder, row, 2, 1, nth)
        return builder.fmul(values, scales)

    return decode
