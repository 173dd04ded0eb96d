import random
from itertools import pairwise

import pytest

from benchmarks.autoscaling.compare import Targets, autoscaled, smallest_fixed
from benchmarks.autoscaling.day import reshape
from benchmarks.traces.trace import Arrival, Trace
from kvferry_operator.autoscaling.policy import Goal, Policy
from kvferry_operator.autoscaling.reading import Load, Reading, Report, Totals, Worker, load_between
from kvferry_operator.autoscaling.transfer import slow_transfer

GOAL = Goal(1, 20, first_token_seconds=2, inter_token_seconds=0.1, idle_seconds=900, startup_seconds=120)
QUIET = Load(0, 2, False, 0, 0, 0, 0, 0, 0, 0)


def run(role, seconds, fields, replicas=1, goal=GOAL):
    """The count after every poll. `fields(now, ready)` describes the load, and workers take their time to start."""
    policy, counts = Policy(role), [replicas]
    for now in range(0, seconds, 2):
        ready = min(counts[-int(goal.startup_seconds / 2) :])
        load = QUIET._replace(at=now, active=True, prefills=ready, decodes=ready, requests=100)
        counts.append(policy.decide(load._replace(**fields(now, ready)), counts[-1], goal).replicas)
    return counts


def changes(counts):
    return sum(before != after for before, after in pairwise(counts))


def reading(seconds, *workers, gateways=("a",), **fields):
    return Reading(seconds, [Report(Totals(name), list(workers), **fields) for name in gateways])


def test_prefill_gets_the_workers_that_its_work_needs_and_no_more_while_they_start():
    counts = run("prefill", 900, lambda now, ready: {"prompt_work": 2 * 3.5})
    assert counts[-1] == max(counts) == 4


def test_the_same_work_in_bursts_needs_more_workers_for_a_tight_target_than_for_a_loose_one():
    def bursts(now, ready):
        return {"prompt_work": 0 if now % 20 else 20 * 1.5}

    assert run("prefill", 800, bursts)[-1] == 8
    assert run("prefill", 800, bursts, goal=GOAL._replace(first_token_seconds=60))[-1] == 2


def test_a_standing_queue_is_answered_before_the_window_shows_it():
    def surge(now, ready):
        return {"prompt_work": 2 * 6, "queued_work": 10 * (now - 700)} if now > 700 else {"prompt_work": 1}

    counts = run("prefill", 790, surge, goal=GOAL._replace(first_token_seconds=20))
    assert (counts[350], counts[-1] >= 6) == (1, True)


def test_one_long_prompt_starts_no_second_worker():
    assert set(run("prefill", 300, lambda now, ready: {"prompt_work": 100 * (now == 50), "requests": 1})) == {1}


def test_decode_follows_its_kv_cache():
    assert run("decode", 600, lambda now, ready: {"room": 4.5})[-1] == 5


@pytest.mark.parametrize("replicas", [1, 15])
def test_decode_settles_near_the_fewest_workers_whose_steps_meet_the_target(replicas):
    counts = run("decode", 9000, lambda now, ready: {"token_seconds": 0.02 + 0.45 / ready}, replicas)
    assert set(counts[-500:]) == {6}


def test_a_target_that_no_worker_can_meet_starts_no_more_workers_than_requests():
    assert max(run("decode", 900, lambda now, ready: {"token_seconds": 1, "requests": 3})) == 3


def test_a_growing_load_is_met_earlier_when_workers_start_slowly():
    def ramp(now, ready):
        return {"room": 1 + now / 200}

    quick, slow = (run("decode", 1000, ramp, goal=GOAL._replace(startup_seconds=each))[-1] for each in (2, 600))
    assert slow > quick >= 6


@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_a_noisy_load_does_not_flap(role):
    noise = random.Random(0)
    counts = run(role, 3600, lambda now, ready: {"prompt_work": noise.uniform(0, 12), "room": noise.uniform(2, 4)})
    assert changes(counts[300:]) <= 2


def test_a_count_that_a_new_operator_finds_is_kept_for_two_start_ups():
    counts = run("decode", 300, lambda now, ready: {}, replicas=8)
    assert (counts[120], counts[-1]) == (8, 1)


def test_the_bounds_apply_at_once():
    assert run("decode", 2, lambda now, ready: {}, replicas=30)[-1] == 20
    assert run("decode", 2, lambda now, ready: {}, goal=GOAL._replace(least=3))[-1] == 3
    assert max(run("decode", 300, lambda now, ready: {"room": 99})) == 20


@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_a_role_sleeps_after_its_idle_time_and_wakes_at_the_first_request(role):
    counts = run(role, 1100, lambda now, ready: {"active": now == 1000}, goal=GOAL._replace(least=0))
    assert (counts[450], counts[451], counts[500], counts[501], counts[-1]) == (1, 0, 0, 1, 1)


def test_a_new_operator_does_not_wake_a_sleeping_service():
    assert set(run("decode", 60, lambda now, ready: {"active": False}, 0, GOAL._replace(least=0))) == {0}


def test_a_worker_counts_once_however_many_gateways_see_it_and_a_new_ones_past_is_no_load():
    def prefill(name, computed, queued):
        return Worker(
            name, "prefill", prompt_tokens_computed=computed, queued_tokens=queued, prompt_tokens_per_second=100
        )

    after = reading(2, prefill("old", 300, 100), prefill("new", 9000, 0), gateways="ab")
    load = load_between(reading(0, prefill("old", 100, 0)), after)
    assert (load.prefills, load.prompt_work, load.queued_work) == (2, 3, 1)


def test_a_step_that_makes_several_tokens_of_an_answer_is_shared_between_them():
    def decode(made, accepted):
        return Worker("d", "decode", running=4, step_seconds=0.12, generation_tokens=made, accepted_tokens=accepted)

    def token_seconds(made, accepted):
        return load_between(reading(0, decode(1000, 900)), reading(2, decode(made, accepted))).token_seconds

    assert token_seconds(1300, 1100) == pytest.approx(0.04)
    assert token_seconds(1300, 900) == token_seconds(1000, 900) == 0.12


def test_a_request_that_gave_up_between_two_polls_is_still_demand():
    assert load_between(reading(0, ever_held=1), reading(2, ever_held=2)).active
    assert not load_between(reading(0, ever_held=2), reading(2, ever_held=2)).active


def test_transfer_that_is_slower_than_computing_is_one_steady_warning():
    def fleet(tokens, seconds):
        sources = {"peer": tokens}
        decode = Worker("d", "decode", prompt_tokens_by_source=sources, transfer_seconds=seconds)
        decode.transports_used = ["tcp/eth0"]
        return reading(0, decode, Worker("p", "prefill", prompt_tokens_per_second=20_000))

    assert slow_transfer(fleet(100, 1), None) is None
    assert slow_transfer(fleet(21_000, 1), None) is None
    warning = slow_transfer(fleet(9000, 1), None)
    assert "9,000 tokens/s over tcp/eth0" in warning
    assert slow_transfer(fleet(21_000, 1), warning) == warning
    assert slow_transfer(fleet(50_000, 1), warning) is None


def test_the_simulated_day_costs_less_autoscaled_than_on_the_smallest_fixed_fleet():
    noise = random.Random(0)
    arrivals = [Arrival(second, noise.randrange(1000, 8000), 100, []) for second in range(200)]
    day, targets = reshape(Trace("even", arrivals), peak_per_second=8, seconds=14_400), Targets(10, 0.05)
    night, noon = (((day.seconds > start) & (day.seconds < start + 200)).sum() for start in (0, 7100))
    assert noon / night == pytest.approx(4, rel=0.02)
    prefills, decodes, fixed = smallest_fixed(day, 14_400, targets)
    scaled = autoscaled(day, 14_400, targets).outcome
    assert (prefills, decodes, fixed.worker_hours) == (4, 1, pytest.approx(20))  # noon takes 8 * 4500 tokens a second
    assert scaled.worker_hours < fixed.worker_hours
    assert scaled.met >= 0.95
