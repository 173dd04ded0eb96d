"""The models that the engine builds, known without importing it, so that others are refused before their download."""

from __future__ import annotations

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

from kvferry_protocol.errors import SetupError
from kvferry_protocol.model_files import model_folder
from kvferry_protocol.settings import ModelSettings

TEXT_TYPES = (
    "deepseek_v3",
    "deepseek_v32",
    "gemma3_text",
    "gemma4_text",
    "gemma4_unified_text",
    "gpt_oss",
    "granite",
    "llama",
    "llama4_text",
    "ministral",
    "mistral",
    "mixtral",
    "phi3",
    "qwen2",
    "qwen3",
    "qwen3_moe",
)
# A multimodal model is served by the text model inside it.
MODEL_TYPES = (*TEXT_TYPES, "gemma3", "gemma4", "gemma4_unified", "llama4", "mistral3")


def check_model_type(model_type: object, supported: Collection[str] = MODEL_TYPES) -> None:
    if model_type not in supported:
        raise SetupError(f"model_type {model_type!r} is not supported; these are: {', '.join(sorted(supported))}")


def supported_model_folder(settings: ModelSettings, overrides: dict[str, Any], *, weights: bool) -> Path:
    """`model_folder`, which gets the weights only once the config, with its `overrides`, has passed."""
    folder = model_folder(settings, weights=False)
    try:
        fields = json.loads((folder / "config.json").read_bytes())
        text = fields.get("text_config", {}) | overrides.get("text_config", {})
    except (ValueError, TypeError, AttributeError) as error:
        raise SetupError(f"{folder / 'config.json'}, with --hf-overrides, is not a JSON object: {error}") from error
    check_model_type((fields | overrides).get("model_type"))
    if "model_type" in text:
        check_model_type(text["model_type"], TEXT_TYPES)
    return model_folder(settings, weights=True) if weights else folder
