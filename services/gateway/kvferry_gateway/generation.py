"""One choice's tokens, from whichever workers it takes.

The gateway asks prefill to fill the prompt's pages, and tells decode where to fetch them. Whichever computes the
prompt may first fetch from a third worker. Both are only ever a saving: if they refuse, stall or die, decode computes
the prompt. If decode is lost, the prompt and the tokens so far go to another worker of the same fingerprint, with the
same seed, and the answer goes on from where it was.
"""

from __future__ import annotations

import asyncio
import contextlib
import secrets
from collections.abc import Callable
from functools import partial

import msgspec

from kvferry_gateway.captures import Capture, Cursor
from kvferry_gateway.errors import ApiError, too_long
from kvferry_gateway.fleet import Fleet
from kvferry_gateway.router import Member, Route
from kvferry_gateway.routing import Disaggregate
from kvferry_gateway.worker import Job, Worker
from kvferry_protocol.keys import page_keys, root_key
from kvferry_protocol.logs import log
from kvferry_protocol.messages import CaptureKind, Fill, FinishReason, Generate, Sampling, Score, Source

ACCEPT_SECONDS = 3.0
MAX_ATTEMPTS = 3  # a request that itself kills workers must not take the whole fleet down

Made = tuple[list[int], list[Score], FinishReason | None]


class Generation:
    """Call `start`, then `next` until it gives a finish reason, and `close` whatever happens."""

    def __init__(
        self,
        fleet: Fleet,
        policy: Disaggregate,
        request_id: str,
        prompt: list[int],
        salt: bytes,
        sampling: Sampling,
        open_ended: bool,
        captures: dict[CaptureKind, int],
    ) -> None:
        """An `open_ended` request named no length, so its answer may end at its worker's limit."""
        self._open_ended = open_ended
        self.attempts = 0
        self.prompt_scores: list[Score] | None = None  # if asked for, they are here with the first token
        self._fleet = fleet
        self._policy = policy
        self._request_id = request_id
        self._prompt_tokens = len(prompt)
        self._tokens = list(prompt)
        self._salt = salt
        self._sampling = sampling
        self._cursor = Cursor(captures)
        self._fingerprint: str | None = None
        self._keys: dict[str, list[bytes]] = {}  # by fingerprint
        self._jobs: list[Job] = []
        self._fill: Job | None = None
        self._decode: Job | None = None
        self._closed = False

    @property
    def cached_tokens(self) -> int:
        """The prompt tokens that no worker computed for this request."""
        resumed = (job.resumed_tokens for job in self._jobs if job.resumed_tokens is not None)
        return min(min(resumed, default=0), self._prompt_tokens)

    async def start(self, beside: Generation | None = None) -> None:
        """Return once a decode worker has taken the request. `beside` has the same prompt, and has had a token."""
        while True:
            self._cancel_jobs()
            if self.attempts == MAX_ATTEMPTS:
                message = f"{MAX_ATTEMPTS} decode workers in a row were lost while serving this request"
                raise ApiError(message, status=503, code="worker_lost")
            self.attempts += 1
            job = self._decode = await self._dispatch(beside if self.attempts == 1 else None)
            if await job.answered() or job.tokens:
                return
            self._raise_if_refused(job)

    async def next(self) -> Made:
        """Every token made since the last call, so a slow reader gets fewer and larger pieces.

        With captures, follow each call with `rows`. It may then give no token: a prompt's rows cannot wait for one.
        """
        while True:
            job = self._decode
            assert job is not None
            if job.tokens or job.finish_reason:
                tokens, scores, job.tokens, job.scores = job.tokens, job.scores, [], []
                if self._sampling.prompt_logprobs is not None:
                    self.prompt_scores = job.prompt_scores
                    self._sampling = msgspec.structs.replace(self._sampling, prompt_logprobs=None)
                self._tokens += tokens
                if self._fill:
                    self._fill.worker.cancel(self._fill)
                    self._fill = None
                return tokens, scores, job.finish_reason
            if job.rows and any(rows.start < len(self._tokens) - 1 for rows in job.rows):
                return [], [], None
            if job.lost or job.refusal:
                self._raise_if_refused(job)
                log.warning("request %s lost its decode worker %s", self._request_id, job.worker.announce.worker_id)
                await self.start()
            else:
                await job.change()

    def rows(self, answered: int, *, last: bool) -> tuple[list[Capture], Callable[[], None]]:
        """The new rows of a choice that has kept `answered` tokens, and what to call once they have been passed on."""
        job = self._decode
        assert job is not None
        captures = self._cursor.release(job.rows, job.worker.announce, self._prompt_tokens + answered - 1, last=last)
        return captures, partial(job.worker.passed_on, job, sum(capture.size for capture in captures))

    def close(self) -> None:
        self._cancel_jobs()
        if self._decode and len(self._tokens) > self._prompt_tokens and not self._closed:
            # The next turn of a chat starts with this answer.
            worker = self._decode.worker
            worker.index.saw(self._keys_for(worker.announce.fingerprint, worker.announce.page_size))
        self._closed = True

    async def _dispatch(self, beside: Generation | None) -> Job:
        tokens, captures = self._tokens, dict(self._cursor.starts)
        total_tokens = self._prompt_tokens + self._sampling.max_tokens
        route = self._route_beside(beside) if beside else None
        while not (route := route or self._route(self._needed_tokens(total_tokens) - len(tokens))):
            await self._fleet.decoders(self._needed_tokens(total_tokens), self._fingerprint, captures)
        self._fingerprint = route.decode.announce.fingerprint
        router = self._fleet.routers[self._fingerprint]
        answering, filling = router.book(route, self._keys[self._fingerprint], len(tokens))

        # Clients choose request ids, and may repeat them.
        job_id = f"{self._request_id}.{secrets.token_hex(4)}"
        job = self._worker(route.decode).open(job_id, answering)
        self._jobs.append(job)
        source = holder = None
        if route.source:
            source = holder = msgspec.structs.replace(self._worker(route.source).source, pages=route.resume_pages)
        if filling:
            self._fill = self._worker(filling.member).open(job_id, filling)
            self._jobs.append(self._fill)
            source = await self._ask_prefill(self._fill, holder, captures)
            if not source and route.source is not route.decode:
                source = holder
        sampling = msgspec.structs.replace(self._sampling, max_tokens=total_tokens - len(tokens))
        answered = len(tokens) - self._prompt_tokens
        job.worker.send(Generate(job_id, tokens, self._salt, sampling, source, answered, captures))
        names = (member.announce.worker_id if member else "none" for member in route[:3])
        log.debug("request %s goes to decode %s, prefill %s, holder %s", self._request_id, *names)
        return job

    def _needed_tokens(self, total_tokens: int) -> int:
        """The context that a decode worker must have. Limits that come from free memory differ a little."""
        if not self._open_ended:
            return total_tokens
        workers = self._fleet.able("decode", 0, self._fingerprint, self._cursor.starts)
        longest = max((worker.announce.max_model_len for worker in workers), default=0)
        return max(min(total_tokens, longest * 9 // 10), len(self._tokens) + 1)

    def _route(self, max_tokens: int) -> Route | None:
        # No page holds logits, so a prompt that is to be scored gains nothing from prefill or from any cache.
        scored = self._sampling.prompt_logprobs is not None
        policy = "never" if scored else self._policy
        tokens, captures = len(self._tokens), self._cursor.starts
        routes = [
            router.route(self._keys_for(fingerprint, router.page_size), tokens, max_tokens, policy, captures)
            for fingerprint, router in self._fleet.routers.items()
            if self._fingerprint in (None, fingerprint)
        ]
        best = min(
            filter(None, routes),
            key=lambda route: (not self._fleet.lists(self._worker(route.decode)), route.seconds),
            default=None,
        )
        return best._replace(source=None, resume_pages=0) if best and scored else best

    def _route_beside(self, other: Generation) -> Route | None:
        assert other._decode is not None
        worker = other._decode.worker
        if self._fleet.workers.get(worker.announce.worker_id) is not worker:
            return None
        fingerprint, pages = worker.announce.fingerprint, (self._prompt_tokens - 1) // worker.announce.page_size
        self._keys[fingerprint] = other._keys[fingerprint][:pages]
        return Route(worker.member, None, None, pages, pages, 0)

    def _worker(self, member: Member) -> Worker:
        return self._fleet.workers[member.announce.worker_id]

    async def _ask_prefill(self, job: Job, holder: Source | None, captures: dict[CaptureKind, int]) -> Source | None:
        job.worker.send(Fill(job.id, self._tokens[:-1], self._salt, holder, captures))
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(ACCEPT_SECONDS):
                if await job.answered():
                    return job.worker.source
        reason = job.refusal.message if job.refusal else "it did not answer"
        log.warning("request %s goes without prefill %s: %s", self._request_id, job.worker.announce.worker_id, reason)
        job.worker.cancel(job)
        return None

    def _keys_for(self, fingerprint: str, page_size: int) -> list[bytes]:
        """The keys of all tokens but the last, which has no KV until the next token is sampled from it."""
        keys = self._keys.setdefault(fingerprint, [])
        parent = keys[-1] if keys else root_key(fingerprint, self._salt)
        # A new list, since jobs hold on to the old one.
        keys = self._keys[fingerprint] = keys + page_keys(parent, self._tokens[len(keys) * page_size : -1], page_size)
        return keys

    def _cancel_jobs(self) -> None:
        for job in self._jobs:
            job.worker.cancel(job)

    @staticmethod
    def _raise_if_refused(job: Job) -> None:
        if job.refusal:
            raise too_long(job.refusal.message) if job.refusal.reason == "too_long" else ApiError(job.refusal.message)
