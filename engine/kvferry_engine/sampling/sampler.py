"""Samples the rows of each step.

A step's penalties and masks depend on the token that the step before it samples. They are worked out on a thread of
their own once that token is known, which is while the step's own forward pass runs.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kvferry_engine.captures.recorder import Recorded
from kvferry_engine.request import Request
from kvferry_engine.sampling.scores import score
from kvferry_engine.sampling.shaper import Shaper, adjustments
from kvferry_engine.step import Draft, Step
from kvferry_engine.tensors import host_tensor
from kvferry_kernels.devices import Device
from kvferry_kernels.interface import Adjustments, Kernels, SamplingRows
from kvferry_protocol.messages import Sampling, Score

# The tokens that a shaper has not seen, then one of the last step's, and the draft that follows them.
_Lesson = tuple[Shaper, list[int], int | None, Draft | None]


@dataclass(slots=True)
class Result:
    """What a step gives."""

    tokens: list[int]  # one for each row that samples
    scores: dict[Request, list[Score]] = field(default_factory=dict)
    prompt_scores: list[tuple[Request, int, list[Score]]] = field(default_factory=list)  # from which position
    recorded: Recorded = field(default_factory=list)


@dataclass(slots=True)
class Draw:
    """How one step samples, in host memory."""

    rows: tuple[Tensor, ...]  # the fields of `SamplingRows`
    adjustments: Future[tuple[Tensor, ...]] | None = None
    scored: Sequence[tuple[int, Request, int]] = ()  # each row that wants a score, and with how many alternatives

    @staticmethod
    def plain(options: Sequence[Sampling], positions: Sequence[int]) -> Draw:
        return Draw(
            (
                host_tensor([option.temperature for option in options], np.float32),
                host_tensor([option.top_k for option in options]),
                host_tensor([option.top_p for option in options], np.float32),
                host_tensor([option.seed for option in options], np.int64),
                host_tensor(positions),
                host_tensor([option.min_p for option in options], np.float32),
            )
        )

    def at(self, positions: Sequence[int]) -> Draw:
        *options, _, min_p = self.rows
        return Draw((*options, host_tensor(positions), min_p), None, self.scored)


class Sampler:
    def __init__(self, kernels: Kernels[Any], device: Device, vocab_size: int) -> None:
        self.index: dict[Request, int] = {}  # of each request's sample, in the last step prepared
        self.samples = torch.zeros(0, dtype=torch.int32, device=device.place)  # of the last step launched
        self._kernels, self._device, self._vocab_size = kernels, device, vocab_size
        self._requests: list[Request] = []  # of each row that the last step prepared samples
        self._draw, self._shaped = Draw.plain((), ()), False
        self._shaping = ThreadPoolExecutor(1, "shaping")

    def prepare(self, step: Step, before: Future[Result]) -> Draw:
        """Plan to sample a step's rows. `before` is the last step that was prepared."""
        drafts, earlier = step.drafts, self.index
        if drafts:  # then there are only answers, and every row samples
            requests = [request for request, start, end, _ in step.spans for _ in range(start, end)]
            positions = [position + 1 for _, start, end, _ in step.spans for position in range(start, end)]
        else:
            requests = [request for request, _, _, samples in step.spans if samples]
            positions = [end for _, _, end, samples in step.spans if samples]
        if requests != self._requests:  # most steps sample the same requests as the last
            options = [request.sampling for request in requests if request.sampling]
            self._requests, self._draw = requests, Draw.plain(options, ())
            self._draw.scored = [
                (row, requests[row], each.logprobs) for row, each in enumerate(options) if each.logprobs is not None
            ]
            self._shaped = any(request.shaper for request in requests)
            self.index = {request: index for index, request in enumerate(requests)}
        draw = self._draw.at(positions)
        if self._shaped:
            lessons: list[_Lesson | None] = []
            for request, position in zip(requests, positions, strict=True):
                draft, unknown = drafts.get(request), position > len(request.tokens)
                if not request.shaper:
                    lessons.append(None)
                elif not (draft and unknown):  # a draft's rows come with the lesson of the row before them
                    carried = earlier[request] if unknown else None
                    lessons.append((request.shaper, request.tokens[request.shaped : position], carried, draft))
                    request.shaped = position
            draw.adjustments = self._shaping.submit(adjustments, _shapers(lessons, before), self._vocab_size)
        return draw

    def launch(self, logits: Tensor, draw: Draw) -> Callable[[], Result]:
        """Queue the sampling, on the device's thread. The call that it returns waits for the result."""
        kernels, upload = self._kernels, self._device.upload
        shaped = logits
        if draw.adjustments:
            shaped = kernels.adjust(logits, Adjustments(*map(upload, draw.adjustments.result())))
        self.samples = samples = kernels.sample(shaped, SamplingRows(*map(upload, draw.rows)))
        tokens = self._device.download(samples)
        if not draw.scored:
            return lambda: Result(tokens())
        rows, requests, alternatives = zip(*draw.scored, strict=True)
        if len(rows) < len(logits):
            indices = upload(host_tensor(rows))
            logits, samples = kernels.take_rows(logits, indices), samples.index_select(0, indices)
        scores = score(kernels, self._device, logits, samples, alternatives)

        def wait() -> Result:
            result = Result(tokens())
            for request, each in zip(requests, scores(), strict=True):
                result.scores.setdefault(request, []).append(each)
            return result

        return wait

    def warm_up(self, logits: Tensor) -> None:
        """Compile what only some requests use. `logits` has one row."""
        shaper = Shaper(Sampling(1, logit_bias={0: 1}), 0)
        fields = map(self._device.upload, adjustments([shaper], self._vocab_size))
        shaped = self._kernels.adjust(logits, Adjustments(*fields))
        rows = SamplingRows(*map(self._device.upload, Draw.plain([Sampling(1)], [1]).rows))
        score(self._kernels, self._device, logits, self._kernels.sample(shaped, rows), [1])()

    def close(self) -> None:
        self._shaping.shutdown(cancel_futures=True)


def _shapers(lessons: list[_Lesson | None], before: Future[Result]) -> Iterator[Shaper | None]:
    """The shaper of each row, valid until the next. Only a copy follows a draft, so a wrong guess leaves no trace."""
    for lesson in lessons:
        if not lesson:
            yield None
            continue
        shaper, tokens, carried, draft = lesson
        shaper.take(tokens if carried is None else [*tokens, before.result().tokens[carried]])
        yield shaper
        if draft:
            shaper = shaper.fork()
            for index, token in enumerate(draft.tokens):
                shaper.take([token])
                yield shaper
                if shaper.stuck:
                    draft.usable = min(draft.usable, index)
