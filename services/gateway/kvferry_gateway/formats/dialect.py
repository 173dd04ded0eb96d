"""Which formats a model speaks, and what they mean for one chat request: its prompt, its grammar and its parser."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, get_args

from tokenizers import Tokenizer

from kvferry_gateway.errors import ApiError
from kvferry_gateway.formats import syntax
from kvferry_gateway.formats.fields import Effort, ToolFields
from kvferry_gateway.formats.grammar import GrammarWriter
from kvferry_gateway.formats.history import History
from kvferry_gateway.formats.parser import Layout, Parser, Start
from kvferry_gateway.formats.syntax import CallSyntax, ReasoningSyntax
from kvferry_gateway.formats.template import Message, Template
from kvferry_gateway.structured import Format

# Llama's comes last, since its calls have no marker and so resemble part of the others.
_CALLS = {
    "hermes": [syntax.HERMES],
    "mistral": [syntax.MISTRAL_LIST, syntax.MISTRAL_ARGS],
    "deepseek_v3": [syntax.DEEPSEEK_V3],
    "deepseek_v31": [syntax.DEEPSEEK_V31],
    "deepseek_v32": [syntax.DEEPSEEK_V32],
    "llama3_json": [syntax.LLAMA],
}
# For a template that shows no calls: the first of these tokens that the model has tells what it was trained on.
_CALLS_BY_TOKEN = {
    syntax.DSML: syntax.DEEPSEEK_V32,
    "[ARGS]": syntax.MISTRAL_ARGS,
    "[TOOL_CALLS]": syntax.MISTRAL_LIST,
    syntax.DEEPSEEK_V3.opening: syntax.DEEPSEEK_V3,
}
_REASONING = {"none": None, "deepseek_r1": syntax.THINK, "qwen3": syntax.THINK, "mistral": syntax.MISTRAL_THINK}
_EFFORTS: tuple[Effort, ...] = get_args(Effort)
_HARMONY_EFFORTS = ["low", "medium", "high"]
# For a model that was not trained on that level of effort.
_REASONING_TOKENS = {"none": 0, "minimal": 256, "low": 1024, "medium": 8192}


class Dialect:
    def __init__(
        self,
        config: dict[str, Any],
        template: str,
        tokenizer: Tokenizer,
        tool_format: str = "auto",
        reasoning_format: str = "auto",
    ) -> None:
        self.template = shown = Template(template)
        tokens = tokenizer.get_added_tokens_decoder()
        added = {token.content: token_id for token_id, token in sorted(tokens.items())}
        self.reasoning: ReasoningSyntax | None
        if (
            tool_format == "openai"
            or reasoning_format == "openai_gptoss"
            or config.get("model_type") == "gpt_oss"
            or (syntax.CHANNEL + "final" in template and syntax.MESSAGE in template)
        ):
            self.calls, self.reasoning, trusted = syntax.HARMONY, syntax.ANALYSIS, True
            self.efforts = _HARMONY_EFFORTS if shown.efforts else []  # its template takes any word
        else:
            self.calls = _call_syntax(tool_format, shown, added)
            self.reasoning = _REASONING.get(reasoning_format, _reasoning_syntax(template, added))
            self.efforts = shown.efforts
            trusted = tool_format != "auto" or shown.writes(self.calls) > 0
            if not trusted and shown.asks_for(syntax.GRANITE):
                self.calls, trusted = syntax.GRANITE, True
        # A template that teaches the model a format unknown here is kept from seeing tools at all.
        self.knows_calls = trusted
        self.passes_tools = trusted and shown.shows_tools
        # A model with no sign of training on tools does not know when to stop calling them.
        self.parallel_by_default = trusted or shown.shows_tools or self.calls is not syntax.HERMES
        field = shown.reasoning_field(self.reasoning) if self.reasoning else None
        native = trusted and shown.shows_calls and shown.writes(self.calls) != 1
        self.history = History(shown, self.calls, native, self.reasoning, field)

        def among(*markers: str) -> dict[str, int]:
            spelled = " ".join(markers)
            return {token: token_id for token, token_id in added.items() if token.strip() and token in spelled}

        every = among(*self.calls.markers, *self.calls.stop_tokens, *(self.reasoning or ()))
        self.stop_token_ids = frozenset(among(*self.calls.stop_tokens).values())
        self.marker_ids = frozenset(every.values())
        self.marker_ids_without_tools = (
            self.marker_ids if self.calls is syntax.HARMONY else frozenset(among(*(self.reasoning or ())).values())
        )
        self.grammars = GrammarWriter(every, {token for token, token_id in every.items() if tokens[token_id].special})

    def turn(self, fields: ToolFields, answer_format: Format | None) -> Turn:
        return Turn(self, fields, answer_format)


class Turn:
    def __init__(self, dialect: Dialect, fields: ToolFields, answer_format: Format | None) -> None:
        self._dialect = dialect
        self._offer = offer = fields.offer(parallel_by_default=dialect.parallel_by_default)
        self._answer_format = answer_format
        self._options, self._reasoning_limit = _effort(dialect, fields.reasoning_effort)
        names = frozenset(function.name for function in offer.callable.values())
        self._layout = Layout(dialect.calls, names, dialect.reasoning, verbatim=answer_format is not None)
        self.kept_tokens = dialect.marker_ids if names else dialect.marker_ids_without_tools

    def template_input(self, messages: list[Message]) -> tuple[list[Message], dict[str, Any]]:
        """The messages as this model's template wants them, and its keyword arguments."""
        history, tools = self._dialect.history, self._offer.shown
        try:
            messages = history.rewrite(messages)
            if tools and not self._dialect.passes_tools:
                return history.describe(messages, tools), self._options
        except RecursionError as error:
            raise ApiError("a tool's parameters or a call's arguments are nested too deeply") from error
        return messages, self._options | ({"tools": [tool.shown() for tool in tools]} if tools else {})

    def rendered(self, prompt: str) -> None:
        """Take note of where the prompt leaves off. This comes before `grammar` and `parser`."""
        if reasoning := self._layout.reasoning:
            self._layout = replace(self._layout, start=_start(prompt, reasoning))

    def grammar(self) -> Format | None:
        limit = None if self._layout.start == "answer" else self._reasoning_limit
        # A model that learns the syntax only from the prompt needs holding to it.
        taught = self._layout.names and not self._dialect.knows_calls
        if not (self._offer.enforced or taught or self._answer_format or limit is not None):
            return None
        return self._dialect.grammars.answer(self._layout, self._offer, self._answer_format, limit)

    def parser(self) -> Parser | None:
        """A new parser for one choice, or None if all the text is content."""
        layout = self._layout
        plain = not layout.reasoning or (layout.start == "answer" and layout.calls is not syntax.HARMONY)
        return None if plain and not layout.names else Parser(layout)


def _call_syntax(name: str, template: Template, added: dict[str, int]) -> CallSyntax:
    candidates = _CALLS.get(name) or [calls for family in _CALLS.values() for calls in family]
    written = [calls for calls in candidates if template.writes(calls)]
    trained = [calls for token, calls in _CALLS_BY_TOKEN.items() if token in added and calls in candidates]
    return (written or trained or candidates)[0]


def _reasoning_syntax(template: str, added: dict[str, int]) -> ReasoningSyntax | None:
    # Not by its tokens: models that never reason share them with those that do.
    if syntax.THINK.opening in template or syntax.THINK.end in template:
        return syntax.THINK
    # Mistral's templates may leave it to the system prompt.
    return syntax.MISTRAL_THINK if "[THINK]" in template or "[THINK]" in added else None


def _effort(dialect: Dialect, effort: Effort | None) -> tuple[dict[str, Any], int | None]:
    """The template's arguments for this effort, and a limit in tokens where the template has no such level."""
    if effort is None or (effort == "none" and not dialect.reasoning and not dialect.template.switches):
        return {}, None
    if not dialect.reasoning and effort != "none":
        raise ApiError(
            f"reasoning_effort is {effort!r}, but this model is not known to reason; leave it out, "
            "or serve the model with --reasoning-parser",
            code="unsupported_parameter",
            param="reasoning_effort",
        )
    options: dict[str, Any] = dict.fromkeys(dialect.template.switches, effort != "none")
    if levels := dialect.efforts:
        above = [level for level in _EFFORTS[_EFFORTS.index(effort) :] if level in levels]
        options["reasoning_effort"] = above[0] if above else levels[-1]
    trained = effort in levels and effort != "none"
    return options, None if trained or not dialect.reasoning else _REASONING_TOKENS.get(effort)


def _start(prompt: str, reasoning: ReasoningSyntax) -> Start:
    if reasoning is syntax.ANALYSIS:
        header, begun, body = prompt[prompt.rfind(syntax.START) :].partition(syntax.MESSAGE)
        if not begun or syntax.END in body:
            return "open"
        return "reasoning" if syntax.CHANNEL + "analysis" in header else "answer"
    ending = prompt.rstrip()
    return "reasoning" if ending.endswith(reasoning.opening) else "answer" if ending.endswith(reasoning.end) else "open"
