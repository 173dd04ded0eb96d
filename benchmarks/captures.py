"""What returning captures costs decoding, through HTTP: python -m benchmarks.captures

The model has random weights and DeepSeek V3.2's head sizes, indexer, top-k and routing, so a layer's rows are as large
as the real ones. It has 12 layers of 61, 16 heads of 128, and narrow experts in a narrow stream. A layer thus reads
about a twentieth of the real one's weights for a token, and capturing weighs that much more against it.
"""

from __future__ import annotations

import argparse
import asyncio
import random
import statistics
import tempfile
from functools import partial
from typing import get_args

from transformers import AutoConfig, AutoTokenizer

from benchmarks.client import Client, open_session
from benchmarks.endpoints import markdown_table, run_benchmark, take_turns
from benchmarks.servers import Kvferry, core_count
from benchmarks.workloads import random_prompt
from kvferry_protocol.messages import CaptureKind

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
REAL = {
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "index_n_heads": 64,
    "index_head_dim": 128,
    "index_topk": 2048,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "n_group": 8,
    "topk_group": 4,
}
REDUCED = {
    "vocab_size": 49152,
    "hidden_size": 1024,
    "intermediate_size": 1152,
    "moe_intermediate_size": 128,
    "num_hidden_layers": 12,
    "first_k_dense_replace": 1,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
}
WORK = {"One stream": (1, 16), "8 streams": (8, 8)}  # streams, and the tokens of each


async def _decode_rate(client: Client, _: random.Random, prompt: str, streams: int, tokens: int) -> float:
    """Tokens a second. The prompt is cached and its rows are skipped, as in a rollout's later turns."""
    start = len(prompt.split()) - 1
    answers = await asyncio.gather(*(client.complete(prompt, tokens, captures_start=start) for _ in range(streams)))
    return streams * tokens / max(answer.chunk_seconds[-1] for answer in answers)


async def measure(url: str, context: int, rounds: int) -> None:
    prompt, rows = random_prompt(random.Random(0), context + 1), []
    async with open_session() as session:
        plain, asking = [await Client.connect(session, url, captures=kinds) for kinds in ((), get_args(CaptureKind))]
        await asking.complete(prompt, 1)
        for name, (streams, tokens) in WORK.items():
            run = partial(_decode_rate, prompt=prompt, streams=streams, tokens=tokens)
            rates = await take_turns({"plain": plain, "asking": asking}, run, rounds, name)
            added = [without / asked - 1 for without, asked in zip(*rates.values(), strict=True)]
            low, middle, high = statistics.quantiles(added, n=4)
            medians = (f"{statistics.median(each):.1f}" for each in rates.values())
            rows.append([name, *medians, f"{middle:+.1%} ({low:+.1%} to {high:+.1%})"])
    print(f"After {context:,} tokens, on {core_count()} cores: medians of {rounds} pairs, with quartiles.")
    print(markdown_table(["Work", "Tokens/s", "With both captures", "Time added"], rows))


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.captures", description=__doc__)
    parser.add_argument("--context", type=int, default=64, help="cached tokens; more make a step slower (default: 64)")
    parser.add_argument("--rounds", type=int, choices=range(2, 100), default=11, metavar="N", help="(default: 11)")
    options = parser.parse_args()
    flags = "--load-format dummy --prefill 0 --enable-return-dsa-topk-indices --enable-return-routed-experts"
    with tempfile.TemporaryDirectory() as folder:
        AutoConfig.for_model("deepseek_v32", **REAL, **REDUCED).save_pretrained(folder)
        AutoTokenizer.from_pretrained(TOKENIZER).save_pretrained(folder)
        with Kvferry(folder, *flags.split(), "--max-model-len", options.context + 256) as server:
            run_benchmark(measure(server.url, options.context, options.rounds))


if __name__ == "__main__":
    main()
