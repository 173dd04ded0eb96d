"""How many cores a worker may use, and how the workers of one machine divide them.

The core table is a shared file of timestamps. A worker stamps a free slot for as long as it is in a step, and a stamp
that is not renewed expires, so a killed or frozen worker holds nothing. The table is advice: if two workers take one
slot at the same instant, they only compete for the rest of that step.
"""

from __future__ import annotations

import contextlib
import math
import mmap
import os
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from kvferry_kernels.cpu.compiler import Longs, native
from kvferry_kernels.cpu.intrinsics import atomic_load

SLOTS = 64
CLAIM_NS = 500_000_000
NO_SLOT = -1


def usable_cores(root: Path = Path("/")) -> int:
    """The cores that this process may run on, or its CPU quota if that is less."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([allowed, *(math.ceil(quota) for quota in _quotas(root))])


def _quotas(root: Path) -> Iterator[float]:
    """The limit in cores of this process's cgroup and of each one above it, in cgroups of either version."""
    membership = root / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, name = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        mount = root / "sys/fs/cgroup" / ("cpu" if controllers else "")
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        group = Path(name.lstrip("/"))
        for folder in (group, *group.parents):
            with contextlib.suppress(OSError):  # A container sees only part of the tree.
                quota, period = " ".join((mount / folder / file).read_text() for file in files).split()
                if quota not in ("max", "-1"):
                    yield int(quota) / int(period)


class CoreTable:
    """One worker's view of the table. Without a path, the table is its own."""

    def __init__(self, path: str | os.PathLike[str] | None) -> None:
        self.slot = NO_SLOT
        if path is None:
            memory = mmap.mmap(-1, SLOTS * 8)
        else:
            with open(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), "r+b") as file:
                file.truncate(SLOTS * 8)
                memory = mmap.mmap(file.fileno(), SLOTS * 8)
        self.stamps = np.frombuffer(memory, np.int64)

    @contextlib.contextmanager
    def claim(self) -> Iterator[None]:
        now = time.clock_gettime_ns(time.CLOCK_MONOTONIC)
        first = os.getpid() % SLOTS  # Workers start from different slots, and so seldom race for one.
        slots = (slot % SLOTS for slot in range(first, first + SLOTS))
        self.slot = slot = next((slot for slot in slots if abs(now - self.stamps[slot]) >= CLAIM_NS), first)
        self.stamps[slot] = now
        try:
            yield
        finally:
            self.slot = NO_SLOT
            self.stamps[slot] = 0


@native
def share(stamps: Longs, slot: int, cores: int, now: int) -> int:
    """How many threads the worker in `slot` should run now. Earlier slots get the cores that are left over."""
    workers, earlier = 1, 0
    for other in range(SLOTS):
        if other != slot and abs(now - atomic_load(stamps, other)) < CLAIM_NS:
            workers += 1
            earlier += other < slot
    return max(1, cores // workers + (earlier < cores % workers))
