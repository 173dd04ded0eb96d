"""The operations that treat each row alone: the norms, and RoPE with or without the KV write.

Each reads and writes its data once. A program takes about `_TILE` elements, as part of a long vector or as several
short ones, and row offsets are 64-bit because a step's activations can pass 2**31 elements.
"""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from kvferry_kernels.interface import Batch, PagedKV, Rope
from kvferry_kernels.triton import fp8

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


@triton.jit(do_not_specialize=["rows"])
def layer_norm_kernel(
    out: tl.tensor, x: tl.tensor, weight: tl.tensor, bias: tl.tensor, x_stride: tl.tensor, rows: tl.tensor,
    eps: tl.tensor, SIZE: tl.constexpr, VECTORS: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    row, _ = _rows_and_heads(tl.program_id(0), 1, VECTORS)
    column = tl.arange(0, WIDTH)[None, :]
    mask = (row < rows) & (column < SIZE)
    given = tl.load(x + row * x_stride + column, mask, 0.0).to(tl.float32)
    centred = tl.where(mask, given - tl.sum(given, 1, keep_dims=True) / SIZE, 0.0)
    normal = centred * tl.rsqrt(tl.sum(centred * centred, 1, keep_dims=True) / SIZE + eps)
    scale, shift = tl.load(weight + column, column < SIZE), tl.load(bias + column, column < SIZE)
    tl.store(out + row * SIZE + column, normal * scale + shift, mask)


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    rows, size = x.shape
    width = triton.next_power_of_2(size)
    vectors = max(1, _TILE // width)
    out = x.new_empty(x.shape)
    layer_norm_kernel[(triton.cdiv(rows, vectors),)](
        out, x, weight, bias, x.stride(0), rows, eps,
        SIZE=size, VECTORS=vectors, WIDTH=width, num_warps=min(16, vectors * width // 512),
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["rows", "period"], do_not_specialize_on_alignment=["positions"])
def rotation_kernel(
    out: tl.tensor, positions: tl.tensor, frequencies: tl.tensor, magnitude: tl.tensor, growth: tl.tensor,
    period: tl.tensor, rows: tl.tensor, HALF: tl.constexpr, VECTORS: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    row, _ = _rows_and_heads(tl.program_id(0), 1, VECTORS)
    column = tl.arange(0, WIDTH)[None, :]
    position = tl.load(positions + row, row < rows, 0)
    angle = position.to(tl.float32) * tl.load(frequencies + column, column < HALF, 0.0)
    scale = magnitude * (1 + growth * tl.log(((position + 1) // period + 1).to(tl.float32)))
    to, mask = out + row * (2 * HALF) + column, (row < rows) & (column < HALF)
    tl.store(to, tl.cos(angle) * scale, mask)
    tl.store(to + HALF, tl.sin(angle) * scale, mask)


def rotation(positions: Tensor, rope: Rope) -> Tensor:
    rows, half = len(positions), len(rope.frequencies)
    width = triton.next_power_of_2(half)
    vectors = max(1, 128 // width)  # one angle for each thread, since an exact cosine is long
    out = rope.frequencies.new_empty((rows, 2 * half))
    rotation_kernel[(triton.cdiv(rows, vectors),)](
        out, positions, rope.frequencies, float(rope.magnitude), float(rope.growth), rope.period, rows,
        HALF=half, VECTORS=vectors, WIDTH=width,
    )  # fmt: skip
    return out


@triton.jit
def _rotate(
    to: tl.tensor, source: tl.tensor, cos_sin: tl.tensor, row: tl.tensor, mask: tl.tensor,
    HALF: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """`to` and `source` point at the first halves of the vectors."""
    angle = cos_sin + row * (2 * HALF) + tl.arange(0, WIDTH)[None, :]
    cos, sin = tl.load(angle, mask), tl.load(angle + HALF, mask)
    first, second = tl.load(source, mask).to(tl.float32), tl.load(source + HALF, mask).to(tl.float32)
    fp8.store(to, first * cos - second * sin, mask)
    fp8.store(to + HALF, second * cos + first * sin, mask)


@triton.jit(do_not_specialize=["rows"])
def rotate_kernel(
    q: tl.tensor, cos_sin: tl.tensor, q_stride: tl.tensor, rows: tl.tensor,
    HEADS: tl.constexpr, DIM: tl.constexpr, HALF: tl.constexpr, VECTORS: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    row, head = _rows_and_heads(tl.program_id(0), HEADS, VECTORS)
    column = tl.arange(0, WIDTH)[None, :]
    query = q + row * q_stride + head * DIM + column
    _rotate(query, query, cos_sin, row, (row < rows) & (column < HALF), HALF, WIDTH)


def _rotated_tile(q: Tensor, cos_sin: Tensor) -> dict[str, int]:
    half = cos_sin.shape[1] // 2
    width = triton.next_power_of_2(half)
    return {"HEADS": q.shape[1], "HALF": half, "VECTORS": max(1, _TILE // (2 * width)), "WIDTH": width}


def rotate(q: Tensor, cos_sin: Tensor) -> None:
    (rows, heads, head_dim), tile = q.shape, _rotated_tile(q, cos_sin)
    rotate_kernel[(triton.cdiv(rows * heads, tile["VECTORS"]),)](q, cos_sin, q.stride(0), rows, DIM=head_dim, **tile)


@triton.jit(do_not_specialize=["rows", "table_stride"], do_not_specialize_on_alignment=["positions", "seats", "table"])
def rope_and_store_kernel(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, keys: tl.tensor, values: tl.tensor, cos_sin: tl.tensor,
    positions: tl.tensor, seats: tl.tensor, table: tl.tensor, q_stride: tl.tensor, k_stride: tl.tensor,
    v_stride: tl.tensor, block_stride: tl.tensor, table_stride: tl.tensor, rows: tl.tensor,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HALF: tl.constexpr, PAGE: tl.constexpr, VECTORS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """The first programs rotate the queries, and the rest store keys and values."""
    q_tiles = tl.cdiv(rows * HEADS, VECTORS)
    if tl.program_id(0) < q_tiles:
        rotate_kernel(q, cos_sin, q_stride, rows, HEADS, 2 * HALF, HALF, VECTORS, WIDTH)
    else:
        column = tl.arange(0, WIDTH)[None, :]
        row, head = _rows_and_heads(tl.program_id(0) - q_tiles, KV_HEADS, VECTORS)
        seat, position = tl.load(seats + row, row < rows, -1), tl.load(positions + row, row < rows, 0)
        block = tl.load(table + seat * table_stride + position // PAGE, seat >= 0, 0).to(tl.int64)
        slot = block * block_stride + (head * PAGE + position % PAGE) * (2 * HALF) + column
        mask, offset = (seat >= 0) & (column < HALF), head * (2 * HALF) + column
        value = v + row * v_stride + offset
        first, second = tl.load(value, mask), tl.load(value + HALF, mask)
        _rotate(keys + slot, k + row * k_stride + offset, cos_sin, row, mask, HALF, WIDTH)
        fp8.store(values + slot, first, mask)
        fp8.store(values + slot + HALF, second, mask)


def rope_and_store(q: Tensor, k: Tensor, v: Tensor, cos_sin: Tensor, cache: PagedKV, batch: Batch) -> None:
    (rows, heads, _), (_, kv_heads, page_size, _), tile = q.shape, cache.keys.shape, _rotated_tile(q, cos_sin)
    vectors = tile["VECTORS"]
    rope_and_store_kernel[(triton.cdiv(rows * heads, vectors) + triton.cdiv(rows * kv_heads, vectors),)](
        q, k, v, fp8.for_storing(cache.keys), fp8.for_storing(cache.values), cos_sin, batch.positions, batch.seats,
        cache.table, q.stride(0), k.stride(0), v.stride(0), cache.keys.stride(0), cache.table.stride(0), rows,
        KV_HEADS=kv_heads, PAGE=page_size, **tile,
    )  # fmt: skip
