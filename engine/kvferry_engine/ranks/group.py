"""Starts a worker's other ranks as children of rank 0, and joins them all in process groups.

Nothing of it can be reached from another machine or found on a disk: ranks meet in files that have no name, and
collectives listen on loopback. The groups are not torch.distributed's default one, which a program may be using.
"""

from __future__ import annotations

import os
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from typing import Any

import msgspec
import torch
import torch.distributed as dist
from pydantic import SecretStr

from kvferry_engine.ranks.link import Link
from kvferry_engine.ranks.watch import MembersWatch, Watch
from kvferry_kernels.devices import gpu_environments, uses_gpu
from kvferry_kernels.ranks import Ranks
from kvferry_protocol.errors import SetupError
from kvferry_protocol.settings import WorkerSettings

_LINKS = 2
_PASS_TIMEOUT = timedelta(minutes=30)  # a first pass compiles kernels
_HOST_TIMEOUT = timedelta(days=3650)  # a rank may wait for another to load, or for work
_NCCL_DEFAULTS = {
    # Multicast stops NCCL's start on hosts that cannot bind it, and has gathered out of order from reordered GPUs.
    "NCCL_NVLS_ENABLE": "0",
    "NCCL_RUNTIME_CONNECT": "0",  # or each algorithm would take its buffers at first use, after the cache has its own
}


class Brief(msgspec.Struct):
    """What a rank is told. It travels on the lifeline, since anyone can read a command line."""

    rank: int
    settings: dict[str, Any]
    policy: Any
    entry: str
    own_process: bool
    store: int  # this and the rest are descriptors, which have the same numbers in every rank
    slab: int
    links: list[int]


class Group:
    """One rank's hold on the others."""

    def __init__(self, settings: WorkerSettings, brief: Brief, watch: Watch, links: list[list[Link]]) -> None:
        self.settings = settings  # these name the model's folder and the ranks' core table
        self.links = links  # rank 0 has two to each other rank, and those have their two to rank 0
        self.slab_file = brief.slab  # empty, and shared by all ranks
        self.watch = watch
        rank, size = brief.rank, settings.tensor_parallel_size
        with self.starting():
            # Nothing could end rank 0's wait in the store for a rank that has died, so it first hears from each.
            for link, _ in links:
                link.send_bytes(b"") if rank else link.recv_bytes()
            self._store = dist.FileStore(_path(brief.store), size)
            self.host = self.new_host_group("host", rank)
            group = self._nccl(rank) if uses_gpu(settings.device) else self.new_host_group("model", rank, _PASS_TIMEOUT)
        self.ranks = Ranks(rank, size, group, settings.enable_dp_attention)

    def new_host_group(self, name: str, rank: int, timeout: timedelta = _HOST_TIMEOUT) -> dist.ProcessGroup:
        """A Gloo group, for one thread of each rank. All ranks ask for it at the same time."""
        options = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
        options._devices, options._timeout = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")], timeout
        return self._group(name, rank, "cpu", dist.ProcessGroup.BackendType.GLOO, dist.ProcessGroupGloo, options)

    def gather(self, values: Sequence[int]) -> list[list[int]]:
        """Every rank's values, once all have given theirs."""
        own = torch.tensor(values, dtype=torch.int64)
        each = [torch.empty_like(own) for _ in range(self.host.size())]
        self.host.allgather([each], [own]).wait()
        return [part.tolist() for part in each]

    @contextmanager
    def starting(self) -> Iterator[None]:
        """If the work inside fails, the other ranks end. If it failed because one of them had, the error says so."""
        try:
            yield
        except BaseException as error:
            failure = self.watch.verdict() if isinstance(error, RuntimeError | OSError | EOFError) else None
            self.close()
            if failure:
                raise SetupError(failure) from error
            raise

    def close(self) -> None:
        """On rank 0, end the other ranks. The exit of any rank before this is a failure of the worker."""
        self.watch.close()
        if self.slab_file >= 0:
            os.close(self.slab_file)
            self.slab_file = -1

    def _nccl(self, rank: int) -> dist.ProcessGroup:
        os.environ.update(_NCCL_DEFAULTS | dict(os.environ) | {"NCCL_SOCKET_IFNAME": "lo"})
        options = dist.ProcessGroupNCCL.Options()
        options._timeout = _PASS_TIMEOUT
        group = self._group("model", rank, "cuda", dist.ProcessGroup.BackendType.NCCL, dist.ProcessGroupNCCL, options)
        self.watch.aborts.append(group.abort)  # Gloo notices a closed socket, but NCCL's kernels would spin on
        # NCCL takes its buffers at the first collective, which must come before the GPU's memory is measured.
        group.allreduce([torch.zeros(1, device="cuda")]).wait()
        if self.settings.enable_dp_attention:  # those between each pair of ranks wait for the first exchange
            sent = torch.zeros((group.size(), 2**20), device="cuda")
            dist.all_to_all_single(torch.empty_like(sent), sent, group=group)
        torch.cuda.synchronize()
        return group

    def _group(self, name: str, rank: int, device: str, kind: Any, backend: Any, options: Any) -> dist.ProcessGroup:
        store, size = dist.PrefixStore(name, self._store), self.settings.tensor_parallel_size
        group = dist.ProcessGroup(store, rank, size)
        group._set_default_backend(kind)
        group._register_backend(torch.device(device), kind, backend(store, rank, size, options))
        return group


def rank_environments(settings: WorkerSettings) -> list[dict[str, str]]:
    """The variables that give each rank its device. It refuses a machine that cannot run them all."""
    size = settings.tensor_parallel_size
    if sys.platform != "linux":
        raise SetupError("--tensor-parallel-size above 1 needs Linux")
    return gpu_environments(size) if uses_gpu(settings.device) else [{}] * size


def start_group(
    settings: WorkerSettings, policy: object, entry: Callable[..., object], *, own_process: bool = True
) -> Group:
    """Be rank 0. Each other rank calls `entry(settings, policy, group)`, a function of a module, and never returns.

    If a rank fails, so does this process; or, unless that is the worker's `own_process`, its next step.
    """
    size = settings.tensor_parallel_size
    environments = rank_environments(settings)
    # The store's file is never closed: torch opens its path again whenever it frees the store.
    store, slab = os.memfd_create("kvferry-ranks"), os.memfd_create("kvferry-slab")
    shared = [store, slab]
    if not settings.core_table:
        shared.append(os.memfd_create("kvferry-cores"))
        settings = settings.model_copy(update={"core_table": _path(shared[-1])})
    values = {name: value.get_secret_value() if isinstance(value, SecretStr) else value for name, value in settings}
    brief = Brief(0, values, policy, f"{entry.__module__}:{entry.__name__}", own_process, store, slab, [])

    def start(rank: int, ours: Link, theirs: Sequence[Link]) -> subprocess.Popen[bytes]:
        lifeline, *links = (end.fileno() for end in theirs)
        child = subprocess.Popen(
            [sys.executable, "-P", "-m", "kvferry_engine.ranks", str(lifeline)],
            env=os.environ | environments[rank],
            stdin=subprocess.DEVNULL,
            pass_fds=[*shared, lifeline, *links],
        )
        for end in theirs:
            end.close()
        ours.send_bytes(msgspec.msgpack.encode(msgspec.structs.replace(brief, rank=rank, links=links)))
        return child

    ends = [list(zip(*(Link.pair() for _ in range(1 + _LINKS)), strict=True)) for _ in range(1, size)]
    starts = [partial(start, rank, ours[0], theirs) for rank, (ours, theirs) in enumerate(ends, 1)]
    watch = MembersWatch(starts, [ours[0] for ours, _ in ends], own_process)
    return Group(settings, brief, watch, [list(ours[1:]) for ours, _ in ends])


def _path(descriptor: int) -> str:
    return f"/proc/self/fd/{descriptor}"
