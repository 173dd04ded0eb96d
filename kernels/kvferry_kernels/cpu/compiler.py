"""Turns annotated Python functions into machine code, and keeps that code on disk.

Every routine has the C signature `void (int64 *arguments, int64 task, void *workspace)`, so a team runs any of them
without knowing it. The cache holds plain object files, since Numba's own is pickled, fails where it cannot write, and
misses changes in the modules that a function calls.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import hashlib
import logging
import os
import struct
import tempfile
import threading
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated, Any, get_args, get_type_hints

import numba
import torch
from llvmlite import binding as llvm
from numba import types
from numba.extending import overload

from kvferry_kernels.matrices import Format

log = logging.getLogger(__name__)

# Pointers. The caller passes a tensor, and the routine indexes its elements from the first.
Floats = Annotated[Any, torch.float32]
Ints = Annotated[Any, torch.int32]
Longs = Annotated[Any, torch.int64]
Stored = Annotated[Any, None]  # weights or KV: a routine is compiled for each `Storage` that it meets
Storage = torch.dtype | Format

# Numba has no 16-bit floats, so two integer types stand for them. `widen` and `narrow` convert.
BFLOAT16, FLOAT16 = types.uint16, types.int16
STORED_TYPES = {torch.bfloat16: BFLOAT16, torch.float16: FLOAT16, torch.float32: types.float32}
FP8 = types.uint8  # likewise, and only in KV
CODE_TYPES = {format: types.Integer(f"{format}_codes", 8, False) for format in get_args(Format)}
_ELEMENT_TYPES = (
    STORED_TYPES | CODE_TYPES | {torch.float8_e4m3fn: FP8, torch.int32: types.int32, torch.int64: types.int64}
)

_OPTIONS: dict[str, Any] = {
    "error_model": "numpy",
    "fastmath": {"reassoc", "contract", "nsz", "nnan"},
    "no_cpython_wrapper": True,
    "no_cfunc_wrapper": True,
    "_nrt": False,
}
# Compiles a function that routines call. Sums may be reordered, which lets loops vectorize; infinities are kept.
native = numba.njit(**_OPTIONS)

llvm.initialize_native_target()
llvm.initialize_native_asmprinter()
CPU_NAME: str = numba.config.CPU_NAME or llvm.get_host_cpu_name()
CPU_FEATURES: str = numba.config.CPU_FEATURES
if CPU_FEATURES is None:
    CPU_FEATURES = llvm.get_host_cpu_features().flatten()

_loading = threading.Lock()
_Entry = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_int64, ctypes.c_void_p)


def native_unless_coded(coded: Callable[..., Any]) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Like `native`, but `coded` is compiled instead if the first argument is a tuple that opens with codes."""

    def decorate(plain: Callable[..., Any]) -> Callable[..., Any]:
        def choose(*kinds: Any) -> Callable[..., Any]:
            return coded if kinds[0][0].dtype in CODE_TYPES.values() else plain

        overload(plain, jit_options=_OPTIONS, strict=False)(choose)
        return plain

    return decorate


class Routine:
    """Decorates `function(task, workspace, ...)`, whose parameters are ints, floats, pointers or named tuples of them.

    Tasks of one call run in any order and at once. `workspace` is the running thread's own memory.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        self.function = function
        self._hints = _hints(function)
        hints = _flatten(self._hints[2:])
        self.arguments = struct.Struct("".join("f4x" if hint is float else "q" for hint in hints))
        self.pointers = [(index, hint.__metadata__[0]) for index, hint in enumerate(hints) if hint not in (int, float)]
        self.first_stored = next((index for index, dtype in self.pointers if dtype is None), None)
        self._addresses: dict[Storage, int] = {}

    def address(self, dtype: Storage) -> int:
        """Where the code for weights or KV of `dtype` is, after compiling or loading it if need be."""
        if dtype not in self._addresses:
            signature = tuple(_numba_type(hint, dtype) for hint in self._hints)
            with _loading:
                self._addresses[dtype] = _load(self.function, signature)
        return self._addresses[dtype]

    def entry(self) -> Callable[..., None]:
        """A call of `(packed arguments, task, workspace)` that releases the GIL. For routines with no `Stored`."""
        return _Entry(self.address(torch.float32))


def _hints(annotated: Any) -> list[Any]:
    return [hint for name, hint in get_type_hints(annotated, include_extras=True).items() if name != "return"]


def _flatten(hints: Iterable[Any]) -> list[Any]:
    return [leaf for hint in hints for leaf in (_flatten(_hints(hint)) if hasattr(hint, "_fields") else [hint])]


def _numba_type(hint: Any, dtype: Storage) -> Any:
    if hasattr(hint, "_fields"):
        return types.BaseTuple.from_types([_numba_type(field, dtype) for field in _hints(hint)], hint)
    if hint in (int, float):
        return types.int64 if hint is int else types.float32
    return types.CPointer(_ELEMENT_TYPES[hint.__metadata__[0] or dtype])


def _target_machine() -> Any:
    target = llvm.Target.from_triple(llvm.get_process_triple())
    return target.create_target_machine(cpu=CPU_NAME, features=CPU_FEATURES, opt=3, jit=True)


def _compile(function: Callable[..., None], signature: tuple[Any, ...]) -> bytes:
    """An object file that exports only `entry`, and needs nothing but the C library."""
    dispatcher = native(function)
    dispatcher.compile(signature)
    module = llvm.parse_assembly(dispatcher.inspect_llvm(signature))
    body = module.get_function(dispatcher.overloads[signature].fndesc.mangled_name)
    # Numba's functions take places for a result and an exception, then their arguments with tuples spread out.
    kinds = [str(argument.type) for argument in body.arguments]
    loads = "".join(
        f"%at{index} = getelementptr i64, ptr %arguments, i64 {index}\n%value{index} = load {kind}, ptr %at{index}\n"
        for index, kind in enumerate(kinds[4:])
    )
    values = "".join(f", {kind} %value{index}" for index, kind in enumerate(kinds[4:]))
    entry = f"""
        declare i32 @"{body.name}"({", ".join(kinds)})
        define void @entry(ptr %arguments, i64 %task, ptr %workspace) {{
            %result = alloca ptr
            %exception = alloca ptr
            {loads}
            call i32 @"{body.name}"(ptr %result, ptr %exception, i64 %task, ptr %workspace{values})
            ret void
        }}"""
    module.link_in(llvm.parse_assembly(entry))
    for symbol in (*module.functions, *module.global_variables):
        if not symbol.is_declaration and symbol.name != "entry":
            symbol.linkage = "internal"
    return _target_machine().emit_object(module)


@functools.cache
def _sources() -> bytes:
    return b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))


def _cache_folder() -> Path | None:
    """The first usable folder that only this user can write to: what is in it will be run."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    temporary = os.environ.get("TMPDIR") or "/tmp"
    for folder in (Path(home, "kvferry", "kernels"), Path(temporary, f"kvferry-kernels-{os.getuid()}")):
        with contextlib.suppress(OSError):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            status = folder.lstat()
            if status.st_uid == os.getuid() and not status.st_mode & 0o022 and os.access(folder, os.W_OK):
                return folder
    return None


def _object_code(function: Callable[..., None], signature: tuple[Any, ...]) -> bytes:
    folder = _cache_folder()
    if folder is None:
        return _compile(function, signature)
    build = (function.__module__, signature, CPU_NAME, CPU_FEATURES, numba.__version__, llvm.llvm_version_info)
    path = folder / f"{function.__name__.strip('_')}-{hashlib.sha256(_sources() + repr(build).encode()).hexdigest()}"
    with contextlib.suppress(OSError):
        saved = path.read_bytes()
        if hashlib.sha256(saved[32:]).digest() == saved[:32]:
            return saved[32:]
    log.debug("compiling %s", path)
    code = _compile(function, signature)
    with contextlib.suppress(OSError), tempfile.TemporaryDirectory(dir=folder) as drafts:
        draft = Path(drafts, path.name)
        draft.write_bytes(hashlib.sha256(code).digest() + code)
        draft.replace(path)
    return code


@functools.cache
def _load(function: Callable[..., None], signature: tuple[Any, ...]) -> int:
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _target_machine())
    engine.add_object_file(llvm.ObjectFileRef.from_data(_object_code(function, signature)))
    engine.finalize_object()
    address = engine.get_function_address("entry")
    engine.detach()  # Never freed: a team's threads may still be in this code while the interpreter exits.
    return address
