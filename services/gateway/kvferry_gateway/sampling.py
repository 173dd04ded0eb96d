"""Checks a request against the model, and fills in the model's defaults. What comes out, a worker can read."""

from __future__ import annotations

import secrets
from collections.abc import Collection
from hashlib import sha256

import msgspec

from kvferry_gateway.errors import ApiError, too_long
from kvferry_gateway.model_text import ModelText
from kvferry_gateway.requests import Body, Prompt
from kvferry_protocol.messages import MAX_GRAMMAR_CHARACTERS, Sampling

_GREEDY_BELOW = 1e-5  # dividing logits by a smaller temperature can overflow


def first_sampling(body: Body, prompt: Prompt, text: ModelText, max_model_len: int, vocab_size: int) -> Sampling:
    """For the first of a prompt's choices."""
    if not prompt.tokens:
        raise ApiError("the prompt is empty", param=body.prompt_field)
    max_tokens = _max_tokens(body, len(prompt.tokens), max_model_len, text.defaults.max_new_tokens)
    check_vocabulary(prompt.tokens, vocab_size, body.prompt_field)
    check_vocabulary(body.stop_token_ids, vocab_size, "stop_token_ids")
    check_vocabulary(body.logit_bias, vocab_size, "logit_bias")
    defaults = text.defaults
    temperature = _given(body.temperature, defaults.temperature if body.do_sample or defaults.do_sample else 0)
    top_p = _given(body.top_p, defaults.top_p)
    top_k = defaults.top_k if body.top_k is None else body.top_k
    end_tokens = text.eos_ids | text.dialect.stop_token_ids if prompt.turn else text.eos_ids
    return Sampling(
        max_tokens=max_tokens,
        min_tokens=body.min_tokens,
        seed=secrets.randbits(63) if body.seed is None else body.seed % 2**63,
        temperature=0.0 if temperature < _GREEDY_BELOW or top_p == 0 or body.do_sample is False else temperature,
        top_p=top_p or 1.0,
        top_k=top_k if 0 < top_k < vocab_size else 0,
        min_p=_given(body.min_p, defaults.min_p),
        repetition_penalty=_given(body.repetition_penalty, defaults.repetition_penalty),
        presence_penalty=body.presence_penalty,
        frequency_penalty=body.frequency_penalty,
        logit_bias=body.logit_bias,
        stop_token_ids=frozenset(body.stop_token_ids).union(() if body.ignore_eos else end_tokens),
        grammar=_grammar(body, prompt),
        logprobs=body.alternatives,
        prompt_logprobs=body.alternatives if body.echo else None,
    )


def later_sampling(first: Sampling, choice: int) -> Sampling:
    """The seed is hashed, or requests with seeds 1 and 2 would have choices in common."""
    seed = int.from_bytes(sha256(b"%d %d" % (first.seed, choice)).digest()[:8]) >> 1
    return msgspec.structs.replace(first, seed=seed, prompt_logprobs=None)


def check_vocabulary(tokens: Collection[int], vocab_size: int, param: str) -> None:
    for token in (min(tokens, default=0), max(tokens, default=0)):
        if not 0 <= token < vocab_size:
            raise ApiError(f"token id {token} in {param} is outside the vocabulary of {vocab_size} tokens", param=param)


def _given(value: float | None, default: float) -> float:
    return default if value is None else value


def _max_tokens(body: Body, prompt_tokens: int, max_model_len: int, model_default: int | None) -> int:
    room, asked = max_model_len - prompt_tokens, body.asked_tokens
    if asked is not None and body.min_tokens > asked:
        raise ApiError(f"min_tokens is {body.min_tokens}, but max_tokens is only {asked}", param="min_tokens")
    if room < ((needed := asked or body.min_tokens) or 1):
        raise too_long(
            f"this model's maximum context length is {max_model_len} tokens, but the prompt has {prompt_tokens} and "
            + (f"the answer may have {needed}; shorten it or lower max_tokens" if needed else "leaves no room"),
            body.prompt_field,
        )
    if asked is not None:
        return max(asked, 1)  # a worker always makes a token; if none was asked for, it is dropped
    return max(min(room, body.default_max_tokens or room, model_default or room), body.min_tokens)


def _grammar(body: Body, prompt: Prompt) -> str | None:
    if prompt.grammar is None:
        return None
    if body.ignore_eos:
        message = "ignore_eos cannot be used with structured output or enforced tool calls, which must be able to end"
        raise ApiError(message, param="ignore_eos")
    grammar = msgspec.json.encode(prompt.grammar).decode()
    if len(grammar) > MAX_GRAMMAR_CHARACTERS:
        raise ApiError(f"the tools and the answer's format together are over {MAX_GRAMMAR_CHARACTERS} characters")
    return grammar
