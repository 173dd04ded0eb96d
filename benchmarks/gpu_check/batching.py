"""Times transformers' continuous batching, at its own defaults, on random weights of the same shape."""

from __future__ import annotations

import time
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, ContinuousBatchingConfig, GenerationConfig

from benchmarks.gpu_check.bench import Bench
from benchmarks.gpu_check.targets import Target

_PATIENCE_SECONDS = 75
_PAGE = 256  # transformers' default


def compare_with_transformers(bench: Bench, prompts: list[list[int]], seconds: float) -> None:
    """kvferry took `seconds` to answer as many prompts of this length, each with as many tokens again."""
    scale, length = bench.scale, len(prompts[0])
    with torch.device(bench.device.place):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**scale.shape.config()), dtype=scale.dtype).eval()
    # On a card it sizes its cache by the free memory. On a host that would be most of the machine's.
    sizes = ContinuousBatchingConfig(num_blocks=4 * len(prompts), max_batch_tokens=_PAGE) if scale.interpreted else None
    greedy = GenerationConfig(max_new_tokens=length, do_sample=False, eos_token_id=-1, pad_token_id=0)
    with (
        torch.no_grad(),
        model.continuous_batching_context_manager(greedy, timeout=10, continuous_batching_config=sizes) as manager,
    ):
        name = f"transformers with {model.config._attn_implementation}"
        _answer(manager, [prompts[0][::-1]], 2)  # warms it up without caching a prompt that is timed
        theirs, finished = _answer(manager, prompts, length)
    tokens, bound = len(prompts) * length, "" if finished else "stopped unfinished, so under "
    remark = f"{bound}{tokens / theirs:,.0f} tokens/s"
    bench.report(f"{name}, {len(prompts)} requests", theirs, remark)
    work = f"{len(prompts)} requests of {length:,} tokens in and out"
    bench.record(Target.THROUGHPUT, theirs / seconds, f"{work}: {tokens / seconds:,.0f} tokens/s; {name}: {remark}")


def _answer(manager: Any, prompts: list[list[int]], count: int) -> tuple[float, bool]:
    """The seconds that it ran for, and whether it finished in them."""
    began = time.perf_counter()
    waiting = {manager.add_request(prompt, max_new_tokens=count) for prompt in prompts}
    while waiting and time.perf_counter() - began < _PATIENCE_SECONDS:
        result = manager.get_result(timeout=1)
        assert result or manager.is_running(), "transformers' generation thread has ended"
        if result:
            assert result.error is None, result.error
            assert len(result.generated_tokens) == count, f"it gave {len(result.generated_tokens)} of {count} tokens"
            waiting.remove(result.request_id)
    seconds = time.perf_counter() - began
    for request_id in waiting:
        manager.cancel_request(request_id)
    return seconds, not waiting
