"""Llama 4's text model: rotated layers that attend within a chunk, full layers without positions, and experts."""

from __future__ import annotations

from dataclasses import replace

import torch
from transformers import PreTrainedConfig

from kvferry_engine.models.attention import Attention
from kvferry_engine.models.decoder import Decoder, Layer
from kvferry_engine.models.layers import GatedMlp, Mixture, Norm, activation_named
from kvferry_engine.models.reaches import layer_reaches
from kvferry_engine.models.rope import load_rope
from kvferry_engine.models.weights import Weights
from kvferry_kernels.interface import Rope, Router
from kvferry_protocol.reach import Reach


def build(config: PreTrainedConfig, weights: Weights) -> Decoder:
    kernels, head_dim = weights.kernels, config.head_dim
    rope = load_rope(config, kernels.device)
    no_rope = Rope(torch.zeros_like(rope.frequencies))
    temperature = replace(no_rope, growth=config.attn_scale, period=config.floor_scale)
    if config.use_qk_norm:
        rope = replace(rope, magnitude=1.0)  # the norm follows the rotation there, and comes before it here

    def layer(index: int, reach: Reach) -> Layer:
        own, rotated = weights / "model.layers" / index, config.no_rope_layers[index]
        attention = Attention.load(own / "self_attn", config, reach, rope if rotated else no_rope, interleaved=True)
        if rotated and config.use_qk_norm:
            attention.q_norm = attention.k_norm = Norm.unscaled(kernels, head_dim, config.rms_norm_eps)
        if not rotated and config.attn_temperature_tuning:
            attention.q_rope = temperature
        if index in config.moe_layers:
            return Layer.load(own, config, attention, _mixture(own / "feed_forward", config))
        mlp = GatedMlp(own / "feed_forward", config.hidden_size, config.intermediate_size_mlp, config.hidden_act)
        return Layer.load(own, config, attention, mlp)

    return Decoder(weights, config, [layer(index, reach) for index, reach in enumerate(layer_reaches(config))])


def _mixture(weights: Weights, config: PreTrainedConfig) -> Mixture:
    count, hidden, inner = config.num_local_experts, config.hidden_size, config.intermediate_size
    activation = activation_named(config.hidden_act)
    experts = (weights / "experts").stacked_experts(count, hidden, inner, activation, transposed=True)
    router = Router(config.num_experts_per_tok, "sigmoid")
    shared = GatedMlp(weights / "shared_expert", hidden, inner, config.hidden_act)
    return Mixture(weights.scorer("router", count, hidden), router, replace(experts, shares_scale_input=True), shared)
