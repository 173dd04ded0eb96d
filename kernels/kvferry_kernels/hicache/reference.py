"""The copy in plain PyTorch, which the other backends are tested against."""

from __future__ import annotations

from kvferry_kernels.hicache.plan import Copy


def run(copy: Copy) -> None:
    for targets, sources in copy.parts:
        for dst, src in zip(targets.buffers, sources.buffers, strict=True):
            dst[copy.dst_indices.to(dst.device)] = src[copy.src_indices.to(src.device)].to(dst.device)
