"""Builds full-size models on the meta device, and compares the tensors that they read with the published ones.

    python -m tests.engine.published FOLDER [--tensor-parallel-size N ...] [--enable-dp-attention]

FOLDER has a folder with a config.json for each model. What a checkpoint holds is worked out without the engine: the
names and shapes are those that transformers would save, and a quantized format's are laid over them.
"""

import argparse
import json
import re
import sys
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.core_model_loading import revert_weight_conversion

from kvferry_engine.models.families import build_model, parse_config, read_config
from kvferry_engine.models.quantized.schemes import choose_scheme
from kvferry_engine.models.weights import Weights
from kvferry_kernels.ranks import ALONE, Ranks
from kvferry_kernels.reference import ReferenceKernels
from kvferry_protocol.errors import SetupError

# The matrices that Qwen's and DeepSeek's FP8 checkpoints keep in 16 bits.
_NOT_FP8 = re.compile(r"(embed_tokens|lm_head|\.gate|indexer\.weights_proj)\.weight$")


def published_tensors(folder):
    """The shape and dtype of each tensor of the text model, by its name."""
    whole = AutoConfig.from_pretrained(folder)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(whole.get_text_config())
    state = model.state_dict()
    if model.config.tie_word_embeddings:
        del state["lm_head.weight"]
    quantization = json.loads((folder / "config.json").read_bytes()).get("quantization_config", {})
    store = {None: _plain, "fp8": _block_fp8, "mxfp4": _mxfp4}[quantization.get("quant_method")]
    tensors = {}
    for name, tensor in revert_weight_conversion(model, state).items():
        tensors |= store(name, tuple(tensor.shape), quantization)
    return tensors


def _plain(name, shape, quantization):
    return {name: (shape, torch.bfloat16)}


def _block_fp8(name, shape, quantization):
    if len(shape) != 2 or _NOT_FP8.search(name):
        return _plain(name, shape, quantization)
    blocks = tuple(-(-size // block) for size, block in zip(shape, quantization["weight_block_size"], strict=True))
    return {name: (shape, torch.float8_e4m3fn), f"{name}_scale_inv": (blocks, torch.float32)}


def _mxfp4(name, shape, quantization):
    if not name.endswith(("experts.gate_up_proj", "experts.down_proj")):
        return _plain(name, shape, quantization)
    experts, inputs, outputs = shape
    groups = (experts, outputs, inputs // 32)
    return {f"{name}_blocks": ((*groups, 16), torch.uint8), f"{name}_scales": (groups, torch.uint8)}


class _MetaCheckpoint:
    def __init__(self, tensors):
        self.tensors, self.unread = tensors, set(tensors)

    def tensor(self, name, shape):
        if name not in self.tensors:
            raise SetupError(f"{name} is not published")
        published, dtype = self.tensors[name]
        if shape is not None and tuple(shape) != published:
            raise SetupError(f"{name} is published as {published}, not {shape}")
        self.unread.discard(name)
        # Gemma 4 reads the values of its scalars.
        return torch.empty(published, dtype=dtype, device="cpu" if published == (1,) else "meta")

    def has(self, name):
        return name in self.tensors


class _MetaKernels(ReferenceKernels):
    def pack(self, weight, bias=None):
        return weight


def _build(folder, checkpoint, ranks):
    fields, kernels = read_config(folder, {}), _MetaKernels(torch.device("meta"), torch.bfloat16)
    kernels.ranks = ranks
    weights = Weights(checkpoint, kernels, choose_scheme(fields))
    build_model(parse_config(fields), weights)
    return weights.packed_bytes


def rank_bytes(folder, tensors, ranks):
    """The bytes of matrices that one rank holds, by format."""
    return _build(folder, _MetaCheckpoint(tensors), ranks)


def differences(folder, tensors):
    """How what the engine reads for the config in `folder` differs from `tensors`."""
    checkpoint = _MetaCheckpoint(tensors)
    try:
        _build(folder, checkpoint, ALONE)
    except SetupError as error:
        return [str(error)]
    return [f"{name} is never read" for name in sorted(checkpoint.unread)]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tensor-parallel-size", type=int, nargs="+", default=[], help="also size the last rank")
    parser.add_argument("--enable-dp-attention", action="store_true")
    arguments = parser.parse_args()
    configs = sorted(arguments.folder.glob("*/config.json"))
    if not configs:
        parser.error("no folder in it has a config.json")
    failed = False
    for config in configs:
        tensors = published_tensors(config.parent)
        faults = differences(config.parent, tensors)
        size = sum(torch.Size(shape).numel() * dtype.itemsize for shape, dtype in tensors.values())
        print(f"{config.parent.name}: {len(tensors):,} tensors, {size:,} bytes: {faults[:5] or 'match'}", flush=True)
        failed |= bool(faults)
        for count in arguments.tensor_parallel_size:
            ranks = Ranks(count - 1, count, dp_attention=arguments.enable_dp_attention)
            print(f"  the last of {count} ranks: {dict(rank_bytes(config.parent, tensors, ranks))}", flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
