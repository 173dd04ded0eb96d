"""The JSON of answers, whole and as server-sent events, in OpenAI's shapes with vLLM's token id fields."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from typing import Any, ClassVar

from msgspec.json import encode

from kvferry_gateway.answers import Answer, Delta
from kvferry_gateway.capture_json import capture_field
from kvferry_gateway.errors import ApiError
from kvferry_gateway.formats import CallDelta
from kvferry_gateway.logprobs import chat_logprobs, completion_logprobs
from kvferry_gateway.requests import ChatBody

DONE = b"data: [DONE]\n\n"
_SLOT = "\0"  # no request id or model name holds it


def event(data: bytes) -> bytes:
    return b"data: %b\n\n" % data


class Reply(ABC):
    """What an endpoint says. It is made before `answer` starts; `request` is what the endpoint's body type read."""

    def __init__(self, answer: Answer, request: Any) -> None:
        self.answer = answer
        self.request = request

    @abstractmethod
    def whole(self, choices: list[Delta]) -> bytes: ...

    def opening(self) -> bytes:
        """The events that start a stream, once `answer` has started."""
        return b""

    @abstractmethod
    def events(self, delta: Delta) -> bytes:
        """Empty if the delta has nothing to tell."""

    @abstractmethod
    def ending(self) -> bytes: ...

    @abstractmethod
    def failure(self, error: ApiError) -> bytes:
        """The end of a stream that failed, even before its `opening` if it had to wait long."""


class _ChoicesReply(Reply):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]
    prompt_in_choice: ClassVar[bool]

    def __init__(self, answer: Answer, request: Any) -> None:
        super().__init__(answer, request)
        body, service = answer.body, answer.service
        self._head = {
            "id": f"{self.id_prefix}-{answer.request_id}",
            "created": int(time.time()),
            "model": service.model,
        }
        self._spellings = service.text.spellings
        self._token_ids = body.return_token_ids
        self._scored = body.alternatives is not None
        self._include_usage = body.stream_options.include_usage
        self._running_usage = self._include_usage and body.stream_options.continuous_usage_stats
        self._plain = not (self._token_ids or self._scored or self._running_usage or answer.captures)
        # Nearly every event differs from its choice's last only in its text, so the rest is encoded once.
        self._frames: dict[int, tuple[bytes, bytes]] = {}

    def whole(self, choices: list[Delta]) -> bytes:
        contents = [self._choice(choice, self._message(choice), first=True) for choice in choices]
        return encode(self._document(self.whole_object, contents, first=True) | {"usage": self.answer.usage.json()})

    def events(self, delta: Delta) -> bytes:
        frame = self._frames.get(delta.index)
        if frame is None:
            before, _, after = self._chunk(Delta(delta.index, _SLOT, []), first=False).rpartition(encode(_SLOT))
            self._frames[delta.index] = before, after
        elif self._plain and not (delta.finish_reason or delta.reasoning or delta.calls):
            return frame[0] + encode(delta.text) + frame[1] if delta.text else b""
        return self._chunk(delta, first=frame is None)

    def ending(self) -> bytes:
        if not self._include_usage:
            return DONE
        document = self._document(self.chunk_object, [], first=False)
        return event(encode(document | {"usage": self.answer.usage.json()})) + DONE

    def failure(self, error: ApiError) -> bytes:
        return event(error.body()) + DONE

    def _chunk(self, delta: Delta, first: bool) -> bytes:
        document = self._document(self.chunk_object, [self._choice(delta, self._delta(delta, first), first)], first)
        if self._include_usage:
            document["usage"] = self.answer.usage.json() if self._running_usage else None
        return event(encode(document))

    def _document(self, kind: str, choices: list[dict[str, Any]], first: bool) -> dict[str, Any]:
        document = self._head | {"object": kind, "choices": choices}
        if self._token_ids and first and not self.prompt_in_choice:
            document["prompt_token_ids"] = self.answer.prompts[0]
        return document

    def _choice(self, delta: Delta, content: dict[str, Any], first: bool) -> dict[str, Any]:
        logprobs = self._logprobs(delta) if self._scored else None
        choice = {"index": delta.index, "logprobs": logprobs, "finish_reason": delta.finish_reason} | content
        if self._token_ids:
            choice["token_ids"] = delta.tokens
            if first and self.prompt_in_choice:
                choice["prompt_token_ids"] = self.answer.prompts[delta.index // self.answer.body.n]
        for capture in delta.captures:
            choice[capture.kind] = capture_field(capture, gap=not self.answer.body.stream)
        return choice

    @abstractmethod
    def _message(self, choice: Delta) -> dict[str, Any]: ...

    @abstractmethod
    def _delta(self, delta: Delta, first: bool) -> dict[str, Any]: ...

    @abstractmethod
    def _logprobs(self, delta: Delta) -> dict[str, Any]: ...


class CompletionReply(_ChoicesReply):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"
    prompt_in_choice = True

    def _message(self, choice: Delta) -> dict[str, Any]:
        return {"text": choice.text}

    def _delta(self, delta: Delta, first: bool) -> dict[str, Any]:
        return {"text": delta.text}

    def _logprobs(self, delta: Delta) -> dict[str, Any]:
        return completion_logprobs(delta.logprobs, self._spellings)


class ChatReply(_ChoicesReply):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    prompt_in_choice = False
    request: ChatBody

    def _message(self, choice: Delta) -> dict[str, Any]:
        content = choice.text or (None if choice.calls else "")
        message = {"role": "assistant", "content": content, "refusal": None}
        return self._with_extras("message", message, choice)

    def _delta(self, delta: Delta, first: bool) -> dict[str, Any]:
        message = {"role": "assistant"} if first else {}
        if delta.text or not (delta.reasoning or delta.calls):
            message["content"] = delta.text
        return self._with_extras("delta", message, delta)

    def _logprobs(self, delta: Delta) -> dict[str, Any]:
        return {"content": chat_logprobs(delta.logprobs, self._spellings), "refusal": None}

    def _with_extras(self, name: str, message: dict[str, Any], delta: Delta) -> dict[str, Any]:
        content: dict[str, Any] = {name: message}
        if delta.reasoning:  # clients are split between the two names
            message["reasoning_content"] = message["reasoning"] = delta.reasoning
        fields = self.request.tool_fields
        if fields.functions and not fields.tools:  # the older API, which has room for one call
            if delta.calls and delta.calls[0].index == 0:
                message["function_call"] = _call(delta.calls[0])["function"]
            if delta.finish_reason == "tool_calls":
                content["finish_reason"] = "function_call"
        elif delta.calls:
            message["tool_calls"] = [
                _call(call) | ({"index": call.index} if name == "delta" else {}) for call in delta.calls
            ]
        return content


def _call(call: CallDelta) -> dict[str, Any]:
    if call.name is None:
        return {"function": {"arguments": call.arguments}}
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
