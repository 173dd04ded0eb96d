from collections import Counter

import pytest
from msgspec.structs import replace

from kvferry_gateway.router import NO_STATUS, Router
from kvferry_protocol.directory import Update, page_records
from kvferry_protocol.keys import page_id, page_keys
from kvferry_protocol.messages import Announce
from tests.gateway.scripted import ANNOUNCE

PAGE_BYTES = 16 * 23_040
SIZES = {"page_bytes": [PAGE_BYTES], "capacity_bytes": {"device": 4096 * PAGE_BYTES}, "seats": 64}
STATUS = replace(NO_STATUS, prompt_tokens_per_second=600, step_seconds=0.015, disk_bytes_per_second=2e8)
PREFIX = list(range(2048))


def keys_of(tokens):
    return page_keys(b"root", tokens, 16)


class Fleet:
    """A router over workers named by role and number, such as p0 and d1."""

    def __init__(self, names, policy="cache-aware", **announce):
        roles = {"p": "prefill", "d": "decode"}
        announces = [Announce(name, roles[name[0]], **ANNOUNCE | SIZES | announce) for name in names.split()]
        self.router = Router(announces[0], policy)
        self.members = {announce.worker_id: self.router.add(announce) for announce in announces}
        self.bookings, self.computed = [], 0
        for name in self.members:
            self.members[name].report(STATUS)

    def report(self, name, **fields):
        self.members[name].report(replace(self.members[name].status, **fields))

    def hold(self, name, tokens, tier="device"):
        self.members[name].index.apply(Update(False, page_records({page_id(key, 0): tier for key in keys_of(tokens)})))

    def route(self, tokens, disaggregate="auto", book=False):
        """The names of the decode worker, the prefill worker and the source."""
        keys = keys_of(tokens[:-1])
        route = self.router.route(keys, len(tokens), 200, disaggregate)
        if book:
            self.bookings += filter(None, self.router.book(route, keys, len(tokens)))
            self.computed += len(tokens) - 16 * route.resume_pages
        return tuple(member and member.announce.worker_id for member in route[:3])

    def prompts_end(self):
        for booking in self.bookings:
            booking.member.dequeue(booking, computed=True)

    def answers_end(self):
        self.prompts_end()
        while self.bookings:
            booking = self.bookings.pop()
            booking.member.release(booking)


def test_a_prefill_worker_that_was_slow_at_start_up_is_tried_before_it_is_believed():
    fleet = Fleet("p0 d0")
    fleet.report("p0", prompt_tokens_per_second=60, step_seconds=2)
    assert fleet.route(PREFIX) == ("d0", "p0", None)
    fleet.report("p0", prompt_tokens_computed=2048)
    assert fleet.route(PREFIX) == ("d0", None, None)


def test_a_cached_prefix_outweighs_a_little_load_and_is_fetched_away_from_much():
    fleet = Fleet("d0 d1")
    fleet.hold("d0", PREFIX)
    fleet.report("d1", peer_bytes_per_second=1e8)
    fleet.report("d0", running=1)
    assert fleet.route([*PREFIX, 1]) == ("d0", None, None)
    fleet.report("d0", queued_tokens=4000)
    assert fleet.route([*PREFIX, 1]) == ("d1", None, "d0")


@pytest.mark.parametrize(("tokens_per_second", "source"), [(0, "d0"), (650, "d0"), (550, None)])
def test_a_fetch_is_made_if_its_rate_beats_computing_or_is_unknown(tokens_per_second, source):
    fleet = Fleet("d0 d1")
    fleet.hold("d0", PREFIX)
    fleet.report("d0", queued_tokens=100_000)
    fleet.report("d1", peer_bytes_per_second=tokens_per_second * PAGE_BYTES / 16)
    assert fleet.route(PREFIX) == ("d1", None, source)


def test_the_faster_tier_wins_and_a_longer_prefix_is_the_better_source():
    fleet = Fleet("p0 p1 p2 d0")
    for name, tier in {"p0": "disk", "p1": "host", "p2": "disk"}.items():
        fleet.hold(name, PREFIX[:1024], tier)
    assert fleet.route(PREFIX) == ("d0", "p1", None)
    assert fleet.route(PREFIX, "never") == ("d0", None, "p1")
    fleet.hold("p2", PREFIX, "disk")
    assert fleet.route(PREFIX, "never") == ("d0", None, "p2")


def test_the_faster_worker_wins_when_the_difference_is_more_than_noise():
    fleet = Fleet("d0 d1")
    prompts = [[number] * 500 for number in range(20)]
    fleet.report("d0", prompt_tokens_per_second=6000)
    assert {fleet.route(prompt)[0] for prompt in prompts} == {"d0", "d1"}  # measured only at start-up
    for tokens_per_second, chosen in {900: {"d0", "d1"}, 6000: {"d0"}}.items():
        fleet.report("d0", prompt_tokens_per_second=tokens_per_second, prompt_tokens_computed=20_000)
        fleet.report("d1", prompt_tokens_computed=20_000)
        assert {fleet.route(prompt)[0] for prompt in prompts} == chosen


def test_a_prompt_is_handed_over_when_it_would_stall_streams_and_prefill_has_time():
    fleet = Fleet("p0 d0")
    assert fleet.route(PREFIX)[1] == "p0"
    assert (fleet.route(PREFIX[:50])[1], fleet.route(PREFIX[:50], "always")[1]) == (None, "p0")
    fleet.report("p0", queued_tokens=10_000)
    assert fleet.route(PREFIX)[1] is None
    fleet.report("d0", running=10)
    assert (fleet.route(PREFIX)[1], fleet.route(PREFIX[:20])[1], fleet.route(PREFIX, "never")[1]) == ("p0", None, None)


@pytest.mark.parametrize("step_seconds", [0.005, 0.04])
@pytest.mark.parametrize("remainder", [20, 32, 64])
def test_short_remainders_stay_on_decode_however_many_come_at_once(step_seconds, remainder):
    fleet = Fleet("p0 d0")
    for name in fleet.members:
        fleet.report(name, step_seconds=step_seconds)
        fleet.hold(name, PREFIX)
    assert {fleet.route(PREFIX + [number] * remainder, book=True) for number in range(32)} == {("d0", None, None)}
    assert fleet.route(PREFIX + [99] * 400)[1] == "p0"


def test_the_default_fleet_computes_each_of_several_new_prefixes_once():
    fleet = Fleet("p0 d0")
    for number in range(16):
        fleet.route([number % 4] * 2048 + [10 + number] * 32, book=True)
    assert fleet.computed == 4 * 2048 + 16 * 32


def test_prefill_does_not_redo_a_long_history_that_it_cannot_fetch():
    fleet = Fleet("p0 d0")
    fleet.hold("d0", PREFIX)
    fleet.report("d0", running=4)
    assert fleet.route(PREFIX + [7] * 300) == ("d0", "p0", "d0")
    fleet.report("p0", peer_bytes_per_second=1e6)
    assert fleet.route(PREFIX + [7] * 300) == ("d0", None, None)


@pytest.mark.parametrize("suffix", [1, 40, 400])
@pytest.mark.parametrize(
    ("names", "disaggregate"), [("p0 p1 d0 d1", "auto"), ("p0 p1 p2 d0 d1", "always"), ("d0 d1 d2", "auto")]
)
def test_a_burst_computes_its_new_prefix_once(names, disaggregate, suffix):
    fleet = Fleet(names)
    for number in range(16):
        fleet.route(PREFIX + [number] * suffix, disaggregate, book=True)
    assert fleet.computed == len(PREFIX) + 16 * suffix


def test_a_cancelled_prompt_is_no_longer_waited_for():
    fleet = Fleet("d0 d1")
    leader = fleet.route(PREFIX, book=True)[0]
    fleet.members[leader].release(fleet.bookings.pop())
    fleet.report(leader, running=1)
    assert fleet.route(PREFIX)[0] != leader


@pytest.mark.parametrize("transport", ["tcp", None])
def test_a_hot_prefix_spreads_evenly(transport):
    fleet, load = Fleet("d0 d1 d2 d3", transport=transport), Counter()
    for number in range(400):
        load[fleet.route(PREFIX + [number] * 20, book=True)[0]] += 1
        fleet.prompts_end()
    assert max(load.values()) - min(load.values()) <= 2
    assert fleet.computed == len(PREFIX) * (1 if transport else 4) + 400 * 20


def test_new_prompts_fill_every_cache_even_one_at_a_time():
    fleet = Fleet("d0 d1 d2 d3")
    for number in range(400):
        name = fleet.route([number] * 2000)[0]
        fleet.report(name, prompt_tokens_computed=fleet.members[name].status.prompt_tokens_computed + 2000)
    computed = [member.status.prompt_tokens_computed for member in fleet.members.values()]
    assert max(computed) <= 1.1 * min(computed)


def test_gateways_agree_whatever_the_order_in_which_they_met_the_workers():
    one, other = Fleet("p0 p1 p2 d0 d1 d2"), Fleet("d2 p1 d0 p2 p0 d1")
    routes = [one.route([number] * 500 + [1] * 40) for number in range(60)]
    assert routes == [other.route([number] * 500 + [2] * 40) for number in range(60)]
    assert {name for route in routes for name in route[:2]} == set(one.members)


def test_round_robin_takes_turns_and_never_fetches():
    fleet = Fleet("p0 p1 d0 d1 d2", "round-robin")
    routes = []
    for number in range(6):
        routes.append(fleet.route(PREFIX + [number] * 40, "always", book=True))
        fleet.answers_end()
    assert routes == [(f"d{turn % 3}", f"p{turn % 2}", None) for turn in range(6)]


def test_a_worker_whose_fetches_keep_failing_computes_for_itself_and_is_tried_again_later():
    fleet = Fleet("p0 d0")
    for failures, prefill in ((1, "p0"), (2, "p0"), (3, None)):
        fleet.report("d0", fetch_failures_by_reason={"timeout": failures, "not_held": 50})
        assert fleet.route([*PREFIX, 1]) == ("d0", prefill, None)
    for _ in range(30):
        fleet.report("d0")
    assert fleet.route([*PREFIX, 1]) == ("d0", "p0", None)


def test_a_burst_stays_together_when_its_first_request_is_cancelled():
    fleet = Fleet("d0 d1 d2 d3")
    (worker, *_), *_ = (fleet.route([*PREFIX, *[number] * 40], book=True) for number in range(4))
    leader = fleet.bookings.pop(0)
    leader.member.release(leader)
    assert fleet.router.table["queued_tokens"].sum() == len(PREFIX) + 3 * 40
    assert {fleet.route([*PREFIX, *[number] * 40], book=True)[0] for number in range(4, 12)} == {worker}
    fleet.answers_end()
    assert not fleet.router.coming
    assert not fleet.router.table["queued_tokens"].any()


def test_a_prefill_worker_that_has_left_dns_gets_no_work_even_as_the_last():
    fleet = Fleet("p0 d0")
    fleet.members["p0"].set("listed", False)
    assert fleet.route([*PREFIX, 1], "always") == ("d0", None, None)


@pytest.mark.parametrize("disaggregate", ["auto", "always"])
def test_a_request_does_not_wait_for_a_seat_beside_its_pages_while_another_worker_is_idle(disaggregate):
    fleet = Fleet("p0 d0 d1", seats=1)
    fleet.hold("d0", PREFIX)
    fleet.report("d0", running=1)
    assert fleet.route([*PREFIX, *[1] * 40], disaggregate)[0] == "d1"
