"""Tool calls and reasoning through prefill and decode. The model is random: grammars and biases make it call."""

import json
from typing import Literal

import openai
import pytest
from pydantic import BaseModel

from tests.fleet.both_ways import chat, user
from tests.fleet.harness import EOS, prompt_of
from tests.marks import needs_nixl

pytestmark = needs_nixl


class Weather(BaseModel):
    city: Literal["Oslo", "Zürich"]
    metric: bool


class Tide(BaseModel):
    quay: Literal["north", "south"]


MODELS = {model.__name__: model for model in (Weather, Tide)}
TOOLS = [openai.pydantic_function_tool(model) for model in MODELS.values()]
SHORT = {"logit_bias": {EOS: 100}, "max_tokens": 1000}  # it ends as soon as it may
YES_OR_NO = {"structured_outputs": {"choice": ["yes", "no"]}}


def valid_calls(choice):
    assert choice.finish_reason == "tool_calls" and not choice.message.content
    calls = choice.message.tool_calls
    assert len({call.id for call in calls}) == len(calls)
    return [MODELS[call.function.name].model_validate_json(call.function.arguments) for call in calls]


@pytest.mark.parametrize("name", MODELS)
def test_a_named_tool_is_the_one_called(fleet, name):
    named = {"type": "function", "function": {"name": name}}
    (choice,) = chat(fleet, user(prompt_of(20)), tools=TOOLS, tool_choice=named, **SHORT).choices
    assert [type(call) for call in valid_calls(choice)] == [MODELS[name]]


@pytest.mark.parametrize("parallel", [True, False])
def test_a_model_that_would_go_on_makes_several_calls_only_if_they_may_be_parallel(fleet, parallel):
    options = {"tool_choice": "required", "parallel_tool_calls": parallel, "min_tokens": 300}
    (choice,) = chat(fleet, user(prompt_of(20)), tools=TOOLS, **options, **SHORT).choices
    assert (len(valid_calls(choice)) > 1) == parallel


def test_with_auto_the_model_decides_and_with_none_it_does_not(fleet, tokenizer):
    def answer(tool_choice, bias):
        options = {"tool_choice": tool_choice, "logit_bias": {tokenizer.encode("<")[0]: bias, EOS: 100}}
        return chat(fleet, user(prompt_of(20)), tools=TOOLS, **options, **YES_OR_NO).choices[0]

    assert valid_calls(answer("auto", 50))
    for choice in (answer("auto", -100), answer("none", 50)):
        assert (choice.finish_reason, choice.message.tool_calls) == ("stop", None)
        assert choice.message.content in ("yes", "no")


def test_the_client_parses_streamed_arguments_and_can_send_the_call_back_with_its_result(fleet, tokenizer):
    messages = user(prompt_of(20))
    request = {"model": fleet.model, "messages": messages, "tools": TOOLS, "tool_choice": "required", **SHORT}
    with fleet.client.chat.completions.stream(**request) as stream:
        pieces = [event.arguments_delta for event in stream if event.type == "tool_calls.function.arguments.delta"]
        message = stream.get_final_completion().choices[0].message
    (call,) = message.tool_calls
    assert "".join(pieces) == call.function.arguments
    assert isinstance(call.function.parsed_arguments, MODELS[call.function.name])

    result = {"role": "tool", "tool_call_id": call.id, "content": "Fog until noon."}
    second = chat(fleet, [*messages, message, result], tools=TOOLS, max_tokens=4)
    prompt = tokenizer.decode(second.prompt_token_ids)
    assert json.dumps(json.loads(call.function.arguments), ensure_ascii=False) in prompt and "Fog until noon." in prompt
    assert second.usage.prompt_tokens_details.cached_tokens > 0


def test_reasoning_is_apart_from_the_answer_and_lasts_as_long_as_the_effort_allows(fleet):
    def answer(effort):
        reply = chat(fleet, user(prompt_of(20)), reasoning_effort=effort, max_tokens=1000, **YES_OR_NO)
        assert reply.choices[0].message.content in ("yes", "no")
        return reply.choices[0].message, reply.usage

    (plain, _), (reasoned, usage) = answer("none"), answer("minimal")
    assert not getattr(plain, "reasoning_content", None)
    assert reasoned.reasoning_content and "think>" not in reasoned.reasoning_content
    assert 200 < usage.completion_tokens_details.reasoning_tokens < usage.completion_tokens < 300


def test_reasoning_comes_before_a_call_and_can_be_passed_back(fleet, tokenizer):
    messages, options = user(prompt_of(20)), {"tools": TOOLS, "reasoning_effort": "minimal"}
    (choice,) = chat(fleet, messages, tool_choice="required", **options, **SHORT).choices
    assert valid_calls(choice) and choice.message.reasoning_content

    result = {"role": "tool", "tool_call_id": choice.message.tool_calls[0].id, "content": "Fog until noon."}
    second = chat(fleet, [*messages, choice.message, result], max_tokens=1, **options)
    assert f"<think>{choice.message.reasoning_content}</think>" in tokenizer.decode(second.prompt_token_ids)
