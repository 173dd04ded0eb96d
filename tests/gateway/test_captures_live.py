"""A tiny DeepSeek V3.2's captures, through the gateway and real workers, against transformers' indexer and routers."""

import asyncio
from contextlib import AsyncExitStack
from types import SimpleNamespace

import httpx
import numpy as np
import pytest

from benchmarks.client import Client, open_session
from tests.engine.harness import SECRET, worker
from tests.families import save_family
from tests.gateway.reading import captured, choices, events
from tests.marks import needs_nixl
from tests.tiny_models import prompt_of, reference_captures

pytestmark = needs_nixl

TOP_K = 24
KINDS = ("dsa_topk_indices", "routed_experts")
ON = {f"enable_return_{kind}": True for kind in KINDS} | {"max_model_len": 512, "max_num_batched_tokens": 32}
ASK = {f"return_{kind}": True for kind in KINDS} | {"return_token_ids": True, "ignore_eos": True, "seed": 0}


@pytest.fixture(scope="module")
def deepseek(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deepseek")
    # A padding token's embedding is zero, so all its index scores would tie, and chats hold that token.
    return folder, save_family(folder, "deepseek_v32", TOP_K, pad_token_id=None)


@pytest.fixture
def gateway_of(start_gateway, deepseek):
    async def start(*clients):
        members = [SimpleNamespace(id=c.source.worker_id, address=f"{c.source.host}:{c.source.port}") for c in clients]
        return await start_gateway(*members, model=str(deepseek[0]), disaggregate="always", fleet_secret=SECRET)

    return start


def assert_like_reference(model, response, prompt, start=0):
    assert response.status_code == 200, response.text
    expected = [reference_captures(model, (prompt + choice["token_ids"])[:-1]) for choice in choices(response)]
    for kind in KINDS:
        for (first, rows), reference in zip(captured(response, kind), expected, strict=True):
            assert first == start
            np.testing.assert_array_equal(np.sort(rows), np.sort(reference[kind][start:]))


def cached_tokens(response):
    return response.json()["usage"]["prompt_tokens_details"]["cached_tokens"]


async def test_rows_equal_the_references_however_the_prompt_came_to_decode(gateway_of, deepseek):
    folder, model = deepseek
    async with worker(folder, "prefill", **ON) as prefill, worker(folder, **ON) as decode:
        gateway = await gateway_of(prefill, decode)

        async def ask(prompt, **fields):
            response = await gateway.complete(prompt, **ASK | {"max_tokens": 6} | fields)
            assert_like_reference(model, response, prompt, fields.get("captures_start", 0))
            return response

        prompt = prompt_of(100)
        assert cached_tokens(await ask(prompt)) == 0
        assert (await decode.settle()).prompt_tokens_computed == 4  # the rest was handed over
        assert cached_tokens(await ask(prompt)) == 96
        await ask(prompt, captures_start=37, stream=True)
        await ask(prompt, captures_start=103)
        await ask(prompt, captures_start=400)
        await ask(prompt, echo=True, logprobs=0, max_tokens=0)
        await ask(prompt_of(70, 1), n=3, stream=True)
        await ask(prompt_of(70, 2), captures_start=50, n=2)
        await ask(prompt_of(5, 3))

        await gateway.complete(prompt_of(70, 4), max_tokens=1)
        assert cached_tokens(await ask(prompt_of(70, 4))) == 0  # its pages had no captures

        messages = [{"role": "user", "content": "Name a planet."}]
        chat = {"messages": messages, "max_tokens": 20, "logit_bias": {"260": 100}, **ASK}  # " the" tokenizes back
        first = await gateway.http.post("/v1/chat/completions", json=chat)
        assert_like_reference(model, first, first.json()["prompt_token_ids"])
        messages += [choices(first)[0]["message"], {"role": "user", "content": "And another."}]
        known = len(captured(first, KINDS[0])[0][1])
        for start in (0, known):
            second = await gateway.http.post("/v1/chat/completions", json=chat | {"captures_start": start})
            assert_like_reference(model, second, second.json()["prompt_token_ids"], start)
            assert cached_tokens(second) >= known // 16 * 16

        async with open_session() as session:
            client = await Client.connect(session, f"http://127.0.0.1:{gateway.port}", captures=KINDS)
            assert len((await client.complete("a b c " * 30, 1)).chunk_seconds) == 1
        await decode.settle()
        await prefill.settle()


async def test_rows_go_on_when_the_decode_worker_is_lost_mid_stream(gateway_of, deepseek):
    folder, model = deepseek
    prompt = prompt_of(40)
    async with worker(folder, **ON) as second, AsyncExitStack() as first_alive:
        first = await first_alive.enter_async_context(worker(folder, **ON))
        gateway = await gateway_of(first, second)
        members = gateway.service.fleet.workers
        members[second.source.worker_id].member.set("listed", False)  # so that it is the second choice
        body = {"prompt": prompt, "max_tokens": 200, "stream": True, **ASK}
        async with gateway.http.stream("POST", "/v1/completions", json=body) as stream:
            chunks, content = stream.aiter_bytes(), b""
            while content.count(b"\n\n") < 8:
                content += await anext(chunks)
            await first_alive.aclose()
            async with asyncio.timeout(60):
                content += b"".join([chunk async for chunk in chunks])
        response = httpx.Response(200, headers={"content-type": "text/event-stream"}, content=content)
        assert all("error" not in event for event in events(response))
        assert_like_reference(model, response, prompt)
        assert 0 < (await second.settle()).generation_tokens < 200
