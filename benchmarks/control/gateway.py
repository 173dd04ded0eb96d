"""Times a real gateway process, held to one core, between clients and workers that share this process."""

from __future__ import annotations

import asyncio
import os
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import psutil
from tokenizers import Tokenizer

from benchmarks.client import BenchmarkError
from benchmarks.control.worker import SECRET, IdleWorker
from benchmarks.servers import KVFERRY, Server, free_port
from kvferry_protocol.model_files import model_folder
from kvferry_protocol.settings import ModelSettings

CONNECTIONS, PROMPT_TOKENS = 256, 1024
_PATIENCE_SECONDS = 20
_BODY_END = b"\r\n0\r\n\r\n"


class _Client(asyncio.Protocol):
    """Too thin to weigh on the figures: it hands on bytes as they come."""

    def __init__(self, received: Callable[[bytes], None]) -> None:
        self._received = received

    def data_received(self, data: bytes) -> None:
        self._received(data)


def _request(prompt: str | list[int], *, chat: bool, max_tokens: int) -> bytes:
    fields: dict[str, Any] = {"messages": [{"role": "user", "content": prompt}]} if chat else {"prompt": prompt}
    body = msgspec.json.encode(fields | {"max_tokens": max_tokens, "stream": True})
    head = b"POST /v1/%bcompletions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n"
    return head % (b"chat/" if chat else b"", len(body)) + body


@dataclass
class Gateway:
    server: Server
    decode: IdleWorker
    tokenizer: Tokenizer
    prose: list[int]

    async def stream(self, seconds: float, *, chat: bool) -> tuple[float, float]:
        """Tokens for each second of the clock, and of the gateway's CPU time.

        A step waits until every client has its event of the last one, so no event can carry two tokens.
        """
        due, arrived = CONNECTIONS, asyncio.Event()

        def received(data: bytes) -> None:
            nonlocal due
            due -= data.count(b"\n\n")
            if due <= 0:
                arrived.set()

        async with AsyncExitStack() as stack, asyncio.timeout(seconds + _PATIENCE_SECONDS):
            for number in range(CONNECTIONS):
                transport = stack.enter_context(closing(await self._connect(received)))
                transport.write(_request(f"Question {number}", chat=chat, max_tokens=30_000))
            await arrived.wait()
            tokens, began, used = 0, time.perf_counter(), self.server.cpu_seconds()
            while (elapsed := time.perf_counter() - began) < seconds:
                if due:
                    raise BenchmarkError("the gateway sent more events than there were tokens")
                due, tokens = CONNECTIONS, tokens + CONNECTIONS
                arrived.clear()
                self.decode.step()
                await arrived.wait()
            return tokens / elapsed, tokens / (self.server.cpu_seconds() - used)

    async def add(self, form: str, count: int) -> tuple[list[float], float]:
        """The seconds from sending each new prompt to the end of its one-token answer, and the mean CPU time."""
        starts = range(0, len(self.prose) - PROMPT_TOKENS, (len(self.prose) - PROMPT_TOKENS) // count)
        windows = (self.prose[start + len(form) :][:PROMPT_TOKENS] for start in starts)  # each form has its own
        prompts = (window if form == "token ids" else self.tokenizer.decode(window) for window in windows)
        requests = [_request(prompt, chat=form == "chat", max_tokens=1) for prompt in prompts]
        reader, seconds, used = asyncio.StreamReader(), [], self.server.cpu_seconds()
        with closing(await self._connect(reader.feed_data)) as transport:
            async with asyncio.timeout(_PATIENCE_SECONDS):
                for request in requests:
                    began = time.perf_counter()
                    transport.write(request)
                    reply = await reader.readuntil(_BODY_END)
                    seconds.append(time.perf_counter() - began)
                    if b'"finish_reason":"length"' not in reply:
                        raise BenchmarkError(f"the gateway answered {reply!r}")
                    await asyncio.sleep(0.001)  # for it to finish with one request before the next is timed
        return seconds, (self.server.cpu_seconds() - used) / len(requests)

    async def _connect(self, received: Callable[[bytes], None]) -> asyncio.Transport:
        connecting = asyncio.get_running_loop().create_connection
        return (await connecting(lambda: _Client(received), "127.0.0.1", self.server.port))[0]


@asynccontextmanager
async def start_gateway(model: str) -> AsyncIterator[Gateway]:
    """It has a prefill and a decode worker, so a long prompt is handed over."""
    folder = model_folder(ModelSettings(model=model), weights=False)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    manual = sorted((Path(__file__).parents[2] / "docs").glob("*.md"))
    prose = tokenizer.encode("\n".join(page.read_text() for page in manual)).ids
    words = [token for token in set(prose) if tokenizer.decode([token]).strip().isalpha()]  # each makes an event
    decode, prefill = (IdleWorker(role, tokenizer.get_vocab_size(), words) for role in ("decode", "prefill"))
    async with AsyncExitStack() as stack:
        port = free_port()
        command = [*KVFERRY, "gateway", "--model", folder, "--host", "127.0.0.1", "--port", port]
        for worker in (prefill, decode):
            listener = stack.enter_context(closing(await asyncio.start_server(worker.serve, "127.0.0.1", 0)))
            command += ["--workers", f"127.0.0.1:{listener.sockets[0].getsockname()[1]}"]
        server = Server(command, port, {"KVFERRY_FLEET_SECRET": SECRET})
        await asyncio.to_thread(server.__enter__)
        stack.push_async_callback(asyncio.to_thread, server.stop)
        if hasattr(os, "sched_setaffinity"):
            cores = os.sched_getaffinity(0)
            for thread in psutil.Process(server.process.pid).threads():
                os.sched_setaffinity(thread.id, {max(cores)})
            os.sched_setaffinity(0, cores - {max(cores)} or cores)
            stack.callback(os.sched_setaffinity, 0, cores)
        yield Gateway(server, decode, tokenizer, prose)
