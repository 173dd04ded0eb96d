import asyncio
import contextlib

import pytest

from kvferry_gateway import idle
from kvferry_protocol.messages import Generate, Output, Tokens
from tests.gateway.waiting import until

HEAD = b"GET /health HTTP/1.1\r\nHost: a\r\n"


@pytest.fixture
async def connect():
    async def connect(gateway, data=b""):
        reader, writer = await asyncio.open_connection("127.0.0.1", gateway.port)
        stack.callback(writer.close)
        writer.write(data)
        return reader, writer

    with contextlib.ExitStack() as stack:
        yield connect


async def rest_of(reader):
    async with asyncio.timeout(15):
        with contextlib.suppress(ConnectionError):
            return await reader.read()
    return b""


@contextlib.asynccontextmanager
async def answering(gateway, decode):
    """A request that lasts as long as the block, and must survive it."""
    decode.pause_after = 1
    reply = asyncio.create_task(gateway.complete("a"))
    await until(lambda: decode.got(Generate))
    yield
    decode.send(Tokens([Output(decode.got(Generate)[0].id, [2], "stop")]))
    assert (await reply).status_code == 200


async def test_a_connection_that_sends_no_whole_head_is_closed_however_it_trickles(
    gateway, decode, connect, monkeypatch
):
    refused_body = b"POST /absent HTTP/1.1\r\nContent-Length: 99999\r\n\r\n"
    async with answering(gateway, decode):
        monkeypatch.setattr(idle, "HEAD_SECONDS", 0.2)
        silent, _ = await connect(gateway)
        slow = [await connect(gateway, data) for data in (HEAD + b"X: ", HEAD + b"\r\n" + HEAD + b"X: ", refused_body)]
        ends = asyncio.gather(rest_of(silent), *(rest_of(reader) for reader, _ in slow))
        while not (await asyncio.wait([ends], timeout=0.02))[0]:
            for _, writer in slow:
                writer.write(b"a")
        await ends


async def test_a_long_answer_and_the_pause_after_it_are_not_timed(gateway, decode, connect, monkeypatch):
    monkeypatch.setattr(idle, "HEAD_SECONDS", 0.3)
    reader, writer = await connect(gateway, HEAD + b"\r\n")
    async with answering(gateway, decode):
        await rest_of((await connect(gateway))[0])
    writer.write(HEAD + b"Connection: close\r\n\r\n")
    assert (await rest_of(reader)).count(b"200 OK") == 2


async def test_past_the_limit_the_longest_idle_connection_makes_room(start_gateway, decode, connect, monkeypatch):
    monkeypatch.setattr(idle, "MAX_IDLE", 2)
    gateway = await start_gateway(decode)
    async with answering(gateway, decode):
        (first, _), _, (last, writer) = [await connect(gateway) for _ in range(3)]
        assert await rest_of(first) == b""
        writer.write(HEAD + b"Connection: close\r\n\r\n")
        assert b"200 OK" in await rest_of(last)


async def test_headers_are_limited_and_a_body_is_not_counted_with_them(gateway):
    assert (await gateway.complete("a", {"X": "a" * 60_000}, user="a" * 300_000)).status_code == 200
    reply = await gateway.http.get("/health", headers={"X": "a" * 2**16})
    assert (reply.status_code, reply.json()["error"]["code"]) == (431, "headers_too_large")
