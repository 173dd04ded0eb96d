"""Lets coroutines sleep until some state of the worker may have changed."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from contextlib import suppress


class Signal:
    def __init__(self) -> None:
        self._event = asyncio.Event()

    def notify(self) -> None:
        self._event.set()  # wakes those who wait now, although it is cleared before they run
        self._event.clear()

    async def until(self, condition: Callable[[], object], seconds: float | None) -> bool:
        """Wait until `condition` holds, but no longer than `seconds`, and say whether it does."""
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not condition():
                    await self._event.wait()
        return bool(condition())
