"""Times the hicache copies between the engine's two layouts, beside PyTorch's copies of the same bytes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from threading import Event

import torch
from torch import Tensor

from benchmarks.gpu_check.bench import Bench
from benchmarks.gpu_check.kernels import PAGE
from benchmarks.gpu_check.targets import Target
from kvferry_kernels.hicache import MAX_BLOCKS, LayerTable, copy_all_layers, copy_one_layer


class _Pages:
    """Pages in random order in a layer-first cache, and in order in a page-first slab."""

    def __init__(self, bench: Bench) -> None:
        shape, device = bench.scale.shape, bench.device
        page_bytes = shape.layers * PAGE * shape.token_bytes
        self.count = bench.scale.sweep_bytes // page_bytes
        self.size = self.count * page_bytes
        self.cache = device.empty(self.size).view(2, shape.layers, self.count, -1)
        self._pinned = device.host_empty(self.size)  # it stays pinned only while this tensor lives
        self.slab = self._pinned.view(self.count, shape.layers, 2, -1)
        self.order = torch.randperm(self.count)
        k_card, v_card = (LayerTable(half.unbind(0)) for half in self.cache)
        k_host, v_host = (LayerTable(half.unbind(1)) for half in self.slab.unbind(2))
        self.card = k_card, v_card, self.order.to(device.place)
        self.host = k_host, v_host, torch.arange(self.count, device=device.place)

    def scatter_by_layer(self, max_blocks: int) -> None:
        (k_card, v_card, on_card), (k_host, v_host, on_host) = self.card, self.host
        layers = zip(k_card.buffers, v_card.buffers, k_host.buffers, v_host.buffers, strict=True)
        for k_dst, v_dst, k_src, v_src in layers:
            copy_one_layer(k_dst, v_dst, on_card, k_src, v_src, on_host, max_blocks=max_blocks, backend="triton")


def run(bench: Bench) -> None:
    pages, (download, upload) = _Pages(bench), bench.bus
    whole = [(pages.slab[to], pages.cache[:, :, at].transpose(0, 1)) for to, at in enumerate(pages.order.tolist())]
    pieces = [
        pair for host, card in whole for layer in zip(host, card, strict=True) for pair in zip(*layer, strict=True)
    ]
    for name, copy, ceiling, way in (
        ("gather", partial(copy_all_layers, *pages.host, *pages.card, backend="triton"), download, 1),
        ("scatter", partial(copy_all_layers, *pages.card, *pages.host, backend="triton"), upload, -1),
        ("scatter layer by layer", pages.scatter_by_layer, upload, 0),
    ):
        times = {}
        for blocks in (MAX_BLOCKS // 4, MAX_BLOCKS, MAX_BLOCKS * 4):
            times[blocks] = seconds = bench.seconds(partial(copy, max_blocks=blocks))
            remark = ceiling.compare(pages.size, seconds)
            bench.report(f"{name}, {pages.count} pages, {blocks} thread blocks", seconds, remark)
        bench.record_share(Target.CONTIGUOUS_COPY, name, ceiling, pages.size, times[MAX_BLOCKS])
        if way:
            by_page, by_piece = (
                bench.seconds(partial(_copy_each, [pair[::way] for pair in pairs])) for pairs in (whole, pieces)
            )
            for kind, seconds in (("a strided copy for all layers of a page", by_page), ("per-page copies", by_piece)):
                bench.report(f"{name} by {kind}", seconds, ceiling.compare(pages.size, seconds))
            copies = f"{len(pieces):,} copies of {pieces[0][0].nbytes:,} bytes"
            basis = f"{name}; {copies}: {ceiling.rate(pages.size / by_piece)}"
            bench.record(Target.PAGE_COPIES, by_piece / times[MAX_BLOCKS], basis)


def _copy_each(pairs: Iterable[tuple[Tensor, ...]]) -> None:
    for to, source in pairs:
        to.copy_(source, non_blocking=True)


@contextmanager
def copying(bench: Bench) -> Iterator[None]:
    """Gather and scatter without a pause on a side stream, as a worker does at its busiest."""
    pages, stop = _Pages(bench), Event()
    bench.wait()

    def both_ways() -> None:
        # The device chooses the backend, since the interpreter cannot run kernels on two threads.
        with bench.device.aside():
            copy_all_layers(*pages.host, *pages.card)
            copy_all_layers(*pages.card, *pages.host)
        bench.device.finish_aside()

    def keep_copying() -> None:
        while not stop.wait(0.05 if bench.scale.interpreted else 0):
            both_ways()

    both_ways()  # compiles
    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(keep_copying)
        try:
            yield
        finally:
            stop.set()
        running.result()
