"""The input items of a response, and the chat messages that they stand for.

An assistant's turn comes as several items (reasoning, a message, calls), which become one message: the one that chat
would have answered with. So a conversation has the same prompt, and the same cached pages, on both endpoints.
"""

from __future__ import annotations

from typing import Any, Literal

import msgspec

from kvferry_gateway.errors import ApiError
from kvferry_gateway.unsupported import unsupported

Json = dict[str, Any]
_TEXT_PARTS = ("input_text", "output_text", "text", "reasoning_text", "summary_text")
_GATHERED = ("content", "reasoning_content")  # the fields of a message that several items can add to


class Part(msgspec.Struct):
    type: str
    text: str | None = None
    refusal: str | None = None

    def string(self) -> str:
        if self.type not in (*_TEXT_PARTS, "refusal"):
            raise unsupported(f"content parts of type {self.type[:40]!r} are not supported; only text is", "input")
        field = "refusal" if self.type == "refusal" else "text"
        if (text := getattr(self, field)) is None:
            raise ApiError(f"a content part of type {self.type} needs the field {field}", param="input")
        return text


class Item(msgspec.Struct):
    """A message, function_call, function_call_output or reasoning item. A message may leave its type out."""

    type: str | None = None
    id: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | list[Part] | None = None
    call_id: str | None = None
    name: str | None = None
    # Other types of item have other shapes in these two, and are better refused for their type than for that.
    arguments: Any = None
    output: Any = None
    summary: list[Part] | None = None

    def need(self, field: str, shape: Any = Any) -> Any:
        if (value := getattr(self, field)) is None:
            raise ApiError(f"an input item of type {self.type or 'message'} needs the field {field}", param="input")
        try:
            return msgspec.convert(value, shape)
        except msgspec.ValidationError as error:
            raise ApiError(f"the {field} of an input item of type {self.type}: {error}", param="input") from error


def chat_messages(items: list[Item]) -> list[Json]:
    messages: list[Json] = []
    call_ids = set()
    for item in items:
        match item.type or ("item_reference" if item.id and not item.role else "message"):
            case "message" if item.need("role") == "assistant":
                _add(_latest(messages, "assistant"), "content", item.need("content"))
            case "message" if item.role != "user" and (not messages or messages[-1]["role"] == "system"):
                # Agents open with several, and many templates drop or refuse all but the first.
                _add(_latest(messages, "system"), "content", item.need("content"))
            case "message":
                messages.append({"role": item.role, "content": _text(item.need("content"))})
            case "reasoning":
                # One that has only `encrypted_content` is another provider's, and says nothing to this model.
                if reasoning := item.content or item.summary:
                    _add(_latest(messages, "assistant"), "reasoning_content", reasoning)
            case "function_call":
                function = {"name": item.need("name"), "arguments": item.need("arguments", str)}
                call = {"id": item.need("call_id"), "type": "function", "function": function}
                _latest(messages, "assistant").setdefault("tool_calls", []).append(call)
                call_ids.add(item.call_id)
            case "function_call_output":
                if (call_id := item.need("call_id")) not in call_ids:
                    message = f"no earlier function_call in input has the call_id {call_id[:128]!r}; send the call too"
                    raise ApiError(message, param="input")
                result = _text(item.need("output", str | list[Part]))
                messages.append({"role": "tool", "tool_call_id": call_id, "content": result})
            case "item_reference":
                raise unsupported("item_reference is not supported, as nothing is stored; send the item", "input")
            case kind:
                raise unsupported(f"input items of type {kind[:40]!r} are not supported", "input")
    if not messages:
        raise ApiError("input holds no message", param="input")
    return [
        message | {field: "\n\n".join(message[field]) for field in _GATHERED if isinstance(message.get(field), list)}
        for message in messages
    ]


def _latest(messages: list[Json], role: str) -> Json:
    """The last message, or a new one if that has another role."""
    if not messages or messages[-1]["role"] != role:
        messages.append({"role": role})
    return messages[-1]


def _add(message: Json, field: str, content: str | list[Part]) -> None:
    texts = message.setdefault(field, [])
    if text := _text(content):
        texts.append(text)


def _text(content: str | list[Part]) -> str:
    return content if isinstance(content, str) else "\n".join(part.string() for part in content)
