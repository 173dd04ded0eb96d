"""SmolLM2-135M-Instruct, served by a real fleet, gives the `openai` client the greedy tokens of transformers."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.fleet.harness import PAGE, Fleet, assert_greedy, prompt_of
from tests.marks import needs_nixl
from tests.tiny_models import SMOL

TOKEN_BYTES = 30 * 2 * 3 * 64 * 4  # layers, K and V, KV heads, head size, float32
STORY = (
    "The ferry left the north shore at six every morning and came back at noon. It carried the post, the milk, and "
    "whoever had business on the island. In winter the crossing took twice as long, because the pilot had to steer "
    "round the ice that gathered off the point. Marta, who sold the tickets, had made the trip for thirty years and "
    "had never once been late. "
)


def question(text):
    return [{"role": "user", "content": text}]


def handed_over(answer):
    """The tokens of a prompt that travel: its whole pages, short of the last token, which decode must compute."""
    return (len(answer.prompt_ids) - 1) // PAGE * PAGE


@pytest.fixture(scope="module")
def reference():
    return AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32).eval()


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(SMOL)


def test_decode_alone_gives_what_transformers_generates(reference, tokenizer):
    messages = question(STORY + "Who sold the tickets?")
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    prompt_ids = inputs["input_ids"][0].tolist()
    expected = reference.generate(**inputs, do_sample=False, max_new_tokens=32)[0, len(prompt_ids) :].tolist()

    with Fleet(SMOL, "--dtype", "float32", "--prefill", 0) as fleet:
        answer = fleet.chat(messages, 32)
        assert [worker["role"] for worker in fleet.workers()] == ["decode"]
        work = fleet.work()

    assert (answer.prompt_ids, answer.token_ids) == (prompt_ids, expected)
    assert answer.text == tokenizer.decode(expected, skip_special_tokens=True)
    assert work["decode"]["prompt_tokens_computed"] == len(prompt_ids)
    assert work["decode"]["kv_bytes_received"] == 0


@needs_nixl
class TestThroughPrefill:
    @pytest.fixture(scope="class")
    @staticmethod
    def fleet():
        flags = "--dtype float32 --disaggregate always --max-num-batched-tokens 64 --max-model-len 400"
        with Fleet(SMOL, *flags.split(), "--kv-cache-size", 480 * TOKEN_BYTES) as fleet:
            yield fleet

    def test_prefill_computes_the_prompt_and_its_bytes_cross(self, fleet, reference):
        fleet.work()
        answer = fleet.chat(question(STORY * 2 + "Why was the crossing slower in winter?"), 32)
        work = fleet.work()

        assert_greedy(reference, answer)
        assert answer.cached_tokens == 0
        assert work["prefill"]["prompt_tokens_computed"] >= handed_over(answer) > 2 * 64
        assert work["prefill"]["generation_tokens"] == 0
        assert work["decode"]["prompt_tokens_computed"] == len(answer.prompt_ids) - handed_over(answer)
        assert work["decode"]["kv_bytes_received"] == handed_over(answer) * TOKEN_BYTES

    def test_a_warm_prompt_gives_the_same_tokens_and_nothing_crosses(self, fleet, reference):
        prompt = "A short history of the island. " + STORY + "One day"
        cold = fleet.complete(prompt, 24)
        fleet.work()
        warm = fleet.complete(prompt, 24)
        work = fleet.work()

        assert_greedy(reference, warm)
        assert warm.token_ids == cold.token_ids
        assert (cold.cached_tokens, warm.cached_tokens) == (0, handed_over(warm))
        assert work["prefill"]["prompt_tokens_computed"] == 0
        assert work["decode"]["kv_bytes_received"] == 0

    def test_a_mixed_batch_under_preemption_keeps_every_answer(self, fleet, reference):
        # The prompts fit in the cache together, and their answers do not.
        requests = [
            ("Once upon a time", 120),
            ("def fibonacci(n):", 100),
            ("The three laws of motion are", 110),
            (STORY + "Her brother", 90),
            (STORY + "On the last day of March", 70),
            ("Dear committee, " + STORY[:150], 100),
            ("1, 2, 3, 4,", 5),
        ]
        fleet.work()
        with ThreadPoolExecutor(len(requests)) as pool:
            answers = list(pool.map(lambda request: fleet.complete(*request), requests))
        work = fleet.work()

        assert work["decode"]["preemptions"] > 0
        assert work["decode"]["kv_bytes_received"] > 0
        for answer in answers:
            assert_greedy(reference, answer)


@needs_nixl
def test_a_prompt_several_times_the_slab_is_handed_over_whole(reference):
    flags = "--dtype", "float32", "--disaggregate", "always", "--host-cache-size", 5 * PAGE * TOKEN_BYTES
    with Fleet(SMOL, *flags) as fleet:
        answer = fleet.complete(prompt_of(25 * PAGE + 3), 16)
        work = fleet.work()

    assert_greedy(reference, answer)
    assert work["decode"]["kv_bytes_received"] == 25 * PAGE * TOKEN_BYTES
    assert work["decode"]["prompt_tokens_computed"] == 3


@needs_nixl
def test_with_no_flags_a_long_prompt_goes_through_prefill_and_a_stream_answers(reference):
    with Fleet(SMOL) as fleet:
        answer = fleet.chat(question(STORY * 8 + "What did the ferry carry?"), 32)
        work = fleet.work()
        messages = question("What is the capital of France?")
        stream = fleet.client.chat.completions.create(model=SMOL, messages=messages, temperature=0, stream=True)
        choices = [chunk.choices[0] for chunk in stream]

    # The KV cache is 16-bit here, so where two tokens nearly tie either may win.
    assert_greedy(reference, answer, tolerance=0.1)
    assert work["decode"]["kv_bytes_received"] == handed_over(answer) * TOKEN_BYTES // 2
    assert "Paris" in "".join(choice.delta.content or "" for choice in choices)
    assert choices[-1].finish_reason == "stop"
