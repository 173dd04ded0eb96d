"""The real scheduler and cache around a make-believe device.

Each block records the prefix whose KV it holds, and each step checks that it finds the right prefix behind every
position that it can see. Steps run when they are committed, which is as late as they can, so a page that is recycled
while a step in flight still reads it shows up as a wrong prefix.
"""

from collections import deque

from kvferry_engine.cache.layout import LayerCache, Layout
from kvferry_engine.cache.pool import Pool
from kvferry_engine.request import Request
from kvferry_engine.scheduler import Scheduler
from kvferry_engine.speculation.drafter import Guess
from kvferry_engine.step import SHORT_EXTENSION, STEPS_IN_FLIGHT
from kvferry_protocol.keys import page_id
from kvferry_protocol.messages import Sampling, Source

SOURCE = Source("holder", "127.0.0.1", 1)


def layout_of(*groups, page_size=16):
    """Each group is a reach and its number of layers."""
    return Layout([LayerCache(reach, 1, 8) for reach, layers in groups for _ in range(layers)], page_size, 2)


def next_token(tokens):
    return (sum(tokens[-3:]) + len(tokens)) % 5


class Guesser:
    """Drafts with great confidence, and is wrong now and then."""

    def __init__(self, dice, right=0.8):
        self.dice, self.right = dice, right

    def guess(self, tokens, most):
        supposed = list(tokens)
        for _ in range(self.dice.randint(0, most)):
            supposed.append(next_token(supposed) + (self.dice.random() > self.right))
        return [Guess(token, 0, 0.95**index) for index, token in enumerate(supposed[len(tokens) :])]


class Simulation:
    def __init__(self, layout, blocks, *, step_tokens, seats=16, verify=True, speculator=None):
        self.layout, self.step_tokens, self.verify = layout, step_tokens, verify
        self.pool = Pool(layout, blocks)
        self.pool.named = lambda page: self.published.add(page_id(page.key, page.group))
        self.pool.evicted = lambda page, spare: self.published.remove(page_id(page.key, page.group))
        self.published = set()
        self.fetching, self.requests, self.resumed = [], [], {}
        self.scheduler = Scheduler(
            self.pool,
            seats=min(seats, step_tokens),
            step_tokens=step_tokens,
            fetch=self.fetching.append,
            started=lambda request: self.resumed.__setitem__(request, request.computed),
            filled=lambda request: None,
            speculator=speculator,
        )
        self.flying = deque()
        self.accepted = self.rejected = 0
        self.tables, self.contents, self.truth = {}, {}, {}

    def add(self, prompt, max_tokens, *, fetch=False, tenant=""):
        """`max_tokens` of 0 only fills pages."""
        prompt = list(prompt if max_tokens else prompt[: len(prompt) - len(prompt) % self.layout.page_size])
        sampling = Sampling(max_tokens) if max_tokens else None
        source = SOURCE if fetch else None
        request = Request("", prompt, b"", sampling, len(prompt) + max_tokens, None, source, tenant)
        self.truth[request] = list(prompt)
        self.requests.append(request)
        self.scheduler.add(request)
        return request

    def fetch(self, request, share=1.0):
        """Bring `share` of the pages that a request lacks, and end its fetch."""
        self.fetching.remove(request)
        missing, size = request.holding.missing(), self.layout.page_size
        for index, group in missing[: int(len(missing) * share)]:
            page = request.holding.add(index, group)
            for position in range(index * size, (index + 1) * size) if self.verify else ():
                self._write(page.blocks, request, position)
            self.pool.name(page, request.keys[index])
        self.scheduler.fetched(request, whole=not request.holding.missing())

    def tick(self):
        while len(self.flying) < STEPS_IN_FLIGHT and (step := self.scheduler.schedule()):
            assert sum(end - start for _, start, end, _ in step.spans) <= self.step_tokens
            self.flying.append(step)
            self.check_bounds()
        if self.flying:
            step = self.flying.popleft()
            self.scheduler.commit(step, self._run(step))
            self.accepted += sum(draft.accepted for draft in step.drafts.values())
            self.rejected += sum(len(draft.tokens) - draft.accepted for draft in step.drafts.values())

    def drain(self, most_ticks=100_000):
        for _ in range(most_ticks):
            for request in list(self.fetching):
                self.fetch(request)
            if not self.flying and all(request.ended for request in self.requests):
                break
            self.tick()
        assert all(request.ended for request in self.requests), "a request starved"
        self.check_idle()

    def serve(self, prompt, max_tokens):
        """Run one request to its end, and return it with the number of tokens that it found cached."""
        request = self.add(prompt, max_tokens)
        self.drain()
        return request, self.resumed[request]

    def check_bounds(self):
        pool, in_flight = self.pool, STEPS_IN_FLIGHT * self.step_tokens
        assert pool.room >= 0
        assert pool.pinned_blocks <= pool.blocks - pool.room
        for request in self.scheduler.prompting + self.scheduler.decoding:
            ahead = min(SHORT_EXTENSION, self.step_tokens) if request.drafter else 0
            tokens = in_flight if request in self.scheduler.prompting else max(STEPS_IN_FLIGHT, ahead)
            for group, reach in enumerate(self.layout.reaches):
                assert request.holding.held(group) <= reach.most_pages(
                    request.max_length, tokens, self.layout.page_size
                )

    def check_idle(self):
        pool = self.pool
        assert (pool.room, pool.pinned_pages, pool.pinned_blocks, self.scheduler.running) == (pool.blocks, 0, 0, 0)
        cached = [page for pages in pool._cached for page in pages.values()]
        assert sorted(pool._free + [block for page in cached for block in page.blocks]) == list(range(pool.blocks))
        assert {*pool._idle, *pool._spare} == set(cached)
        assert self.published == set(pool.page_ids())

    def _write(self, blocks, request, position):
        for part, block in enumerate(blocks):
            self.contents[block, position % self.layout.page_size] = part, self.truth[request][: position + 1]

    def _run(self, step):
        size, tokens = self.layout.page_size, []
        for seat, index, group, page in step.new_pages:
            self.tables[seat, group, index] = page.blocks
        for request, start, end, samples in step.spans:
            truth = self.truth[request]
            if draft := step.drafts.get(request):
                assert truth == request.tokens
                truth += draft.tokens
            for group, reach in enumerate(self.layout.reaches if self.verify else ()):
                for position in range(start, end):
                    self._write(self.tables[request.seat, group, position // size], request, position)
                for position in range(reach.first_visible(start), end):
                    for part, block in enumerate(self.tables[request.seat, group, position // size]):
                        assert self.contents[block, position % size] == (part, truth[: position + 1])
            if draft:
                tokens += [next_token(truth[: position + 1]) for position in range(start, end)]
                truth[start + 1 :] = draft.confirmed(tokens[start - end :])
            elif samples:
                assert end == len(truth)
                truth.append(next_token(truth))
                tokens.append(truth[-1])
        return tokens
