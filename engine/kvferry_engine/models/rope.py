"""Reads a config's rotary embedding. An angle never depends on a request's length, or KV could not be shared."""

from __future__ import annotations

import torch
from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from kvferry_kernels.interface import Rope
from kvferry_protocol.errors import SetupError

# "dynamic" changes only beyond the model's own limit, which no request passes.
_KINDS = ("default", "dynamic", "linear", "llama3", "proportional", "yarn")


def load_rope(config: PreTrainedConfig, device: torch.device, layer_type: str | None = None) -> Rope:
    """`layer_type` is for families that rotate each type of layer differently."""
    parameters = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
    kind = parameters["rope_type"]
    if kind not in _KINDS:
        raise SetupError(f"rope_type {kind!r} is not supported; these are: {', '.join(_KINDS)}")
    if kind == "default":
        exponents = torch.arange(0, config.head_dim, 2).float() / config.head_dim
        return Rope((1 / parameters["rope_theta"] ** exponents).to(device))
    frequencies, magnitude = ROPE_INIT_FUNCTIONS[kind](config, layer_type=layer_type)
    return Rope(frequencies.to(device), magnitude)
