"""The operations that several ranks do together. All must call the same ones in the same order.

They are written once, on torch.distributed, which is NCCL, RCCL or Gloo by the device. Each is handed to `_in_turn`
with all the tensors that it touches, so a backend that records a pass can run it later. A CUDA graph records it as is.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Generic, TypeVar

import torch
from torch import Tensor, distributed

from kvferry_kernels.ranks import ALONE

Weight = TypeVar("Weight")


class Collectives(ABC, Generic[Weight]):
    ranks = ALONE  # set before a model is built

    @abstractmethod
    def embed(self, tokens: Tensor, weight: Weight) -> Tensor:
        """Rows `tokens` (int32) of a packed matrix, so that tied embeddings are stored once."""

    def all_reduce(self, x: Tensor) -> None:
        """Replace `[rows, size]` by its sum over the ranks, which has the same bits on each."""

        def reduce(x: Tensor) -> None:
            packed = x.contiguous()
            distributed.all_reduce(packed, group=self.ranks.group)
            if packed is not x:
                x.copy_(packed)

        self._in_turn(reduce, x)

    def embed_across(self, tokens: Tensor, weight: Weight, held: range) -> Tensor:
        """`embed`, from a matrix of which this rank has the rows `held`."""
        own = self._empty(tokens, len(tokens))
        self._in_turn(lambda tokens, own: torch.clamp(tokens - held.start, 0, len(held) - 1, out=own), tokens, own)
        x = self.embed(own, weight)
        self._in_turn(lambda x, tokens, own: x.masked_fill_((own + held.start != tokens)[:, None], 0), x, tokens, own)
        self.all_reduce(x)
        return x

    def gather_columns(self, x: Tensor) -> Tensor:
        """Every rank's `[rows, size]` side by side."""
        (rows, size), count = x.shape, self.ranks.size

        def gather(x: Tensor, stacked: Tensor, out: Tensor) -> None:
            distributed.all_gather_single(stacked, x.contiguous(), group=self.ranks.group)
            out.view(rows, count, size).copy_(stacked.view(count, rows, size).transpose(0, 1))

        out = self._empty(x, rows, count * size)
        self._in_turn(gather, x, self._empty(x, count * rows, size), out)
        return out

    # Of the collectives that take unequal parts, and so need no padding, all-to-all is the one that Gloo has too.

    def gather_rows(self, x: Tensor, rank_rows: tuple[int, ...]) -> Tensor:
        """The rows of every rank in turn, from this one's `[rank_rows[rank], size]`."""
        (rows, size), count = x.shape, self.ranks.size

        def gather(x: Tensor, copies: Tensor, out: Tensor) -> None:
            copies.view(count, rows, size).copy_(x)
            distributed.all_to_all_single(out, copies, list(rank_rows), [rows] * count, group=self.ranks.group)

        if len(rank_rows) != count or rank_rows[self.ranks.rank] != rows:
            raise ValueError(f"rank {self.ranks.rank} of {count} has {rows} rows, which does not fit {rank_rows}")
        out = self._empty(x, sum(rank_rows), size)
        self._in_turn(gather, x, self._empty(x, count * rows, size), out)
        return out

    def scatter_rows(self, x: Tensor, rank_rows: tuple[int, ...]) -> Tensor:
        """Undo `gather_rows`: this rank's own rows of the sum of x over the ranks."""
        rows, size, count = rank_rows[self.ranks.rank], x.shape[1], self.ranks.size

        def scatter(x: Tensor, terms: Tensor, out: Tensor) -> None:
            distributed.all_to_all_single(terms, x.contiguous(), [rows] * count, list(rank_rows), self.ranks.group)
            torch.sum(terms.view(count, rows, size), 0, out=out)

        out = self._empty(x, rows, size)
        self._in_turn(scatter, x, self._empty(x, count * rows, size), out)
        return out

    def _empty(self, like: Tensor, *shape: int) -> Tensor:
        return like.new_empty(shape)

    def _in_turn(self, action: Callable[..., object], *tensors: Tensor) -> None:
        """Call `action(*tensors)` after the operations before this one, and before those after it."""
        action(*tensors)
