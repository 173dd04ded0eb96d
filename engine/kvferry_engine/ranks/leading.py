"""Rank 0's side of tensor parallelism. A pass or a copy counts as done only once every rank has done its part.

So the scheduler and the tiers order their work as for one device. Only a load by layers overlaps a pass, and there each
rank waits for its own layers.
"""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

from torch import Tensor

from kvferry_engine.cache.arena import Arena
from kvferry_engine.cache.pool import Page
from kvferry_engine.passes import Pass, Passes
from kvferry_engine.ranks.group import Group
from kvferry_engine.ranks.link import Link
from kvferry_engine.ranks.orders import Direction, pack_copy, pack_pass
from kvferry_engine.tiers.copier import Copier, Gate
from kvferry_kernels.devices import Device


class _Links:
    def __init__(self, links: Sequence[Link]) -> None:
        self._links = links

    def order(self, message: bytes) -> None:
        for link in self._links:
            link.send_bytes(message)

    def await_answers(self) -> None:
        for link in self._links:
            link.recv_bytes()


class Followers:
    def __init__(self, group: Group) -> None:
        self.passes, self.copies = map(_Links, zip(*group.links, strict=True))
        self._group = group

    def share_slab(self, arena: Arena, size: int, device: Device) -> tuple[Tensor, Copier]:
        memory = device.host_empty(size, self._group.slab_file)
        return memory, LeadingCopier(self.copies, arena, memory, device)


class JointPasses(Passes):
    """Only rank 0 has the last step's samples, and on a GPU its host does not know them yet."""

    def _carry(self, carried: Tensor, samples: Tensor, rows: int) -> None:
        ranks = self.kernels.ranks
        assert ranks.group
        if not ranks.rank:
            super()._carry(carried, samples, rows)
        ranks.group.broadcast(self._rows[0, :rows], 0).wait()


class LeadingPasses(JointPasses):
    def __init__(self, followers: Followers, *arguments: Any, eager: bool) -> None:
        super().__init__(*arguments, eager=eager)
        self._links = followers.passes

    def stage(self, work: Pass, samples: Tensor, loads: Sequence[Gate]) -> None:
        if loads:
            loads[0].result()  # by then each follower has its own gates for this load
        self._links.order(pack_pass(work, bool(loads)))
        super().stage(work, samples, loads)

    def finish(self) -> None:
        self._links.await_answers()


class LeadingCopier(Copier):
    def __init__(self, links: _Links, arena: Arena, slab: Tensor, device: Device) -> None:
        self._links = links
        super().__init__(arena, slab, device)

    def to_host(self, targets: Sequence[Page], sources: Sequence[Page]) -> Future[None]:
        self._order("to_host", targets, sources)
        return self._join(super().to_host(targets, sources))

    def to_device(self, targets: Sequence[Page], sources: Sequence[Page]) -> Future[None]:
        self._order("to_device", targets, sources)
        return self._join(super().to_device(targets, sources))

    def to_device_by_layer(self, targets: Sequence[Page], sources: Sequence[Page]) -> list[Gate]:
        self._order("to_device_by_layer", targets, sources)
        self.in_turn(self._links.await_answers)  # a follower answers this twice: first when it has its gates
        gates = super().to_device_by_layer(targets, sources)
        self._join(self.last)
        return gates

    def _order(self, direction: Direction, targets: Sequence[Page], sources: Sequence[Page]) -> None:
        self._thread.submit(self._links.order, pack_copy(direction, targets, sources))

    def _join(self, own: Future[None]) -> Future[None]:
        def join() -> None:
            self._links.await_answers()
            own.result()

        self.in_turn(join)
        return self.last
