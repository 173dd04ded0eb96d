"""How much work each check does. Only these numbers tell a run on a GPU from a run under the interpreter."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import torch

MIB = 2**20


@dataclass(frozen=True, slots=True)
class Shape:
    """A Llama."""

    layers: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_dim: int
    vocabulary: int

    def config(self) -> dict[str, Any]:
        return {
            "model_type": "llama",
            "num_hidden_layers": self.layers,
            "hidden_size": self.hidden,
            "intermediate_size": self.intermediate,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "head_dim": self.head_dim,
            "vocab_size": self.vocabulary,
            "max_position_embeddings": 32768,
        }

    @property
    def layer_weights(self) -> int:
        return self.hidden * (2 * (self.heads + self.kv_heads) * self.head_dim + 3 * self.intermediate)

    @property
    def token_bytes(self) -> int:
        """Of one token's K and V in one layer, at 16 bits."""
        return 4 * self.kv_heads * self.head_dim

    def attention_flops(self, start: int, rows: int) -> int:
        """Of one layer, counting only the scores that a causal mask keeps."""
        return 4 * self.heads * self.head_dim * (rows * start + rows * (rows + 1) // 2)


@dataclass(frozen=True, slots=True)
class Scale:
    shape: Shape
    interpreted: bool = False
    dtype: torch.dtype = torch.bfloat16
    case_stride: int = 1  # every n-th comparison is made
    repeats: int = 5  # the best of these is reported
    launches: int = 20  # in one timed graph
    sweep_bytes: int = 512 * MIB  # far more than the card's L2 cache, so that reads come from its memory
    product_size: int = 8192
    rows: tuple[int, ...] = (1, 8192)
    sampled_rows: tuple[int, ...] = (1, 128)
    single_rows: tuple[tuple[int, int], ...] = ((1, 1024), (1, 32768), (16, 4096), (256, 1024))  # rows, context
    chunks: tuple[tuple[int, int], ...] = ((0, 2048), (0, 8192), (30720, 2048))  # first position, rows
    streams: tuple[int, ...] = (1, 16, 128)
    stream_prompt: int = 512
    stream_answer: int = 192
    long_prompts: tuple[int, ...] = (2048, 8192)
    kv_cache_bytes: int = 14 * 1024 * MIB  # for each of the two workers
    slab_bytes: int = 1024 * MIB


_8B = Scale(Shape(32, 4096, 14336, 32, 8, 128, 128256))
SCALES = {
    "8b": _8B,
    "1b": replace(_8B, shape=Shape(16, 2048, 8192, 32, 8, 64, 128256), kv_cache_bytes=4 * 1024 * MIB),
    "tiny": Scale(
        Shape(2, 32, 48, 2, 1, 16, 512),
        interpreted=True,
        dtype=torch.float16,  # the interpreter's bfloat16 arithmetic is wrong
        case_stride=16,
        repeats=1,
        launches=1,
        sweep_bytes=4096,
        product_size=32,
        rows=(3,),
        sampled_rows=(2,),
        single_rows=((2, 32),),
        chunks=((16, 32),),
        streams=(2,),
        stream_prompt=5,
        stream_answer=4,
        long_prompts=(33,),
        kv_cache_bytes=MIB,
        slab_bytes=MIB,
    ),
}
