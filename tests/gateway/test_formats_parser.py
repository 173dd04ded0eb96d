"""Parsers: what they make of each format, however the text is cut and however it is damaged."""

import random
import re
import sys

import pytest

from kvferry_gateway.formats import Dialect
from tests.gateway.formats import (
    CALLS,
    FINAL,
    MARKERS,
    OSLO,
    PLAIN,
    THOUGHT,
    TOOLS,
    WRITTEN,
    byte_tokenizer,
    dialect,
    loaded,
    parse,
    turn_of,
)

every_family = pytest.mark.parametrize("family", WRITTEN)
ANY_JSON = {"type": "json_schema", "json_schema": {}}
DEBRIS = [*MARKERS, *'{}[]":,;\\ \n<', "é", "weather", '"name"', '"arguments"', "```", "to=", "\\ud800"]


def with_tools(family, **options):
    return turn_of(dialect(family), tools=TOOLS, **options)


def mangled(text, rng):
    for _ in range(rng.randrange(4)):
        at, other = rng.randrange(len(text) + 1), rng.randrange(len(text) + 1)
        text = rng.choice(
            [
                text[:at],
                text[:at] + text[at + rng.randrange(1, 12) :],
                text[:at] + rng.choice(DEBRIS) + text[at:],
                text[:at] + text[other:],
            ]
        )
    return text


def cut(text, rng):
    ends = sorted(rng.choices(range(len(text) + 1), k=rng.randrange(1, 30)))
    return [text[start:end] for start, end in zip([0, *ends], [*ends, len(text)], strict=True)]


@every_family
def test_reasoning_and_parallel_calls_are_read(family):
    reasoning, content, calls = parse(with_tools(family), THOUGHT[family] + WRITTEN[family])
    assert (reasoning, content, loaded(calls)) == ("Hm.", "", CALLS)


@every_family
def test_the_result_is_the_same_however_the_text_is_cut(family):
    rng = random.Random(family)
    turns = [
        with_tools(family),
        with_tools(family, answer_format=ANY_JSON),
        with_tools(family, prompt="<|start|>assistant" + THOUGHT[family].partition("Hm")[0]),
        turn_of(dialect(family)),
    ]
    parts = [THOUGHT[family], WRITTEN[family], FINAL[family] + " Some text, a < b. \n", ""]
    for _ in range(300):
        turn = rng.choice(turns)
        text = mangled(rng.choice([THOUGHT[family], ""]) + "".join(rng.choices(parts, k=2)), rng)
        whole = parse(turn, text)
        assert parse(turn, *text, "") == whole, text
        assert parse(turn, *cut(text, rng)) == whole, text


@every_family
def test_damage_loses_none_of_the_models_words(family):
    rng = random.Random(family)
    turn = with_tools(family)
    text = (THOUGHT[family] + WRITTEN[family]).replace("Hm.", "Ж").replace("Oslo", "Ж")
    for _ in range(300):
        damaged = mangled(text, rng)
        at = rng.randrange(len(damaged) + 1)
        damaged = damaged[:at] + "Ж" + damaged[at:]
        reasoning, content, calls = parse(turn, damaged)
        assert (reasoning + content + str(calls)).count("Ж") == damaged.count("Ж"), damaged


@every_family
def test_what_a_prompt_shows_of_calls_reads_back(family):
    arguments = {"city": 'a "b" \\ }\n</tool_call> ``` [TOOL_CALLS] é ', "more": {"k": [1, None, "{"]}, "": True}
    calls = [("weather", arguments), ("weather_now", {}), ("weather", OSLO)]
    assert dialect(family).calls.write(CALLS) == WRITTEN[family]
    assert loaded(parse(with_tools(family), dialect(family).calls.write(calls))[2]) == calls


@every_family
def test_arguments_stream_and_a_cut_off_call_keeps_what_it_had(family):
    parser = with_tools(family).parser()
    (first,) = parser.feed(WRITTEN[family].partition("slo")[0], last=False).calls
    assert (first.index, first.name, first.arguments) == (0, "weather", '{"city": "O')
    assert re.fullmatch("[0-9a-z]{9}" if "mistral" in family else "call_[0-9a-z]{24}", first.id)
    assert parser.feed("sl", last=True) == ("", "", [(0, None, None, "sl")])


@every_family
def test_a_call_cut_off_in_its_name_or_to_an_unknown_tool_is_content(family):
    text = WRITTEN[family].partition("ther")[0]
    assert parse(with_tools(family), text) == ("", text, [])
    _, content, calls = parse(with_tools(family), WRITTEN[family].replace("weather", "rm"))
    assert not calls
    assert "rm_now" in content
    assert "Oslo" in content


@every_family
def test_plain_text_is_untouched_and_not_held_back(family):
    text = '  {"title": "a <think> b"} [1] <b> \n'
    assert parse(with_tools(family), FINAL[family] + text) == ("", text, [])
    assert with_tools(family).parser().feed(FINAL[family] + "Hello there", last=False).content == "Hello there"


@every_family
def test_content_in_the_users_format_is_never_taken_for_a_call(family):
    text = " a " + WRITTEN[family] + " "
    turn = with_tools(family, answer_format=ANY_JSON)
    assert parse(turn, THOUGHT[family] + FINAL[family] + text) == ("Hm.", text, [])


@pytest.mark.parametrize(
    ("family", "text", "content"),
    [
        ("hermes", 'So.\n<tool_call>{"arguments": @, "name": "weather"}</tool_call> Done.', "So.\nDone."),
        ("hermes", '<tool_call> { "name" : "weather" , "arguments" : @ }', ""),
        ("hermes", '<tool_call>{"name": "weather", "arguments": "{\\"city\\": \\"Oslo\\", \\"days\\": 2}"}', ""),
        ("llama", '<|python_tag|>{"type": "function", "name": "weather", "parameters": @}', ""),
        ("mistral_list", 'So.[TOOL_CALLS] [{"name": "weather", "arguments": @, "id": "abcdefghi"}]', "So."),
        ("mistral_args", "[TOOL_CALLS]weather[CALL_ID]abcdefghi[ARGS]@", ""),
        ("harmony", " to=functions.weather<|channel|>commentary json<|message|>@", ""),
        ("harmony", "<|channel|>analysis to=functions.weather code<|message|>@", ""),
        (
            "harmony",
            "<|channel|>commentary<|message|>So.<|end|><|start|>assistant<|channel|>commentary "
            "to=functions.weather<|constrain|>json<|message|>@",
            "So.",
        ),
    ],
)
def test_the_variants_that_models_write_are_read(family, text, content):
    text = text.replace("@", '{"city": "Oslo", "days": 2}')
    assert parse(with_tools(family), text) == ("", content, [("weather", '{"city": "Oslo", "days": 2}')])


def test_arguments_without_a_closing_brace_do_not_swallow_the_next_call():
    calls = parse(with_tools("hermes"), WRITTEN["hermes"].replace("2}}", "2"))[2]
    assert calls == [("weather", '{"city": "Oslo", "days": 2\n'), ("weather_now", "{}")]


@pytest.mark.parametrize(
    "text", ['{"name": "Ada", "parameters": {}}', '{"name": "weather"}', "See " + WRITTEN["llama"]]
)
def test_llamas_json_is_content_unless_the_answer_starts_with_a_call(text):
    assert parse(with_tools("llama"), text) == ("", text, [])


def test_reasoning_that_the_template_opened_needs_no_opening():
    turn = turn_of(dialect("hermes"), prompt="(assistant)<think>\n")
    assert parse(turn, "Hm.\n</think>\n\nYes.") == parse(turn, "<think>Hm.</think>Yes.") == ("Hm.", "Yes.", [])
    assert parse(turn, "Still going </thi") == ("Still going </thi", "", [])


def test_harmony_is_parsed_without_tools_and_from_where_the_prompt_stops():
    model = dialect("harmony")
    assert parse(turn_of(model), THOUGHT["harmony"] + FINAL["harmony"] + "Yes.") == ("Hm.", "Yes.", [])
    assert parse(turn_of(model), THOUGHT["harmony"] + "<|channel|>fin") == ("Hm.", "", [])
    assert parse(turn_of(model, prompt="<|start|>assistant" + FINAL["harmony"] + "It"), " is.") == ("", " is.", [])


def test_an_answer_that_can_only_be_content_has_no_parser():
    assert turn_of(Dialect({}, PLAIN, byte_tokenizer(()))).parser() is None
    assert turn_of(dialect("hermes"), prompt="<think>\n\n</think>\n\n").parser() is None


@every_family
def test_the_work_grows_in_step_with_the_text(family):
    def steps(repeats):
        count = 0

        def step(*_):
            nonlocal count
            count += 1

        for text in (WRITTEN[family][:30] * repeats, WRITTEN[family] * repeats, " " * 20 * repeats):
            turn = with_tools(family)
            sys.setprofile(step)
            try:
                parse(turn, *re.findall("(?s).{1,5}", text))
            finally:
                sys.setprofile(None)
        return count

    parse(with_tools(family), WRITTEN[family])  # compiles the patterns
    assert steps(80) < 4.4 * steps(20)
