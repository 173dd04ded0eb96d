"""Each published format against its own library's dequantization, and the variants that are refused."""

from types import SimpleNamespace

import pytest
import torch
from compressed_tensors.quantization import QuantizationArgs
from compressed_tensors.quantization.lifecycle.forward import dequantize
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from kvferry_engine.models.quantized.joining import gathered
from kvferry_engine.models.quantized.readers import Reader
from kvferry_engine.models.quantized.rounding import quantized
from kvferry_engine.models.quantized.schemes import Kind, choose_scheme
from kvferry_kernels.matrices import Quantized, dense
from kvferry_protocol.errors import SetupError
from tests.engine.quantizers import FORMATS, compressed, gptq


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def reader_of(config, tensors):
    def tensor(name, shape):
        assert shape in (None, tensors[name].shape)
        return tensors[name]

    checkpoint = SimpleNamespace(tensor=tensor, has=tensors.__contains__)
    return Reader(checkpoint, choose_scheme({"quantization_config": config}))


def read(config, tensors, *shape):
    return reader_of(config, {f"m.{name}": tensor for name, tensor in tensors.items()}).matrix("m", *shape)


@pytest.mark.parametrize("name", FORMATS)
def test_a_format_is_read_to_the_last_bit_and_stays_compressed(name):
    config, write = FORMATS[name]
    tensors, expected = write(torch.randn(48, 96))
    matrix = read(config, tensors, 48, 96)
    assert matrix.codes.nbytes == 48 * 96 // (2 if matrix.format == "int4" else 1)
    assert (matrix.order is not None) == ("act-order" in name)
    assert torch.equal(matrix.dequantize(), expected)


def test_blocks_may_overhang_the_matrix():
    codes, scales = torch.randn(64, 96).to(torch.float8_e4m3fn), torch.rand(2, 3)
    expected = Fp8Dequantize(None)._dequantize_one(codes, scales)[:40, :80]
    tensors = {"weight": codes[:40, :80], "weight_scale_inv": scales}
    matrix = read({"quant_method": "fp8", "weight_block_size": [32, 32]}, tensors, 40, 80)
    assert torch.equal(matrix.dequantize(), expected)


def test_mxfp4_matches_transformers():
    blocks, scales = torch.randint(256, (3, 10, 2, 16)).byte(), torch.randint(110, 135, (3, 10, 2)).byte()
    reader = reader_of({"quant_method": "mxfp4"}, {"m_blocks": blocks, "m_scales": scales})
    expected = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).mT
    assert torch.equal(reader.stack("m", 3, 10, 64, transposed=True).dequantize(), expected)


@pytest.mark.parametrize("scales_shape", [(3, 1, 32), (3, 32, 1)])
def test_fbgemms_stacks_have_a_scale_for_each_output(scales_shape):
    codes, scales = torch.randn(3, 32, 32).to(torch.float8_e4m3fn), torch.rand(scales_shape)
    reader = reader_of({"quant_method": "fbgemm_fp8"}, {"m": codes, "m_scale": scales})
    expected = dequantize(
        codes.mT.flatten(0, 1), scales.view(-1, 1), args=QuantizationArgs(type="float", strategy="channel")
    )
    assert torch.equal(reader.stack("m", 3, 32, 32, transposed=True).dequantize().flatten(0, 1), expected)


@pytest.mark.parametrize(
    ("names", "format"),
    [
        (("fp8-tensor", "fp8-block", "fp8-tensor"), "fp8"),
        (("awq", "compressed-int8-channel", "gptq-channel"), "int8"),
        (("awq", "gptq-channel"), "int4"),
        (("awq", "fp8-block"), None),
        (("gptq-act-order", "gptq-act-order"), None),
    ],
)
def test_parts_in_different_formats_are_joined_exactly_in_the_smallest_that_holds_them(names, format):
    parts = [read(FORMATS[name][0], FORMATS[name][1](torch.randn(16, 96))[0], 16, 96) for name in names]
    whole = gathered(iter(parts), 16 * len(parts))
    assert getattr(whole, "format", None) == format
    assert torch.equal(dense(whole), torch.cat([part.dequantize() for part in parts]))


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"quant_method": "bitsandbytes"}, "quant_method is 'bitsandbytes'.*these are: awq, compressed-tensors"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "fmt is 'e5m2'"),
        ({"quant_method": "fp8", "weight_block_size": [8, 8]}, "weight_block_size is 8"),
        ({"quant_method": "fp8", "weight_block_size": 128}, "not valid"),
        ({"quant_method": "awq", "version": "GEMV"}, "version is 'gemv'"),
        ({"quant_method": "awq", "backend": "llm-awq"}, "llm-awq"),
        ({"quant_method": "gptq", "bits": 3}, "bits is 3"),
        ({"quant_method": "gptq", "bits": 4, "dynamic": {".*down_proj": {"bits": 2}}}, "bits is 2"),
        ({"quant_method": "gptq", "bits": 8, "sym": False}, "sym is False.* in 8 bits"),
        ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}, "checkpoint_format is 'marlin'"),
        ({"quant_method": "gptq", "bits": 4, "desc_act": True}, "desc_act.*experts"),
        (compressed()[0] | {"format": "nvfp4-pack-quantized"}, "format is 'nvfp4-pack-quantized'"),
        (compressed()[0] | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        (compressed()[0] | {"transform_config": {"config_groups": {}}}, "transform_config"),
        (compressed(num_bits=8, symmetric=False)[0], "symmetric is False"),
        (compressed(num_bits=2)[0], "num_bits is 2"),
        ("fp8", "not valid"),
    ],
)
def test_a_variant_that_is_not_supported_is_refused_by_name(config, named):
    with pytest.raises(SetupError, match=named):
        choose_scheme({"text_config": {"quantization_config": config, "num_experts": 4}})


@pytest.mark.parametrize(
    ("name", "changes", "named"),
    [
        ("fp8-block", {"weight_scale_inv": torch.ones(5, 5)}, "weight_scale_inv does not fit"),
        ("fp8-block", {"weight": torch.full((16, 96), -torch.nan).to(torch.float8_e4m3fn)}, "NaN"),
        ("fp8-block", {"weight": torch.zeros(16, 96).to(torch.float8_e5m2)}, "weight is torch.float8_e5m2"),
        ("gptq", {"g_idx": torch.zeros(96).int()}, "g_idx does not put 32 inputs"),
        ("gptq", {"qweight": torch.zeros(9, 16).int()}, r"qweight is \[9, 16\]"),
        ("gptq-int8", {"qzeros": torch.zeros(3, 4).int()}, "qzeros are asymmetric"),
    ],
)
def test_tensors_that_contradict_their_config_are_refused_by_name(name, changes, named):
    config, write = FORMATS[name]
    with pytest.raises(SetupError, match=named):
        read(config, write(torch.randn(16, 96))[0] | changes, 16, 96)


def test_the_flag_may_repeat_a_checkpoints_format_but_not_contradict_it():
    fields = {"quantization_config": gptq()[0]}
    assert choose_scheme(fields, "int4") == choose_scheme(fields)
    with pytest.raises(SetupError, match=r"--quantization is fp8 but the checkpoint is already int4 \(gptq\)"):
        choose_scheme(fields, "fp8")


@pytest.mark.parametrize(
    ("kind", "error"), [(Kind("int8"), 0.01), (Kind("int8", 128), 0.008), (Kind("fp8"), 0.03), (Kind("int4", 64), 0.09)]
)
@pytest.mark.parametrize("inputs", [24, 81, 576, 1000])
def test_rounding_is_close_at_any_width_and_does_not_depend_on_the_slices(kind, error, inputs):
    stack = torch.randn(2, inputs, 300).bfloat16().mT
    stack[0, 0] = 0
    matrix = quantized(stack, kind)
    assert isinstance(matrix, Quantized)
    assert (matrix.dequantize() - stack).norm() < error * stack.float().norm()
    assert not matrix.dequantize()[0, 0].any()
    assert torch.equal(matrix.dequantize()[1, 290:], quantized(stack[1, 290:], kind).dequantize())
