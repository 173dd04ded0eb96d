"""What grammars cost other streams and their own, through HTTP: python -m benchmarks.structured

The schema asks for more than the answers have room for, so constrained and free answers are equally long.
"""

from __future__ import annotations

import argparse
import asyncio
import itertools
import statistics
import time
from typing import Any

from benchmarks.client import Answer, BenchmarkError, Client, open_session
from benchmarks.servers import Kvferry, core_count

BATCH = 16
TOKENS = 64
STREAM_TOKENS = 300
PROMPT = "Here are the people of village {}, as JSON:\n"

PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 40},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "role": {"enum": ["farmer", "baker", "teacher"]},
        "motto": {"type": "string"},
    },
    "required": ["name", "age", "role", "motto"],
}
PEOPLE = {"type": "array", "items": PERSON, "minItems": 20}
# Each place in each repeat gets a mask of its own, which is far more than the time limit allows.
SLOW = {"properties": {f"field{n}": {"pattern": f"^[^{n:03}]{{0,{60 + n % 60}}}{n}$"} for n in range(150)}}


def _constrained(schema: dict[str, Any]) -> dict[str, Any]:
    named = {"name": "answer", "schema": schema, "strict": True}
    return {"response_format": {"type": "json_schema", "json_schema": named}, "ignore_eos": False}


async def _tokens_per_second(client: Client, **options: Any) -> float:
    began = time.perf_counter()
    answers = await asyncio.gather(*(client.complete(PROMPT.format(n), TOKENS, **options) for n in range(BATCH)))
    if any(answer.output_tokens != TOKENS for answer in answers):
        raise BenchmarkError("an answer ended early, so the batches cannot be compared")
    return BATCH * TOKENS / (time.perf_counter() - began)


def _gaps(answer: Answer) -> str:
    gaps = [later - earlier for earlier, later in itertools.pairwise(answer.chunk_seconds)]
    return f"median gap {statistics.median(gaps) * 1e3:.0f} ms, longest {max(gaps) * 1e3:.0f} ms"


async def _first_token(client: Client, **options: Any) -> str:
    return f"{(await client.complete(PROMPT.format(0), 4, **options)).ttft_seconds * 1e3:.0f} ms"


async def _refusal_seconds(client: Client) -> float:
    began = time.perf_counter()
    try:
        await client.complete(PROMPT.format(0), 1, **_constrained(SLOW))
    except BenchmarkError as error:
        if "too long to compile" not in str(error):
            raise
        return time.perf_counter() - began
    raise BenchmarkError("the slow schema compiled within the time limit")


async def measure(url: str, rounds: int) -> None:
    async with open_session() as session:
        client = await Client.connect(session, url)
        await _tokens_per_second(client)
        print(f"first token, no schema: {await _first_token(client)}")
        print(f"first token, the worker's first schema: {await _first_token(client, **_constrained(PEOPLE))}")
        print(f"first token, a new schema: {await _first_token(client, **_constrained(PERSON))}")
        print(f"first token, a known schema: {await _first_token(client, **_constrained(PEOPLE))}")

        free, constrained = [], []
        for _ in range(rounds):  # in turns, so that both see the same machine
            free.append(await _tokens_per_second(client))
            constrained.append(await _tokens_per_second(client, **_constrained(PEOPLE)))
        for name, rates in (("free", free), ("constrained", constrained)):
            spread = f"{min(rates):.0f} to {max(rates):.0f}"
            print(f"batch of {BATCH}, {name}: {statistics.median(rates):.0f} tokens/s ({spread})")
        print(f"constrained / free: {statistics.median(constrained) / statistics.median(free):.3f}")

        print(f"one stream alone: {_gaps(await client.complete(PROMPT.format(0), STREAM_TOKENS))}")
        refusal = asyncio.create_task(_refusal_seconds(client))
        print(f"one stream beside a slow compile: {_gaps(await client.complete(PROMPT.format(0), STREAM_TOKENS))}")
        other = _constrained(PEOPLE | {"minItems": 21})
        print(f"first token, a new schema beside a slow compile: {await _first_token(client, **other)}")
        if refusal.done():
            raise BenchmarkError(f"the slow schema was refused after {refusal.result():.1f} s, too soon to measure")
        print(f"the slow schema was refused after {await refusal:.1f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    print(f"{arguments.model} on {core_count()} cores")
    with Kvferry(arguments.model) as server:
        asyncio.run(measure(server.url, arguments.rounds))


if __name__ == "__main__":
    main()
