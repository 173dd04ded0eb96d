"""Quantized matrices and FP8 KV on the CPU."""

import random
from dataclasses import replace

import pytest
import torch

from kvferry_kernels.cpu import CpuKernels
from kvferry_kernels.interface import Experts
from tests.kernels.comparing import CPU, ints
from tests.kernels.quantized_cases import FORMATS, FP8, FP8_KV_CASES, QUANTIZED_CASES, check_linear, random_quantized
from tests.kernels.test_cpu import kernels_for

# Experts are slow to compile for each format, and reach codes only by what `linear` uses too.
NAMES = [name for name in QUANTIZED_CASES if not name.startswith(("experts_int", "experts_fp8"))]


@pytest.fixture
def kernels():
    torch.manual_seed(0)
    return kernels_for(torch.bfloat16)


@pytest.fixture(scope="module")
def with_fp8_kv():
    return CpuKernels(CPU, torch.bfloat16, kv_dtype=FP8)


@pytest.mark.parametrize("name", NAMES)
def test_quantized_matrices_match_the_reference(kernels, name):
    QUANTIZED_CASES[name](kernels)


@pytest.mark.parametrize("name", FP8_KV_CASES)
def test_an_fp8_cache_matches_the_reference(with_fp8_kv, name):
    FP8_KV_CASES[name](with_fp8_kv)


@pytest.mark.parametrize("format", FORMATS)
def test_linear_takes_any_shape_and_group(kernels, format):
    choose = random.Random(format)
    for rows in (*range(1, 15), 200, 450):
        columns = choose.randint(1, 700) * 2 + (format in ("int8", "fp8") and choose.randint(0, 1))
        group = choose.choice([None, 16, 32, 80, 128, 2048])
        check_linear(kernels, format, rows, columns, choose.randint(1, 200), group, bias=choose.random() < 0.5)


@pytest.mark.parametrize("format", FORMATS)
def test_a_row_gets_the_same_bits_in_any_batch(kernels, format):
    weight, x = kernels.pack(random_quantized(format, (200, 300), 32)), torch.randn(50, 300)
    whole = kernels.linear(x, weight)
    assert all(torch.equal(kernels.linear(x[:rows], weight), whole[:rows]) for rows in range(15))


@pytest.mark.parametrize("format", FORMATS)
def test_a_packed_matrix_is_no_larger_than_its_codes_and_scales(kernels, format):
    matrix = random_quantized(format, (64, 300), 128)
    parts = [part for part in (matrix.codes, matrix.scales, matrix.zeros) if part is not None]
    assert kernels.pack(matrix).panels.data.nbytes == sum(part.nbytes for part in parts)


def test_matrices_that_a_routine_would_misread_are_refused(kernels):
    ordered = kernels.pack(random_quantized("int4", (16, 32), 16, inputs=30))
    stacks = [kernels.pack(random_quantized("int4", (1, outputs, 16), inputs=16)) for outputs in (32, 16)]
    for message, operation, *arguments in (
        ("30 inputs, not 32", kernels.linear, torch.ones(1, 32), ordered),
        ("only `linear`", kernels.embed, ints([0]), ordered),
        ("only `linear`", kernels.experts, torch.ones(1, 16), Experts(*stacks, "silu"), ints([[0]]), torch.ones(1, 1)),
        ("2 groups cannot have scales", kernels.pack, replace(random_quantized("int8", (4, 32)), group=16)),
        ("at most 81920 columns", kernels.pack, random_quantized("int8", (1, 90_000))),
    ):
        with pytest.raises(ValueError, match=message):
            operation(*arguments)
    with pytest.raises(ValueError, match="float8_e5m2"):
        CpuKernels(CPU, torch.bfloat16, kv_dtype=torch.float8_e5m2)
