"""Times running OpenAI endpoints against each other: `python -m benchmarks.endpoints URL [URL ...]`.

The endpoints take turns within each round, so that a machine whose speed drifts favours none of them.
"""

from __future__ import annotations

import argparse
import asyncio
import os
import random
import statistics
import sys
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from typing import Any, get_args

import aiohttp

from benchmarks.client import BenchmarkError, Client, open_session
from benchmarks.workloads import WORKLOADS
from kvferry_protocol.messages import CaptureKind

Samples = dict[str, list[float]]  # by endpoint, one for each round


async def take_turns(
    clients: Mapping[str, Client], run: Callable[[Client, random.Random], Awaitable[float]], rounds: int, seed: str
) -> Samples:
    """Run `rounds` rounds, after one that warms up and is not counted."""
    samples: Samples = {name: [] for name in clients}
    names = list(clients)
    for number in range(rounds + 1):
        for name in names:
            samples[name].append(await run(clients[name], random.Random(f"{seed}/{number}")))
        names.append(names.pop(0))
    return {name: values[1:] for name, values in samples.items()}


async def time_workloads(clients: Mapping[str, Client], options: argparse.Namespace) -> dict[str, Samples]:
    results = {}
    for name in options.workload or WORKLOADS:
        print(f"Timing {name}", file=sys.stderr)
        results[name] = await take_turns(clients, WORKLOADS[name].run, options.rounds, f"{options.seed}/{name}")
    return results


def workload_table(results: Mapping[str, Samples]) -> str:
    """Each median with its range, and its ratio to the last endpoint's."""
    names = list(next(iter(results.values())))
    rows = []
    for workload, samples in results.items():
        base = statistics.median(samples[names[-1]])
        cells = [f"{WORKLOADS[workload].title}, {WORKLOADS[workload].unit}"]
        for name, values in samples.items():
            median = statistics.median(values)
            ratio = "" if name == names[-1] else f", {median / base:.2f}x"
            cells.append(f"{median:,.1f} ({min(values):,.0f} to {max(values):,.0f}){ratio}")
        rows.append(cells)
    return markdown_table(["Work", *names], rows)


def markdown_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = [header, ["-" * width for width in widths], *rows]
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)


def argument_parser(module: str, description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(f"python -m benchmarks.{module}", description=description)
    parser.add_argument("--workload", action="append", choices=WORKLOADS, help="repeatable (default: all)")
    parser.add_argument("--rounds", type=int, choices=range(1, 100), default=3, metavar="N", help="(default: 3)")
    parser.add_argument("--seed", default=str(random.randrange(10**6)), help="of the prompts (default: a new one)")
    return parser


def run_benchmark(benchmark: Coroutine[Any, Any, None]) -> None:
    try:
        asyncio.run(benchmark)
    except (BenchmarkError, aiohttp.ClientError) as error:
        sys.exit(f"error: {error}")


async def _main(options: argparse.Namespace) -> None:
    async with open_session() as session:
        api_key, captures = os.environ.get("OPENAI_API_KEY"), options.captures
        clients = {url: await Client.connect(session, url, api_key, captures) for url in options.urls}
        print(workload_table(await time_workloads(clients, options)))


if __name__ == "__main__":
    parser = argument_parser("endpoints", "Time OpenAI endpoints. OPENAI_API_KEY, if set, is sent to all of them.")
    parser.add_argument("urls", nargs="+", metavar="URL", help="ratios are against the last")
    for kind in get_args(CaptureKind):
        flag, meaning = f"--return-{kind.replace('_', '-')}", f"ask for {kind} with every request"
        parser.add_argument(flag, action="append_const", const=kind, dest="captures", default=[], help=meaning)
    run_benchmark(_main(parser.parse_args()))
