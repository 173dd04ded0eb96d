"""/v1/responses through prefill and decode: the same answers as chat, in its own shapes."""

from typing import Literal

import openai
import pytest
from pydantic import BaseModel

from tests.fleet.both_ways import TOLERANCE, chat, respond, user
from tests.fleet.harness import EOS, MAX_MODEL_LEN, prompt_of
from tests.marks import needs_nixl

pytestmark = needs_nixl


class Tide(BaseModel):
    quay: Literal["north", "south"]


TOOLS = [{"type": "function", "name": "tide", "parameters": Tide.model_json_schema(), "strict": True}]


def test_a_response_has_the_text_logprobs_and_usage_of_the_same_chat(fleet):
    question, include = prompt_of(40), ["message.output_text.logprobs"]
    response = respond(fleet, question, instructions="Be brief.", max_output_tokens=16, include=include, top_logprobs=2)
    assert fleet.work()["decode"]["kv_bytes_received"] > 0
    reply = chat(fleet, [{"role": "system", "content": "Be brief."}, *user(question)], max_tokens=16, logprobs=True)

    assert response.output_text == reply.choices[0].message.content
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (response.usage.input_tokens, response.usage.output_tokens) == (reply.usage.prompt_tokens, 16)
    expected = [entry.logprob for entry in reply.choices[0].logprobs.content]
    entries = response.output[0].content[0].logprobs
    assert [entry.logprob for entry in entries] == pytest.approx(expected, abs=TOLERANCE)
    assert {len(entry.top_logprobs) for entry in entries} == {2}


def test_the_client_parses_a_response_into_its_model_whole_and_streamed(fleet):
    request = {"model": fleet.model, "input": prompt_of(40), "text_format": Tide, "temperature": 0}
    whole = fleet.client.responses.parse(**request)
    with fleet.client.responses.stream(**request) as stream:
        streamed = stream.get_final_response()
    fleet.received(2 * whole.usage.output_tokens)
    assert whole.status == "completed" and isinstance(whole.output_parsed, Tide)
    assert streamed.output_parsed == whole.output_parsed


def test_reasoning_and_calls_are_items_that_can_be_sent_back(fleet):
    items, options = user(prompt_of(20)), {"tools": TOOLS, "reasoning": {"effort": "minimal"}}
    first = respond(fleet, items, tool_choice="required", logit_bias={EOS: 100}, **options)
    reasoning, call = first.output
    assert (reasoning.type, call.type, call.name) == ("reasoning", "function_call", "tide")
    assert first.usage.output_tokens_details.reasoning_tokens > 0
    Tide.model_validate_json(call.arguments)

    result = {"type": "function_call_output", "call_id": call.call_id, "output": "High at noon."}
    second = respond(fleet, [*items, *first.output, result], max_output_tokens=16, **options)
    assert second.usage.input_tokens > first.usage.input_tokens + first.usage.output_tokens_details.reasoning_tokens


@pytest.mark.parametrize("stream", [False, True])
def test_state_hosted_tools_and_too_many_tokens_are_refused_by_name(fleet, stream):
    for options, cause in [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"tools": [{"type": "web_search"}]}, "web_search"),
        ({"max_output_tokens": MAX_MODEL_LEN}, "maximum context length"),
    ]:
        with pytest.raises(openai.BadRequestError, match=cause):
            fleet.client.responses.create(model=fleet.model, input="Hi", stream=stream, **options)
