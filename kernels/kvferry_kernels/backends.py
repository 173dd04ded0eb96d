"""Chooses the kernels for a device. Each backend is imported only when chosen: Triton is absent on macOS."""

from __future__ import annotations

from typing import Any

import torch

from kvferry_kernels.interface import Kernels


def load_kernels(
    device: torch.device, dtype: torch.dtype, core_table: str | None = None, kv_dtype: torch.dtype | None = None
) -> Kernels[Any]:
    """`core_table` is the file through which CPU workers on one machine share its cores."""
    if device.type == "cuda":
        from kvferry_kernels.triton import TritonKernels

        return TritonKernels(device, dtype, kv_dtype=kv_dtype)
    from kvferry_kernels.cpu import CpuKernels

    return CpuKernels(device, dtype, core_table, kv_dtype=kv_dtype)
