"""Generates the CustomResourceDefinition from the spec. `python -m kvferry_operator.crd` prints it."""

from __future__ import annotations

import json

import yaml
from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema

from kvferry_operator.owner import LONGEST_NAME
from kvferry_operator.report import Status
from kvferry_operator.spec import GROUP, KIND, NO_STORED_DEFAULT, PLURAL, VERSION, Manifest, Spec
from kvferry_protocol.sizes import _SIZE, parse_size

_COLUMNS = [
    ("Ready", "string", '.status.conditions[?(@.type=="Ready")].status'),
    ("Reason", "string", '.status.conditions[?(@.type=="Ready")].reason'),
    ("Prefill", "integer", ".status.prefill.readyReplicas"),
    ("Decode", "integer", ".status.decode.readyReplicas"),
    ("URL", "string", ".status.url"),
    ("Age", "date", ".metadata.creationTimestamp"),
]
_WIDE_COLUMNS = [
    ("Gateways", "integer", ".status.gateway.readyReplicas"),
    ("Message", "string", '.status.conditions[?(@.type=="Ready")].message'),
]


class _Generator(GenerateJsonSchema):
    def function_before_schema(self, schema: core_schema.BeforeValidatorFunctionSchema) -> JsonSchemaValue:
        if schema["function"]["function"] is parse_size:
            return {"x-kubernetes-int-or-string": True, "pattern": rf"^\s*(?i:{_SIZE.pattern})\s*$"}
        return super().function_before_schema(schema)

    def nullable_schema(self, schema: core_schema.NullableSchema) -> JsonSchemaValue:
        return self.generate_inner(schema["schema"])  # The API server drops nulls.


def _structural(schema: Manifest, definitions: Manifest, store_defaults: bool) -> Manifest:
    """Rewrite JSON Schema as the subset of OpenAPI 3.0 that Kubernetes takes."""
    if "$ref" in schema:
        schema = definitions[schema["$ref"].rpartition("/")[2]] | schema
    result = {key: value for key, value in schema.items() if key not in ("$ref", "$defs", "title", "default")}
    store_defaults &= not result.pop(NO_STORED_DEFAULT, False)
    if isinstance(default := schema.get("default"), str | int | float):
        result["description"] += f" Default: {json.dumps(default)}."
        if store_defaults:
            result["default"] = default
    # pydantic leaves the bound under its own name where a validator comes before it.
    if (bound := result.pop("gt", result.get("exclusiveMinimum"))) is not None:
        result |= {"minimum": bound, "exclusiveMinimum": True}
    if "items" in result:
        result["items"] = _structural(result["items"], definitions, store_defaults)
    if "properties" in result:
        parts = {name: _structural(part, definitions, store_defaults) for name, part in result["properties"].items()}
        result["properties"] = parts
        if default is not None and any("default" in part for part in parts.values()):
            result["default"] = {}  # The API server fills in only objects that are there.
    match result.pop("additionalProperties", False):
        case True:
            result["x-kubernetes-preserve-unknown-fields"] = True
        case dict(values):
            result["additionalProperties"] = _structural(values, definitions, store_defaults)
    return result


def _schema(model: type[BaseModel], description: str, *, store_defaults: bool) -> Manifest:
    schema = model.model_json_schema(schema_generator=_Generator)
    return _structural(schema, schema["$defs"], store_defaults) | {"description": description}


def definition() -> Manifest:
    schema = {
        "type": "object",
        "description": "A language model served by prefill and decode pods behind an OpenAI-compatible gateway.",
        "required": ["spec"],
        "properties": {
            "spec": _schema(Spec, "The service that is wanted.", store_defaults=True),
            "status": _schema(Status, "The service as the operator last saw it.", store_defaults=False),
        },
        "x-kubernetes-validations": [
            {
                "rule": f"self.metadata.name.matches('^[a-z][-a-z0-9]{{0,{LONGEST_NAME - 1}}}$')",
                "message": f"metadata.name names Services, so it must start with a letter, hold no dot and have at "
                f"most {LONGEST_NAME} characters",
            }
        ],
    }
    version = {
        "name": VERSION,
        "served": True,
        "storage": True,
        "subresources": {
            "status": {},
            "scale": {
                "specReplicasPath": ".spec.decode.replicas",
                "statusReplicasPath": ".status.decode.replicas",
                "labelSelectorPath": ".status.selector",
            },
        },
        "additionalPrinterColumns": [
            {"name": name, "type": kind, "jsonPath": path, "priority": priority}
            for priority, columns in enumerate((_COLUMNS, _WIDE_COLUMNS))
            for name, kind, path in columns
        ],
        "schema": {"openAPIV3Schema": schema},
    }
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{PLURAL}.{GROUP}"},
        "spec": {
            "group": GROUP,
            "scope": "Namespaced",
            "names": {"kind": KIND, "plural": PLURAL, "singular": KIND.lower(), "shortNames": ["kvf"]},
            "versions": [version],
        },
    }


def as_yaml() -> str:
    unshared = json.loads(json.dumps(definition()))  # Shared parts would be written as YAML anchors.
    header = "# Generated from operator/kvferry_operator/spec.py by crds/generate. Do not edit.\n"
    return header + yaml.safe_dump(unshared, sort_keys=False, width=120)


if __name__ == "__main__":
    print(as_yaml(), end="")
