"""Times kvferry, llama.cpp and vLLM in one run: `python -m benchmarks.compare --llama DIR --vllm PROGRAM`.

One server works at a time. Results are saved after every row, and a failure costs only its own cell.
"""

from __future__ import annotations

import argparse
import asyncio
import os
import random
import sys
import time
from collections import Counter
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

import psutil

from benchmarks.client import BenchmarkError, open_session
from benchmarks.counters import positive
from benchmarks.endpoints import run_benchmark
from benchmarks.lineup import FAILURES, Lineup
from benchmarks.results import FLEETS, VLLM, Figure, Measure, Results, load, notes, report, table
from benchmarks.rows import LENGTHS, Row, Turn, rows
from benchmarks.servers import Kvferry, Server, core_count
from kvferry_protocol.messages import STATUS_SECONDS

IDLE_SECONDS = 5
_TOKEN_COUNTERS = "generation_tokens", "accepted_tokens", "forced_tokens"


async def core_shares(servers: list[Server], seconds: float) -> list[float]:
    """The share of one core that each server uses, with all its processes."""
    before = [server.cpu_seconds() for server in servers]
    await asyncio.sleep(seconds)
    return [(server.cpu_seconds() - used) / seconds for server, used in zip(servers, before, strict=True)]


async def quiet(servers: list[Server]) -> None:
    """Wait while any server still spins or writes to its disk."""
    for _ in range(20):
        with suppress(psutil.NoSuchProcess):
            if sum(await core_shares(servers, 0.2)) < 0.25:
                return
    print("Servers that should be idle are using the cores", file=sys.stderr)


def token_counts(fleet: Kvferry) -> Counter[str]:
    workers = fleet.workers()
    return Counter({name: sum(worker[name] for worker in workers) for name in _TOKEN_COUNTERS})


async def time_row(name: str, row: Row, lineup: Lineup, options: argparse.Namespace) -> list[Figure]:
    figures = [Figure(measure) for measure in row.measures]
    first = figures[0]
    async with lineup.entrants(row) as entrants:
        turns = {server: turn for server, turn in entrants.items() if isinstance(turn, Turn)}
        errors = {server: reason for server, reason in entrants.items() if isinstance(reason, str)}
        order, before, reported = list(turns), {}, 0.0
        for number in range(options.rounds):
            for server in [server for server in order if server not in errors]:
                turn = replace(turns[server], rng=random.Random(f"{options.seed}/{name}/{number}"))
                await quiet(lineup.servers())
                try:
                    if isinstance(turn.server, Kvferry) and not number:
                        before[server] = token_counts(turn.server)
                    used, began = turn.server.cpu_seconds(), time.perf_counter()
                    reading = await asyncio.wait_for(row.run(turn), options.timeout)
                    first.cores[server] = round((turn.server.cpu_seconds() - used) / (time.perf_counter() - began), 2)
                except FAILURES as error:
                    errors[server] = str(error) or f"it took more than --timeout ({options.timeout} s)"
                    continue
                for figure, value in zip(figures, reading.values, strict=True):
                    figure.samples.setdefault(server, []).append(value)
                if reading.note:
                    first.notes[server] = reading.note
                if server in FLEETS:
                    reported = time.perf_counter() + 1.5 * STATUS_SECONDS
            order = order[1:] + order[:1]
        await asyncio.sleep(reported - time.perf_counter())
        for server, turn in turns.items():
            if isinstance(turn.server, Kvferry) and server not in errors:
                counts = token_counts(turn.server) - before[server]
                made = counts["generation_tokens"] or 1
                for figure in figures:
                    figure.drafted[server] = counts["accepted_tokens"] / made
                    figure.forced[server] = counts["forced_tokens"] / made
    for figure in figures:
        figure.errors = errors
    return figures


async def closing_remarks(lineup: Lineup) -> list[str]:
    running = lineup.servers()
    usual = {name: t.server for name, t in lineup.kept["usual"].items() if isinstance(t, Turn) and t.server in running}
    await quiet(running)
    shares = await core_shares(list(usual.values()), IDLE_SECONDS)
    idle = ", ".join(f"{name} {share:.1%}" for name, share in zip(usual, shares, strict=True))
    if len(set(lineup.samples.values())) == 1:
        return [f"Idle, share of a core: {idle}.", "All servers continue a sample prompt alike."]
    return [f"Idle, share of a core: {idle}.", f"A sample prompt's answers differ: {lineup.samples}"]


async def compare(options: argparse.Namespace) -> None:
    if options.redraw:
        results = load(options.redraw)
        results.save(options.output)
        print(report(results))
        return
    os.environ.pop("OMP_WAIT_POLICY", None)  # each server's threads wait as its makers chose
    known = rows(LENGTHS[options.lengths])
    chosen = {name: known[name] for name in options.workload or known}
    results = Results(options.model, core_count(), options.lengths, options.rounds, options.seed)
    results.save(options.output)  # a path that cannot be written should fail now
    began = time.perf_counter()

    def record(figures: list[Figure]) -> None:
        results.figures += figures
        results.save(options.output)
        progress = f"After {time.perf_counter() - began:.0f} s; cores kept busy: {figures[0].cores}"
        print(progress, table(figures), *notes(figures), sep="\n", file=sys.stderr)

    with ExitStack() as stack:
        async with open_session() as session:
            lineup = Lineup(options, session, stack)
            await lineup.start(list(chosen.values()))
            start = Figure(Measure("Start to first answer", "s", limit=15))
            start.samples = {name: [seconds] for name, seconds in lineup.start_seconds.items()}
            start.notes = {VLLM: "it shared the cores with other launches"} if VLLM in start.samples else {}
            record([start])
            for name, row in chosen.items():
                record(await time_row(name, row, lineup, options))
            results.figures.append(results.figures.pop(0))
            results.remarks = await closing_remarks(lineup)
            results.save(options.output)
            print(report(results), flush=True)
    if any(figure.errors for figure in results.figures):
        raise BenchmarkError("some cells failed; the notes under the table say why")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks.compare", description="Time kvferry against its peers.")
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub id or a folder")
    add("--llama", type=Path, help="llama-server, or a folder that holds it (default: left out)")
    add("--gguf", type=Path, help="the model as an f16 GGUF file (default: written from --model)")
    add("--vllm", type=Path, help="bin/vllm in its Python environment (default: left out)")
    add("--vllm-ngram", action="store_true", help="time vLLM's n-gram speculation too, which takes another launch")
    add("--workload", action="append", choices=rows(LENGTHS["standard"]), help="repeatable (default: all)")
    add("--lengths", choices=LENGTHS, default="standard", help="other is shorter; tiny only shows that the rows run")
    add("--rounds", type=positive, default=1, metavar="N", help="a figure is their median (default: 1)")
    add("--seed", default=str(random.randrange(10**6)), help="of the prompts (default: a new one)")
    add("--timeout", type=positive, default=180, metavar="SECONDS", help="for one server's turn (default: 180)")
    add("--dir", type=Path, help="a folder on the disk that servers may cache on (default: the temporary folder)")
    add("--output", type=Path, default=Path("comparison"), metavar="STEM", help="of the .json and .svg files")
    add("--redraw", type=Path, nargs="+", metavar="JSON", help="time nothing; later files' rows replace earlier ones")
    return parser


if __name__ == "__main__":
    run_benchmark(compare(_parser().parse_args()))
