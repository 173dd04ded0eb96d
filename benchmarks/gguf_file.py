"""Writes a SmolLM2 checkpoint as a GGUF file, so that llama.cpp is timed on the same weights as kvferry."""

from __future__ import annotations

import json
from pathlib import Path

import gguf
import torch
from safetensors.torch import load_file
from transformers import LlamaConfig

from benchmarks.client import BenchmarkError

_TYPES = gguf.GGMLQuantizationType


def write_gguf(folder: Path, target: Path, *, q8_0: bool = False) -> None:
    """Matrices are f16, or q8_0."""
    config = LlamaConfig.from_pretrained(folder)
    rope = json.loads(config.to_json_string(use_diff=False))["rope_parameters"]
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    if rope["rope_type"] != "default" or len(tokenizer["model"]["vocab"]) != config.vocab_size:
        raise BenchmarkError(f"{folder} is not shaped like SmolLM2; convert it with llama.cpp's script and pass --gguf")
    heads = config.num_attention_heads
    kv_heads = config.num_key_value_heads or heads

    writer = gguf.GGUFWriter(target, "llama")
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0 if q8_0 else gguf.LlamaFileType.MOSTLY_F16)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(heads)
    writer.add_head_count_kv(kv_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(rope["rope_theta"])
    _add_tokenizer(writer, tokenizer, json.loads((folder / "config.json").read_text()))

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for file in sorted(folder.glob("model*.safetensors")):
        for name, weight in load_file(file).items():
            if name.endswith(("q_proj.weight", "k_proj.weight")):
                weight = _pair_rotary_rows(weight, heads if "q_proj" in name else kv_heads)
            kind = (_TYPES.Q8_0 if q8_0 else _TYPES.F16) if weight.dim() == 2 else _TYPES.F32
            stored = gguf.quantize(weight.float().numpy(), kind)
            writer.add_tensor(f"{names.get_name(name.removesuffix('.weight'))}.weight", stored, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_tokenizer(writer: gguf.GGUFWriter, tokenizer: dict, config: dict) -> None:
    vocab = tokenizer["model"]["vocab"]
    special = {token["id"] for token in tokenizer["added_tokens"] if token["special"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(vocab, key=vocab.get))
    writer.add_token_types(
        [gguf.TokenType.CONTROL if i in special else gguf.TokenType.NORMAL for i in range(len(vocab))]
    )
    writer.add_token_merges(
        [pair if isinstance(pair, str) else " ".join(pair) for pair in tokenizer["model"]["merges"]]
    )
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)


def _pair_rotary_rows(weight: torch.Tensor, heads: int) -> torch.Tensor:
    """transformers rotates row i of a head with row i + half; llama.cpp rotates neighbours."""
    return weight.unflatten(0, (heads, 2, -1)).transpose(1, 2).flatten(0, 2)
