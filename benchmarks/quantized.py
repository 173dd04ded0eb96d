"""Perplexity, memory and speed of each load-time format: `python -m benchmarks.quantized GSM8K.jsonl --llama DIR`."""

from __future__ import annotations

import argparse
import json
import math
import statistics
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import aiohttp
from tokenizers import Tokenizer

from benchmarks.client import BenchmarkError, Client, open_session
from benchmarks.endpoints import argument_parser, markdown_table, run_benchmark, time_workloads, workload_table
from benchmarks.gguf_file import write_gguf
from benchmarks.servers import Kvferry, LlamaCpp, Server, find_llama_server
from kvferry_protocol.model_files import model_folder
from kvferry_protocol.settings import ModelSettings

WINDOW_TOKENS = 512
FORMATS = {
    "16-bit": (),
    "fp8": ("--quantization", "fp8"),
    "int8": ("--quantization", "int8"),
    "int4": ("--quantization", "int4"),
    "FP8 KV": ("--kv-cache-dtype", "fp8"),
}


def windows(problems: Path, folder: Path, count: int) -> list[list[int]]:
    rows = map(json.loads, problems.read_text().splitlines())
    text = "\n\n".join(f"{row['question']}\n{row['answer']}" for row in rows)
    tokens = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text[: 8 * count * WINDOW_TOKENS]).ids
    if len(tokens) < count * WINDOW_TOKENS:
        raise BenchmarkError(f"{problems} has too little text for {count} windows of {WINDOW_TOKENS} tokens")
    return [tokens[n * WINDOW_TOKENS : (n + 1) * WINDOW_TOKENS] for n in range(count)]


async def perplexity(session: aiohttp.ClientSession, server: Server, model: str, prompts: list[list[int]]) -> float:
    logprobs = []
    for prompt in prompts:
        body = {"model": model, "prompt": prompt, "max_tokens": 1, "echo": True, "logprobs": 0}
        async with session.post(f"{server.url}/v1/completions", json=body, raise_for_status=True) as response:
            logprobs += (await response.json())["choices"][0]["logprobs"]["token_logprobs"][1 : len(prompt)]
    return math.exp(-statistics.fmean(logprobs))


def worker_bytes(server: Server) -> int:
    """The anonymous memory of the largest process. Mapped files come and go at the system's will."""
    return max((info := process.memory_info()).rss - info.shared for process in server.processes())


async def compare(options: argparse.Namespace) -> None:
    folder = model_folder(ModelSettings(model=options.model), weights=True)
    prompts, rows, base = windows(options.problems, folder, options.windows), [], 0.0
    with ExitStack() as stack:
        async with open_session() as session:
            servers: dict[str, Server] = {}
            for name, flags in FORMATS.items():
                print(f"Scoring {name}", file=sys.stderr)
                sized = "--prefill", 0, "--kv-cache-size", "512MiB", "--host-cache-size", "64MiB"
                server = servers[name] = stack.enter_context(Kvferry(options.model, *sized, *flags))
                memory, worker = worker_bytes(server), server.workers()[0]
                figure = await perplexity(session, server, options.model, prompts)
                base = base or figure
                token_bytes = sum(worker["page_bytes"]) / worker["page_size"]
                cells = f"{figure:.3f} ({figure / base - 1:+.2%})", f"{memory / 2**20:.0f}", f"{token_bytes / 1024:.0f}"
                rows.append([name, *cells])
            if options.llama:
                gguf = Path(stack.enter_context(tempfile.TemporaryDirectory()), "model.gguf")
                write_gguf(folder, gguf, q8_0=True)
                servers["llama.cpp q8_0"] = stack.enter_context(LlamaCpp(find_llama_server(options.llama), gguf))
            clients = {name: await Client.connect(session, server.url) for name, server in servers.items()}
            speeds = workload_table(await time_workloads(clients, options))
    header = ["Format", "Perplexity", "Worker at start, MiB", "KV a token, KiB"]
    print(markdown_table(header, rows), "", speeds, sep="\n")


if __name__ == "__main__":
    parser = argument_parser("quantized", "Compare the formats that a checkpoint can be quantized to while loading.")
    parser.add_argument("problems", type=Path, help="GSM8K's test.jsonl, whose text is scored")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct", help="a hub id or a folder")
    parser.add_argument("--llama", type=Path, help="llama-server, or a folder that holds it (default: no peer)")
    parser.add_argument("--windows", type=int, default=8, help=f"of {WINDOW_TOKENS} tokens to score (default: 8)")
    run_benchmark(compare(parser.parse_args()))
