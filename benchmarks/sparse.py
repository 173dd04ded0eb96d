"""What sparse attention costs on the CPU as the context grows, at DeepSeek V3.2's sizes: python -m benchmarks.sparse

Each timed call takes the next of several layers, whose pages are scattered and together far exceed a processor's cache.
The measurements take turns, so that a busy moment of the machine does not fall on one of them.
"""

from __future__ import annotations

import argparse
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from kvferry_kernels.cpu import CpuKernels
from kvferry_kernels.interface import Batch, Latents, PagedRows
from kvferry_protocol.settings import EngineSettings

HEADS, LATENT, ROTARY, INDEX_HEADS, INDEX_SIZE, TOP_K = 128, 512, 64, 64, 128, 2048
CONTEXTS = 4096, 32_768
_SIZES = LATENT, ROTARY, INDEX_SIZE
_SCALE = 192**-0.5
_OPERATIONS = "sparse attention", "indexer", "dense attention"


def _layers(kernels: CpuKernels, count: int) -> Iterator[tuple[Latents, PagedRows]]:
    """Each has a seat for each of `CONTEXTS`, with pages of its own, and a table as wide as the model's longest."""
    page_size = EngineSettings().page_size
    pages = [context // page_size for context in CONTEXTS]
    numbers = torch.randn(sum(pages), page_size * sum(_SIZES)).to(kernels.dtype)
    for _ in range(count):
        table = torch.zeros(len(CONTEXTS), 163_840 // page_size, dtype=torch.int32)
        for seat, blocks in enumerate(torch.randperm(sum(pages)).split(pages)):
            table[seat, : len(blocks)] = blocks
        latent, rotary, index = numbers.clone().split([page_size * size for size in _SIZES], 1)
        yield (
            Latents(*(PagedRows(kernels.row_view(*part), table) for part in ((latent, LATENT), (rotary, ROTARY)))),
            PagedRows(kernels.row_view(index, INDEX_SIZE, scanned=True), table),
        )


def _last_rows(seat: int, rows: int) -> Batch:
    ints = partial(torch.tensor, dtype=torch.int32)
    positions, seats = ints(range(CONTEXTS[seat] - rows, CONTEXTS[seat])), ints([seat] * rows)
    return Batch(positions, seats, 1, ints([1]), 0) if rows == 1 else Batch(positions, seats, 0, ints([0, rows]), rows)


def _passes(kernels: CpuKernels, cache: Latents, keys: PagedRows, batch: Batch) -> list[Callable[[], Tensor]]:
    """One recorded pass for each of `_OPERATIONS`. Sparse attention reads what the indexer really selects."""
    rows = len(batch.positions)
    queries = torch.randn(rows, HEADS, LATENT) * 0.2, torch.randn(rows, HEADS, ROTARY)
    index_queries = torch.randn(rows, INDEX_HEADS, INDEX_SIZE), torch.randn(rows, INDEX_HEADS)
    select = partial(kernels.select, *index_queries, keys, batch, TOP_K)
    attend = partial(kernels.latent_attention, *queries, cache, batch, _SCALE)
    return [kernels.capture(forward) for forward in (partial(attend, select()), select, attend)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=12, help="each takes 50 MiB")
    parser.add_argument("--chunk", type=int, default=8, help="the rows of a chunk")
    options = parser.parse_args()
    torch.manual_seed(0)
    kernels = CpuKernels(torch.device("cpu"), torch.bfloat16)
    steps = [(rows, seat) for rows in (1, options.chunk) for seat in range(len(CONTEXTS))]
    layers = list(_layers(kernels, options.layers))
    passes = {step: [_passes(kernels, *layer, _last_rows(step[1], step[0])) for layer in layers] for step in steps}

    times: dict[tuple[int, int, int], list[float]] = defaultdict(list)
    for turn in range(options.layers):
        for nth, (rows, seat) in enumerate(steps):
            for operation in range(len(_OPERATIONS)):
                # No pass follows another on the same layer, which would find its rows in the processor's cache.
                replay = passes[rows, seat][(turn + nth * len(_OPERATIONS) + operation) % options.layers][operation]
                start = time.perf_counter()
                replay()
                times[rows, seat, operation].append((time.perf_counter() - start) / rows * 1000)

    print(f"Milliseconds for a token in one layer: bfloat16, {kernels.cores} cores, median of {options.layers} layers")
    print(f"{'':34}{CONTEXTS[0]:>10,}{CONTEXTS[1]:>10,}{'growth':>10}")
    for rows, kind in ((1, "decode"), (options.chunk, f"chunk of {options.chunk}")):
        for operation, name in enumerate(_OPERATIONS):
            short, long = (statistics.median(times[rows, seat, operation]) for seat in range(len(CONTEXTS)))
            print(f"{kind:14}{name:20}{short:10.2f}{long:10.2f}{long / short:9.2f}x")


if __name__ == "__main__":
    main()
