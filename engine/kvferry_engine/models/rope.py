"""Reads a config's rotary embedding. An angle never depends on a request's length, or KV could not be shared."""

from __future__ import annotations

import torch
from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from kvferry_kernels.interface import Rope
from kvferry_protocol.errors import SetupError
from kvferry_protocol.logs import log

# "dynamic" changes only beyond the model's own limit, which no request passes.
_KINDS = ("default", "dynamic", "linear", "llama3", "longrope", "proportional", "yarn")


def fix_rope(config: PreTrainedConfig, max_model_len: int | None) -> dict[str, str]:
    """Choose between LongRoPE's two sets of factors for good, and return the choice for the fingerprint.

    It follows from the flag, and never from what fits in a worker's memory, so that all workers make the same one.
    The short factors cut the config's context to the length that they serve.
    """
    parameters = config.rope_parameters
    if parameters.get("rope_type") != "longrope":
        return {}
    threshold, longest = parameters["original_max_position_embeddings"], config.max_position_embeddings
    if (max_model_len or 0) > threshold:
        log.info("LongRoPE: every request uses the long factors, since --max-model-len is above %d", threshold)
        return {"longrope_factors": "long"}
    log.info(
        "LongRoPE: every request uses the short factors, which serve %d tokens; for up to %d, raise --max-model-len",
        threshold,
        longest,
    )
    parameters["factor"] = parameters.get("factor") or longest / threshold  # the magnitude is the same for both sets
    config.max_position_embeddings = min(threshold, longest)
    return {"longrope_factors": "short"}


def load_rope(config: PreTrainedConfig, device: torch.device, layer_type: str | None = None) -> Rope:
    """`layer_type` is for families that rotate each type of layer differently."""
    parameters = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
    kind = parameters["rope_type"]
    if kind not in _KINDS:
        raise SetupError(f"rope_type {kind!r} is not supported; these are: {', '.join(_KINDS)}")
    if kind == "default":
        # The other families pass over this field, as they do in transformers.
        size = int(config.head_dim * (parameters["partial_rotary_factor"] if config.model_type == "phi3" else 1))
        exponents = torch.arange(0, size, 2).float() / size
        return Rope((1 / parameters["rope_theta"] ** exponents).to(device))
    length = config.max_position_embeddings if kind == "longrope" else None  # as `fix_rope` left it
    frequencies, magnitude = ROPE_INIT_FUNCTIONS[kind](config, seq_len=length, layer_type=layer_type)
    return Rope(frequencies.to(device), magnitude)
