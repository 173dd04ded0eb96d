"""The grammar of a whole answer: reasoning, then calls or content. The parser reads whatever it allows as meant.

Special tokens are named by their spelling. Stop tokens are left out, since one may come wherever the grammar can end.
"""

from __future__ import annotations

from kvferry_gateway.formats import syntax
from kvferry_gateway.formats.fields import Offer
from kvferry_gateway.formats.parser import Layout
from kvferry_gateway.formats.syntax import CallSyntax
from kvferry_gateway.structured import Format, schema_format

# Text that the parser cannot take for the start of a call without an opening.
_NO_BARE_CALL: Format = {"type": "regex", "pattern": r"[ \t\r\n]{0,8}([^ \t\r\n{<]|<[^|t])"}


def answer_grammar(layout: Layout, offer: Offer, content: Format | None, reasoning_tokens: int | None) -> Format:
    """`content` is the user's format, if any. `reasoning_tokens` is the most that the model may reason for."""
    arguments = {
        function.name: schema_format(function.schema, strict=bool(function.strict), param=param)
        for param, function in offer.callable.items()
    }
    build = _harmony if layout.calls is syntax.HARMONY else _marked
    answer = build(layout, offer, arguments, content)
    if not (reasoning := layout.reasoning) or layout.start == "answer":
        return answer
    if reasoning_tokens == 0 and layout.start == "open":
        return answer
    opening = reasoning.opening if layout.start == "open" else ""
    if reasoning_tokens == 0:
        thought = _sequence(reasoning.end)
    else:
        harmony = layout.calls is syntax.HARMONY
        text = _text(syntax.END, syntax.START, syntax.CHANNEL) if harmony else _text(reasoning.end)
        if reasoning_tokens:
            text["max_tokens"] = reasoning_tokens
        thought = _sequence(opening, text, reasoning.end)
    if reasoning.gap:
        thought = _sequence(thought, _optional(reasoning.gap))
    return _sequence(_optional(thought) if opening else thought, answer)


def _marked(layout: Layout, offer: Offer, arguments: dict[str, Format], content: Format | None) -> Format:
    calls = layout.calls
    # Otherwise reasoning could pass for free text, and escape its limit.
    excluded = [layout.reasoning.opening] if layout.reasoning and layout.start == "open" else []
    if not arguments:
        return content or _text(*excluded)
    rest = _after_opening(calls, arguments, parallel=offer.parallel)
    whole = _sequence(_optional(calls.opening) if calls.bare else calls.opening, rest)
    if offer.required:
        return whole
    if content or calls.bare:
        return _either(whole, content or _sequence(_NO_BARE_CALL, _text()))
    return {"type": "dispatch", "rules": [[calls.opening, rest]], "loop": False, "excludes": excluded}


def _after_opening(calls: CallSyntax, arguments: dict[str, Format], *, parallel: bool) -> Format:
    named = _either(*(_sequence(name + calls.neck, schema) for name, schema in arguments.items()))
    call = _sequence(calls.head, named, calls.tail)
    if parallel and calls.parallel:
        # Unlike a repeated sequence, this holds each schema once.
        tag = {"type": "tag", "begin": calls.head, "content": named, "end": calls.tail}
        call = {"type": "tags_with_separator", "tags": [tag], "separator": calls.separator, "at_least_one": True}
    return _sequence(calls.begin, call, calls.end)


def _harmony(layout: Layout, offer: Offer, arguments: dict[str, Format], content: Format | None) -> Format:
    text = _text(syntax.END, syntax.START, syntax.CHANNEL)
    if layout.start == "answer":
        return content or text
    as_json = _optional(_sequence(_optional(" "), _optional(syntax.CONSTRAIN), "json"))
    final = _sequence(f"{syntax.CHANNEL}final", as_json, syntax.MESSAGE, content or text)
    if not arguments:
        return final
    channel = f"{syntax.CHANNEL}commentary"
    call = _either(
        *(
            _sequence(
                _either(f"{channel} to=functions.{name}", f" to=functions.{name}{channel}"),
                as_json,
                syntax.MESSAGE,
                schema,
            )
            for name, schema in arguments.items()
        )
    )
    if offer.required:
        return call
    preamble = "" if content else _optional(_sequence(channel + syntax.MESSAGE, text, syntax.END + syntax.ASSISTANT))
    return _either(final, _sequence(preamble, call))


def _format(part: Format | str) -> Format:
    return {"type": "const_string", "value": part} if isinstance(part, str) else part


def _sequence(*parts: Format | str) -> Format:
    return {"type": "sequence", "elements": [_format(part) for part in parts if part]}


def _either(*parts: Format | str) -> Format:
    return {"type": "or", "elements": [_format(part) for part in parts]}


def _optional(part: Format | str) -> Format:
    return {"type": "optional", "content": _format(part)}


def _text(*excluded: str) -> Format:
    return {"type": "any_text", "excludes": list(excluded)}
