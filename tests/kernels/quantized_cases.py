"""The comparisons of `cases.py` for quantized matrices, and for a backend whose `kv_dtype` is FP8.

The name of each of `QUANTIZED_CASES` starts with its operation and its format.
"""

from dataclasses import replace
from functools import partial
from typing import get_args

import torch

from kvferry_kernels.interface import Attend, ClampedSwiglu, Experts, Latents, PagedKV, PagedRows
from kvferry_kernels.matrices import Format, Quantized
from kvferry_kernels.reference import ReferenceKernels
from tests.kernels.comparing import CPU, activation_dtype, assert_close, ints, make_batch, place, run, seeded
from tests.kernels.latent_cases import LatentStep, Paging

FORMATS = get_args(Format)
FP8 = torch.float8_e4m3fn
EXACT = ReferenceKernels(CPU, torch.float32)


def random_quantized(format, shape, group=None, inputs=None):
    """Any codes, with scales that give outputs near 1. With `inputs`, the columns name that many in a random order."""
    *outputs, columns = shape
    group = group or columns
    groups, size = (*outputs, -(-columns // group)), columns**-0.5
    codes = torch.randint(256, (*outputs, columns // 2 if format in ("int4", "fp4") else columns), dtype=torch.uint8)
    scales, zeros = (torch.rand(groups) + 0.5) * size, None
    if format == "int8":
        codes, scales = codes.view(torch.int8), scales / 74
    elif format == "fp8":
        codes, scales = codes.masked_fill(codes & 127 == 127, 0).view(FP8), scales / 100
    elif format == "int4":
        scales, zeros = scales / 6.5, torch.randint(16, groups, dtype=torch.uint8)
    else:
        scales = ((scales / 3).log2().round() + 127).to(torch.uint8)
    order = None if inputs is None else (torch.randperm(columns) % inputs).int()
    return Quantized(format, codes, scales, group, zeros, order)


def check_linear(kernels, format, rows, columns, outputs, group=None, bias=False, inputs=None):
    matrix, dtype = random_quantized(format, (outputs, columns), group, inputs), activation_dtype(kernels)
    x = torch.randn(rows, inputs or columns).to(dtype)
    offset = torch.randn(outputs).to(kernels.dtype) if bias else None
    actual = run(kernels, partial(kernels.linear, place(x, kernels.device), kernels.pack(matrix, offset)))
    assert_close(actual, EXACT.linear(x.float(), EXACT.pack(matrix, offset)).to(dtype))


def check_embed(kernels, format, columns, group=None):
    """Compared relatively, so that the smallest codes count too."""
    matrix, tokens = random_quantized(format, (77, columns), group), [76, 0, 17, 17, *range(30, 50)]
    if format == "int4":  # With 16-bit scales, as published, even a backend that multiplies zeros by them is exact.
        matrix = replace(matrix, scales=matrix.scales.half().float())
    actual = run(kernels, partial(kernels.embed, ints(tokens, kernels.device), kernels.pack(matrix)))
    limits = torch.finfo(actual.dtype)
    expected = matrix.dequantize()[tokens].to(actual.dtype)
    torch.testing.assert_close(actual, expected, rtol=2 * limits.eps, atol=limits.tiny)


def check_experts(kernels, format, rows, hidden, inner, experts, top_k, group=None, activation="silu", bias=False):
    dtype = activation_dtype(kernels)
    chosen = torch.rand(rows, experts).argsort(1)[:, :top_k].int()
    x, shares = torch.randn(rows, hidden).to(dtype), torch.rand(rows, top_k) / top_k
    stacks = [
        (random_quantized(format, shape, group), (torch.randn(shape[:2]) / 2).to(kernels.dtype) if bias else None)
        for shape in ((experts, 2 * inner, hidden), (experts, hidden, inner))
    ]

    def outcome(backend, x):
        packed = Experts(*(backend.pack(*parts) for parts in stacks), activation)
        given = place(x, backend.device), packed, chosen.to(backend.device), shares.to(backend.device)
        return run(backend, partial(backend.experts, *given))

    assert_close(outcome(kernels, x), outcome(EXACT, x.float()).to(dtype))


def _with_reference(kernels):
    assert kernels.kv_dtype == FP8
    return kernels, ReferenceKernels(CPU, kernels.dtype, kv_dtype=FP8)


def _unwritten(blocks, size, device):
    return torch.full((blocks, size), 255, dtype=torch.uint8, device=device).view(FP8)  # NaN


def _stored_rows(backend, paging, x, scanned=False):
    device, size = backend.device, x.shape[1]
    rows = backend.row_view(_unwritten(paging.blocks, paging.page_size * size, device), size, scanned=scanned)
    cache, given = PagedRows(rows, paging.table.to(device)), place(x, device)
    batch = make_batch(paging.contexts, [], device)
    run(backend, lambda: backend.store_rows(given, cache, batch) or given)
    return cache


def check_fp8_rounding(kernels, scanned):
    """Every value, every tie between two, what lies either side of those, and what is too large."""
    values = torch.arange(127, dtype=torch.uint8).view(FP8).float()
    ties = (values[1:] + values[:-1]) / 2
    x = torch.cat((values, ties, ties * 1.01, ties * 0.99, torch.tensor([1e-7, 450, 464, 480, 512, 6e4, torch.inf])))
    x = torch.cat((x, -x)).view(32, 32).to(activation_dtype(kernels))
    paging = Paging(LatentStep(chunks=((0, 32),)))
    actual, expected = (_stored_rows(b, paging, x, scanned).rows.cpu().float() for b in _with_reference(kernels))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def check_fp8_attention(kernels, step, kv_heads, **options):
    """Rotations are quarter turns, so that every backend rounds the same keys."""
    paging, dtype, dim = Paging(step), activation_dtype(kernels), step.size
    q = torch.randn(paging.rows, step.heads, dim).to(dtype)
    history = torch.randn(paging.tokens, 3 * kv_heads, dim).to(dtype)
    turned = torch.randint(2, (paging.tokens, dim // 2)).float()
    cos_sin = torch.cat((1 - turned, turned), 1)

    def outcome(backend):
        device = backend.device
        buffers = (_unwritten(paging.blocks, kv_heads * step.page_size * dim, device) for _ in range(2))
        cache = PagedKV(*backend.page_views(*buffers, kv_heads, dim), paging.table.to(device))
        parts = history.to(device, copy=True).chunk(3, 1)
        stored = *parts, cos_sin.to(device), cache, make_batch(paging.contexts, [], device)
        run(backend, lambda: backend.rope_and_store(*stored) or parts[0])
        given = place(q, device), cache, paging.batch(device), Attend(dim**-0.5, **options)
        return run(backend, partial(backend.attention, *given)), cache.keys.cpu().float(), cache.values.cpu().float()

    (out, *cache), (expected, *expected_cache) = map(outcome, _with_reference(kernels))
    torch.testing.assert_close(cache, expected_cache, rtol=0, atol=0, equal_nan=True)
    assert_close(out, expected, kernels.dtype)


def check_fp8_latent_attention(kernels, step):
    """With a `top_k`, on what `select` chose. Its numbers are whole, which makes every score exact."""
    paging, dtype = Paging(step), activation_dtype(kernels)
    queries = [torch.randn(paging.rows, step.heads, size).to(dtype) for size in (step.size, step.rotary)]
    parts = [torch.randn(paging.tokens, size).to(dtype) for size in (step.size, step.rotary)]
    shapes = (paging.rows, step.heads, step.size), (paging.tokens, step.size), (paging.rows, step.heads)
    index_q, keys, weights = (torch.randint(-9, 10, shape).to(dtype) for shape in shapes)

    def outcome(backend):
        device, selected = backend.device, None
        batch, cache = paging.batch(device), Latents(*(_stored_rows(backend, paging, part) for part in parts))
        if step.top_k:
            given = index_q.to(device), weights.float().to(device), _stored_rows(backend, paging, keys, True), batch
            selected = run(backend, partial(backend.select, *given, step.top_k)).to(device)
        given = *(place(q, device) for q in queries), cache, batch, (step.size + step.rotary) ** -0.5, selected
        return run(backend, partial(backend.latent_attention, *given)), selected if selected is None else selected.cpu()

    (out, selected), (expected, expected_selected) = map(outcome, _with_reference(kernels))
    assert selected is None or torch.equal(selected, expected_selected)
    assert_close(out, expected, kernels.dtype)


def _cases_of(format):
    return {
        f"linear_{format}_one_row": seeded(check_linear, format, 1, 576, 200, 32),
        f"linear_{format}_one_group_of_odd_size": seeded(check_linear, format, 7, 38, 53, bias=True),
        f"linear_{format}_short_last_group": seeded(check_linear, format, 2, 330, 40, 128),
        f"linear_{format}_many_rows": seeded(check_linear, format, 131, 208, 96, 48, bias=True),
        f"linear_{format}_in_another_order": seeded(check_linear, format, 5, 96, 40, 16, inputs=83),
        f"embed_{format}": seeded(check_embed, format, 200, 32),
        f"experts_{format}_one_row": seeded(check_experts, format, 1, 160, 80, 8, 3, 32),
        f"experts_{format}_many_rows_with_biases": seeded(
            check_experts, format, 45, 70, 54, 3, 2, 16, ClampedSwiglu(1.702, 1.0), bias=True
        ),
    }


QUANTIZED_CASES = {name: case for format in FORMATS for name, case in _cases_of(format).items()}

_MIXED = LatentStep(singles=((137, 1), None, (0, 1), (14, 3)), chunks=((0, 19), (45, 22)))
FP8_KV_CASES = {
    "store_rows": seeded(check_fp8_rounding, False),
    "store_scanned_rows": seeded(check_fp8_rounding, True),
    "attention": seeded(check_fp8_attention, replace(_MIXED, heads=6, size=64), 2),
    "attention_in_a_window_with_head_size_40": seeded(check_fp8_attention, replace(_MIXED, size=40), 2, window=21),
    "attention_long_single_rows": seeded(check_fp8_attention, LatentStep(singles=((600, 1), (5, 1)), heads=2), 1),
    "latent_attention": seeded(check_fp8_latent_attention, _MIXED),
    "sparse_attention": seeded(check_fp8_latent_attention, replace(_MIXED, top_k=24)),
}
