"""Bounds what a worker has accepted. Only the worker can, since any number of gateways may be sending to it."""

from __future__ import annotations

from kvferry_engine.request import Request
from kvferry_protocol.messages import Failed, Fill, Generate
from kvferry_protocol.quota import Quota

QUEUED_REQUESTS = 512  # on a CPU too, an evaluation harness sends hundreds at once
QUEUED_PER_SEAT = 8
QUEUED_TOKENS = 2**20
QUEUED_STEPS = 1024  # a faster device has larger steps, and empties a longer queue as soon


class Backlog:
    def __init__(self, seats: int, step_tokens: int, requests: int | None = None, tokens: int | None = None) -> None:
        """`requests` may wait beyond those that `seats` hold, with `tokens` in prompts that have not been started."""
        self._requests = Quota(seats + (requests or max(QUEUED_REQUESTS, QUEUED_PER_SEAT * seats)))
        self._tokens = Quota(tokens or max(QUEUED_TOKENS, QUEUED_STEPS * step_tokens))
        self._unstarted: dict[Request, int] = {}

    def refusal(self, message: Fill | Generate) -> Failed | None:
        if isinstance(message, Generate) and message.continued:
            return None
        if self._requests.refuses(message.tenant) or self._tokens.refuses(message.tenant):
            return Failed(message.id, "busy", "the worker's queue is full")
        return None

    def add(self, request: Request) -> None:
        grammar = request.sampling.grammar if request.sampling else None
        size = self._unstarted[request] = len(request.tokens) + len(grammar or "") // 8  # a token takes 8 bytes or more
        self._requests.add(request.tenant, 1)
        self._tokens.add(request.tenant, size)

    def start(self, request: Request) -> None:
        self._tokens.add(request.tenant, -self._unstarted.pop(request, 0))

    def remove(self, request: Request) -> None:
        self.start(request)
        self._requests.add(request.tenant, -1)
