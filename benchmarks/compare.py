"""Starts kvferry and llama.cpp here and times them in one run: `python -m benchmarks.compare --llama DIR`."""

from __future__ import annotations

import argparse
import asyncio
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import aiohttp

from benchmarks.client import BenchmarkError, Client, open_session
from benchmarks.endpoints import (
    argument_parser,
    markdown_table,
    run_benchmark,
    take_turns,
    time_workloads,
    workload_table,
)
from benchmarks.gguf_file import write_gguf
from benchmarks.servers import Kvferry, LlamaCpp, Server, core_count, find_llama_server
from benchmarks.workloads import first_token
from kvferry_protocol.model_files import model_folder
from kvferry_protocol.settings import ModelSettings

HANDOVER_TOKENS = 2048
HANDOVER_CHUNK_TOKENS = 512
IDLE_SECONDS = 10
SAMPLE_PROMPT = "The three largest cities in France are"


async def time_handover(session: aiohttp.ClientSession, options: argparse.Namespace) -> str:
    """Both fleets compute in chunks of one size, so the handover is all that differs between them."""

    async def ttft_seconds(client: Client, rng: random.Random) -> float:
        return (await first_token(client, rng, HANDOVER_TOKENS)).ttft_seconds

    print("Timing the handover", file=sys.stderr)
    fleet = partial(Kvferry, options.model, "--max-num-batched-tokens", HANDOVER_CHUNK_TOKENS)
    rounds = 2 * options.rounds + 1  # the figure is a small difference of two large ones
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


async def idle_shares(servers: dict[str, Server]) -> list[float]:
    """The share of one core that each server, with all its processes, uses once its work has drained."""
    await asyncio.sleep(2)
    before = [server.cpu_seconds() for server in servers.values()]
    await asyncio.sleep(IDLE_SECONDS)
    return [(server.cpu_seconds() - used) / IDLE_SECONDS for server, used in zip(servers.values(), before, strict=True)]


async def compare(options: argparse.Namespace) -> None:
    with ExitStack() as stack:
        launchers: dict[str, Callable[[], Server]] = {
            "kvferry": partial(Kvferry, options.model),
            "kvferry --prefill 0": partial(Kvferry, options.model, "--prefill", 0),
        }
        if options.llama:
            gguf = options.gguf or Path(stack.enter_context(tempfile.TemporaryDirectory()), "model.gguf")
            launchers["llama.cpp f16"] = partial(LlamaCpp, find_llama_server(options.llama), gguf)
            if not options.gguf:
                write_gguf(model_folder(ModelSettings(model=options.model), weights=True), gguf)
        async with open_session() as session:
            handover = await time_handover(session, options)  # first, which makes the launches below later ones
            servers, clients, start_seconds, texts = {}, {}, [], {}
            for name, launch in launchers.items():
                servers[name] = stack.enter_context(launch())
                clients[name] = await Client.connect(session, servers[name].url)
                await clients[name].complete("Hello", 1)
                start_seconds.append(time.perf_counter() - servers[name].launched)
                texts[name] = (await clients[name].complete(SAMPLE_PROMPT, 12)).text
            results = await time_workloads(clients, options)
            idle = await idle_shares(servers)
    rows = [
        ["Start to first answer", *(f"{seconds:.1f} s" for seconds in start_seconds)],
        ["Idle, share of a core", *(f"{share:.1%}" for share in idle)],
    ]
    print(f"{options.model} on {core_count()} cores: medians of {options.rounds} rounds, seed {options.seed}.")
    print("", workload_table(results), "", markdown_table(["", *servers], rows), "", handover, sep="\n")
    agreed = len(set(texts.values())) == 1
    print("All servers continue a sample prompt alike." if agreed else f"A sample prompt's answers differ: {texts}")


if __name__ == "__main__":
    parser = argument_parser("compare", "Time kvferry, with and without a prefill worker, against llama.cpp.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub id or a folder")
    parser.add_argument("--llama", type=Path, help="llama-server, or a folder that holds it (default: no peer)")
    parser.add_argument("--gguf", type=Path, help="the model as an f16 GGUF file (default: written from --model)")
    run_benchmark(compare(parser.parse_args()))
