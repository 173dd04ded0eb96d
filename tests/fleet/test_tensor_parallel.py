"""Workers of two ranks answer as those of one, share their pages, and end as a whole.

Starting ranks takes seconds, so two families stand for all. With EVERY_FAMILY=1 in the environment, all are served.
"""

import base64
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import numpy as np
import psutil
import pytest
import torch

from tests.families import EVERY_FAMILY, save_family
from tests.fleet.harness import PAGE, Fleet, assert_greedy, eventually, prompt_of
from tests.marks import needs_nixl
from tests.tiny_models import reference_captures, save_tiny_model

pytestmark = needs_nixl

FLAGS = "--dtype float32 --device cpu --max-num-batched-tokens 64 --max-model-len 1600 --host-cache-size 32MiB"
# Its groups have two KV heads and one, so one group is divided and the other is held by both ranks.
UNEVEN = "gemma4-experts"
FAMILIES = ["llama", *EVERY_FAMILY] if os.environ.get("EVERY_FAMILY") else []


@contextmanager
def serving(folder, family, *flags):
    model = save_tiny_model(folder) if family == "llama" else save_family(folder, family, 40)
    captures = [f"--enable-return-{kind.replace('_', '-')}" for kind in reference_captures(model, [3, 4])]
    with Fleet(folder, *FLAGS.split(), *captures, *flags) as fleet:
        yield fleet, model


def sizes(prefill, decode):
    return "--disaggregate", "always", "--prefill-tensor-parallel-size", prefill, "--tensor-parallel-size", decode


def assert_handover_matches(fleet, model):
    """Decode computes one token of each prompt, so every other page is as the prefill worker wrote it."""
    fleet.work()
    prompts = [prompt_of(pages * PAGE + 1, pages) for pages in (2, 5, 11)]
    with ThreadPoolExecutor() as pool:
        for answer in pool.map(lambda prompt: fleet.complete(prompt, 20), prompts):
            assert_greedy(model, answer)
    assert fleet.work()["decode"]["prompt_tokens_computed"] == len(prompts)

    kinds = list(reference_captures(model, [3, 4]))
    extra = {"return_token_ids": True, "ignore_eos": True} | {f"return_{kind}": True for kind in kinds}
    request = {"model": fleet.model, "max_tokens": 8, "temperature": 0, "extra_body": extra}
    choice = fleet.client.completions.create(prompt=prompt_of(70, "captures"), **request).choices[0]
    fleet.received(8)
    for kind, expected in reference_captures(model, choice.prompt_token_ids + choice.token_ids[:-1]).items():
        field = getattr(choice, kind)
        found = np.frombuffer(base64.b64decode(field["data"]), "<i4").reshape(field["shape"])
        np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize(
    ("family", "prefill", "decode"),
    [(family, *both) for family in FAMILIES for both in ((2, 1), (1, 2))] or [("gpt-oss", 2, 1)],
)
def test_workers_of_different_sizes_hand_pages_over_and_match_the_reference(family, prefill, decode, tmp_path):
    with serving(tmp_path, family, *sizes(prefill, decode), "--kv-cache-size", "16MiB") as (fleet, model):
        assert_handover_matches(fleet, model)
        processes = fleet.processes()
    assert_gone(processes)


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """One prefill rank and two decode ranks, whose cache has room for little more than one long request."""
    folder = tmp_path_factory.mktemp("wide")
    flags = *sizes(1, 2), "--kv-cache-size", "1536KiB", "--disk-cache-dir", folder / "disk"
    with serving(folder, UNEVEN, *flags) as both:
        yield both
    shutil.rmtree(folder / "disk")


def decode_worker(fleet):
    return next(worker for worker in fleet.workers() if worker["role"] == "decode")


def ranks_of(fleet):
    leader = fleet.member("decode")
    return [leader, *(child for child in leader.children() if "kvferry_engine.ranks" in child.cmdline())]


def assert_gone(processes):
    def lives(process):
        with suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    eventually(lambda: not any(map(lives, processes)))


def test_two_ranks_read_the_pages_of_one_in_groups_with_unequal_heads(wide):
    assert_handover_matches(*wide)


def test_pages_that_two_ranks_evict_come_back_whole(wide):
    fleet, model = wide
    prompts = [prompt_of(40 * PAGE + 1, seed) for seed in range(5)]
    before = decode_worker(fleet)["prompt_tokens_by_source"].get("host", 0)
    for _ in range(2):
        with ThreadPoolExecutor(2) as pool:
            for answer in pool.map(lambda prompt: fleet.complete(prompt, 20), prompts):
                assert_greedy(model, answer)
    fleet.work()
    assert decode_worker(fleet)["prompt_tokens_by_source"]["host"] > before


def test_two_ranks_score_a_prompt_as_the_reference_does(wide):
    fleet, model = wide
    request = {"model": fleet.model, "prompt": prompt_of(150), "max_tokens": 1, "echo": True, "logprobs": 0}
    with fleet.client.completions.with_streaming_response.create(
        **request, extra_body={"return_token_ids": True}
    ) as reply:
        choice = reply.json()["choices"][0]
    fleet.received(1)
    tokens = torch.tensor(choice["prompt_token_ids"])
    with torch.no_grad():
        expected = model(tokens[None]).logits[0, :-1].log_softmax(-1).gather(1, tokens[1:, None])[:, 0]
    np.testing.assert_allclose(choice["logprobs"]["token_logprobs"][1:150], expected, atol=1e-3)


def test_ranks_listen_on_loopback_alone_and_keep_the_secret_off_their_command_lines(wide):
    leader, follower = ranks_of(wide[0])
    assert leader.environ()["KVFERRY_FLEET_SECRET"] not in " ".join(follower.cmdline())
    assert {connection.laddr.ip for connection in follower.net_connections()} == {"127.0.0.1"}


FAULTS = [
    (1, psutil.Process.kill, "rank 1 was killed"),
    (1, psutil.Process.suspend, "rank 1 is stopped"),
    (0, psutil.Process.kill, "it was killed"),
    (0, psutil.Process.suspend, "rank 0 is stopped"),
]


@pytest.mark.parametrize(("rank", "fault", "news"), FAULTS if FAMILIES else FAULTS[:1])  # each costs a restart
def test_streams_outlive_a_rank_and_none_of_its_workers_processes_do(wide, rank, fault, news):
    fleet, _ = wide
    old, ranks, logged = decode_worker(fleet), ranks_of(fleet), len(fleet.log())
    prompt, tokens = prompt_of(50), []
    varied = {"frequency_penalty": 2}  # drafts could end an answer that loops before the fault
    for event in fleet.events(prompt, 200, **varied):
        if not tokens:
            fault(ranks[rank])
        tokens += event["token_ids"]

    assert fleet.successor(old)["generation_tokens"] < 200
    assert tokens == fleet.complete(prompt, 200, **varied).token_ids
    assert news in fleet.log()[logged:]
    assert len(ranks) == 2
    assert_gone(ranks)
