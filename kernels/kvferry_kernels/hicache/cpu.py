"""The copy on a CPU: one compiled call for all layers, on the calling thread alone, so that a step keeps its cores."""

from __future__ import annotations

import numpy as np
import torch

from kvferry_kernels.cpu.copying import copy_rows
from kvferry_kernels.hicache.plan import Copy


def run(copy: Copy) -> None:
    buffers = np.empty((copy.layers, len(copy.parts), 4), np.int64)
    for part, (dst, src) in enumerate(copy.parts):
        buffers[:, part, 0], buffers[:, part, 1] = dst.addresses, dst.stride_bytes
        buffers[:, part, 2], buffers[:, part, 3] = src.addresses, src.stride_bytes
    copy_rows(torch.from_numpy(buffers.reshape(-1, 4)), copy.dst_indices, copy.src_indices, copy.row_bytes)
