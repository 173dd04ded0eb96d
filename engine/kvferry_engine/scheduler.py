"""Decides which tokens each step computes. Plain Python over integers; it knows no model and no device.

A request waits, is admitted with room reserved for its whole prompt, may fetch, has its prompt computed in chunks, and
then decodes. Only the growth of an answer can run out of room, and then the youngest request is preempted. Steps are
scheduled before the one before them is committed, so a request keeps its seat and pages while any of them is in flight.
A step with drafts is the exception: it is alone in flight, since only its commit says how far each answer got.

Tenants take turns by tokens served. Within a tenant, prompts go by rank, and short ones may pass a long one.
"""

from __future__ import annotations

from bisect import insort
from collections.abc import Callable, Iterator, Sequence
from itertools import count, islice
from operator import attrgetter

from kvferry_engine.cache.holding import Holding
from kvferry_engine.cache.pool import Pool
from kvferry_engine.chunks import chunks
from kvferry_engine.fairness import Account, Accounts, displaced, last_in_line
from kvferry_engine.prefixes import Prefixes
from kvferry_engine.request import Request
from kvferry_engine.speculation.speculator import Speculator
from kvferry_engine.step import SHORT_EXTENSION, STEPS_IN_FLIGHT, Draft, Step

__all__ = ["SHORT_EXTENSION", "STEPS_IN_FLIGHT", "Scheduler", "Step"]

# A prompt can be overtaken by later ones of this many times its own uncached tokens in all, and by no more.
_PATIENCE = 4

_by_arrival = attrgetter("arrival")
_by_rank = attrgetter("rank")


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
        speculator: Speculator | None = None,
    ) -> None:
        """`fetch` must bring a request's missing pages, and then call `fetched`. The next two report progress.

        `holds(key, group)` says whether any of the worker's tiers has a page; by default there is only the pool.
        A step has at most `capture_rows` rows of requests that want captures, which must do for one for each seat.
        """
        self.pool = pool
        self.prompting: list[Request] = []  # admitted, until the last of the prompt is committed
        self.decoding: list[Request] = []  # from when the last of the prompt is scheduled
        self.seats = seats
        self.rows_beside_answers = step_tokens  # the most that prompts add to a step that answers wait for
        self.preemptions = 0
        self.prompt_tokens_computed = 0
        self._step_tokens, self._capture_rows = step_tokens, capture_rows
        self._page_size = pool.layout.page_size
        self._fetch, self._started, self._filled = fetch, started, filled
        self._prefixes = Prefixes(pool, holds or pool.holds)
        self._speculator = speculator
        self._flying = 0
        self._drafting = False  # the step in flight has drafts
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
        uncached = len(request.tokens) - self._prefixes.cached_pages(request) * self._page_size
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
        speculator = self._speculator
        if self._drafting or (self._flying and speculator and speculator.pays and not self._unscheduled()):
            return None
        step = Step()
        if self._schedule_answers(step):
            for account in self._accounts.in_turn():
                if not self._admit(account):
                    break
        self._schedule_prompts(step)
        if not step.spans:
            return None
        if speculator and not step.prompt_rows:  # beside a prompt, a draft would only take its rows
            self._speculate(step, speculator)
        for request, start, end, _ in step.spans if len(self._accounts) > 1 else ():
            request.account.served += end - start
        self._flying += 1
        return step

    def commit(self, step: Step, tokens: Sequence[int]) -> list[Request]:
        """Take the token of each row that samples, in order. Returns the requests that grew."""
        self._flying, self._drafting = self._flying - 1, False
        grown, sampled, drafts = [], iter(tokens), step.drafts
        for request, start, end, samples in step.spans:
            if drafts and request in drafts:
                if self._commit_draft(request, drafts[request], list(islice(sampled, end - start))):
                    grown.append(request)
            else:
                self._advance(request, end)
                if start < request.prompt_end:
                    self.prompt_tokens_computed += end - start
                    if end == request.prompt_end and not request.leaving:
                        self._end_prompt(request)
                if samples:
                    token = next(sampled)
                    if not request.ended:
                        self._append(request, token)
                        grown.append(request)
            self._land(request)
        return grown

    def _schedule_answers(self, step: Step) -> bool:
        """Give each answer its next token, oldest first. False if any had to wait for room."""
        roomy, spans, page_size, context = True, step.spans, self._page_size, 0
        for request in self.decoding.copy():  # making room may preempt any of them
            position = request.scheduled
            if position + 1 >= request.max_length or request.paused or request.leaving or request.seat < 0:
                continue
            if position == request.holding.page_count * page_size:
                if not self._make_room(request):
                    roomy = False
                    continue
                self._grow(step, request, position + 1)
            spans.append((request, position, position + 1, True))
            request.scheduled = position + 1
            request.in_flight += 1
            context += position
        step.answer_rows, step.context = len(spans), context
        return roomy

    def _speculate(self, step: Step, speculator: Speculator) -> None:
        if self._flying:
            speculator.watch(step)
            return
        drafts = speculator.drafts(step)
        for index, (request, start, end, _) in enumerate(step.spans if drafts else ()):
            if draft := drafts.get(request):
                last = end + len(draft.tokens)
                pages = -(-last // self._page_size) - request.holding.page_count
                if pages > 0 and pages * self.pool.layout.lanes > self._room():
                    continue  # nobody is preempted for a guess
                self._grow(step, request, last)
                step.spans[index], step.drafts[request], request.scheduled = (request, start, last, True), draft, last
                step.answer_rows += len(draft.tokens)
        self._drafting = bool(step.drafts)

    def _commit_draft(self, request: Request, draft: Draft, samples: list[int]) -> bool:
        """The KV of wrong guesses lies past `computed`, where no page is named and the next step writes over it."""
        length = len(request.tokens)
        for token in draft.confirmed(samples):
            if not request.ended:
                self._append(request, token)
        draft.accepted = max(len(request.tokens) - length - 1, 0)
        request.scheduled = length + draft.accepted
        self._advance(request, request.scheduled)
        return len(request.tokens) > length

    def _advance(self, request: Request, end: int) -> None:
        length = len(request.tokens)
        request.computed = computed = end if end < length else length  # a cancelled one did not take its last sample
        if computed >= request.holding.next_change:
            request.extend_keys(self._page_size)
            request.holding.advance(computed)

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
            if (passing and not request.short) or request.paused:
                continue
            if self._free_seats and self._prefixes.follows(request, self.prompting):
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

    def _seat(self, request: Request) -> bool:
        """Admit a request if the pool has room for it."""
        room = self._room()
        if self._costs.get(request, 0) > max(room, 0):
            return False
        page_size, length = self._page_size, len(request.tokens)
        request.extend_keys(page_size)
        reusable, cached = request.reusable_pages(page_size), self._prefixes.cached_pages(request)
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
        holding.resume_points |= {self._prefixes.branch_point(request.keys[:reusable]), max(end - 1, 0), end}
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

    def _fill_from_cache(self, request: Request) -> None:
        holding = Holding(self.pool, request.keys, len(request.keys), len(request.tokens), 0)
        holding.acquire()
        holding.release()  # which makes the pages recent, so that they are still there when decode asks
        request.computed, request.ended = len(request.tokens), True
        self._start(request)
        self._filled(request)

    def _schedule_prompts(self, step: Step) -> None:
        budget = self._step_tokens - len(step.spans)
        if step.spans:
            budget = min(budget, self.rows_beside_answers)
        for request, end in chunks(step, self._unscheduled(), budget, self._capture_rows):
            self._start(request)
            self._grow(step, request, end)
            samples = end == request.prompt_end and request.sampling is not None
            step.spans.append((request, request.scheduled, end, samples))
            step.prompt_rows += end - request.scheduled
            request.scheduled = end
            request.in_flight += 1
            if samples:
                insort(self.decoding, request, key=_by_arrival)

    def _computable(self) -> Iterator[Request]:
        return (request for request in self.prompting if not (request.fetching or request.paused))

    def _unscheduled(self) -> list[Request]:
        return [request for request in self._computable() if request.scheduled < request.prompt_end]

    @staticmethod
    def _grow(step: Step, request: Request, end: int) -> None:
        request.holding.grow(end)
        step.new_pages += [(request.seat, *entry) for entry in request.holding.unlisted()]

    def _start(self, request: Request) -> None:
        if not request.started:
            request.started = True
            self._started(request)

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
