"""Captures through a real gateway, from scripted workers that pause as real ones do."""

import asyncio
import random

import numpy as np
import pytest

from kvferry_gateway import capture_json, completions
from kvferry_gateway.captures import regroup, row_bytes
from kvferry_protocol.messages import (
    ROWS_BYTES,
    UNTAKEN_BYTES,
    Accepted,
    Cancel,
    Fill,
    Generate,
    Output,
    Rows,
    Taken,
    Tokens,
)
from tests.gateway.reading import captured, choices, events
from tests.gateway.waiting import until

INDICES, EXPERTS = "dsa_topk_indices", "routed_experts"
SMALL = {INDICES: (3, 7), EXPERTS: (3, 2)}
LARGE = {INDICES: (61, 2048)}  # DeepSeek V3.2's
BOTH = {"return_dsa_topk_indices": True, "return_routed_experts": True}
PROMPT = list(range(100, 140))


def rows_of(tokens, shape):
    """Each row is a function of its position and its token."""
    firsts = np.array(tokens, "<i4") * 1000 + np.arange(len(tokens), dtype="<i4")
    return firsts[:, None, None] - np.arange(shape[0] * shape[1], dtype="<i4").reshape(shape)


def untaken(worker, request_id):
    return worker.sent_bytes[request_id] - sum(taken.size for taken in worker.got(Taken) if taken.id == request_id)


@pytest.fixture
async def start_capturing(start_worker):
    tasks = []

    async def send_rows(worker, request, tokens, starts):
        for kind, start in starts.items():
            shape = worker.announce.captures[kind]
            rows, most = rows_of(tokens, shape), min(ROWS_BYTES // row_bytes(shape), 16)
            for first in range(start, len(tokens), most):
                await until(lambda: untaken(worker, request.id) <= UNTAKEN_BYTES)
                worker.send(message := Rows(request.id, kind, first, rows[first : first + most].tobytes()))
                worker.sent_bytes[request.id] += len(message.data)
            starts[kind] = max(start, len(tokens))

    async def answer(worker, request):
        tokens, starts = list(request.tokens), dict(request.captures)
        worker.sent_bytes[request.id] = 0
        worker.send(Accepted(request.id))
        await send_rows(worker, request, tokens, starts)
        for message in worker._replies(request):
            worker.send(message)
            if isinstance(message, Tokens) and not message.outputs[0].finish_reason:
                tokens += message.outputs[0].tokens
                await send_rows(worker, request, tokens, starts)

    async def start(shapes=SMALL, **options):
        worker = await start_worker("decode", captures=shapes, **options)
        worker.sent_bytes = {}
        worker.instead = lambda request: tasks.append(asyncio.create_task(answer(worker, request))) or []
        return worker

    yield start
    for task in tasks:
        task.cancel()


@pytest.fixture
async def decode(start_capturing):
    return await start_capturing()


async def checked(gateway, prompt, shapes=SMALL, **fields):
    """Ask for `shapes`, and check every choice's rows against its own tokens."""
    asks = {f"return_{kind}": True for kind in shapes}
    response = await gateway.complete(prompt, return_token_ids=True, **asks | fields)
    assert response.status_code == 200, response.text
    whole = not fields.get("stream")
    tokens = {}
    for document in [response.json()] if whole else events(response):
        for choice in document["choices"]:
            tokens.setdefault(choice["index"], choice.get("prompt_token_ids")).extend(choice["token_ids"])
    for kind, shape in shapes.items():
        for (start, rows), (_, own) in zip(captured(response, kind), sorted(tokens.items()), strict=True):
            assert start == fields.get("captures_start", 0)
            assert np.array_equal(rows, rows_of(own[:-1], shape)[start:])
    return response


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("prompt", "fields"),
    [
        (PROMPT, {}),
        ([7], {"max_tokens": 1}),
        ([PROMPT, PROMPT[:3]], {"n": 3}),
        (PROMPT, {"captures_start": 21, "logprobs": 1}),
        (PROMPT, {"captures_start": 45, "n": 2}),
        (PROMPT, {"captures_start": 500}),
        (PROMPT, {"echo": True, "max_tokens": 0, "logprobs": 1}),
        ([7], {"echo": True, "max_tokens": 0, "n": 2}),
        (PROMPT, {"echo": True, "logprobs": 0, "n": 2}),
    ],
)
async def test_each_choice_has_a_row_for_each_token_but_the_last(gateway, prompt, fields, stream):
    await checked(gateway, prompt, stream=stream, **fields)


@pytest.mark.parametrize("stream", [False, True])
async def test_rows_end_with_the_token_that_completes_a_stop_string(gateway, decode, tokenizer, stream):
    decode.answer = tokenizer.encode(" one two three four five six").ids
    response = await checked(gateway, PROMPT, max_tokens=6, stop="o thr", stream=stream)
    assert len(captured(response, INDICES)[0][1]) == len(PROMPT) + 2


@pytest.mark.parametrize("stream", [False, True])
async def test_a_chat_has_the_kind_that_it_asks_for_and_the_same_answer(gateway, decode, stream):
    body = {"messages": [{"role": "user", "content": "a\0b"}], "max_tokens": 4, "seed": 1, "stream": stream}
    plain = await gateway.http.post("/v1/chat/completions", json=body)
    asked = await gateway.http.post("/v1/chat/completions", json=body | {"return_routed_experts": True})
    assert [request.captures for request in decode.got(Generate)] == [{}, {EXPERTS: 0}]
    assert captured(asked, EXPERTS)[0][1].shape == (len(decode.got(Generate)[1].tokens) + 3, *SMALL[EXPERTS])
    assert INDICES not in asked.text
    assert [{name: choice[name] for name in choice if name != EXPERTS} for choice in choices(asked)] == choices(plain)


@pytest.mark.parametrize(("stream", "n"), [(False, 1), (True, 2)])
async def test_a_prompt_with_more_rows_than_a_worker_sends_untaken_is_answered(
    start_gateway, start_capturing, stream, n
):
    gateway = await start_gateway(await start_capturing(LARGE))
    prompt = list(range(2 + (UNTAKEN_BYTES + ROWS_BYTES) // row_bytes(LARGE[INDICES])))
    response = await checked(gateway, prompt, LARGE, max_tokens=2, stream=stream, n=n)
    if stream:
        assert max(map(len, response.content.split(b"\n"))) < 2**20 + 2**12
    assert (await gateway.http.get("/fleet")).json()["gateway"]["first_tokens"] == 1


@pytest.mark.parametrize("stream", [False, True])
async def test_pieces_join_whatever_their_size(gateway, monkeypatch, stream):
    monkeypatch.setattr(capture_json, "PIECE_BYTES", 3 * 23)  # less than a row of one kind, and two of the other
    await checked(gateway, PROMPT, stream=stream, n=2)


def test_regrouping_keeps_the_bytes():
    rng = random.Random(0)
    for _ in range(200):
        parts, size = [rng.randbytes(rng.randrange(12)) for _ in range(rng.randrange(6))], rng.randrange(1, 9)
        data = b"".join(parts)
        assert list(regroup(map(memoryview, parts), size)) == [data[at : at + size] for at in range(0, len(data), size)]


@pytest.mark.parametrize("prompts", [1, 2])
async def test_a_client_that_does_not_read_pauses_the_worker(start_gateway, start_capturing, prompts):
    decode = await start_capturing(LARGE)
    gateway = await start_gateway(decode)
    body = {"prompt": [list(range(200))] * prompts, "stream": True, "return_dsa_topk_indices": True}
    async with gateway.http.stream("POST", "/v1/completions", json=body):
        await until(lambda: sum(untaken(decode, id) > UNTAKEN_BYTES for id in decode.sent_bytes) == prompts)
        await asyncio.sleep(0.3)
        assert max(decode.sent_bytes.values()) < 2 * UNTAKEN_BYTES  # of 95 MiB; sockets hold a few
    await until(lambda: len(decode.got(Cancel)) == prompts)


@pytest.mark.parametrize("made", [0, 3])
@pytest.mark.parametrize("stream", [False, True])
async def test_another_worker_goes_on_from_the_rows_already_received(start_gateway, start_capturing, stream, made):
    workers = [await start_capturing() for _ in range(2)]
    for worker in workers:
        worker.pause_after = made
    gateway = await start_gateway(*workers)
    answer = asyncio.create_task(checked(gateway, PROMPT, stream=stream, captures_start=5))
    size = (len(PROMPT) + made - 5) * sum(map(row_bytes, SMALL.values()))
    await until(lambda: any(size in worker.sent_bytes.values() for worker in workers))
    second, first = sorted(workers, key=lambda worker: len(worker.received))
    second.pause_after = None
    first.die()
    await answer
    assert second.got(Generate)[0].captures == dict.fromkeys(SMALL, len(PROMPT) + made - 1)


async def test_only_workers_that_keep_a_kind_get_requests_for_it(start_gateway, start_worker, decode):
    off = [
        await start_worker(role, captures=dict.fromkeys(SMALL), max_model_len=8192) for role in ("decode", "prefill")
    ]
    prefill = await start_worker("prefill", captures=SMALL)
    gateway = await start_gateway(decode, prefill, *off, routing_policy="round-robin", disaggregate="always")
    for number in range(4):
        await checked(gateway, [number] * 100, captures_start=3)
    assert [fill.captures for fill in prefill.got(Fill)] == [dict.fromkeys(SMALL, 3)] * 4
    assert not any(worker.received for worker in off)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("shapes", "field", "words"),
    [
        ({INDICES: None, EXPERTS: (3, 2)}, "return_dsa_topk_indices", "--enable-return-dsa-topk-indices"),
        ({INDICES: (3, 7), EXPERTS: None}, "return_routed_experts", "--enable-return-routed-experts"),
        ({EXPERTS: (3, 2)}, "return_dsa_topk_indices", "has no sparse attention"),
    ],
)
async def test_a_kind_that_is_off_or_absent_is_refused(start_gateway, start_capturing, shapes, field, words, stream):
    decode = await start_capturing(shapes)
    response = await (await start_gateway(decode)).complete("a", stream=stream, **BOTH)
    assert (response.status_code, response.json()["error"]["param"], decode.received) == (400, field, [])
    assert words in response.json()["error"]["message"]


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        ("responses", {"return_routed_experts": True}),
        ("responses", {"return_dsa_topk_indices": True}),
        ("completions", {"captures_start": -1}),
        ("completions", {"captures_start": 2**31}),
    ],
)
async def test_bad_fields_are_refused_by_name(gateway, path, fields):
    response = await gateway.http.post(f"/v1/{path}", json={"input" if path == "responses" else "prompt": "a"} | fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, *fields)


async def test_a_whole_reply_past_the_limit_is_refused_before_any_work(gateway, decode, monkeypatch):
    monkeypatch.setattr(completions, "MAX_WHOLE_BYTES", 2 * 49 * sum(map(row_bytes, SMALL.values())) * 4 // 3)
    response = await gateway.complete(PROMPT, n=2, max_tokens=11, **BOTH)
    assert (response.status_code, response.json()["error"]["code"], decode.received) == (400, "reply_too_large", [])
    assert "set stream to true" in response.json()["error"]["message"]
    for way_out in ({"max_tokens": 10}, {"captures_start": 1}, {"stream": True}):
        await checked(gateway, PROMPT, **{"n": 2, "max_tokens": 11} | way_out)


@pytest.mark.parametrize(("start", "count"), [(1, 2), (0, 2)])
async def test_rows_that_a_worker_left_out_fail_the_request(gateway, decode, start, count):
    data = bytes(count * row_bytes(SMALL[EXPERTS]))
    decode.instead = lambda request: [
        Accepted(request.id),
        Rows(request.id, EXPERTS, start, data),
        Tokens([Output(request.id, [5], "length")]),
    ]
    assert (await gateway.complete([1, 2, 3], max_tokens=1, return_routed_experts=True)).status_code == 500
