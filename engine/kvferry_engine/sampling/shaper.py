"""What a request does to its logits before they are sampled: penalties, biases and its grammar's mask.

All of it is a function of the tokens so far, so a request that is preempted, or continued on another worker, gets the
same logits. A shaper changes on one thread only, which is neither the event loop's nor the device's.
"""

from __future__ import annotations

import copy
import math
from array import array
from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from kvferry_protocol.messages import Sampling

if TYPE_CHECKING:
    from kvferry_engine.grammar import Constraint

_LAST_RESORT = -1e9  # finite, so that a stop token still comes where a grammar allows nothing else


def needs_shaper(sampling: Sampling) -> bool:
    penalized = sampling.repetition_penalty != 1 or sampling.presence_penalty or sampling.frequency_penalty
    return bool(penalized or sampling.logit_bias or sampling.min_tokens or sampling.grammar)


class Shaper:
    def __init__(self, sampling: Sampling, prompt_length: int) -> None:
        self.constraint: Constraint | None = None  # set before the first step, if there is a grammar
        self.stuck_at: float = math.inf  # the position at which the grammar allows no token
        self.failure = "the grammar led to a point where it allows no token of this model"  # why, for the client
        # One entry for each token that is edited.
        self.tokens, self.penalties, self.biases = array("i"), array("f"), array("f")
        self._entries: dict[int, int] = {}
        self._sampling = sampling
        self.prompt_length = prompt_length
        self._length = 0
        self._counts: dict[int, int] = {}  # in the answer
        self._may_stop = not sampling.min_tokens
        for token in (*sampling.logit_bias, *(() if self._may_stop else sampling.stop_token_ids)):
            self._set_bias(token)

    def take(self, tokens: list[int]) -> None:
        """Follow the request's next tokens. The first call brings the whole prompt."""
        sampling, in_prompt = self._sampling, max(self.prompt_length - self._length, 0)
        if sampling.repetition_penalty != 1:
            for token in set(tokens):
                self.penalties[self._entry(token)] = sampling.repetition_penalty
        self._length += len(tokens)
        for token in tokens[in_prompt:]:
            if sampling.presence_penalty or sampling.frequency_penalty:
                self._counts[token] = self._counts.get(token, 0) + 1
                self._set_bias(token)
            if token in sampling.stop_token_ids:
                self.constraint = None  # the step after the last was scheduled before the answer was seen to end
            elif self.constraint and not self.constraint.accept(token):
                self.stick()
        if not self._may_stop and self._length - self.prompt_length >= sampling.min_tokens:
            self._may_stop = True
            for token in sampling.stop_token_ids:
                self._set_bias(token)

    def fork(self) -> Shaper:
        twin = copy.copy(self)
        twin.constraint = self.constraint and self.constraint.fork()
        twin.tokens, twin.penalties, twin.biases = self.tokens[:], self.penalties[:], self.biases[:]
        twin._entries, twin._counts = self._entries.copy(), self._counts.copy()
        return twin

    @property
    def stuck(self) -> bool:
        return self.stuck_at < math.inf

    def stick(self) -> None:
        assert self.constraint
        self.failure = self.constraint.failure or self.failure
        self.stuck_at, self.constraint = self._length, None

    def _set_bias(self, token: int) -> None:
        sampling, count = self._sampling, self._counts.get(token, 0)
        bias = sampling.logit_bias.get(token, 0.0)
        if count:
            bias -= sampling.presence_penalty + count * sampling.frequency_penalty
        banned = not self._may_stop and token in sampling.stop_token_ids
        self.biases[self._entry(token)] = _LAST_RESORT if banned else bias

    def _entry(self, token: int) -> int:
        entry = self._entries.setdefault(token, len(self._entries))
        if entry == len(self.tokens):
            self.tokens.append(token)
            self.penalties.append(1)
            self.biases.append(0)
        return entry


def adjustments(shapers: Iterable[Shaper | None], vocab_size: int) -> tuple[Tensor, ...]:
    """The fields of `Adjustments` in host memory, for rows that have these shapers. Each is read before the next."""
    words = -(-vocab_size // 32)
    tokens, penalties, biases, masks = bytearray(), bytearray(), bytearray(), bytearray()
    mask = np.empty((1, words), np.int32)
    starts, mask_rows = [0], []
    for shaper in shapers:
        starts.append(starts[-1] + (len(shaper.tokens) if shaper else 0))
        mask_rows.append(len(masks) // mask.nbytes if shaper and shaper.constraint else -1)
        if not shaper:
            continue
        tokens += shaper.tokens
        penalties += shaper.penalties
        biases += shaper.biases
        if shaper.constraint:
            shaper.constraint.fill(mask, 0)
            masks += mask.data
            if not mask.any():
                shaper.stick()
    arrays = (
        np.array(starts, np.int32),
        np.frombuffer(tokens, np.int32),
        np.frombuffer(penalties, np.float32),
        np.frombuffer(biases, np.float32),
        np.array(mask_rows, np.int32),
        np.frombuffer(masks, np.int32).reshape(-1, words),
    )
    return tuple(map(torch.from_numpy, arrays))
