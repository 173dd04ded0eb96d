"""Counts what a fleet computes and moves for a chat's second turn, and for a burst: `python -m benchmarks.reuse`.

Every figure is a difference of the workers' own counters, summed over the fleet.
"""

from __future__ import annotations

import argparse
import asyncio
import random
import sys
from contextlib import AsyncExitStack
from itertools import product, takewhile
from typing import Any

import aiohttp

from benchmarks.client import Client, open_session
from benchmarks.counters import Workers, cache_parser, positive, settled, work
from benchmarks.endpoints import markdown_table, run_benchmark
from benchmarks.servers import Kvferry
from benchmarks.workloads import random_prompt
from kvferry_protocol.sizes import format_size

FLEET = ("--prefill", 2, "--decode", 2)
BURST = 16
SUFFIX_TOKENS = 8
ANSWER_TOKENS = 64
MESSAGE_TOKENS = (16, 256)
TURN_HEADER = ["--disaggregate", "Decode worker", "Prompt", "New", "Computed", "Beyond new", "Pages moved", "Bytes"]


async def chat(session: aiohttp.ClientSession, fleet: Kvferry, messages: list[dict[str, str]]) -> dict[str, Any]:
    body = {"messages": messages, "max_tokens": ANSWER_TOKENS, "temperature": 0, "return_token_ids": True}
    async with session.post(f"{fleet.url}/v1/chat/completions", json=body, raise_for_status=True) as response:
        return await response.json()


def _who_gained(field: str, after: Workers, before: Workers) -> set[str]:
    old = {worker["id"]: worker[field] for worker in before}
    return {worker["id"] for worker in after if worker["role"] == "decode" and worker[field] > old[worker["id"]]}


async def second_turn(
    session: aiohttp.ClientSession, fleet: Kvferry, opening: str, message: str, *, occupy: bool
) -> list[str]:
    """With `occupy`, an endless answer to the first turn takes the one seat of a worker that holds it."""
    start = await settled(fleet)
    messages = [{"role": "user", "content": f"Write a long story with these words:{opening}"}]
    first = await chat(session, fleet, messages)
    choice = first["choices"][0]
    before = await settled(fleet)
    holder = _who_gained("generation_tokens", before, start)
    async with AsyncExitStack() as stack:
        if occupy:
            body = {"messages": messages, "ignore_eos": True, "stream": True}
            post = session.post(f"{fleet.url}/v1/chat/completions", json=body, raise_for_status=True)
            await (await stack.enter_async_context(post)).content.readline()
            before = await settled(fleet)
        messages += [
            {"role": "assistant", "content": choice["message"]["content"]},
            {"role": "user", "content": message},
        ]
        prompt = (await chat(session, fleet, messages))["prompt_token_ids"]
        after = await settled(fleet)
    history = first["prompt_token_ids"] + choice["token_ids"]
    new = len(prompt) - sum(takewhile(bool, map(int.__eq__, prompt, history)))
    # A decode worker always computes its prompt's last token, which tells who took the turn.
    landed = "same" if _who_gained("prompt_tokens_computed", after, before) == holder else "other"
    done = work(after, before)
    counts = len(prompt), new, done["computed"], done["computed"] - new, done["bytes"] // sum(after[0]["page_bytes"])
    return [landed, *(f"{count:,}" for count in counts), format_size(done["bytes"])]


async def burst(session: aiohttp.ClientSession, options: argparse.Namespace, rng: random.Random) -> str:
    prefix = random_prompt(rng, options.prefix_tokens)
    prompts = [prefix + random_prompt(rng, SUFFIX_TOKENS) for _ in range(BURST)]
    with Kvferry(options.model, *FLEET) as fleet:
        client = await Client.connect(session, fleet.url)
        await asyncio.gather(*(client.complete(prompt, 8) for prompt in prompts))
        done = work(await settled(fleet))
    once = options.prefix_tokens + BURST * SUFFIX_TOKENS
    return (
        f"{BURST} requests at once on a new prefix of {options.prefix_tokens:,} tokens, each with {SUFFIX_TOKENS} of "
        f"its own: the fleet computed {done['computed']:,} tokens, {done['computed'] / once:.2f}x the {once:,} that "
        f"are distinct, and moved {format_size(done['bytes'])}. {done['failures']} fetches fell back."
    )


async def count_reuse(options: argparse.Namespace) -> None:
    rng, rows = random.Random(options.seed), []
    async with open_session() as session:
        for policy in ("auto", "always"):
            print(f"Chatting with --disaggregate {policy}", file=sys.stderr)
            with Kvferry(options.model, *FLEET, "--max-num-seqs", 1, "--disaggregate", policy) as fleet:
                for occupy, tokens in product((False, True), MESSAGE_TOKENS):
                    texts = random_prompt(rng, options.chat_tokens), random_prompt(rng, tokens)
                    rows.append([policy, *await second_turn(session, fleet, *texts, occupy=occupy)])
        print("Sending a burst", file=sys.stderr)
        verdict = await burst(session, options, rng)
    print(f"{options.model} on two prefill and two decode workers, seed {options.seed}. Turn two of a chat, in tokens:")
    print("", markdown_table(TURN_HEADER, rows), "", verdict, sep="\n")


if __name__ == "__main__":
    parser = cache_parser("reuse", "Count the tokens computed and the bytes moved when a prefix is used again.")
    parser.add_argument("--chat-tokens", type=positive, default=512, help="in a chat's first message")
    parser.add_argument("--prefix-tokens", type=positive, default=2048, help="that the burst shares")
    run_benchmark(count_reuse(parser.parse_args()))
