"""Checks a gateway's message against the model, and makes a request of it. Pure functions."""

from __future__ import annotations

from collections.abc import Callable

from kvferry_engine.captures.track import Track
from kvferry_engine.loading import Loaded
from kvferry_engine.request import Request
from kvferry_protocol.keys import root_key
from kvferry_protocol.messages import Failed, Fill, Generate, Message


def refusal(message: Fill | Generate, loaded: Loaded) -> Failed | None:
    limit, named = loaded.sizes.max_model_len, message.tokens
    if len(message.tokens) + isinstance(message, Generate) > limit:
        reason = f"the prompt has {len(message.tokens):,} tokens, and the limit for prompt and answer is {limit:,}"
        return Failed(message.id, "too_long", reason)
    if isinstance(message, Generate):
        named = [*named, *message.sampling.logit_bias, *message.sampling.stop_token_ids]
        if message.answered >= len(message.tokens):
            return Failed(message.id, "invalid", "the prompt is empty")
    if max(named) >= loaded.vocab_size:
        return Failed(message.id, "invalid", f"a token id is outside the model's vocabulary of {loaded.vocab_size:,}")
    if off := message.captures.keys() - {capture.kind for capture in loaded.captures}:
        return Failed(message.id, "invalid", f"this worker does not return {min(off)}")
    return None


def request_for(message: Fill | Generate, loaded: Loaded, send: Callable[[Message], None]) -> Request:
    tokens, root = message.tokens, root_key(loaded.fingerprint, message.salt)
    page_size = loaded.arena.layout.page_size
    if isinstance(message, Fill):
        whole = len(tokens) - len(tokens) % page_size
        request = Request(message.id, tokens[:whole], root, None, whole, send, message.source, message.tenant)
    else:
        max_length = min(len(tokens) + message.sampling.max_tokens, loaded.sizes.max_model_len)
        request = Request(
            message.id, list(tokens), root, message.sampling, max_length, send, message.source, message.tenant
        )
        if message.sampling.prompt_logprobs is not None:
            request.unscored = range(len(tokens) - message.answered - 1)
    for capture in loaded.captures:
        if (start := message.captures.get(capture.kind)) is not None:
            first = start - start % page_size
            request.tracks += (Track(capture, sent=start, recorded=first, scheduled=first),)
    return request
