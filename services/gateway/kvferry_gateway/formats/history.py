"""A conversation with tools, rewritten for one chat template. What the template cannot show is put in as text."""

from __future__ import annotations

import hashlib
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import msgspec

from kvferry_gateway import json_bounds
from kvferry_gateway.formats import syntax
from kvferry_gateway.formats.fields import Function
from kvferry_gateway.formats.syntax import CallSyntax, ReasoningSyntax, to_json
from kvferry_gateway.formats.template import Message, Template


class _ArgumentReader:
    """Decodes the arguments of one conversation's calls, which together have the limits of one body."""

    def __init__(self) -> None:
        self._values = 0

    def read(self, text: str) -> dict[str, Any]:
        shape = json_bounds.measure(data := text.encode())
        if shape.depth <= json_bounds.MAX_DEPTH:
            self._values += shape.values
            if self._values > json_bounds.MAX_VALUES:
                raise json_bounds.too_many_values("the arguments of all tool calls", "messages")
            with suppress(msgspec.DecodeError):
                return msgspec.json.decode(data, type=dict)
        # The model itself may have written them, and an agent must be able to tell it so and go on.
        return {"invalid_json": text}


@dataclass(frozen=True)
class History:
    template: Template
    calls: CallSyntax
    native: bool  # the template writes calls as `calls` does
    reasoning: ReasoningSyntax | None
    reasoning_field: str | None

    def rewrite(self, messages: list[Message]) -> list[Message]:
        if not any(m["role"] == "tool" or m.get("tool_calls") or m.get("reasoning_content") for m in messages):
            return messages
        asked_at = max((at for at, message in enumerate(messages) if message["role"] == "user"), default=-1)
        names: dict[str, str] = {}
        rewritten = []
        reader = _ArgumentReader()
        for at, original in enumerate(messages):
            # Templates test for a field's presence, and add content to strings.
            message: Message = {"content": ""} | {key: value for key, value in original.items() if value}
            if calls := message.get("tool_calls"):
                names |= {call["id"]: call["function"]["name"] for call in calls}
                message["tool_calls"] = [self._call(call, reader) for call in calls]
            if message["role"] == "tool":
                call_id = message.get("tool_call_id", "")  # clients trim histories, so its call may be gone
                message |= {"name": names.get(call_id, message.get("name", "")), "tool_call_id": self._id(call_id)}
            if thought := message.pop("reasoning_content", None):
                self._pass_back(message, thought, current=at > asked_at)
            rewritten.append(message)
        if not self.native:
            return self._as_text(rewritten)
        if self.template.loses_system and messages[0]["role"] == "system" and 0 < asked_at < len(messages) - 1:
            # Mistral's put it in the last message, and only if that is the user's.
            rewritten[asked_at]["content"] = f"{rewritten[0]['content']}\n\n{rewritten[asked_at]['content']}"
            del rewritten[0]
        return rewritten if self.template.shows_parallel_calls else _one_call_each(rewritten)

    def describe(self, messages: list[Message], tools: list[Function]) -> list[Message]:
        """Tell the model of its tools, where the template would not."""
        listed = "\n".join(to_json(tool.shown()["function"]) for tool in tools)
        example = self.calls.write([("FUNCTION_NAME", {"ARGUMENT_NAME": "VALUE"})])
        text = (
            f"You can call these functions, whose parameters are given as JSON Schema:\n{listed}\n\n"
            f"To call one, write this and end your message there:\n{example}\n\nIf you need none, just answer."
        )
        first = messages[0]
        if first["role"] == "system":
            return [first | {"content": f"{first['content']}\n\n{text}"}, *messages[1:]]
        if self.template.shows_system:
            return [{"role": "system", "content": text}, *messages]
        return [first | {"content": f"{text}\n\n{first['content']}"}, *messages[1:]]

    def _call(self, call: dict[str, Any], reader: _ArgumentReader) -> dict[str, Any]:
        arguments = call["function"].get("arguments") or {}
        if isinstance(arguments, str):
            arguments = reader.read(arguments)
        if self.native and self.template.text_arguments:
            arguments = to_json(arguments)
        function = {"name": call["function"]["name"], "arguments": arguments}
        return {"id": self._id(call["id"]), "type": "function", "function": function}

    def _id(self, call_id: str) -> str:
        if not self.calls.short_ids or (len(call_id) == 9 and call_id.isascii() and call_id.isalnum()):
            return call_id
        return hashlib.sha256(call_id.encode()).hexdigest()[:9]

    def _pass_back(self, message: Message, thought: str, *, current: bool) -> None:
        if self.reasoning_field == "content":
            # A template cannot drop the reasoning of finished turns from content, as it does from a field.
            if current and self.reasoning:
                message["content"] = self.reasoning.opening + thought + self.reasoning.end + message["content"]
            return
        if self.calls is syntax.HARMONY and message["content"] and "tool_calls" in message:
            # Its template has one place for both, and refuses a message that has both.
            thought, message["content"] = f"{thought}\n\n{message['content']}", ""
        message[self.reasoning_field or "reasoning_content"] = thought

    def _as_text(self, messages: list[Message]) -> list[Message]:
        turns: list[list[Message]] = []
        for message in messages:
            if calls := message.pop("tool_calls", None):
                text = self.calls.write([(call["function"]["name"], call["function"]["arguments"]) for call in calls])
                message["content"] = f"{message['content']}\n{text}" if message["content"] else text
            if message["role"] == "tool":
                message = {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}
            # Many templates insist that the user and the assistant take turns.
            if turns and turns[-1][0]["role"] == message["role"] == "user":
                turns[-1].append(message)
            else:
                turns.append([message])
        return [turn[0] | {"content": "\n".join(message["content"] for message in turn)} for turn in turns]


def _one_call_each(messages: list[Message]) -> list[Message]:
    """Parallel calls as a series, in which each call is followed by its result."""
    series: list[list[Message]] = []
    by_id: dict[str, list[Message]] = {}
    for message in messages:
        if message["role"] == "tool" and message["tool_call_id"] in by_id:
            by_id[message["tool_call_id"]].append(message)
        elif "tool_calls" in message:
            for index, call in enumerate(message["tool_calls"]):
                series.append([({"role": "assistant", "content": ""} if index else message) | {"tool_calls": [call]}])
                by_id[call["id"]] = series[-1]
        else:
            series.append([message])
    return [message for step in series for message in step]
