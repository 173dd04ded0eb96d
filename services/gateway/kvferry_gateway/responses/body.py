"""The body of /v1/responses. It is a chat's body, whose own fields it fills in from its spellings of them.

So every sampling option of chat works here too. Whatever needs stored state or a hosted tool is refused by name.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from kvferry_gateway.errors import ApiError
from kvferry_gateway.formats import fields as chat
from kvferry_gateway.model_text import ModelText
from kvferry_gateway.requests import MAX_MESSAGES, ChatBody, Positive, Prompt, convert
from kvferry_gateway.responses.items import Item, Json, chat_messages
from kvferry_gateway.unsupported import IN_CHAT, unsupported

# Chat's names for things, and this endpoint's.
_NAMES = {"messages": "input", "response_format": "text.format", "reasoning_effort": "reasoning.effort"}
_STATELESS = "nothing is stored, so send the whole conversation as input"

Metadata = Annotated[
    dict[Annotated[str, Meta(max_length=64)], Annotated[str, Meta(max_length=512)]], Meta(max_length=16)
]


class ResponseTool(msgspec.Struct, omit_defaults=True):
    """A function, as it is offered in `tools` or named in `tool_choice`."""

    type: str
    name: str | None = None
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    defer_loading: bool | None = None

    def for_chat(self, param: str) -> chat.Tool:
        if self.type != "function":
            raise unsupported(f"{param} has type {self.type[:64]!r}; only function tools are supported", param)
        if self.defer_loading:
            raise unsupported(f"{param}.defer_loading is not supported; leave it out", f"{param}.defer_loading")
        if self.name is None:
            raise ApiError(f"{param} needs the field name, beside its type", param=f"{param}.name")
        return chat.Tool(function=chat.Function(self.name, self.description, self.parameters, self.strict))


class ResponseToolChoice(ResponseTool):
    mode: Literal["auto", "required"] | None = None
    tools: list[ResponseTool] | None = None

    def for_chat(self, param: str) -> chat.ToolChoice:
        if self.type != "allowed_tools":
            return chat.ToolChoice(function=super().for_chat(param).function)
        if self.mode is None or self.tools is None:
            raise ApiError(f"{param} of type allowed_tools needs the fields mode and tools", param=param)
        allowed = chat.AllowedTools(self.mode, _chat_tools(self.tools, f"{param}.tools"))
        return chat.ToolChoice(self.type, allowed_tools=allowed)


class TextFormat(msgspec.Struct, omit_defaults=True):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    description: str | None = None
    schema: dict[str, Any] | None = None
    strict: bool | None = None

    def __post_init__(self) -> None:
        if self.type == "json_schema":
            if self.schema is None:
                raise ApiError("text.format of type json_schema needs the field schema", param="text.format.schema")
            self.name = self.name or "response"  # the reply repeats the format, and clients expect a name in it

    def for_chat(self) -> Json:
        if self.type == "json_schema":
            return {"type": self.type, "json_schema": {"schema": self.schema, "strict": self.strict}}
        return {"type": self.type, "schema": self.schema}


class TextOptions(msgspec.Struct):
    format: TextFormat | None = None
    verbosity: str | None = None


class ReasoningOptions(msgspec.Struct):
    effort: chat.Effort | None = None
    context: str | None = None
    mode: str | None = None
    # OpenRouter's
    enabled: bool | None = None
    exclude: bool | None = None
    max_tokens: int | None = None


class PromptCacheOptions(msgspec.Struct):
    prewarm: bool | None = None


class ResponsesBody(ChatBody, kw_only=True):
    unsupported = {  # noqa: RUF012
        **{name: harmless for name, harmless in IN_CHAT.items() if name != "reasoning"},
        **dict.fromkeys((*_NAMES, "prompt", "moderation"), ()),
        **dict.fromkeys(("functions", "function_call", "context_management"), ([],)),
        **dict.fromkeys(("background", "return_dsa_topk_indices", "return_routed_experts"), (False,)),
        "captures_start": (0,),
        "truncation": ("disabled",),
        "n": (1,),
    }
    prompt_field = "input"

    input: str | Annotated[list[Item], Meta(min_length=1, max_length=MAX_MESSAGES)] | None = None
    instructions: str | None = None
    max_output_tokens: Positive | None = None
    tools: Annotated[list[ResponseTool], Meta(max_length=chat.MAX_TOOLS)] = msgspec.field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] | ResponseToolChoice = "auto"
    parallel_tool_calls: bool | None = None
    text: TextOptions = msgspec.field(default_factory=TextOptions)
    reasoning: ReasoningOptions = msgspec.field(default_factory=ReasoningOptions)
    include: list[str] = msgspec.field(default_factory=list)
    metadata: Metadata = msgspec.field(default_factory=dict)
    prompt_cache_options: PromptCacheOptions = msgspec.field(default_factory=PromptCacheOptions)
    previous_response_id: str | None = None
    conversation: str | dict[str, Any] | None = None
    messages: list[Any] = msgspec.field(default_factory=list)

    def __post_init__(self) -> None:
        self._refuse()
        items = [Item(role="user", content=self.input)] if isinstance(self.input, str) else self.input
        if items is None:
            raise ApiError("input is missing; give text or a list of items", param="input")
        instructions = [Item(role="system", content=self.instructions)] if self.instructions else []
        answer_format = self.text.format and self.text.format.for_chat()
        spelled = convert(ChatBody, {"messages": chat_messages(instructions + items), "response_format": answer_format})
        self.messages, self.response_format = spelled.messages, spelled.response_format
        choice = self.tool_choice
        self.tool_fields = chat.ToolFields(
            tools=_chat_tools(self.tools, "tools"),
            tool_choice=choice.for_chat("tool_choice") if isinstance(choice, ResponseToolChoice) else choice,
            parallel_tool_calls=self.parallel_tool_calls,
            reasoning_effort=self.reasoning.effort,
        )
        self.max_completion_tokens = self.max_output_tokens or self.max_completion_tokens
        self.logprobs = self.logprobs or self.top_logprobs > 0 or "message.output_text.logprobs" in self.include
        super().__post_init__()

    def prompts(self, text: ModelText, max_model_len: int) -> Iterator[Prompt]:
        try:
            yield from super().prompts(text, max_model_len)
        except ApiError as error:
            if error.param is None:
                raise
            param = _NAMES.get(error.param.partition("[")[0]) or error.param.replace("].function", "]")
            message = str(error).replace(error.param, param, 1)
            raise ApiError(message, status=error.status, code=error.code, param=param) from error

    def _refuse(self) -> None:
        """What the table above cannot hold: nested options, and those whose error should tell the way out."""
        for param, refused, way_out in (
            ("previous_response_id", self.previous_response_id, _STATELESS),
            ("conversation", self.conversation, _STATELESS),
            ("text.verbosity", self.text.verbosity not in (None, "medium"), "ask for it in the instructions"),
            ("reasoning.mode", self.reasoning.mode not in (None, "standard"), "leave it out"),
            ("reasoning.context", self.reasoning.context not in (None, "auto"), "the chat template decides it"),
            ("reasoning.enabled", self.reasoning.enabled is not None, "set reasoning.effort"),
            ("reasoning.exclude", self.reasoning.exclude, "skip the output's reasoning items"),
            ("reasoning.max_tokens", self.reasoning.max_tokens is not None, "set reasoning.effort"),
            ("prompt_cache_options.prewarm", self.prompt_cache_options.prewarm, "set max_output_tokens to 1"),
        ):
            if refused:
                raise unsupported(f"{param} is not supported; {way_out}", param)


def _chat_tools(tools: list[ResponseTool], param: str) -> list[chat.Tool]:
    return [tool.for_chat(f"{param}[{index}]") for index, tool in enumerate(tools)]
