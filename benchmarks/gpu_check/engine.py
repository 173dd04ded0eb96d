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

from benchmarks.gpu_check.bench import Bench
from benchmarks.gpu_check.scales import Shape
from kvferry_protocol.messages import Output
from tests.engine.harness import Client, worker
from tests.families import family_config
from tests.tiny_models import TINY, greedy, prompt_of

_PATIENCE_SECONDS = 180


def run(bench: Bench) -> None:
    sys.setswitchinterval(0.0005)  # as a worker's process does
    parts: dict[str, Callable[[Bench, Path], Awaitable[None]]] = {
        "a tiny gpt-oss": _check_answers,
        "Llama": partial(_time_workers, shape=bench.scale.shape),
        f"gpt-oss of {bench.scale.mixture.layers} layers": partial(_time_workers, shape=bench.scale.mixture),
    }
    for name, part in parts.items():
        bench.heading(f"engine: {name}")  # which also frees the last part's workers
        with tempfile.TemporaryDirectory() as folder, bench.checking(name, quiet=True):
            asyncio.run(asyncio.wait_for(part(bench, Path(folder)), _PATIENCE_SECONDS))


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


async def _time_workers(bench: Bench, folder: Path, shape: Shape) -> None:
    scale = bench.scale
    (folder / "config.json").write_text(json.dumps(shape.config()))
    start = partial(
        worker, folder, load_format="dummy", kv_cache_size=scale.kv_cache_bytes, host_cache_size=scale.slab_bytes
    )
    began = time.perf_counter()
    async with start(kernels=bench.kernels()) as decode:
        print(f"a decode worker loaded dummy weights and captured its graphs in {time.perf_counter() - began:.0f} s")
        for streams in scale.streams:
            await _time_streams(bench, shape, decode, streams)
        async with start("prefill", kernels=bench.kernels()) as prefill:
            for length in scale.long_prompts:
                await _time_first_token(bench, shape, prefill, decode, length)


async def _stream(bench: Bench, client: Client, length: int, count: int, through: Client | None = None) -> list[float]:
    """When each token arrives of the answer to a prompt that no cache holds."""
    prompt = random.choices(range(min(bench.scale.shape.vocabulary, bench.scale.mixture.vocabulary)), k=length)
    inbox = client.inbox[await client.start(prompt, count, through=through)]
    arrivals: list[float] = []
    while len(arrivals) < count:
        if isinstance(output := await inbox.get(), Output):
            arrivals += [time.perf_counter()] * len(output.tokens)
    return arrivals


async def _time_streams(bench: Bench, shape: Shape, decode: Client, streams: int) -> None:
    """Counts only the steps in which every stream is decoding."""
    scale, memory = bench.scale, bench.memory
    answers = await asyncio.gather(
        *(_stream(bench, decode, scale.stream_prompt, scale.stream_answer) for _ in range(streams))
    )
    began, ended = max(times[0] for times in answers), min(times[-1] for times in answers)
    contexts = [scale.stream_prompt + n for times in answers for n, at in enumerate(times) if began < at <= ended]
    assert contexts, f"the worker never ran all {streams} streams at once"
    steps = len(contexts) / streams
    weight_bytes = 2 * (shape.layers * shape.layer_weights + shape.hidden * shape.vocabulary)
    read = steps * weight_bytes + sum(map(shape.seen, contexts)) * shape.token_bytes
    remark = f"{len(contexts) / (ended - began):,.0f} tokens/s"
    if streams == 1 or not shape.experts:  # how many experts several streams read is not known here
        remark = f"{memory.compare(read, ended - began)}; {remark}"
    bench.report(f"a decode step, {streams} streams", (ended - began) / steps, remark)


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
    scores = shape.heads * sum(map(shape.seen, range(length)))
    flops = 2 * length * shape.layers * shape.layer_weights + 4 * shape.head_dim * scores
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
