"""Requests at the edges, through a real gateway, prefill worker and decode worker."""

import http.client
import json
import random
import re
import subprocess
import sys
import time

import openai
import pytest

from tests.fleet.both_ways import complete
from tests.fleet.harness import MAX_MODEL_LEN, PAGE, assert_greedy, eventually, prompt_of
from tests.marks import needs_nixl

pytestmark = needs_nixl


def test_cached_tokens_are_zero_for_a_handover_and_then_the_real_hit(fleet):
    prompt = prompt_of(20 * PAGE + 5)
    assert fleet.complete(prompt, 2).cached_tokens == 0
    assert fleet.work()["decode"]["kv_bytes_received"] > 0
    assert fleet.complete(prompt, 2).cached_tokens == 20 * PAGE


def test_one_token_asked_for_is_one_token_given(fleet, reference):
    answer = fleet.complete(prompt_of(100), 1)
    assert_greedy(reference, answer)
    assert answer.finish_reason == "length"
    assert fleet.work()["decode"]["kv_bytes_received"] > 0


@pytest.mark.parametrize("length", [1, PAGE - 1, PAGE, PAGE + 1, 4 * PAGE - 1, 4 * PAGE, 4 * PAGE + 1])
def test_a_prompt_at_a_page_boundary_gives_the_same_tokens_cold_and_warm(fleet, reference, length):
    cold, warm = (fleet.complete(prompt_of(length), PAGE + 2) for _ in range(2))
    assert len(cold.prompt_ids) == length
    assert_greedy(reference, cold)
    assert warm.token_ids == cold.token_ids
    assert (cold.cached_tokens, warm.cached_tokens) == (0, (length - 1) // PAGE * PAGE)


def test_only_the_pages_that_decode_lacks_cross(fleet, reference):
    shared = prompt_of(8 * PAGE)
    fleet.complete(shared + " and", 1)
    eight_pages = fleet.work()["decode"]["kv_bytes_received"]
    answer = fleet.complete(shared + prompt_of(2 * PAGE + 1, seed="more"), 4)
    work = fleet.work()

    assert_greedy(reference, answer)
    assert answer.cached_tokens == 8 * PAGE
    assert work["decode"]["kv_bytes_received"] == eight_pages // 4 > 0
    assert work["prefill"]["prompt_tokens_computed"] == 2 * PAGE


def test_a_seed_gives_the_same_sample_through_prefill_and_from_the_cache(fleet):
    def sample(seed):
        reply = fleet.client.completions.create(model=fleet.model, prompt=prompt_of(70), max_tokens=12, seed=seed)
        return reply.choices[0].text

    assert sample(1) == sample(1) != sample(2)


def test_a_stop_string_ends_the_text_and_the_work(fleet):
    prompt = prompt_of(40)
    text = fleet.complete(prompt, 20).text
    stop = text[len(text) // 2 :][:12]
    fleet.work()
    (choice,) = complete(fleet, prompt, max_tokens=3900, stop=stop).choices

    assert (choice.text, choice.finish_reason) == (text[: text.index(stop)], "stop")
    assert fleet.work()["decode"]["generation_tokens"] < 3900


def test_a_prompt_that_can_never_fit_is_refused_and_the_next_is_served(fleet, reference):
    with pytest.raises(openai.BadRequestError, match=r"4,?000"):
        fleet.complete(prompt_of(MAX_MODEL_LEN + 1), 1)
    assert_greedy(reference, fleet.complete(prompt_of(20), 4))


def test_the_request_id_is_in_the_log_of_every_process_and_the_prompt_in_none(fleet):
    prompt = prompt_of(100)
    reply = fleet.client.completions.with_raw_response.create(model=fleet.model, prompt=prompt, max_tokens=2)
    line = re.compile(rf"(gateway|prefill|decode) +request {re.escape(reply.headers['x-request-id'])}")
    eventually(lambda: set(line.findall(fleet.log())) == {"gateway", "prefill", "decode"})
    assert prompt[:30] not in fleet.log()


def test_the_transport_in_use_is_logged_and_shown(fleet):
    fleet.complete(prompt_of(100), 1)
    fleet.work()
    workers = {worker["role"]: worker for worker in fleet.workers()}
    assert workers["prefill"]["transport"] and workers["decode"]["transport"]
    assert workers["decode"]["transports_used"]
    assert all(f"reads pages over {name}" in fleet.log() for name in workers["decode"]["transports_used"])


def test_the_benchmark_client_times_any_endpoint(fleet, pytestconfig):
    command = [sys.executable, "-m", "benchmarks.endpoints", fleet.url, f"{fleet.url}/v1", "--rounds", "1"]
    # The same server twice gets each prompt twice, which is fair for streams and must be caught for cold prefill.
    streams, prefill = (
        subprocess.run([*command, "--workload", name], cwd=pytestconfig.rootpath, capture_output=True, text=True)
        for name in ("16-streams", "prefill")
    )
    assert re.search(r"^\| 16 streams, tokens/s \| [\d,.]+ .*, [\d.]+x +\| [\d,.]+ ", streams.stdout, re.MULTILINE)
    assert "tokens of a new prompt were cached" in prefill.stderr
    assert fleet.work()["decode"]["generation_tokens"] == 2 * 2 * 16 * 64 + 2


def open_stream(fleet, prompt, max_tokens):
    connection = http.client.HTTPConnection("127.0.0.1", fleet.port)
    body = {"model": fleet.model, "prompt": prompt, "max_tokens": max_tokens, "ignore_eos": True, "stream": True}
    connection.request("POST", "/v1/completions", json.dumps(body), {"Content-Type": "application/json"})
    return connection


def test_fifty_clients_that_hang_up_in_the_queue_stop_the_work(fleet, reference):
    # The cache admits ten of these at a time.
    connections = [open_stream(fleet, prompt_of(3000, seed), 900) for seed in range(90)]
    try:
        eventually(lambda: any(worker["waiting"] >= 50 for worker in fleet.workers() if worker["role"] == "decode"))
    finally:
        for connection in connections:
            connection.close()

    assert_greedy(reference, fleet.complete(prompt_of(50), 4))
    work = fleet.work()
    assert work["decode"]["generation_tokens"] < 45 * 900
    assert work["decode"]["prompt_tokens_computed"] < 45 * 3000


def test_fifty_hang_ups_among_chunks_and_fifty_in_a_transfer_stop_the_work_and_leave_the_cache_sound(fleet, reference):
    """The counters tell afterwards where each hang-up fell, and the next one is aimed by that."""
    rng, delay, prompts = random.Random(0), 0.02, []
    pages, page_bytes = 3000 // PAGE, sum(fleet.workers()[0]["page_bytes"])
    mid_chunk = mid_transfer = 0
    while min(mid_chunk, mid_transfer) < 50:
        assert len(prompts) < 1000
        prompts.append([rng.randrange(10, 40000) for _ in range(3000)])
        connection = open_stream(fleet, prompts[-1], 900)
        time.sleep(delay * rng.uniform(0.5, 1.5))
        connection.close()
        fleet.complete([10], 1)  # so that the next idle status is from after the hang-up
        work = fleet.work()
        computed, received = work["prefill"]["prompt_tokens_computed"], work["decode"]["kv_bytes_received"]
        mid_chunk += 0 < computed < pages * PAGE
        mid_transfer += 0 < received < pages * page_bytes
        delay *= 0.95 if received else 1.3

    for prompt in prompts[-3:]:  # these resume from whatever the abandoned requests left
        assert_greedy(reference, fleet.complete(prompt, 4))


def test_hanging_up_mid_answer_stops_the_work(fleet, reference):
    for seed in range(50):
        connection = open_stream(fleet, prompt_of(40, seed), 3900)
        with connection.getresponse() as response:
            assert response.readline().startswith(b"data:")
        connection.close()

    assert_greedy(reference, fleet.complete(prompt_of(50), 4))
    assert fleet.work()["decode"]["generation_tokens"] < 50 * 3900 / 2
