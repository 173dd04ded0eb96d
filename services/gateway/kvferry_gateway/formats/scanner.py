"""Reading text that arrives in pieces, with generators that pause whenever the answer depends on text yet to come.

That is why the way the text is cut changes nothing. Nothing is read twice, and at most a marker's length is held.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Generator
from functools import cache
from typing import TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]
Sink = Callable[[str], object]

SPACE = " \t\r\n"
_SPACES = re.compile(f"[{SPACE}]*")


@cache
def _patterns(markers: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str]]:
    """What finds the longest marker, and what also finds (as group 1) the start of one at the end of the text."""
    whole = "|".join(map(re.escape, sorted(markers, key=len, reverse=True))) or "(?!)"
    starts = "|".join({re.escape(marker[:end]) for marker in markers for end in range(1, len(marker))}) or "(?!)"
    first = "|".join({re.escape(marker[0]) for marker in markers})
    return re.compile(whole), re.compile(rf"(?={first})(?:({starts})\Z|{whole})")


class Scanner:
    def __init__(self) -> None:
        self._text = ""
        self._at = 0
        self._ended = False
        self.record: list[str] | None = None  # while this is a list, all that is read is added to it

    def add(self, text: str, *, last: bool) -> None:
        self._text, self._at, self._ended = self._text[self._at :] + text, 0, last

    def until(self, markers: tuple[str, ...], sink: Sink) -> Reading[str]:
        """Give `sink` the text before the first marker, and return that marker unread; "" if the text ends first."""
        whole, or_start = _patterns(markers)
        while True:
            match = (whole if self._ended else or_start).search(self._text, self._at)
            if text := self.take((match.start() if match else len(self._text)) - self._at):
                sink(text)
            if match and not match.lastindex:
                return match[0]
            if self._ended:
                return ""
            yield

    def past(self, markers: tuple[str, ...], sink: Sink) -> Reading[str]:
        """`until`, and read the marker too."""
        return self.take(len((yield from self.until(markers, sink))))

    def peek(self, *markers: str) -> Reading[str]:
        """The marker that comes next, unread, or ""."""
        whole, or_start = _patterns(markers)
        while not self._ended:
            match = or_start.match(self._text, self._at)
            if self._at < len(self._text) and not (match and match.lastindex):
                break
            yield
        match = whole.match(self._text, self._at)
        return match[0] if match else ""

    def spaces(self) -> Reading[str]:
        found = []
        while True:
            match = _SPACES.match(self._text, self._at)
            assert match
            found.append(self.take(len(match[0])))
            if self._ended or self._at < len(self._text):
                return "".join(found)
            yield

    def accept(self, *markers: str) -> Reading[str]:
        """Read any whitespace, then the marker that comes next if one does."""
        yield from self.spaces()
        return self.take(len((yield from self.peek(*markers))))

    def expect(self, literal: str) -> Reading[bool]:
        """Read as much of `literal` as comes, with any whitespace in place of its own. Whether all of it came."""
        for word in literal.split():
            if not (yield from self.accept(word)):
                return False
        return True

    def string(self, sink: Sink) -> Reading[None]:
        """The rest of a JSON string, closing quote included."""
        while marker := (yield from self.past(('"', '\\"', "\\\\"), sink)):
            sink(marker)
            if marker == '"':
                return

    def json_object(self, sink: Sink, stops: tuple[str, ...]) -> Reading[None]:
        """The object that comes next. One that lacks a closing brace ends before a stop that is outside its strings."""
        markers, depth = ('"', "{", "}", *stops), 0
        while (marker := (yield from self.until(markers, sink))) and marker not in stops:
            sink(self.take(1))
            if marker == '"':
                yield from self.string(sink)
            elif not (depth := depth + (1 if marker == "{" else -1)):
                return

    def take(self, count: int) -> str:
        text = self._text[self._at : self._at + count]
        self._at += count
        if self.record is not None:
            self.record.append(text)
        return text
