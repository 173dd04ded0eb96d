"""Llama 1 to 3 and models of the same architecture, such as SmolLM2. Mistral is Llama with a sliding window.

A family that differs from Llama only in its attention or its feed-forward layers gives its own to `load_layers`.
"""

from __future__ import annotations

from collections.abc import Callable

from transformers import PreTrainedConfig

from kvferry_engine.models.attention import Attention
from kvferry_engine.models.decoder import Decoder, Layer
from kvferry_engine.models.layers import GatedMlp, Mixture
from kvferry_engine.models.reaches import layer_reaches
from kvferry_engine.models.rope import load_rope
from kvferry_engine.models.weights import Weights
from kvferry_kernels.interface import Rope
from kvferry_protocol.reach import Reach


def build(config: PreTrainedConfig, weights: Weights) -> Decoder:
    return Decoder(weights, config, load_layers(config, weights))


def dense_mlp(layer: Weights, config: PreTrainedConfig, index: int) -> GatedMlp:
    bias = getattr(config, "mlp_bias", False)
    return GatedMlp(layer / "mlp", config.hidden_size, config.intermediate_size, config.hidden_act, bias=bias)


def load_layers(
    config: PreTrainedConfig,
    weights: Weights,
    attention: Callable[[Weights, PreTrainedConfig, Reach, Rope], Attention] = Attention.load,
    mlp: Callable[[Weights, PreTrainedConfig, int], GatedMlp | Mixture] = dense_mlp,
) -> list[Layer]:
    """`attention` is given a layer's `self_attn`, and `mlp` the whole layer and its index."""
    config.head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    rope = load_rope(config, weights.kernels.device)

    def layer(index: int, reach: Reach) -> Layer:
        own = weights / "model.layers" / index
        return Layer.load(own, config, attention(own / "self_attn", config, reach, rope), mlp(own, config, index))

    return [layer(index, reach) for index, reach in enumerate(layer_reaches(config))]
