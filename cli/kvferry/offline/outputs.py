"""What `generate` and `chat` return, under the names of vLLM's offline API. It is plain data, and outlives its LLM."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray


@dataclass(slots=True)
class Logprob:
    logprob: float
    rank: int | None  # from 1; None for a chosen token that is not among the alternatives
    decoded_token: str


@dataclass(slots=True)
class ToolCall:
    id: str
    name: str
    arguments: str  # JSON


@dataclass(slots=True)
class CompletionOutput:
    """One of a prompt's `n` choices."""

    index: int
    text: str
    token_ids: list[int]
    finish_reason: Literal["stop", "length", "tool_calls"]
    logprobs: list[dict[int, Logprob]] | None  # for each token, by token id: itself, and then its alternatives
    cumulative_logprob: float | None
    reasoning: str | None
    tool_calls: list[ToolCall]
    # [rows, layers, width] from `captures_start`, if asked for. Arrays have no truth value, so == leaves them out.
    dsa_topk_indices: NDArray[np.int32] | None = field(default=None, compare=False)
    routed_experts: NDArray[np.int32] | None = field(default=None, compare=False)

    @property
    def message(self) -> dict[str, Any]:
        """This answer as the next message of its conversation."""
        calls = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in self.tool_calls
        ]
        extras = {"reasoning_content": self.reasoning, "tool_calls": calls}
        return {"role": "assistant", "content": self.text} | {name: value for name, value in extras.items() if value}


@dataclass(slots=True)
class RequestOutput:
    request_id: str
    prompt: str | None  # None if it was given as token ids; for a chat, as the template wrote it
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None  # the first token has none
    outputs: list[CompletionOutput]
    num_cached_tokens: int
