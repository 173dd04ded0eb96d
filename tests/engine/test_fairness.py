"""Tenants and prompts of all sizes on one scheduler, and the bound of its queue. Time is counted in steps."""

from itertools import count

import pytest

from kvferry_engine.backlog import Backlog
from kvferry_engine.request import Request
from kvferry_protocol.messages import Fill, Generate, Sampling
from kvferry_protocol.reach import Full
from tests.engine.simulation import Simulation, layout_of
from tests.tiny_models import prompt_of

_seeds = count()


def world_of(blocks=4000, step_tokens=64, seats=16):
    return Simulation(layout_of((Full(), 2)), blocks, step_tokens=step_tokens, seats=seats, verify=False)


def add(world, length, max_tokens, tenant=""):
    return world.add(prompt_of(length, next(_seeds)), max_tokens, tenant=tenant)


def run(world, steps):
    for _ in range(steps):
        world.tick()


def steps_until(world, done):
    for steps in range(5000):
        if done():
            return steps
        world.tick()
    raise AssertionError("it starved")


def computed(requests):
    return sum(request.computed for request in requests)


@pytest.mark.parametrize("max_tokens", [0, 1, 8])
def test_tenants_get_equal_tokens_whatever_the_number_and_size_of_their_requests(max_tokens):
    world = world_of()
    many = [add(world, 16, max_tokens, "many") for _ in range(400)]
    few = [add(world, 1600, max_tokens, "few") for _ in range(4)]
    run(world, 100)
    assert computed(many) > 2500
    assert abs(computed(many) - computed(few)) <= 4 * 64


def test_a_tenant_that_was_quiet_has_saved_nothing_up():
    world = world_of()
    add(world, 4, 1000, "quiet")
    busy = [add(world, 640, 1, "busy") for _ in range(20)]
    run(world, 100)
    before = computed(busy)
    late = [add(world, 640, 1, "quiet") for _ in range(10)]
    run(world, 40)
    assert abs(computed(busy) - before - computed(late)) <= 4 * 64


def test_long_answers_in_every_seat_give_up_half_and_no_more():
    world = world_of(seats=8)
    first = [add(world, 8, 300, "first") for _ in range(8)]
    run(world, 20)
    second = [add(world, 8, 300, "second") for _ in range(8)]
    assert steps_until(world, lambda: len(second[0].tokens) > 8) < 20
    run(world, 200)
    assert [sum(request.seat >= 0 for request in each) for each in (first, second)] == [4, 4]
    assert world.scheduler.preemptions == 4
    world.drain()


def test_long_answers_in_every_page_make_room_for_another_tenant():
    world = world_of(blocks=100)
    for _ in range(12):
        add(world, 200, 1000, "first")
    run(world, 60)
    other = add(world, 300, 40, "second")
    assert steps_until(world, lambda: other.ended) < 120


def test_tenants_take_turns_at_a_single_seat():
    world = world_of(seats=1)
    long = add(world, 8, 2000, "first")
    run(world, 10)
    other = add(world, 8, 4, "second")
    assert steps_until(world, lambda: other.ended) < 400
    world.drain()
    assert (len(long.tokens), world.scheduler.preemptions) == (2008, 1)


def test_a_short_prompt_passes_a_queue_of_long_ones():
    world = world_of()
    for _ in range(10):
        add(world, 1280, 1)
    run(world, 3)
    short = add(world, 50, 1)
    assert steps_until(world, lambda: short.ended) <= 5


def test_a_flood_of_short_prompts_leaves_half_of_each_step_to_a_long_one_whose_turn_has_come():
    world = world_of()
    long = add(world, 640, 1)
    for _ in range(150):
        add(world, 60, 1)
    steps_until(world, lambda: long.computed > 64)
    assert 15 <= steps_until(world, lambda: long.ended) <= 20


def test_short_prompts_pass_a_long_one_that_waits_for_room_without_keeping_it_waiting():
    world = world_of(blocks=60)
    answer = add(world, 400, 300)
    run(world, 10)
    long = add(world, 640, 1)
    while not answer.ended:
        short = add(world, 60, 1)
        assert steps_until(world, lambda: short.ended or answer.ended) <= 4  # noqa: B023
    for _ in range(30):
        add(world, 60, 4)
        world.tick()
    assert long.ended


def offer(backlog, tenant, tokens=1, **fields):
    """The request, if it is taken."""
    message = Generate("id", [5] * tokens, b"", Sampling(1), tenant=tenant, **fields)
    if failure := backlog.refusal(message):
        assert failure.reason == "busy"
        return None
    request = Request("id", message.tokens, b"", message.sampling, tokens + 1, None, tenant=tenant)
    backlog.add(request)
    return request


def test_a_full_queue_takes_only_continuations_and_tenants_under_their_share():
    backlog = Backlog(2, 64, requests=6)
    flood = [offer(backlog, "flood") for _ in range(20)]
    assert sum(map(bool, flood)) == 8
    assert backlog.refusal(Fill("id", [5], b"", tenant="flood"))
    others = [offer(backlog, "other") for _ in range(20)]
    assert sum(map(bool, others)) == 4
    continued = offer(backlog, "flood", continued=True)
    for request in (continued, flood[0], *others[:4]):
        backlog.remove(request)
    assert [bool(offer(backlog, "flood")) for _ in range(2)] == [True, False]


def test_prompts_count_against_the_queue_until_they_start():
    backlog = Backlog(2, 64, tokens=100)
    huge = offer(backlog, "", 1000)
    assert not offer(backlog, "")
    backlog.start(huge)
    backlog.remove(huge)
    assert [bool(offer(backlog, "", 60)) for _ in range(3)] == [True, True, False]
