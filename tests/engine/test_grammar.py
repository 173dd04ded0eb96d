"""Grammars on their own: what the masks allow, and what becomes of a grammar that is wrong, slow or huge."""

import asyncio
import contextlib
import itertools
import json
import random
import re
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import psutil
import pytest
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer, decoders, models

from kvferry_engine.grammar import GrammarError, Grammars, constraint, trial
from kvferry_engine.grammar.compiler import Compiler
from kvferry_gateway.structured import Structured, schema_format
from tests.schemas import SLOW, closed
from tests.tiny_models import SMOL

STOP = frozenset({2})
VOCAB_SIZE = 49152 + 48  # padded, as many models' are
AMBIGUOUS = {"type": "grammar", "grammar": "root ::= s\ns ::= s s | [a-z ]"}


@pytest.fixture(scope="module")
def folder():
    return Path(hf_hub_download(SMOL, "tokenizer.json")).parent


@pytest.fixture(scope="module")
def tokenizer(folder):
    return Tokenizer.from_file(str(folder / "tokenizer.json"))


@pytest.fixture(scope="module")
def grammars(folder):
    grammars = Grammars(folder, VOCAB_SIZE)
    yield grammars
    grammars.close()


@pytest.fixture
def make():
    made = []
    yield lambda *args, **options: made.append(Grammars(*args, **options)) or made[-1]
    for grammars in made:
        grammars.close()


@pytest.fixture
def matches(grammars, tokenizer):
    async def matches(format, text):
        state = await grammars.constraint(json.dumps(format), STOP)
        return all(map(state.accept, [*tokenizer.encode(text).ids, *STOP]))

    return matches


def schema(value):
    return schema_format(value, strict=True, param="schema")


def literal(text):
    return json.dumps({"type": "const_string", "value": text})


def allowed(state, vocab_size=VOCAB_SIZE):
    masks = np.full((2, -(-vocab_size // 32)), -1, np.int32)
    state.fill(masks, 1)
    assert (masks[0] == -1).all()
    return set(np.flatnonzero(np.unpackbits(masks[1].view(np.uint8), bitorder="little")[:vocab_size]).tolist())


def trials():
    return [child for child in psutil.Process().children() if trial.__file__ in child.cmdline()]


def is_patient(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.nice() >= trial.NICENESS


async def test_a_string_holds_no_special_token_and_no_padding(grammars, tokenizer):
    state = await grammars.constraint(json.dumps(schema({"type": "string"})), STOP)
    assert state.accept(tokenizer.token_to_id('"'))
    special = {token for token, added in tokenizer.get_added_tokens_decoder().items() if added.special}
    tokens = allowed(state)
    assert len(tokens) > 40_000
    assert max(tokens) < tokenizer.get_vocab_size()
    assert not tokens & special


async def test_a_format_names_a_special_token_by_id_and_then_only_a_stop_token_follows(grammars):
    state = await grammars.constraint(json.dumps({"type": "token", "token": 5}), frozenset({2, 7}))
    assert allowed(state) == {5}
    assert state.accept(5)
    assert allowed(state) == {2, 7}
    assert state.accept(7)
    assert allowed(state) == set()


async def test_a_sentencepiece_vocabulary_is_read_with_its_spaces_and_bytes(make, tmp_path):
    pieces = ["</s>", "▁a", "a", "<0xC3>", "<0xA9>", "▁"]
    tokenizer = Tokenizer(models.Unigram([(piece, 0.0) for piece in pieces], byte_fallback=True))
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback()])
    tokenizer.add_special_tokens(["</s>"])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    state = await make(tmp_path, len(pieces)).constraint(literal(" aé"), frozenset({0}))
    for token, expected in ((1, {1, 5}), (3, {3}), (4, {4}), (0, {0})):
        assert allowed(state, len(pieces)) == expected
        assert state.accept(token)


async def test_whitespace_is_bounded_also_inside_a_tag(matches):
    plain = schema(closed(a={}))
    tagged = {"type": "tag", "begin": "<", "content": plain, "end": ">"}
    for text in ('{%s"a":1}', '{"a":%s1}', '{"a":[1,%s2]}', '{"a":{"b":{%s}}}'):
        for blank, fits in (("\n" + " " * 31, True), ("\n" * 33, False)):
            assert await matches(plain, text % blank) == fits
            assert await matches(tagged, f"<{text % blank}>") == fits
    assert not await matches(plain, '{"a":1} ')


@pytest.mark.parametrize("keywords", [{}, {"maxLength": 9}, {"minLength": 1}, {"pattern": r"^[\s\S]+é?$"}])
async def test_a_string_holds_no_raw_control_character_or_quote(matches, keywords):
    format = schema({"type": "string"} | keywords)
    assert await matches(format, '"a b"')
    for character in '\t\n\x01"\\':
        assert not await matches(format, f'"a{character}x"')


@pytest.mark.parametrize("keywords", [{}, {"pattern": "^.+$"}, {"pattern": r"^\S+$"}])
async def test_a_bounded_string_holds_no_surrogate_which_would_decode_as_three(grammars, tokenizer, keywords):
    format = json.dumps(schema({"type": "string", "maxLength": 2} | keywords))
    for spelling, taken in (('"íŁ¿"', True), ('"íłĢ"', False)):  # the bytes of U+D7FF and of U+D800
        state = await grammars.constraint(format, STOP)
        assert all(map(state.accept, [*map(tokenizer.token_to_id, spelling), *STOP])) == taken


async def test_a_string_with_only_a_least_length_takes_escapes(matches):
    format = schema({"type": "string", "minLength": 2})
    assert await matches(format, json.dumps('ab "c"\n'))
    assert not await matches(format, json.dumps("\n"))


async def test_choices_and_ebnf_match_whole_answers(matches):
    choice = Structured(guided_choice=["yes", 'n"o', "größe", ""]).answer_format()
    ebnf = Structured(ebnf='root ::= "(" root ")" | digit\r\ndigit ::= [0-9]\r\n').answer_format()
    assert [await matches(choice, text) for text in ("yes", 'n"o', "größe", "", "ye")] == [True] * 4 + [False]
    assert [await matches(ebnf, text) for text in ("((1))", "((1)")] == [True, False]


def random_regex(rng, depth=2):
    def atom():
        if depth and rng.random() < 0.5:
            return f"({'|'.join(random_regex(rng, depth - 1) for _ in range(rng.randint(1, 2)))})"
        return rng.choice(["a", "1", r"\^", r"\d", "[a^]", r"[\x01-\x08\d]", "[1a]"])

    repeats = ["", "", "?", "*", "+", "{2}", "{1,2}", "{0,2}", "{2,}"]
    return "".join(atom() + rng.choice(repeats) for _ in range(rng.randint(1, 2)))


@pytest.mark.parametrize("seed", range(25))
async def test_a_regex_matches_what_pythons_does(matches, seed):
    pattern = random_regex(random.Random(seed)) if seed else r"a(\^1{1,3})?"
    plain, quoted = Structured(regex=pattern).answer_format(), schema({"type": "string", "pattern": f"^{pattern}$"})
    for length in range(5):
        for text in map("".join, itertools.product("a1^", repeat=length)):
            expected = bool(re.fullmatch(pattern, text))
            assert await matches(plain, text) == await matches(quoted, f'"{text}"') == expected, (pattern, text)


@pytest.mark.parametrize(
    ("format", "reason"),
    [
        ({"type": "grammar", "grammar": "root ::= missing"}, 'invalid: EBNF parser error.*"missing" is not defined'),
        ({"type": "grammar", "grammar": "root ::= " + "(" * 50_000}, "invalid"),
        ({"type": "regex", "pattern": "a(?=b)"}, "invalid: .*Lookahead"),
        ({"type": "token", "token": 10**6}, "invalid"),
        ({"type": "unheard of"}, "invalid"),
        (None, "invalid"),
    ],
)
async def test_an_invalid_grammar_is_refused_with_its_cause_and_is_not_logged(grammars, capfd, format, reason):
    with pytest.raises(GrammarError, match=reason):
        await grammars.constraint(json.dumps(format), STOP)
    assert capfd.readouterr().err == ""


async def test_a_grammar_that_needs_too_much_memory_is_refused_and_the_next_compiles(grammars):
    chain = "".join(f'r{n} ::= r{n + 1} "a" | "b" r{n}\n' for n in range(20_000))
    with pytest.raises(GrammarError, match="more than 512 MiB"):
        await grammars.constraint(
            json.dumps({"type": "grammar", "grammar": f'root ::= r0\n{chain}r20000 ::= "c"'}), STOP
        )
    assert allowed(await grammars.constraint(literal("after"), STOP))


async def test_a_compile_that_crashes_refuses_only_its_own_grammar(grammars):
    slow = asyncio.create_task(grammars.constraint(json.dumps(schema(SLOW)), STOP))
    # Only a compile that has gone on for a while has the low priority, which tells it from the forks that are ending.
    while not (forks := [fork for process in trials() for fork in process.children() if is_patient(fork)]):
        await asyncio.sleep(0.05)
    forks[0].send_signal(signal.SIGSEGV)
    with pytest.raises(GrammarError, match="the compiler stopped"):
        await slow
    assert allowed(await grammars.constraint(literal("after a crash"), STOP))


async def test_a_slow_grammar_is_refused_and_a_quick_one_overtakes_it(make, folder):
    grammars = make(folder, VOCAB_SIZE, cpu_seconds=0.7)
    slow = asyncio.create_task(grammars.constraint(json.dumps(schema(SLOW)), STOP))
    await asyncio.sleep(0)
    assert allowed(await grammars.constraint(literal("quick"), STOP))
    assert not slow.done()
    with pytest.raises(GrammarError, match="too long to compile"):
        await slow


async def test_equal_grammars_compile_once_and_the_least_recent_is_dropped(make, folder, monkeypatch):
    compiled, compile = [], Compiler.compile
    monkeypatch.setattr(Compiler, "compile", lambda self, text: compiled.append(text) or compile(self, text))
    a, b, c = (literal(letter) + " " * 100_000 for letter in "abc")
    grammars = make(folder, VOCAB_SIZE, cache_bytes=250_000)
    leaver, *stayers = (asyncio.create_task(grammars.constraint(a, STOP)) for _ in range(4))
    await asyncio.sleep(0)
    leaver.cancel()
    assert len(set(await asyncio.gather(*stayers))) == 3
    for text in (b, a, c, a, b):
        await grammars.constraint(text, STOP)
        assert 0 < grammars.cached_bytes <= 250_000
    assert compiled == [a, b, c, b]


async def test_a_grammar_outlives_the_compiler_that_made_it(grammars, monkeypatch):
    monkeypatch.setattr("kvferry_engine.grammar.compiler._RENEW_AFTER", 1)
    before = allowed(await grammars.constraint(literal("older"), STOP))
    old = grammars._compiler._native
    assert allowed(await grammars.constraint(literal("newer"), STOP)) != before
    assert grammars._compiler._native is not old
    del old
    assert allowed(await grammars.constraint(literal("older"), STOP)) == before


async def test_an_ambiguous_grammar_is_given_up_on(grammars, tokenizer, monkeypatch):
    monkeypatch.setattr(constraint, "ALLOWANCE_SECONDS", 0.05)
    state = await grammars.constraint(json.dumps(AMBIGUOUS), STOP)
    for token in tokenizer.encode("the quick brown fox " * 500).ids:
        if not allowed(state) or not state.accept(token):
            break
    assert "too ambiguous" in state.failure
    assert allowed(state) == set()


async def test_a_mask_that_takes_too_long_is_left_behind_and_its_grammar_refused_meanwhile(grammars, monkeypatch):
    grammar = json.dumps({"type": "grammar", "grammar": 'root ::= "held up"'})
    state, release = await grammars.constraint(grammar, STOP), threading.Event()
    monkeypatch.setattr(constraint, "ALLOWANCE_SECONDS", 0.01)
    monkeypatch.setattr(type(state._matcher), "fill_next_token_bitmask", lambda *_: release.wait())
    try:
        assert allowed(state) == set()
        assert "too ambiguous" in state.failure
        with pytest.raises(GrammarError, match="too ambiguous"):
            await grammars.constraint(grammar, STOP)
    finally:
        release.set()


async def test_the_trial_process_starts_with_the_first_grammar_and_again_if_it_dies(make, folder):
    before = trials()
    grammars = make(folder, VOCAB_SIZE)
    assert trials() == before
    await grammars.constraint(literal("one"), STOP)
    (process,) = set(trials()) - set(before)
    process.suspend()  # so that it dies with the next question unread
    second = asyncio.create_task(grammars.constraint(literal("two"), STOP))
    await asyncio.sleep(0.05)
    process.kill()
    assert allowed(await second)
    grammars.close()
    assert trials() == before


def test_the_trial_process_ends_with_a_script_that_has_no_main_guard_and_is_killed(folder, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import os, pathlib, sys\n"
        "from kvferry_engine.grammar.compiler import Compiler, _answer\n"
        "compiler = Compiler(pathlib.Path(sys.argv[1]), 49152, 10)\n"
        "print(_answer(compiler._ask(sys.argv[2])), flush=True)\n"
        "os.kill(os.getpid(), 9)\n"
    )
    # The trial process shares the script's output, which therefore ends only when both have.
    command = [sys.executable, script, folder / "tokenizer.json", literal("x")]
    output = subprocess.run(command, stdout=subprocess.PIPE, timeout=120).stdout
    assert json.loads(output)["format"]["value"] == "x"


async def test_a_model_without_a_tokenizer_says_so(make, tmp_path):
    with pytest.raises(GrammarError, match=r"tokenizer\.json"):
        await make(tmp_path, 512).constraint(literal("x"), STOP)
