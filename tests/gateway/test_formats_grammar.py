"""Grammars of calls, in a worker's own compiler: they allow what models write, and what they allow parses."""

import json
import random

import jsonschema
import numpy as np
import pytest

from kvferry_engine.grammar import Grammars
from kvferry_gateway.errors import ApiError
from kvferry_gateway.formats import Dialect
from kvferry_gateway.structured import schema_format
from tests.gateway.formats import (
    CALLS,
    FINAL,
    PLAIN,
    STRICT_TOOLS,
    THOUGHT,
    TOOLS,
    WEATHER,
    WRITTEN,
    byte_tokenizer,
    dialect,
    loaded,
    parse,
    turn_of,
)

every_family = pytest.mark.parametrize("family", WRITTEN)
SCHEMAS = {"weather": WEATHER, "weather_now": {"type": "object", "maxProperties": 0}}
VERDICT = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}},
    "required": ["ok"],
    "additionalProperties": False,
}


class Worker:
    def __init__(self, folder, special):
        self.special = special
        self.tokenizer = byte_tokenizer(special=special)
        self.tokenizer.save(str(folder / "tokenizer.json"))
        self.eos = self.tokenizer.token_to_id("<eos>")
        self.grammars = Grammars(folder, self.tokenizer.get_vocab_size())

    def turn(self, family, **options):
        return turn_of(dialect(family, self.special), **options)

    async def constraint(self, turn, *stops):
        return await self.grammars.constraint(json.dumps(turn.grammar()), frozenset([self.eos, *stops]))

    def allowed(self, constraint):
        masks = np.zeros((1, -(-self.tokenizer.get_vocab_size() // 32)), np.int32)
        constraint.fill(masks, 0)
        return np.flatnonzero(np.unpackbits(masks.view(np.uint8), bitorder="little")).tolist()

    async def allows(self, turn, text):
        constraint = await self.constraint(turn)
        tokens = [*self.tokenizer.encode(text).ids, self.eos]
        return all(token in self.allowed(constraint) and constraint.accept(token) for token in tokens)

    async def babble(self, turn, rng):
        """What the gateway would decode from a model that picks among the allowed tokens, and is fond of markers."""
        constraint, tokens = await self.constraint(turn), []
        fond = {*turn.kept_tokens, self.eos, *self.tokenizer.encode('"}').ids}
        ascii_tokens = set(self.tokenizer.encode(bytes(range(128)).decode()).ids)
        while self.eos not in tokens[-1:]:
            allowed = self.allowed(constraint)
            liked = [token for token in allowed if token in (fond if rng.random() < 0.4 else ascii_tokens)]
            tokens.append(rng.choice(liked or allowed))
            assert constraint.accept(tokens[-1])
        shown = [token for token in tokens if token < self.eos or token in turn.kept_tokens or not self.special]
        return self.tokenizer.decode([token for token in shown if token != self.eos], skip_special_tokens=False)


@pytest.fixture(scope="module", params=[True, False], ids=["special markers", "ordinary markers"])
def worker(request, tmp_path_factory):
    worker = Worker(tmp_path_factory.mktemp("tokenizer"), request.param)
    yield worker
    worker.grammars.close()


def written(family, calls):
    """Under a grammar, DSML's arguments are JSON."""
    syntax = dialect(family).calls
    call = (syntax.separator + syntax.head).join(name + syntax.neck + json.dumps(a) + syntax.tail for name, a in calls)
    return syntax.lead + call + syntax.end


@every_family
async def test_a_required_call_may_follow_reasoning_and_nothing_else_will_do(worker, family):
    turn = worker.turn(family, tools=TOOLS, tool_choice="required")
    calls = written(family, CALLS[:1] if family in ("llama", "harmony") else CALLS)
    assert await worker.allows(turn, calls)
    assert family == "harmony" or await worker.allows(turn, calls + "\n")
    assert await worker.allows(turn, THOUGHT[family] + calls)
    for wrong in (
        "",
        FINAL[family] + "No.",
        THOUGHT[family],
        calls.replace("2}", "true}"),
        calls.replace("wea", "lea"),
    ):
        assert not await worker.allows(turn, wrong), wrong


@every_family
async def test_whatever_a_required_grammar_allows_is_valid_calls(worker, family):
    turn, rng = worker.turn(family, tools=TOOLS, tool_choice="required"), random.Random(family)
    for _ in range(8):
        text = await worker.babble(turn, rng)
        _, content, calls = parse(turn, text)
        assert calls, text
        assert not content, text
        for name, arguments in loaded(calls):
            jsonschema.validate(arguments, SCHEMAS[name])


@every_family
async def test_strict_tools_are_enforced_when_the_model_chooses(worker, family):
    turn, rng = worker.turn(family, tools=STRICT_TOOLS), random.Random(family)
    call = written(family, CALLS[:1])
    assert await worker.allows(turn, THOUGHT[family] + FINAL[family] + "No need.")
    assert await worker.allows(turn, call)
    assert await worker.allows(turn, "Let me see.\n" + call) == (family != "harmony")
    assert not await worker.allows(turn, call.replace("2}", "true}"))
    for _ in range(8):
        for name, arguments in loaded(parse(turn, await worker.babble(turn, rng))[2]):
            jsonschema.validate(arguments, SCHEMAS[name])


@every_family
async def test_with_a_response_format_the_answer_is_calls_or_that_format(worker, family):
    turn = worker.turn(family, tools=STRICT_TOOLS, answer_format=schema_format(VERDICT, strict=True, param="schema"))
    assert await worker.allows(turn, THOUGHT[family] + written(family, CALLS[:1]))
    assert await worker.allows(turn, THOUGHT[family] + FINAL[family] + '{"ok": true}')
    rng = random.Random(family)
    for _ in range(8):
        _, content, calls = parse(turn, await worker.babble(turn, rng))
        assert bool(content) != bool(calls)
        for value, schema in [(a, SCHEMAS[name]) for name, a in loaded(calls)] or [(json.loads(content), VERDICT)]:
            jsonschema.validate(value, schema)


async def test_harmony_may_stop_with_its_own_tokens_but_not_while_it_reasons(worker):
    stops = dialect("harmony", worker.special).stop_token_ids
    assert stops == set(worker.tokenizer.encode("<|call|><|return|>").ids)
    for text, may_stop in [
        (written("harmony", CALLS[:1]), True),
        (FINAL["harmony"] + "Yes.", True),
        ("<|channel|>analysis<|message|>Hm", False),
    ]:
        constraint = await worker.constraint(worker.turn("harmony", tools=STRICT_TOOLS), *stops)
        assert all(map(constraint.accept, worker.tokenizer.encode(text).ids))
        assert stops & set(worker.allowed(constraint)) == (stops if may_stop else set())


async def test_a_named_tool_is_called_once_and_no_other(worker):
    turn = worker.turn("hermes", tools=TOOLS, tool_choice={"type": "function", "function": {"name": "weather"}})
    assert await worker.allows(turn, written("hermes", CALLS[:1]))
    assert not await worker.allows(turn, written("hermes", CALLS[1:]))
    assert not await worker.allows(turn, written("hermes", CALLS[:1] * 2))


async def test_allowed_tools_and_single_calls_are_enforced_when_the_model_chooses(worker):
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": TOOLS[:1]}}
    for options in ({"tool_choice": choice}, {"parallel_tool_calls": False}):
        turn = worker.turn("mistral_args", tools=TOOLS, **options)
        assert await worker.allows(turn, "No need.")
        assert await worker.allows(turn, written("mistral_args", CALLS[:1]))
        assert not await worker.allows(turn, WRITTEN["mistral_args"])


@pytest.mark.parametrize("family", ["hermes", "mistral_args", "harmony"])
async def test_an_effort_that_the_model_lacks_limits_its_reasoning(worker, family):
    answer = FINAL[family] + "Yes."
    turn = worker.turn(family, reasoning_effort="minimal")
    assert await worker.allows(turn, THOUGHT[family].replace("Hm.", "m" * 250) + answer)
    assert not await worker.allows(turn, THOUGHT[family].replace("Hm.", "m" * 260) + answer)
    turn = worker.turn(family, reasoning_effort="none")
    assert await worker.allows(turn, answer)
    assert not await worker.allows(turn, THOUGHT[family] + answer)


async def test_reasoning_that_the_template_opened_must_end_before_the_call(worker):
    options = {"prompt": "<think>\n", "tools": TOOLS, "tool_choice": "required"}
    assert await worker.allows(worker.turn("hermes", **options), "Hm.</think>" + WRITTEN["hermes"])
    assert not await worker.allows(worker.turn("hermes", **options), WRITTEN["hermes"])
    unthinking = worker.turn("hermes", reasoning_effort="none", **options)
    assert await worker.allows(unthinking, "</think>" + WRITTEN["hermes"])
    assert not await worker.allows(unthinking, "Hm.</think>" + WRITTEN["hermes"])


def test_only_a_promise_or_a_model_new_to_tools_costs_a_grammar():
    assert turn_of(dialect("hermes"), tools=TOOLS, reasoning_effort="high").grammar() is None
    assert turn_of(dialect("harmony"), tools=TOOLS, reasoning_effort="low").grammar() is None
    plain = Dialect({}, PLAIN, byte_tokenizer(()))
    assert turn_of(plain).grammar() is None
    assert turn_of(plain, tools=TOOLS).grammar() is not None


def test_a_strict_tool_with_a_keyword_that_cannot_be_enforced_is_refused_by_name():
    parameters = {"type": "object", "properties": {"tags": {"type": "array", "uniqueItems": True}}}
    tool = {"type": "function", "function": {"name": "tag", "parameters": parameters, "strict": True}}
    with pytest.raises(ApiError, match="uniqueItems") as refusal:
        turn_of(dialect("hermes"), tools=[TOOLS[0], tool]).grammar()
    assert refusal.value.param == "tools[1].function.parameters"


@pytest.mark.parametrize("parallel", [None, True])
async def test_a_model_new_to_tools_makes_several_calls_only_when_asked(worker, parallel):
    model = Dialect({}, PLAIN, byte_tokenizer(()))
    model.grammars = dialect("hermes", worker.special).grammars  # for this worker's tokenizer
    turn = turn_of(model, tools=TOOLS, tool_choice="required", parallel_tool_calls=parallel)
    assert await worker.allows(turn, written("hermes", CALLS[:1]))
    assert await worker.allows(turn, written("hermes", CALLS)) == bool(parallel)
