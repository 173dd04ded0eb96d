"""The request's fields for tools and reasoning, and the one checked form that their several spellings come to."""

from __future__ import annotations

import re
from typing import Annotated, Any, Literal, NamedTuple

import msgspec

from kvferry_gateway.errors import ApiError

MAX_TOOLS = 512
_NAME = re.compile(r"[\w.:/-]{1,128}")

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class Function(msgspec.Struct):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None

    @property
    def schema(self) -> dict[str, Any]:
        if not self.parameters:
            return {"type": "object", "properties": {}, "additionalProperties": False}
        return self.parameters if self.parameters.keys() & {"type", "$ref"} else {"type": "object", **self.parameters}

    def shown(self) -> dict[str, Any]:
        """As templates expect a tool: some fail on one without a description or parameters."""
        parameters = self.parameters or {"type": "object", "properties": {}}
        function = {"name": self.name, "description": self.description or "", "parameters": parameters}
        return {"type": "function", "function": function}


class Tool(msgspec.Struct):
    type: str = "function"
    function: Function | None = None


class AllowedTools(msgspec.Struct):
    mode: Literal["auto", "required"]
    tools: list[Tool]


class ToolChoice(Tool):
    allowed_tools: AllowedTools | None = None


class Offer(NamedTuple):
    shown: list[Function]  # what the prompt describes
    callable: dict[str, Function]  # by where the request has their parameters, for errors to name
    required: bool
    parallel: bool

    @property
    def enforced(self) -> bool:
        """Whether the request promises something of the calls that only a grammar can ensure."""
        narrowed = not self.parallel or len(self.callable) < len(self.shown)
        return bool(self.callable) and (self.required or narrowed or any(f.strict for f in self.callable.values()))


class ToolFields(msgspec.Struct, kw_only=True):
    tools: Annotated[list[Tool], msgspec.Meta(max_length=MAX_TOOLS)] | None = None
    tool_choice: Literal["auto", "none", "required"] | ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    functions: Annotated[list[Function], msgspec.Meta(max_length=MAX_TOOLS)] | None = None
    function_call: Literal["auto", "none"] | Function | None = None
    reasoning_effort: Effort | None = None

    def offer(self, *, parallel_by_default: bool = True) -> Offer:
        choice: str | ToolChoice | Function | None
        if self.functions:
            if self.tools or self.tool_choice:
                raise ApiError("functions cannot be given with tools or tool_choice; use those", param="functions")
            choice, param = self.function_call, "function_call"
            functions = {f"functions[{index}]": function for index, function in enumerate(self.functions)}
        else:
            if isinstance(self.function_call, Function):
                raise ApiError("function_call needs functions; with tools, use tool_choice", param="function_call")
            choice, param = self.tool_choice or self.function_call, "tool_choice"
            functions = {
                f"tools[{index}].function": _function(tool, f"tools[{index}]")
                for index, tool in enumerate(self.tools or ())
            }
        names = _names(functions)
        if choice == "none":
            return Offer([], {}, required=False, parallel=False)

        parallel = parallel_by_default if self.parallel_tool_calls is None else self.parallel_tool_calls
        # The older form of the answer has room for one call.
        allowed, parallel = names, parallel and not self.functions
        if isinstance(choice, ToolChoice) and choice.type == "allowed_tools":
            if not choice.allowed_tools:
                raise ApiError("tool_choice of type allowed_tools needs the field allowed_tools", param=param)
            allowed = {_function(tool, param).name for tool in choice.allowed_tools.tools}
            choice = choice.allowed_tools.mode
        elif isinstance(choice, ToolChoice | Function):
            allowed = {(choice if isinstance(choice, Function) else _function(choice, param)).name}
            choice, parallel = "required", False
        if unknown := allowed - names:
            raise ApiError(f"{param} names {min(unknown)[:128]!r}, which is not among the tools", param=param)
        if choice == "required" and not allowed:
            raise ApiError(f"{param} requires a call, but there is no tool to call", param=param)
        chosen = {f"{at}.parameters": function for at, function in functions.items() if function.name in allowed}
        return Offer(list(functions.values()) if chosen else [], chosen, choice == "required", parallel)


def _function(tool: Tool, param: str) -> Function:
    if tool.type != "function":
        raise ApiError(f"{param} has type {tool.type[:64]!r}; only function tools are supported", param=f"{param}.type")
    if tool.function is None:
        raise ApiError(f"{param} needs the field function, an object with a name", param=f"{param}.function")
    return tool.function


def _names(functions: dict[str, Function]) -> set[str]:
    names: set[str] = set()
    for at, function in functions.items():
        if not _NAME.fullmatch(function.name):
            raise ApiError(f"{at}.name must be 1 to 128 letters, digits or any of _ - . : /", param=f"{at}.name")
        if function.name in names:
            raise ApiError(f"two tools are named {function.name!r}", param=f"{at}.name")
        if function.schema.get("type", "object") != "object":
            raise ApiError(f"{at}.parameters must be a schema of type object", param=f"{at}.parameters")
        names.add(function.name)
    return names
