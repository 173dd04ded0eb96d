"""Captured indices and experts, against transformers' own indexer and routers, wherever the pages have been."""

import asyncio

import numpy as np
import pytest

from kvferry_engine import engine
from kvferry_engine import request as request_module
from kvferry_engine.captures import keeper, shapes
from kvferry_protocol.messages import Cancel, Rows
from tests.engine.harness import Refused, worker
from tests.families import save_family
from tests.marks import needs_nixl
from tests.tiny_models import prompt_of, reference_captures, worst_shortfall

INDICES, EXPERTS = "dsa_topk_indices", "routed_experts"
BOTH = {INDICES: 0, EXPERTS: 0}
PAGE_BYTES = 3 * 16 * (32 + 16 + 32) * 4
ON = {"enable_return_dsa_topk_indices": True, "enable_return_routed_experts": True, "max_num_batched_tokens": 40}


@pytest.fixture(scope="module")
def v32(tmp_path_factory):
    """A page of its indices takes two blocks."""
    folder = tmp_path_factory.mktemp("v32")
    # All positions would tie for a padding token, whose embedding is zero, and transformers breaks ties anyhow.
    return folder, save_family(folder, "deepseek_v32", 96, vocab_size=512, pad_token_id=None)


def check(model, prompt, answer, captures):
    assert worst_shortfall(model, prompt, answer.tokens) < 1e-4
    expected = reference_captures(model, prompt + answer.tokens[:-1])
    assert answer.rows.keys() == {kind for kind, start in captures.items() if start < len(expected[kind])}
    for kind, pieces in answer.rows.items():
        start = captures[kind]
        for piece in pieces:
            assert piece.start == start
            rows = np.frombuffer(piece.data, "<i4").reshape(-1, *expected[kind].shape[1:])
            np.testing.assert_array_equal(np.sort(rows), np.sort(expected[kind][start : start + len(rows)]))
            start += len(rows)
        assert start == len(expected[kind])


async def ask(client, model, prompt, captures=BOTH, tokens=6, **options):
    """Check an answer and its rows, and return it."""
    answer = await client.generate(prompt, tokens, captures=captures, **options)
    check(model, prompt, answer, captures)
    return answer


async def test_rows_are_the_same_cold_and_from_every_tier(v32, tmp_path):
    folder, model = v32
    prompt = prompt_of(200)
    options = ON | {
        "kv_cache_size": 16 * PAGE_BYTES,
        "host_cache_size": 90 * PAGE_BYTES,
        "disk_cache_dir": str(tmp_path),
    }
    async with worker(folder, **options) as decode:
        assert (await ask(decode, model, prompt)).resumed == 0
        for tier, others in (("device", 0), ("host", 2), ("disk", 9)):
            await decode.settle()
            for seed in range(others):
                await decode.generate(prompt_of(200, 100 + others + seed), 1)
            assert (await ask(decode, model, prompt)).resumed == 192
            assert (await decode.settle()).prompt_tokens_by_source[tier] >= 192
    async with worker(folder, **options | {"enable_return_dsa_topk_indices": False}) as restarted:
        assert (await ask(restarted, model, prompt, {EXPERTS: 0})).resumed == 192
        await restarted.settle()


async def test_only_the_rows_that_a_request_wants_must_be_cached(v32):
    folder, model = v32
    prompt = prompt_of(150)
    async with worker(folder, **ON) as decode:
        await ask(decode, model, prompt, {})
        assert (await ask(decode, model, prompt, {INDICES: 100})).resumed == 96
        assert (await ask(decode, model, prompt, {INDICES: 97})).resumed == 144
        assert (await ask(decode, model, prompt, {INDICES: 97, EXPERTS: 40})).resumed == 32
        assert (await ask(decode, model, prompt, {EXPERTS: 152, INDICES: 500})).resumed == 144
        first = await ask(decode, model, prompt, tokens=30)
        assert first.resumed == 0
        assert (await ask(decode, model, prompt + first.tokens + prompt_of(9))).resumed == 176
        await decode.settle()


@pytest.mark.parametrize(
    "settings",
    [{}, {"enforce_eager": True}, {"kv_cache_size": 24 * PAGE_BYTES}, {"host_cache_size": 6 * PAGE_BYTES}],
    ids=["roomy", "eager", "preempted", "tiny-slab"],
)
async def test_a_batch_in_which_some_requests_ask(v32, settings, monkeypatch):
    monkeypatch.setattr(shapes, "_STEP_BYTES", 1)  # a step then records fewer rows than it computes
    folder, model = v32
    asked = [(BOTH, 110), ({}, 90), ({EXPERTS: 0}, 1), ({INDICES: 20}, 60), ({}, 16), (BOTH, 17)]
    async with worker(folder, **ON | settings, max_num_seqs=6) as decode:
        await asyncio.gather(*(ask(decode, model, prompt_of(size, size), kinds, 60) for kinds, size in asked))
        assert bool((await decode.settle()).preemptions) == ("kv_cache_size" in settings)


async def test_a_stop_token_has_no_row(v32):
    folder, model = v32
    async with worker(folder, **ON) as decode:
        tokens = (await decode.generate(prompt_of(30), 8)).tokens
        answer = await ask(decode, model, prompt_of(30), tokens=20, stop_token_ids=frozenset(tokens[-1:]))
        assert answer.finish_reason == "stop"
        await decode.settle()


async def test_a_burst_on_one_prompt_computes_it_once(v32):
    folder, model = v32
    async with worker(folder, **ON) as decode:
        await asyncio.gather(*(ask(decode, model, prompt_of(161), temperature=0.0, seed=n) for n in range(4)))
        assert (await decode.settle()).prompt_tokens_computed == 161 + 3


@needs_nixl
async def test_rows_follow_their_pages_between_workers(v32):
    folder, model = v32
    prompt = prompt_of(210)
    async with worker(folder, "prefill", **ON) as prefill, worker(folder, **ON) as decode:
        answer = await ask(decode, model, prompt, tokens=40, through=prefill)
        assert answer.resumed == 208
        async with worker(folder, **ON) as other:
            assert (await ask(other, model, prompt + answer.tokens, source=decode.source)).resumed == 240
            await decode.generate(prompt_of(100, 1), 1)
            assert (await ask(other, model, prompt_of(100, 1), source=decode.source)).resumed == 0
            assert [(await each.settle()).fetch_failures for each in (prefill, decode, other)] == [0, 0, 0]
        await ask(decode, model, prompt_of(40, 2), source=other.source)  # which has gone
        assert (await decode.settle()).fetch_failures == 1


@pytest.mark.parametrize("warm", [False, True])
async def test_a_request_whose_rows_are_not_taken_pauses_alone(v32, monkeypatch, warm):
    folder, model = v32
    row_bytes, prompt = 3 * 96 * 4, prompt_of(400)
    monkeypatch.setattr(request_module, "UNTAKEN_BYTES", 10 * row_bytes)
    monkeypatch.setattr(keeper, "ROWS_BYTES", 7 * row_bytes)
    async with worker(folder, **ON, host_cache_size=64 * PAGE_BYTES) as decode:
        if warm:
            await ask(decode, model, prompt, {INDICES: 0})
        slow, gone = [await decode.start(prompt, 5, captures={INDICES: 0}) for _ in range(2)]
        await ask(decode, model, prompt_of(120, 1), tokens=30)
        pieces = [item for item in decode.inbox[slow]._queue if isinstance(item, Rows)]
        assert 10 < sum(len(piece.data) for piece in pieces) / row_bytes < 200
        assert max(len(piece.data) for piece in pieces) == 7 * row_bytes
        decode.connection.send(Cancel(gone))
        check(model, prompt, await decode.finish(slow), {INDICES: 0})
        await decode.settle()


@pytest.mark.parametrize("length", [5, 150], ids=["answering", "prompting"])
@pytest.mark.parametrize("scarce", [{"max_num_seqs": 1}, {"kv_cache_size": 12 * PAGE_BYTES}], ids=["seats", "pages"])
async def test_a_request_that_stays_paused_makes_way_for_others(v32, monkeypatch, scarce, length):
    folder, model = v32
    monkeypatch.setattr(request_module, "UNTAKEN_BYTES", 20 * 3 * 96 * 4)
    monkeypatch.setattr(engine, "STALL_SECONDS", 0.05)
    async with worker(folder, **ON | scarce) as decode, asyncio.timeout(60):
        stuck = await decode.start(prompt_of(length), 30, captures={INDICES: 0})
        while not decode.engine.requests[stuck].paused:
            await asyncio.sleep(0.005)
        await ask(decode, model, prompt_of(170, 1), {})
        check(model, prompt_of(length), await decode.finish(stuck), {INDICES: 0})
        assert (await decode.settle()).preemptions


@pytest.mark.parametrize("family", ["gpt-oss", "gemma4-experts", "llama4", "deepseek_v3"])
async def test_every_mixture_returns_its_experts_and_none_but_v32_indices(tmp_path, family):
    model = save_family(tmp_path, family, 24, vocab_size=512)
    async with worker(tmp_path, **ON) as decode:
        assert list(decode.worker.announcement.captures) == [EXPERTS]
        for resumed in (0, 96):
            assert (await ask(decode, model, prompt_of(100), {EXPERTS: 0})).resumed == resumed
        with pytest.raises(Refused, match=INDICES):
            await decode.generate(prompt_of(3), 1, captures=BOTH)
        await decode.settle()


async def test_a_worker_says_what_is_off_and_refuses_it(v32):
    async with worker(v32[0]) as decode:
        assert decode.worker.announcement.captures == {INDICES: None, EXPERTS: None}
        with pytest.raises(Refused, match=EXPERTS):
            await decode.generate(prompt_of(3), 1, captures={EXPERTS: 0})
