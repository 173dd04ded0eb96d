"""gpt-oss: alternating sliding and full layers, attention sinks, and experts in every layer."""

from __future__ import annotations

from transformers import PreTrainedConfig

from kvferry_engine.models.attention import Attention
from kvferry_engine.models.decoder import Decoder, Layer
from kvferry_engine.models.layers import Mixture
from kvferry_engine.models.reaches import layer_reaches
from kvferry_engine.models.rope import load_rope
from kvferry_engine.models.weights import Weights
from kvferry_kernels.interface import ClampedSwiglu, Router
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
    activation = ClampedSwiglu(getattr(config, "swiglu_alpha", 1.702), getattr(config, "swiglu_limit", 7.0))
    experts = (weights / "experts").stacked_experts(
        count, hidden, inner, activation, transposed=True, alternating=True, bias=True
    )
    return Mixture(
        weights.scorer("router", count, hidden, bias=True), Router(config.num_experts_per_tok, "softmax"), experts
    )
