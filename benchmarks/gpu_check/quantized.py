"""Times the products with quantized weights beside the plain ones, and attention over an FP8 cache."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import torch

from benchmarks.gpu_check.bench import Bench
from benchmarks.gpu_check.kernels import SWIGLU, time_chunk, time_experts, time_single_rows
from kvferry_kernels.interface import Experts
from kvferry_kernels.matrices import Format, Quantized
from kvferry_kernels.reference import DenseWeight

_GROUPS: dict[Format, int] = {"int8": 32, "fp8": 128, "int4": 128, "fp4": 32}


def _random_matrix(bench: Bench, format: Format, *shape: int) -> Quantized:
    """Drawn on the card, since the host would take seconds."""
    (*outputs, inputs), group, place = shape, _GROUPS[format], bench.device.place
    width = inputs // 2 if format in ("int4", "fp4") else inputs
    codes = torch.randint(127, (*outputs, width), dtype=torch.uint8, device=place)  # 127 is FP8's NaN
    scales = torch.full((*outputs, -(-inputs // group)), 2.0**-12, device=place)
    if format == "fp4":
        return Quantized(format, codes, torch.full_like(scales, 120, dtype=torch.uint8), group)
    if format == "int4":
        return Quantized(format, codes, scales, group, torch.full_like(scales, 8, dtype=torch.uint8))
    return Quantized(format, codes.view(torch.int8 if format == "int8" else torch.float8_e4m3fn), scales, group)


def run(bench: Bench) -> None:
    for format in (None, *_GROUPS):
        _time_linear(bench, format)
    kernels, shape = bench.kernels(), bench.scale.mixture
    sizes = (2 * shape.intermediate, shape.hidden), (shape.hidden, shape.intermediate)
    gate_up, down = (kernels.pack(_random_matrix(bench, "fp4", shape.experts, *size)) for size in sizes)
    for rows in bench.scale.routed_rows:
        time_experts(bench, rows, Experts(gate_up, down, SWIGLU), "fp4 experts")
    for rows, context in bench.scale.single_rows:
        time_single_rows(bench, rows, context, torch.float8_e4m3fn)
    for start, rows in bench.scale.chunks:
        time_chunk(bench, start, rows, torch.float8_e4m3fn)


def _time_linear(bench: Bench, format: Format | None) -> None:
    """A layer's `down` matrix, whose few outputs make it the hardest to spread over the card."""
    kernels, shape, memory, arithmetic = bench.kernels(), bench.scale.shape, bench.memory, bench.arithmetic
    sizes = shape.hidden, shape.intermediate
    weight: DenseWeight = kernels.pack(_random_matrix(bench, format, *sizes) if format else bench.random(*sizes))
    read = weight.matrix.nbytes
    # As in a model, each launch reads another layer's weights, which the card's cache no longer holds.
    layers = [replace(weight, matrix=weight.matrix.clone()) for _ in range(-(-bench.scale.sweep_bytes // read))]
    for rows in bench.scale.routed_rows:
        x = bench.random(rows, shape.intermediate)
        seconds = bench.replayed_seconds([partial(kernels.linear, x, layer) for layer in layers])
        remark = f"{memory.compare(read, seconds)};{arithmetic.compare(2 * x.numel() * shape.hidden, seconds)}"
        bench.report(f"{format or 'plain'} product, {rows} rows", seconds, remark)
