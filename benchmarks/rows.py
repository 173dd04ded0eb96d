"""The rows of the comparison: what each asks of a server, which figures it gives, and their targets.

Prompts come from the turn's generator, so every server gets the same ones. Random words make a small model loop when it
is greedy, and speculation would be timed in place of decoding, so their answers are sampled.
"""

from __future__ import annotations

import asyncio
import itertools
import json
import math
import random
import statistics
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple, TypeVar

import jsonschema  # type: ignore[import-untyped]

from benchmarks.client import Answer, BenchmarkError, Client
from benchmarks.results import Measure
from benchmarks.servers import LlamaCpp, Server, Vllm
from benchmarks.tasks import COPY_TASKS, JSON_TASKS, JsonTask, Schema
from benchmarks.workloads import random_prompt

PREFIXES, AT_ONCE, STEADY_STREAMS, ARRIVALS, OVERFLOW = 4, 16, 8, 2, 4
SHORT_PROMPT = 16
_SAMPLED: dict[str, Any] = {"temperature": 1, "top_p": 1, "top_k": 0, "min_p": 0}  # llama.cpp has other defaults
T = TypeVar("T")


@dataclass(frozen=True)
class Lengths:
    """In tokens, but for the counts of chats and streams."""

    prefix: int
    question: int  # and its answer
    chat: int  # the room that one chat needs
    chats_at_once: int
    chat_turn: int  # a later message, and every answer
    json_most: int
    copy_most: int
    arriving: int
    steady_output: int
    streams: tuple[int, int]
    stream_output: int  # a stream that is alone makes twice as many
    cold: tuple[int, int]

    @property
    def chat_memory(self) -> int:
        return self.chat * self.chats_at_once


LENGTHS = {
    "standard": Lengths(2048, 32, 512, 4, 16, 128, 128, 2048, 128, (16, 32), 64, (1024, 4096)),
    "other": Lengths(600, 20, 256, 3, 10, 96, 56, 750, 56, (12, 24), 28, (400, 2200)),
    "tiny": Lengths(130, 3, 128, 3, 3, 6, 6, 40, 8, (2, 3), 3, (20, 40)),
}


class Reading(NamedTuple):
    values: Sequence[float]  # one for each of the row's measures
    note: str = ""


@dataclass(frozen=True)
class Turn:
    """One server's go at one row."""

    server: Server
    client: Client
    rng: random.Random
    lengths: Lengths
    render: Callable[[list[dict[str, str]]], str]  # the model's chat template

    def words(self, tokens: int) -> str:
        return random_prompt(self.rng, tokens)

    def sample(self, prompt: str, tokens: int, **options: Any) -> Awaitable[Answer]:
        """The seed is drawn now, and not when the request is sent, which depends on the server's speed."""
        seed = self.rng.randrange(2**31)
        # vLLM's CPU build crashes on a seeded request whose prompt takes more than one step.
        seeded: dict[str, Any] = {} if isinstance(self.server, Vllm) else {"seed": seed}
        return self.client.complete(prompt, tokens, **seeded, **_SAMPLED, **options)

    def instruction(self, text: str) -> str:
        """The number keeps a task that comes round again out of the caches."""
        system = f"Session {self.rng.randrange(10**4)}. You are a helpful assistant."
        return self.render([{"role": "system", "content": system}, {"role": "user", "content": text}])

    def constrained(self, prompt: str, tokens: int, schema: Schema) -> Awaitable[Answer]:
        if isinstance(self.server, LlamaCpp):
            return self.client.complete(prompt, tokens, ignore_eos=False, json_schema=schema)
        shape = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema, "strict": True}}
        return self.client.complete(prompt, tokens, ignore_eos=False, response_format=shape)


@dataclass(frozen=True)
class Row:
    run: Callable[[Turn], Awaitable[Reading]]
    measures: Sequence[Measure]
    slots: int  # requests at once, which llama.cpp is sized for,
    slot_tokens: int  # and the length of the longest
    setup: Literal["usual", "short of memory", "speculating peers", "short steps"] = "usual"


async def _timed(requests: Iterable[Awaitable[T]], at_once: int) -> tuple[list[T], float]:
    """The results in order, and the seconds until the last."""
    seats = asyncio.Semaphore(at_once)

    async def seated(request: Awaitable[T]) -> T:
        async with seats:
            return await request

    began = time.perf_counter()
    results = await asyncio.gather(*map(seated, requests))
    return results, time.perf_counter() - began


def _output(answers: Iterable[Answer]) -> int:
    return sum(answer.output_tokens for answer in answers)


def _cached(answers: Sequence[Answer]) -> str:
    return f"{sum(a.cached_tokens for a in answers) / sum(a.prompt_tokens for a in answers):.0%} of prompts cached"


async def warm_up(turn: Turn) -> None:
    await _timed([turn.sample(turn.words(8), 3) for _ in range(2)], 2)
    await turn.constrained(turn.words(4), 3, {"type": "array", "items": {"type": "string"}})


async def shared_prefixes(turn: Turn) -> Reading:
    size = turn.lengths
    prefixes = [turn.words(size.prefix) for _ in range(PREFIXES)]
    for number, prefix in enumerate(prefixes):
        if isinstance(
            turn.server, LlamaCpp
        ):  # its slots share nothing, so each gets the copy that it would come to hold
            await turn.sample(prefix + turn.words(2), 2, id_slot=number)
            turn.server.copy_slot(number, range(number + PREFIXES, AT_ONCE, PREFIXES))
        else:
            await turn.sample(prefix + turn.words(2), 2)
    prompts = [prefixes[number % PREFIXES] + turn.words(size.question) for number in range(AT_ONCE)]
    answers, seconds = await _timed([turn.sample(prompt, size.question) for prompt in prompts], AT_ONCE)
    return Reading([AT_ONCE / seconds], _cached(answers))


async def chats(turn: Turn) -> Reading:
    size = turn.lengths
    length = size.chat - 16  # an answer's text may come to more tokens when it is read again
    count = math.ceil(OVERFLOW * size.chat_memory / length)
    openings = [turn.words(length - 3 * size.chat_turn) for _ in range(count)]
    firsts, opening_seconds = await _timed([turn.sample(text, size.chat_turn) for text in openings], size.chats_at_once)
    prompts = [text + first.text + turn.words(size.chat_turn) for text, first in zip(openings, firsts, strict=True)]
    answers, seconds = await _timed([turn.sample(prompt, size.chat_turn) for prompt in prompts], size.chats_at_once)
    return Reading([count / seconds, 2 * count / (opening_seconds + seconds)], _cached(answers))


def _is_valid(answer: Answer, task: JsonTask) -> bool:
    try:
        jsonschema.validate(json.loads(answer.text), task.schema)
    except (ValueError, jsonschema.ValidationError):
        return False
    return True


async def json_answers(turn: Turn, at_once: int) -> Reading:
    tasks = list(itertools.islice(itertools.cycle(JSON_TASKS.values()), max(at_once, len(JSON_TASKS))))
    requests = [turn.constrained(turn.instruction(task.prompt), turn.lengths.json_most, task.schema) for task in tasks]
    answers, seconds = await _timed(requests, at_once)
    faulty = [answer for answer, task in zip(answers, tasks, strict=True) if not _is_valid(answer, task)]
    cut = sum(answer.finish_reason == "length" for answer in faulty)
    note = f"{_output(answers)} tokens, {len(tasks) - len(faulty)} valid, {cut} cut short, {len(faulty) - cut} invalid"
    return Reading([_output(answers) / seconds, (len(tasks) - len(faulty)) / seconds], note)


async def copies(turn: Turn) -> Reading:
    tasks = COPY_TASKS.values()
    prompts = [turn.instruction(task.prompt) + task.opening for task in tasks]
    requests = [turn.client.complete(prompt, turn.lengths.copy_most, ignore_eos=False) for prompt in prompts]
    answers, seconds = await _timed(requests, 1)
    copied = [
        " ".join(pair) in " ".join(task.prompt.split())
        for answer, task in zip(answers, tasks, strict=True)
        for pair in itertools.pairwise(answer.text.split())
    ]
    note = f"{_output(answers)} tokens, {statistics.fmean(copied or [0]):.0%} of word pairs copied"
    return Reading([_output(answers) / seconds], note)


async def arrivals(turn: Turn) -> Reading:
    """A prompt arrives when the streams have come so far, so that it meets them on a server of any speed."""
    size = turn.lengths
    marks = {size.steady_output * (1 + 3 * number) // 8: asyncio.Event() for number in range(ARRIVALS)}

    def progress(chunks: int) -> None:
        if chunks in marks:
            marks[chunks].set()

    async def arrive(due: asyncio.Event, request: Awaitable[Answer]) -> Answer:
        await due.wait()
        return await request

    prompts = [turn.words(SHORT_PROMPT) for _ in range(STEADY_STREAMS)]
    steady = [turn.sample(prompt, size.steady_output, on_chunk=progress) for prompt in prompts]
    long = [arrive(due, turn.sample(turn.words(size.arriving), 2)) for due in marks.values()]
    answers, seconds = await _timed([*steady, *long], STEADY_STREAMS + ARRIVALS)
    gaps = [b - a for answer in answers[:STEADY_STREAMS] for a, b in itertools.pairwise(answer.chunk_seconds)]
    first = statistics.fmean(answer.ttft_seconds for answer in answers[STEADY_STREAMS:])
    p99 = statistics.quantiles(gaps, n=100, method="inclusive")[-1]
    return Reading([p99 * 1000, _output(answers) / seconds, first])


async def streams(turn: Turn, count: int, output_tokens: int) -> Reading:
    answers, seconds = await _timed([turn.sample(turn.words(SHORT_PROMPT), output_tokens) for _ in range(count)], count)
    return Reading([_output(answers) / seconds])


async def cold(turn: Turn, prompt_tokens: int, output_tokens: int) -> Reading:
    """The rate of the prompt, and that of any tokens after the first."""
    answer = await turn.sample(turn.words(prompt_tokens), output_tokens)
    if answer.cached_tokens > 2:  # two random prompts may share their first word or two
        raise BenchmarkError(f"{answer.cached_tokens} tokens of a new prompt were cached; run with another --seed")
    rates = [answer.prompt_tokens / answer.ttft_seconds]
    if output_tokens > 1:
        rates.append((output_tokens - 1) / (answer.chunk_seconds[-1] - answer.ttft_seconds))
    return Reading(rates)


def rows(size: Lengths) -> dict[str, Row]:
    """By the name that --workload takes, the most important first."""
    (few, many), (short, long), output = size.streams, size.cold, size.stream_output
    arriving = f"{STEADY_STREAMS} streams while prompts of {size.arriving:,} arrive"

    def rate(title: str, target: float | None = None) -> list[Measure]:
        return [Measure(title, "tokens/s", target)]

    def plain(title: str, target: float, count: int, tokens: int) -> Row:
        return Row(
            partial(streams, count=count, output_tokens=tokens), rate(title, target), count, SHORT_PROMPT + tokens
        )

    def shaped(title: str, target: float, at_once: int, slot_tokens: int) -> Row:
        # A grammar may let a model pad with whitespace, which is quick to make and of no use, so answers count too.
        measures = [*rate(title, target), Measure(f"{title}: valid answers", "answers/s")]
        return Row(partial(json_answers, at_once=at_once), measures, at_once, slot_tokens)

    return {
        "prefixes": Row(
            shared_prefixes,
            [Measure(f"{PREFIXES} shared prefixes of {size.prefix:,}", "requests/s", 2)],
            AT_ONCE,
            size.prefix + 2 * size.question,
        ),
        "chats": Row(
            chats,
            [
                Measure(f"Chats of {OVERFLOW} times the KV memory, second turns", "requests/s", 2),
                Measure("The same chats, with their cold first turns", "requests/s"),
            ],
            size.chats_at_once,
            size.chat - 1,
            "short of memory",
        ),
        "json": shaped("JSON, one stream", 2, 1, 511),
        "json-streams": shaped(f"JSON, {AT_ONCE} streams", 1.5, AT_ONCE, 255),
        "copy": Row(copies, rate("Copying from the prompt", 2), 1, 511),
        "copy-speculating": Row(
            copies, rate("Copying, with the peers' n-gram speculation"), 1, 511, "speculating peers"
        ),
        "arrivals": Row(
            arrivals,
            [
                Measure(f"{arriving}: p99 between tokens", "ms", 2),
                Measure("The same: throughput", "tokens/s", 1),
                Measure("The same: those prompts' first token", "s", 1 / 1.2),
            ],
            STEADY_STREAMS + ARRIVALS,
            size.arriving + 2,
            "short steps",
        ),
        "streams": plain(f"{few} streams", 1.5, few, output),
        "many-streams": plain(f"{many} streams", 1.5, many, output),
        "prefill": Row(
            partial(cold, prompt_tokens=short, output_tokens=1), rate(f"Cold prefill of {short:,}", 1.3), 1, short + 1
        ),
        "one-stream": plain("One stream", 1, 1, 2 * output),
        "long": Row(
            partial(cold, prompt_tokens=long, output_tokens=output),
            rate(f"Cold prefill of {long:,}", 1.3) + rate(f"One stream at a context of {long:,}", 1),
            1,
            long + output,
        ),
    }
