"""When passes run. Each service has a loop of its own, so a broken one delays no other.

Events only wake a loop: a burst of them costs one more pass, and a lost one is made good at the next routine pass.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from contextlib import suppress

from kvferry_operator.reconcile import Outcome
from kvferry_protocol.logs import log

_ROUTINE_SECONDS = 300
_LONGEST_RETRY_SECONDS = 30


class Passes:
    def __init__(self, new_pass: Callable[[str, str], Callable[[], Outcome]]) -> None:
        """`new_pass(namespace, name)` gives the blocking function that reconciles that service."""
        self._new_pass = new_pass
        self._loops: dict[tuple[str, str], tuple[asyncio.Event, asyncio.Task[None]]] = {}

    def request(self, namespace: str, name: str) -> None:
        if (namespace, name) not in self._loops:
            wake = asyncio.Event()
            self._loops[namespace, name] = wake, asyncio.create_task(self._loop(namespace, name, wake))
        self._loops[namespace, name][0].set()

    def stop(self) -> None:
        for _, task in self._loops.values():
            task.cancel()

    async def _loop(self, namespace: str, name: str, wake: asyncio.Event) -> None:
        run = self._new_pass(namespace, name)
        retry_seconds = 0
        while True:
            wake.clear()
            try:
                outcome = await asyncio.to_thread(run)
            except Exception as error:
                log.warning("%s/%s: will try again after %r", namespace, name, error)
                log.debug("the pass failed here", exc_info=True)
                outcome = Outcome.RETRY
            if outcome is Outcome.GONE and not wake.is_set():
                del self._loops[namespace, name]
                return
            retry_seconds = min(retry_seconds * 2 or 1, _LONGEST_RETRY_SECONDS) if outcome is Outcome.RETRY else 0
            with suppress(TimeoutError):
                async with asyncio.timeout(retry_seconds or _ROUTINE_SECONDS):
                    await wake.wait()
