"""`LLM` returns captures as arrays."""

import numpy as np
import pytest

from kvferry import LLM, InputError
from tests.families import save_family
from tests.tiny_models import prompt_of, reference_captures

QUIET = {"use_tqdm": False, "seed": 0, "max_tokens": 5}


@pytest.fixture(scope="module")
def deepseek(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deepseek")
    model = save_family(folder, "deepseek_v32", 24)
    sizes = {"kv_cache_size": "8MiB", "host_cache_size": "4MiB", "max_model_len": 256}
    with LLM(folder, dtype="float32", device="cpu", enable_return_dsa_topk_indices=True, **sizes) as llm:
        yield llm, model


@pytest.mark.parametrize("start", [0, 30, 200])
def test_each_choice_has_the_references_indices_from_captures_start(deepseek, start):
    llm, model = deepseek
    prompts = [prompt_of(60), prompt_of(3)]
    for result in llm.generate(prompts, n=2, return_dsa_topk_indices=True, captures_start=start, **QUIET):
        for choice in result.outputs:
            expected = reference_captures(model, result.prompt_token_ids + choice.token_ids[:-1])["dsa_topk_indices"]
            np.testing.assert_array_equal(choice.dsa_topk_indices, expected[start:], strict=True)
            assert choice.dsa_topk_indices.flags.writeable
            assert choice.routed_experts is None


def test_a_kind_that_is_off_is_refused_with_the_keyword_that_turns_it_on(deepseek):
    with pytest.raises(InputError, match="enable_return_routed_experts=True"):
        deepseek[0].generate("a", return_routed_experts=True, **QUIET)
