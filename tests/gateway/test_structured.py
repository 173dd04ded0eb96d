"""What the gateway makes of the fields that constrain an answer. tests/engine shows that workers enforce the result."""

import re

import jsonschema
import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvferry_gateway.errors import ApiError
from kvferry_gateway.structured import Structured, schema_format
from tests.schemas import NULL, STRING, closed


def answer_format(**fields):
    return msgspec.convert(fields, Structured).answer_format()


def rewritten(schema, strict=True):
    return schema_format(schema, strict=strict, param="response_format")["json_schema"]


def test_every_name_for_a_constraint_gives_the_same_format():
    schema, text = closed(a=NULL), msgspec.json.encode(closed(a=NULL)).decode()
    unset = {"regex": None, "json_object": None, "disable_any_whitespace": False}
    groups = [
        [
            {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}},
            {"response_format": {"type": "json_object", "schema": schema}},
            {"response_format": {"type": "text"}, "guided_json": schema},
            {"structured_outputs": {"json": text} | unset},
            {"json_schema": text},
        ],
        [{"response_format": {"type": "json_object"}}, {"structured_outputs": {"json_object": True}}],
        [{"regex": "a+"}, {"guided_regex": "a+"}, {"structured_outputs": {"regex": "a+"}}],
        [{"guided_choice": ["a"]}, {"structured_outputs": {"choice": ["a"]}}],
        [{name: 'root ::= "a"'} for name in ("ebnf", "grammar", "guided_grammar")],
    ]
    for first, *others in groups:
        assert answer_format(**first)
        assert all(answer_format(**other) == answer_format(**first) for other in others)
    assert answer_format(response_format={"type": "text"}, structured_outputs=unset) is None


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"regex": "a", "guided_choice": ["a"]}, "regex and guided_choice cannot be used together"),
        ({"ebnf": "a", "response_format": {"type": "json_object"}}, "ebnf and response_format"),
        ({"response_format": {"type": "json_schema"}}, "needs json_schema.schema"),
        ({"structured_outputs": {"whitespace_pattern": " "}}, "structured_outputs.whitespace_pattern is not supported"),
        ({"structured_outputs": {"regex": 3}}, "must be a string"),
        ({"guided_choice": []}, "list of 1 to"),
        ({"guided_json": "{"}, "not JSON"),
        ({"guided_json": {"const": "\ud800"}}, "not JSON"),
        ({"guided_json": "[" * 100_000}, "nested too deeply"),
        ({"ebnf": "a" * 200_000}, "may have 131,072"),
        ({"regex": "(a"}, "unterminated subpattern"),
        ({"regex": r"(a)\1"}, "backreference"),
        ({"regex": "a(?=b)"}, "lookaround"),
        ({"regex": "(?i)a"}, "flags"),
        ({"regex": "a^b"}, "anchor in the middle"),
        ({"regex": "(" * 2000 + ")" * 2000}, "nested too deeply"),
        ({"regex": "(?:" * 25 + "a" + "){2,}" * 25}, "too many nested repeats"),
    ],
)
def test_bad_fields_are_refused_by_name(fields, reason):
    with pytest.raises(ApiError, match=re.escape(reason)) as refusal:
        answer_format(**fields)
    assert refusal.value.status == 400
    assert refusal.value.param.partition(".")[0] in fields


@pytest.mark.parametrize(
    ("keyword", "kept", "dropped"),
    [
        ("uniqueItems", {"type": "array"}, True),
        ("contains", {"type": "array"}, NULL),
        ("not", STRING, {"const": "a"}),
        ("if", STRING, {"minLength": 1}),
        ("format", STRING, "credit-card"),
        ("pattern", STRING | {"maxLength": 3}, r"^(?!a)\w+$"),
        ("pattern", {"enum": ["a", "b"]}, "a"),
        ("maxLength", STRING | {"pattern": "^abc$"}, 2),
        ("maxLength", STRING | {"format": "hostname"}, 20),
        ("multipleOf", {"type": "number"}, 0.01),
        ("multipleOf", {"type": "integer", "minimum": 0}, 5),
        ("dependentRequired", closed(a=NULL), {"a": ["b"]}),
        ("patternProperties", closed(a=NULL), {"^a": STRING}),
        ("propertyNames", closed(a=NULL), {"minLength": 2}),
    ],
)
def test_a_keyword_that_cannot_be_enforced_is_refused_if_strict_and_otherwise_dropped(keyword, kept, dropped):
    schema = closed(field=kept | {keyword: dropped})
    with pytest.raises(ApiError, match=f"{keyword} at #/properties/field cannot be enforced"):
        rewritten(schema)
    assert rewritten(schema, strict=False) == rewritten(closed(field=kept))


def test_a_one_of_whose_schemas_overlap_is_refused_if_strict_and_otherwise_any_of():
    branches = [{"type": "integer"}, {"type": "number"}]
    with pytest.raises(ApiError, match="oneOf at # cannot be enforced"):
        rewritten({"oneOf": branches})
    assert rewritten({"oneOf": branches}, strict=False) == {"anyOf": branches}


def test_a_range_without_a_number_of_six_decimals_is_refused_if_strict():
    narrow = {"type": "number", "minimum": 1e-9, "maximum": 1e-8}
    with pytest.raises(ApiError, match="maximum at # cannot be enforced"):
        rewritten(narrow)
    assert rewritten(narrow, strict=False) == {"type": "number"}


def nested(depth):
    return closed(a=nested(depth - 1)) if depth else NULL


@pytest.mark.parametrize(
    ("schema", "reason"),
    [
        ({"$ref": "other.json"}, "must point into the schema itself"),
        ({"$ref": "#/$defs/missing"}, "does not exist"),
        (closed(a={"type": "text"}), "#/properties/a is malformed"),
        ({"items": 3}, "#/items is malformed"),
        (closed(a=False), "no value can match"),
        ({"type": "string", "enum": [1]}, "no value can match"),
        ({"type": "integer", "exclusiveMinimum": 1, "exclusiveMaximum": 2}, "no value can match"),
        (nested(70), "nested more than 64 deep"),
        ({"type": "object", "anyOf": [{"$ref": "#"}]}, "nested more than 64 deep"),
        ({"allOf": [{"anyOf": [{"minimum": n}, {"maximum": -n}]} for n in range(40)]}, "too complex"),
    ],
)
def test_an_unusable_schema_is_refused_even_if_not_strict(schema, reason):
    with pytest.raises(ApiError, match=re.escape(reason)):
        rewritten(schema, strict=False)


def test_annotations_change_nothing():
    notes = {"title": "T", "description": "D", "default": 1, "examples": [{"not": 1}], "x-mine": {"if": 2}}
    assert rewritten(closed(a=STRING | notes) | notes) == rewritten(closed(a=STRING))


VALUES = [None, True, 0, 1, 2, 1.5, "", "a", "ab", [], [1], ["a"], [1, "a"], [None, None], {}]
VALUES += [{name: value} for name in "ab" for value in VALUES] + [{"a": 1, "b": "a"}, {"a": None, "b": None}]
NAMES, COUNTS = st.sampled_from("ab"), st.integers(0, 2)
TYPES = st.sampled_from(["object", "array", "string", "number", "integer", "null"])
ASSERTIONS = {
    "type": TYPES | st.lists(TYPES, min_size=1, max_size=2, unique=True),
    "enum": st.lists(st.sampled_from(VALUES), min_size=1, max_size=4),
    "const": st.sampled_from(VALUES),
    "required": st.lists(NAMES, unique=True),
    **dict.fromkeys(("minimum", "exclusiveMaximum", "minLength", "maxLength", "minItems", "maxItems"), COUNTS),
    **dict.fromkeys(("minProperties", "maxProperties"), COUNTS),
}


def schemas(inner=None):
    keywords = dict(ASSERTIONS)
    if inner is not None:
        keywords |= dict.fromkeys(("anyOf", "oneOf", "allOf", "prefixItems"), st.lists(inner, min_size=1, max_size=2))
        keywords |= dict.fromkeys(("items", "additionalProperties", "propertyNames"), inner)
        keywords |= {"properties": st.dictionaries(NAMES, inner)}
    pairs = st.one_of([st.tuples(st.just(name), values) for name, values in keywords.items()])
    return st.lists(pairs, max_size=4).map(dict)


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(schemas(st.booleans() | schemas(st.booleans() | schemas())))
def test_what_matches_the_rewritten_schema_matches_the_original(schema):
    try:
        narrow = jsonschema.Draft202012Validator(rewritten(schema))
    except ApiError as refusal:
        assert re.search("cannot be enforced|no value can match", str(refusal))
    else:
        original = jsonschema.Draft202012Validator(schema)
        assert all(original.is_valid(value) for value in VALUES if narrow.is_valid(value))
