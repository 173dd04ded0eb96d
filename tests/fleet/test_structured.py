"""Structured output through prefill and decode. The model is random, so all the order in an answer is the grammar's."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import openai
import pytest
from pydantic import BaseModel

from tests.fleet.both_ways import chat, complete, user
from tests.fleet.harness import assert_greedy, eventually, prompt_of
from tests.marks import needs_nixl
from tests.schemas import SLOW

pytestmark = needs_nixl


class Leg(BaseModel):
    quay: Literal["north", "south"]
    late: bool | None


class Trip(BaseModel):
    out: Leg
    back: Leg


def schema_format(schema, strict=True):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema, "strict": strict}}


def test_the_client_parses_each_choice_into_its_model_whole_and_streamed(fleet):
    request = {"model": fleet.model, "messages": user(prompt_of(40)), "response_format": Trip, "n": 3, "seed": 0}
    whole = fleet.client.chat.completions.parse(**request)
    with fleet.client.chat.completions.stream(**request) as stream:
        streamed = stream.get_final_completion()
    fleet.received(2 * whole.usage.completion_tokens)

    trips = [choice.message.parsed for choice in whole.choices]
    assert [type(trip) for trip in trips] == [Trip] * 3
    assert [choice.message.parsed for choice in streamed.choices] == trips
    assert fleet.work()["decode"]["kv_bytes_received"] > 0


def test_json_object_gives_an_object(fleet, tokenizer):
    # Left alone, a random model would never close a string.
    closing = {tokenizer.convert_tokens_to_ids(token): bias for token, bias in (('"', 30), ("}", 20))}
    options = {"response_format": {"type": "json_object"}, "logit_bias": closing, "max_tokens": 200}
    (choice,) = chat(fleet, user(prompt_of(40)), **options).choices
    assert choice.finish_reason == "stop"
    assert json.loads(choice.message.content).keys() == {""}


@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        ({"regex": r"[A-Z]{3}-\d{4}"}, r"[A-Z]{3}-\d{4}"),
        ({"choice": ["by ferry", "by air", "a|b"]}, r"by ferry|by air|a\|b"),
        ({"grammar": 'root ::= "(" pair "," pair ")"\npair ::= [0-9] "+" [a-f]'}, r"\(\d\+[a-f],\d\+[a-f]\)"),
        ({"json": {"type": "integer", "minimum": 10, "maximum": 19}}, r"1\d"),
    ],
    ids=["regex", "choice", "ebnf", "json"],
)
def test_chats_and_completions_keep_to_a_constraint_and_then_stop(fleet, constraint, pattern):
    options = {"structured_outputs": constraint, "temperature": 1, "seed": 0, "n": 2, "max_tokens": 40}
    for choice in chat(fleet, user(prompt_of(40)), **options).choices:
        assert re.fullmatch(pattern, choice.message.content) and choice.finish_reason == "stop"
    for choice in complete(fleet, prompt_of(40), **options).choices:
        assert re.fullmatch(pattern, choice.text) and choice.finish_reason == "stop"


def test_a_model_that_loves_whitespace_still_finishes_its_document(fleet, tokenizer):
    options = {
        "response_format": schema_format(Leg.model_json_schema()),
        "logit_bias": {tokenizer.encode("\n")[0]: 100},
    }
    (choice,) = chat(fleet, user(prompt_of(40)), max_tokens=1000, **options).choices
    assert choice.finish_reason == "stop" and "\n" in choice.message.content
    Leg.model_validate_json(choice.message.content)


def test_a_document_that_is_cut_short_says_so(fleet):
    with pytest.raises(openai.LengthFinishReasonError):
        fleet.client.chat.completions.parse(model=fleet.model, messages=user("Hi"), response_format=Trip, max_tokens=3)
    fleet.received(3)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"response_format": schema_format({"type": "array", "uniqueItems": True})}, "uniqueItems"),
        ({"response_format": schema_format({"$ref": "#/$defs/missing"})}, "missing"),
        ({"structured_outputs": {"regex": "(unclosed"}}, "(?i)regex|grammar"),
        ({"structured_outputs": {"grammar": "root ::= undefined"}}, "undefined"),
    ],
    ids=["unenforceable", "dangling", "bad_regex", "bad_ebnf"],
)
def test_a_bad_grammar_gets_a_400_while_other_answers_go_on(fleet, reference, options, cause):
    request = {"model": fleet.model, "messages": user(prompt_of(40)), "stream": True, "extra_body": options}
    with ThreadPoolExecutor() as pool:
        refused = pool.submit(fleet.client.chat.completions.create, **request)
        assert_greedy(reference, fleet.complete(prompt_of(40), 30))
        with pytest.raises(openai.BadRequestError, match=cause):
            refused.result()


def test_a_very_expensive_schema_gets_a_400_and_plain_and_constrained_answers_overtake_it(fleet, reference):
    request = {"model": fleet.model, "messages": user(prompt_of(40, "slow")), "response_format": schema_format(SLOW)}
    before = sum(worker["prompt_tokens_computed"] for worker in fleet.workers())
    with ThreadPoolExecutor() as pool:
        refused = pool.submit(fleet.client.chat.completions.create, **request)
        eventually(lambda: sum(worker["prompt_tokens_computed"] for worker in fleet.workers()) > before)
        assert_greedy(reference, fleet.complete(prompt_of(40), 30))
        (choice,) = complete(fleet, prompt_of(40), structured_outputs={"regex": "[xyz]{5}"}).choices
        assert re.fullmatch("[xyz]{5}", choice.text) and not refused.done()
        with pytest.raises(openai.BadRequestError, match="simplify it"):
            refused.result()
