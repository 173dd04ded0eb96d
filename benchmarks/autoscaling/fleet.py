"""Workers in simulated time, request by request, and the `/fleet` that they would show.

Prefill lets cheap prompts overtake, as the engine does. Decode reserves a request's whole KV when it is
admitted, before prefill is done, and its steps lengthen with the KV that they read. Each request goes to the least
loaded worker of each role. Decode never helps with prompts, and transfer hides behind computing. A worker is paid for
from when it is asked for until it has drained.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numba import njit

from benchmarks.autoscaling.day import Day
from kvferry_operator.autoscaling.reading import Reading, Report, Totals, Worker
from kvferry_protocol.settings import Role

# Round numbers for an 8B model in 16 bits on an 80 GB GPU: 128 KiB of KV a token, read at 2.6 TB/s.
TOKENS_PER_SECOND = 10_000.0
STEP_SECONDS = 0.01
STEP_SECONDS_PER_TOKEN = 5e-8
CACHE_TOKENS = 400_000
SEATS = 256
OVERTAKING = 4  # a prompt lets this many times its own tokens go first
STARTUP_SECONDS = 120.0
TICK_SECONDS = 0.1
MOST_WORKERS = 128
QUEUE_REQUESTS = 512  # past this a worker refuses a request, which then misses its targets

_WORKER = np.dtype(
    [(name, float) for name in ("ready_at", "queued", "computed", "reserved", "reading", "made")]
    + [(name, np.int64) for name in ("requests", "admitted")]
    + [("wanted", bool)],
    align=True,
)
_REQUEST = np.dtype(
    [(name, float) for name in ("size", "turn", "to_fill", "to_make", "first_at", "last_at")], align=True
)


class Outcome(NamedTuple):
    met: float  # the share of requests that met both targets
    worker_hours: float


class Fleet:
    def __init__(self, day: Day, prefills: int, decodes: int) -> None:
        self.now = 0.0
        self._day = day
        self._next = 0
        self._worker_seconds = 0.0
        self._requests = np.zeros(len(day.seconds), _REQUEST)
        self._requests["to_fill"], self._requests["to_make"] = day.new_tokens, day.answer_tokens
        self._requests["size"] = day.prompt_tokens + day.answer_tokens
        self._requests["first_at"] = self._requests["last_at"] = np.inf
        self._workers = {role: np.zeros(MOST_WORKERS, _WORKER) for role in ("prefill", "decode")}
        self._held = np.zeros((2, MOST_WORKERS, QUEUE_REQUESTS), np.int64)  # each worker's requests, oldest first
        self._workers["prefill"]["wanted"][:prefills] = self._workers["decode"]["wanted"][:decodes] = True
        self._used = max(prefills, decodes)

    def replicas(self, role: Role) -> int:
        return int(self._workers[role]["wanted"].sum())

    def scale(self, role: Role, replicas: int) -> None:
        """Like a Deployment, it removes the newest first, and never takes back one that drains."""
        workers, more = self._workers[role], replicas - self.replicas(role)
        if more > 0:
            free = np.flatnonzero(~workers["wanted"] & (workers["requests"] == 0))[:more]
            workers["wanted"][free], workers["ready_at"][free] = True, self.now + STARTUP_SECONDS
            self._used = max(self._used, int(free[-1]) + 1)
        elif more < 0:
            wanted = np.flatnonzero(workers["wanted"])
            workers["wanted"][wanted[np.argsort(workers["ready_at"][wanted])][more:]] = False

    def advance(self, seconds: float) -> None:
        prefills, decodes = (workers[: self._used] for workers in self._workers.values())
        ticks = round(seconds / TICK_SECONDS)
        self._next, paid = _run(
            self.now, ticks, self._next, self._day.seconds, self._requests, prefills, decodes, self._held
        )
        self._worker_seconds += paid
        self.now += seconds

    def reading(self) -> Reading:
        workers = []
        for role in ("prefill", "decode"):
            for number, row in enumerate(self._workers[role][: self._used].tolist()):
                ready_at, queued, computed, reserved, reading, made, requests, admitted, wanted = row
                if requests or (wanted and ready_at <= self.now):
                    worker = Worker(
                        f"{role}-{number}-{ready_at}",
                        role,
                        running=admitted,
                        waiting=requests - admitted,
                        seats=SEATS,
                        queued_tokens=round(queued),
                        kv_cache_usage=reserved / CACHE_TOKENS,
                        prompt_tokens_computed=round(computed),
                        generation_tokens=round(made),
                        prompt_tokens_per_second=TOKENS_PER_SECOND,
                        step_seconds=STEP_SECONDS + STEP_SECONDS_PER_TOKEN * reading,
                        draining=not wanted,
                    )
                    workers.append(worker)
        return Reading(self.now, [Report(Totals("gateway"), workers)])

    def late(self, first_token_seconds: float) -> float:
        """The share of the day's requests that have already missed this target."""
        waited = np.minimum(self._requests["first_at"], self.now) - self._day.seconds
        return float((waited > first_token_seconds).mean())

    def finish(self, first_token_seconds: float, inter_token_seconds: float) -> Outcome:
        """The last requests get ten minutes to end, which are not paid for."""
        hours = self._worker_seconds / 3600
        self.advance(600)
        first, last = self._requests["first_at"], self._requests["last_at"]
        ended = np.isfinite(last)
        prompt = first[ended] - self._day.seconds[ended] <= first_token_seconds
        steady = (last[ended] - first[ended]) / self._day.answer_tokens[ended] <= inter_token_seconds
        return Outcome(float((prompt & steady).sum() / len(ended)), hours)


@njit
def _run(start, ticks, following, arrivals, requests, prefills, decodes, held):  # type: ignore[no-untyped-def]
    paid = 0
    for tick in range(ticks):
        now = start + tick * TICK_SECONDS
        while following < len(requests) and arrivals[following] <= now:
            prefill, decode = _least_loaded(prefills, now), _least_loaded(decodes, now)
            if prefill >= 0 and decode >= 0:
                filler, answerer = prefills[prefill], decodes[decode]
                held[0, prefill, filler.requests] = held[1, decode, answerer.requests] = following
                requests[following].turn = filler.computed + filler.queued + OVERTAKING * requests[following].to_fill
                filler.requests += 1
                filler.queued += requests[following].to_fill
                answerer.requests += 1
                answerer.queued += requests[following].size
            following += 1
        for number in range(len(prefills)):
            filler, answerer = prefills[number], decodes[number]
            paid += int(filler.wanted or filler.requests > 0) + int(answerer.wanted or answerer.requests > 0)
            if filler.requests:
                _fill(filler, held[0, number], requests)
            if answerer.requests:
                _answer(answerer, held[1, number], requests, now + TICK_SECONDS)
    return following, paid * TICK_SECONDS


@njit(inline="always")
def _least_loaded(workers, now):  # type: ignore[no-untyped-def]
    best, least = -1, np.inf
    for number in range(len(workers)):
        worker = workers[number]
        takes = worker.wanted and worker.ready_at <= now and worker.requests < QUEUE_REQUESTS
        if takes and worker.queued + worker.reserved < least:
            best, least = number, worker.queued + worker.reserved
    return best


@njit(inline="always")
def _fill(worker, held, requests):  # type: ignore[no-untyped-def]
    budget = TOKENS_PER_SECOND * TICK_SECONDS
    while worker.requests and budget > 0:
        place = 0
        for other in range(1, worker.requests):
            if requests[held[other]].turn < requests[held[place]].turn:
                place = other
        request = requests[held[place]]
        tokens = min(budget, request.to_fill)
        budget -= tokens
        request.to_fill -= tokens
        worker.queued -= tokens
        worker.computed += tokens
        if not request.to_fill:
            worker.requests -= 1
            held[place] = held[worker.requests]


@njit(inline="always")
def _answer(worker, held, requests, end):  # type: ignore[no-untyped-def]
    tokens = TICK_SECONDS / (STEP_SECONDS + STEP_SECONDS_PER_TOKEN * worker.reading)
    kept, admitted = 0, worker.admitted
    for place in range(worker.requests):
        number = held[place]
        request, size = requests[number], requests[number].size
        if place == admitted and worker.admitted < SEATS and worker.reserved + size <= CACHE_TOKENS:
            admitted += 1
            worker.admitted += 1
            worker.reserved += size
            worker.queued -= size
        if place < admitted and not request.to_fill:
            if request.first_at == np.inf:
                request.first_at = end
                worker.reading += size
            else:
                request.to_make -= tokens
                worker.made += tokens
            if request.to_make <= 0:
                request.last_at = end + request.to_make / tokens * TICK_SECONDS
                worker.admitted -= 1
                worker.reserved -= size
                worker.reading -= size
                continue
        held[kept] = number
        kept += 1
    worker.requests = kept
