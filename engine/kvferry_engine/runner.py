"""Runs steps on the device, in order, without ever making one wait for the host.

A step is turned into tensors on the scheduler's thread and launched on the device's. A token that the step before is
still sampling is copied into its row on the device.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvferry_engine.cache.arena import Arena
from kvferry_engine.models.decoder import Decoder, Tail
from kvferry_engine.request import Request
from kvferry_engine.scheduler import SHORT_EXTENSION, Step
from kvferry_engine.tiers.tiers import Barrier
from kvferry_kernels.devices import Device
from kvferry_kernels.interface import Batch, Kernels, SamplingRows


def _tensor(values: object, dtype: type = np.int32) -> Tensor:
    return torch.from_numpy(np.array(values, dtype))


def _single_rows(positions: Tensor, seats: Tensor) -> Batch:
    return Batch(positions, seats, len(seats), seats.new_full((1,), len(seats)), 0)


class Pace(NamedTuple):
    chunk_tokens: int
    chunk_seconds: float
    step_seconds: float  # of one row


@dataclass(slots=True)
class _Inputs:
    """One step in host memory."""

    rows: Tensor  # [3, rows]: tokens, positions, seats
    single_rows: int
    chunk_lengths: list[int]
    table_entries: Tensor | None  # [2, entries]: indices into the flattened tables, and blocks
    carried: Tensor | None  # [2, tokens]: rows of this step, and which of the last step's samples each takes
    sampled_rows: list[int]
    sampling: tuple[Tensor, ...]  # the fields of `SamplingRows`
    barrier: Barrier | None = None


class Runner:
    def __init__(
        self, model: Decoder, arena: Arena, kernels: Kernels[Any], device: Device, step_tokens: int, *, eager: bool
    ) -> None:
        self._model, self._arena, self._kernels, self._device = model, arena, kernels, device
        _, seats, pages = arena.tables.shape
        self._timed_chunk = min(max(step_tokens // 8, 1), pages * arena.layout.page_size)
        self._most_captured = 0 if eager else kernels.captured_rows(min(seats + SHORT_EXTENSION, step_tokens))
        most_rows = max(step_tokens, self._most_captured)
        self._rows = torch.zeros((3, -(-most_rows // 16) * 16), dtype=torch.int32, device=device.place)
        self._captured: dict[int, Callable[[], Tensor]] = {}
        self._sample_index: dict[Request, int] = {}  # in the last step submitted
        self._samples = self._rows.new_zeros(0)  # of the last step launched
        self._launcher = ThreadPoolExecutor(1, "device")
        self._collector = ThreadPoolExecutor(1, "results")

    def submit(self, step: Step, barrier: Barrier | None) -> Future[list[int]]:
        """Queue a step. Its result is the token of each span that samples."""
        launched = self._launcher.submit(self._launch, self._prepare(step, barrier))
        return self._collector.submit(lambda: launched.result()())

    def warm_up(self) -> Pace:
        """Compile the kernels and capture the graphs, so that no request waits for either, and time a first step."""
        return self._launcher.submit(self._warm_up).result()

    def close(self) -> None:
        self._launcher.shutdown(cancel_futures=True)
        self._collector.shutdown(cancel_futures=True)

    def _prepare(self, step: Step, barrier: Barrier | None) -> _Inputs:
        tokens: list[int] = []
        positions: list[int] = []
        seats: list[int] = []
        carried, chunk_lengths, last_rows = [], [], {}

        def is_chunk(span: tuple[Request, int, int, bool]) -> bool:
            _, start, end, samples = span
            return not samples or end - start > SHORT_EXTENSION or (end - start - 1) * end > self._kernels.cheap_rereads

        for span in sorted(step.spans, key=is_chunk):
            request, start, end, _ = span
            if start == len(request.tokens):
                carried.append((len(tokens), self._sample_index[request]))
                tokens.append(0)
            else:
                tokens += request.tokens[start:end]
            positions += range(start, end)
            seats += [request.seat] * (end - start)
            last_rows[request] = len(tokens) - 1
            if is_chunk(span):
                chunk_lengths.append(end - start)
        single_rows = len(tokens) - sum(chunk_lengths)
        if not chunk_lengths and single_rows <= self._most_captured:
            padding = self._kernels.captured_rows(single_rows) - single_rows
            single_rows += padding
            tokens, positions, seats = tokens + [0] * padding, positions + [0] * padding, seats + [-1] * padding

        sampled = [(request, end) for request, _, end, samples in step.spans if samples]
        self._sample_index = {request: index for index, (request, _) in enumerate(sampled)}
        options = [request.sampling for request, _ in sampled if request.sampling]
        return _Inputs(
            rows=_tensor((tokens, positions, seats)),
            single_rows=single_rows,
            chunk_lengths=chunk_lengths,
            table_entries=self._table_entries(step) if step.new_pages else None,
            carried=_tensor(list(zip(*carried, strict=True)), np.int64) if carried else None,
            sampled_rows=[last_rows[request] for request, _ in sampled],
            sampling=(
                _tensor([option.temperature for option in options], np.float32),
                _tensor([option.top_k for option in options]),
                _tensor([option.top_p for option in options], np.float32),
                _tensor([option.seed for option in options], np.int64),
                _tensor([end for _, end in sampled]),
            ),
            barrier=barrier,
        )

    def _table_entries(self, step: Step) -> Tensor:
        _, seats, pages = self._arena.tables.shape
        groups = self._arena.layout.groups
        indices = [
            (lane * seats + seat) * pages + index
            for seat, index, group, _ in step.new_pages
            for lane in range(groups[group].first_lane, groups[group].first_lane + groups[group].blocks)
        ]
        return _tensor((indices, [block for *_, page in step.new_pages for block in page.blocks]), np.int64)

    def _launch(self, inputs: _Inputs) -> Callable[[], list[int]]:
        kernels, upload = self._kernels, self._device.upload
        rows = inputs.rows.shape[1]
        self._rows[:, :rows] = upload(inputs.rows)
        if inputs.table_entries is not None:
            indices, blocks = upload(inputs.table_entries)
            self._arena.tables.view(-1).index_copy_(0, indices, blocks.int())
        if inputs.carried is not None:
            targets, sources = upload(inputs.carried)
            self._rows[0].index_copy_(0, targets, self._samples.index_select(0, sources))
        if inputs.barrier:
            inputs.barrier.evictions.result()
        with kernels.busy():
            logits = self._forward(inputs, rows)
            if inputs.sampled_rows:
                self._samples = kernels.sample(logits, SamplingRows(*map(upload, inputs.sampling)))
        return self._device.download(self._samples[: len(inputs.sampled_rows)])

    def _forward(self, inputs: _Inputs, rows: int) -> Tensor:
        """The logits of the sampled rows."""
        upload, sampled = self._device.upload, inputs.sampled_rows
        loads = inputs.barrier.loads if inputs.barrier else ()

        def await_load(layer: int) -> None:
            if loads:
                loads[layer].result()()

        if not inputs.chunk_lengths and rows <= self._most_captured:
            for layer in range(len(loads)):  # a graph cannot wait in the middle
                await_load(layer)
            logits = self._capture(rows)()
            in_place = sampled[-1] == len(sampled) - 1
            return logits[: len(sampled)] if in_place else self._kernels.take_rows(logits, upload(_tensor(sampled)))
        tokens, positions, seats = self._rows[:, :rows]
        starts = upload(_tensor(list(accumulate(inputs.chunk_lengths, initial=inputs.single_rows))))
        batch = Batch(positions, seats, inputs.single_rows, starts, max(inputs.chunk_lengths, default=0))
        if not sampled:
            return self._kernels.run(partial(self._model.fill, tokens, batch, await_load))
        indices = upload(_tensor(sampled))
        tail = Tail(indices, _single_rows(positions[indices], seats[indices]))
        return self._kernels.run(partial(self._model.logits, tokens, batch, await_load, tail))

    def _capture(self, rows: int) -> Callable[[], Tensor]:
        if rows not in self._captured:
            tokens, positions, seats = self._rows[:, :rows]
            forward = partial(self._model.logits, tokens, _single_rows(positions, seats), lambda layer: None)
            self._captured[rows] = self._kernels.capture(forward)
        return self._captured[rows]

    def _warm_up(self) -> Pace:
        def seconds(single_rows: int, chunk_length: int) -> float:
            """Single rows are padding. A chunk needs a seat, but no page is in use yet, so it harms nothing."""
            rows = np.zeros((3, single_rows + chunk_length))
            rows[1, single_rows:], rows[2, :single_rows] = range(chunk_length), -1
            sampling = tuple(_tensor([1], kind) for kind in (np.float32, np.int32, np.float32, np.int64, np.int32))
            inputs = _Inputs(_tensor(rows), single_rows, [chunk_length] * bool(chunk_length), None, None, [0], sampling)
            began = time.perf_counter()
            self._launch(inputs)()
            return time.perf_counter() - began

        seconds(0, 1)
        sizes = {self._kernels.captured_rows(rows) for rows in range(1, self._most_captured + 1)} or {1}
        # The largest graph comes first, so that the others fit in its memory. A CPU can record as it goes.
        for rows in sorted(sizes, reverse=True) if self._device.place.type == "cuda" else [1]:
            seconds(rows, 0)
        return Pace(self._timed_chunk, seconds(0, self._timed_chunk), seconds(min(sizes), 0))
