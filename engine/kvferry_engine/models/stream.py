"""What one forward pass carries from layer to layer."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor

from kvferry_kernels.interface import Batch, Kernels, Rope
from kvferry_protocol.messages import CaptureKind

if TYPE_CHECKING:
    from kvferry_engine.models.layers import Norm


class Sink(NamedTuple):
    """Where a pass leaves one kind of the choices that its layers make. A layer that makes none writes nothing."""

    out: Tensor  # [capacity, layers, width] int32, on the device
    places: Tensor  # [rows] int32: where each row of the step goes in `out`, or -1


Sinks = Mapping[CaptureKind, Sink]
NO_SINKS: Sinks = MappingProxyType({})


@dataclass(slots=True)
class Stream:
    kernels: Kernels[Any]
    batch: Batch
    residual: Tensor
    layer_inputs: Tensor | None = None  # [rows, layers * size], in models that embed tokens for each layer
    sinks: Sinks = field(default_factory=dict)
    layer: int = 0  # the one that is running
    _rotations: dict[Rope, Tensor] = field(default_factory=dict)

    def normed(self, norm: Norm, update: Tensor | None) -> Tensor:
        """Add a layer's output to the residual, and normalize the sum."""
        return norm(self.residual) if update is None else norm(update, self.residual)

    def rotation(self, rope: Rope) -> Tensor:
        if rope not in self._rotations:
            self._rotations[rope] = self.kernels.rotation(self.batch.positions, rope)
        return self._rotations[rope]

    def capture(self, kind: CaptureKind, choices: Tensor) -> None:
        if sink := self.sinks.get(kind):
            self.kernels.put_rows(choices, sink.out[:, self.layer], sink.places)

    def narrowed(self, rows: Tensor, batch: Batch) -> Stream:
        assert not self.sinks, "the rows left out would have no captures"
        layer_inputs = None if self.layer_inputs is None else self.kernels.take_rows(self.layer_inputs, rows)
        return Stream(self.kernels, batch, self.kernels.take_rows(self.residual, rows), layer_inputs)
