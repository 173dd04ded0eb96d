"""What one forward pass carries from layer to layer."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from kvferry_engine.models.layers import Norm
from kvferry_kernels.interface import Batch, Kernels, Rope


@dataclass(slots=True)
class Stream:
    kernels: Kernels[Any]
    batch: Batch
    residual: Tensor
    layer_inputs: Tensor | None = None  # [rows, layers * size], in models that embed tokens for each layer
    _rotations: dict[Rope, Tensor] = field(default_factory=dict)

    def normed(self, norm: Norm, update: Tensor | None) -> Tensor:
        """Add a layer's output to the residual, and normalize the sum."""
        return norm(self.residual) if update is None else norm(update, self.residual)

    def rotation(self, rope: Rope) -> Tensor:
        if rope not in self._rotations:
            self._rotations[rope] = self.kernels.rotation(self.batch.positions, rope)
        return self._rotations[rope]

    def narrowed(self, rows: Tensor, batch: Batch) -> Stream:
        layer_inputs = None if self.layer_inputs is None else self.kernels.take_rows(self.layer_inputs, rows)
        return Stream(self.kernels, batch, self.kernels.take_rows(self.residual, rows), layer_inputs)
