"""Llama 1 to 3 and models of the same architecture, such as SmolLM2. Mistral is Llama with a sliding window."""

from __future__ import annotations

from transformers import PreTrainedConfig

from kvferry_engine.models.attention import Attention
from kvferry_engine.models.decoder import Decoder, Layer
from kvferry_engine.models.layers import GatedMlp
from kvferry_engine.models.reaches import layer_reaches
from kvferry_engine.models.rope import load_rope
from kvferry_engine.models.weights import Weights
from kvferry_protocol.reach import Full, Reach


def build(config: PreTrainedConfig, weights: Weights) -> Decoder:
    rope, bias = load_rope(config, weights.kernels.device), getattr(config, "mlp_bias", False)
    reaches = [Full()] * config.num_hidden_layers if config.model_type == "llama" else layer_reaches(config)

    def layer(weights: Weights, reach: Reach) -> Layer:
        mlp = GatedMlp(weights / "mlp", config.hidden_size, config.intermediate_size, config.hidden_act, bias=bias)
        return Layer.load(weights, config, Attention.load(weights / "self_attn", config, reach, rope), mlp)

    return Decoder(weights, config, [layer(weights / "model.layers" / n, reach) for n, reach in enumerate(reaches)])
