"""Small models for the tests of formats: a tokenizer of single bytes, and templates that only show each syntax."""
# ruff: noqa: RUF001

import functools
import json

import msgspec
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers.utils.chat_template_utils import render_jinja_template

from kvferry_gateway.formats import Dialect, ToolFields

MARKERS = [
    *("<think>", "</think>", "<tool_call>", "</tool_call>", "<|python_tag|>", "<|eom_id|>", "｜DSML｜"),
    *("[THINK]", "[/THINK]", "[TOOL_CALLS]", "[ARGS]", "[CALL_ID]"),
    *(
        "<｜tool▁calls▁begin｜>",
        "<｜tool▁calls▁end｜>",
        "<｜tool▁call▁begin｜>",
        "<｜tool▁call▁end｜>",
        "<｜tool▁sep｜>",
    ),
    *("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|call|>", "<|return|>"),
]
WEATHER = {
    "type": "object",
    "properties": {"city": {"type": "string"}, "days": {"type": "integer"}},
    "required": ["city", "days"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "The forecast.", "parameters": WEATHER}},
    {"type": "function", "function": {"name": "weather_now"}},
]
STRICT_TOOLS = [{"type": "function", "function": tool["function"] | {"strict": True}} for tool in TOOLS]
OSLO = {"city": "Oslo", "days": 2}
CALLS = [("weather", OSLO), ("weather_now", {})]

_OSLO = json.dumps(OSLO)
_BEGIN, _END = "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>", "<｜tool▁call▁end｜><｜tool▁calls▁end｜>"
_NEXT = "<｜tool▁call▁end｜>{}<｜tool▁call▁begin｜>".format
# CALLS, as each family of models writes them.
WRITTEN = {
    "hermes": f'<tool_call>\n{{"name": "weather", "arguments": {_OSLO}}}\n</tool_call>\n'
    '<tool_call>\n{"name": "weather_now", "arguments": {}}\n</tool_call>',
    "llama": f'{{"name": "weather", "parameters": {_OSLO}}}; {{"name": "weather_now", "parameters": {{}}}}',
    "mistral_list": f'[TOOL_CALLS][{{"name": "weather", "arguments": {_OSLO}}}, '
    '{"name": "weather_now", "arguments": {}}]',
    "mistral_args": f"[TOOL_CALLS]weather[ARGS]{_OSLO}[TOOL_CALLS]weather_now[ARGS]{{}}",
    "deepseek_v3": f"{_BEGIN}function<｜tool▁sep｜>weather\n```json\n{_OSLO}\n```"
    + _NEXT("\n")
    + f"function<｜tool▁sep｜>weather_now\n```json\n{{}}\n```{_END}",
    "deepseek_v31": f"{_BEGIN}weather<｜tool▁sep｜>{_OSLO}{_NEXT('')}weather_now<｜tool▁sep｜>{{}}{_END}",
    "deepseek_v32": '<｜DSML｜function_calls>\n<｜DSML｜invoke name="weather">\n'
    '<｜DSML｜parameter name="city" string="true">Oslo</｜DSML｜parameter>\n'
    '<｜DSML｜parameter name="days" string="false">2</｜DSML｜parameter>\n</｜DSML｜invoke>\n'
    '<｜DSML｜invoke name="weather_now">\n\n</｜DSML｜invoke>\n</｜DSML｜function_calls>',
    "harmony": f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{_OSLO}<|call|>"
    "<|start|>assistant<|channel|>commentary to=functions.weather_now <|constrain|>json<|message|>{}",
}
THOUGHT = dict.fromkeys(WRITTEN, "<think>\nHm.\n</think>\n\n") | {
    "mistral_list": "[THINK]Hm.[/THINK]",
    "mistral_args": "[THINK]Hm.[/THINK]",
    "harmony": "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant",
}
FINAL = dict.fromkeys(WRITTEN, "") | {"harmony": "<|channel|>final<|message|>"}

# One call in a template, where N is its name and A its arguments.
SHOWN_CALL = {
    "hermes": '<tool_call>{"name": "@N", "arguments": @A}</tool_call>',
    "llama": '{"name": "@N", "parameters": @A}',
    "mistral_list": '[TOOL_CALLS] [{"name": "@N", "arguments": @A, "id": "{{ c.id }}"}]',
    "mistral_args": "[TOOL_CALLS]@N[CALL_ID]{{ c.id }}[ARGS]@A",
    "deepseek_v3": f"{_BEGIN}function<｜tool▁sep｜>@N\n```json\n@A\n```{_END}",
    "deepseek_v31": f"{_BEGIN}@N<｜tool▁sep｜>{{{{ '' + c.function.arguments }}}}{_END}",
    "deepseek_v32": '<｜DSML｜function_calls><｜DSML｜invoke name="@N">@A',
    "harmony": "to=functions.@N<|message|>@A",
}
PLAIN = "{% for m in messages %}({{ m.role }}){{ m.content }}{% endfor %}(assistant)"


def template(call, *, thought="", calls="m.tool_calls", before="", after="(assistant)"):
    call = call.replace("@N", "{{ c.function.name }}").replace("@A", "{{ c.function.arguments | tojson }}")
    return (
        before + "{% if tools %}(tools){{ tools | tojson }}{% endif %}"
        "{% for m in messages %}({{ m.role }})" + thought + "{{ m.content }}"
        "{% if m.tool_calls %}{% for c in " + calls + " %}" + call + "{% endfor %}{% endif %}"
        "{% if m.tool_call_id %}#{{ m.tool_call_id }}{% endif %}{% endfor %}" + after
    )


def family_template(family):
    if family == "harmony":
        return template(
            SHOWN_CALL[family],
            thought="{% if m.thinking %}<|channel|>analysis<|message|>{{ m.thinking }}<|channel|>final{% endif %}",
            calls="m.tool_calls[:1]",
            before="Effort: {{ reasoning_effort }}",
            after="<|start|>assistant",
        )
    opening, end = ("[THINK]", "[/THINK]") if "mistral" in family else ("<think>", "</think>")
    thought = "{% if m.reasoning_content %}" + opening + "{{ m.reasoning_content }}" + end + "{% endif %}"
    return template(SHOWN_CALL[family], thought=thought)


@functools.cache
def byte_tokenizer(markers=tuple(MARKERS), special=True):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({piece: token for token, piece in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<eos>"])
    tokenizer.add_tokens([AddedToken(marker, special=special, normalized=False) for marker in markers])
    return tokenizer


@functools.cache
def dialect(family, special=True):
    return Dialect({}, family_template(family), byte_tokenizer(special=special))


def turn_of(model, answer_format=None, prompt="(assistant)", **fields):
    turn = model.turn(msgspec.convert(fields, ToolFields), answer_format)
    turn.rendered(prompt)
    return turn


def prompt_of(source, messages, markers=(), **fields):
    messages, options = turn_of(Dialect({}, source, byte_tokenizer(markers)), **fields).template_input(messages)
    return render_jinja_template([messages], chat_template=source, add_generation_prompt=True, **options)[0][0]


def parse(turn, *pieces):
    """Reasoning, content and (name, arguments) of each call, joined as a client would join them."""
    parser, reasoning, content, calls = turn.parser(), [], [], []
    for count, piece in enumerate(pieces, 1):
        parsed = parser.feed(piece, last=count == len(pieces))
        reasoning.append(parsed.reasoning)
        content.append(parsed.content)
        for delta in parsed.calls:
            assert (delta.id is None) == (delta.name is None) == (delta.index < len(calls))
            if delta.name:
                calls.append((delta.name, []))
            calls[delta.index][1].append(delta.arguments)
    return "".join(reasoning), "".join(content), [(name, "".join(parts)) for name, parts in calls]


def loaded(calls):
    return [(name, json.loads(arguments)) for name, arguments in calls]
