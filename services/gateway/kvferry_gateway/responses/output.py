"""The output items of a response, grown from a choice's deltas, and the events that tell of each change.

A whole answer is built the same way, from one delta. An item is done before the next is added, except that a message
with logprobs stays open to the end: like a chat's, it has those of every token.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from msgspec import Raw

from kvferry_gateway.deltas import Delta
from kvferry_gateway.formats import CallDelta
from kvferry_gateway.responses.items import Json

Tell = Callable[[str, Json], None]  # takes an event's type and fields, which may change once it returns


class _Item:
    """Events and items are named after `kind` and `stream`."""

    kind: str
    prefix: str
    stream: str

    def __init__(self, tell: Tell, response_id: str, index: int) -> None:
        self.status = "in_progress"
        self._tell = tell
        self._id = f"{self.prefix}_{response_id}_{index}"
        self._index = index
        self._place: Json = {"item_id": self._id, "output_index": index}
        self._pieces: list[str] = []

    def open(self) -> None:
        self._tell("response.output_item.added", {"output_index": self._index, "item": self.json()})

    def grow(self, text: str, **fields: Any) -> None:
        self._pieces.append(text)
        self._tell(f"response.{self.stream}.delta", {**self._place, "delta": text, **fields})

    def close(self, status: str) -> None:
        self.status = status
        self._tell("response.output_item.done", {"output_index": self._index, "item": self.json()})

    def json(self) -> Json:
        return {"id": self._id, "type": self.kind, "status": self.status}


class _Call(_Item):
    kind, prefix, stream = "function_call", "fc", "function_call_arguments"

    def __init__(self, tell: Tell, response_id: str, index: int, first: CallDelta) -> None:
        super().__init__(tell, response_id, index)
        self._first = first

    def close(self, status: str) -> None:
        call = {"name": self._first.name, "arguments": "".join(self._pieces)}
        self._tell(f"response.{self.stream}.done", self._place | call)
        super().close(status)

    def json(self) -> Json:
        return super().json() | {
            "call_id": self._first.id,
            "name": self._first.name,
            "arguments": "".join(self._pieces),
        }


class _Text(_Item):
    """An item whose content is one part."""

    _begun = False

    def open(self) -> None:
        super().open()
        self._begun = True
        self._place["content_index"] = 0
        self._tell("response.content_part.added", self._place | {"part": self._part()})

    def close(self, status: str) -> None:
        part = self._part()
        self._tell(
            f"response.{self.stream}.done", self._place | {n: part[n] for n in ("text", "logprobs") if n in part}
        )
        self._tell("response.content_part.done", self._place | {"part": part})
        super().close(status)

    def json(self) -> Json:
        return super().json() | {"content": [self._part()] if self._begun else []}

    def _part(self) -> Json:
        return {"type": self.stream, "text": "".join(self._pieces)}


class _Reasoning(_Text):
    kind, prefix, stream = "reasoning", "rs", "reasoning_text"

    def json(self) -> Json:
        return super().json() | {"summary": []}


class _Message(_Text):
    kind, prefix, stream = "message", "msg", "output_text"

    def __init__(self, tell: Tell, response_id: str, index: int) -> None:
        super().__init__(tell, response_id, index)
        self.logprobs: list[Raw] = []

    def json(self) -> Json:
        return super().json() | {"role": "assistant"}

    def _part(self) -> Json:
        return super()._part() | {"annotations": [], "logprobs": self.logprobs}


class Output:
    def __init__(self, tell: Tell, response_id: str, *, scored: bool) -> None:
        self._tell, self._id, self._scored = tell, response_id, scored
        self._items: list[_Item] = []
        self._open: dict[type[_Item], Any] = {}
        self._calls: dict[int, _Call] = {}
        self._logprobs: list[Raw] = []  # of tokens that have given no text so far

    def take(self, delta: Delta, logprobs: Sequence[Raw]) -> None:
        self._logprobs += logprobs
        calls = delta.calls
        if calls and calls[0].name is None:  # the rest of a call comes before anything that would end it
            self._grow_call(calls[0])
            calls = calls[1:]
        if delta.reasoning:
            (self._open.get(_Reasoning) or self._add(_Reasoning)).grow(delta.reasoning)
        # An answer that ends well always has something for the client to act on, if only an empty message.
        if delta.text or (delta.finish_reason == "stop" and not any(type(i) is _Message for i in self._items)):
            self._say(delta.text)
        for call in calls:
            self._grow_call(call)
        if delta.finish_reason:
            if self._logprobs and _Message in self._open:
                self._say("")
            for kind in list(self._open):
                cut_short = delta.finish_reason == "length" and self._open[kind] is self._items[-1]
                self._open.pop(kind).close("incomplete" if cut_short else "completed")

    def json(self) -> list[Json]:
        """An item that is still open, as after a failure, is incomplete."""
        return [
            item.json() | ({"status": "incomplete"} if item.status == "in_progress" else {}) for item in self._items
        ]

    def _say(self, text: str) -> None:
        message = self._open.get(_Message) or self._add(_Message)
        logprobs, self._logprobs = self._logprobs, []
        message.logprobs += logprobs
        if text or logprobs:
            message.grow(text, logprobs=logprobs)

    def _grow_call(self, call: CallDelta) -> None:
        if call.index not in self._calls:
            self._calls[call.index] = self._add(_Call, call)
        if call.arguments:
            self._calls[call.index].grow(call.arguments)

    def _add(self, kind: type[_Item], *arguments: Any) -> Any:
        for earlier in list(self._open):
            if not (earlier is _Message and self._scored):
                self._open.pop(earlier).close("completed")
        self._open[kind] = item = kind(self._tell, self._id, len(self._items), *arguments)
        self._items.append(item)
        item.open()
        return item
