"""Workers publish their pages to the launcher's Redis, and gateways route by what they read there."""

import json
from itertools import count
from urllib.parse import urlsplit

import pytest
import redis

from tests.fleet.harness import PAGE, Fleet, Gateway, assert_greedy, eventually, needs_redis, prompt_of

pytestmark = needs_redis
SEEDS = count(1000)


@pytest.fixture(scope="module")
def fleet(tiny_llama):
    with Fleet(tiny_llama[0], "--dtype", "float32", "--prefill", 0, "--decode", 2, "--kv-cache-size", "4MiB") as fleet:
        yield fleet


def one_prompt_on_each_worker(fleet):
    """A hash decides where a new prompt goes, so this sends some until both workers have had one. By worker id."""
    prompts = {}
    while len(prompts) < 2:
        before = {worker["id"]: worker["prompt_tokens_computed"] for worker in fleet.workers()}
        prompt = prompt_of(10 * PAGE + 1, next(SEEDS))
        fleet.complete(prompt, 1)
        fleet.work()
        prompts |= {w["id"]: prompt for w in fleet.workers() if w["prompt_tokens_computed"] > before[w["id"]]}
    return prompts


def test_a_new_gateway_sends_each_prompt_to_the_worker_that_redis_names(fleet):
    prompts = list(one_prompt_on_each_worker(fleet).values())
    pages = {w["id"]: w["prompt_tokens_computed"] // (10 * PAGE + 1) * 10 for w in fleet.workers()}

    with Gateway(fleet, [worker["port"] for worker in fleet.workers()]) as second:
        eventually(lambda: {worker["id"]: worker["published_pages"] for worker in second.workers()} == pages)
        for index in (0, 0, 1, 1):  # an order in which taking turns would miss
            assert second.complete(prompts[index], 1).cached_tokens == 10 * PAGE


def test_a_constrained_answer_whose_worker_is_killed_is_the_same_document_as_undisturbed(fleet):
    victim = fleet.workers()[0]
    process, prompt = fleet.member("decode", victim["port"]), one_prompt_on_each_worker(fleet)[victim["id"]]
    schema = {"type": "array", "items": {"enum": ["north", "south", "east", "west"]}, "minItems": 100, "maxItems": 100}
    request = {"model": fleet.model, "prompt": prompt, "max_tokens": 3800, "seed": 5, "frequency_penalty": 0.5}
    request["extra_body"] = {"guided_json": schema}

    pieces = []
    with fleet.client.completions.with_streaming_response.create(**request, stream=True) as response:
        for line in response.iter_lines():
            if line.startswith("data: {"):
                pieces.append(json.loads(line.removeprefix("data: "))["choices"][0]["text"])
                if len(pieces) == 3:
                    process.kill()
    fleet.received(1)
    taken_over = fleet.work()["decode"]["generation_tokens"]
    undisturbed = fleet.client.completions.create(**request)
    fleet.successor(victim)

    assert "".join(pieces) == undisturbed.choices[0].text
    assert len(json.loads("".join(pieces))) == 100
    assert 0 < taken_over < undisturbed.usage.completion_tokens


def test_a_worker_that_drains_is_restarted_on_its_port_and_not_credited_with_its_old_pages(fleet, tiny_llama):
    fleet.work()
    prompts = one_prompt_on_each_worker(fleet)
    eventually(lambda: all(worker["published_pages"] for worker in fleet.workers()))
    old = fleet.workers()[0]
    fleet.member("decode", old["port"]).terminate()

    assert fleet.successor(old)["published_pages"] == 0
    answers = [fleet.complete(prompt, 4) for prompt in prompts.values()]
    fleet.work()
    assert sorted(answer.cached_tokens for answer in answers) == [0, 10 * PAGE]
    for answer in answers:
        assert_greedy(tiny_llama[1], answer)


def test_the_private_redis_needs_its_password_and_is_restarted_and_refilled_with_no_answer_lost(fleet, tiny_llama):
    url = fleet.member("gateway").environ()["KVFERRY_REDIS_URL"]
    with redis.Redis(unix_socket_path=urlsplit(url).path) as stranger, pytest.raises(redis.AuthenticationError):
        stranger.ping()
    with redis.Redis.from_url(url) as client:
        pid = client.info("server")["process_id"]
    next(process for process in fleet.processes() if process.pid == pid).kill()

    eventually(lambda: "redis stopped" in fleet.log())
    cold, warm = (fleet.complete(prompt_of(10 * PAGE + 1), 4) for _ in range(2))
    assert_greedy(tiny_llama[1], warm)
    assert (cold.cached_tokens, warm.cached_tokens) == (0, 10 * PAGE)

    eventually(lambda: "redis is back" in fleet.log())
    with redis.Redis.from_url(url) as client:
        eventually(lambda: all(client.keys(f"*{worker['id']}*") for worker in fleet.workers()))
