"""DeepSeek V3: latent attention, and experts chosen by group after a few dense layers. V3.2 adds an indexer.

The checkpoint's last layer, which predicts a second token, lies beyond `num_hidden_layers` and is never read.
"""

from __future__ import annotations

import torch
from transformers import PreTrainedConfig

from kvferry_engine.models.decoder import Decoder, Layer
from kvferry_engine.models.latent import Indexer, LatentAttention
from kvferry_engine.models.layers import GatedMlp, Mixture, activation_named
from kvferry_engine.models.rope import load_rope
from kvferry_engine.models.weights import Weights
from kvferry_kernels.interface import Grouping, Router
from kvferry_protocol.errors import SetupError

# transformers passes over these fields, and would run another model than the config describes.
_ONLY = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}


def build(config: PreTrainedConfig, weights: Weights) -> Decoder:
    sparse, routed = config.model_type == "deepseek_v32", _routed_layers(config)
    if any(routed):
        _check_routing(config)
    if sparse:
        _check_indexer(config)
    rope = load_rope(config, weights.kernels.device)

    def layer(weights: Weights, routes: bool) -> Layer:
        indexer = Indexer(weights / "self_attn.indexer", config) if sparse else None
        attention = LatentAttention(weights / "self_attn", config, rope, indexer)
        if routes:
            return Layer.load(weights, config, attention, _mixture(weights / "mlp", config))
        mlp = GatedMlp(weights / "mlp", config.hidden_size, config.intermediate_size, config.hidden_act)
        return Layer.load(weights, config, attention, mlp)

    return Decoder(weights, config, [layer(weights / "model.layers" / n, routes) for n, routes in enumerate(routed)])


def _routed_layers(config: PreTrainedConfig) -> list[bool]:
    if types := getattr(config, "mlp_layer_types", None):
        return [kind == "sparse" for kind in types]
    return [index >= (config.first_k_dense_replace or 0) for index in range(config.num_hidden_layers)]


def _mixture(weights: Weights, config: PreTrainedConfig) -> Mixture:
    count, hidden, inner = config.n_routed_experts, config.hidden_size, config.moe_intermediate_size
    experts = (weights / "experts").experts(count, hidden, inner, activation_named(config.hidden_act))
    bias = weights.vector("gate.e_score_correction_bias", count)
    grouping = Grouping(config.n_group, config.topk_group, bias, bool(config.norm_topk_prob))
    scales = torch.full_like(bias, config.routed_scaling_factor)
    router = Router(config.num_experts_per_tok, "sigmoid", scales, grouping)
    shared_inner = inner * config.n_shared_experts
    shared = GatedMlp(weights / "shared_experts", hidden, shared_inner, config.hidden_act) if shared_inner else None
    return Mixture(weights.scorer("gate", count, hidden), router, experts, shared, wide_logits=True)


def _check_routing(config: PreTrainedConfig) -> None:
    for field, only in _ONLY.items():
        if (value := getattr(config, field, only)) != only:
            raise SetupError(f"the config's {field} is {value!r}, which is not supported; only {only!r} is")
    count, groups = config.n_routed_experts, config.n_group
    _check_range(config, "n_group", 1, count // 2, "half of n_routed_experts")
    if count % groups:
        raise SetupError(f"the config's n_group of {groups} does not divide its n_routed_experts of {count}")
    _check_range(config, "topk_group", 1, groups, "n_group")
    _check_range(config, "num_experts_per_tok", 1, config.topk_group * count // groups, "those in topk_group groups")


def _check_indexer(config: PreTrainedConfig) -> None:
    for field in ("index_topk", "index_n_heads", "q_lora_rank"):
        if not isinstance(value := getattr(config, field), int) or value < 1:
            raise SetupError(f"the config's {field} must be 1 or more, not {value!r}")
    _check_range(config, "qk_rope_head_dim", 2, config.index_head_dim, "index_head_dim")


def _check_range(config: PreTrainedConfig, field: str, least: int, most: int, bound: str) -> None:
    if not isinstance(value := getattr(config, field), int) or not least <= value <= most:
        raise SetupError(f"the config's {field} must be from {least} to {most} ({bound}), not {value!r}")
