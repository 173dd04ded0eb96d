"""The request fields that constrain an answer, under OpenAI's, vLLM's and SGLang's names. At most one may be set."""

from __future__ import annotations

import functools
from typing import Any, Literal

import msgspec

from kvferry_gateway import json_bounds
from kvferry_gateway.errors import ApiError
from kvferry_gateway.structured.patterns import Unsupported, plain_regex
from kvferry_gateway.structured.schema import enforceable
from kvferry_protocol.messages import MAX_GRAMMAR_CHARACTERS

Format = dict[str, Any]
Schema = dict[str, Any] | bool | str  # vLLM and SGLang take a schema as JSON text too

MAX_CHARACTERS = 2**17  # of a schema, a grammar, or all choices together
MAX_CHOICES = 10_000
_REMEMBERED_SCHEMAS = 256  # clients send the same tools and schemas with every request


def schema_format(schema: Any, *, strict: bool, param: str) -> Format:
    """JSON that matches `schema`. A keyword that cannot be enforced is refused if `strict`, and otherwise dropped."""
    try:
        text = schema if isinstance(schema, str) else msgspec.json.encode(schema).decode()
        rewritten = _rewritten(_bounded(text, param), strict, param)
    except (msgspec.DecodeError, UnicodeEncodeError, TypeError) as error:
        raise ApiError(f"the schema in {param} is not JSON: {error}", param=param) from error
    except RecursionError as error:
        raise ApiError(f"the schema in {param} is nested too deeply", param=param) from error
    return {"type": "json_schema", "json_schema": msgspec.json.decode(rewritten)}


@functools.lru_cache(_REMEMBERED_SCHEMAS)
def _rewritten(text: str, strict: bool, param: str) -> bytes:
    json_bounds.check(text.encode(), f"the schema in {param}", param=param)
    rewritten = msgspec.json.encode(enforceable(msgspec.json.decode(text), strict=strict, param=param))
    if len(rewritten) > MAX_GRAMMAR_CHARACTERS // 2:
        raise ApiError(f"the schema in {param} is too large once its allOf and anyOf are multiplied out", param=param)
    return rewritten


class _NamedSchema(msgspec.Struct):
    schema: Schema | None = None
    strict: bool | None = None


class _ResponseFormat(msgspec.Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _NamedSchema | None = None
    schema: Schema | None = None  # where llama.cpp and others take one, beside json_object


class Structured(msgspec.Struct, kw_only=True):
    response_format: _ResponseFormat | None = None
    structured_outputs: dict[str, Any] | None = None
    guided_json: Schema | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None
    json_schema: Schema | None = None
    regex: str | None = None
    ebnf: str | None = None
    grammar: str | None = None

    def answer_format(self) -> Format | None:
        asked = [(name, kind, value) for name, kind in _FIELDS.items() if (value := getattr(self, name)) is not None]
        for kind, value in (self.structured_outputs or {}).items():
            if value is not None and value is not False:  # vLLM's clients send every field, and most unset
                if kind not in _KINDS:
                    message = f"structured_outputs.{kind[:40]} is not supported; leave it out"
                    raise ApiError(message, code="unsupported_parameter", param="structured_outputs")
                asked.append((f"structured_outputs.{kind}", kind, value))
        if self.response_format and self.response_format.type != "text":
            asked.append(("response_format", "response_format", self.response_format))
        if not asked:
            return None
        (param, kind, value), *others = asked
        if others:
            raise ApiError(f"{param} and {others[0][0]} cannot be used together; leave one out", param=param)
        return _format(kind, value, param)


_FIELDS = {
    **dict.fromkeys(("guided_json", "json_schema"), "json"),
    **dict.fromkeys(("guided_regex", "regex"), "regex"),
    **dict.fromkeys(("guided_grammar", "ebnf", "grammar"), "grammar"),
    "guided_choice": "choice",
}
_KINDS = {*_FIELDS.values(), "json_object"}  # `param` is logged, so it never repeats another name


def _format(kind: str, value: Any, param: str) -> Format:
    match kind, value:
        case "response_format", _ResponseFormat(type="json_schema", json_schema=named):
            if named is None or named.schema is None:
                raise ApiError("response_format of type json_schema needs json_schema.schema", param=param)
            return schema_format(named.schema, strict=bool(named.strict), param=param)
        case ("response_format", _ResponseFormat(schema=None)) | ("json_object", True):
            return schema_format({"type": "object"}, strict=False, param=param)
        case "response_format", _:
            return schema_format(value.schema, strict=False, param=param)
        case "json", _:
            return schema_format(value, strict=False, param=param)
        case "regex", str():
            try:
                return {"type": "regex", "pattern": plain_regex(value)}
            except Unsupported as error:
                raise ApiError(f"the regex in {param} cannot be used: {error}", param=param) from error
        case "grammar", str():
            return {"type": "grammar", "grammar": _bounded(value, param).replace("\r\n", "\n")}
        case "choice", [_, *_] if len(value) <= MAX_CHOICES and all(isinstance(choice, str) for choice in value):
            _bounded(" ".join(value), param)
            return {"type": "or", "elements": [{"type": "const_string", "value": text} for text in value]}
        case "choice", _:
            raise ApiError(f"{param} must be a list of 1 to {MAX_CHOICES:,} strings", param=param)
        case "regex" | "grammar", _:
            raise ApiError(f"{param} must be a string", param=param)
    raise ApiError(f"{param} is not supported; leave it out", code="unsupported_parameter", param=param)


def _bounded(text: str, param: str) -> str:
    if len(text) > MAX_CHARACTERS:
        raise ApiError(f"{param} has {len(text):,} characters, and may have {MAX_CHARACTERS:,}", param=param)
    return text
