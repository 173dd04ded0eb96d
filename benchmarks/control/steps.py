"""Times a real engine's turn between two steps, with a runner that computes nothing.

A turn commits one step, encodes its tokens for the gateway, looks for drafts, and schedules the next step.
"""

from __future__ import annotations

import asyncio
import random
import tempfile
import time
from collections import deque
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path
from typing import cast

import msgspec

from benchmarks.client import BenchmarkError
from kvferry_decode.main import POLICY
from kvferry_engine.backlog import Backlog
from kvferry_engine.engine import Engine
from kvferry_engine.loading import Policy, load
from kvferry_engine.runner import Runner
from kvferry_engine.sampling.sampler import Result
from kvferry_engine.step import Step
from kvferry_protocol.messages import Generate, Message, Sampling
from kvferry_protocol.settings import WorkerSettings

REQUESTS, STEPS = 256, 1000
_VOCABULARY = 4096
# The model is loaded for the shape of its cache, and never run.
_CONFIG = {
    "model_type": "llama",
    "vocab_size": _VOCABULARY,
    "max_position_embeddings": 4096,
    **dict.fromkeys(("hidden_size", "intermediate_size"), 32),
    **dict.fromkeys(("num_hidden_layers", "num_attention_heads", "num_key_value_heads"), 1),
}


class _IdleRunner:
    def __init__(self) -> None:
        self.steps: deque[tuple[Step, Future[Result]]] = deque()

    def submit(self, step: Step, *_: object) -> Future[Result]:
        self.steps.append((step, Future()))
        return self.steps[-1][1]


def _encode(message: Message) -> None:
    msgspec.msgpack.encode(message)


async def time_steps() -> tuple[list[float], float]:
    """The seconds of each turn, and the mean CPU time. Prompts differ in length, so some page ends at every step."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_bytes(msgspec.json.encode(_CONFIG))
        sizes = {"kv_cache_size": "128MiB", "host_cache_size": "16MiB", "fleet_secret": "unused"}
        settings = WorkerSettings.model_validate({"model": folder, "load_format": "dummy", "device": "cpu"} | sizes)
        loaded = load(settings, Policy("decode", POLICY.on_gpu, POLICY.on_gpu))
    loaded.runner.close()
    runner, rng = _IdleRunner(), random.Random(0)
    backlog = Backlog(loaded.limits.seats, loaded.limits.tokens, None, None)
    engine = Engine(replace(loaded, runner=cast(Runner, runner)), backlog)
    running = asyncio.create_task(engine.run())
    for number in range(REQUESTS):
        prompt = rng.choices(range(_VOCABULARY), k=rng.randrange(900, 1100))
        engine.submit(Generate(str(number), prompt, b"", Sampling(2 * STEPS), continued=True), _encode)
    seconds: list[float] = []
    cpu_seconds = 0.0
    async with asyncio.timeout(30):
        while not runner.steps:
            await asyncio.sleep(0)
        while len(seconds) < STEPS:
            step, future = runner.steps.popleft()
            sampled = sum(samples for *_, samples in step.spans) + sum(len(d.tokens) for d in step.drafts.values())
            result = Result(rng.choices(range(_VOCABULARY), k=sampled))
            began, used = time.perf_counter(), time.thread_time()
            future.set_result(result)
            while engine.step is step:
                await asyncio.sleep(0)
            if not step.prompt_rows:
                seconds.append(time.perf_counter() - began)
                cpu_seconds += time.thread_time() - used
                if len(step.spans) != REQUESTS:
                    raise BenchmarkError(f"a step had {len(step.spans)} requests, and not {REQUESTS}")
    running.cancel()
    return seconds, cpu_seconds / STEPS
