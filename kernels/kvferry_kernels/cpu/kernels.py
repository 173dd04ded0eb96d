"""`Kernels` for the CPU. Each operation is written on a tape: the pass's, or else one of its own that runs at once.

A collective runs in Python, so a pass is cut there into one tape before it and one after.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor

from kvferry_kernels.cpu import (
    attention,
    latent,
    linear,
    mixture,
    pages,
    rowwise,
    sampling,
    scoring,
    selection,
    sharing,
)
from kvferry_kernels.cpu.compiler import STORED_TYPES
from kvferry_kernels.cpu.cores import CoreTable, usable_cores
from kvferry_kernels.cpu.linear import PackedWeight
from kvferry_kernels.cpu.memory import Arena, Scratch
from kvferry_kernels.cpu.tape import Tape
from kvferry_kernels.cpu.team import Team
from kvferry_kernels.interface import (
    Activation,
    Adjustments,
    Attend,
    Batch,
    Experts,
    Kernels,
    Latents,
    PagedKV,
    PagedRows,
    Rope,
    Router,
    SamplingRows,
)
from kvferry_kernels.matrices import Matrix

Result = TypeVar("Result")


class CpuKernels(Kernels[PackedWeight]):
    """Activations and arithmetic are float32, whatever the dtype of weights and KV. For use by one thread at a time."""

    layout = pages.LAYOUT
    kept_passes = 256  # Each takes a few KiB a layer, and saves milliseconds of recording.
    cheap_rereads = 2**62  # The rows of one seat read their context once, as a chunk does.

    def __init__(
        self,
        device: torch.device,
        dtype: torch.dtype,
        core_table: str | os.PathLike[str] | None = None,
        *,
        kv_dtype: torch.dtype | None = None,
    ) -> None:
        if dtype not in STORED_TYPES:
            raise ValueError(f"weights on a CPU are bfloat16, float16 or float32, not {dtype}")
        if kv_dtype not in (None, dtype, torch.float8_e4m3fn):
            raise ValueError(f"KV on a CPU is float8_e4m3fn or has the dtype of the weights, not {kv_dtype}")
        super().__init__(device, dtype, kv_dtype=kv_dtype)
        self.cores = usable_cores()
        self._table = CoreTable(core_table)
        self._team = Team(self.cores, self._table)
        self._weights = Arena()
        self._scratch = Scratch()
        self._adjusted = Scratch()  # No pass reclaims it. Fresh memory would cost a fault for each page, each step.
        self._recording: Tape | None = None
        self._recorded: list[Callable[[], object]] = []  # what the pass does before that tape
        # Now, so that no request waits for the compiler. What few models need is left to their first pass, in warm-up.
        for module in (attention, linear, mixture, pages, rowwise, sampling, scoring, sharing):
            for routine in module.ROUTINES:
                routine.address(self.kv_dtype if module in (attention, pages) else dtype)

    def pack(self, weight: Matrix, bias: Tensor | None = None) -> PackedWeight:
        return linear.pack(self._weights, self.dtype, weight, bias)

    def page_views(self, keys: Tensor, values: Tensor, kv_heads: int, head_dim: int) -> tuple[Tensor, Tensor]:
        return pages.page_views(keys, values, kv_heads, head_dim)

    def row_view(self, buffer: Tensor, size: int, *, scanned: bool = False) -> Tensor:
        return pages.scanned_view(buffer, size) if scanned else super().row_view(buffer, size)

    def embed(self, tokens: Tensor, weight: PackedWeight) -> Tensor:
        return self._do(linear.embed, tokens, weight)

    def linear(self, x: Tensor, weight: PackedWeight) -> Tensor:
        return self._do(linear.linear, x, weight)

    def linear_heads(self, x: Tensor, weight: PackedWeight) -> Tensor:
        return self._do(linear.linear_heads, x, weight)

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        return self._do(rowwise.layer_norm, x, weight, bias, eps)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, residual: Tensor | None = None) -> Tensor:
        return self._do(rowwise.rms_norm, x, weight, eps, residual)

    def add(self, x: Tensor, y: Tensor | None, scale: float = 1.0) -> Tensor:
        return self._do(rowwise.add, x, y, scale)

    def soft_cap(self, x: Tensor, cap: float) -> None:
        self._do(rowwise.soft_cap, x, cap)

    def rotation(self, positions: Tensor, rope: Rope) -> Tensor:
        return self._do(pages.rotation, positions, rope)

    def rotate(self, q: Tensor, cos_sin: Tensor) -> None:
        self._do(pages.rotate, q, cos_sin)

    def rope_and_store(self, q: Tensor, k: Tensor, v: Tensor, cos_sin: Tensor, cache: PagedKV, batch: Batch) -> None:
        self._do(pages.rope_and_store, q, k, v, cos_sin, cache, batch)

    def attention(self, q: Tensor, cache: PagedKV, batch: Batch, attend: Attend) -> Tensor:
        return self._do(attention.attention, q, cache, batch, attend)

    def store_rows(self, x: Tensor, cache: PagedRows, batch: Batch) -> None:
        self._do(pages.store_rows, x, cache, batch)

    def select(self, q: Tensor, head_weights: Tensor, keys: PagedRows, batch: Batch, top_k: int) -> Tensor:
        return self._do(selection.select, q, head_weights, keys, batch, top_k)

    def latent_attention(
        self, q: Tensor, q_rotary: Tensor, cache: Latents, batch: Batch, scale: float, selected: Tensor | None = None
    ) -> Tensor:
        return self._do(latent.latent_attention, q, q_rotary, cache, batch, scale, selected)

    def gated(self, gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
        return self._do(rowwise.gated, gate, up, activation)

    def route(self, logits: Tensor, router: Router) -> tuple[Tensor, Tensor]:
        return self._do(mixture.route, logits, router)

    def experts(self, x: Tensor, experts: Experts[PackedWeight], chosen: Tensor, shares: Tensor) -> Tensor:
        return self._do(mixture.experts, x, experts, chosen, shares)

    def take_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        return self._do(rowwise.take_rows, x, rows)

    def put_rows(self, x: Tensor, out: Tensor, places: Tensor) -> None:
        self._do(rowwise.put_rows, x, out, places)

    def adjust(self, logits: Tensor, adjustments: Adjustments) -> Tensor:
        return self._do(scoring.adjust, logits, adjustments, scratch=self._adjusted)

    def sample(self, logits: Tensor, rows: SamplingRows) -> Tensor:
        return self._do(sampling.sample, logits, rows)

    def score(self, logits: Tensor, tokens: Tensor, top: int) -> tuple[Tensor, Tensor]:
        return self._do(scoring.score, logits, tokens, top)

    def run(self, forward: Callable[[], Tensor]) -> Tensor:
        return self.capture(forward)()

    def capture(self, forward: Callable[[], Tensor]) -> Callable[[], Tensor]:
        self._scratch.begin_pass()
        self._recording, parts = Tape(self.dtype, self.cores, self._scratch), self._recorded
        try:
            result = forward()
            self._cut(self._recording)
        finally:
            self._recording, self._recorded = None, []

        def replay() -> Tensor:
            for part in parts:
                part()
            return result

        return replay

    @contextmanager
    def busy(self) -> Iterator[None]:
        with self._table.claim():
            yield

    def _empty(self, like: Tensor, *shape: int) -> Tensor:
        return self._recording.empty(*shape).view(like.dtype) if self._recording else like.new_empty(shape)

    def _in_turn(self, action: Callable[..., object], *tensors: Tensor) -> None:
        if self._recording is None:
            action(*tensors)
        else:
            self._cut(self._recording)
            views = [self._scratch.unclaimed(tensor) for tensor in tensors]
            self._recorded.append(lambda: action(*views))

    def _cut(self, tape: Tape) -> None:
        if tape.most_tasks:
            self._recorded.append(lambda: self._team.run(tape))
            self._recording = Tape(self.dtype, self.cores, self._scratch)

    def _do(self, operation: Callable[..., Result], *arguments: Any, scratch: Scratch | None = None) -> Result:
        if self._recording is not None:
            return operation(self._recording, *arguments)
        tape = Tape(self.dtype, self.cores, scratch)
        result = operation(tape, *arguments)
        self._team.run(tape)
        return result
