"""Runs real prefill and decode workers in this process: a small model for its answers, large ones for their speed."""

from __future__ import annotations

import asyncio
import json
import random
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.gpu_check.batching import compare_with_transformers
from benchmarks.gpu_check.bench import Bench
from benchmarks.gpu_check.copies import copying
from benchmarks.gpu_check.scales import Shape
from benchmarks.gpu_check.targets import Target
from benchmarks.gpu_check.timeline import Timeline
from kvferry_protocol.messages import Output
from tests.engine.harness import Client, worker
from tests.families import family_config
from tests.tiny_models import TINY, greedy, prompt_of

_PATIENCE_SECONDS = 180


def run(bench: Bench) -> None:
    sys.setswitchinterval(0.0005)  # as a worker's process does
    scale = bench.scale

    def part(name: str, work: Callable[[Bench, Path], Awaitable[float | None]]) -> float | None:
        bench.heading(f"engine: {name}")  # which also frees the last part's workers
        with tempfile.TemporaryDirectory() as folder, bench.checking(name, quiet=True):
            return asyncio.run(asyncio.wait_for(work(bench, Path(folder)), _PATIENCE_SECONDS))
        return None

    part("a tiny gpt-oss", _check_answers)
    batch_seconds = part("Llama", partial(_time_workers, shape=scale.shape))
    part(f"gpt-oss of {scale.mixture.layers} layers", partial(_time_workers, shape=scale.mixture))
    if batch_seconds:
        bench.heading("engine: transformers")
        prompts = [_prompt(bench, scale.batch_tokens) for _ in range(scale.batch_requests)]
        compare_with_transformers(bench, prompts, batch_seconds)


async def _check_answers(bench: Bench, folder: Path) -> None:
    """In float32, where greedy tokens equal those of transformers on the CPU."""
    torch.manual_seed(0)
    model_type, fields = family_config("gpt-oss", 24)
    sizes = {"vocab_size": 512, "num_local_experts": bench.scale.mixture.experts, "num_key_value_heads": 1}
    fields |= {"swiglu_limit": 7.0}  # transformers 5.17 applies this limit whatever the config says
    config = AutoConfig.for_model(model_type, **TINY | fields | sizes)
    model = AutoModelForCausalLM.from_config(config).eval()
    model.save_pretrained(folder)
    count, longest = min(bench.scale.stream_answer, 24), min(bench.scale.long_prompts[-1], 700)

    async def expect(client: Client, prompt: list[int], resumed: int, **options: Any) -> None:
        answer = await client.generate(prompt, count, **options)
        found, wanted = (answer.tokens, answer.resumed), (greedy(model, prompt, count), resumed)
        assert found == wanted, f"the tokens and the resume point are {found}, not {wanted}"

    start = partial(worker, folder, max_num_batched_tokens=128, max_num_seqs=8)
    async with start(kernels=bench.kernels(torch.float32)) as decode:
        prompts, whole_pages = [prompt_of(length, length) for length in (3, 20, longest)], (longest - 1) // 16 * 16
        with bench.checking("a mixed batch matches transformers"):
            await asyncio.gather(*(expect(decode, prompt, 0) for prompt in prompts))
        with bench.checking("an answer from the cache matches transformers"):
            await expect(decode, prompts[-1], whole_pages)
        with bench.checking("an answer after a handover matches transformers"):
            async with start("prefill", kernels=bench.kernels(torch.float32)) as prefill:
                await expect(decode, prompt_of(longest, 1), whole_pages, through=prefill)


async def _time_workers(bench: Bench, folder: Path, shape: Shape) -> float:
    """Returns the seconds that the batch took. Speculation is off, since dummy weights repeat themselves."""
    scale, kernels = bench.scale, bench.kernels()
    (folder / "config.json").write_text(json.dumps(shape.config()))
    caches = {"kv_cache_size": scale.kv_cache_bytes, "host_cache_size": scale.slab_bytes}
    start = partial(worker, folder, load_format="dummy", speculation="off", **caches)
    began, timeline = time.perf_counter(), Timeline(kernels)
    async with start(kernels=kernels) as decode:
        print(f"a decode worker loaded dummy weights and captured its graphs in {time.perf_counter() - began:.0f} s")
        steps = {}
        for streams in scale.streams:
            timeline.clear()
            steps[streams] = await _time_streams(bench, shape, decode, streams)
            idle, step = timeline.idle_and_step_seconds(streams)
            bench.report(f"between graphs, {streams} streams", idle, f"{idle / step:8.1%} of a step")
            basis = f"{streams} streams: {idle * 1e6:,.0f} us between graphs; a step: {step * 1e6:,.0f} us"
            bench.record(Target.GPT_OSS_IDLE if shape.experts else Target.LLAMA_IDLE, idle / step, basis)
        if not shape.experts:
            await _time_beside_copies(bench, shape, decode, {n: steps[n] for n in scale.streams[:2]})
        batch_seconds = await _time_batch(bench, decode)
        async with start("prefill", kernels=bench.kernels()) as prefill:
            for length in scale.long_prompts:
                await _time_first_token(bench, shape, prefill, decode, length)
    return batch_seconds


async def _time_beside_copies(bench: Bench, shape: Shape, decode: Client, alone: dict[int, float]) -> None:
    with copying(bench):
        for streams, step in alone.items():
            slowed = await _time_streams(bench, shape, decode, streams, " beside copies")
            basis = f"{streams} streams: {slowed * 1e6:,.0f} us a step; without copies: {step * 1e6:,.0f} us"
            bench.record(Target.SLOWING, slowed / step - 1, basis)


async def _time_batch(bench: Bench, decode: Client) -> float:
    requests, length, began = bench.scale.batch_requests, bench.scale.batch_tokens, time.perf_counter()
    await asyncio.gather(*(_stream(bench, decode, length, length) for _ in range(requests)))
    seconds = time.perf_counter() - began
    remark = f"{requests * length / seconds:,.0f} tokens/s"
    bench.report(f"{requests} requests of {length} tokens in and out", seconds, remark)
    return seconds


def _prompt(bench: Bench, length: int) -> list[int]:
    return random.choices(range(min(bench.scale.shape.vocabulary, bench.scale.mixture.vocabulary)), k=length)


async def _stream(bench: Bench, client: Client, length: int, count: int, through: Client | None = None) -> list[float]:
    """When each token arrives of the answer to a prompt that no cache holds."""
    inbox = client.inbox[await client.start(_prompt(bench, length), count, through=through)]
    arrivals: list[float] = []
    while len(arrivals) < count:
        if isinstance(output := await inbox.get(), Output):
            arrivals += [time.perf_counter()] * len(output.tokens)
    return arrivals


async def _time_streams(bench: Bench, shape: Shape, decode: Client, streams: int, beside: str = "") -> float:
    """The seconds of a step, counting only those in which every stream is decoding."""
    scale, memory = bench.scale, bench.memory
    answers = await asyncio.gather(
        *(_stream(bench, decode, scale.stream_prompt, scale.stream_answer) for _ in range(streams))
    )
    began, ended = max(times[0] for times in answers), min(times[-1] for times in answers)
    contexts = [scale.stream_prompt + n for times in answers for n, at in enumerate(times) if began < at <= ended]
    assert contexts, f"the worker never ran all {streams} streams at once"
    steps = len(contexts) / streams
    read = steps * shape.step_bytes + sum(map(shape.seen, contexts)) * shape.token_bytes
    remark = f"{len(contexts) / (ended - began):,.0f} tokens/s"
    if streams == 1 or not shape.experts:  # how many experts several streams read is not known here
        remark = f"{memory.compare(read, ended - began)}; {remark}"
    bench.report(f"a decode step, {streams} streams{beside}", (ended - began) / steps, remark)
    if streams == 1 and not beside:
        target = Target.GPT_OSS_STREAM if shape.experts else Target.LLAMA_STREAM
        bench.record_share(target, f"{steps / (ended - began):,.0f} tokens/s", memory, read, ended - began)
    return (ended - began) / steps


async def _time_first_token(bench: Bench, shape: Shape, prefill: Client, decode: Client, length: int) -> None:
    """The prefill worker also answers alone, so that both figures come from chunks of one size."""
    arithmetic = bench.arithmetic

    async def best_seconds(client: Client, through: Client | None) -> float:
        times = []
        for _ in range(bench.scale.repeats):
            began = time.perf_counter()
            times.append((await _stream(bench, client, length, 1, through))[0] - began)
        return min(times)

    alone = await best_seconds(prefill, None)
    flops, target = shape.prefill_flops(length), Target.GPT_OSS_PREFILL if shape.experts else Target.LLAMA_PREFILL
    bench.record_share(target, f"{length:,} tokens", arithmetic, flops, alone)
    remark = f"{arithmetic.compare(flops, alone)}; {length / alone:,.0f} tokens/s"
    bench.report(f"first token of {length} tokens, one worker", alone, remark)

    before = decode.engine.status().kv_bytes_received
    split = await best_seconds(decode, prefill)
    crossed = (decode.engine.status().kv_bytes_received - before) / bench.scale.repeats
    remark = f"{split / alone - 1:+8.0%} for handing over {crossed / 2**20:,.0f} MiB"
    bench.report(f"first token of {length} tokens, through prefill", split, remark)
    whole_pages = (length - 1) // 16
    pages = sum(whole_pages - unseen // 16 for unseen in shape.unseen(whole_pages * 16))
    with bench.checking(f"of {length} tokens, the {pages} pages that decode can see crossed"):
        assert crossed == pages * 16 * shape.token_bytes, f"{crossed} bytes crossed"
