"""What a chat template can show, found by rendering small conversations with it: reading its source would mislead."""

from __future__ import annotations

from typing import Any, get_args

from transformers.utils.chat_template_utils import render_jinja_template

from kvferry_gateway import sandbox
from kvferry_gateway.formats import syntax
from kvferry_gateway.formats.fields import Effort, Function
from kvferry_gateway.formats.syntax import CallSyntax, ReasoningSyntax

Message = dict[str, Any]

_SYSTEM = {"role": "system", "content": "probe_rule"}
_USER = {"role": "user", "content": "probe_question"}
_TOOLS = [Function("probe_tool", "probe_purpose", {"type": "object", "properties": {}}).shown()]
_ID = "probe0000"
_PROBE_SECONDS = 5.0


class Template:
    def __init__(self, source: str) -> None:
        self._source = source
        self.shows_tools = "probe_purpose" in self._render([_USER], tools=_TOOLS)
        self.shows_system = "probe_rule" in self._render([_SYSTEM, _USER])
        # A template that wants an object would quote a string once more, or fail on it.
        self.text_arguments = "probe_value" not in self._render([_USER, *_round(text_arguments=False)], tools=_TOOLS)
        self._rounds = self._render([_USER, *self._round(), *self._round()], tools=_TOOLS)
        self.shows_parallel_calls = self._render([_USER, *self._round(calls=2)], tools=_TOOLS).count("probe_value") > 1
        self.loses_system = self.shows_system and "probe_rule" not in self._render([_SYSTEM, _USER, *self._round()])
        self.switches = [
            name
            for name in ("enable_thinking", "thinking")
            if self._render([_USER], **{name: True}) != self._render([_USER], **{name: False})
        ]
        # Of the efforts that give one prompt, the highest stands for them all.
        by_prompt = {self._render([_USER], reasoning_effort=effort): effort for effort in get_args(Effort)}
        by_prompt.pop("", None)
        self.efforts = [effort for effort in get_args(Effort) if len(by_prompt) > 1 and effort in by_prompt.values()]

    def writes(self, calls: CallSyntax) -> int:
        """How many of two rounds of calls it writes in this syntax: some templates garble the second."""
        shown = self._rounds.replace(calls.id_marker + _ID, "")
        return "".join(shown.split()).count("".join((calls.lead + "probe_tool" + calls.neck).split()))

    def asks_for(self, calls: CallSyntax) -> bool:
        """Granite 3's templates write no calls, but tell the model which marker to start them with."""
        return self.shows_tools and calls.opening in self._render([_USER], tools=_TOOLS)

    @property
    def shows_calls(self) -> bool:
        return all(self._rounds.count(word) > 1 for word in ("probe_value", "probe_result"))

    def reasoning_field(self, reasoning: ReasoningSyntax) -> str | None:
        """Where an assistant's message takes its reasoning back, if anywhere."""
        for field in ("reasoning_content", "thinking", "reasoning", "content"):
            inline = field == "content"
            value = f"{reasoning.opening}probe_thought{reasoning.end}" if inline else "probe_thought"
            shown = self._render([_USER, *self._round(**{field: value})], tools=_TOOLS).partition("probe_question")[2]
            before, found, _ = shown.partition("probe_thought")
            if found and not (inline and reasoning.end in before):
                return field
        return None

    def _round(self, **fields: Any) -> list[Message]:
        return _round(text_arguments=self.text_arguments, **fields)

    def _render(self, messages: list[Message], **options: Any) -> str:
        options |= {"add_generation_prompt": True, "bos_token": "", "eos_token": ""}

        def render() -> str:
            return str(render_jinja_template([messages], chat_template=sandbox.clocked(self._source), **options)[0][0])

        try:
            return sandbox.within(_PROBE_SECONDS, render, lambda: "")
        except Exception:  # a template is a program, and fails in any way on what it cannot show
            return ""


def _round(*, text_arguments: bool, calls: int = 1, **fields: Any) -> list[Message]:
    """An assistant's calls and their results."""
    arguments = {"probe_key": "probe_value"}
    function = {"name": "probe_tool", "arguments": syntax.to_json(arguments) if text_arguments else arguments}
    call = {"id": _ID, "type": "function", "function": function}
    result = {"role": "tool", "tool_call_id": _ID, "name": "probe_tool", "content": "probe_result"}
    return [{"role": "assistant", "content": "", "tool_calls": [call] * calls, **fields}, *[result] * calls]
