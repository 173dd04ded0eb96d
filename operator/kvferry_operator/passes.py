"""When passes run. Each service has a loop of its own, so a broken one delays no other.

Events only wake a loop: a burst of them costs one more pass, and a lost one is made good at the next routine pass.
"""

from __future__ import annotations

import asyncio
import random
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from functools import partial
from typing import Generic, NamedTuple, Protocol, TypeVar

from kvferry_operator.cluster import CONNECTIONS
from kvferry_protocol.logs import log

_ROUTINE_SECONDS = 300
_LONGEST_RETRY_SECONDS = 30
_REST_SECONDS = 0.1  # between two passes over one service: the first one's writes set off a burst of events
# Passes take turns, or hundreds of new services would swamp the API server. One that is stuck loses its turn.
_TURNS, _TURN_SECONDS = 8, 3


class Outcome(NamedTuple):
    failed: bool = False
    gone: bool = False
    again_seconds: float | None = None


class Service(Protocol):
    def run(self, afresh: bool) -> Outcome:
        """One pass, which blocks. With `afresh` it trusts nothing that it has been told."""


S = TypeVar("S", bound=Service)


class Passes(Generic[S]):
    def __init__(self, new_service: Callable[[str, str, Callable[[], object]], S]) -> None:
        """`new_service(namespace, name, wake)` may keep `wake`, to ask for a pass from any thread."""
        self._new_service = new_service
        self._threads = ThreadPoolExecutor(CONNECTIONS, "pass")
        self._turns = asyncio.Semaphore(_TURNS)
        self._loops: dict[tuple[str, str], tuple[S, asyncio.Event, asyncio.Task[None]]] = {}

    def request(self, namespace: str, name: str) -> S:
        """Ask for a pass, which starts no sooner than the caller next awaits."""
        if (namespace, name) not in self._loops:
            wake, loop = asyncio.Event(), asyncio.get_running_loop()
            service = self._new_service(namespace, name, partial(loop.call_soon_threadsafe, wake.set))
            self._loops[namespace, name] = service, wake, loop.create_task(self._loop(namespace, name, service, wake))
        service, wake, _ = self._loops[namespace, name]
        wake.set()
        return service

    def stop(self) -> None:
        for *_, task in self._loops.values():
            task.cancel()

    async def _loop(self, namespace: str, name: str, service: S, wake: asyncio.Event) -> None:
        loop = asyncio.get_running_loop()
        retry_seconds = 0
        routine = loop.time() + _ROUTINE_SECONDS * random.uniform(0.5, 1)  # so that services do not all read at once
        while True:
            # One that failed takes no turn, so that broken services, however many, never fill the queue.
            async with nullcontext() if retry_seconds else self._turns:
                wake.clear()
                if afresh := loop.time() >= routine:
                    routine = loop.time() + _ROUTINE_SECONDS
                running = loop.run_in_executor(self._threads, service.run, afresh)
                await asyncio.wait([running], timeout=_TURN_SECONDS)
            try:
                outcome = await running
            except Exception as error:
                log.warning("%s/%s: will try again after %r", namespace, name, error)
                log.debug("the pass failed here", exc_info=True)
                outcome = Outcome(failed=True)
            if outcome.gone and not wake.is_set():
                del self._loops[namespace, name]
                return
            retry_seconds = min(retry_seconds * 2 or 1, _LONGEST_RETRY_SECONDS) if outcome.failed else 0
            seconds = outcome.again_seconds if outcome.again_seconds is not None else _ROUTINE_SECONDS
            due = min(routine, loop.time() + min(seconds, retry_seconds or seconds))
            await asyncio.sleep(_REST_SECONDS)
            with suppress(TimeoutError):
                async with asyncio.timeout_at(due):
                    await wake.wait()
