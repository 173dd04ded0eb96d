"""One worker's answers, against transformers'."""

import asyncio

import pytest
import torch

from kvferry_kernels.reference import ReferenceKernels
from kvferry_protocol.messages import Cancel, Fill, Generate, Sampling
from tests.engine.harness import Refused, worker
from tests.tiny_models import greedy, prompt_of, save_tiny_model

PAGE_BYTES = 2 * 2 * 2 * 16 * 16 * 4


@pytest.mark.parametrize(
    "options",
    [
        {"kernels": ReferenceKernels(torch.device("cpu"), torch.float32)},
        {},
        {"enforce_eager": True},
        {"max_num_batched_tokens": 7},
        {"page_size": 32, "max_num_batched_tokens": 50},
    ],
    ids=["reference", "cpu", "eager", "tiny-steps", "large-pages"],
)
async def test_a_mixed_batch_matches_transformers(llama, options):
    folder, model = llama
    prompts = [prompt_of(length, seed=length) for length in (1, 5, 16, 17, 70, 300)]
    async with worker(folder, **options) as decode:
        answers = await asyncio.gather(*(decode.generate(prompt, 20) for prompt in prompts))
        await decode.settle()
    assert [answer.tokens for answer in answers] == [greedy(model, prompt, 20) for prompt in prompts]
    assert {answer.finish_reason for answer in answers} == {"length"}


@pytest.mark.parametrize(
    "config",
    [
        {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
        {"num_key_value_heads": 4, "head_dim": 32, "hidden_act": "gelu_pytorch_tanh"},
        {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 1e4}},
        {
            "rope_parameters": {
                "rope_type": "yarn",
                "factor": 8.0,
                "original_max_position_embeddings": 512,
                "rope_theta": 1e4,
            }
        },
        {
            "rope_parameters": {
                "rope_type": "llama3",
                "factor": 8.0,
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
                "original_max_position_embeddings": 64,
                "rope_theta": 5e5,
            }
        },
    ],
    ids=["biases-tied", "wide-heads", "linear", "yarn", "llama3"],
)
async def test_llama_variants_match_transformers(tmp_path, config):
    model = save_tiny_model(tmp_path, vocab_size=512, **config)
    prompt = prompt_of(150)
    async with worker(tmp_path) as decode:
        assert (await decode.generate(prompt, 12)).tokens == greedy(model, prompt, 12)


async def test_a_warm_cache_gives_the_same_answer_around_a_page_boundary(llama):
    folder, model = llama
    prompt = prompt_of(80)
    async with worker(folder) as decode:
        assert (await decode.generate(prompt, 1)).resumed == 0
        for length, resumed in ((63, 48), (64, 48), (65, 64)):
            answer = await decode.generate(prompt[:length], 8)
            assert (answer.tokens, answer.resumed) == (greedy(model, prompt[:length], 8), resumed)


async def test_generated_tokens_are_cached_for_the_next_turn_of_the_same_tenant(llama):
    folder, model = llama
    async with worker(folder) as decode:
        prompt = prompt_of(20)
        prompt += (await decode.generate(prompt, 50)).tokens + prompt_of(5)
        answer = await decode.generate(prompt, 8)
        assert (answer.tokens, answer.resumed) == (greedy(model, prompt, 8), 64)
        assert (await decode.generate(prompt, 1, salt=b"another tenant")).resumed == 0


async def test_a_burst_on_a_new_prefix_computes_it_once(llama):
    folder, model = llama
    prompts = [prompt_of(320) + prompt_of(10, seed) for seed in range(1, 9)]
    async with worker(folder) as decode:
        answers = await asyncio.gather(*(decode.generate(prompt, 4) for prompt in prompts))
        assert (await decode.settle()).prompt_tokens_computed == 320 + 8 * 10
    assert [answer.tokens for answer in answers] == [greedy(model, prompt, 4) for prompt in prompts]


async def test_preemption_changes_no_answer(llama):
    folder, model = llama
    prompts = [prompt_of(20 + seed, seed) for seed in range(5)]
    async with worker(folder, kv_cache_size=14 * PAGE_BYTES) as decode:
        answers = await asyncio.gather(*(decode.generate(prompt, 70) for prompt in prompts))
        assert (await decode.settle()).preemptions > 0
    assert [answer.tokens for answer in answers] == [greedy(model, prompt, 70) for prompt in prompts]


async def test_a_stop_token_ends_the_answer_and_is_sent(llama):
    folder, model = llama
    prompt = prompt_of(9)
    expected = greedy(model, prompt, 6)
    async with worker(folder) as decode:
        answer = await decode.generate(prompt, 50, stop_token_ids=frozenset({expected[-1]}))
        await decode.settle()
    assert (answer.tokens, answer.finish_reason) == (expected[: expected.index(expected[-1]) + 1], "stop")


async def test_a_seeded_answer_depends_neither_on_its_batch_nor_on_where_it_resumes(llama):
    prompt, options = prompt_of(30), {"temperature": 0.9, "top_k": 40, "top_p": 0.9}
    async with worker(llama[0]) as decode:
        alone = (await decode.generate(prompt, 20, seed=7, **options)).tokens
        batch = await asyncio.gather(*(decode.generate(prompt, 20, seed=seed, **options) for seed in (5, 6, 7)))
        rest = (await decode.generate(prompt + alone[:8], 12, seed=7, salt=b"cold", **options)).tokens
    assert batch[2].tokens == alone == alone[:8] + rest
    assert len({tuple(answer.tokens) for answer in batch}) == 3


async def test_bad_requests_are_refused_and_the_next_is_served(llama):
    async with worker(llama[0], max_model_len=64) as decode:
        for message, reason in (
            (Generate("a", prompt_of(64), b"", Sampling(1)), "too_long"),
            (Fill("b", prompt_of(65), b""), "too_long"),
            (Generate("c", [1, 512], b"", Sampling(1)), "invalid"),
        ):
            with pytest.raises(Refused, match=reason):
                await decode.submit(message)
        answer = await decode.generate(prompt_of(60), 100)
    assert (len(answer.tokens), answer.finish_reason) == (4, "length")


async def test_cancelling_or_hanging_up_stops_work_and_frees_every_page(llama):
    async with worker(llama[0], max_num_batched_tokens=16, max_num_seqs=2, kv_cache_size="2MiB") as decode:
        for attempt in range(50):
            ids = [await decode.start(prompt_of(10 + attempt * 9, attempt * 3 + n), 3000) for n in range(3)]
            await asyncio.sleep(attempt / 5000)
            for request_id in ids:
                decode.connection.send(Cancel(request_id))
        before = (await decode.settle()).generation_tokens
        said = [inbox.get_nowait() for inbox in decode.inbox.values() for _ in range(inbox.qsize())]
        assert not any(getattr(message, "finish_reason", None) for message in said)
        await decode.start(prompt_of(5), 4000)
        decode.connection.close()
        assert (await decode.settle()).generation_tokens - before < 3000
