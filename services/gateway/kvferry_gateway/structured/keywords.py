"""The keywords of JSON Schema that assert something, read from any draft into one form. The rest are annotations."""

from __future__ import annotations

from typing import Annotated, Any, Literal, NamedTuple, TypedDict

import msgspec
from msgspec import Meta

Node = dict[str, Any]  # one schema's keywords. Where they held a schema, they hold `Parts`.


class Part(NamedTuple):
    schema: Any
    path: str  # where the user wrote it, as a JSON pointer


Parts = tuple[Part, ...]  # schemas that must all hold; none allows any value


class Unsatisfiable(Exception):
    """No value matches."""


BY_TYPE = {
    "object": (
        *("properties", "required", "additionalProperties", "unevaluatedProperties", "patternProperties"),
        *("propertyNames", "minProperties", "maxProperties", "dependentRequired", "dependentSchemas", "dependencies"),
    ),
    "array": ("items", "prefixItems", "unevaluatedItems", "minItems", "maxItems", "uniqueItems", "contains"),
    "string": ("minLength", "maxLength", "pattern", "format"),
    "number": ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
}
ONE_SCHEMA = ("items", "additionalProperties", "unevaluatedProperties", "unevaluatedItems", "propertyNames")

_Type = Literal["object", "array", "string", "number", "integer", "boolean", "null"]
_Count = Annotated[int, Meta(ge=0, le=2**53)]
_Schemas = Annotated[list[Any], Meta(min_length=1)]
_Keywords = TypedDict(
    "_Keywords",
    {
        **dict.fromkeys((*ONE_SCHEMA, "additionalItems", "const", "not", "if", "contains"), Any),  # type: ignore[misc]
        **dict.fromkeys(("dependentRequired", "dependentSchemas", "dependencies"), dict[str, Any]),
        **dict.fromkeys(("properties", "patternProperties"), dict[str, Any]),
        **dict.fromkeys(("$ref", "$dynamicRef", "$recursiveRef", "pattern", "format"), str),
        **dict.fromkeys(("anyOf", "oneOf", "allOf"), _Schemas),
        **dict.fromkeys(("enum", "prefixItems"), list[Any]),
        **dict.fromkeys(("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"), _Count),
        **dict.fromkeys(("minimum", "maximum"), int | float),
        **dict.fromkeys(("exclusiveMinimum", "exclusiveMaximum"), bool | int | float),
        "multipleOf": Annotated[float, Meta(gt=0)],
        "type": _Type | list[_Type],
        "required": list[str] | bool,  # hand-written schemas mark a property so, as draft 3 did; it is ignored
        "uniqueItems": bool,
    },
    total=False,
)


def read(part: Part) -> Node:
    """Raises msgspec.ValidationError if a keyword's value is of the wrong kind."""
    if part.schema is False:
        raise Unsatisfiable
    if part.schema is True:
        return {}
    given = part.schema
    if isinstance(given, dict):
        given = {name: value for name, value in given.items() if value is not None or name == "const"}
    node: Node = dict(msgspec.convert(given, _Keywords))
    if node.get("not") is True or node.get("not") == {}:  # zod's way to say never
        raise Unsatisfiable

    def below(schema: Any, *steps: object) -> Parts:
        path = "/".join([part.path, *(str(step).replace("~", "~0").replace("/", "~1") for step in steps)])
        return () if schema is True or schema == {} else (Part(schema, path),)

    for name in ("anyOf", "oneOf", "allOf", "prefixItems"):
        if name in node:
            node[name] = [below(schema, name, index) for index, schema in enumerate(node[name])]
    for name in ("properties", "patternProperties"):
        if name in node:
            node[name] = {key: below(schema, name, key) for key, schema in node[name].items()}
    rest = node.pop("additionalItems", None)
    if isinstance(node.get("items"), list):  # a tuple, until draft 2020-12
        node["prefixItems"] = [below(schema, "items", index) for index, schema in enumerate(node.pop("items"))]
    else:
        rest = None
    node |= {name: below(node[name], name) for name in ONE_SCHEMA if name in node}
    if rest is not None:
        node["items"] = below(rest, "additionalItems")
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(node.get(exclusive), bool) and node.pop(exclusive) and bound in node:  # draft 4
            node[exclusive] = node.pop(bound)
    if "const" in node:
        value = node.pop("const")
        node["enum"] = common([value], node.get("enum", [value]))
    if isinstance(node.get("type"), str):
        node["type"] = [node["type"]]
    for name in ("required", "uniqueItems", "dependentRequired", "dependentSchemas", "dependencies"):
        if name in node and (not node[name] or (name == "required" and node[name] is True)):
            del node[name]
    return node


def common(values: list[Any], others: list[Any]) -> list[Any]:
    """Those of `values` that are among `others`, as JSON compares them: true is not 1, but 1.0 is."""

    def key(value: Any) -> bytes:
        return msgspec.json.encode(int(value) if type_of(value) == "integer" else value, order="sorted")

    allowed = set(map(key, others))
    return [value for value in values if key(value) in allowed]


def type_of(value: Any) -> str:
    if isinstance(value, float):
        return "integer" if value.is_integer() else "number"
    return {dict: "object", list: "array", str: "string", int: "integer", bool: "boolean"}.get(type(value), "null")


def common_types(types: list[str], others: list[str]) -> list[str]:
    """In the order of `types`. Every integer is a number."""
    both = [name for name in types if name in others or (name == "integer" and "number" in others)]
    narrowed = "number" in types and "integer" in others and not {"number", "integer"} & set(both)
    return [*both, "integer"] if narrowed else both
