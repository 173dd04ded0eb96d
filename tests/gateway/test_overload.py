"""Full queues, and clients that stop sending or reading, against a real gateway."""

import asyncio
import contextlib
import json
import socket
import threading

import pytest

from kvferry_gateway import admission, answers, completions, readers
from kvferry_gateway.answers import Answer
from kvferry_gateway.requests import CompletionBody, parse
from kvferry_protocol.messages import Accepted, Cancel, Failed, Generate, Output, Tokens
from tests.gateway.scripted import score_at
from tests.gateway.waiting import until

ONE, TWO = ({"Authorization": f"Bearer {key}"} for key in ("key-one", "key-two"))


@pytest.fixture
async def gateway(start_gateway, decode, monkeypatch):
    def with_small_buffers(address, create=socket.create_server):
        listener = create(address)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2**14)  # or a test must fill megabytes
        return listener

    monkeypatch.setattr(socket, "create_server", with_small_buffers)
    gateway = await start_gateway(decode, api_key=["key-one", "key-two"])
    yield gateway
    bounds = gateway.service.admission
    quotas = bounds.requests, bounds.body_bytes, bounds.choices, bounds.prompt_tokens
    await until(lambda: not any(quota.total for quota in quotas))


@contextlib.asynccontextmanager
async def sending(gateway, body, withheld=0):
    """A client of the first tenant that sends all but `withheld` bytes, and reads only when told to."""
    data = json.dumps(body).encode()
    head = "POST /v1/completions HTTP/1.1\r\nHost: 127.0.0.1\r\nAuthorization: Bearer key-one\r\n"
    with socket.socket() as client:
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**14)
        client.connect(("127.0.0.1", gateway.port))
        client.sendall(f"{head}Content-Length: {len(data)}\r\n\r\n".encode() + data[: len(data) - withheld])
        client.setblocking(False)
        yield client


async def read_until(client, end=None):
    data = bytearray()
    with contextlib.suppress(ConnectionResetError):
        while not (end and data.endswith(end)) and (part := await asyncio.get_running_loop().sock_recv(client, 2**20)):
            data += part
    return data


async def feed_until_cancelled(decode, choices):
    """Send tokens with twenty alternatives each, far more than sockets hold."""
    async with asyncio.timeout(20):
        while len(decode.got(Cancel)) < choices:
            ids = [request.id for request in decode.got(Generate)[:choices]]
            decode.send(Tokens([Output(id, [300] * 30, None, [score_at(1, 20)] * 30) for id in ids]))
            await asyncio.sleep(0.005)


def fill_up(decode):
    """From now on the worker takes only what it must."""
    decode.instead = lambda request: decode._replies(request) if request.continued else [Failed(request.id, "busy", "")]


async def refusals(gateway, queue):
    lines = (await gateway.http.get("/metrics")).text.splitlines()
    return sum(float(line.split()[-1]) for line in lines if "refusals_total{" in line and f'"{queue}"' in line)


@pytest.mark.parametrize("stream", [False, True])
async def test_a_full_worker_means_a_429_that_says_when_to_retry(gateway, decode, stream):
    fill_up(decode)
    response = await gateway.complete("a", ONE, stream=stream)
    assert (response.status_code, response.json()["error"]["code"]) == (429, "overloaded")
    assert 1 <= int(response.headers["Retry-After"]) <= 60
    assert await refusals(gateway, "workers") == 1


async def test_only_a_requests_first_choice_can_be_refused(gateway, decode):
    response = await gateway.complete([[5], [6], [7]], ONE, n=2, max_tokens=2)
    assert len(response.json()["choices"]) == 6
    assert [request.continued for request in decode.got(Generate)] == [False] + [True] * 5
    assert {request.tenant for request in decode.got(Generate)} == {
        (await gateway.http.get("/fleet", headers=ONE)).json()["tenant"]
    }


async def test_a_caller_that_paces_itself_is_never_refused(gateway, decode):
    fill_up(decode)
    with contextlib.closing(Answer(gateway.service, parse(CompletionBody, {"prompt": [5]}), "id", b"")) as answer:
        await answer.start()
        assert (await answer.next())[0].tokens


async def test_after_a_refusal_a_tenant_is_refused_unread_until_one_of_its_requests_ends(gateway, decode, monkeypatch):
    monkeypatch.setattr(admission, "SHED_SECONDS", 600)
    decode.pause_after = 1
    async with sending(gateway, {"prompt": "a", "stream": True}) as client:
        await asyncio.get_running_loop().sock_recv(client, 1)
        fill_up(decode)
        assert [(await gateway.complete("a", ONE)).status_code for _ in range(3)] == [429] * 3
        assert len(decode.got(Generate)) == 2
        decode.instead = decode.pause_after = None
        assert (await gateway.complete("a", TWO)).status_code == 200
    await until(lambda: not gateway.service.admission.choices.total)
    assert (await gateway.complete("a", ONE)).status_code == 200


@pytest.mark.parametrize(
    ("bound", "most", "queue"),
    [
        ("requests", 1, "intake"),
        ("body_bytes", 500, "intake"),
        ("choices", 4, "choices"),
        ("prompt_tokens", 99, "choices"),
    ],
)
async def test_a_tenant_that_fills_a_bound_of_the_gateway_shuts_out_only_itself(gateway, decode, bound, most, queue):
    quota = getattr(gateway.service.admission, bound)
    quota.most = most
    decode.instead = lambda request: [Accepted(request.id)]
    async with sending(gateway, {"prompt": [5] * 300, "n": 4}, withheld=queue == "intake"):
        await until(lambda: quota.total >= most and (queue == "intake" or decode.got(Generate)))
        decode.instead = None
        assert [(await gateway.complete("a", key)).status_code for key in (ONE, TWO)] == [429, 200]
    assert await refusals(gateway, queue) == 1


async def test_a_tenants_bodies_wait_for_threads_behind_each_other_and_not_ahead_of_others(gateway):
    order, gate = [], threading.Event()

    async def work(tenant):
        with gateway.service.admission.enter(tenant) as ticket:
            ticket.received(2**20)
            await ticket.run(lambda: gate.wait() and order.append(tenant))

    tasks = [asyncio.create_task(work(tenant)) for tenant in ["flood"] * 10 + ["other"]]
    await asyncio.sleep(0)
    gate.set()
    await asyncio.gather(*tasks)
    assert order.index("other") == 2


async def test_a_body_that_never_ends_gets_a_408_and_loses_its_connection(gateway, monkeypatch):
    monkeypatch.setattr(completions, "BODY_SECONDS", 0.05)
    async with sending(gateway, {"prompt": "a"}, withheld=1) as client:
        reply = await read_until(client)
    assert reply.startswith(b"HTTP/1.1 408")
    assert b"body_timeout" in reply


async def test_a_client_that_stops_reading_is_dropped_and_its_work_cancelled(gateway, decode, monkeypatch):
    monkeypatch.setattr(readers, "READ_SECONDS", 0.1)
    decode.instead = lambda request: [Accepted(request.id)]
    async with sending(gateway, {"prompt": "a", "stream": True, "logprobs": 20}) as client:
        await feed_until_cancelled(decode, 1)
        assert b"[DONE]" not in await read_until(client)


async def test_choices_that_pile_up_unread_are_stopped_and_the_stream_says_why(gateway, decode, monkeypatch):
    monkeypatch.setattr(completions, "STALL_SECONDS", 0.02)
    monkeypatch.setattr(answers, "MAX_UNREAD_BYTES", 2**20)
    decode.instead = lambda request: [Accepted(request.id)]
    async with sending(gateway, {"prompt": "a", "stream": True, "logprobs": 20, "n": 2}) as client:
        await feed_until_cancelled(decode, 2)
        decode.instead = None
        assert (await gateway.complete("a", ONE)).status_code == 200
        assert b"slow_reader" in (await read_until(client, b"\r\n0\r\n\r\n"))[-400:]
