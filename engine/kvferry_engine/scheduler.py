"""Decides which tokens each step computes. Plain Python over integers; it knows no model and no device.

A request waits, is admitted with room reserved for its whole prompt, may fetch, has its prompt computed in chunks, and
then decodes. Only the growth of an answer can run out of room, and then the youngest request is preempted. Steps are
scheduled before the one before them is committed, so a request keeps its seat and pages while any of them is in flight.

Tenants take turns by tokens served. Within a tenant, prompts go by rank, and short ones may pass a long one.
"""

from __future__ import annotations

from bisect import insort
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count
from operator import attrgetter

from kvferry_engine.cache.holding import Holding
from kvferry_engine.cache.pool import Page, Pool
from kvferry_engine.fairness import Account, Accounts, displaced, last_in_line
from kvferry_engine.request import Request
from kvferry_protocol.keys import shared_pages
from kvferry_protocol.reach import resume_point

STEPS_IN_FLIGHT = 2
SHORT_EXTENSION = 16  # tokens that go ahead of longer prompts, and can run as rows of a decode batch
_WORTH_WAITING = 64  # tokens of prefix that a request waits for another to compute, rather than compute them too

# A prompt can be overtaken by later ones of this many times its own uncached tokens in all, and by no more.
_PATIENCE = 4

_by_arrival = attrgetter("arrival")
_by_rank = attrgetter("rank")

Span = tuple[Request, int, int, bool]  # the request, its first position and the one after its last, whether it samples


@dataclass(slots=True)
class Step:
    spans: list[Span] = field(default_factory=list)
    new_pages: list[tuple[int, int, int, Page]] = field(default_factory=list)  # seat, index, group, page


class Scheduler:
    def __init__(
        self,
        pool: Pool,
        *,
        seats: int,
        step_tokens: int,
        fetch: Callable[[Request], None],
        started: Callable[[Request], None],
        filled: Callable[[Request], None],
        holds: Callable[[bytes, int], bool] | None = None,
        capture_rows: int = 0,
    ) -> None:
        """`fetch` must bring a request's missing pages, and then call `fetched`. The next two report progress.

        `holds(key, group)` says whether any of the worker's tiers has a page; by default there is only the pool.
        A step has at most `capture_rows` rows of requests that want captures, which must do for one for each seat.
        """
        self.pool = pool
        self.prompting: list[Request] = []  # admitted, until the last of the prompt is committed
        self.decoding: list[Request] = []  # from when the last of the prompt is scheduled
        self.seats = seats
        self.preemptions = 0
        self.prompt_tokens_computed = 0
        self._step_tokens, self._capture_rows = step_tokens, capture_rows
        self._page_size = pool.layout.page_size
        self._fetch, self._started, self._filled = fetch, started, filled
        self._holds = holds or pool.holds
        self._accounts = Accounts()
        self._arrived_tokens = 0
        self._free_seats = list(reversed(range(seats)))
        self._leaving = 0
        self._costs: dict[Request, int] = {}  # of those that did not fit; planning a long prompt at every step is slow
        self._arrivals = count()

    @property
    def running(self) -> int:
        return self.seats - len(self._free_seats)

    @property
    def waiting(self) -> list[Request]:
        return [request for account in self._accounts.values() for request in account.waiting]

    def queued_tokens(self) -> int:
        admitted = sum(r.prompt_end - (r.cached if r.fetching else r.computed) for r in self.prompting)
        return admitted + sum(len(request.tokens) for request in self.waiting)

    def add(self, request: Request) -> None:
        request.arrival = next(self._arrivals)
        request.extend_keys(self._page_size)
        uncached = len(request.tokens) - self._cached_pages(request) * self._page_size
        if not uncached:
            self._fill_from_cache(request)
            return
        # Cheap prompts, and so cache hits, go first. Each arrival ages those that wait by its own size.
        request.rank = self._arrived_tokens + _PATIENCE * uncached
        self._arrived_tokens += uncached
        request.account = self._accounts.join(request.tenant, self.prompting)
        request.short = uncached <= self._step_tokens
        insort(request.account.waiting, request, key=_by_rank)

    def cancel(self, request: Request) -> None:
        request.ended = True
        if request.seat >= 0:
            self._leave(request)
        else:
            request.account.waiting.remove(request)

    def preempt(self, request: Request) -> None:
        """Take a request's seat and pages, if it has any. What it computed stays cached until the room is needed."""
        if request.seat >= 0 and not request.leaving:
            self.preemptions += 1
            self._leave(request)

    def fetched(self, request: Request, *, whole: bool) -> None:
        """End a fetch. After a partial one the request is admitted anew, at whatever resume point the cache gives."""
        request.fetching = False
        if not request.leaving:  # a preempted request fetches again when it is back
            request.device_only, request.source = not whole and not request.source, None
        if not whole:
            self._leave(request)
        elif request.computed == request.prompt_end and not request.leaving:
            self._start(request)
            self._end_prompt(request)
        self._land(request)

    def schedule(self) -> Step | None:
        step = Step()
        if self._schedule_answers(step):
            for account in self._accounts.in_turn():
                if not self._admit(account):
                    break
        self._schedule_prompts(step)
        for request, start, end, _ in step.spans if len(self._accounts) > 1 else ():
            request.account.served += end - start
        return step if step.spans else None

    def commit(self, step: Step, tokens: Sequence[int]) -> list[Request]:
        """Take the token of each span that samples, in order. Returns the requests that grew by one."""
        grown = []
        sampled = iter(tokens)
        for request, start, end, samples in step.spans:
            request.computed = min(end, len(request.tokens))  # a cancelled request did not take its last sample
            if end // self._page_size > len(request.keys):
                request.extend_keys(self._page_size)
            request.holding.advance(request.computed)
            if start < request.prompt_end:
                self._commit_prompt(request, start, end)
            if samples:
                token = next(sampled)
                if not request.ended:
                    self._append(request, token)
                    grown.append(request)
            self._land(request)
        return grown

    def _schedule_answers(self, step: Step) -> bool:
        """Give each answer its next token, oldest first. False if any had to wait for room."""
        roomy = True
        for request in self.decoding.copy():  # making room may preempt any of them
            position = request.scheduled
            if position + 1 >= request.max_length or request.paused or request.leaving or request.seat < 0:
                continue
            if position % self._page_size == 0 and not self._make_room(request):
                roomy = False
                continue
            self._add_span(step, request, position + 1, samples=True)
        return roomy

    def _make_room(self, request: Request) -> bool:
        while self.pool.room < self.pool.layout.lanes:
            if self._leaving or (last := last_in_line(self.decoding + self.prompting)) is request:
                return False
            self.preempt(last)
        return True

    def _admit(self, account: Account) -> bool:
        """Admit a tenant's requests in order of rank. False if one must wait, which holds up the tenants after it."""
        passing = False
        for request in account.waiting.copy() if self._free_seats else account.waiting:
            if (passing and not request.short) or request.paused or (self._free_seats and self._follows(request)):
                continue
            if not self._free_seats:
                self._displace(request)
                return False
            # Room reserved long before its use would only push cached pages out.
            if request.source or self._tokens_ahead(request) < self._step_tokens:
                if self._seat(request):
                    account.waiting.remove(request)
                    continue
                if self._displace(request) or self._fits_but_for_later_ones(request):
                    return False
            if request.short:
                return False
            passing = True
        return not passing

    def _tokens_ahead(self, request: Request) -> int:
        ahead = (
            other for other in self._computable() if other.account is request.account and other.rank <= request.rank
        )
        return sum(other.prompt_end - other.scheduled for other in ahead if other.short or not request.short)

    def _fits_but_for_later_ones(self, request: Request) -> bool:
        """Until then, to be passed costs a request nothing. From then on nobody passes, so that it cannot starve."""
        later = (other for other in {*self.prompting, *self.decoding} if other.rank > request.rank)
        pages = sum(len(other.tokens) // self._page_size + 3 for other in later)  # with one in flight, and one spare
        return bool(self._leaving) or self._costs[request] <= self._room() + pages * self.pool.layout.lanes

    def _displace(self, request: Request) -> bool:
        if len(self._accounts) < 2 or self._leaving:
            return False
        if answer := displaced(request, self.decoding, self._step_tokens, for_seat=not self._free_seats):
            self.preempt(answer)
        return answer is not None

    def _room(self) -> int:
        """Without a page to spare for each answer, a new request would be preempted as soon as it ran."""
        return self.pool.room - len(self.decoding) * self.pool.layout.lanes

    def _follows(self, request: Request) -> bool:
        """Whether an admitted request is about to bring a prefix that this one shares."""
        reusable = request.reusable_pages(self._page_size)
        for leader in self.prompting if reusable * self._page_size >= _WORTH_WAITING else ():
            most = min(reusable, leader.prompt_end // self._page_size)
            shared = min(shared_pages(request.keys, leader.keys), most)
            tokens = shared * self._page_size
            coming = leader.computed < tokens or (leader.fetching and leader.holding.awaits(shared - 1))
            if coming and tokens - leader.cached >= _WORTH_WAITING and not leader.paused:
                leader.holding.resume_points.add(shared)
                return True
        return False

    def _seat(self, request: Request) -> bool:
        """Admit a request if the pool has room for it."""
        room = self._room()
        if self._costs.get(request, 0) > max(room, 0):
            return False
        page_size, length = self._page_size, len(request.tokens)
        request.extend_keys(page_size)
        reusable, cached = request.reusable_pages(page_size), self._cached_pages(request)
        if cached * page_size == length:
            self._fill_from_cache(request)
            return True
        offered = request.source.pages if request.source else 0
        point = max(cached, reusable if offered is None else min(offered, reusable))
        holding = Holding(self.pool, request.keys, point, length, STEPS_IN_FLIGHT * self._step_tokens)
        if holding.cost > room:
            self._costs[request] = holding.cost
            return False
        holding.acquire()
        # A repeat of this prompt resumes before its last token, and a chat's next turn may part from it sooner.
        end = length // page_size
        holding.resume_points |= {self._branch_point(request.keys[:reusable]), max(end - 1, 0), end}
        request.holding, request.seat = holding, self._free_seats.pop()
        request.cached, request.prompt_end = cached * page_size, length
        request.scheduled = request.computed = point * page_size
        request.short = length - request.computed <= self._step_tokens
        request.account.seats += 1
        insort(self.prompting, request, key=_by_rank)
        request.fetching, request.device_only = bool(holding.missing()), False
        if request.fetching:
            request.in_flight += 1
            self._fetch(request)
        else:
            request.source = None
        return True

    def _cached_pages(self, request: Request) -> int:
        keys = request.keys[: request.reusable_pages(self._page_size)]
        holds = self.pool.holds if request.device_only else self._holds
        return resume_point(self.pool.layout.reaches, keys, self._page_size, holds)

    def _branch_point(self, keys: list[bytes]) -> int:
        """How many of these pages an earlier request shared, even if what resuming there needs is gone."""
        groups = range(len(self.pool.layout.groups))
        return next((n for n in range(len(keys), 0, -1) if any(self._holds(keys[n - 1], group) for group in groups)), 0)

    def _fill_from_cache(self, request: Request) -> None:
        holding = Holding(self.pool, request.keys, len(request.keys), len(request.tokens), 0)
        holding.acquire()
        holding.release()  # which makes the pages recent, so that they are still there when decode asks
        request.computed, request.ended = len(request.tokens), True
        self._start(request)
        self._filled(request)

    def _schedule_prompts(self, step: Step) -> None:
        budget = self._step_tokens - len(step.spans)
        ready = [request for request in self._computable() if request.scheduled < request.prompt_end]
        ready.sort(
            key=lambda request: (request.account.served, request.prompt_end - request.scheduled > SHORT_EXTENSION)
        )
        # A long prompt leaves up to half of the step to its tenant's short ones.
        kept = sum(r.prompt_end - r.scheduled for r in ready if r.short and r.account is ready[0].account)
        kept = min(kept, budget // 2)
        for request in ready:
            end = min(request.prompt_end, request.scheduled + budget - (0 if request.short else kept))
            if request.tracks:
                end = min(end, self._capture_limit(step, request))
            if end <= request.scheduled:
                continue
            kept = max(kept - (end - request.scheduled), 0) if request.short else kept
            self._start(request)
            budget -= end - request.scheduled
            samples = end == request.prompt_end and request.sampling is not None
            self._add_span(step, request, end, samples=samples, first=request.scheduled == request.computed)
            if samples:
                insort(self.decoding, request, key=_by_arrival)

    def _computable(self) -> Iterator[Request]:
        return (request for request in self.prompting if not (request.fetching or request.paused))

    def _capture_limit(self, step: Step, request: Request) -> int:
        """The position up to which the step has room for a request's captures."""

        def first(request: Request, start: int) -> int:
            return max(start, min(track.scheduled for track in request.tracks))

        used = sum(max(end - first(other, start), 0) for other, start, end, _ in step.spans if other.tracks)
        return first(request, request.scheduled) + self._capture_rows - used

    def _add_span(self, step: Step, request: Request, end: int, *, samples: bool, first: bool = False) -> None:
        holding = request.holding
        if first or end > holding.page_count * self._page_size:
            holding.grow(end)
            step.new_pages += [(request.seat, *entry) for entry in holding.unlisted()]
        step.spans.append((request, request.scheduled, end, samples))
        request.scheduled = end
        request.in_flight += 1

    def _start(self, request: Request) -> None:
        if not request.started:
            request.started = True
            self._started(request)

    def _commit_prompt(self, request: Request, start: int, end: int) -> None:
        self.prompt_tokens_computed += end - start
        if end == request.prompt_end and not request.leaving:
            self._end_prompt(request)

    def _end_prompt(self, request: Request) -> None:
        request.holding.end_reservation()
        self._costs.clear()
        self.prompting.remove(request)
        if request.sampling is None:
            request.ended = True
            self._leave(request)
            self._filled(request)

    def _append(self, request: Request, token: int) -> None:
        assert request.sampling is not None
        request.tokens.append(token)
        if token in request.sampling.stop_token_ids:
            request.finish_reason = "stop"
        elif len(request.tokens) >= request.max_length:
            request.finish_reason = "length"
        else:
            return
        request.ended = True
        self._leave(request)

    def _leave(self, request: Request) -> None:
        """Schedule no more of a request. Unless it has ended, it will wait to be admitted again."""
        if request.leaving:
            return
        request.leaving = True
        self._leaving += 1
        if request.interrupt:
            request.interrupt()
        for requests in (self.prompting, self.decoding):
            if request in requests:
                requests.remove(request)
        if not request.in_flight:
            self._unseat(request)

    def _land(self, request: Request) -> None:
        request.in_flight -= 1
        if request.leaving and not request.in_flight:
            self._unseat(request)

    def _unseat(self, request: Request) -> None:
        request.holding.release()
        self._costs.clear()
        self._free_seats.append(request.seat)
        request.seat, request.leaving = -1, False
        request.account.seats -= 1
        self._leaving -= 1
        if not request.ended:
            insort(request.account.waiting, request, key=_by_rank)
