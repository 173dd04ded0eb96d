"""Measures the memory that a worker may take: from its container's limit, its machine and its GPU."""

from __future__ import annotations

from pathlib import Path

import psutil

from kvferry_engine.sizing import Memory
from kvferry_kernels.devices import Device
from kvferry_protocol.settings import WorkerSettings

_CGROUP_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))
_GPU_OVERHEAD_BYTES = 2**31  # the driver's context, CUDA graphs, and the scratch of libraries and kernels


def container_limit(files: tuple[Path, ...] = _CGROUP_LIMITS) -> int | None:
    """The cgroup's limit, v2 or v1. Without one, v2 says "max" and v1 gives a number beyond any machine."""
    texts = [file.read_text().strip() for file in files if file.exists()]
    return next((int(text) for text in texts if text.isdigit() and int(text) < psutil.virtual_memory().total), None)


def measure_memory(settings: WorkerSettings, device: Device, activation_bytes: int, host_bytes: int = 0) -> Memory:
    """What is left for one rank once a step has taken so much on the device, and on the host."""
    processes = settings.local_workers * settings.tensor_parallel_size
    on_device = device.spare_bytes(settings.gpu_memory_utilization / settings.device_workers)
    machine, limit = psutil.virtual_memory(), container_limit()
    pending = host_bytes + (activation_bytes if on_device is None else 0)
    most = (limit or machine.total) // processes - psutil.Process().memory_info().rss - pending
    # Without a limit the machine is shared with programs that we know nothing of, so most of it is left to them.
    default = most * 2 // 3 if limit else min(most, machine.available // processes - pending) // 3
    return Memory(most, default, None if on_device is None else on_device - activation_bytes - _GPU_OVERHEAD_BYTES)
