"""Compares the kernels, the copies and the graphs with their references, on the cases that the tests use."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import product

import torch
from torch import Tensor

from benchmarks.gpu_check.bench import Bench
from benchmarks.gpu_check.kernels import PAGE, SWIGLU, random_cache, random_experts
from kvferry_kernels.interface import Attend, Batch, Latents, PagedRows, Router
from tests.kernels import cases, copy_cases, latent_cases, quantized_cases
from tests.kernels.sharing_cases import SHARING_CASES

# Every case runs in the dtype that models are served in. The other dtypes differ only in tiles and rounding.
_IN_EVERY_DTYPE = (
    "rms_norm_wide_with_residual",
    "gated_silu",
    "attention_sinks_in_a_window",
    "attention_latent_real_sizes",
    "attention_latent_sparse_real_sizes",
    "select_real_sizes",
    "experts_many_rows",
    "sample_every_way",
    "adjust_edits_and_masks",
    "score_large_vocabulary",
)


def run(bench: Bench) -> None:
    _compare_kernels(bench)
    _compare_quantized(bench)
    _compare_latent(bench)
    _compare_copies(bench)
    with bench.checking("graphs that share memory replay new positions and routings as eager launches do"):
        _compare_graphs(bench)


def _compare_kernels(bench: Bench) -> None:
    scale = bench.scale
    others = [dtype for dtype in (torch.float16, torch.float32) if dtype != scale.dtype]
    for dtype, name in [*product([scale.dtype], cases.CASES), *product(others, _IN_EVERY_DTYPE)][:: scale.case_stride]:
        with bench.checking(f"{name} in {dtype}"):
            cases.CASES[name](bench.kernels(dtype))
    for name in list(SHARING_CASES)[:: scale.case_stride]:
        with bench.checking(f"attention of {name}"):
            SHARING_CASES[name](bench.kernels())
    shape = scale.shape
    step = cases.Step(
        singles=((scale.long_prompts[-1], 1), None, (0, 1)),
        chunks=((scale.stream_prompt, scale.stream_answer),),
        heads=shape.heads,
        kv_heads=shape.kv_heads,
        head_dim=shape.head_dim,
    )
    for name, large in (("at the model's shape", step), ("past element 2**31 of the cache", cases.HUGE_CACHE)):
        with bench.checking(f"attention {name}"):
            cases.check_attention(bench.kernels(), large)
    mixture = scale.mixture
    sizes = (mixture.hidden, mixture.intermediate, mixture.top_k + 1, mixture.top_k)  # the host draws these weights
    for rows in sorted({scale.routed_rows[0], scale.stream_prompt}):
        with bench.checking(f"experts at the model's shape, {rows} rows"):
            cases.check_experts(bench.kernels(), rows, *sizes, SWIGLU, bias=True)


def _compare_quantized(bench: Bench) -> None:
    scale, shape = bench.scale, bench.scale.shape
    for table, kv_dtype in (
        (quantized_cases.QUANTIZED_CASES, None),
        (quantized_cases.FP8_KV_CASES, quantized_cases.FP8),
    ):
        for name in list(table)[:: scale.case_stride]:
            with bench.checking(f"{name} with an FP8 cache" if kv_dtype else name):
                table[name](bench.kernels(kv_dtype=kv_dtype))
    for format, rows in list(product(quantized_cases.FORMATS, (1, 40)))[:: scale.case_stride]:
        with bench.checking(f"a product in {format} whose inputs are split, {rows} rows"):
            quantized_cases.check_linear(bench.kernels(), format, rows, shape.intermediate, 256, 128, bias=True)


def _compare_latent(bench: Bench) -> None:
    scale = bench.scale.latent
    spans = {"singles": ((scale.contexts[-1] - 1, 1), None, (0, 1)), "chunks": ((scale.top_k - 2, 5),)}
    step = latent_cases.LatentStep(**spans, heads=scale.heads, size=scale.latent, rotary=scale.rotary)
    for name, top_k in (("dense", 0), ("sparse", scale.top_k)):
        with bench.checking(f"{name} latent attention at DeepSeek's shape"):
            latent_cases.check_latent_attention(bench.kernels(), replace(step, top_k=top_k))
    with bench.checking("the indexer at DeepSeek's shape"):
        step = replace(step, heads=scale.index_heads, size=scale.index_size, top_k=scale.top_k, spread=3)
        latent_cases.check_select(bench.kernels(), step)


def _compare_copies(bench: Bench) -> None:
    def place(allocate: Callable[[int], Tensor], data: Tensor) -> Tensor:
        return allocate(data.numel()).view(data.shape).copy_(data)

    memories = {"device": partial(place, bench.device.empty), "pinned": partial(place, bench.device.host_empty)}
    for (dst, src), form in list(product(product(memories, memories), copy_cases.FORMS))[:: bench.scale.case_stride]:
        with bench.checking(f"copy_{form} from {src} to {dst} memory"):
            for rows in copy_cases.ROWS:
                copy_cases.check_copy(form, rows, "triton", memories[dst], memories[src], bench.device.place)
    with bench.checking("a copy past byte 2**32 of a buffer"):
        copy_cases.check_copy_in_a_huge_buffer("triton", bench.device.place)


def _compare_graphs(bench: Bench) -> None:
    kernels, shape, place = bench.kernels(), bench.scale.shape, bench.device.place
    longest = bench.scale.long_prompts[-1] // PAGE * PAGE
    cache, q = random_cache(bench, 4, longest), bench.random(4, shape.heads, shape.head_dim)
    mixture, experts = bench.scale.mixture, random_experts(bench)
    weight = kernels.pack(quantized_cases.random_quantized("int4", (mixture.hidden, shape.heads * shape.head_dim), 128))
    positions, seats = torch.zeros((2, 4), dtype=torch.int32, device=place)

    def forward(batch: Batch) -> Tensor:
        x = kernels.linear(kernels.attention(q[: batch.single_rows], cache, batch, Attend(0.1)), weight)
        return kernels.experts(x, experts, *kernels.route(x[:, : mixture.experts], Router(mixture.top_k, "softmax")))

    def sparse(batch: Batch) -> Tensor:
        rows, queries = PagedRows(cache.keys[:, 0], cache.table), q[: batch.single_rows]
        selected = kernels.select(queries, queries[..., 0].float(), rows, batch, bench.scale.latent.top_k)
        rotary = PagedRows(cache.values.flatten(1)[:, : PAGE * 16].unflatten(1, (PAGE, 16)), cache.table)
        q_rotary = queries[..., :16].contiguous()
        return kernels.latent_attention(queries, q_rotary, Latents(rows, rotary), batch, 0.1, selected)

    batches = [Batch(positions[:n], seats[:n], n, cases.ints([n], place), 0) for n in (4, 2)]
    passes = [*(partial(forward, batch) for batch in batches), partial(sparse, batches[0])]
    replays = [kernels.capture(eager) for eager in passes]
    for step in ([[longest - 1, 0, 7, 0], [3, 1, 0, -1]], [[1, longest // 2, 0, 0], [0, 2, -1, -1]]):
        positions[:], seats[:] = cases.ints(step, place)
        for replay, eager in zip(replays, passes, strict=True):
            cases.assert_close(replay(), kernels.run(eager).cpu())
