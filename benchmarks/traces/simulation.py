"""A fleet in simulated time. Routing, the index, scheduling and the cache are the product's own code.

What is simulated: how long a step or a fetch takes, and the delays with which statuses and the directory reach the
gateway. To save time, one step of an answer stands for `STRIDE` tokens of it.
"""

from __future__ import annotations

import heapq
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import count, takewhile

from msgspec.structs import replace

from benchmarks.traces.trace import ANNOUNCE, PAGE_BYTES, PAGE_SIZE, Arrival, Trace
from kvferry_engine.cache.layout import LayerCache, Layout
from kvferry_engine.cache.pool import Page, Pool
from kvferry_engine.request import Request
from kvferry_engine.scheduler import Scheduler
from kvferry_engine.step import Step
from kvferry_gateway.router import NO_STATUS, Booking, Policy, Router
from kvferry_protocol.directory import BATCH_SECONDS, Update, page_records
from kvferry_protocol.keys import page_id
from kvferry_protocol.messages import STATUS_SECONDS, Announce, Sampling, Source, Tier
from kvferry_protocol.reach import Full
from kvferry_protocol.settings import Role

# Round numbers for an 8B model on one GPU.
TOKENS_PER_SECOND = 10_000
STEP_SECONDS = 0.01
PEER_BYTES_PER_SECOND = 5e9
STEP_TOKENS = 8192
SEATS = 64
STRIDE = 32
_LAYOUT = Layout([LayerCache(Full(), 1, 1)], PAGE_SIZE, 1)


@dataclass
class Result:
    prompt_tokens: int
    computed_tokens: list[int]  # by worker
    requests: list[int]
    fetched_bytes: int
    first_token_seconds: list[float]

    @property
    def hit_rate(self) -> float:
        return 1 - sum(self.computed_tokens) / self.prompt_tokens

    @property
    def busiest(self) -> float:
        """The most prompt tokens that a worker computed, over the mean."""
        return max(self.computed_tokens) * len(self.computed_tokens) / sum(self.computed_tokens)


@dataclass(eq=False)
class _Job:
    arrival: Arrival
    booking: Booking
    then: list[Callable[[], None]] = field(default_factory=list)  # the handover that waits for a fill


class _Cache(Pool):
    """A pool that may exceed its capacity only by what running requests hold: some prompts are larger than a cache."""

    def __init__(self, capacity: int) -> None:
        super().__init__(_LAYOUT, capacity + ANNOUNCE.max_model_len // PAGE_SIZE)
        self.capacity = capacity

    def trim(self) -> None:
        while self.used_blocks > self.capacity and self._idle:
            page, _ = self._idle.popitem(last=False)
            del self._cached[page.group][page.key]
            self._recycle(page)
            self.evicted(page, False)


class _Worker:
    def __init__(self, fleet: Fleet, announce: Announce, pages: int, speed: int) -> None:
        self.member = fleet.router.add(announce)
        self.pool = _Cache(pages)
        self.pool.named = lambda page: self._place(page, "device")
        self.pool.evicted = lambda page, spare: self._place(page, None)
        self.scheduler = Scheduler(
            self.pool,
            seats=announce.seats,
            step_tokens=announce.step_tokens,
            fetch=self._fetch,
            started=self._started,
            filled=self._end,
        )
        self.requests = self.fetched_pages = 0
        self._fleet = fleet
        self._tokens_per_second = TOKENS_PER_SECOND * speed
        self._jobs: dict[Request, _Job] = {}
        self._changes: dict[bytes, Tier | None] = {}
        self._generated = self._reused = 0
        self._stepping = False
        self._link_free = self._status_due = 0.0
        self._report()

    def submit(self, job: _Job, id: str, source: Source | None) -> None:
        arrival, sampling, keys = job.arrival, None, list(job.booking.keys)
        length = max_length = len(keys) * PAGE_SIZE
        if self.member.announce.role == "decode":
            sampling = Sampling(max(1, -(-arrival.answer_tokens // STRIDE)))
            keys, length = list(arrival.keys), arrival.prompt_tokens
            max_length = length + sampling.max_tokens
        request = Request(id, [0] * length, id.encode(), sampling, max_length, lambda message: None, source, keys=keys)
        self._jobs[request] = job
        self.requests += 1
        self.scheduler.add(request)
        self._run()

    def _run(self) -> None:
        if not self._stepping and (step := self.scheduler.schedule()):
            self._stepping = True
            answers = sum(start >= request.prompt_end for request, start, _, _ in step.spans)
            rows = sum(end - start for _, start, end, _ in step.spans) + answers * (STRIDE - 1)
            seconds = rows / self._tokens_per_second + STEP_SECONDS * (STRIDE if answers else 1)
            self._fleet.after(seconds, partial(self._commit, step))
        self.pool.trim()
        if not self._jobs or self._fleet.now >= self._status_due:
            self._report()

    def _commit(self, step: Step) -> None:
        self._stepping = False
        for request in self.scheduler.commit(step, [0] * len(step.spans)):
            self._generated += 1
            job = self._jobs[request]
            if job.booking.queued:
                self._fleet.first_token_seconds.append(self._fleet.now - job.arrival.seconds)
                self.member.dequeue(job.booking, computed=True)
            if request.ended:
                self._end(request)
        self._run()

    def _started(self, request: Request) -> None:
        self._reused += request.cached

    def _end(self, request: Request) -> None:
        job = self._jobs.pop(request)
        self.member.dequeue(job.booking, computed=True)
        self.member.release(job.booking)
        for action in job.then:
            action()

    def _fetch(self, request: Request) -> None:
        """The holder gives what it has when it is asked. A worker's fetches take turns on its link."""
        assert request.source
        holder = self._fleet.workers[request.source.worker_id]

        def begin() -> None:
            missing = request.holding.missing()
            pages = list(takewhile(lambda page: holder.pool.holds(request.keys[page[0]], page[1]), missing))
            seconds = len(pages) * PAGE_BYTES / PEER_BYTES_PER_SECOND
            self._link_free = max(self._link_free, self._fleet.now) + seconds
            self._fleet.after(self._link_free - self._fleet.now, partial(end, pages))

        def end(pages: list[tuple[int, int]]) -> None:
            for index, group in pages:
                self.pool.name(request.holding.add(index, group), request.keys[index])
            self.fetched_pages += len(pages)
            self.scheduler.fetched(request, whole=not request.holding.missing())
            self._run()

        fills = (job for other, job in holder._jobs.items() if other.id == request.id and not other.sampling)
        if fill := next(fills, None):
            fill.then.append(begin)
        else:
            begin()

    def _place(self, page: Page, tier: Tier | None) -> None:
        if not self._changes:
            self._fleet.after(BATCH_SECONDS, self._publish)
        self._changes[page_id(page.key, page.group)] = tier

    def _publish(self) -> None:
        self.member.index.apply(Update(False, page_records(self._changes)))
        self._changes = {}

    def _report(self) -> None:
        self._status_due = self._fleet.now + STATUS_SECONDS
        status = replace(
            NO_STATUS,
            running=self.scheduler.running,
            waiting=len(self.scheduler.waiting),
            queued_tokens=self.scheduler.queued_tokens(),
            prompt_tokens_computed=self.scheduler.prompt_tokens_computed,
            generation_tokens=self._generated,
            prompt_tokens_by_source={"device": self._reused, "peer": self.fetched_pages * PAGE_SIZE},
            prompt_tokens_per_second=self._tokens_per_second,
            step_seconds=STEP_SECONDS,
            peer_bytes_per_second=PEER_BYTES_PER_SECOND,
        )
        self.member.report(status)


class Fleet:
    def __init__(self, roles: list[Role], pages: int, policy: Policy = "cache-aware", speed: int = 1) -> None:
        """Each worker caches `pages` pages, and has the compute and the seats of `speed` GPUs."""
        self.now = 0.0
        self.first_token_seconds: list[float] = []
        self._events: list[tuple[float, int, Callable[[], None]]] = []
        self._numbers = count()
        like = replace(
            ANNOUNCE,
            capacity_bytes={"device": pages * PAGE_BYTES},
            step_tokens=STEP_TOKENS * speed,
            seats=SEATS * speed,
        )
        self.router = Router(like, policy)
        announces = [replace(like, worker_id=f"{role}-{number}", role=role) for number, role in enumerate(roles)]
        self.workers = {announce.worker_id: _Worker(self, announce, pages, speed) for announce in announces}

    def after(self, seconds: float, action: Callable[[], None]) -> None:
        heapq.heappush(self._events, (self.now + seconds, next(self._numbers), action))

    def replay(self, trace: Trace) -> Result:
        for arrival in trace.arrivals:
            self.after(arrival.seconds, partial(self._dispatch, arrival))
        while self._events:
            self.now, _, action = heapq.heappop(self._events)
            action()
        assert len(self.first_token_seconds) == len(trace.arrivals), "a request was never answered"
        workers = self.workers.values()
        return Result(
            trace.prompt_tokens,
            [worker.scheduler.prompt_tokens_computed for worker in workers],
            [worker.requests for worker in workers],
            sum(worker.fetched_pages for worker in workers) * PAGE_BYTES,
            self.first_token_seconds,
        )

    def _dispatch(self, arrival: Arrival) -> None:
        tokens, id = arrival.prompt_tokens, str(next(self._numbers))
        keys = arrival.keys[: (tokens - 1) // PAGE_SIZE]
        route = self.router.route(keys, tokens, arrival.answer_tokens, "auto")
        assert route
        answering, filling = self.router.book(route, keys, tokens)
        source = Source(route.source.announce.worker_id, "", 0, route.resume_pages) if route.source else None
        for booking in filter(None, (filling, answering)):
            worker_id = booking.member.announce.worker_id
            self.workers[worker_id].submit(_Job(arrival, booking), id, source)
            source = Source(worker_id, "", 0)
