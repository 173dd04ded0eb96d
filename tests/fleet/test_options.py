"""The options of chat and completions, through prefill and decode, against transformers and its logits processors."""

import openai
import pytest
import torch
import transformers

from tests.fleet.both_ways import TOLERANCE, arguments, chat, complete, user
from tests.fleet.harness import DEFAULT_TOP_K, EOS, MAX_MODEL_LEN, PAGE, prompt_of
from tests.marks import needs_nixl
from tests.tiny_models import greedy

pytestmark = needs_nixl


def logits_of(reference, prompt, answer):
    """What transformers gives before each token of `answer`: [tokens, vocabulary]."""
    with torch.no_grad():
        return reference(torch.tensor([prompt + answer]), logits_to_keep=len(answer) + 1).logits[0, :-1]


def processed(reference, choice, *processors):
    """The logits before each of a completion's tokens, as transformers' `processors` leave them."""
    prompt, answer = choice.prompt_token_ids, choice.token_ids
    process = transformers.LogitsProcessorList(processors)
    rows = enumerate(logits_of(reference, prompt, answer))
    return torch.cat([process(torch.tensor([prompt + answer[:step]]), row[None]) for step, row in rows])


def chosen(rows, tokens):
    return rows[range(len(tokens)), tokens].tolist()


def test_four_choices_differ_and_their_prompt_is_computed_and_counted_once(fleet):
    prompt = prompt_of(10 * PAGE + 1)
    reply = fleet.client.completions.create(model=fleet.model, prompt=prompt, n=4, max_tokens=8, seed=1)
    fleet.received(4 * 8)
    work = fleet.work()

    assert [choice.index for choice in reply.choices] == [0, 1, 2, 3]
    assert len({choice.text for choice in reply.choices}) == 4
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (10 * PAGE + 1, 4 * 8)
    assert reply.usage.prompt_tokens_details.cached_tokens == 0
    assert work["prefill"]["prompt_tokens_computed"] == 10 * PAGE
    assert work["decode"]["prompt_tokens_computed"] <= 4  # the last token, whose logits each choice needs
    assert work["decode"]["kv_bytes_received"] == 10 * sum(fleet.workers()[0]["page_bytes"])


def test_a_seed_fixes_every_choice_of_a_chat(fleet):
    def texts(seed):
        reply = chat(fleet, user(prompt_of(40)), n=3, temperature=1, seed=seed, max_completion_tokens=8)
        return {choice.message.content for choice in reply.choices}

    assert len(texts(1) | texts(-1)) == 6


def test_one_token_is_one_token_for_each_choice_of_a_chat(fleet, reference):
    reply = chat(fleet, user(prompt_of(40)), n=2, max_completion_tokens=1, max_tokens=5)
    expected = greedy(reference, reply.prompt_token_ids, 1), "length"
    assert [(choice.token_ids, choice.finish_reason) for choice in reply.choices] == [expected] * 2


@pytest.mark.parametrize("as_ids", [False, True])
def test_a_list_of_prompts_is_answered_in_order(fleet, reference, tokenizer, as_ids):
    texts = [prompt_of(length, length) for length in (70, 3, 33)]
    ids = tokenizer(texts)["input_ids"]
    reply = complete(fleet, ids if as_ids else texts, n=2, max_tokens=4)

    expected = [(prompt, greedy(reference, prompt, 4)) for prompt in ids]
    assert [(choice.prompt_token_ids, choice.token_ids) for choice in reply.choices] == [
        pair for pair in expected for _ in range(2)
    ]
    assert reply.usage.prompt_tokens == 70 + 3 + 33


def test_a_stop_string_is_held_back_and_released_if_it_never_completes(fleet):
    messages = user(prompt_of(40))
    text = chat(fleet, messages, max_tokens=16).choices[0].message.content
    stop, almost = text[len(text) // 2 :][:14], text[-9:] + "\0"

    (stopped,) = chat(fleet, messages, max_tokens=16, stop=[almost, stop]).choices
    (released,) = chat(fleet, messages, max_tokens=16, stop=almost).choices
    assert (stopped.message.content, stopped.finish_reason) == (text[: text.index(stop)], "stop")
    assert (released.message.content, released.finish_reason) == (text, "length")


def test_the_end_of_an_answer_can_be_put_off_ignored_or_moved(fleet, reference):
    def ending(**options):
        (choice,) = complete(fleet, prompt, max_tokens=8, **options).choices
        return choice.token_ids, choice.finish_reason

    prompt = list(range(100, 140))
    plain, eager = greedy(reference, prompt, 5), {"logit_bias": {EOS: 100}}
    assert ending(**eager) == ([EOS], "stop")
    assert ending(**eager, min_tokens=5) == ([*plain, EOS], "stop")
    assert ending(**eager, ignore_eos=True) == ([EOS] * 8, "length")
    assert ending(stop_token_ids=[plain[2]]) == (plain[:3], "stop")


@pytest.mark.parametrize(
    "penalties",
    [
        {"presence_penalty": 1.5},
        {"frequency_penalty": 0.7},
        {"repetition_penalty": 3.0},
        {"presence_penalty": -0.5, "frequency_penalty": 1.0, "repetition_penalty": 0.6},
    ],
    ids="+".join,
)
def test_penalties_and_biases_pick_the_tokens_that_their_formulas_do(fleet, reference, penalties):
    # A random model hardly repeats itself, so the bias confines it to six tokens, of which three are in the prompt.
    prompt, bias = list(range(200, 240)), dict.fromkeys(range(237, 243), 20.0)

    def openai_formula(tokens, logits):
        counts = torch.bincount(tokens[0, len(prompt) :], minlength=logits.shape[1])
        return (
            logits
            - counts * penalties.get("frequency_penalty", 0)
            - (counts > 0) * penalties.get("presence_penalty", 0)
        )

    (choice,) = complete(fleet, prompt, max_tokens=24, logit_bias=bias, **penalties).choices
    biased = transformers.SequenceBiasLogitsProcessor([[[token], value] for token, value in bias.items()])
    repetition = transformers.RepetitionPenaltyLogitsProcessor(penalties.get("repetition_penalty", 1.0))
    assert processed(reference, choice, repetition, openai_formula, biased).argmax(-1).tolist() == choice.token_ids
    assert processed(reference, choice, biased).argmax(-1).tolist() != choice.token_ids


def test_a_bias_of_minus_100_bans_a_token(fleet, reference):
    prompt = list(range(300, 340))
    best, second = logits_of(reference, prompt, [0])[0].topk(2).indices.tolist()
    assert complete(fleet, prompt, max_tokens=1, logit_bias={best: -100}).choices[0].token_ids == [second]


@pytest.mark.parametrize(
    ("options", "warper"),
    [
        ({}, transformers.TopKLogitsWarper(DEFAULT_TOP_K)),
        ({"top_k": 8}, transformers.TopKLogitsWarper(8)),
        ({"top_k": -1, "top_p": 0.005}, transformers.TopPLogitsWarper(0.005)),
        ({"top_k": -1, "min_p": 0.5}, transformers.MinPLogitsWarper(0.5)),
    ],
    ids=["generation_config", "top_k", "top_p", "min_p"],
)
def test_samples_reach_the_edge_of_what_transformers_keeps_and_no_further(fleet, reference, options, warper):
    (choice,) = complete(fleet, list(range(400, 440)), max_tokens=32, temperature=0.8, seed=0, **options).choices
    rows = processed(reference, choice, transformers.TemperatureLogitsWarper(0.8), warper)
    picked = torch.tensor(chosen(rows, choice.token_ids))
    ranks, kept = (rows > picked[:, None]).sum(-1), rows.isfinite().sum(-1)
    assert picked.isfinite().all()
    assert ((ranks > 0) & (ranks + 1 >= 0.9 * kept)).any()


def test_chat_logprobs_are_transformers_cold_and_on_a_hit_whatever_the_sampling(fleet, reference, tokenizer):
    options = {"logprobs": True, "top_logprobs": 20, "temperature": 0.5, "seed": 3, "repetition_penalty": 1.5}
    cold, warm = (chat(fleet, user(prompt_of(70)), max_tokens=6, **options) for _ in range(2))
    assert cold.usage.prompt_tokens_details.cached_tokens == 0
    assert warm.usage.prompt_tokens_details.cached_tokens >= 4 * PAGE

    for reply in (cold, warm):
        (choice,) = reply.choices
        entries = choice.logprobs.content
        rows = logits_of(reference, reply.prompt_token_ids, choice.token_ids).log_softmax(-1)
        assert [entry.logprob for entry in entries] == pytest.approx(chosen(rows, choice.token_ids), abs=TOLERANCE)
        assert "".join(entry.token for entry in entries) == choice.message.content
        for entry, row in zip(entries, rows, strict=True):
            values, tokens = row.topk(20)
            assert [top.logprob for top in entry.top_logprobs] == pytest.approx(values.tolist(), abs=TOLERANCE)
            assert bytes(entry.top_logprobs[0].bytes).decode(errors="replace") == tokenizer.decode(tokens[0])


@pytest.mark.parametrize("max_tokens", [0, 1, 5])
def test_an_echo_has_transformers_logprobs_for_the_prompt_cold_and_once_it_is_cached(fleet, reference, max_tokens):
    prompt = prompt_of(5 * PAGE + 3)  # three of the fleet's chunks
    cold = complete(fleet, prompt, echo=True, logprobs=2, max_tokens=max_tokens)
    fleet.complete(prompt, 1)
    assert fleet.complete(prompt, 1).cached_tokens == 5 * PAGE
    warm = complete(fleet, prompt, echo=True, logprobs=2, max_tokens=max_tokens)

    for (choice,) in (cold.choices, warm.choices):
        first, *rest = choice.prompt_token_ids + choice.token_ids
        rows, logprobs = logits_of(reference, [first], rest).log_softmax(-1), choice.logprobs
        assert len(choice.token_ids) == max_tokens and choice.text.startswith(prompt)
        assert logprobs.token_logprobs == pytest.approx([None, *chosen(rows, rest)], abs=TOLERANCE)
        best = [value for top in logprobs.top_logprobs[1:] for value in sorted(top.values(), reverse=True)[:2]]
        assert best == pytest.approx(rows.topk(2).values.flatten().tolist(), abs=TOLERANCE)
        assert "".join(logprobs.tokens[: len(choice.prompt_token_ids)]) == prompt
        for token, offset in zip(logprobs.tokens, logprobs.text_offset, strict=True):
            assert token.startswith("bytes:") or choice.text.startswith(token, offset)


def test_characters_of_several_tokens_are_whole_in_text_and_in_the_bytes_of_logprobs(fleet):
    text = "渡し船 ⛴️ 🛳"
    options = {"structured_outputs": {"choice": [text]}, "logprobs": True}
    (choice,) = chat(fleet, user(prompt_of(20)), max_tokens=40, **options).choices
    spoken = choice.logprobs.content[: len(choice.token_ids) - 1]
    assert choice.message.content == b"".join(bytes(entry.bytes) for entry in spoken).decode() == text


def test_parts_the_developer_role_and_template_arguments_give_transformers_prompt(fleet, tokenizer):
    parts = [{"type": "text", "text": "One."}, {"type": "text", "text": "Two."}]
    messages = [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": parts}]
    options = {"chat_template_kwargs": {"enable_thinking": True}}
    plain = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "One.\nTwo."}]
    expected = tokenizer.apply_chat_template(plain, add_generation_prompt=True, enable_thinking=True)["input_ids"]

    harmless = {"user": "someone", "metadata": {"run": "1"}, "store": False, "service_tier": "auto"}
    assert chat(fleet, messages, max_tokens=1, **options, **harmless).prompt_token_ids == expected
    tokenized = fleet.client.post(f"{fleet.url}/tokenize", body={"messages": messages} | options, cast_to=object)
    assert tokenized["tokens"] == expected


def test_tokenize_and_detokenize_undo_each_other(fleet, tokenizer):
    text = "The ferry ⛴️ leaves\r\n  at six."
    tokenized = fleet.client.post(f"{fleet.url}/tokenize", body={"model": fleet.model, "prompt": text}, cast_to=object)
    tokens = tokenizer.encode(text)
    assert (tokenized["tokens"], tokenized["count"], tokenized["max_model_len"]) == (tokens, len(tokens), MAX_MODEL_LEN)
    assert fleet.client.post(f"{fleet.url}/detokenize", body={"tokens": tokens}, cast_to=object)["prompt"] == text


def test_a_prompt_is_cached_only_for_its_own_salt(fleet):
    replies = [complete(fleet, prompt_of(2 * PAGE + 1), max_tokens=1, cache_salt=salt) for salt in ("a", "b", "a")]
    assert [reply.usage.prompt_tokens_details.cached_tokens for reply in replies] == [0, 0, 2 * PAGE]


def test_the_model_is_listed_and_another_is_not_found(fleet):
    assert [model.id for model in fleet.client.models.list()] == [fleet.model]
    with pytest.raises(openai.NotFoundError) as raised:
        fleet.client.chat.completions.create(model="gpt-4o", messages=user("Hello"))
    assert raised.value.code == "model_not_found"


IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
REFUSED = [
    ({"messages": user("Hi"), "max_tokens": MAX_MODEL_LEN}, "maximum context length", "context_length_exceeded"),
    ({"messages": user("Hi"), "logprobs": True, "top_logprobs": 10**6}, "top_logprobs", None),
    ({"messages": user("Hi"), "n": 10**6}, r"\bn\b", None),
    ({"messages": user("Hi"), "logit_bias": {10**6: 1}}, "logit_bias", None),
    ({"messages": user("Hi"), "modalities": ["audio"]}, "modalities", "unsupported_parameter"),
    ({"messages": user([IMAGE])}, "image", "unsupported_parameter"),
    ({"prompt": [[5, 6], [7, 10**6]]}, "vocabulary", None),
    ({"prompt": ["Hi", ""]}, "empty", None),
    ({"prompt": "Hi", "suffix": "Bye"}, "suffix", "unsupported_parameter"),
]


@pytest.mark.parametrize("stream", [False, True])
def test_a_bad_request_gets_a_400_that_names_the_cause_and_starts_no_work(fleet, stream):
    for options, cause, code in REFUSED:
        create = (fleet.client.completions if "prompt" in options else fleet.client.chat.completions).create
        with pytest.raises(openai.BadRequestError, match=cause) as raised:
            create(**arguments(create, fleet, options), stream=stream)
        assert (raised.value.type, raised.value.code) == ("invalid_request_error", code)
    assert fleet.work()["decode"]["prompt_tokens_computed"] == 0
