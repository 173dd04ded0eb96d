"""The life of one completion request: read, tokenize, generate, reply.

It speaks ASGI directly, because this is the token path. However a request ends, its work is cancelled on every worker,
and it is logged and counted once.
"""

from __future__ import annotations

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from kvferry_gateway.access import Tenant, error_response, subdivide
from kvferry_gateway.detokenizer import Detokenizer, Piece
from kvferry_gateway.errors import ApiError
from kvferry_gateway.fleet import Fleet
from kvferry_gateway.generation import Generation
from kvferry_gateway.metrics import Metrics
from kvferry_gateway.model_text import ModelText
from kvferry_gateway.replies import DONE, Reply, Usage, event
from kvferry_gateway.requests import Body, parse
from kvferry_gateway.routing import Disaggregate
from kvferry_protocol.logs import log
from kvferry_protocol.messages import Sampling
from kvferry_protocol.sizes import format_size

MAX_BODY_BYTES = 16 * 2**20
INLINE_BODY_BYTES = 2048  # about half a millisecond of tokenizing; more than that would be felt by running streams
_HUNG_UP = 499
_STREAM_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
)


@dataclass(frozen=True)
class Service:
    """What all requests share."""

    model: str
    text: ModelText
    fleet: Fleet
    metrics: Metrics
    policy: Disaggregate
    # Few threads, since tokenizing takes many times a prompt's size in memory.
    tokenizers: ThreadPoolExecutor = field(default_factory=lambda: ThreadPoolExecutor(2, "tokenize"))

    def check_model(self, name: str) -> None:
        if name and name != self.model:
            message = f"the model {name[:200]!r} does not exist; this service has {self.model!r}"
            raise ApiError(message, status=404, code="model_not_found", param="model")


@dataclass(frozen=True)
class Endpoint:
    service: Service
    body_type: type[Body]
    reply_type: type[Reply]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await _Exchange(self, scope, receive, send).run()


class _Exchange:
    def __init__(self, endpoint: Endpoint, scope: Scope, receive: Receive, send: Send) -> None:
        self._endpoint = endpoint
        self._service = endpoint.service
        self._scope, self._receive, self._send = scope, receive, send
        self._id: str = scope["request_id"]
        self._tenant: Tenant = scope["tenant"]
        self._arrival = self._last_token_time = time.monotonic()
        self._first_token_seconds = 0.0
        self._completion_tokens = 0
        self._streaming = False

    async def run(self) -> None:
        try:
            await self._answer_unless_hung_up(await self._read_body())
        except ApiError as error:
            log.info("request %s failed with %d %s", self._id, error.status, error.code or error.param or "invalid")
            self._service.metrics.failed(self._tenant.label, error.status)
            if self._streaming:
                await self._send({"type": "http.response.body", "body": event(error.body()) + DONE})
            else:
                await error_response(error)(self._scope, self._receive, self._send)
        except Exception:
            self._service.metrics.failed(self._tenant.label, 500)
            raise

    async def _read_body(self) -> bytes:
        announced = int(dict(self._scope["headers"]).get(b"content-length", 0))
        data = bytearray()
        while max(announced, len(data)) <= MAX_BODY_BYTES:
            message = await self._receive()
            if message["type"] == "http.disconnect":
                raise _hung_up()
            data += message["body"]
            if not message["more_body"] and len(data) <= MAX_BODY_BYTES:
                return bytes(data)
        raise ApiError(f"the body is over the limit of {format_size(MAX_BODY_BYTES)}", status=413, code="too_large")

    async def _answer_unless_hung_up(self, data: bytes) -> None:
        answering = asyncio.create_task(self._answer(data))
        # With the body read, all that is left to receive is the end of the connection or of the response.
        ending = asyncio.ensure_future(self._receive())
        ending.add_done_callback(lambda _: answering.cancel())
        try:
            await answering
        except asyncio.CancelledError:
            if not ending.done():
                raise
            raise _hung_up() from None
        finally:
            ending.cancel()

    async def _answer(self, data: bytes) -> None:
        service, reply_type = self._service, self._endpoint.reply_type
        body, prompt, sampling = await self._prepare(data)
        salt = subdivide(self._tenant.salt, body.cache_salt)
        generation = Generation(service.fleet, service.policy, self._id, prompt, salt, sampling, not body.asked_tokens)

        def usage() -> Usage:
            return Usage(len(prompt), min(generation.cached_tokens, len(prompt)), self._completion_tokens)

        try:
            await generation.start()
            reply = reply_type(self._id, service.model, body, prompt)
            detokenizer = Detokenizer(service.text.tokenizer, prompt if reply.continues_prompt else [], body.stops)
            if body.stream:
                last = await self._stream(generation, detokenizer, reply)
            else:
                last = await self._gather(generation, detokenizer)
        finally:
            generation.close()
            if self._completion_tokens:
                service.metrics.used(self._tenant.label, usage(), generation.attempts - 1)

        seconds = time.monotonic() - self._arrival
        if body.stream:
            await self._send({"type": "http.response.body", "body": reply.chunk(last) + reply.ending(usage())})
        else:
            response = Response(reply.whole(last, usage()), media_type="application/json")
            await response(self._scope, self._receive, self._send)
        service.metrics.succeeded(
            self._tenant.label, str(last.finish_reason), self._completion_tokens, self._first_token_seconds, seconds
        )
        log.info(
            "request %s ended by %s: %d prompt tokens (%d cached), %d generated, first after %.3f s, last after %.3f s",
            *(self._id, last.finish_reason, *usage(), self._first_token_seconds, seconds),
        )

    async def _prepare(self, data: bytes) -> tuple[Body, list[int], Sampling]:
        service = self._service
        body = parse(self._endpoint.body_type, data)
        service.check_model(body.model)
        limits = max((worker.announce for worker in await service.fleet.decoders()), key=lambda a: a.max_model_len)

        def prepare() -> tuple[Body, list[int], Sampling]:
            prompt = body.tokenize(service.text, limits.max_model_len)
            return body, prompt, body.sampling(service.text, prompt, limits.max_model_len, limits.vocab_size)

        if len(data) <= INLINE_BODY_BYTES:
            return prepare()
        return await asyncio.get_running_loop().run_in_executor(service.tokenizers, prepare)

    async def _stream(self, generation: Generation, detokenizer: Detokenizer, reply: Reply) -> Piece:
        """Send every piece but the last, and return that."""
        self._streaming = True
        await self._send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        while True:
            piece = self._count(detokenizer.feed(*await generation.next()))
            if piece.finish_reason:
                return piece
            if chunk := reply.chunk(piece):
                await self._send({"type": "http.response.body", "body": chunk, "more_body": True})

    async def _gather(self, generation: Generation, detokenizer: Detokenizer) -> Piece:
        texts: list[str] = []
        tokens: list[int] = []
        while True:
            piece = self._count(detokenizer.feed(*await generation.next()))
            texts.append(piece.text)
            tokens += piece.tokens
            if piece.finish_reason:
                return Piece("".join(texts), tokens, piece.finish_reason)

    def _count(self, piece: Piece) -> Piece:
        """Tokens that come in one piece share the wait for it."""
        metrics, now, count = self._service.metrics, time.monotonic(), len(piece.tokens)
        if not self._completion_tokens:
            self._first_token_seconds = now - self._arrival
            metrics.first_token.add(self._first_token_seconds)
        elif count:
            metrics.between_tokens.add(now - self._last_token_time, count)
        self._last_token_time = now
        self._completion_tokens += count
        return piece


def _hung_up() -> ApiError:
    return ApiError("the client hung up", status=_HUNG_UP, code="client_hung_up")
