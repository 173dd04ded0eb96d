"""Times a prompt from the disk cache after a restart of every process: `python -m benchmarks.restart`.

Each launch first answers the prompt that the launch before it computed, and then computes a new one. So the hit pays
for whatever a first request costs, and the cold prompt does not.
"""

from __future__ import annotations

import argparse
import os
import random
import statistics
import sys
import tempfile
from collections import defaultdict
from itertools import cycle
from pathlib import Path

from benchmarks.client import BenchmarkError, Client, open_session
from benchmarks.counters import cache_parser, positive, settled, work
from benchmarks.endpoints import markdown_table, run_benchmark
from benchmarks.servers import Kvferry, core_count
from benchmarks.workloads import random_prompt

ANSWER_TOKENS = 8
COLD, IN_MEMORY, ON_DISK = "Cold", "Restarted, files in the page cache", "Restarted, files dropped from the page cache"


def drop_from_page_cache(folder: Path) -> None:
    for path in filter(Path.is_file, folder.rglob("*")):
        with open(path, "rb") as file:
            os.fsync(file)  # a dirty page cannot be dropped
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


async def time_restarts(options: argparse.Namespace, folder: Path) -> None:
    cases = [IN_MEMORY, ON_DISK] if hasattr(os, "posix_fadvise") else [IN_MEMORY]
    rng, upcoming = random.Random(options.seed), cycle(cases)
    seconds: dict[str, list[float]] = defaultdict(list)
    restarts, alike = options.rounds * len(cases), 0
    case = prompt = cold_text = ""
    async with open_session() as session:
        for launch in range(restarts + 1):
            print(f"Launch {launch + 1} of {restarts + 1}", file=sys.stderr)
            with Kvferry(options.model, "--disk-cache-dir", folder) as fleet:
                client = await Client.connect(session, fleet.url)
                if launch:
                    hit = await client.complete(prompt, ANSWER_TOKENS)
                    workers = await settled(fleet)
                    if work(workers)["disk"] < hit.prompt_tokens - workers[0]["page_size"]:
                        raise BenchmarkError(f"the prompt did not come from disk: {dict(work(workers))}")
                    seconds[case].append(hit.ttft_seconds)
                    alike += hit.text == cold_text
                else:
                    await client.complete(random_prompt(rng, 256), ANSWER_TOKENS)
                if launch == restarts:
                    break
                prompt = random_prompt(rng, options.tokens)
                cold = await client.complete(prompt, ANSWER_TOKENS)
                seconds[COLD].append(cold.ttft_seconds)
                cold_text = cold.text
                await settled(fleet)
            if (case := next(upcoming)) == ON_DISK:
                drop_from_page_cache(folder)

    rows = []
    for name, values in seconds.items():
        median = statistics.median(values)
        spread = f"{median * 1e3:,.0f} ({min(values) * 1e3:,.0f} to {max(values) * 1e3:,.0f})"
        rows.append([name, spread, f"{statistics.median(seconds[COLD]) / median:.1f}x"])
    print(f"{options.model} on {core_count()} cores, a prompt of {options.tokens:,} tokens, seed {options.seed}.\n")
    print(markdown_table(["", "First token, ms", "Sooner than cold"], rows))
    print(f"\n{alike} of {restarts} answers from disk were the same as the cold ones.")


if __name__ == "__main__":
    parser = cache_parser("restart", "Time a prompt from the disk cache after a restart, against computing it.")
    parser.add_argument("--tokens", type=positive, default=2048, help="in the prompt")
    parser.add_argument("--rounds", type=positive, default=3, help="restarts of each kind")
    parser.add_argument("--dir", type=Path, default=tempfile.gettempdir(), help="a folder on the disk to measure")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.dir) as cache:
        run_benchmark(time_restarts(arguments, Path(cache)))
