"""What an answer is made of. A choice's deltas join to the same whole however its tokens were grouped."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple

import msgspec

from kvferry_gateway.captures import Capture, join_captures
from kvferry_gateway.formats import CallDelta
from kvferry_gateway.logprobs import Logprob

Finish = Literal["stop", "length", "tool_calls"]


class Delta(msgspec.Struct, gc=False):
    """What one choice gained. With `echo`, its first delta starts with the prompt's text and logprobs."""

    index: int  # a prompt's `n` choices come together, in the order of the prompts
    text: str
    tokens: list[int]
    finish_reason: Finish | None = None
    reasoning: str = ""
    calls: Sequence[CallDelta] = ()
    logprobs: Sequence[Logprob] = ()  # one for each token, if they were asked for
    captures: Sequence[Capture] = ()  # at most one of each kind; a prompt's come in deltas that have nothing else


class Usage(NamedTuple):
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    reasoning_tokens: int = 0

    def json(self) -> dict[str, Any]:
        document = {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.completion_tokens,
            "total_tokens": self.prompt_tokens + self.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self.cached_tokens},
        }
        if self.reasoning_tokens:
            document["completion_tokens_details"] = {"reasoning_tokens": self.reasoning_tokens}
        return document


def join(deltas: Iterable[Delta]) -> list[Delta]:
    """One delta for each choice, in order of index, with one `CallDelta` for each call."""
    choices, captured = defaultdict(list), False
    for delta in deltas:
        choices[delta.index].append(delta)
        if delta.captures:
            captured = True
    return [
        Delta(
            index,
            "".join([part.text for part in parts]),
            [token for part in parts for token in part.tokens],
            parts[-1].finish_reason,
            "".join([part.reasoning for part in parts]),
            _join_calls(call for part in parts for call in part.calls),
            [logprob for part in parts for logprob in part.logprobs],
            join_captures(capture for part in parts for capture in part.captures) if captured else (),
        )
        for index, parts in sorted(choices.items())
    ]


def _join_calls(deltas: Iterable[CallDelta]) -> list[CallDelta]:
    calls = defaultdict(list)
    for delta in deltas:
        calls[delta.index].append(delta)
    return [parts[0]._replace(arguments="".join([part.arguments for part in parts])) for parts in calls.values()]
