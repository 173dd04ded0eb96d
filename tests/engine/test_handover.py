"""Pages crossing between two workers over real NIXL."""

import asyncio
import resource

import pytest

from kvferry_engine.transfer import holder, peer
from kvferry_engine.transfer.agent import merge_runs
from kvferry_protocol.errors import SetupError
from kvferry_protocol.messages import Cancel, Generate, Grant, Sampling, Source
from tests.engine.harness import worker
from tests.marks import needs_nixl
from tests.tiny_models import greedy, prompt_of, save_tiny_model

pytestmark = needs_nixl

PAGE_BYTES = 2 * 2 * 2 * 16 * 16 * 4


@pytest.mark.parametrize("slab_pages", [512, 1])
async def test_decode_computes_only_the_tail_and_fetches_only_what_it_lacks(llama, slab_pages):
    folder, model = llama
    options = {"host_cache_size": slab_pages * PAGE_BYTES, "max_num_batched_tokens": 48}
    prompt = prompt_of(400)
    async with worker(folder, "prefill", **options) as prefill, worker(folder, **options) as decode:
        for length, pages in ((200, 12), (400, 24)):
            answer = await decode.generate(prompt[:length], 6, through=prefill)
            assert (answer.tokens, answer.resumed) == (greedy(model, prompt[:length], 6), pages * 16)
            sender, receiver = await prefill.settle(), await decode.settle()
            assert sender.kv_bytes_sent == receiver.kv_bytes_received == pages * PAGE_BYTES
        assert (sender.prompt_tokens_computed, sender.generation_tokens) == (384, 0)
        assert (receiver.prompt_tokens_computed, receiver.fetch_failures) == (8 + 16, 0)


async def test_a_worker_tells_its_peers_and_the_transport_that_ucx_chose(llama):
    async with worker(llama[0], "prefill") as prefill, worker(llama[0]) as decode:
        await decode.generate(prompt_of(40), 1, through=prefill)
        status = await decode.settle()
    assert status.peers == [prefill.worker.id]
    assert status.transports_used
    assert all("/" in transport for transport in status.transports_used)


async def test_many_handovers_share_a_small_slab(llama):
    folder, model = llama
    prompts = [prompt_of(length, length) for length in (2, 16, 17, 18, 90, 130, 257, 300)]
    options = {"host_cache_size": 3 * PAGE_BYTES}
    async with worker(folder, "prefill", **options) as prefill, worker(folder, **options) as decode:
        answers = await asyncio.gather(*(decode.generate(prompt, 3, through=prefill) for prompt in prompts))
        await prefill.settle()
        assert (await decode.settle()).fetch_failures == 0
    assert [answer.tokens for answer in answers] == [greedy(model, prompt, 3) for prompt in prompts]


async def generate_from(decode, source, prompt):
    await decode.submit(Generate("direct", prompt, b"", Sampling(5, temperature=0), source))
    return await decode.finish("direct")


async def test_decode_computes_what_the_holder_does_not_have(llama):
    folder, model = llama
    prompt = prompt_of(200)
    async with worker(folder) as other, worker(folder) as decode:
        await other.generate(prompt[:100], 1)
        answer = await generate_from(decode, other.source, prompt)
        assert (answer.tokens, answer.resumed) == (greedy(model, prompt, 5), 96)
        await decode.settle()


async def test_workers_with_different_weights_never_share_a_page(llama, tmp_path):
    folder, model = llama
    save_tiny_model(tmp_path, seed=1, vocab_size=512)
    prompt = prompt_of(100)
    async with worker(tmp_path, "prefill") as prefill, worker(folder) as decode:
        assert prefill.worker.announcement.fingerprint != decode.worker.announcement.fingerprint
        assert (await decode.generate(prompt, 5, through=prefill)).tokens == greedy(model, prompt, 5)
        assert (await decode.settle()).kv_bytes_received == 0


async def test_a_holder_that_is_gone_or_replaced_costs_only_the_compute(llama):
    folder, model = llama
    async with worker(folder) as decode:
        async with worker(folder, "prefill") as prefill:
            await decode.generate(prompt_of(50), 1, through=prefill)
            replaced = Source("prefill-of-an-earlier-start", prefill.source.host, prefill.source.port)
            assert (await generate_from(decode, replaced, prompt_of(60, 1))).tokens == greedy(
                model, prompt_of(60, 1), 5
            )
        assert (await generate_from(decode, prefill.source, prompt_of(60, 2))).tokens == greedy(
            model, prompt_of(60, 2), 5
        )
        assert (await decode.settle()).fetch_failures == 2


async def test_a_read_that_outlasts_its_lease_is_thrown_away(llama, monkeypatch):
    folder, model = llama
    monkeypatch.setattr(holder, "LEASE_SECONDS", 0)
    prompt = prompt_of(100)
    async with worker(folder, "prefill") as prefill, worker(folder) as decode:
        answer = await decode.generate(prompt, 5, through=prefill)
        assert (answer.tokens, answer.resumed) == (greedy(model, prompt, 5), 0)
        assert (await decode.settle()).kv_bytes_received == 0


async def test_the_target_of_a_stuck_read_is_quarantined_until_the_read_ends(llama, monkeypatch):
    folder, model = llama
    async with worker(folder, "prefill") as prefill, worker(folder) as decode:
        await decode.generate(prompt_of(40, 9), 1, through=prefill)
        peers, thaw = decode.engine.fetcher.peers, asyncio.Event()
        read = peers.agent.read

        async def stuck(*arguments):
            await thaw.wait()
            await read(*arguments)

        monkeypatch.setattr(peers.agent, "read", stuck)
        monkeypatch.setattr(peer, "WAIT_SECONDS", 2)
        for seed in (1, 2):
            prompt = prompt_of(100, seed)
            assert (await decode.generate(prompt, 5, through=prefill)).tokens == greedy(model, prompt, 5)
            assert decode.engine.tiers.slab.pool.pinned_pages == 6
        thaw.set()
        await decode.settle()
        await asyncio.wait([task for _, task in peers.links.values()] or [asyncio.create_task(thaw.wait())])
        assert (await decode.generate(prompt_of(100, 3), 1, through=prefill)).resumed == 96


async def test_cancelling_during_a_handover_frees_both_workers(llama):
    options = {"host_cache_size": 4 * PAGE_BYTES, "max_num_batched_tokens": 32}
    async with worker(llama[0], "prefill", **options) as prefill, worker(llama[0], **options) as decode:
        for attempt in range(50):
            request_id = await decode.start(prompt_of(600, attempt), 500, through=prefill)
            await asyncio.sleep(attempt / 2000)
            for client in (decode, prefill):
                client.connection.send(Cancel(request_id))
        assert (await decode.settle()).kv_bytes_received > 0
        await prefill.settle()


async def test_a_request_that_leaves_does_not_wait_for_the_holders_next_word(llama, monkeypatch):
    monkeypatch.setattr(holder, "ANSWER_SECONDS", 3600)
    monkeypatch.setattr(peer, "WAIT_SECONDS", 3600)
    async with worker(llama[0], "prefill") as prefill, worker(llama[0]) as decode:
        asked = asyncio.Event()
        prefill.engine.holder._filling = lambda _: asked.set() or True
        request_id = await decode.start(prompt_of(100), 1, source=prefill.source)
        await asked.wait()
        decode.connection.send(Cancel(request_id))
        await decode.settle()
        await prefill.generate(prompt_of(100), 1)  # the grant that nobody waits for any more is given back
        assert (await prefill.settle()).kv_bytes_sent == 0


async def test_a_request_that_leaves_does_not_wait_for_its_read_either(llama, monkeypatch):
    monkeypatch.setattr(peer, "WAIT_SECONDS", 3600)
    async with worker(llama[0], "prefill") as prefill, worker(llama[0]) as decode:
        agent, began, thaw = decode.engine.fetcher.peers.agent, asyncio.Event(), asyncio.Event()
        monkeypatch.setattr(agent, "read", lambda *_: began.set() or thaw.wait())
        request_id = await decode.start(prompt_of(100), 1, through=prefill)
        await began.wait()
        decode.connection.send(Cancel(request_id))
        await decode.engine.progress.until(lambda: decode.engine.idle, None)
        assert (decode.engine.pool.pinned_pages, decode.engine.tiers.slab.pool.pinned_pages) == (0, 6)
        thaw.set()
        await decode.settle()


async def test_nothing_is_read_from_a_holder_that_names_other_memory(llama, monkeypatch):
    folder, model = llama
    async with worker(folder, "prefill") as prefill, worker(folder) as decode:
        beyond, peers = prefill.engine.tiers.slab.pool.blocks, decode.engine.fetcher.peers
        for seed, blocks in enumerate(([[beyond]], [[0, 1]], [[]], [[0]] * 7, None)):
            monkeypatch.setattr(holder, "Grant", lambda id, *_, blocks=blocks: Grant(id, blocks))
            if blocks is None:
                prefill.engine.fetcher.peers.agent.address.agent_metadata = b"no metadata"
            prompt = prompt_of(100, seed)
            answer = await decode.generate(prompt, 3, through=prefill)
            assert (answer.resumed, answer.tokens) == (0, greedy(model, prompt, 3))
            await asyncio.gather(*(task for _, task in peers.links.values()))
        status = await decode.settle()
        assert (status.fetch_failures_by_reason, status.kv_bytes_received) == ({"transfer": 5}, 0)
        await prefill.settle()


@pytest.mark.parametrize(
    ("limit", "advice"),
    [(2**16, "host cache of .*may lock only 64.*spec.rdma"), (resource.RLIM_INFINITY, "lower --host-cache-size")],
)
async def test_a_worker_that_cannot_lock_its_slab_names_the_fix(llama, monkeypatch, limit, advice):
    def refuse(*_):
        raise RuntimeError("NIXL_ERR_BACKEND")

    raised = []
    monkeypatch.setattr("nixl.nixl_agent.register_memory", refuse)
    monkeypatch.setattr(resource, "getrlimit", lambda _: (0, limit))
    monkeypatch.setattr(resource, "setrlimit", lambda _, limits: raised.append(limits))
    with pytest.raises(SetupError, match=advice):
        async with worker(llama[0]):
            pass
    assert raised == [(limit, limit)]


def test_blocks_that_are_consecutive_on_both_sides_are_one_descriptor():
    assert merge_runs([4, 5, 6, 7, 9], [0, 1, 2, 8, 9]) == [[4, 0, 3], [7, 8, 1], [9, 9, 1]]
