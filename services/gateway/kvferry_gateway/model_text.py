"""The text side of a model: its tokenizer, chat template and sampling defaults. Loading it does not import torch."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

from jinja2 import TemplateSyntaxError
from transformers import PreTrainedTokenizerFast

from kvferry_gateway.errors import ApiError, too_long
from kvferry_protocol.errors import SetupError
from kvferry_protocol.logs import log


class ModelText:
    def __init__(self, folder: Path, chat_template: str | None = None) -> None:
        try:
            # AutoTokenizer imports torch, and rebuilds some tokenizers differently from their tokenizer.json.
            self._wrapper = PreTrainedTokenizerFast.from_pretrained(folder)
        except (OSError, ValueError) as error:
            raise SetupError(f"cannot load a tokenizer from {folder}; it needs a tokenizer.json") from error
        self.tokenizer = self._wrapper.backend_tokenizer
        self.tokenizer.no_truncation()
        self.tokenizer.no_padding()
        self._longest_token = max(map(len, self.tokenizer.get_vocab()))
        if chat_template:
            self._wrapper.chat_template = _read_template(chat_template)
        self._check_template()

        config, generation = _read_json(folder / "config.json"), _read_json(folder / "generation_config.json")
        eos: int | list[int] = next(
            (ids for part in (generation, config, config.get("text_config", {})) if (ids := part.get("eos_token_id"))),
            [],
        )
        self.eos_ids: frozenset[int] = frozenset(
            token
            for token in (*(eos if isinstance(eos, list) else [eos]), self._wrapper.eos_token_id)
            if token is not None
        )
        self.temperature: float = generation.get("temperature", 1.0)
        self.top_p: float = generation.get("top_p", 1.0)
        self.top_k: int = generation.get("top_k", 0)
        self.max_tokens: int | None = generation.get("max_new_tokens")
        for name, neutral in (("repetition_penalty", 1), ("min_p", 0)):
            if generation.get(name, neutral) != neutral:
                log.warning("the model's generation config sets %s, which kvferry does not apply", name)

    def render(self, messages: list[dict[str, Any]]) -> str:
        if not self._wrapper.chat_template:
            raise ApiError("this model has no chat template; use /v1/completions, or serve it with --chat-template")
        try:
            return str(self._wrapper.apply_chat_template(messages, tokenize=False, add_generation_prompt=True))
        except Exception as error:  # a template is a program, and fails in any way on messages that it does not expect
            raise ApiError(f"the chat template refused the messages: {error}", param="messages") from error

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


def _read_template(template: str) -> str:
    if "{{" in template or "{%" in template:
        return template
    try:
        return Path(os.path.expanduser(template)).read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise SetupError(f"--chat-template is neither a Jinja template nor a readable file: {error}") from error


def _read_json(path: Path) -> dict[str, Any]:
    """The fields that are set, or none if the file is absent."""
    if not path.is_file():
        return {}
    try:
        return {name: value for name, value in json.loads(path.read_bytes()).items() if value is not None}
    except ValueError as error:
        raise SetupError(f"{path} is not valid JSON: {error}") from error
