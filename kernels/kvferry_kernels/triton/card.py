"""What launches need to know of a GPU. A kernel that wants too much shared memory compiles, and fails when launched."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self, TypeVar

import torch
import triton

Choice = TypeVar("Choice")


@dataclass(frozen=True, slots=True)
class Card:
    processors: int
    shared_kib: int  # the most that one program may use
    converts_fp8: bool = False  # whether it has an instruction that widens float8_e4m3fn

    @classmethod
    def of(cls, device: torch.device) -> Self:
        if device.type != "cuda":
            return cls(processors=1, shared_kib=227)  # the interpreter runs an H100's tiles, one program at a time
        index = torch.cuda.current_device() if device.index is None else device.index
        properties = triton.runtime.driver.active.utils.get_device_properties(index)
        # ROCm's torch also calls its cards "cuda", and gives an MI300 the capability 9.4.
        converts_fp8 = torch.version.hip is None and torch.cuda.get_device_capability(index) >= (8, 9)
        return cls(properties["multiprocessor_count"], properties["max_shared_mem"] // 1024, converts_fp8)

    def best(self, choices: Mapping[int, Choice]) -> Choice:
        """`choices` are keyed by the least `shared_kib` that each is meant for, and one of them by 0."""
        return choices[max(least for least in choices if least <= self.shared_kib)]
