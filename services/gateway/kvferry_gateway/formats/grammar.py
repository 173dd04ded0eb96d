"""The grammar of a whole answer: reasoning, then calls or content. The parser reads whatever it allows as meant.

Special tokens have no spelling in a worker's grammar, so they are named by id. Stop tokens are left out, since one may
come wherever the grammar can end.
"""

from __future__ import annotations

import re

from kvferry_gateway.formats import syntax
from kvferry_gateway.formats.fields import Offer
from kvferry_gateway.formats.parser import Layout
from kvferry_gateway.structured import Format, schema_format

# A start that the parser cannot take for a call without an opening.
_NO_BARE_CALL: Format = {"type": "regex", "pattern": r"[ \t\r\n]{0,8}([^ \t\r\n{<]|<[^|])"}
# For a tool whose schema nobody asked to enforce: agents offer dozens, and compiling them all would delay the answer.
_ANY_OBJECT = {"type": "object"}
_HARMONY_ENDS = (syntax.END, syntax.START, syntax.CHANNEL, *syntax.HARMONY.stop_tokens)


class GrammarWriter:
    def __init__(self, added: dict[str, int], special: set[str]) -> None:
        """`added` are the tokens that the tokenizer has for markers or parts of them, and `special` is some of them."""
        self._added = added
        self._special = re.compile(f"({'|'.join(map(re.escape, sorted(special, key=len, reverse=True))) or '(?!)'})")

    def answer(self, layout: Layout, offer: Offer, content: Format | None, reasoning_tokens: int | None) -> Format:
        """`content` is the user's format, if any. `reasoning_tokens` is the most that the model may reason for."""
        arguments = {
            function.name: schema_format(
                function.schema if function.strict or offer.required else _ANY_OBJECT,
                strict=bool(function.strict),
                param=param,
            )
            for param, function in offer.callable.items()
        }
        harmony = layout.calls is syntax.HARMONY
        answer = (self._harmony if harmony else self._marked)(layout, offer, arguments, content)
        reasoning = layout.reasoning
        if not reasoning or layout.start == "answer" or (reasoning_tokens == 0 and layout.start == "open"):
            return answer
        text = self._text(*_HARMONY_ENDS) if harmony else self._text(reasoning.end)
        if reasoning_tokens is not None:
            text["max_tokens"] = reasoning_tokens
        thought = self._sequence("" if reasoning_tokens == 0 else text, reasoning.end, self._optional(reasoning.gap))
        return self._sequence(self._optional(reasoning.opening, thought) if layout.start == "open" else thought, answer)

    def _marked(self, layout: Layout, offer: Offer, arguments: dict[str, Format], content: Format | None) -> Format:
        calls = layout.calls
        # Otherwise reasoning could pass for free text, and escape its limit.
        excluded = [layout.reasoning.opening] if layout.reasoning and layout.start == "open" else []
        if not arguments:
            return content or self._text(*excluded)
        named = self._either(*(self._sequence(name + calls.neck, schema) for name, schema in arguments.items()))
        call = self._sequence(calls.head, named, calls.tail)
        more = {"type": "star", "content": self._sequence(calls.separator, call)}
        whole = self._sequence(
            self._optional(calls.opening) if calls.bare else calls.opening,
            calls.begin,
            call,
            more if offer.parallel and calls.parallel else "",
            calls.end,
            self._optional("\n"),  # or a line break would commit the model to another call
        )
        if offer.required:
            return whole
        if content or calls.bare:
            return self._either(whole, content or self._sequence(_NO_BARE_CALL, self._text()))
        return self._sequence(self._text(calls.opening, *excluded), self._optional(whole))

    def _harmony(self, layout: Layout, offer: Offer, arguments: dict[str, Format], content: Format | None) -> Format:
        text = self._text(*_HARMONY_ENDS)
        if layout.start == "answer" and not offer.required:
            return content or text
        as_json = self._optional(self._either(" ", syntax.CONSTRAIN, " " + syntax.CONSTRAIN), "json")
        final = self._sequence(f"{syntax.CHANNEL}final", as_json, syntax.MESSAGE, content or text)
        if not arguments:
            return final
        channel, calls = f"{syntax.CHANNEL}commentary", []
        for name, schema in arguments.items():
            header = self._either(f"{channel} to=functions.{name}", f" to=functions.{name}{channel}")
            calls.append(self._sequence(header, as_json, syntax.MESSAGE, schema))
        if offer.required:
            return self._sequence(syntax.ANALYSIS.end if layout.start == "answer" else "", self._either(*calls))
        preamble = "" if content else self._optional(channel + syntax.MESSAGE, text, syntax.ANALYSIS.end)
        return self._either(final, self._sequence(preamble, self._either(*calls)))

    def _text(self, *markers: str) -> Format:
        """Any text without these markers."""
        if not any(map(self._special.search, markers)):
            return {"type": "any_text", "excludes": list(markers)}
        ids = [token_id for token, token_id in self._added.items() if any(token in marker for marker in markers)]
        return {"type": "any_tokens", "exclude_tokens": ids}

    def _sequence(self, *parts: Format | str) -> Format:
        elements: list[Format] = []
        for part in parts:
            if not isinstance(part, str):
                elements.append(part)
                continue
            for index, piece in enumerate(self._special.split(part)):
                if index % 2:
                    elements.append({"type": "token", "token": self._added[piece]})
                elif piece:
                    elements.append({"type": "const_string", "value": piece})
        return elements[0] if len(elements) == 1 else {"type": "sequence", "elements": elements}

    def _either(self, *parts: Format | str) -> Format:
        return {"type": "or", "elements": [self._sequence(part) for part in parts]}

    def _optional(self, *parts: Format | str) -> Format | str:
        return {"type": "optional", "content": self._sequence(*parts)} if any(parts) else ""
