"""The work that servers are timed on. A workload is one function and one entry in `WORKLOADS`.

Prompts are drawn from the generator that a workload is given, so every server sees the same ones, and none twice.
"""

from __future__ import annotations

import asyncio
import random
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial

from benchmarks.client import Answer, BenchmarkError, Client

# Each is one token, after a space, in the usual vocabularies, so a prompt's length needs no tokenizer.
_TEXT = """
    air answer bird boat book bread bridge build carry child city cloud cold country dark day door early earth evening
    family field find fire fish follow food forest friend garden glass green ground hand heavy help hill horse house
    island keep king learn letter light long market money moon morning mountain music night north ocean open paper
    plant quiet rain read river road room school ship small snow song south star stone story street summer table teacher
    town train travel tree village voice walk warm watch water white wind window winter wood work world write year young
"""
_WORDS = [f" {word}" for word in _TEXT.split()]


@dataclass(frozen=True)
class Workload:
    title: str
    unit: str  # of a rate: more is better
    run: Callable[[Client, random.Random], Awaitable[float]]


def random_prompt(rng: random.Random, tokens: int) -> str:
    return "".join(rng.choices(_WORDS, k=tokens))


async def first_token(client: Client, rng: random.Random, prompt_tokens: int) -> Answer:
    """Ask for one token after a prompt that the server has not seen."""
    answer = await client.complete(random_prompt(rng, prompt_tokens), 1)
    if answer.cached_tokens > prompt_tokens // 100:  # two random prompts may share their first word or two
        raise BenchmarkError(f"{answer.cached_tokens} tokens of a new prompt were cached; run with another --seed")
    return answer


async def cold_prefill(client: Client, rng: random.Random, prompt_tokens: int) -> float:
    answer = await first_token(client, rng, prompt_tokens)
    return answer.prompt_tokens / answer.ttft_seconds


async def streams(client: Client, rng: random.Random, count: int, prompt_tokens: int, output_tokens: int) -> float:
    """Output tokens a second, from sending the first request to the end of the last answer.

    Answers are sampled: greedy ones would loop, and speculation would be timed in place of decoding.
    """
    prompts = [random_prompt(rng, prompt_tokens) for _ in range(count)]
    requests = [client.complete(prompt, output_tokens, temperature=1, seed=rng.randrange(2**31)) for prompt in prompts]
    began = time.perf_counter()
    answers = await asyncio.gather(*requests)
    return sum(answer.output_tokens for answer in answers) / (time.perf_counter() - began)


WORKLOADS = {
    "one-stream": Workload("One stream", "tokens/s", partial(streams, count=1, prompt_tokens=16, output_tokens=128)),
    "prefill": Workload("Cold prefill of 1,024", "prompt tokens/s", partial(cold_prefill, prompt_tokens=1024)),
    "16-streams": Workload("16 streams", "tokens/s", partial(streams, count=16, prompt_tokens=16, output_tokens=64)),
}
