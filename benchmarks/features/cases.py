"""What is timed: the options of a request, and models of one size in each family and format."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from tests.families import family_config

Fields = dict[str, Any]
OUTPUT_TOKENS = 16

_PARAMETERS = {
    "type": "object",
    "properties": {"city": {"type": "string"}, "days": {"type": "integer"}},
    "required": ["city", "days"],
    "additionalProperties": False,
}
_FUNCTION = {"name": "forecast", "description": "The weather to come.", "parameters": _PARAMETERS, "strict": True}
# An answer that has a grammar must be able to end, so only `min_tokens` can hold it to its length.
_TOOLS = {"tools": [{"type": "function", "function": _FUNCTION}], "ignore_eos": False, "min_tokens": OUTPUT_TOKENS}
# It leaves the tools out, so that a prompt is as long with them as without.
TEMPLATE = "{% if tools %}{% endif %}{% for message in messages %}{{ message.content }}{% endfor %}"

# In the Python API's words. Those with tools are chats.
OPTIONS: dict[str, Fields] = {
    "greedy": {"temperature": 0},
    "top-k": {"top_k": 50},
    "top-p": {"top_p": 0.9},
    "min-p": {"min_p": 0.05},
    "penalties": {"repetition_penalty": 1.1, "presence_penalty": 0.5, "frequency_penalty": 0.5},
    "logit-bias": {"logit_bias": {str(token): 1 for token in range(1000, 1300)}},
    "stop": {"stop": ["\n\nQuestion:", "</answer>", "The very end", "#####!"]},
    "logprobs-1": {"logprobs": 1},
    "logprobs-20": {"logprobs": 20},
    "prompt-logprobs": {"logprobs": 1, "prompt_logprobs": 1},
    "n-4": {"n": 4},
    "tools": _TOOLS,
    "tools-required": _TOOLS | {"tool_choice": "required"},
}

_SHAPE = {
    "vocab_size": 49152,
    "hidden_size": 512,
    "intermediate_size": 1536,
    "num_hidden_layers": 6,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 4096,
    "tie_word_embeddings": True,
    **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), 2),
}
# A token's experts are together as wide as a dense layer, so every model has about the same arithmetic to do.
_EXPERTS = {"num_experts_per_tok": 2, "num_local_experts": 8, "intermediate_size": 768}
_DEEPSEEK = {
    "num_key_value_heads": 8,
    "q_lora_rank": 192,
    "kv_lora_rank": 128,
    "qk_rope_head_dim": 32,
    "head_dim": 32,
    "qk_nope_head_dim": 64,
    "v_head_dim": 64,
    "moe_intermediate_size": 384,
    "n_routed_experts": 16,
    "max_position_embeddings": 5120,
}
_GEMMA4 = {"global_head_dim": 128, "layer_types": ["sliding_attention", "sliding_attention", "full_attention"] * 2}
_FAMILIES: dict[str, Fields] = {
    "mistral": {},
    "qwen2": {},
    "qwen3": {},
    "phi3": {},
    "granite": {},
    "gemma3": {},
    "gemma4-shared": _GEMMA4 | {"hidden_size_per_layer_input": 64, "use_double_wide_mlp": False},
    "gemma4-experts": _GEMMA4 | {"intermediate_size": 768, "moe_intermediate_size": 256, "num_experts": 12},
    "mixtral": _EXPERTS,
    "qwen3-moe": {"moe_intermediate_size": 512, "num_experts": 12},
    "gpt-oss": _EXPERTS | {"max_position_embeddings": 131072},
    "llama4": {"intermediate_size": 768, "intermediate_size_mlp": 1536, "num_local_experts": 8},
    "deepseek_v3": _DEEPSEEK,
    "deepseek_v32": _DEEPSEEK | {"index_n_heads": 4, "index_head_dim": 64},
}


@dataclass(frozen=True)
class Model:
    """Random weights in a config's shape, and the options that are timed on it besides the plain request."""

    config: Fields
    settings: Fields = field(default_factory=dict)
    options: dict[str, Fields] = field(default_factory=dict)


def _family(name: str) -> Fields:
    model_type, config = family_config(name, window=32)
    return {"model_type": model_type} | config | _SHAPE | _FAMILIES[name]


def _published(config: Fields, method: str, **fields: Any) -> Model:
    return Model(config | {"quantization_config": {"quant_method": method, **fields}})


_LLAMA = {"model_type": "llama"} | _SHAPE
_KINDS = "routed_experts", "dsa_topk_indices"
BASE = Model(_LLAMA, options=OPTIONS)
MODELS: dict[str, Model] = {
    **{name: Model(_family(name)) for name in _FAMILIES},
    **{name: Model(_LLAMA, {"quantization": name}) for name in ("int8", "fp8", "int4")},
    "fp8-kv": Model(_LLAMA, {"kv_cache_dtype": "fp8"}),
    "fp8-blocks": _published(_LLAMA, "fp8", weight_block_size=[128, 128]),
    "awq": _published(_LLAMA, "awq"),
    "gptq-8": _published(_LLAMA, "gptq", bits=8),
    "mxfp4": _published(_family("gpt-oss"), "mxfp4"),
    "deepseek_v32": Model(
        _family("deepseek_v32"),
        {f"enable_return_{kind}": True for kind in _KINDS},
        {"captures": {f"return_{kind}": True for kind in _KINDS}},
    ),
}
