"""At their real widths, the families read exactly the tensors that published checkpoints have."""

import pytest
import torch
from transformers import AutoConfig

from kvferry_engine.models.families import FAMILIES
from kvferry_kernels.ranks import ALONE, Ranks
from kvferry_protocol.model_types import TEXT_TYPES
from tests.engine.published import differences, published_tensors, rank_bytes

FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
# transformers' defaults are each family's published sizes. More layers and experts would only repeat these.
FEWER = {
    "deepseek_v3": {"n_routed_experts": 16},
    "deepseek_v32": {"n_routed_experts": 16},
    "qwen3_moe": {"num_experts": 16},
    "ministral": {"head_dim": 128},
}


def save_config(folder, model_type, **fields):
    AutoConfig.for_model(model_type, num_hidden_layers=4, **FEWER.get(model_type, {}) | fields).save_pretrained(folder)


def test_the_launcher_lists_the_families_that_the_engine_builds():
    assert sorted(TEXT_TYPES) == sorted(FAMILIES)


@pytest.mark.parametrize("model_type", FAMILIES)
def test_a_family_reads_what_transformers_saves(tmp_path, model_type):
    save_config(tmp_path, model_type)
    assert differences(tmp_path, published_tensors(tmp_path)) == []


@pytest.mark.parametrize(
    ("model_type", "quantization", "name"),
    [
        ("qwen3", FP8, "self_attn.q_proj.weight_scale_inv"),
        ("qwen3_moe", FP8, "mlp.experts.15.up_proj.weight_scale_inv"),
        ("mixtral", FP8, "block_sparse_moe.experts.7.w3.weight_scale_inv"),
        ("deepseek_v32", FP8, "self_attn.indexer.wk.weight_scale_inv"),
        ("gpt_oss", {"quant_method": "mxfp4"}, "mlp.experts.down_proj_blocks"),
    ],
)
def test_a_quantized_family_reads_its_codes_and_scales(tmp_path, model_type, quantization, name):
    save_config(tmp_path, model_type, quantization_config=quantization)
    tensors = published_tensors(tmp_path)
    assert f"model.layers.3.{name}" in tensors
    assert differences(tmp_path, tensors) == []


@pytest.mark.parametrize(
    ("model_type", "quantization"), [("deepseek_v32", FP8), ("gpt_oss", {"quant_method": "mxfp4"})]
)
def test_one_of_eight_ranks_holds_about_an_eighth_of_a_quantized_family(tmp_path, model_type, quantization):
    save_config(tmp_path, model_type, quantization_config=quantization)
    tensors = published_tensors(tmp_path)
    whole, part = (rank_bytes(tmp_path, tensors, ranks) for ranks in (ALONE, Ranks(7, 8)))
    assert part.keys() == whole.keys()
    copied = sum(
        torch.Size(shape).numel() * dtype.itemsize
        for name, (shape, dtype) in tensors.items()
        if "indexer" in name or "_a_proj" in name
    )
    assert part.total() - copied == pytest.approx((whole.total() - copied) / 8, rel=0.07)


def test_a_missing_a_misshapen_and_an_unread_tensor_are_each_found(tmp_path):
    save_config(tmp_path, "qwen2")
    tensors, odd = published_tensors(tmp_path), ((7,), torch.bfloat16)
    assert differences(tmp_path, tensors | {"extra": odd}) == ["extra is never read"]
    assert "is published as (7,)" in differences(tmp_path, tensors | {"model.norm.weight": odd})[0]
    del tensors["model.norm.weight"]
    assert differences(tmp_path, tensors) == ["model.norm.weight is not published"]
