"""Turns Python's arguments into the body that an HTTP client would send, so that the same code checks both."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from pydantic import BaseModel

from kvferry.offline.settings import check_names
from kvferry_gateway.errors import ApiError
from kvferry_gateway.formats import ToolFields
from kvferry_gateway.requests import Body, ChatBody, CompletionBody, parse
from kvferry_protocol.messages import MAX_LOGPROBS

OPTIONS = frozenset(
    {*CompletionBody.__struct_fields__, *ChatBody.__struct_fields__, *ToolFields.__struct_fields__, "prompt_logprobs"}
    - {"model", "prompt", "messages", "tool_fields", "stream", "stream_options"}
)


class SamplingParams:
    """Options of `generate` and `chat`: the fields of an HTTP request, and `prompt_logprobs`.

    Names are checked here, and values when they meet a model. An option that was not given reads as None.
    """

    def __init__(self, **options: Any) -> None:
        check_names(options, OPTIONS, "an option of generate or chat")
        vars(self).update(options)

    def __getattr__(self, name: str) -> Any:
        if name not in OPTIONS:
            raise AttributeError(f"SamplingParams has no option {name!r}")
        return None

    def __setattr__(self, name: str, value: Any) -> None:
        SamplingParams.__init__(self, **{name: value})

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SamplingParams) and vars(self) == vars(other)

    def __repr__(self) -> str:
        return f"SamplingParams({', '.join(f'{name}={value!r}' for name, value in vars(self).items())})"


Params = SamplingParams | Iterable[SamplingParams] | None


class Ask(NamedTuple):
    """A body, and which parts of its answer the caller wants. Prompt logprobs come by way of an echo."""

    body: Body
    echo: bool
    logprobs: int | None
    prompt_logprobs: int | None


class _EndlessBody(CompletionBody):
    """For `max_tokens=None`, which in vLLM's Python API is the rest of the context."""

    default_max_tokens = None  # type: ignore[assignment]


def options_for_each(params: Params, keywords: Mapping[str, Any], count: int) -> list[dict[str, Any]]:
    """Keywords win over `params`."""
    common = vars(SamplingParams(**keywords))
    if params is None or isinstance(params, SamplingParams):
        return [vars(params or SamplingParams()) | common] * count
    several = list(params) if isinstance(params, Iterable) and not isinstance(params, Mapping) else [params]
    if not all(isinstance(each, SamplingParams) for each in several):
        raise TypeError("sampling_params must be a kvferry.SamplingParams, or a list with one for each input")
    if len(several) != count:
        raise ValueError(f"there are {count} inputs but {len(several)} SamplingParams; give one, or one for each")
    return [vars(each) | common for each in several]


def prompts_in(given: Any) -> list[Any]:
    items = _items(given, "prompts")
    return [items] if items and all(isinstance(_listed(item), int) for item in items) else items


def chats_in(given: Any) -> list[Any]:
    items = _items(given, "messages")
    return [items] if items and isinstance(items[0], Mapping | BaseModel) else items


def completion(prompt: Any, options: Mapping[str, Any]) -> Ask:
    if isinstance(prompt, Mapping) and list(prompt) in (["prompt"], ["prompt_token_ids"]):
        if isinstance(prompt.get("prompt_token_ids"), str):  # as from a CSV file; it would pass for a text prompt
            raise ApiError("prompt_token_ids is a string; give a list of token ids", param="prompt")
        (prompt,) = prompt.values()
    prompt = _listed(prompt)
    if not isinstance(prompt, str | list | tuple) or (
        not isinstance(prompt, str) and any(type(_listed(token)) is not int for token in prompt)
    ):
        raise ApiError("a prompt is a string or a list of token ids; give messages to chat()", param="prompt")
    echo, logprobs = options.get("echo") or False, _alternatives(options, "logprobs")
    prompt_logprobs = _alternatives(options, "prompt_logprobs")
    if prompt_logprobs is None and echo:
        prompt_logprobs = logprobs
    fields = {**options, "prompt": prompt, "prompt_logprobs": None, "logprobs": _most(logprobs, prompt_logprobs)}
    fields["echo"] = echo or prompt_logprobs is not None
    kind = _EndlessBody if options.get("max_tokens", 0) is None else CompletionBody
    return Ask(parse(kind, _json(fields)), echo, logprobs, prompt_logprobs)


def chat(messages: Any, options: Mapping[str, Any]) -> Ask:
    if not isinstance(messages, list | tuple):
        example = '[{"role": "user", "content": "Hello"}]'
        raise ApiError(f"a conversation is a list of messages, such as {example}", param="messages")
    logprobs, top = _alternatives(options, "logprobs"), _alternatives(options, "top_logprobs")
    if logprobs is not None or top:
        logprobs = _most(logprobs, top)
    prompt_logprobs = _alternatives(options, "prompt_logprobs")
    most = _most(logprobs, prompt_logprobs)
    fields = {**options, "messages": messages, "prompt_logprobs": None}
    body = parse(ChatBody, _json(fields | {"logprobs": most is not None, "top_logprobs": most}))
    body.echo = prompt_logprobs is not None
    return Ask(body, False, logprobs, prompt_logprobs)


def _items(given: Any, name: str) -> list[Any]:
    if isinstance(given, str | Mapping):
        return [given]
    if isinstance(given, bytes) or not isinstance(given, Iterable):
        raise TypeError(f"{name} must be one input or a list of them, not {type(given).__name__}")
    return list(_listed(given))


def _listed(value: Any) -> Any:
    """NumPy's, pandas' and torch's arrays and numbers as Python's."""
    return value.tolist() if hasattr(value, "tolist") else value


def _alternatives(options: Mapping[str, Any], name: str) -> int | None:
    value = _listed(options.get(name))
    if value is None or isinstance(value, bool):
        return 0 if value else None
    if not isinstance(value, int) or not 0 <= value <= MAX_LOGPROBS:
        raise ApiError(f"{name} must be a whole number from 0 to {MAX_LOGPROBS}", param=name)
    return value


def _most(*counts: int | None) -> int | None:
    return max((count for count in counts if count is not None), default=None)


def _is_model_class(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, BaseModel)


def _json(fields: dict[str, Any]) -> bytes:
    if _is_model_class(model := fields.get("response_format")):
        fields["response_format"] = {"type": "json_schema", "json_schema": {"name": "answer", "schema": model}}
    if isinstance(biases := fields.get("logit_bias"), Mapping):
        fields["logit_bias"] = {_listed(token): bias for token, bias in biases.items()}
    members = []
    for name, value in fields.items():
        try:
            members.append(b'"%b":%b' % (name.encode(), _ENCODER.encode(value).encode()))
        except (TypeError, ValueError, RecursionError) as error:
            raise ApiError(f"{name} cannot be written as JSON: {error}", param=name) from error
    return b"{%b}" % b",".join(members)


def _plain(value: Any) -> Any:
    if _is_model_class(value):
        return value.model_json_schema()
    if isinstance(value, BaseModel):
        return value.model_dump(mode="json", exclude_none=True)
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, set | frozenset):
        return list(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"it holds an object of type {type(value).__name__}")


# msgspec would write a NaN as null and bytes as base64, and so let both pass for something else.
_ENCODER = json.JSONEncoder(ensure_ascii=False, allow_nan=False, default=_plain)
