"""Takes named tensors from a checkpoint to the device, in the form that its kernels read.

Only the matrix that is being packed, or the stack of one layer's experts, is ever held beside the model.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from torch import Tensor

from kvferry_engine.models.checkpoint import FLOATS, Checkpoint, DummyCheckpoint, typed
from kvferry_engine.models.quantized.joining import gathered
from kvferry_engine.models.quantized.readers import Reader
from kvferry_engine.models.quantized.rounding import quantized, random_matrix
from kvferry_engine.models.quantized.schemes import PLAIN, Scheme
from kvferry_kernels.interface import Activation, Experts, Kernels
from kvferry_kernels.matrices import Matrix, Quantized, dense, rearranged
from kvferry_protocol.errors import SetupError


@dataclass(frozen=True, slots=True)
class Weights:
    checkpoint: Checkpoint
    kernels: Kernels[Any]
    scheme: Scheme = PLAIN
    prefix: str = ""
    packed_bytes: Counter[str] = field(default_factory=Counter)  # by format, of the whole model

    def __truediv__(self, name: str | int) -> Self:
        return replace(self, prefix=f"{self.prefix}{name}.")

    def has(self, name: str) -> bool:
        """Whether the checkpoint has a matrix of this name, in any format."""
        return self._reader.has(self.prefix + name)

    def tensor(self, name: str, *shape: int) -> Tensor:
        return typed(self.checkpoint, self.prefix + name, shape, FLOATS)

    def vector(self, name: str, size: int) -> Tensor:
        return self.tensor(name, size).to(self.kernels.device, torch.float32, copy=True)

    def matrix(self, name: str, outputs: int, inputs: int) -> Matrix:
        module = self.prefix + name
        return self._random(module, outputs, inputs) or self._rounded(
            module, self._reader.matrix(module, outputs, inputs)
        )

    def plain(self, name: str, outputs: int, inputs: int) -> Tensor:
        """A matrix that is never quantized while loading, and is expanded if the checkpoint has it so."""
        return dense(self._reader.matrix(self.prefix + name, outputs, inputs))

    def stack(self, name: str, count: int, outputs: int, inputs: int, *, transposed: bool = False) -> Matrix:
        """From one tensor for all experts, which is `[count, inputs, outputs]` if `transposed`."""
        name = self.prefix + name
        return self._random(name, count, outputs, inputs) or self._rounded(
            name, self._reader.stack(name, count, outputs, inputs, transposed=transposed)
        )

    def pack(self, matrix: Matrix, bias: Tensor | None = None) -> Any:
        if isinstance(matrix, Quantized):
            parts = (matrix.codes, matrix.scales, matrix.zeros, matrix.order)
            self.packed_bytes[matrix.format] += sum(part.nbytes for part in parts if part is not None)
        else:
            dtype = self.kernels.dtype
            self.packed_bytes[str(dtype).removeprefix("torch.")] += matrix.numel() * dtype.itemsize
        return self.kernels.pack(matrix, bias)

    def linear(self, inputs: int, outputs: dict[str, int], *, bias: bool = False, order: Tensor | None = None) -> Any:
        """One matrix for all the named projections, whose outputs follow each other, or come in the given `order`."""

        def ordered(rows: Tensor) -> Tensor:
            return rows if order is None else rows[order]

        matrix = gathered((self.matrix(name, size, inputs) for name, size in outputs.items()), sum(outputs.values()))
        biases = [self.tensor(f"{name}.bias", size) for name, size in outputs.items()] if bias else None
        return self.pack(rearranged(matrix, ordered), ordered(torch.cat(biases)) if biases else None)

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

        def one(name: str, outputs: int, inputs: int) -> Matrix:
            matrix = self.matrix(name, outputs, inputs)
            if isinstance(matrix, Quantized) and matrix.order is not None:
                raise SetupError(f"{self.prefix}{name} has act-order (g_idx), which is not supported in experts")
            return matrix

        def stack(names: tuple[str, ...], outputs: int, inputs: int) -> Any:
            parts = (one(f"{n}.{name}", outputs, inputs) for n in range(count) for name in names)
            matrix = gathered(parts, count * len(names) * outputs)
            return self.pack(rearranged(matrix, lambda rows: rows.unflatten(0, (count, -1))))

        return Experts(stack(names[:2], inner, hidden), stack(names[2:], hidden, inner), activation)

    def stacked_experts(
        self, count: int, hidden: int, inner: int, activation: Activation, *, transposed: bool = False
    ) -> Experts[Any]:
        """From a checkpoint that has two tensors for all experts, unless the tool that quantized it took them apart."""
        if self.has("0.gate_proj"):
            return self.experts(count, hidden, inner, activation)
        gate_up = self.pack(self.stack("gate_up_proj", count, 2 * inner, hidden, transposed=transposed))
        down = self.pack(self.stack("down_proj", count, hidden, inner, transposed=transposed))
        return Experts(gate_up, down, activation)

    @property
    def _reader(self) -> Reader:
        return Reader(self.checkpoint, self.scheme)

    def _random(self, module: str, *shape: int) -> Quantized | None:
        kind = self.scheme.kind_of(module) if isinstance(self.checkpoint, DummyCheckpoint) else None
        return random_matrix(module, shape, kind) if kind else None

    def _rounded(self, module: str, matrix: Matrix) -> Matrix:
        kind = None if self.scheme.method else self.scheme.kind_of(module)
        return quantized(dense(matrix), kind) if kind else matrix
