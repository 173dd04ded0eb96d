"""Where weights and activations live: in huge pages where the system has them, since streaming misses the TLB less."""

from __future__ import annotations

import contextlib
import math
import mmap
import weakref
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

HUGE_PAGE = 2 << 20
_REGION_BYTES = 64 << 20
_ALIGNMENT = 64


class Arena:
    """Hands out zeroed, aligned memory from large regions. A region is returned when nothing in it is in use."""

    def __init__(self) -> None:
        self._free: NDArray[np.uint8] = np.empty(0, np.uint8)

    def take(self, size: int) -> NDArray[np.uint8]:
        if size > len(self._free):
            region = mmap.mmap(-1, max(size + -size % HUGE_PAGE, _REGION_BYTES) + HUGE_PAGE, mmap.MAP_PRIVATE)
            with contextlib.suppress(AttributeError, OSError):  # Only some Linux kernels have huge pages.
                region.madvise(mmap.MADV_HUGEPAGE)
            whole = np.frombuffer(region, np.uint8)
            self._free = whole[-whole.ctypes.data % HUGE_PAGE :][: len(whole) - HUGE_PAGE]
        taken, self._free = self._free[:size], self._free[size + -size % _ALIGNMENT :]
        return taken

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.from_numpy(self.take(math.prod(shape) * dtype.itemsize)).view(dtype).view(shape)


class Scratch:
    """The activations of every pass. Buffers never move or go away, because recorded tapes point into them.

    A tape runs in the order in which it was recorded, so once the forward pass has dropped its last view of a buffer,
    any later operation may write there. A few buffers thus serve all layers, and stay in the processor's cache.
    """

    def __init__(self) -> None:
        self.pages: set[int] = set()  # `address // HUGE_PAGE` of every byte of scratch memory, and of nothing else
        self._arena = Arena()
        self._buffers: list[NDArray[np.uint8]] = []
        self._users: dict[int, weakref.ref[Any]] = {}

    def begin_pass(self) -> None:
        self._users.clear()

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Tensor:
        index = self._free_buffer(math.prod(shape) * dtype.itemsize)
        array = np.ndarray(shape, dtype, self._buffers[index])
        self._users[index] = weakref.ref(array)  # It lives as long as any view of the tensor.
        return torch.from_numpy(array)

    def unclaimed(self, tensor: Tensor) -> Tensor:
        """The same memory, as a view that does not keep later operations out of its buffer."""
        address = tensor.data_ptr()
        if address // HUGE_PAGE in self.pages:
            for buffer in self._buffers:
                if 0 <= (offset := address - buffer.ctypes.data) < len(buffer):
                    rest = torch.from_numpy(buffer[offset:]).view(tensor.dtype)
                    return rest.as_strided(tensor.shape, tensor.stride())
        return tensor

    def _free_buffer(self, size: int) -> int:
        for index, buffer in enumerate(self._buffers):
            if len(buffer) >= size and (index not in self._users or self._users[index]() is None):
                return index
        buffer = self._arena.take(1 << (size - 1).bit_length())
        self._buffers.append(buffer)
        self.pages.update(range(buffer.ctypes.data // HUGE_PAGE, -(-(buffer.ctypes.data + len(buffer)) // HUGE_PAGE)))
        return len(self._buffers) - 1
