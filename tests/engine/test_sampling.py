"""Penalties, biases and scores, against transformers."""

import asyncio
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from transformers import RepetitionPenaltyLogitsProcessor

from kvferry_engine.sampling.shaper import Shaper, adjustments
from kvferry_kernels.reference import ReferenceKernels
from kvferry_protocol.messages import Sampling
from tests.engine.harness import Refused, worker
from tests.families import save_family
from tests.tiny_models import greedy, prompt_of

SMALL_CACHE = 14 * 2 * 2 * 2 * 16 * 16 * 4  # 14 pages
SHAPINGS = [
    {},
    {"repetition_penalty": 1.7},
    {"repetition_penalty": 0.6, "frequency_penalty": 0.4},
    {"presence_penalty": -1.5, "frequency_penalty": 0.3},
    {"logit_bias": {7: 3.0, 9: 2.5, 11: -100.0}, "frequency_penalty": 0.5},
]


def logits_of(model, tokens):
    with torch.no_grad():
        return model(torch.tensor([tokens]), use_cache=False).logits[0]


def shortfall(model, prompt, answer, repetition_penalty=1.0, presence_penalty=0, frequency_penalty=0, logit_bias=()):
    """How far below the best of the shaped logits any token of the answer is."""
    worst = 0
    for index, logits in enumerate(logits_of(model, prompt + answer[:-1])[len(prompt) - 1 :]):
        seen = torch.tensor([prompt + answer[:index]])
        logits = RepetitionPenaltyLogitsProcessor(repetition_penalty)(seen, logits[None])[0]
        for token, count in Counter(answer[:index]).items():
            logits[token] -= presence_penalty + count * frequency_penalty
        for token in logit_bias:
            logits[token] += logit_bias[token]
        worst = max(worst, logits.max() - logits[answer[index]])
    return worst


def check_scores(scores, logits, tokens, alternatives):
    logprobs = logits.log_softmax(-1)
    likeliest = logprobs.topk(alternatives)
    assert [score.logprob for score in scores] == pytest.approx(logprobs[range(len(tokens)), tokens].tolist(), abs=1e-4)
    assert {len(set(score.top_tokens)) for score in scores} == {alternatives}
    # Tokens that tie to within rounding may come in either order, so they are compared by their true logprobs.
    named = logprobs.gather(1, torch.tensor([score.top_tokens for score in scores], dtype=torch.int64))
    for found in (named, torch.tensor([score.top_logprobs for score in scores])):
        torch.testing.assert_close(found, likeliest.values, atol=1e-4, rtol=0)


@pytest.mark.parametrize("settings", [{}, {"kv_cache_size": SMALL_CACHE}], ids=["roomy", "preempted"])
async def test_each_request_of_a_batch_gets_its_own_penalties(llama, settings):
    folder, model = llama
    prompts = [prompt_of(20, seed) for seed in range(len(SHAPINGS))]
    async with worker(folder, **settings) as decode:
        answers = await asyncio.gather(
            *(decode.generate(prompt, 60, **shaping) for prompt, shaping in zip(prompts, SHAPINGS, strict=True))
        )
        assert bool((await decode.settle()).preemptions) == bool(settings)
    for prompt, shaping, answer in zip(prompts, SHAPINGS, answers, strict=True):
        assert shortfall(model, prompt, answer.tokens, **shaping) < 1e-4
        assert not shaping or shortfall(model, prompt, answer.tokens) > 0.01


async def test_a_continued_answer_is_the_same_answer(llama):
    prompt = prompt_of(30)
    options = {"temperature": 0.5, "seed": 3, "presence_penalty": -2, "repetition_penalty": 1.1, "min_p": 0.05}
    async with worker(llama[0]) as decode:
        whole = (await decode.generate(prompt, 40, **options)).tokens
        rest = await decode.generate(prompt + whole[:15], 25, answered=15, **options)
    assert rest.tokens == whole[15:]


async def test_no_stop_token_comes_before_min_tokens(llama):
    options = {"stop_token_ids": frozenset([2]), "logit_bias": {2: 100}}
    async with worker(llama[0]) as decode:
        first, later = [await decode.generate(prompt_of(9), 20, min_tokens=least, **options) for least in (0, 6)]
        continued = await decode.generate(prompt_of(9) + later.tokens[:4], 16, min_tokens=6, answered=4, **options)
    assert first.tokens == [2]
    assert (later.tokens.index(2), later.finish_reason) == (6, "stop")
    assert continued.tokens == later.tokens[4:]


@pytest.mark.parametrize(
    "settings",
    [
        {"kernels": ReferenceKernels(torch.device("cpu"), torch.float32)},
        {"max_num_seqs": 4},
        {"max_num_batched_tokens": 7},
        {"kv_cache_size": SMALL_CACHE, "max_num_batched_tokens": 9},
    ],
    ids=["reference", "sliced", "tiny-steps", "preempted"],
)
async def test_scores_are_those_of_the_model_alone_cold_and_warm(llama, settings):
    folder, model = llama
    prompts = [prompt_of(length, seed=length) for length in (30, 1, 2, 17, 48, 100)]
    asked = [(None, None), (3, 3), (0, 0), (None, 2), (20, None), (1, 5)]
    async with worker(folder, **settings) as decode:
        for _ in ("cold", "warm"):
            requests = (
                decode.generate(prompt, 40, temperature=2.0, logit_bias={5: 4}, logprobs=out, prompt_logprobs=echoed)
                for prompt, (out, echoed) in zip(prompts, asked, strict=True)
            )
            for prompt, (out, echoed), answer in zip(prompts, asked, await asyncio.gather(*requests), strict=True):
                logits = logits_of(model, prompt + answer.tokens[:-1])
                if out is None:
                    assert not answer.scores
                else:
                    check_scores(answer.scores, logits[len(prompt) - 1 :], answer.tokens, out)
                if echoed is None or len(prompt) == 1:
                    assert not answer.prompt_scores
                else:
                    check_scores(answer.prompt_scores, logits[: len(prompt) - 1], prompt[1:], echoed)
                    assert answer.resumed == 0
        await decode.settle()


async def test_a_scored_prompt_still_fills_the_cache(llama):
    folder, model = llama
    prompt = prompt_of(70)
    async with worker(folder) as decode:
        await decode.generate(prompt, 1, prompt_logprobs=0)
        answer = await decode.generate(prompt, 8)
    assert (answer.resumed, answer.tokens) == (64, greedy(model, prompt, 8))


@pytest.mark.parametrize("options", [{"logit_bias": {512: 1}}, {"stop_token_ids": frozenset([512])}, {"answered": 3}])
async def test_options_that_do_not_fit_the_request_are_refused(llama, options):
    async with worker(llama[0]) as decode:
        with pytest.raises(Refused, match="invalid"):
            await decode.generate(prompt_of(3), 1, **options)
        await decode.settle()


@pytest.mark.parametrize("family", ["gemma4-shared", "gemma4-experts"])
async def test_prompts_are_scored_through_windows_and_shared_kv(tmp_path, family):
    model = save_family(tmp_path, family, 16, vocab_size=512)
    prompts = [prompt_of(length, seed=length) for length in (90, 5, 33)]
    async with worker(tmp_path, max_num_batched_tokens=29) as decode:
        answers = await asyncio.gather(*(decode.generate(p, 6, logprobs=1, prompt_logprobs=2) for p in prompts))
        await decode.settle()
    for prompt, answer in zip(prompts, answers, strict=True):
        logits = logits_of(model, prompt + answer.tokens[:-1])
        check_scores(answer.prompt_scores, logits[: len(prompt) - 1], prompt[1:], 2)
        check_scores(answer.scores, logits[len(prompt) - 1 :], answer.tokens, 1)


def test_a_grammar_that_gives_up_tells_the_client_why():
    slow = SimpleNamespace(failure="too ambiguous", fill=lambda masks, row: masks[row].fill(0))
    shaper = Shaper(Sampling(5), 3)
    shaper.constraint = slow
    shaper.take([1, 2, 3])
    adjustments([shaper], 64)
    assert (shaper.stuck_at, shaper.failure) == (3, "too ambiguous")
