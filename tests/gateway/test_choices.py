import asyncio
import contextlib

import pytest

from kvferry_gateway.answers import Answer
from kvferry_gateway.requests import CompletionBody, parse
from kvferry_protocol.messages import Accepted, Cancel, Failed, Fill, Generate, Output, Tokens
from tests.gateway.reading import choices, events
from tests.gateway.scripted import token_at
from tests.gateway.waiting import until

LONG = list(range(100, 613))


async def test_a_prompt_is_filled_and_counted_once_for_all_its_choices(start_gateway, start_worker, prefill):
    decodes = [await start_worker("decode") for _ in range(2)]
    for decode in decodes:
        decode.resumed_tokens = 512
    gateway = await start_gateway(prefill, *decodes, routing_policy="round-robin", disaggregate="always")
    reply = (await gateway.complete(LONG, n=4, max_tokens=3)).json()
    assert [choice["index"] for choice in reply["choices"]] == [0, 1, 2, 3]
    assert reply["usage"] == {
        "prompt_tokens": 513,
        "completion_tokens": 12,
        "total_tokens": 525,
        "prompt_tokens_details": {"cached_tokens": 0},
    }
    unused, requests = sorted((decode.got(Generate) for decode in decodes), key=len)
    assert (len(prefill.got(Fill)), unused) == (1, [])
    assert [bool(request.source) for request in requests] == [True, False, False, False]


async def test_each_choice_has_a_seed_that_follows_from_the_requests(gateway, decode):
    for seed in (1, 1, 2):
        await gateway.complete("a", n=3, seed=seed)
    seeds = [request.sampling.seed for request in decode.got(Generate)]
    assert (seeds[0], seeds[6], len(set(seeds))) == (1, 2, 6)
    assert seeds[:3] == seeds[3:6]


async def test_choices_come_in_the_order_of_their_prompts_streamed_or_not(gateway):
    prompts = [[5, 6, 7], [8], [9, 10]]
    whole, streamed = [
        await gateway.complete(prompts, n=2, seed=3, return_token_ids=True, stream=stream) for stream in (False, True)
    ]
    assert choices(whole) == choices(streamed)
    assert [choice["prompt_token_ids"] for choice in choices(whole)] == [p for p in prompts for _ in range(2)]
    assert [choice["token_ids"][0] for choice in choices(whole)[::2]] == [token_at(len(p), 3) for p in prompts]
    assert (whole.json()["usage"]["prompt_tokens"], whole.json()["usage"]["completion_tokens"]) == (6, 96)


async def test_other_work_goes_on_while_many_prompts_are_routed(gateway, decode):
    [worker] = gateway.service.fleet.workers.values()
    decode.pause_after, routed = 0, set()
    with contextlib.closing(Answer(gateway.service, parse(CompletionBody, {"prompt": [[5]] * 8}), "id", b"")) as answer:
        starting = asyncio.create_task(answer.start())
        while not starting.done():
            routed.add(worker.member.own_queued_tokens)
            await asyncio.sleep(0)
        await starting
    assert routed == set(range(9))


async def test_an_early_failure_leaves_the_later_prompts_unsent(gateway, decode):
    decode.instead = lambda request: [Failed(request.id, "invalid", "no")]
    assert (await gateway.complete([[5]] * 1024)).status_code == 400
    await until(lambda: len(decode.got(Cancel)) == len(decode.got(Generate)))
    assert len(decode.got(Generate)) < 1024


async def test_every_choice_of_a_streamed_chat_opens_with_its_role(gateway):
    body = {"messages": [{"role": "user", "content": "Hi"}], "n": 3, "max_tokens": 2, "stream": True}
    reply = await gateway.http.post("/v1/chat/completions", json=body)
    assert [choice["delta"]["role"] for choice in choices(reply)] == ["assistant"] * 3


async def test_a_choice_that_meets_a_stop_string_ends_alone(gateway, decode, tokenizer):
    [stop], [other] = tokenizer.encode("!").ids, tokenizer.encode("a").ids
    decode.instead = lambda request: [
        Accepted(request.id),
        Tokens([Output(request.id, [stop if request.sampling.seed == 1 else other])]),
    ]
    reply = asyncio.create_task(gateway.complete("a", n=2, seed=1, stop="!"))
    await until(lambda: len(decode.got(Generate)) == 2 and decode.got(Cancel))
    first, second = decode.got(Generate)
    assert decode.got(Cancel) == [Cancel(first.id)]
    decode.send(Tokens([Output(second.id, [other], "length")]))
    assert [(choice["text"], choice["finish_reason"]) for choice in choices(await reply)] == [
        ("", "stop"),
        ("aa", "length"),
    ]


async def test_hanging_up_cancels_every_choice(gateway, decode):
    decode.pause_after = 1
    reply = asyncio.create_task(gateway.complete(["a", "b"], n=3))
    await until(lambda: len(decode.got(Generate)) == 6)
    reply.cancel()
    await until(lambda: {c.id for c in decode.got(Cancel)} == {request.id for request in decode.got(Generate)})


@pytest.mark.parametrize("accepted", [False, True])
async def test_one_failed_prompt_fails_the_request_and_cancels_the_rest(gateway, decode, accepted):
    decode.instead = lambda request: [Accepted(request.id)] if accepted or request.tokens != [6] else []
    async with asyncio.TaskGroup() as tasks:
        body = {"prompt": [[5], [6], [7]], "stream": True}
        sent = gateway.http.send(gateway.http.build_request("POST", "/v1/completions", json=body), stream=True)
        response = tasks.create_task(sent)
        await until(lambda: len(decode.got(Generate)) == 3 and response.done() == accepted)
        decode.send(Failed(decode.got(Generate)[1].id, "grammar", "no token can follow"))
    reply = response.result()
    await reply.aread()
    error = (events(reply)[-1] if accepted else reply.json())["error"]
    assert (reply.status_code, error["message"]) == (200 if accepted else 400, "no token can follow")
    await until(lambda: len(decode.got(Cancel)) == 3)


async def test_choices_go_on_elsewhere_with_their_grammar_and_logprobs(start_gateway, start_worker):
    workers = [await start_worker("decode") for _ in range(2)]
    for worker in workers:
        worker.pause_after = 2
    gateway = await start_gateway(*workers)
    fields = {"n": 2, "max_tokens": 4, "min_tokens": 3, "echo": True, "logprobs": 0, "regex": ".*"}
    reply = asyncio.create_task(gateway.complete([5, 6, 7], **fields))
    await until(lambda: any(worker.got(Generate)[1:] for worker in workers))
    spare, lost = sorted(workers, key=lambda worker: len(worker.received))
    lost.die()
    for choice in choices(await reply):
        assert choice["logprobs"]["token_logprobs"] == [None, -1, -2, -3, -4, -5, -6]
    before, after = (sorted(worker.got(Generate), key=lambda r: r.sampling.seed) for worker in (lost, spare))
    for old, new in zip(before, after, strict=True):
        assert (old.answered, new.answered, new.sampling.max_tokens, new.sampling.min_tokens) == (0, 2, 2, 3)
        assert (new.sampling.seed, new.sampling.prompt_logprobs) == (old.sampling.seed, None)
        assert new.sampling.grammar == old.sampling.grammar is not None
