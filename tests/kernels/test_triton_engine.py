"""The whole engine on the Triton kernels, under the interpreter."""

import asyncio
from unittest.mock import patch

import pytest
import torch

from tests.families import FAMILIES, save_family
from tests.tiny_models import greedy, prompt_of, save_tiny_model

SAMPLED = {"temperature": 0.9, "top_k": 40, "top_p": 0.9, "seed": 7}
SHAPED = {"min_p": 0.05, "repetition_penalty": 1.3, "logit_bias": {9: 2.0}, "logprobs": 2}


def serve(folder, backend, prompts):
    """Greedy answers to a mixed batch, the last prompt again from the cache, and a sampled answer with scores."""
    from kvferry_kernels.reference import ReferenceKernels
    from kvferry_kernels.triton import TritonKernels
    from tests.engine.harness import worker

    kernels = {"triton": TritonKernels, "reference": ReferenceKernels}[backend](torch.device("cpu"), torch.float32)

    async def ask():
        async with worker(folder, kernels=kernels, max_num_batched_tokens=48) as decode:
            answers = await asyncio.gather(*(decode.generate(prompt, 3) for prompt in prompts))
            answers.append(await decode.generate(prompts[-1], 3))
            sampled = await decode.generate(prompts[0], 3, **SAMPLED, **SHAPED)
            await decode.settle()
        return *((answer.tokens, answer.resumed) for answer in answers), (sampled.tokens, sampled.scores)

    return asyncio.run(ask())


def test_the_engine_matches_transformers_on_the_triton_kernels(interpreter, tmp_path):
    model = save_tiny_model(tmp_path, vocab_size=512)
    prompts = [prompt_of(length, length) for length in (3, 51)]
    *cold, warm, (sampled, scores) = interpreter(serve, tmp_path, "triton", prompts)
    assert cold == [(greedy(model, prompt, 3), 0) for prompt in prompts]
    assert warm == (cold[-1][0], 48)
    assert sampled == interpreter(serve, tmp_path, "reference", prompts)[-1][0]
    assert sampled != greedy(model, prompts[0], 3)
    with torch.no_grad():
        logprobs = model(torch.tensor([prompts[0] + sampled[:-1]])).logits[0, -3:].log_softmax(1)
    for token, score, expected in zip(sampled, scores, logprobs, strict=True):
        assert score.logprob == pytest.approx(expected[token].item(), abs=2e-4)
        assert score.top_tokens == expected.topk(2).indices.tolist()


def logits_of(folder, prompt):
    """The logits behind two greedy tokens, and those tokens."""
    from kvferry_engine.runner import Pace, Runner
    from kvferry_kernels.triton import TritonKernels
    from tests.engine.harness import worker

    kernels, seen = TritonKernels(torch.device("cpu"), torch.float32), []
    kernels.sample = lambda logits, rows: seen.append(logits.tolist()[0]) or logits.argmax(1).int()

    async def ask():
        with patch.object(Runner, "warm_up", return_value=Pace(1, 1.0, 1.0)):  # the interpreter compiles nothing
            async with worker(folder, kernels=kernels) as decode:
                return (await decode.generate(prompt, 2)).tokens

    return seen, asyncio.run(ask())


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_gives_the_logits_of_transformers_on_the_triton_kernels(interpreter, tmp_path, family):
    model, prompt = save_family(tmp_path, family, 7, vocab_size=512), prompt_of(18)
    logits, tokens = interpreter(logits_of, tmp_path, prompt)
    with torch.no_grad():
        expected = model(torch.tensor([prompt + tokens[:1]]), use_cache=False).logits[0, -2:]
    torch.testing.assert_close(torch.tensor(logits), expected, atol=2e-4, rtol=0)
