"""Python numbers as tensors."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor


def host_tensor(values: object, dtype: type = np.int32) -> Tensor:
    """Several times quicker than `torch.tensor`, which matters once in every step."""
    return torch.from_numpy(np.array(values, dtype))
