"""Comparisons of the hicache copies with plain indexing, for any backend and any two kinds of memory."""

import math

import torch

from kvferry_kernels import hicache

FORMS = ["one_layer", "one_layer_mla", "all_layers", "all_layers_mla"]
ROWS = {  # dtype, shape, and the elements by which the destination is shifted from an aligned address
    "a_page_of_bytes": (torch.uint8, (2048,), 0),
    "a_page_larger_than_a_tile": (torch.uint8, (40_000,), 0),
    "heads": (torch.bfloat16, (3, 64), 0),
    "a_latent": (torch.float16, (576,), 0),
    "an_odd_number_of_bytes": (torch.float8_e4m3fn, (37,), 0),
    "an_odd_number_of_halves": (torch.float16, (5,), 0),
    "scalars": (torch.int64, (), 0),
    "a_misaligned_start": (torch.float32, (64,), 1),
}


def check_copy(form, rows, backend=None, place_dst=torch.clone, place_src=torch.clone, index_device="cpu", **options):
    """Copy from a page-first buffer to a layer-first one. Every byte of both is compared, the untouched ones too."""
    torch.manual_seed(0)
    dtype, shape, shift = ROWS[rows]
    layers, parts = 3 if form.startswith("all") else 1, 1 if form.endswith("mla") else 2
    row_bytes, shift_bytes = math.prod(shape) * dtype.itemsize, shift * dtype.itemsize
    src_bytes = torch.randint(256, (9, layers, parts, row_bytes), dtype=torch.uint8)
    dst_bytes = torch.randint(256, (parts, layers, 12, row_bytes + 16), dtype=torch.uint8)
    dst_indices, src_indices = torch.tensor([11, 0, 5, 6, 2]), torch.tensor([0, 8, 3, 3, 4])
    window = slice(shift_bytes, shift_bytes + row_bytes)
    expected = dst_bytes.clone()
    expected[:, :, dst_indices, window] = src_bytes[src_indices].permute(2, 1, 0, 3)

    def arguments(buffers):
        """`buffers` is [parts, layers, rows, bytes]."""
        typed = buffers.view(dtype).view(*buffers.shape[:3], *shape)
        return [hicache.LayerTable(part.unbind(0)) if layers > 1 else part[0] for part in typed]

    dst, src = place_dst(dst_bytes), place_src(src_bytes)
    dst_kind, src_kind = (torch.int32, torch.int64) if parts == 1 else (torch.int64, torch.int32)
    getattr(hicache, f"copy_{form}")(
        *arguments(dst[..., window]),
        dst_indices.to(index_device, dst_kind),
        *arguments(src.permute(2, 1, 0, 3)),
        src_indices.to(index_device, src_kind),
        backend=backend,
        **options,
    )
    if dst.is_cuda or src.is_cuda:
        torch.cuda.synchronize()
    assert torch.equal(dst.cpu(), expected)
    assert torch.equal(src.cpu(), src_bytes)


def check_copy_in_a_huge_buffer(backend=None, device="cpu"):
    """int32 indices whose rows lie past byte 2**32. The memory between the rows is never touched."""
    huge = torch.empty((5, 2**30), dtype=torch.uint8, device=device)[:, :64].zero_()
    small = torch.arange(128, dtype=torch.uint8, device=device).view(2, 64)
    far, near = torch.tensor([[4, 2], [0, 1]], dtype=torch.int32, device=device)
    hicache.copy_one_layer_mla(huge, far, small, near, backend=backend)
    back = torch.zeros_like(small)
    hicache.copy_one_layer_mla(back, near, huge, far, backend=backend)
    assert torch.equal(huge[far], small)
    assert torch.equal(back, small)
