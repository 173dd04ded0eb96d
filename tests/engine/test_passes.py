"""A pass with chunks is recorded once for its shape."""

import pytest

from tests.engine.harness import worker
from tests.families import save_family
from tests.tiny_models import greedy, prompt_of


@pytest.mark.parametrize("kept", [1, 256])
async def test_prompts_of_one_shape_share_their_recordings_and_get_their_own_answers(tmp_path, kept):
    model, recordings = save_family(tmp_path, "mistral", 40, vocab_size=512), []
    async with worker(tmp_path, max_num_batched_tokens=50, speculation="off") as decode:
        passes, kernels = decode.engine.loaded.runner._passes, decode.engine.loaded.kernels
        passes._most_kept, capture = kept, kernels.capture
        passes._kept.clear()
        kernels.capture = lambda forward: recordings.append(seed) or capture(forward)
        for seed in (1, 2):
            prompt = prompt_of(130, seed)
            assert (await decode.generate(prompt, 4)).tokens == greedy(model, prompt, 4)
        await decode.settle()
    assert (recordings.count(1), recordings.count(2)) == (2, 2 if kept == 1 else 0)
