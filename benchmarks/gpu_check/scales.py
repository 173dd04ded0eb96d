"""How much work each check does. Only these numbers tell a run on a GPU from a run under the interpreter."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import torch

MIB = 2**20


@dataclass(frozen=True, slots=True)
class Shape:
    """A Llama, or with `experts` a gpt-oss, in which those are MXFP4 and every other layer has a window."""

    layers: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_dim: int
    vocabulary: int
    experts: int = 0
    top_k: int = 1
    window: int = 0

    def config(self) -> dict[str, Any]:
        mixture = {"num_local_experts": self.experts, "num_experts_per_tok": self.top_k, "sliding_window": self.window}
        coding = {"quantization_config": {"quant_method": "mxfp4"}}
        return {
            **({"model_type": "gpt_oss", **mixture, **coding} if self.experts else {"model_type": "llama"}),
            "num_hidden_layers": self.layers,
            "hidden_size": self.hidden,
            "intermediate_size": self.intermediate,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "head_dim": self.head_dim,
            "vocab_size": self.vocabulary,
            "max_position_embeddings": 131072 if self.experts else 32768,
        }

    @property
    def layer_weights(self) -> int:
        """Those that one token meets."""
        return self.hidden * (2 * (self.heads + self.kv_heads) * self.head_dim + 3 * self.top_k * self.intermediate)

    @property
    def step_bytes(self) -> float:
        """Of the weights that one token reads. An MXFP4 weight has 4 bits, and a scale of 8 to every 32."""
        coded = 3 * self.top_k * self.hidden * self.intermediate if self.experts else 0
        return self.layers * (2 * (self.layer_weights - coded) + coded * 17 / 32) + 2 * self.hidden * self.vocabulary

    def prefill_flops(self, length: int) -> int:
        """Of the last layer, a prompt needs only the projection to queries, keys and values."""
        weights = (self.layers - 1) * self.layer_weights + self.hidden * (
            self.heads + 2 * self.kv_heads
        ) * self.head_dim
        seen = sum(position + 1 - unseen for position in range(length) for unseen in self.unseen(position)[:-1])
        return 2 * length * weights + 4 * self.head_dim * self.heads * seen

    def unseen(self, position: int) -> list[int]:
        """For each layer, how many earlier tokens `position` does not see."""
        passed = max(0, position - self.window + 1) if self.window else 0
        return [0 if layer % 2 else passed for layer in range(self.layers)]

    def seen(self, position: int) -> int:
        """The keys that `position` sees, over all layers."""
        return self.layers * (position + 1) - sum(self.unseen(position))

    @property
    def token_bytes(self) -> int:
        """Of one token's K and V in one layer, at 16 bits."""
        return 4 * self.kv_heads * self.head_dim

    def attention_flops(self, start: int, rows: int) -> int:
        """Of one layer, counting only the scores that a causal mask keeps."""
        return 4 * self.heads * self.head_dim * (rows * start + rows * (rows + 1) // 2)


@dataclass(frozen=True, slots=True)
class LatentScale:
    """One layer of DeepSeek-V3.2, and the steps that it is timed on."""

    hidden: int = 7168
    heads: int = 128
    head_dim: int = 128
    latent: int = 512
    rotary: int = 64
    index_heads: int = 64
    index_size: int = 128
    top_k: int = 2048
    experts: int = 256
    longest: int = 163840
    contexts: tuple[int, ...] = (4096, 32768)
    single_rows: tuple[int, ...] = (1, 32)
    chunk: int = 256


@dataclass(frozen=True, slots=True)
class Scale:
    shape: Shape
    mixture: Shape
    latent: LatentScale
    interpreted: bool = False
    dtype: torch.dtype = torch.bfloat16
    case_stride: int = 1  # every n-th comparison is made
    repeats: int = 5  # the best of these is reported
    launches: int = 20  # in one timed graph
    sweep_bytes: int = 512 * MIB  # far more than the card's L2 cache, so that reads come from its memory
    product_size: int = 8192
    rows: tuple[int, ...] = (1, 8192)
    routed_rows: tuple[int, ...] = (1, 16, 128, 256, 2048, 8192)  # the tiles change after 128
    sampled_rows: tuple[int, ...] = (1, 128)
    single_rows: tuple[tuple[int, int], ...] = ((1, 1024), (1, 32768), (16, 4096), (256, 1024))  # rows, context
    chunks: tuple[tuple[int, int], ...] = ((0, 2048), (0, 8192), (30720, 2048))  # first position, rows
    sharing: tuple[int, int] = (16, 4096)  # seats, context
    streams: tuple[int, ...] = (1, 16, 128)
    stream_prompt: int = 512
    stream_answer: int = 192
    batch_requests: int = 32
    batch_tokens: int = 1000  # in each prompt, and in each answer
    long_prompts: tuple[int, ...] = (2048, 8192)
    kv_cache_bytes: int = 14 * 1024 * MIB  # for each of the two workers
    slab_bytes: int = 1024 * MIB


_GPT_OSS = Shape(24, 2880, 2880, 64, 8, 64, 201088, experts=32, top_k=4, window=128)
_8B = Scale(Shape(32, 4096, 14336, 32, 8, 128, 128256), _GPT_OSS, LatentScale())
SCALES = {
    "8b": _8B,
    "1b": replace(
        _8B,
        shape=Shape(16, 2048, 8192, 32, 8, 64, 128256),
        mixture=replace(_GPT_OSS, layers=2),
        kv_cache_bytes=4 * 1024 * MIB,
    ),
    "tiny": Scale(
        Shape(1, 32, 48, 2, 1, 16, 512),
        Shape(2, 32, 32, 2, 1, 16, 512, experts=2, top_k=1, window=8),
        LatentScale(32, 2, 16, 32, 16, 2, 16, 8, 16, longest=128, contexts=(64,), single_rows=(1,), chunk=2),
        interpreted=True,
        dtype=torch.float16,  # the interpreter's bfloat16 arithmetic is wrong
        case_stride=24,
        repeats=1,
        launches=1,
        sweep_bytes=4096,
        product_size=32,
        rows=(3,),
        routed_rows=(3,),
        sampled_rows=(2,),
        single_rows=((2, 32),),
        chunks=((16, 32),),
        sharing=(2, 32),
        streams=(1,),
        batch_requests=2,
        batch_tokens=2,
        stream_prompt=5,
        stream_answer=3,
        long_prompts=(33,),
        kv_cache_bytes=MIB,
        slab_bytes=MIB,
    ),
}
