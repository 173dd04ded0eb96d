"""How much of a waiting prompt is cached, or about to be."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from kvferry_engine.cache.pool import Pool
from kvferry_engine.request import Request
from kvferry_protocol.keys import shared_pages
from kvferry_protocol.reach import resume_point

_WORTH_WAITING = 64  # tokens of prefix that a request waits for another to compute, rather than compute them too


class Prefixes:
    def __init__(self, pool: Pool, holds: Callable[[bytes, int], bool]) -> None:
        self._pool, self._holds, self._page_size = pool, holds, pool.layout.page_size

    def cached_pages(self, request: Request) -> int:
        keys = request.keys[: request.reusable_pages(self._page_size)]
        holds = self._pool.holds if request.device_only else self._holds
        return resume_point(self._pool.layout.reaches, keys, self._page_size, holds)

    def branch_point(self, keys: list[bytes]) -> int:
        """How many of these pages an earlier request shared, even if what resuming there needs is gone."""
        groups = range(len(self._pool.layout.groups))
        return next((n for n in range(len(keys), 0, -1) if any(self._holds(keys[n - 1], group) for group in groups)), 0)

    def follows(self, request: Request, admitted: Sequence[Request]) -> bool:
        """Whether an admitted request is about to bring a prefix that this one shares."""
        reusable = request.reusable_pages(self._page_size)
        for leader in admitted if reusable * self._page_size >= _WORTH_WAITING else ():
            most = min(reusable, leader.prompt_end // self._page_size)
            shared = min(shared_pages(request.keys, leader.keys), most)
            tokens = shared * self._page_size
            coming = leader.computed < tokens or (leader.fetching and leader.holding.awaits(shared - 1))
            if coming and tokens - leader.cached >= _WORTH_WAITING and not leader.paused:
                leader.holding.resume_points.add(shared)
                return True
        return False
