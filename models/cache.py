"""Remembers raw scores by encoded head, so that a repeat is scored once."""

from __future__ import annotations

import secrets
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from oddflow.compiling import cached

Rows = NDArray[np.intp]
Keys = NDArray[np.uint64]
SLOTS = 1 << 20


def fingerprints(tokens: NDArray[Any]) -> Keys:
    """An odd 64-bit key for each row. Secret salts keep a sender from planning a collision."""
    words = tokens.view(np.uint64)
    keys: Keys = _fingerprints(words, _SALTS[: words.shape[1]])
    return keys


def distinct_rows(tokens: NDArray[Any]) -> tuple[Rows, Rows]:
    """The first of each distinct row, in no fixed order, and each row's place among those."""
    _, first, repeats = np.unique(fingerprints(tokens), return_index=True, return_inverse=True)
    return first, repeats


_SALTS = np.random.default_rng(secrets.randbits(128)).integers(0, 2**64, 2048, np.uint64)


@cached()
def _fingerprints(words: Keys, salts: Keys) -> Keys:
    keys = np.empty(len(words), np.uint64)
    for row in range(len(words)):
        key = np.uint64(0)
        for at in range(len(salts)):
            word = words[row, at] ^ salts[at]
            word = (word ^ word >> np.uint64(32)) * np.uint64(0xBF58476D1CE4E5B9)
            word = (word ^ word >> np.uint64(29)) * np.uint64(0x94D049BB133111EB)
            key += word ^ word >> np.uint64(32)
        keys[row] = key | np.uint64(1)
    return keys


class ScoreCache:
    """A fixed table in which a new key replaces whichever held its slot. Threads take turns."""

    def __init__(self, columns: int, slots: int = SLOTS) -> None:
        self._lock = threading.Lock()
        self._keys = np.zeros(slots, np.uint64)
        self._scores = np.zeros((slots, columns), np.float32)

    def holds(self, keys: Keys) -> NDArray[np.bool_]:
        held: NDArray[np.bool_] = self._keys[self._slots(keys)] == keys
        return held

    def fetch(
        self, keys: Keys, compute: Callable[[Rows], NDArray[np.float32]]
    ) -> NDArray[np.float32]:
        """Scores for `keys`. `compute` gets the row of each distinct key that is not held."""
        with self._lock:
            scores = self._scores[self._slots(keys)]
            missed = np.flatnonzero(~self.holds(keys))
            if len(missed):
                new, first, repeats = np.unique(
                    keys[missed], return_index=True, return_inverse=True
                )
                computed = compute(missed[first])
                scores[missed] = computed[repeats]
                slots = self._slots(new)
                self._keys[slots] = new
                won = self._keys[slots] == new  # two new keys may want one slot
                self._scores[slots[won]] = computed[won]
        return scores

    def _slots(self, keys: Keys) -> Rows:
        return ((keys >> np.uint64(1)) % np.uint64(len(self._keys))).astype(np.intp)
