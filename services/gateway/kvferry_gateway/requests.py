"""The bodies of /v1/completions and /v1/chat/completions, and the prompts that they stand for.

An option that would change the answer is either honoured or refused by name. Other fields are accepted and ignored,
and a null is the same as leaving a field out. Numbers are held to the ranges of `Sampling`, since a worker drops the
connection that sends it anything else.
"""

from __future__ import annotations

import re
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Protocol, TypeVar

import msgspec
from msgspec import Meta

from kvferry_gateway import json_bounds
from kvferry_gateway.errors import ApiError
from kvferry_gateway.formats import ToolFields, Turn
from kvferry_gateway.model_text import ModelText
from kvferry_gateway.structured import Format, Structured
from kvferry_gateway.unsupported import IN_CHAT, IN_COMPLETIONS, Unsupported, refuse, unsupported
from kvferry_protocol.messages import Alternatives, Bias, CaptureKind, Count, Penalty, RepetitionPenalty, Temperature

MAX_STOPS = 32
MAX_STOP_CHARACTERS = 256
MAX_STOP_TOKENS = 1024
MAX_BIASES = 1024
MAX_N = 128
MAX_MESSAGES = 2**15
MAX_TOKEN_IDS = 2**22
MAX_CHOICES = 1024  # over all prompts
_FUNCTION_CALL_ID = "function0"  # the older API has no ids, since a result answers the one call before it

Positive = Annotated[int, Meta(ge=1)]
Share = Annotated[float, Meta(ge=0, le=1)]
Stop = Annotated[str, Meta(max_length=MAX_STOP_CHARACTERS)]


class Prompt(NamedTuple):
    tokens: list[int]
    text: str | None = None  # if it came as text
    grammar: Format | None = None
    turn: Turn | None = None  # of a chat


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class Body(Structured, kw_only=True):
    """What both endpoints take."""

    unsupported: ClassVar[Unsupported]
    prompt_field: ClassVar[str]
    default_max_tokens: ClassVar[int | None] = None  # None is the rest of the context

    model: str = ""
    n: Annotated[int, Meta(ge=1, le=MAX_N)] = 1
    best_of: int = 1
    echo: bool = False
    max_tokens: Annotated[int, Meta(ge=0)] | None = None
    max_completion_tokens: Positive | None = None
    min_tokens: Count = 0
    temperature: Temperature | None = None
    do_sample: bool | None = None
    top_p: Share | None = None
    top_k: Annotated[int, Meta(ge=-1)] | None = None
    min_p: Share | None = None
    repetition_penalty: RepetitionPenalty | None = None
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    logit_bias: Annotated[dict[int, Bias], Meta(max_length=MAX_BIASES)] = msgspec.field(default_factory=dict)
    seed: int | None = None
    stop: Stop | Annotated[list[Stop], Meta(max_length=MAX_STOPS)] = ""
    stop_token_ids: Annotated[list[int], Meta(max_length=MAX_STOP_TOKENS)] = msgspec.field(default_factory=list)
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    stream: bool = False
    stream_options: StreamOptions = msgspec.field(default_factory=StreamOptions)
    return_token_ids: bool = False
    return_dsa_topk_indices: bool = False
    return_routed_experts: bool = False
    captures_start: Count = 0
    cache_salt: str = ""

    def __post_init__(self) -> None:
        if self.best_of not in (1, self.n):
            raise unsupported("best_of is not supported; ask for n choices with logprobs, and pick one", "best_of")
        if self.asked_tokens == 0 and not self.echo:
            raise ApiError("max_tokens must be at least 1, unless echo is set", param="max_tokens")

    def as_body(self) -> Body:
        return self

    @property
    def stops(self) -> list[str]:
        return [stop for stop in ([self.stop] if isinstance(self.stop, str) else self.stop) if stop]

    @property
    def captures(self) -> dict[CaptureKind, int]:
        """The kinds asked for, each with the position of its first row."""
        captures: dict[CaptureKind, int] = {}
        if self.return_dsa_topk_indices:
            captures["dsa_topk_indices"] = self.captures_start
        if self.return_routed_experts:
            captures["routed_experts"] = self.captures_start
        return captures

    @property
    def asked_tokens(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    @property
    @abstractmethod
    def alternatives(self) -> int | None:
        """How many come with each token's logprob, or None if logprobs were not asked for."""

    @property
    @abstractmethod
    def continues_prompt(self) -> bool:
        """Whether the answer goes on with the prompt's text, and does not start one of its own."""

    @abstractmethod
    def prompts(self, text: ModelText, max_model_len: int) -> Iterator[Prompt]: ...


class CompletionBody(Body):
    unsupported = IN_COMPLETIONS
    prompt_field = "prompt"
    default_max_tokens = 16
    most_token_ids: ClassVar[int] = MAX_TOKEN_IDS

    prompt: str | list[int | str | list[int]]
    logprobs: Alternatives | bool | None = None
    add_special_tokens: bool = True

    @property
    def alternatives(self) -> int | None:
        return None if self.logprobs is None or self.logprobs is False else int(self.logprobs)

    @property
    def continues_prompt(self) -> bool:
        return True

    def prompts(self, text: ModelText, max_model_len: int) -> Iterator[Prompt]:
        several = isinstance(self.prompt, list) and not _all_ids(self.prompt)
        prompts: Any = self.prompt if several else [self.prompt]
        if (choices := len(prompts) * self.n) > MAX_CHOICES:
            message = f"prompts times n is {choices}, and a request may have {MAX_CHOICES} choices; send several"
            raise ApiError(message, param="prompt")
        grammar = self.answer_format()
        for prompt in prompts:
            if isinstance(prompt, int):
                raise ApiError("prompt mixes token ids with whole prompts", param="prompt")
            if isinstance(prompt, str):
                tokens = text.encode(prompt, add_special_tokens=self.add_special_tokens, limit=max_model_len)
                yield Prompt(tokens, prompt, grammar)
            else:
                yield Prompt(prompt, None, grammar)


class _Part(msgspec.Struct):
    type: str
    text: str | None = None
    refusal: str | None = None


class _Function(msgspec.Struct):
    name: str
    arguments: str | dict[str, Any] | None = None


class _Call(msgspec.Struct):
    function: _Function
    id: str | None = None


class _Message(msgspec.Struct):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[_Part] | None = None
    name: str | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_call_id: str | None = None
    tool_calls: list[_Call] | None = None
    function_call: _Function | None = None
    audio: Any = None
    images: Any = None  # where Ollama's clients put them

    def for_template(self) -> dict[str, Any]:
        for name in ("audio", "images"):
            if getattr(self, name):
                raise unsupported(f"a message's {name} field is not supported; only text is", "messages")
        if self.content is None and self.role not in ("assistant", "function"):
            raise ApiError(f"a {self.role} message needs content", param="messages")
        calls = self.tool_calls or ([_Call(self.function_call, _FUNCTION_CALL_ID)] if self.function_call else [])
        optional = {
            "name": self.name,
            "reasoning_content": self.reasoning_content or self.reasoning,
            "tool_call_id": _FUNCTION_CALL_ID if self.role == "function" else self.tool_call_id,
            "tool_calls": [{"id": call.id or "", "function": msgspec.structs.asdict(call.function)} for call in calls],
        }
        return {
            "role": {"developer": "system", "function": "tool"}.get(self.role, self.role),
            "content": _join(self.content) if isinstance(self.content, list) else self.content or self.refusal or "",
            **{name: value for name, value in optional.items() if value},
        }


class ChatBody(Body):
    unsupported = IN_CHAT
    prompt_field = "messages"

    messages: Annotated[list[_Message], Meta(min_length=1, max_length=MAX_MESSAGES)]
    # A struct can inherit fields from only one base, so `parse` gathers these from the body's top level.
    tool_fields: ToolFields = msgspec.field(default_factory=ToolFields)
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    chat_template_kwargs: dict[str, Any] = msgspec.field(default_factory=dict)
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    add_special_tokens: bool = False  # the template writes them

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.top_logprobs and not self.logprobs:
            raise ApiError("top_logprobs needs logprobs to be true", param="top_logprobs")
        if self.continue_final_message and self.add_generation_prompt:
            message = "continue_final_message and add_generation_prompt cannot both be true"
            raise ApiError(message, param="continue_final_message")

    @property
    def alternatives(self) -> int | None:
        return self.top_logprobs if self.logprobs else None

    @property
    def continues_prompt(self) -> bool:
        return self.continue_final_message

    def prompts(self, text: ModelText, max_model_len: int) -> Iterator[Prompt]:
        text.check_variables(self.chat_template_kwargs)
        turn = text.dialect.turn(self.tool_fields, self.answer_format())
        messages, variables = turn.template_input([message.for_template() for message in self.messages])
        prompt = text.render(
            messages,
            variables | self.chat_template_kwargs,
            add_generation_prompt=self.add_generation_prompt is not False and not self.continue_final_message,
            continue_final_message=self.continue_final_message,
            param=self.prompt_field,
        )
        turn.rendered(prompt)
        tokens = text.encode(prompt, add_special_tokens=self.add_special_tokens, limit=max_model_len)
        yield Prompt(tokens, prompt, turn.grammar(), turn)


class EndpointBody(Protocol):
    """What an endpoint reads: a `Body`, or a struct of its own that stands for one."""

    def as_body(self) -> Body: ...


Parsed = TypeVar("Parsed")


def read_fields(data: bytes | Mapping[str, Any], most_token_ids: int = 0) -> dict[str, Any]:
    """The fields that are not null, with 1.0 as 1, as in JSON Schema. A mapping must hold only what JSON could have."""
    try:
        if isinstance(data, bytes):
            many_ids = json_bounds.check(data, "the body", token_ids=most_token_ids)
            data = _with_ids(data) if many_ids else msgspec.json.decode(data, type=dict[str, Any])
        else:
            msgspec.json.encode(data)
    except (msgspec.DecodeError, ValueError, TypeError, RecursionError) as error:
        raise ApiError(f"the body is not a JSON object: {error}") from error
    return {
        name: int(value) if isinstance(value, float) and value.is_integer() else value
        for name, value in data.items()
        if value is not None
    }


def parse(kind: type[Parsed], data: bytes | Mapping[str, Any]) -> Parsed:
    """Any struct can be read. It may have the class variables `unsupported` and `most_token_ids`."""
    return convert(kind, read_fields(data, getattr(kind, "most_token_ids", 0)))


def convert(kind: type[Parsed], fields: dict[str, Any]) -> Parsed:
    refuse(fields, getattr(kind, "unsupported", {}))
    try:
        return msgspec.convert(fields | {"tool_fields": fields}, kind, str_keys=True)
    except msgspec.ValidationError as error:
        message = str(error).replace("`$.tool_fields.", "`$.")
        field = re.search(r"(?:(?:at|in) `\$\.|required field `(?=\w+`$))(\w+)", message)
        # The message may quote the client's text, which must not become `param`, since that is logged.
        known = (*getattr(kind, "__struct_fields__", ()), *ToolFields.__struct_fields__)
        raise ApiError(message.replace("`$.", "`"), param=field[1] if field and field[1] in known else None) from error


def _with_ids(data: bytes) -> dict[str, Any]:
    """Only token ids may be so many."""
    fields = msgspec.json.decode(data, type=dict[str, msgspec.Raw])
    name = "prompt" if "prompt" in fields else "tokens"
    ids = json_bounds.decode_ids(bytes(fields[name])) if name in fields else None
    if ids is not None:
        del fields[name]
    json_bounds.check(rest := msgspec.json.encode(fields), "besides token ids, the body")
    return msgspec.json.decode(rest) | ({} if ids is None else {name: ids})


def _all_ids(prompt: list[Any]) -> bool:
    """A piece at a time, since each call holds the GIL."""
    return all(set(map(type, prompt[start : start + 2**16])) == {int} for start in range(0, len(prompt), 2**16))


def _join(parts: list[_Part]) -> str:
    texts = []
    for part in parts:
        if part.type not in ("text", "refusal"):
            raise unsupported(f"content parts of type {part.type[:40]!r} are not supported; only text is", "messages")
        if (text := getattr(part, part.type)) is None:
            raise ApiError(f"a content part of type {part.type} needs a {part.type} field", param="messages")
        texts.append(text)
    return "\n".join(texts)
