"""What it costs to write more into each worker's cache, judged by how much its statuses say that it has written.

The aim is that the fleet evicts what one pooled cache would, and that no worker does more than its share. Time is
counted in turnovers of the whole fleet's cache, so nothing here depends on the traffic's pace or on a clock.
"""

from __future__ import annotations

import math

import numpy as np

# In tokens computed, for each new token: evicting a token that was just written, and having done twice one's share.
EVICT_WEIGHT = 6.0
SHARE_WEIGHT = 20.0
SHARE_TURNOVERS = 10.0  # for how long work is remembered
_PARTS = 32


class Pressure:
    """Workers are numbered from 0, and removing one renumbers those after it."""

    def __init__(self) -> None:
        self._capacities: np.ndarray = np.zeros(0)  # in tokens
        # The worth of each part of each cache, next to be evicted first: 1 when written, and less with age.
        self._worths: np.ndarray = np.zeros((0, _PARTS))
        self._means: np.ndarray = np.zeros((0, _PARTS))  # of the parts up to each
        self._begun: np.ndarray = np.zeros(0)  # how much of the next part is overwritten
        self._shares: np.ndarray = np.zeros(0)  # of recent writes; 1 on average in a fleet that has run a while

    def add(self, capacity_tokens: float) -> None:
        """A new worker has an empty cache, but no arrears of work."""
        self._shares = np.append(self._shares, self._shares.mean() if len(self._shares) else 0)
        self._capacities, self._begun = np.append(self._capacities, capacity_tokens), np.append(self._begun, 0)
        self._worths, self._means = (np.vstack([parts, np.zeros(_PARTS)]) for parts in (self._worths, self._means))

    def remove(self, worker: int) -> None:
        self._capacities, self._worths, self._means, self._begun, self._shares = (
            np.delete(values, worker, axis=0)
            for values in (self._capacities, self._worths, self._means, self._begun, self._shares)
        )

    def found(self, worker: int, tokens: int) -> None:
        """The worker wrote this much before the gateway met it, presumably at the pace of the rest."""
        ages = np.arange(_PARTS, 0, -1) / _PARTS
        self._set(worker, np.exp(-ages) * (ages <= tokens / self._capacities[worker]))

    def wrote(self, worker: int, tokens: int) -> None:
        turnovers = tokens / self._capacities.sum()
        self._worths *= math.exp(-turnovers)
        self._means *= math.exp(-turnovers)
        self._shares *= math.exp(-turnovers / SHARE_TURNOVERS)
        self._shares[worker] += len(self._shares) * turnovers / SHARE_TURNOVERS
        parts, self._begun[worker] = divmod(self._begun[worker] + _PARTS * tokens / self._capacities[worker], 1)
        if parts:
            self._set(worker, np.append(self._worths[worker], np.ones(min(int(parts), _PARTS)))[-_PARTS:])

    def reused(self, worker: int, tokens: int) -> None:
        """Hits made these tokens recent again. Nothing says how old they were, so they are taken from the middle."""
        if parts := min(round(_PARTS * tokens / self._capacities[worker]), _PARTS):
            worths, start = self._worths[worker], (_PARTS - parts) // 2
            self._set(worker, np.concatenate([worths[:start], worths[start + parts :], np.ones(parts)]))

    def of(self, tokens: int) -> tuple[np.ndarray, np.ndarray]:
        """For each worker and each of `tokens` new tokens: the cost of what it evicts, and of the work done lately."""
        last = np.minimum(self._begun + _PARTS * tokens / self._capacities, _PARTS - 1).astype(np.intp)
        evicted = self._means[np.arange(len(last)), last] * np.minimum(self._capacities / tokens, 1)
        fair = self._shares.sum() / len(last)  # up to here work is free, so that evictions alone decide
        return EVICT_WEIGHT * evicted, SHARE_WEIGHT * np.maximum(self._shares - fair, 0)

    def _set(self, worker: int, worths: np.ndarray) -> None:
        self._worths[worker], self._means[worker] = worths, worths.cumsum() / np.arange(1, _PARTS + 1)
