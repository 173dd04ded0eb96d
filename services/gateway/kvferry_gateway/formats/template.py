"""What a chat template can show, found by rendering small conversations with it: reading its source would mislead."""

from __future__ import annotations

from typing import Any, get_args

from transformers.utils.chat_template_utils import render_jinja_template

from kvferry_gateway.formats import syntax
from kvferry_gateway.formats.fields import Effort, Function
from kvferry_gateway.formats.syntax import CallSyntax, ReasoningSyntax

Message = dict[str, Any]

_USER = {"role": "user", "content": "probe_question"}
_TOOLS = [Function("probe_tool", "probe_purpose", {"type": "object", "properties": {}}).shown()]
_ID = "probe0000"


class Template:
    def __init__(self, source: str) -> None:
        self._source = source
        self.shows_tools = "probe_purpose" in self._render([_USER], tools=_TOOLS)
        self.shows_system = "probe_rule" in self._render([{"role": "system", "content": "probe_rule"}, _USER])
        # A template that wants an object would quote a string once more, or fail on it.
        self.text_arguments = "probe_value" not in self._exchange(text_arguments=False)
        self._shown_call = self._exchange(text_arguments=self.text_arguments)
        self.shows_calls = all(word in self._shown_call for word in ("probe_value", "probe_result"))
        self.shows_parallel_calls = self._exchange(text_arguments=self.text_arguments, calls=2).count("probe_value") > 1
        self.switches = [
            name
            for name in ("enable_thinking", "thinking")
            if self._render([_USER], **{name: True}) != self._render([_USER], **{name: False})
        ]
        # Of the efforts that give one prompt, the highest stands for them all.
        by_prompt = {self._render([_USER], reasoning_effort=effort): effort for effort in get_args(Effort)}
        by_prompt.pop("", None)
        self.efforts = [effort for effort in get_args(Effort) if len(by_prompt) > 1 and effort in by_prompt.values()]

    def writes(self, calls: CallSyntax) -> bool:
        shown = self._shown_call.replace(calls.id_marker + _ID, "")
        return "".join((calls.lead + "probe_tool" + calls.neck).split()) in "".join(shown.split())

    def reasoning_field(self, reasoning: ReasoningSyntax) -> str | None:
        """Where an assistant's message takes its reasoning back, if anywhere."""
        for field in ("reasoning_content", "thinking", "reasoning", "content"):
            inline = field == "content"
            value = f"{reasoning.opening}probe_thought{reasoning.end}" if inline else "probe_thought"
            shown = self._exchange(text_arguments=self.text_arguments, **{field: value}).partition("probe_question")[2]
            before, found, _ = shown.partition("probe_thought")
            if found and not (inline and reasoning.end in before):
                return field
        return None

    def _exchange(self, *, text_arguments: bool, calls: int = 1, **fields: Any) -> str:
        arguments = {"probe_key": "probe_value"}
        function = {"name": "probe_tool", "arguments": syntax.to_json(arguments) if text_arguments else arguments}
        call = {"id": _ID, "type": "function", "function": function}
        asked = {"role": "assistant", "content": "", "tool_calls": [call] * calls, **fields}
        result = {"role": "tool", "tool_call_id": _ID, "name": "probe_tool", "content": "probe_result"}
        return self._render([_USER, asked, *[result] * calls], tools=_TOOLS)

    def _render(self, messages: list[Message], **options: Any) -> str:
        options |= {"add_generation_prompt": True, "bos_token": "", "eos_token": ""}
        try:
            return str(render_jinja_template([messages], chat_template=self._source, **options)[0][0])
        except Exception:  # a template is a program, and fails in any way on what it cannot show
            return ""
