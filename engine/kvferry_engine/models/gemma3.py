"""Gemma 3's text model: mostly sliding layers, with a norm on both sides of each half of a layer."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from kvferry_engine.models.attention import Attention
from kvferry_engine.models.decoder import Decoder, Layer
from kvferry_engine.models.layers import GatedMlp, Norm
from kvferry_engine.models.reaches import layer_reaches
from kvferry_engine.models.rope import load_rope
from kvferry_engine.models.stream import Stream
from kvferry_engine.models.weights import Weights
from kvferry_kernels.interface import Batch, Kernels
from kvferry_protocol.errors import SetupError
from kvferry_protocol.reach import Reach

NORMS = ("input_layernorm", "pre_feedforward_layernorm", "post_attention_layernorm", "post_feedforward_layernorm")


def scaled_embedding(kernels: Kernels[Any], embedding: Tensor, width: int) -> Tensor:
    """Gemma scales by the root of an embedding's width, as rounded to the weights' dtype."""
    return kernels.add(embedding, None, torch.tensor(width**0.5, dtype=kernels.dtype).item())


@dataclass(frozen=True)
class GemmaLayer(Layer):
    after_attention: Norm
    after_mlp: Norm

    def finish(self, q: Tensor, stream: Stream) -> Tensor | None:
        return self.after_mlp(self.mlp(self.mlp_input(q, stream), stream))

    def mlp_input(self, q: Tensor, stream: Stream) -> Tensor:
        return stream.normed(self.mlp_norm, self.after_attention(self.attention.read(q, stream)))


class Gemma3(Decoder):
    def begin(self, tokens: Tensor, batch: Batch) -> Stream:
        stream = super().begin(tokens, batch)
        stream.residual = scaled_embedding(self.kernels, stream.residual, stream.residual.shape[1])
        return stream


def build(config: PreTrainedConfig, weights: Weights) -> Decoder:
    for field in ("use_bidirectional_attention", "attn_logit_softcapping"):
        if getattr(config, field):
            raise SetupError(f"the config sets {field}, which is not supported")
    reaches, hidden = layer_reaches(config), config.hidden_size
    ropes = {kind: load_rope(config, weights.kernels.device, kind) for kind in set(config.layer_types)}

    def norm(weights: Weights, size: int) -> Norm:
        return Norm.load(weights, size, config.rms_norm_eps, offset=1)

    def layer(index: int, reach: Reach) -> Layer:
        own, rope = weights / "model.layers" / index, ropes[config.layer_types[index]]
        attention = Attention.load(own / "self_attn", config, reach, rope, scale=config.query_pre_attn_scalar**-0.5)
        attention.q_norm = norm(own / "self_attn.q_norm", config.head_dim)
        attention.k_norm = norm(own / "self_attn.k_norm", config.head_dim)
        before_attention, before_mlp, after_attention, after_mlp = (norm(own / name, hidden) for name in NORMS)
        mlp = GatedMlp(own / "mlp", hidden, config.intermediate_size, config.hidden_activation)
        return GemmaLayer(before_attention, attention, before_mlp, mlp, after_attention, after_mlp)

    layers = [layer(index, reach) for index, reach in enumerate(reaches)]
    return Gemma3(weights, config, layers, norm(weights / "model.norm", hidden))
