"""Log probabilities of tokens, by the model's own logits."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from kvferry_kernels.devices import Device
from kvferry_kernels.interface import Kernels
from kvferry_protocol.messages import Score

_IMPOSSIBLE = -9999.0  # JSON has no infinity


def score(
    kernels: Kernels[Any], device: Device, logits: Tensor, tokens: Tensor, alternatives: Sequence[int]
) -> Callable[[], list[Score]]:
    """Queue the scoring of one token for each row. The call that it returns waits for the scores."""
    logprobs, likeliest = kernels.score(logits, tokens, min(max(alternatives), logits.shape[1]))
    values, ids = device.download(logprobs.nan_to_num(_IMPOSSIBLE, neginf=_IMPOSSIBLE)), device.download(likeliest)

    def wait() -> list[Score]:
        rows: Any = zip(values(), ids(), alternatives, strict=True)
        return [Score(row[0], top[:count], row[1 : count + 1]) for row, top, count in rows]

    return wait
