"""Workers that speak the real wire protocol and follow a script, in place of a model."""

import asyncio
import contextlib
import secrets

import msgspec

from kvferry_gateway.router import NO_STATUS
from kvferry_protocol import wire
from kvferry_protocol.messages import (
    Accepted,
    Announce,
    Failed,
    Fill,
    Filled,
    Generate,
    Output,
    Score,
    Scored,
    Started,
    Tokens,
)
from kvferry_protocol.reach import Full

SECRET = "fleet-secret"
ANNOUNCE = {
    "fingerprint": "weights-a",
    "page_size": 16,
    "reaches": [Full()],
    "max_model_len": 4096,
    "text_digest": "",
    "vocab_size": 49152,
    "device": "cpu",
    "transport": "tcp",
}


def token_at(position, seed):
    """Like the engine's sampling, a function of the seed and the position alone."""
    return 1000 + (seed + 7 * position) % 1000


def score_at(position, alternatives):
    """The token at `position` has logprob -position, and tokens 300, 301, ... are the likeliest."""
    return Score(-position, list(range(300, 300 + alternatives)), [-(rank + 1) / 32 for rank in range(alternatives)])


class ScriptedWorker:
    """Change the attributes to change what it does with the next request."""

    def __init__(self, role, secret=SECRET, **announce):
        self.announce = Announce(worker_id=secrets.token_hex(4), role=role, **ANNOUNCE | announce)
        self.status = NO_STATUS
        self.received = []
        self.answer = None  # the tokens to generate; by default `token_at`
        self.resumed_tokens = 0
        self.pause_after = None  # tokens; the request then stays open. At 0, a Fill stays open too.
        self.instead = None  # a function from a request to the messages that answer it
        self.frozen = False
        self._secret = secret
        self._connections = []

    @property
    def id(self):
        return self.announce.worker_id

    @property
    def connected(self):
        return bool(self._connections)

    def got(self, kind):
        return [message for message in self.received if isinstance(message, kind)]

    async def start(self, host="127.0.0.1", port=0):
        self._server = await asyncio.start_server(self._serve, host, port)
        self.port = self._server.sockets[0].getsockname()[1]
        self.address = f"{host}:{self.port}"
        return self

    def die(self):
        self._server.close()
        self.hang_up()

    def hang_up(self):
        for connection in self._connections:
            connection.close()

    def send(self, message):
        if not self.frozen:
            for connection in self._connections:
                connection.send(message)

    def report(self, **fields):
        self.status = msgspec.structs.replace(self.status, **fields)
        self.send(self.status)

    async def _serve(self, reader, writer):
        with contextlib.suppress(OSError), contextlib.closing(writer):
            connection = await wire.accept(reader, writer, self._secret)
            self._connections.append(connection)
            if not self.frozen:
                connection.send(self.announce)
            reporting = asyncio.create_task(self._report_forever())
            try:
                while True:
                    message = await connection.receive()
                    self.received.append(message)
                    if isinstance(message, Fill | Generate):
                        for reply in (self.instead or self._replies)(message):
                            self.send(reply)
            finally:
                reporting.cancel()
                self._connections.remove(connection)

    async def _report_forever(self):
        while True:
            self.report()
            await asyncio.sleep(0.1)

    def _replies(self, request):
        if self.status.draining:
            yield Failed(request.id, "draining", "this worker is draining")
            return
        yield Accepted(request.id)
        scored = isinstance(request, Generate) and request.sampling.prompt_logprobs is not None
        yield Started(request.id, 0 if scored else self.resumed_tokens)
        if isinstance(request, Fill):
            if self.pause_after is None:
                yield Filled(request.id)
            return
        sampling = request.sampling
        for start in range(1, len(request.tokens), 100) if scored else ():
            positions = range(start, min(start + 100, len(request.tokens)))
            yield Scored(request.id, start, [score_at(position, sampling.prompt_logprobs) for position in positions])
        for index in range(sampling.max_tokens):
            if index == self.pause_after:
                return
            position = len(request.tokens) + index
            token = self.answer[index] if self.answer else token_at(position, sampling.seed)
            reason = "length" if index + 1 == sampling.max_tokens else None
            reason = "stop" if token in sampling.stop_token_ids else reason
            scores = None if sampling.logprobs is None else [score_at(position, sampling.logprobs)]
            yield Tokens([Output(request.id, [token], reason, scores)])
            if reason:
                return
