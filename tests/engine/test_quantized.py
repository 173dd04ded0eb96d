"""Whole quantized checkpoints through a worker, and plain ones that are quantized while loading."""

import json
import logging
import shutil
import weakref

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from kvferry_engine import loading
from kvferry_engine.models.checkpoint import DummyCheckpoint, SafetensorsCheckpoint
from kvferry_engine.models.families import build_model, parse_config, read_config
from kvferry_engine.models.quantized.schemes import choose_scheme
from kvferry_engine.models.weights import Weights
from kvferry_kernels.matrices import Quantized, dense
from kvferry_kernels.reference import ReferenceKernels
from kvferry_protocol.errors import SetupError
from tests.engine.harness import worker
from tests.engine.quantizers import FORMATS
from tests.engine.test_loading import load_from
from tests.families import FAMILIES, save_family
from tests.tiny_models import prompt_of, save_tiny_model, worst_shortfall

SMALL = {"max_model_len": 64, "max_num_batched_tokens": 32, "max_num_seqs": 1}
WHOLE_GROUPS = {"moe_intermediate_size": 32, "q_lora_rank": 64, "qk_nope_head_dim": 16}


class Recording(ReferenceKernels):
    def __init__(self):
        super().__init__(torch.device("cpu"), torch.float32)
        self.packed = []

    def pack(self, weight, bias=None):
        self.packed.append(weight)
        return super().pack(weight, bias)


def packed_from(folder, quantization=None, checkpoint=None):
    fields, kernels = read_config(folder, {}), Recording()
    weights = Weights(checkpoint or SafetensorsCheckpoint(folder), kernels, choose_scheme(fields, quantization))
    build_model(parse_config(fields), weights)
    return kernels.packed


def publish(folder, config, tensors, expected):
    """Replace the checkpoint by `tensors`, and return transformers' model of the `expected` weights."""

    def save(tensors):
        save_file({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, folder / "model.safetensors")

    save(expected)
    model = AutoModelForCausalLM.from_pretrained(folder)
    save(tensors)
    fields = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(fields | {"quantization_config": config}))
    return model


def quantize_checkpoint(folder, format, left=()):
    """Like the published tools, this takes a stack of experts apart, and leaves the vocabulary and routers alone."""
    (config, write), plain = FORMATS[format], load_file(folder / "model.safetensors")
    tensors, expected = {}, dict(plain)

    def store(module, weight):
        parts, read = write(weight.contiguous())
        tensors.update({f"{module}.{name}": part for name, part in parts.items()})
        return read

    for name, weight in plain.items():
        if weight.dim() == 3:
            experts, _, projection = name.rpartition(".")
            names = ("gate_proj", "up_proj") if projection == "gate_up_proj" else ("down_proj",)
            stack = weight.mT if "feed_forward" in name else weight
            read = [
                torch.cat([store(f"{experts}.{n}.{a}", b) for a, b in zip(names, one.chunk(len(names)), strict=True)])
                for n, one in enumerate(stack)
            ]
            expected[name] = torch.stack(read).mT if "feed_forward" in name else torch.stack(read)
        elif weight.dim() == 2 and not any(word in name for word in ("embed", "lm_head", "router", ".gate.", *left)):
            expected[name] = store(name.removesuffix(".weight"), weight)
        else:
            tensors[name] = weight
    return publish(folder, config, tensors, expected)


async def assert_answers_like(folder, model):
    async with worker(folder, **SMALL) as decode:
        answer = await decode.generate(prompt_of(24), 8)
    assert worst_shortfall(model, prompt_of(24), answer.tokens) < 1e-3


@pytest.mark.parametrize(
    ("format", "left"), [("awq", ()), ("gptq-act-order", ()), ("compressed-fp8-tensor", ("0.self_attn.k_proj",))]
)
async def test_a_dense_checkpoint_answers_as_its_dequantized_weights_do(tmp_path, format, left):
    save_tiny_model(tmp_path, vocab_size=512)
    await assert_answers_like(tmp_path, quantize_checkpoint(tmp_path, format, left))


@pytest.mark.parametrize(
    ("family", "format", "sizes"),
    [
        ("deepseek_v32", "fp8-ue8m0", WHOLE_GROUPS),
        ("llama4", "compressed-int4", {"intermediate_size_mlp": 96}),
        ("gemma4-experts", "gptq", {"moe_intermediate_size": 32}),
    ],
)
async def test_experts_stay_compressed_and_answer_as_their_dequantized_weights_do(tmp_path, family, format, sizes):
    save_family(tmp_path, family, 40, vocab_size=512, **sizes)
    await assert_answers_like(tmp_path, quantize_checkpoint(tmp_path, format))
    assert sum(isinstance(matrix, Quantized) and len(matrix.shape) == 3 for matrix in packed_from(tmp_path)) >= 4


async def test_gpt_oss_as_published_answers_as_transformers_does(tmp_path):
    save_family(tmp_path, "gpt-oss", 10, vocab_size=512, swiglu_limit=7.0)
    expected = load_file(tmp_path / "model.safetensors")
    tensors = dict(expected)
    for name in [name for name, tensor in tensors.items() if tensor.dim() == 3]:
        count, inputs, outputs = tensors.pop(name).shape
        blocks = tensors[f"{name}_blocks"] = torch.randint(256, (count, outputs, inputs // 32, 16)).byte()
        scales = tensors[f"{name}_scales"] = torch.randint(120, 124, blocks.shape[:-1]).byte()
        expected[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    await assert_answers_like(tmp_path, publish(tmp_path, {"quant_method": "mxfp4"}, tensors, expected))
    assert [matrix.format for matrix in packed_from(tmp_path) if isinstance(matrix, Quantized)] == ["fp4"] * 4


def test_act_order_in_experts_is_refused_even_if_the_config_hides_it(tmp_path):
    save_family(tmp_path, "gemma4-experts", 10, vocab_size=512, moe_intermediate_size=32)
    quantize_checkpoint(tmp_path, "compressed-int4-act-order")
    with pytest.raises(SetupError, match=r"experts\.0\.gate_proj has act-order"):
        packed_from(tmp_path)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_is_quantized_while_loading_but_for_its_routers(tmp_path, family):
    save_family(tmp_path, family, 10, vocab_size=512, vocab_size_per_layer_input=512)
    plain, rounded = packed_from(tmp_path), packed_from(tmp_path, "int4")
    for before, after in zip(plain, rounded, strict=True):
        assert (dense(after) - before).norm() < 0.1 * before.norm()
        if isinstance(after, Quantized):
            assert after.format == ("int8" if after.shape[0] == 512 else "int4")
            assert after.shape[-2] > 12 or family == "gemma4-shared"  # no router has more outputs
        else:
            assert before.shape[-2] <= 32  # a router, an indexer's weights, or a head of latent attention


@pytest.mark.parametrize("format", ["fp8-block", "awq", "compressed-int8"])
def test_dummy_weights_have_the_formats_and_the_size_of_real_ones(tmp_path, format):
    def described(matrices):
        return [
            (m.format, m.group, m.codes.shape, m.scales.shape) if isinstance(m, Quantized) else m.shape
            for m in matrices
        ]

    save_family(tmp_path, "deepseek_v3", 10, vocab_size=512, **WHOLE_GROUPS)
    quantize_checkpoint(tmp_path, format)
    dummy = packed_from(tmp_path, checkpoint=DummyCheckpoint())
    assert described(dummy) == described(packed_from(tmp_path))
    assert all(0.01 < dense(matrix).float().std() < 0.03 for matrix in dummy)


def test_experts_are_read_one_at_a_time(tmp_path):
    save_family(tmp_path, "deepseek_v3", 10, vocab_size=512, **WHOLE_GROUPS)
    quantize_checkpoint(tmp_path, "fp8-block")
    read, alive = [], []

    class Watched(SafetensorsCheckpoint):
        def tensor(self, name, shape):
            tensor = super().tensor(name, shape)
            if ".experts." in name and name.endswith(".weight"):
                read.append(weakref.ref(tensor.untyped_storage()))
                alive.append(sum(storage() is not None for storage in read))
            return tensor

    packed_from(tmp_path, checkpoint=Watched(tmp_path))
    assert len(alive) == 2 * 12 * 3
    assert max(alive) <= 2


def test_each_way_of_rounding_has_its_own_fingerprint_and_logs_its_size(llama, caplog):
    caplog.set_level(logging.INFO)
    changes = [{}, {"kv_cache_dtype": "fp8"}, *({"quantization": format} for format in ("fp8", "int8", "int4"))]
    loaded = [load_from(llama[0], **SMALL, **change) for change in changes]
    assert len({one.fingerprint for one in loaded}) == 5
    assert loaded[4].weight_bytes < loaded[3].weight_bytes < 0.55 * loaded[0].weight_bytes
    assert all(f" in {format}" in caplog.text for format in ("bfloat16", "fp8", "int8", "int4"))


def test_a_variant_is_refused_before_the_weights_are_asked_for(llama, tmp_path, monkeypatch):
    shutil.copy(llama[0] / "config.json", tmp_path)
    asked = []
    monkeypatch.setattr(loading, "model_folder", lambda _, weights: asked.append(weights) or tmp_path)
    with pytest.raises(SetupError, match="'hqq'"):
        load_from(tmp_path, hf_overrides={"quantization_config": {"quant_method": "hqq"}})
    assert asked == [False]
