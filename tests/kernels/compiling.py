"""Compiles, for a GPU that is not here, whatever the real launch code would launch, and reads what it needs to run.

Triton specializes a kernel on its arguments, so a hand-written signature would check some other kernel. Instead the
backend is called on meta tensors, with Triton's driver replaced and every launch stopped after compiling.
"""

import pkgutil
import re
import subprocess
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from importlib import import_module
from types import SimpleNamespace
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

import kvferry_kernels.triton
from kvferry_kernels import hicache
from kvferry_kernels.interface import (
    Adjustments,
    Attend,
    Experts,
    Grouping,
    Latents,
    PagedKV,
    PagedRows,
    Rope,
    Router,
    SamplingRows,
)
from kvferry_kernels.matrices import Quantized
from kvferry_kernels.triton import TritonKernels
from kvferry_kernels.triton.card import Card
from tests.kernels.cases import make_batch

META = torch.device("meta")
TARGETS = {  # with the KiB of shared memory that one program may use
    "sm_90": (GPUTarget("cuda", 90, 32), 227),
    "sm_89": (GPUTarget("cuda", 89, 32), 99),
    "sm_80": (GPUTarget("cuda", 80, 32), 163),
    "gfx942": (GPUTarget("hip", "gfx942", 64), 64),
}


@dataclass(frozen=True)
class Compiled:
    name: str
    key: str  # equal for launches that share one binary
    threads: int
    shared_bytes: int
    registers: int
    spill_bytes: int
    assembly: str


@cache
def describe(kernel):
    if "ptx" in kernel.asm:
        assembly = kernel.asm["ptx"]
        with tempfile.NamedTemporaryFile(suffix=".cubin") as binary:
            binary.write(kernel.asm["cubin"])
            binary.flush()
            usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", binary.name], text=True)
        registers, spill_bytes = re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()  # spills go to the stack frame
    else:
        assembly = kernel.asm["amdgcn"]
        registers, spill_bytes = (re.search(rf"; {name}: (\d+)", assembly)[1] for name in ("NumVgprs", "ScratchSize"))
    threads = kernel.metadata.num_warps * kernel.metadata.target.warp_size
    return Compiled(
        kernel.name, kernel.hash, threads, kernel.metadata.shared, int(registers), int(spill_bytes), assembly
    )


@contextmanager
def compiling(target):
    """Yields a list that gains a `Compiled` for each launch."""
    launched, launch = [], JITFunction.run

    def compile_only(kernel, *arguments, warmup, **options):
        launched.append(describe(launch(kernel, *arguments, warmup=True, **options)))

    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: TARGETS[target][0],
            get_current_device=lambda: target,  # Triton keeps one cache for each device
            get_current_stream=lambda device: 0,
        )
    )
    with patch.object(JITFunction, "run", compile_only):
        yield launched


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device=META)


ints = partial(empty, dtype=torch.int32)


def launch_rowwise(kernels, batch, hidden, intermediate, vocabulary, activation="silu"):
    rows, dtype = len(batch.seats), kernels.dtype
    x, logits = empty(rows, hidden, dtype=dtype), empty(rows, vocabulary, dtype=dtype)
    kernels.rms_norm(x, empty(hidden), 1e-5, x)
    kernels.add(x, x, 0.5)
    kernels.gated(*empty(rows, 2 * intermediate, dtype=dtype).chunk(2, 1), activation)
    kernels.soft_cap(logits, 30)


def launch_sampling(kernels, batch, vocabulary):
    rows, kinds = len(batch.seats), (torch.float32, torch.int32, torch.float32, torch.int64, torch.int32, torch.float32)
    options = SamplingRows(*(empty(rows, dtype=kind) for kind in kinds))
    kernels.sample(empty(rows, vocabulary, dtype=kernels.dtype), options)


def launch_scoring(kernels, batch, vocabulary):
    """The numbers of entries, masks and alternatives follow the step, and each is 0 in the smallest."""
    rows, some = len(batch.seats), batch.single_rows - 1
    logits = empty(rows, vocabulary, dtype=kernels.dtype)
    edits = ints(rows + 1), ints(some), empty(some), empty(some)
    kernels.adjust(logits, Adjustments(*edits, ints(rows), ints(some, -(-vocabulary // 32))))
    kernels.score(logits, ints(rows), min(some, 20))


def attention_inputs(kernels, batch, heads, kv_heads, head_dim, page_size):
    arena = empty(100_000, 2, kv_heads * page_size * head_dim, dtype=kernels.kv_dtype)
    table = empty(256, 131072 // page_size, dtype=torch.int32)
    qkv = empty(len(batch.seats), heads + 2 * kv_heads, head_dim, dtype=kernels.dtype)
    cache = PagedKV(*kernels.page_views(arena[:, 0], arena[:, 1], kv_heads, head_dim), table)
    return *qkv.split([heads, kv_heads, kv_heads], 1), cache


def launch_rope(kernels, batch, heads, kv_heads, head_dim):
    q, k, v, cache = attention_inputs(kernels, batch, heads, kv_heads, head_dim, 16)
    cos_sin = kernels.rotation(batch.positions, Rope(empty(head_dim // 2)))
    kernels.rms_norm(q, empty(head_dim), 1e-5)
    kernels.rotate(q, cos_sin)
    kernels.rope_and_store(q, k, v, cos_sin, cache, batch)


def launch_attention(kernels, batch, heads, kv_heads, head_dim, page_size=16, window=0, chunk=0, sinks=False):
    q, _, _, cache = attention_inputs(kernels, batch, heads, kv_heads, head_dim, page_size)
    kernels.attention(q, cache, batch, Attend(0.1, window, chunk, empty(heads) if sinks else None))


def quantized(shape, format, group):
    *outputs, inputs = shape
    group, dtype = group or inputs, {"int8": torch.int8, "fp8": torch.float8_e4m3fn}.get(format, torch.uint8)
    codes = empty(*outputs, inputs // 2 if dtype == torch.uint8 else inputs, dtype=dtype)
    scales = empty(*outputs, -(-inputs // group), dtype=torch.uint8 if format == "fp4" else torch.float32)
    return Quantized(format, codes, scales, group, scales.to(torch.uint8) if format == "int4" else None)


def launch_linear(kernels, batch, inputs, outputs, coding, bias=False):
    """`coding` is a format and a group, which is 0 for all the columns."""
    weight = kernels.pack(quantized((outputs, inputs), *coding), empty(outputs) if bias else None)
    kernels.linear(kernels.embed(batch.seats, weight), weight)


def launch_experts(
    kernels, batch, hidden, inner, count, top_k, activation="silu", *, bias=False, scaled=False, on_input=False,
    coding=None,
):  # fmt: skip
    def stack(outputs, inputs):
        matrices = quantized((count, outputs, inputs), *coding) if coding else empty(count, outputs, inputs)
        return kernels.pack(matrices, empty(count, outputs) if bias else None)

    experts = Experts(stack(2 * inner, hidden), stack(hidden, inner), activation, on_input)
    router = Router(top_k, "sigmoid" if on_input else "softmax", empty(count) if scaled else None)
    x, logits = (empty(len(batch.seats), size, dtype=kernels.dtype) for size in (hidden, count))
    kernels.experts(x, experts, *kernels.route(logits, router))


def paged_rows(kernels, size):
    buffer = empty(100_000, 16 * size, dtype=kernels.kv_dtype)
    return PagedRows(kernels.row_view(buffer, size), ints(256, 163840 // 16))


def launch_latent(kernels, batch, heads, latent, rotary, top_k=0):
    rows, cache = len(batch.seats), Latents(paged_rows(kernels, latent), paged_rows(kernels, rotary))
    queries = (empty(rows, heads, size, dtype=kernels.dtype) for size in (latent, rotary))
    kernels.latent_attention(*queries, cache, batch, 0.1, ints(rows, top_k) if top_k else None)


def launch_indexer(kernels, batch, heads, size, rotary, top_k):
    rows, keys = len(batch.seats), paged_rows(kernels, size)
    q = empty(rows, heads, size, dtype=kernels.dtype)
    kernels.rotate(q, empty(rows, rotary))
    kernels.store_rows(kernels.layer_norm(q[:, 0], empty(size), empty(size), 1e-6), keys, batch)
    kernels.put_rows(kernels.select(q, empty(rows, heads), keys, batch, top_k), ints(8192, 61, top_k)[:, 1], ints(rows))


def launch_grouped_routing(kernels, batch, hidden, count, top_k, groups, top_groups):
    x, weight = empty(len(batch.seats), hidden, dtype=kernels.dtype), kernels.pack(empty(count, hidden))
    router = Router(top_k, "sigmoid", empty(count), Grouping(groups, top_groups, empty(count), normalize=True))
    kernels.route(kernels.wide_linear(x, weight), router)


def compile_part(target, part, sizes, *, dtype=torch.bfloat16, kv_dtype=None, single_rows=8, chunks=(500,), **options):
    """What `launch_<part>` launches on a new backend, for a step of single rows and chunks."""
    card = Card(132, TARGETS[target][1], converts_fp8=target in ("sm_90", "sm_89"))
    kernels = TritonKernels(META, dtype, card, kv_dtype=kv_dtype)
    batch = make_batch([(0, 0, single_rows)], [(1, 0, rows) for rows in chunks], META)
    with compiling(target) as launched:
        globals()[f"launch_{part}"](kernels, batch, *sizes, **options)
    return launched


def compile_copy(target, layers, row_bytes, has_v, index_dtype, count=3):
    """A copy from a layer-first buffer to a page-first one."""
    src = hicache.LayerTable(torch.empty(layers, count + 1, row_bytes, dtype=torch.uint8).unbind(0))
    dst = hicache.LayerTable(torch.empty(count + 1, layers, row_bytes, dtype=torch.uint8).unbind(1))
    indices = torch.arange(count, dtype=index_dtype)
    with compiling(target) as launched:
        if has_v:
            hicache.copy_all_layers(dst, dst, indices, src, src, indices, backend="triton")
        else:
            hicache.copy_all_layers_mla(dst, indices, src, indices, backend="triton")
    return launched


def kernel_names():
    """The kernels that the source defines. Those that are launched, rather than called, are named `*_kernel`."""
    modules = pkgutil.iter_modules(kvferry_kernels.triton.__path__, "kvferry_kernels.triton.")
    names = [*(module.name for module in modules), "kvferry_kernels.hicache.triton"]
    return {name for module in names for name in vars(import_module(module)) if name.endswith("_kernel")}
