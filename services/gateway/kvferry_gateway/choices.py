"""One choice's tokens to deltas: text, stop strings, reasoning, tool calls and logprobs. It does no I/O.

Plain text is decoded a group of tokens at a time. Anything more is done token by token, so that offsets and counts do
not depend on how the tokens arrived.
"""

from __future__ import annotations

from itertools import starmap

from kvferry_gateway.deltas import Delta, join
from kvferry_gateway.detokenizer import Detokenizer, Piece
from kvferry_gateway.logprobs import Logprob, Spellings
from kvferry_gateway.model_text import ModelText
from kvferry_gateway.requests import Body, Prompt
from kvferry_protocol.messages import FinishReason, Score


def _place(
    detokenizer: Detokenizer, spellings: Spellings, tokens: list[int], finish_reason: FinishReason | None
) -> tuple[Piece, int]:
    """Feed at most one token, and find where its text starts. What it releases may begin with earlier tokens' bytes."""
    start = detokenizer.characters
    piece = detokenizer.feed(tokens, finish_reason)
    own = spellings[tokens[0]].decode(errors="replace") if tokens else ""
    return piece, max(start, detokenizer.characters - len(own))


class Echo:
    """A prompt as it is repeated before each of its choices."""

    def __init__(self, text: ModelText, body: Body, prompt: Prompt) -> None:
        self.logprobs: list[Logprob] = []
        self._tokens = prompt.tokens
        hidden = text.special_ids if body.skip_special_tokens and prompt.text is None else frozenset()
        detokenizer = Detokenizer(text.tokenizer, [], [], hidden=hidden)
        placed = [_place(detokenizer, text.spellings, [token], None) for token in prompt.tokens]
        decoded = "".join([piece.text for piece, _ in placed]) + detokenizer.feed([], "length").text
        self.text = decoded if prompt.text is None else prompt.text
        added = max(decoded.find(self.text), 0)  # what the tokenizer put before the text, such as BOS
        self._offsets = [min(max(offset - added, 0), len(self.text)) for _, offset in placed]

    def score(self, scores: list[Score]) -> None:
        self.logprobs = list(starmap(Logprob, zip(self._tokens, [None, *scores], self._offsets, strict=True)))


class Choice:
    def __init__(self, index: int, text: ModelText, body: Body, prompt: Prompt, echo: Echo | None) -> None:
        self.tokens = self.reasoning_tokens = 0
        self.index = index
        self._spellings = text.spellings
        self._parser = prompt.turn.parser() if prompt.turn else None
        hidden = text.special_ids if body.skip_special_tokens else frozenset()
        self._detokenizer = Detokenizer(
            text.tokenizer,
            prompt.tokens if body.continues_prompt else [],
            body.stops,
            hidden=hidden - prompt.turn.kept_tokens if prompt.turn and self._parser else hidden,
            min_tokens=body.min_tokens,
            include_stop=body.include_stop_str_in_output,
        )
        self._echo = echo  # until it has been sent
        self._echo_only = body.asked_tokens == 0
        self._start = len(echo.text) if echo else 0
        self._plain = not (self._parser or echo or body.alternatives is not None)
        self._called = False

    def take(self, tokens: list[int], scores: list[Score], finish_reason: FinishReason | None) -> Delta:
        if self._plain:
            piece = self._detokenizer.feed(tokens, finish_reason)
            self.tokens += len(piece.tokens)
            return Delta(self.index, piece.text, piece.tokens, piece.finish_reason)
        parts = []
        if echo := self._echo:
            self._echo = None
            parts.append(Delta(self.index, echo.text, [], logprobs=echo.logprobs))
            if self._echo_only:
                tokens, finish_reason = [], "length"
        for place in range(len(tokens) or 1):
            one = slice(place, place + 1)
            parts.append(self._take_one(tokens[one], scores[one], None if one.stop < len(tokens) else finish_reason))
            if parts[-1].finish_reason:
                break
        return parts[0] if len(parts) == 1 else join(parts)[0]

    def _take_one(self, tokens: list[int], scores: list[Score], finish_reason: FinishReason | None) -> Delta:
        piece, offset = _place(self._detokenizer, self._spellings, tokens, finish_reason)
        delta = Delta(self.index, piece.text, tokens, piece.finish_reason)
        self.tokens += len(tokens)
        if tokens and scores:
            delta.logprobs = [Logprob(tokens[0], scores[0], self._start + offset)]
        if self._parser:
            delta.text, delta.reasoning, delta.calls = self._parser.feed(delta.text, last=bool(delta.finish_reason))
            if delta.reasoning:
                self.reasoning_tokens = self.tokens
            self._called = self._called or bool(delta.calls)
            if self._called and delta.finish_reason == "stop":
                delta.finish_reason = "tool_calls"
        return delta
