"""Takes named tensors from a checkpoint to the device, in the form that its kernels read."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from kvferry_engine.models.checkpoint import Checkpoint
from kvferry_kernels.interface import Activation, Experts, Kernels
from kvferry_kernels.matrices import Matrix, joined, rearranged


@dataclass(frozen=True, slots=True)
class Weights:
    checkpoint: Checkpoint
    kernels: Kernels[Any]
    prefix: str = ""

    def __truediv__(self, name: str | int) -> Self:
        return replace(self, prefix=f"{self.prefix}{name}.")

    def tensor(self, name: str, *shape: int) -> Tensor:
        return self.checkpoint.tensor(self.prefix + name, shape)

    def vector(self, name: str, size: int) -> Tensor:
        return self.tensor(name, size).to(self.kernels.device, torch.float32, copy=True)

    def matrix(self, name: str, outputs: int, inputs: int) -> Matrix:
        return self.tensor(f"{name}.weight", outputs, inputs)

    def linear(self, inputs: int, outputs: dict[str, int], *, bias: bool = False, order: Tensor | None = None) -> Any:
        """One matrix for all the named projections, whose outputs follow each other, or come in the given `order`."""

        def ordered(rows: Tensor) -> Tensor:
            return rows if order is None else rows[order]

        matrix = joined([self.matrix(name, size, inputs) for name, size in outputs.items()])
        biases = [self.tensor(f"{name}.bias", size) for name, size in outputs.items()] if bias else None
        return self.kernels.pack(rearranged(matrix, ordered), ordered(torch.cat(biases)) if biases else None)

    def scorer(self, name: str, outputs: int, inputs: int, *, bias: bool = False) -> Any:
        """A small matrix whose results decide a choice, as a router's do. It is never quantized."""
        return self.linear(inputs, {name: outputs}, bias=bias)

    def experts(
        self,
        count: int,
        hidden: int,
        inner: int,
        activation: Activation,
        names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj"),
    ) -> Experts[Any]:
        """From a checkpoint that has a gate, an up and a down projection for each expert, under its number."""

        def stack(names: tuple[str, ...], outputs: int, inputs: int) -> Any:
            matrix = joined([self.matrix(f"{n}.{name}", outputs, inputs) for n in range(count) for name in names])
            return self.kernels.pack(rearranged(matrix, lambda rows: rows.unflatten(0, (count, -1))))

        return Experts(stack(names[:2], inner, hidden), stack(names[2:], hidden, inner), activation)
