"""Times one layer of DeepSeek's attention as the context grows, and the routing and capturing around it."""

from __future__ import annotations

from functools import partial

import torch

from benchmarks.gpu_check.bench import Bench
from benchmarks.gpu_check.kernels import PAGE
from kvferry_kernels.interface import Batch, Grouping, Latents, PagedRows, Router
from kvferry_kernels.reference import DenseWeight
from tests.kernels.comparing import make_batch


def run(bench: Bench) -> None:
    scale, place = bench.scale.latent, bench.device.place
    for rows in scale.single_rows:
        for context in scale.contexts:
            batch = make_batch([(seat, context - 1, 1) for seat in range(rows)], [], place)
            _time_attention(bench, batch, rows, context, f"{rows} rows at {context} tokens")
    for context in scale.contexts:
        batch = make_batch([], [(0, context - scale.chunk, scale.chunk)], place)
        _time_attention(bench, batch, 1, context, f"a chunk of {scale.chunk} up to {context} tokens")
    for rows in (*scale.single_rows, scale.chunk):
        _time_projections(bench, rows)
        _time_choices(bench, rows)


def _random_layer(bench: Bench, seats: int, context: int) -> tuple[Latents, PagedRows]:
    """Latents and index keys. The table is as wide as the model's, which should cost nothing."""
    scale, pages = bench.scale.latent, -(-context // PAGE)
    table = torch.zeros(seats, scale.longest // PAGE, dtype=torch.int32, device=bench.device.place)
    table[:, :pages] = torch.randperm(seats * pages).view(seats, pages)
    latent, rotary, keys = (
        PagedRows(bench.random(seats * pages, PAGE, size), table)
        for size in (scale.latent, scale.rotary, scale.index_size)
    )
    return Latents(latent, rotary), keys


def _time_attention(bench: Bench, batch: Batch, seats: int, context: int, name: str) -> None:
    """Sparse attention should take as long at every context. Dense attention and the indexer grow with it."""
    kernels, scale, arithmetic, rows = bench.kernels(), bench.scale.latent, bench.arithmetic, len(batch.seats)
    layer_bytes = 2 * seats * context * (scale.latent + scale.rotary)
    # As in a model, each launch reads another layer's pages.
    layers = [_random_layer(bench, seats, context) for _ in range(-(-bench.scale.sweep_bytes // layer_bytes))]
    q, q_rotary = (bench.random(rows, scale.heads, size) for size in (scale.latent, scale.rotary))
    index_q = bench.random(rows, scale.index_heads, scale.index_size)
    head_weights = bench.random(rows, scale.index_heads, dtype=torch.float32)

    selects = [partial(kernels.select, index_q, head_weights, keys, batch, scale.top_k) for _, keys in layers]
    dense = [partial(kernels.latent_attention, q, q_rotary, cache, batch, 0.05) for cache, _ in layers]
    sparse = [partial(attend, select()) for attend, select in zip(dense, selects, strict=True)]
    seen, key_flops = batch.positions + 1, 2 * scale.heads * (2 * scale.latent + scale.rotary)
    for kind, operations, flops in (
        ("indexer", selects, 2 * scale.index_heads * scale.index_size * int(seen[seen > scale.top_k].sum())),
        ("sparse attention", sparse, key_flops * int(seen.clamp(max=scale.top_k).sum())),
        ("dense attention", dense, key_flops * int(seen.sum())),
    ):
        seconds = bench.replayed_seconds(operations)
        bench.report(f"{kind}, {name}", seconds, arithmetic.compare(flops, seconds))


def _time_projections(bench: Bench, rows: int) -> None:
    kernels, scale = bench.kernels(), bench.scale.latent
    stack = DenseWeight(bench.random(scale.heads, scale.latent, scale.head_dim), None)
    key, ones = bench.random(rows, scale.index_size), torch.ones(scale.index_size, device=kernels.device)
    cache, batch = _random_layer(bench, 1, rows)[0].latent, make_batch([], [(0, 0, rows)], kernels.device)
    index_q = bench.random(rows, scale.index_heads, scale.index_size)
    for name, operation in (
        (
            "a product for each head",
            partial(kernels.linear_heads, bench.random(rows, scale.heads, scale.head_dim), stack),
        ),
        ("LayerNorm", partial(kernels.layer_norm, key, ones, ones, 1e-6)),
        ("RoPE on part of each head", partial(kernels.rotate, index_q, bench.random(rows, scale.rotary).float())),
        ("latent write", partial(kernels.store_rows, bench.random(rows, scale.latent), cache, batch)),
    ):
        bench.report(f"{name}, {rows} rows", bench.replayed_seconds([operation]))


def _time_choices(bench: Bench, rows: int) -> None:
    kernels, scale = bench.kernels(), bench.scale.latent
    gate = DenseWeight(bench.random(scale.experts, scale.hidden) * scale.hidden**-0.5, None)
    logits = partial(kernels.wide_linear, bench.random(rows, scale.hidden), gate)
    grouping = Grouping(8, 4, bench.random(scale.experts, dtype=torch.float32), normalize=True)
    indices, captured = torch.zeros((2, rows, scale.top_k), dtype=torch.int32, device=kernels.device)
    places = torch.arange(rows, dtype=torch.int32, device=kernels.device)
    for name, operation in (
        ("float32 router logits", logits),
        ("grouped routing", partial(kernels.route, logits(), Router(8, "sigmoid", grouping=grouping))),
        ("capturing one layer's indices", partial(kernels.put_rows, indices, captured, places)),
    ):
        bench.report(f"{name}, {rows} rows", bench.replayed_seconds([operation]))
