"""`LLM(tensor_parallel_size=N)` runs the other ranks as children of the program, and never ends the program."""

import sys

import numpy as np
import psutil
import pytest

from kvferry import LLM, EngineError, SetupError
from tests.families import save_family
from tests.tiny_models import prompt_of, reference_captures, worst_shortfall

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="several ranks need Linux")

QUIET = {"use_tqdm": False, "temperature": 0, "max_tokens": 6, "ignore_eos": True}


def other_ranks():
    return [child for child in psutil.Process().children() if "kvferry_engine.ranks" in child.cmdline()]


def test_two_ranks_give_the_references_tokens_and_captures_until_one_is_stopped(tmp_path):
    model = save_family(tmp_path, "deepseek_v32", 24)
    kinds = {"return_dsa_topk_indices": True, "return_routed_experts": True}
    settings = {"kv_cache_size": "256KiB", "host_cache_size": "16MiB", "max_model_len": 128, "dtype": "float32"}
    with LLM(
        tmp_path, device="cpu", tensor_parallel_size=2, **settings, **{f"enable_{kind}": True for kind in kinds}
    ) as llm:
        prompts = [prompt_of(length, length) for length in (3, 60, 90, 100, 110)]
        for _ in range(2):  # the device cannot hold them all, so the second time they come from the slab
            for result in llm.generate(prompts, **kinds, **QUIET):
                prompt, (choice,) = result.prompt_token_ids, result.outputs
                assert worst_shortfall(model, prompt, choice.token_ids) == 0
                for kind, expected in reference_captures(model, prompt + choice.token_ids[:-1]).items():
                    np.testing.assert_array_equal(getattr(choice, kind), expected)

        (rank,) = other_ranks()
        rank.suspend()
        with pytest.raises(EngineError, match="rank 1 is stopped"):
            llm.generate(prompts, **QUIET)
    assert not rank.is_running()


def test_a_size_that_does_not_divide_the_model_is_refused_before_any_rank_starts(tiny_llama):
    with pytest.raises(SetupError, match=r"tensor_parallel_size.*3.*1, 2.*4"):
        LLM(tiny_llama[0], device="cpu", tensor_parallel_size=3)
    assert not other_ranks()
