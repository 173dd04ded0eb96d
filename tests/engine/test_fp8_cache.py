"""An FP8 KV cache halves every tier and the handover, and changes an answer only by its rounding."""

import pytest

from tests.engine.harness import worker
from tests.families import save_family
from tests.marks import needs_nixl
from tests.tiny_models import prompt_of

FP8 = {"dtype": "bfloat16", "kv_cache_dtype": "fp8"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fp8")
    save_family(folder, "gemma4-experts", 24, vocab_size=512, global_head_dim=32)
    return folder


def logprobs(answer):
    return [score.logprob for score in answer.scores]


@needs_nixl
async def test_a_handover_takes_half_the_bytes_and_gives_the_answer_of_one_worker(folder):
    prompt, received = prompt_of(100), []
    for options in ({"dtype": "bfloat16"}, FP8):
        async with worker(folder, "prefill", **options) as prefill, worker(folder, **options) as decode:
            handed = await decode.generate(prompt, 6, through=prefill)
            alone = await decode.generate(prompt, 6, salt=b"cold")
            assert (handed.resumed, alone.resumed, handed.tokens) == (96, 0, alone.tokens)
            received.append((await decode.settle()).kv_bytes_received)
    assert received[0] == 2 * received[1] > 0


async def test_pages_on_disk_are_half_the_size_and_serve_only_a_worker_with_the_same_cache_type(folder, tmp_path):
    prompt, disk = prompt_of(100), {"disk_cache_dir": str(tmp_path)}
    async with worker(folder, **FP8, **disk) as first:
        cold = await first.generate(prompt, 6, logprobs=0)
        await first.settle()
    async with worker(folder, **FP8, **disk) as restarted:
        warm = await restarted.generate(prompt, 6, logprobs=0)
    async with worker(folder, dtype="bfloat16", **disk) as wide:
        assert (await wide.generate(prompt, 6)).resumed == 0
    assert (warm.resumed, warm.tokens) == (96, cold.tokens)
    assert logprobs(warm) == pytest.approx(logprobs(cold), abs=1e-3)
    assert [2 * size for size in first.worker.announcement.page_bytes] == wide.worker.announcement.page_bytes
