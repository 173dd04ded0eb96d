"""A decoder-only transformer: the loop that every family runs its layers in."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from kvferry_engine.cache.layout import LayerCache
from kvferry_engine.models.layers import Attention, Norm
from kvferry_kernels.interface import Batch, Kernels, PagedKV


@dataclass(frozen=True, slots=True)
class Layer:
    attention_norm: Norm
    attention: Attention
    mlp_norm: Norm
    mlp: Callable[[Tensor], Tensor]

    def store(self, x: Tensor | None, residual: Tensor, batch: Batch) -> Tensor:
        """The first half: add the last layer's output `x` to the residual, write KV, and return the queries."""
        normed = self.attention_norm(residual) if x is None else self.attention_norm(x, residual)
        return self.attention.store(normed, batch)

    def finish(self, q: Tensor, residual: Tensor, batch: Batch) -> Tensor:
        return self.mlp(self.mlp_norm(self.attention.read(q, batch), residual))


@dataclass(frozen=True, slots=True)
class Decoder:
    kernels: Kernels[Any]
    embedding: Any
    layers: Sequence[Layer]
    norm: Norm
    head: Any
    row_values: int  # about the most activations that one row of a step has alive at once

    @property
    def stores(self) -> list[LayerCache]:
        return [layer.attention.stores for layer in self.layers]

    def bind(self, caches: Sequence[PagedKV], max_model_len: int) -> None:
        """Give each entry of `stores` its cache."""
        ropes = {layer.attention.rope for layer in self.layers}
        tables = {rope: rope.table(max_model_len).to(self.kernels.device) for rope in ropes}
        for layer, cache in zip(self.layers, caches, strict=True):
            layer.attention.cache, layer.attention.cos_sin = cache, tables[layer.attention.rope]

    def fill(self, tokens: Tensor, batch: Batch) -> Tensor:
        """Write the rows' KV, and compute nothing that comes after it. The result means nothing."""
        return self._store(tokens, batch)[0]

    def logits(self, tokens: Tensor, batch: Batch, rows: Tensor | None) -> Tensor:
        """Write the rows' KV, and return the logits of `rows`, or of every row."""
        q, residual = self._store(tokens, batch)
        x = self.norm(self.layers[-1].finish(q, residual, batch), residual)
        return self.kernels.linear(x if rows is None else self.kernels.take_rows(x, rows), self.head)

    def _store(self, tokens: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        residual, x = self.kernels.embed(tokens, self.embedding), None
        for layer in self.layers[:-1]:
            x = layer.finish(layer.store(x, residual, batch), residual, batch)
        return self.layers[-1].store(x, residual, batch), residual
