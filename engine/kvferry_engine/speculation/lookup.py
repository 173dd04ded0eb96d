"""Finds where the end of a request's tokens has come before, in its prompt or its answer.

The index is the tokens packed into bytes, which are searched at the speed of memory. It is built a slice at a time,
from the first lookup on, so a long prompt delays neither the first token nor any step.
"""

from __future__ import annotations

from array import array

LONGEST_MATCH = 12  # a longer one is no better a sign
_SLICE = 8192  # tokens
_MOST_SEARCHES = 4 * LONGEST_MATCH  # bytes may match across two tokens, at every place in a prompt
_WIDTH = array("I").itemsize


class Lookup:
    def __init__(self) -> None:
        self._packed = bytearray()
        self._distance = 0  # from the last match to the end

    def continuation(self, tokens: list[int], guessed: list[int], most: int) -> tuple[list[int], int]:
        """`most` tokens that followed the longest match of `tokens + guessed`, or none, and that match's length."""
        packed = self._packed
        indexed = len(packed) // _WIDTH
        packed += array("I", tokens[indexed : min(indexed + _SLICE, len(tokens) - 1)])
        ending, total = (tokens[-LONGEST_MATCH:] + guessed)[-LONGEST_MATCH:], len(tokens) + len(guessed)
        # A copy that is under way goes on from where it is, though a later place may match as well.
        source = total - self._distance
        length = _matching(tokens, source, ending) if source < len(tokens) else 0
        limit = len(packed)
        for _ in range(_MOST_SEARCHES):
            if length == len(ending) or (at := packed.rfind(array("I", ending[-length - 1 :]), 0, limit)) < 0:
                break
            limit = at + (length + 1) * _WIDTH - 1
            if at % _WIDTH == 0:
                source = at // _WIDTH + length + 1
                length = _matching(tokens, source, ending)
        if not length:
            return [], 0
        self._distance = total - source
        period = (tokens[source : source + most] + guessed)[:most]  # shorter if the text is repeating itself
        return (period * -(-most // len(period)))[:most], length


def _matching(tokens: list[int], end: int, ending: list[int]) -> int:
    """How many tokens before `end` equal the last of `ending`."""
    length, most = 0, min(end, len(ending))
    while length < most and tokens[end - length - 1] == ending[-length - 1]:
        length += 1
    return length
