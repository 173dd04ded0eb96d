"""Phi-3, Phi-3.5-mini and Phi-4: Llama with fused projections, and a rotation that may leave a head's end alone."""

from __future__ import annotations

from functools import cache

from transformers import PreTrainedConfig

from kvferry_engine.models.attention import Attention
from kvferry_engine.models.decoder import Decoder
from kvferry_engine.models.layers import GatedMlp
from kvferry_engine.models.llama import load_layers
from kvferry_engine.models.weights import Weights
from kvferry_kernels.interface import Rope
from kvferry_protocol.reach import Reach


def build(config: PreTrainedConfig, weights: Weights) -> Decoder:
    if config.sliding_window and config.sliding_window >= config.max_position_embeddings:
        config.sliding_window = None  # the long-context configs have a window that no request fills

    @cache  # layers that share a rope share its rotation
    def still(rope: Rope) -> Rope:
        return Rope(rope.frequencies.new_zeros(config.head_dim // 2))

    def attention(weights: Weights, config: PreTrainedConfig, reach: Reach, rope: Rope) -> Attention:
        loaded = Attention.load(weights, config, reach, rope, fused="qkv_proj")
        if 2 * len(rope.frequencies) < config.head_dim:
            loaded.partial_rope, loaded.rope = rope, still(rope)
        return loaded

    return Decoder(weights, config, load_layers(config, weights, attention, _fused_mlp))


def _fused_mlp(layer: Weights, config: PreTrainedConfig, index: int) -> GatedMlp:
    return GatedMlp(layer / "mlp", config.hidden_size, config.intermediate_size, config.hidden_act, fused=True)
