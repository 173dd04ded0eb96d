"""A matrix with a row for each token: an embedding, a head, or both. With tensor parallelism, ranks divide its rows."""

from __future__ import annotations

import torch
from torch import Tensor

from kvferry_engine.models.shards import vocabulary_share
from kvferry_engine.models.weights import Weights


class Vocabulary:
    def __init__(self, weights: Weights, name: str, size: int, width: int) -> None:
        self._kernels, self._size, ranks = weights.kernels, size, weights.kernels.ranks
        self._held = held = vocabulary_share(ranks, size) if ranks.divide_attention else None
        # Rows past the end repeat the last. No token names them, and their logits are dropped.
        kept = torch.arange(held.start, held.stop).clamp(max=size - 1) if held and held.stop > size else held
        self._matrix = weights.linear(width, {name: size}, kept={name: kept})

    def embed(self, tokens: Tensor) -> Tensor:
        if self._held is None:
            return self._kernels.embed(tokens, self._matrix)
        return self._kernels.embed_across(tokens, self._matrix, self._held)

    def logits(self, hidden: Tensor) -> Tensor:
        own = self._kernels.linear(hidden, self._matrix)
        return own if self._held is None else self._kernels.gather_columns(own)[:, : self._size]
