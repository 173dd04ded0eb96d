"""Times routing policies on more prefixes than one worker can hold: `python -m benchmarks.routing`.

Every fleet has four workers with the same memory, starts cold, and gets the same requests in the same order.
"""

from __future__ import annotations

import argparse
import asyncio
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from benchmarks.client import Answer, BenchmarkError, Client, open_session
from benchmarks.counters import cache_parser, positive, settled, work
from benchmarks.endpoints import markdown_table, run_benchmark
from benchmarks.servers import Kvferry, Server, core_count, free_port
from benchmarks.workloads import random_prompt
from kvferry_protocol.sizes import format_size

WORKERS = 4
SGLANG, BASELINE, NO_PREFILL = "sglang-router", "round-robin", "cache-aware, --prefill 0"
HEADER = ["Routing", "Requests/s", "Against round-robin", "Hit rate", "Median first token", "Computed", "Fetched"]


class SglangRouter(Server):
    def __init__(self, environment: Path, urls: Sequence[str]) -> None:
        port = free_port()
        flags = (
            f"--policy cache_aware --host 127.0.0.1 --port {port} --worker-startup-check-interval 1 "
            f"--prometheus-host 127.0.0.1 --prometheus-port {free_port()} --log-level warn --worker-urls"
        )
        command = [environment / "bin/python", "-I", "-m", "sglang_router.launch_router", *flags.split(), *urls]
        self._workers = len(urls)
        super().__init__(command, port)

    def _is_ready(self) -> bool:
        """It answers before it has found every worker."""
        return super()._is_ready() and self.get("/workers")[1].count(b'"is_healthy":true') == self._workers


@contextmanager
def launch(name: str, options: argparse.Namespace) -> Iterator[tuple[Server, list[Kvferry]]]:
    """The server that takes the requests, and the fleets that do the work."""
    memory = "--kv-cache-size", options.kv_cache_size, "--host-cache-size", options.host_cache_size
    with ExitStack() as stack:
        if name != SGLANG:
            prefill, policy = (0, "cache-aware") if name == NO_PREFILL else (WORKERS // 2, name)
            roles = "--prefill", prefill, "--decode", WORKERS - prefill
            fleet = stack.enter_context(Kvferry(options.model, *memory, *roles, "--routing-policy", policy))
            yield fleet, [fleet]
            return
        # They share the cores as one fleet's workers do. Otherwise each would run a thread on every core.
        cores = Path(stack.enter_context(tempfile.TemporaryDirectory()), "cores")
        fleets = [Kvferry(options.model, *memory, "--prefill", 0, "--core-table", cores) for _ in range(WORKERS)]
        for fleet in fleets:
            stack.callback(fleet.stop)
        for fleet in fleets:
            fleet.__enter__()  # they load side by side, and are all stopped if one fails
        yield stack.enter_context(SglangRouter(options.sglang_router, [fleet.url for fleet in fleets])), fleets


def grouped_prompts(options: argparse.Namespace) -> list[str]:
    rng = random.Random(options.seed)
    prefixes = [random_prompt(rng, options.prefix_tokens) for _ in range(options.groups)]
    prompts = [prefix + random_prompt(rng, options.question_tokens) for prefix in prefixes * options.per_group]
    rng.shuffle(prompts)
    return prompts


def held_tokens(fleet: Kvferry) -> int:
    """The most that one worker can hold in all its tiers."""
    return max(
        sum(worker["capacity_bytes"].values()) // sum(worker["page_bytes"]) * worker["page_size"]
        for worker in fleet.workers()
    )


async def send_all(client: Client, prompts: Sequence[str], options: argparse.Namespace) -> list[Answer]:
    queue = iter(prompts)

    async def user() -> list[Answer]:
        return [await client.complete(prompt, options.answer_tokens) for prompt in queue]

    return [answer for some in await asyncio.gather(*(user() for _ in range(options.concurrency))) for answer in some]


async def compare_routing(options: argparse.Namespace) -> None:
    if options.sglang_router and not (options.sglang_router / "bin/python").exists():
        raise BenchmarkError(f"{options.sglang_router} is not a Python environment; see docs/benchmarks.md")
    prompts, prefix_tokens = grouped_prompts(options), options.groups * options.prefix_tokens
    rates, cells = {}, {}
    async with open_session() as session:
        for name in ["cache-aware", BASELINE, NO_PREFILL, *([SGLANG] if options.sglang_router else [])]:
            print(f"Timing {name}", file=sys.stderr)
            with launch(name, options) as (front, fleets):
                if (held := held_tokens(fleets[0])) >= prefix_tokens:
                    raise BenchmarkError(f"one worker can hold all the prefixes ({held:,} tokens); raise --groups")
                client = Client(session, front.url, options.model, {})
                began = time.perf_counter()
                answers = await send_all(client, prompts, options)
                rates[name] = len(answers) / (time.perf_counter() - began)
                done = work(await settled(*fleets))
            cells[name] = [
                f"{sum(answer.cached_tokens for answer in answers) / sum(a.prompt_tokens for a in answers):.1%}",
                f"{statistics.median(answer.ttft_seconds for answer in answers):.2f} s",
                f"{done['computed']:,}",
                format_size(done["bytes"]),
            ]
    best = (1 - 1 / options.per_group) * options.prefix_tokens / (options.prefix_tokens + options.question_tokens)
    print(
        f"{options.model} on {core_count()} cores, seed {options.seed}: {len(prompts)} requests on {options.groups} "
        f"prefixes, {options.concurrency} at a time. The prefixes have {prefix_tokens:,} tokens and a worker holds "
        f"{held:,}. Computing each prefix once would be a hit rate of {best:.1%}.\n"
    )
    rows = [[name, f"{rate:.2f}", f"{rate / rates[BASELINE]:.2f}x", *cells[name]] for name, rate in rates.items()]
    print(markdown_table(HEADER, rows))


if __name__ == "__main__":
    parser = cache_parser("routing", "Time cache-aware routing against round-robin and sglang-router.")
    parser.add_argument("--sglang-router", type=Path, metavar="DIR", help="a Python environment that has it")
    parser.add_argument("--groups", type=positive, default=12, help="distinct prefixes")
    parser.add_argument("--per-group", type=positive, default=8, help="requests on each prefix")
    parser.add_argument("--prefix-tokens", type=positive, default=512, help="in a prefix")
    parser.add_argument("--question-tokens", type=positive, default=16, help="that follow it, new in each request")
    parser.add_argument("--answer-tokens", type=positive, default=8, help="in an answer")
    parser.add_argument("--concurrency", type=positive, default=4, help="requests at a time")
    parser.add_argument("--kv-cache-size", default="36MiB", help="for each worker")
    parser.add_argument("--host-cache-size", default="16MiB", help="for each worker")
    run_benchmark(compare_routing(parser.parse_args()))
