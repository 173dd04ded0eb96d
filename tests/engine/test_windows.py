"""What local layers cost and keep, with the real scheduler and cache."""

import asyncio

import pytest

from benchmarks.windows import GEMMA_3_12B, GPT_OSS_20B, compare
from kvferry_engine.cache.layout import Layout
from kvferry_engine.sizing import Memory, describe_capacity, size_caches
from kvferry_engine.step import STEPS_IN_FLIGHT
from kvferry_protocol.errors import SetupError
from kvferry_protocol.reach import Chunked, Full, Sliding
from kvferry_protocol.settings import EngineSettings
from tests.engine.harness import worker
from tests.engine.simulation import Simulation, layout_of
from tests.families import save_family
from tests.marks import needs_nixl
from tests.tiny_models import prompt_of, worst_shortfall

HYBRID = layout_of((Sliding(64), 5), (Full(), 1))
PLENTY = Memory(2**40, 2**40, 2**40)


def least_blocks(layout, length, step_tokens):
    """The smallest pool that start-up accepts."""

    def start(blocks):
        settings = EngineSettings(max_model_len=length, kv_cache_size=blocks * layout.block_bytes)
        return size_caches(settings, layout, PLENTY, step_tokens, length)

    blocks = layout.most_blocks(length, STEPS_IN_FLIGHT * step_tokens)
    with pytest.raises(SetupError, match=f"a request of {length:,} tokens needs"):
        start(blocks - 1)
    return start(blocks).blocks


@pytest.mark.parametrize(
    "layout",
    [Layout(GPT_OSS_20B, 16, 2), layout_of((Chunked(8192), 3), (Full(), 1)), layout_of((Sliding(4096), 1))],
    ids=["sliding", "chunked", "window-only"],
)
def test_long_prompts_sent_together_all_finish_in_the_smallest_pool(layout):
    world = Simulation(layout, least_blocks(layout, 131_072, 2048), step_tokens=2048, verify=False)
    requests = [world.add(prompt_of(length, length), 200) for length in (100_000, 5_000, 13_000, 14_000)]
    world.drain()
    assert [request.finish_reason for request in requests] == ["length"] * 4


@needs_nixl
async def test_a_scaled_down_copy_of_that_runs_through_prefill_and_decode(tmp_path):
    model = save_family(tmp_path, "gpt-oss", 16, vocab_size=512)
    options = {"max_model_len": 1310, "max_num_batched_tokens": 32}
    async with worker(tmp_path, **options) as roomy:
        layout = roomy.engine.pool.layout
    options["kv_cache_size"] = least_blocks(layout, 1310, 32) * layout.block_bytes
    async with worker(tmp_path, "prefill", **options) as prefill, worker(tmp_path, **options) as decode:
        for seed, through in enumerate((None, prefill)):
            prompts = [prompt_of(length, length + seed) for length in (1000, 50, 130, 140)]
            answers = await asyncio.gather(*(decode.generate(prompt, 20, through=through) for prompt in prompts))
            for prompt, answer in zip(prompts, answers, strict=True):
                assert worst_shortfall(model, prompt, answer.tokens) == 0
        await decode.settle()
        await prefill.settle()


@pytest.mark.parametrize(("layers", "tokens", "factor"), [(GPT_OSS_20B, 8192, 1.8), (GEMMA_3_12B, 32_768, 4.5)])
def test_windows_multiply_concurrency_and_divide_handover_bytes(layers, tokens, factor):
    windowed, pooled = compare(layers, tokens, requests_in_one_pool=6.9)
    assert windowed.decoding >= factor * 6.9 > factor * pooled.decoding
    assert windowed.handover_bytes * factor <= pooled.handover_bytes


def test_rotating_conversations_each_keep_their_trailing_window():
    """The pool holds each conversation's full pages and a few windows, and far from all their window pages."""
    world = Simulation(HYBRID, 1000, step_tokens=32, verify=False)
    chats = [prompt_of(1000 + seed, seed) for seed in range(4)]
    for turn in range(5):
        for index, chat in enumerate(chats):
            request, cached = world.serve(chat + prompt_of(100, turn), 37)
            assert cached == ((len(chat) - 1) // 16 * 16 if turn else 0)
            chats[index] = request.tokens


@pytest.mark.parametrize("answer_tokens", range(100, 117))
def test_an_answer_can_be_resumed_wherever_in_a_page_it_ends(answer_tokens):
    world = Simulation(HYBRID, 160, step_tokens=16)
    request, _ = world.serve(prompt_of(200), answer_tokens)
    world.serve(prompt_of(100, 1), 1)
    assert world.serve([*request.tokens, 1], 1)[1] == (len(request.tokens) - 1) // 16 * 16


def test_the_end_of_a_prompt_outlives_the_windows_that_its_answer_passed():
    world = Simulation(HYBRID, 200, step_tokens=16)
    prompt = prompt_of(400)
    world.serve(prompt, 400)
    assert world.serve(prompt + prompt_of(30, 1), 1)[1] == 400


def test_a_branch_point_is_kept_once_a_second_request_reveals_it():
    world = Simulation(HYBRID, 300, step_tokens=16, verify=False)
    found = [world.serve(prompt_of(480) + prompt_of(800, seed), 1)[1] for seed in range(1, 5)]
    assert found == [0, 0, 480, 480]  # at the second, the full pages were there and the window was not


def test_a_burst_keeps_the_window_where_its_requests_part():
    world = Simulation(HYBRID, 300, step_tokens=16, verify=False)
    for seed in range(1, 5):
        world.add(prompt_of(480) + prompt_of(600, seed), 1)
    world.drain()
    assert world.scheduler.prompt_tokens_computed == 480 + 4 * 600


def test_a_cached_window_is_charged_once():
    layout = layout_of((Sliding(64), 1))
    world = Simulation(layout, least_blocks(layout, 4096, 16), step_tokens=16)
    world.serve(prompt_of(160), 1)
    assert world.serve(prompt_of(160) + prompt_of(600, 1), 5)[1] == 160


def test_the_allowance_for_a_prompts_chunks_is_given_back_when_it_ends():
    world = Simulation(HYBRID, 1000, step_tokens=256, verify=False)
    request = world.add(prompt_of(1600), 50)
    world.tick()
    assert world.pool.blocks - world.pool.room == HYBRID.most_blocks(1600, 512)
    while len(request.tokens) < 1602:
        world.tick()
    assert world.pool.blocks - world.pool.room == world.pool.pinned_blocks <= HYBRID.most_blocks(1604, 2)


def test_start_up_says_the_capacity_and_the_concurrency_at_full_length():
    layout = Layout(GPT_OSS_20B, 16, 2)
    sizes = size_caches(EngineSettings(kv_cache_size="30GiB"), layout, PLENTY, 2048, 131_072)
    assert "655,360 tokens in every layer, or 10.0 requests at once" in describe_capacity(layout, sizes, 131_072)


def test_handovers_on_a_warm_prefix_do_not_wait_for_each_other():
    world = Simulation(HYBRID, 2000, step_tokens=64, verify=False)
    for seeds, at_once in ((range(1, 5), 1), (range(5, 9), 4)):
        for seed in seeds:
            world.add(prompt_of(512) + prompt_of(300, seed), 1, fetch=True)
        world.tick()
        assert len(world.fetching) == at_once
        world.drain()


def test_a_short_prompt_waits_only_for_its_own_part_of_a_long_handover():
    world = Simulation(layout_of((Full(), 1)), 2000, step_tokens=64, verify=False)
    long = world.add(prompt_of(20_000), 1, fetch=True)
    world.tick()
    short = world.add(prompt_of(83), 1)
    for index in range(5):
        world.tick()
        assert not short.started
        world.pool.name(long.holding.add(index, 0), long.keys[index])
    world.tick()
    assert (short.ended, world.resumed[short]) == (True, 80)
