"""The copy on a GPU: a few thread blocks walk all rows of all layers, with accesses that do not displace the cache."""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from kvferry_kernels.hicache.plan import Copy

_WARPS = 16
_ACCESSES_IN_FLIGHT = 2048  # for each block: 32 KiB when they are 16 bytes wide


@triton.jit
def _row_pointers(
    base: tl.tensor, offsets: tl.tensor, stride: tl.tensor, layer: tl.tensor, index: tl.tensor, live: tl.tensor,
    TABLES: tl.constexpr, WORD: tl.constexpr, ALIGN: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    start = base.to(tl.int64) + (tl.load(offsets + layer, live, 0) if TABLES else 0)
    return tl.multiple_of((start + index * stride).to(tl.pointer_type(WORD)), ALIGN)[:, None]


# Sizes that change from call to call must not each compile a kernel of their own.
@triton.jit(do_not_specialize=["count", "dst_rows", "src_rows"], do_not_specialize_on_alignment=["dst_at", "src_at"])
def copy_rows_kernel(
    k_dst: tl.tensor, v_dst: tl.tensor, k_src: tl.tensor, v_src: tl.tensor, k_dst_offsets: tl.tensor,
    v_dst_offsets: tl.tensor, k_src_offsets: tl.tensor, v_src_offsets: tl.tensor, k_dst_stride: tl.tensor,
    v_dst_stride: tl.tensor, k_src_stride: tl.tensor, v_src_stride: tl.tensor, dst_at: tl.tensor, src_at: tl.tensor,
    count: tl.tensor, dst_rows: tl.tensor, src_rows: tl.tensor,
    LAYERS: tl.constexpr, HAS_V: tl.constexpr, WORD: tl.constexpr, ALIGN: tl.constexpr, ROW_WORDS: tl.constexpr,
    TILE_ROWS: tl.constexpr, TILE_WORDS: tl.constexpr,
) -> None:  # fmt: skip
    """Each buffer is its first layer and, if there are more, a table of offsets. Offsets and strides are in bytes."""
    tiles_in_row: tl.constexpr = (ROW_WORDS + TILE_WORDS - 1) // TILE_WORDS
    for tile in range(tl.program_id(0), tl.cdiv(count * LAYERS, TILE_ROWS) * tiles_in_row, tl.num_programs(0)):
        item = tile // tiles_in_row * TILE_ROWS + tl.arange(0, TILE_ROWS)
        row, layer = item // LAYERS, item % LAYERS
        dst = tl.load(dst_at + row, row < count, -1).to(tl.int64)
        src = tl.load(src_at + row, row < count, -1).to(tl.int64)
        live = (dst >= 0) & (dst < dst_rows) & (src >= 0) & (src < src_rows)
        word = (tile % tiles_in_row * TILE_WORDS + tl.arange(0, TILE_WORDS))[None, :]
        mask = live[:, None] & (word < ROW_WORDS)

        # Both loads go out before either store, so that their trips over the bus overlap.
        k_from = _row_pointers(k_src, k_src_offsets, k_src_stride, layer, src, live, LAYERS > 1, WORD, ALIGN)
        k = tl.load(k_from + word, mask, eviction_policy="evict_first")
        if HAS_V:
            v_from = _row_pointers(v_src, v_src_offsets, v_src_stride, layer, src, live, LAYERS > 1, WORD, ALIGN)
            v = tl.load(v_from + word, mask, eviction_policy="evict_first")
            v_to = _row_pointers(v_dst, v_dst_offsets, v_dst_stride, layer, dst, live, LAYERS > 1, WORD, ALIGN)
            tl.store(v_to + word, v, mask, cache_modifier=".cs")
        k_to = _row_pointers(k_dst, k_dst_offsets, k_dst_stride, layer, dst, live, LAYERS > 1, WORD, ALIGN)
        tl.store(k_to + word, k, mask, cache_modifier=".cs")


def run(copy: Copy) -> None:
    (k_dst, k_src), (v_dst, v_src) = copy.parts[0], copy.parts[-1]
    tables = (k_dst, v_dst, k_src, v_src)
    align = min(table.alignment for table in tables)
    word_bytes = min(align, 4)
    row_words = copy.row_bytes // word_bytes
    words_at_once = _ACCESSES_IN_FLIGHT * align // word_bytes // len(copy.parts)
    tile_words = min(triton.next_power_of_2(row_words), words_at_once)
    tile_rows = words_at_once // tile_words
    count = len(copy.dst_indices)
    tiles = triton.cdiv(count * copy.layers, tile_rows) * triton.cdiv(row_words, tile_words)
    with torch.cuda.device(copy.device if copy.device.type == "cuda" else -1):  # Triton launches on the current device
        copy_rows_kernel[(min(tiles, copy.max_blocks),)](
            *(table.base for table in tables),
            *(table.offsets(copy.device) if copy.layers > 1 else None for table in tables),
            *(table.stride_bytes for table in tables),
            copy.dst_indices, copy.src_indices, count, min(k_dst.rows, v_dst.rows), min(k_src.rows, v_src.rows),
            LAYERS=copy.layers, HAS_V=len(copy.parts) == 2, WORD={1: tl.int8, 2: tl.int16, 4: tl.int32}[word_bytes],
            ALIGN=align, ROW_WORDS=row_words, TILE_ROWS=tile_rows, TILE_WORDS=tile_words,
            num_warps=_WARPS, num_stages=1,
        )  # fmt: skip
