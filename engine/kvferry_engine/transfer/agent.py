"""The worker's NIXL agent. It is not thread-safe and its calls can block, so all of them run on a thread of its own."""

from __future__ import annotations

import asyncio
import os
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from pathlib import Path
from typing import TypeVar

from kvferry_engine.tiers.slab import Slab
from kvferry_engine.transfer.errors import FetchError
from kvferry_engine.transfer.locking import locking
from kvferry_engine.transfer.ucx_log import ucx_log
from kvferry_protocol.messages import SlabAddress

Result = TypeVar("Result")
Blocks = Sequence[Sequence[int]]  # of each of several pages

_IDLE_MICROSECONDS = 100_000  # at NIXL's default of 0, its progress thread spins a whole core
_EAGER_SECONDS = 0.005  # a batch over shared memory or RDMA is done by then, and goes faster for being polled
_FIRST_POLL_SECONDS = 0.001
_LAST_POLL_SECONDS = 0.5


def transports() -> str:
    """What UCX can use here. It picks the best of them for each peer."""
    if chosen := os.environ.get("UCX_TLS"):
        return f"ucx:{chosen}"
    return "ucx:rdma,shm,tcp" if any(Path("/dev/infiniband").glob("uverbs*")) else "ucx:shm,tcp"


def merge_runs(targets: Iterable[int], sources: Iterable[int]) -> list[list[int]]:
    """The first target, first source and length of each run of blocks that is consecutive on both sides."""
    runs: list[list[int]] = []
    for target, source in zip(targets, sources, strict=True):
        if runs and target - runs[-1][0] == source - runs[-1][1] == runs[-1][2]:
            runs[-1][2] += 1
        else:
            runs.append([target, source, 1])
    return runs


class Agent:
    def __init__(self, name: str, slab: Slab) -> None:
        os.environ.setdefault("NIXL_LOG_LEVEL", "ERROR")
        # Otherwise connecting to one holder that drops packets blocks the thread, and so the reads from every other.
        os.environ.setdefault("UCX_TCP_CONN_NB", "y")
        self.read_seconds = 0.0
        self._slab = slab
        self._thread = ThreadPoolExecutor(1, "nixl")
        with ucx_log().taking():
            from nixl import nixl_agent, nixl_agent_config

            self._agent = nixl_agent(name, nixl_agent_config(backends=["UCX"], prog_thread_delay_us=_IDLE_MICROSECONDS))
        with locking(len(slab.memory)):
            self._agent.register_memory([(slab.memory.data_ptr(), len(slab.memory), 0, "")], "DRAM")
        self.address = SlabAddress(self._agent.get_agent_metadata(), slab.memory.data_ptr(), slab.pool.blocks)

    @property
    def transports_used(self) -> list[str]:
        ucx_log().follow()
        return list(ucx_log().transports)

    async def add_peer(self, name: str, address: SlabAddress) -> None:
        """NIXL itself refuses a read outside the memory that the metadata describes."""
        found = await self._call(self._agent.add_remote_agent, address.agent_metadata)
        if found != name.encode():
            raise FetchError("transfer", "it described the memory of another worker")

    async def remove_peer(self, name: str) -> None:
        await self._call(self._agent.remove_remote_agent, name)

    async def read(self, name: str, peer: SlabAddress, targets: Blocks, sources: Blocks) -> None:
        """Copy a peer's slab blocks to ours. Cancelling this would not stop the bytes, so see it to its end."""
        size, runs = self._slab.block_bytes, merge_runs(chain(*targets), chain(*sources))

        def start() -> tuple[object, str]:
            local = [(self.address.address + target * size, count * size, 0) for target, _, count in runs]
            remote = [(peer.address + source * size, count * size, 0) for _, source, count in runs]
            descriptors = self._agent.get_xfer_descs
            handle = self._agent.initialize_xfer("READ", descriptors(local, "DRAM"), descriptors(remote, "DRAM"), name)
            began, state = time.perf_counter(), self._agent.transfer(handle)
            while state == "PROC" and time.perf_counter() - began < _EAGER_SECONDS:
                state = self._agent.check_xfer_state(handle)
            self.read_seconds += time.perf_counter() - began
            return handle, state

        handle, state = await self._call(start)
        began, delay = time.perf_counter(), _FIRST_POLL_SECONDS
        try:
            while state == "PROC":
                await asyncio.sleep(delay)
                delay = min(delay * 1.1, _LAST_POLL_SECONDS)
                state = await self._call(self._agent.check_xfer_state, handle)
            if state != "DONE":
                raise FetchError("transfer", "NIXL reported a failed read")
            self.read_seconds += time.perf_counter() - began
        finally:
            self._thread.submit(self._agent.release_xfer_handle, handle)

    async def _call(self, function: Callable[..., Result], *arguments: object) -> Result:
        try:
            return await asyncio.wrap_future(self._thread.submit(function, *arguments))
        except Exception as error:  # NIXL's errors have no base class of their own
            raise FetchError("transfer", f"NIXL: {error}") from error
