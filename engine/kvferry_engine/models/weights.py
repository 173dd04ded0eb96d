"""Takes named tensors from a checkpoint to the device, in the form that its kernels read.

Only the matrix that is being packed, or the stack of one layer's experts, is ever held beside the model. Of several
ranks, each cuts its part from a tensor that is still only mapped, or from the codes that rounding the whole rows gave.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from torch import Tensor

from kvferry_engine.models.checkpoint import FLOATS, Checkpoint, DummyCheckpoint, typed
from kvferry_engine.models.quantized.cutting import Kept, picked, with_inputs, with_outputs
from kvferry_engine.models.quantized.joining import gathered
from kvferry_engine.models.quantized.readers import Reader
from kvferry_engine.models.quantized.rounding import quantized, random_matrix
from kvferry_engine.models.quantized.schemes import PLAIN, Scheme
from kvferry_engine.models.shards import inner_share
from kvferry_kernels.interface import Activation, Experts, Kernels
from kvferry_kernels.matrices import Matrix, Quantized, dense, rearranged
from kvferry_protocol.errors import SetupError


@dataclass(frozen=True, slots=True)
class Weights:
    checkpoint: Checkpoint
    kernels: Kernels[Any]
    scheme: Scheme = PLAIN
    prefix: str = ""
    packed_bytes: Counter[str] = field(default_factory=Counter)  # by format, of all that this rank holds

    def __truediv__(self, name: str | int) -> Self:
        return replace(self, prefix=f"{self.prefix}{name}.")

    def has(self, name: str) -> bool:
        """Whether the checkpoint has a matrix of this name, in any format."""
        return self._reader.has(self.prefix + name)

    def tensor(self, name: str, *shape: int) -> Tensor:
        return typed(self.checkpoint, self.prefix + name, shape, FLOATS)

    def vector(self, name: str, size: int) -> Tensor:
        return self.tensor(name, size).to(self.kernels.device, torch.float32, copy=True)

    def matrix(self, name: str, outputs: int, inputs: int, kept: Kept = None) -> Matrix:
        module = self.prefix + name
        if random := self._random(module, outputs, inputs):
            return with_outputs(random, kept)
        return self._rounded(module, with_outputs(self._reader.matrix(module, outputs, inputs), kept))

    def plain(self, name: str, outputs: int, inputs: int, kept: Kept = None) -> Tensor:
        """A matrix that is never quantized while loading, and is expanded if the checkpoint has it so."""
        return dense(with_outputs(self._reader.matrix(self.prefix + name, outputs, inputs), kept))

    def stack(
        self, name: str, count: int, outputs: int, inputs: int, kept: Kept = None, *, transposed: bool = False
    ) -> Matrix:
        """From one tensor for all experts, which is `[count, inputs, outputs]` if `transposed`."""
        name = self.prefix + name
        if random := self._random(name, count, outputs, inputs):
            return with_outputs(random, kept)
        stack = self._reader.stack(name, count, outputs, inputs, transposed=transposed)
        return self._rounded(name, with_outputs(stack, kept))

    def pack(self, matrix: Matrix, bias: Tensor | None = None) -> Any:
        if isinstance(matrix, Quantized):
            parts = (matrix.codes, matrix.scales, matrix.zeros, matrix.order)
            self.packed_bytes[matrix.format] += sum(part.nbytes for part in parts if part is not None)
        else:
            dtype = self.kernels.dtype
            self.packed_bytes[str(dtype).removeprefix("torch.")] += matrix.numel() * dtype.itemsize
        return self.kernels.pack(matrix, bias)

    def linear(
        self,
        inputs: int,
        outputs: dict[str, int],
        *,
        bias: bool = False,
        order: Tensor | None = None,
        kept: Mapping[str, Kept] | None = None,
        fused: str | None = None,
    ) -> Any:
        """One matrix for the `kept` outputs of all the named projections, in turn or in the given `order`.

        A checkpoint may have them `fused` already, under that name.
        """

        def ordered(rows: Tensor) -> Tensor:
            return rows if order is None else rows[order]

        parts = [(name, size, (kept or {}).get(name)) for name, size in outputs.items()]
        if fused:
            parts = [(fused, sum(outputs.values()), self._within([(size, rows) for _, size, rows in parts]))]
        count = sum(size if rows is None else len(rows) for _, size, rows in parts)
        matrix = gathered((self.matrix(name, size, inputs, rows) for name, size, rows in parts), count)
        biases = [picked(self.tensor(f"{name}.bias", size), rows) for name, size, rows in parts] if bias else None
        return self.pack(rearranged(matrix, ordered), ordered(torch.cat(biases)) if biases else None)

    def summand(self, name: str, outputs: int, inputs: int, kept: range, *, bias: bool = False) -> Any:
        """A matrix for the `kept` inputs alone, whose product is to be added to those of the other ranks."""
        return self._pack_summand(self.matrix(name, outputs, inputs), kept, f"{name}.bias" if bias else None)

    def gated_pair(self, hidden: int, inner: int, *, bias: bool, fused: bool) -> tuple[Any, Any, int]:
        """This rank's gate and up projections as one matrix, its down projection, and the size between them."""
        share = self._inner_share(inner)
        down = self.matrix("down_proj", hidden, inner)
        kept: Kept = share
        if isinstance(down, Quantized) and down.order is not None and len(share) < inner:
            # The inner size may come in any order. In act-order's own, the groups stay whole.
            kept, down = picked(down.order, share).long(), replace(down, order=None)
        outputs = dict.fromkeys(("gate_proj", "up_proj"), inner)
        gate_up = self.linear(
            hidden, outputs, bias=bias, kept=dict.fromkeys(outputs, kept), fused="gate_up_proj" if fused else None
        )
        return gate_up, self._pack_summand(down, share, "down_proj.bias" if bias else None), len(share)

    def scorer(self, name: str, outputs: int, inputs: int, *, bias: bool = False) -> Any:
        """A small matrix whose results decide a choice, as a router's do. It is never quantized."""
        return self.pack(self.plain(name, outputs, inputs), self.tensor(f"{name}.bias", outputs) if bias else None)

    def experts(
        self,
        count: int,
        hidden: int,
        inner: int,
        activation: Activation,
        names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj"),
    ) -> Experts[Any]:
        """From a checkpoint that has a gate, an up and a down projection for each expert, under its number."""

        def one(name: str, outputs: int, inputs: int, kept: Kept = None) -> Matrix:
            matrix = self.matrix(name, outputs, inputs, kept)
            if isinstance(matrix, Quantized) and matrix.order is not None:
                raise SetupError(f"{self.prefix}{name} has act-order (g_idx), which is not supported in experts")
            return matrix

        def stack(parts: Iterable[Matrix], outputs: int) -> Any:
            return self.pack(rearranged(gathered(parts, count * outputs), lambda rows: rows.unflatten(0, (count, -1))))

        share = self._inner_share(inner)
        gates_and_ups = (one(f"{n}.{name}", inner, hidden, share) for n in range(count) for name in names[:2])
        downs = (with_inputs(one(f"{n}.{names[2]}", hidden, inner), share) for n in range(count))
        return Experts(stack(gates_and_ups, 2 * len(share)), stack(downs, hidden), activation)

    def stacked_experts(
        self,
        count: int,
        hidden: int,
        inner: int,
        activation: Activation,
        *,
        transposed: bool = False,
        alternating: bool = False,
        bias: bool = False,
    ) -> Experts[Any]:
        """From a checkpoint that has two tensors for all experts, unless the tool that quantized it took them apart.

        The first has all gates and then all that they multiply, or one of each in turn if `alternating`.
        """
        if self.has("0.gate_proj") and not bias:
            return self.experts(count, hidden, inner, activation)
        share = self._inner_share(inner)
        kept = self._within([(inner, share)] * 2)
        if alternating:
            kept = picked(torch.arange(2 * inner).view(-1, 2).T, share).flatten()
        gate_up = self.pack(
            self.stack("gate_up_proj", count, 2 * inner, hidden, kept, transposed=transposed),
            picked(self.tensor("gate_up_proj_bias", count, 2 * inner), kept) if bias else None,
        )
        down = self.stack("down_proj", count, hidden, inner, transposed=transposed)
        return Experts(gate_up, self._pack_summand(down, share, "down_proj_bias" if bias else None), activation)

    def _pack_summand(self, matrix: Matrix, kept: range, bias: str | None) -> Any:
        """Only the rank with the first inputs adds the bias."""
        shift = self.tensor(bias, *matrix.shape[:-1]) if bias and kept.start == 0 else None
        return self.pack(with_inputs(matrix, kept), shift)

    def _inner_share(self, inner: int) -> range:
        return inner_share(self.kernels.ranks, inner, max((kind.group for kind in self.scheme.kinds), default=0))

    def _within(self, parts: list[tuple[int, Kept]]) -> Kept:
        """What is kept of a matrix whose parts have these sizes, and keep these of their outputs."""
        if self.kernels.ranks.size == 1:
            return None
        sizes = [size for size, _ in parts]
        runs = torch.arange(sum(sizes)).split_with_sizes(sizes)
        return torch.cat([picked(run, kept) for run, (_, kept) in zip(runs, parts, strict=True)])

    @property
    def _reader(self) -> Reader:
        return Reader(self.checkpoint, self.scheme, self.kernels.ranks)

    def _random(self, module: str, *shape: int) -> Quantized | None:
        kind = self.scheme.kind_of(module) if isinstance(self.checkpoint, DummyCheckpoint) else None
        return random_matrix(module, shape, kind) if kind else None

    def _rounded(self, module: str, matrix: Matrix) -> Matrix:
        kind = None if self.scheme.method else self.scheme.kind_of(module)
        return quantized(dense(matrix), kind) if kind else matrix
