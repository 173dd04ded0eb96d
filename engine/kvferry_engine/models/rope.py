"""Rotary position tables. A position's angle never depends on a request's length, or KV could not be shared."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from kvferry_protocol.errors import SetupError

# "dynamic" changes only beyond the model's own limit, which no request passes.
_KINDS = ("default", "dynamic", "linear", "llama3", "proportional", "yarn")


@dataclass(frozen=True, slots=True, eq=False)
class Rope:
    frequencies: Tensor  # [head_dim / 2]
    magnitude: float = 1.0

    def table(self, length: int) -> Tensor:
        angles = torch.outer(torch.arange(length, dtype=torch.float32), self.frequencies)
        return torch.cat((angles.cos(), angles.sin()), -1) * self.magnitude


def load_rope(config: PreTrainedConfig, head_dim: int) -> Rope:
    parameters = config.rope_parameters
    kind = parameters["rope_type"]
    if kind not in _KINDS:
        raise SetupError(f"rope_type {kind!r} is not supported; these are: {', '.join(_KINDS)}")
    if kind == "default":
        return Rope(1 / parameters["rope_theta"] ** (torch.arange(0, head_dim, 2).float() / head_dim))
    return Rope(*ROPE_INIT_FUNCTIONS[kind](config, "cpu"))
