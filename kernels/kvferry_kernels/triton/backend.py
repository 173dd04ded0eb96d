"""Binds the Triton kernels to the interface. Matrix products and row lookups stay with PyTorch, as in the reference."""

from __future__ import annotations

from collections.abc import Callable

import torch
import triton
from torch import Tensor

from kvferry_kernels.interface import Activation, Attend, Batch, PagedKV, SamplingRows
from kvferry_kernels.reference import ReferenceKernels
from kvferry_kernels.triton import attention, rowwise, sampling
from kvferry_kernels.triton.graphs import GraphPool


class TritonKernels(ReferenceKernels):
    """Activations have the dtype of the weights; sums and softmaxes are float32."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        on_gpu = device.type == "cuda"
        self._graphs = GraphPool(device) if on_gpu else None
        self._processors = torch.cuda.get_device_properties(device).multi_processor_count if on_gpu else 1

    def page_views(self, keys: Tensor, values: Tensor, kv_heads: int, head_dim: int) -> tuple[Tensor, Tensor]:
        if keys.stride() != values.stride() or keys.stride(1) != 1:
            raise ValueError(
                f"keys and values need contiguous pages at one stride, not {keys.stride()} and {values.stride()}"
            )
        return super().page_views(keys, values, kv_heads, head_dim)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, residual: Tensor | None = None) -> Tensor:
        return rowwise.rms_norm(x, weight, eps, residual)

    def rope_and_store(self, q: Tensor, k: Tensor, v: Tensor, cos_sin: Tensor, cache: PagedKV, batch: Batch) -> None:
        rowwise.rope_and_store(q, k, v, cos_sin, cache, batch)

    def attention(self, q: Tensor, cache: PagedKV, batch: Batch, attend: Attend) -> Tensor:
        out = q.new_empty(q.shape)
        if batch.single_rows:
            attention.attend_single_rows(out, q, cache, batch, attend, self._processors)
        if batch.single_rows < len(q):
            attention.attend_chunks(out, q, cache, batch, attend)
        return out.flatten(1)

    def gated(self, x: Tensor, activation: Activation) -> Tensor:
        return rowwise.gated(x, activation)

    def sample(self, logits: Tensor, rows: SamplingRows) -> Tensor:
        return sampling.sample(logits, rows)

    def run(self, forward: Callable[[], Tensor]) -> Tensor:
        # Triton launches on the calling thread's current device, wherever the tensors are.
        with torch.cuda.device(self.device if self._graphs else -1):
            return forward()

    def capture(self, forward: Callable[[], Tensor]) -> Callable[[], Tensor]:
        return self._graphs.capture(forward) if self._graphs else forward

    def captured_rows(self, rows: int) -> int:
        """1, 2, 4, 8, multiples of 8 up to 64, then four sizes to each doubling: 19 graphs reach 256 rows."""
        power: int = triton.next_power_of_2(rows)
        step = max(8, power // 8)
        return min(power, -(-rows // step) * step)
