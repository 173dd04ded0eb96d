"""Keeps the processes of a local fleet running, and stops them in order.

A process that ends is started again in its place: at once, or after a pause if it has been dying often. Only one that
cannot start is given up on, since one that has served may serve again.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass

from kvferry.children import Child
from kvferry_protocol.errors import SetupError

POLL_SECONDS = 0.1
MAX_FAILED_STARTS = 3
STEADY_SECONDS = 60.0  # a process that lived this long starts with a clean record
_FIRST_PAUSE_SECONDS = 0.25
_LONGEST_PAUSE_SECONDS = 10.0  # streams may be waiting for it
_ESSENTIAL = {"gateway", "decode"}  # no answer depends on anything else


def pause_seconds(recent_deaths: int) -> float:
    """How long to wait before a restart, given how many deaths came shortly before this one."""
    if not recent_deaths:
        return 0
    return min(_FIRST_PAUSE_SECONDS * 2.0 ** min(recent_deaths - 1, 32), _LONGEST_PAUSE_SECONDS)


@dataclass(eq=False)
class Post:
    """A place in the fleet, which one process after another holds."""

    name: str
    start: Callable[[], Awaitable[Child]]
    is_up: Callable[[], bool]  # it may block


class Supervisor:
    def __init__(self, say: Callable[[str], None]) -> None:
        self.children: dict[Post, Child] = {}
        self._say = say
        self._keepers: dict[Post, asyncio.Task[str]] = {}

    async def add(self, post: Post) -> None:
        self.children[post] = await post.start()

    async def watch(self) -> None:
        """Restart whatever ends, and raise once nothing can answer. Restarts outlast this call, until `stop`."""
        self._keepers = {post: asyncio.create_task(self._keep(post)) for post in self.children}
        kept = {keeper: post for post, keeper in self._keepers.items()}
        while True:
            ended, _ = await asyncio.wait(kept, return_when=asyncio.FIRST_COMPLETED)
            for keeper in ended:
                news = f"{kept.pop(keeper).name} failed to start {MAX_FAILED_STARTS} times in a row: {keeper.result()}"
                if not {post.name for post in kept.values()} >= _ESSENTIAL:
                    raise SetupError(news)
                self._say(f"{news}. Serving on without it.")

    async def stop(self, names: Collection[str], seconds: float | None) -> None:
        """Ask these processes to stop for good, and kill those that have not after `seconds`."""
        posts = [post for post in self.children if post.name in names]
        keepers = [self._keepers.pop(post) for post in posts if post in self._keepers]
        for keeper in keepers:
            keeper.cancel()
        await asyncio.gather(*keepers, return_exceptions=True)
        await asyncio.gather(*(self.children[post].stop(seconds) for post in posts))

    async def _keep(self, post: Post) -> str:
        """Returns why the last start failed."""
        deaths = 0
        while True:
            child = self.children[post]
            cause = await asyncio.shield(child.ended)
            died = time.monotonic()
            if died - child.began > STEADY_SECONDS or child.process.returncode == 0:
                deaths = 0
            news = f"{post.name} stopped: {cause}"
            for _ in range(MAX_FAILED_STARTS):
                pause = pause_seconds(deaths)
                deaths += 1
                self._say(f"{news}. Restarting it{f' in {pause:g} s' if pause else ''}.")
                await asyncio.sleep(pause)
                if (failure := await self._restart(post)) is None:
                    self._say(f"{post.name} is back after {time.monotonic() - died:.1f} s.")
                    break
                cause, news = failure, f"{post.name} did not start: {failure}"
            else:
                return cause

    async def _restart(self, post: Post) -> str | None:
        """Returns once the new process is up, or with why it never will be."""
        try:
            child = self.children[post] = await post.start()
        except (OSError, SetupError) as error:
            return str(error)
        while not await asyncio.to_thread(post.is_up):
            if (await asyncio.wait([child.ended], timeout=POLL_SECONDS))[0]:
                return child.ended.result()
        return None
