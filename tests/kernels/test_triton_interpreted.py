"""The Triton kernels under the interpreter, whose bfloat16 arithmetic is wrong: float16 stands in for it."""

import numpy as np
import pytest
import torch

from tests.kernels.cases import CASES, CPU, HUGE_CACHE, Step, check_attention, seeded
from tests.kernels.logit_cases import EVERY_WAY, sampling_rows

# float32 has tiles of its own for attention and experts, and a tolerance that shows one key too many among hundreds.
IN_FLOAT32 = [
    *(name for name in CASES if not name.startswith(("attention", "experts", "sample", "score", "linear"))),
    *(f"attention_{name}" for name in ("long_single_rows", "long_window", "sinks_in_a_window")),
    "attention_local_chunk_of_several_pages",
    *("experts_odd_sizes_with_biases", "experts_shares_on_the_input"),
    *(f"sample_{name}" for name in ("every_way", "at_the_limits", "keeps_exactly_the_right_tokens", "negative_logits")),
    "score_ties",
]


def triton_kernels(dtype, processors=1, shared_kib=227):
    from kvferry_kernels.triton import TritonKernels
    from kvferry_kernels.triton.card import Card

    np.seterr(all="ignore")  # the interpreter's NumPy would warn of every infinity
    return TritonKernels(CPU, dtype, Card(processors, shared_kib))


def run_case(name, dtype, **card):
    CASES[name](triton_kernels(dtype, **card))


def run_step(step, **card):
    seeded(check_attention, step)(triton_kernels(torch.float16, **card))


@pytest.mark.parametrize("name", CASES)
def test_matches_the_reference_in_float16(interpreter, name):
    interpreter(run_case, name, torch.float16)


@pytest.mark.parametrize("name", IN_FLOAT32)
def test_matches_the_reference_in_float32(interpreter, name):
    interpreter(run_case, name, torch.float32)


@pytest.mark.parametrize("shared_kib", [99, 64])
def test_the_tiles_of_smaller_cards_match_the_reference(interpreter, shared_kib):
    interpreter(run_case, "experts_many_rows", torch.float16, shared_kib=shared_kib)
    step = Step(singles=((40, 1),), chunks=((5, 36),), heads=2, kv_heads=1, head_dim=256, window=33)
    interpreter(run_step, step, shared_kib=shared_kib)


def group(pairs, count):
    from kvferry_kernels.triton.experts import group_kernel

    chosen = torch.randint(count, (pairs,), dtype=torch.int32, generator=torch.Generator().manual_seed(0))
    order, counts = chosen.new_empty(pairs), chosen.new_empty(count)
    group_kernel[(count,)](order, counts, chosen, pairs, WIDTH=64)
    assert order.tolist() == chosen.argsort(stable=True).tolist()
    assert counts.tolist() == chosen.bincount().tolist()


def test_pairs_are_sorted_by_expert_over_several_scans(interpreter):
    interpreter(group, 200, 5)


def test_offsets_into_the_cache_do_not_overflow_32_bits(interpreter):
    interpreter(run_step, HUGE_CACHE)


def test_every_one_of_many_uneven_chunks_finds_its_programs(interpreter):
    lengths = (1, 64, 1, 1, 63, 65, 128, 2, 129, 1, 30)
    interpreter(run_step, Step(singles=((4, 1),), chunks=tuple(enumerate(lengths)), heads=2, kv_heads=1))


def test_a_context_split_as_finely_as_on_a_large_card_merges_to_the_same_answer(interpreter):
    step = Step(singles=((8190, 1),), heads=2, kv_heads=1, sinks=True, sharpness=4.0)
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
