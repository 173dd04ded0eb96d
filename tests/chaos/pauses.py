"""Measures the pause in a stream whose decode worker is killed, frozen or drained, while another is alive."""

import argparse
import asyncio
import json
import secrets
import signal
import sys
import tempfile
import time
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from statistics import median

from tests.chaos import network
from tests.chaos.cluster import cluster_of, run
from tests.tiny_models import SMOL, prompt_of

SIGNALS = {"drained": signal.SIGTERM, "frozen": signal.SIGSTOP, "killed": signal.SIGKILL}
ALLOWED_SECONDS = {"killed": 1, "frozen": 10}  # beyond the time to recompute
ALLOWED_PAGES = 2
# A greedy answer would loop, and drafts could end it before a signal arrived.
SAMPLING = {"temperature": 1, "seed": 0}


@dataclass
class Pause:
    host: str  # which is left ended or frozen
    tokens: list
    seconds: float  # the longest wait for a token after the fault
    usual_seconds: float
    lost_tokens: int  # the prompt, and the answer up to that wait
    recomputed_tokens: int  # by all the other workers
    continuations: int


async def stream(cluster, request_id, prompt, count):
    """Yields each token of a seeded answer, with a cold cache, and when it came."""
    body = {"prompt": prompt, "max_tokens": count, "ignore_eos": True, "cache_salt": request_id} | SAMPLING
    body |= {"stream": True, "return_token_ids": True}
    async with cluster.http.stream("POST", "/v1/completions", json=body, headers={"X-Request-Id": request_id}) as reply:
        async for line in reply.raise_for_status().aiter_lines():
            if line.startswith("data: {"):
                event = json.loads(line.removeprefix("data: "))
                assert "error" not in event, event
                for token in event["choices"][0]["token_ids"]:
                    yield token, time.perf_counter()


async def interrupt(cluster, number, prompt, count, after):
    """Send signal `number` to an answer's decode worker once it has given `after` of its `count` tokens."""
    before, continued = await cluster.settled(), await cluster.continuations()
    request_id, tokens, times = secrets.token_hex(8), [], []
    async with asyncio.TaskGroup() as tasks:
        async for token, when in stream(cluster, request_id, prompt, count):
            tokens.append(token)
            times.append(when)
            if len(tokens) == after:
                route = cluster.routes()[request_id]
                if number == signal.SIGSTOP:
                    cluster.signal(route["decode"], number)
                else:
                    tasks.create_task(cluster.end(route["decode"], number))
    assert len(tokens) == count, f"the stream had {len(tokens)} of its {count} tokens"
    others = await cluster.settled(without=route["decode"])
    computed = sum(others[host]["prompt_tokens_computed"] - before[host]["prompt_tokens_computed"] for host in others)
    if route["prefill"]:  # it computed these before the fault
        computed -= (len(prompt) - 1) // (page_size := before[route["prefill"]]["page_size"]) * page_size
    waits = [later - earlier for earlier, later in pairwise(times)]
    longest = max(range(after - 1, len(waits)), key=waits.__getitem__)
    continued = await cluster.continuations() - continued
    return Pause(route["decode"], tokens, waits[longest], median(waits), len(prompt) + longest + 1, computed, continued)


async def first_token_seconds(cluster, length):
    began = time.perf_counter()
    [(_, when)] = [each async for each in stream(cluster, secrets.token_hex(8), prompt_of(length), 1)]
    return when - began


async def main(options):
    folder, prompt, failed = Path(tempfile.mkdtemp(prefix="kvferry-pauses-")), prompt_of(options.prompt_tokens), False
    print(f"{options.model}, a prompt of {len(prompt)} tokens; logs are in {folder}\n")
    flags = ["--max-model-len", len(prompt) + 200, "--kv-cache-size", "1GiB", "--host-cache-size", "256MiB"]
    async with cluster_of(options.model, folder, *flags, prefills=0, decodes=2) as cluster:
        print("Worker   Pause (s)  Usual gap (s)  Time to recompute (s)  Tokens lost  Recomputed  Within the bound")
        for name, number in SIGNALS.items():
            replaced = cluster.ids
            pause = await interrupt(cluster, number, prompt, 120, after=40)
            recompute = median([await first_token_seconds(cluster, pause.lost_tokens) for _ in range(3)])
            if name == "drained":
                page_size = next(iter((await cluster.fleet()).values()))["page_size"]
                within = pause.recomputed_tokens <= ALLOWED_PAGES * page_size
            else:
                within = pause.seconds < ALLOWED_SECONDS[name] + recompute
            within &= pause.continuations == 1
            failed |= not within
            times = f"{pause.seconds:9.3f}  {pause.usual_seconds:13.3f}  {recompute:21.3f}"
            counts = f"{pause.lost_tokens:11}  {pause.recomputed_tokens:10}"
            print(f"{name:<9}{times}  {counts}  {'yes' if within else 'no'}", flush=True)
            if name == "drained":
                cluster.start(pause.host)
                await cluster.joined(pause.host, other_than=replaced[pause.host])
            elif name == "frozen":
                cluster.signal(pause.host, signal.SIGCONT)
    return failed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m tests.chaos.pauses", description=__doc__)
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--prompt-tokens", type=int, default=1000)
    sys.exit(run(main(parser.parse_args())) if network.available() else network.NEEDS)
