"""DeepSeek's latent attention, and the indexer that makes it sparse.

Keys and values are never expanded from the latent. Each head's key matrix is applied to its query instead, and its
value matrix to the attended latent, so all heads read the same few cached numbers. Tensor parallelism divides the
heads, so every rank has the whole cache, and the whole indexer that chooses from it.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from kvferry_engine.cache.layout import LatentCache
from kvferry_engine.models.layers import Norm
from kvferry_engine.models.shards import head_rows
from kvferry_engine.models.stream import Stream
from kvferry_engine.models.weights import Weights
from kvferry_kernels.interface import Latents, PagedRows, Rope

_EPS = 1e-6  # of the norms inside attention, whatever the config's rms_norm_eps


class Indexer:
    """Chooses the positions that a row attends to, by small keys of its own."""

    def __init__(self, weights: Weights, config: PreTrainedConfig) -> None:
        hidden, heads = config.hidden_size, config.index_n_heads
        self.size, self.top_k = config.index_head_dim, config.index_topk
        self._key = weights.linear(hidden, {"wk": self.size})
        self._scale, self._shift = (weights.vector(f"k_norm.{name}", self.size) for name in ("weight", "bias"))
        self._queries = weights.linear(config.q_lora_rank, {"wq_b": heads * self.size})
        # The published scores have two constant factors besides, which change no ranking.
        self._head_weights = weights.scorer("weights_proj", heads, hidden)

    def store(self, x: Tensor, cos_sin: Tensor, keys: PagedRows, stream: Stream) -> None:
        kernels = stream.kernels
        key = kernels.layer_norm(kernels.linear(x, self._key), self._scale, self._shift, _EPS)
        kernels.rotate(key.unsqueeze(1), cos_sin)
        kernels.store_rows(key, keys, stream.batch)

    def select(self, x: Tensor, q_latent: Tensor, cos_sin: Tensor, keys: PagedRows, stream: Stream) -> Tensor:
        kernels = stream.kernels
        q = kernels.linear(q_latent, self._queries).unflatten(1, (-1, self.size))
        kernels.rotate(q, cos_sin)
        selected = kernels.select(q, kernels.wide_linear(x, self._head_weights), keys, stream.batch, self.top_k)
        stream.capture("dsa_topk_indices", selected)
        return selected


class LatentAttention:
    shares = None  # every layer stores its own
    cache: tuple[PagedRows, ...]  # one for each of `kind.parts`, set once the cache is sized

    def __init__(self, weights: Weights, config: PreTrainedConfig, rope: Rope, indexer: Indexer | None) -> None:
        hidden, all_heads, bias = config.hidden_size, config.num_attention_heads, config.attention_bias
        own = weights.kernels.ranks.heads(all_heads)
        heads, value = len(own), config.v_head_dim
        latent, rotary, plain = config.kv_lora_rank, config.qk_rope_head_dim, config.qk_nope_head_dim
        self.kind = LatentCache(latent, rotary, indexer.size if indexer else 0)
        self.indexer, self._rope, self._heads = indexer, rope, heads
        self._scale = (plain + rotary) ** -0.5 * _yarn_sharpening(config)

        # The checkpoint rotates neighbours together; the kernels rotate the halves.
        turned = torch.arange(rotary)
        if getattr(config, "rope_interleave", True):
            turned = turned.view(-1, 2).T.flatten()
        order = torch.cat((torch.arange(latent), latent + turned))
        self._down = weights.linear(hidden, {"kv_a_proj_with_mqa": latent + rotary}, bias=bias, order=order)
        self._latent_norm = Norm.load(weights / "kv_a_layernorm", latent, _EPS)

        rank = config.q_lora_rank
        self._q_down = weights.linear(hidden, {"q_a_proj": rank}, bias=bias) if rank else None
        self._q_norm = Norm.load(weights / "q_a_layernorm", rank, _EPS) if rank else None
        # Every head's plain part comes first and then every head's rotary part, so that each is one view.
        outputs = torch.arange(heads * (plain + rotary)).view(heads, -1)
        order = torch.cat((outputs[:, :plain].flatten(), outputs[:, plain + turned].flatten()))
        name, kept = "q_b_proj" if rank else "q_proj", head_rows(own, plain + rotary)
        sizes = {name: all_heads * (plain + rotary)}
        self._queries = weights.linear(rank or hidden, sizes, order=order, kept={name: kept})
        self._q_widths = heads * plain, heads * rotary

        # The keys' half is used transposed, across the groups that share a scale, so this matrix is kept plain.
        up = weights.plain("kv_b_proj", all_heads * (plain + value), latent, head_rows(own, plain + value))
        up = up.unflatten(0, (heads, -1))
        self._keys, self._values = weights.pack(up[:, :plain].mT), weights.pack(up[:, plain:])
        self._output = weights.summand("o_proj", hidden, all_heads * value, head_rows(own, value), bias=bias)

    def store(self, x: Tensor, stream: Stream) -> Tensor:
        """Write the rows' cache. The queries are large, so `read` makes them from x, for the rows that need them."""
        kernels, cos_sin = stream.kernels, stream.rotation(self._rope)
        latent, rotary = kernels.linear(x, self._down).split_with_sizes((self.kind.latent, self.kind.rotary), 1)
        kernels.rotate(rotary.unsqueeze(1), cos_sin)
        kernels.store_rows(self._latent_norm(latent), self.cache[0], stream.batch)
        kernels.store_rows(rotary, self.cache[1], stream.batch)
        if self.indexer:
            self.indexer.store(x, cos_sin, self.cache[2], stream)
        return x

    def read(self, x: Tensor, stream: Stream) -> Tensor:
        kernels, cos_sin = stream.kernels, stream.rotation(self._rope)
        q_latent = self._q_norm(kernels.linear(x, self._q_down)) if self._q_norm else x
        selected = self.indexer.select(x, q_latent, cos_sin, self.cache[2], stream) if self.indexer else None
        parts = kernels.linear(q_latent, self._queries).split_with_sizes(self._q_widths, 1)
        plain, rotary = (part.unflatten(1, (self._heads, -1)) for part in parts)
        kernels.rotate(rotary, cos_sin)
        q, cache = kernels.linear_heads(plain, self._keys), Latents(*self.cache[:2])
        attended = kernels.latent_attention(q, rotary, cache, stream.batch, self._scale, selected)
        values = kernels.linear_heads(attended, self._values).flatten(1)
        return stream.after_attention(kernels.linear(values, self._output))


def _yarn_sharpening(config: PreTrainedConfig) -> float:
    """With `mscale_all_dim`, YaRN scales the whole of each query and key, and not only the part that rotates."""
    rope = config.rope_parameters
    if rope["rope_type"] == "default" or not rope.get("mscale_all_dim"):
        return 1.0
    return float((1 + 0.1 * rope["mscale_all_dim"] * math.log(max(rope["factor"], 1))) ** 2)
