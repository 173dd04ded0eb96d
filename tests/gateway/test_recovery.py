import asyncio
import time

import pytest

from kvferry_gateway import fleet, generation, suspects, worker
from kvferry_gateway.notices import STREAM
from kvferry_gateway.suspects import Conduct, Suspects
from kvferry_protocol.messages import Accepted, Cancel, Failed, Fill, Filled, Generate, Output, Source, Started, Tokens
from tests.gateway.scripted import token_at
from tests.gateway.test_handover import LONG, read_tokens, stream
from tests.gateway.waiting import until
from tests.redis_server import RedisServer

PROMPT, POISON = LONG[:40], [666] * 8


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(worker, "TICK_SECONDS", 0.02)
    monkeypatch.setattr(generation, "SETTLE_SECONDS", 0.02)
    monkeypatch.setattr(fleet, "RECONNECT_SECONDS", 0.01)
    monkeypatch.setattr(fleet, "RESOLVE_SECONDS", 0.02)


def ask(gateway, prompt=PROMPT, **fields):
    return asyncio.create_task(gateway.complete(prompt, **{"seed": 5, "return_token_ids": True} | fields))


def undisturbed(count=16, prompt=PROMPT):
    return [token_at(len(prompt) + index, 5) for index in range(count)]


async def tokens_of(asking):
    reply = await asking
    assert reply.status_code == 200, reply.text
    return reply.json()["choices"][0]["token_ids"]


def finish(scripted, made):
    """Send the rest of an answer of 16 tokens that has paused."""
    scripted.send(Tokens([Output(scripted.got(Generate)[-1].id, undisturbed()[made:], "length")]))


async def load(gateway, scripted, running=100):
    """Make routing avoid a worker."""
    scripted.report(running=running, queued_tokens=1000 * running)
    await until(lambda: gateway.service.fleet.workers[scripted.id].status.running == running)


async def drain(gateway, scripted):
    known = gateway.service.fleet.workers[scripted.id]
    scripted.report(draining=True)
    await until(lambda: known.draining)


async def restart(start_worker, scripted):
    scripted.die()
    return await start_worker(scripted.announce.role, port=scripted.port)


def dies_of_poison(scripted):
    def replies(request):
        return scripted.die() or [] if request.tokens[:8] == POISON else scripted._replies(request)

    scripted.instead = replies
    return scripted


@pytest.fixture
async def spare(start_worker):
    return await start_worker("decode")


async def test_a_request_with_every_sampling_option_outlives_its_worker(start_gateway, start_worker, decode):
    gateway = await start_gateway(decode)
    decode.instead = lambda request: decode.die() or []
    asking = ask(gateway, logit_bias={"7": 1, "3": -1}, stop_token_ids=[9, 4], min_p=0.1, presence_penalty=1)
    await until(lambda: decode.got(Generate))
    await start_worker("decode", port=decode.port)
    assert await tokens_of(asking) == undisturbed()


async def test_every_choice_of_every_prompt_goes_on_with_its_logprobs_and_echo(start_gateway, decode, spare):
    gateway = await start_gateway(decode, spare)
    await load(gateway, spare)
    prompts, fields = [PROMPT, LONG[50:70]], {"n": 3, "echo": True, "logprobs": 2, "max_tokens": 8}
    expected = (await ask(gateway, prompts, **fields)).json()
    decode.pause_after = 3
    asking = ask(gateway, prompts, **fields)
    known = gateway.service.fleet.workers[decode.id]
    await until(lambda: [job.made for job in known.jobs.values()] == [3] * 6)
    decode.die()
    reply = (await asking).json()
    assert (reply["choices"], reply["usage"]) == (expected["choices"], expected["usage"])
    assert [(request.answered, request.continued) for request in spare.got(Generate)] == [(3, True)] * 6


async def test_a_continuation_fetches_what_prefill_still_holds(start_gateway, prefill, decode, spare):
    gateway = await start_gateway(prefill, decode, spare)
    await load(gateway, spare)
    decode.pause_after = 3
    asking = ask(gateway, LONG)
    await until(lambda: prefill.got(Cancel))
    decode.die()
    assert await tokens_of(asking) == undisturbed(prompt=LONG)
    assert spare.got(Generate)[0].source.worker_id == prefill.id


async def test_a_continuation_asks_nothing_of_a_prefill_worker_that_is_quiet(
    start_gateway, prefill, decode, spare, monkeypatch
):
    monkeypatch.setattr(worker, "QUIET_SECONDS", 0.3)
    gateway = await start_gateway(prefill, decode, spare, disaggregate="always")
    await load(gateway, spare)
    decode.pause_after = 3
    asking = ask(gateway, LONG)
    await until(lambda: prefill.got(Cancel))
    prefill.frozen = True
    await until(lambda: gateway.service.fleet.workers[prefill.id].quiet)
    decode.die()
    await tokens_of(asking)
    assert (len(prefill.got(Fill)), spare.got(Generate)[0].source) == (1, None)


async def test_a_stalled_gateway_loses_no_worker(gateway, decode, monkeypatch):
    monkeypatch.setattr(worker, "SILENCE_SECONDS", 0.4)
    known = gateway.service.fleet.workers[decode.id]
    time.sleep(0.5)
    await tokens_of(ask(gateway))
    assert gateway.service.fleet.workers[decode.id] is known


async def test_a_busy_worker_is_passed_over_and_only_a_busy_fleet_refuses(start_gateway, prefill, decode, spare):
    gateway = await start_gateway(prefill, decode, spare, disaggregate="always")
    await load(gateway, spare)
    prefill.instead = decode.instead = lambda request: [Failed(request.id, "busy", "full")]
    assert await tokens_of(ask(gateway)) == undisturbed()
    assert [request.continued for each in (decode, spare) for request in each.got(Generate)] == [False, False]
    spare.instead = lambda request: [Accepted(request.id), Failed(request.id, "busy", "full")]
    reply = await ask(gateway)
    assert (reply.status_code, reply.headers["retry-after"]) == (429, "1")
    assert (len(decode.got(Generate)), len(spare.got(Generate))) == (2, 2)


async def test_a_stream_moves_with_its_pages_to_a_worker_that_joins_later(start_gateway, start_worker, decode, spare):
    spare.frozen = True
    gateway = await start_gateway(decode, workers=[decode.address, spare.address])
    decode.pause_after = 10
    async with stream(gateway, PROMPT, seed=5) as response:
        lines = response.aiter_lines()
        before, _ = await read_tokens(lines, 10)
        await drain(gateway, decode)
        assert (await gateway.http.get("/health")).status_code == 503
        assert [each["draining"] for each in (await gateway.http.get("/fleet")).json()["workers"]] == [True]

        spare.instead, spare.frozen = lambda request: [Accepted(request.id)], False
        spare.hang_up()
        await until(lambda: spare.got(Generate))
        [moved] = spare.got(Generate)
        assert (moved.source, moved.continued) == (Source(decode.id, "127.0.0.1", decode.port, 3), True)
        decode.send(Tokens([Output(decode.got(Generate)[0].id, undisturbed()[10:12])]))
        await asyncio.sleep(0.1)
        assert decode.connected and not decode.got(Cancel)

        spare.send(Started(moved.id, 48))
        finish(spare, 10)
        after, last = await read_tokens(lines)
    assert before + after == undisturbed()
    assert last["usage"]["prompt_tokens_details"] == {"cached_tokens": 0}
    await gateway.sees(spare)
    for _ in range(20):  # it still listens, as it does while another gateway needs it
        await asyncio.sleep(0.01)
        assert decode.id not in gateway.service.fleet.workers
    await gateway.sees(spare, await restart(start_worker, decode))


@pytest.mark.parametrize("fault", ["refuses", "dies", "is slow"])
async def test_a_stream_finishes_on_a_draining_worker_if_the_next_one(start_gateway, decode, spare, fault):
    gateway = await start_gateway(decode, spare)
    await load(gateway, spare)
    decode.pause_after = 3
    spare.instead = {
        "refuses": lambda request: [Failed(request.id, "too_long", "no room")],
        "dies": lambda request: spare.die() or [],
        "is slow": lambda request: [Accepted(request.id)],
    }[fault]
    asking = ask(gateway)
    await until(lambda: decode.received)
    await drain(gateway, decode)
    await until(lambda: spare.received)
    await asyncio.sleep(0.1)
    finish(decode, 3)
    assert await tokens_of(asking) == undisturbed()
    assert len(spare.got(Generate)) == 1
    await until(lambda: decode.id not in gateway.service.fleet.workers)


async def test_a_request_that_crosses_the_news_of_a_drain_goes_elsewhere(start_gateway, decode, spare):
    gateway = await start_gateway(decode, spare)
    await load(gateway, spare)
    decode.instead = lambda request: [Failed(request.id, "draining", "draining")]
    assert await tokens_of(ask(gateway)) == undisturbed()
    await gateway.sees(spare)


async def test_a_draining_prefill_worker_is_kept_until_decode_has_fetched(start_gateway, prefill, decode):
    gateway = await start_gateway(prefill, decode, disaggregate="always")
    prefill.pause_after, decode.instead = 0, lambda request: [Accepted(request.id)]
    asking = ask(gateway)
    await until(lambda: decode.received)
    [request], decode.instead = decode.received, None
    await drain(gateway, prefill)
    await tokens_of(ask(gateway, LONG))
    prefill.send(Filled(request.id))
    await asyncio.sleep(0.1)
    assert (len(prefill.received), prefill.id in gateway.service.fleet.workers) == (1, True)
    decode.send(Started(request.id, 32))
    await gateway.sees(decode)
    decode.send(Tokens([Output(request.id, undisturbed(), "length")]))
    assert await tokens_of(asking) == undisturbed()


async def test_a_stream_that_makes_progress_outlives_any_number_of_deaths(gateway, start_worker, decode):
    decode.pause_after = suspects.PROOF_TOKENS
    asking = ask(gateway, max_tokens=42)
    for _ in range(20):
        await until(lambda: decode.got(Generate))  # noqa: B023
        decode = await restart(start_worker, decode)
        decode.pause_after = suspects.PROOF_TOKENS
    assert await tokens_of(asking) == undisturbed(42)


async def test_a_request_is_not_blamed_for_connections_that_break(gateway, decode):
    decode.pause_after = 0
    asking = ask(gateway)
    for tries in range(1, 7):
        await until(lambda: len(decode.got(Generate)) == tries)  # noqa: B023
        decode.hang_up()
    decode.pause_after = None
    assert await tokens_of(asking) == undisturbed()


async def test_requests_that_share_every_crash_with_a_poison_are_answered(start_gateway, start_worker):
    workers = [await start_worker("decode") for _ in range(6)]
    gateway = await start_gateway(*workers)
    for place, scripted in enumerate(workers):
        await load(gateway, scripted, 50 * place)
        dies_of_poison(scripted)
    for scripted in workers[:2]:
        scripted.instead = lambda request: [Accepted(request.id)]
    prompts = [[number] * 8 for number in range(5)]
    innocents, poison = [ask(gateway, prompt) for prompt in prompts], ask(gateway, POISON)
    for scripted in workers[:2]:
        await until(lambda: len(scripted.got(Generate)) == 6)  # noqa: B023
        scripted.die()
    assert (await poison).json()["error"]["code"] == "worker_lost"
    assert [await tokens_of(asking) for asking in innocents] == [undisturbed(prompt=POISON)] * 5
    await gateway.sees(*workers[4:])


async def test_suspects_take_turns_on_the_only_worker(gateway, start_worker, decode):
    askings = [ask(gateway, [number] * 40) for number in range(3)]
    for _ in range(2):
        decode.pause_after = 0
        await until(lambda: len(decode.got(Generate)) == 3)  # noqa: B023
        decode = await restart(start_worker, decode)
    decode.pause_after = 0
    for turn in (1, 2, 3):
        await until(lambda: len(decode.got(Generate)) >= turn)  # noqa: B023
        await asyncio.sleep(0.05)
        assert len(decode.got(Generate)) == turn
        finish(decode, 0)
    assert [await tokens_of(asking) for asking in askings] == [undisturbed()] * 3


@pytest.mark.parametrize("symptom", ["kills after a token", "freezes"])
async def test_a_request_is_failed_that_each_time(start_gateway, start_worker, monkeypatch, symptom):
    workers = [await start_worker("decode") for _ in range(4)]
    gateway = await start_gateway(*workers)
    if symptom == "freezes":
        monkeypatch.setattr(worker, "SILENCE_SECONDS", 0.4)

    def replies(victim, request):
        yield Accepted(request.id)
        yield Tokens([Output(request.id, [7])])
        victim.frozen = True
        if symptom != "freezes":
            victim.die()

    for victim in workers:
        victim.instead = lambda request, victim=victim: replies(victim, request)
    assert (await ask(gateway)).json()["error"]["code"] == "worker_lost"
    assert sum(victim.frozen for victim in workers) == 3


async def test_the_choices_of_a_poison_cost_no_more_workers_than_one_does(start_gateway, start_worker):
    workers = [await start_worker("decode") for _ in range(6)]
    gateway = await start_gateway(*workers)
    for scripted in workers:
        scripted.pause_after = 1
    asking, known = ask(gateway, POISON, n=6), gateway.service.fleet.workers
    for _ in range(suspects.GUILTY_STRIKES):
        await until(lambda: sum(job.made for each in known.values() for job in each.jobs.values()) == 6)
        [victim] = [each for each in workers if each.id in known and known[each.id].jobs]
        victim.die()
        await until(lambda: victim.id not in known)  # noqa: B023
    assert (await asking).json()["error"]["code"] == "worker_lost"


async def test_a_stream_whose_moves_kill_workers_stays_on_the_draining_one(start_gateway, start_worker, decode):
    others = [dies_of_poison(await start_worker("decode")) for _ in range(4)]
    gateway = await start_gateway(decode, *others)
    for scripted in others:
        await load(gateway, scripted)
    decode.pause_after = 3
    asking = ask(gateway, POISON * 5)
    await until(lambda: decode.received)
    await drain(gateway, decode)
    await until(lambda: len(gateway.service.fleet.workers) <= 3)
    await asyncio.sleep(0.1)
    finish(decode, 3)
    assert await tokens_of(asking) == undisturbed()
    assert sum(len(each.got(Generate)) for each in others) == 2


def test_a_pardoned_suspect_keeps_no_other_from_its_worker():
    gateway = Suspects("secret")
    pardoned, other = Conduct(gateway, lambda: 1), Conduct(gateway, lambda: 2)
    for name in ("a", "b"):
        gateway.decode_crashed(name, [pardoned])
    pardoned.tried_on = "c"
    assert gateway.occupied(other) == {"c"}
    for name in ("a", "b"):
        gateway.pardon(name)
    assert not gateway.occupied(other)


async def test_a_request_that_kills_prefill_workers_learns_to_do_without(start_gateway, start_worker, decode):
    workers = [dies_of_poison(await start_worker("prefill")) for _ in range(3)]
    gateway = await start_gateway(decode, *workers, disaggregate="always")
    decode.instead = lambda request: [Failed(request.id, "invalid", "so that it caches nothing")]
    for _ in range(4):
        await ask(gateway, POISON * 5)
    assert (sum(len(each.got(Fill)) for each in workers), len(decode.got(Generate))) == (2, 4)


async def test_another_gateway_refuses_a_poison_and_redis_never_sees_it(start_gateway, start_worker, monkeypatch):
    workers = [dies_of_poison(await start_worker("decode")) for _ in range(4)]
    with RedisServer() as redis:
        first, second = [await start_gateway(*workers, redis_url=redis.url) for _ in range(2)]
        redis.client.xadd(STREAM, {b"notice": b"\xc1 damaged"})
        assert (await first.complete(POISON)).status_code == 503
        [digest] = first.service.fleet.suspects._records
        await until(lambda: second.service.fleet.suspects.get(digest).guilty)
        assert 0 < redis.client.ttl(STREAM) <= suspects.MEMORY_SECONDS
        assert not any(b"\xcd\x02\x9a" * 2 in fields[b"notice"] for _, fields in redis.client.xrange(STREAM))
        redis.freeze()
        for gateway in (first, second):
            assert (await gateway.complete(POISON)).json()["error"]["code"] == "worker_lost"
            await tokens_of(ask(gateway))
    assert sum(request.tokens == POISON for each in workers for request in each.got(Generate)) == 3

    monkeypatch.setattr(suspects, "MEMORY_SECONDS", 0)
    for each in workers:
        each.instead = None
    await tokens_of(ask(second, POISON))


def linked_gateways():
    first, second = Suspects("secret"), Suspects("secret")
    first.publish, second.publish = second.hear, first.hear
    return first, second


def test_strikes_add_up_over_retries_on_different_gateways():
    gateways = linked_gateways()
    for number in range(3):
        conduct = Conduct(gateways[number % 2], lambda: "poison")
        conduct.inherit()
        conduct.check()
        gateways[number % 2].decode_crashed(f"worker {number}", [conduct])
        conduct.close()
    assert all(gateway.get(conduct.digest).guilty for gateway in gateways)


def test_equal_requests_that_crashes_hit_side_by_side_have_one_strike():
    gateway = Suspects("secret")
    conducts = [Conduct(gateway, lambda: "popular") for _ in range(5)]
    for number, conduct in enumerate(conducts):
        gateway.decode_crashed(f"worker {number}", [conduct])
    assert len(gateway.get(conducts[0].digest).strikes) == 1


def test_of_two_gateways_suspects_one_goes_first():
    pairs = [(gateway, Conduct(gateway, lambda n=n: n)) for n, gateway in enumerate(linked_gateways())]
    for name in ("a", "b"):
        for gateway, conduct in pairs:
            gateway.decode_crashed(name, [conduct])
    later, sooner = sorted(pairs, key=lambda pair: pair[0].goes_first(pair[1]))
    assert (later[0].goes_first(later[1]), sooner[0].goes_first(sooner[1])) == (False, True)
    sooner[1].advance(suspects.PROOF_TOKENS, finished=False)
    assert later[0].goes_first(later[1])
