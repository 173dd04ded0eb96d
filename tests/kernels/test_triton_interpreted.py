"""The Triton kernels under the interpreter, whose bfloat16 arithmetic is wrong: float16 stands in for it."""

import numpy as np
import pytest
import torch

from tests.kernels.cases import CASES, CPU, EVERY_WAY, HUGE_CACHE, Step, check_attention, sampling_rows, seeded

# float32 has attention tiles of its own, and a tolerance tight enough to show one key too many among hundreds.
IN_FLOAT32 = [
    *(name for name in CASES if not name.startswith("attention")),
    *(f"attention_{name}" for name in ("long_single_rows", "later_chunk", "mixed", "long_window", "sinks_in_a_window")),
    "attention_local_chunk_of_several_pages",
]


def triton_kernels(dtype, processors=1, shared_kib=227):
    from kvferry_kernels.triton import TritonKernels
    from kvferry_kernels.triton.card import Card

    np.seterr(all="ignore")  # the interpreter's NumPy would warn of every infinity
    return TritonKernels(CPU, dtype, Card(processors, shared_kib))


def run_case(name, dtype):
    CASES[name](triton_kernels(dtype))


def run_step(step, **card):
    seeded(check_attention, step)(triton_kernels(torch.float16, **card))


@pytest.mark.parametrize("name", CASES)
def test_matches_the_reference_in_float16(interpreter, name):
    interpreter(run_case, name, torch.float16)


@pytest.mark.parametrize("name", IN_FLOAT32)
def test_matches_the_reference_in_float32(interpreter, name):
    interpreter(run_case, name, torch.float32)


def test_offsets_into_the_cache_do_not_overflow_32_bits(interpreter):
    interpreter(run_step, HUGE_CACHE)


def test_every_one_of_many_uneven_chunks_finds_its_programs(interpreter):
    lengths = (1, 64, 1, 1, 63, 65, 128, 2, 129, 1, 30)
    interpreter(run_step, Step(singles=((4, 1),), chunks=tuple(enumerate(lengths)), heads=2, kv_heads=1))


def test_a_context_split_as_finely_as_on_a_large_card_merges_to_the_same_answer(interpreter):
    step = Step(singles=((8190, 1), (128, 1)), heads=2, kv_heads=1, sinks=True, sharpness=4.0)
    interpreter(run_step, step, processors=132)


def test_a_head_too_large_for_the_tiles_is_refused(interpreter):
    with pytest.raises(ValueError, match="heads of size 1024 are not supported"):
        interpreter(run_step, Step(singles=((0, 1),), head_dim=1024))


def sample_from_broken_logits(value, share):
    torch.manual_seed(0)
    logits = torch.randn(len(EVERY_WAY), 2100)
    logits[torch.rand_like(logits) < share] = value
    return triton_kernels(torch.float32).sample(logits, sampling_rows(EVERY_WAY)).tolist()


@pytest.mark.parametrize(("value", "share"), [(torch.nan, 0.1), (torch.inf, 0.1), (-torch.inf, 1), (-3e38, 0.5)])
def test_sampling_ends_inside_the_vocabulary_whatever_the_logits_hold(interpreter, value, share):
    assert all(0 <= token < 2100 for token in interpreter(sample_from_broken_logits, value, share))


def captured_sizes(most):
    return list(map(triton_kernels(torch.float16).captured_rows, range(1, most + 1)))


def test_few_graphs_cover_every_batch_with_little_padding(interpreter):
    sizes = interpreter(captured_sizes, 1024)
    assert len(set(sizes[:256])) == 19
    for rows, size in enumerate(sizes, 1):
        assert rows <= size <= max(rows + 7, rows * 1.25)
        assert sizes[size - 1] == size
