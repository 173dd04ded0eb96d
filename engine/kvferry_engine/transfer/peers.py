"""The holders that a worker has links to. A link is made on first use, and forgotten once nothing of it is left."""

from __future__ import annotations

import asyncio

from kvferry_engine.tiers.slab import Slab
from kvferry_engine.transfer.agent import Agent
from kvferry_engine.transfer.peer import Peer
from kvferry_protocol.messages import Source


class Peers:
    def __init__(self, agent: Agent, slab: Slab, secret: str, fingerprint: str) -> None:
        self.agent = agent
        self.links: dict[str, tuple[Peer, asyncio.Task[None]]] = {}
        self._slab, self._secret, self._fingerprint = slab, secret, fingerprint

    def get(self, source: Source) -> Peer:
        if source.worker_id not in self.links:
            peer = Peer(source, self.agent, self._slab)
            task = asyncio.create_task(peer.run(self._secret, self._fingerprint))
            task.add_done_callback(lambda _: self.links.pop(source.worker_id))
            self.links[source.worker_id] = peer, task
        return self.links[source.worker_id][0]
