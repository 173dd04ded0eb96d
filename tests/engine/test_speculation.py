"""Speculation changes how many steps an answer takes, and nothing else."""

import asyncio
import json
import random
from itertools import count
from types import SimpleNamespace

import pytest
from tokenizers import Tokenizer

from kvferry_engine.chunks import rows_beside_answers
from kvferry_engine.grammar import Grammars
from kvferry_engine.grammar.forecast import likely_blank
from kvferry_engine.speculation.costs import Costs
from kvferry_engine.speculation.drafter import Drafter, Guess, first_odds
from kvferry_engine.speculation.lookup import Lookup
from kvferry_engine.speculation.speculator import Speculator
from kvferry_gateway.structured import schema_format
from kvferry_protocol.reach import Full
from tests.engine.harness import worker
from tests.engine.simulation import Guesser, Simulation, layout_of
from tests.tiny_models import prompt_of

STOP = frozenset({2})
PERSON = {
    "type": "object",
    "properties": {"first_name": {"type": "string", "maxLength": 9}, "is_member": {"type": "boolean"}},
    "required": ["first_name", "is_member"],
    "additionalProperties": False,
}
GRAMMAR = json.dumps(schema_format(PERSON, strict=True, param="schema"))


def cpu_costs():
    """Four rows cost what one does."""
    return Costs(1.0, lambda: 0.25, int)


def free_rows(client):
    """So that what is drafted does not depend on this machine's timings."""
    client.engine.speculator._costs.curve = lambda rows, context, extra: [1.0] * (extra + 1)


class Oracle:
    """Knows the answer, and spoils one guess in five."""

    def __init__(self, whole):
        self.whole, self.dice = whole, random.Random(0)

    def guess(self, tokens, most):
        following = [*self.whole[len(tokens) :], 5, 6][:most]
        return [Guess(token if self.dice.random() < 0.8 else 7, 0, 0.9) for token in following]


async def test_answers_and_logprobs_are_those_without_speculation(tiny_llama, monkeypatch):
    cases = [
        {},
        {"temperature": 1.0, "top_p": 0.9, "seed": 3, "logprobs": 2},
        {"repetition_penalty": 1.3, "presence_penalty": 0.5, "frequency_penalty": 0.3, "logprobs": 0},
        {"logit_bias": {2: 30.0}, "min_tokens": 21, "stop_token_ids": STOP},
        {"temperature": 1.0, "seed": 1, "grammar": GRAMMAR, "stop_token_ids": STOP, "logprobs": 1},
    ]
    prompts = [prompt_of(9 + index, index) for index in range(len(cases))]

    def run(client):
        return asyncio.gather(*(client.generate(p, 60, **case) for p, case in zip(prompts, cases, strict=True)))

    async with worker(tiny_llama[0], speculation="off") as client:
        expected = await run(client)
        assert (await client.settle()).drafted_tokens == 0
    wholes = [prompt + answer.tokens for prompt, answer in zip(prompts, expected, strict=True)]
    async with worker(tiny_llama[0]) as client:
        free_rows(client)
        rounds = [await run(client)]
        status = await client.settle()
        assert 0 < status.forced_tokens <= status.accepted_tokens < status.drafted_tokens

        def guess(self, tokens, most):
            whole = next(whole for whole in wholes if whole[:9] == tokens[:9])
            return vars(self).setdefault("oracle", Oracle(whole)).guess(tokens, most)

        monkeypatch.setattr(Drafter, "guess", guess)
        rounds.append(await run(client))
        later = await client.settle()
        assert later.accepted_tokens > status.accepted_tokens + 100
        assert later.generation_tokens == 2 * sum(len(answer.tokens) for answer in expected)
        # This one reads the pages that drafted steps wrote.
        resumed = await client.generate(wholes[0][:-10], 10)
        assert (resumed.resumed, resumed.tokens) == (48, wholes[0][-10:])
    for answers in rounds:
        for answer, plain in zip(answers, expected, strict=True):
            assert (answer.tokens, answer.finish_reason) == (plain.tokens, plain.finish_reason)
            assert [s.logprob for s in answer.scores] == pytest.approx([s.logprob for s in plain.scores], abs=1e-3)


async def test_a_dead_end_inside_a_draft_fails_the_answer_before_any_wrong_token(tiny_llama, monkeypatch):
    letters = [Tokenizer.from_file(str(tiny_llama[0] / "tokenizer.json")).token_to_id(letter) for letter in "abc"]
    monkeypatch.setattr(Drafter, "guess", lambda self, tokens, most: [Guess(letters[1], 0, 0.9)] * min(most, 8))
    monkeypatch.setattr("kvferry_engine.grammar.constraint.Constraint.forecast", lambda self, length: object())
    elements = [{"type": "token", "token": letters[1]}] * 6
    async with worker(tiny_llama[0]) as client:
        free_rows(client)
        # The grammar ends, and there is no stop token to end the answer with.
        grammar = json.dumps({"type": "sequence", "elements": elements})
        request_id = await client.start(prompt_of(5), 30, grammar=grammar)
        tokens = []
        while not hasattr(message := await client.inbox[request_id].get(), "reason"):
            tokens += getattr(message, "tokens", [])
        assert (message.reason, set(tokens)) == ("grammar", {letters[1]})
        assert (await client.settle()).accepted_tokens > 0


async def test_a_schema_is_forecast_across_whitespace_in_the_layout_of_the_answer(tiny_llama):
    tokenizer = Tokenizer.from_file(str(tiny_llama[0] / "tokenizer.json"))
    grammars = Grammars(tiny_llama[0], tokenizer.get_vocab_size(), forecasts=True)
    try:
        for written, following in {
            '{\n    "first_name": "Al",': '\n    "is_member":',
            '{"first_name": "Al"': ', "is_member":',
            '{"first_name":"Al","is_member":true': "}",
        }.items():
            forecast = (await grammars.constraint(GRAMMAR, STOP)).forecast(0)
            tokens = tokenizer.encode(written, add_special_tokens=False).ids
            guesses = Drafter(first_odds(), forecast).guess(tokens, 15)
            assert tokenizer.decode([guess.token for guess in guesses if guess.forced]) == following
        endless = await grammars.constraint(json.dumps({"type": "regex", "pattern": r"a*[^\s\S]"}), STOP)
        guesses = Drafter(first_odds(), endless.forecast(0)).guess([], 15)
        assert set(tokenizer.decode([guess.token for guess in guesses])) == {"a"}
    finally:
        grammars.close()


async def test_a_forecast_stops_in_the_middle_of_forced_text_once_its_time_is_spent(tiny_llama, monkeypatch):
    tokenizer = Tokenizer.from_file(str(tiny_llama[0] / "tokenizer.json"))
    grammars = Grammars(tiny_llama[0], tokenizer.get_vocab_size(), forecasts=True)
    try:
        constraint = await grammars.constraint(json.dumps({"type": "regex", "pattern": "abcdefghij"}), STOP)
    finally:
        grammars.close()
    slow = SimpleNamespace(thread_time=count(step=0.02).__next__)
    monkeypatch.setattr("kvferry_engine.grammar.forecast.time", slow)
    drafter = Drafter(first_odds(), constraint.forecast(0))
    assert tokenizer.decode([guess.token for guess in drafter.guess([], 15)]) == "ab"
    assert drafter.guess([], 15) == []


@pytest.mark.parametrize(
    ("text", "mark", "blank"),
    [
        (b'{\n  "a": {', b'"', b"\n    "),
        (b'{\n  "a": {\n    "b": 1', b"}", b"\n  "),
        (b'{\n  "a": ["x",', b'"', b" "),
        (b'{\n  "a": 1,\n ', b'"', b" "),
    ],
)
def test_whitespace_is_guessed_from_the_layout_so_far(text, mark, blank):
    assert likely_blank(text, mark) == blank


def test_a_lookup_continues_the_longest_match_and_a_repeating_text():
    assert Lookup().continuation([1, 2, 3, 4, 5, 9, 3, 8, 1, 2, 3], [], 2) == ([4, 5], 3)
    assert Lookup().continuation([7, 1, 2, 1, 2], [], 5) == ([1, 2, 1, 2, 1], 2)
    assert Lookup().continuation([1, 2, 3], [], 5) == ([], 0)
    assert Lookup().continuation([256, 0, 1], [], 5) == ([], 0)  # whose bytes match across two tokens


def test_a_lookup_gives_up_among_many_matches_across_two_tokens():
    assert Lookup().continuation([1, 7, *[256] * 10, 1], [], 1) == ([7], 1)
    assert Lookup().continuation([1, 7, *[256] * 5000, 1], [], 1) == ([], 0)


def test_a_long_prompt_is_indexed_a_slice_at_a_time():
    lookup, tokens = Lookup(), [*range(30_000), 29_000]
    assert [lookup.continuation(tokens, [], 1)[0] for _ in range(4)] == [[], [], [], [29_001]]


def simulate(streams, drafter, costs=None):
    """The steps that answers of 100 tokens took, and how many of them were scheduled behind another."""
    speculator = Speculator(costs or cpu_costs(), 64)
    world = Simulation(layout_of((Full(), 1)), 1000, step_tokens=256, seats=32, verify=False, speculator=speculator)
    for seed in range(streams):
        world.add(prompt_of(4, seed), 100).drafter = drafter()
    steps = overlapped = 0
    while not all(request.ended for request in world.requests):
        world.tick()
        steps, overlapped = steps + 1, overlapped + len(world.flying)
    return steps, overlapped, world.accepted + world.rejected


def test_one_stream_with_good_guesses_takes_far_fewer_steps():
    steps, _, _ = simulate(1, lambda: Guesser(random.Random(0), right=1))
    assert steps < 40


def test_a_batch_whose_rows_all_cost_keeps_its_overlap_and_drafts_nothing():
    assert simulate(16, lambda: Guesser(random.Random(0), right=1)) == (100, 99, 0)


def test_speculation_backs_off_where_extra_rows_were_measured_to_be_slow():
    costs = cpu_costs()
    for rows in range(1, 17):
        for _ in range(3):
            costs.add(rows, 100, float(rows))
    assert simulate(1, lambda: Guesser(random.Random(0), right=1), costs) == (100, 99, 0)


def test_odds_follow_what_came_though_no_step_ran_the_guesses():
    dice, tokens, drafter = random.Random(0), [], Drafter(first_odds())
    for _ in range(600):
        tokens.append(dice.randrange(50))
        drafter.guess(tokens, 4)
    assert drafter.guess([*tokens, 999, tokens[0]], 4)[0].chance < 0.1


def test_a_prompt_takes_fewer_rows_of_a_step_that_answers_wait_for():
    world = Simulation(layout_of((Full(), 1)), 1000, step_tokens=256, verify=False)
    world.scheduler.rows_beside_answers = rows_beside_answers(step_seconds=0.03125, rows_per_second=640)
    world.add(prompt_of(256), 50)
    world.add(prompt_of(2048, 1), 1)
    steps = [world.scheduler.schedule() for _ in range(3)]
    assert [step.prompt_rows for step in steps] == [256, 80, 80]
