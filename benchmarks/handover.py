"""What a handover adds to a long prompt's first token: `python -m benchmarks.handover`."""

from __future__ import annotations

import argparse
import random
import statistics
from functools import partial

import aiohttp

from benchmarks.client import BenchmarkError, Client, open_session
from benchmarks.counters import cache_parser, positive
from benchmarks.endpoints import run_benchmark, take_turns
from benchmarks.servers import Kvferry
from benchmarks.workloads import first_token

HANDOVER_TOKENS = 2048
HANDOVER_CHUNK_TOKENS = 512


async def time_handover(session: aiohttp.ClientSession, options: argparse.Namespace) -> str:
    """Both fleets compute in chunks of one size, so the handover is all that differs between them."""

    async def ttft_seconds(client: Client, rng: random.Random) -> float:
        return (await first_token(client, rng, HANDOVER_TOKENS)).ttft_seconds

    fleet = partial(Kvferry, options.model, "--max-num-batched-tokens", HANDOVER_CHUNK_TOKENS)
    rounds = options.pairs
    with fleet("--disaggregate", "always") as split, fleet("--prefill", 0) as whole:
        clients = {"split": await Client.connect(session, split.url), "whole": await Client.connect(session, whole.url)}
        samples = await take_turns(clients, ttft_seconds, rounds, f"{options.seed}/handover")
        decode = next(worker for worker in split.workers() if worker["role"] == "decode")
    if decode["prompt_tokens_computed"] > HANDOVER_TOKENS // 16 * rounds:
        raise BenchmarkError(f"decode computed prompts that it should have fetched: {decode}")
    added = [split / whole - 1 for split, whole in zip(samples["split"], samples["whole"], strict=True)]
    return (
        f"First token of a {HANDOVER_TOKENS:,}-token prompt: {statistics.median(samples['split']):.2f} s through "
        f"prefill, {statistics.median(samples['whole']):.2f} s on one worker. Handover adds "
        f"{statistics.median(added):+.1%} ({min(added):+.1%} to {max(added):+.1%} over {rounds} pairs)."
    )


async def _main(options: argparse.Namespace) -> None:
    async with open_session() as session:
        print(await time_handover(session, options))


if __name__ == "__main__":
    parser = cache_parser("handover", "Time a first token with and without a handover.")
    parser.add_argument("--pairs", type=positive, default=7, help="the figure is a small difference of two large ones")
    run_benchmark(_main(parser.parse_args()))
