"""The bodies of /v1/completions and /v1/chat/completions, and what they ask of the model.

An option that would change the answer is either honoured or refused by name. Other fields are accepted and ignored,
and a null is the same as leaving a field out.
"""

from __future__ import annotations

import contextlib
import re
import secrets
from abc import abstractmethod
from typing import Annotated, Any, ClassVar, Literal, TypeVar

import msgspec
from msgspec import Meta

from kvferry_gateway.errors import ApiError, too_long
from kvferry_gateway.model_text import ModelText
from kvferry_protocol.messages import Sampling

MAX_STOPS = 32
MAX_STOP_CHARACTERS = 256
MAX_STOP_TOKENS = 1024
_GREEDY_BELOW = 1e-5  # dividing logits by a smaller temperature can overflow

# Options that are not supported, each with the values at which it does nothing.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "n": (1,),
    "best_of": (1,),
    "echo": (False,),
    "suffix": ("",),
    "logprobs": (),  # false is dropped earlier; 0 asks for the chosen token's logprob
    "top_logprobs": (0,),
    "prompt_logprobs": (),
    "logit_bias": ({},),
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "repetition_penalty": (1,),
    "repeat_penalty": (1,),
    "length_penalty": (1,),
    "min_p": (0,),
    "typical_p": (1,),
    "min_tokens": (0,),
    "response_format": ({"type": "text"},),
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "functions": ([],),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "reasoning_effort": (),
    "verbosity": ("medium",),
    "chat_template_kwargs": ({},),
    "add_generation_prompt": (True,),
    "continue_final_message": (False,),
    "skip_special_tokens": (True,),
    "include_stop_str_in_output": (False,),
    "use_beam_search": (False,),
    "bad_words": ([],),
    "documents": ([],),
    "return_dsa_topk_indices": (False,),
    "return_routed_experts": (False,),
    **dict.fromkeys(("structured_outputs", "guided_json", "guided_regex", "guided_choice", "guided_grammar"), ()),
    **dict.fromkeys(("json_schema", "regex", "ebnf", "grammar", "allowed_token_ids", "logits_processors"), ()),
    **dict.fromkeys(("audio", "web_search_options", "chat_template", "truncate_prompt_tokens", "prompt_embeds"), ()),
}

Positive = Annotated[int, Meta(ge=1)]
Stop = Annotated[str, Meta(max_length=MAX_STOP_CHARACTERS)]


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None


class Body(msgspec.Struct, kw_only=True):
    """What both endpoints take."""

    prompt_field: ClassVar[str]
    default_max_tokens: ClassVar[int | None] = None  # None is the rest of the context

    model: str = ""
    max_tokens: Positive | None = None
    max_completion_tokens: Positive | None = None
    temperature: Annotated[float, Meta(ge=0, le=100)] | None = None
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    top_k: Annotated[int, Meta(ge=-1)] | None = None
    seed: int | None = None
    stop: Stop | Annotated[list[Stop], Meta(max_length=MAX_STOPS)] = []
    stop_token_ids: Annotated[list[int], Meta(max_length=MAX_STOP_TOKENS)] = []
    ignore_eos: bool = False
    stream: bool = False
    stream_options: StreamOptions = msgspec.field(default_factory=StreamOptions)
    return_token_ids: bool = False
    cache_salt: str = ""

    @property
    def stops(self) -> list[str]:
        return [stop for stop in ([self.stop] if isinstance(self.stop, str) else self.stop) if stop]

    @property
    def asked_tokens(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    @abstractmethod
    def tokenize(self, text: ModelText, max_model_len: int) -> list[int]: ...

    def sampling(self, text: ModelText, prompt: list[int], max_model_len: int, vocab_size: int) -> Sampling:
        """Check the request against the model, and fill in the model's defaults."""
        if not prompt:
            raise ApiError("the prompt is empty", param=self.prompt_field)
        _check_vocabulary(prompt, vocab_size, self.prompt_field)
        _check_vocabulary(self.stop_token_ids, vocab_size, "stop_token_ids")
        room = max_model_len - len(prompt)
        asked = self.asked_tokens
        if room < (asked or 1):
            raise too_long(
                f"this model's maximum context length is {max_model_len} tokens, but the prompt has {len(prompt)} and "
                + (f"the answer may have {asked}; shorten it or lower max_tokens" if asked else "leaves no room"),
                self.prompt_field,
            )
        temperature = text.defaults.temperature if self.temperature is None else self.temperature
        top_p = text.defaults.top_p if self.top_p is None else self.top_p
        top_k = text.defaults.top_k if self.top_k is None else self.top_k
        return Sampling(
            max_tokens=asked or min(room, self.default_max_tokens or room, text.defaults.max_new_tokens or room),
            seed=secrets.randbits(63) if self.seed is None else self.seed % 2**63,
            temperature=0.0 if temperature < _GREEDY_BELOW or top_p == 0 else temperature,
            top_p=top_p or 1.0,
            top_k=top_k if 0 < top_k < vocab_size else 0,
            stop_token_ids=frozenset(self.stop_token_ids).union(() if self.ignore_eos else text.eos_ids),
        )


class CompletionBody(Body):
    prompt_field = "prompt"
    default_max_tokens = 16

    prompt: str | list[int | str | list[int]]
    add_special_tokens: bool = True

    def tokenize(self, text: ModelText, max_model_len: int) -> list[int]:
        prompt: Any = self.prompt
        if isinstance(prompt, list) and len(prompt) == 1 and not isinstance(prompt[0], int):
            prompt = prompt[0]
        if isinstance(prompt, str):
            return text.encode(prompt, add_special_tokens=self.add_special_tokens, limit=max_model_len)
        if set(map(type, prompt)) - {int}:
            raise ApiError("a list of several prompts is not supported; send one request for each", param="prompt")
        return prompt


class _Part(msgspec.Struct):
    type: str
    text: str | None = None
    refusal: str | None = None


class _Message(msgspec.Struct):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[_Part] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_call_id: str | None = None
    tool_calls: list[dict[str, Any]] | None = None

    def for_template(self) -> dict[str, Any]:
        if self.content is None and self.role != "assistant":
            raise ApiError(f"a {self.role} message needs content", param="messages")
        message = {name: value for name, value in msgspec.structs.asdict(self).items() if value}
        message["role"] = "system" if self.role == "developer" else self.role
        message["content"] = _join(self.content) if isinstance(self.content, list) else self.content or ""
        for call in self.tool_calls or ():
            # The API carries arguments as JSON text, and templates expect an object.
            with contextlib.suppress(KeyError, TypeError, RecursionError, msgspec.DecodeError):
                call["function"]["arguments"] = msgspec.json.decode(call["function"]["arguments"])
        return message


class ChatBody(Body):
    prompt_field = "messages"

    messages: Annotated[list[_Message], Meta(min_length=1)]
    add_special_tokens: bool = False  # the template writes them

    def tokenize(self, text: ModelText, max_model_len: int) -> list[int]:
        prompt = text.render([message.for_template() for message in self.messages])
        return text.encode(prompt, add_special_tokens=self.add_special_tokens, limit=max_model_len)


AnyBody = TypeVar("AnyBody", bound=Body)


def parse(kind: type[AnyBody], data: bytes) -> AnyBody:
    try:
        fields = msgspec.json.decode(data, type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ApiError(f"the body is not a JSON object: {error}") from error
    fields = {name: value for name, value in fields.items() if value is not None}
    if fields.get("logprobs") is False:
        del fields["logprobs"]
    for name, value in fields.items():
        if name in _UNSUPPORTED and value not in _UNSUPPORTED[name]:
            raise ApiError(f"{name} is not supported; leave it out", code="unsupported_parameter", param=name)
    try:
        return msgspec.convert(fields, kind)
    except msgspec.ValidationError as error:
        field = re.search(r"(?:at `\$\.|required field `(?=\w+`$))(\w+)", str(error))
        raise ApiError(str(error).replace("`$.", "`"), param=field[1] if field else None) from error


def _join(parts: list[_Part]) -> str:
    texts = []
    for part in parts:
        if part.type not in ("text", "refusal"):
            message = f"content parts of type {part.type[:40]!r} are not supported; only text is"
            raise ApiError(message, code="unsupported_parameter", param="messages")
        if (text := getattr(part, part.type)) is None:
            raise ApiError(f"a content part of type {part.type} needs a {part.type} field", param="messages")
        texts.append(text)
    return "\n".join(texts)


def _check_vocabulary(tokens: list[int], vocab_size: int, param: str) -> None:
    for token in (min(tokens, default=0), max(tokens, default=0)):
        if not 0 <= token < vocab_size:
            raise ApiError(f"token id {token} in {param} is outside the vocabulary of {vocab_size} tokens", param=param)
