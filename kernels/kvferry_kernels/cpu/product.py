"""The one matrix product, `out = left @ right + addend`, behind linear layers and both halves of attention.

`left` is float32. `right` is stored, and is widened in registers, a vector of 16 columns at a time. Its rows come in
runs, so that they can lie in scattered pages. While a run is read, as many bytes are prefetched from an address that
the caller names, spread evenly over the work, so that memory and arithmetic overlap. A run of quantized
codes is one group, which `codes.py` decodes.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils

from kvferry_kernels.cpu.codes import decoder, row_shape
from kvferry_kernels.cpu.compiler import (
    BFLOAT16,
    CODE_TYPES,
    CPU_FEATURES,
    FLOAT16,
    FP8,
    Floats,
    Ints,
    Longs,
    Stored,
    native,
)
from kvferry_kernels.cpu.intrinsics import (
    F32,
    FP8_FACTOR,
    I32,
    I64,
    LANES,
    VECTOR,
    address,
    at,
    call,
    emit_prefetch,
    instruction,
    load,
    small_float,
)

CACHE_LINE = 64
RUN_WORDS = 3

# A tile's sums stay in registers. A vector takes one of AVX-512's 32, two of AVX2's 16, or four of Arm's 32.
_AVX512 = "+avx512f" in CPU_FEATURES.split(",")
TILE_ROWS = 6
TILE_VECTORS = 4 if _AVX512 else 2
WIDE_TILE_ROWS = 6 if _AVX512 else 2  # Taller tiles are one vector wide.

_FLOATS, _LONGS = types.CPointer(types.float32), types.CPointer(types.int64)


class Rows(NamedTuple):
    data: Floats
    stride: int


class IntRows(NamedTuple):
    data: Ints
    stride: int


class Runs(NamedTuple):
    """The right-hand matrix. Strides count elements."""

    data: Stored
    runs: Longs  # filled by `set_run`
    run_count: int
    row_stride: int
    vector_stride: int


@native
def set_run(runs: Longs, index: int, offset: int, rows: int, ahead: int) -> None:
    """Say that a run has `rows` rows from element `offset`, and that the memory at address `ahead` is needed next."""
    runs[index * RUN_WORDS], runs[index * RUN_WORDS + 1], runs[index * RUN_WORDS + 2] = offset, rows, ahead


def _shuffle(builder: Any, first: Any, second: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(I32, len(lanes)), lanes))


def _opaque(builder: Any, value: Any) -> Any:
    """Keep `value` in a register of its own. LLVM would rather derive it again at each step of the loop."""
    return builder.asm(ir.FunctionType(value.type, [value.type]), "", "=r,0", [value], False)


def _load_stored(builder: Any, element: Any, pointer: Any) -> Any:
    """Widen one vector. Its lanes may be out of order, which `_in_order` undoes once, on the sums."""
    if element == FP8:
        values = small_float(builder, load(builder, pointer, ir.VectorType(ir.IntType(8), LANES)), 4, 3)
        return builder.fmul(values, VECTOR([F32(FP8_FACTOR)] * LANES))
    if element == FLOAT16:
        return builder.fpext(load(builder, pointer, ir.VectorType(ir.HalfType(), LANES)), VECTOR)
    if element != BFLOAT16:
        return load(builder, pointer, VECTOR)
    if _AVX512:
        words = ir.VectorType(I32, LANES)
        bits = builder.zext(load(builder, pointer, ir.VectorType(ir.IntType(16), LANES)), words)
        return builder.bitcast(builder.shl(bits, words([16] * LANES)), VECTOR)
    # A shift gives the even columns and a mask the odd ones, with no lane crossing.
    words = ir.VectorType(I32, LANES // 2)
    pairs = load(builder, pointer, words)
    even, odd = builder.shl(pairs, words([16] * words.count)), builder.and_(pairs, words([-65536] * words.count))
    return builder.bitcast(_shuffle(builder, even, odd, list(range(LANES))), VECTOR)


def _reader(builder: Any, element: Any, run: Any) -> Callable[[Any, int], Any]:
    """What widens the nth column of the row at an offset in a run."""
    if element in CODE_TYPES.values():
        return decoder(builder, element, run)
    return lambda offset, _nth: _load_stored(builder, element, builder.gep(run, [offset]))


def _run_at(builder: Any, runs: Any, index: Any) -> list[Any]:
    words = builder.gep(runs, [builder.mul(index, I64(RUN_WORDS))])
    return [builder.load(builder.gep(words, [I64(word)])) for word in range(RUN_WORDS)]


def _store(builder: Any, vector: Any, pointer: Any) -> None:
    builder.store(vector, builder.bitcast(pointer, VECTOR.as_pointer()), 4)


def _in_order(builder: Any, element: Any, vector: Any) -> Any:
    if element != BFLOAT16 or _AVX512:
        return vector
    return _shuffle(builder, vector, vector, [lane // 2 + lane % 2 * LANES // 2 for lane in range(LANES)])


@instruction(types.none, types.int64, types.int64, *[_FLOATS, types.int64] * 3, None, _LONGS, *[types.int64] * 5)
def _tile(
    builder: Any,
    element: Any,
    rows: Any,
    vectors: Any,
    out: Any,
    out_stride: Any,
    left: Any,
    left_stride: Any,
    addend: Any,
    addend_stride: Any,
    right: Any,
    runs: Any,
    run_count: Any,
    row_stride: Any,
    vector_stride: Any,
    fetched: Any,
    fetching: Any,
) -> None:
    """One register tile. For each row of a run, earlier tiles prefetched `fetched` bytes, and this does `fetching`."""
    header_rows, columns = row_shape(element)

    def place(pointer: Any, stride: Any, index: int, column: Any) -> Any:
        return builder.gep(builder.gep(pointer, [builder.mul(stride, I64(index))]), [column])

    def add_run(sums: list[list[Any]], left_rows: list[Any], start: Any, count: Any, ahead: Any) -> None:
        width = len(sums[0])
        readers = [_reader(builder, element, place(start, vector_stride, nth, I64(0))) for nth in range(width)]
        for _ in range(header_rows):
            emit_prefetch(builder, ahead)
            ahead = builder.add(ahead, fetching)
        with cgutils.for_range(builder, count) as step:
            for line in range(0, width * LANES * element.bitwidth // 8, CACHE_LINE):
                emit_prefetch(builder, builder.add(builder.add(ahead, builder.mul(step.index, fetching)), I64(line)))
            offset = builder.mul(step.index, I64(LANES) if header_rows else row_stride)
            for nth in range(columns):
                loaded = [read(offset, nth) for read in readers]
                for left_row, row_sums in zip(left_rows, sums, strict=True):
                    factor = builder.load(place(left_row, step.index, columns, I64(nth)))
                    factor = builder.insert_element(VECTOR(None), factor, I32(0))
                    factor = _shuffle(builder, factor, factor, [0] * LANES)
                    for total, vector in zip(row_sums, loaded, strict=True):
                        added = call(builder, "llvm.fmuladd.v16f32", VECTOR, factor, vector, builder.load(total))
                        builder.store(added, total)

    def emit(height: int, width: int) -> None:
        sums = [[cgutils.alloca_once_value(builder, VECTOR(None)) for _ in range(width)] for _ in range(height)]
        columns_done = cgutils.alloca_once_value(builder, I64(0))
        with cgutils.for_range(builder, run_count) as run:
            offset, count, ahead = _run_at(builder, runs, run.index)
            done = builder.load(columns_done)
            left_rows = [_opaque(builder, place(left, left_stride, row, done)) for row in range(height)]
            ahead = builder.add(ahead, builder.mul(fetched, builder.add(count, I64(header_rows))))
            add_run(sums, left_rows, builder.gep(right, [offset]), count, ahead)
            builder.store(builder.add(done, builder.mul(count, I64(columns))), columns_done)
        for row, row_sums in enumerate(sums):
            for vector, total in enumerate(row_sums):
                column = I64(vector * LANES)
                added = load(builder, place(addend, addend_stride, row, column), VECTOR)
                result = builder.fadd(_in_order(builder, element, builder.load(total)), added)
                _store(builder, result, place(out, out_stride, row, column))

    for height in range(1, TILE_ROWS + 1):
        for width in (1, TILE_VECTORS) if height <= WIDE_TILE_ROWS else (1,):
            chosen = builder.icmp_signed("==", rows, I64(height)), builder.icmp_signed("==", vectors, I64(width))
            with builder.if_then(builder.and_(*chosen)):
                emit(height, width)


@instruction(types.none, _FLOATS, None, _LONGS, types.int64)
def expand(builder: Any, element: Any, out: Any, panel: Any, runs: Any, run_count: Any) -> None:
    """Write the runs of a panel of codes as a float32 panel."""
    target = cgutils.alloca_once_value(builder, out)
    with cgutils.for_range(builder, run_count) as run:
        offset, count, _ = _run_at(builder, runs, run.index)
        read = decoder(builder, element, builder.gep(panel, [offset]))
        with cgutils.for_range(builder, count) as step:
            for nth in range(row_shape(element)[1]):
                _store(builder, read(builder.mul(step.index, I64(LANES)), nth), builder.load(target))
                builder.store(builder.gep(builder.load(target), [I64(LANES)]), target)


@instruction(types.int64, None)
def header_size(builder: Any, element: Any, pointer: Any) -> Any:
    """The elements that open a run, before its rows."""
    return I64(row_shape(element)[0] * LANES)


@native
def multiply(out: Rows, left: Rows, right: Runs, addend: Rows, rows: int, vectors: int) -> None:
    """Fill `rows` rows of `vectors` whole vectors. `addend` may be `out`, or one row with a stride of 0."""
    tiles = (rows + TILE_ROWS - 1) // TILE_ROWS
    height, taller = divmod(rows, tiles)  # Even heights: a low tile has too few sums to keep the multipliers busy.
    wide = min(rows, TILE_ROWS) <= WIDE_TILE_ROWS
    vector_bytes = address(right.data, LANES) - address(right.data, 0)
    vector = 0
    while vector < vectors:
        width = TILE_VECTORS if wide and vector + TILE_VECTORS <= vectors else 1
        fetching = (width * vector_bytes + tiles - 1) // tiles
        for tile in range(tiles):
            row = tile * height + min(tile, taller)
            _tile(
                height + (tile < taller),
                width,
                at(out.data, row * out.stride + vector * LANES),
                out.stride,
                at(left.data, row * left.stride),
                left.stride,
                at(addend.data, row * addend.stride + vector * LANES),
                addend.stride,
                at(right.data, vector * right.vector_stride),
                right.runs,
                right.run_count,
                right.row_stride,
                right.vector_stride,
                vector * vector_bytes + tile * fetching,
                fetching,
            )
        vector += width
