"""No answer depends on a prefill worker or on a transfer."""

import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.fleet.harness import PAGE, Fleet, Replacement, assert_greedy, eventually, prompt_of
from tests.marks import needs_nixl
from tests.tiny_models import save_tiny_model

pytestmark = needs_nixl

LONG = 4000


@pytest.fixture
def fleet(tiny_llama):
    flags = "--dtype float32 --disaggregate always --max-num-batched-tokens 16 --kv-cache-size 16MiB"
    with Fleet(tiny_llama[0], *flags.split()) as fleet:
        yield fleet


def worker(fleet, role):
    return next((worker for worker in fleet.workers() if worker["role"] == role), None)


def assert_handover_works(fleet, reference, seed):
    fleet.work()
    assert_greedy(reference, fleet.complete(prompt_of(10 * PAGE + 1, seed), 4))
    assert fleet.work()["decode"]["prompt_tokens_computed"] == 1


def assert_decode_takes_over(fleet, reference, fault):
    """Let prefill run in short bursts, and call `fault` on it once decode has some of a long prompt's pages."""
    assert_handover_works(fleet, reference, "before")
    prefill, received = fleet.member("prefill"), worker(fleet, "decode")["kv_bytes_received"]
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(fleet.complete, prompt_of(LONG), 8)
        while not answer.done() and worker(fleet, "decode")["kv_bytes_received"] == received:
            prefill.resume()
            time.sleep(0.004)
            prefill.suspend()
            time.sleep(0.1)
        fault(prefill)
    assert_greedy(reference, answer.result())
    assert fleet.get("/health")[0] == 200
    eventually(lambda: worker(fleet, "prefill") is None)
    assert PAGE < fleet.work()["decode"]["prompt_tokens_computed"] < LONG


def test_decode_finishes_a_prompt_whose_prefill_is_killed_and_uses_the_next_on_that_port(fleet, tiny_llama):
    env = fleet.member("prefill").environ()
    assert_decode_takes_over(fleet, tiny_llama[1], psutil.Process.kill)

    with Replacement(fleet, "prefill", env | {"KVFERRY_KV_CACHE_SIZE": "512KiB"}):
        assert_handover_works(fleet, tiny_llama[1], "after")
        # This prefill worker has room for about 1,000 tokens, so a longer prompt is left to decode.
        assert_greedy(tiny_llama[1], fleet.complete(prompt_of(2000, "too long"), 4))
        assert fleet.work()["decode"]["prompt_tokens_computed"] == 2000


def test_decode_finishes_a_prompt_whose_prefill_freezes_and_uses_it_again_once_it_thaws(fleet, tiny_llama):
    assert_decode_takes_over(fleet, tiny_llama[1], psutil.Process.suspend)

    fleet.member("prefill").resume()
    eventually(lambda: worker(fleet, "prefill"))
    assert_handover_works(fleet, tiny_llama[1], "after")
    assert_greedy(tiny_llama[1], fleet.complete(prompt_of(LONG), 8))  # no late bytes spoiled the pages that it cached


def test_a_prefill_worker_with_other_weights_of_the_same_shape_shares_no_page(fleet, tiny_llama, tmp_path):
    save_tiny_model(tmp_path, seed=1)
    prefill = fleet.member("prefill")
    env = prefill.environ() | {"KVFERRY_MODEL": str(tmp_path)}
    prefill.kill()

    with Replacement(fleet, "prefill", env):
        assert_greedy(tiny_llama[1], fleet.complete(prompt_of(200), 8))
        assert fleet.work()["decode"]["kv_bytes_received"] == 0
