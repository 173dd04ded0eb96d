"""The layers that families share."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from kvferry_engine.cache.layout import LayerCache
from kvferry_engine.models.rope import Rope
from kvferry_engine.models.weights import Weights
from kvferry_kernels.interface import Activation, Attend, Batch, Kernels, PagedKV
from kvferry_protocol.errors import SetupError

_ACTIVATIONS: dict[str, Activation] = {"silu": "silu", "gelu_pytorch_tanh": "gelu_tanh"}


class Norm:
    def __init__(self, weights: Weights, size: int, eps: float) -> None:
        self._kernels, self._scale, self._eps = weights.kernels, weights.vector("weight", size), eps

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return self._kernels.rms_norm(x, self._scale, self._eps, residual)


class GatedMlp:
    def __init__(self, weights: Weights, hidden: int, inner: int, activation: str, *, bias: bool = False) -> None:
        if activation not in _ACTIVATIONS:
            raise SetupError(f"the activation {activation!r} is not supported; these are: {', '.join(_ACTIVATIONS)}")
        self._kernels, self._activation = weights.kernels, _ACTIVATIONS[activation]
        self._gate_up = weights.linear(hidden, bias=bias, gate_proj=inner, up_proj=inner)
        self._down = weights.linear(inner, bias=bias, down_proj=hidden)

    def __call__(self, x: Tensor) -> Tensor:
        kernels = self._kernels
        return kernels.linear(kernels.gated(kernels.linear(x, self._gate_up), self._activation), self._down)


@dataclass(slots=True, eq=False)
class Attention:
    kernels: Kernels[Any]
    qkv: Any
    output: Any
    heads: int
    stores: LayerCache
    rope: Rope
    attend: Attend
    cache: PagedKV = field(init=False)  # these two are set once the cache is sized
    cos_sin: Tensor = field(init=False)

    def store(self, x: Tensor, batch: Batch) -> Tensor:
        """Write the rows' keys and values, and return their queries."""
        kv_heads = self.stores.kv_heads
        qkv = self.kernels.linear(x, self.qkv).view(len(x), -1, self.stores.head_dim)
        q, k, v = qkv.split_with_sizes((self.heads, kv_heads, kv_heads), 1)
        self.kernels.rope_and_store(q, k, v, self.cos_sin, self.cache, batch)
        return q

    def read(self, q: Tensor, batch: Batch) -> Tensor:
        return self.kernels.linear(self.kernels.attention(q, self.cache, batch, self.attend), self.output)
