"""A request's whole answer, as deltas: every choice of every prompt. It knows no transport.

A prompt is computed and counted once. Its first choice is routed like any request, and the others join it on its decode
worker as soon as it has a token, since the prompt's pages are then there. Only the first choice of the first prompt can
be refused for a full queue.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Collection, Coroutine, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from kvferry_gateway.access import subdivide
from kvferry_gateway.admission import Admission, Ticket
from kvferry_gateway.capture_json import MAX_WHOLE_BYTES, base64_bytes
from kvferry_gateway.captures import row_bytes, row_shapes
from kvferry_gateway.choices import Choice, Echo
from kvferry_gateway.deltas import Delta, Usage, join
from kvferry_gateway.errors import ApiError
from kvferry_gateway.fleet import Fleet
from kvferry_gateway.generation import Generation, Made
from kvferry_gateway.lanes import ORDINARY_BYTES, Lanes
from kvferry_gateway.metrics import Metrics
from kvferry_gateway.model_text import ModelText
from kvferry_gateway.requests import Body, Prompt
from kvferry_gateway.routing import Disaggregate
from kvferry_gateway.sampling import first_sampling, later_sampling
from kvferry_protocol.messages import Announce, CaptureKind, Sampling
from kvferry_protocol.sizes import format_size

__all__ = ["Answer", "Delta", "Service", "Usage", "join"]

# Each choice has a copy of its prompt and grammar, and may repeat the prompt with every alternative of every token.
MAX_PROMPT_TOKENS = 2**22
MAX_GRAMMARS_CHARACTERS = 2**25
MAX_UNREAD_BYTES = 2**26
# What the gateway holds for a delta, and for each logprob in it.
_DELTA_BYTES, _LOGPROB_BYTES = 256, 80


@dataclass(frozen=True)
class Service:
    """What all requests share."""

    model: str
    text: ModelText
    fleet: Fleet
    metrics: Metrics
    policy: Disaggregate
    lanes: Lanes = field(default_factory=Lanes)
    # They spell out logprobs.
    tokenizers: ThreadPoolExecutor = field(default_factory=lambda: ThreadPoolExecutor(2, "tokenize"))

    @cached_property
    def admission(self) -> Admission:
        return Admission(self.fleet, self.lanes)

    def check_model(self, name: str) -> None:
        if name and name != self.model:
            message = f"the model {name[:200]!r} does not exist; this service has {self.model!r}"
            raise ApiError(message, status=404, code="model_not_found", param="model")

    async def limits(self, captures: Collection[CaptureKind] = ()) -> Announce:
        """Those of the decode worker with the longest context, among those that return `captures` if any does."""
        workers = await self.fleet.decoders()
        if captures:
            workers = self.fleet.able("decode", captures=captures) or workers
        return max((worker.announce for worker in workers), key=lambda announce: announce.max_model_len)


class _Prepared(NamedTuple):
    prompt: Prompt
    sampling: Sampling
    echo: Echo | None


class Answer:
    """Call `start`, then `next` until `done`, and `close` whatever happens. The first two raise `ApiError`."""

    def __init__(
        self,
        service: Service,
        body: Body,
        request_id: str,
        salt: bytes,
        *,
        ticket: Ticket | None = None,
        max_whole_bytes: int | None = None,
    ) -> None:
        """`salt` is the tenant's. Without a `ticket` no queue is too full for it: its caller paces itself.

        Unless it is streamed, a request whose captures could pass `max_whole_bytes` of base64 is refused.
        """
        self.service, self.body, self.request_id = service, body, request_id
        self.prompts: list[list[int]] = []
        self.prompt_texts: list[str | None] = []  # None for one that came as token ids
        self.done = False
        self._salt = subdivide(salt, body.cache_salt)
        self._ticket = ticket
        self._max_whole_bytes = None if body.stream else max_whole_bytes
        self.captures = body.captures
        # What tells workers that rows have been passed on: for those not yet returned, and for those last returned.
        self._receipts: list[Callable[[], None]] = []
        self._due: list[Callable[[], None]] = []
        self._prepared: list[_Prepared] = []
        self._firsts: list[Generation] = []  # one for each prompt
        self._generations: list[Generation] = []
        self._choices: list[Choice] = []
        self._unfinished = 0
        self._usage: Usage | None = None  # a stream may ask for it at every delta of every choice
        # A lone choice is read directly. Several each have a task, which leaves its deltas or its failure here.
        self._tasks: list[asyncio.Task[None]] = []
        self._ready: list[Delta] = []
        self._ready_bytes = self._ready_capture_bytes = 0
        self._token_bytes = 0 if body.alternatives is None else _LOGPROB_BYTES * (body.alternatives + 4)
        self._failure: BaseException | None = None
        self._changed = asyncio.Event()

    @property
    def usage(self) -> Usage:
        self._usage = self._usage or Usage(
            sum(map(len, self.prompts)),
            sum(first.cached_tokens for first in self._firsts),
            sum(choice.tokens for choice in self._choices),
            sum(choice.reasoning_tokens for choice in self._choices),
        )
        return self._usage

    @property
    def sampling(self) -> Sampling:
        """The first choice's, with the model's defaults filled in. Known once the answer is prepared."""
        return self._prepared[0].sampling

    @property
    def continuations(self) -> int:
        """How often a choice had to move to another worker."""
        return sum(max(generation.attempts - 1, 0) for generation in self._generations)

    @property
    def piled_up(self) -> bool:
        """Whether too much waits for `next`. A lone choice's tokens are few, and its captures pause its worker."""
        return self._ready_bytes > MAX_UNREAD_BYTES or self._ready_capture_bytes > MAX_WHOLE_BYTES

    async def start(self) -> None:
        """Return once workers have taken every prompt."""
        service, ticket = self.service, self._ticket
        service.check_model(self.body.model)
        if not self._prepared:
            limits = await service.limits(self.captures)
            await (
                ticket.run(self.prepare, limits) if ticket else service.lanes.run(ORDINARY_BYTES, self.prepare, limits)
            )
        self._unfinished = len(self.prompts) * self.body.n
        if ticket:
            ticket.book(self._unfinished, sum(map(len, self.prompts)) * self.body.n)
        self._firsts.append(self._add(0, 0)[0])
        await self._firsts[0].start()
        if ticket:
            service.admission.accept(ticket)
        if self._unfinished == 1:
            return
        self._firsts += [self._add(place, 0)[0] for place in range(1, len(self.prompts))]
        await asyncio.gather(*await self._spawn_in_turn(first.start() for first in self._firsts[1:]))
        await self._spawn_in_turn(map(self._lead, range(len(self.prompts))))

    async def next(self) -> list[Delta]:
        """All that was made since the last call, with at most one delta for each choice.

        Calling it says that the last call's rows have been passed on, so a slow reader pauses its workers.
        """
        while self._due:
            self._due.pop()()
        if not self._tasks:
            generation = self._firsts[0]
            made = await generation.next()
            if generation.prompt_scores is not None:
                self._score_prompt(0)
            delta = self._take(generation, self._choices[0], made)
            self.done, self._usage = delta.finish_reason is not None, None
            self._due, self._receipts = self._receipts, self._due
            return [delta]
        while not self._ready:
            if self._failure:
                raise self._failure
            self._changed.clear()
            await self._changed.wait()
        deltas, self._ready = join(self._ready), []
        self._ready_bytes = self._ready_capture_bytes = 0
        self.done, self._usage = not self._unfinished, None
        self._due, self._receipts = self._receipts, self._due
        return deltas

    def close(self) -> None:
        self._usage = None
        if not self._failure:  # what came before a failure is still to be returned
            self._ready.clear()
        for task in self._tasks:
            task.cancel()
        for generation in self._generations:
            generation.close()

    def prepare(self, limits: Announce) -> None:
        """Check, render and tokenize, on any thread. `start` does it unless it has been done."""
        body, text = self.body, self.service.text
        sizes = list(map(row_bytes, row_shapes(limits, self.captures).values()))
        prepared, tokens, characters = [], 0, 0
        for prompt in body.prompts(text, limits.max_model_len):
            sampling = first_sampling(body, prompt, text, limits.max_model_len, limits.vocab_size)
            tokens += len(prompt.tokens) * body.n * (1 + (sampling.prompt_logprobs or 0))
            characters += len(sampling.grammar or "") * body.n
            if tokens > MAX_PROMPT_TOKENS or characters > MAX_GRAMMARS_CHARACTERS:
                raise ApiError(
                    f"a request's choices may together have {MAX_PROMPT_TOKENS} prompt tokens, counting echoed "
                    f"alternatives, and {MAX_GRAMMARS_CHARACTERS} characters of grammar; send several requests",
                    param=body.prompt_field,
                )
            prepared.append(_Prepared(prompt, sampling, Echo(text, body, prompt) if body.echo else None))
        if sizes:
            self._check_size(prepared, sizes)
        self._prepared = prepared
        self.prompts = [each.prompt.tokens for each in prepared]
        self.prompt_texts = [each.prompt.text for each in prepared]

    def _check_size(self, prepared: list[_Prepared], row_sizes: list[int]) -> None:
        body, limit = self.body, self._max_whole_bytes
        lengths = (len(each.prompt.tokens) + each.sampling.max_tokens - (body.asked_tokens == 0) for each in prepared)
        counts = (max(length - 1 - body.captures_start, 0) for length in lengths)
        most = body.n * sum(base64_bytes(rows * size) for rows in counts for size in row_sizes)
        if limit is not None and most > limit:
            raise ApiError(
                f"this reply could hold {format_size(most)} of {' and '.join(self.captures)}, and one that is not "
                f"streamed may hold {format_size(limit)}; set stream to true, lower max_tokens or raise captures_start",
                code="reply_too_large",
                param="stream",
            )

    def _add(self, place: int, number: int) -> tuple[Generation, Choice]:
        """Choice `number` of the prompt at `place`."""
        service, body = self.service, self.body
        prompt, sampling, echo = self._prepared[place]
        sampling = later_sampling(sampling, number) if number else sampling
        open_ended = body.asked_tokens is None
        generation = Generation(
            service.fleet,
            service.policy,
            self.request_id,
            prompt.tokens,
            self._salt,
            sampling,
            open_ended,
            self.captures,
            tenant=self._ticket.tenant if self._ticket else "",
            continued=not self._ticket or self._ticket.accepted,
        )
        self._generations.append(generation)
        self._choices.append(Choice(place * body.n + number, service.text, body, prompt, echo))
        return generation, self._choices[-1]

    def _take(self, generation: Generation, choice: Choice, made: Made) -> Delta:
        if not self.captures:
            return choice.take(*made)
        tokens, _, finish_reason = made
        delta = choice.take(*made) if tokens or finish_reason else Delta(choice.index, "", [])
        delta.captures, receipt = generation.rows(choice.tokens, last=delta.finish_reason is not None)
        self._receipts.append(receipt)
        return delta

    def _offer(self, delta: Delta) -> Delta:
        self._ready.append(delta)
        self._ready_bytes += _DELTA_BYTES + len(delta.tokens) * self._token_bytes
        for capture in delta.captures:
            self._ready_capture_bytes += capture.size
        self._changed.set()
        return delta

    def _score_prompt(self, place: int) -> None:
        first, echo = self._firsts[place], self._prepared[place].echo
        if echo and first.prompt_scores is not None:
            echo.score(first.prompt_scores)
            first.prompt_scores = None

    async def _lead(self, place: int) -> None:
        first, choice = self._firsts[place], self._choices[place]
        while not any(made := await first.next()):  # the prompt's rows
            self._offer(self._take(first, choice, made))
        self._score_prompt(place)
        for number in range(1, self.body.n):
            self._spawn(self._follow(first, *self._add(place, number)))
        await self._relay(first, choice, made)

    async def _follow(self, first: Generation, generation: Generation, choice: Choice) -> None:
        await generation.start(beside=first)
        await self._relay(generation, choice, await generation.next())

    async def _relay(self, generation: Generation, choice: Choice, made: Made) -> None:
        while not self._offer(self._take(generation, choice, made)).finish_reason:
            made = await generation.next()
        self._unfinished -= 1
        generation.close()

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        task.add_done_callback(self._note_failure)
        self._tasks.append(task)
        return task

    async def _spawn_in_turn(self, works: Iterable[Coroutine[Any, Any, None]]) -> list[asyncio.Task[None]]:
        """One for each turn of the event loop: hashing and routing many prompts at once would stall every stream."""
        tasks = []
        for work in works:
            tasks.append(self._spawn(work))
            await asyncio.sleep(0)
            if self._failure:
                raise self._failure
        return tasks

    def _note_failure(self, task: asyncio.Task[None]) -> None:
        if not task.cancelled() and (failure := task.exception()) and not self._failure:
            self._failure = failure
            self._changed.set()
            self.close()
