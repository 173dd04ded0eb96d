"""A tiny config for each family but Llama. Between them they use every feature that published ones do."""

from tests.tiny_models import save_tiny_model

SLIDING, FULL = "sliding_attention", "full_attention"
GEMMA4 = {"global_head_dim": 32, "final_logit_softcapping": 3.0, "hidden_size_per_layer_input": 0}
DEEPSEEK = {
    "num_hidden_layers": 3,
    "num_key_value_heads": 4,
    "q_lora_rank": 48,
    "kv_lora_rank": 32,
    "qk_rope_head_dim": 16,
    "qk_nope_head_dim": 24,
    "v_head_dim": 16,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 24,
    "n_routed_experts": 12,
    "n_group": 4,
    "topk_group": 2,
    "num_experts_per_tok": 3,
    "rope_scaling": {
        "rope_type": "yarn",
        "factor": 40.0,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
        "original_max_position_embeddings": 128,
    },
    "max_position_embeddings": 5120,
}

FAMILIES = {
    "mistral": ("mistral", {}),
    "gpt-oss": (
        "gpt_oss",
        {"num_local_experts": 6, "num_experts_per_tok": 2, "swiglu_limit": 1.0, "max_position_embeddings": 131072},
    ),
    "gemma3": (
        "gemma3_text",
        {
            "num_hidden_layers": 4,
            "sliding_window_pattern": 3,
            "query_pre_attn_scalar": 12,
            "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        },
    ),
    "gemma4-shared": (
        "gemma4_text",
        GEMMA4
        | {
            "num_hidden_layers": 5,
            "layer_types": [SLIDING, FULL, SLIDING, SLIDING, FULL],
            "num_kv_shared_layers": 2,
            "use_double_wide_mlp": True,
            "hidden_size_per_layer_input": 8,
            "vocab_size_per_layer_input": 49152,
        },
    ),
    "gemma4-experts": (
        "gemma4_text",
        GEMMA4
        | {
            "num_hidden_layers": 3,
            "attention_k_eq_v": True,
            "num_global_key_value_heads": 1,
            "global_head_dim": 64,
            "enable_moe_block": True,
            "num_experts": 6,
            "top_k_experts": 3,
            "moe_intermediate_size": 24,
        },
    ),
    "llama4": (
        "llama4_text",
        {
            "num_hidden_layers": 4,
            "no_rope_layer_interval": 2,
            "interleave_moe_layer_step": 2,
            "num_local_experts": 4,
            "intermediate_size_mlp": 80,
            "floor_scale": 20,
            "attn_scale": 0.5,
        },
    ),
    "deepseek_v3": ("deepseek_v3", DEEPSEEK),
    # With few index heads, many positions score exactly 0, and transformers breaks those ties in no fixed way.
    "deepseek_v32": ("deepseek_v32", DEEPSEEK | {"index_n_heads": 32, "index_head_dim": 32}),
}

QWEN3_MOE = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 24, "num_hidden_layers": 4}
# These store KV as Llama or Mistral does, so the tests of caches and handovers have nothing to learn from them.
LLAMA_LIKE = {
    "qwen2": ("qwen2", {"use_sliding_window": True, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"head_dim": 32, "attention_bias": True}),
    "qwen3-moe": ("qwen3_moe", QWEN3_MOE | {"norm_topk_prob": True, "use_sliding_window": True}),
    "qwen3-moe-mixed": (
        "qwen3_moe",
        QWEN3_MOE | {"norm_topk_prob": False, "decoder_sparse_step": 2, "mlp_only_layers": [3]},
    ),
    "mixtral": ("mixtral", {"num_local_experts": 4}),
    "phi3": ("phi3", {}),
    "phi3-partial": ("phi3", {"partial_rotary_factor": 0.75}),
    "granite": (
        "granite",
        {
            "embedding_multiplier": 3.0,
            "attention_multiplier": 0.4,
            "residual_multiplier": 0.22,
            "logits_scaling": 0.5,
            "rms_norm_eps": 0.01,
            "attention_bias": True,
            "mlp_bias": True,
        },
    ),
}
EVERY_FAMILY = FAMILIES | LLAMA_LIKE


def family_config(family, window):
    """The model type and config of a family whose local or sparse layers see `window` tokens."""
    model_type, config = EVERY_FAMILY[family]
    # With tied embeddings, a tiny random model only repeats its last token.
    return model_type, config | {window_field(family): window, "tie_word_embeddings": False}


def window_field(family):
    fields = {"llama4": "attention_chunk_size", "deepseek_v3": "index_topk", "deepseek_v32": "index_topk"}
    return fields.get(family, "sliding_window")  # DeepSeek V3 has no use for its field


def save_family(folder, family, window, **overrides):
    model_type, config = family_config(family, window)
    model = save_tiny_model(folder, model_type, **config | overrides)
    for layer in model.model.layers if model_type == "gpt_oss" else ():
        layer.mlp.experts.limit = model.config.swiglu_limit  # transformers 5.17 ignores the field
    return model
