import asyncio

import pytest

from kvferry_gateway import completions
from kvferry_protocol.messages import Accepted, Failed, Generate, Output, Tokens
from tests.gateway.waiting import until

STREAM = {"prompt": "a", "stream": True}


@pytest.fixture(autouse=True)
def often(monkeypatch):
    monkeypatch.setattr(completions, "KEEP_ALIVE_SECONDS", 0.01)


async def said(lines):
    return [line async for line in lines if line and not line.startswith(":")]


async def test_a_queued_stream_sends_comments_until_its_tokens_come(gateway, decode):
    decode.instead = lambda request: [Accepted(request.id)]
    async with gateway.http.stream("POST", "/v1/completions", json=STREAM) as response:
        lines = response.aiter_lines()
        assert [await anext(lines) for _ in range(4)] == [": keep-alive", ""] * 2
        decode.send(Tokens([Output(decode.got(Generate)[0].id, [300], "length")]))
        answer, done = await said(lines)
    assert ('"length"' in answer, done) == (True, "data: [DONE]")


async def test_a_stream_that_waits_long_for_a_worker_begins_without_one(start_gateway, prefill, monkeypatch):
    monkeypatch.setattr(completions, "STATUS_SECONDS", 0)
    gateway = await start_gateway(prefill)
    async with gateway.http.stream("POST", "/v1/completions", json=STREAM) as response:
        assert (response.status_code, await anext(response.aiter_lines())) == (200, ": keep-alive")


async def test_a_grammar_that_fails_after_a_long_wait_is_the_streams_last_event(gateway, decode, monkeypatch):
    monkeypatch.setattr(completions, "STATUS_SECONDS", 0)
    decode.instead = lambda request: []
    async with gateway.http.stream("POST", "/v1/completions", json=STREAM | {"regex": "a+"}) as response:
        await until(lambda: decode.got(Generate))
        decode.send(Failed(decode.got(Generate)[0].id, "grammar", "it took too long"))
        error, done = await said(response.aiter_lines())
    assert ("it took too long" in error, done) == (True, "data: [DONE]")


async def test_a_grammar_that_fails_sooner_is_a_400_and_holds_up_no_other_request(gateway, decode):
    decode.instead = lambda request: []
    slow = asyncio.create_task(gateway.complete(**STREAM, regex="a+"))
    await until(lambda: decode.got(Generate))
    decode.instead = None
    assert (await gateway.complete("a")).status_code == 200
    await asyncio.sleep(5 * completions.KEEP_ALIVE_SECONDS)
    decode.send(Failed(decode.got(Generate)[0].id, "grammar", "it took too long"))
    assert ((await slow).status_code, (await slow).json()["error"]["message"]) == (400, "it took too long")
