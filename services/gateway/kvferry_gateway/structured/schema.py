"""Rewrites a JSON Schema into the part of the language that xgrammar enforces.

Whatever matches the rewritten schema matches the original. A keyword for which that cannot be arranged is refused by
name if the schema is strict, and is otherwise dropped. xgrammar reads only one of $ref, enum, anyOf and type in a
schema and knows no allOf, so schemas that must hold together are first merged into one.
"""

from __future__ import annotations

import itertools
import operator
from functools import partial
from typing import Any
from urllib.parse import unquote

import msgspec

from kvferry_gateway.errors import ApiError
from kvferry_gateway.structured import keywords
from kvferry_gateway.structured.keywords import BY_TYPE, ONE_SCHEMA, Node, Part, Parts, Unsatisfiable
from kvferry_gateway.structured.scalars import integer_schema, number_schema, string_schema

MAX_DEPTH = 64
MAX_WORK = 20_000  # roughly in subschemas: merging can multiply them, and other requests wait meanwhile
_BYTES_PER_WORK = 1024
_MAX_PATH_CHARACTERS = 4096

Schema = dict[str, Any]
_NO_GRAMMAR = "no grammar can express it"
_BOUNDS = {
    **dict.fromkeys(("minimum", "minLength", "minItems", "minProperties"), operator.ge),
    **dict.fromkeys(("maximum", "maxLength", "maxItems", "maxProperties"), operator.le),
    "exclusiveMinimum": operator.gt,
    "exclusiveMaximum": operator.lt,
}


def enforceable(schema: Any, *, strict: bool, param: str) -> Schema:
    rewriter = _Rewriter(schema, strict, param)
    try:
        root = rewriter.rewrite((Part(schema, "#"),), 0)
    except Unsatisfiable:
        raise rewriter.error("no value can match it") from None
    return root | {"$defs": rewriter.definitions} if rewriter.definitions else root


class _Rewriter:
    def __init__(self, root: Any, strict: bool, param: str) -> None:
        self.definitions: dict[str, Schema] = {}
        self._root = root
        self._strict = strict
        self._param = param
        self._names: dict[frozenset[str], str | None] = {}  # by the paths that were merged; None if nothing matches
        self._strings: dict[tuple[Any, ...], Schema] = {}
        self._work = 0.0

    def error(self, reason: str) -> ApiError:
        return ApiError(f"the schema in {self._param} cannot be used: {reason}", param=self._param)

    def rewrite(self, parts: Parts, depth: int) -> Schema:
        nodes, referred = self._gather(parts)
        path = next(iter(nodes), "#")
        if not referred:
            return self._node(self._merged(nodes), path, depth)
        # What a $ref leads to is written once, under a name, since it may lead to itself.
        key = frozenset(nodes)
        if key not in self._names:
            self._names[key] = new = f"d{len(self._names)}"
            try:
                self.definitions[new] = self._node(self._merged(nodes), path, depth)
            except Unsatisfiable:
                self._names[key] = None
        if (name := self._names[key]) is None:
            raise Unsatisfiable
        return {"$ref": f"#/$defs/{name}"}

    def _unenforced(self, path: str, keyword: str, reason: str) -> None:
        if self._strict:
            raise self.error(f"{keyword} at {path[:200]} cannot be enforced ({reason}); remove it, or turn strict off")

    def _spend(self, work: float) -> None:
        self._work += work
        if self._work > MAX_WORK:
            raise self.error("it is too complex; use fewer properties, patterns and combinations of anyOf and allOf")

    def _gather(self, parts: Parts) -> tuple[dict[str, Node], bool]:
        """By path, all that `parts` assert through $ref and allOf; and whether there was a $ref."""
        nodes: dict[str, Node] = {}
        referred, waiting = False, list(reversed(parts))
        while waiting:
            if (part := waiting.pop()).path in nodes:
                continue
            if len(part.path) > _MAX_PATH_CHARACTERS:
                raise self.error(f"the names that lead to {part.path[:200]}... are too long")
            self._spend(len(msgspec.json.encode(part.schema)) / _BYTES_PER_WORK)
            try:
                node = nodes[part.path] = keywords.read(part)
            except msgspec.ValidationError as error:
                raise self.error(f"{part.path[:200]} is malformed: {str(error)[:200].replace('`$.', '`')}") from error
            self._spend(1 + sum(len(value) for value in node.values() if isinstance(value, list | dict)) / 8)
            waiting += reversed([inner for branch in node.pop("allOf", ()) for inner in branch])
            if "$ref" in node:
                referred = True
                waiting.append(self._resolve(node.pop("$ref"), part.path))
        return {path: node for path, node in nodes.items() if node}, referred

    def _resolve(self, reference: str, path: str) -> Part:
        pointer, target = unquote(reference), self._root
        if pointer != "#" and not pointer.startswith("#/"):
            raise self.error(f"$ref at {path[:200]} must point into the schema itself, as #/$defs/Name does")
        try:
            for step in pointer.split("/")[1:]:
                target = target[int(step) if isinstance(target, list) else step.replace("~1", "/").replace("~0", "~")]
        except (LookupError, TypeError, ValueError):
            raise self.error(f"$ref at {path[:200]} points to {pointer[:200]}, which does not exist") from None
        return Part(target, pointer)

    def _merged(self, nodes: dict[str, Node], merged: Node | None = None) -> Node:
        for path, node in nodes.items():
            merged = self._merge(merged, node, path) if merged else node
        return merged or {}

    def _merge(self, first: Node, second: Node, path: str) -> Node:
        merged = second | first
        for name in first.keys() & second.keys() - {"properties"}:
            ours, theirs = first[name], second[name]
            if name in _BOUNDS:
                merged[name] = ours if _BOUNDS[name](ours, theirs) else theirs
            elif name in ONE_SCHEMA or name == "required":
                merged[name] = ours + theirs
            elif name == "type":
                merged[name] = keywords.common_types(ours, theirs)
            elif name == "enum":
                merged[name] = keywords.common(ours, theirs)
            elif name == "anyOf":
                self._spend(len(ours) * len(theirs))
                merged[name] = [one + other for one, other in itertools.product(ours, theirs)]
            elif ours != theirs:
                self._unenforced(path, name, "another one applies to the same value")
        if "properties" in merged:
            self._spend((len(first.get("properties", ())) + len(second.get("properties", ()))) / 8)
            names = first.get("properties", {}) | second.get("properties", {})
            merged["properties"] = {name: _property(first, name) + _property(second, name) for name in names}
        for one, other in ((first, second), (second, first)):
            if "prefixItems" in one and "prefixItems" not in other:
                merged["prefixItems"] = [item + other.get("items", ()) for item in one["prefixItems"]]
        return merged

    def _node(self, node: Node, path: str, depth: int) -> Schema:
        if depth > MAX_DEPTH:
            raise self.error(f"it is nested more than {MAX_DEPTH} deep")
        copied = [list(node.get("properties", ())), node.get("required", ()), node.get("enum", ())]
        self._spend(0.5 + sum(map(len, copied)) / 8 + len(msgspec.json.encode(copied)) / _BYTES_PER_WORK)
        for name in ("not", "if", "$dynamicRef", "$recursiveRef"):
            if name in node:
                self._unenforced(path, name, _NO_GRAMMAR)
        if "anyOf" in node or "oneOf" in node:
            return self._alternatives(node, path, depth + 1)
        if "enum" in node:
            return self._enum(node, path)
        if (types := _types(node)) is None:
            return {}
        return _any_of([partial(self._typed, name, node, path, depth + 1) for name in dict.fromkeys(types)])

    def _alternatives(self, node: Node, path: str, depth: int) -> Schema:
        name = "oneOf" if "oneOf" in node else "anyOf"
        rest = {key: value for key, value in node.items() if key != name}
        branches = node[name] if name == "anyOf" else self._exclusive(node[name], rest, path)

        def branch(parts: Parts) -> Schema:
            if not rest:
                return self.rewrite(parts, depth)
            nodes, _ = self._gather(parts)
            return self._node(self._merged(nodes, rest), next(iter(nodes), path), depth)

        return _any_of([partial(branch, parts) for parts in branches])

    def _exclusive(self, branches: list[Parts], rest: Node, path: str) -> list[Parts]:
        """The branches of a oneOf, each made to write the properties that tell it from the others."""
        self._spend(len(branches) ** 2 / 8)
        nodes = [self._flat(parts, rest) for parts in branches]
        flats = [{name: self._flat(parts) for name, parts in node.get("properties", {}).items()} for node in nodes]
        tags = [{name: flat["enum"] for name, flat in named.items() if "enum" in flat} for named in flats]
        sizes = sum(len(node.get(name, ())) for node in nodes for name in ("enum", "properties", "required"))
        self._spend(len(branches) * (sizes + sum(len(values) for tag in tags for values in tag.values())) / 64)
        telling: list[set[str]] = [set() for _ in branches]
        for one, other in itertools.permutations(range(len(branches)), 2):
            if _differ(nodes[one], nodes[other]):
                continue
            shared = (name for name in tags[one] if name in tags[other] and _types(nodes[one]) == ["object"])
            tag = next((name for name in shared if not keywords.common(tags[one][name], tags[other][name])), None)
            if tag is None:
                self._unenforced(path, "oneOf", "a value could match two of its schemas, which anyOf would allow")
                return branches
            telling[one].add(tag)
        return [
            (*parts, Part({"required": sorted(names)}, f"{path}/oneOf/{index}/required")) if names else parts
            for index, (parts, names) in enumerate(zip(branches, telling, strict=True))
        ]

    def _flat(self, parts: Parts, rest: Node | None = None) -> Node:
        try:
            return self._merged(self._gather(parts)[0], rest)
        except Unsatisfiable:
            return {"enum": []}

    def _enum(self, node: Node, path: str) -> Schema:
        values = []
        for value in node["enum"]:
            kind = keywords.type_of(value)
            if kind not in keywords.common_types([kind], node.get("type", [kind])):
                continue
            names = [name for name in BY_TYPE.get(kind.replace("integer", "number"), ()) if name in node]
            for name in set(names) - {*_BOUNDS, "format"}:
                self._unenforced(path, name, "together with enum or const")
            if isinstance(value, int) and abs(value) >= 2**63:
                self._unenforced(path, "enum", "an integer beyond 64 bits is written rounded")
            size = len(value) if isinstance(value, str | list | dict) else value
            if all(_BOUNDS[name](size, node[name]) for name in names if name in _BOUNDS):
                values.append(value)
        if not values:
            raise Unsatisfiable
        return {"enum": values}

    def _typed(self, name: str, node: Node, path: str, depth: int) -> Schema:
        if name == "object":
            return self._object(node, path, depth)
        if name == "array":
            return self._array(node, path, depth)
        unenforced = partial(self._unenforced, path)
        if name == "string":
            if (key := tuple(map(node.get, BY_TYPE[name]))) not in self._strings:  # reading a regex is slow
                self._spend(len(node.get("pattern", "")) + 100 * ("format" in node))
                self._strings[key] = string_schema(node, unenforced)
            schema = self._strings[key]
        elif name in ("number", "integer"):
            schema = (number_schema if name == "number" else integer_schema)(node, unenforced)
        else:
            schema = {"type": name}
        self._spend(len(schema.get("enum", ())) / 32 + len(schema.get("pattern", "")) / _BYTES_PER_WORK)
        return schema

    def _optional(self, parts: Parts | None, depth: int) -> Schema | None:
        try:
            return None if parts is None else self.rewrite(parts, depth)
        except Unsatisfiable:
            return None

    def _array(self, node: Node, path: str, depth: int) -> Schema:
        least, most = node.get("minItems", 0), node.get("maxItems")
        for name in ("uniqueItems", "contains"):
            if name in node and not (name == "uniqueItems" and most in (0, 1)):
                self._unenforced(path, name, _NO_GRAMMAR)
        # A tuple is written whole, and goes on only if the schema says with what.
        prefix = [self.rewrite(parts, depth) for parts in node.get("prefixItems", [])[:most]]
        unsaid = None if prefix and least <= len(prefix) else ()
        items = self._optional(node.get("items", node.get("unevaluatedItems", unsaid)), depth)
        if (items is None and least > len(prefix)) or (most is not None and least > most):
            raise Unsatisfiable
        schema = {"type": "array", "prefixItems": prefix, "items": False if items is None else items}
        return schema | {"minItems": max(least, len(prefix))} | ({} if most is None else {"maxItems": most})

    def _object(self, node: Node, path: str, depth: int) -> Schema:
        for name in ("dependentRequired", "dependentSchemas", "dependencies"):
            if name in node:
                self._unenforced(path, name, _NO_GRAMMAR)
        required, least = dict.fromkeys(node.get("required", ())), node.get("minProperties", 0)
        named = node.get("properties", {}) | required
        # An object that lists its properties gets no others, unless it says that it may.
        unsaid = None if "properties" in node and least <= len(named) else ()
        others = node.get("additionalProperties", node.get("unevaluatedProperties", unsaid))
        keys = node.get("propertyNames", ())
        if patterns := node.get("patternProperties"):
            if len(patterns) > 1 or named:
                self._unenforced(path, "patternProperties", "together with properties or with another pattern")
            else:
                ((pattern, others),) = patterns.items()
                keys += (Part({"pattern": pattern}, f"{path}/patternProperties"),)
        properties = {}
        for name in named:
            if (schema := self._optional(_property(node, name), depth)) is not None:
                properties[name] = schema
            elif name in required:
                raise Unsatisfiable
            else:
                others = None  # or it could come back as one of them
        result: Schema = {"type": "object", "properties": properties, "required": list(required)}
        key = self._optional((*keys, Part({"type": "string"}, f"{path}/type")), depth) if keys else {"type": "string"}
        if key != {"type": "string"}:
            if named and len(keywords.common(list(named), self._flat(keys).get("enum", []))) < len(named):
                self._unenforced(path, "propertyNames", "together with properties")
            if named or key is None:
                others = None
            else:
                result["propertyNames"] = key
        if (value := self._optional(others, depth)) is None:
            result.pop("propertyNames", None)
            if least > len(properties):
                raise Unsatisfiable
        elif least > max(1, len(required)):
            self._unenforced(path, "minProperties", "a key of the model's own choosing could come twice")
        result["additionalProperties"] = False if value is None else value
        return result | {name: node[name] for name in ("minProperties", "maxProperties") if name in node}


def _property(node: Node, name: str) -> Parts:
    return node.get("properties", {}).get(name, node.get("additionalProperties", ()))


def _types(node: Node) -> list[str] | None:
    """The types that are written for `node`: if it names none, those that its keywords speak of. None is any."""
    if "enum" in node:
        return list({keywords.type_of(value) for value in node["enum"]})
    if "type" in node or "anyOf" in node or "oneOf" in node:
        return node.get("type")
    return [name for name, names in BY_TYPE.items() if not node.keys().isdisjoint(names)] or None


def _differ(one: Node, other: Node) -> bool:
    """Whether it is plain that nothing written for `one` matches `other`."""
    if "enum" in one and "enum" in other:
        return not keywords.common(one["enum"], other["enum"])
    ours, theirs = _types(one), _types(other) if "enum" in other else other.get("type")
    if ours is None or (theirs is not None and not keywords.common_types(ours, theirs)):
        return ours is not None
    if ours != ["object"] or "properties" not in one or one.keys() & {"anyOf", "oneOf", "enum", "minProperties"}:
        return False
    silent = one.keys().isdisjoint(("additionalProperties", "patternProperties", "unevaluatedProperties"))
    lacking = set(other.get("required", ())) - {*one["properties"], *one.get("required", ())}
    forbidden = set(one.get("required", ())) - set(other.get("properties", ()))
    return bool((lacking and (silent or _is_closed(one))) or (forbidden and _is_closed(other)))


def _is_closed(node: Node) -> bool:
    return "patternProperties" not in node and any(
        part.schema is False for part in node.get("additionalProperties", ())
    )


def _any_of(branches: list[partial[Schema]]) -> Schema:
    schemas = []
    for branch in branches:
        try:
            schemas.append(branch())
        except Unsatisfiable:
            continue
    if not schemas:
        raise Unsatisfiable
    return schemas[0] if len(schemas) == 1 else {"anyOf": schemas}
