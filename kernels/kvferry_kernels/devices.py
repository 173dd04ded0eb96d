"""Memory and the order of work on a device: all that the engine needs of it besides the operations."""

from __future__ import annotations

import mmap
import os
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress

import torch
from torch import Tensor

from kvferry_protocol.errors import SetupError


class Device:
    """The CPU, where work is done by the time that the call for it returns."""

    place = torch.device("cpu")
    name = "cpu"

    def empty(self, size: int) -> Tensor:
        """`size` bytes of the device's memory."""
        memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)  # aligned, and taken from the system only as it is written
        if hasattr(mmap, "MADV_HUGEPAGE"):
            with suppress(OSError):  # a kernel may be built without huge pages
                memory.madvise(mmap.MADV_HUGEPAGE)
        return torch.frombuffer(memory, dtype=torch.uint8)

    def host_empty(self, size: int, file: int | None = None) -> Tensor:
        """`size` bytes of host memory that the device can copy to and from, shared by all who give the same `file`."""
        if file is None:
            return Device.empty(self, size)
        os.ftruncate(file, size)
        return torch.frombuffer(mmap.mmap(file, size), dtype=torch.uint8)

    def spare_bytes(self, share: float) -> int | None:
        """How much more this process may take if it is to use `share` of the device. None if that is host memory."""
        return None

    def upload(self, tensor: Tensor) -> Tensor:
        """A host tensor on the device, without waiting."""
        return tensor

    def download(self, tensor: Tensor) -> Callable[[], list[int]]:
        """A call that waits for the work queued so far, and gives a device tensor's values."""
        values = tensor.tolist()
        return lambda: values

    def snapshot(self, tensor: Tensor) -> Callable[[], Tensor]:
        """Like `download`, for a tensor too large to be a list."""
        copy = tensor.clone()
        return lambda: copy

    def aside(self) -> AbstractContextManager[object]:
        """Work queued inside runs in order, beside the model's."""
        return nullcontext()

    def finish_aside(self) -> None:
        """Wait for all that was queued `aside`."""

    def mark(self) -> Callable[[], None]:
        """A call, for any thread, after which that thread's work follows the work queued here so far."""
        return lambda: None


class CudaDevice(Device):
    """The first visible GPU, which is also each new thread's current one."""

    place = torch.device("cuda", 0)

    def __init__(self) -> None:
        self.name = torch.cuda.get_device_name()
        self._side_stream = torch.cuda.Stream(priority=-1)  # or a copy would queue behind a large kernel's blocks

    def empty(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, device=self.place)

    def host_empty(self, size: int, file: int | None = None) -> Tensor:
        # torch's own pinned allocator would round the size up to a power of two.
        memory = super().host_empty(size, file)
        torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(memory.data_ptr(), size, 0))
        weakref.finalize(memory, torch.cuda.cudart().cudaHostUnregister, memory.data_ptr())
        return memory

    def spare_bytes(self, share: float) -> int:
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info()
        return min(free, int(total * share) - torch.cuda.memory_reserved())

    def upload(self, tensor: Tensor) -> Tensor:
        return tensor.pin_memory().to(self.place, non_blocking=True)

    def download(self, tensor: Tensor) -> Callable[[], list[int]]:
        copy = self.snapshot(tensor)
        return lambda: copy().tolist()

    def snapshot(self, tensor: Tensor) -> Callable[[], Tensor]:
        copy = tensor.to("cpu", non_blocking=True)
        done = _mark()

        def wait() -> Tensor:
            done.synchronize()
            return copy

        return wait

    def aside(self) -> AbstractContextManager[object]:
        return torch.cuda.stream(self._side_stream)

    def finish_aside(self) -> None:
        with self.aside():
            _mark().synchronize()

    def mark(self) -> Callable[[], None]:
        return _mark().wait


def _mark() -> torch.cuda.Event:
    """The end of the current stream's work so far. Waiting for it sleeps, where waiting for the stream would spin."""
    event = torch.cuda.Event(blocking=True)
    event.record()
    return event


def uses_gpu(kind: str) -> bool:
    """`kind` is auto, cpu or cuda."""
    if kind != "cpu" and torch.cuda.is_available():
        return True
    if kind == "cuda":
        raise SetupError(
            f"--device is cuda, but torch {torch.__version__} finds no GPU; check the driver and the build"
        )
    return False


def open_device(kind: str) -> Device:
    return CudaDevice() if uses_gpu(kind) else Device()


def gpu_environments(ranks: int) -> list[dict[str, str]]:
    """The variables that make another GPU the first for each rank. It still sees the others, for direct copies."""
    if (found := torch.cuda.device_count()) < ranks:
        raise SetupError(
            f"--tensor-parallel-size is {ranks}, but this worker sees {found} GPU{'s' * (found != 1)}; "
            "lower it or give the worker more"
        )
    # ROCm reads either variable, and prefers its own.
    names = [name for name in ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES") if os.environ.get(name)]
    gpus = os.environ[names[0]].replace(",", " ").split()[:ranks] if names else [str(gpu) for gpu in range(ranks)]
    orders = [",".join(gpus[rank:] + gpus[:rank]) for rank in range(ranks)]
    return [dict.fromkeys(names or ["CUDA_VISIBLE_DEVICES"], order) for order in orders]
