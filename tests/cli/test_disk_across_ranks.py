"""The number of ranks is no part of a page's name or bytes, so one disk cache serves every size."""

import sys

import pytest

from kvferry import LLM
from tests.tiny_models import prompt_of

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="several ranks need Linux")


def test_one_rank_and_two_read_each_others_fp8_pages_of_a_quantized_model(tiny_llama, tmp_path):
    settings = {"device": "cpu", "dtype": "float32", "kv_cache_dtype": "fp8", "quantization": "int8"}
    settings |= {"kv_cache_size": "4MiB", "host_cache_size": "16MiB", "max_model_len": 256, "disk_cache_dir": tmp_path}
    first, second = prompt_of(161, 1), prompt_of(161, 2)

    def run(ranks, prompts):
        with LLM(tiny_llama[0], tensor_parallel_size=ranks, **settings) as llm:
            results = llm.generate(prompts, temperature=0, max_tokens=8, ignore_eos=True, use_tqdm=False)
        return [result.num_cached_tokens for result in results], [result.outputs[0].token_ids for result in results]

    _, by_one = run(1, [first])
    cached, by_two = run(2, [first, second])
    assert (cached, by_two[:1]) == ([160, 0], by_one)
    assert run(1, [second]) == ([160], by_two[1:])
