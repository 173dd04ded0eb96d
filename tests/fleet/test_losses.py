"""No answer depends on a prefill worker or on a transfer, and the launcher replaces the workers that die."""

import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import psutil
import pytest

from benchmarks.servers import KVFERRY, Server, free_port
from tests.fleet.harness import PAGE, Gateway, assert_greedy, eventually, prompt_of
from tests.marks import needs_nixl
from tests.tiny_models import save_tiny_model

pytestmark = needs_nixl

LONG = 3900


def worker(fleet, role):
    return next((worker for worker in fleet.workers() if worker["role"] == role), None)


def assert_handover_works(fleet, reference, seed):
    fleet.work()
    assert_greedy(reference, fleet.complete(prompt_of(10 * PAGE + 1, seed), 4))
    assert fleet.work()["decode"]["prompt_tokens_computed"] == 1


def assert_decode_takes_over(fleet, reference, fault):
    """Let prefill run in short bursts, and call `fault` on it once decode has some of a long prompt's pages."""
    assert_handover_works(fleet, reference, "before")
    prefill, decode = fleet.member("prefill"), worker(fleet, "decode")
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(fleet.complete, prompt_of(LONG), 8)
        while not answer.done() and worker(fleet, "decode")["kv_bytes_received"] == decode["kv_bytes_received"]:
            prefill.resume()
            time.sleep(0.004)
            prefill.suspend()
            time.sleep(0.2)
        fault(prefill)
        while not answer.done():
            assert fleet.get("/health")[0] == 200
            time.sleep(0.1)
    assert_greedy(reference, answer.result())
    assert worker(fleet, "decode")["id"] == decode["id"]


def test_decode_finishes_a_prompt_whose_prefill_freezes_and_uses_it_again_once_it_thaws(fleet, reference):
    try:
        assert_decode_takes_over(fleet, reference, psutil.Process.suspend)
        eventually(lambda: worker(fleet, "prefill") is None)
        assert PAGE < fleet.work()["decode"]["prompt_tokens_computed"] < LONG
    finally:
        fleet.member("prefill").resume()

    eventually(lambda: worker(fleet, "prefill"))
    assert_handover_works(fleet, reference, "after")
    assert_greedy(reference, fleet.complete(prompt_of(LONG), 8))  # no late bytes spoiled the pages that it cached


def test_a_prefill_killed_mid_transfer_is_restarted_on_its_port_and_its_old_agent_is_removed(fleet, reference):
    old = worker(fleet, "prefill")
    assert_decode_takes_over(fleet, reference, psutil.Process.kill)
    new = fleet.successor(old)
    assert PAGE < fleet.work()["decode"]["prompt_tokens_computed"] < LONG

    assert_handover_works(fleet, reference, "after")
    eventually(lambda: worker(fleet, "decode")["peers"] == [new["id"]])


def test_a_stream_outlives_the_only_decode_worker_whose_successor_shakes_hands_anew(fleet, reference):
    old, prefill = worker(fleet, "decode"), worker(fleet, "prefill")
    victim, prompt, tokens = fleet.member("decode"), prompt_of(100), []
    for event in fleet.events(prompt, 1500):
        if not tokens:
            victim.kill()
        tokens += event["token_ids"]
    fleet.received(1)

    assert 0 < fleet.work()["decode"]["generation_tokens"] < 1500
    assert tokens == fleet.complete(prompt, 1500).token_ids
    assert_handover_works(fleet, reference, "after")
    assert fleet.successor(old)["peers"] == [prefill["id"]]
    assert "decode stopped: it was killed" in fleet.log()


@pytest.fixture(scope="module")
def odd(running, model_folder, tmp_path_factory):
    """A second gateway to the fleet's decode worker, with two prefill workers of its own.

    The first has room for about 1,000 tokens, and only TCP. The second has other weights of the same shape.
    """
    weights, other = tmp_path_factory.mktemp("weights"), tmp_path_factory.mktemp("other")
    save_tiny_model(weights, seed=1)
    shutil.copytree(model_folder, other, dirs_exist_ok=True)
    shutil.copy(weights / "model.safetensors", other)
    small = {"KVFERRY_KV_CACHE_SIZE": "512KiB", "KVFERRY_MAX_MODEL_LEN": "", "UCX_TLS": "tcp"}
    ports = [free_port(), free_port()]
    with ExitStack() as stack:
        for port, changes in zip(ports, (small, {"KVFERRY_MODEL": str(other)}), strict=True):
            env = running.member("prefill").environ() | changes
            stack.callback(Server([*KVFERRY, "prefill", "--port", port], port, env).stop)
        gateway = stack.enter_context(Gateway(running, [*ports, worker(running, "decode")["port"]]))
        by_port = {worker["port"]: worker["id"] for worker in gateway.workers()}
        gateway.work()
        yield gateway, *(by_port[port] for port in ports)


def test_a_prompt_too_large_for_prefills_pool_is_computed_by_decode(odd, reference):
    gateway, _, _ = odd
    gateway.work()
    assert_greedy(reference, gateway.complete(prompt_of(2000), 4))
    work = gateway.work()
    assert (work["decode"]["prompt_tokens_computed"], work["decode"]["kv_bytes_received"]) == (2000, 0)


def test_a_prefill_worker_with_other_weights_of_the_same_shape_shares_no_page(odd, reference):
    gateway, _, other = odd
    for length in (100, 200, 1500):  # the last fits no other prefill worker
        assert_greedy(reference, gateway.complete(prompt_of(length, length), 8))
    gateway.work()
    (stranger,) = (worker for worker in gateway.workers() if worker["id"] == other)
    assert stranger["page_bytes"] == worker(gateway, "decode")["page_bytes"]
    assert stranger["kv_bytes_sent"] == stranger["prompt_tokens_computed"] == 0


def test_a_fall_back_to_tcp_is_logged_and_shown(odd, fleet, reference):
    assert_handover_works(odd[0], reference, "over tcp")
    eventually(lambda: "tcp/lo" in worker(fleet, "decode")["transports_used"])
    assert "reads pages over tcp/lo" in fleet.log()
