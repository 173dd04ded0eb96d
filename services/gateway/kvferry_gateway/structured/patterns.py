"""Rewrites a regex into the plain form that xgrammar follows exactly. The regex is parsed here, and never run.

Whatever the rewritten regex matches, the original does. For a JSON string it matches the text between the quotes, so
it cannot end the string early or put a control character in it.
"""

from __future__ import annotations

import bisect
import json
import math
import re
import sys
from dataclasses import dataclass
from re import _parser  # type: ignore[attr-defined]
from typing import Any

MAX_PATTERN_CHARACTERS = 2**13
_MAX_DEPTH = 32
_MOST_WRITTEN_CHARACTERS = 2**18
_MOST_UNROLLED = 128  # above this count xgrammar's automata make slow masks, and its rules quick ones
_AS_RULES = "é{0}"  # matches nothing; a regex that is not ASCII becomes rules, which alone can hold a backslash in JSON

Ranges = list[tuple[int, int]]
_CATEGORIES: dict[str, Ranges] = {
    "DIGIT": [(48, 57)],
    "WORD": [(48, 57), (65, 90), (95, 95), (97, 122)],
    "SPACE": [(9, 13), (0x2000, 0x200A), *((c, c) for c in map(ord, " \xa0\u1680\u2028\u2029\u202f\u205f\u3000"))],
}
_LINE_ENDS = [(10, 10), (13, 13), (0x2028, 0x2029)]
_ESCAPED_IN_JSON = [(0, 31), (34, 34), (92, 92), (0xD800, 0xDFFF)]  # a raw surrogate would be decoded as three U+FFFD
_JAVASCRIPT = re.compile(r"\\u\{([0-9a-fA-F]{1,6})\}|\\.|\(\?<\w+>|\[\^\]", re.DOTALL)
_NAMES = {"ASSERT": "lookaround", "ASSERT_NOT": "lookaround", "GROUPREF": "a backreference"}


class Unsupported(Exception):
    """Says what in the regex cannot be enforced."""


class LengthUnsupported(Exception):
    """Its argument is the keyword, minLength or maxLength, that the regex cannot be made to keep."""


@dataclass
class _Repeat:
    least: int
    most: float
    body: list[_Item]


_Item = str | _Repeat | list[list["_Item"]]  # one character, a repeat, or alternatives


def plain_regex(pattern: str) -> str:
    return _written(_Reader(in_json=False).read(pattern), math.inf, as_rules=False)


def string_regex(pattern: str, shortest: int = 0, longest: float = math.inf) -> str:
    """For a JSON string that has `pattern` and a length within bounds, which are met by narrowing its repeats."""
    reader = _Reader(in_json=True)
    items = reader.read(pattern)
    if (lacking := shortest - _width(items, math.inf)[0]) > 0:
        for item in reversed(items):
            if isinstance(item, _Repeat) and (step := _width(item.body, math.inf)[0]):
                more = int(min(math.ceil(lacking / step), item.most - item.least))
                item.least += more
                if (lacking := lacking - more * step) <= 0:
                    break
        else:
            raise LengthUnsupported("minLength")
    cap = math.inf
    if _width(items, cap)[1] > longest:
        cap = (
            bisect.bisect_right(range(int(min(longest, 2**20)) + 1), longest, key=lambda cap: _width(items, cap)[1]) - 1
        )
        if cap < 0:
            raise LengthUnsupported("maxLength")
    return _written(items, cap, reader.wrote_escape)


class _Reader:
    def __init__(self, in_json: bool) -> None:
        self.wrote_escape = False
        self._in_json = in_json
        self._depth = 0
        self._dot: Ranges = _complement(_LINE_ENDS)

    def read(self, pattern: str) -> list[_Item]:
        if len(pattern) > MAX_PATTERN_CHARACTERS:
            raise Unsupported(f"it is longer than {MAX_PATTERN_CHARACTERS:,} characters")
        try:
            tree = _parser.parse(_JAVASCRIPT.sub(_as_python, pattern))
            if tree.state.flags & (re.IGNORECASE | re.MULTILINE):
                raise Unsupported("it sets flags")
            if tree.state.flags & re.DOTALL:
                self._dot = _complement([])
            items = self._sequence(tree, first=True, last=True)
        except (re.error, OverflowError, ValueError) as error:
            raise Unsupported(str(error)[:200]) from error
        except RecursionError as error:
            raise Unsupported("it is nested too deeply") from error
        if self._in_json and len(tree) > 1:
            # A schema's pattern is searched for, so one that is anchored at one end only asks for a prefix or a suffix.
            starts, ends = (str(tree[end][0]) == "AT" for end in (0, -1))
            if starts != ends:
                items.insert(len(items) if starts else 0, _Repeat(0, math.inf, [self._one_of(self._dot)]))
        return items

    def _sequence(self, tree: Any, first: bool, last: bool) -> list[_Item]:
        """`first` and `last` say whether it starts and ends the whole text, where alone an anchor means nothing."""
        items: list[_Item] = []
        self._depth += 1
        if self._depth > _MAX_DEPTH:
            raise RecursionError
        for index, (operator, value) in enumerate(tree):
            starts, ends = first and index == 0, last and index == len(tree) - 1
            match str(operator):
                case "LITERAL" | "NOT_LITERAL" as name:
                    items.append(self._one_of([(value, value)] if name == "LITERAL" else _complement([(value, value)])))
                case "ANY":
                    items.append(self._one_of(self._dot))
                case "IN":
                    items.append(self._one_of(_members(value)))
                case "BRANCH":
                    items.append([self._sequence(branch, starts, ends) for branch in value[1]])
                case "SUBPATTERN":
                    if value[1] or value[2]:
                        raise Unsupported("it sets flags")
                    items += self._sequence(value[3], starts, ends)
                case "MAX_REPEAT" | "MIN_REPEAT":
                    least, most, body = value
                    inner = self._sequence(body, starts and most == 1, ends and most == 1)
                    if inner:
                        items.append(_Repeat(least, math.inf if most == _parser.MAXREPEAT else most, inner))
                case "AT":
                    if not (starts and "BEGINNING" in str(value)) and not (ends and "END" in str(value)):
                        raise Unsupported("it has a word boundary, or an anchor in the middle")
                case name:
                    raise Unsupported(f"it uses {_NAMES.get(name, name.lower().replace('_', ' '))}")
        self._depth -= 1
        return items

    def _one_of(self, ranges: Ranges) -> str:
        allowed = _complement([*_complement(ranges), *(_ESCAPED_IN_JSON if self._in_json else [(0, 0)])])
        if allowed:
            return _class(allowed)
        if not ranges or not self._in_json:
            raise Unsupported("it has a class that no character is in")
        self.wrote_escape = True
        escapes = [json.dumps(chr(code))[1:-1] for low, high in ranges for code in range(low, high + 1)]
        return "(" + "|".join("".join(_character(ord(letter)) for letter in escape) for escape in escapes) + ")"


def _as_python(found: re.Match[str]) -> str:
    if found[1]:
        return f"\\U{found[1]:0>8}"
    return {"\\": found[0], "(": "(?:", "[": r"[\x00-\U0010ffff]"}[found[0][0]]


def _members(items: list[tuple[Any, Any]]) -> Ranges:
    ranges: Ranges = []
    for operator, value in items:
        if str(operator) == "CATEGORY":
            category = _CATEGORIES[str(value).rpartition("_")[2]]
            ranges += _complement(category) if "_NOT_" in str(value) else category
        elif value is not None:
            ranges.append(value if isinstance(value, tuple) else (value, value))
    return _complement(ranges) if str(items[0][0]) == "NEGATE" else ranges


def _complement(ranges: Ranges) -> Ranges:
    gaps, start = [], 0
    for low, high in [*sorted(ranges), (sys.maxunicode + 1, 0)]:
        if low > start:
            gaps.append((start, low - 1))
        start = max(start, high + 1)
    return gaps


def _character(code: int) -> str:
    if code < 128 and chr(code).isalnum():
        return chr(code)
    return f"\\u{code:04x}" if code <= 0xFFFF else f"\\u{{{code:x}}}"


def _class(ranges: Ranges) -> str:
    if len(ranges) == 1 and ranges[0][0] == ranges[0][1]:
        return _character(ranges[0][0])
    negated = ranges[-1][1] == sys.maxunicode
    if negated:
        ranges = _complement(ranges)
    # xgrammar respells a control character as \x1f, and would then read a digit that follows as part of it.
    ranges = sorted(ranges, key=lambda span: span[1] < 32)
    if not negated and ranges[0][0] == ord("^"):  # xgrammar would take it, even escaped, for a negation
        (caret, high), *others = ranges
        ranges = [*([(caret + 1, high)] if high > caret else []), *others, (caret, caret)]
    members = (_character(low) + (f"-{_character(high)}" if high > low else "") for low, high in ranges)
    return f"[{'^' * negated}{''.join(members)}]"


def _most(repeat: _Repeat, cap: float) -> float:
    return min(repeat.most, repeat.least + cap)


def _width(items: list[_Item], cap: float) -> tuple[float, float]:
    """The lengths of the shortest and the longest match, if no repeat goes more than `cap` beyond its least."""
    shortest = longest = 0.0
    for item in items:
        if isinstance(item, str):
            low, high = 1.0, 1.0
        elif isinstance(item, _Repeat):
            low, high = _width(item.body, cap)
            low, high = low * item.least, high * _most(item, cap) if high and _most(item, cap) else 0
        else:
            lows, highs = zip(*(_width(branch, cap) for branch in item), strict=True)
            low, high = min(lows), max(highs)
        shortest, longest = shortest + low, longest + high
    return shortest, longest


def _repeated(body: str, least: int, most: float) -> str:
    """Without ? and {n,}, for which xgrammar's automata match too much or too little if `body` has a repeat itself."""
    if most < math.inf:
        return f"{body}{{{least},{int(most)}}}"
    return body + "*+"[least] if least < 2 else f"{body}{{{least}}}{body}*"


def _written(items: list[_Item], cap: float, as_rules: bool) -> str:
    def write(items: list[_Item]) -> str:
        nonlocal as_rules
        text = ""
        for item in items:
            if isinstance(item, str):
                text += item
            elif not isinstance(item, _Repeat):
                text += f"({'|'.join(map(write, item))})"
            elif most := _most(item, cap):
                as_rules |= (item.least if most == math.inf else most) > _MOST_UNROLLED
                text += _repeated(f"({write(item.body)})", item.least, most)
            if len(text) > _MOST_WRITTEN_CHARACTERS:
                raise Unsupported("it has too many nested repeats")
        return text

    text = write(items)
    return text + _AS_RULES if as_rules or not text else text
