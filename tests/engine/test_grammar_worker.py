"""Constrained answers from a real worker. Its model is random, so it goes wherever the grammar lets it."""

import asyncio
import json

import jsonschema
import pytest
from tokenizers import Tokenizer

from kvferry_gateway.structured import schema_format
from tests.engine.harness import Refused, worker
from tests.schemas import SCHEMAS, SLOW, TYPES
from tests.tiny_models import prompt_of

STOP = frozenset({2})
ANSWERS = 4  # to each schema


def grammar(schema):
    return json.dumps(schema_format(schema, strict=True, param="schema"))


async def test_every_finished_answer_validates(tiny_llama):
    folder, _ = tiny_llama
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    # A random model would seldom end a string, a number or a list.
    biases = {'"': 9.0, "}": 3.0, "]": 3.0, ",": 3.0, "@": 8.0, ".": 5.0, "\\": 6.0, "py": 8.0, "<|im_end|>": 9.0}
    bias = {tokenizer.token_to_id(piece): value for piece, value in biases.items()}
    options = {"temperature": 1.0, "logit_bias": bias, "stop_token_ids": STOP}
    cases = [(name, seed) for name in SCHEMAS for seed in range(ANSWERS)]
    async with worker(folder, kv_cache_size="32MiB") as client:
        answers = await asyncio.gather(
            *(
                client.generate(prompt_of(4), 200, grammar=grammar(SCHEMAS[name]), seed=seed, **options)
                for name, seed in cases
            )
        )
        await client.settle()
    finished = [
        (name, answer) for (name, _), answer in zip(cases, answers, strict=True) if answer.finish_reason == "stop"
    ]
    for name, answer in finished:
        text = tokenizer.decode(answer.tokens)
        # Its `time` is draft 3's, which has no offset; pydantic checks that one.
        formats = jsonschema.FormatChecker(set(jsonschema.FormatChecker.checkers) - {"time"})
        jsonschema.validate(json.loads(text), SCHEMAS[name], format_checker=formats)
        if name in TYPES:
            TYPES[name].validate_json(text)
    assert len({name for name, _ in finished}) >= 50
    assert len(finished) >= 0.8 * len(cases)


async def test_other_streams_go_on_while_a_grammar_compiles_or_is_refused(tiny_llama):
    async with worker(tiny_llama[0]) as client:
        expected = await client.generate(prompt_of(8), 40)
        slow = asyncio.create_task(client.start(prompt_of(8), 5, grammar=grammar(SLOW), stop_token_ids=STOP))
        stream = await client.start(prompt_of(8), 40)
        with pytest.raises(Refused, match=r"grammar.*is not defined"):
            await client.start(prompt_of(8), 5, grammar=json.dumps({"type": "grammar", "grammar": "root ::= x"}))
        quick = await client.generate(prompt_of(8), 9, grammar=grammar({"type": "null"}), stop_token_ids=STOP)
        assert quick.finish_reason == "stop"
        assert (await client.finish(stream)).tokens == expected.tokens
        assert not slow.done()
        slow.cancel()


async def test_a_grammar_that_waits_too_long_for_its_turn_finds_the_worker_busy(tiny_llama, monkeypatch):
    monkeypatch.setattr("kvferry_engine.grammar.cache.WAIT_SECONDS", 0)
    async with worker(tiny_llama[0]) as client:
        with pytest.raises(Refused, match="busy"):
            await client.generate(prompt_of(4), 5, grammar=grammar({"type": "boolean"}), stop_token_ids=STOP)
        await client.settle()
