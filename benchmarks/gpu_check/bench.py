"""Times work, measures the card's own ceilings, and prints the report. One failed check never hides the others."""

from __future__ import annotations

import gc
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import cycle, islice
from typing import Any

import torch
from torch import Tensor

from benchmarks.gpu_check.scales import Scale
from benchmarks.gpu_check.targets import Figure, Target, table
from kvferry_kernels.devices import open_device
from kvferry_kernels.interface import Kernels


@dataclass(frozen=True, slots=True)
class Ceiling:
    """The rate at which PyTorch's own simplest operation runs on this card."""

    name: str
    per_second: float
    unit: str = "GB/s"

    def compare(self, amount: float, seconds: float) -> str:
        """`amount` is bytes or floating-point operations."""
        rate = amount / seconds
        return f"{self.rate(rate):>{9 + len(self.unit)}}, {rate / self.per_second:4.0%} of {self.name}"

    def rate(self, per_second: float) -> str:
        size = {"GB/s": 1e9, "TFLOP/s": 1e12}[self.unit]
        return f"{per_second / size:,.1f} {self.unit}"


class Bench:
    def __init__(self, scale: Scale) -> None:
        self.scale = scale
        self.device = open_device("cpu" if scale.interpreted else "cuda")
        self._failures: list[str] = []
        self._omitted: list[str] = []
        self._began = time.monotonic()
        self.figures: dict[Target, Figure] = {}

    @property
    def elapsed_seconds(self) -> float:
        return time.monotonic() - self._began

    def kernels(self, dtype: torch.dtype | None = None, kv_dtype: torch.dtype | None = None) -> Kernels[Any]:
        from kvferry_kernels.triton import TritonKernels  # not before the command has chosen Triton's mode

        return TritonKernels(self.device.place, dtype or self.scale.dtype, kv_dtype=kv_dtype)

    def random(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.randn(shape, dtype=dtype or self.scale.dtype, device=self.device.place)

    def wait(self) -> None:
        if not self.scale.interpreted:
            torch.cuda.synchronize()

    def seconds(self, work: Callable[[], object]) -> float:
        """The best wall time of `work`, queued several times over so that the wait for the card is spread thin."""
        work()
        times = []
        for _ in range(self.scale.repeats):
            self.wait()
            began = time.perf_counter()
            for _ in range(self.scale.repeats):
                work()
            self.wait()
            times.append((time.perf_counter() - began) / self.scale.repeats)
        return min(times)

    def replayed_seconds(self, operations: Sequence[Callable[[], object]]) -> float:
        """The time of one of `operations` when they take turns in a CUDA graph, which leaves Python's cost out."""
        launches, done = max(self.scale.launches, len(operations)), self.random(1)

        def forward() -> Tensor:
            for operation in islice(cycle(operations), launches):
                operation()
            return done

        kernels = self.kernels()  # its graphs, and their memory, go when it does
        return self.seconds(kernels.capture(forward)) / launches

    @cached_property
    def memory(self) -> Ceiling:
        to, source = (self.device.empty(self.scale.sweep_bytes) for _ in range(2))
        copy = self._ceiling("a plain copy", 2 * len(to), partial(to.copy_, source))
        read = self._ceiling("a plain read", len(to), source.zero_().view(torch.float32).sum)
        return max(copy, read, key=lambda ceiling: ceiling.per_second)

    @cached_property
    def arithmetic(self) -> Ceiling:
        size = self.scale.product_size
        product = partial(torch.nn.functional.linear, self.random(size, size), self.random(size, size))
        return self._ceiling("a matrix product", 2 * size**3, product, "TFLOP/s")

    @cached_property
    def bus(self) -> tuple[Ceiling, Ceiling]:
        """From the card to pinned memory, and back."""
        size = self.scale.sweep_bytes
        card, host = self.device.empty(size), self.device.host_empty(size)
        return (
            self._ceiling("a plain download", size, partial(host.copy_, card, non_blocking=True)),
            self._ceiling("a plain upload", size, partial(card.copy_, host, non_blocking=True)),
        )

    def _ceiling(self, name: str, amount: int, work: Callable[[], object], unit: str = "GB/s") -> Ceiling:
        seconds = self.seconds(work)
        ceiling = Ceiling(name, amount / seconds, unit)
        self.report(f"ceiling: {name}", seconds, ceiling.compare(amount, seconds))
        return ceiling

    def heading(self, name: str) -> None:
        gc.collect()
        torch.cuda.empty_cache()
        print(f"\n== {name}, from {self.elapsed_seconds:.0f} s", flush=True)

    def report(self, name: str, seconds: float, remark: str = "") -> None:
        print(f"{name:<58}{seconds * 1e6:12,.1f} us  {remark}".rstrip(), flush=True)

    def record(self, target: Target, value: float, basis: str) -> None:
        """Of several figures for one target, the worst stands."""
        if target not in self.figures or target.margin(value) < target.margin(self.figures[target].value):
            self.figures[target] = Figure(value, basis)

    def record_share(self, target: Target, work: str, ceiling: Ceiling, amount: float, seconds: float) -> None:
        basis = f"{work}: {ceiling.rate(amount / seconds)}; {ceiling.name}: {ceiling.rate(ceiling.per_second)}"
        self.record(target, amount / seconds / ceiling.per_second, basis)

    def omit(self, name: str, reason: str) -> None:
        self._omitted.append(name)
        print(f"not measured: {name}; {reason}", flush=True)

    @contextmanager
    def checking(self, name: str, *, quiet: bool = False) -> Iterator[None]:
        """Record an exception as a failure and go on. Unless `quiet`, say so if there was none."""
        try:
            yield
            self.wait()  # a fault on the card shows only when it is waited for
        except Exception:
            self._failures.append(name)
            print(f"FAILED {name}\n{traceback.format_exc()}", flush=True)
        else:
            if not quiet:
                print(f"ok     {name}", flush=True)

    def conclude(self) -> int:
        verdict = f"FAILED: {'; '.join(self._failures)}" if self._failures else "Every check passed"
        if self._omitted:
            verdict += f". Not measured: {'; '.join(self._omitted)}"
        print(f"\n{table(self.figures, interpreted=self.scale.interpreted)}")
        print(f"\n{verdict} ({self.elapsed_seconds:.0f} s)")
        return int(bool(self._failures))
