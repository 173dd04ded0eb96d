"""Reads a model's config, and finds the family that builds it."""

from __future__ import annotations

import json
from collections.abc import Callable
from copy import deepcopy
from pathlib import Path
from typing import Any

from huggingface_hub.errors import StrictDataclassError
from transformers import AutoConfig, PreTrainedConfig

from kvferry_engine.models import deepseek, gemma3, gemma4, gpt_oss, granite, llama, llama4, mixtral, phi3, qwen
from kvferry_engine.models.decoder import Decoder
from kvferry_engine.models.reaches import check_patterns
from kvferry_engine.models.shards import check_parallel
from kvferry_engine.models.weights import Weights
from kvferry_kernels.ranks import ALONE, Ranks
from kvferry_protocol.errors import SetupError
from kvferry_protocol.logs import log
from kvferry_protocol.model_types import check_model_type

FAMILIES: dict[str, Callable[[PreTrainedConfig, Weights], Decoder]] = {
    "deepseek_v3": deepseek.build,
    "deepseek_v32": deepseek.build,
    "gemma3_text": gemma3.build,
    "gemma4_text": gemma4.build,
    "gemma4_unified_text": gemma4.build,
    "gpt_oss": gpt_oss.build,
    "granite": granite.Granite,
    "llama": llama.build,
    "llama4_text": llama4.build,
    "ministral": llama.build,
    "mistral": llama.build,
    "mixtral": mixtral.build,
    "phi3": phi3.build,
    "qwen2": qwen.build_qwen2,
    "qwen3": qwen.build_qwen3,
    "qwen3_moe": qwen.build_qwen3_moe,
}


def read_config(folder: Path, overrides: dict[str, Any]) -> dict[str, Any]:
    """The fields of config.json. An override goes to a multimodal model's `text_config` too."""
    try:
        fields = {**json.loads((folder / "config.json").read_bytes())}
        known = {*fields, *fields.get("text_config", ()), "rope_parameters", "rope_scaling", "rope_theta"}
        if unknown := sorted(set(overrides) - known):
            log.warning("--hf-overrides sets what config.json does not have; check the spelling: %s", unknown)
        if "text_config" not in fields:
            return _overridden(fields, overrides)
        own = {name: value for name, value in overrides.items() if name != "text_config"}
        return (
            fields | own | {"text_config": _overridden(fields["text_config"], own | overrides.get("text_config", {}))}
        )
    except (ValueError, TypeError) as error:
        raise SetupError(f"{folder / 'config.json'}, with --hf-overrides, is not a JSON object: {error}") from error


def _overridden(fields: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """RoPE's fields are merged by either of their names, or transformers would drop the config's or the override's."""
    if not fields.get("rope_parameters"):
        return fields | overrides
    others = dict(overrides)
    changes = (others.pop("rope_scaling", None) or {}) | (others.pop("rope_parameters", None) or {})
    if "type" in changes:
        changes["rope_type"] = changes.pop("type")
    if "rope_theta" in others:
        changes["rope_theta"] = others.pop("rope_theta")
    rope = fields["rope_parameters"]
    if "full_attention" not in rope:
        return fields | others | {"rope_parameters": rope | changes}
    by_type = changes if changes.keys() <= rope.keys() else {"full_attention": changes}
    return fields | others | {"rope_parameters": {kind: rope[kind] | by_type.get(kind, {}) for kind in rope}}


def parse_config(fields: dict[str, Any]) -> PreTrainedConfig:
    """The text model's config, with transformers' defaults."""
    check_model_type(fields.get("model_type"))
    fields = deepcopy(fields)
    text = fields.get("text_config", fields)
    check_patterns(text)
    if "attn_temperature_tuning" in text:  # the first Llama 4 checkpoints have 4 for true
        text["attn_temperature_tuning"] = bool(text["attn_temperature_tuning"])
    try:
        whole = AutoConfig.for_model(**fields)
    except (ValueError, TypeError, KeyError, StrictDataclassError) as error:
        raise SetupError(f"the model's config is not valid: {error}") from error
    config = whole.get_text_config()
    check_model_type(config.model_type, FAMILIES)
    if config.num_hidden_layers < 1:
        raise SetupError("the model's config is not valid: num_hidden_layers must be 1 or more")
    config.tie_word_embeddings = config.tie_word_embeddings or getattr(whole, "tie_word_embeddings", False)
    config.dtype = config.dtype or whole.dtype
    return config


def row_values(config: PreTrainedConfig, ranks: Ranks = ALONE) -> int:
    """A generous count of the activations that one row of a step has alive at once."""

    def field(*names: str) -> int:
        return max(getattr(config, name, 0) or 0 for name in names)

    experts = field("num_experts_per_tok", "top_k_experts")
    inner = field("intermediate_size", "intermediate_size_mlp") * (1 + field("use_double_wide_mlp"))
    per_expert = config.hidden_size + 3 * (field("moe_intermediate_size") or config.intermediate_size)
    layer_inputs = config.num_hidden_layers * field("hidden_size_per_layer_input")
    shared = 3 * field("n_shared_experts") * field("moe_intermediate_size")
    # In latent attention, each head's query and its result are both as wide as the latent.
    latent_head = 2 * (field("kv_lora_rank") + field("qk_head_dim") + field("v_head_dim"))
    indexer = field("index_n_heads") * (field("index_head_dim") + 1) + field("index_topk")
    latent = config.num_attention_heads * latent_head + 2 * field("q_lora_rank") + indexer
    # The other ranks' rows pass through this one's slice of the experts, which is narrower only on the inside.
    gathered = (ranks.size - 1) * (experts + 6) * config.hidden_size if ranks.dp_attention else 0
    return 12 * config.hidden_size + 3 * inner + experts * per_expert + shared + 4 * layer_inputs + latent + gathered


def build_model(config: PreTrainedConfig, weights: Weights) -> Decoder:
    check_parallel(config, weights.kernels.ranks.size, weights.kernels.ranks.dp_attention)
    return FAMILIES[config.model_type](config, weights)
