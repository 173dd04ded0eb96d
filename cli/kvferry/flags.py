"""Turns a settings model into flags and `KVFERRY_*` variables, and settings back into variables.

Values stay text until pydantic reads them, so a flag, a variable and a resource's field accept the same things.
"""

from __future__ import annotations

import inspect
import json
from collections.abc import Collection, Mapping
from typing import Any, Literal, TypeVar, get_args, get_origin

import typer
from pydantic import SecretStr, ValidationError
from pydantic.fields import FieldInfo

from kvferry_protocol.errors import SetupError
from kvferry_protocol.settings import Settings, env_name

S = TypeVar("S", bound=Settings)


def flag_name(field: str) -> str:
    return "--" + field.replace("_", "-")


def parameters(model: type[Settings], without: Collection[str] = ()) -> list[inspect.Parameter]:
    """One typer option for each field. An option that is not given is None, which leaves the default to the model."""
    return [_parameter(name, field) for name, field in model.model_fields.items() if name not in without]


def parse(model: type[S], values: Mapping[str, Any]) -> S:
    given = {name: value for name, value in values.items() if value is not None}
    try:
        return model.model_validate(given)
    except ValidationError as error:
        raise SetupError("; ".join(_explain(problem) for problem in error.errors())) from error


def variables(values: Mapping[str, Any]) -> dict[str, str]:
    """The environment from which a command reads these values back."""
    return {env_name(name): _text(name, value) for name, value in values.items() if value is not None}


def _parameter(name: str, field: FieldInfo) -> inspect.Parameter:
    kind: Any = str | None
    if field.annotation is bool:
        kind = bool | None
    elif get_origin(field.annotation) is list:
        kind = list[str] | None
    option = typer.Option(
        None, flag_name(name), envvar=env_name(name), metavar=_metavar(name, field), help=_help(field)
    )
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=option, annotation=kind)


def _metavar(name: str, field: FieldInfo) -> str | None:
    if field.annotation is bool:
        return None
    if get_origin(field.annotation) is Literal:
        return "|".join(map(str, get_args(field.annotation)))
    if {int, float} & {field.annotation, *get_args(field.annotation)}:
        return "N"
    return name.rpartition("_")[2].upper()


def _help(field: FieldInfo) -> str:
    if field.is_required():
        return f"{field.description} Required."
    if type(field.default) in (str, int, float):
        return f"{field.description} Default: {field.default}."
    return field.description or ""


def _explain(problem: Mapping[str, Any]) -> str:
    message = problem["msg"].removeprefix("Value error, ")
    if not problem["loc"]:
        return message
    field = problem["loc"][0]
    if problem["type"] == "missing":
        return f"{flag_name(field)} (or {env_name(field)}) is required"
    return f"{flag_name(field)} (or {env_name(field)}): {message[0].lower()}{message[1:]}"


def _text(name: str, value: object) -> str:
    if isinstance(value, SecretStr):
        return value.get_secret_value()
    if isinstance(value, list):
        items = [_text(name, item) for item in value]
        if any(len(item.split()) > 1 for item in items):  # it would be read back as several
            raise SetupError(f"{flag_name(name)} cannot contain whitespace; repeat the flag to give several")
        return " ".join(items)
    return value if isinstance(value, str) else json.dumps(value)
