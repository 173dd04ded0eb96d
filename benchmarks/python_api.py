"""One batch through `LLM` and through `kvferry serve`, by turns: python -m benchmarks.python_api [MODEL]

Both have one worker, and each is idle while the other is timed. Over HTTP, every request is sent at once.
"""

from __future__ import annotations

import argparse
import asyncio
import random
import time
from statistics import median

from benchmarks.client import Client, open_session
from benchmarks.servers import Kvferry
from benchmarks.workloads import random_prompt
from kvferry import LLM


async def over_http(url: str, prompts: list[str], max_tokens: int) -> float:
    async with open_session() as session:
        client = await Client.connect(session, url)
        began = time.perf_counter()
        answers = await asyncio.gather(*(client.complete(prompt, max_tokens) for prompt in prompts))
        return sum(answer.output_tokens for answer in answers) / (time.perf_counter() - began)


def in_process(llm: LLM, prompts: list[str], max_tokens: int) -> float:
    began = time.perf_counter()
    results = llm.generate(prompts, max_tokens=max_tokens, temperature=0, ignore_eos=True, use_tqdm=False)
    return sum(len(result.outputs[0].token_ids) for result in results) / (time.perf_counter() - began)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    for flag, default in {"prompts": 128, "prompt-tokens": 16, "output-tokens": 32, "runs": 3}.items():
        parser.add_argument(f"--{flag}", type=int, default=default)
    options, rng = parser.parse_args(), random.Random(0)
    python, http = [], []
    with LLM(options.model) as llm, Kvferry(options.model, "--prefill", 0) as server:
        for _ in range(options.runs):
            prompts = [random_prompt(rng, options.prompt_tokens) for _ in range(options.prompts)]
            python.append(in_process(llm, prompts, options.output_tokens))
            http.append(asyncio.run(over_http(server.url, prompts, options.output_tokens)))
    for name, rates in (("Python API", python), ("HTTP", http)):
        print(f"{name}: {median(rates):,.0f} output tokens/s (from {min(rates):,.0f} to {max(rates):,.0f})")


if __name__ == "__main__":
    main()
