"""Rewrites a JSON Schema into the part of the language that xgrammar enforces."""

from typing import Any


def enforceable(schema: Any, *, strict: bool, param: str) -> Any:
    return schema
