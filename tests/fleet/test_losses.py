"""No answer depends on a prefill worker, on a transfer or on Redis."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from benchmarks.servers import KVFERRY, Server
from tests.fleet.harness import PAGE, Fleet, assert_greedy, eventually, prompt_of
from tests.tiny_models import save_tiny_model

LONG = 4000


@pytest.fixture
def fleet(tiny_llama):
    flags = "--dtype float32 --disaggregate always --max-num-batched-tokens 16 --kv-cache-size 16MiB"
    with Fleet(tiny_llama[0], *flags.split()) as fleet:
        yield fleet


def worker(fleet, role):
    return next((worker for worker in fleet.workers() if worker["role"] == role), None)


def freeze_mid_transfer(fleet, prefill):
    """Let prefill run in short bursts, and leave it frozen once decode has reported some of a prompt's pages."""
    while True:
        prefill.suspend()
        time.sleep(0.1)
        if worker(fleet, "decode")["kv_bytes_received"]:
            return
        prefill.resume()
        time.sleep(0.004)


def assert_handover_works(fleet, reference, seed):
    fleet.work()
    assert_greedy(reference, fleet.complete(prompt_of(10 * PAGE + 1, seed), 4))
    assert fleet.work()["decode"]["prompt_tokens_computed"] == 1


class Replacement(Server):
    """A prefill worker started by hand in the place of a dead one."""

    def __init__(self, fleet, env):
        super().__init__([*KVFERRY, "prefill"], 0, env)
        self._fleet = fleet

    def _is_ready(self):
        return worker(self._fleet, "prefill") is not None


def test_decode_finishes_a_prompt_whose_prefill_is_killed_and_uses_the_next_on_that_port(fleet, tiny_llama):
    prefill = fleet.member("prefill")
    env = prefill.environ()
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(fleet.complete, prompt_of(LONG), 8)
        freeze_mid_transfer(fleet, prefill)
        prefill.kill()
    assert_greedy(tiny_llama[1], answer.result())
    assert PAGE < fleet.work()["decode"]["prompt_tokens_computed"] < LONG
    assert fleet.get("/health")[0] == 200

    with Replacement(fleet, env):
        assert_handover_works(fleet, tiny_llama[1], "after")


def test_decode_finishes_a_prompt_whose_prefill_freezes_and_uses_it_again_once_it_thaws(fleet, tiny_llama):
    prefill = fleet.member("prefill")
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(fleet.complete, prompt_of(LONG), 8)
        freeze_mid_transfer(fleet, prefill)
    assert_greedy(tiny_llama[1], answer.result())
    assert fleet.get("/health")[0] == 200
    assert_greedy(tiny_llama[1], fleet.complete(prompt_of(100, "meanwhile"), 4))

    prefill.resume()
    eventually(lambda: worker(fleet, "prefill"))
    assert PAGE < fleet.work()["decode"]["prompt_tokens_computed"] - 100 < LONG
    assert_greedy(tiny_llama[1], fleet.complete(prompt_of(LONG), 8))  # the thawed worker wrote over none of its pages
    eventually(
        lambda: fleet.complete(prompt_of(100, time.monotonic()), 1) and fleet.work()["decode"]["kv_bytes_received"]
    )
    assert_handover_works(fleet, tiny_llama[1], "after")


def test_a_prefill_worker_with_other_weights_of_the_same_shape_shares_no_page(fleet, tiny_llama, tmp_path):
    save_tiny_model(tmp_path, seed=1)
    prefill = fleet.member("prefill")
    env = prefill.environ() | {"KVFERRY_MODEL": str(tmp_path)}
    prefill.kill()
    eventually(lambda: worker(fleet, "prefill") is None)

    with Replacement(fleet, env):
        assert_greedy(tiny_llama[1], fleet.complete(prompt_of(200), 8))
        assert fleet.work()["decode"]["kv_bytes_received"] == 0
