"""Attention over paged KV, in two halves: what writes the cache, and what reads it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from kvferry_engine.cache.layout import LayerCache
from kvferry_engine.models.layers import Norm
from kvferry_engine.models.quantized.cutting import picked
from kvferry_engine.models.shards import head_rows
from kvferry_engine.models.stream import Stream
from kvferry_engine.models.weights import Weights
from kvferry_kernels.interface import Attend, PagedKV, Rope
from kvferry_protocol.reach import Chunked, Reach, Sliding


@dataclass(slots=True, eq=False)
class Attention:
    projection: Any  # queries, then whichever of keys and values the layer computes
    output: Any
    heads: int  # on this rank
    kv_heads: int  # likewise
    kind: LayerCache  # of all ranks together
    rope: Rope
    attend: Attend
    q_norm: Norm | None = None
    k_norm: Norm | None = None
    v_norm: Norm | None = None
    q_rope: Rope | None = None  # applied to the queries alone, besides `rope`
    partial_rope: Rope | None = None  # turns the start of each query and key, before `rope`
    shares: Attention | None = None  # the earlier layer whose KV this one reads, storing none of its own
    cache: PagedKV = field(init=False)  # set once the cache is sized
    indexer: ClassVar[None] = None  # it attends to all within its reach

    @classmethod
    def load(
        cls,
        weights: Weights,
        config: PreTrainedConfig,
        reach: Reach,
        rope: Rope,
        *,
        scale: float | None = None,
        sinks: Tensor | None = None,
        stored: tuple[str, ...] = ("k_proj", "v_proj"),
        interleaved: bool = False,
        qkv_bias: bool = False,
        fused: str | None = None,
    ) -> Self:
        """With `stored` of only k_proj, the keys serve as values too. `fused` names one matrix that has them all.

        An `interleaved` checkpoint rotates neighbours together, where the kernels rotate the halves of a head.
        """
        heads, kv_heads, head_dim = config.num_attention_heads, config.num_key_value_heads, config.head_dim
        bias = getattr(config, "attention_bias", False)
        outputs = {"q_proj": heads * head_dim} | dict.fromkeys(stored, kv_heads * head_dim)
        own, own_kv = weights.kernels.ranks.heads(heads), weights.kernels.ranks.heads(kv_heads)
        rows = {"q_proj": head_rows(own, head_dim)} | dict.fromkeys(stored, head_rows(own_kv, head_dim))
        order = None
        if interleaved:
            pairs = torch.arange(sum(map(len, rows.values()))).view(-1, head_dim // 2, 2)
            order = torch.cat((pairs[: -len(own_kv)].mT.flatten(), pairs[-len(own_kv) :].flatten()))
        sinks = None if sinks is None else picked(sinks, own).clone()
        window = reach.window if isinstance(reach, Sliding) else 0
        return cls(
            weights.linear(config.hidden_size, outputs, bias=bias or qkv_bias, order=order, kept=rows, fused=fused),
            weights.summand("o_proj", config.hidden_size, heads * head_dim, rows["q_proj"], bias=bias),
            len(own),
            len(own_kv),
            LayerCache(reach, kv_heads, head_dim),
            rope,
            Attend(scale or head_dim**-0.5, window, reach.size if isinstance(reach, Chunked) else 0, sinks),
        )

    def store(self, x: Tensor, stream: Stream) -> Tensor:
        """Write the rows' keys and values, and return their queries."""
        kernels, kv_heads = stream.kernels, self.kv_heads
        heads = kernels.linear(x, self.projection).view(x.shape[0], -1, self.kind.head_dim)
        if self.partial_rope:
            kernels.rotate(heads[:, : self.heads + kv_heads], stream.rotation(self.partial_rope))
        q = _normed(self.q_norm, heads[:, : self.heads])
        if self.shares:
            kernels.rotate(q, stream.rotation(self.rope))
        else:
            k = _normed(self.k_norm, heads[:, self.heads : self.heads + kv_heads])
            v = _normed(self.v_norm, heads[:, -kv_heads:])
            kernels.rope_and_store(q, k, v, stream.rotation(self.rope), self.cache, stream.batch)
        if self.q_rope:
            kernels.rotate(q, stream.rotation(self.q_rope))
        return q

    def read(self, q: Tensor, stream: Stream) -> Tensor:
        attended = stream.kernels.attention(q, (self.shares or self).cache, stream.batch, self.attend)
        return stream.after_attention(stream.kernels.linear(attended, self.output))


def _normed(norm: Norm | None, x: Tensor) -> Tensor:
    return norm(x) if norm else x
