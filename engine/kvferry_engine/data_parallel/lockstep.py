"""What the ranks of a worker tell each other, through one pipe for each, which its event loop reads.

Every rank numbers its steps alike, and tells of each when it is scheduled. That is while the step before it runs, so
agreeing costs the device no time. No rank enters a collective before all have told of that step: an idle worker sleeps,
and no timeout runs.
"""

from __future__ import annotations

import asyncio
import os
import struct
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from enum import IntEnum

from kvferry_engine.data_parallel.plan import Shape
from kvferry_engine.signals import Signal
from kvferry_engine.step import STEPS_IN_FLIGHT

_NOTE = struct.Struct("2iq2i2?i")  # kind, rank, step, shape. A write this small is never split or interleaved.
_NO_SHAPE = Shape(0, 0, False, False, 0)
_STEP = 0


class Stage(IntEnum):
    """Of a worker's end."""

    DRAINED = 1
    SAVED = 2


class Lockstep:
    def __init__(self, rank: int, pipes: Sequence[int]) -> None:
        """`pipes` has a descriptor for each rank, all of them open for reading and writing."""
        self._rank, self._pipes = rank, pipes
        self._proposed = 0
        self._shapes: defaultdict[int, dict[int, Shape]] = defaultdict(dict)  # by step and rank, until all have told
        self._waiting: dict[int, Future[list[Shape]]] = {}
        self._agreed: deque[list[Shape]] = deque(maxlen=STEPS_IN_FLIGHT)
        self._reached: defaultdict[int, set[int]] = defaultdict(set)
        self._heard = Signal()

    @property
    def awaited(self) -> bool:
        """Whether another rank has scheduled a step that this one has not."""
        return self._proposed in self._shapes

    @property
    def beside(self) -> list[tuple[int, int]]:
        """The rows and the context of the other ranks, in the steps that may be running."""
        others = (shape for shapes in self._agreed for rank, shape in enumerate(shapes) if rank != self._rank)
        return [(shape.rows, shape.context) for shape in others]

    def listen(self, wake: Callable[[], None]) -> None:
        """From now on, call `wake` on the running loop when this rank is `awaited`."""

        def read() -> None:
            for kind, rank, step, *shape in _NOTE.iter_unpack(os.read(self._pipes[self._rank], 256 * _NOTE.size)):
                self._take(kind, rank, step, Shape(*shape))
            if self.awaited:
                wake()

        asyncio.get_running_loop().add_reader(self._pipes[self._rank], read)

    def propose(self, shape: Shape) -> Future[list[Shape]]:
        """Tell of this rank's next step. The result has every rank's shape in it."""
        step, self._proposed = self._proposed, self._proposed + 1
        agreed = self._waiting[step] = Future()
        self._tell(_STEP, step, shape)
        return agreed

    async def reach(self, stage: Stage, seconds: float | None = None) -> None:
        """Return once every rank has come this far, or after `seconds`."""
        self._tell(stage, 0, _NO_SHAPE)
        await self._heard.until(lambda: len(self._reached[stage]) == len(self._pipes), seconds)

    def _tell(self, kind: int, step: int, shape: Shape) -> None:
        note = _NOTE.pack(kind, self._rank, step, *shape)
        for rank, pipe in enumerate(self._pipes):
            if rank != self._rank:
                os.write(pipe, note)  # no rank is more than two steps ahead, so no pipe is ever full
        self._take(kind, self._rank, step, shape)

    def _take(self, kind: int, rank: int, step: int, shape: Shape) -> None:
        if kind != _STEP:
            self._reached[kind].add(rank)
            self._heard.notify()
            return
        shapes = self._shapes[step]
        shapes[rank] = shape
        if len(shapes) == len(self._pipes):
            del self._shapes[step]
            self._agreed.append([shapes[rank] for rank in range(len(shapes))])
            self._waiting.pop(step).set_result(self._agreed[-1])
