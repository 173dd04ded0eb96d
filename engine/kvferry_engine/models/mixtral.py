"""Mixtral: Mistral with experts in every layer."""

from __future__ import annotations

from transformers import PreTrainedConfig

from kvferry_engine.models.decoder import Decoder
from kvferry_engine.models.layers import Mixture
from kvferry_engine.models.llama import load_layers
from kvferry_engine.models.weights import Weights


def build(config: PreTrainedConfig, weights: Weights) -> Decoder:
    return Decoder(weights, config, load_layers(config, weights, mlp=_mixture))


def _mixture(layer: Weights, config: PreTrainedConfig, index: int) -> Mixture:
    return Mixture.load(layer / "block_sparse_moe", config, config.intermediate_size, ("w1", "w3", "w2"))
