"""Which workers serve a request. Pure functions of numbers; every cost is counted in prompt tokens."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Literal, NamedTuple, TypeVar

Disaggregate = Literal["auto", "always", "never"]
Name = TypeVar("Name")

# Below this, decode computes the remainder in about the time that a handover would take.
SHORT_REMAINDER_TOKENS = 128
# Computing a token again delays everyone behind it and fills a second cache, while waiting for one delays only this
# request. So a burst on one prefix stays on one worker until its queue is several times as long as the prefix.
COMPUTE_WEIGHT = 4
# What one more running stream costs a decode worker. It is what makes a hot prefix spread.
STREAM_TOKENS = 256


class Candidate(NamedTuple):
    """One worker, as one request sees it."""

    held_tokens: int  # of this prompt, cached now
    expected_tokens: int  # of this prompt, cached once the worker's queue is done
    queued_tokens: int
    requests: int


def choose_decode(prompt_tokens: int, candidates: Mapping[Name, Candidate]) -> Name:
    """The cheapest decode worker; of equals, the first."""
    return min(
        candidates, key=lambda name: _cost(prompt_tokens, candidates[name]) + STREAM_TOKENS * candidates[name].requests
    )


def choose_prefill(
    prompt_tokens: int, decode: Candidate, candidates: Mapping[Name, Candidate], policy: Disaggregate
) -> Name | None:
    """The prefill worker that should compute the prompt, or None if `decode` should."""
    if policy == "never" or not candidates:
        return None
    best = min(candidates, key=lambda name: _cost(prompt_tokens, candidates[name]))
    if policy == "always":
        return best
    # Pages that are only on their way to decode do not count: without a source it would compute them again.
    remainder = prompt_tokens - decode.held_tokens
    # Late in a chat, prefill may have to redo a long history to save decode a few lines.
    worthwhile = prompt_tokens - candidates[best].expected_tokens <= 2 * remainder
    return best if remainder >= SHORT_REMAINDER_TOKENS and worthwhile else None


def _cost(prompt_tokens: int, candidate: Candidate) -> int:
    return COMPUTE_WEIGHT * (prompt_tokens - candidate.expected_tokens) + candidate.queued_tokens
