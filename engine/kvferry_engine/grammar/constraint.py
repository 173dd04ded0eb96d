"""Where one answer stands in its grammar.

Nothing in xgrammar bounds the time of a mask: under an ambiguous grammar it grows with the cube of the answer's length.
Every request of a step waits for it, so a constraint that overspends its allowance gives up, and allows no token.
"""

from __future__ import annotations

import contextlib
import copy
import os
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from kvferry_engine.grammar.forecast import Forecast, Speller
from kvferry_engine.grammar.trial import NICENESS

if TYPE_CHECKING:
    import xgrammar

ALLOWANCE_SECONDS = 1.0  # the most that can be saved up
SECONDS_PER_TOKEN = 0.05  # an ordinary mask takes a thousandth of this
_TOO_SLOW = "the grammar is too ambiguous to follow at speed; rewrite it so that a text matches in one way only"

T = TypeVar("T")


class GrammarError(Exception):
    """Its text goes to the client."""


@dataclass
class Compiled:
    native: xgrammar.CompiledGrammar
    watched: bool  # whether a single mask might take long, and must be made where it can be left behind
    speller: Speller | None = None
    ran_away: bool = False  # one was left behind, and may still be running


def patiently(work: Callable[[], T], seconds: float) -> Future[T]:
    """Run `work` on a new thread, and wait for `seconds`. If it needs more, it goes on at a low priority."""
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except Exception as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=run, name="grammar", daemon=True)
    thread.start()
    thread.join(seconds)
    if thread.is_alive() and thread.native_id and sys.platform == "linux":  # elsewhere threads share one priority
        with contextlib.suppress(OSError):  # it has just ended, or is lower already
            os.setpriority(os.PRIO_PROCESS, thread.native_id, NICENESS)
    return outcome


class Constraint:
    """Used by one thread at a time. xgrammar releases the GIL while it works."""

    def __init__(self, grammar: Compiled, stop_token_ids: frozenset[int]) -> None:
        import xgrammar

        if grammar.ran_away:
            raise GrammarError(_TOO_SLOW)
        self.failure: str | None = None  # why it gave up, for the client
        self._grammar = grammar
        self._matcher = xgrammar.GrammarMatcher(grammar.native, override_stop_tokens=sorted(stop_token_ids) or None)
        self._seconds_left = ALLOWANCE_SECONDS

    def fork(self) -> Constraint:
        twin = copy.copy(self)
        twin._matcher = self._matcher.fork()
        return twin

    def forecast(self, prompt_length: int) -> Forecast | None:
        """Only before the first token. None if following guesses through this grammar might be slow."""
        speller = None if self._grammar.watched else self._grammar.speller
        return Forecast(self._matcher.fork(), speller, prompt_length) if speller else None

    def accept(self, token: int) -> bool:
        if self._is_over():
            return False
        self._seconds_left = min(self._seconds_left + SECONDS_PER_TOKEN, ALLOWANCE_SECONDS)
        return self._charged(lambda: self._matcher.accept_token(token))

    def fill(self, masks: np.ndarray, row: int) -> None:
        """Set bit t % 32 of word t // 32 in `masks[row]` if token t may come next, and clear it if not."""
        if self._is_over():
            masks[row] = 0
        elif not self._grammar.watched:
            self._charged(lambda: self._matcher.fill_next_token_bitmask(masks, row))
        else:
            mask = np.empty_like(masks[row])  # its own, since it may be written long after this step
            filling = patiently(
                lambda: self._charged(lambda: self._matcher.fill_next_token_bitmask(mask)), 2 * ALLOWANCE_SECONDS
            )
            if filling.done():
                filling.result()
                masks[row] = mask
            else:
                self.failure, self._grammar.ran_away = _TOO_SLOW, True
                filling.add_done_callback(lambda _: setattr(self._grammar, "ran_away", self._seconds_left < 0))
                masks[row] = 0

    def _is_over(self) -> bool:
        if self._seconds_left < 0:
            self.failure = _TOO_SLOW
        return self.failure is not None or self._matcher.is_terminated()

    def _charged(self, work: Callable[[], bool]) -> bool:
        began = time.thread_time()  # so that a busy machine costs the grammar nothing
        result = work()
        self._seconds_left -= time.thread_time() - began
        return result
