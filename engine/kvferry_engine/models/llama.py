"""Llama 1 to 3, and models of the same architecture such as SmolLM2."""

from __future__ import annotations

from transformers import PreTrainedConfig

from kvferry_engine.cache.layout import LayerCache
from kvferry_engine.models.decoder import Decoder, Layer
from kvferry_engine.models.layers import Attention, GatedMlp, Norm
from kvferry_engine.models.rope import load_rope
from kvferry_engine.models.weights import Weights
from kvferry_kernels.interface import Attend
from kvferry_protocol.reach import Full


def build(config: PreTrainedConfig, weights: Weights) -> Decoder:
    hidden, eps, head_dim = config.hidden_size, config.rms_norm_eps, config.head_dim
    q_size, kv_size = config.num_attention_heads * head_dim, config.num_key_value_heads * head_dim
    rope = load_rope(config, head_dim)

    def layer(weights: Weights) -> Layer:
        projections, bias = weights / "self_attn", config.attention_bias
        attention = Attention(
            weights.kernels,
            qkv=projections.linear(hidden, bias=bias, q_proj=q_size, k_proj=kv_size, v_proj=kv_size),
            output=projections.linear(q_size, bias=bias, o_proj=hidden),
            heads=config.num_attention_heads,
            stores=LayerCache(Full(), config.num_key_value_heads, head_dim),
            rope=rope,
            attend=Attend(head_dim**-0.5),
        )
        return Layer(
            Norm(weights / "input_layernorm", hidden, eps),
            attention,
            Norm(weights / "post_attention_layernorm", hidden, eps),
            GatedMlp(weights / "mlp", hidden, config.intermediate_size, config.hidden_act, bias=config.mlp_bias),
        )

    model = weights / "model"
    embedding = model.linear(hidden, embed_tokens=config.vocab_size)
    return Decoder(
        weights.kernels,
        embedding,
        [layer(model / "layers" / index) for index in range(config.num_hidden_layers)],
        Norm(model / "norm", hidden, eps),
        embedding if config.tie_word_embeddings else weights.linear(hidden, lm_head=config.vocab_size),
        row_values=4 * hidden + 3 * config.intermediate_size + 4 * q_size,
    )
