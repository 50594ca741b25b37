"""A bounded map from 64-bit keys to numbers, read and written a batch at a time."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

Keys = NDArray[np.uint64]
Values = NDArray[np.int64]

# The oldest keys are forgotten a run at a time, and a run is at most this share of the whole.
RUNS_IN_CAPACITY = 8


class Ledger:
    """Sorted runs, the newest last. Runs of like length are merged, so there are always few."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._runs: list[tuple[Keys, Values]] = []

    def __len__(self) -> int:
        return sum(len(keys) for keys, _ in self._runs)

    def get(self, keys: Keys) -> Values:
        """0 for a key that is not there."""
        order = np.argsort(keys)  # a search for sorted keys stays in the cache
        wanted, found = keys[order], np.zeros(len(keys), np.int64)
        for known, values in self._runs if len(keys) else []:
            places = np.minimum(known.searchsorted(wanted), len(known) - 1)
            hits = known[places] == wanted
            found[order[hits]] = values[places[hits]]
        return found

    def put(self, keys: Keys, values: Values | int) -> list[Values]:
        """The first of equal keys counts. Returns the values that were forgotten to make room."""
        if not len(keys):
            return []
        runs = self._runs
        numbers = np.broadcast_to(np.asarray(values, np.int64), keys.shape)
        while runs and len(runs[-1][0]) <= min(
            2 * len(keys), self._capacity // RUNS_IN_CAPACITY - len(keys)
        ):
            older = runs.pop()
            keys, numbers = np.concatenate([keys, older[0]]), np.concatenate([numbers, older[1]])
        keys, first = np.unique(keys, return_index=True)
        runs.append((keys, numbers[first]))
        forgotten = []
        while len(self) > self._capacity:
            forgotten.append(runs.pop(0)[1])
        return forgotten
