"""Finds a fleet's capacity, offers it ten times that, and checks that throughput holds and no accepted request is lost.

    python -m benchmarks.overload

Arrivals are open-loop: they do not slow down when the fleet does, and a refused request is not sent again. Flags after
`--` go to `kvferry serve`. It exits with status 1 unless the checks pass.
"""

from __future__ import annotations

import argparse
import asyncio
import itertools
import random
import statistics
import sys
import time
from collections import Counter

import aiohttp

from benchmarks.client import open_session
from benchmarks.servers import Kvferry

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT_TOKENS, OUTPUT_TOKENS = 24, 8
CONCURRENCIES = (16, 64, 128)
FACTOR = 10
LEAST_SHARE = 0.8


class Load:
    def __init__(self, session: aiohttp.ClientSession, server: Kvferry) -> None:
        self.outcomes: Counter[str] = Counter()
        self.refusal_seconds: list[float] = []
        self._session, self._server = session, server
        self._dice = random.Random(0)

    async def ask(self) -> None:
        prompt = self._dice.choices(range(1000, 30000), k=PROMPT_TOKENS)
        body = {"prompt": prompt, "max_tokens": OUTPUT_TOKENS, "temperature": 0, "ignore_eos": True}
        sent = time.perf_counter()
        async with self._session.post(f"{self._server.url}/v1/completions", json=body) as response:
            reply = await response.json()
        if response.status == 429 and response.headers.get("Retry-After", "").isdigit():
            self.refusal_seconds.append(time.perf_counter() - sent)
            self.outcomes["refused"] += 1
        elif response.status == 200 and reply["usage"]["completion_tokens"] == OUTPUT_TOKENS:
            self.outcomes["finished"] += 1
        else:
            self.outcomes[f"failed with {response.status}"] += 1

    async def throughput(self, seconds: float) -> float:
        """Requests' worth of tokens a second, by the workers' counters, since requests finish in waves."""
        began, before = await self._tokens()
        await asyncio.sleep(seconds)
        ended, after = await self._tokens()
        return (after - before) / (PROMPT_TOKENS + OUTPUT_TOKENS) / (ended - began)

    async def _tokens(self) -> tuple[float, int]:
        """Counters are up to a second old, so read them just as they change."""

        async def read() -> int:
            async with self._session.get(f"{self._server.url}/fleet") as response:
                workers = (await response.json())["workers"]
            return sum(worker["prompt_tokens_computed"] + worker["generation_tokens"] for worker in workers)

        stale = await read()
        while (fresh := await read()) == stale:
            await asyncio.sleep(0.05)
        return time.perf_counter(), fresh

    async def closed_loop(self, clients: int, seconds: float) -> float:
        async def client() -> None:
            while True:
                await self.ask()

        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(client()) for _ in range(clients)]
            await asyncio.sleep(1)
            rate = await self.throughput(seconds)
            for task in tasks:
                task.cancel()
        return rate

    async def open_loop(self, rate: float, seconds: float) -> tuple[float, float]:
        """The rate that was offered, and the throughput from the first refusal on. It waits for every reply."""

        async def offer() -> None:
            for number in itertools.count():
                await asyncio.sleep(began + number / rate - time.perf_counter())
                requests.append(group.create_task(self.ask()))

        self.outcomes.clear()
        requests: list[asyncio.Task[None]] = []
        began = time.perf_counter()
        async with asyncio.TaskGroup() as group:
            offering = group.create_task(offer())
            while not self.refusal_seconds and time.perf_counter() - began < 60:
                await asyncio.sleep(0.1)
            throughput = await self.throughput(seconds)
            offering.cancel()
            offered = len(requests) / (time.perf_counter() - began)
        return offered, throughput


async def measure(server: Kvferry, seconds: float) -> bool:
    async with open_session() as session:
        load, peak = Load(session, server), 0.0
        await load.ask()
        for clients in CONCURRENCIES:
            rate = await load.closed_loop(clients, seconds / 2)
            print(f"{clients:4} clients: {rate:.1f} requests a second", flush=True)
            peak = max(peak, rate)
        offered, rate = await load.open_loop(FACTOR * peak, seconds)
    print(f"Offered {offered:.0f} a second, which is {offered / peak:.1f} times capacity")
    print(f"With full queues: {rate:.1f} requests a second, {rate / peak:.0%} of the peak")
    print(", ".join(f"{count:,} {outcome}" for outcome, count in load.outcomes.items()))
    if len(load.refusal_seconds) > 1:
        cuts = statistics.quantiles(load.refusal_seconds, n=100)
        print(f"A 429 took {cuts[49] * 1000:.1f} ms at the median, and {cuts[98] * 1000:.1f} ms at the 99th percentile")
    return load.outcomes.keys() == {"finished", "refused"} and rate >= LEAST_SHARE * peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--seconds", type=float, default=12, help="how long to measure with full queues")
    parser.add_argument("flags", nargs="*", help="for kvferry serve")
    options = parser.parse_args()
    with Kvferry(options.model, *options.flags) as server:
        passed = asyncio.run(measure(server, options.seconds))
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
