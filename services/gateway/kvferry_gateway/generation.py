"""One choice's tokens, from whichever workers it takes.

The gateway asks prefill to fill the prompt's pages, and tells decode where to fetch them. Whichever computes the
prompt may first fetch from a third worker. Both are only ever a saving: if they refuse, stall or die, decode computes
the prompt. If decode is lost, the prompt and the tokens so far go to another worker of the same fingerprint, with the
same seed, and the answer goes on from where it was. If decode drains, the same is done with its pages, and it keeps
the request until the next worker has shown that it can go on.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
import secrets
import time
from collections.abc import Callable, Collection
from functools import partial

import msgspec

from kvferry_gateway.captures import Capture, Cursor
from kvferry_gateway.errors import ApiError, overloaded, too_long
from kvferry_gateway.fleet import Fleet
from kvferry_gateway.router import Member, Route
from kvferry_gateway.routing import Disaggregate
from kvferry_gateway.suspects import Conduct
from kvferry_gateway.worker import Job, Worker
from kvferry_protocol.keys import page_keys, root_key
from kvferry_protocol.logs import log
from kvferry_protocol.messages import CaptureKind, Fill, FinishReason, Generate, Sampling, Score, Source

ACCEPT_SECONDS = 3.0
# A suspect waits this long, since workers that die together close their connections one after another. It then waits
# at most the next for other gateways' suspects, and the last for a worker that has none of this gateway's.
SETTLE_SECONDS, TURN_SECONDS, APART_SECONDS = 0.5, 5.0, 300.0
# After so many, an answer stays on its draining worker. Strikes cannot stop it, since its tokens there clear them.
MAX_LOST_MOVES = 2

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
        *,
        tenant: str = "",
        continued: bool = False,
    ) -> None:
        """An `open_ended` request named no length, so its answer may end at its worker's limit.

        A `continued` one is part of something that was already accepted, so no full queue refuses it.
        """
        self._open_ended = open_ended
        self.attempts = 1  # and one more for each loss or move
        self.prompt_scores: list[Score] | None = None  # if asked for, they are here with the first token
        self._fleet = fleet
        self._policy = policy
        self._request_id = request_id
        self._prompt_tokens = len(prompt)
        self._tokens = list(prompt)
        self._salt = salt
        self._sampling = sampling
        self._captures = captures
        self._cursor = Cursor(captures)
        self._fingerprint: str | None = None
        self._keys: dict[str, list[bytes]] = {}  # by fingerprint
        self._jobs: list[Job] = []
        self._fill: Job | None = None
        self._decode: Job | None = None
        self._closed = False
        self._tenant = tenant
        self._continued = continued
        self._refusers: set[str] = set()  # the workers that were busy, or that a move failed on
        self._lost_moves = 0
        self._conduct = Conduct(fleet.suspects, partial(_identity, prompt, salt, sampling, open_ended, captures))

    @property
    def cached_tokens(self) -> int:
        """The prompt tokens that no worker computed for this request."""
        resumed = (job.resumed_tokens for job in self._jobs if job.resumed_tokens is not None)
        return min(min(resumed, default=0), self._prompt_tokens)

    async def start(self, beside: Generation | None = None) -> None:
        """Return once a decode worker has taken the request. `beside` has the same prompt, and has had a token."""
        self._continued |= beside is not None
        self._conduct.inherit()
        await self._place(beside)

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
                if len(self._tokens) == self._prompt_tokens:
                    self._refusers.clear()
                self._tokens += tokens
                if self._fill:
                    self._fill.worker.cancel(self._fill)
                    self._fill = None
                return tokens, scores, job.finish_reason
            if job.rows and any(rows.start < len(self._tokens) - 1 for rows in job.rows):
                return [], [], None
            if job.lost or job.refusal:
                self._give_up_on(job)
                await self._place()
            elif job.worker.draining and job.made and (route := self._route_away(job.worker)):
                await self._move(job, route)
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
        self._conduct.close()
        if self._decode and len(self._tokens) > self._prompt_tokens and not self._closed:
            # The next turn of a chat starts with this answer.
            worker = self._decode.worker
            keys = self._keys_for(worker.announce.fingerprint, worker.announce.page_size)
            if len(keys) > len(self._decode.booking.keys):  # those were seen with its first token
                worker.index.saw(keys)
        self._closed = True

    async def _place(self, beside: Generation | None = None) -> None:
        while True:
            self._cancel_jobs()
            job = self._decode = await self._dispatch(await self._find_route(beside))
            if await job.answered() or job.tokens:
                return
            self._give_up_on(job)
            beside = None

    def _give_up_on(self, job: Job) -> None:
        """Raises unless another worker may do better."""
        self._conduct.tried_on = None
        if not (refusal := job.refusal):
            log.warning("request %s lost its decode worker %s", self._request_id, job.worker.id)
            self.attempts += 1
            self._continued = True
            self._refusers.clear()
        elif refusal.reason == "busy":
            self._refusers.add(job.worker.id)
        elif refusal.reason != "draining":
            raise too_long(refusal.message) if refusal.reason == "too_long" else ApiError(refusal.message)
        if len(self._tokens) == self._prompt_tokens and self._cursor.starts == self._captures:
            self._fingerprint = None  # the client has seen nothing of these weights

    async def _find_route(self, beside: Generation | None) -> Route:
        conduct, suspects = self._conduct, self._fleet.suspects
        conduct.check()
        if conduct.record.apart:
            await asyncio.sleep(SETTLE_SECONDS)
        elif beside and (route := self._route_beside(beside)):
            return route
        waited_seconds = 0.0
        while True:
            conduct.check()
            apart = conduct.record.apart and waited_seconds < APART_SECONDS
            if not apart or waited_seconds >= TURN_SECONDS or suspects.goes_first(conduct):
                policy: Disaggregate = "never" if self._spares_prefill() else self._policy
                shunned = self._refusers | self._fleet.with_ranks(suspects.occupied(conduct) if apart else ())
                if route := self._route_with_equals(policy, shunned) or self._route(policy, shunned):
                    return route
            workers = await self._fleet.decoders(self._needed_tokens(), self._fingerprint, self._cursor.starts)
            if apart:
                began = time.monotonic()
                await suspects.change(SETTLE_SECONDS)
                waited_seconds += time.monotonic() - began
            if self._refusers.issuperset(worker.id for worker in workers) and not self._route("never", self._refusers):
                raise overloaded(min(map(_queue_seconds, workers)))

    def _route_with_equals(self, policy: Disaggregate, shunned: set[str]) -> Route | None:
        """The choices of a request that kills workers would, if spread, kill one each at every try."""
        if self._conduct.record.strikes and (worker_id := self._fleet.suspects.tried_with(self._conduct)):
            return self._route(policy, shunned | (self._fleet.workers.keys() - {worker_id}))
        return None

    def _spares_prefill(self) -> bool:
        return self._conduct.spares_prefill or any(
            job.lost and job.worker.announce.role == "prefill" for job in self._jobs
        )

    async def _move(self, old: Job, route: Route) -> None:
        """Whichever shows first that it can finish the answer keeps it. Until then, what `old` makes is held back."""
        new = await self._dispatch(route)
        while new.working and not (new.tokens or new.rows) and old.working:
            await asyncio.wait([old.change(), new.change()], return_when=asyncio.FIRST_COMPLETED)
        if new.lost or new.refusal or old.finish_reason:
            self._refusers.add(new.worker.id)
            self._lost_moves += new.lost and not new.refusal
            new.worker.cancel(new)
            return
        log.info("request %s moved from %s to %s", self._request_id, old.worker.id, new.worker.id)
        old.worker.cancel(old)
        self._decode = new
        self.attempts += 1

    def _route_away(self, draining: Worker) -> Route | None:
        """To a worker that can fetch all the whole pages, if there is one."""
        if not draining.announce.transport or self._lost_moves >= MAX_LOST_MOVES:
            return None
        self._continued = True
        unfit = {worker.id for worker in self._fleet.workers.values() if worker.quiet or not worker.announce.transport}
        route = self._route("never", self._refusers | unfit)
        pages = (len(self._tokens) - 1) // draining.announce.page_size
        return route._replace(source=draining.member if pages else None, resume_pages=pages) if route else None

    async def _dispatch(self, route: Route) -> Job:
        tokens, captures, conduct = self._tokens, dict(self._cursor.starts), self._conduct
        answered = conduct.answered = len(tokens) - self._prompt_tokens
        self._fingerprint = route.decode.announce.fingerprint
        router = self._fleet.routers[self._fingerprint]
        answering, filling = router.book(route, self._keys[self._fingerprint], len(tokens))

        # Clients choose request ids, and may repeat them.
        job_id = f"{self._request_id}.{secrets.token_hex(4)}"
        job = self._worker(route.decode).open(job_id, answering, conduct, answered)
        job.sources = [self._worker(member) for member in (route.prefill, route.source) if member]
        self._jobs.append(job)
        conduct.tried_on = job.worker.id
        source = holder = None
        if route.source:
            source = holder = msgspec.structs.replace(self._worker(route.source).source, pages=route.resume_pages)
        if filling:
            self._fill = self._worker(filling.member).open(job_id, filling, conduct, answered)
            self._jobs.append(self._fill)
            source = await self._ask_prefill(self._fill, holder, captures)
            if not source and route.source is not route.decode:
                source = holder
        sampling = msgspec.structs.replace(self._sampling, max_tokens=self._sampling.max_tokens - answered)
        job.send(
            Generate(job_id, tokens, self._salt, sampling, source, answered, captures, self._tenant, self._continued)
        )
        names = (member.announce.worker_id if member else "none" for member in route[:3])
        log.debug("request %s goes to decode %s, prefill %s, holder %s", self._request_id, *names)
        return job

    def _needed_tokens(self) -> int:
        """The context that a decode worker must have. Limits that come from free memory differ a little."""
        total_tokens = self._prompt_tokens + self._sampling.max_tokens
        if not self._open_ended:
            return total_tokens
        workers = self._fleet.able("decode", 0, self._fingerprint, self._cursor.starts)
        longest = max((worker.announce.max_model_len for worker in workers), default=0)
        return max(min(total_tokens, longest * 9 // 10), len(self._tokens) + 1)

    def _route(self, policy: Disaggregate, shunned: Collection[str]) -> Route | None:
        # No page holds logits, so a prompt that is to be scored gains nothing from prefill or from any cache.
        scored = self._sampling.prompt_logprobs is not None
        policy = "never" if scored else policy
        tokens, captures = len(self._tokens), self._cursor.starts
        max_tokens = self._needed_tokens() - tokens
        routes = [
            router.route(
                self._keys_for(fingerprint, router.page_size),
                tokens,
                max_tokens,
                policy,
                captures,
                shunned=shunned,
                continued=self._continued,
            )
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
        if self._fleet.workers.get(worker.id) is not worker or worker.draining or worker.quiet:
            return None
        fingerprint, pages = worker.announce.fingerprint, (self._prompt_tokens - 1) // worker.announce.page_size
        self._keys[fingerprint] = other._keys[fingerprint][:pages]
        return Route(worker.member, None, None, pages, pages, 0)

    def _worker(self, member: Member) -> Worker:
        return self._fleet.workers[member.announce.worker_id]

    async def _ask_prefill(self, job: Job, holder: Source | None, captures: dict[CaptureKind, int]) -> Source | None:
        job.send(Fill(job.id, self._tokens[:-1], self._salt, holder, captures, self._tenant))
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(ACCEPT_SECONDS):
                if await job.answered():
                    return job.worker.source
        reason = job.refusal.message if job.refusal else "it did not answer"
        level = logging.DEBUG if job.refusal and job.refusal.reason in ("busy", "draining") else logging.WARNING
        log.log(level, "request %s goes without prefill %s: %s", self._request_id, job.worker.id, reason)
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


def _identity(
    prompt: list[int], salt: bytes, sampling: Sampling, open_ended: bool, captures: dict[CaptureKind, int]
) -> object:
    """A retry draws a new seed, and a length that the client left open depends on the workers."""
    max_tokens = 0 if open_ended else sampling.max_tokens
    settings = msgspec.structs.replace(sampling, seed=0, max_tokens=max_tokens, logit_bias={})
    return prompt, salt, settings, sorted(sampling.logit_bias.items()), captures  # msgspec cannot sort integer keys


def _queue_seconds(worker: Worker) -> float:
    status = worker.status
    return status.queued_tokens / status.prompt_tokens_per_second if status.prompt_tokens_per_second else 0
