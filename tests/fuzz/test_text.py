"""The readers of clients' JSON, schemas and regexes, and of models' text."""

import contextlib
import json
import re

import msgspec
import pytest

from kvferry_gateway import json_bounds
from kvferry_gateway.detokenizer import Detokenizer
from kvferry_gateway.errors import ApiError
from kvferry_gateway.structured import schema_format
from kvferry_gateway.structured.patterns import LengthUnsupported, Unsupported, plain_regex, string_regex
from tests.fuzz.making import odd_json
from tests.gateway.formats import MARKERS, THOUGHT, TOOLS, WRITTEN, dialect, parse, turn_of

REGEX = [
    *'ab-^$.|*+?()[]{},\\"é😀\0',
    *("(?:", "(?i)", "(?=", "(?<n>", "(?>", "(?(1)", "[^", "[a-c]", "{2}", "{0,3}", "{200}", "{99999999999}", "(a|b)"),
    *(r"\d", r"\W", r"\s", r"\b", r"\1", r"\x00", r"\ud800", r"\u{61}", r"\u{ffffff}", r"\p{L}", r"\N{", r"[^\s\S]"),
]
NUMBERS = [0, 1, 2, 7, -1, 0.5, 1e-300, 1e308, -1e308, 2**31, 2**63, 10**400]
TYPES = ["object", "array", "string", "number", "integer", "boolean", "null"]


def regex(rng):
    return "".join(rng.choices(REGEX, k=rng.randrange(7)))


def schema(rng, depth=3):
    if not depth or rng.random() < 0.1:
        return rng.choice([True, False, {}, {"type": rng.choice(TYPES)}])
    makers = {
        "type type type": lambda: rng.choice([*TYPES, rng.sample(TYPES, 2)]),
        "items additionalProperties propertyNames not contains unevaluatedItems": lambda: schema(rng, depth - 1),
        "anyOf allOf oneOf prefixItems": lambda: [schema(rng, depth - 1) for _ in range(rng.randrange(3))],
        "properties $defs patternProperties": lambda: {key: schema(rng, depth - 1) for key in rng.sample("ab(", 2)},
        "minimum maximum exclusiveMinimum exclusiveMaximum multipleOf": lambda: rng.choice(NUMBERS),
        "minLength maxLength minItems maxItems minProperties maxProperties": lambda: rng.choice(NUMBERS),
        "$ref": lambda: rng.choice(["#", "#/$defs/a", "#/anyOf/0", "#/anyOf/-1", "#/type/0", "#/%ff", "other"]),
        "enum const": lambda: [odd_json(rng, 1), rng.choice(NUMBERS)],
        "required": lambda: rng.sample("abc", 2),
        "pattern": lambda: regex(rng),
        "format": lambda: rng.choice(["date", "email", "uuid", "int32", ""]),
    }
    return {
        rng.choice(names.split()): odd_json(rng, 1) if rng.random() < 0.03 else make()
        for names, make in rng.choices(list(makers.items()), k=rng.randint(1, 4))
    }


def depth_and_values(value):
    if not isinstance(value, list | dict):
        return 0, 1
    depths, counts = zip(*map(depth_and_values, value.values() if isinstance(value, dict) else value), strict=True)
    return 1 + max(depths), 1 + sum(counts)


def test_json_is_measured_rightly_wherever_its_pieces_end(rng, cases, monkeypatch):
    for _ in cases(500):
        monkeypatch.setattr(json_bounds, "_PIECE_BYTES", rng.choice([1, 2, 3, 7, 64, 4096]))
        value = odd_json(rng)
        assert json_bounds.measure(msgspec.json.encode(value))[:2] == depth_and_values(value), value


def test_token_ids_are_decoded_rightly_or_left_to_the_decoder(rng, cases, monkeypatch):
    def row():
        return rng.choices([0, 7, 49151, 2**70], k=rng.choice([0, 1, 9]))

    for _ in cases(500):
        monkeypatch.setattr(json_bounds, "_PIECE_BYTES", rng.choice([1, 3, 64]))
        plain = rng.choice([row(), [row() for _ in range(3)]])
        mixed = rng.choice([[1, row()], [row(), 1], [row(), 1, row()], [[row()]], [-1], [0.5], ["1"], {"1": 1}, 1])
        for value, expected in ((plain, plain), (mixed, None)):
            assert json_bounds.decode_ids(json.dumps(value, indent=rng.choice([None, 1])).encode()) == expected


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_regex_is_refused_or_rewritten_to_match_no_more(rng, cases):
    texts = ["", *'ab-"é\0\n1 ', "aa", "ab", "ba", "aaa"]
    for _ in cases(2000):
        pattern = regex(rng)
        with contextlib.suppress(Unsupported, LengthUnsupported):
            string_regex(pattern, rng.choice([0, 0, 3]), rng.choice([5, 1000])).encode()
        with contextlib.suppress(Unsupported):
            written = plain_regex(pattern).encode().decode()
            rewritten = re.compile(re.sub(r"\\u\{(\w+)\}", lambda code: rf"\U{code[1]:0>8}", written))
            if not re.search(r"\\u\{|\(\?<|\[\^\]", pattern):  # JavaScript's spellings
                assert all(re.fullmatch(pattern, text, re.ASCII) for text in texts if rewritten.fullmatch(text)), (
                    pattern
                )


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_schema_is_refused_or_rewritten(rng, cases):
    for _ in cases(1500):
        text = json.dumps(schema(rng))
        try:
            assert isinstance(schema_format(text, strict=rng.random() < 0.3, param="it")["json_schema"], dict)
        except ApiError as error:
            assert (error.status, error.param) == (400, "it")
        except Exception as error:
            error.add_note(text)
            raise


@pytest.mark.parametrize("family", WRITTEN)
def test_any_text_is_parsed_the_same_however_it_is_cut(family, rng, cases):
    turn, sample = turn_of(dialect(family), tools=TOOLS), THOUGHT[family] + WRITTEN[family]
    for _ in cases(50):
        starts = rng.choices(range(len(sample)), k=4)
        debris = [sample[start : start + rng.randrange(90)] for start in starts] + rng.sample([*MARKERS, *'{}"\\ '], 3)
        text = sample[: rng.randrange(len(sample))] + "".join(rng.sample(debris, rng.randrange(7)))
        whole = parse(turn, text)
        assert parse(turn, *text, "") == whole, text
        assert {name for name, _ in whole[2]} <= {"weather", "weather_now"}


def test_any_tokens_are_streamed_as_the_tokenizer_decodes_them(tokenizer, rng, cases):
    for _ in cases(300):
        tokens = rng.choices(rng.choice([range(260), range(110, 260), range(49152)]), k=rng.choice([1, 5, 30, 150]))
        text = tokenizer.decode(tokens, skip_special_tokens=False)
        start = rng.randrange(len(text) + 1)
        stop = text[start : start + 3] if rng.random() < 0.5 else ""
        detokenizer, streamed = Detokenizer(tokenizer, [], [stop] if stop else []), ""
        for at, token in enumerate(tokens, 1):
            piece = detokenizer.feed([token], "length" if at == len(tokens) else None)
            streamed += piece.text
            if piece.finish_reason:
                break
        assert streamed == (text.partition(stop)[0] if stop else text), (tokens, stop)
