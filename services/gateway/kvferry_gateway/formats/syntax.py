"""How each family of models writes calls and reasoning. The parser, the grammar and the prompt all read this."""
# ruff: noqa: RUF001  (DeepSeek's markers have fullwidth bars)

from __future__ import annotations

import json
from dataclasses import dataclass, replace
from typing import Any, NamedTuple


@dataclass(frozen=True, kw_only=True)
class CallSyntax:
    """Calls are written `opening begin head NAME neck ARGUMENTS tail separator head NAME ... tail end`."""

    opening: str  # the marker that ends free text
    begin: str = ""
    head: str = ""
    neck: str
    tail: str = ""
    separator: str = ""
    end: str = ""
    enveloped: bool = False  # from head to tail is one JSON object, whose keys may come in any order
    bare: bool = False  # the opening may be left out, so calls count only at the start of the answer
    parallel: bool = True  # the model was trained to make several calls at once
    id_marker: str = ""  # some models write an id of their own between the name and the neck
    short_ids: bool = False  # ids are nine letters and digits
    tagged: bool = False  # arguments are DSML parameters, or else JSON
    stop_tokens: tuple[str, ...] = ()

    @property
    def lead(self) -> str:
        """All that comes before the first name."""
        return ("" if self.bare else self.opening) + self.begin + self.head

    @property
    def markers(self) -> tuple[str, ...]:
        return self.opening, self.begin, self.head, self.neck, self.tail, self.separator, self.end, self.id_marker

    def write(self, calls: list[tuple[str, dict[str, Any]]]) -> str:
        written = (name + self.neck + self._arguments(arguments) + self.tail for name, arguments in calls)
        return self.lead + (self.separator + self.head).join(written) + self.end

    def _arguments(self, arguments: dict[str, Any]) -> str:
        if not self.tagged:
            return to_json(arguments)
        return "\n".join(
            PARAMETER + key + (AS_TEXT + value if isinstance(value, str) else AS_JSON + to_json(value)) + PARAMETER_END
            for key, value in arguments.items()
        )


class ReasoningSyntax(NamedTuple):
    opening: str
    end: str
    gap: str  # what the model tends to write between its reasoning and its answer


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


THINK = ReasoningSyntax("<think>", "</think>", "\n\n")
MISTRAL_THINK = ReasoningSyntax("[THINK]", "[/THINK]", "")

DSML = "｜DSML｜"
PARAMETER, PARAMETER_END = f'<{DSML}parameter name="', f"</{DSML}parameter>"
AS_TEXT, AS_JSON = '" string="true">', '" string="false">'

HERMES = CallSyntax(
    opening="<tool_call>",
    begin="\n",
    head='{"name": "',
    neck='", "arguments": ',
    tail="}",
    separator="\n</tool_call>\n<tool_call>\n",
    end="\n</tool_call>",
    enveloped=True,
)
LLAMA = CallSyntax(
    opening="<|python_tag|>",
    head='{"name": "',
    neck='", "parameters": ',
    tail="}",
    separator="; ",
    enveloped=True,
    bare=True,
    parallel=False,
    stop_tokens=("<|eom_id|>",),
)
MISTRAL_LIST = CallSyntax(
    opening="[TOOL_CALLS]",
    begin="[",
    head='{"name": "',
    neck='", "arguments": ',
    tail="}",
    separator=", ",
    end="]",
    enveloped=True,
    short_ids=True,
)
GRANITE = replace(MISTRAL_LIST, opening="<|tool_call|>", short_ids=False)
MISTRAL_ARGS = CallSyntax(
    opening="[TOOL_CALLS]", neck="[ARGS]", separator="[TOOL_CALLS]", id_marker="[CALL_ID]", short_ids=True
)
DEEPSEEK_V3 = CallSyntax(
    opening="<｜tool▁calls▁begin｜>",
    head="<｜tool▁call▁begin｜>function<｜tool▁sep｜>",
    neck="\n```json\n",
    tail="\n```<｜tool▁call▁end｜>",
    separator="\n",
    end="<｜tool▁calls▁end｜>",
)
DEEPSEEK_V31 = CallSyntax(
    opening="<｜tool▁calls▁begin｜>",
    head="<｜tool▁call▁begin｜>",
    neck="<｜tool▁sep｜>",
    tail="<｜tool▁call▁end｜>",
    end="<｜tool▁calls▁end｜>",
)
DEEPSEEK_V32 = CallSyntax(
    opening=f"<{DSML}function_calls>",
    begin="\n",
    head=f'<{DSML}invoke name="',
    neck='">\n',
    tail=f"\n</{DSML}invoke>",
    separator="\n",
    end=f"\n</{DSML}function_calls>",
    tagged=True,
)

# In Harmony everything is a message with a header, and a call is a message with a recipient.
START, CHANNEL, CONSTRAIN, MESSAGE, END = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"
ASSISTANT = START + "assistant"
ANALYSIS = ReasoningSyntax(f"{CHANNEL}analysis{MESSAGE}", END + ASSISTANT, "")
HARMONY = CallSyntax(
    opening=f"{CHANNEL}commentary to=",
    head="functions.",
    neck=f" {CONSTRAIN}json{MESSAGE}",
    separator=f"<|call|>{ASSISTANT}{CHANNEL}commentary to=",
    parallel=False,
    stop_tokens=("<|call|>", "<|return|>"),
)
