"""What routines need and Numba lacks: pointer arithmetic, small floats, a vectorizable `exp`, atomics and libc."""

from __future__ import annotations

import inspect
import math
import platform
import time
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from kvferry_kernels.cpu.compiler import BFLOAT16, FLOAT16, FP8

F32, I16, I32, I64 = ir.FloatType(), ir.IntType(16), ir.IntType(32), ir.IntType(64)
BYTES = ir.IntType(8).as_pointer()
LANES = 16
VECTOR = ir.VectorType(F32, LANES)
FP8_FACTOR = 256.0  # `small_float` gives an FP8 number divided by this

# 2**x between -0.5 and 0.5, highest power first, with a relative error under 2e-7.
_EXP2_COEFFICIENTS = [math.log(2) ** power / math.factorial(power) for power in range(6, -1, -1)]
# Below this `exp` gives 0, which keeps slow subnormal numbers out of the products that follow.
_SMALLEST_EXPONENT = -100.0


def instruction(result: Any, *parameters: Any) -> Callable[[Callable[..., Any]], Any]:
    """Make `emit(builder, element, *values)` callable from native code, where it is called with only the values.

    A parameter or result of None is a pointer of any type, and `element` is what the first such pointer points to.
    """

    def decorate(emit: Callable[..., Any]) -> Any:
        def typer(_context: Any, *given: Any) -> Any:
            actual = [kind or other for kind, other in zip(parameters, given, strict=True)]
            pointer: Any = given[parameters.index(None)] if None in parameters else None

            def generate(context: Any, builder: Any, _signature: Any, values: Any) -> Any:
                value = emit(builder, pointer and pointer.dtype, *values)
                return context.get_dummy_value() if result is types.none else value

            return (result or pointer)(*actual), generate

        signature = inspect.signature(emit)
        typer.__signature__ = signature.replace(parameters=list(signature.parameters.values())[1:])  # type: ignore[attr-defined]
        typer.__name__, typer.__doc__ = emit.__name__, emit.__doc__
        return intrinsic(typer)

    return decorate


def call(builder: Any, name: str, result: Any, *values: Any) -> Any:
    """Emit a call of an LLVM intrinsic or of the C library."""
    kind = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), values)


def load(builder: Any, pointer: Any, kind: Any) -> Any:
    return builder.load(builder.bitcast(pointer, kind.as_pointer()), align=1)


def small_float(builder: Any, byte: Any, exponent_bits: int, fraction_bits: int, nth: int = 0) -> Any:
    """Widen the nth float in a byte, or in each of a vector, as if its exponent had float16's bias.

    The way through float16 is one instruction, and never makes a subnormal float32, which would be slow.
    """
    words, halves, floats = (
        ir.VectorType(kind, byte.type.count) if isinstance(byte.type, ir.VectorType) else kind
        for kind in (I16, ir.HalfType(), F32)
    )
    bits = exponent_bits + fraction_bits
    at_top = builder.shl(builder.sext(byte, words), words(16 - (nth + 1) * (bits + 1)))
    mask = -0x8000 | (2**bits - 1) << (10 - fraction_bits)
    half = builder.and_(builder.ashr(at_top, words(5 - exponent_bits)), words(mask))
    return builder.fpext(builder.bitcast(half, halves), floats)


def _to_fp8(builder: Any, value: Any) -> Any:
    bits = builder.bitcast(value, I32)
    size = call(builder, "llvm.umin.i32", I32, builder.and_(bits, I32(0x7FFFFFFF)), I32(0x43E00000))  # at most 448
    half = builder.add(builder.and_(builder.lshr(size, I32(20)), I32(1)), I32(0x7FFFF))
    normal = builder.sub(builder.lshr(builder.add(size, half), I32(20)), I32((127 - 7) << 3))
    steps = call(builder, "llvm.rint.f32", F32, builder.fmul(builder.bitcast(size, F32), F32(2.0**9)))
    code = builder.select(builder.icmp_signed("<", normal, I32(8)), builder.fptosi(steps, I32), normal)
    return builder.trunc(builder.or_(code, builder.and_(builder.lshr(bits, I32(24)), I32(0x80))), ir.IntType(8))


def emit_prefetch(builder: Any, location: Any) -> None:
    call(builder, "llvm.prefetch.p0", ir.VoidType(), builder.inttoptr(location, BYTES), I32(0), I32(3), I32(1))


@instruction(None, None, types.int64)
def at(builder: Any, element: Any, pointer: Any, index: Any) -> Any:
    """A pointer to `pointer[index]`."""
    return builder.gep(pointer, [index])


@instruction(types.int64, None, types.int64)
def address(builder: Any, element: Any, pointer: Any, index: Any) -> Any:
    """The address of `pointer[index]`, as a number."""
    return builder.ptrtoint(builder.gep(pointer, [index]), I64)


@instruction(types.CPointer(types.int64), types.int64)
def longs_at(builder: Any, element: Any, location: Any) -> Any:
    return builder.inttoptr(location, I64.as_pointer())


@instruction(types.none, types.int64)
def prefetch(builder: Any, element: Any, location: Any) -> None:
    """Start loading a cache line. Any address is safe."""
    emit_prefetch(builder, location)


@instruction(types.float32, None, types.int64)
def widen(builder: Any, element: Any, pointer: Any, index: Any) -> Any:
    """Read a stored number."""
    value = builder.load(builder.gep(pointer, [index]))
    if element == FP8:
        return builder.fmul(small_float(builder, value, 4, 3), F32(FP8_FACTOR))
    if element == BFLOAT16:
        return builder.bitcast(builder.shl(builder.zext(value, I32), I32(16)), F32)
    return builder.fpext(builder.bitcast(value, ir.HalfType()), F32) if element == FLOAT16 else value


@instruction(types.none, None, types.int64, types.float32)
def narrow(builder: Any, element: Any, pointer: Any, index: Any, value: Any) -> None:
    """Write a stored number, rounding to the nearest and ties to even. FP8 saturates."""
    if element == BFLOAT16:
        bits = builder.bitcast(value, I32)
        half = builder.add(builder.and_(builder.lshr(bits, I32(16)), I32(1)), I32(0x7FFF))
        value = builder.trunc(builder.lshr(builder.add(bits, half), I32(16)), I16)
    elif element == FLOAT16:
        value = builder.bitcast(builder.fptrunc(value, ir.HalfType()), I16)
    elif element == FP8:
        value = _to_fp8(builder, value)
    builder.store(value, builder.gep(pointer, [index]))


@instruction(types.float32, types.int32)
def float_from_bits(builder: Any, element: Any, bits: Any) -> Any:
    return builder.bitcast(bits, F32)


@instruction(types.int32, types.float32)
def ordinal(builder: Any, element: Any, value: Any) -> Any:
    """An integer that compares as `value` does. Both zeros give 0, and even NaN has a place."""
    bits = builder.bitcast(value, I32)
    return builder.select(builder.icmp_signed("<", bits, I32(0)), builder.sub(I32(-(2**31)), bits), bits)


@instruction(types.float32, types.float32, types.float32)
def larger(builder: Any, element: Any, first: Any, second: Any) -> Any:
    """`max`, in a form that vectorizes."""
    return builder.select(builder.fcmp_ordered(">", first, second), first, second, flags=("nnan", "nsz"))


@instruction(types.float32, types.float32)
def exp(builder: Any, element: Any, value: Any) -> Any:
    """`exp` of a number that is not positive, in a form that vectorizes."""
    power = builder.fmul(value, F32(math.log2(math.e)))
    whole = call(builder, "llvm.rint.f32", F32, power)
    fraction = builder.fsub(power, whole)
    result = F32(_EXP2_COEFFICIENTS[0])
    for coefficient in _EXP2_COEFFICIENTS[1:]:
        result = call(builder, "llvm.fmuladd.f32", F32, result, fraction, F32(coefficient))
    bits = builder.add(builder.bitcast(result, I32), builder.shl(builder.fptosi(whole, I32), I32(23)))
    return builder.select(builder.fcmp_ordered(">", power, F32(_SMALLEST_EXPONENT)), builder.bitcast(bits, F32), F32(0))


@instruction(types.int64, None, types.int64)
def atomic_load(builder: Any, element: Any, pointer: Any, index: Any) -> Any:
    return builder.load_atomic(builder.gep(pointer, [index]), "acquire", 8)


@instruction(types.none, None, types.int64, types.int64)
def atomic_store(builder: Any, element: Any, pointer: Any, index: Any, value: Any) -> None:
    builder.store_atomic(value, builder.gep(pointer, [index]), "release", 8)


@instruction(types.int64, None, types.int64)
def atomic_increment(builder: Any, element: Any, pointer: Any, index: Any) -> Any:
    """Add one, and return the new value."""
    return builder.add(builder.atomic_rmw("add", builder.gep(pointer, [index]), I64(1), "acq_rel"), I64(1))


@instruction(types.boolean, None, types.int64, types.int64, types.int64)
def atomic_replace(builder: Any, element: Any, pointer: Any, index: Any, old: Any, new: Any) -> Any:
    """Store `new` if the value is still `old`, and say whether it was."""
    return builder.extract_value(builder.cmpxchg(builder.gep(pointer, [index]), old, new, "acq_rel", "acquire"), 1)


@instruction(types.none, types.int64, None, types.int64, None)
def call_routine(builder: Any, element: Any, code: Any, arguments: Any, task: Any, workspace: Any) -> None:
    kind = ir.FunctionType(ir.VoidType(), [arguments.type, I64, workspace.type])
    builder.call(builder.inttoptr(code, kind.as_pointer()), [arguments, task, workspace])


@instruction(types.none)
def pause(builder: Any, element: Any) -> None:
    """Tell the processor that this thread is spinning."""
    if platform.machine() == "x86_64":
        call(builder, "llvm.x86.sse2.pause", ir.VoidType())


@instruction(types.int64)
def now_ns(builder: Any, element: Any) -> Any:
    moment = cgutils.alloca_once(builder, I64, size=2)
    call(builder, "clock_gettime", I32, I32(time.CLOCK_MONOTONIC), moment)
    return builder.add(builder.mul(builder.load(moment), I64(10**9)), builder.load(builder.gep(moment, [I64(1)])))


@instruction(types.none)
def yield_core(builder: Any, element: Any) -> None:
    call(builder, "sched_yield", I32)


@instruction(types.none, types.int32)
def sleep_us(builder: Any, element: Any, microseconds: Any) -> None:
    call(builder, "usleep", I32, microseconds)


@instruction(types.int64, types.int32, None, types.int64)
def read(builder: Any, element: Any, descriptor: Any, buffer: Any, count: Any) -> Any:
    return call(builder, "read", I64, descriptor, buffer, count)


@instruction(types.int64, types.int32, None, types.int64)
def write(builder: Any, element: Any, descriptor: Any, buffer: Any, count: Any) -> Any:
    return call(builder, "write", I64, descriptor, buffer, count)
