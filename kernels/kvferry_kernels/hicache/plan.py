"""Describes and checks a copy. The backends work on raw addresses, so nothing reaches them that was not checked."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor


class LayerTable:
    """One `[rows, ...]` buffer for each layer, all alike, and the table of their addresses. Build it once."""

    def __init__(self, buffers: Sequence[Tensor]) -> None:
        self.buffers = tuple(buffers)  # held so that the addresses stay valid
        if not self.buffers:
            raise ValueError("a LayerTable needs at least one buffer")
        first = self.buffers[0]
        for layer, buffer in enumerate(self.buffers):
            if not isinstance(buffer, Tensor):
                raise TypeError(f"a buffer must be a tensor, not {type(buffer).__name__}")
            if buffer.dim() == 0:
                raise ValueError("a buffer must be [rows, ...], not a scalar")
            if not buffer[:1].is_contiguous():
                raise ValueError(f"each row of a buffer must be contiguous, but it is {_describe(buffer)}")
            if _form(buffer) != _form(first):
                raise ValueError(f"layer {layer} is {_describe(buffer)}, but layer 0 is {_describe(first)}")
        self.device = first.device
        self.dtype = first.dtype
        self.rows = first.shape[0]
        self.row_shape = tuple(first.shape[1:])
        self.row_bytes = math.prod(self.row_shape) * first.element_size()
        self.stride_bytes = first.stride(0) * first.element_size() if self.rows > 1 else self.row_bytes
        self.addresses = tuple(buffer.data_ptr() for buffer in self.buffers)
        self.alignment = math.gcd(16, self.row_bytes, self.stride_bytes, *self.addresses)
        self._offsets: dict[torch.device, Tensor] = {}

    def __len__(self) -> int:
        return len(self.buffers)

    @cached_property
    def pinned(self) -> bool:
        return all(buffer.is_pinned() for buffer in self.buffers)

    @cached_property
    def base(self) -> Tensor:
        """The first element's bytes. ROCm maps registered memory elsewhere, and Triton translates a tensor."""
        first = self.buffers[0].detach()
        return first.as_strided((min(first.numel(), 1),), (1,)).view(torch.uint8)

    def offsets(self, device: torch.device) -> Tensor:
        """Each buffer's distance from `base`, on the device that copies, which for pinned buffers is not their own."""
        if device not in self._offsets:
            distances = [address - self.addresses[0] for address in self.addresses]
            self._offsets[device] = torch.tensor(distances, dtype=torch.int64, device=device)
        return self._offsets[device]


@dataclass(frozen=True, slots=True)
class Copy:
    parts: Sequence[tuple[LayerTable, LayerTable]]  # (destination, source) of K and of V, or of the single buffer
    dst_indices: Tensor  # contiguous, on `device`
    src_indices: Tensor
    device: torch.device  # who does the copying
    layers: int
    row_bytes: int
    max_blocks: int


def plan_copy(
    parts: Sequence[tuple[LayerTable, LayerTable]], dst_indices: Tensor, src_indices: Tensor, max_blocks: int
) -> Copy:
    """Raise TypeError, ValueError or IndexError, naming the argument, unless the copy is safe to run."""
    prefixes = ("k_", "v_") if len(parts) == 2 else ("",)
    targets = {f"{prefix}dst": dst for prefix, (dst, _) in zip(prefixes, parts, strict=True)}
    sources = {f"{prefix}src": src for prefix, (_, src) in zip(prefixes, parts, strict=True)}
    _check_alike(targets | sources)
    for name, table in targets.items():
        if table.stride_bytes < table.row_bytes:
            raise ValueError(f"the rows of {name} overlap: it is {_describe(table.buffers[0])}")
    _check_indices("dst_indices", dst_indices, targets)
    _check_indices("src_indices", src_indices, sources)
    if len(dst_indices) != len(src_indices):
        raise ValueError(f"dst_indices has {len(dst_indices)} entries, but src_indices has {len(src_indices)}")
    if max_blocks < 1:
        raise ValueError(f"max_blocks must be at least 1, not {max_blocks}")
    device = _copying_device(targets | sources, {"dst_indices": dst_indices, "src_indices": src_indices})
    dst_indices, src_indices = (indices.to(device).contiguous() for indices in (dst_indices, src_indices))
    return Copy(parts, dst_indices, src_indices, device, len(parts[0][0]), parts[0][0].row_bytes, max_blocks)


def _check_alike(tables: dict[str, LayerTable]) -> None:
    first_name, first = next(iter(tables.items()))
    for name, table in tables.items():
        if not isinstance(table, LayerTable):
            raise TypeError(f"{name} must be a LayerTable, not {type(table).__name__}")
        if len(table) != len(first):
            raise ValueError(f"{name} has {len(table)} layers, but {first_name} has {len(first)}")
        if table.dtype != first.dtype:
            raise TypeError(f"{name} is {table.dtype}, but {first_name} is {first.dtype}")
        if table.row_shape != first.row_shape:
            raise ValueError(f"{name} has rows of shape {table.row_shape}, but {first_name} has {first.row_shape}")


def _check_indices(name: str, indices: Tensor, tables: dict[str, LayerTable]) -> None:
    if not isinstance(indices, Tensor) or indices.dtype not in (torch.int32, torch.int64):
        found = indices.dtype if isinstance(indices, Tensor) else type(indices).__name__
        raise TypeError(f"{name} must be an int32 or int64 tensor, not {found}")
    if indices.dim() != 1:
        raise ValueError(f"{name} must have one dimension, not shape {tuple(indices.shape)}")
    if indices.device.type != "cpu" or not len(indices):
        return  # reading them would wait for the GPU, whose kernel skips rows that are out of range
    low, high = map(int, indices.aminmax())
    for table_name, table in tables.items():
        if low < 0 or high >= table.rows:
            raise IndexError(f"{name} holds {low if low < 0 else high}, but {table_name} has {table.rows} rows")


def _copying_device(tables: dict[str, LayerTable], indices: dict[str, Tensor]) -> torch.device:
    devices = {name: table.device for name, table in tables.items()}
    devices |= {name: tensor.device for name, tensor in indices.items()}
    chosen = next((device for device in devices.values() if device.type == "cuda"), torch.device("cpu"))
    for name, device in devices.items():
        if device.type not in ("cpu", "cuda"):
            raise ValueError(f"{name} is on {device}; it must be on a GPU or in host memory")
        if device.type == "cuda" and device != chosen:
            raise ValueError(f"{name} is on {device}, but the copy runs on {chosen}")
        if device != chosen and name in tables and not tables[name].pinned:
            raise ValueError(f"{name} is in pageable host memory, which {chosen} cannot reach; pin it")
    return chosen


def _form(buffer: Tensor) -> tuple[object, ...]:
    return buffer.shape, buffer.stride(0) if len(buffer) > 1 else 0, buffer.dtype, buffer.device


def _describe(buffer: Tensor) -> str:
    return f"{buffer.dtype} {tuple(buffer.shape)} with strides {buffer.stride()} on {buffer.device}"
