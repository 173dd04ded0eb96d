"""A tiny DeepSeek V3.2 on two ranks with data-parallel attention, through real gateways.

The oracle is transformers, which a single rank matches exactly in float32.
"""

import math
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from copy import deepcopy

import httpx
import numpy as np
import psutil
import pytest
import torch

from benchmarks.servers import KVFERRY, Server, free_port
from kvferry_engine.data_parallel.plan import Plan, Shape, plan_step
from tests.families import save_family
from tests.fleet.harness import PAGE, Fleet, Gateway, eventually
from tests.gateway.reading import captured, choices
from tests.marks import needs_nixl
from tests.tiny_models import prompt_of, reference_captures, worst_shortfall

pytestmark = needs_nixl

KINDS = ("dsa_topk_indices", "routed_experts")
CAPTURES = {f"return_{kind}": True for kind in KINDS}
DISK_BYTES = 2**26
FLAGS = (
    "--tensor-parallel-size 2 --enable-dp-attention --dtype float32 --disaggregate always --max-num-batched-tokens 64 "
    "--max-model-len 1024 --kv-cache-size 2MiB --host-cache-size 16MiB --enable-return-dsa-topk-indices "
    f"--enable-return-routed-experts --disk-cache-size {DISK_BYTES}"
)


class InTurn(Gateway):
    """Sends requests to its `entries` in turn, so that a test knows which ranks are at work."""

    def __init__(self, fleet, ports, entries):
        port, self._entries = free_port(), entries
        workers = " ".join(f"127.0.0.1:{port}" for port in ports)
        env = fleet.member("gateway").environ() | {"KVFERRY_WORKERS": workers, "KVFERRY_ROUTING_POLICY": "round-robin"}
        Server.__init__(self, [*KVFERRY, "gateway", "--port", port], port, env)
        self.model = fleet.model

    def _is_ready(self):
        return Server._is_ready(self) and len(self.workers()) == self._entries


@pytest.fixture(scope="module")
def deepseek(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deepseek")
    return folder, save_family(folder, "deepseek_v32", 24, pad_token_id=None)


@pytest.fixture(scope="module")
def model(deepseek):
    return deepseek[1]


@pytest.fixture(scope="module")
def ranked(deepseek, tmp_path_factory):
    """Prefill and decode both have two ranks."""
    with Fleet(deepseek[0], *FLAGS.split(), "--disk-cache-dir", tmp_path_factory.mktemp("disk")) as fleet:
        yield fleet


@pytest.fixture(scope="module")
def decode_only(ranked):
    with InTurn(ranked, [ranks_of(ranked, "decode")[0]["port"]], 2) as gateway:
        yield gateway


@pytest.fixture(scope="module")
def mixed(ranked):
    """Gateways that hand over from these ranks to a tensor-parallel worker, and from a plain worker to these ranks."""
    ports = {"decode": free_port(), "prefill": free_port()}
    with ExitStack() as stack:
        for role, size in (("decode", "2"), ("prefill", "1")):
            changes = {"KVFERRY_ENABLE_DP_ATTENTION": "false", "KVFERRY_TENSOR_PARALLEL_SIZE": size}
            env = ranked.member(role).environ() | changes
            stack.callback(Server([*KVFERRY, role, "--port", ports[role]], ports[role], env).stop)
        pairs = (("decode", "prefill"), ("prefill", "decode"))
        gateways = [InTurn(ranked, [ports[own], ranks_of(ranked, other)[0]["port"]], 3) for own, other in pairs]
        yield [stack.enter_context(gateway) for gateway in gateways]


def ranks_of(gateway, role):
    return sorted((each for each in gateway.workers() if each["role"] == role), key=lambda each: each["rank"])


def counted(gateway, role, counter):
    return np.array([each[counter] for each in ranks_of(gateway, role)])


def ask(gateway, model, prompt, max_tokens=6, **fields):
    """Check the answer, and whatever captures and prompt logprobs come with it."""
    body = {"prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
    response = httpx.post(
        f"{gateway.url}/v1/completions", json=body | fields, timeout=240, trust_env=False, verify=False
    )
    assert response.status_code == 200, response.text
    (choice,) = choices(response)
    answer = choice["token_ids"]
    assert (len(answer), worst_shortfall(model, prompt, answer)) == (max_tokens, 0)
    if fields.keys() & CAPTURES.keys():
        expected = reference_captures(model, prompt + answer[:-1])
        for kind in KINDS:
            ((_, rows),) = captured(response, kind)
            np.testing.assert_array_equal(np.sort(rows), np.sort(expected[kind]))
    if fields.get("echo"):
        with torch.no_grad():
            logprobs = model(torch.tensor([prompt])).logits[0].log_softmax(-1)[range(len(prompt) - 1), prompt[1:]]
        np.testing.assert_allclose(choice["logprobs"]["token_logprobs"][1 : len(prompt)], logprobs, atol=1e-3)
    return response.json()["usage"]["prompt_tokens_details"]["cached_tokens"]


def interrupted(gateway, model, seed, interrupt, length=300):
    """Stream one answer from each of two ranks, and call `interrupt` once both have begun."""
    prompts = [prompt_of(40, f"{seed}/{rank}") for rank in range(2)]
    streams = [gateway.events(prompt, length) for prompt in prompts]
    answers = [next(stream)["token_ids"] for stream in streams]
    interrupt()
    for prompt, answer, stream in zip(prompts, answers, streams, strict=True):
        answer += [token for event in stream for token in event["token_ids"]]
        assert (len(answer), worst_shortfall(model, prompt, answer)) == (length, 0)


def gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_step_is_replayed_only_if_every_rank_can_and_the_last_layer_is_cut_only_if_every_rank_can():
    idle, decoding = Shape(1, 0, True, False, 0), Shape(5, 5, True, False, 90)
    filling, capturing = Shape(64, 0, False, False, 64), Shape(2, 2, True, True, 90)

    def plan(*shapes):
        return plan_step(shapes, lambda rows: 1 << (rows - 1).bit_length())

    assert plan(idle, decoding, capturing) == Plan(True, False, (8, 8, 8), ())
    assert plan(idle, filling) == Plan(False, False, (1, 64), ())
    assert plan(idle, decoding, filling) == Plan(False, False, (1, 5, 64), (1, 5, 1))
    assert plan(capturing, filling) == Plan(False, True, (2, 64), ())


@pytest.mark.parametrize("fields", [{}, CAPTURES, {"echo": True, "logprobs": 1}], ids=["plain", "captures", "scored"])
def test_each_rank_answers_while_the_other_is_idle(decode_only, model, fields):
    before = counted(decode_only, "decode", "generation_tokens")
    for rank in range(2):
        ask(decode_only, model, prompt_of(150, f"alone {rank} {fields}"), **fields)
    eventually(lambda: (counted(decode_only, "decode", "generation_tokens") >= before + 6).all())


@pytest.mark.parametrize("fields", [{}, CAPTURES], ids=["plain", "captures"])
def test_one_rank_only_fills_pages_while_the_other_decodes(decode_only, model, fields):
    prompt = prompt_of(5, f"beside {fields}")
    stream = decode_only.events(prompt, 80)
    answer = next(stream)["token_ids"]
    ask(decode_only, model, prompt_of(400, f"filled {fields}"), 2, **fields)
    answer += [token for event in stream for token in event["token_ids"]]
    assert (len(answer), worst_shortfall(model, prompt, answer)) == (80, 0)


def test_ranks_with_uneven_batches_fill_score_capture_and_decode_in_the_same_steps(decode_only, model):
    kinds = [{}, {}, CAPTURES, {"echo": True, "logprobs": 1}, {}]
    lengths = [1, 300, 17, 130, 64, 3, 200, 65, 40, 250, 16]

    def others():
        # Captures are checked by hooks on the one reference model, so each thread has its own.
        with ThreadPoolExecutor(3) as pool:
            for index, length in enumerate(lengths):
                prompt = prompt_of(length, f"uneven {index}")
                asked.append(pool.submit(ask, decode_only, deepcopy(model), prompt, 2 + 3 * index, **kinds[index % 5]))

    asked = []
    interrupted(decode_only, model, "uneven", others, 150)
    assert [each.result() for each in asked] == [0] * len(lengths)


def test_a_burst_spreads_over_the_ranks_of_both_roles_and_each_prompt_stays_on_its_rank(ranked, model):
    prompts = [prompt_of(6 * PAGE + 1, f"burst {index}") for index in range(8)]
    sent, received = counted(ranked, "prefill", "kv_bytes_sent"), counted(ranked, "decode", "kv_bytes_received")
    with ThreadPoolExecutor(len(prompts)) as pool:
        assert not any(pool.map(lambda prompt: ask(ranked, deepcopy(model), prompt, 20, **CAPTURES), prompts))
    eventually(lambda: (counted(ranked, "prefill", "kv_bytes_sent") > sent).all())
    eventually(lambda: (counted(ranked, "decode", "kv_bytes_received") > received).all())
    assert [ask(ranked, model, prompt) for prompt in prompts] == [6 * PAGE] * len(prompts)
    assert not counted(ranked, "decode", "fetch_failures").any()


def test_pages_and_captures_pass_to_a_tensor_parallel_worker_and_from_a_plain_one(mixed, model):
    for gateway in mixed:

        def fetched(gateway=gateway):
            return sum(each["prompt_tokens_by_source"].get("peer", 0) for each in ranks_of(gateway, "decode"))

        before = fetched()
        for rank in range(2):
            ask(gateway, model, prompt_of(6 * PAGE + 1, f"{gateway.port} {rank}"), **CAPTURES)
        eventually(lambda: fetched() == before + 12 * PAGE)  # noqa: B023


def test_it_holds_nearly_twice_the_tokens_of_tensor_parallelism_in_the_same_memory(decode_only, mixed, model):
    def tokens(entries):
        return sum(each["capacity_bytes"]["device"] // sum(each["page_bytes"]) * PAGE for each in entries)

    def resumed_on_device():
        return sum(each["prompt_tokens_by_source"].get("device", 0) for each in decode_only.workers())

    tensor_parallel = tokens(ranks_of(mixed[0], "decode"))
    assert tokens(decode_only.workers()) == 2 * tensor_parallel
    pages = math.ceil(1.9 * tensor_parallel / PAGE / 10)
    prompts = [prompt_of(pages * PAGE + 1, f"held {index}") for index in range(10)]
    before = resumed_on_device()
    for cached in (0, pages * PAGE):
        assert [ask(decode_only, model, prompt, 1) for prompt in prompts] == [cached] * 10
    eventually(lambda: resumed_on_device() - before == 10 * pages * PAGE)


def test_ranks_that_are_all_idle_take_no_steps(ranked):
    def wakes():
        processes = [process for role in ("prefill", "decode") for process in family(ranked, role)]
        return sum(process.num_ctx_switches().voluntary for process in processes)

    eventually(lambda: not any(each["running"] or each["unsaved_pages"] for each in ranked.workers()))
    began, before = time.monotonic(), wakes()
    time.sleep(0.5)
    assert wakes() - before < 200 * (time.monotonic() - began)  # for timers; each step wakes every rank's event loop


def test_killing_a_rank_mid_stream_loses_no_request_and_leaves_no_process(ranked, decode_only, model):
    prompt = prompt_of(10 * PAGE + 1, "saved")
    for _ in range(2):
        ask(decode_only, model, prompt)
    old, processes = ranks_of(ranked, "decode"), family(ranked, "decode")
    (victim,) = (each for each in processes if old[1]["port"] in {c.laddr.port for c in each.net_connections()})
    interrupted(decode_only, model, "killed", victim.kill)
    eventually(lambda: all(map(gone, processes)))

    new = ranks_of(decode_only, "decode")
    assert [(each["rank"], each["ranks"]) for each in new] == [(0, 2), (1, 2)]
    assert not {each["id"] for each in new} & {each["id"] for each in old}
    eventually(lambda: counted(decode_only, "decode", "generation_tokens").all())
    assert [each["capacity_bytes"]["disk"] for each in new] == [DISK_BYTES // 2] * 2
    assert [ask(decode_only, model, prompt) for _ in range(2)] == [10 * PAGE] * 2  # each from its own disk


def test_after_sigterm_a_rank_that_has_drained_steps_on_until_the_other_has_too(ranked, decode_only, model):
    processes, prompt, answer = family(ranked, "decode"), prompt_of(40, "drained"), []
    for event in decode_only.events(prompt, 200):
        if not answer:
            ranked.process.terminate()
        answer += event["token_ids"]
    assert (len(answer), worst_shortfall(model, prompt, answer)) == (200, 0)
    assert ranked.process.wait() == 0
    assert all(map(gone, processes))
    assert ranked.log().count("has drained") >= 4
    assert ranked.log().count("Restarting") <= 1


def family(fleet, role):
    first = fleet.member(role)
    return [first, *first.children(recursive=True)]
