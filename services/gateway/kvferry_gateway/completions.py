"""The HTTP exchange of every endpoint that generates: read, answer, reply.

It speaks ASGI directly, because this is the token path. However a request ends, its work is cancelled on every worker,
and it is logged and counted once.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from kvferry_gateway.access import Tenant, error_response
from kvferry_gateway.admission import Ticket
from kvferry_gateway.answers import Answer, Delta, Service, join
from kvferry_gateway.capture_json import MAX_WHOLE_BYTES, PIECE_BYTES, fill_gaps, in_pieces
from kvferry_gateway.errors import ApiError, Overloaded
from kvferry_gateway.replies import Reply
from kvferry_gateway.requests import EndpointBody, parse
from kvferry_protocol.logs import log
from kvferry_protocol.sizes import format_size

MAX_BODY_BYTES = 16 * 2**20
BODY_SECONDS = 60.0
INLINE_PARSE_BYTES = 2**14  # parsing holds the GIL anyway, and up to here is about as quick as a trip to a thread
STALL_SECONDS = 1.0  # a client that takes nothing for this long may not have much waiting for it
INLINE_LOGPROBS = 32  # about half a millisecond of writing them out; more would be felt by running streams
KEEP_ALIVE_SECONDS = 5.0
# A comment settles the status as 200. This outlasts the wait for a worker, whose 503 a client's library would retry.
STATUS_SECONDS = 12.0
_HUNG_UP = 499
_STREAM_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
)


@dataclass(frozen=True)
class Endpoint:
    service: Service
    body_type: type[EndpointBody]
    reply_type: type[Reply]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await _Exchange(self, scope, receive, send).run()


async def read_body(scope: Scope, receive: Receive, ticket: Ticket) -> bytes:
    announced = int(dict(scope["headers"]).get(b"content-length", 0))
    data = bytearray()
    try:
        async with asyncio.timeout(BODY_SECONDS):
            while max(announced, len(data)) <= MAX_BODY_BYTES:
                message = await receive()
                if message["type"] == "http.disconnect":
                    raise _hung_up()
                ticket.received(len(message["body"]))
                data += message["body"]
                if not message["more_body"] and len(data) <= MAX_BODY_BYTES:
                    return bytes(data)
    except TimeoutError:
        error = ApiError(f"the body did not arrive within {BODY_SECONDS:g} s", status=408, code="body_timeout")
        error.headers["Connection"] = "close"
        raise error from None
    raise ApiError(f"the body is over the limit of {format_size(MAX_BODY_BYTES)}", status=413, code="too_large")


class _Exchange:
    _reply: Reply

    def __init__(self, endpoint: Endpoint, scope: Scope, receive: Receive, send: Send) -> None:
        self._endpoint = endpoint
        self._service = endpoint.service
        self._scope, self._receive, self._send = scope, receive, send
        self._id: str = scope["request_id"]
        self._tenant: Tenant = scope["tenant"]
        self._arrival = time.monotonic()
        self._first_token_seconds = 0.0
        self._token_times: dict[int, float] = {}  # of each choice's last
        self._finish_reason = "stop"  # unless any choice was cut short
        self._streaming = self._ending = self._spoke = False
        self._writes = 0  # of a stream's events: odd while the client has not taken one
        self._watch: asyncio.TimerHandle | None = None

    async def run(self) -> None:
        try:
            with self._service.admission.enter(self._tenant.label, generates=True) as ticket:
                body_type, data = self._endpoint.body_type, await read_body(self._scope, self._receive, ticket)
                small = len(data) <= INLINE_PARSE_BYTES
                request = parse(body_type, data) if small else await ticket.run(parse, body_type, data)
                body, salt = request.as_body(), self._tenant.salt
                answer = Answer(self._service, body, self._id, salt, ticket=ticket, max_whole_bytes=MAX_WHOLE_BYTES)
                self._reply = self._endpoint.reply_type(answer, request)
                await self._answer_unless_hung_up(answer)
        except ApiError as error:
            log.info("request %s failed with %d %s", self._id, error.status, error.code or error.param or "invalid")
            self._service.metrics.failed(self._tenant.label, error.status)
            if isinstance(error, Overloaded):
                self._service.metrics.refused(self._tenant.label, error.queue)
            if self._streaming:
                await self._send({"type": "http.response.body", "body": self._reply.failure(error)})
            else:
                await error_response(error)(self._scope, self._receive, self._send)
        except Exception:
            self._service.metrics.failed(self._tenant.label, 500)
            raise

    async def _answer_unless_hung_up(self, answer: Answer) -> None:
        answering = asyncio.create_task(self._answer(answer))
        # With the body read, all that is left to receive is the end of the connection or of the response.
        ending = asyncio.ensure_future(self._receive())
        ending.add_done_callback(lambda _: answering.cancel())
        try:
            if answer.body.stream:
                self._watch_reader(answer, answering, 0)
                await self._keep_alive(answering)
            await answering
        except asyncio.CancelledError:
            if ending.done():
                raise _hung_up() from None
            if answering.cancelled() and answer.piled_up:
                message = "the stream was ended because too much of it was left unread; read it as it comes"
                raise ApiError(message, status=408, code="slow_reader") from None
            raise
        finally:
            ending.cancel()
            if self._watch:
                self._watch.cancel()

    def _watch_reader(self, answer: Answer, answering: asyncio.Task[None], writes: int) -> None:
        if self._writes == writes and writes % 2 and answer.piled_up:
            answering.cancel()
        else:
            arguments = answer, answering, self._writes
            self._watch = asyncio.get_running_loop().call_later(STALL_SECONDS, self._watch_reader, *arguments)

    async def _keep_alive(self, answering: asyncio.Task[None]) -> None:
        """Send a comment after each interval in which nothing else was sent, so that proxies keep the stream open."""
        while not (await asyncio.wait([answering], timeout=KEEP_ALIVE_SECONDS))[0]:
            settled = self._streaming or time.monotonic() - self._arrival >= STATUS_SECONDS
            if settled and not (self._spoke or self._ending):
                await self._begin_stream(b": keep-alive\n\n")
            self._spoke = False

    async def _answer(self, answer: Answer) -> None:
        metrics = self._service.metrics
        try:
            await answer.start()
            last = await (self._stream(answer) if answer.body.stream else self._gather(answer))
        finally:
            answer.close()
            usage = answer.usage
            if self._token_times:
                metrics.used(self._tenant.label, usage, answer.continuations)

        seconds = time.monotonic() - self._arrival
        if answer.body.stream:
            self._ending = True
            events = await self._write(self._events, last) + self._reply.ending()
            await self._send({"type": "http.response.body", "body": events})
        elif answer.captures:
            await self._send_captures(await self._write(self._reply.whole, last), last)
        else:
            document = await self._write(self._reply.whole, last)
            await Response(document, media_type="application/json")(self._scope, self._receive, self._send)
        tokens = usage.completion_tokens // len(self._token_times)
        metrics.succeeded(self._tenant.label, self._finish_reason, tokens, self._first_token_seconds, seconds)
        log.info(
            "request %s ended by %s: %d prompt tokens (%d cached), %d generated, first after %.3f s, last after %.3f s",
            *(self._id, self._finish_reason, *usage[:3], self._first_token_seconds, seconds),
        )

    async def _stream(self, answer: Answer) -> list[Delta]:
        """Send all but the last deltas, and return those."""
        await self._begin_stream(self._reply.opening())
        scored = answer.body.alternatives is not None
        while True:
            deltas = self._count(await answer.next())
            if answer.captures:
                await self._stream_captures(deltas)
                deltas = []
            if answer.done:
                return deltas
            if events := await self._write(self._events, deltas) if scored else self._events(deltas):
                await self._send_events(events)

    async def _send_events(self, events: bytes) -> None:
        self._spoke = True
        self._writes += 1
        await self._send({"type": "http.response.body", "body": events, "more_body": True})
        self._writes += 1

    async def _stream_captures(self, deltas: list[Delta]) -> None:
        """A `send` waits while the client's socket is full, but otherwise gives other streams no turn."""
        unbroken_bytes = 0
        for piece in (piece for delta in deltas for piece in in_pieces(delta)):
            if unbroken_bytes >= PIECE_BYTES:
                await asyncio.sleep(0)
                unbroken_bytes = 0
            events = await self._write(self._events, [piece])
            await self._send_events(events)
            unbroken_bytes += len(events)

    async def _send_captures(self, document: bytes, choices: list[Delta]) -> None:
        size, pieces = fill_gaps(document, choices)
        headers = (b"content-type", b"application/json"), (b"content-length", b"%d" % size)
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        for piece in pieces:
            await asyncio.sleep(0)
            size -= len(piece)
            await self._send({"type": "http.response.body", "body": piece, "more_body": size > 0})

    async def _gather(self, answer: Answer) -> list[Delta]:
        deltas = []
        while not answer.done:
            deltas += self._count(await answer.next())
        return join(deltas)

    async def _begin_stream(self, events: bytes) -> None:
        """Send `events`, after the headers unless those have gone."""
        if not self._streaming:
            self._streaming = True
            await self._send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        if events:
            await self._send({"type": "http.response.body", "body": events, "more_body": True})

    def _events(self, deltas: list[Delta]) -> bytes:
        return self._reply.events(deltas[0]) if len(deltas) == 1 else b"".join(map(self._reply.events, deltas))

    async def _write(self, writer: Callable[[list[Delta]], bytes], deltas: list[Delta]) -> bytes:
        if sum(len(delta.logprobs) for delta in deltas) <= INLINE_LOGPROBS:
            return writer(deltas)
        return await asyncio.get_running_loop().run_in_executor(self._service.tokenizers, writer, deltas)

    def _count(self, deltas: list[Delta]) -> list[Delta]:
        """Tokens that come in one delta share the wait for it."""
        metrics, now, times = self._service.metrics, time.monotonic(), self._token_times
        for delta in deltas:
            if not (delta.tokens or delta.finish_reason):
                continue  # rows alone
            if not times:
                self._first_token_seconds = now - self._arrival
                metrics.first_token.add(self._first_token_seconds)
            if delta.tokens and delta.index in times:
                metrics.between_tokens.add(now - times[delta.index], len(delta.tokens))
            times[delta.index] = now
            if delta.finish_reason == "length":
                self._finish_reason = "length"
        return deltas


def _hung_up() -> ApiError:
    return ApiError("the client hung up", status=_HUNG_UP, code="client_hung_up")
