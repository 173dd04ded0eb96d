"""/v1/responses, through OpenAI's client in strict validation, in front of a scripted worker."""

import itertools
import json

import openai
import pydantic
import pytest
from msgspec.structs import replace
from openai.types.responses import ResponseErrorEvent, ResponseFailedEvent

from kvferry_protocol.messages import Accepted, Failed, Generate, Output, Score, Started, Tokens

# It shows reasoning, so the model is taken to reason. It shows no tools, so calls are written in Hermes' format.
REASONING_TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}]"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% endfor %}[assistant]"
)
WEATHER = {
    "type": "function",
    "name": "weather",
    "description": "The weather in a city",
    "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
}
CLOCK = {"type": "function", "name": "clock"}


def call(city):
    return f'<tool_call>\n{{"name": "weather", "arguments": {{"city": "{city}"}}}}\n</tool_call>'


THOUGHT_AND_CALLS = f"<think>Two cities.</think>Let me look.\n{call('Oslo')}\n{call('Lima')}"


class City(pydantic.BaseModel):
    city: str


class Scene:
    """A gateway, a strict client, and a worker that says what it is told to."""

    def __init__(self, gateway, worker, tokenizer):
        self.http, self.worker, self.tokenizer = gateway.http, worker, tokenizer
        self.client = gateway.client.copy(_extra_kwargs={"_strict_response_validation": True})
        self.says("Hello there")

    def says(self, text, group=1):
        """The answer's tokens, which arrive `group` at a time."""
        tokens = [*self.tokenizer.encode(text).ids, self.tokenizer.token_to_id("<|im_end|>")]

        def replies(request):
            sampling = request.sampling
            made, top = tokens[: sampling.max_tokens], list(range(50, 50 + (sampling.logprobs or 0)))
            yield Accepted(request.id)
            yield Started(request.id, self.worker.resumed_tokens)
            for start in range(0, len(made), group):
                part = made[start : start + group]
                reason = None if start + group < len(made) else "stop" if made == tokens else "length"
                scores = [Score(-token / 1024, top, [-1.0] * len(top)) for token in part]
                yield Tokens([Output(request.id, part, reason, None if sampling.logprobs is None else scores)])

        self.worker.instead = replies
        return tokens

    @property
    def sent(self):
        return self.worker.got(Generate)[-1]

    @property
    def prompt(self):
        return self.tokenizer.decode(self.sent.tokens, skip_special_tokens=False)

    async def create(self, input="Hi", **options):
        return await self.client.responses.create(model="smol", input=input, **options)

    async def events(self, **options):
        return [event async for event in await self.create(stream=True, **options)]

    async def post(self, **fields):
        return await self.http.post("/v1/responses", json={"model": "smol", "input": "Hi"} | fields)


@pytest.fixture
async def scene(start_gateway, decode, tokenizer):
    return Scene(await start_gateway(decode, chat_template=REASONING_TEMPLATE), decode, tokenizer)


def without_ids(response):
    document = response.model_dump(exclude={"id", "created_at", "completed_at"})
    for item in document["output"]:
        item.pop("id")
        item.pop("call_id", None)
    return document


def kinds(events):
    """The types of the events, with each run of deltas as one."""
    return [kind.removeprefix("response.") for kind, _ in itertools.groupby(event.type for event in events)]


async def test_text_in_gives_a_message_out_with_the_prompt_of_the_same_chat(gateway, decode, tokenizer):
    scene = Scene(gateway, decode, tokenizer)
    tokens = scene.says("Hej, 世界 🌍")
    decode.resumed_tokens = 16
    response = await scene.create(instructions="Answer in as few words as you can.", metadata={"run": "7"})
    prompt = scene.sent.tokens

    assert (response.status, response.output_text, response.store) == ("completed", "Hej, 世界 🌍", False)
    assert (response.metadata, response.temperature, response.model) == ({"run": "7"}, 1.0, "smol")
    usage = response.usage
    assert (usage.input_tokens, usage.output_tokens) == (len(prompt), len(tokens))
    assert (usage.total_tokens, usage.input_tokens_details.cached_tokens) == (len(prompt) + len(tokens), 16)
    messages = [{"role": "system", "content": response.instructions}, {"role": "user", "content": "Hi"}]
    await scene.client.chat.completions.create(model="smol", messages=messages)
    assert scene.sent.tokens == prompt


async def test_a_stream_tells_of_each_item_in_turn(scene):
    scene.says(THOUGHT_AND_CALLS)
    events = await scene.events(tools=[WEATHER])

    def item(stream, *part):
        return ["output_item.added", *part[:1], f"{stream}.delta", f"{stream}.done", *part[1:], "output_item.done"]

    part = ("content_part.added", "content_part.done")
    calls = item("function_call_arguments") * 2
    texts = item("reasoning_text", *part) + item("output_text", *part)
    assert kinds(events) == ["created", "in_progress", *texts, *calls, "completed"]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    output = events[-1].response.output
    assert [event.item for event in events if event.type == "response.output_item.done"] == output
    assert {event.item.status for event in events if event.type == "response.output_item.added"} == {"in_progress"}
    deltas = [event for event in events if event.type.endswith(".delta")]
    assert all(output[event.output_index].id == event.item_id for event in deltas)
    told = ["".join(event.delta for event in deltas if event.item_id == item.id) for item in output]
    assert told == ["Two cities.", "Let me look.", '{"city": "Oslo"}', '{"city": "Lima"}']
    assert told == [item.arguments if item.type == "function_call" else item.content[0].text for item in output]
    assert len({item.id for item in output} | {item.call_id for item in output[2:]}) == 6
    assert 0 < events[-1].response.usage.output_tokens_details.reasoning_tokens < 12


async def test_events_are_named_and_no_marker_follows_the_last(scene):
    reply = await scene.post(stream=True)
    for block in reply.text.removesuffix("\n\n").split("\n\n"):
        name, data = block.split("\n")
        assert name == "event: " + json.loads(data.removeprefix("data: "))["type"]
    assert name == "event: response.completed"


async def test_streamed_and_whole_answers_agree_however_tokens_arrive_and_wherever_they_end(scene):
    texts = ["", "日本語 🌍 text", "<think>Only this.</think>", call("Oslo"), THOUGHT_AND_CALLS]
    for text, limit, scored in itertools.product(texts, (1, 12, 40, 200), (False, True)):
        options = {"tools": [WEATHER], "max_output_tokens": limit, "top_logprobs": 2 * scored}
        scene.says(text)
        whole = without_ids(await scene.create(**options))
        scene.says(text, group=1 + limit % 7)
        assert without_ids((await scene.events(**options))[-1].response) == whole, (text, limit, scored)


async def test_text_between_calls_is_kept(scene):
    scene.says(f"First.\n{call('Oslo')}\nSecond.\n{call('Lima')}")
    whole, streamed = await scene.create(tools=[WEATHER]), (await scene.events(tools=[WEATHER]))[-1].response
    assert whole.output_text == streamed.output_text
    assert whole.output_text.split() == ["First.", "Second."]
    for response in (whole, streamed):
        calls = [json.loads(item.arguments) for item in response.output if item.type == "function_call"]
        assert calls == [{"city": "Oslo"}, {"city": "Lima"}]


async def test_an_answer_that_is_cut_short_is_incomplete_in_its_last_item(scene):
    tokens = scene.says(f"<think>Look.</think>{call('Oslo')}")
    events = await scene.events(tools=[WEATHER], max_output_tokens=len(tokens) - 10)
    response = events[-1].response
    assert (events[-1].type, response.status) == ("response.incomplete", "incomplete")
    assert (response.incomplete_details.reason, response.completed_at) == ("max_output_tokens", None)
    statuses = [(item.type, item.status) for item in response.output]
    assert statuses == [("reasoning", "completed"), ("function_call", "incomplete")]


async def test_the_clients_helpers_parse_formats_and_calls(scene):
    responses = scene.client.responses
    scene.says('{"city": "Oslo"}')
    assert (await responses.parse(model="smol", input="Hi", text_format=City)).output_parsed == City(city="Oslo")
    assert '"city"' in scene.sent.sampling.grammar
    async with responses.stream(model="smol", input="Hi", text_format=City) as stream:
        snapshots = [event.snapshot async for event in stream if event.type == "response.output_text.delta"]
        assert (await stream.get_final_response()).output_parsed == City(city="Oslo")
    assert snapshots[-1] == '{"city": "Oslo"}'

    scene.says(THOUGHT_AND_CALLS)
    tools = [openai.pydantic_function_tool(City, name="weather")]
    async with responses.stream(model="smol", input="Hi", tools=tools) as stream:
        response = await stream.get_final_response()
    assert [item.parsed_arguments.city for item in response.output[2:]] == ["Oslo", "Lima"]


async def test_output_that_is_passed_back_gives_the_prompt_of_the_same_chat(scene):
    scene.says(THOUGHT_AND_CALLS)
    question = {"role": "user", "content": "Where is it warm?"}
    output = (await scene.create([question], tools=[WEATHER])).output
    results = {output[2].call_id: "-4", output[3].call_id: [{"type": "input_text", "text": "26"}]}
    items = [{"type": "function_call_output", "call_id": id, "output": result} for id, result in results.items()]
    await scene.create([question, *(item.model_dump() for item in output), *items], tools=[WEATHER])
    prompt = scene.prompt
    assert "<think>Two cities.</think>Let me look." in prompt

    functions = [{"name": item.name, "arguments": item.arguments} for item in output[2:]]
    calls = [{"id": id, "type": "function", "function": f} for id, f in zip(results, functions, strict=True)]
    turn = {"role": "assistant", "content": "Let me look.", "reasoning_content": "Two cities.", "tool_calls": calls}
    answers = [{"role": "tool", "tool_call_id": id, "content": t} for id, t in zip(results, ("-4", "26"), strict=True)]
    tools = [{"type": "function", "function": WEATHER}]
    await scene.client.chat.completions.create(model="smol", messages=[question, turn, *answers], tools=tools)
    assert scene.prompt == prompt


async def test_options_reach_the_worker_as_those_of_chat_do(scene):
    tools = [{"type": "function", "function": tool} for tool in (WEATHER, CLOCK)]
    schema = {"name": "city", "schema": City.model_json_schema(), "strict": True}
    extras = {"top_k": 7, "min_p": 0.1, "repetition_penalty": 1.2, "presence_penalty": 0.5, "logit_bias": {"9": -3}}
    extras |= {"temperature": 0.3, "top_p": 0.9, "min_tokens": 2, "stop_token_ids": [77], "cache_salt": "mine"}
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": tools[:1]}}
    seen = []
    for ours, chats in [
        ({}, {}),
        (extras, extras),
        ({"max_output_tokens": 9}, {"max_completion_tokens": 9}),
        ({"tool_choice": "none"}, {"tool_choice": "none"}),
        ({"tool_choice": "required"}, {"tool_choice": "required"}),
        ({"tool_choice": CLOCK}, {"tool_choice": tools[1]}),
        ({"tool_choice": {"type": "allowed_tools", "mode": "required", "tools": [WEATHER]}}, {"tool_choice": allowed}),
        ({"parallel_tool_calls": True}, {"parallel_tool_calls": True}),
        ({"reasoning": {"effort": "low"}}, {"reasoning_effort": "low"}),
        ({"text": {"format": {"type": "json_object"}}}, {"response_format": {"type": "json_object"}}),
        (
            {"text": {"format": {"type": "json_schema", **schema}}},
            {"response_format": {"type": "json_schema", "json_schema": schema}},
        ),
        ({"structured_outputs": {"regex": "a+"}}, {"structured_outputs": {"regex": "a+"}}),
    ]:
        await scene.create(tools=[WEATHER, CLOCK], extra_body={"seed": 5} | ours)
        sent = replace(scene.sent, id="")
        assert sent not in seen, ours
        seen.append(sent)
        messages = [{"role": "user", "content": "Hi"}]
        await scene.client.chat.completions.create(
            model="smol", messages=messages, tools=tools, seed=5, extra_body=chats
        )
        assert replace(scene.sent, id="") == sent, ours


async def test_logprobs_and_token_ids_come_when_asked_for(scene):
    tokens = scene.says("A 🌍 b")
    assert (await scene.create()).output[0].content[0].logprobs == []
    options = {"include": ["message.output_text.logprobs"], "extra_body": {"return_token_ids": True}}
    for top in (0, 3):
        events = await scene.events(top_logprobs=top, **options)
        response = events[-1].response
        logprobs = response.output[0].content[0].logprobs
        assert [entry.logprob for entry in logprobs] == [-token / 1024 for token in tokens]
        assert b"".join(bytes(entry.bytes) for entry in logprobs).decode() == "A 🌍 b<|im_end|>"
        assert {len(entry.top_logprobs) for entry in logprobs} == {top}
        told = [entry for event in events if event.type == "response.output_text.delta" for entry in event.logprobs]
        assert [entry.token for entry in told] == [entry.token for entry in logprobs]
        assert (response.prompt_token_ids, response.token_ids) == (scene.sent.tokens, tokens)


async def test_fields_that_agents_send_and_that_change_nothing_are_accepted(scene):
    def message(role, text):
        return {"type": "message", "role": role, "content": [{"type": "input_text", "text": text}]}

    foreign = {"type": "reasoning", "id": "rs_1", "summary": [], "content": None, "encrypted_content": "AAAA"}
    said = {"id": "msg_1", "role": "assistant", "phase": "final_answer", "content": "Hello"}
    harmless = {
        "include": ["reasoning.encrypted_content"],
        "reasoning": {"effort": None, "summary": "auto"},
        "text": {"verbosity": "medium", "format": {"type": "text"}},
        "stream_options": {"include_obfuscation": False},
        "client_metadata": {"installation": "1"},
        "previous_response_id": None,
        "prompt_cache_key": "thread",
        "prompt_cache_retention": "24h",
        "safety_identifier": "someone",
        "service_tier": "auto",
        "truncation": "disabled",
        "background": False,
        "max_tool_calls": 3,
        "store": True,
        "tools": [],
    }
    items = [message("developer", "Be kind."), message("user", "Hi"), foreign, said, message("user", "Bye")]
    response = await scene.create(items, instructions="Be brief.", extra_body=harmless)
    assert response.output_text == "Hello there"
    assert scene.prompt == "[system]Be brief.\n\nBe kind.[user]Hi[assistant]Hello[user]Bye[assistant]"


def user(part):
    return [{"role": "user", "content": [part]}]


UNSUPPORTED = [
    ({"previous_response_id": "resp_1"}, "previous_response_id", "whole conversation"),
    ({"conversation": {"id": "conv_1"}}, "conversation", "conversation"),
    ({"background": True}, "background", "background"),
    ({"truncation": "auto"}, "truncation", "truncation"),
    ({"prompt": {"id": "pmpt_1"}}, "prompt", "prompt"),
    ({"context_management": [{"type": "compaction"}]}, "context_management", "context_management"),
    ({"n": 2}, "n", "n is"),
    ({"response_format": {"type": "json_object"}}, "response_format", "response_format"),
    ({"text": {"verbosity": "low"}}, "text.verbosity", "verbosity"),
    ({"reasoning": {"mode": "pro"}}, "reasoning.mode", "mode"),
    ({"reasoning": {"enabled": False}}, "reasoning.enabled", "reasoning.effort"),
    ({"reasoning": {"exclude": True}}, "reasoning.exclude", "exclude"),
    ({"reasoning": {"max_tokens": 5}}, "reasoning.max_tokens", "reasoning.effort"),
    ({"tools": [WEATHER, {"type": "web_search"}]}, "tools[1]", "web_search"),
    ({"tools": [{"type": "custom", "name": "patch"}]}, "tools[0]", "custom"),
    ({"tools": [CLOCK | {"defer_loading": True}]}, "tools[0].defer_loading", "defer_loading"),
    ({"tool_choice": {"type": "file_search"}}, "tool_choice", "file_search"),
    ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "input", "item_reference"),
    ({"input": [{"id": "msg_1"}]}, "input", "item_reference"),
    ({"input": [{"type": "computer_call_output", "output": {"type": "screenshot"}}]}, "input", "computer_call_output"),
    ({"input": user({"type": "input_image", "image_url": "data:,"})}, "input", "input_image"),
    ({"input": user({"type": "input_file", "file_id": "file_1"})}, "input", "input_file"),
]
UNENFORCEABLE = {"type": "object", "properties": {"a": {"not": {"type": "string"}}}}
INVALID = [
    ({"input": None}, "input", "missing"),
    ({"input": []}, "input", "length"),
    ({"input": [{"type": "reasoning", "summary": []}]}, "input", "no message"),
    ({"input": [{"role": "user"}]}, "input", "content"),
    ({"input": [{"type": "function_call_output", "call_id": "c1", "output": ""}]}, "input", "c1"),
    ({"max_output_tokens": 0}, "max_output_tokens", ">= 1"),
    ({"top_logprobs": 10**6}, "top_logprobs", "<= 20"),
    ({"metadata": {"k": "v" * 513}}, "metadata", "512"),
    ({"tools": [{"type": "function", "function": CLOCK}]}, "tools[0].name", "name"),
    ({"tools": [CLOCK, CLOCK]}, "tools[1].name", "clock"),
    ({"tools": [WEATHER], "tool_choice": CLOCK}, "tool_choice", "clock"),
    ({"tools": [CLOCK | {"parameters": UNENFORCEABLE, "strict": True}]}, "tools[0].parameters", "not"),
    ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema", "schema"),
    ({"text": {"format": {"type": "json_schema", "schema": UNENFORCEABLE, "strict": True}}}, "text.format", "text.for"),
]
TOO_LONG = [({"input": "word " * 5000}, "input", "4096"), ({"max_output_tokens": 5000}, "input", "4096")]


async def test_a_refusal_names_the_field_as_this_endpoint_spells_it(scene):
    for code, cases in (("unsupported_parameter", UNSUPPORTED), (None, INVALID), ("context_length_exceeded", TOO_LONG)):
        for fields, param, word in cases:
            reply = await scene.post(stream=True, **fields)
            error = reply.json()["error"]
            assert (reply.status_code, error["param"]) == (400, param), error
            assert word in error["message"] and code in (None, error["code"]), error
    assert (await scene.post(model="other")).status_code == 404
    assert not scene.worker.got(Generate)


async def test_a_stream_that_fails_raises_in_the_client_and_ends_as_failed(scene):
    scene.worker.instead, scene.worker.pause_after = None, 3
    with pytest.raises(openai.APIError, match="no token can follow"):
        async for event in await scene.create(stream=True):
            if event.type == "response.content_part.added":
                scene.worker.send(Failed(scene.sent.id, "grammar", "no token can follow"))

    documents = []
    async with scene.http.stream("POST", "/v1/responses", json={"input": "Hi", "stream": True}) as reply:
        async for line in reply.aiter_lines():
            if line == "event: response.content_part.added":
                scene.worker.send(Failed(scene.sent.id, "grammar", "no token can follow"))
            elif line.startswith("data: "):
                documents.append(json.loads(line.removeprefix("data: ")))
    error, failed = ResponseErrorEvent(**documents[-2]), ResponseFailedEvent(**documents[-1])
    assert "no token can follow" in error.message and failed.response.error.message == error.message
    assert (failed.response.status, failed.sequence_number) == ("failed", len(documents) - 1)
    assert [item.status for item in failed.response.output] == ["incomplete"]
