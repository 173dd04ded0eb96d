"""What the largest requests cost a gateway: processor time, and the longest that its event loop is kept waiting.

Each body is parsed, rendered, tokenized, hashed and encoded for a worker, at a quarter of its limit and at the limit.
No worker is needed. Run it as `python -m benchmarks.limits`.
"""

from __future__ import annotations

import argparse
import asyncio
import gc
import os
import sys
import time
from collections.abc import Callable
from typing import Any

import msgspec
import uvloop

from kvferry_gateway.detokenizer import Detokenizer
from kvferry_gateway.errors import ApiError
from kvferry_gateway.lanes import Lanes
from kvferry_gateway.model_text import ModelText
from kvferry_gateway.requests import Body, ChatBody, CompletionBody, Prompt, parse
from kvferry_gateway.sampling import first_sampling
from kvferry_protocol.keys import page_keys
from kvferry_protocol.model_files import model_folder
from kvferry_protocol.settings import ModelSettings

SWITCH_SECONDS = 0.0005  # as in a gateway's process
_BYTES = 2**24 - 2**16
_HELLO = [{"role": "user", "content": "Hello"}]


def _words(size: int) -> str:
    return "the quick brown fox " * (size // 20)


def _properties(count: int) -> dict[str, Any]:
    return {"type": "object", "properties": {f"p{at}": {"type": "string"} for at in range(count)}}


def _tool(number: int) -> dict[str, Any]:
    return {"function": {"name": f"f{number}", "description": _words(26_000), "parameters": _properties(200)}}


def _calls(count: int) -> list[Any]:
    call = {"id": "c", "function": {"name": "f", "arguments": '{"a": [1, 2, 3]}'}}
    return [*_HELLO, *[{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "a"}] * count]


# Each takes how many quarters of the limit to fill.
SHAPES: dict[str, Callable[[int], dict[str, Any]]] = {
    "one text": lambda q: {"prompt": _words(_BYTES * q // 4)},
    "one text that fits": lambda q: {"prompt": _words(160_000 * q)},
    "many texts": lambda q: {"prompt": [_words(_BYTES // 1024)] * (256 * q)},
    "token ids": lambda q: {"prompt": [[999] * 130_000] * (8 * q)},
    "token ids, one list": lambda q: {"prompt": [999] * (_BYTES * q // 16)},
    "messages": lambda q: {"messages": [{"role": "user", "content": _words(480)}] * (2**13 * q)},
    "tool calls": lambda q: {"messages": _calls(4000 * q)},
    "tools": lambda q: {"messages": _HELLO, "tools": list(map(_tool, range(128 * q)))},
    "tiny values, allowed": lambda q: {"messages": _HELLO, "chat_template_kwargs": {"a": [[0]] * (32_000 * q)}},
    "tiny values, refused": lambda q: {"messages": _HELLO, "a": [[]] * (_BYTES * q // 12)},
    "escapes": lambda q: {"prompt": '"\\' * (_BYTES * q // 16)},
    "schema": lambda q: {"messages": _HELLO, "guided_json": _properties(1200 * q)},
    "regex": lambda q: {"messages": _HELLO, "regex": "[a-c]x?(y|z)" * (170 * q)},
    "choices": lambda q: {"messages": _HELLO, "guided_choice": [f"c{at}" for at in range(2500 * q)]},
    "stop strings": lambda q: {"prompt": "a", "stop": [f"{'a' * 250}{at}" for at in range(8 * q)]},
}


def _prepare(body: Body, text: ModelText, max_model_len: int) -> list[Prompt]:
    prompts = []
    for prompt in body.prompts(text, max_model_len):
        first_sampling(body, prompt, text, max_model_len, text.tokenizer.get_vocab_size())
        prompts.append(prompt)
    if body.stops:  # 1,000 tokens, each of which could begin every one of them
        Detokenizer(text.tokenizer, [], body.stops).feed([text.tokenizer.token_to_id("a")] * 1000, "length")
    return prompts


async def _serve(kind: type[Body], data: bytes, text: ModelText, max_model_len: int) -> str:
    lanes = Lanes()
    try:
        body = await lanes.run(len(data), parse, kind, data)
        prompts = await lanes.run(len(data), _prepare, body, text, max_model_len)
    except ApiError as error:
        return error.code or "refused"
    for prompt in prompts:
        page_keys(b"", prompt.tokens, 16)
        msgspec.msgpack.encode(prompt.tokens)
        await asyncio.sleep(0)
    return "served"


async def _measure(text: ModelText, max_model_len: int) -> None:
    print(f"{'shape':22}{'MiB':>6}{'CPU ms at 1/4':>15}{'at limit':>10}{'stall ms':>10}  outcome")
    for name, make in SHAPES.items():
        seconds, stall = [], 0.0
        for quarters in (1, 4):
            fields = make(quarters)
            kind, data = ChatBody if "messages" in fields else CompletionBody, msgspec.json.encode(fields)
            del fields
            start = time.process_time() - time.thread_time()
            serving = asyncio.create_task(_serve(kind, data, text, max_model_len))
            while not serving.done():
                before = time.perf_counter()
                await asyncio.sleep(0.002)
                stall = max(stall, time.perf_counter() - before - 0.002)
            seconds.append(time.process_time() - time.thread_time() - start)
        figures = f"{len(data) / 2**20:6.1f}{seconds[0] * 1e3:15.0f}{seconds[1] * 1e3:10.0f}{stall * 1e3:10.0f}"
        print(f"{name:22}{figures}  {serving.result()}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--max-model-len", type=int, default=2**17)
    options = parser.parse_args()
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    text = ModelText(model_folder(ModelSettings(model=options.model), weights=False))
    gc.freeze()
    sys.setswitchinterval(SWITCH_SECONDS)
    uvloop.run(_measure(text, options.max_model_len))


if __name__ == "__main__":
    main()
