import asyncio
import json

import openai
import pytest

from kvferry_gateway import fleet, generation, worker
from kvferry_protocol.messages import Accepted, Cancel, Failed, Fill, Generate, Source
from tests.gateway.scripted import token_at
from tests.gateway.waiting import until

LONG = list(range(100, 613))


def cached_tokens(reply):
    return reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"]


async def read_tokens(lines, count=None):
    """The token ids of a stream's next events, and its last event."""
    tokens, last = [], None
    async for line in lines:
        if line.startswith("data: {"):
            last = json.loads(line.removeprefix("data: "))
            tokens += [token for choice in last.get("choices", []) for token in choice["token_ids"]]
            if len(tokens) == count:
                break
    return tokens, last


def stream(gateway, prompt, **fields):
    body = {"prompt": prompt, "stream": True, "return_token_ids": True, "stream_options": {"include_usage": True}}
    return gateway.http.stream("POST", "/v1/completions", json=body | fields)


async def test_prefill_fills_all_but_the_last_token_and_decode_is_sent_to_it(start_gateway, prefill, decode):
    gateway = await start_gateway(prefill, decode)
    reply = await gateway.complete(LONG, max_tokens=1)
    assert reply.json()["usage"]["completion_tokens"] == 1
    [fill], [request] = prefill.got(Fill), decode.got(Generate)
    assert (fill.tokens, request.tokens) == (LONG[:-1], LONG)
    assert (fill.id, fill.salt) == (request.id, request.salt)
    assert request.source == Source(prefill.id, "127.0.0.1", prefill.port)
    await until(lambda: prefill.got(Cancel) == decode.got(Cancel) == [Cancel(request.id)])


async def test_decode_hears_nothing_until_prefill_accepts(start_gateway, prefill, decode):
    prefill.instead = lambda request: []
    gateway = await start_gateway(prefill, decode)
    reply = asyncio.create_task(gateway.complete(LONG))
    await until(lambda: prefill.got(Fill))
    await asyncio.sleep(0.05)
    assert not decode.received
    prefill.send(Accepted(prefill.got(Fill)[0].id))
    assert (await reply).status_code == 200


@pytest.mark.parametrize(
    ("policy", "length", "filled"),
    [("auto", 40, False), ("always", 17, True), ("always", 16, False), ("never", 500, False)],
)
async def test_the_policy_decides_who_computes_the_prompt(start_gateway, prefill, decode, policy, length, filled):
    gateway = await start_gateway(prefill, decode, disaggregate=policy)
    await gateway.complete(LONG[:length])
    assert (bool(prefill.got(Fill)), bool(decode.got(Generate)[0].source)) == (filled, filled)


@pytest.mark.parametrize(("at_prefill", "at_decode", "cached"), [(0, 512, 0), (256, 512, 256), (512, 32, 32)])
async def test_a_handover_is_not_a_cache_hit(start_gateway, prefill, decode, at_prefill, at_decode, cached):
    prefill.resumed_tokens, decode.resumed_tokens = at_prefill, at_decode
    assert cached_tokens(await (await start_gateway(prefill, decode)).complete(LONG)) == cached


async def test_a_prompt_that_decode_holds_skips_prefill(start_gateway, prefill, decode):
    gateway = await start_gateway(prefill, decode)
    await gateway.complete(LONG)
    decode.resumed_tokens = 512
    assert cached_tokens(await gateway.complete([*LONG, 7, 8, 9])) == 512
    assert len(prefill.got(Fill)) == 1


@pytest.mark.parametrize("fault", ["refuses", "is silent", "dies"])
async def test_decode_does_the_work_when_prefill(start_gateway, prefill, decode, monkeypatch, fault):
    monkeypatch.setattr(generation, "ACCEPT_SECONDS", 0.2 if fault == "is silent" else 600)
    prefill.instead = {
        "refuses": lambda request: [Failed(request.id, "too_long", "no room")],
        "is silent": lambda request: [],
        "dies": lambda request: prefill.die() or [],
    }[fault]
    reply = await (await start_gateway(prefill, decode)).complete(LONG)
    assert (reply.status_code, len(prefill.got(Fill)), decode.got(Generate)[0].source) == (200, 1, None)


@pytest.mark.parametrize("difference", [{"fingerprint": "weights-b"}, {"transport": None}, {"max_model_len": 256}])
async def test_an_unsuitable_prefill_worker_is_never_a_source(start_gateway, start_worker, decode, difference):
    prefill = await start_worker("prefill", **difference)
    await (await start_gateway(prefill, decode, disaggregate="always")).complete(LONG)
    assert (prefill.received, decode.got(Generate)[0].source) == ([], None)


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("moment", ["before prefill accepts", "before the first token", "mid-answer"])
async def test_hanging_up_cancels_at_both_workers(start_gateway, prefill, decode, streamed, moment):
    prefill.pause_after, decode.pause_after = 0, 3 if moment == "mid-answer" else 0
    if moment == "before prefill accepts":
        prefill.instead = lambda request: []
    gateway = await start_gateway(prefill, decode)
    request = asyncio.create_task(gateway.complete(LONG, stream=streamed))
    await until(lambda: prefill.received if prefill.instead else decode.received)
    request.cancel()
    await until(lambda: prefill.got(Cancel) == decode.got(Cancel) == [Cancel(prefill.got(Fill)[0].id)])
    assert 'status="499",tenant="anonymous"} 1' in (await gateway.http.get("/metrics")).text


async def test_a_cancelled_prompt_is_not_believed_to_be_cached(start_gateway, prefill, decode):
    prefill.pause_after = decode.pause_after = 0
    gateway = await start_gateway(prefill, decode)
    async with stream(gateway, LONG):
        pass
    await until(lambda: decode.got(Cancel))
    prefill.pause_after = decode.pause_after = None
    await gateway.complete(LONG)
    assert len(prefill.got(Fill)) == 2


@pytest.mark.parametrize("fault", ["dies", "freezes"])
async def test_a_stream_goes_on_elsewhere_when_its_worker(start_gateway, start_worker, decode, monkeypatch, fault):
    monkeypatch.setattr(worker, "SILENCE_SECONDS", 1.5)
    stranger, spare = await start_worker("decode", fingerprint="weights-b"), await start_worker("decode")
    gateway = await start_gateway(decode, stranger, spare)
    for other in (stranger, spare):
        other.report(running=5 if other is spare else 1)
    await until(lambda: sum(known.status.running for known in gateway.service.fleet.workers.values()) == 6)

    decode.pause_after, spare.resumed_tokens = 3, 16
    async with stream(gateway, LONG[:20], max_tokens=10) as response:
        lines = response.aiter_lines()
        before, _ = await read_tokens(lines, 3)
        if fault == "dies":
            decode.die()
        decode.frozen = True
        after, last = await read_tokens(lines)
    seed = decode.got(Generate)[0].sampling.seed
    assert before + after == [token_at(position, seed) for position in range(20, 30)]
    assert spare.got(Generate)[0].tokens == LONG[:20] + before
    assert not stranger.received
    assert last["usage"] == {
        "prompt_tokens": 20,
        "completion_tokens": 10,
        "total_tokens": 30,
        "prompt_tokens_details": {"cached_tokens": 0},
    }


async def test_a_request_waits_for_its_only_worker_to_restart(gateway, decode, start_worker, monkeypatch):
    monkeypatch.setattr(fleet, "WORKER_WAIT_SECONDS", 0)
    decode.pause_after = 2
    reply = asyncio.create_task(gateway.complete("a"))
    await until(lambda: decode.received)
    decode.die()
    await gateway.sees()
    await start_worker("decode", port=decode.port)
    assert (await reply).json()["usage"]["completion_tokens"] == 16


async def test_with_no_worker_left_a_stream_ends_in_an_error(start_gateway, decode, monkeypatch):
    monkeypatch.setattr(fleet, "WORKER_WAIT_SECONDS", 0.1)
    gateway = await start_gateway(decode, restart_timeout=0.2)
    decode.pause_after = 1
    messages = [{"role": "user", "content": "Hello"}]
    chunks = await gateway.client.chat.completions.create(model="smol", messages=messages, stream=True)
    await anext(chunks)
    decode.die()
    with pytest.raises(openai.APIError, match="no decode worker"):
        await anext(chunks)
    assert (await gateway.complete("a")).status_code == 503


async def test_a_request_that_kills_workers_is_not_given_the_whole_fleet(start_gateway, start_worker):
    workers = [await start_worker("decode") for _ in range(4)]
    for victim in workers:
        victim.instead = lambda request, victim=victim: victim.die() or []
    gateway = await start_gateway(*workers)
    reply = await gateway.complete("a")
    assert (reply.status_code, reply.json()["error"]["code"]) == (503, "worker_lost")
    assert len(gateway.service.fleet.workers) == 1


async def test_an_answer_of_no_stated_length_can_go_to_a_worker_with_a_slightly_lower_limit(
    start_gateway, start_worker
):
    longest, other = [await start_worker("decode", max_model_len=limit) for limit in (8016, 8000)]
    gateway = await start_gateway(longest, other)
    longest.report(running=500, queued_tokens=10**6)
    await until(lambda: any(known.status.running for known in gateway.service.fleet.workers.values()))
    for each in (longest, other):
        each.answer = [100, 2]
    messages = [{"role": "user", "content": "Hello"}]
    await gateway.client.chat.completions.create(model="smol", messages=messages)
    assert (len(longest.got(Generate)), len(other.got(Generate))) == (0, 1)
    await gateway.complete([5] * 10, max_tokens=8006)
    assert (len(longest.got(Generate)), len(other.got(Generate))) == (1, 1)


async def test_a_request_for_captures_that_has_had_no_row_can_go_to_other_weights(start_gateway, start_worker):
    captures = {"routed_experts": (2, 2)}
    old, new = [await start_worker("decode", fingerprint=name, captures=captures) for name in ("old", "new")]
    gateway = await start_gateway(old, new)
    new.report(running=100, queued_tokens=100_000)
    await until(lambda: gateway.service.fleet.workers[new.id].status.running)
    old.instead = lambda request: [Failed(request.id, "draining", "draining")]
    new.instead = lambda request: [Failed(request.id, "invalid", "it reached the new weights")]
    reply = await gateway.complete(LONG, return_routed_experts=True)
    assert (len(old.got(Generate)), reply.json()["error"]["message"]) == (1, "it reached the new weights")
