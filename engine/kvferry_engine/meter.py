"""A recent rate, for the gateway to route by."""

from __future__ import annotations

import time

_KEPT = 0.9  # of the past, at each new measurement


class Meter:
    def __init__(self, lifetime_seconds: float = float("inf")) -> None:
        self._amount = self._seconds = self._expiry = 0.0
        self._lifetime_seconds = lifetime_seconds

    def add(self, amount: float, seconds: float) -> None:
        kept = _KEPT if self.rate else 0
        self._amount, self._seconds = self._amount * kept + amount, self._seconds * kept + seconds
        self._expiry = time.monotonic() + self._lifetime_seconds

    @property
    def rate(self) -> float:
        """0 if unknown. A rate that is so poor that nothing is tried again must expire, or it would stand for ever."""
        return self._amount / self._seconds if self._seconds and time.monotonic() < self._expiry else 0.0
