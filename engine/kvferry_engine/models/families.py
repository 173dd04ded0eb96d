"""Reads a model's config, and finds the family that builds it."""

from __future__ import annotations

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from huggingface_hub.errors import StrictDataclassError
from transformers import AutoConfig, PreTrainedConfig

from kvferry_engine.models import llama
from kvferry_engine.models.decoder import Decoder
from kvferry_engine.models.weights import Weights
from kvferry_protocol.errors import SetupError

FAMILIES: dict[str, Callable[[PreTrainedConfig, Weights], Decoder]] = {"llama": llama.build}


def read_config(folder: Path, overrides: dict[str, Any]) -> dict[str, Any]:
    try:
        return {**json.loads((folder / "config.json").read_bytes()), **overrides}
    except (ValueError, TypeError) as error:
        raise SetupError(f"{folder / 'config.json'} is not a JSON object: {error}") from error


def parse_config(fields: dict[str, Any]) -> PreTrainedConfig:
    if fields.get("model_type") not in list(FAMILIES):
        raise SetupError(f"model_type {fields.get('model_type')!r} is not supported; these are: {', '.join(FAMILIES)}")
    try:
        return AutoConfig.for_model(
            **json.loads(json.dumps(fields))
        )  # a copy, since transformers edits what it is given
    except (ValueError, TypeError, KeyError, StrictDataclassError) as error:
        raise SetupError(f"the model's config is not valid: {error}") from error


def build_model(config: PreTrainedConfig, weights: Weights) -> Decoder:
    return FAMILIES[config.model_type](config, weights)
