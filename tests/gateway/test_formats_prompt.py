"""Choosing a model's formats, checking a request's tools, and what the prompt then shows."""

import json

import pytest

from kvferry_gateway.errors import ApiError
from kvferry_gateway.formats import Dialect
from tests.gateway.formats import (
    CALLS,
    OSLO,
    PLAIN,
    SHOWN_CALL,
    TOOLS,
    WRITTEN,
    byte_tokenizer,
    dialect,
    family_template,
    loaded,
    parse,
    prompt_of,
    template,
    turn_of,
)

QUESTION = {"role": "user", "content": "Rain?"}
SYSTEM = {"role": "system", "content": "Be brief."}
SWITCHED = PLAIN + "{% if enable_thinking is false %}<think></think>{% endif %}"


def call(call_id, name, arguments):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


EXCHANGE = [
    QUESTION,
    {
        "role": "assistant",
        "content": None,
        "reasoning_content": "Look it up.",
        "tool_calls": [call("call_1", "weather", json.dumps(OSLO)), call("call_2", "weather_now", "")],
    },
    {"role": "tool", "tool_call_id": "call_2", "content": "Dry."},
    {"role": "tool", "tool_call_id": "call_1", "content": "Wet."},
]


def reads(model, family):
    return loaded(parse(turn_of(model, tools=TOOLS), WRITTEN[family])[2]) == CALLS


@pytest.mark.parametrize("family", WRITTEN)
def test_the_template_shows_tools_calls_results_and_reasoning(family):
    before = json.dumps(EXCHANGE)
    prompt = prompt_of(family_template(family), EXCHANGE, tools=TOOLS)
    for shown in ("(tools)", "The forecast.", "Look it up.", json.dumps(OSLO), "(tool)Wet.", "(tool)Dry."):
        assert prompt.count(shown) == 1, shown
    assert json.dumps(EXCHANGE) == before


@pytest.mark.parametrize(
    ("markers", "config", "family"),
    [
        ((), {}, "hermes"),
        (("[TOOL_CALLS]",), {}, "mistral_list"),
        (("[TOOL_CALLS]", "[ARGS]"), {}, "mistral_args"),
        (("<｜tool▁calls▁begin｜>",), {}, "deepseek_v3"),  # noqa: RUF001
        (("<｜tool▁calls▁begin｜>", "｜DSML｜"), {}, "deepseek_v32"),  # noqa: RUF001
        ((), {"model_type": "gpt_oss"}, "harmony"),
    ],
)
def test_where_the_template_shows_no_calls_the_tokenizer_or_config_decides(markers, config, family):
    assert reads(Dialect(config, PLAIN, byte_tokenizer(markers)), family)


@pytest.mark.parametrize(
    ("name", "family"),
    [("llama3_json", "llama"), ("mistral", "mistral_list"), ("deepseek_v31", "deepseek_v31"), ("openai", "harmony")],
)
def test_the_override_beats_the_template(name, family):
    assert reads(Dialect({}, family_template("hermes"), byte_tokenizer(()), name), family)


def test_reasoning_can_be_switched_on_and_off_by_override():
    assert parse(turn_of(Dialect({}, PLAIN, byte_tokenizer(()), "auto", "qwen3")), "<think>a</think>b") == (
        "a",
        "b",
        [],
    )
    assert turn_of(Dialect({}, family_template("hermes"), byte_tokenizer(()), "auto", "none")).parser() is None


def test_only_the_markers_that_a_request_can_use_are_kept_in_its_text():
    def kept(**fields):
        return {byte_tokenizer().id_to_token(token) for token in turn_of(dialect("mistral_args"), **fields).kept_tokens}

    assert kept() == kept(tools=TOOLS, tool_choice="none") == {"[THINK]", "[/THINK]"}
    assert kept(tools=TOOLS) - kept() == {"[TOOL_CALLS]", "[ARGS]", "[CALL_ID]"}


@pytest.mark.parametrize("source", [PLAIN, template("<invoke @N>@A</invoke>")], ids=["no tools", "unknown syntax"])
def test_tools_and_history_are_put_in_as_text_where_the_template_cannot_show_them(source):
    prompt = prompt_of(source, [SYSTEM, *EXCHANGE], tools=TOOLS)
    assert prompt.startswith("(system)Be brief.\n\nYou can call these functions")
    assert json.dumps(TOOLS[0]["function"]) in prompt
    assert prompt.endswith(
        f"(user)Rain?(assistant){WRITTEN['hermes']}"
        "(user)<tool_response>\nDry.\n</tool_response>\n<tool_response>\nWet.\n</tool_response>(assistant)"
    )


def test_a_template_without_a_system_role_gets_the_tools_from_the_user():
    source = "{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}" + PLAIN
    assert prompt_of(source, [QUESTION], tools=TOOLS).startswith("(user)You can call these functions")


def test_tool_choice_none_shows_no_tools():
    assert prompt_of(family_template("hermes"), [QUESTION], tools=TOOLS, tool_choice="none") == "(user)Rain?(assistant)"


def test_a_template_of_one_call_at_a_time_gets_each_result_after_its_call():
    prompt = prompt_of(family_template("harmony"), EXCHANGE, tools=TOOLS)
    assert f"{json.dumps(OSLO)}(tool)Wet.#call_1(assistant)to=functions.weather_now<|message|>{{}}(tool)Dry." in prompt


def test_mistral_gets_ids_of_nine_characters_that_still_pair_up():
    (_, asked, *results), _ = turn_of(dialect("mistral_list")).template_input(EXCHANGE)
    ids = [made["id"] for made in asked["tool_calls"]]
    assert [result["tool_call_id"] for result in results] == ids[::-1]
    assert len({call_id for call_id in ids if len(call_id) == 9 and call_id.isalnum()}) == 2


def test_a_system_prompt_outlasts_calls_in_a_template_that_would_drop_it():
    last_only = (
        "{% if messages[0].role == 'system' and messages[-1].role == 'user' %}{{ messages[0].content }}{% endif %}"
    )
    source = last_only + template(SHOWN_CALL["hermes"]).replace("in messages", "in messages if m.role != 'system'")
    assert "(user)Be brief.\n\nRain?" in prompt_of(source, [SYSTEM, *EXCHANGE], tools=TOOLS)


def test_reasoning_goes_in_content_for_the_current_turn_where_the_template_has_no_field():
    source = "{# <think> #}" + template(SHOWN_CALL["hermes"])
    assert "(assistant)<think>Look it up.</think><tool_call>" in prompt_of(source, EXCHANGE, tools=TOOLS)
    assert "Look it up." not in prompt_of(source, [*EXCHANGE, QUESTION], tools=TOOLS)


def test_a_conversation_goes_on_after_arguments_that_are_not_json():
    messages = [QUESTION, {"role": "assistant", "tool_calls": [call("call_1", "weather", '{"city": "Os')]}, EXCHANGE[3]]
    assert json.dumps({"invalid_json": '{"city": "Os'}) in prompt_of(family_template("hermes"), messages, tools=TOOLS)


@pytest.mark.parametrize("source", [PLAIN, *map(family_template, WRITTEN)], ids=["plain", *WRITTEN])
def test_a_result_whose_call_was_trimmed_away_is_still_shown(source):
    prompt = prompt_of(source, [QUESTION, EXCHANGE[2], {"role": "tool", "content": "Fog."}])
    assert "Dry." in prompt
    assert "Fog." in prompt


@pytest.mark.parametrize(
    ("effort", "level"), [("none", "low"), ("minimal", "low"), ("medium", "medium"), ("max", "high")]
)
def test_harmony_is_told_the_nearest_effort_that_it_knows(effort, level):
    assert prompt_of(family_template("harmony"), [QUESTION], reasoning_effort=effort).startswith(f"Effort: {level}(")


def test_effort_none_uses_the_templates_switch():
    assert prompt_of(SWITCHED, [QUESTION], reasoning_effort="none").endswith("<think></think>")
    assert prompt_of(SWITCHED, [QUESTION], reasoning_effort="low").endswith("(assistant)")


def test_a_template_is_given_only_efforts_that_it_accepts():
    source = "{% if (reasoning_effort or 'none') not in ['none', 'high'] %}{{ raise_exception('no') }}{% endif %}"
    source += "{# [THINK] #}{{ reasoning_effort }}"
    assert [prompt_of(source, [QUESTION], reasoning_effort=effort) for effort in ("none", "low")] == ["none", "high"]


def function(name, **fields):
    return {"type": "function", "function": {"name": name, **fields}}


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"reasoning_effort": "low"}, "reasoning_effort"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": function("other")}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": {"type": "allowed_tools"}}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": {"type": "custom"}}, "tool_choice.type"),
        ({"tools": [{"type": "web_search"}]}, "tools[0].type"),
        ({"tools": [{"type": "function"}]}, "tools[0].function"),
        ({"tools": [function('a"b')]}, "tools[0].function.name"),
        ({"tools": [function("a"), function("a")]}, "tools[1].function.name"),
        ({"tools": [function("a", parameters={"type": "string"})]}, "tools[0].function.parameters"),
        ({"tools": TOOLS, "functions": [{"name": "a"}]}, "functions"),
        ({"functions": [{"name": "a"}], "function_call": {"name": "b"}}, "function_call"),
    ],
)
def test_what_cannot_be_followed_is_refused_by_name(fields, param):
    with pytest.raises(ApiError) as refusal:
        turn_of(Dialect({}, PLAIN, byte_tokenizer(())), **fields)
    assert (refusal.value.status, refusal.value.param) == (400, param)


def test_the_older_functions_mean_the_same_as_tools():
    older = turn_of(
        dialect("hermes"), functions=[tool["function"] for tool in TOOLS], function_call={"name": "weather"}
    )
    newer = turn_of(dialect("hermes"), tools=TOOLS, tool_choice=function("weather"))
    assert older.grammar() == newer.grammar()
    assert older.template_input([QUESTION]) == newer.template_input([QUESTION])


def test_arguments_too_deep_to_write_are_refused():
    arguments = {}
    for _ in range(100_000):
        arguments = {"a": arguments}
    with pytest.raises(ApiError, match="nested too deeply"):
        prompt_of(PLAIN, [QUESTION, {"role": "assistant", "tool_calls": [call("c", "weather", arguments)]}])


def test_a_template_that_asks_for_granites_marker_gets_its_tools_and_its_calls_are_read():
    source = "{% if tools %}Begin calls with <|tool_call|>.(tools){{ tools | tojson }}{% endif %}" + PLAIN
    written = WRITTEN["mistral_list"].replace("[TOOL_CALLS]", "<|tool_call|>")
    tokenizer = byte_tokenizer(("<|tool_call|>",))
    turn = turn_of(Dialect({}, source, tokenizer), tools=TOOLS)
    assert (turn.grammar(), turn.kept_tokens) == (None, {tokenizer.token_to_id("<|tool_call|>")})
    assert loaded(parse(turn, *written)[2]) == CALLS
    prompt = prompt_of(source, EXCHANGE, tools=TOOLS)
    assert prompt.count("The forecast.") == 1
    assert f"(user)Rain?(assistant){written}(user)<tool_response>" in prompt
    # Phi-4-mini has the same token, but a template that shows no tools.
    assert reads(Dialect({}, PLAIN, tokenizer), "hermes")
