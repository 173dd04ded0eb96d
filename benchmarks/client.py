"""A lean client for any OpenAI endpoint. It shares cores with the server, so it only notes when chunks arrive.

Token counts come from the server's own `usage`, never from counting chunks.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import aiohttp
import msgspec

_LINE_BYTES = 2**22  # an event may hold a piece of each kind of capture


class BenchmarkError(Exception):
    """The run cannot give a figure that means what it says."""


@dataclass(frozen=True)
class Answer:
    text: str
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    chunk_seconds: list[float]  # when each chunk arrived, since the request was sent
    finish_reason: str | None

    @property
    def ttft_seconds(self) -> float:
        return self.chunk_seconds[0]


class Client:
    def __init__(
        self,
        session: aiohttp.ClientSession,
        url: str,
        model: str,
        headers: dict[str, str],
        captures: Sequence[str] = (),
    ) -> None:
        self._session = session
        self._url = url
        self._model = model
        self._headers = headers
        self._captures = captures

    @classmethod
    async def connect(
        cls, session: aiohttp.ClientSession, url: str, api_key: str | None = None, captures: Sequence[str] = ()
    ) -> Client:
        """A client of the first model that `url` lists. `url` may end in /v1 or not.

        Every request asks for `captures`, such as "routed_experts", and their rows are counted.
        """
        url = url.rstrip("/").removesuffix("/v1")
        headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        async with session.get(f"{url}/v1/models", headers=headers) as response:
            await _check(response)
            return cls(session, url, (await response.json())["data"][0]["id"], headers, captures)

    async def complete(
        self, prompt: str, max_tokens: int, *, on_chunk: Callable[[int], object] | None = None, **options: Any
    ) -> Answer:
        """Stream a greedy completion. `options` add to the request's fields or replace them.

        `on_chunk` is told how many chunks have come, as each does.
        """
        body = {
            "model": self._model,
            "prompt": prompt,
            "max_tokens": max_tokens,
            "temperature": 0,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
            **{f"return_{kind}": True for kind in self._captures},
        } | options
        rows = dict.fromkeys(self._captures, 0)
        pieces, chunk_seconds, usage, finish = [], [], None, None
        sent = time.perf_counter()
        async with self._session.post(f"{self._url}/v1/completions", json=body, headers=self._headers) as response:
            await _check(response)
            async for line in response.content:
                if not line.startswith(b"data:") or line[5:].strip() == b"[DONE]":
                    continue
                chunk = msgspec.json.decode(line[5:])
                if "error" in chunk:
                    raise BenchmarkError(f"{self._url} failed mid-stream: {chunk['error']}")
                for choice in chunk["choices"][:1]:
                    finish = choice["finish_reason"] or finish
                    kinds = rows.keys() & choice.keys()
                    for kind in kinds:
                        rows[kind] += choice[kind]["shape"][0]
                    if (
                        choice["text"] or not kinds or choice["finish_reason"]
                    ):  # a prompt's rows are not its first token
                        chunk_seconds.append(time.perf_counter() - sent)
                        pieces.append(choice["text"])
                        if on_chunk:
                            on_chunk(len(pieces))
                usage = chunk.get("usage") or usage
        if usage is None:
            raise BenchmarkError(f"{self._url} ended a stream without reporting its usage")
        if body["ignore_eos"] and usage["completion_tokens"] != max_tokens:
            raise BenchmarkError(f"{self._url} made {usage['completion_tokens']} tokens when asked for {max_tokens}")
        due = max(usage["prompt_tokens"] + usage["completion_tokens"] - 1 - body.get("captures_start", 0), 0)
        for kind, count in rows.items():
            if count != due:
                raise BenchmarkError(f"{self._url} sent {count} rows of {kind} when {due} were due")
        cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
        text = "".join(pieces)
        return Answer(text, usage["prompt_tokens"], cached, usage["completion_tokens"], chunk_seconds, finish)


def open_session() -> aiohttp.ClientSession:
    # Connections are not reused: a server may close one just as the next request is written to it.
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    timeout = aiohttp.ClientTimeout(sock_read=600)
    return aiohttp.ClientSession(connector=connector, timeout=timeout, read_bufsize=_LINE_BYTES)


async def _check(response: aiohttp.ClientResponse) -> None:
    if response.status != 200:
        raise BenchmarkError(f"{response.url} answered {response.status}: {await response.text()}")
