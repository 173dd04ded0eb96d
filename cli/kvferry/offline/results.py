"""Turns a finished `Answer` into a `RequestOutput`, as the gateway's replies turn one into JSON."""

from __future__ import annotations

import numpy as np

from kvferry.offline.options import Ask
from kvferry.offline.outputs import CompletionOutput, Logprob, RequestOutput, ToolCall
from kvferry_gateway.answers import Answer, Delta
from kvferry_gateway.logprobs import Spellings
from kvferry_protocol.messages import Score


def request_output(ask: Ask, answer: Answer, choices: list[Delta]) -> RequestOutput:
    (prompt,), spellings = answer.prompts, answer.service.text.spellings
    echoed = len(prompt) if ask.body.echo else 0
    prompt_logprobs = None
    if (count := ask.prompt_logprobs) is not None:
        entries = choices[0].logprobs[:echoed]
        prompt_logprobs = [_ranked(token, score, count, spellings) if score else None for token, score, _ in entries]
    outputs = [_choice(ask, choice, echoed, spellings) for choice in choices]
    return RequestOutput(
        answer.request_id, answer.prompt_texts[0], prompt, prompt_logprobs, outputs, answer.usage.cached_tokens
    )


def _choice(ask: Ask, choice: Delta, echoed: int, spellings: Spellings) -> CompletionOutput:
    text, entries = choice.text, choice.logprobs[echoed:]
    if echoed and not ask.echo:
        text = text[entries[0].offset :] if entries else ""
    logprobs = total = None
    if ask.logprobs is not None:
        logprobs = [_ranked(token, score, ask.logprobs, spellings) for token, score, _ in entries if score]
        total = sum(score.logprob for _, score, _ in entries if score)
    calls = [ToolCall(call.id or "", call.name or "", call.arguments) for call in choice.calls]
    assert choice.finish_reason is not None
    output = CompletionOutput(
        choice.index, text, choice.tokens, choice.finish_reason, logprobs, total, choice.reasoning or None, calls
    )
    for capture in choice.captures:  # joined as a bytearray, so that the array can be written to
        setattr(output, capture.kind, np.frombuffer(bytearray().join(capture.parts), "<i4").reshape(capture.shape))
    return output


def _ranked(token: int, score: Score, count: int, spellings: Spellings) -> dict[int, Logprob]:
    def entry(token: int, logprob: float, rank: int | None) -> Logprob:
        return Logprob(logprob, rank, spellings[token].decode(errors="backslashreplace"))

    entries = {token: entry(token, score.logprob, None)}
    for place, other in enumerate(score.top_tokens[:count]):
        entries[other] = entry(other, score.top_logprobs[place], place + 1)
    return entries
