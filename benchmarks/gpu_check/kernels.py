"""Times each kernel at the model's shapes, against the ceiling that bounds it."""

from __future__ import annotations

from functools import partial

import torch

from benchmarks.gpu_check.bench import Bench
from kvferry_kernels.interface import Attend, ClampedSwiglu, Experts, PagedKV, Router, SamplingRows
from kvferry_kernels.reference import DenseWeight
from tests.kernels.cases import make_batch
from tests.kernels.logit_cases import on_device, random_adjustments

PAGE = 16
SWIGLU = ClampedSwiglu(1.702, 7.0)
_SAMPLING = {  # temperature, top_k, top_p, min_p
    "greedy": (0.0, 0, 1.0, 0.0),
    "temperature": (1.0, 0, 1.0, 0.0),
    "top-p": (1.0, 0, 0.9, 0.0),
    "top-k, top-p and min-p": (1.0, 50, 0.9, 0.05),
}


def random_cache(bench: Bench, seats: int, length: int, dtype: torch.dtype | None = None) -> PagedKV:
    """One layer's cache, full of noise, with its pages in random order as after long use."""
    shape, pages = bench.scale.shape, -(-length // PAGE)
    keys, values = bench.random(2, seats * pages, shape.kv_heads * PAGE * shape.head_dim).to(dtype or bench.scale.dtype)
    table = torch.randperm(seats * pages).view(seats, pages).to(bench.device.place, torch.int32)
    return PagedKV(*bench.kernels().page_views(keys, values, shape.kv_heads, shape.head_dim), table)


def random_experts(bench: Bench) -> Experts[DenseWeight]:
    """One layer's, drawn on the card, since the host would take seconds."""
    shape = bench.scale.mixture

    def stack(outputs: int, inputs: int) -> DenseWeight:
        matrices = bench.random(shape.experts, outputs, inputs).mul_(inputs**-0.5)
        return DenseWeight(matrices, bench.random(shape.experts, outputs))

    return Experts(stack(2 * shape.intermediate, shape.hidden), stack(shape.hidden, shape.intermediate), SWIGLU)


def run(bench: Bench) -> None:
    for rows in bench.scale.rows:
        _time_rowwise(bench, rows)
    for rows, context in bench.scale.single_rows:
        time_single_rows(bench, rows, context, bench.scale.dtype)
    for start, rows in bench.scale.chunks:
        time_chunk(bench, start, rows, bench.scale.dtype)
    for rows in bench.scale.routed_rows:
        _time_routing(bench, rows)
        time_experts(bench, rows, random_experts(bench), "experts")
    for rows in bench.scale.sampled_rows:
        _time_sampling(bench, rows)
        _time_adjusting(bench, rows)
        _time_scoring(bench, rows)


def _time_rowwise(bench: Bench, rows: int) -> None:
    kernels, shape, memory = bench.kernels(), bench.scale.shape, bench.memory
    x, residual = bench.random(2, rows, shape.hidden)
    gate, up = bench.random(rows, 2 * shape.intermediate).chunk(2, 1)
    qkv = bench.random(rows, shape.heads + 2 * shape.kv_heads, shape.head_dim)
    q, k, v = qkv.split([shape.heads, shape.kv_heads, shape.kv_heads], 1)
    angles = bench.random(rows, shape.head_dim // 2, dtype=torch.float32)
    cos_sin, weight = torch.cat((angles.cos(), angles.sin()), 1), bench.random(shape.hidden, dtype=torch.float32)
    cache, batch = random_cache(bench, 1, rows), make_batch([], [(0, 0, rows)], kernels.device)
    for name, operation, moved in (
        ("RMSNorm with residual", partial(kernels.rms_norm, x, weight, 1e-5, residual), 4 * x.nbytes),
        ("RoPE and KV write", partial(kernels.rope_and_store, q, k, v, cos_sin, cache, batch), 2 * qkv.nbytes),
        ("gated activation", partial(kernels.gated, gate, up, "silu"), 3 * gate.nbytes),
    ):
        seconds = bench.replayed_seconds([operation])
        bench.report(f"{name}, {rows} rows", seconds, memory.compare(moved, seconds))


def _attention_name(dtype: torch.dtype) -> str:
    return "FP8 attention" if dtype == torch.float8_e4m3fn else "attention"


def time_single_rows(bench: Bench, rows: int, context: int, dtype: torch.dtype) -> None:
    kernels, shape, memory = bench.kernels(), bench.scale.shape, bench.memory
    read = rows * context * shape.token_bytes * dtype.itemsize // 2
    batch = make_batch([(seat, context - 1, 1) for seat in range(rows)], [], kernels.device)
    q, attend = bench.random(rows, shape.heads, shape.head_dim), Attend(shape.head_dim**-0.5)
    # As in a model, each launch reads another layer's pages, which the card's cache no longer holds.
    caches = [random_cache(bench, rows, context, dtype) for _ in range(-(-bench.scale.sweep_bytes // read))]
    seconds = bench.replayed_seconds([partial(kernels.attention, q, cache, batch, attend) for cache in caches])
    name = f"{_attention_name(dtype)}, {rows} single rows at {context} tokens"
    bench.report(name, seconds, memory.compare(read, seconds))


def time_chunk(bench: Bench, start: int, rows: int, dtype: torch.dtype) -> None:
    kernels, shape, arithmetic = bench.kernels(), bench.scale.shape, bench.arithmetic
    cache, batch = random_cache(bench, 1, start + rows, dtype), make_batch([], [(0, start, rows)], kernels.device)
    q, attend = bench.random(rows, shape.heads, shape.head_dim), Attend(shape.head_dim**-0.5)
    seconds = bench.replayed_seconds([partial(kernels.attention, q, cache, batch, attend)])
    remark = arithmetic.compare(shape.attention_flops(start, rows), seconds)
    bench.report(f"{_attention_name(dtype)}, a chunk of {rows} after {start} tokens", seconds, remark)


def _time_routing(bench: Bench, rows: int) -> None:
    shape = bench.scale.mixture
    route = partial(bench.kernels().route, bench.random(rows, shape.experts), Router(shape.top_k, "softmax"))
    bench.report(f"routing, {rows} rows", bench.replayed_seconds([route]))


def time_experts(bench: Bench, rows: int, experts: Experts[DenseWeight], name: str) -> None:
    """Against both ceilings: few rows are bound by reading the chosen experts, and many by arithmetic."""
    kernels, shape, memory, arithmetic = bench.kernels(), bench.scale.mixture, bench.memory, bench.arithmetic
    x, weights = bench.random(rows, shape.hidden), 3 * shape.hidden * shape.intermediate
    route = partial(kernels.route, router=Router(shape.top_k, "softmax"))
    logits = [bench.random(rows, shape.experts) for _ in range(bench.scale.launches)]
    routings = list(map(route, logits))  # each launch reads other experts, which the card's cache does not hold
    seconds = bench.replayed_seconds([partial(kernels.experts, x, experts, *routing) for routing in routings])
    expert_bytes = experts.gate_up.matrix[0].nbytes + experts.down.matrix[0].nbytes
    read = expert_bytes * sum(len(chosen.unique()) for chosen, _ in routings) / len(routings)
    remark = f"{memory.compare(read, seconds)};{arithmetic.compare(2 * weights * rows * shape.top_k, seconds)}"
    bench.report(f"{name}, {rows} rows", seconds, remark)


def _time_sampling(bench: Bench, rows: int) -> None:
    kernels, logits = bench.kernels(), bench.random(rows, bench.scale.shape.vocabulary) * 3
    seeds = torch.arange(rows, device=kernels.device)
    for name, (temperature, top_k, top_p, min_p) in _SAMPLING.items():
        full = partial(torch.full, (rows,), device=kernels.device)
        options = SamplingRows(
            full(temperature), full(top_k, dtype=torch.int32), full(top_p), seeds, seeds.int(), full(min_p)
        )
        seconds = bench.replayed_seconds([partial(kernels.sample, logits, options)])
        bench.report(f"sampling, {name}, {rows} rows", seconds)


def _time_adjusting(bench: Bench, rows: int) -> None:
    kernels, memory, vocabulary = bench.kernels(), bench.memory, bench.scale.shape.vocabulary
    logits = bench.random(rows, vocabulary)
    for entries in (0, vocabulary // 8):
        adjustments = on_device(random_adjustments(vocabulary, [entries] * rows, range(rows)), kernels.device)
        seconds = bench.replayed_seconds([partial(kernels.adjust, logits, adjustments)])
        remark = memory.compare(logits.nbytes + 4 * logits.numel(), seconds)
        bench.report(f"a mask and {entries} edits each, {rows} rows", seconds, remark)


def _time_scoring(bench: Bench, rows: int) -> None:
    kernels, memory, logits = bench.kernels(), bench.memory, bench.random(rows, bench.scale.shape.vocabulary) * 3
    tokens = torch.zeros(rows, dtype=torch.int32, device=kernels.device)
    for top in (0, 20):
        seconds = bench.replayed_seconds([partial(kernels.score, logits, tokens, top)])
        bench.report(f"logprobs with {top} alternatives, {rows} rows", seconds, memory.compare(logits.nbytes, seconds))
