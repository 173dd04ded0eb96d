"""One request's guesses, and how likely each is to be right.

Every guess is checked against the tokens that come, whether or not a step ran it. So the odds stay current while
speculation has backed off, at no cost in rows.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from kvferry_engine.speculation.lookup import LONGEST_MATCH, Lookup

if TYPE_CHECKING:
    from kvferry_engine.grammar.forecast import Forecast

# A guess is of a kind: the length of the match that it continues, or one of the grammar's.
_KIND_OF_MATCH = (0, 0, 1, 2, 3, 3, 4, 4, 4, 5, 5, 5, 6)
_FORCED, _LIKELY = 7, 8
_FIRST_ODDS = (0.2, 0.35, 0.5, 0.6, 0.7, 0.8, 0.9, 0.9, 0.6)
_REQUEST_MEMORY, _WORKER_MEMORY = 12, 100  # guesses of one kind
_HOPELESS = 0.05


def first_odds() -> list[float]:
    return list(_FIRST_ODDS)


class Guess(NamedTuple):
    token: int
    kind: int
    chance: float  # that it and all before it are right

    @property
    def forced(self) -> bool:
        return self.kind >= _FORCED


class Drafter:
    def __init__(self, worker_odds: list[float], forecast: Forecast | None = None) -> None:
        """A request's odds start from its worker's, which it also keeps up to date."""
        self._worker_odds, self._odds = worker_odds, worker_odds.copy()
        self._forecast = forecast
        self._lookup = Lookup()
        self._position = 0  # of the first of the last guesses
        self._guesses: list[Guess] = []

    def guess(self, tokens: list[int], most: int) -> list[Guess]:
        self._learn(tokens)
        self._position, self._guesses = len(tokens), []
        if not (forecast := self._forecast):
            self._add(self._copied(tokens, most), most)
        elif forecast.follow(tokens):
            with forecast.exploring():
                self._explore(forecast, tokens, most)
        return self._guesses

    def _explore(self, forecast: Forecast, tokens: list[int], most: int) -> None:
        """The grammar gives the structure and lookups fill it in, each going on from the other's guesses."""
        while len(self._guesses) < most:
            offered = [(token, _FORCED if sure else _LIKELY) for token, sure in forecast.ahead()]
            offered = offered or self._copied(tokens, 2)
            allowed = forecast.suppose([token for token, _ in offered])
            if not (self._add(offered[:allowed], most) and 0 < allowed == len(offered)):
                return

    def _copied(self, tokens: list[int], most: int) -> list[tuple[int, int]]:
        following, length = self._lookup.continuation(tokens, [guess.token for guess in self._guesses], most)
        return [(token, _KIND_OF_MATCH[min(length + index, LONGEST_MATCH)]) for index, token in enumerate(following)]

    def _add(self, offered: list[tuple[int, int]], most: int) -> bool:
        """False if no more is worth guessing. The first guess is always made, or poor odds could never recover."""
        guesses = self._guesses
        chance = guesses[-1].chance if guesses else 1.0
        for token, kind in offered:
            if len(guesses) == most or chance < _HOPELESS:
                return False
            chance *= self._odds[kind]
            guesses.append(Guess(token, kind, chance))
        return True

    def _learn(self, tokens: list[int]) -> None:
        came = tokens[self._position : self._position + len(self._guesses)]
        for (token, kind, _), actual in zip(self._guesses, came, strict=False):
            right = token == actual
            self._odds[kind] += (right - self._odds[kind]) / _REQUEST_MEMORY
            self._worker_odds[kind] += (right - self._worker_odds[kind]) / _WORKER_MEMORY
            if not right:
                return
