"""Replays traces on simulated fleets, and compares cache-aware routing with round-robin and with one pooled cache."""

from __future__ import annotations

import argparse
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from pathlib import Path
from statistics import fmean

from benchmarks.traces.plot import Case, plot
from benchmarks.traces.simulation import Fleet
from benchmarks.traces.trace import read
from kvferry_protocol.settings import Role

_HEADER = (
    "| Trace | Capacity | Workers | Pooled | Cache-aware | Of pooled | Busiest | Fetched | First token"
    " | Round-robin | Its first token |"
)


def compare(path: Path, share: float, workers: int, options: argparse.Namespace) -> Case:
    trace = read(path, options.speed)
    pages = max(1, round(trace.unique_pages * share / workers))
    prefill = min(round(workers * options.prefill_share), workers - 1)
    roles: list[Role] = ["prefill" if number < prefill else "decode" for number in range(workers)]
    return Case(
        trace.name,
        share,
        workers,
        pooled=Fleet(["decode"], pages * workers, speed=workers).replay(trace),
        routed=Fleet(roles, pages).replay(trace),
        round_robin=Fleet(roles, pages, "round-robin").replay(trace),
    )


def row(case: Case) -> str:
    pooled, routed, round_robin = case.pooled, case.routed, case.round_robin
    return (
        f"| {case.trace} | {case.share:.0%} | {case.workers} | {pooled.hit_rate:.1%} | {routed.hit_rate:.1%}"
        f" | {routed.hit_rate / pooled.hit_rate if pooled.hit_rate else 1:.1%} | {routed.busiest:.2f}"
        f" | {routed.fetched_bytes / 1e9:,.0f} GB | {fmean(routed.first_token_seconds):.2f} s"
        f" | {round_robin.hit_rate:.1%} | {fmean(round_robin.first_token_seconds):.2f} s |"
    )


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.traces", description=__doc__)
    parser.add_argument("paths", nargs="+", type=Path, metavar="PATH", help="a trace in Mooncake's JSONL format")
    parser.add_argument("--workers", nargs="+", type=int, default=[8, 64])
    parser.add_argument(
        "--capacity", nargs="+", type=float, default=[0.05, 0.2], help="all caches, as a share of the unique tokens"
    )
    parser.add_argument("--prefill-share", type=float, default=0, help="of the workers; by default all do both phases")
    parser.add_argument("--speed", type=float, default=1, help="how many times faster than recorded to replay")
    parser.add_argument("--plot", type=Path, help="write an SVG here")
    options = parser.parse_args(arguments)
    for path in options.paths:
        if not path.is_file():
            parser.error(f"{path} is not a file")

    print(_HEADER, "|---" * (_HEADER.count("|") - 1) + "|", sep="\n")
    with ProcessPoolExecutor() as pool:
        settings = product(options.paths, options.capacity, options.workers)
        futures = [pool.submit(compare, *setting, options) for setting in settings]
        for future in futures:
            print(row(future.result()), flush=True)
    if options.plot:
        options.plot.write_text(plot([future.result() for future in futures]))


if __name__ == "__main__":
    main()
