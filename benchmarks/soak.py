"""Mixed traffic with aborts against a prefill and decode fleet, to show that memory and file descriptors stay flat.

    python -m benchmarks.soak --minutes 20

The model is tiny and the KV caches are small, so that they fill during the warm-up. The cache of grammars has a fixed
size, which paced traffic would take an hour to reach, so it is filled before the clock starts. It exits with status 1
if a request fails, a process is replaced or grows, or a page is left pinned.
"""

from __future__ import annotations

import argparse
import asyncio
import contextlib
import random
import statistics
import sys
import tempfile
import time
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp
import msgspec
import psutil

from benchmarks.client import BenchmarkError, open_session
from benchmarks.servers import Kvferry
from kvferry_engine.grammar.cache import CACHE_BYTES, COMPILES_AT_ONCE
from tests.tiny_models import save_tiny_model

FLAGS = "--disaggregate always --kv-cache-size 2MiB --host-cache-size 2MiB --max-model-len 1024 --max-num-seqs 8"
KINDS = ("plain", "sampled", "chat", "schema", "new schema", "logprobs", "choices", "invalid")
ABORTS = ("in the headers", "in the body", "at once", "soon", "mid-stream")
ABORT_SHARE = 0.35
WARM_UP_SHARE = 0.4
SAMPLES = 120
SCHEMA_BYTES = 48_000  # a little less than the cache counts for each of our schemas
# Allocators take memory in lumps, so growth within the larger of these counts as flat.
FLAT_MIB, FLAT_SHARE = 4.0, 0.01
FLAT_DESCRIPTORS = 3


class Sample(NamedTuple):
    minute: float
    mib: float
    descriptors: int


def make_request(kind: str, dice: random.Random) -> tuple[str, dict[str, Any]]:
    """A third of the prompts start with one of a few prefixes."""
    stem = random.Random(dice.randrange(8)).choices(range(3, 512), k=96) if dice.random() < 1 / 3 else []
    prompt = stem + dice.choices(range(3, 512), k=dice.randint(4, 300))
    body: dict[str, Any] = {"prompt": prompt, "max_tokens": dice.randint(1, 16), "stream": dice.random() < 0.6}
    match kind:
        case "plain":
            body["temperature"] = 0
        case "sampled":
            body |= {"seed": dice.randrange(2**31), "top_p": 0.9, "presence_penalty": 0.5, "stop": ["the end"]}
        case "chat":
            body["messages"] = [{"role": "user", "content": " ".join(map(str, body.pop("prompt")[:60]))}]
            return "/v1/chat/completions", body
        case "schema" | "new schema":
            name = f"field{dice.randrange(3 if kind == 'schema' else 2**31)}"
            schema = {"type": "object", "properties": {name: {"type": "boolean"}}, "required": [name]}
            body["response_format"] = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
        case "logprobs":
            body |= {"logprobs": 5, "echo": dice.random() < 0.3, "prompt": prompt[:40]}
        case "choices":
            body |= {"n": dice.randint(2, 4), "prompt": [prompt, prompt[:20]], "max_tokens": 6}
        case "invalid":
            body |= dice.choice([{"temperature": -1}, {"prompt": [5] * 2000}, {"prompt": [2**30]}, {"n": "two"}])
    return "/v1/completions", body


async def abort(port: int, path: str, body: dict[str, Any], stage: str, dice: random.Random) -> None:
    data = msgspec.json.encode(body | {"max_tokens": 200, "stream": body["stream"] or stage == "mid-stream"})
    head = f"POST {path} HTTP/1.1\r\nHost: 127.0.0.1:{port}\r\nContent-Type: application/json\r\n"
    whole = f"{head}Content-Length: {len(data)}\r\n\r\n".encode() + data
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    with contextlib.closing(writer):
        writer.write({"in the headers": whole[:30], "in the body": whole[:-10]}.get(stage, whole))
        if stage == "soon":  # while it is routed, compiled, computed by prefill or fetched
            await asyncio.sleep(dice.random() ** 2 * 0.05)
        elif stage == "mid-stream":
            await reader.readexactly(300 if body["max_tokens"] % 2 else 1)


async def ask(session: aiohttp.ClientSession, server: Kvferry, seed: int) -> str:
    """What became of one request."""
    dice = random.Random(seed)
    kind = dice.choice(KINDS)
    path, body = make_request(kind, dice)
    if kind != "invalid" and dice.random() < ABORT_SHARE:
        stage = dice.choice(ABORTS)
        await abort(server.port, path, body, stage, dice)
        return f"aborted {stage}"
    async with session.post(server.url + path, json=body) as response:
        text = await response.text()
    whole = '"error":{' not in text and (not body["stream"] or text.endswith("data: [DONE]\n\n"))
    if response.status == 400 if kind == "invalid" else response.status == 200 and whole:
        return kind
    return f"FAILED {kind}: {response.status} {text[-200:]}"


async def fill_grammar_cache(server: Kvferry) -> None:
    seeds = iter(range(-CACHE_BYTES // SCHEMA_BYTES, 0))

    async def client() -> None:
        for seed in seeds:
            path, body = make_request("new schema", random.Random(f"fill {seed}"))
            async with session.post(server.url + path, json=body | {"prompt": [5], "max_tokens": 1}) as response:
                if response.status != 200 or '"error":{' in await response.text():
                    raise BenchmarkError(f"a schema was answered with {response.status}: {await response.text()}")

    async with open_session() as session:
        await asyncio.gather(*(client() for _ in range(COMPILES_AT_ONCE)))


def name_of(process: psutil.Process) -> str:
    words = " ".join(process.cmdline())
    known = (name for name in ("redis-server", "gateway", "prefill", "decode") if f"{name} " in f"{words} ")
    return f"{'launcher' if ' serve ' in words else next(known, 'child')} {process.pid}"


async def soak(server: Kvferry, minutes: float, rate: float) -> tuple[Counter[str], dict[str, list[Sample]]]:
    """Samples are taken between rounds of traffic, so that open requests do not count as descriptors."""
    outcomes: Counter[str] = Counter()
    samples: defaultdict[str, list[Sample]] = defaultdict(list)
    began, sent = time.monotonic(), 0
    async with open_session() as session:
        while (elapsed := time.monotonic() - began) < minutes * 60:
            tasks = []
            async with asyncio.TaskGroup() as group:
                while time.monotonic() - began < elapsed + minutes * 60 / SAMPLES:
                    burst = 1 + sent % 7
                    tasks += [group.create_task(ask(session, server, sent + place)) for place in range(burst)]
                    sent += burst + 1
                    await asyncio.sleep(burst / rate)
            outcomes.update(task.result() for task in tasks)
            server.get("/metrics")
            for process in server.processes():
                with contextlib.suppress(psutil.NoSuchProcess):
                    # Without the pages of files: the system takes idle ones back, which would hide a leak.
                    memory = process.memory_info()
                    sample = Sample(elapsed / 60, (memory.rss - memory.shared) / 2**20, process.num_fds())
                    samples[name_of(process)].append(sample)
    return outcomes, samples


def judge(name: str, samples: list[Sample], minutes: float) -> bool:
    """Print a process's trend after the warm-up. Medians of the first and last quarters ignore passing peaks."""
    settled = [sample for sample in samples if sample.minute >= WARM_UP_SHARE * minutes]
    if len(settled) < 4:
        print(f"{name:22} was seen {len(settled)} times after the warm-up")
        return name.startswith("child")
    quarter = len(settled) // 4
    ends = settled[:quarter], settled[-quarter:]
    first_mib, last_mib = (statistics.median(sample.mib for sample in end) for end in ends)
    first_fds, last_fds = (statistics.median(sample.descriptors for sample in end) for end in ends)
    slope = statistics.linear_regression([each.minute for each in settled], [each.mib for each in settled]).slope
    flat = last_mib - first_mib <= max(FLAT_MIB, FLAT_SHARE * first_mib) and last_fds - first_fds <= FLAT_DESCRIPTORS
    memory = f"{first_mib:7.1f} -> {last_mib:7.1f} MiB ({slope:+.2f} a minute)"
    print(f"{name:22} {memory}  {first_fds:4.0f} -> {last_fds:4.0f} descriptors  {'flat' if flat else 'GROWS'}")
    return flat


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--rate", type=float, default=12, help="requests a second")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        save_tiny_model(Path(folder))
        with Kvferry(folder, *FLAGS.split()) as server:
            asyncio.run(fill_grammar_cache(server))
            print(
                f"The cache of grammars is full, {time.perf_counter() - server.launched:.0f} s after launch", flush=True
            )
            fleet = {process.pid for process in psutil.Process(server.process.pid).children()}
            cpu_seconds = server.cpu_seconds()
            outcomes, samples = asyncio.run(soak(server, options.minutes, options.rate))
            cores = (server.cpu_seconds() - cpu_seconds) / (options.minutes * 60)
            time.sleep(2)  # for the last aborts, and a status from each worker
            left = sum(worker[field] for worker in server.workers() for field in ("pinned_pages", "running", "waiting"))
            replaced = fleet - {process.pid for process in server.processes()}
            tracebacks = server.log().count("Traceback")
            if tracebacks:
                print(server.log().partition("Traceback")[2][:4000])
    print(f"{outcomes.total():,} requests in {options.minutes:g} minutes, on {cores:.2f} of a core")
    print(*(f"{count:7,} {outcome}" for outcome, count in sorted(outcomes.items())), sep="\n")
    print(f"After the first {WARM_UP_SHARE * options.minutes:g} minutes:")
    flat = [judge(name, series, options.minutes) for name, series in samples.items()]
    print(f"Pages and requests left: {left}. Processes replaced: {len(replaced)}. Tracebacks: {tracebacks}.")
    failed = any(outcome.startswith("FAILED") for outcome in outcomes)
    sys.exit(1 if failed or left or replaced or tracebacks or not all(flat) else 0)


if __name__ == "__main__":
    main()
