"""Binds the Triton kernels to the interface. Plain products and lookups stay with PyTorch, as in the reference."""

from __future__ import annotations

from collections.abc import Callable

import torch
import triton
from torch import Tensor

from kvferry_kernels.interface import (
    Activation,
    Adjustments,
    Attend,
    Batch,
    Experts,
    Latents,
    PagedKV,
    PagedRows,
    Rope,
    Router,
    SamplingRows,
)
from kvferry_kernels.matrices import Matrix, Quantized
from kvferry_kernels.reference import DenseWeight, ReferenceKernels
from kvferry_kernels.triton import (
    attention,
    elementwise,
    latent,
    products,
    quantized,
    rowwise,
    sampling,
    scoring,
    selection,
)
from kvferry_kernels.triton.card import Card
from kvferry_kernels.triton.experts import mix, route
from kvferry_kernels.triton.graphs import GraphPool
from kvferry_kernels.triton.rows import put_rows, store_rows
from kvferry_kernels.triton.single_rows import attend_single_rows


class TritonKernels(ReferenceKernels):
    """Activations have the dtype of the weights; sums and softmaxes are float32."""

    def __init__(
        self, device: torch.device, dtype: torch.dtype, card: Card | None = None, *, kv_dtype: torch.dtype | None = None
    ) -> None:
        super().__init__(device, dtype, kv_dtype=kv_dtype)
        self._graphs = GraphPool(device) if device.type == "cuda" else None
        self._card = card or Card.of(device)
        self._used: set[int] = set()  # the addresses of the weights that have compiled their kernels

    def _first_use(self, weight: DenseWeight) -> bool:
        address = weight.matrix.data_ptr()
        first = address not in self._used
        self._used.add(address)
        return first

    def pack(self, weight: Matrix, bias: Tensor | None = None) -> DenseWeight:
        if isinstance(weight, Quantized):
            return quantized.pack(weight, bias, self.device, self.dtype, self._card)
        return super().pack(weight, bias)

    def page_views(self, keys: Tensor, values: Tensor, kv_heads: int, head_dim: int) -> tuple[Tensor, Tensor]:
        if keys.stride() != values.stride() or keys.stride(1) != 1:
            raise ValueError(
                f"keys and values need contiguous pages at one stride, not {keys.stride()} and {values.stride()}"
            )
        return super().page_views(keys, values, kv_heads, head_dim)

    def embed(self, tokens: Tensor, weight: DenseWeight) -> Tensor:
        if isinstance(weight, quantized.CodedWeight):
            return quantized.embed(tokens, weight, self.dtype)
        return super().embed(tokens, weight)

    def linear(self, x: Tensor, weight: DenseWeight) -> Tensor:
        if isinstance(weight, quantized.CodedWeight):
            return quantized.linear(x, weight, self._card, first=self._first_use(weight))
        return super().linear(x, weight)

    def wide_linear(self, x: Tensor, weight: DenseWeight) -> Tensor:
        return products.wide_linear(x, weight)

    def linear_heads(self, x: Tensor, weight: DenseWeight) -> Tensor:
        return products.linear_heads(x, weight)

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        return rowwise.layer_norm(x, weight, bias, eps)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, residual: Tensor | None = None) -> Tensor:
        return rowwise.rms_norm(x, weight, eps, residual)

    def add(self, x: Tensor, y: Tensor | None, scale: float = 1.0) -> Tensor:
        return elementwise.add(x, y, scale)

    def soft_cap(self, x: Tensor, cap: float) -> None:
        elementwise.soft_cap(x, cap)

    def rotation(self, positions: Tensor, rope: Rope) -> Tensor:
        return rowwise.rotation(positions, rope)

    def rotate(self, q: Tensor, cos_sin: Tensor) -> None:
        rowwise.rotate(q, cos_sin)

    def rope_and_store(self, q: Tensor, k: Tensor, v: Tensor, cos_sin: Tensor, cache: PagedKV, batch: Batch) -> None:
        rowwise.rope_and_store(q, k, v, cos_sin, cache, batch)

    def attention(self, q: Tensor, cache: PagedKV, batch: Batch, attend: Attend) -> Tensor:
        out = q.new_empty(q.shape)
        if batch.single_rows:
            attend_single_rows(out, q, cache, batch, attend, self._card)
        if batch.single_rows < len(q):
            attention.attend_chunks(out, q, cache, batch, attend, self._card)
        return out.flatten(1)

    def store_rows(self, x: Tensor, cache: PagedRows, batch: Batch) -> None:
        store_rows(x, cache, batch)

    def select(self, q: Tensor, head_weights: Tensor, keys: PagedRows, batch: Batch, top_k: int) -> Tensor:
        return selection.select(q, head_weights, keys, batch, top_k, self._card)

    def latent_attention(
        self, q: Tensor, q_rotary: Tensor, cache: Latents, batch: Batch, scale: float, selected: Tensor | None = None
    ) -> Tensor:
        return latent.latent_attention(q, q_rotary, cache, batch, scale, selected, self._card)

    def gated(self, gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
        return elementwise.gated(gate, up, activation)

    def route(self, logits: Tensor, router: Router) -> tuple[Tensor, Tensor]:
        return route(logits, router)

    def experts(self, x: Tensor, experts: Experts[DenseWeight], chosen: Tensor, shares: Tensor) -> Tensor:
        return mix(x, experts, chosen, shares, self._card, first=self._first_use(experts.down))

    def put_rows(self, x: Tensor, out: Tensor, places: Tensor) -> None:
        put_rows(x, out, places)

    def adjust(self, logits: Tensor, adjustments: Adjustments) -> Tensor:
        return scoring.adjust(logits, adjustments)

    def sample(self, logits: Tensor, rows: SamplingRows) -> Tensor:
        return sampling.sample(logits, rows)

    def score(self, logits: Tensor, tokens: Tensor, top: int) -> tuple[Tensor, Tensor]:
        return scoring.score(logits, tokens, top)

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
