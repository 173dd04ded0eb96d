"""Checkpoints as the quantizing tools really save them, which is not always as transformers would."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from kvferry_protocol.errors import SetupError
from tests.engine.test_loading import load_from
from tests.engine.test_quantized import SMALL, assert_answers_like, quantize_checkpoint
from tests.families import save_family
from tests.tiny_models import save_tiny_model


def take_quantization_config(folder, move_to=None):
    fields = json.loads((folder / "config.json").read_text())
    config = fields.pop("quantization_config")
    (folder / "config.json").write_text(json.dumps(fields | ({move_to: config} if move_to else {})))


async def test_a_tied_matrix_may_be_saved_under_the_heads_name_alone(tmp_path):
    save_tiny_model(tmp_path, vocab_size=512, tie_word_embeddings=True)
    model = quantize_checkpoint(tmp_path, "awq")
    tensors = {name: tensor.clone() for name, tensor in load_file(tmp_path / "model.safetensors").items()}
    tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")
    save_file(tensors, tmp_path / "model.safetensors")
    await assert_answers_like(tmp_path, model)


@pytest.mark.parametrize(
    ("format", "name", "config"),
    [
        ("awq", "quant_config.json", {"zero_point": True, "q_group_size": 32, "w_bit": 4, "version": "GEMM"}),
        ("gptq", "quantize_config.json", {"bits": 4, "group_size": 32, "desc_act": False, "sym": False}),
    ],
)
async def test_the_config_may_be_in_a_file_of_its_own(tmp_path, format, name, config):
    save_tiny_model(tmp_path, vocab_size=512)
    model = quantize_checkpoint(tmp_path, format)
    take_quantization_config(tmp_path)
    with pytest.raises(SetupError, match="no quantization_config"):
        load_from(tmp_path, **SMALL)
    (tmp_path / name).write_text(json.dumps(config))
    await assert_answers_like(tmp_path, model)


def test_a_stray_config_beside_plain_weights_changes_nothing(tmp_path):
    save_tiny_model(tmp_path, vocab_size=512)
    before = load_from(tmp_path, **SMALL).fingerprint
    (tmp_path / "quantize_config.json").write_text('{"bits": 3}')
    assert load_from(tmp_path, **SMALL).fingerprint == before


async def test_the_config_may_be_under_its_first_name_in_compressed_tensors(tmp_path):
    save_tiny_model(tmp_path, vocab_size=512)
    model = quantize_checkpoint(tmp_path, "compressed-int8-channel")
    take_quantization_config(tmp_path, move_to="compression_config")
    await assert_answers_like(tmp_path, model)


@pytest.mark.parametrize(("family", "dtype"), [("gemma3", torch.bfloat16), ("qwen2", torch.float16)])
def test_a_float16_checkpoint_runs_in_float16_unless_its_family_overflows_that(tmp_path, family, dtype):
    save_family(tmp_path, family, 10, vocab_size=512)
    quantize_checkpoint(tmp_path, "awq")
    assert load_from(tmp_path, **SMALL, hf_overrides={"dtype": "float16"}).kernels.dtype == dtype


def test_qwen2_warns_of_an_fp8_cache(tmp_path, caplog):
    save_family(tmp_path, "qwen2", 10, vocab_size=512)
    load_from(tmp_path, **SMALL)
    assert "large biases" not in caplog.text
    load_from(tmp_path, **SMALL, kv_cache_dtype="fp8")
    assert "large biases" in caplog.text
