"""Asks each question whole and then streamed, checks that the two agree, and returns the whole answer.

The first is cold and goes through prefill, and the second finds the prompt cached, so they also agree across a hit.
Options are greedy unless they say otherwise; those that the client has no argument for go in `extra_body`.
"""

import inspect
import json
from collections import defaultdict

import pytest
from openai.types import Completion

TOLERANCE = 1e-4


def user(text):
    return [{"role": "user", "content": text}]


def arguments(create, fleet, options):
    """The arguments of the client's method `create`."""
    options = {"model": fleet.model, "temperature": 0} | options
    known = inspect.signature(create).parameters
    extra = {name: value for name, value in options.items() if name not in known}
    return {name: value for name, value in options.items() if name in known} | {"extra_body": extra}


def chat(fleet, messages, **options):
    create = fleet.client.chat.completions.create
    request = arguments(create, fleet, {"messages": messages, "return_token_ids": True} | options)
    whole = create(**request)
    chunks = list(create(**request, stream=True, stream_options={"include_usage": True}))
    assert chunks[0].prompt_token_ids == whole.prompt_token_ids
    for choice, pieces in _pair(fleet, whole, chunks):
        message, deltas = choice.message, [piece.delta for piece in pieces]
        assert deltas[0].role == "assistant"
        for field in ("content", "reasoning_content"):
            assert "".join(getattr(delta, field, "") or "" for delta in deltas) == (getattr(message, field, "") or "")
        assert _calls(deltas) == [(call.function.name, call.function.arguments) for call in message.tool_calls or []]
        streamed = [entry for piece in pieces if piece.logprobs for entry in piece.logprobs.content]
        entries = choice.logprobs.content if choice.logprobs else []
        assert [entry.bytes for entry in streamed] == [entry.bytes for entry in entries]
        assert _logprobs(streamed) == pytest.approx(_logprobs(entries), abs=TOLERANCE)
    return whole


def complete(fleet, prompt, **options):
    create = fleet.client.completions.with_raw_response.create
    request = arguments(fleet.client.completions.create, fleet, {"prompt": prompt, "return_token_ids": True} | options)
    echo = options.get("echo", False)
    whole = _completion(create(**request).http_response.read(), echo)
    stream = create(**request, stream=True, stream_options={"include_usage": True}).http_response
    *events, done = [line.removeprefix("data: ") for line in stream.iter_lines() if line.startswith("data: ")]
    assert done == "[DONE]"
    for choice, pieces in _pair(fleet, whole, [_completion(event, echo, streamed=True) for event in events]):
        assert "".join(piece.text for piece in pieces) == choice.text
        assert pieces[0].prompt_token_ids == choice.prompt_token_ids
        for field in ("tokens", "text_offset", "token_logprobs") if choice.logprobs else ():
            streamed = [value for piece in pieces if piece.logprobs for value in getattr(piece.logprobs, field)]
            assert streamed == pytest.approx(getattr(choice.logprobs, field), abs=TOLERANCE)
    return whole


def respond(fleet, input, **options):
    request = arguments(fleet.client.responses.create, fleet, {"input": input} | options)
    whole = fleet.client.responses.create(**request)
    events = list(fleet.client.responses.create(**request, stream=True))
    last = events[-1].response
    fleet.received(whole.usage.output_tokens + last.usage.output_tokens)

    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (events[0].type, events[-1].type) == ("response.created", f"response.{whole.status}")
    assert _items(last.output) == _items(whole.output)
    assert [event.item for event in events if event.type == "response.output_item.done"] == last.output
    deltas = defaultdict(str)
    for event in events:
        if event.type.endswith(".delta"):
            deltas[event.output_index] += event.delta
    assert [(item.type, deltas[index]) for index, item in enumerate(last.output)] == _items(whole.output)
    assert last.usage.total_tokens == whole.usage.total_tokens
    return whole


def _completion(data, echo, streamed=False):
    """Validate a completion as the strict client does, but for two nulls that its types have no room for.

    A streamed choice has no finish reason until its last event, and an echoed prompt's first token has no logprob.
    """
    checked, document = json.loads(data), json.loads(data)
    assert "error" not in document, document
    for choice in checked["choices"]:
        if streamed and choice["finish_reason"] is None:
            choice["finish_reason"] = "stop"
        if echo and choice["logprobs"] and choice["logprobs"]["token_logprobs"][:1] == [None]:
            choice["logprobs"]["token_logprobs"][0], choice["logprobs"]["top_logprobs"][0] = 0.0, {}
    Completion.model_validate(checked)
    return Completion.construct(**document)


def _pair(fleet, whole, chunks):
    """Check what chat and completions have in common, and return each choice with its streamed pieces."""
    *chunks, last = chunks
    fleet.received(whole.usage.completion_tokens + last.usage.completion_tokens)
    assert not last.choices and not any(chunk.usage for chunk in chunks)
    assert {chunk.id for chunk in chunks} == {last.id}
    assert (last.usage.prompt_tokens, last.usage.total_tokens) == (whole.usage.prompt_tokens, whole.usage.total_tokens)
    assert whole.usage.completion_tokens == sum(len(choice.token_ids) for choice in whole.choices)

    pieces = defaultdict(list)
    for chunk in chunks:
        for piece in chunk.choices:
            pieces[piece.index].append(piece)
    assert [choice.index for choice in whole.choices] == sorted(pieces) == list(range(len(pieces)))
    for choice in whole.choices:
        *earlier, final = mine = pieces[choice.index]
        assert final.finish_reason == choice.finish_reason and not any(piece.finish_reason for piece in earlier)
        assert [token for piece in mine for token in getattr(piece, "token_ids", None) or []] == choice.token_ids
    return [(choice, pieces[choice.index]) for choice in whole.choices]


def _calls(deltas):
    calls = []
    for call in (call for delta in deltas for call in delta.tool_calls or []):
        if call.index == len(calls):
            assert call.id and call.type == "function"
            calls.append((call.function.name, ""))
        else:
            assert not call.id and not call.function.name  # clients join whatever is repeated
        name, text = calls[call.index]
        calls[call.index] = name, text + (call.function.arguments or "")
    return calls


def _logprobs(entries):
    return [scored.logprob for entry in entries for scored in (entry, *entry.top_logprobs)]


def _items(output):
    return [
        (item.type, item.arguments if item.type == "function_call" else "".join(part.text for part in item.content))
        for item in output
    ]
