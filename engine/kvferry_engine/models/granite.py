"""Granite: Llama with multipliers on its embeddings, attention scores, layer outputs and logits.

Only norms read the residual, and they undo any scale. So it is kept divided by the layers' multiplier, with epsilon
divided to match, and the layers run as Llama's do. The last norm takes in the divisor of the logits.
"""

from __future__ import annotations

from copy import copy
from dataclasses import replace
from functools import partial

from torch import Tensor
from transformers import PreTrainedConfig

from kvferry_engine.models.attention import Attention
from kvferry_engine.models.decoder import Decoder
from kvferry_engine.models.layers import Norm
from kvferry_engine.models.llama import load_layers
from kvferry_engine.models.stream import Stream
from kvferry_engine.models.weights import Weights
from kvferry_kernels.interface import Batch
from kvferry_protocol.errors import SetupError


class Granite(Decoder):
    def __init__(self, config: PreTrainedConfig, weights: Weights) -> None:
        for field in ("attention_multiplier", "residual_multiplier", "logits_scaling"):
            if not getattr(config, field) > 0:
                raise SetupError(f"the config's {field} must be above 0, not {getattr(config, field)!r}")
        config = copy(config)
        config.rms_norm_eps /= config.residual_multiplier**2
        layers = load_layers(config, weights, partial(Attention.load, scale=config.attention_multiplier))
        norm = Norm.load(weights / "model.norm", config.hidden_size, config.rms_norm_eps)
        super().__init__(weights, config, layers, replace(norm, scale=norm.scale / config.logits_scaling))
        self._embedding_scale = config.embedding_multiplier / config.residual_multiplier

    def begin(self, tokens: Tensor, batch: Batch) -> Stream:
        stream = super().begin(tokens, batch)
        stream.residual = self.kernels.add(stream.residual, None, self._embedding_scale)
        return stream
