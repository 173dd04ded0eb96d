"""Writes a matrix in each published format, with the format's own library wherever one installs without a GPU.

A format is its quantization_config, and a function from a matrix to its tensors and the library's reading of them.
"""

from types import SimpleNamespace

import torch
from compressed_tensors.compressors import NaiveQuantizationCompressor, PackedQuantizationCompressor
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32, unpack_from_int32
from compressed_tensors.entrypoints.convert.converters.autoawq import AutoAWQConverter
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from compressed_tensors.quantization.utils import calculate_qparams
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize


def fp8(block=None, scale_fmt="float"):
    def write(weight):
        settings = FineGrainedFP8Config(weight_block_size=block, scale_fmt=scale_fmt)
        stored = Fp8Quantize(SimpleNamespace(quantization_config=settings)).convert({"m.weight": weight})
        codes, scales = stored.values()
        expected = Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float32)
        return {"weight": codes} | ({"weight_scale_inv": scales} if block else {"weight_scale": scales[0, 0]}), expected

    return {"quant_method": "fp8", "weight_block_size": block, "scale_fmt": scale_fmt}, write


def compressed(packed=True, **weights):
    weights = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32} | weights
    if weights["strategy"] != "group":
        weights["group_size"] = None
    compressor = PackedQuantizationCompressor if packed else NaiveQuantizationCompressor

    def write(weight):
        args, (outputs, inputs) = QuantizationArgs(**weights), weight.shape
        rows, columns = args.block_structure or (outputs if args.strategy == "tensor" else 1, args.group_size or inputs)
        blocks = weight.view(-1, rows, inputs // columns, columns)
        scale, zero = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), args)
        if args.strategy == "tensor":
            scale, zero = scale[0], zero[0]
        scheme = QuantizationScheme(targets=["Linear"], weights=args)
        tensors = compressor.compress({"weight": weight, "weight_scale": scale, "weight_zero_point": zero}, scheme)
        return tensors, compressor.decompress(tensors, scheme)["weight"]

    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized" if packed else f"{weights['type']}-quantized",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
        "ignore": ["lm_head"],
    }, write


def awq():
    def write(weight):
        outputs, inputs = weight.shape
        words = torch.randint(-(2**31), 2**31, (inputs + inputs // 32, outputs // 8), dtype=torch.int32)
        scales = (torch.rand(inputs // 32, outputs) * weight.std() / 4).half()
        tensors = {"qweight": words[:inputs].clone(), "qzeros": words[inputs:].clone(), "scales": scales}
        converter = AutoAWQConverter(group_size=32)
        converted = converter.process({f"m.{name}": tensor for name, tensor in tensors.items()})
        state = {name[2:]: tensor for name, tensor in converted.items()} | {"weight_scale": scales.T.float()}
        scheme = converter.update_config(None).config_groups["config_group_0"]
        return tensors, PackedQuantizationCompressor.decompress(state, scheme)["weight"]

    return {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm", "zero_point": True}, write


def shuffled(tensors, expected, bits):
    """Act-order: the columns of a compressed-tensors matrix go anywhere, and take their group's number along."""
    inputs = expected.shape[1]
    places = torch.randperm(inputs)
    codes = unpack_from_int32(tensors["weight_packed"], bits, expected.shape)[:, places]
    groups = (places // (inputs // tensors["weight_scale"].shape[1])).int()
    return tensors | {"weight_packed": pack_to_int32(codes, bits), "weight_g_idx": groups}, expected[:, places]


def compressed_in_act_order():
    config, write = compressed()
    return config, lambda weight: shuffled(*write(weight), 4)


def gptq(bits=4, group=32, version="gptq", act_order=False):
    """GPTQ's words are those of compressed-tensors, transposed."""
    _, write_compressed = compressed(
        num_bits=bits, symmetric=bits == 8, strategy="group" if group > 0 else "channel", group_size=group
    )

    def write(weight):
        tensors, expected = shuffled(*write_compressed(weight), bits) if act_order else write_compressed(weight)
        scales, in_turn = tensors["weight_scale"], torch.arange(weight.shape[1]).int() // group
        zeros = tensors.get("weight_zero_point", pack_to_int32(torch.zeros_like(scales).char(), bits, packed_dim=0))
        if version == "gptq":
            zeros = zeros - sum(1 << shift for shift in range(0, 32, bits))
        return {
            "qweight": tensors["weight_packed"].T.contiguous(),
            "qzeros": zeros.T.contiguous(),
            "scales": scales.T.contiguous(),
            "g_idx": tensors.get("weight_g_idx", in_turn.clamp(min=0)),
        }, expected

    config = {"bits": bits, "group_size": group, "desc_act": act_order, "sym": bits == 8, "checkpoint_format": version}
    return {"quant_method": "gptq"} | config, write


_FP8 = {"packed": False, "num_bits": 8, "type": "float"}
FORMATS = {
    "fp8-tensor": fp8(),
    "fp8-block": fp8([16, 32]),
    "fp8-ue8m0": fp8([16, 32], "ue8m0"),
    "fbgemm": ({"quant_method": "fbgemm_fp8"}, compressed(**_FP8, strategy="channel")[1]),
    "compressed-fp8-tensor": compressed(**_FP8, strategy="tensor"),
    "compressed-fp8-channel": compressed(**_FP8, strategy="channel"),
    "compressed-fp8-block": compressed(**_FP8, strategy="block", block_structure=[16, 32]),
    "compressed-int4": compressed(),
    "compressed-int4-zeros": compressed(symmetric=False),
    "compressed-int4-channel": compressed(symmetric=False, strategy="channel"),
    "compressed-int4-act-order": compressed_in_act_order(),
    "compressed-int8": compressed(num_bits=8),
    "compressed-int8-channel": compressed(packed=False, num_bits=8, strategy="channel"),
    "awq": awq(),
    "gptq": gptq(),
    "gptq-v2": gptq(version="gptq_v2"),
    "gptq-channel": gptq(group=-1),
    "gptq-act-order": gptq(act_order=True),
    "gptq-int8": gptq(bits=8),
    "gptq-int8-act-order": gptq(bits=8, act_order=True),
}
