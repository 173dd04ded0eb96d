"""Qwen2 is Llama with biased queries, keys and values. Qwen3 has a norm on each head instead, and may have experts."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from transformers import PreTrainedConfig

from kvferry_engine.models.attention import Attention
from kvferry_engine.models.decoder import Decoder
from kvferry_engine.models.layers import GatedMlp, Mixture, Norm
from kvferry_engine.models.llama import dense_mlp, load_layers
from kvferry_engine.models.weights import Weights
from kvferry_kernels.interface import Rope
from kvferry_protocol.logs import log
from kvferry_protocol.reach import Reach


def build_qwen2(config: PreTrainedConfig, weights: Weights) -> Decoder:
    if weights.kernels.kv_dtype.itemsize == 1:
        log.warning(
            "--kv-cache-dtype fp8 can ruin the answers of Qwen2 and Qwen2.5, whose keys have large biases; "
            "leave it out unless you have checked this model with it"
        )
    config.attention_bias = False  # some configs set it, but the output projection never has one
    return Decoder(weights, config, load_layers(config, weights, partial(Attention.load, qkv_bias=True)))


def build_qwen3(config: PreTrainedConfig, weights: Weights) -> Decoder:
    return Decoder(weights, config, load_layers(config, weights, _normed_attention))


def build_qwen3_moe(config: PreTrainedConfig, weights: Weights) -> Decoder:
    return Decoder(weights, config, load_layers(config, weights, _normed_attention, _sparse_or_dense))


def _normed_attention(weights: Weights, config: PreTrainedConfig, reach: Reach, rope: Rope) -> Attention:
    attention = Attention.load(weights, config, reach, rope)
    attention.q_norm = Norm.load(weights / "q_norm", config.head_dim, config.rms_norm_eps)
    attention.k_norm = Norm.load(weights / "k_norm", config.head_dim, config.rms_norm_eps)
    return attention


def _sparse_or_dense(layer: Weights, config: PreTrainedConfig, index: int) -> GatedMlp | Mixture:
    if index in config.mlp_only_layers or not config.num_experts or (index + 1) % config.decoder_sparse_step:
        return dense_mlp(layer, config, index)
    mixture = Mixture.load(layer / "mlp", config, config.moe_intermediate_size)
    return replace(mixture, softmax_of_all=not config.norm_topk_prob)
