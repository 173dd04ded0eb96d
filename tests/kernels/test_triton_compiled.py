"""Every Triton kernel, compiled for an H100 at the shapes of published models. Nothing here is run."""

import re

import pytest
import torch

H100_SHARED_BYTES = 227 * 1024  # a kernel that needs more still compiles, and fails only when it is launched
H100_REGISTERS = 65536


def shape(*sizes, **options):
    names = ("hidden", "intermediate", "vocabulary", "heads", "kv_heads", "head_dim")
    return dict(zip(names, sizes, strict=True)) | options


LLAMA_8B = shape(4096, 14336, 128256, 32, 8, 128)
MODELS = {
    "Llama-3.1-8B": LLAMA_8B,
    "Llama-3.1-8B in float32": LLAMA_8B | {"dtype": torch.float32},
    "Llama-3.1-8B in float16 with large pages": LLAMA_8B | {"dtype": torch.float16, "page_size": 128},
    "SmolLM2-135M": shape(576, 1536, 49152, 9, 3, 64),
    "Qwen3-32B": shape(5120, 25600, 151936, 64, 8, 128),
    "Llama-4-Scout": shape(5120, 16384, 202048, 40, 8, 128, chunk=8192),
    "gpt-oss-20b": shape(2880, 2880, 201088, 64, 8, 64, window=128, sinks=True),
    "gemma-4-26B-A4B sliding": shape(2816, 2112, 262144, 16, 8, 256, window=1024, activation="gelu_tanh"),
    "gemma-4-26B-A4B global": shape(2816, 2112, 262144, 16, 2, 512, activation="gelu_tanh"),
}
COPIES = {  # layers, bytes in a row, whether there are K and V, the type of the indices
    "Llama-3.1-8B's pages": (32, 32768, True, torch.int64),
    "one layer of SmolLM2-135M's pages": (1, 6144, True, torch.int32),
    "DeepSeek-V3.2's latents": (61, 1152, False, torch.int32),
    "one layer of DeepSeek-V3.2's pages": (1, 18432, False, torch.int64),
}


def call(name, *arguments, **options):
    from tests.kernels import compiling  # here, so that only the compiler's process imports the kernels

    return getattr(compiling, name)(*arguments, **options)


def assert_fits_an_h100(kernel):
    assert kernel.spill_bytes == 0, kernel.name
    assert kernel.shared_bytes <= H100_SHARED_BYTES, kernel.name
    assert kernel.registers * kernel.threads <= H100_REGISTERS, kernel.name


@pytest.mark.parametrize("model", MODELS)
def test_a_models_kernels_fit_an_h100_without_spills(compiler, model):
    for kernel in compiler(call, "compile_model", "sm_90", **MODELS[model]):
        assert_fits_an_h100(kernel)


@pytest.mark.parametrize("copy", COPIES)
def test_copies_fit_an_h100_and_stream_16_bytes_at_a_time(compiler, copy):
    (kernel,) = compiler(call, "compile_copy", "sm_90", *COPIES[copy])
    assert_fits_an_h100(kernel)
    assert set(re.findall(r"st\.global\S*", kernel.assembly)) == {"st.global.cs.v4.b32"}
    streaming_loads = re.findall(r"ld\.global\S*evict_first\S*", kernel.assembly)
    assert streaming_loads
    assert all(load.endswith(".v4.b32") for load in streaming_loads)


def test_no_kernel_is_left_out_of_these_checks(compiler):
    launched = compiler(call, "compile_model", "sm_90", **LLAMA_8B)
    launched += compiler(call, "compile_copy", "sm_90", *COPIES["Llama-3.1-8B's pages"])
    assert {kernel.name for kernel in launched} == compiler(call, "kernel_names")


def test_attention_uses_tensor_cores_and_loads_pages_ahead(compiler):
    assembly = {kernel.name: kernel.assembly for kernel in compiler(call, "compile_model", "sm_90", **LLAMA_8B)}
    assert "wgmma.mma_async" in assembly["chunks_kernel"]
    assert "mma.sync" in assembly["single_rows_kernel"]
    for name in ("chunks_kernel", "single_rows_kernel"):
        assert "cp.async.cg.shared.global" in assembly[name]


def test_a_step_of_a_new_size_compiles_nothing_new(compiler):
    def binaries(name, *arguments, **options):
        return [kernel.key for kernel in compiler(call, name, "sm_90", *arguments, **options)]

    first = binaries("compile_model", **LLAMA_8B, single_rows=1, chunks=(1,))
    assert first == binaries("compile_model", **LLAMA_8B, single_rows=256, chunks=(16,) * 16)
    assert first == binaries("compile_model", **LLAMA_8B, single_rows=3, chunks=(8000, 7))
    pages = COPIES["Llama-3.1-8B's pages"]
    assert binaries("compile_copy", *pages, count=1) == binaries("compile_copy", *pages, count=16)


def test_the_kernels_hold_nothing_that_only_nvidia_can_compile(compiler):
    launched = compiler(call, "compile_model", "gfx942", **MODELS["SmolLM2-135M"])
    launched += compiler(call, "compile_copy", "gfx942", *COPIES["Llama-3.1-8B's pages"])
    assert {kernel.name for kernel in launched if "gfx942" in kernel.assembly} == compiler(call, "kernel_names")
