"""Guesses an answer's next tokens from its grammar: the text that is forced, and the punctuation of JSON.

A schema lets whitespace stand between any two parts, so that little is strictly forced. The forecast looks past it, and
supposes that the answer keeps to the layout that it has had so far. It has a matcher of its own, and runs on the event
loop, so it gives up on a grammar that is slow. It reads forced text from masks, a byte at a time, because xgrammar's
own search for it has no bound: under some regexes it never returns.
"""

from __future__ import annotations

import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    import xgrammar

_ALLOWANCE_SECONDS = 0.05  # the most that can be saved up
_SECONDS_PER_TOKEN = 0.002
_FOLLOWED_AT_ONCE = 64  # tokens
_AHEAD_BYTES = 48
_KEPT_BYTES = 1024
_MARKS = [bytes([mark]) for mark in b':,"{[}]0tn']  # likeliest first; the last three start numbers and words
_INDENT = re.compile(rb"\n([ \t]+)\S")
_TIGHT = re.compile(rb'":\S')


class Speller:
    """Splits text into tokens as the model's training did, which is how the model is likely to write it."""

    def __init__(self, tokenizer: Path, pieces: list[bytes]) -> None:
        from tokenizers import Tokenizer

        self.pieces = pieces
        self._tokenizer = Tokenizer.from_file(str(tokenizer))
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        single = {piece[0]: token for token, piece in enumerate(pieces) if len(piece) == 1 and piece != b"\xff"}
        tokens = np.array(list(single.values()), np.int64)
        self._bytes = np.array(list(single), np.uint8)
        self._words, self._bits = tokens // 32, (1 << tokens % 32).astype(np.int32)
        self.spell = lru_cache(4096)(self._spell)

    def allowed_bytes(self, mask: np.ndarray) -> bytes:
        """Those whose own token a mask allows."""
        return bytes(self._bytes[mask[self._words] & self._bits != 0])

    def _spell(self, text: bytes) -> list[int]:
        whole = text.decode(errors="ignore")
        for lead in ("", "\n"):  # some tokenizers put a space before a text
            tokens = self._tokenizer.encode(lead + whole, add_special_tokens=False).ids
            pieces = [self.pieces[token] if token < len(self.pieces) else b"\xff" for token in tokens]
            for first in range(min(len(tokens), 3)):
                if b"".join(pieces[first:]) == whole.encode():
                    return list(tokens[first:])
        return []


def likely_blank(text: bytes, mark: bytes) -> bytes:
    """The whitespace that a writer of the JSON `text` would add before `mark`."""
    written = text.rstrip()
    last, line = written[-1:], written.rpartition(b"\n")[2]
    indent = line[: len(line) - len(line.lstrip())]
    unit = found[1] if (found := _INDENT.search(text)) else b"  "
    opened = line.count(b"[") + line.count(b"{") > line.count(b"]") + line.count(b"}")
    if mark in b":," or not last:
        blank = b""
    elif last == b":" or (last == b"," and (opened or b"\n" not in written)):
        blank = b"" if _TIGHT.search(written) else b" "
    elif last == b",":
        blank = b"\n" + indent
    elif last in b"{[":
        blank = b"\n" + indent + unit if b"\n" in text or written == last else b""
    else:
        blank = b"" if opened or b"\n" not in written else b"\n" + indent.removesuffix(unit)
    begun = text[len(written) :]
    return blank[len(begun) :] if blank.startswith(begun) else b""


class Forecast:
    def __init__(self, matcher: xgrammar.GrammarMatcher, speller: Speller, prompt_length: int) -> None:
        self._matcher, self._speller = matcher, speller
        self._stop_tokens = set(matcher.stop_token_ids)
        self._mask = np.empty(-(-len(speller.pieces) // 32), np.int32)
        self._followed = prompt_length
        self._text = b""  # the end of the answer, and of what is supposed
        self._supposed = 0
        self._seconds_left = _ALLOWANCE_SECONDS
        self._deadline = 0.0  # of an exploration, which may need hundreds of masks

    def follow(self, tokens: list[int]) -> bool:
        """Catch up with the request's tokens. False if it has not yet, or has given up."""
        for token in tokens[self._followed : self._followed + _FOLLOWED_AT_ONCE]:
            if self._seconds_left < 0:
                break
            self._followed += 1
            self._seconds_left = min(self._seconds_left + _SECONDS_PER_TOKEN, _ALLOWANCE_SECONDS)
            began = time.thread_time()
            taken = self._take(token)
            self._seconds_left = self._seconds_left - (time.thread_time() - began) if taken else -1
        self._text = self._text[-_KEPT_BYTES:]
        return self._seconds_left >= 0 and self._followed == len(tokens)

    @contextmanager
    def exploring(self) -> Iterator[None]:
        """What is supposed inside is taken back at the end."""
        text, began = self._text, time.thread_time()
        self._deadline = began + self._seconds_left
        yield
        self._matcher.rollback(self._supposed)
        self._text, self._supposed = text, 0
        self._seconds_left -= time.thread_time() - began

    def suppose(self, tokens: list[int]) -> int:
        """Go on as if these came next. Returns how many of them the grammar allows."""
        allowed = next((index for index, token in enumerate(tokens) if not self._take(token)), len(tokens))
        self._supposed += allowed
        return allowed

    def ahead(self) -> list[tuple[int, bool]]:
        """The tokens that the grammar leads to, each with whether it had no other choice but of whitespace."""
        text, doubts, parts = b"", set(), 0
        while len(text) < _AHEAD_BYTES and time.thread_time() < self._deadline:
            part, sure = self._next_part(self._text + text)
            if not part or not self._matcher.accept_string(part):
                break
            if not sure:
                doubts.add(len(text))
            text, parts = text + part, parts + 1
        self._matcher.rollback(parts)
        spelled, start = [], 0
        for token in self._speller.spell(text) if text else ():
            end = start + len(self._speller.pieces[token])
            spelled.append((token, doubts.isdisjoint(range(start, end))))
            start = end
        return spelled

    def _next_part(self, text: bytes) -> tuple[bytes, bool]:
        if self._matcher.accept_string(b"~"):  # free text, whose mask is the slowest
            self._matcher.rollback(1)
            return b"", False
        self._matcher.fill_next_token_bitmask(self._mask)
        allowed = self._speller.allowed_bytes(self._mask)
        if len(allowed) == 1:
            return allowed, True
        marks = [mark for mark in _MARKS if mark in allowed] if b"\n" in allowed else []  # between two parts of JSON
        if not marks or (text[-1:].isdigit() and b"0" in marks):
            return b"", False
        if marks[0].isalnum():  # the space before a number is a token of its own, and that before a word is not
            return likely_blank(text, b"0") if marks[0] == b"0" else b"", False
        return likely_blank(text, marks[0]) + marks[0], len(marks) == 1

    def _take(self, token: int) -> bool:
        """A stop token is refused, since nothing follows it."""
        if token in self._stop_tokens or not self._speller.pieces[token] or not self._matcher.accept_token(token):
            return False
        self._text += self._speller.pieces[token]
        return True
