"""Reads from a config how far back each layer looks. What cannot be classified is refused, never guessed."""

from __future__ import annotations

from typing import Any

from transformers import PreTrainedConfig

from kvferry_protocol.errors import SetupError
from kvferry_protocol.reach import Chunked, Full, Reach, Sliding

_LOCAL: dict[str, tuple[type[Sliding | Chunked], str]] = {
    "sliding_attention": (Sliding, "sliding_window"),
    "chunked_attention": (Chunked, "attention_chunk_size"),
}


def check_patterns(fields: dict[str, Any]) -> None:
    """transformers divides by these without looking at them."""
    for field in (
        "sliding_window_pattern",
        "no_rope_layer_interval",
        "interleave_moe_layer_step",
        "decoder_sparse_step",
    ):
        if not isinstance(period := fields.get(field, 1), int) or period < 1:
            raise SetupError(f"the config's {field} must be a whole number of 1 or more, not {period!r}")


def layer_reaches(config: PreTrainedConfig) -> list[Reach]:
    """transformers derives `layer_types` from each family's older fields, except where all share one window."""
    layers, types = config.num_hidden_layers, getattr(config, "layer_types", None)
    if config.model_type in ("llama", "granite"):  # they have no window, whatever their configs carry
        return [Full()] * layers
    if types is None:
        types = ["full_attention" if config.sliding_window is None else "sliding_attention"] * layers
    if len(types) != layers:
        raise SetupError(f"the config's layer_types has {len(types)} entries, but num_hidden_layers is {layers}")
    return [_reach(config, layer_type) for layer_type in types]


def _reach(config: PreTrainedConfig, layer_type: str) -> Reach:
    if layer_type == "full_attention":
        return Full()
    if layer_type not in _LOCAL:
        known = ", ".join(["full_attention", *_LOCAL])
        raise SetupError(f"the config's layer_types has {layer_type!r}, which is not supported; these are: {known}")
    kind, field = _LOCAL[layer_type]
    size = getattr(config, field, None)
    if not isinstance(size, int) or size < 1:
        raise SetupError(f"the config's layer_types has {layer_type}, so {field} must be 1 or more, not {size!r}")
    return kind(size)
