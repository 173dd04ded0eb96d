"""The norms and feed-forward layers that families share."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor
from transformers import PreTrainedConfig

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
    def __init__(
        self, weights: Weights, hidden: int, inner: int, activation: str, *, bias: bool = False, fused: bool = False
    ) -> None:
        self._activation = activation_named(activation)
        self._gate_up, self._down, self._inner = weights.gated_pair(hidden, inner, bias=bias, fused=fused)

    def __call__(self, x: Tensor, stream: Stream) -> Tensor:
        return stream.after_feed_forward(self.part(stream.before_feed_forward(x), stream.kernels))

    def part(self, x: Tensor, kernels: Kernels[Any]) -> Tensor:
        """What this rank adds to the output."""
        gate, up = kernels.linear(x, self._gate_up).split_with_sizes((self._inner, self._inner), 1)
        return kernels.linear(kernels.gated(gate, up, self._activation), self._down)


@dataclass(frozen=True, slots=True)
class Mixture:
    """A mixture of experts. Each rank has a slice of every expert, so all are equally busy whatever the routing."""

    scorer: Any  # the matrix that gives each expert's logit
    router: Router
    experts: Experts[Any]
    shared: GatedMlp | None = None  # an expert that every row takes
    wide_logits: bool = False  # the model was trained to route by float32 logits
    softmax_of_all: bool = False  # shares are taken before the choice, so the chosen ones sum to less than 1

    @classmethod
    def load(
        cls,
        weights: Weights,
        config: PreTrainedConfig,
        inner: int,
        names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj"),
    ) -> Self:
        """The plain kind: a softmax over the logits of `gate`, and numbered `experts` with matrices of these names."""
        count, top_k, hidden = config.num_local_experts, config.num_experts_per_tok, config.hidden_size
        if not 1 <= top_k <= count:
            raise SetupError(f"the config's num_experts_per_tok must be from 1 to its {count} experts, not {top_k}")
        experts = (weights / "experts").experts(count, hidden, inner, activation_named(config.hidden_act), names)
        return cls(weights.scorer("gate", count, hidden), Router(top_k, "softmax"), experts)

    def __call__(self, x: Tensor, stream: Stream, routed_by: Tensor | None = None) -> Tensor:
        kernels, x = stream.kernels, stream.before_feed_forward(x)
        score = kernels.wide_linear if self.wide_logits else kernels.linear
        logits = score(x if routed_by is None else stream.before_feed_forward(routed_by), self.scorer)
        chosen, shares = kernels.route(logits, self.router)
        if self.softmax_of_all:
            _, every_share = kernels.route(logits, Router(logits.shape[1], "softmax"))
            shares = every_share[:, : self.router.top_k]
        stream.capture("routed_experts", stream.own_rows(chosen))
        routed = kernels.experts(x, self.experts, chosen, shares)
        return stream.after_feed_forward(kernels.add(self.shared.part(x, kernels), routed) if self.shared else routed)
