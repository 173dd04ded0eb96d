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
from torch import Tensor

from kvferry_engine.captures.recorder import Take
from kvferry_engine.passes import Pass, Passes
from kvferry_engine.request import Request
from kvferry_engine.sampling.sampler import Draw, Result, Sampler
from kvferry_engine.sampling.scores import score
from kvferry_engine.step import SHORT_EXTENSION, Span, Step
from kvferry_engine.tensors import host_tensor
from kvferry_engine.tiers.tiers import Barrier
from kvferry_protocol.messages import Sampling, Score

_FEWEST_PROJECTED = 16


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
class Inputs:
    """One step in host memory."""

    work: Pass
    draw: Draw
    scorings: Sequence[_Scoring] = ()  # one for each of `work.scored`
    takes: Sequence[Take] = ()
    barrier: Barrier | None = None


class Runner:
    def __init__(self, passes: Passes, step_tokens: int) -> None:
        self._passes, self._most_captured = passes, passes.most_captured
        self._arena, self._recorder, self._device = passes.arena, passes.recorder, passes.device
        self._kernels = passes.kernels
        _, seats, pages = self._arena.tables.shape
        self._timed_chunk = min(max(step_tokens // 8, 1), pages * self._arena.layout.page_size)
        self._projected_rows = max(seats, _FEWEST_PROJECTED)  # memory is set aside for the logits of every seat
        self._sampler = Sampler(self._kernels, self._device, passes.model.vocab_size)
        self._last: Future[Result] = Future()
        self._launcher = ThreadPoolExecutor(1, "device")
        self._collector = ThreadPoolExecutor(1, "results")

    def submit(self, step: Step, barrier: Barrier | None) -> Future[Result]:
        launched = self._launcher.submit(self._launching(step, self._prepare(step, barrier)))
        self._last = self._collector.submit(lambda: launched.result()())
        return self._last

    def warm_up(self) -> Pace:
        """Compile the kernels and capture the graphs, so that no request waits for either, and time a first step."""
        return self._launcher.submit(self._warm_up).result()

    def close(self) -> None:
        self._launcher.shutdown(cancel_futures=True)
        self._collector.shutdown(cancel_futures=True)
        self._sampler.close()

    def _launching(self, step: Step, inputs: Inputs) -> Callable[[], Callable[[], Result]]:
        """What the device's thread is to do for a step."""
        return partial(self._launch, inputs)

    def _prepare(self, step: Step, barrier: Barrier | None) -> Inputs:
        tokens: list[int] = []
        positions: list[int] = []
        seats: list[int] = []
        takes: list[Take] = []
        carried_rows, carried_samples, chunk_lengths, scorings = [], [], [], []
        drafts, samples_before = step.drafts, self._sampler.index

        def is_chunk(span: Span) -> bool:
            _, start, end, samples = span
            return not samples or end - start > SHORT_EXTENSION or (end - start - 1) * end > self._kernels.cheap_rereads

        spans = sorted(step.spans, key=is_chunk) if step.prompt_rows else step.spans
        for span in spans:
            request, start, end, _ = span
            if request.unscored and request.unscored.start < end:
                first, last = request.unscored.start, min(request.unscored.stop, end)
                for at in range(first, last, self._projected_rows):
                    following = request.tokens[at + 1 : min(at + self._projected_rows, last) + 1]
                    scorings.append(_Scoring(request, len(tokens) + at - start, at + 1, following))
                request.unscored = range(last, request.unscored.stop)
            if request.tracks:
                takes += self._recorder.takes(request, start, end, len(tokens))
            if start == len(request.tokens):
                carried_rows.append(len(tokens))
                carried_samples.append(samples_before[request])
                tokens.append(0)
                positions.append(start)
                seats.append(request.seat)
                continue
            tokens += request.tokens[start:end]
            positions += range(start, end)
            seats += [request.seat] * (end - start)
            if request in drafts:
                tokens += drafts[request].tokens
            elif is_chunk(span):
                chunk_lengths.append(end - start)
        if step.prompt_rows:
            ends = dict(zip(spans, accumulate(end - start for _, start, end, _ in spans), strict=True))
            sampled_rows = [ends[span] - 1 for span in step.spans if span[3]]
        else:
            sampled_rows = list(range(len(tokens)))
        if not tokens:  # the step is another rank's
            tokens, positions, seats = [0], [0], [-1]
        single_rows = len(tokens) - sum(chunk_lengths)
        if replayed := not chunk_lengths and not scorings and single_rows <= self._most_captured:
            padding = self._kernels.captured_rows(single_rows) - single_rows
            single_rows += padding
            tokens, positions, seats = tokens + [0] * padding, positions + [0] * padding, seats + [-1] * padding

        work = Pass(
            rows=host_tensor((tokens, positions, seats, *self._recorder.places(takes, len(tokens)))),
            single_rows=single_rows,
            chunk_lengths=chunk_lengths,
            table_entries=self._table_entries(step) if step.new_pages else None,
            carried=host_tensor((carried_rows, carried_samples), np.int64) if carried_rows else None,
            sampled_rows=sampled_rows,
            replayed=replayed,
            whole=bool(scorings or takes) and not replayed,
            scored=[(each.row, each.row + len(each.tokens)) for each in scorings],
        )
        return Inputs(work, self._sampler.prepare(step, self._last), scorings, takes, barrier)

    def _table_entries(self, step: Step) -> Tensor:
        _, seats, pages = self._arena.tables.shape
        groups = self._arena.layout.groups
        indices = [
            (lane * seats + seat) * pages + index
            for seat, index, group, _ in step.new_pages
            for lane in range(groups[group].first_lane, groups[group].first_lane + groups[group].blocks)
        ]
        return host_tensor((indices, [block for *_, page in step.new_pages for block in page.blocks]), np.int64)

    def _launch(self, inputs: Inputs) -> Callable[[], Result]:
        passes, work, loads = self._passes, inputs.work, inputs.barrier.loads if inputs.barrier else ()
        if inputs.barrier:
            inputs.barrier.evictions.result()
        passes.stage(work, self._sampler.samples, loads)
        with self._kernels.busy():
            outputs = passes.forward(work, loads)
            recorded = self._recorder.download(inputs.takes) if inputs.takes else list
            logits, slices = self._project(outputs, inputs) if work.whole else (outputs, [])
            sampled = self._sampler.launch(logits, inputs.draw) if work.sampled_rows else self._nothing()

        def wait() -> Result:
            result = sampled()
            passes.finish()
            result.prompt_scores = [(request, position, scores()) for request, position, scores in slices]
            result.recorded = recorded()
            return result

        return wait

    def _nothing(self) -> Callable[[], Result]:
        """The result of a step that samples nothing, which is still not there until the device has run it."""
        done = self._device.download(self._sampler.samples[:0])
        return lambda: Result(done())

    def _project(
        self, hidden: Tensor, inputs: Inputs
    ) -> tuple[Tensor, list[tuple[Request, int, Callable[[], list[Score]]]]]:
        """Project a few rows at a time, the sampled ones last. Returns the logits of those, and the scores to come."""
        projected, slices = self._passes.project(inputs.work, hidden), []
        for request, _, position, tokens in inputs.scorings:
            assert request.sampling and request.sampling.prompt_logprobs is not None
            alternatives = [request.sampling.prompt_logprobs] * len(tokens)
            following = self._device.upload(host_tensor(tokens))
            scores = score(self._kernels, self._device, next(projected), following, alternatives)
            slices.append((request, position, scores))
        return next(projected, hidden[:0]), slices

    def _warm_up(self) -> Pace:
        def blank(single_rows: int, chunk_length: int, *, replayed: bool) -> Pass:
            """Single rows are padding. A chunk needs a seat, but no page is in use yet, so it harms nothing."""
            rows = np.zeros((3 + len(self._recorder), single_rows + chunk_length))
            rows[1, single_rows:], rows[2, :single_rows], rows[3:] = range(chunk_length), -1, -1
            return Pass(host_tensor(rows), single_rows, [chunk_length] * bool(chunk_length), [0], replayed)

        def seconds(single_rows: int, chunk_length: int) -> float:
            work = blank(single_rows, chunk_length, replayed=not chunk_length and single_rows <= self._most_captured)
            inputs = Inputs(work, Draw.plain([Sampling(1, top_k=1)], [1]))
            began = time.perf_counter()
            self._launch(inputs)()
            return time.perf_counter() - began

        seconds(0, 1)
        padding = blank(1, 0, replayed=False)
        self._passes.stage(padding, self._sampler.samples, ())
        self._sampler.warm_up(self._passes.forward(padding, ()))
        self._passes.finish()
        sizes = {self._kernels.captured_rows(rows) for rows in range(1, self._most_captured + 1)} or {1}
        # The largest graph comes first, so that the others fit in its memory. A CPU can record as it goes.
        for rows in sorted(sizes, reverse=True) if self._device.place.type == "cuda" else [1]:
            seconds(rows, 0)
        # Other processes are starting too, and can only make a step slower.
        step_seconds = min(seconds(min(sizes), 0) for _ in range(3))
        return Pace(self._timed_chunk, seconds(0, self._timed_chunk), step_seconds)
