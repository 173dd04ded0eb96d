"""Every Triton kernel, compiled at the shapes of published models. Nothing here is run."""

import re

import pytest
import torch

from kvferry_kernels.interface import ClampedSwiglu

# A kernel that needs more still compiles, and fails only when it is launched.
SHARED_KIB = {"sm_90": 227, "sm_89": 99, "sm_80": 163, "gfx942": 64}
NVIDIA_REGISTERS = 65536


def part(name, *sizes, **options):
    """The arguments of `compiling.launch_<name>`."""
    return {"part": name, "sizes": sizes, **options}


LLAMA_8B = {
    "rowwise": part("rowwise", 4096, 14336, 128256),
    "sampling": part("sampling", 128256),
    "scoring": part("scoring", 128256),
    "rope": part("rope", 32, 8, 128),
    "attention": part("attention", 32, 8, 128),
}
DEEPSEEK = {
    "attention": part("latent", 128, 512, 64),
    "sparse attention": part("latent", 128, 512, 64, top_k=2048),
    "indexer": part("indexer", 64, 128, 64, 2048),
    "routing": part("grouped_routing", 7168, 256, 8, 8, 4),
}
PARTS = {
    **{f"DeepSeek-V3.2 {name}": sizes for name, sizes in DEEPSEEK.items()},
    **{f"Llama-3.1-8B {name}": sizes for name, sizes in LLAMA_8B.items()},
    "Llama-3.1-8B attention in float32": part("attention", 32, 8, 128, dtype=torch.float32),
    "SmolLM2-135M rope in float32": part("rope", 9, 3, 64, dtype=torch.float32),
    "SmolLM2-135M attention in float16 with large pages": part("attention", 9, 3, 64, 128, dtype=torch.float16),
    "gpt-oss-20b attention": part("attention", 64, 8, 64, window=128, sinks=True),
    "gpt-oss-20b experts": part("experts", 2880, 2880, 32, 4, ClampedSwiglu(1.702, 7), bias=True),
    "Llama-4-Scout attention": part("attention", 40, 8, 128, chunk=8192),
    "Llama-4-Scout experts": part("experts", 5120, 8192, 16, 1, on_input=True),
    "Llama-4-Scout experts in float32": part("experts", 5120, 8192, 16, 1, on_input=True, dtype=torch.float32),
    "gemma-3-27b rowwise": part("rowwise", 5376, 21504, 262208, "gelu_tanh"),
    "gemma-3-27b sampling in float32": part("sampling", 262208, dtype=torch.float32),
    "gemma-3-27b scoring in float32": part("scoring", 262208, dtype=torch.float32),
    "gemma-3-12b and gemma-4-26B-A4B sliding attention": part("attention", 16, 8, 256, window=1024),
    "gemma-4-26B-A4B global rope": part("rope", 16, 2, 512),
    "gemma-4-26B-A4B global attention": part("attention", 16, 2, 512),
    "gemma-4-26B-A4B experts": part("experts", 2816, 704, 128, 8, "gelu_tanh", scaled=True),
}
EXPERTS = PARTS["gpt-oss-20b experts"]
AWQ = part("linear", 4096, 6144, ("int4", 128))
MXFP4_EXPERTS = EXPERTS | {"coding": ("fp4", 32)}
FP8_KV = {"kv_dtype": torch.float8_e4m3fn}
EVERY_KERNEL = [*LLAMA_8B.values(), EXPERTS, *DEEPSEEK.values(), AWQ]
WITH_SMALLER_TILES = [
    "DeepSeek-V3.2 sparse attention",
    "Llama-3.1-8B attention",
    "gemma-3-12b and gemma-4-26B-A4B sliding attention",
    "gemma-4-26B-A4B global attention",
    "gpt-oss-20b experts",
]
COPIES = {  # layers, bytes in a row, whether there are K and V, the type of the indices
    "Llama-3.1-8B's pages": (32, 32768, True, torch.int64),
    "one layer of SmolLM2-135M's pages": (1, 6144, True, torch.int32),
    "DeepSeek-V3.2's latents": (61, 1152, False, torch.int32),
    "one layer of DeepSeek-V3.2's pages": (1, 18432, False, torch.int64),
}


def call(name, *arguments, **options):
    from tests.kernels import compiling  # here, so that only the compiler's process imports the kernels

    return getattr(compiling, name)(*arguments, **options)


def compiled(compiler, target, *parts, **step):
    return [kernel for sizes in parts for kernel in compiler(call, "compile_part", target, **sizes, **step)]


def assert_fits(kernel, target):
    # CUDA's exact sine has an array of seven words, which older assemblers keep in the stack frame.
    assert kernel.spill_bytes in ((0, 32) if kernel.name == "rotation_kernel" else (0,)), kernel.name
    assert kernel.shared_bytes <= SHARED_KIB[target] * 1024, kernel.name
    assert target == "gfx942" or kernel.registers * kernel.threads <= NVIDIA_REGISTERS, kernel.name


@pytest.mark.parametrize(
    ("target", "name"), [*(("sm_90", name) for name in PARTS), *(("sm_89", name) for name in WITH_SMALLER_TILES)]
)
def test_kernels_fit_the_card_without_spills(compiler, target, name):
    for kernel in compiled(compiler, target, PARTS[name]):
        assert_fits(kernel, target)


@pytest.mark.parametrize("copy", COPIES)
def test_copies_fit_an_h100_and_stream_16_bytes_at_a_time(compiler, copy):
    (kernel,) = compiler(call, "compile_copy", "sm_90", *COPIES[copy])
    assert_fits(kernel, "sm_90")
    assert set(re.findall(r"st\.global\S*", kernel.assembly)) == {"st.global.cs.v4.b32"}
    streaming_loads = re.findall(r"ld\.global\S*evict_first\S*", kernel.assembly)
    assert streaming_loads
    assert all(load.endswith(".v4.b32") for load in streaming_loads)


@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
def test_no_kernel_is_left_out_and_none_is_for_nvidia_alone(compiler, target):
    launched = compiled(compiler, target, *EVERY_KERNEL)
    launched += compiler(call, "compile_copy", target, *COPIES["Llama-3.1-8B's pages"])
    assert {kernel.name for kernel in launched if target in kernel.assembly} == compiler(call, "kernel_names")
    for kernel in launched:
        assert_fits(kernel, target)


def test_products_use_tensor_cores_and_load_ahead(compiler):
    single_rows, _, chunks, _, _, *products, _ = compiled(compiler, "sm_90", LLAMA_8B["attention"], EXPERTS)
    for kernels, instruction in (([single_rows, *products[:2]], "mma.sync"), ([chunks, *products[2:]], "wgmma.mma")):
        for kernel in kernels:
            assert instruction in kernel.assembly, kernel.name
            assert "cp.async.cg.shared.global" in kernel.assembly, kernel.name


def test_latent_attention_and_its_indexer_use_tensor_cores_and_load_ahead(compiler):
    names = {"latent_rows_kernel", "latent_chunks_kernel", "index_scores_kernel", "wide_linear_kernel"}
    launched = compiled(compiler, "sm_90", *DEEPSEEK.values())
    slow = {k.name for k in launched if "wgmma.mma" not in k.assembly or "cp.async.cg.shared.global" not in k.assembly}
    assert {kernel.name for kernel in launched} - slow == names


@pytest.mark.parametrize("sizes", [AWQ, MXFP4_EXPERTS], ids=["int4 linear", "fp4 experts"])
def test_quantized_products_fit_an_h100_use_tensor_cores_and_load_ahead(compiler, sizes):
    products = [k for k in compiled(compiler, "sm_90", sizes) if k.name in ("coded_linear_kernel", "product_kernel")]
    assert products
    for kernel in products:
        assert_fits(kernel, "sm_90")
        assert "wgmma.mma" in kernel.assembly
        assert "cp.async" in kernel.assembly


@pytest.mark.parametrize("target", ["sm_90", "sm_80", "gfx942"])
def test_an_fp8_cache_fits_and_only_a_card_that_has_fp8_converts_it(compiler, target):
    for kernel in compiled(compiler, target, LLAMA_8B["attention"], DEEPSEEK["sparse attention"], chunks=(), **FP8_KV):
        assert_fits(kernel, target)
        converts = target == "sm_90" and kernel.name != "merge_splits_kernel"
        assert bool(re.search(r"cvt\S*(e4m3|fp8)", kernel.assembly)) == converts, kernel.name


def test_rotations_avoid_the_fast_sine_which_is_wrong_at_large_angles(compiler):
    (rotation,) = (k for k in compiled(compiler, "sm_90", LLAMA_8B["rope"]) if k.name == "rotation_kernel")
    assert not re.search(r"(sin|cos)\.approx", rotation.assembly)


def test_the_first_step_compiles_all_that_a_step_of_any_size_needs(compiler):
    def binaries(**step):
        return {kernel.key for kernel in compiled(compiler, "sm_90", *EVERY_KERNEL, **step)}

    first = binaries(single_rows=1, chunks=(1,))
    assert first == binaries(single_rows=256, chunks=(16,) * 16)
    assert first == binaries(single_rows=3, chunks=(8000, 7))
    few, many = (compiler(call, "compile_copy", "sm_90", *COPIES["Llama-3.1-8B's pages"], count=n) for n in (1, 16))
    assert few == many
