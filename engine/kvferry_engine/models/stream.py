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

    def after_attention(self, part: Tensor) -> Tensor:
        """The output of all heads, from that of this rank's."""
        if self.kernels.ranks.divide_attention:
            self.kernels.all_reduce(part)
        return part

    def before_feed_forward(self, x: Tensor) -> Tensor:
        """The rows of all ranks, since each has a part of every feed-forward layer."""
        return self.kernels.gather_rows(x, self._rank_rows) if self._rank_rows else x

    def after_feed_forward(self, part: Tensor) -> Tensor:
        """The whole layer's output for this rank's rows."""
        if self.kernels.ranks.size == 1:
            return part
        if self._rank_rows:
            return self.kernels.scatter_rows(part, self._rank_rows)
        self.kernels.all_reduce(part)
        return part

    def own_rows(self, gathered: Tensor) -> Tensor:
        if not (rank_rows := self._rank_rows):
            return gathered
        rank = self.kernels.ranks.rank
        return gathered.narrow(0, sum(rank_rows[:rank]), rank_rows[rank])

    @property
    def _rank_rows(self) -> tuple[int, ...]:
        """Empty unless ranks have rows of their own. A batch that does not say how many has as many on each."""
        ranks = self.kernels.ranks
        if ranks.size == 1 or not ranks.dp_attention:
            return ()
        return self.batch.rank_rows or (len(self.residual),) * ranks.size

    def narrowed(self, rows: Tensor, batch: Batch) -> Stream:
        assert not self.sinks, "the rows left out would have no captures"
        layer_inputs = None if self.layer_inputs is None else self.kernels.take_rows(self.layer_inputs, rows)
        return Stream(self.kernels, batch, self.kernels.take_rows(self.residual, rows), layer_inputs)
