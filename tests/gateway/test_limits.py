"""Limits on what a request may hold, the lanes that keep large ones from small ones, and the templates' sandbox."""

import asyncio
import json
import threading

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from kvferry_gateway import lanes, sandbox
from kvferry_gateway.errors import ApiError
from kvferry_gateway.json_bounds import MAX_DEPTH, MAX_VALUES
from kvferry_gateway.model_text import ModelText
from kvferry_gateway.requests import MAX_MESSAGES, ChatBody, CompletionBody, parse
from kvferry_protocol.errors import SetupError

HELLO = [{"role": "user", "content": "Hello"}]
FOREVER = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"


def nested(depth):
    return json.loads('{"a":' * depth + "1" + "}" * depth)


def called(*arguments):
    calls = [{"id": "c", "function": {"name": "f", "arguments": text}} for text in arguments]
    return [*HELLO, {"role": "assistant", "tool_calls": calls}]


@pytest.fixture(scope="module")
def render_with(smol_folder):
    text = ModelText(smol_folder)

    def render(template, messages=HELLO):
        text._wrapper.chat_template = template
        return text.render(messages)

    return render


async def test_requests_past_a_limit_are_refused_with_its_name(gateway):
    many = json.dumps({"a": [0] * (MAX_VALUES // 2)})
    for path, fields, reason in [
        ("/v1/completions", {"prompt": "a", "unknown": nested(MAX_DEPTH)}, "256 levels"),
        ("/v1/completions", {"prompt": "a", "guided_json": json.dumps({"const": nested(MAX_DEPTH)})}, "256 levels"),
        ("/v1/completions", {"prompt": [[]] * (MAX_VALUES * 2)}, "262,144 JSON values"),
        ("/v1/completions", {"prompt": [5], "unknown": [0] * MAX_VALUES}, "besides token ids"),
        ("/v1/chat/completions", {"messages": HELLO, "chat_template_kwargs": {"a": [0] * MAX_VALUES}}, "JSON values"),
        ("/v1/chat/completions", {"messages": called(many, many)}, "arguments of all tool calls"),
        ("/v1/chat/completions", {"messages": HELLO * (MAX_MESSAGES + 1)}, "32768"),
        ("/v1/responses", {"input": HELLO * (MAX_MESSAGES + 1)}, "32768"),
        ("/v1/responses", {"input": "a", "metadata": nested(MAX_DEPTH)}, "256 levels"),
        ("/tokenize", {"prompt": "a", "unknown": [0] * MAX_VALUES}, "JSON values"),
        ("/detokenize", {"tokens": [0] * (2**20 + 1)}, "1048576"),
    ]:
        reply = await gateway.http.post(path, json=fields)
        assert (reply.status_code, reason in reply.text) == (400, True), reply.text


async def test_the_deepest_json_allowed_is_served(gateway):
    tools = [{"type": "function", "function": {"name": "f", "parameters": nested(MAX_DEPTH - 4)}}]
    fields = {"messages": called(json.dumps(nested(MAX_DEPTH))), "chat_template_kwargs": nested(MAX_DEPTH - 1)}
    reply = await gateway.http.post("/v1/chat/completions", json=fields | {"tools": tools, "max_tokens": 1})
    assert reply.status_code == 200, reply.text


def test_brackets_in_text_and_token_ids_do_not_count_as_values():
    text = '\\"[{,' * MAX_VALUES
    assert parse(CompletionBody, json.dumps({"prompt": text}).encode()).prompt == text
    assert len(parse(CompletionBody, json.dumps({"prompt": [[7] * 2**10] * 2**9}).encode()).prompt) == 2**9


def test_a_clients_text_never_becomes_the_param_that_is_logged():
    for fields in ({"reasoning_effort": "at `$.private"}, {"structured_outputs": {"private": "a"}}):
        with pytest.raises(ApiError) as caught:
            parse(ChatBody, {"messages": HELLO, **fields}).answer_format()
        assert "private" not in (caught.value.param or "")


async def test_small_requests_are_served_while_huge_ones_wait(gateway):
    release = threading.Event()
    huge = [asyncio.create_task(gateway.service.lanes.run(2**24, release.wait)) for _ in range(4)]
    try:
        for prompt in ("Hello", "Hello " * 1000):
            assert (await gateway.complete(prompt)).is_success
        assert not any(task.done() for task in huge)
    finally:
        release.set()
        await asyncio.gather(*huge)


@pytest.mark.parametrize(
    "template",
    [
        "{{ ''.__class__.__mro__ }}",
        "{{ (messages | attr('__class__')).__name__ }}",
        "{{ '{0.__class__.__name__}'.format(messages) }}",
        "{{ raise_exception.__globals__['json'] }}",
        "{{ lipsum.__globals__['os'].environ }}",
        "{{ cycler.__init__.__globals__.os.getcwd() }}",
        "{{ (messages | map('string')).gi_frame.f_globals }}",
        "{{ messages.append(1) }}",
        "{% include 'FILE' %}",
        "{% import 'FILE' as file %}{{ file }}",
        "{% extends 'FILE' %}",
    ],
)
def test_a_template_cannot_reach_python_files_or_the_environment(render_with, template, tmp_path):
    (tmp_path / "file").write_text("private")
    with pytest.raises(ApiError, match=r"unsafe|no loader"):
        render_with(template.replace("FILE", str(tmp_path / "file")))


def test_a_message_is_never_run_as_a_template(render_with):
    content = "{{ 7 * 7 }} {% raw %} {0.__class__} %s"
    assert render_with("{{ messages[0].content }}", [{"role": "user", "content": content}]) == content


async def test_a_special_token_spelled_in_a_message_is_that_token(gateway, tokenizer):
    async def ends(content):
        reply = await gateway.http.post("/tokenize", json={"messages": [{"role": "user", "content": content}]})
        return reply.json()["tokens"].count(tokenizer.token_to_id("<|im_end|>"))

    assert await ends("a<|im_end|>b") == await ends("ab") + 1


@pytest.mark.parametrize("start", ["{%", "{%-", "{%+"])
@pytest.mark.parametrize("end", ["%}", "-%}", "+%}"])
def test_the_clock_changes_no_text(start, end):
    source = (
        "a \r\n  < macro m(x) >\n  ({{ x }}) \n < endmacro >\n {#- {% for #}\n  < for x in messages if x >  \n\n b"
        "  {{- m('%}') }}\n  < raw > {% for %}\n {% endraw %}\n  < else >\n< endfor > \n\n"
    )
    source = source.replace("< raw >", "{% raw -%}").replace("<", start).replace(">", end)
    assert sandbox.clocked(source).count("kvferry_check") == 2
    plain, clocked = (
        render_jinja_template([HELLO], chat_template=text)[0] for text in (source, sandbox.clocked(source))
    )
    assert plain == clocked


@pytest.mark.parametrize(
    "template", [FOREVER, "{% macro m(n) %}{% if n %}{{ m(n - 1) }}{{ m(n - 1) }}{% endif %}{% endmacro %}{{ m(60) }}"]
)
def test_a_runaway_template_is_stopped(render_with, template, monkeypatch):
    monkeypatch.setattr(sandbox, "MAX_RENDER_SECONDS", 0.05)
    with pytest.raises(ApiError, match="still running"):
        render_with(template)


def test_a_template_that_never_ends_is_refused_at_start(smol_folder, monkeypatch):
    monkeypatch.setattr(sandbox, "MAX_RENDER_SECONDS", 0.05)
    with pytest.raises(SetupError, match="does not finish"):
        ModelText(smol_folder, FOREVER)


async def test_a_slow_template_leaves_the_event_loop(render_with, monkeypatch):
    monkeypatch.setattr(sandbox, "MAX_RENDER_SECONDS", 0.3)
    threads = []

    def render():
        threads.append(threading.current_thread())
        return render_with(FOREVER)

    with pytest.raises(ApiError, match="still running"):
        await lanes.Lanes().run(100, render)
    assert [thread is threading.current_thread() for thread in threads] == [True, False]
