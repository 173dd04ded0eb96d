"""The scheduler and the cache, without a model."""

import random

import pytest

from kvferry_engine.speculation.costs import Costs
from kvferry_engine.speculation.speculator import Speculator
from kvferry_engine.step import STEPS_IN_FLIGHT
from kvferry_protocol.reach import Chunked, Full, Sliding
from tests.engine.simulation import Guesser, Simulation, layout_of, next_token
from tests.tiny_models import prompt_of

FULL = layout_of((Full(), 2))


@pytest.mark.parametrize(("first_seed", "drafts"), [(seed, seed >= 300) for seed in range(0, 500, 100)])
def test_random_traffic_keeps_every_promise(first_seed, drafts):
    """The simulation checks bounds, allocation, what each step reads, starvation and the count of pages."""
    preemptions = hits = accepted = rejected = 0
    for seed in range(first_seed, first_seed + 100):
        dice = random.Random(seed)
        reaches = [Full(), Sliding(dice.randint(1, 24)), Chunked(dice.randint(1, 24))]
        groups = [(reach, dice.randint(1, 5)) for reach in dice.sample(reaches, dice.randint(1, 3))]
        layout = layout_of(*groups, page_size=dice.choice([1, 4, 8]))
        longest, step_tokens = dice.randint(8, 120), dice.choice([1, 3, 8, 20, 64])
        least = layout.most_blocks(longest, STEPS_IN_FLIGHT * step_tokens)
        speculator = Speculator(Costs(1, lambda: 0.1, int), step_tokens) if drafts else None
        blocks = int(least * dice.choice([1, 1, 1.3, 3]))
        world = Simulation(layout, blocks, step_tokens=step_tokens, speculator=speculator)
        for _ in range(80):
            live = [request for request in world.requests if not request.ended]
            if dice.random() < 0.2:
                stem = dice.choice(world.requests).tokens if world.requests else []
                prompt = stem[: dice.randint(0, 2 * len(stem))] + dice.choices(range(5), k=dice.randint(1, longest))
                prompt = prompt[: dice.randint(1, longest - 1)]
                answer = dice.randint(1, longest - len(prompt)) if dice.random() < 0.85 else 0
                world.add(prompt, answer, fetch=dice.random() < 0.3, tenant=str(len(prompt) % (1 + seed % 3)))
                world.requests[-1].drafter = Guesser(dice) if drafts and dice.random() < 0.8 else None
            if live and dice.random() < 0.04:
                world.scheduler.cancel(dice.choice(live))
            if world.fetching and dice.random() < 0.3:
                world.fetch(dice.choice(world.fetching), dice.choice([1, 1, dice.random()]))
            world.tick()
        world.drain()
        for request in world.requests:
            assert request.tokens == world.truth[request][: len(request.tokens)]
            assert request.finish_reason is None or len(request.tokens) == request.max_length
            answered = request.max_length - (request.sampling.max_tokens if request.sampling else 0)
            for length in range(answered, len(request.tokens)):
                assert request.tokens[length] == next_token(request.tokens[:length])
        accepted += world.accepted
        rejected += world.rejected
        preemptions += world.scheduler.preemptions
        hits += sum(map(bool, world.resumed.values()))
    assert preemptions > 20
    assert hits > 200
    assert not drafts or min(accepted, rejected) > 1000


def test_a_step_is_scheduled_before_the_last_is_committed():
    world = Simulation(FULL, 100, step_tokens=64)
    request = world.add(prompt_of(10), 5)
    spans = [world.scheduler.schedule().spans for _ in range(2)]
    assert spans == [[(request, 0, 10, True)], [(request, 10, 11, True)]]


def test_answers_keep_their_pace_while_a_long_prompt_is_computed_in_chunks():
    world = Simulation(FULL, 100, step_tokens=32)
    answer = world.add(prompt_of(4), 50)
    world.tick()
    long = world.add(prompt_of(500, 1), 1)
    for _ in range(10):
        world.tick()
    assert len(answer.tokens) == 4 + 11
    assert long.computed == 9 * 31


def test_eviction_takes_the_oldest_prefix_from_its_tail():
    world = Simulation(FULL, 20, step_tokens=64)
    old, recent = prompt_of(8 * 16, 1), prompt_of(8 * 16, 2)
    for prompt in (old, recent, prompt_of(7 * 16, 3)):
        world.serve(prompt, 0)
    assert [world.serve(prompt, 0)[1] for prompt in (recent, old)] == [8 * 16, 5 * 16]


def test_the_youngest_answer_is_preempted_and_later_finishes():
    world = Simulation(FULL, 9, step_tokens=64)
    old, young = world.add(prompt_of(16, 1), 100), world.add(prompt_of(16, 2), 100)
    while not world.scheduler.preemptions:
        world.tick()
    assert world.scheduler.decoding == [old]
    world.drain()
    assert len(old.tokens) == len(young.tokens) == 116


def test_a_large_request_is_not_overtaken_for_ever_by_small_ones():
    world = Simulation(FULL, 20, step_tokens=64)
    world.add(prompt_of(60), 10)
    large = world.add(prompt_of(300, 1), 1)
    for seed in range(2, 150):
        world.add(prompt_of(20, seed), 10)
        world.tick()
    assert large.ended


def test_a_cache_hit_goes_ahead_of_a_cold_prompt_that_came_first():
    world = Simulation(FULL, 1000, step_tokens=64, verify=False)
    world.serve(prompt_of(1600), 1)
    cold, warm = world.add(prompt_of(1600, 1), 1), world.add(prompt_of(1600) + prompt_of(100, 2), 1)
    while not warm.ended:
        world.tick()
    assert cold.computed < 64


def test_a_cold_prompt_is_overtaken_only_so_far():
    world = Simulation(FULL, 1000, step_tokens=64, verify=False)
    cold = world.add(prompt_of(640), 1)
    for seed in range(1, 200):  # twice what the worker can compute
        world.add(prompt_of(128, seed), 1)
        world.tick()
        if cold.ended:
            break
    assert cold.ended
    assert world.scheduler.prompt_tokens_computed <= 5 * 640


def test_an_answer_does_not_wait_for_a_younger_prompt_that_took_the_last_room():
    world = Simulation(FULL, 40, step_tokens=8, verify=False)
    answer = world.add(prompt_of(8), 100)
    world.tick()
    world.add(prompt_of(38 * 16, 1), 1)
    for _ in range(104):
        world.tick()
    assert answer.ended
    assert world.scheduler.preemptions > 0
    world.drain()
