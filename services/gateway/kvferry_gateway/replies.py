"""The JSON of answers, whole and as server-sent events, in OpenAI's shapes with vLLM's token id fields."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from typing import Any, ClassVar, NamedTuple

from msgspec.json import encode

from kvferry_gateway.detokenizer import Piece
from kvferry_gateway.requests import Body

DONE = b"data: [DONE]\n\n"
_SLOT = "\0"  # no request id or model name holds it


class Usage(NamedTuple):
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int

    def json(self) -> dict[str, Any]:
        return {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.completion_tokens,
            "total_tokens": self.prompt_tokens + self.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self.cached_tokens},
        }


def event(data: bytes) -> bytes:
    return b"data: %b\n\n" % data


class Reply(ABC):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]
    continues_prompt: ClassVar[bool]

    def __init__(self, request_id: str, model: str, body: Body, prompt: list[int]) -> None:
        self._head = {"id": f"{self.id_prefix}-{request_id}", "created": int(time.time()), "model": model}
        self._prompt = prompt
        self._token_ids = body.return_token_ids
        self._include_usage = body.stream_options.include_usage
        self._first = True
        # Nearly every event differs from the last only in its text, so the rest is encoded once.
        self._before, _, self._after = self._chunk(Piece(_SLOT, [], None), first=False).rpartition(encode(_SLOT))

    def whole(self, answer: Piece, usage: Usage) -> bytes:
        document = self._document(self.whole_object, answer, self._message(answer.text), with_prompt=True)
        return encode(document | {"usage": usage.json()})

    def chunk(self, piece: Piece) -> bytes:
        """The event for one piece, or nothing if it has nothing to tell."""
        if self._first or self._token_ids or piece.finish_reason:
            first, self._first = self._first, False
            return self._chunk(piece, first)
        return self._before + encode(piece.text) + self._after if piece.text else b""

    def ending(self, usage: Usage) -> bytes:
        if not self._include_usage:
            return DONE
        return event(encode(self._head | {"object": self.chunk_object, "choices": [], "usage": usage.json()})) + DONE

    def _chunk(self, piece: Piece, first: bool) -> bytes:
        document = self._document(self.chunk_object, piece, self._delta(piece.text, first), with_prompt=first)
        return event(encode(document | {"usage": None} if self._include_usage else document))

    def _document(self, kind: str, piece: Piece, content: dict[str, Any], with_prompt: bool) -> dict[str, Any]:
        choice = {"index": 0, **content, "logprobs": None, "finish_reason": piece.finish_reason}
        document = self._head | {"object": kind, "choices": [choice]}
        if self._token_ids:
            choice["token_ids"] = piece.tokens
            if with_prompt:
                (choice if self.continues_prompt else document)["prompt_token_ids"] = self._prompt
        return document

    @abstractmethod
    def _message(self, text: str) -> dict[str, Any]: ...

    @abstractmethod
    def _delta(self, text: str, first: bool) -> dict[str, Any]: ...


class CompletionReply(Reply):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"
    continues_prompt = True

    def _message(self, text: str) -> dict[str, Any]:
        return {"text": text}

    def _delta(self, text: str, first: bool) -> dict[str, Any]:
        return {"text": text}


class ChatReply(Reply):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    continues_prompt = False

    def _message(self, text: str) -> dict[str, Any]:
        return {"message": {"role": "assistant", "content": text, "refusal": None}}

    def _delta(self, text: str, first: bool) -> dict[str, Any]:
        return {"delta": {"role": "assistant", "content": text} if first else {"content": text}}
