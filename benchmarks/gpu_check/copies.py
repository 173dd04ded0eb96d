"""Times the hicache copies between the engine's two layouts, and what they cost the model that runs beside them."""

from __future__ import annotations

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from threading import Event

import torch

from benchmarks.gpu_check.bench import Bench
from benchmarks.gpu_check.kernels import PAGE
from kvferry_kernels.hicache import MAX_BLOCKS, LayerTable, copy_all_layers, copy_one_layer


def run(bench: Bench) -> None:
    shape, device, (download, upload) = bench.scale.shape, bench.device, bench.bus
    row_bytes = PAGE * shape.token_bytes // 2
    pages = bench.scale.sweep_bytes // (2 * shape.layers * row_bytes)
    size = pages * 2 * shape.layers * row_bytes
    k_card, v_card = (LayerTable(half.unbind(0)) for half in device.empty(size).view(2, shape.layers, pages, -1))
    slab = device.host_empty(size).view(pages, shape.layers, 2, -1)
    k_host, v_host = (LayerTable(half.unbind(1)) for half in slab.unbind(2))
    on_card, on_host = torch.randperm(pages).to(device.place), torch.arange(pages, device=device.place)
    gather = partial(copy_all_layers, k_host, v_host, on_host, k_card, v_card, on_card, backend="triton")
    scatter = partial(copy_all_layers, k_card, v_card, on_card, k_host, v_host, on_host, backend="triton")

    def scatter_by_layer(max_blocks: int) -> None:
        layers = zip(k_card.buffers, v_card.buffers, k_host.buffers, v_host.buffers, strict=True)
        for k_dst, v_dst, k_src, v_src in layers:
            copy_one_layer(k_dst, v_dst, on_card, k_src, v_src, on_host, max_blocks=max_blocks, backend="triton")

    for name, copy, ceiling in (
        ("gather", gather, download),
        ("scatter", scatter, upload),
        ("scatter layer by layer", scatter_by_layer, upload),
    ):
        for blocks in (MAX_BLOCKS // 4, MAX_BLOCKS, MAX_BLOCKS * 4):
            seconds = bench.seconds(partial(copy, max_blocks=blocks))
            bench.report(f"{name}, {pages} pages, {blocks} thread blocks", seconds, ceiling.compare(size, seconds))
    _time_product_beside(bench, gather)


def _time_product_beside(bench: Bench, copy: Callable[[], None]) -> None:
    size, arithmetic, stop = bench.scale.product_size, bench.arithmetic, Event()
    x, count = bench.random(size, size), bench.scale.launches * bench.scale.repeats

    def keep_copying() -> None:
        while not stop.is_set():
            with bench.device.aside():
                copy()

    with ThreadPoolExecutor(1) as thread:
        copying = thread.submit(keep_copying)
        try:
            began = time.perf_counter()
            for _ in range(count):
                product = torch.nn.functional.linear(x, x)
            product[0, 0].item()  # waits for this stream alone
            seconds = (time.perf_counter() - began) / count
        finally:
            stop.set()
        copying.result()
    bench.report("a matrix product beside constant gathering", seconds, arithmetic.compare(2 * size**3, seconds))
