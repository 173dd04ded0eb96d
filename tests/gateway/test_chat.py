"""Chat templates' options, and how tool calls and reasoning are put into replies."""

import json

import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from kvferry_protocol.messages import Generate
from tests.gateway.reading import choices, events

EOS = 2
HELLO = [{"role": "user", "content": "Hello"}]
ADD = {"name": "add", "parameters": {"type": "object", "properties": {"a": {"type": "integer"}}}}
TOOLS = [{"type": "function", "function": ADD}]
CALL = '<tool_call>\n{"name": "add", "arguments": {"a": %d}}\n</tool_call>'
TEMPLATE = (
    "{{ mood }}{% for message in messages %}{% if message.reasoning_content %}"
    "<think>{{ message.reasoning_content }}</think>{% endif %}{{ message.content }};{% endfor %}"
    "{% if add_generation_prompt %}Answer:{% endif %}"
)


@pytest.fixture
async def chat(start_gateway, decode):
    gateway = await start_gateway(decode, chat_template=TEMPLATE)
    return lambda **fields: gateway.http.post("/v1/chat/completions", json={"messages": HELLO} | fields)


async def test_options_and_earlier_reasoning_reach_the_template(chat, decode, tokenizer):
    begun = {"role": "assistant", "content": "Well"}
    for fields, prompt in [
        ({"chat_template_kwargs": {"mood": "Calm."}}, "Calm.Hello;Answer:"),
        ({"add_generation_prompt": False}, "Hello;"),
        ({"messages": [*HELLO, begun], "continue_final_message": True}, "Hello;Well"),
        ({"messages": [*HELLO, begun | {"reasoning": "Hm"}]}, "Hello;<think>Hm</think>Well;Answer:"),
        ({"messages": [*HELLO, begun | {"reasoning_content": "Hm"}]}, "Hello;<think>Hm</think>Well;Answer:"),
    ]:
        assert (await chat(max_tokens=1, **fields)).status_code == 200
        assert tokenizer.decode(decode.got(Generate)[-1].tokens) == prompt
    assert (await chat(continue_final_message=True, add_generation_prompt=True)).status_code == 400


async def test_reasoning_is_apart_from_content_under_both_names_and_is_counted(chat, decode, tokenizer):
    thought = tokenizer.encode("<think>Let me see").ids
    decode.answer = [*thought, *tokenizer.encode("</think>Four").ids, EOS]
    whole, streamed = await chat(), await chat(stream=True)
    expected = {"role": "assistant", "content": "Four", "reasoning_content": "Let me see", "reasoning": "Let me see"}
    assert choices(whole)[0]["message"] == expected | {"refusal": None}
    assert choices(streamed)[0]["delta"] == expected
    assert whole.json()["usage"]["completion_tokens_details"] == {"reasoning_tokens": len(thought)}


async def test_parallel_calls_are_the_same_streamed_and_whole(chat, decode, tokenizer):
    decode.answer = [*tokenizer.encode(CALL % 1 + "\n" + CALL % 2).ids, EOS]
    [whole] = ChatCompletion.model_validate((await chat(tools=TOOLS)).json()).choices
    calls = [(call.function.name, call.function.arguments) for call in whole.message.tool_calls]
    assert [(name, json.loads(arguments)) for name, arguments in calls] == [("add", {"a": 1}), ("add", {"a": 2})]
    assert (whole.message.content, whole.finish_reason) == (None, "tool_calls")

    chunks = [ChatCompletionChunk.model_validate(e).choices[0] for e in events(await chat(tools=TOOLS, stream=True))]
    parts = [call for chunk in chunks for call in chunk.delta.tool_calls or ()]
    for index, (name, arguments) in enumerate(calls):
        first, *later = own = [part for part in parts if part.index == index]
        assert (first.function.name, "".join(part.function.arguments for part in own)) == (name, arguments)
        assert first.id and not any(part.id for part in later)
    assert chunks[-1].finish_reason == "tool_calls"


async def test_a_call_that_is_cut_short_ends_by_length(chat, decode, tokenizer):
    decode.answer = tokenizer.encode(CALL % 1).ids[:-8]
    reply = await chat(tools=TOOLS, tool_choice="required", max_tokens=len(decode.answer))
    assert choices(reply)[0]["finish_reason"] == "length"
    assert "add" in decode.got(Generate)[0].sampling.grammar


async def test_the_older_functions_api_is_answered_and_read_in_its_own_shape(chat, decode, tokenizer):
    decode.answer = [*tokenizer.encode(CALL % 1).ids, EOS]
    [choice] = choices(await chat(functions=[ADD]))
    assert (choice["message"]["function_call"]["name"], choice["finish_reason"]) == ("add", "function_call")
    result = {"role": "function", "name": "add", "content": "seven"}
    assert (await chat(functions=[ADD], messages=[*HELLO, choice["message"], result])).status_code == 200
    assert "seven" in tokenizer.decode(decode.got(Generate)[1].tokens)
