"""One engine that is asked in two ways. Loading each model once for both is what keeps the benchmark short."""

from __future__ import annotations

import asyncio
import http.client
import socket
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import msgspec
import uvicorn

from benchmarks.client import BenchmarkError
from benchmarks.features.cases import TEMPLATE, Fields, Model
from kvferry import LLM
from kvferry_gateway.access import Tenants
from kvferry_gateway.app import create_app

_SETTINGS = {
    "load_format": "dummy",
    "max_model_len": 1024,
    "kv_cache_size": "128MiB",
    "host_cache_size": "16MiB",
    "chat_template": TEMPLATE,
    "tool_call_parser": "hermes",
}


@dataclass(frozen=True)
class Ways:
    """Each way answers all of `prompts` at once, and returns how many tokens that made."""

    llm: LLM
    port: int

    def python(self, prompts: list[str], options: Fields) -> int:
        if "tools" in options:
            results = self.llm.chat(list(map(_chat, prompts)), use_tqdm=False, **options)
        else:
            results = self.llm.generate(prompts, use_tqdm=False, **options)
        return sum(len(choice.token_ids) for result in results for choice in result.outputs)

    def http(self, prompts: list[str], options: Fields) -> int:
        with ThreadPoolExecutor(len(prompts)) as clients:
            return sum(clients.map(partial(self._stream, options), prompts))

    def _stream(self, options: Fields, prompt: str) -> int:
        body = options | {"stream": True, "stream_options": {"include_usage": True}}
        if body.pop("prompt_logprobs", None):
            body["echo"] = True
        path, fields = ("chat/", {"messages": _chat(prompt)}) if "tools" in options else ("", {"prompt": prompt})
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)) as connection:
            connection.request("POST", f"/v1/{path}completions", msgspec.json.encode(body | fields))
            events = connection.getresponse().read().rsplit(b"data: ", 2)
        if len(events) < 3 or "usage" not in (last := msgspec.json.decode(events[1])):
            raise BenchmarkError(f"the gateway answered {events[-2:]}")
        return last["usage"]["completion_tokens"]


def _chat(prompt: str) -> list[Fields]:
    return [{"role": "user", "content": prompt}]


@contextmanager
def start(model: Model, tokenizer: Path) -> Iterator[Ways]:
    """The gateway's own routes are served from the event loop of an `LLM`."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_bytes(msgspec.json.encode(model.config))
        for name in ("tokenizer.json", "tokenizer_config.json"):
            Path(folder, name).symlink_to(tokenizer / name)
        with LLM(folder, **_SETTINGS | model.settings) as llm, socket.create_server(("127.0.0.1", 0)) as listener:
            assert llm._parts
            app = create_app(llm._parts.service, Tenants([], "secret"), any_origin=False)
            server = uvicorn.Server(uvicorn.Config(app, ws="none", lifespan="off", log_config=None, access_log=False))
            port = listener.getsockname()[1]
            serving = asyncio.run_coroutine_threadsafe(server.serve([listener.dup()]), llm._host._loop)
            try:
                yield Ways(llm, port)
            finally:
                server.should_exit = True
                serving.result()
