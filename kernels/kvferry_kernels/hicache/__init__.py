"""Copies rows of KV cache between buffers: `dst[dst_indices[i]] = src[src_indices[i]]`, byte for byte.

A buffer is `[rows, ...]` of any dtype, with any row stride and each row contiguous. Destination indices are distinct,
and no row is both read and written. If any tensor is on a GPU, the others must be on it or pinned, and the copy is
queued on its current stream; otherwise the copy is done, without the GIL, when the call returns.
"""

from __future__ import annotations

from importlib import import_module
from typing import Literal

from torch import Tensor

from kvferry_kernels.hicache.plan import Copy, LayerTable, plan_copy

__all__ = ["LayerTable", "copy_all_layers", "copy_all_layers_mla", "copy_one_layer", "copy_one_layer_mla"]

Backend = Literal["reference", "cpu", "triton"]

# Eight blocks keep 256 KiB in flight, about three times what PCIe 5 holds, and leave the rest of the card to the model.
MAX_BLOCKS = 8


def copy_one_layer(
    k_dst: Tensor,
    v_dst: Tensor,
    dst_indices: Tensor,
    k_src: Tensor,
    v_src: Tensor,
    src_indices: Tensor,
    *,
    max_blocks: int = MAX_BLOCKS,
    backend: Backend | None = None,
) -> None:
    """Copy rows of one layer's K and V. `max_blocks` caps a GPU's thread blocks; `backend` defaults by device."""
    parts = [(LayerTable([k_dst]), LayerTable([k_src])), (LayerTable([v_dst]), LayerTable([v_src]))]
    _run(plan_copy(parts, dst_indices, src_indices, max_blocks), backend)


def copy_one_layer_mla(
    dst: Tensor,
    dst_indices: Tensor,
    src: Tensor,
    src_indices: Tensor,
    *,
    max_blocks: int = MAX_BLOCKS,
    backend: Backend | None = None,
) -> None:
    """Copy rows of one layer that has a single buffer."""
    _run(plan_copy([(LayerTable([dst]), LayerTable([src]))], dst_indices, src_indices, max_blocks), backend)


def copy_all_layers(
    k_dst: LayerTable,
    v_dst: LayerTable,
    dst_indices: Tensor,
    k_src: LayerTable,
    v_src: LayerTable,
    src_indices: Tensor,
    *,
    max_blocks: int = MAX_BLOCKS,
    backend: Backend | None = None,
) -> None:
    """Copy the same rows of every layer's K and V, in one launch."""
    _run(plan_copy([(k_dst, k_src), (v_dst, v_src)], dst_indices, src_indices, max_blocks), backend)


def copy_all_layers_mla(
    dst: LayerTable,
    dst_indices: Tensor,
    src: LayerTable,
    src_indices: Tensor,
    *,
    max_blocks: int = MAX_BLOCKS,
    backend: Backend | None = None,
) -> None:
    """Copy the same rows of every layer's single buffer, in one launch."""
    _run(plan_copy([(dst, src)], dst_indices, src_indices, max_blocks), backend)


def _run(copy: Copy, backend: Backend | None) -> None:
    backend = backend or ("cpu" if copy.device.type == "cpu" else "triton")
    if backend == "cpu" and copy.device.type != "cpu":
        raise ValueError(f"the cpu backend cannot reach tensors on {copy.device}")
    if len(copy.dst_indices) and copy.row_bytes:
        # Imported on use: Triton is absent on macOS, and a GPU worker has no need of Numba.
        import_module(f"{__name__}.{backend}").run(copy)
