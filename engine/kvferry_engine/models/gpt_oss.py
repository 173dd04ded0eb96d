"""gpt-oss: alternating sliding and full layers, attention sinks, and experts in every layer."""

from __future__ import annotations

from torch import Tensor
from transformers import PreTrainedConfig

from kvferry_engine.models.attention import Attention
from kvferry_engine.models.decoder import Decoder, Layer
from kvferry_engine.models.layers import Mixture
from kvferry_engine.models.reaches import layer_reaches
from kvferry_engine.models.rope import load_rope
from kvferry_engine.models.weights import Weights
from kvferry_kernels.interface import ClampedSwiglu, Experts, Router
from kvferry_protocol.reach import Reach


def build(config: PreTrainedConfig, weights: Weights) -> Decoder:
    rope = load_rope(config, weights.kernels.device)

    def layer(weights: Weights, reach: Reach) -> Layer:
        sinks = weights.vector("self_attn.sinks", config.num_attention_heads)
        attention = Attention.load(weights / "self_attn", config, reach, rope, sinks=sinks)
        return Layer.load(weights, config, attention, _mixture(weights / "mlp", config))

    layers = [layer(weights / "model.layers" / n, reach) for n, reach in enumerate(layer_reaches(config))]
    return Decoder(weights, config, layers)


def _mixture(weights: Weights, config: PreTrainedConfig) -> Mixture:
    count, hidden, inner = config.num_local_experts, config.hidden_size, config.intermediate_size
    pack, stack = weights.kernels.pack, (weights / "experts").tensor

    def gate_then_up(name: str, *shape: int) -> Tensor:
        """The checkpoint alternates the two along its last dimension."""
        return stack(name, *shape, 2 * inner).unflatten(-1, (inner, 2)).mT.flatten(-2)

    experts = Experts(
        pack(gate_then_up("gate_up_proj", count, hidden).mT, gate_then_up("gate_up_proj_bias", count)),
        pack(stack("down_proj", count, inner, hidden).mT, stack("down_proj_bias", count, hidden)),
        ClampedSwiglu(getattr(config, "swiglu_alpha", 1.702), getattr(config, "swiglu_limit", 7.0)),
    )
    scorer = weights.linear(hidden, {"router": count}, bias=True)
    return Mixture(scorer, Router(config.num_experts_per_tok, "softmax"), experts)
