"""A forward pass written down as calls of routines, for a team to run without Python.

A call is the words `code, tasks, length, arguments...`, and a code of 0 ends the tape. A call starts only when every
task of the one before it has finished.
"""

from __future__ import annotations

import struct
from collections.abc import Hashable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kvferry_kernels.cpu.compiler import Routine
from kvferry_kernels.cpu.memory import HUGE_PAGE, Scratch
from kvferry_kernels.matrices import Format

CODE, TASKS, LENGTH, ARGUMENTS = range(4)
_HEADER = struct.Struct("3q")
_END = bytes(8)
_FLOAT32 = np.dtype(np.float32)


def rows_of(x: Tensor) -> tuple[Tensor, int]:
    """An activation as a routine's `Rows`."""
    strides = x.stride()
    if not x.is_contiguous() and strides[1:] != ((1,) if len(strides) == 2 else (x.shape[2], 1)):
        raise ValueError(f"each row of an activation must be contiguous, but its strides are {strides}")
    return x, strides[0]


def split_work(items: int, item_cost: int, task_cost: int) -> tuple[int, int]:
    """The number of tasks of about `task_cost`, and the items in each but the last."""
    each = max(1, task_cost // max(1, item_cost))
    return -(-items // each), each


class Tape:
    """Keeps alive what it points to outside `scratch`. Without a `scratch`, results get memory of their own."""

    def __init__(self, dtype: torch.dtype, cores: int, scratch: Scratch | None = None) -> None:
        self.dtype = dtype
        self.cores = cores
        self.most_tasks = 0
        self.words = bytearray(_END)
        self.plans: dict[Hashable, Any] = {}  # what earlier calls work out for later ones, by all that it depends on
        self._scratch = scratch
        self._scratch_pages = scratch.pages if scratch else set()
        self._kept: list[Tensor] = []

    def empty(self, *shape: int, dtype: np.dtype[Any] = _FLOAT32) -> Tensor:
        return self._scratch.empty(shape, dtype) if self._scratch else torch.from_numpy(np.empty(shape, dtype))

    def add(self, routine: Routine, tasks: int, *arguments: Any, format: Format | None = None) -> None:
        """Append a call. A pointer argument is a tensor or None. With a `format`, what is stored is codes."""
        if not tasks:
            return
        values: list[Any] = []
        for argument in arguments:
            values += argument if isinstance(argument, tuple) else (argument,)
        stored = torch.uint8 if format else self.dtype
        if routine.first_stored is not None and values[routine.first_stored].dtype is torch.float8_e4m3fn:
            stored = torch.float8_e4m3fn
        for index, dtype in routine.pointers:
            tensor = values[index]
            if tensor is None:
                values[index] = 0
                continue
            if tensor.dtype is not (dtype or stored):
                raise TypeError(f"expected a tensor of {dtype or stored}, got one of {tensor.dtype}")
            values[index] = address = tensor.data_ptr()
            if address // HUGE_PAGE not in self._scratch_pages:
                self._kept.append(tensor)
        header = _HEADER.pack(routine.address(format or stored), tasks, ARGUMENTS + len(values))
        self.words[-len(_END) :] = header + routine.arguments.pack(*values) + _END
        self.most_tasks = max(self.most_tasks, tasks)
