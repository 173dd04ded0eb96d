"""The operations that treat each row alone: RMSNorm, RoPE with the KV write, and the gated activation.

Each reads and writes its data once. A program takes about `_TILE` elements, as part of a long vector or as several
short ones, and row offsets are 64-bit because a step's activations can pass 2**31 elements.
"""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from kvferry_kernels.interface import Activation, Batch, PagedKV

_TILE = 2048


@triton.jit
def _rows_and_heads(tile: tl.tensor, HEADS: tl.constexpr, VECTORS: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The row and head of each vector of a tile, as columns."""
    vector = (tile * VECTORS + tl.arange(0, VECTORS))[:, None]
    return (vector // HEADS).to(tl.int64), vector % HEADS


@triton.jit(do_not_specialize=["rows"])
def rms_norm_kernel(
    out: tl.tensor, x: tl.tensor, residual: tl.tensor, weight: tl.tensor, x_stride: tl.tensor,
    residual_stride: tl.tensor, rows: tl.tensor, eps: tl.tensor,
    HEADS: tl.constexpr, SIZE: tl.constexpr, VECTORS: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    row, head = _rows_and_heads(tl.program_id(0), HEADS, VECTORS)
    column = tl.arange(0, WIDTH)[None, :]
    mask, offset = (row < rows) & (column < SIZE), head * SIZE + column
    scale = tl.load(weight + column, column < SIZE)
    total = tl.load(x + row * x_stride + offset, mask, 0.0).to(tl.float32)
    if residual is not None:
        stream = residual + row * residual_stride + offset
        rounded = (total + tl.load(stream, mask, 0.0).to(tl.float32)).to(residual.dtype.element_ty)
        tl.store(stream, rounded, mask)
        total = rounded.to(tl.float32)
    normal = total * tl.rsqrt(tl.sum(total * total, 1, keep_dims=True) / SIZE + eps)
    tl.store(out + row * (HEADS * SIZE) + offset, normal * scale, mask)


def rms_norm(x: Tensor, weight: Tensor, eps: float, residual: Tensor | None) -> Tensor:
    rows, heads, size = len(x), x.shape[1] if x.dim() == 3 else 1, x.shape[-1]
    width = triton.next_power_of_2(size)
    vectors = max(1, _TILE // width)
    out = x.new_empty(x.shape)
    rms_norm_kernel[(triton.cdiv(rows * heads, vectors),)](
        out, x, residual, weight, x.stride(0), 0 if residual is None else residual.stride(0), rows, eps,
        HEADS=heads, SIZE=size, VECTORS=vectors, WIDTH=width, num_warps=min(16, vectors * width // 512),
    )  # fmt: skip
    return out


@triton.jit
def _rotate(
    to: tl.tensor, source: tl.tensor, cos_sin: tl.tensor, position: tl.tensor, mask: tl.tensor,
    HALF: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """`to` and `source` point at the first halves of the vectors."""
    angle = cos_sin + position * (2 * HALF) + tl.arange(0, WIDTH)[None, :]
    cos, sin = tl.load(angle, mask), tl.load(angle + HALF, mask)
    first, second = tl.load(source, mask).to(tl.float32), tl.load(source + HALF, mask).to(tl.float32)
    tl.store(to, first * cos - second * sin, mask)
    tl.store(to + HALF, second * cos + first * sin, mask)


@triton.jit(do_not_specialize=["rows", "table_stride"], do_not_specialize_on_alignment=["positions", "seats", "table"])
def rope_and_store_kernel(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, keys: tl.tensor, values: tl.tensor, cos_sin: tl.tensor,
    positions: tl.tensor, seats: tl.tensor, table: tl.tensor, q_stride: tl.tensor, k_stride: tl.tensor,
    v_stride: tl.tensor, block_stride: tl.tensor, table_stride: tl.tensor, rows: tl.tensor,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HALF: tl.constexpr, PAGE: tl.constexpr, VECTORS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """The first programs rotate the queries, and the rest store keys and values."""
    column = tl.arange(0, WIDTH)[None, :]
    q_tiles = tl.cdiv(rows * HEADS, VECTORS)
    if tl.program_id(0) < q_tiles:
        row, head = _rows_and_heads(tl.program_id(0), HEADS, VECTORS)
        position = tl.load(positions + row, row < rows, 0)
        query = q + row * q_stride + head * (2 * HALF) + column
        _rotate(query, query, cos_sin, position, (row < rows) & (column < HALF), HALF, WIDTH)
    else:
        row, head = _rows_and_heads(tl.program_id(0) - q_tiles, KV_HEADS, VECTORS)
        seat, position = tl.load(seats + row, row < rows, -1), tl.load(positions + row, row < rows, 0)
        block = tl.load(table + seat * table_stride + position // PAGE, seat >= 0, 0).to(tl.int64)
        slot = block * block_stride + (head * PAGE + position % PAGE) * (2 * HALF) + column
        mask, offset = (seat >= 0) & (column < HALF), head * (2 * HALF) + column
        value = v + row * v_stride + offset
        first, second = tl.load(value, mask), tl.load(value + HALF, mask)
        _rotate(keys + slot, k + row * k_stride + offset, cos_sin, position, mask, HALF, WIDTH)
        tl.store(values + slot, first, mask)
        tl.store(values + slot + HALF, second, mask)


def rope_and_store(q: Tensor, k: Tensor, v: Tensor, cos_sin: Tensor, cache: PagedKV, batch: Batch) -> None:
    rows, heads, head_dim = q.shape
    _, kv_heads, page_size, _ = cache.keys.shape
    width = triton.next_power_of_2(head_dim // 2)
    vectors = max(1, _TILE // (2 * width))
    rope_and_store_kernel[(triton.cdiv(rows * heads, vectors) + triton.cdiv(rows * kv_heads, vectors),)](
        q, k, v, cache.keys, cache.values, cos_sin, batch.positions, batch.seats, cache.table,
        q.stride(0), k.stride(0), v.stride(0), cache.keys.stride(0), cache.table.stride(0), rows,
        HEADS=heads, KV_HEADS=kv_heads, HALF=head_dim // 2, PAGE=page_size, VECTORS=vectors, WIDTH=width,
    )  # fmt: skip


@triton.jit(do_not_specialize=["rows"])
def gated_kernel(
    out: tl.tensor, x: tl.tensor, x_stride: tl.tensor, rows: tl.tensor,
    ACTIVATION: tl.constexpr, SIZE: tl.constexpr, VECTORS: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    row, _ = _rows_and_heads(tl.program_id(0), 1, VECTORS)
    column = (tl.program_id(1) * WIDTH + tl.arange(0, WIDTH))[None, :]
    mask = (row < rows) & (column < SIZE)
    gate = tl.load(x + row * x_stride + column, mask, 0.0).to(tl.float32)
    up = tl.load(x + row * x_stride + SIZE + column, mask, 0.0).to(tl.float32)
    if ACTIVATION == "silu":
        opening = gate
    else:
        tl.static_assert(ACTIVATION == "gelu_tanh")
        opening = 1.5957691216057308 * (gate + 0.044715 * gate * gate * gate)  # (1 + tanh(y)) / 2 is sigmoid(2y)
    tl.store(out + row * SIZE + column, gate * tl.sigmoid(opening) * up, mask)


def gated(x: Tensor, activation: Activation) -> Tensor:
    rows, size = len(x), x.shape[1] // 2
    width = min(triton.next_power_of_2(size), _TILE)
    vectors = _TILE // width
    out = x.new_empty((rows, size))
    gated_kernel[(triton.cdiv(rows, vectors), triton.cdiv(size, width))](
        out, x, x.stride(0), rows, ACTIVATION=activation, SIZE=size, VECTORS=vectors, WIDTH=width
    )
    return out
