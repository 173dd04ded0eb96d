"""The schemas of strings and numbers, in the forms that xgrammar enforces. It ignores the others without a word."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from typing import Any

from kvferry_gateway.structured.keywords import Node, Unsatisfiable
from kvferry_gateway.structured.patterns import LengthUnsupported, Unsupported, string_regex

Unenforced = Callable[[str, str], None]  # takes a keyword and the reason; it returns if the keyword may be dropped

_INT64 = 2**63 - 1
_LARGEST = sys.float_info.max
_NARROWEST = 2e-6
_MOST_MULTIPLES = 1024  # xgrammar's limit on the divisor, and ours on a list of the multiples in a range

# xgrammar's own dates have a 31 February, and its addresses fail common validators.
_DAY = (
    r"([1-9]\d{3}-((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
    r"|([1-9]\d(0[48]|[2468][048]|[13579][26])|([2468][048]|[13579][26])00)-02-29)"
)
_CLOCK = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d{1,9})?(Z|[+-]([01]\d|2[0-3]):[0-5]\d)"
_BYTE = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_EMAIL = r"[\w+-]+(\.[\w+-]+)*@([A-Za-z0-9]+(-[A-Za-z0-9]+)*\.)+[A-Za-z]{2,}"
_HEX = "[0-9a-fA-F]"
_FORMATS = {
    "date": _DAY,
    "time": _CLOCK,
    "date-time": f"{_DAY}T{_CLOCK}",
    "ipv4": rf"({_BYTE}\.){{3}}{_BYTE}",
    "email": _EMAIL,
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    **{f"uuid{n}": f"{_HEX}{{8}}-{_HEX}{{4}}-{n}{_HEX}{{3}}-[89abAB]{_HEX}{{3}}-{_HEX}{{12}}" for n in range(1, 9)},
}
# For a bounded length, which xgrammar's formats cannot have. This is how pydantic's HttpUrl comes.
_BOUNDED_FORMATS = {
    "uri": r"https?://[a-z0-9][a-z0-9.-]{0,60}\.[a-z]{2,12}(:[1-9]\d{0,3})?(/[\w.~!$&'()*+,;=:@/?%#-]*)?",
    "email": r"\w[\w+-]*(\.\w[\w+-]*)?@[A-Za-z0-9]([A-Za-z0-9-]*[A-Za-z0-9])?(\.[A-Za-z]{2,12}){1,3}",
}
_NATIVE_FORMATS = {"duration", "ipv6", "hostname", "uri", "uri-reference", "uri-template", "json-pointer"}
_FREE_FORMATS = {"password", "binary", "path"}  # any string is one
_ZOD_EMAIL = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"


def string_schema(node: Node, unenforced: Unenforced) -> dict[str, Any]:
    lengths: dict[str, Any] = {name: node[name] for name in ("minLength", "maxLength") if name in node}
    shortest, longest = lengths.get("minLength", 0), lengths.get("maxLength", math.inf)
    if shortest > longest:
        raise Unsatisfiable
    pattern, name = node.get("pattern"), node.get("format")
    if pattern == _ZOD_EMAIL:  # it uses lookahead for what the format does without
        pattern, name = None, "email"
    if pattern is None and name is not None and name not in _FREE_FORMATS:
        pattern = (_BOUNDED_FORMATS.get(name) if "maxLength" in node else None) or _FORMATS.get(name)
        if pattern is None and name in _NATIVE_FORMATS:
            if "maxLength" in node or shortest > 1:
                unenforced("maxLength" if "maxLength" in node else "minLength", f"together with the format {name}")
            return {"type": "string", "format": name}
        if pattern is None:
            unenforced("format", f"{name[:40]!r} is not a known format")
    if pattern is not None:
        try:
            try:
                return {"type": "string", "pattern": string_regex(pattern, shortest, longest)}
            except LengthUnsupported as error:
                unenforced(str(error), "together with this pattern or format")
                return {"type": "string", "pattern": string_regex(pattern)}
        except Unsupported as error:
            unenforced("pattern", str(error))
            return string_schema({key: value for key, value in node.items() if key != "pattern"}, unenforced)
    return {"type": "string", **lengths}


def number_schema(node: Node, unenforced: Unenforced) -> dict[str, Any]:
    if "multipleOf" in node:
        if node["multipleOf"] % 1 == 0:
            return integer_schema(node, unenforced)
        unenforced("multipleOf", "it is not a whole number")
    lows = {name: _as_float(node[name], 1) for name, _, _ in _LOWER_BOUNDS if name in node}
    highs = {name: _as_float(node[name], -1) for name, _, _ in _UPPER_BOUNDS if name in node}
    low, high = max([*lows.values(), -_LARGEST]), min([*highs.values(), _LARGEST])
    if low > high or low == highs.get("exclusiveMaximum") or high == lows.get("exclusiveMinimum"):
        raise Unsatisfiable
    if low == high:
        return {"enum": [low]}
    if high - low < _NARROWEST:
        unenforced(next(iter(highs | lows)), "a bounded number has six decimals, and the range is too narrow for those")
        return {"type": "number"}
    return {"type": "number", **lows, **highs}


def _as_float(bound: float, inward: int) -> float:
    """xgrammar reads a bound as the nearest float, which for a large integer may lie outside it."""
    rounded = float(min(max(bound, -_LARGEST), _LARGEST))
    if rounded < bound if inward > 0 else rounded > bound:
        return math.nextafter(rounded, inward * math.inf)
    return rounded


def integer_schema(node: Node, unenforced: Unenforced) -> dict[str, Any]:
    lows = [to(node[name]) + gap for name, to, gap in _LOWER_BOUNDS if name in node]
    highs = [to(node[name]) - gap for name, to, gap in _UPPER_BOUNDS if name in node]
    low, high = max([*lows, -_INT64]), min([*highs, _INT64])
    if low > high:
        raise Unsatisfiable
    schema = {"type": "integer", **({"minimum": low} if lows else {}), **({"maximum": high} if highs else {})}
    if (step := node.get("multipleOf", 1)) == 1:
        return schema
    if step % 1:
        unenforced("multipleOf", "it is not a whole number")
    elif not lows and not highs and step <= _MOST_MULTIPLES:
        return schema | {"multipleOf": int(step)}
    elif (high - low) // step <= _MOST_MULTIPLES:
        if not (multiples := list(range(low + -low % int(step), high + 1, int(step)))):
            raise Unsatisfiable
        return {"enum": multiples}
    else:
        unenforced("multipleOf", f"give it bounds that hold at most {_MOST_MULTIPLES:,} multiples")
    return schema


_LOWER_BOUNDS = (("minimum", math.ceil, 0), ("exclusiveMinimum", math.floor, 1))
_UPPER_BOUNDS = (("maximum", math.floor, 0), ("exclusiveMaximum", math.ceil, 1))
