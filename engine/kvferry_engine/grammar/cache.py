"""A worker's grammars: compiled a few at a time on other threads, once each, and kept up to a size in bytes."""

from __future__ import annotations

import asyncio
from collections import OrderedDict
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from kvferry_engine.grammar.compiler import Compiler
from kvferry_engine.grammar.constraint import Compiled, Constraint
from kvferry_engine.grammar.trial import CPU_SECONDS

CACHE_BYTES = 2**27
COMPILES_AT_ONCE = 4  # so that a slow grammar does not hold up the quick ones
WAIT_SECONDS = 60.0  # for a turn and the compile together
_SMALL_CHARACTERS = 2**14  # a schema of this size cannot keep enough branches open to make one mask slow


@dataclass
class _Job:
    future: Future[tuple[Compiled, int]]
    done: asyncio.Future[tuple[Compiled, int]]  # the same, on the event loop
    waiters: int = 0


class Grammars:
    """Belongs to the event loop. Nothing is started or read until the first grammar is asked for."""

    def __init__(
        self,
        folder: Path,
        vocab_size: int,
        *,
        cache_bytes: int = CACHE_BYTES,
        cpu_seconds: float = CPU_SECONDS,
        forecasts: bool = False,
    ) -> None:
        self._forecasts = forecasts
        self.cached_bytes = 0
        self._cache_bytes = cache_bytes
        self._cache: OrderedDict[str, tuple[Compiled, int]] = OrderedDict()  # least recently used first
        self._jobs: dict[str, _Job] = {}
        self._compiler = Compiler(folder / "tokenizer.json", vocab_size, cpu_seconds)
        self._threads = ThreadPoolExecutor(COMPILES_AT_ONCE, "grammars")

    async def constraint(self, grammar: str, stop_token_ids: frozenset[int]) -> Constraint:
        """Raises `GrammarError`, or `TimeoutError` if other grammars kept it from its turn."""
        if grammar in self._cache:
            self._cache.move_to_end(grammar)
            return Constraint(self._cache[grammar][0], stop_token_ids)
        if (job := self._jobs.get(grammar)) is None or job.future.cancelled():
            future = self._threads.submit(self._compile, grammar)
            job = self._jobs[grammar] = _Job(future, asyncio.wrap_future(future))
            # Whether or not anyone still waits: a client that gave up is likely to ask again.
            job.done.add_done_callback(lambda done: self._keep(grammar, done))
        job.waiters += 1
        try:
            async with asyncio.timeout(WAIT_SECONDS):
                compiled, _ = await asyncio.shield(job.done)
        finally:
            job.waiters -= 1
            if not job.waiters:
                job.future.cancel()  # which succeeds only if its turn has not come
        return Constraint(compiled, stop_token_ids)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._compiler.close()

    def _compile(self, grammar: str) -> tuple[Compiled, int]:
        native = self._compiler.compile(grammar)
        watched = len(grammar) > _SMALL_CHARACTERS or '"grammar"' in grammar
        speller = self._compiler.speller() if self._forecasts and not watched else None
        return Compiled(native, watched, speller), native.memory_size_bytes + len(grammar)

    def _keep(self, grammar: str, done: asyncio.Future[tuple[Compiled, int]]) -> None:
        if grammar in self._jobs and self._jobs[grammar].done is done:
            del self._jobs[grammar]
        if done.cancelled() or done.exception():
            return
        _, size = self._cache[grammar] = done.result()
        self.cached_bytes += size
        while self.cached_bytes > self._cache_bytes:
            _, (_, size) = self._cache.popitem(last=False)
            self.cached_bytes -= size
