"""Where a request's text is parsed, rendered and tokenized. It waits only behind work of its own size.

Work whose chat template turns out slow starts again in the last lane, so it must be safe to repeat.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, nullcontext
from functools import partial
from typing import Any, TypeVar

from kvferry_gateway.sandbox import within

INLINE_BYTES = 2048  # about half a millisecond of tokenizing; more than that would be felt by running streams
ORDINARY_BYTES = 2**18
_INLINE_SECONDS = 0.02
_ORDINARY_SECONDS = 0.5
_SLOW: Any = object()

Result = TypeVar("Result")


class Lanes:
    def __init__(self) -> None:
        # Few threads, since tokenizing takes many times a prompt's size in memory.
        self._ordinary = ThreadPoolExecutor(2, "text")
        self._huge = ThreadPoolExecutor(1, "huge-text")

    def close(self) -> None:
        for threads in (self._ordinary, self._huge):
            threads.shutdown(wait=False, cancel_futures=True)

    async def run(
        self,
        body_bytes: int,
        function: Callable[..., Result],
        *arguments: Any,
        turn: Callable[[bool], AbstractAsyncContextManager[object]] = nullcontext,
    ) -> Result:
        """`turn(huge)` is held while the work is in a lane's queue or on its thread."""
        work, result = partial(function, *arguments), _SLOW
        in_thread = asyncio.get_running_loop().run_in_executor
        if body_bytes <= INLINE_BYTES:
            result = within(_INLINE_SECONDS, work, lambda: _SLOW)
        elif body_bytes <= ORDINARY_BYTES:
            async with turn(False):
                result = await in_thread(self._ordinary, within, _ORDINARY_SECONDS, work, lambda: _SLOW)
        if result is _SLOW:
            async with turn(True):
                result = await in_thread(self._huge, work)
        return result
