"""Ranks as threads of the test's own process, joined by real Gloo groups on loopback."""

from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from functools import cache

import torch
from torch.distributed import HashStore, ProcessGroup, ProcessGroupGloo

from kvferry_kernels.ranks import ALONE, Ranks


def _group(store, rank, size):
    options = ProcessGroupGloo._Options()
    options._devices, options._timeout = [ProcessGroupGloo.create_device(hostname="127.0.0.1")], timedelta(seconds=60)
    group, gloo = ProcessGroup(store, rank, size), ProcessGroup.BackendType.GLOO
    group._set_default_backend(gloo)
    group._register_backend(torch.device("cpu"), gloo, ProcessGroupGloo(store, rank, size, options))
    return group


@cache
def _groups(size):
    store = HashStore()
    with ThreadPoolExecutor(size) as threads:
        return list(threads.map(lambda rank: _group(store, rank, size), range(size)))


def on_each_rank(size, work, *, dp_attention=False):
    """The results of `work(ranks)`, run on all ranks at once."""
    if size == 1:
        return [work(ALONE)]
    ranks = [Ranks(rank, size, group, dp_attention) for rank, group in enumerate(_groups(size))]
    try:
        with ThreadPoolExecutor(size) as threads:
            return list(threads.map(work, ranks))
    except BaseException:
        _groups.cache_clear()  # its ranks are out of step
        raise
