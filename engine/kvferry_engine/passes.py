"""The model's part of a step, which every rank runs: it knows rows and blocks, and nothing of requests or sampling."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from kvferry_engine.cache.arena import Arena
from kvferry_engine.captures.recorder import Recorder
from kvferry_engine.models.decoder import Decoder, Hook, Tail
from kvferry_engine.step import SHORT_EXTENSION
from kvferry_engine.tensors import host_tensor
from kvferry_engine.tiers.copier import Gate
from kvferry_kernels.devices import Device
from kvferry_kernels.interface import Batch


@dataclass(slots=True)
class Pass:
    """One step's rows, in host memory."""

    rows: Tensor  # tokens, positions, seats, and then each kind of capture's places
    single_rows: int
    chunk_lengths: list[int]
    sampled_rows: list[int]
    replayed: bool  # from a graph or a tape
    whole: bool = False  # rows that are not sampled pass through all layers too
    scored: Sequence[tuple[int, int]] = ()  # the start and end of each run of rows whose logits are wanted
    table_entries: Tensor | None = None  # [2, entries]: indices into the flattened tables, and blocks
    carried: Tensor | None = None  # [2, tokens]: rows of this step, and which of the last step's samples each takes
    # With data-parallel attention, each rank's rows, and its tail's if any rank samples. Empty in warm-up.
    rank_rows: tuple[int, ...] = ()
    tail_rows: tuple[int, ...] = ()


class _Shape(NamedTuple):
    """All that the recording of a pass depends on."""

    rows: int
    single_rows: int
    chunks: int
    longest_chunk: int
    sampled: int
    whole: bool
    rank_rows: tuple[int, ...]
    tail_rows: tuple[int, ...]


def _single_rows(positions: Tensor, seats: Tensor, rank_rows: tuple[int, ...] = ()) -> Batch:
    return Batch(positions, seats, len(seats), seats.new_full((1,), len(seats)), 0, rank_rows)


class Passes:
    """For one thread, which calls `stage`, `forward`, `project` if the pass is whole, and `finish`."""

    def __init__(
        self, model: Decoder, arena: Arena, recorder: Recorder, device: Device, step_tokens: int, *, eager: bool
    ) -> None:
        self.model, self.arena, self.recorder, self.device = model, arena, recorder, device
        self.kernels = kernels = model.kernels
        seats = arena.tables.shape[1]
        self.most_captured = 0 if eager else kernels.captured_rows(min(seats + SHORT_EXTENSION, step_tokens))
        most_rows = max(step_tokens, self.most_captured)
        self._rows = torch.zeros((3 + len(recorder), -(-most_rows // 16) * 16), dtype=torch.int32, device=device.place)
        self._starts = self._rows.new_zeros(most_rows + 1)
        self._tail = torch.zeros_like(self._rows[:3])  # the sampled rows, their positions and their seats
        self._captured: dict[int, Callable[[], Tensor]] = {}
        self._most_kept = 0 if eager else kernels.kept_passes
        self._kept: dict[_Shape, Callable[[], Tensor]] = {}  # the least recently used first

    def stage(self, work: Pass, samples: Tensor, loads: Sequence[Gate]) -> None:
        """Put the rows and the new table entries on the device. `samples` are the last step's."""
        upload = self.device.upload
        self._rows[:, : work.rows.shape[1]] = upload(work.rows)
        if work.table_entries is not None:
            indices, blocks = upload(work.table_entries)
            self.arena.tables.view(-1).index_copy_(0, indices, blocks.int())
        if work.carried is not None:
            self._carry(work.carried, samples, work.rows.shape[1])

    def forward(self, work: Pass, loads: Sequence[Gate]) -> Tensor:
        """The logits of the sampled rows; or, of a `whole` pass, the hidden states of all rows."""
        upload, sampled, rows = self.device.upload, work.sampled_rows, work.rows.shape[1]

        def await_load(layer: int) -> None:
            if loads:
                loads[layer].result()()

        if work.replayed:
            for layer in range(len(loads)):  # a graph cannot wait in the middle
                await_load(layer)
            logits = self._capture(rows)()
            in_place = not sampled or sampled[-1] == len(sampled) - 1
            return logits[: len(sampled)] if in_place else self.kernels.take_rows(logits, upload(host_tensor(sampled)))
        starts = list(accumulate(work.chunk_lengths, initial=work.single_rows))
        self._starts[: len(starts)] = upload(host_tensor(starts))
        if not work.whole and (sampled or work.tail_rows):
            tail = sampled or [0]
            self._tail[:, : len(tail)] = upload(host_tensor((tail, *work.rows.numpy()[1:3, tail])))
        counts = rows, work.single_rows, len(work.chunk_lengths), max(work.chunk_lengths, default=0), len(sampled)
        shape = _Shape(*counts, work.whole, work.rank_rows, work.tail_rows)
        if loads or not self._most_kept:  # A replay would not wait for loads.
            return self.kernels.run(self._pass(shape, await_load))
        if shape not in self._kept:
            self._kept[shape] = self.kernels.capture(self._pass(shape, lambda layer: None))
        self._kept[shape] = self._kept.pop(shape)
        if len(self._kept) > self._most_kept:
            del self._kept[next(iter(self._kept))]
        return self._kept[shape]()

    def project(self, work: Pass, hidden: Tensor) -> Iterator[Tensor]:
        """The logits of each scored run, and then those of the sampled rows, if any. Each is valid until the next."""
        kernels, hidden = self.kernels, hidden.clone()
        for start, end in work.scored:
            yield kernels.run(partial(self.model.project, hidden[start:end]))
        if work.sampled_rows:
            sampled = kernels.take_rows(hidden, self.device.upload(host_tensor(work.sampled_rows)))
            yield kernels.run(partial(self.model.project, sampled))

    def finish(self) -> None:
        """Wait until other ranks have run the oldest pass not yet finished. One other thread may be the one to call."""

    def _carry(self, carried: Tensor, samples: Tensor, rows: int) -> None:
        targets, sources = self.device.upload(carried)
        self._rows[0].index_copy_(0, targets, samples.index_select(0, sources))

    def _pass(self, shape: _Shape, before: Hook) -> Callable[[], Tensor]:
        """A pass that is not a plain step of single rows. All that its shape does not say, it reads from buffers."""
        tokens, positions, seats = self._rows[:3, : shape.rows]
        starts = self._starts[: shape.chunks + 1]
        batch = Batch(positions, seats, shape.single_rows, starts, shape.longest_chunk, shape.rank_rows)
        if shape.whole:
            sinks = self.recorder.sinks(self._rows[3:, : shape.rows])
            return partial(self.model.hidden, tokens, batch, before, sinks=sinks)
        if not (shape.sampled or shape.tail_rows):
            return partial(self.model.fill, tokens, batch, before)
        indices, positions, seats = self._tail[:, : max(shape.sampled, 1)]
        tail = Tail(indices, _single_rows(positions, seats, shape.tail_rows))
        return partial(self.model.logits if shape.sampled else self.model.hidden, tokens, batch, before, tail)

    def _capture(self, rows: int) -> Callable[[], Tensor]:
        if rows not in self._captured:
            tokens, positions, seats = self._rows[:3, :rows]
            batch, sinks = _single_rows(positions, seats), self.recorder.sinks(self._rows[3:, :rows])
            forward = partial(self.model.logits, tokens, batch, lambda layer: None, sinks=sinks)
            self._captured[rows] = self.kernels.capture(forward)
        return self._captured[rows]
