"""The norms and feed-forward layers that families share."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from kvferry_engine.models.stream import Stream
from kvferry_engine.models.weights import Weights
from kvferry_kernels.interface import Activation, Experts, Kernels, Router
from kvferry_protocol.errors import SetupError

_ACTIVATIONS: dict[str, Activation] = {"silu": "silu", "gelu_pytorch_tanh": "gelu_tanh"}


def activation_named(name: str) -> Activation:
    if name not in _ACTIVATIONS:
        raise SetupError(f"the activation {name!r} is not supported; these are: {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[name]


@dataclass(frozen=True, slots=True)
class Norm:
    kernels: Kernels[Any]
    scale: Tensor
    eps: float

    @classmethod
    def load(cls, weights: Weights, size: int, eps: float, offset: float = 0) -> Self:
        return cls(weights.kernels, weights.vector("weight", size) + offset, eps)

    @classmethod
    def unscaled(cls, kernels: Kernels[Any], size: int, eps: float) -> Self:
        return cls(kernels, torch.ones(size, device=kernels.device), eps)

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return self.kernels.rms_norm(x, self.scale, self.eps, residual)


class GatedMlp:
    def __init__(self, weights: Weights, hidden: int, inner: int, activation: str, *, bias: bool = False) -> None:
        self._activation, self._inner = activation_named(activation), inner
        self._gate_up = weights.linear(hidden, {"gate_proj": inner, "up_proj": inner}, bias=bias)
        self._down = weights.linear(inner, {"down_proj": hidden}, bias=bias)

    def __call__(self, x: Tensor, stream: Stream) -> Tensor:
        kernels = stream.kernels
        gate, up = kernels.linear(x, self._gate_up).split_with_sizes((self._inner, self._inner), 1)
        return kernels.linear(kernels.gated(gate, up, self._activation), self._down)


@dataclass(frozen=True, slots=True)
class Mixture:
    """A mixture of experts."""

    scorer: Any  # the matrix that gives each expert's logit
    router: Router
    experts: Experts[Any]
    shared: GatedMlp | None = None  # an expert that every row takes
    wide_logits: bool = False  # the model was trained to route by float32 logits

    def __call__(self, x: Tensor, stream: Stream, routed_by: Tensor | None = None) -> Tensor:
        kernels = stream.kernels
        score = kernels.wide_linear if self.wide_logits else kernels.linear
        chosen, shares = kernels.route(score(x if routed_by is None else routed_by, self.scorer), self.router)
        stream.capture("routed_experts", chosen)
        routed = kernels.experts(x, self.experts, chosen, shares)
        return kernels.add(self.shared(x, stream), routed) if self.shared else routed
