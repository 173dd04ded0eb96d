"""The chaos run in short, and the checks that it rests on. They share one fleet, and the last ends a worker."""

import copy
import shutil
import signal
from contextlib import ExitStack

import pytest
import pytest_asyncio

from tests.chaos import network
from tests.chaos.cluster import WORKER_PORT, cluster_of
from tests.chaos.judge import TOKEN_TIE, compare, parting, token_scores
from tests.chaos.pauses import ALLOWED_PAGES, SAMPLING, interrupt, stream
from tests.chaos.trial import trial
from tests.chaos.workload import FLAGS, VOCABULARY, Client, save_model
from tests.marks import needs_nixl
from tests.tiny_models import prompt_of, worst_shortfall

pytestmark = [needs_nixl, pytest.mark.asyncio(loop_scope="module")]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chaos-model")
    return folder, save_model(folder)


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def cluster(saved, tmp_path_factory):
    if not network.available():
        pytest.skip(network.NEEDS)
    if not (shutil.which("redis-server") or shutil.which("valkey-server")):
        pytest.skip("Redis is not installed")
    async with cluster_of(saved[0], tmp_path_factory.mktemp("chaos"), *FLAGS, prefills=1, decodes=3) as cluster:
        yield cluster


async def test_room_is_quarantined_while_a_read_hangs_and_comes_back_with_the_network(cluster, saved):
    body = {"prompt": prompt_of(100), "max_tokens": 4, "temperature": 0, "return_token_ids": True}
    with ExitStack() as stalls:
        for host in set(cluster.workers) - {"prefill0"}:
            stalls.enter_context(cluster.network.cut(host, "prefill0", but_port=WORKER_PORT))
        [answer] = await Client(cluster.http, "stalled", [body]).finish()
        assert worst_shortfall(saved[1], body["prompt"], answer.choices[0]["token_ids"]) < TOKEN_TIE
        async for _ in cluster.waiting("decode to report the read"):
            decode = (await cluster.fleet())[cluster.routes()["stalled-0"]["decode"]]
            if decode["fetch_failures"] and not decode["running"]:
                break
        # This is their first contact. If connecting blocked NIXL's thread, the read would not even have started.
        assert decode["fetch_failures_by_reason"] == {"timeout": 1}
        assert decode["pinned_pages"] > 0
    await cluster.settled()


async def test_no_answer_changes_under_faults(cluster, saved):
    report = await trial(cluster, saved[1], seed=0, requests=70, faults=7, gap_seconds=0.5)
    assert not report.problems


async def test_the_judge_scores_tokens_as_workers_do_and_excuses_no_other_difference(cluster, saved):
    model = saved[1]
    body = {"prompt": prompt_of(80), "max_tokens": 12, "ignore_eos": True, "n": 2, "seed": 5, "temperature": 0.7}
    body |= {"frequency_penalty": 0.5, "return_token_ids": True}
    body |= {"return_routed_experts": True, "return_dsa_topk_indices": True}
    [answer] = await Client(cluster.http, "judged", [body]).finish()
    for index, choice in enumerate(answer.choices):
        tokens = choice["token_ids"]
        assert [token_scores(model, body, index, tokens[:at]).argmax() for at in range(12)] == tokens
    assert not compare(model, body, answer, answer)

    swapped, cut_short, rerouted, miscounted = (copy.deepcopy(answer) for _ in range(4))
    swapped.choices[1]["token_ids"][6] = (tokens[6] + 1) % VOCABULARY
    cut_short.choices[0]["token_ids"].pop()
    rerouted.rows["routed_experts"][0][70, -1, 0] += 1
    miscounted.usage["completion_tokens"] += 1
    wrong = {"parts at token 6": swapped, "token_ids": cut_short, r"rows \[70\]": rerouted, "usage": miscounted}
    for complaint, other in wrong.items():
        with pytest.raises(AssertionError, match=complaint):
            compare(model, body, answer, other)


async def test_a_drained_worker_hands_on_its_stream_with_all_but_two_pages(cluster, saved):
    prompt = prompt_of(200)
    undisturbed = [token async for token, _ in stream(cluster, "undisturbed", prompt, 1800)]
    pause = await interrupt(cluster, signal.SIGTERM, prompt, 1800, after=40)
    assert pause.continuations == 1
    assert pause.recomputed_tokens <= ALLOWED_PAGES * 16
    parting(saved[1], {"prompt": prompt} | SAMPLING, 0, undisturbed, pause.tokens)
