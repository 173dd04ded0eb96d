"""With speculation, one `Output` carries several tokens. A client must get what it would get from one at a time."""

import asyncio
import json

import pytest

from kvferry_protocol.messages import Accepted, Cancel, Generate, Output, Tokens
from tests.gateway.formats import OSLO, TOOLS, WRITTEN, family_template
from tests.gateway.reading import choices, events
from tests.gateway.scripted import score_at
from tests.gateway.waiting import until

EOS = 2
TEXT = " Oslo 🙂 lies by the fjord. The end comes soon"
USAGE = {"stream": True, "stream_options": {"include_usage": True}}


def output(request, answer, start, end):
    sampling = request.sampling
    tokens, positions = answer[start:end], range(start, min(end, len(answer)))
    reason = None if end < len(answer) else "stop" if tokens[-1] in sampling.stop_token_ids else "length"
    scores = None if sampling.logprobs is None else [score_at(position, sampling.logprobs) for position in positions]
    return Tokens([Output(request.id, tokens, reason, scores)])


async def asked(worker):
    worker.received.clear()
    worker.instead = lambda request: [Accepted(request.id)]
    await until(lambda: worker.got(Generate))
    return worker.got(Generate)[0]


async def reply_in_groups(gateway, decode, path, body, answer, size):
    """Each group is sent once the gateway has taken the last, or it would join them."""
    asking = asyncio.create_task(gateway.http.post(path, json=body | {"return_token_ids": True}))
    request = await asked(decode)
    jobs = gateway.service.fleet.workers[decode.id].jobs
    job, answer = jobs[request.id], answer[: request.sampling.max_tokens]
    for start in range(0, len(answer), size):
        decode.send(output(request, answer, start, start + size))
        async with asyncio.timeout(10):
            while request.id in jobs and (job.made <= start or job.tokens):
                await asyncio.sleep(0)
    response = await asking
    return choices(response)[0], (events(response)[-1] if body.get("stream") else response.json())["usage"]


@pytest.mark.parametrize(
    ("fields", "text", "reason"),
    [
        ({}, TEXT, "stop"),
        ({"max_tokens": 4}, " Oslo 🙂 lies by", "length"),
        ({"stop": ["d. Th"]}, " Oslo 🙂 lies by the fjor", "stop"),
        ({"stop": ["d. Th"], "include_stop_str_in_output": True}, " Oslo 🙂 lies by the fjord. Th", "stop"),
        ({"stop": [" lies", " end"], "min_tokens": 8}, " Oslo 🙂 lies by the fjord. The", "stop"),
        ({"stop": [" by"], "max_tokens": 9}, " Oslo 🙂 lies", "stop"),
    ],
)
async def test_text_tokens_logprobs_and_usage_do_not_depend_on_grouping(
    gateway, decode, tokenizer, fields, text, reason
):
    answer = [*tokenizer.encode(TEXT).ids, EOS]
    for options in (USAGE, USAGE | {"logprobs": 2}, {"logprobs": 2}):
        body = {"prompt": "a", "max_tokens": 50} | fields | options
        replies = [await reply_in_groups(gateway, decode, "/v1/completions", body, answer, size) for size in (1, 3, 50)]
        choice, usage = replies[0]
        assert replies == [replies[0]] * 3
        assert (choice["text"], choice["finish_reason"]) == (text, reason)
        assert choice["token_ids"] == answer[: usage["completion_tokens"]]
        if "logprobs" in options:
            assert choice["logprobs"]["token_logprobs"] == [-place for place in range(usage["completion_tokens"])]


async def test_tokens_after_a_stop_string_are_not_counted_and_the_worker_is_stopped(gateway, decode, tokenizer):
    answer = tokenizer.encode(" one two three four five six seven eight").ids
    _, usage = await reply_in_groups(gateway, decode, "/v1/completions", {"prompt": "a", "stop": "five"}, answer, 3)
    await until(lambda: decode.got(Cancel))
    totals = gateway.service.metrics.totals()
    assert usage["completion_tokens"] == totals.tenants["anonymous"].generation_tokens == 5
    assert totals.later_tokens == 2


async def test_reasoning_and_calls_do_not_depend_on_grouping(start_gateway, decode, tokenizer):
    gateway = await start_gateway(decode, chat_template=family_template("hermes"))
    thought = tokenizer.encode("<think>Let me see").ids
    answer = [*thought, *tokenizer.encode("</think>" + WRITTEN["hermes"]).ids, EOS]
    body = {"messages": [{"role": "user", "content": "Weather?"}], "tools": TOOLS}
    for size in (1, 4, 7, len(answer)):
        choice, usage = await reply_in_groups(gateway, decode, "/v1/chat/completions", body, answer, size)
        calls = [call["function"] for call in choice["message"]["tool_calls"]]
        assert [(call["name"], json.loads(call["arguments"])) for call in calls] == [
            ("weather", OSLO),
            ("weather_now", {}),
        ]
        assert (choice["message"]["reasoning"], choice["finish_reason"]) == ("Let me see", "tool_calls")
        assert usage["completion_tokens"] == len(answer)
        assert usage["completion_tokens_details"]["reasoning_tokens"] == len(thought)


async def test_another_worker_continues_after_the_last_token_of_a_group(start_gateway, start_worker, decode):
    spare = await start_worker("decode")
    spare.report(running=100, queued_tokens=100_000)
    gateway = await start_gateway(decode, spare)
    await until(lambda: gateway.service.fleet.workers[spare.id].status.running)
    answer = list(range(1000, 1009))
    asking = asyncio.create_task(gateway.complete([7], max_tokens=9, logprobs=0, return_token_ids=True))
    decode.send(output(await asked(decode), answer, 0, 4))
    await until(lambda: gateway.service.metrics.totals().first_tokens)
    decode.die()
    request = await asked(spare)
    assert (request.tokens, request.answered, request.sampling.max_tokens) == ([7, *answer[:4]], 4, 5)
    spare.send(output(request, answer, 4, 9))
    [choice] = choices(await asking)
    assert (choice["token_ids"], choice["finish_reason"]) == (answer, "length")
    assert choice["logprobs"]["token_logprobs"] == [-place for place in range(9)]
