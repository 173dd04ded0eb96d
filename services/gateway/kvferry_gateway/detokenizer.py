"""Tokens to text, a piece at a time. The pieces join to the same text however the tokens are grouped.

Text is held back while it could be the start of a character or of a stop string.
"""

from __future__ import annotations

from collections.abc import Sequence

import msgspec
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from kvferry_protocol.messages import FinishReason

_CONTEXT_TOKENS = 4
_MOST_HELD_TOKENS = 64
_BROKEN_CHARACTER = "\ufffd"


class Piece(msgspec.Struct, gc=False):
    text: str
    tokens: list[int]
    finish_reason: FinishReason | None


class Detokenizer:
    def __init__(
        self,
        tokenizer: Tokenizer,
        context: list[int],
        stops: Sequence[str],
        *,
        hidden: frozenset[int] = frozenset(),
        min_tokens: int = 0,
        include_stop: bool = False,
    ) -> None:
        """`context` is the text that the answer continues: some tokenizers drop the space that starts a text.

        `hidden` tokens have no text. A stop string counts only if it ends after the first `min_tokens` tokens.
        """
        context = [token for token in context[-_CONTEXT_TOKENS:] if token not in hidden]
        if tokenizer.decode(context, skip_special_tokens=False).endswith(_BROKEN_CHARACTER):
            context = []  # the stream would repeat it once the character is whole
        self.characters = 0  # decoded so far, released or not
        self._tokenizer = tokenizer
        self._stream = DecodeStream(context, skip_special_tokens=False)
        self._stops = stops
        self._hidden = hidden
        self._include_stop = include_stop
        self._tokens_short = min_tokens
        self._held_tokens: list[int] = []
        self._repeated = 0  # characters of the held tokens that were already given
        self._held_text = ""

    def feed(self, tokens: list[int], finish_reason: FinishReason | None) -> Piece:
        """The text of `tokens`. At a stop string the answer is finished, and later tokens are dropped."""
        text = ""
        # The token that stops a request is counted, but is no part of the text.
        shown = tokens[:-1] if finish_reason == "stop" and not self._include_stop else tokens
        for count, token in enumerate(shown, 1):
            self._tokens_short -= 1
            if not self._stops:
                text += self._decode(token)
                continue
            released, stopped = self._release(self._decode(token))
            text += released
            if stopped:
                return Piece(text, tokens[:count], "stop")
        if finish_reason:
            released, stopped = self._release(self._decode_held())
            return Piece(text + released + self._held_text, tokens, "stop" if stopped else finish_reason)
        return Piece(text, tokens, None)

    def _decode(self, token: int) -> str:
        if token in self._hidden:
            return ""
        self._held_tokens.append(token)
        try:
            text = self._stream.step(self._tokenizer, token)
            if text and self._repeated:
                text = text[self._repeated :]
        except Exception:  # tokenizers raises nothing narrower when a stray byte changes text that it already gave
            self._stream = DecodeStream([token], skip_special_tokens=False)
            text = self._decode_held()
        if text is not None:
            self._held_tokens.clear()
            self._repeated = 0
        elif len(self._held_tokens) < _MOST_HELD_TOKENS:
            return ""
        else:
            text = self._restart()
        self.characters += len(text)
        return text

    def _restart(self) -> str:
        """Give all of the held text but its last character, or a run of stray bytes would take quadratic time."""
        text = self._decode_held()
        self._held_tokens, self._repeated = self._held_tokens[-_CONTEXT_TOKENS:], 0
        self._stream = DecodeStream(self._held_tokens, skip_special_tokens=False)
        if not (rest := self._decode_held()).endswith(_BROKEN_CHARACTER):
            return text
        self._repeated = len(rest) - 1
        return text[:-1]

    def _decode_held(self) -> str:
        return self._tokenizer.decode(self._held_tokens, skip_special_tokens=False)[self._repeated :]

    def _release(self, text: str) -> tuple[str, bool]:
        """The text that is now certain to come before any stop string, and whether one follows it."""
        held, text = len(self._held_text), self._held_text + text
        # One that lies wholly in the held text came too early.
        starts = ((text.find(stop, max(held - len(stop) + 1, 0)), len(stop)) for stop in self._stops)
        if self._tokens_short < 0 and (found := [match for match in starts if match[0] >= 0]):
            start, length = min(found)
            self._held_text = ""
            return text[: start + length if self._include_stop else start], True
        end = next(
            (start for start in range(len(text)) if any(stop.startswith(text[start:]) for stop in self._stops)),
            len(text),
        )
        self._held_text = text[end:]
        return text[:end], False
