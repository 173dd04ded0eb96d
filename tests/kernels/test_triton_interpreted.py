"""The Triton kernels under the interpreter, whose bfloat16 arithmetic is wrong: float16 stands in for it."""

from dataclasses import fields, replace
from unittest.mock import patch

import numpy as np
import pytest
import torch

from tests.kernels.cases import CASES, CPU, HUGE_CACHE, Step, check_attention, seeded
from tests.kernels.latent_cases import LatentStep, check_latent_attention, check_select
from tests.kernels.logit_cases import EVERY_WAY, sampling_rows
from tests.kernels.quantized_cases import FP8, FP8_KV_CASES, QUANTIZED_CASES, check_linear, random_quantized
from tests.kernels.sharing_cases import SHARING_CASES, check_sharing

# float32 has tiles of its own for attention and experts, and a tolerance that shows one key too many among hundreds.
IN_FLOAT32 = [
    *(name for name in CASES if not name.startswith(("attention", "experts", "sample", "score", "linear", "select"))),
    *("attention_latent_long_single_rows", "attention_latent_sparse_odd_sizes", "select_ties", "linear_wide"),
    *(f"attention_{name}" for name in ("long_single_rows", "long_window", "sinks_in_a_window")),
    "attention_local_chunk_of_several_pages",
    *("experts_odd_sizes_with_biases", "experts_shares_on_the_input"),
    *(f"sample_{name}" for name in ("every_way", "at_the_limits", "keeps_exactly_the_right_tokens", "negative_logits")),
    "score_ties",
    *("linear_int4_short_last_group", "linear_fp8_one_row", "experts_fp4_one_row", "embed_int8"),
]


def triton_kernels(dtype, processors=1, shared_kib=227, kv_dtype=None):
    from kvferry_kernels.triton import TritonKernels
    from kvferry_kernels.triton.card import Card

    np.seterr(all="ignore")  # the interpreter's NumPy would warn of every infinity
    return TritonKernels(CPU, dtype, Card(processors, shared_kib), kv_dtype=kv_dtype)


def run_case(name, dtype, **card):
    (CASES | QUANTIZED_CASES)[name](triton_kernels(dtype, **card))


def run_step(step, **card):
    seeded(check_attention, step)(triton_kernels(torch.float16, **card))


@pytest.mark.parametrize("name", CASES | QUANTIZED_CASES)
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


def run_fp8_case(name, dtype):
    FP8_KV_CASES[name](triton_kernels(dtype, kv_dtype=FP8))


@pytest.mark.parametrize(
    ("name", "dtype"), [*((name, torch.float16) for name in FP8_KV_CASES), ("store_rows", torch.float32)]
)
def test_an_fp8_cache_matches_the_reference(interpreter, name, dtype):
    interpreter(run_fp8_case, name, dtype)


def run_split_product(*arguments):
    seeded(check_linear, *arguments, bias=True)(triton_kernels(torch.float16, processors=132))


@pytest.mark.parametrize(("format", "rows", "group"), [("int4", 3, 128), ("fp8", 40, None), ("fp4", 70, 96)])
def test_inputs_split_as_on_a_large_card_sum_to_the_same_product(interpreter, format, rows, group):
    interpreter(run_split_product, format, rows, 1610, 70, group)


def packed_bytes():
    matrix = random_quantized("int4", (64, 256), 128)
    weight = triton_kernels(torch.float16).pack(matrix)
    parts = [getattr(weight, field.name) for field in fields(weight)]
    return sum(part.untyped_storage().nbytes() for part in parts if isinstance(part, torch.Tensor))


def test_a_quantized_matrix_stays_as_small_as_it_is(interpreter):
    assert interpreter(packed_bytes) == 64 * (128 + 2 * 4 + 2)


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


def run_sharing_case(name):
    SHARING_CASES[name](triton_kernels(torch.float16))


@pytest.mark.parametrize("name", SHARING_CASES)
def test_rows_that_share_pages_match_the_reference(interpreter, name):
    interpreter(run_sharing_case, name)


def tiles_read(runs, shared):
    from kvferry_kernels.triton import single_rows

    with patch.object(single_rows, "absorb", side_effect=single_rows.absorb) as absorb:
        seeded(check_sharing, runs, shared)(triton_kernels(torch.float16))
    return absorb.call_count


def test_drafts_and_seats_with_a_common_prefix_read_it_once(interpreter):
    assert interpreter(tiles_read, [(0, 200, 4)], {}) == 2  # of 128 keys each
    seats = [(0, 512, 1), (1, 513, 1)]
    assert interpreter(tiles_read, seats, {1: range(32)}) == 4 + 2
    assert interpreter(tiles_read, seats, {}) == 2 * 5


def test_a_head_too_large_for_the_tiles_is_refused(interpreter):
    with pytest.raises(ValueError, match="heads of size 1024 are not supported"):
        interpreter(run_step, Step(singles=((0, 1),), head_dim=1024))


def run_latent_step(check, step, processors=1, score_bytes=2**28, partial_bytes=2**28):
    from kvferry_kernels.triton import latent, selection

    with patch.object(selection, "SCORE_BYTES", score_bytes), patch.object(latent, "PARTIAL_BYTES", partial_bytes):
        seeded(check, step)(triton_kernels(torch.float16, processors))


SPARSE = LatentStep(singles=((700, 1), None, (140, 1)), chunks=((298, 3),), top_k=300)


def test_selections_split_as_on_a_large_card_merge_to_the_same_answer(interpreter):
    interpreter(run_latent_step, check_latent_attention, SPARSE, processors=132)


def test_contexts_whose_splits_would_not_fit_in_scratch_memory_are_attended_whole(interpreter):
    interpreter(run_latent_step, check_latent_attention, replace(SPARSE, top_k=0), partial_bytes=1)


def test_rows_take_turns_when_their_scores_do_not_fit_in_scratch_memory(interpreter):
    step = LatentStep(singles=((30, 4),), chunks=((20, 4), (33, 3)), top_k=8)
    interpreter(run_latent_step, check_select, step, score_bytes=3 * 4 * 64)


def test_the_earliest_of_tied_positions_win_over_several_scans(interpreter):
    interpreter(run_latent_step, check_select, LatentStep(singles=((4500, 1),), heads=2, size=4, top_k=4000, spread=1))


def keep_best(scores, top_k):
    from kvferry_kernels.triton.selection import keep_best_kernel

    out, (last, seat) = torch.empty(top_k, dtype=torch.int32), torch.tensor([[len(scores) - 1], [0]]).int()
    keep_best_kernel[(1,)](out, torch.tensor(scores), last, seat, 0, 0, TOP_K=top_k, WIDTH=16)
    return out.tolist()


@pytest.mark.parametrize("top_k", [5, 17, 24, 36])
def test_selection_tells_neighbouring_floats_apart_but_not_the_two_zeros(interpreter, top_k):
    near_one = 1 + torch.randint(6, (15,), generator=torch.Generator().manual_seed(0)) * 2.0**-23
    scores = torch.cat((-near_one, torch.tensor([-0.0, 0.0] * 4 + [-torch.inf, torch.inf]), near_one))
    expected = scores.sort(descending=True, stable=True).indices[:top_k]
    assert interpreter(keep_best, scores.tolist(), top_k) == sorted(expected.tolist())


def test_a_latent_too_large_for_the_tiles_is_refused(interpreter):
    with pytest.raises(ValueError, match="latents of size 1024 with 16 rotary elements are not supported"):
        interpreter(run_latent_step, check_latent_attention, LatentStep(singles=((0, 1),), size=1024))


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
