"""What the cache benchmarks share: their common flags, and reading from `/fleet` what a fleet did."""

from __future__ import annotations

import argparse
import asyncio
import random
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from benchmarks.servers import Kvferry
from kvferry_protocol.messages import STATUS_SECONDS

Workers = Sequence[Mapping[str, Any]]


def cache_parser(module: str, description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        f"python -m benchmarks.{module}",
        description=description,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub id or a folder")
    parser.add_argument("--seed", default=str(random.randrange(10**6)), help="of the prompts; new at each run")
    return parser


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


async def settled(*fleets: Kvferry) -> Workers:
    """The fleets' workers, once they have reported what they did before this call and written it to disk."""
    while True:
        await asyncio.sleep(1.5 * STATUS_SECONDS)
        workers = [worker for fleet in fleets for worker in fleet.workers()]
        if not any(worker["unsaved_pages"] for worker in workers):
            return workers


def work(after: Workers, before: Workers = ()) -> Counter[str]:
    """Prompt tokens by source, `bytes` fetched and `failures` to fetch, between two readings of the same workers."""

    def total(workers: Iterable[Mapping[str, Any]]) -> Counter[str]:
        counts: Counter[str] = Counter()
        for worker in workers:
            counts.update(worker["prompt_tokens_by_source"])
            counts.update(bytes=worker["kv_bytes_received"], failures=worker["fetch_failures"])
        return counts

    return total(after) - total(before)
