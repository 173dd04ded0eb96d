"""The whole engine on the Triton kernels, under the interpreter."""

import asyncio

import torch

from tests.tiny_models import greedy, prompt_of, save_tiny_model

SAMPLED = {"temperature": 0.9, "top_k": 40, "top_p": 0.9, "seed": 7}


def serve(folder, backend, prompts):
    """Greedy answers to a mixed batch, the last prompt again from the cache, and a sampled answer."""
    from kvferry_kernels.reference import ReferenceKernels
    from kvferry_kernels.triton import TritonKernels
    from tests.engine.harness import worker

    kernels = {"triton": TritonKernels, "reference": ReferenceKernels}[backend](torch.device("cpu"), torch.float32)

    async def ask():
        async with worker(folder, kernels=kernels, max_num_batched_tokens=48) as decode:
            answers = await asyncio.gather(*(decode.generate(prompt, 4) for prompt in prompts))
            answers += [await decode.generate(prompts[-1], 4), await decode.generate(prompts[0], 5, **SAMPLED)]
            await decode.settle()
        return [(answer.tokens, answer.resumed) for answer in answers]

    return asyncio.run(ask())


def test_the_engine_matches_transformers_on_the_triton_kernels(interpreter, tmp_path):
    model = save_tiny_model(tmp_path, vocab_size=512)
    prompts = [prompt_of(length, length) for length in (3, 20, 83)]
    *cold, warm, sampled = interpreter(serve, tmp_path, "triton", prompts)
    assert cold == [(greedy(model, prompt, 4), 0) for prompt in prompts]
    assert warm == (cold[-1][0], 80)
    assert sampled == interpreter(serve, tmp_path, "reference", prompts)[-1]
    assert sampled[0] != greedy(model, prompts[0], 5)
