"""The text side of a model: its tokenizer, chat template and sampling defaults. Loading it does not import torch."""

from __future__ import annotations

import inspect
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, NoReturn, TypeVar

import msgspec
from jinja2 import TemplateSyntaxError
from transformers import PreTrainedTokenizerFast

from kvferry_gateway import sandbox
from kvferry_gateway.errors import ApiError, too_long
from kvferry_gateway.formats import Dialect
from kvferry_gateway.logprobs import Spellings
from kvferry_protocol.errors import SetupError
from kvferry_protocol.logs import log
from kvferry_protocol.messages import RepetitionPenalty, Temperature

# A template's variables are passed among these arguments, of which one replaces the template itself.
_NOT_VARIABLES = frozenset(
    {"messages", "conversations", *inspect.signature(PreTrainedTokenizerFast.apply_chat_template).parameters}
)


class _EndTokens(msgspec.Struct):
    eos_token_id: int | list[int] | None = None

    @property
    def eos_ids(self) -> frozenset[int]:
        return frozenset([self.eos_token_id] if isinstance(self.eos_token_id, int) else self.eos_token_id or ())


class _ModelConfig(_EndTokens):
    text_config: _EndTokens | None = None


class GenerationConfig(_EndTokens):
    do_sample: bool = True
    temperature: Temperature = 1.0
    top_p: Annotated[float, msgspec.Meta(ge=0, le=1)] = 1.0
    top_k: int = 0
    max_new_tokens: Annotated[int, msgspec.Meta(ge=1)] | None = None
    repetition_penalty: RepetitionPenalty = 1.0
    min_p: Annotated[float, msgspec.Meta(ge=0, le=1)] = 0.0


Config = TypeVar("Config")


class ModelText:
    def __init__(
        self, folder: Path, chat_template: str | None = None, tool_format: str = "auto", reasoning_format: str = "auto"
    ) -> None:
        try:
            # AutoTokenizer imports torch, and rebuilds some tokenizers differently from their tokenizer.json.
            self._wrapper = PreTrainedTokenizerFast.from_pretrained(folder)
        except (OSError, ValueError) as error:
            raise SetupError(f"cannot load a tokenizer from {folder}; it needs a tokenizer.json") from error
        self.tokenizer = self._wrapper.backend_tokenizer
        self.tokenizer.no_truncation()
        self.tokenizer.no_padding()
        self._longest_token = max(map(len, self.tokenizer.get_vocab()))
        added = self.tokenizer.get_added_tokens_decoder()
        self.special_ids = frozenset(token for token in added if added[token].special)
        self.spellings = Spellings(self.tokenizer)
        if chat_template:
            self._wrapper.chat_template = _read_template(chat_template)
        self._check_template()

        self.defaults = defaults = _read_config(folder / "generation_config.json", GenerationConfig)
        config = _read_config(folder / "config.json", _ModelConfig)
        eos = defaults.eos_ids or config.eos_ids or (config.text_config or config).eos_ids
        self.eos_ids = eos | _EndTokens(self._wrapper.eos_token_id).eos_ids
        templates = self._wrapper.chat_template or ""
        template = templates.get("tool_use") or templates.get("default") if isinstance(templates, dict) else templates
        whole_config = _read_config(folder / "config.json", dict[str, Any])
        self.dialect = Dialect(whole_config, template or "", self.tokenizer, tool_format, reasoning_format)

    @staticmethod
    def check_variables(variables: Mapping[str, Any]) -> None:
        """For those that a client gives."""
        if names := _NOT_VARIABLES.intersection(variables):
            message = f"chat_template_kwargs may hold only the template's own variables, and not {min(names)}"
            raise ApiError(message, param="chat_template_kwargs")

    def render(
        self,
        messages: list[dict[str, Any]],
        variables: Mapping[str, Any] | None = None,
        *,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        param: str = "messages",
    ) -> str:
        if not self._wrapper.chat_template:
            raise ApiError("this model has no chat template; use /v1/completions, or serve it with --chat-template")
        variables = variables or {}

        def apply() -> object:
            return self._wrapper.apply_chat_template(
                messages,
                chat_template=sandbox.clocked(self._wrapper.get_chat_template(tools=variables.get("tools"))),
                tokenize=False,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                **variables,
            )

        def late() -> NoReturn:
            raise TimeoutError(f"it was still running after {sandbox.MAX_RENDER_SECONDS:g} s")

        try:
            prompt = sandbox.within(sandbox.MAX_RENDER_SECONDS, apply, late)
        except sandbox.OutOfTime:  # a caller's own deadline
            raise
        except Exception as error:  # a template is a program, and fails in any way on messages that it does not expect
            raise ApiError(f"the chat template refused the messages: {str(error)[:1000]}", param=param) from error
        return str(prompt)

    def encode(self, text: str, *, add_special_tokens: bool, limit: int) -> list[int]:
        """Tokenize without holding the GIL. Text that cannot fit in `limit` tokens is refused unread."""
        if len(text) > limit * self._longest_token:
            raise too_long(f"this model's maximum context length is {limit} tokens, but the prompt is far longer")
        return self.tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids

    def _check_template(self) -> None:
        try:
            self.render([{"role": "user", "content": "Hello"}])
        except ApiError as error:
            if isinstance(cause := error.__cause__, TemplateSyntaxError):
                raise SetupError(f"the chat template is not valid Jinja: line {cause.lineno}: {cause}") from cause
            if isinstance(cause, TimeoutError):
                raise SetupError(f"the chat template does not finish a one-line chat: {cause}") from cause
            log.warning("chat requests may be refused: %s", error)


def _read_template(template: str) -> str:
    if "{{" in template or "{%" in template:
        return template
    try:
        return Path(os.path.expanduser(template.strip())).read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise SetupError(f"--chat-template is neither a Jinja template nor a readable file: {error}") from error


def _read_config(path: Path, kind: type[Config]) -> Config:
    """Absent files and null fields give defaults. Ranges are checked here, since a worker would drop the connection."""
    try:
        fields = json.loads(path.read_bytes()) if path.is_file() else {}
        return msgspec.convert({name: value for name, value in fields.items() if value is not None}, kind)
    except (ValueError, msgspec.ValidationError) as error:
        raise SetupError(f"cannot use {path}: {error}") from error
