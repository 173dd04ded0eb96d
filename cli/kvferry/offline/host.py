"""The thread on which an `LLM`'s worker and requests run. It leaves the program's signals, logging and gc alone.

Whatever is handed to it ends: with its result, by cancellation, or with an `EngineError` once the thread stops.
"""

from __future__ import annotations

import asyncio
import os
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, wait
from typing import Any, TypeVar

import uvloop

from kvferry.offline.errors import EngineError, first_error
from kvferry.offline.link import link
from kvferry_engine.worker import Worker
from kvferry_gateway.fleet import Fleet

_TICK_SECONDS = 0.1
_SAVE_SECONDS = 30.0  # a disk that hangs must not hang the program

Result = TypeVar("Result")

_running: set[Host] = set()


class Host:
    def __init__(self, worker: Worker, fleet: Fleet) -> None:
        self._pid = os.getpid()
        self._lock = threading.RLock()  # reentrant, since the collector or a signal handler may call `stop`
        self._open = True
        self._failure: BaseException | None = None
        self._stopping = asyncio.Event()
        self._stopped: Future[None] = Future()
        self._calls: set[asyncio.Task[Any]] = set()
        self._loop = uvloop.new_event_loop()
        self._thread = threading.Thread(target=self._main, args=(worker, fleet), name="kvferry", daemon=True)
        _running.add(self)
        self._thread.start()

    def call(self, work: Callable[[], Coroutine[Any, Any, Result]], tick: Callable[[], None]) -> Result:
        """Run `work` on the loop, and `tick` here while waiting. An exception here, as from Ctrl-C, cancels it."""

        async def tracked() -> Result:
            task = asyncio.current_task()
            assert task is not None
            self._calls.add(task)
            task.add_done_callback(self._calls.remove)
            return await work()

        future: Future[Result] | None = None
        try:
            self.check()  # before the lock too, which a fork may have copied while it was held
            with self._lock:
                self.check()
                future = asyncio.run_coroutine_threadsafe(tracked(), self._loop)
            while not (future.done() or self._stopped.done()):
                wait([future], _TICK_SECONDS)
                tick()
            if not future.done() or future.cancelled():
                self.check()
            return future.result()
        finally:
            with self._lock:
                if future and self._open:
                    future.cancel()

    def check(self) -> None:
        if os.getpid() != self._pid:
            raise EngineError("an LLM does not survive a fork; make it in the process that uses it")
        if self._failure:
            raise EngineError(f"the engine failed: {self._failure!r}") from self._failure
        if not self._open:
            raise EngineError("this LLM is closed")

    def stop(self) -> None:
        """Begin to stop. It never waits, so any thread may call it at any time."""
        if os.getpid() == self._pid:
            with self._lock:
                if self._open:
                    self._open = False
                    self._loop.call_soon_threadsafe(self._stopping.set)

    def close(self) -> None:
        self.stop()
        self._thread.join()
        self._failure = None  # its traceback holds the model

    def _main(self, worker: Worker, fleet: Fleet) -> None:
        try:
            with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
                runner.run(self._serve(worker, fleet))
        finally:
            _running.discard(self)
            self._stopped.set_result(None)

    async def _serve(self, worker: Worker, fleet: Fleet) -> None:
        gateway_end, worker_end = link()
        engine = worker.engine

        async def until_stopped() -> None:
            await self._stopping.wait()
            self._cancel_calls()
            await engine.progress.until(lambda: engine.idle, None)  # the last steps still hold pages
            await worker.save(_SAVE_SECONDS)

        works = worker.run(), worker.converse(worker_end), fleet.attach(gateway_end), until_stopped()
        parts = [asyncio.create_task(work) for work in works]
        ended, _ = await asyncio.wait(parts, return_when=asyncio.FIRST_COMPLETED)
        failure, group = (
            next((first_error(error) for part in ended if (error := part.exception())), None),
            engine.loaded.group,
        )
        if failure and group and (verdict := group.watch.verdict()):
            failure = RuntimeError(verdict)
        with self._lock:
            self._open, self._failure = False, failure
        self._cancel_calls()
        await asyncio.gather(*self._calls, return_exceptions=True)  # first, or they would look for another worker
        for part in parts:
            part.cancel()
        await asyncio.gather(*parts, return_exceptions=True)
        engine.close()
        if group:
            group.close()

    def _cancel_calls(self) -> None:
        for task in self._calls:
            task.cancel()


def _close_all() -> None:
    for host in list(_running):
        host.close()


# `atexit` would be too late: by then thread pools take no more work, and the disk cache could not save its last pages.
threading._register_atexit(_close_all)  # type: ignore[attr-defined]
