"""Workers publish their pages to the launcher's Redis, and gateways route by what they read there."""

import json
from itertools import count
from urllib.parse import urlsplit

import openai
import pytest
import redis

from benchmarks.servers import KVFERRY, Server, free_port
from tests.fleet.harness import PAGE, Fleet, Replacement, assert_greedy, eventually, needs_redis, prompt_of

pytestmark = needs_redis
SEEDS = count(1000)


@pytest.fixture(scope="module")
def fleet(tiny_llama):
    with Fleet(tiny_llama[0], "--dtype", "float32", "--prefill", 0, "--decode", 2, "--kv-cache-size", "4MiB") as fleet:
        yield fleet


def one_prompt_on_each_worker(fleet):
    """A hash decides where a new prompt goes, so this sends some until both workers have had one."""
    prompts = {}
    while len(prompts) < 2:
        before = {worker["id"]: worker["prompt_tokens_computed"] for worker in fleet.workers()}
        prompt = prompt_of(10 * PAGE + 1, next(SEEDS))
        fleet.complete(prompt, 1)
        fleet.work()
        prompts |= {w["id"]: prompt for w in fleet.workers() if w["prompt_tokens_computed"] > before[w["id"]]}
    return list(prompts.values())


def test_a_new_gateway_sends_each_prompt_to_the_worker_that_redis_names(fleet):
    prompts = one_prompt_on_each_worker(fleet)
    pages = {w["id"]: w["prompt_tokens_computed"] // (10 * PAGE + 1) * 10 for w in fleet.workers()}

    port = free_port()
    with Server([*KVFERRY, "gateway", "--port", port], port, fleet.member("gateway").environ()) as second:
        eventually(
            lambda: {w["id"]: w["published_pages"] for w in json.loads(second.get("/fleet")[1])["workers"]} == pages
        )
        client = openai.OpenAI(base_url=f"{second.url}/v1", api_key="none")
        for index in (0, 0, 1, 1):  # an order in which taking turns would miss
            usage = client.completions.create(model=fleet.model, prompt=prompts[index], max_tokens=1).usage
            assert usage.prompt_tokens_details.cached_tokens == 10 * PAGE


def test_a_worker_restarted_on_its_port_is_not_credited_with_its_old_pages(fleet, tiny_llama):
    prompts = one_prompt_on_each_worker(fleet)
    eventually(lambda: all(worker["published_pages"] for worker in fleet.workers()))
    old_ids = [worker["id"] for worker in fleet.workers()]
    victim = fleet.member("decode")
    env = victim.environ()
    victim.kill()

    with Replacement(fleet, "decode", env) as new:
        assert new.status()["id"] not in old_ids
        assert new.status()["published_pages"] == 0
        answers = [fleet.complete(prompt, 4) for prompt in prompts]
        fleet.work()
    assert sorted(answer.cached_tokens for answer in answers) == [0, 10 * PAGE]
    for answer in answers:
        assert_greedy(tiny_llama[1], answer)


def test_the_private_redis_needs_its_password_and_losing_it_loses_no_answer(fleet, tiny_llama):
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
