import asyncio
import json
import threading
from itertools import accumulate

import openai
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from kvferry_gateway import completions
from kvferry_gateway.model_text import GenerationConfig
from kvferry_protocol.messages import Cancel, Failed, Generate
from tests.gateway.reading import events
from tests.gateway.waiting import until

EOS = 2
HELLO = [{"role": "user", "content": "Hello"}]

# The client marks its method for /v1/completions so.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


async def test_a_chat_is_rendered_answered_and_counted(gateway, decode, tokenizer):
    decode.answer = [*tokenizer.encode("Hi there!").ids, EOS]
    reply = await gateway.client.chat.completions.create(model="smol", messages=HELLO)
    ChatCompletion.model_validate(reply.to_dict())
    [request] = decode.got(Generate)
    assert tokenizer.decode(request.tokens, skip_special_tokens=False).endswith(
        "<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n"
    )
    assert request.sampling.max_tokens == 4096 - len(request.tokens)
    assert (reply.model, reply.choices[0].message.content, reply.choices[0].finish_reason) == (
        "smol",
        "Hi there!",
        "stop",
    )
    assert reply.usage.to_dict() == {
        "prompt_tokens": len(request.tokens),
        "completion_tokens": 4,
        "total_tokens": len(request.tokens) + 4,
        "prompt_tokens_details": {"cached_tokens": 0},
    }


async def test_a_streamed_chat_arrives_before_it_ends(gateway, decode, tokenizer):
    decode.answer, decode.pause_after = tokenizer.encode("Hi there!").ids, 1
    async with await gateway.client.chat.completions.create(model="smol", messages=HELLO, stream=True) as stream:
        first = await anext(stream)
    ChatCompletionChunk.model_validate(first.to_dict())
    assert first.choices[0].delta.to_dict() == {"role": "assistant", "content": "Hi"}


@pytest.mark.parametrize("include_usage", [False, True])
async def test_a_stream_reports_usage_only_when_asked(gateway, include_usage):
    options = {"include_usage": include_usage}
    chunks = events(await gateway.complete([5, 6, 7], stream=True, stream_options=options))
    if include_usage:
        last = chunks.pop()
        assert (last["choices"], last["usage"]["prompt_tokens"], last["usage"]["completion_tokens"]) == ([], 3, 16)
    assert not any(chunk.get("usage") for chunk in chunks)
    assert [chunk["choices"][0]["finish_reason"] for chunk in chunks] == [None] * (len(chunks) - 1) + ["length"]


@pytest.mark.parametrize("prompt", ["Once upon", ["Once upon"], [6403, 1980], [[6403, 1980]]])
async def test_a_prompt_is_text_or_token_ids(gateway, decode, tokenizer, prompt):
    decode.answer = tokenizer.encode(" a time").ids
    reply = await gateway.client.completions.create(model="smol", prompt=prompt, max_tokens=2)
    Completion.model_validate(reply.to_dict())
    assert decode.got(Generate)[0].tokens == tokenizer.encode("Once upon").ids
    assert (reply.choices[0].text, reply.choices[0].finish_reason) == (" a time", "length")


@pytest.mark.parametrize("stream", [False, True])
async def test_token_ids_are_returned_where_vllm_puts_them(gateway, decode, stream):
    decode.answer = [300, 301, EOS]
    fields = {"return_token_ids": True, "stream": stream}
    completion = await gateway.complete([5, 6], **fields)
    chat = await gateway.http.post("/v1/chat/completions", json={"messages": HELLO, **fields})
    completion, chat = ((events(reply) if stream else [reply.json()]) for reply in (completion, chat))
    assert completion[0]["choices"][0]["prompt_token_ids"] == [5, 6]
    assert chat[0]["prompt_token_ids"] == decode.got(Generate)[1].tokens
    for documents in (completion, chat):
        assert [token for document in documents for token in document["choices"][0]["token_ids"]] == decode.answer


async def test_sampling_options_reach_the_worker(gateway, decode):
    await gateway.complete("a", temperature=0.5, top_p=0.9, top_k=7, seed=11, max_tokens=9, max_completion_tokens=3)
    await gateway.complete("a", top_k=-1, seed=-1, ignore_eos=True, stop_token_ids=[9], top_p=0)
    given, unusual = (request.sampling for request in decode.got(Generate))
    assert (given.temperature, given.top_p, given.top_k, given.seed, given.max_tokens) == (0.5, 0.9, 7, 11, 3)
    assert given.stop_token_ids == {EOS}
    assert (unusual.temperature, unusual.top_k, unusual.seed, unusual.stop_token_ids) == (0, 0, 2**63 - 1, {9})


async def test_penalties_and_biases_reach_the_worker(gateway, decode):
    fields = {"min_p": 0.1, "repetition_penalty": 1.2, "presence_penalty": -1, "frequency_penalty": 2, "min_tokens": 20}
    await gateway.complete("a", **fields, logit_bias={"5": -100}, do_sample=False)
    sampling = decode.got(Generate)[0].sampling
    assert {name: getattr(sampling, name) for name in fields} == fields
    assert (sampling.logit_bias, sampling.temperature, sampling.max_tokens) == ({5: -100}, 0, 20)


async def test_special_tokens_and_stops_are_shown_on_request(gateway, decode, tokenizer):
    decode.answer = [*tokenizer.encode("one<|im_start|> two").ids, EOS]
    for fields, text in [
        ({}, "one two"),
        ({"skip_special_tokens": False}, "one<|im_start|> two"),
        ({"skip_special_tokens": False, "include_stop_str_in_output": True}, "one<|im_start|> two<|im_end|>"),
        ({"stop": "tw", "include_stop_str_in_output": True}, "one tw"),
    ]:
        assert (await gateway.complete("a", **fields)).json()["choices"][0]["text"] == text


async def test_a_stream_can_report_usage_in_every_event(gateway):
    options = {"include_usage": True, "continuous_usage_stats": True}
    chunks = events(await gateway.complete("a", stream=True, stream_options=options, return_token_ids=True))
    counts = accumulate(sum(len(choice["token_ids"]) for choice in chunk["choices"]) for chunk in chunks)
    assert [chunk["usage"]["completion_tokens"] for chunk in chunks] == list(counts)


async def test_tokenize_gives_what_a_request_would_send_and_detokenize_undoes_it(gateway, decode):
    for path, body in (("/v1/completions", {"prompt": "Hi 漢"}), ("/v1/chat/completions", {"messages": HELLO})):
        await gateway.http.post(path, json=body | {"max_tokens": 1})
        tokens = decode.got(Generate)[-1].tokens
        reply = await gateway.http.post("/tokenize", json=body)
        assert reply.json() == {"count": len(tokens), "max_model_len": 4096, "tokens": tokens, "token_strs": None}
    reply = await gateway.http.post("/tokenize", json={"prompt": "a b<|im_end|>", "return_token_strs": True})
    assert reply.json()["token_strs"] == ["a", "Ġb", "<|im_end|>"]
    assert (await gateway.http.post("/detokenize", json=reply.json())).json() == {"prompt": "a b<|im_end|>"}
    for path, body, status in [
        ("/tokenize", {}, 400),
        ("/tokenize", {"prompt": ["a", "b"]}, 400),
        ("/tokenize", {"prompt": "a", "model": "other"}, 404),
        ("/detokenize", {"tokens": [-1]}, 400),
    ]:
        reply = await gateway.http.post(path, json=body)
        assert (reply.status_code, list(reply.json())) == (status, ["error"])


async def test_every_request_gets_a_seed_of_its_own(gateway, decode):
    await asyncio.gather(*(gateway.complete("a") for _ in range(8)))
    assert len({request.sampling.seed for request in decode.got(Generate)}) == 8


@pytest.mark.parametrize("stream", [False, True])
async def test_a_stop_string_over_several_tokens_ends_the_text_and_the_work(gateway, decode, tokenizer, stream):
    decode.answer = tokenizer.encode("one two four two three five six").ids
    decode.pause_after = len(decode.answer)
    reply = await gateway.complete("a", stop=["wo thr"], stream=stream, stream_options={"include_usage": True})
    documents = events(reply) if stream else [reply.json()]
    choices = [choice for document in documents for choice in document["choices"]]
    assert "".join(choice["text"] for choice in choices) == "one two four t"
    assert (choices[-1]["finish_reason"], documents[-1]["usage"]["completion_tokens"]) == ("stop", 5)
    await until(lambda: decode.got(Cancel) == [Cancel(decode.got(Generate)[0].id)])


async def test_content_parts_and_tool_history_are_accepted(gateway, decode, tokenizer):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    messages = [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "4"},
    ]
    await gateway.client.chat.completions.create(model="smol", messages=messages, max_tokens=1)
    prompt = tokenizer.decode(decode.got(Generate)[0].tokens)
    assert prompt.startswith("system\nBe brief.\nuser\none\ntwo\nassistant\n")
    assert '"name": "f"' in prompt and prompt.endswith("\n4\n</tool_response>\nassistant\n")


async def test_a_history_whose_calls_have_no_ids_is_accepted(gateway, decode, tokenizer):
    call = {"id": None, "function": {"name": "f", "arguments": "{}"}}
    messages = [*HELLO, {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "seven"}]
    await gateway.client.chat.completions.create(model="smol", messages=messages, max_tokens=1)
    assert "seven" in tokenizer.decode(decode.got(Generate)[0].tokens)


async def test_a_whole_number_may_have_a_decimal_point(gateway):
    assert (await gateway.complete("a", n=1.0, max_tokens=3.0)).json()["usage"]["completion_tokens"] == 3
    assert (await gateway.complete("a", max_tokens=3.5)).status_code == 400


async def test_do_sample_overrides_a_greedy_model(gateway, decode, monkeypatch):
    monkeypatch.setattr(gateway.service.text, "defaults", GenerationConfig(do_sample=False, temperature=0.7))
    for do_sample in (None, True):
        await gateway.complete("a", do_sample=do_sample)
    assert [request.sampling.temperature for request in decode.got(Generate)] == [0, 0.7]


async def test_harmless_fields_are_accepted(gateway):
    harmless = {"user": "u", "metadata": {"a": "b"}, "store": False, "cache_prompt": True, "mirostat": 0}
    neutral = {"n": 1, "logprobs": False, "frequency_penalty": 0.0, "tools": [], "response_format": {"type": "text"}}
    nulls = dict.fromkeys(["stop", "stream", "stream_options", "seed", "logit_bias", "temperature"])
    assert (await gateway.complete("a", **harmless, **neutral, **nulls)).status_code == 200


async def test_bad_requests_are_refused_by_name_while_a_stream_goes_on(gateway, decode):
    decode.pause_after = 1
    stream = await gateway.client.completions.create(model="smol", prompt="a", stream=True)
    image = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}
    cases = [
        ("prompt", ""),
        ("prompt", []),
        ("prompt", None),
        ("prompt", [5, 49152]),
        ("prompt", [-1]),
        ("prompt", [2**70]),
        ("prompt", [True]),
        ("prompt", ["a", 5]),
        ("prompt", ["a", ""]),
        ("prompt", [[5], [49152]]),
        ("prompt", ["a"] * 1025),
        ("messages", []),
        ("messages", [image]),
        ("messages", [{"role": "user"}]),
        ("messages", [{"role": "user", "content": [{"type": "text"}]}]),
        ("messages", [{"role": "assistant", "tool_calls": [{"id": "1"}]}]),
        ("messages", [{"role": "assistant", "audio": {"id": "1"}}]),
        ("messages", [{"role": "user", "content": "a", "images": ["aGk="]}]),
        ("messages", [{"role": "narrator", "content": "a"}]),
        ("n", 10**9),
        ("top_logprobs", 10**6),
        ("n", 0),
        ("best_of", 2),
        ("suffix", "b"),
        ("logprobs", 21),
        ("logit_bias", {"5": 101}),
        ("logit_bias", {"five": 1}),
        ("logit_bias", {"-1": 1}),
        ("logit_bias", {"49152": 1}),
        ("logit_bias", dict.fromkeys(range(1025), 1)),
        ("presence_penalty", 2.5),
        ("repetition_penalty", 0),
        ("min_p", 2),
        ("min_tokens", -1),
        ("bad_words", ["a"]),
        ("mirostat", 2),
        ("max_new_tokens", 5),
        ("lora_path", "adapter"),
        ("options", {"temperature": 0}),
        ("tools", [{"type": "function"}]),
        ("response_format", {"type": "xml"}),
        ("regex", 5),
        ("max_tokens", 0),
        ("temperature", -1),
        ("temperature", "hot"),
        ("top_p", 1.5),
        ("stop", ["a"] * 33),
        ("stop", "a" * 257),
        ("stop_token_ids", [49152]),
    ]
    for name, value in cases:
        path = "/v1/chat/completions" if name == "messages" else "/v1/completions"
        reply = await gateway.http.post(path, json={"prompt": "a", name: value})
        error = reply.json()["error"]
        assert (reply.status_code, error["param"], error["type"]) == (400, name, "invalid_request_error"), error
    for name, value in [
        ("top_logprobs", 10**6),
        ("top_logprobs", 1),
        ("echo", True),
        ("tool_choice", "sometimes"),
        ("chat_template_kwargs", {"chat_template": "{{ 1 }}"}),
        ("chat_template_kwargs", {"tokenize": True}),
        ("chat_template_kwargs", {"messages": []}),
    ]:
        reply = await gateway.http.post("/v1/chat/completions", json={"messages": HELLO, name: value})
        assert (reply.status_code, reply.json()["error"]["param"]) == (400, name), reply.text
    for param, fields in [
        ("min_tokens", {"min_tokens": 5, "max_tokens": 4}),
        ("ignore_eos", {"ignore_eos": True, "regex": "a+"}),
        ("prompt", {"prompt": [5] * 4000, "n": 128, "echo": True, "logprobs": 20}),
    ]:
        reply = await gateway.complete(**{"prompt": "a"} | fields)
        assert (reply.status_code, reply.json()["error"]["param"]) == (400, param), reply.text
    assert len(decode.received) == 1
    await stream.close()


async def test_a_body_that_is_no_json_object_is_refused(gateway):
    deep = b'{"a":' + b"[" * 100_000 + b"]" * 100_000 + b"}"
    for body in (b"", b"{", b"[]", b'{"prompt": "\xff"}', b'{"prompt": "\\ud800"}', b'{"top_p": NaN}'):
        reply = await gateway.http.post("/v1/completions", content=body)
        assert (reply.status_code, "not a JSON object" in reply.text) == (400, True), body[:20]
    reply = await gateway.http.post("/v1/completions", content=deep)
    assert (reply.status_code, "nested too deeply" in reply.text) == (400, True)


@pytest.mark.parametrize("chunked", [False, True])
async def test_a_body_over_the_limit_is_refused(gateway, monkeypatch, chunked):
    monkeypatch.setattr(completions, "MAX_BODY_BYTES", 1024)
    body = json.dumps({"prompt": "a" * 1024}).encode()

    async def pieces():
        yield body

    reply = await gateway.http.post("/v1/completions", content=pieces() if chunked else body)
    assert (reply.status_code, "1KiB" in reply.text) == (413, True)


async def test_the_context_length_is_enforced_to_the_token(gateway):
    assert (await gateway.complete([5] * 4090, max_tokens=6)).status_code == 200
    assert (await gateway.complete([5] * 4095)).json()["usage"]["completion_tokens"] == 1
    for prompt, fields in (([5] * 4090, {"max_tokens": 7}), ([5] * 4096, {}), ("a b" * 5000, {}), ("a" * 10**7, {})):
        with pytest.raises(openai.BadRequestError, match="4096") as caught:
            await gateway.client.completions.create(model="smol", prompt=prompt, **fields)
        assert caught.value.code == "context_length_exceeded"


async def test_tokenizing_a_long_prompt_holds_up_no_other_request(gateway, monkeypatch):
    encode, entered, answered = gateway.service.text.encode, threading.Event(), threading.Event()

    def slow_encode(text, **options):
        entered.set()
        assert answered.wait(30)
        return encode(text, **options)

    monkeypatch.setattr(gateway.service.text, "encode", slow_encode)
    long = asyncio.create_task(gateway.complete("word " * 1000))
    await until(entered.is_set)
    assert (await gateway.complete([5])).status_code == 200
    answered.set()
    assert (await long).status_code == 200


async def test_a_workers_refusal_is_a_400_even_for_a_stream(gateway, decode):
    decode.instead = lambda request: [Failed(request.id, "too_long", "it needs 9 MiB")]
    reply = await gateway.complete("a", stream=True)
    error = reply.json()["error"]
    assert (reply.status_code, error["code"], error["message"]) == (400, "context_length_exceeded", "it needs 9 MiB")


async def test_models_are_listed_and_others_are_not_found(start_gateway, decode):
    gateway = await start_gateway(decode, served_model_name="org/name")
    [model] = (await gateway.client.models.list()).data
    assert (model.id, model.max_model_len) == ("org/name", 4096)
    assert (await gateway.client.models.retrieve("org/name")).id == "org/name"
    with pytest.raises(openai.NotFoundError, match="org/name") as caught:
        await gateway.client.chat.completions.create(model="other", messages=HELLO)
    assert caught.value.code == "model_not_found"


async def test_unknown_paths_and_methods_get_openai_errors(gateway):
    for path, status in (("/v1/embeddings", 404), ("/v1/completions", 405)):
        reply = await gateway.http.get(path)
        assert (reply.status_code, path in reply.json()["error"]["message"]) == (status, True)


async def test_a_request_id_is_returned_logged_and_passed_on(gateway, decode, caplog):
    caplog.set_level("INFO", "kvferry")
    replies = [await gateway.complete("a secret", {"X-Request-Id": "job-7"}) for _ in range(2)]
    assert [reply.headers["x-request-id"] for reply in replies] == ["job-7", "job-7"]
    first, second = (request.id for request in decode.got(Generate))
    assert first != second and first.startswith("job-7")
    assert "request job-7 ended" in caplog.text and "secret" not in caplog.text

    for strange in ("two words", "%s\tx", "x" * 129):
        reply = await gateway.complete("a", {"X-Request-Id": strange})
        assert reply.headers["x-request-id"].isalnum() and reply.headers["x-request-id"] != strange
        assert reply.json()["id"] == f"cmpl-{reply.headers['x-request-id']}"
