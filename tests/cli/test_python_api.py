"""`LLM` answers as transformers does, and refuses what HTTP refuses."""

import copy
import io
import json
import re
import sys

import numpy as np
import pydantic
import pytest
import torch
from transformers import AutoTokenizer

from kvferry import LLM, InputError, SamplingParams, SetupError
from kvferry.offline import batch
from kvferry_engine.engine import Engine
from kvferry_engine.grammar.cache import COMPILES_AT_ONCE, Grammars
from tests.tiny_models import greedy, prompt_of

SEATS = 4
GREEDY = {"temperature": 0, "use_tqdm": False}
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def llm(tiny_llama):
    sizes = {"kv_cache_size": "8MiB", "host_cache_size": 2**20, "max_model_len": 256, "max_num_seqs": SEATS}
    with torch.inference_mode(), LLM(tiny_llama[0], dtype=torch.float32, device="cpu", **sizes) as llm:
        yield llm


@pytest.fixture(scope="module")
def tokenizer(tiny_llama):
    return AutoTokenizer.from_pretrained(tiny_llama[0])


@pytest.fixture
def submitted(monkeypatch):
    """For each request that reaches the engine, its message and how many the engine then has."""
    seen, submit = [], Engine.submit

    def watched(engine, message, send):
        submit(engine, message, send)
        seen.append((message, len(engine.requests)))

    monkeypatch.setattr(Engine, "submit", watched)
    return seen


def test_a_batch_of_texts_and_token_ids_is_answered_in_order_as_transformers_would(llm, tiny_llama, tokenizer):
    ids = prompt_of(40)
    prompts = ["Once upon a time", ids, np.array(ids[:5]), {"prompt_token_ids": torch.tensor(ids[:9])}, "你好"]
    results = llm.generate(prompts, [SamplingParams(max_tokens=count) for count in (6, 1, 4, 2, 3)], **GREEDY)
    expected = [tokenizer.encode(prompts[0]), ids, ids[:5], ids[:9], tokenizer.encode("你好")]
    assert [result.prompt_token_ids for result in results] == expected
    assert [result.prompt for result in results] == [prompts[0], None, None, None, "你好"]
    for result, count in zip(results, (6, 1, 4, 2, 3), strict=True):
        (output,) = result.outputs
        assert output.token_ids == greedy(tiny_llama[1], result.prompt_token_ids, count)
        assert (output.text, output.finish_reason) == (tokenizer.decode(output.token_ids), "length")
        assert output.logprobs is result.prompt_logprobs is output.reasoning is None


@pytest.mark.parametrize(
    ("prompts", "count"), [("a b", 1), ([5, 6], 1), (np.array([[5, 6], [7, 8]]), 2), (iter("abc"), 3), ([], 0)]
)
def test_one_input_or_any_iterable_of_them_gives_a_list(llm, prompts, count):
    assert len(llm.generate(prompts, max_tokens=1, **GREEDY)) == count


def test_chat_renders_the_template_and_its_next_turn_hits_the_cache(llm, tiny_llama, tokenizer):
    (first,) = llm.chat(HELLO, max_tokens=4, cache_salt="chat", **GREEDY)
    assert first.prompt == tokenizer.apply_chat_template(HELLO, tokenize=False, add_generation_prompt=True)
    assert first.outputs[0].token_ids == greedy(tiny_llama[1], tokenizer.encode(first.prompt), 4)
    second, again = llm.chat([[*HELLO, first.outputs[0].message, *HELLO], HELLO], max_tokens=4, cache_salt="chat")
    assert second.prompt.startswith(first.prompt + first.outputs[0].text)
    assert first.num_cached_tokens == 0 < again.num_cached_tokens <= second.num_cached_tokens


@pytest.mark.parametrize(("method", "given"), [("generate", "The quick brown fox"), ("chat", HELLO)])
def test_logprobs_of_prompt_and_answer_match_transformers(llm, tiny_llama, tokenizer, method, given):
    (result,) = getattr(llm, method)(given, max_tokens=3, logprobs=1, prompt_logprobs=3, seed=1, use_tqdm=False)
    (output,) = result.outputs
    assert output.text == tokenizer.decode(output.token_ids)
    tokens = result.prompt_token_ids + output.token_ids
    with torch.no_grad():
        expected = tiny_llama[1](torch.tensor([tokens[:-1]])).logits[0].log_softmax(-1)
    assert result.prompt_logprobs[0] is None
    counts = [3] * (len(result.prompt_token_ids) - 1) + [1] * 3
    entries = result.prompt_logprobs[1:] + output.logprobs
    for token, row, found, count in zip(tokens[1:], expected, entries, counts, strict=True):
        top = row.topk(count).indices.tolist()
        assert list(found) == list(dict.fromkeys([token, *top]))
        assert [found[other].rank for other in top] == list(range(1, count + 1))
        assert [entry.logprob for entry in found.values()] == pytest.approx(row[list(found)].tolist(), abs=1e-3)
    assert result.prompt_logprobs[1][tokens[1]].decoded_token == tokenizer.decode(tokens[1])
    chosen = expected[range(-3, 0), output.token_ids]
    assert output.cumulative_logprob == pytest.approx(chosen.sum().item(), abs=1e-3)


def test_a_prompt_can_be_scored_without_an_answer_or_echoed_before_one(llm):
    (scored,) = llm.generate("a b c", max_tokens=0, prompt_logprobs=0, **GREEDY)
    assert (scored.outputs[0].text, scored.outputs[0].token_ids, scored.outputs[0].logprobs) == ("", [], None)
    plain, echoed = llm.generate(["a b c"] * 2, [SamplingParams(), SamplingParams(echo=True)], **GREEDY)
    assert echoed.outputs[0].text == "a b c" + plain.outputs[0].text
    assert [len(entry) for entry in scored.prompt_logprobs[1:]] == [1, 1]


def test_options_mean_what_they_do_over_http_and_keywords_win(llm):
    params = SamplingParams(n=3, seed=np.int64(7), max_tokens=100)
    one, other = (llm.generate("a", params, max_tokens=4, use_tqdm=False)[0].outputs for _ in range(2))
    assert one == other and [output.index for output in one] == [0, 1, 2]
    assert len({tuple(output.token_ids) for output in one}) == 3 and len(one[0].token_ids) == 4
    whole = llm.generate("a", **GREEDY)[0].outputs[0]
    stopped = llm.generate("a", stop=(whole.text[12:18],), **GREEDY)[0].outputs[0]
    assert (len(whole.token_ids), stopped.text, stopped.finish_reason) == (16, whole.text[:12], "stop")
    assert llm.generate("a", logit_bias={np.int64(9): 100}, max_tokens=2, **GREEDY)[0].outputs[0].token_ids == [9, 9]
    assert len(llm.generate(prompt_of(230), max_tokens=None, **GREEDY)[0].outputs[0].token_ids) == 26


def test_a_pydantic_model_shapes_the_answer_and_tool_calls_can_be_passed_back(llm):
    class Verdict(pydantic.BaseModel):
        model_config = {"extra": "forbid"}
        fine: bool

    Verdict.model_validate_json(llm.chat(HELLO, response_format=Verdict, **GREEDY)[0].outputs[0].text)
    tools = [{"type": "function", "function": {"name": "judge", "parameters": Verdict}}]
    named = {"type": "function", "function": {"name": "judge"}}
    (output,) = llm.chat(HELLO, tools=tools, tool_choice=named, parallel_tool_calls=False, **GREEDY)[0].outputs
    (call,) = output.tool_calls
    assert (call.name, list(json.loads(call.arguments)), output.finish_reason) == ("judge", ["fine"], "tool_calls")
    result = {"role": "tool", "tool_call_id": call.id, "content": "noted"}
    assert "noted" in llm.chat([*HELLO, output.message, result], max_tokens=1, **GREEDY)[0].prompt


@pytest.mark.parametrize(
    ("prompt", "options", "param", "words"),
    [
        ("", {}, "prompt", "empty"),
        (None, {}, "prompt", "a string or a list of token ids"),
        (["a", "b"], {}, "prompt", "a string or a list of token ids"),
        ("\ud800", {}, "prompt", "surrogates"),
        ([10**6], {}, "prompt", "outside the vocabulary"),
        (prompt_of(300), {}, "prompt", "maximum context length is 256"),
        ("a", {"temperature": -1}, "temperature", "temperature"),
        ("a", {"top_p": float("nan")}, "top_p", "top_p"),
        ("a", {"stop": b"x"}, "stop", "bytes"),
        ("a", {"prompt_logprobs": 10**6}, "prompt_logprobs", "from 0 to 20"),
        ("a", {"reasoning_effort": "low"}, "reasoning_effort", "not supported"),
    ],
)
def test_a_bad_input_is_named_before_any_of_its_batch_starts(llm, submitted, prompt, options, param, words):
    with pytest.raises(InputError, match=f"^input 2: .*{words}") as caught:
        llm.generate(["a", "b", prompt], [SamplingParams()] * 2 + [SamplingParams(**options)], use_tqdm=False)
    assert (caught.value.index, caught.value.param, submitted) == (2, param, [])


def test_a_grammar_that_cannot_compile_is_tried_first_and_leaves_the_llm_usable(llm, submitted):
    params = [SamplingParams()] * 30 + [SamplingParams(structured_outputs={"grammar": "root ::= undefined"})]
    with pytest.raises(InputError, match=r"^input 30: "):
        llm.generate(["a"] * 31, params, **GREEDY)
    assert submitted[0][0].sampling.grammar
    assert llm.generate("a", max_tokens=1, **GREEDY)[0].outputs[0].token_ids


def test_different_grammars_do_not_queue_at_the_compiler_where_they_could_time_out(llm, monkeypatch):
    waiting, most, constraint = set(), [], Grammars.constraint

    async def counted(grammars, grammar, stop_token_ids):
        waiting.add(grammar)
        most.append(len(waiting))
        try:
            return await constraint(grammars, grammar, stop_token_ids)
        finally:
            waiting.remove(grammar)

    monkeypatch.setattr(Grammars, "constraint", counted)
    words = [f"x{number}" for number in range(10)]
    results = llm.generate(["a"] * 10, [SamplingParams(regex=word) for word in words], **GREEDY)
    assert ([result.outputs[0].text for result in results], max(most)) == (words, COMPILES_AT_ONCE)


def test_token_ids_in_a_string_are_not_taken_for_text(llm):
    with pytest.raises(InputError, match="prompt_token_ids is a string"):
        llm.generate({"prompt_token_ids": "[5, 6]"}, **GREEDY)


def test_wrong_calls_say_what_is_wrong(llm):
    with pytest.raises(TypeError, match=r"'temprature' is not an option.*did you mean 'temperature'"):
        llm.generate("a", temprature=0)
    with pytest.raises(TypeError, match="'stream' is not an option"):
        SamplingParams().stream = True
    with pytest.raises(TypeError, match=r"must be a kvferry\.SamplingParams"):
        llm.generate("a", {"temperature": 0})
    with pytest.raises(ValueError, match="2 inputs but 1 SamplingParams"):
        llm.generate(["a", "b"], [SamplingParams()])
    with pytest.raises(InputError, match="a conversation is a list of messages"):
        llm.chat("Hello")


def test_sampling_params_can_be_read_changed_and_copied():
    params = SamplingParams(seed=1)
    other = copy.deepcopy(params)
    other.top_k = 5
    assert (params.seed, params.top_k, repr(other)) == (1, None, "SamplingParams(seed=1, top_k=5)")


@pytest.mark.parametrize(
    ("settings", "error", "words"),
    [
        ({"max_model_length": 9}, TypeError, "did you mean 'max_model_len'"),
        ({"port": 8000}, TypeError, "'port' is not a setting of LLM"),
        ({"kv_cache_size": "lots"}, SetupError, "^kv_cache_size: 'lots' is not a size"),
        ({"disk_cache_size": "1GiB"}, SetupError, "^disk_cache_size needs disk_cache_dir"),
    ],
)
def test_a_bad_setting_is_named_by_its_keyword(tiny_llama, settings, error, words):
    with pytest.raises(error, match=words):
        LLM(tiny_llama[0], **settings)


@pytest.mark.parametrize("n", [1, 5])
def test_a_large_batch_fills_the_seats_and_stays_bounded(llm, submitted, monkeypatch, n):
    monkeypatch.setattr(batch, "KEPT_INPUTS", 10)
    prompts = [prompt_of(3, seed) for seed in range(100 // n)]
    results = llm.generate(prompts, max_tokens=2, n=n, **GREEDY)
    assert [(result.prompt_token_ids, len(result.outputs)) for result in results] == [(ids, n) for ids in prompts]
    assert SEATS < max(held for _, held in submitted) <= 3 * SEATS


def test_the_progress_bar_counts_on_standard_error_unless_turned_off(llm, monkeypatch, capsys):
    llm.generate(["a", "b"], max_tokens=1, use_tqdm=False)
    assert capsys.readouterr() == ("", "")
    monkeypatch.setattr(sys, "stderr", shown := io.StringIO())
    llm.generate(["a", "b"], max_tokens=1)
    assert re.search(r"Generating.*2/2.*tokens/s", shown.getvalue()) and not capsys.readouterr().out
