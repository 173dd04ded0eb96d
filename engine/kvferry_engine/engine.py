"""The step loop, and the life of a request from a gateway's message to its last token.

Everything here runs on the event loop's thread, so the scheduler and the cache need no locks.
"""

from __future__ import annotations

import asyncio
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable

from kvferry_engine.backlog import Backlog
from kvferry_engine.cache.pool import Pool
from kvferry_engine.captures.keeper import Keeper
from kvferry_engine.captures.replay import Replayer
from kvferry_engine.captures.shapes import page_blocks
from kvferry_engine.chunks import rows_beside_answers
from kvferry_engine.data_parallel.lockstep import Lockstep
from kvferry_engine.fetcher import Fetcher
from kvferry_engine.grammar import GrammarError, Grammars
from kvferry_engine.intake import refusal, request_for
from kvferry_engine.loading import Loaded
from kvferry_engine.meter import Meter
from kvferry_engine.request import Request
from kvferry_engine.sampling.sampler import Result
from kvferry_engine.sampling.shaper import Shaper, needs_shaper
from kvferry_engine.scheduler import Scheduler
from kvferry_engine.signals import Signal
from kvferry_engine.speculation.costs import Costs
from kvferry_engine.speculation.drafter import Drafter, first_odds
from kvferry_engine.speculation.speculator import Speculator
from kvferry_engine.step import SHORT_EXTENSION, STEPS_IN_FLIGHT, Step
from kvferry_engine.tiers.disk import Disk
from kvferry_engine.tiers.saver import Saver
from kvferry_engine.tiers.slab import Slab
from kvferry_engine.tiers.tiers import Tiers
from kvferry_engine.transfer.holder import Holder
from kvferry_protocol.logs import log
from kvferry_protocol.messages import (
    Accepted,
    Failed,
    Fill,
    Filled,
    Generate,
    Message,
    Origin,
    Output,
    Scored,
    Started,
    Status,
    Tier,
    Tokens,
)
from kvferry_protocol.reach import Full

STALL_SECONDS = 5.0  # a request that is paused for longer gives up its seat and pages

Send = Callable[[Message], None]


class Engine:
    def __init__(
        self,
        loaded: Loaded,
        backlog: Backlog,
        disk: Disk | None = None,
        lockstep: Lockstep | None = None,
        *,
        speculates: bool = True,
    ) -> None:
        self.loaded = loaded
        self.requests: dict[str, Request] = {}
        self.draining = False
        self.progress = Signal()  # after anything that may have cached a page or ended a request
        layout = loaded.arena.layout
        self.pool = Pool(layout, loaded.sizes.blocks, page_blocks(loaded.captures, layout))
        slab = Slab(loaded.arena, loaded.sizes.slab_blocks, loaded.device, self.pool, loaded.followers)
        self.tiers = Tiers(self.pool, slab, disk)
        self.saver = Saver(self.tiers, disk, self.progress) if disk else None
        self.fetcher = Fetcher(self.tiers)
        self.holder = Holder(self.tiers, self._filling, self.progress)
        costs = Costs(loaded.pace.step_seconds, lambda: 1 / self._prompt_meter.rate, loaded.kernels.captured_rows)
        self.speculator = Speculator(costs, min(loaded.limits.seats + SHORT_EXTENSION, loaded.limits.tokens))
        self._speculates = speculates and not lockstep  # one rank's drafts would hold up every other rank
        self._odds = first_odds()
        self.scheduler = Scheduler(
            self.pool,
            seats=loaded.limits.seats,
            step_tokens=loaded.limits.tokens,
            fetch=self._fetch,
            started=self._started,
            filled=self._filled,
            holds=self.tiers.holds,
            capture_rows=loaded.capture_rows,
            speculator=self.speculator if self._speculates else None,
        )
        self._keeper = Keeper(self.tiers)
        self._replayer = Replayer(
            self.tiers, self.fetcher, self.progress, lambda: self.scheduler.waiting + self.scheduler.prompting
        )
        self._grammars = Grammars(loaded.folder, loaded.vocab_size, forecasts=self._speculates)
        self._backlog = backlog
        self._lockstep = lockstep
        self._preparing: set[Request] = set()
        self._generation_tokens = 0
        self._resumed_tokens: Counter[Origin] = Counter()
        self._prompt_meter, self._step_meter = Meter(), Meter()
        self._prompt_meter.add(loaded.pace.chunk_tokens, loaded.pace.chunk_seconds)
        self._step_meter.add(1, loaded.pace.step_seconds)
        self._flying: deque[tuple[Step, asyncio.Future[Result]]] = deque()
        self._wake = asyncio.Event()
        self._tasks = asyncio.TaskGroup()

    def submit(self, message: Fill | Generate, send: Send) -> None:
        failure = self._backlog.refusal(message) or refusal(message, self.loaded)
        if message.id in self.requests:
            failure = Failed(message.id, "invalid", "a request with this id is still running")
        elif self.draining:
            failure = Failed(message.id, "draining", "the worker is shutting down")
        if failure:
            log.info("request %s refused: %s", message.id, failure.message)
            send(failure)
            return
        request = self.requests[message.id] = request_for(message, self.loaded, send)
        self._backlog.add(request)
        if not self.fetcher.peers:
            request.source = None
        sampling = request.sampling
        if isinstance(message, Generate) and needs_shaper(message.sampling):
            request.shaper = Shaper(message.sampling, len(message.tokens) - message.answered)
        if request.tracks or (sampling and sampling.grammar is not None):
            self._preparing.add(request)
            self._tasks.create_task(self._prepare(request))
        else:
            send(Accepted(request.id))
            self._enqueue(request)

    def cancel(self, request: Request) -> None:
        log.info("request %s cancelled", request.id)
        if request in self._preparing:
            self._preparing.remove(request)
            request.ended = True
            if request.interrupt:
                request.interrupt()
        elif not request.ended:
            self.scheduler.cancel(request)
        self._forget(request)
        self._wake.set()

    def taken(self, request: Request, size: int) -> None:
        request.owe(-size)
        self._wake.set()

    def close(self) -> None:
        """End the threads and processes that the engine started."""
        self.loaded.runner.close()
        self._grammars.close()
        self.tiers.slab.copier.close()
        if self.tiers.disk:
            self.tiers.disk.close()

    @property
    def idle(self) -> bool:
        return not self.requests and not self.scheduler.running

    @property
    def step(self) -> Step | None:
        """The one that the device is working on."""
        return self._flying[0][0] if self._flying else None

    @property
    def beside(self) -> list[tuple[int, int]]:
        """The rows and the context of other ranks' requests, which make that step longer."""
        return self._lockstep.beside if self._lockstep else []

    def status(self) -> Status:
        scheduler, pool, fetcher, slab = self.scheduler, self.pool, self.fetcher, self.tiers.slab
        cached: dict[Tier, int] = {
            "device": pool.used_blocks * slab.block_bytes,
            "host": slab.pool.used_blocks * slab.block_bytes,
            "disk": self.tiers.disk.used if self.tiers.disk else 0,
        }
        return Status(
            running=scheduler.running,
            waiting=len(scheduler.waiting) + len(self._preparing),
            queued_tokens=scheduler.queued_tokens(),
            pinned_pages=pool.pinned_pages + slab.pool.pinned_pages,
            kv_cache_usage=pool.pinned_blocks / pool.blocks,
            prompt_tokens_computed=scheduler.prompt_tokens_computed,
            generation_tokens=self._generation_tokens,
            preemptions=scheduler.preemptions,
            kv_bytes_sent=self.holder.bytes_sent,
            kv_bytes_received=fetcher.bytes_received,
            fetch_failures=fetcher.failures.total(),
            fetch_failures_by_reason=dict(fetcher.failures),
            prompt_tokens_by_source={**self._resumed_tokens, "computed": scheduler.prompt_tokens_computed},
            transfer_seconds=fetcher.peers.agent.read_seconds if fetcher.peers else 0,
            cached_bytes=cached,
            unsaved_pages=self.saver.unsaved_pages if self.saver else 0,
            drafted_tokens=self.speculator.drafted_tokens,
            accepted_tokens=self.speculator.accepted_tokens,
            forced_tokens=self.speculator.forced_tokens,
            draining=self.draining,
            peers=list(fetcher.peers.links) if fetcher.peers else [],
            transports_used=fetcher.peers.agent.transports_used if fetcher.peers else [],
            prompt_tokens_per_second=self._prompt_meter.rate,
            step_seconds=1 / self._step_meter.rate,
            peer_bytes_per_second=fetcher.peer_meter.rate,
            disk_bytes_per_second=fetcher.disk_meter.rate,
        )

    async def run(self) -> None:
        try:
            await self._run()
        finally:
            for _, result in self._flying:
                result.cancel()  # or asyncio would report each step that failed after the first

    async def _run(self) -> None:
        flying = self._flying
        began = 0.0  # when the device turned to the oldest step in flight
        async with self._tasks:
            if self.saver:
                self.pool.kept = self.saver.keep
                self._tasks.create_task(self.saver.run())
            if self._lockstep:
                self._lockstep.listen(self._wake.set)
            while True:
                await self._wake.wait()
                self._wake.clear()
                now = time.perf_counter()
                if flying and flying[0][1].done():
                    self._time(flying[0][0], now - began)
                if not flying or flying[0][1].done():
                    began = now
                while flying and flying[0][1].done():
                    step, result = flying.popleft()
                    self._commit(step, result.result())
                while len(flying) < STEPS_IN_FLIGHT and (next_step := self._schedule()):
                    result = asyncio.wrap_future(self.loaded.runner.submit(next_step, self.tiers.barrier()))
                    result.add_done_callback(lambda _: self._wake.set())
                    flying.append((next_step, result))
                self.progress.notify()

    def _enqueue(self, request: Request) -> None:
        if self._speculates and request.sampling and not request.tracks:
            shaper = request.shaper
            if not (shaper and shaper.constraint):
                request.drafter = Drafter(self._odds)
            elif forecast := shaper.constraint.forecast(shaper.prompt_length):
                request.drafter = Drafter(self._odds, forecast)
        self.scheduler.add(request)
        self._wake.set()

    async def _prepare(self, request: Request) -> None:
        """Compile a request's grammar and replay its captures, while it holds neither a seat nor KV."""
        sampling = request.sampling
        if sampling and sampling.grammar is not None and request.shaper and not request.ended:
            compiling = asyncio.create_task(self._grammars.constraint(sampling.grammar, sampling.stop_token_ids))
            request.interrupt = compiling.cancel
            try:
                request.shaper.constraint = await compiling
            except GrammarError as error:
                if not request.ended:
                    self._fail_grammar(request, str(error))
            except TimeoutError:
                if not request.ended:
                    request.send(Failed(request.id, "busy", "the worker is busy compiling other grammars"))
                    self.cancel(request)
        if not request.ended:
            request.send(Accepted(request.id))
            if request.tracks:
                await self._replayer.replay(request)
        if not request.ended:
            self._preparing.remove(request)
            self._enqueue(request)
        self._wake.set()

    def _forget(self, request: Request) -> None:
        del self.requests[request.id]
        self._backlog.remove(request)
        self._keeper.end(request)

    def _stalled(self, request: Request) -> None:
        self.scheduler.preempt(request)
        self._wake.set()

    def _fail_grammar(self, request: Request, reason: str) -> None:
        log.info("request %s failed on its grammar", request.id)  # the reason may quote the grammar
        request.send(Failed(request.id, "grammar", reason))
        self.cancel(request)

    def _schedule(self) -> Step | None:
        if self.scheduler.decoding:
            pace = 1 / self._step_meter.rate, self._prompt_meter.rate
            self.scheduler.rows_beside_answers = rows_beside_answers(*pace)
        step = self.scheduler.schedule()
        self.tiers.flush()
        if not step and self._lockstep and self._lockstep.awaited:
            return Step()  # of padding, since the other ranks need this one's share of the experts
        return step

    def _time(self, step: Step, seconds: float) -> None:
        rows = step.rows
        if self._speculates:
            self.speculator.time(step, seconds)
        if 0 < rows <= len(step.spans) + SHORT_EXTENSION or step.drafts:
            self._step_meter.add(1, seconds)
        elif rows >= self.loaded.pace.chunk_tokens:  # a smaller chunk mostly waits for the weights
            self._prompt_meter.add(rows, seconds)

    def _filling(self, request_id: str) -> bool:
        """An answer with that id does not count: it may itself be waiting for the worker that asks."""
        return request_id in self.requests and self.requests[request_id].sampling is None

    def _commit(self, step: Step, result: Result) -> None:
        outputs: defaultdict[Send, list[Output]] = defaultdict(list)
        for request, position, scores in result.prompt_scores:
            if not request.ended:
                request.send(Scored(request.id, position, scores))
        for request, track, rows in result.recorded:
            if not request.ended:
                request.extend_keys(self.pool.layout.page_size)
                self._keeper.record(request, track, rows)
                if request.paused and not request.stall:
                    request.stall = asyncio.get_running_loop().call_later(STALL_SECONDS, self._stalled, request)
        grown = self.scheduler.commit(step, result.tokens)
        drafts = step.drafts
        for draft in drafts.values():
            self.speculator.count(draft)
        self._generation_tokens += len(grown) + sum(draft.accepted for draft in drafts.values())
        for request in grown:
            if request.shaper and request.shaper.stuck_at < len(request.tokens):
                self._fail_grammar(request, request.shaper.failure)
                continue
            count = drafts[request].accepted + 1 if request in drafts else 1
            scored = result.scores[request][:count] if request in result.scores else None
            output = Output(request.id, request.tokens[-count:], request.finish_reason, scored)
            outputs[request.send].append(output)
            if request.ended:
                log.info("request %s finished at %d tokens: %s", request.id, len(request.tokens), request.finish_reason)
                self._forget(request)
        for send, batch in outputs.items():
            send(Tokens(batch))

    def _started(self, request: Request) -> None:
        log.info("request %s started at token %d of %d", request.id, request.computed, len(request.tokens))
        request.send(Started(request.id, request.computed))
        self._backlog.start(request)
        page_size, reaches = self.pool.layout.page_size, self.pool.layout.reaches
        group = reaches.index(Full()) if Full() in reaches else 0
        for index, key in enumerate(request.keys[: request.computed // page_size]):
            # A fill that some tier holds whole is not loaded: its reader takes the pages from where they are.
            self._resumed_tokens[request.origins.get(index) or self.tiers.tier(key, group) or "device"] += page_size

    def _filled(self, request: Request) -> None:
        self._forget(request)
        request.send(Filled(request.id))

    def _fetch(self, request: Request) -> None:
        async def fetch() -> None:
            await self.fetcher.fetch(request)
            self.scheduler.fetched(request, whole=not request.holding.missing())
            self._wake.set()

        self.fetcher.load_from_slab(request)
        if request.holding.missing():
            self._tasks.create_task(fetch())
        else:
            self.scheduler.fetched(request, whole=True)
