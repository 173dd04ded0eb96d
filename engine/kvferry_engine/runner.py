"""Runs steps on the device, in order, without ever making one wait for the host.

A step is turned into tensors on the scheduler's thread and launched on the device's. A token that the step before is
still sampling is copied into its row on the device.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvferry_engine.cache.arena import Arena
from kvferry_engine.captures.recorder import Recorder, Take
from kvferry_engine.models.decoder import Decoder, Tail
from kvferry_engine.request import Request
from kvferry_engine.sampling.sampler import Draw, Result, Sampler
from kvferry_engine.sampling.scores import score
from kvferry_engine.scheduler import SHORT_EXTENSION, Step
from kvferry_engine.tensors import host_tensor
from kvferry_engine.tiers.tiers import Barrier
from kvferry_kernels.devices import Device
from kvferry_kernels.interface import Batch
from kvferry_protocol.messages import Sampling, Score

_FEWEST_PROJECTED = 16


def _single_rows(positions: Tensor, seats: Tensor) -> Batch:
    return Batch(positions, seats, len(seats), seats.new_full((1,), len(seats)), 0)


class Pace(NamedTuple):
    chunk_tokens: int
    chunk_seconds: float
    step_seconds: float  # of one row


class _Scoring(NamedTuple):
    """A run of a step's rows whose logits score the prompt tokens that follow them."""

    request: Request
    row: int
    position: int  # of the first token scored
    tokens: list[int]


@dataclass(slots=True)
class _Inputs:
    """One step in host memory."""

    rows: Tensor  # tokens, positions, seats, and then each kind of capture's places
    single_rows: int
    chunk_lengths: list[int]
    table_entries: Tensor | None  # [2, entries]: indices into the flattened tables, and blocks
    carried: Tensor | None  # [2, tokens]: rows of this step, and which of the last step's samples each takes
    sampled_rows: list[int]
    draw: Draw
    replayed: bool  # from a graph or a tape
    scorings: Sequence[_Scoring] = ()
    takes: Sequence[Take] = ()
    barrier: Barrier | None = None

    @property
    def whole(self) -> bool:
        """Whether rows that are not sampled must pass through all layers too."""
        return bool(self.scorings or self.takes) and not self.replayed


class Runner:
    def __init__(
        self, model: Decoder, arena: Arena, recorder: Recorder, device: Device, step_tokens: int, *, eager: bool
    ) -> None:
        self._model, self._arena, self._recorder, self._device = model, arena, recorder, device
        self._kernels = kernels = model.kernels
        _, seats, pages = arena.tables.shape
        self._timed_chunk = min(max(step_tokens // 8, 1), pages * arena.layout.page_size)
        self._most_captured = 0 if eager else kernels.captured_rows(min(seats + SHORT_EXTENSION, step_tokens))
        most_rows = max(step_tokens, self._most_captured)
        self._rows = torch.zeros((3 + len(recorder), -(-most_rows // 16) * 16), dtype=torch.int32, device=device.place)
        self._captured: dict[int, Callable[[], Tensor]] = {}
        self._projected_rows = max(seats, _FEWEST_PROJECTED)  # memory is set aside for the logits of every seat
        self._sampler = Sampler(kernels, device, model.vocab_size)
        self._last: Future[Result] = Future()
        self._launcher = ThreadPoolExecutor(1, "device")
        self._collector = ThreadPoolExecutor(1, "results")

    def submit(self, step: Step, barrier: Barrier | None) -> Future[Result]:
        launched = self._launcher.submit(self._launch, self._prepare(step, barrier))
        self._last = self._collector.submit(lambda: launched.result()())
        return self._last

    def warm_up(self) -> Pace:
        """Compile the kernels and capture the graphs, so that no request waits for either, and time a first step."""
        return self._launcher.submit(self._warm_up).result()

    def close(self) -> None:
        self._launcher.shutdown(cancel_futures=True)
        self._collector.shutdown(cancel_futures=True)
        self._sampler.close()

    def _prepare(self, step: Step, barrier: Barrier | None) -> _Inputs:
        tokens: list[int] = []
        positions: list[int] = []
        seats: list[int] = []
        takes: list[Take] = []
        carried, chunk_lengths, last_rows, scorings = [], [], {}, []

        def is_chunk(span: tuple[Request, int, int, bool]) -> bool:
            _, start, end, samples = span
            return not samples or end - start > SHORT_EXTENSION or (end - start - 1) * end > self._kernels.cheap_rereads

        for span in sorted(step.spans, key=is_chunk):
            request, start, end, _ = span
            if request.unscored and request.unscored.start < end:
                first, last = request.unscored.start, min(request.unscored.stop, end)
                following = request.tokens[first + 1 : last + 1]
                scorings.append(_Scoring(request, len(tokens) + first - start, first + 1, following))
                request.unscored = range(last, request.unscored.stop)
            if request.tracks:
                takes += self._recorder.takes(request, start, end, len(tokens))
            if start == len(request.tokens):
                carried.append((len(tokens), self._sampler.index[request]))
                tokens.append(0)
            else:
                tokens += request.tokens[start:end]
            positions += range(start, end)
            seats += [request.seat] * (end - start)
            last_rows[request] = len(tokens) - 1
            if is_chunk(span):
                chunk_lengths.append(end - start)
        single_rows = len(tokens) - sum(chunk_lengths)
        if replayed := not chunk_lengths and not scorings and single_rows <= self._most_captured:
            padding = self._kernels.captured_rows(single_rows) - single_rows
            single_rows += padding
            tokens, positions, seats = tokens + [0] * padding, positions + [0] * padding, seats + [-1] * padding

        sampled = [(request, end) for request, _, end, samples in step.spans if samples]
        return _Inputs(
            rows=host_tensor((tokens, positions, seats, *self._recorder.places(takes, len(tokens)))),
            single_rows=single_rows,
            chunk_lengths=chunk_lengths,
            table_entries=self._table_entries(step) if step.new_pages else None,
            carried=host_tensor(list(zip(*carried, strict=True)), np.int64) if carried else None,
            sampled_rows=[last_rows[request] for request, _ in sampled],
            draw=self._sampler.prepare(sampled, self._last),
            replayed=replayed,
            scorings=scorings,
            takes=takes,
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
        return host_tensor((indices, [block for *_, page in step.new_pages for block in page.blocks]), np.int64)

    def _launch(self, inputs: _Inputs) -> Callable[[], Result]:
        upload = self._device.upload
        rows = inputs.rows.shape[1]
        self._rows[:, :rows] = upload(inputs.rows)
        if inputs.table_entries is not None:
            indices, blocks = upload(inputs.table_entries)
            self._arena.tables.view(-1).index_copy_(0, indices, blocks.int())
        if inputs.carried is not None:
            targets, sources = upload(inputs.carried)
            self._rows[0].index_copy_(0, targets, self._sampler.samples.index_select(0, sources))
        if inputs.barrier:
            inputs.barrier.evictions.result()
        with self._kernels.busy():
            outputs = self._forward(inputs, rows)
            recorded = self._recorder.download(inputs.takes) if inputs.takes else list
            logits, slices = self._project(outputs.clone(), inputs) if inputs.whole else (outputs, [])
            sampled = self._sampler.launch(logits, inputs.draw) if inputs.sampled_rows else self._nothing()

        def wait() -> Result:
            result = sampled()
            result.prompt_scores = [(request, position, scores()) for request, position, scores in slices]
            result.recorded = recorded()
            return result

        return wait

    def _nothing(self) -> Callable[[], Result]:
        """The result of a step that samples nothing, which is still not there until the device has run it."""
        done = self._device.download(self._sampler.samples[:0])
        return lambda: Result(done())

    def _project(
        self, hidden: Tensor, inputs: _Inputs
    ) -> tuple[Tensor, list[tuple[Request, int, Callable[[], list[Score]]]]]:
        """Project a few rows at a time, the sampled ones last. Returns the logits of those, and the scores to come."""
        kernels, upload, slices, logits = self._kernels, self._device.upload, [], hidden[:0]
        for request, row, position, tokens in inputs.scorings:
            assert request.sampling and request.sampling.prompt_logprobs is not None
            for start in range(0, len(tokens), self._projected_rows):
                part = tokens[start : start + self._projected_rows]
                logits = kernels.run(partial(self._model.project, hidden[row + start : row + start + len(part)]))
                alternatives = [request.sampling.prompt_logprobs] * len(part)
                scores = score(kernels, self._device, logits, upload(host_tensor(part)), alternatives)
                slices.append((request, position + start, scores))
        if inputs.sampled_rows:
            sampled = kernels.take_rows(hidden, upload(host_tensor(inputs.sampled_rows)))
            logits = kernels.run(partial(self._model.project, sampled))
        return logits, slices

    def _forward(self, inputs: _Inputs, rows: int) -> Tensor:
        """The logits of the sampled rows; or, of a `whole` step, the hidden states of all rows."""
        upload, sampled = self._device.upload, inputs.sampled_rows
        loads = inputs.barrier.loads if inputs.barrier else ()

        def await_load(layer: int) -> None:
            if loads:
                loads[layer].result()()

        if inputs.replayed:
            for layer in range(len(loads)):  # a graph cannot wait in the middle
                await_load(layer)
            logits = self._capture(rows)()
            in_place = sampled[-1] == len(sampled) - 1
            return logits[: len(sampled)] if in_place else self._kernels.take_rows(logits, upload(host_tensor(sampled)))
        tokens, positions, seats = self._rows[:3, :rows]
        starts = upload(host_tensor(list(accumulate(inputs.chunk_lengths, initial=inputs.single_rows))))
        batch = Batch(positions, seats, inputs.single_rows, starts, max(inputs.chunk_lengths, default=0))
        if inputs.whole:
            sinks = self._recorder.sinks(self._rows[3:, :rows])
            return self._kernels.run(partial(self._model.hidden, tokens, batch, await_load, sinks=sinks))
        if not sampled:
            return self._kernels.run(partial(self._model.fill, tokens, batch, await_load))
        indices = upload(host_tensor(sampled))
        tail = Tail(indices, _single_rows(positions[indices], seats[indices]))
        return self._kernels.run(partial(self._model.logits, tokens, batch, await_load, tail))

    def _capture(self, rows: int) -> Callable[[], Tensor]:
        if rows not in self._captured:
            tokens, positions, seats = self._rows[:3, :rows]
            batch, sinks = _single_rows(positions, seats), self._recorder.sinks(self._rows[3:, :rows])
            forward = partial(self._model.logits, tokens, batch, lambda layer: None, sinks=sinks)
            self._captured[rows] = self._kernels.capture(forward)
        return self._captured[rows]

    def _padding_row(self) -> tuple[Tensor, Batch]:
        tokens, positions, seats = self._device.upload(host_tensor([[0], [0], [-1]]))
        return tokens, _single_rows(positions, seats)

    def _warm_up(self) -> Pace:
        def seconds(single_rows: int, chunk_length: int) -> float:
            """Single rows are padding. A chunk needs a seat, but no page is in use yet, so it harms nothing."""
            rows = np.zeros((len(self._rows), single_rows + chunk_length))
            rows[1, single_rows:], rows[2, :single_rows], rows[3:] = range(chunk_length), -1, -1
            replayed = not chunk_length and single_rows <= self._most_captured
            draw = Draw.plain([Sampling(1, top_k=1)], [1])
            inputs = _Inputs(
                host_tensor(rows), single_rows, [chunk_length] * bool(chunk_length), None, None, [0], draw, replayed
            )
            began = time.perf_counter()
            self._launch(inputs)()
            return time.perf_counter() - began

        seconds(0, 1)
        self._sampler.warm_up(self._kernels.run(partial(self._model.logits, *self._padding_row(), lambda layer: None)))
        sizes = {self._kernels.captured_rows(rows) for rows in range(1, self._most_captured + 1)} or {1}
        # The largest graph comes first, so that the others fit in its memory. A CPU can record as it goes.
        for rows in sorted(sizes, reverse=True) if self._device.place.type == "cuda" else [1]:
            seconds(rows, 0)
        # Other processes are starting too, and can only make a step slower.
        step_seconds = min(seconds(min(sizes), 0) for _ in range(3))
        return Pace(self._timed_chunk, seconds(0, self._timed_chunk), step_seconds)
