"""Answers from the slab, the disk and peers, against transformers'."""

import asyncio
import random
import stat
import threading

import pytest

from kvferry_engine.tiers import disk as disk_module
from kvferry_engine.tiers import tiers as tiers_module
from kvferry_protocol.keys import split_page_id
from kvferry_protocol.messages import Cancel, Fill, Filled, Generate, Sampling, Source, Started
from tests.engine.harness import worker
from tests.families import save_family
from tests.marks import needs_nixl
from tests.tiny_models import prompt_of, save_tiny_model, worst_shortfall

SMALL = {"max_model_len": 256, "max_num_batched_tokens": 32, "kv_cache_size": "160KiB"}


@pytest.fixture(scope="module", params=["full", "sliding"])
def model(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    if request.param == "full":
        return folder, save_tiny_model(folder, vocab_size=512)
    return folder, save_family(folder, "gemma4-experts", 24, vocab_size=512, global_head_dim=32)


async def ask(client, reference, prompt, **options):
    """Check a greedy answer, and return how many prompt tokens came from each source."""
    before = (await client.settle()).prompt_tokens_by_source
    answer = await client.generate(prompt, 6, **options)
    assert worst_shortfall(reference, prompt, answer.tokens) == 0
    after = (await client.settle()).prompt_tokens_by_source
    return {source: count - before.get(source, 0) for source, count in after.items() if count != before.get(source, 0)}


async def push_out(client, prompts):
    for seed in range(100, 100 + prompts):
        await client.generate(prompt_of(200, seed), 1)


async def test_every_tier_gives_the_same_answer_and_no_other_tenant_a_hit(model, tmp_path):
    folder, reference = model
    prompt, options = prompt_of(200), SMALL | {"host_cache_size": "512KiB", "disk_cache_dir": str(tmp_path)}
    async with worker(folder, **options) as decode:
        assert await ask(decode, reference, prompt) == {"computed": 200}
        for tenant, (tier, others) in enumerate((("device", 0), ("host", 2), ("disk", 9))):
            await push_out(decode, others)
            assert await ask(decode, reference, prompt) == {tier: 192, "computed": 8}
            assert await ask(decode, reference, prompt, salt=bytes([tenant])) == {"computed": 200}
    async with worker(folder, **options) as restarted:
        assert await ask(restarted, reference, prompt, salt=b"a stranger") == {"computed": 200}
        assert await ask(restarted, reference, prompt) == {"disk": 192, "computed": 8}
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*")} == {0o700, 0o600}


@pytest.mark.parametrize(("tier", "others"), [("device", 0), ("host", 2), ("disk", 9)])
@needs_nixl
async def test_a_peer_lends_from_any_tier(model, tmp_path, tier, others):
    folder, reference = model
    prompt = prompt_of(200)
    async with (
        worker(folder, **SMALL, host_cache_size="512KiB", disk_cache_dir=str(tmp_path)) as holder,
        worker(folder) as reader,
    ):
        await holder.generate(prompt, 1)
        await holder.settle()
        await push_out(holder, others)
        await holder.settle()
        assert tier in dict(holder.engine.tiers.snapshot()).values()
        assert await ask(reader, reference, prompt, source=holder.source) == {"peer": 192, "computed": 8}
        assert await ask(reader, reference, prompt, source=holder.source, salt=b"other") == {"computed": 200}
        assert (await reader.settle()).fetch_failures_by_reason == {"not_held": 1}


@needs_nixl
async def test_prefill_fetches_the_last_turn_from_the_worker_that_decoded_it(model):
    folder, reference = model
    async with worker(folder, "prefill") as prefill, worker(folder) as first, worker(folder) as second:
        chat = prompt_of(100)
        chat += (await first.generate(chat, 70, through=prefill)).tokens
        layout, known = first.engine.pool.layout, (len(chat) - 1) // 16
        lacking = sum(
            group.blocks * (known - max(6, group.reach.first_visible(known * 16) // 16)) for group in layout.groups
        )
        chat += prompt_of(60, 1)
        holder = Source(first.source.worker_id, first.source.host, first.source.port, known)
        await prefill.submit(Fill("turn", chat[:-1], b"", holder))
        await second.submit(Generate("turn", chat, b"", Sampling(6, temperature=0), prefill.source))
        assert worst_shortfall(reference, chat, (await second.finish("turn")).tokens) == 0
        status = await prefill.settle()
        assert status.prompt_tokens_computed == 96 + (224 - 160)
        assert status.kv_bytes_received == lacking * layout.block_bytes
        assert (await second.settle()).prompt_tokens_computed == 6


@needs_nixl
async def test_a_fill_that_a_peer_gives_whole_computes_nothing(llama):
    async with worker(llama[0], "prefill") as prefill, worker(llama[0]) as decode:
        await decode.generate(prompt_of(100), 1)
        await prefill.submit(Fill("whole", prompt_of(100), b"", decode.source))
        assert [await prefill.inbox["whole"].get() for _ in range(2)] == [Started("whole", 96), Filled("whole")]
        assert (await prefill.settle()).prompt_tokens_computed == 0


async def test_a_step_starts_before_the_later_layers_of_its_load_have_arrived(llama):
    folder, reference = llama
    prompt, order = prompt_of(200), []
    async with worker(folder, **SMALL, enforce_eager=True) as decode:
        await decode.generate(prompt, 1)
        await push_out(decode, 2)
        copier, kernels = decode.engine.tiers.slab.copier, decode.engine.loaded.kernels
        copy_layer, attention, attended = copier._copy_layer, kernels.attention, threading.Event()

        def slow_copy(*arguments):
            if "copied" in order:
                attended.wait(30)
            order.append("copied")
            return copy_layer(*arguments)

        def noted_attention(*arguments):
            order.append("attended")
            attended.set()
            return attention(*arguments)

        copier._copy_layer, kernels.attention = slow_copy, noted_attention
        assert await ask(decode, reference, prompt) == {"host": 192, "computed": 8}
    assert order[:3] == ["copied", "attended", "copied"]


@pytest.mark.parametrize("damage", ["flip", "truncate", "delete", "swap"])
async def test_a_damaged_file_is_a_miss_and_is_written_anew(llama, tmp_path, damage):
    folder, reference = llama
    prompt, options = prompt_of(200), {"disk_cache_dir": str(tmp_path)}
    async with worker(folder, **options) as decode:
        await ask(decode, reference, prompt)
    async with worker(folder, **options) as decode:
        disk = decode.engine.tiers.disk
        fifth, sixth = (disk.folder / page.hex() for page in list(disk.pages)[-5:-7:-1])
        data = bytearray(fifth.read_bytes())
        data[-7] ^= 1
        fifth.write_bytes({"flip": data, "truncate": data[:100], "swap": sixth.read_bytes()}.get(damage, b""))
        if damage == "delete":
            fifth.unlink()
        assert await ask(decode, reference, prompt) == {"disk": 64, "computed": 136}
        assert (await decode.settle()).fetch_failures_by_reason == {"disk": 1}
    async with worker(folder, **options) as decode:
        assert await ask(decode, reference, prompt) == {"disk": 192, "computed": 8}


@needs_nixl
async def test_a_busy_fleet_with_tiny_tiers_never_mixes_pages_up(model, tmp_path):
    folder, reference = model
    dice, stems = random.Random(0), [prompt_of(150, seed) for seed in range(6)]
    options = SMALL | {"host_cache_size": "100KiB", "disk_cache_dir": str(tmp_path), "disk_cache_size": "400KiB"}
    async with (
        worker(folder, "prefill", **options) as prefill,
        worker(folder, **options) as a,
        worker(folder, **options) as b,
    ):

        async def user():
            for _ in range(12):
                decode, other = dice.sample([a, b], 2)
                prompt = dice.choice(stems)[: dice.choice([70, 150])] + prompt_of(dice.randint(1, 40), dice.random())
                route = dice.choice([{}, {"through": prefill}, {"source": other.source}])
                request_id = await decode.start(prompt, dice.randint(1, 20), **route)
                if dice.random() < 0.2:
                    decode.connection.send(Cancel(request_id))
                else:
                    assert worst_shortfall(reference, prompt, (await decode.finish(request_id)).tokens) < 1e-4

        await asyncio.gather(*(user() for _ in range(6)))
        statuses = [await client.settle() for client in (a, b, prefill)]
    assert {source for status in statuses for source in status.prompt_tokens_by_source} == {
        "device", "host", "disk", "peer", "computed"
    }  # fmt: skip
    assert all(0 < status.cached_bytes["disk"] <= 400 * 1024 for status in statuses)


async def test_a_stuck_disk_is_a_miss_and_its_target_is_not_reused(llama, tmp_path, monkeypatch):
    folder, reference = llama
    prompt, options, thaw = prompt_of(200), {"disk_cache_dir": str(tmp_path)}, threading.Event()
    async with worker(folder, **options) as decode:
        await ask(decode, reference, prompt)
    monkeypatch.setattr(tiers_module, "DISK_SECONDS", 0.05)
    monkeypatch.setattr(disk_module, "read_page", lambda *_: thaw.wait(60))
    async with worker(folder, **options) as decode:
        answer = await decode.generate(prompt, 6)
        assert (answer.resumed, worst_shortfall(reference, prompt, answer.tokens)) == (0, 0)
        assert decode.engine.tiers.slab.pool.pinned_pages == 12
        thaw.set()
        await decode.settle()


async def test_staging_gets_its_first_page_when_later_ones_would_take_the_last_room(llama):
    async with worker(llama[0], host_cache_size=16 * 8192) as decode:
        await decode.generate(prompt_of(70), 1)
        tiers = decode.engine.tiers
        names = [split_page_id(page) for page in tiers.device.page_ids()]
        tiers.slab.release(await tiers.stage(names[1:], 0))
        busy = tiers.slab.blank([0] * 13)
        staged = await tiers.stage(names, 0)
        assert staged[0].key == names[0][0]
        tiers.slab.release(busy + staged)
        await decode.settle()
