"""The gateway's OpenAPI document. Request schemas come from the structs that read the requests, so they cannot drift.

Answers are OpenAI's, whose own specification describes them; here they have only their media types.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from importlib.metadata import version
from typing import Any

import msgspec

from kvferry_gateway.access import OPEN_PATHS
from kvferry_gateway.formats import ToolFields
from kvferry_gateway.requests import ChatBody, CompletionBody
from kvferry_gateway.responses import ResponsesBody
from kvferry_gateway.tokenizing import DetokenizeBody, TokenizeOptions

Json = dict[str, Any]
_JSON: Json = {"application/json": {"schema": {"type": "object"}}}
_JSON_OR_EVENTS: Json = _JSON | {"text/event-stream": {}}


class ErrorCause(msgspec.Struct):
    message: str
    type: str
    param: str | None
    code: str | None


class Error(msgspec.Struct):
    error: ErrorCause


@functools.cache
def document(model: str) -> Json:
    """For a gateway that serves `model`."""
    bodies = (ChatBody, CompletionBody, ResponsesBody, DetokenizeBody, ToolFields, TokenizeOptions)
    (error, *_), schemas = msgspec.json.schema_components((Error, *bodies), ref_template="#/components/schemas/{name}")
    fields: dict[type, Json] = {kind: schemas.pop(kind.__name__) for kind in bodies}
    name = {"type": "string", "enum": [model]}

    def body(title: str, *kinds: type, **changes: Json) -> Json:
        """The fields of all `kinds`, which are read from one object. The first says which are refused."""
        properties = {field: schema for kind in kinds for field, schema in fields[kind]["properties"].items()}
        properties.pop("tool_fields", None)
        if "logit_bias" in properties:  # msgspec has no way to say that keys are integers
            properties["logit_bias"]["propertyNames"] = {"pattern": "^(0|[1-9][0-9]*)$"}
        schemas[title] = {
            "type": "object",
            "properties": _honoured(properties | changes | {"model": name}, getattr(kinds[0], "unsupported", {})),
            "required": sorted({*fields[kinds[0]]["required"], *changes}),
        }
        return {"$ref": f"#/components/schemas/{title}"}

    def operation(summary: str, request: Json | None = None, content: Json = _JSON) -> Json:
        failure = {"description": "An error.", "content": {"application/json": {"schema": error}}}
        responses = {"200": {"description": "The answer.", "content": content}, "default": failure}
        if request is None:
            return {"get": {"summary": summary, "responses": responses}}
        request = {"required": True, "content": {"application/json": {"schema": request}}}
        return {"post": {"summary": summary, "requestBody": request, "responses": responses}}

    chat = body("ChatRequest", ChatBody, ToolFields)
    completion = body("CompletionRequest", CompletionBody)
    response = body("ResponseRequest", ResponsesBody)
    schemas["ResponseRequest"]["required"] = ["input"]
    tokenize = [
        body("TokenizeChatRequest", ChatBody, ToolFields, TokenizeOptions),
        body("TokenizePromptRequest", CompletionBody, TokenizeOptions, prompt={"type": "string"}),
    ]
    paths = {
        "/v1/chat/completions": operation("Answer a conversation", chat, _JSON_OR_EVENTS),
        "/v1/completions": operation("Continue prompts", completion, _JSON_OR_EVENTS),
        "/v1/responses": operation("Make a response, and store nothing", response, _JSON_OR_EVENTS),
        "/tokenize": operation("Turn a conversation or a prompt into tokens", {"anyOf": tokenize}),
        "/detokenize": operation("Turn tokens into text", body("DetokenizeRequest", DetokenizeBody)),
        "/v1/models": operation("List the served model"),
        "/v1/models/{name}": operation("Describe the served model")
        | {"parameters": [{"name": "name", "in": "path", "required": True, "schema": name}]},
        "/health": operation("Tell whether a decode worker is connected"),
        "/live": operation("Tell whether the gateway serves, with or without workers"),
        "/metrics": operation("Give Prometheus metrics", content={"text/plain": {}}),
        "/fleet": operation("Describe the workers"),
        "/openapi.json": operation("Give this document"),
    }
    for path in OPEN_PATHS:
        paths[path]["get"]["security"] = []
    for schema in schemas.values():
        schema.pop("description", None)  # docstrings are for those who read the code
    return {
        "openapi": "3.1.0",
        "info": {"title": "kvferry", "version": version("kvferry")},
        "security": [{"key": []}],
        "paths": paths,
        "components": {"schemas": schemas, "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}},
    }


def _honoured(properties: Json, refused: Mapping[str, Any]) -> Json:
    return {name: schema for name, schema in properties.items() if name not in refused}
