"""A model's text, split as it arrives into reasoning, content and calls.

A call begins once it has named a tool on offer and reached its arguments, which then stream. Whatever looked like a
call and fell short of that is content, markers and all. Only markers and the whitespace around them are ever dropped.
"""

from __future__ import annotations

import json
import re
import secrets
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal, NamedTuple

from kvferry_gateway.formats import syntax
from kvferry_gateway.formats.scanner import SPACE, Reading, Scanner
from kvferry_gateway.formats.syntax import CallSyntax, ReasoningSyntax, to_json

Start = Literal["open", "reasoning", "answer"]  # where the prompt leaves off; when open, the model may begin to reason

_ARGUMENT_KEYS = ('"arguments"', '"parameters"')
_KEYS = ('"name"', '"type"', '"id"', *_ARGUMENT_KEYS)
_MESSAGE_ENDS = (syntax.END, *syntax.HARMONY.stop_tokens)
_HEADER_STARTS = (syntax.START, syntax.CHANNEL)
_RECIPIENT = re.compile(r"to=(?:functions\.)?([^\s<]*)")
_HEADER_WORDS = re.compile(r"<\|(?:start|channel|constrain)\|>|assistant|analysis|commentary|final|json|code")
_PLAIN_HEADERS = [
    f"{role}{syntax.CHANNEL}{channel}"
    for role in ("", syntax.ASSISTANT)
    for channel in ("analysis", "commentary", "final")
]


class CallDelta(NamedTuple):
    index: int  # type: ignore[assignment]
    id: str | None  # the id and the name come once, in a call's first delta
    name: str | None
    arguments: str


class Parsed(NamedTuple):
    content: str
    reasoning: str
    calls: list[CallDelta]


@dataclass(frozen=True)
class Layout:
    """What one answer may hold."""

    calls: CallSyntax
    names: frozenset[str]  # of the tools that may be called
    reasoning: ReasoningSyntax | None
    start: Start = "open"
    verbatim: bool = False  # content follows a format of the user's, so anything in it that looks like a call is not


class _Text:
    """Content or reasoning. Trailing whitespace waits, since it is dropped if only markers and calls follow."""

    def __init__(self) -> None:
        self.ready: list[str] = []
        self._spaces: list[str] = []
        self.trim = False

    def write(self, text: str) -> None:
        if body := text.rstrip(SPACE):
            self.ready += [*self._spaces, body]
            self._spaces.clear()
            self.trim = False
        self._spaces.append(text[len(body) :])

    def drain(self, *, last: bool) -> str:
        text = "".join(self.ready + self._spaces if last and not self.trim else self.ready)
        self.ready.clear()
        return text


class Parser:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._syntax = calls = layout.calls
        # A lone bracket could be part of the arguments.
        self._stops = tuple(
            {word for text in (calls.opening, calls.tail, calls.end) for word in text.split()} - {*"}]"}
        )
        self._in = Scanner()
        self._content, self._reasoning = _Text(), _Text()
        self._count = 0
        self._deltas: list[tuple[int, str | None, str | None, list[str]]] = []
        self._reading = self._messages() if calls is syntax.HARMONY else self._answer()

    def feed(self, text: str, *, last: bool) -> Parsed:
        self._in.add(text, last=last)
        next(self._reading, None)
        calls = [CallDelta(index, call_id, name, "".join(parts)) for index, call_id, name, parts in self._deltas]
        self._deltas.clear()
        return Parsed(self._content.drain(last=last), self._reasoning.drain(last=last), calls)

    def _answer(self) -> Reading[None]:
        layout, calls, text = self._layout, self._syntax, self._in
        spaces = yield from text.spaces()
        reasoning = None if layout.start == "answer" else layout.reasoning
        if reasoning and ((yield from text.accept(reasoning.opening)) or layout.start == "reasoning"):
            yield from text.spaces()
            self._reasoning.trim = bool((yield from text.past((reasoning.end,), self._reasoning.write)))
            spaces = yield from text.spaces()
            spaces = spaces.removeprefix(reasoning.gap) if layout.verbatim else ""
        self._content.write(spaces)
        if layout.names and (yield from text.peek(calls.opening, "{" if calls.bare else calls.opening)):
            yield from self._calls()
        openings = (calls.opening,) if layout.names and not (calls.bare or layout.verbatim) else ()
        while (yield from text.until(openings, self._content.write)):
            yield from self._calls()

    def _calls(self) -> Reading[None]:
        calls, text = self._syntax, self._in
        text.record = []
        yield from text.accept(calls.opening)
        found = yield from text.expect(calls.begin)
        while found and (found := (yield from self._enveloped() if calls.enveloped else self._marked())):
            # Models leave out separators and ends, so each of their words is optional. The end comes first in some.
            ended = False
            for word in calls.end.split():
                ended = bool((yield from text.accept(word)))
            text.record = []
            more = [word for word in calls.separator.split() if word not in calls.end]
            separated = bool(more) and bool((yield from text.accept(*more)))
            yield from text.spaces()
            first = ["{"] if calls.enveloped else calls.head.split()[:1]
            if not separated and (ended or not (yield from text.peek(*first))):
                text.record = None
                return
        self._content.write("".join(text.record or ()))
        text.record = None

    def _marked(self) -> Reading[bool]:
        """A call whose name and arguments are set off by markers."""
        calls, text = self._syntax, self._in
        if not (yield from text.expect(calls.head)):
            return False
        words: list[str] = []
        neck = calls.neck.split()[0]
        yield from text.spaces()
        marker = yield from text.until((neck, calls.id_marker or neck, calls.opening, " ", "\n"), words.append)
        if (name := "".join(words)) not in self._layout.names:
            return False
        if marker and marker == calls.id_marker:
            yield from text.until((neck, calls.opening), len)
        if not (yield from text.expect(calls.neck)):
            return False
        yield from text.spaces()
        if (yield from text.peek("{")):
            self._begin(name)
            yield from text.json_object(self._arguments, self._stops)
        elif calls.tagged and (yield from text.peek(syntax.PARAMETER, calls.tail.strip())):
            self._begin(name)
            yield from self._parameters()
        else:
            return False
        yield from text.expect(calls.tail)
        return True

    def _parameters(self) -> Reading[None]:
        """DSML's parameters, as a JSON object."""
        text, before = self._in, "{"

        def escaped(piece: str) -> None:
            self._arguments(to_json(piece)[1:-1])

        while (yield from text.accept(syntax.PARAMETER)):
            self._arguments(before + '"')
            before = ", "
            kind = yield from text.past((syntax.AS_TEXT, syntax.AS_JSON), escaped)
            quote = '"' if kind == syntax.AS_TEXT else ""
            self._arguments('": ' + quote)
            if not (yield from text.past((syntax.PARAMETER_END,), escaped if quote else self._arguments)):
                return  # left unclosed, so that nobody takes half a value for the whole
            self._arguments(quote)
        if (yield from text.peek(self._syntax.tail.strip(), self._syntax.end.strip())):
            self._arguments("{}" if before == "{" else "}")

    def _enveloped(self) -> Reading[bool]:
        """A call that is one JSON object. Arguments that come before the name, or inside a string, wait for its end."""
        text = self._in
        if not (yield from text.accept("{")):
            return False
        name, arguments, begun = "", None, False
        while (key := (yield from text.accept(*_KEYS))) and (yield from text.accept(":")):
            yield from text.spaces()
            parts: list[str] = []
            if key in _ARGUMENT_KEYS and not begun and arguments is None and (yield from text.peek("{")):
                if begun := name in self._layout.names:
                    self._begin(name)
                yield from text.json_object(self._arguments if begun else parts.append, self._stops)
                arguments = "".join(parts)
            elif (yield from text.accept('"')):
                yield from text.string(parts.append)
                value = ""
                with suppress(ValueError):
                    value = json.loads('"' + "".join(parts), strict=False).encode().decode()  # no lone surrogates
                if key == '"name"':
                    name = value
                elif key in _ARGUMENT_KEYS:
                    arguments = value
            else:
                break
            if begun:
                text.record = []
            if not (yield from text.accept(",")):
                break
        closed = yield from text.accept("}")
        if begun:
            if not closed:
                self._content.write("".join(text.record or ()).strip(SPACE))
            text.record = None
            return True
        if not closed or name not in self._layout.names or (arguments is None and self._syntax.bare):
            return False
        self._begin(name)
        self._arguments(arguments or "{}")
        return True

    def _messages(self) -> Reading[None]:
        """Harmony: each message's header says where its text belongs."""
        text, start = self._in, self._layout.start
        if start != "open":
            yield from self._body(self._reasoning if start == "reasoning" else self._content)
        while True:
            yield from text.spaces()
            part = self._content
            if (yield from text.peek(*_HEADER_STARTS, "to=")):
                parts: list[str] = []
                marker = yield from text.past((syntax.MESSAGE,), parts.append)
                header = "".join(parts)
                if not marker:
                    if not any(plain.startswith(header) for plain in _PLAIN_HEADERS):
                        self._content.write(header)
                    return
                recipient = _RECIPIENT.search(header)
                if recipient and recipient[1] in self._layout.names:
                    header = header.replace(recipient[0], "", 1)
                    self._begin(recipient[1])
                    yield from text.spaces()
                    if (yield from text.peek("{")):
                        yield from text.json_object(self._arguments, (*_MESSAGE_ENDS, *_HEADER_STARTS))
                        yield from text.spaces()
                elif syntax.CHANNEL + "analysis" in header:
                    part = self._reasoning
                elif recipient:
                    self._content.write(header + marker)
                    header = ""
                # Stray words are kept, but out of content, which may have to follow a format.
                self._reasoning.write(_HEADER_WORDS.sub("", header).strip(SPACE))
            if not (yield from self._body(part)):
                return

    def _body(self, part: _Text) -> Reading[bool]:
        """The rest of a Harmony message. Whether there may be another."""
        ends = () if self._layout.verbatim and part is self._content else (*_MESSAGE_ENDS, *_HEADER_STARTS)
        marker = yield from self._in.until(ends, part.write)
        if marker in _MESSAGE_ENDS:
            self._in.take(len(marker))
        return bool(marker)

    def _begin(self, name: str) -> None:
        self._in.record = None
        self._content.trim = True
        call_id = secrets.token_hex(5)[:9] if self._syntax.short_ids else "call_" + secrets.token_hex(12)
        self._deltas.append((self._count, call_id, name, []))
        self._count += 1

    def _arguments(self, text: str) -> None:
        if not self._deltas:
            self._deltas.append((self._count - 1, None, None, []))
        self._deltas[-1][3].append(text)
