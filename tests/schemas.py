"""Schemas as users send them: made by pydantic, made by zod 4.7, more in the style of zod, and odd corners."""

import datetime
import enum
import ipaddress
import json
import uuid
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import UUID4, AnyUrl, BaseModel, ConfigDict, Field, HttpUrl, TypeAdapter, create_model


class Colour(enum.Enum):
    RED = "red"
    GREEN = "green"


class Address(BaseModel):
    model_config = ConfigDict(extra="forbid")
    street: str = Field(min_length=1, description="With the number")
    postcode: str = Field(pattern=r"^\d{5}(-\d{4})?$")


class Tree(BaseModel):
    value: int
    children: list["Tree"] = Field([], max_length=2)


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = Field(9, ge=0, le=9)


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"
    good: bool = True


class Open(BaseModel):
    model_config = ConfigDict(extra="allow")
    größe: int = Field(alias='größe "in" cm/m')


def model(**fields):
    return create_model("Answer", **{name: (kind, ...) for name, kind in fields.items()})


PYDANTIC = {
    "plain": model(name=str, age=int, height=float, alive=bool, nothing=None),
    "nested": model(home=Address, work=Address | None),
    "enums": model(colour=Annotated[Colour, Field(description="Beside a $ref")], size=Literal["s", "m", 3, None]),
    "recursive": Tree,
    "discriminated": model(pet=Annotated[Cat | Dog, Field(discriminator="kind")]),
    "union": model(value=int | str | list[bool]),
    "integer bounds": model(a=Annotated[int, Field(gt=-17, lt=1203)], b=Annotated[int, Field(ge=10**12)]),
    "float bounds": model(a=Annotated[float, Field(gt=0, le=1)], b=Annotated[float, Field(ge=-2.75, lt=-0.125)]),
    "multiples": model(a=Annotated[int, Field(multiple_of=7)], b=Annotated[int, Field(multiple_of=25, ge=1, le=999)]),
    "lengths": model(a=Annotated[str, Field(max_length=5)], b=Annotated[str, Field(min_length=8, max_length=40)]),
    "pattern and length": model(slug=Annotated[str, Field(pattern=r"^[a-z][a-z0-9-]*$", min_length=4, max_length=9)]),
    "dates": model(day=datetime.date, moment=datetime.datetime, clock=datetime.time),
    "ids": model(any=uuid.UUID, random=UUID4),
    "addresses": model(four=ipaddress.IPv4Address, six=ipaddress.IPv6Address),
    "web address": model(url=HttpUrl),
    "tuple": model(point=tuple[int, float, str], rest=tuple[bool, ...]),
    "mapping": model(counts=dict[str, int]),
    "mapping by enum": model(counts=dict[Colour, bool]),
    "mapping by pattern": model(counts=dict[Annotated[str, Field(pattern="^k[0-9]$")], int]),
    "anything": model(value=Any, mapping=dict, items=list),
    "sized list": Annotated[list[Address], Field(min_length=2, max_length=3)],
    "open, with an alias": Open,
}
SHAPE_ONLY = {"any address": model(url=AnyUrl), "duration": model(span=datetime.timedelta)}

STRING, NUMBER, BOOLEAN, NULL = ({"type": name} for name in ("string", "number", "boolean", "null"))
SAFE_INTEGER = {"type": "integer", "minimum": -(2**53 - 1), "maximum": 2**53 - 1}


def closed(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


DRAFT_7 = {
    "object": closed(title=STRING, tags={"type": "array", "items": STRING, "minItems": 1}),
    "nullable": closed(a={"type": ["string", "null"]}, b={"anyOf": [{"type": "integer", "exclusiveMinimum": 0}, NULL]}),
    "optional": closed(a={"anyOf": [{"not": {}}, BOOLEAN]}),
    "tuple": {"type": "array", "items": [STRING, NUMBER], "minItems": 2, "maxItems": 2},
    "tuple with a rest": {"type": "array", "items": [BOOLEAN], "additionalItems": {"type": "integer"}, "minItems": 3},
    "reference by path": closed(start=closed(x=NUMBER), end={"$ref": "#/properties/start"}),
    "named": {"$ref": "#/definitions/List", "definitions": {"List": closed(next={"anyOf": [NULL, {"$ref": "#"}]})}},
    "intersection": {
        "allOf": [
            {"type": "object", "properties": {"a": {"type": "integer", "minimum": 5}}, "required": ["a"]},
            {"type": "object", "properties": {"a": {"maximum": 7}, "b": BOOLEAN}, "required": ["b"]},
        ]
    },
    "prefix": closed(link={"type": "string", "pattern": r"^https\:\/\/"}, file={"type": "string", "pattern": r"\.py$"}),
    "email": closed(to={"type": "string", "format": "email"}),
}
ZOD_EMAIL = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
DRAFT_2020 = {
    "integers": closed(a=SAFE_INTEGER, b=SAFE_INTEGER | {"exclusiveMinimum": 0}),
    "email": closed(to={"type": "string", "format": "email", "pattern": ZOD_EMAIL, "maxLength": 64}),
    "record": {"type": "object", "propertyNames": STRING, "additionalProperties": NUMBER},
    "record by enum": {
        "type": "object",
        "propertyNames": {"type": "string", "enum": ["x", "y"]},
        "additionalProperties": BOOLEAN,
        "required": ["x", "y"],
    },
    "tuple": {"type": "array", "prefixItems": [STRING, BOOLEAN, {}]},
    "discriminated": {"oneOf": [closed(op={"type": "string", "const": op}, by=NUMBER) for op in ("add", "drop")]},
    "recursive": closed(name=STRING, parts={"type": "array", "items": {"$ref": "#"}, "maxItems": 1}),
    "loose": {"type": "object", "properties": {"id": SAFE_INTEGER}, "required": ["id"], "additionalProperties": {}},
}
CORNERS = {
    "awkward literals": {
        "enum": ['a "quote"', "back\\slash", "line\nbreak\x01", "日本語 😀", r"[ \n\r\t]*", 0.1, {"a": [1]}]
    },
    "a pattern that admits quotes": closed(a={"pattern": r"^\S{6}$"}, b={"pattern": r"^[^a-z]{3}é.{3}$"}),
    "a pattern that needs escapes": {"type": "string", "pattern": r'^"\w+"\n\\(\t|[\^_])$'},
    "siblings of a $ref": {"$ref": "#/$defs/a~1b", "maximum": 3, "$defs": {"a/b": {"type": "integer", "minimum": 1}}},
    "siblings of anyOf": {
        "type": "object",
        "properties": {"a": BOOLEAN, "b": NULL},
        "anyOf": [{"required": ["a"]}, {"required": ["b"]}],
    },
    "siblings of enum": {"type": "string", "enum": ["a", "abc", 1, None], "minLength": 2},
    "oneOf by type and key": {"oneOf": [STRING, {"type": "integer"}, closed(a=NULL), closed(b=NULL)]},
    "required but not listed": {"type": "object", "required": ["a"], "additionalProperties": BOOLEAN},
    "counted properties": {"properties": dict.fromkeys("abcd", NULL), "minProperties": 2, "maxProperties": 3},
    "fractional bounds of an integer": {"type": "integer", "minimum": 0.5, "exclusiveMaximum": 3.5},
    "narrow and wide numbers": closed(a=NUMBER | {"minimum": 1e-4, "maximum": 3e-4}, b=NUMBER | {"minimum": 1e20}),
    "keywords as names": closed(type=STRING, pattern=BOOLEAN, **{"$ref": NULL, "not": {"const": {"type": "regex"}}}),
}

TYPES = {f"pydantic {name}": TypeAdapter(kind) for name, kind in PYDANTIC.items()}
SCHEMAS = {
    **{f"pydantic {name}": TypeAdapter(kind).json_schema() for name, kind in (PYDANTIC | SHAPE_ONLY).items()},
    **{f"zod 3 {name}": {"$schema": "http://json-schema.org/draft-07/schema#"} | s for name, s in DRAFT_7.items()},
    **{
        f"zod 4 {name}": {"$schema": "https://json-schema.org/draft/2020-12/schema"} | s
        for name, s in DRAFT_2020.items()
    },
    **json.loads(Path(__file__).with_name("zod_schemas.json").read_bytes()),
    **CORNERS,
}
# Each place in each repeat gets a mask of its own, which takes minutes in all.
SLOW = closed(**{f"field{n}": {"type": "string", "pattern": f"^[^{n:03}]{{0,{60 + n % 60}}}{n}$"} for n in range(150)})
