"""The step loop, and the life of a request from a gateway's message to its last token.

Everything here runs on the event loop's thread, so the scheduler and the cache need no locks.
"""

from __future__ import annotations

import asyncio
from collections import defaultdict, deque
from collections.abc import Callable

from kvferry_engine.cache.pool import Pool
from kvferry_engine.loading import Loaded
from kvferry_engine.request import Request
from kvferry_engine.scheduler import STEPS_IN_FLIGHT, Scheduler, Step
from kvferry_engine.signals import Signal
from kvferry_engine.transfer.ferry import Ferry
from kvferry_protocol.keys import root_key
from kvferry_protocol.logs import log
from kvferry_protocol.messages import Accepted, Failed, Fill, Filled, Generate, Message, Output, Started, Status, Tokens

Send = Callable[[Message], None]


class Engine:
    def __init__(self, loaded: Loaded) -> None:
        self.loaded = loaded
        self.pool = Pool(loaded.arena.layout, loaded.sizes.blocks)
        self.scheduler = Scheduler(
            self.pool,
            seats=loaded.limits.seats,
            step_tokens=loaded.limits.tokens,
            fetch=self._fetch,
            started=self._started,
            filled=self._filled,
        )
        self.requests: dict[str, Request] = {}
        self.ferry: Ferry | None = None  # None where pages cannot be transferred
        self.progress = Signal()  # after anything that may have cached a page or ended a request
        self._generation_tokens = 0
        self._wake = asyncio.Event()
        self._tasks = asyncio.TaskGroup()

    def submit(self, message: Fill | Generate, send: Send) -> None:
        if refusal := self._refusal(message):
            log.info("request %s refused: %s", message.id, refusal.message)
            send(refusal)
            return
        tokens, root = message.tokens, root_key(self.loaded.fingerprint, message.salt)
        if isinstance(message, Fill):
            whole = len(tokens) - len(tokens) % self.pool.layout.page_size
            request = Request(message.id, tokens[:whole], root, None, whole, send)
        else:
            max_length = min(len(tokens) + message.sampling.max_tokens, self.loaded.sizes.max_model_len)
            source = message.source if self.ferry else None
            request = Request(message.id, list(tokens), root, message.sampling, max_length, send, source)
        self.requests[request.id] = request
        send(Accepted(request.id))
        self.scheduler.add(request)
        self._wake.set()

    def cancel(self, request: Request) -> None:
        log.info("request %s cancelled", request.id)
        del self.requests[request.id]
        self.scheduler.cancel(request)
        self._wake.set()

    @property
    def idle(self) -> bool:
        return not self.requests and not self.scheduler.running

    def status(self) -> Status:
        scheduler, pool, ferry = self.scheduler, self.pool, self.ferry
        return Status(
            running=scheduler.running,
            waiting=len(scheduler.waiting),
            queued_tokens=scheduler.queued_tokens(),
            pinned_pages=pool.pinned_pages + (ferry.slab.pinned_pages if ferry else 0),
            kv_cache_usage=pool.pinned_blocks / pool.blocks,
            prompt_tokens_computed=scheduler.prompt_tokens_computed,
            generation_tokens=self._generation_tokens,
            preemptions=scheduler.preemptions,
            kv_bytes_sent=ferry.holder.bytes_sent if ferry else 0,
            kv_bytes_received=ferry.fetcher.bytes_received if ferry else 0,
            fetch_failures=ferry.fetcher.failures if ferry else 0,
        )

    async def run(self) -> None:
        flying: deque[tuple[Step, asyncio.Future[list[int]]]] = deque()
        async with self._tasks:
            while True:
                await self._wake.wait()
                self._wake.clear()
                while flying and flying[0][1].done():
                    step, result = flying.popleft()
                    self._commit(step, result.result())
                while len(flying) < STEPS_IN_FLIGHT and (next_step := self.scheduler.schedule()):
                    result = asyncio.wrap_future(self.loaded.runner.submit(next_step))
                    result.add_done_callback(lambda _: self._wake.set())
                    flying.append((next_step, result))
                self.progress.notify()

    def _refusal(self, message: Fill | Generate) -> Failed | None:
        limit, vocab_size = self.loaded.sizes.max_model_len, self.loaded.vocab_size
        if len(message.tokens) + isinstance(message, Generate) > limit:
            reason = f"the prompt has {len(message.tokens):,} tokens, and the limit for prompt and answer is {limit:,}"
            return Failed(message.id, "too_long", reason)
        if max(message.tokens) >= vocab_size:
            return Failed(message.id, "invalid", f"a token id is outside the model's vocabulary of {vocab_size:,}")
        if message.id in self.requests:
            return Failed(message.id, "invalid", "a request with this id is still running")
        return None

    def _commit(self, step: Step, tokens: list[int]) -> None:
        outputs: defaultdict[Send, list[Output]] = defaultdict(list)
        grown = self.scheduler.commit(step, tokens)
        self._generation_tokens += len(grown)
        for request in grown:
            outputs[request.send].append(Output(request.id, request.tokens[-1:], request.finish_reason))
            if request.ended:
                log.info("request %s finished at %d tokens: %s", request.id, len(request.tokens), request.finish_reason)
                del self.requests[request.id]
        for send, batch in outputs.items():
            send(Tokens(batch))

    def _started(self, request: Request) -> None:
        log.info("request %s started at token %d of %d", request.id, request.computed, len(request.tokens))
        request.send(Started(request.id, request.computed))

    def _filled(self, request: Request) -> None:
        del self.requests[request.id]
        request.send(Filled(request.id))

    def _fetch(self, request: Request) -> None:
        async def fetch(ferry: Ferry) -> None:
            await ferry.fetcher.fetch(request)
            self.scheduler.fetched(request, whole=not request.holding.missing())
            self._wake.set()

        assert self.ferry is not None
        self._tasks.create_task(fetch(self.ferry))
