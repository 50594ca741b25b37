"""A bounded, even sample of the flows in some captures."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from oddflow.models.folder import Arrays
from oddflow.traffic.heads import Heads
from oddflow.training import holdout

MAX_WINDOWS = 10_000
WINDOWS_OF_A_FLOW = 32  # at most, so that a few endless flows do not stand for all
EARLY_WINDOWS = 8  # a later one has less chance to be drawn, by its number


class _Reservoir:
    """Keeps the heads with the lowest random keys. Memory holds little more than `limit`."""

    def __init__(self, limit: int, rng: np.random.Generator) -> None:
        self._limit, self._rng = limit, rng
        self._kept, self._keys = [Heads.empty()], [np.zeros(0)]
        self._held = self.seen = 0
        self._max_key = np.inf  # the highest key that can still be kept

    def add(self, heads: Heads, rows: NDArray[np.intp]) -> None:
        weight = np.maximum(heads.flows["window"][rows] / EARLY_WINDOWS, 1)
        keys = self._rng.random(len(rows)) * weight
        candidates = keys < self._max_key
        self.seen += len(rows)
        if not candidates.any():  # or a long capture would leave millions of empty batches here
            return
        self._kept.append(heads.take(rows[candidates]))
        self._keys.append(keys[candidates])
        self._held += int(candidates.sum())
        if self._held > self._limit + self._limit // 4:
            self._held = len(self.kept())
            self._max_key = float(self._keys[0].max())

    def kept(self) -> Heads:
        keys = np.concatenate(self._keys)
        rows = np.sort(np.argsort(keys)[: self._limit])
        self._kept, self._keys = [Heads.concat(self._kept).take(rows)], [keys[rows]]
        return self._kept[0]


@dataclass(frozen=True)
class Sample:
    heads: Heads  # in order of time, with any windows among them
    flows_seen: int
    learned_before: Sequence[holdout.Span] = ()  # by the networks that are to be calibrated
    profiles: Arrays | None = None  # learned from every flow seen, and not from the sample

    @staticmethod
    def draw(batches: Iterable[Heads], limit: int, seed: int = 0) -> Sample:
        """Up to `limit` flows, each with the same chance, and some windows beside them."""
        flows = _Reservoir(limit, np.random.default_rng(seed))
        windows = _Reservoir(min(limit, MAX_WINDOWS), np.random.default_rng([seed, 1]))
        for heads in batches:
            flows.add(heads, np.flatnonzero(heads.flows["window"] == 0))
            windows.add(heads, np.flatnonzero(heads.flows["window"]))
        drawn = Heads.concat([flows.kept(), windows.kept()])
        in_time = drawn.take(np.argsort(drawn.flows["start_ns"], kind="stable"))
        return Sample(in_time, flows.seen)

    @cached_property
    def flows(self) -> Heads:
        """The head of each flow, and no window."""
        return self.heads.where(self.heads.flows["window"] == 0)

    @cached_property
    def windows(self) -> Heads:
        """Those that training uses."""
        rng = np.random.default_rng(0)
        rows = rng.permutation(np.flatnonzero(self.heads.flows["window"]))
        rows = rows[np.argsort(self.heads.flows["flow_id"][rows], kind="stable")]
        ids = self.heads.flows["flow_id"][rows]
        rows = rows[np.arange(len(rows)) - np.searchsorted(ids, ids) < WINDOWS_OF_A_FLOW]
        return self.heads.take(np.sort(rng.permutation(rows)[:MAX_WINDOWS]))

    def describe(self) -> dict[str, int]:
        """What a model's card says of its training data. Times are Unix seconds."""
        first, last = (int(time) // 10**9 for time in self.flows.flows["start_ns"][[0, -1]])
        counts = {"flows": len(self.flows), "of_flows": self.flows_seen}
        return {**counts, "windows": len(self.windows), "from": first, "to": last}

    @cached_property
    def split(self) -> holdout.Split:
        return holdout.split(self.flows, self.learned_before)

    @cached_property
    def window_split(self) -> holdout.Split | None:
        return holdout.split_windows(self.windows, self.learned_before)

    @cached_property
    def learned(self) -> Heads:
        """The heads and windows that are not held out."""
        windows = self.window_split.learned if self.window_split else self.windows
        return Heads.concat([self.split.learned, windows])
