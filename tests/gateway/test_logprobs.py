import pytest
from openai.types.chat import ChatCompletion

from kvferry_protocol.messages import Accepted, Fill, Generate, Output, Score, Tokens
from tests.gateway.reading import choices

EOS = 2
HELLO = [{"role": "user", "content": "Hello"}]


async def test_a_chats_logprobs_carry_the_bytes_of_partial_characters(gateway, decode, tokenizer):
    decode.answer = tokenizer.encode("a 漢👧").ids
    body = {"messages": HELLO, "logprobs": True, "top_logprobs": 2, "max_tokens": len(decode.answer)}
    whole, streamed = [
        await gateway.http.post("/v1/chat/completions", json=body | {"stream": s}) for s in (False, True)
    ]
    entries = ChatCompletion.model_validate(whole.json()).choices[0].logprobs.content
    assert bytes(byte for entry in entries for byte in entry.bytes).decode() == "a 漢👧"
    start = whole.json()["usage"]["prompt_tokens"]
    assert [entry.logprob for entry in entries] == [-start - place for place in range(len(decode.answer))]
    assert [(top.token, top.logprob) for top in entries[0].top_logprobs] == [
        (tokenizer.decode([300]), -1 / 32),
        (tokenizer.decode([301]), -2 / 32),
    ]
    assert choices(streamed)[0]["logprobs"] == choices(whole)[0]["logprobs"]


@pytest.mark.parametrize("stream", [False, True])
async def test_echo_scores_the_prompt_and_offsets_point_into_the_text(gateway, decode, tokenizer, stream):
    decode.answer = [*tokenizer.encode(" a time").ids, EOS]
    [choice] = choices(await gateway.complete("<|im_start|>Once upon", echo=True, logprobs=1, stream=stream))
    logprobs = choice["logprobs"]
    assert choice["text"] == "<|im_start|>Once upon a time"
    assert logprobs["tokens"] == ["<|im_start|>", "Once", " upon", " a", " time", "<|im_end|>"]
    assert logprobs["text_offset"] == [0, 12, 16, 21, 23, 28]
    assert logprobs["token_logprobs"] == [None, -1, -2, -3, -4, -5]
    assert logprobs["top_logprobs"][:2] == [None, {tokenizer.decode([300]): -1 / 32, "Once": -1}]


async def test_a_scored_prompt_is_computed_once_by_decode_alone(start_gateway, prefill, decode):
    gateway = await start_gateway(prefill, decode, disaggregate="always")
    prompt, decode.resumed_tokens = list(range(100, 613)), 512
    reply = await gateway.complete(prompt, n=2, echo=True, logprobs=1, max_tokens=1)
    requests = [(request.source, request.sampling.prompt_logprobs) for request in decode.got(Generate)]
    assert (prefill.got(Fill), requests) == ([], [(None, 1), (None, None)])
    assert reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
    for choice in choices(reply):
        assert choice["logprobs"]["token_logprobs"] == [None, *range(-1, -514, -1)]


async def test_prompts_can_be_scored_without_an_answer(gateway, tokenizer):
    prompts = [tokenizer.encode(text).ids for text in ("Once upon", "a", "漢")]
    reply = await gateway.complete(prompts, echo=True, logprobs=0, max_tokens=0)
    assert [choice["text"] for choice in choices(reply)] == ["Once upon", "a", "漢"]
    assert [len(choice["logprobs"]["tokens"]) for choice in choices(reply)] == list(map(len, prompts))
    assert choices(reply)[2]["logprobs"]["tokens"][0].startswith("bytes:\\xe6")
    assert (choices(reply)[0]["finish_reason"], reply.json()["usage"]["completion_tokens"]) == ("length", 0)


async def test_a_stray_byte_shifts_no_offset(gateway, decode, tokenizer):
    decode.answer = [tokenizer.encode(text).ids[0] for text in ("a", "漢", " time")]
    [choice] = choices(await gateway.complete(decode.answer, echo=True, logprobs=0, max_tokens=3))
    assert (choice["text"], choice["logprobs"]["text_offset"]) == ("a\ufffd time" * 2, [0, 1, 2, 7, 8, 9])


async def test_echo_alone_asks_for_no_scores(gateway, decode, tokenizer):
    decode.answer = tokenizer.encode(" upon").ids
    [choice] = choices(await gateway.complete("Once", echo=True, max_tokens=1))
    assert (choice["text"], choice["logprobs"]) == ("Once upon", None)
    assert decode.got(Generate)[0].sampling.prompt_logprobs is None


async def test_logprobs_end_with_the_stop_string_and_are_always_numbers(gateway, decode, tokenizer):
    tokens = tokenizer.encode("one two three").ids
    scores = [Score(logprob, [], []) for logprob in (float("-inf"), float("nan"), -1)]
    decode.instead = lambda request: [Accepted(request.id), Tokens([Output(request.id, tokens, None, scores)])]
    [choice] = choices(await gateway.complete("a", logprobs=0, stop="two"))
    assert (choice["text"], choice["logprobs"]["token_logprobs"]) == ("one ", [-9999, -9999])
