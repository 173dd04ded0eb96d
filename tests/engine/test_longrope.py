"""Phi-3 on both sides of the length at which transformers changes its rotation."""

import logging

import pytest
import torch

from kvferry_protocol.errors import SetupError
from tests.engine.harness import Refused, worker
from tests.engine.test_loading import load_from
from tests.marks import needs_nixl
from tests.tiny_models import prompt_of, save_tiny_model

THRESHOLD, LONGEST = 64, 512


@pytest.fixture(scope="module")
def phi(tmp_path_factory):
    """Like Phi-4-mini, it rotates three quarters of each head and has a window longer than its context."""
    folder = tmp_path_factory.mktemp("phi")
    factors = {"short_factor": [1.0, 1.0, 1.1, 1.2, 1.5, 2.0], "long_factor": [1.0, 2.0, 3.0, 5.0, 8.0, 13.0]}
    return folder, save_tiny_model(
        folder,
        "phi3",
        vocab_size=512,
        partial_rotary_factor=0.75,
        sliding_window=2 * LONGEST,
        max_position_embeddings=LONGEST,
        original_max_position_embeddings=THRESHOLD,
        rope_scaling={"type": "longrope"} | factors,
    )


async def check(model, decode, prompt, *, long, **options):
    """Compare 8 steps' logits with those of transformers, whose input is padded to get its long factors."""
    with decode.watch_logits() as seen:
        answer = await decode.generate(prompt, 8, **options)
        await decode.settle()
    tokens = prompt + answer.tokens[:-1] + [0] * THRESHOLD * long
    with torch.no_grad():
        expected = model(torch.tensor([tokens]), use_cache=False).logits[0, len(prompt) - 1 :][:8]
    torch.testing.assert_close(torch.stack(list(seen.values())), expected, atol=2e-4, rtol=0)
    return answer.resumed


@pytest.mark.parametrize("max_model_len", [None, THRESHOLD])
async def test_up_to_the_threshold_the_short_factors_serve_cold_and_warm(phi, max_model_len):
    folder, model = phi
    async with worker(folder, max_model_len=max_model_len) as decode:
        assert [await check(model, decode, prompt_of(THRESHOLD - 8), long=False) for _ in range(2)] == [0, 48]
        with pytest.raises(Refused):
            await decode.generate(prompt_of(THRESHOLD + 1), 1)


async def test_past_the_threshold_the_long_factors_serve_every_length_cold_and_warm(phi):
    folder, model = phi
    prompt = prompt_of(120)
    async with worker(folder, max_model_len=LONGEST) as decode:
        # Short and cold, short and warm, across the threshold, and past it on the short requests' pages.
        resumed = [await check(model, decode, prompt[:length], long=True) for length in (35, 35, 60, 120, 120)]
        assert resumed == [0, 32, 32, 48, 112]
        assert await check(model, decode, prompt, long=True, salt=b"cold") == 0


@needs_nixl
async def test_workers_of_different_sizes_choose_alike_without_the_flag(phi):
    folder, model = phi
    async with worker(folder, "prefill", kv_cache_size="64KiB") as prefill, worker(folder) as decode:
        assert await check(model, decode, prompt_of(50), long=False, through=prefill) == 48


def test_the_choice_is_in_the_fingerprint_and_the_log(phi, caplog):
    caplog.set_level(logging.INFO, "kvferry")
    short = {load_from(phi[0], max_model_len=length).fingerprint for length in (None, THRESHOLD)}
    assert "the short factors" in caplog.text
    long = {load_from(phi[0], max_model_len=length).fingerprint for length in (THRESHOLD + 1, LONGEST)}
    assert "the long factors" in caplog.text
    assert (len(short), len(long), len(short | long)) == (1, 1, 2)
    with pytest.raises(SetupError, match=f"max_position_embeddings is {LONGEST}"):
        load_from(phi[0], max_model_len=LONGEST + 1)
