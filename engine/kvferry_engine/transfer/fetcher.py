"""Brings an admitted request the pages that it lacks. A fetch only saves work: whatever goes wrong, it just ends."""

from __future__ import annotations

import asyncio
import time

from kvferry_engine.cache.pool import Pool
from kvferry_engine.request import Request
from kvferry_engine.transfer.agent import Agent
from kvferry_engine.transfer.peer import Peer
from kvferry_engine.transfer.slab import Blocks, Slab
from kvferry_protocol.keys import page_id
from kvferry_protocol.logs import log
from kvferry_protocol.messages import Source


class Fetcher:
    def __init__(self, pool: Pool, slab: Slab, agent: Agent, secret: str, fingerprint: str) -> None:
        self.bytes_received = 0
        self.failures = 0
        self._pool, self._slab, self._agent, self._secret, self._fingerprint = pool, slab, agent, secret, fingerprint
        self._peers: dict[str, tuple[Peer, asyncio.Task[None]]] = {}

    async def fetch(self, request: Request) -> None:
        assert request.source is not None
        holder, peer = request.source.worker_id, self._peer(request.source)
        missing = request.holding.missing()
        done, size, seconds = 0, 0, 0.0
        try:
            while done < len(missing) and not request.leaving:
                count = len(self._slab.batch(missing[index][1] for index in range(done, len(missing))))
                batch = missing[done : done + count]
                grant = await peer.lease(request.id, [page_id(request.keys[index], group) for index, group in batch])
                if not grant.blocks:
                    if grant.coming or request.leaving:
                        continue
                    raise LookupError("it does not have the rest")
                began = time.perf_counter()
                async with peer.read(grant, [group for _, group in batch]) as room:
                    seconds += time.perf_counter() - began
                    size += await self._store(request, batch[: len(room)], room)
                    done += len(room)
        except (OSError, LookupError) as error:
            self.failures += 1
            log.warning("request %s got %d of %d pages from %s: %s", request.id, done, len(missing), holder, error)
        else:
            rate = size / seconds / 1e9 if seconds else 0
            log.info("request %s fetched %d pages from %s at %.2f GB/s", request.id, done, holder, rate)

    async def _store(self, request: Request, names: list[tuple[int, int]], room: Blocks) -> int:
        pages = [request.holding.add(index, group) for index, group in names]
        await self._slab.scatter([page.blocks for page in pages], room)
        for (index, _), page in zip(names, pages, strict=True):
            self._pool.name(page, request.keys[index])
        size = sum(map(len, room)) * self._slab.block_bytes
        self.bytes_received += size
        return size

    def _peer(self, source: Source) -> Peer:
        if source.worker_id not in self._peers:
            peer = Peer(source, self._agent, self._slab)
            task = asyncio.create_task(peer.run(self._secret, self._fingerprint))
            task.add_done_callback(lambda _: self._peers.pop(source.worker_id))
            self._peers[source.worker_id] = peer, task
        return self._peers[source.worker_id][0]
