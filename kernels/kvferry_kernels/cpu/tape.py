"""A forward pass written down as calls of routines, for a team to run without Python.

A call is the words `code, tasks, length, arguments...`, and a code of 0 ends the tape. A call starts only when every
task of the one before it has finished.
"""

from __future__ import annotations

import struct
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kvferry_kernels.cpu.compiler import Routine
from kvferry_kernels.cpu.memory import Scratch
from kvferry_kernels.cpu.product import Rows

CODE, TASKS, LENGTH, ARGUMENTS = range(4)
_HEADER = struct.Struct("3q")
_END = bytes(8)


def rows_of(x: Tensor) -> Rows:
    """An activation as routines take it."""
    if not x.is_contiguous() and not x[0].is_contiguous():
        raise ValueError(f"each row of an activation must be contiguous, but its strides are {x.stride()}")
    return Rows(x, x.stride(0))


def split_work(items: int, item_cost: int, task_cost: int) -> tuple[int, int]:
    """The number of tasks of about `task_cost`, and the items in each but the last."""
    each = max(1, task_cost // max(1, item_cost))
    return -(-items // each), each


class Tape:
    """Keeps alive every tensor that it points to. Without a `scratch`, results get memory of their own."""

    def __init__(self, dtype: torch.dtype, cores: int, scratch: Scratch | None = None) -> None:
        self.dtype = dtype
        self.cores = cores
        self.most_tasks = 0
        self.words = bytearray(_END)
        self._scratch = scratch
        self._kept: list[Tensor] = []

    def empty(self, *shape: int, dtype: type[np.generic] = np.float32) -> Tensor:
        return self._scratch.empty(shape, dtype) if self._scratch else torch.from_numpy(np.empty(shape, dtype))

    def add(self, routine: Routine, tasks: int, *arguments: Any) -> None:
        """Append a call. A pointer argument is a tensor or None."""
        if not tasks:
            return
        values = [leaf for value in arguments for leaf in (value if isinstance(value, tuple) else (value,))]
        for index, hint in enumerate(routine.parameters):
            if hint is not int and hint is not float:
                values[index] = self._point_to(values[index], hint.__metadata__[0] or self.dtype)
        header = _HEADER.pack(routine.address(self.dtype), tasks, ARGUMENTS + len(values))
        self.words[-len(_END) :] = header + routine.arguments.pack(*values) + _END
        self.most_tasks = max(self.most_tasks, tasks)

    def _point_to(self, tensor: Tensor | None, dtype: torch.dtype) -> int:
        if tensor is None:
            return 0
        if tensor.dtype is not dtype or not tensor.is_cpu:
            raise TypeError(f"expected a tensor of {dtype} on the cpu, got one of {tensor.dtype} on {tensor.device}")
        if not (self._scratch and self._scratch.holds(tensor)):
            self._kept.append(tensor)
        return tensor.data_ptr()
