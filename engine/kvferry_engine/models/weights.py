"""Takes named tensors from a checkpoint to the device, in the form that its kernels read."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from kvferry_engine.models.checkpoint import Checkpoint
from kvferry_kernels.interface import Kernels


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

    def linear(self, inputs: int, outputs: dict[str, int], *, bias: bool = False, order: Tensor | None = None) -> Any:
        """One matrix for all the named projections, whose outputs follow each other, or come in the given `order`."""

        def stack(tensors: list[Tensor]) -> Tensor:
            joined = torch.cat(tensors) if len(tensors) > 1 else tensors[0]
            return joined if order is None else joined[order]

        matrix = stack([self.tensor(f"{name}.weight", size, inputs) for name, size in outputs.items()])
        biases = stack([self.tensor(f"{name}.bias", size) for name, size in outputs.items()]) if bias else None
        return self.kernels.pack(matrix, biases)
