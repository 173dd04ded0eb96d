"""Times paged attention beside every kernel that PyTorch has for the same queries, keys and values.

PyTorch gets them contiguous, which is its best case, and a kernel counts only if it gives the same answer.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention

from benchmarks.gpu_check.bench import Bench
from benchmarks.gpu_check.kernels import PAGE, random_cache
from benchmarks.gpu_check.targets import Target
from kvferry_kernels.interface import Attend, PagedKV
from tests.kernels.comparing import assert_close, make_batch

_BACKENDS = (SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION)
_DRAFTS = 4


def run(bench: Bench) -> None:
    for rows, context in bench.scale.single_rows:
        with bench.checking(name := f"{rows} single rows at {context} tokens", quiet=True):
            _compare(bench, Target.SINGLE_ROWS, name, rows, context - 1, 1)
    for start, rows in bench.scale.chunks:
        with bench.checking(name := f"a chunk of {rows} after {start} tokens", quiet=True):
            _compare(bench, Target.CHUNKS, name, 1, start, rows)
    _time_sharing(bench, *bench.scale.sharing)


def _layers(bench: Bench, seats: int, length: int) -> list[PagedKV]:
    """As in a model, each launch reads another layer's pages, which the card's cache no longer holds."""
    read = seats * length * bench.scale.shape.token_bytes
    return [random_cache(bench, seats, length) for _ in range(-(-bench.scale.sweep_bytes // read))]


def _compare(bench: Bench, target: Target, name: str, seats: int, start: int, rows: int) -> None:
    kernels, shape, length = bench.kernels(), bench.scale.shape, start + rows
    runs, caches = [(seat, start, rows) for seat in range(seats)], _layers(bench, seats, length)
    batch = make_batch(runs, [], kernels.device) if rows == 1 else make_batch([], runs, kernels.device)
    q, attend = bench.random(seats * rows, shape.heads, shape.head_dim), Attend(shape.head_dim**-0.5)
    ours = [partial(kernels.attention, q, cache, batch, attend) for cache in caches]
    seconds, answer = bench.replayed_seconds(ours), ours[0]().cpu()
    bench.report(f"kvferry, {name}", seconds)

    queries, peers = q.unflatten(0, (seats, rows)).transpose(1, 2), {}
    for (form, calls), backend in product(_forms(queries, caches, length), _BACKENDS):
        peer = f"{backend.name.lower().removesuffix('_attention')}, {form}"
        with sdpa_kernel(backend), warnings.catch_warnings(action="ignore"):
            try:
                theirs = calls[0]()
            except RuntimeError as error:  # the only way in which every backend says what it does not take
                print(f"{peer}: {str(error).splitlines()[0]}")
                continue
            assert_close(theirs.reshape(queries.shape).transpose(1, 2).reshape(answer.shape), answer)
            peers[peer] = bench.replayed_seconds(calls)
        bench.report(f"{peer}, {name}", peers[peer])
    assert peers, "none of PyTorch's kernels took this work"
    fastest, best = min(peers.items(), key=lambda item: item[1])
    bench.record(target, best / seconds, f"{name}: {seconds * 1e6:,.1f} us; {fastest}: {best * 1e6:,.1f} us")


def _forms(q: Tensor, caches: list[PagedKV], length: int) -> Iterator[tuple[str, list[Callable[[], Tensor]]]]:
    """The ways to put grouped heads to PyTorch. `q` is [seats, heads, rows, size]."""
    layers = [
        [half[cache.table].transpose(1, 2).flatten(2, 3)[:, :, :length] for half in (cache.keys, cache.values)]
        for cache in caches
    ]
    rows, kv_heads, attend = q.shape[2], caches[0].keys.shape[1], scaled_dot_product_attention
    if rows == 1:
        folded = q.reshape(len(q), kv_heads, -1, q.shape[3])
        yield "heads as rows", [partial(attend, folded, k, v) for k, v in layers]
    else:
        mask = None if rows == length else causal_lower_right(rows, length)
        attend = partial(attend, attn_mask=mask, is_causal=mask is None)
        repeat = partial(torch.repeat_interleave, repeats=q.shape[1] // kv_heads, dim=1)
        yield "repeated keys", [partial(attend, q, repeat(k), repeat(v)) for k, v in layers]
    yield "grouped", [partial(attend, q, k, v, enable_gqa=True) for k, v in layers]


def _time_sharing(bench: Bench, seats: int, context: int) -> None:
    """Drafts should cost about as much as one row, and a common prefix much less than separate ones."""
    kernels, shape, caches = bench.kernels(), bench.scale.shape, _layers(bench, seats, context)

    def time(name: str, rows: int) -> None:
        batch = make_batch([(seat, context - rows, rows) for seat in range(seats)], [], kernels.device)
        q, attend = bench.random(seats * rows, shape.heads, shape.head_dim), Attend(shape.head_dim**-0.5)
        seconds = bench.replayed_seconds([partial(kernels.attention, q, cache, batch, attend) for cache in caches])
        bench.report(f"{seats} seats at {context} tokens, {name}", seconds)

    time("sharing nothing", 1)
    time(f"{_DRAFTS} rows each", _DRAFTS)
    for cache in caches:
        cache.table[1:, : context // PAGE - 1] = cache.table[0, : context // PAGE - 1]
    time("sharing all pages but one", 1)
