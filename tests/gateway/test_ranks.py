"""A worker with data-parallel attention: the gateway is told of its first rank, and routes to all of them."""

import asyncio

import pytest

from kvferry_gateway import fleet, worker
from kvferry_protocol.messages import Generate
from tests.gateway.test_recovery import ask, drain, finish, quick, tokens_of, undisturbed  # noqa: F401
from tests.gateway.waiting import until


@pytest.fixture
def start_ranks(start_worker):
    async def start(port=0):
        ranks = [await start_worker("decode", port=port, rank=0), await start_worker("decode", rank=1)]
        for rank in ranks:
            rank.announce.rank_ports = [each.port for each in ranks]
        return ranks

    return start


@pytest.fixture
def gateway_of(start_gateway):
    def start(*workers):
        ranks = [rank for each in workers for rank in each]
        return start_gateway(*ranks, workers=[each[0].address for each in workers], routing_policy="round-robin")

    return start


def requests_at(ranks):
    return [len(rank.got(Generate)) for rank in ranks]


async def test_every_rank_gets_requests_and_a_successor_is_found_on_its_new_ports(start_ranks, gateway_of):
    ranks = await start_ranks()
    gateway = await gateway_of(ranks)
    for _ in range(4):
        assert await tokens_of(ask(gateway)) == undisturbed()
    assert requests_at(ranks) == [2, 2]
    shown = [
        (each["rank"], each["ranks"], each["port"]) for each in (await gateway.http.get("/fleet")).json()["workers"]
    ]
    assert shown == [(0, 2, ranks[0].port), (1, 2, ranks[1].port)]
    assert 'kvferry:workers{model_name="smol",role="decode"} 1.0' in (await gateway.http.get("/metrics")).text

    for rank in ranks:
        rank.die()
    await gateway.sees(*await start_ranks(ranks[0].port))


async def test_ranks_leave_dns_with_their_first(start_ranks, gateway_of, monkeypatch):
    old, new = await start_ranks(), await start_ranks()
    gateway = await gateway_of(old, new)

    async def resolve(name):
        return {name} - {("127.0.0.1", old[0].port)}

    monkeypatch.setattr(fleet, "resolve", resolve)
    await until(lambda: {each.id for each in gateway.service.fleet.able("decode")} == {rank.id for rank in new})
    for _ in range(4):
        await tokens_of(ask(gateway))
    assert requests_at(old + new) == [0, 0, 2, 2]


@pytest.mark.parametrize("fault", ["dies", "freezes"])
async def test_the_streams_of_every_rank_move_when_one(start_ranks, start_worker, gateway_of, monkeypatch, fault):
    ranks = await start_ranks()
    gateway = await gateway_of(ranks)
    for rank in ranks:
        rank.pause_after = 3
    askings = [ask(gateway) for _ in ranks]
    await until(lambda: requests_at(ranks) == [1, 1])
    if fault == "dies":
        ranks[1].die()
    else:
        monkeypatch.setattr(worker, "SILENCE_SECONDS", 0.4)
        ranks[1].frozen = True
    await gateway.sees()
    monkeypatch.setattr(worker, "SILENCE_SECONDS", 8)
    assert requests_at(ranks) == [1, 1]

    for rank in ranks:
        rank.die()
    await start_worker("decode", port=ranks[0].port)
    assert [await tokens_of(asking) for asking in askings] == [undisturbed()] * 2


async def test_ranks_that_die_together_are_one_crash_and_suspects_are_not_tried_side_by_side(start_ranks, gateway_of):
    ranks = await start_ranks()
    gateway = await gateway_of(ranks)
    askings, crashed = [ask(gateway, [number] * 40) for number in range(2)], {}
    for rank in ranks:
        rank.pause_after = 0
    for _ in range(2):
        await until(lambda: sum(requests_at(ranks)) == 2)  # noqa: B023
        assert requests_at(ranks) == [1, 1]
        for rank in ranks:
            rank.die()
        crashed[ranks[0].id] = False  # neither request was the one likeliest cause
        ranks = await start_ranks(ranks[0].port)
        for rank in ranks:
            rank.pause_after = 0

    for turn in (1, 2):
        await until(lambda: sum(requests_at(ranks)) >= turn)  # noqa: B023
        await asyncio.sleep(0.1)
        assert sum(requests_at(ranks)) == turn
        assert [conduct.record.strikes for conduct in gateway.service.fleet.suspects.struck] == [crashed] * (3 - turn)
        for rank in ranks:
            if rank.got(Generate):
                finish(rank, 0)
    assert [await tokens_of(asking) for asking in askings] == [undisturbed()] * 2


async def test_a_rank_that_has_drained_is_let_go_while_another_finishes_its_stream(start_ranks, gateway_of):
    ranks = await start_ranks()
    gateway = await gateway_of(ranks)
    for rank in ranks:
        rank.pause_after = 3
    asking = ask(gateway)
    await until(lambda: any(requests_at(ranks)))
    idle, busy = sorted(ranks, key=lambda rank: len(rank.got(Generate)))
    await drain(gateway, idle)
    await drain(gateway, busy)
    await until(lambda: not idle.connected)
    await gateway.sees(busy)
    finish(busy, 3)
    assert await tokens_of(asking) == undisturbed()
    await gateway.sees()


async def test_the_port_of_a_later_rank_is_refused_by_name(start_ranks, start_gateway, caplog):
    ranks = await start_ranks()
    gateway = await start_gateway(workers=[ranks[1].address])
    await until(lambda: f"port {ranks[1].port} belongs to rank 1 of a worker" in caplog.text)
    assert not gateway.service.fleet.workers
