"""Exact nearest neighbours among field grids.

Two grids differ at a position by the gap between their tokens, up to the field's reach, times
the position's importance. Distances are whole numbers, so every device gives the same ones.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from numba import njit
from numpy.typing import NDArray

from oddflow.compiling import cached
from oddflow.models.cache import distinct_rows
from oddflow.models.encoding import grid as field_grid
from oddflow.models.encoding.fields import (
    ABSENT,
    IMPORTANCE,
    POSITIONS,
    REACH,
    UNKNOWN,
    VERSION,
    are_windows,
)
from oddflow.models.encoding.sheet import VALUE
from oddflow.traffic.heads import Heads
from oddflow.traffic.names.credentials import mask_credentials

Grids = NDArray[np.int16]

NEAREST = 3  # flows whose distances make the score
MAX_GRIDS, MAX_WINDOW_GRIDS = 8192, 2048  # apart, so that windows push out no head
RESOLUTION = 0.5  # the least rise in the score that may make a flow ten times rarer
UNIT = 96  # the distance that a whole difference makes at a position of importance 1
STEP = np.maximum(np.round(UNIT * IMPORTANCE / REACH), 1).astype(np.int16)
FAR = ABSENT + REACH.max()  # stands for ABSENT, out of every token's reach
TILE = 16  # grids that share one bounding box
_BEYOND = np.iinfo(np.int32).max


def spread(grids: Grids) -> Grids:
    return np.where(grids == ABSENT, FAR, grids)


def _distinct(heads: Heads, most: int, version: int) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    # Sorted by the positions that count most, so that the grids in one tile are alike.
    order = np.argsort(-IMPORTANCE, kind="stable")
    tokens = field_grid.encode(heads, version)[:, order]
    rows = np.ascontiguousarray(tokens, ">u2").view(f"V{2 * POSITIONS}").ravel()
    _, first, counts = np.unique(rows, return_index=True, return_counts=True)
    if len(first) > most:
        rng = np.random.default_rng(0)
        kept = np.sort(rng.choice(len(first), most, False, counts / counts.sum()))
        first, counts = first[kept], counts[kept]
    return field_grid.measure(heads.take(first), version)[..., VALUE], counts.astype(np.int32)


@dataclass(frozen=True)
class Neighbours:
    """One normal flow's measured values for each distinct grid, and how many flows had it."""

    values: NDArray[np.int32]
    counts: NDArray[np.int32]
    # Of the grid. It is an array so as to be stored with the others, and the first had none.
    version: NDArray[np.int32] = field(default_factory=lambda: np.ones(1, np.int32))

    @staticmethod
    def fit(heads: Heads, version: int = VERSION) -> Neighbours:
        if version == 1:  # which copies payload bytes
            heads = mask_credentials(heads)
        later = heads.flows["window"] > 0
        parts = [(heads.where(~later), MAX_GRIDS), (heads.where(later), MAX_WINDOW_GRIDS)]
        values, counts = zip(*(_distinct(*part, version) for part in parts), strict=True)
        stored = np.full(1, version, np.int32)
        return Neighbours(np.concatenate(values), np.concatenate(counts), stored)

    @property
    def grid_version(self) -> int:
        return int(self.version[0])

    def encode(self, heads: Heads) -> Grids:
        """The grids to score: those of `heads`, with what was not captured filled in."""
        return self.complete(field_grid.encode(heads, self.grid_version, with_unknown=True))

    def complete(self, grids: Grids) -> Grids:
        """Fills in UNKNOWN tokens from the normal grid that makes each look most normal."""
        partial, later = grids.min(1, initial=0) == UNKNOWN, are_windows(grids)
        if not partial.any():
            return grids
        grids = grids.copy()
        for kind, rows in ((self.of_heads, partial & ~later), (self.of_windows, partial & later)):
            if rows.any():
                own = grids[rows]
                grids[rows] = np.where(own == UNKNOWN, kind._likeliest(own), own)
        return grids

    def _likeliest(self, grids: Grids) -> Grids:
        if not len(self.counts):
            return np.full_like(grids, ABSENT)
        first, repeats = distinct_rows(grids)
        indices = self._nearest(grids[first], 1, STEP, self._own_distances)[1]
        likeliest: Grids = self.grids.take(indices[repeats, 0], axis=0)
        return likeliest

    @cached_property
    def _own_distances(self) -> NDArray[np.int32]:
        """How odd each grid is itself. Among those that are not odd, the commonest comes first."""
        return (UNIT * (self.score(self.grids) + 1 / self.counts)).astype(np.int32)

    @cached_property
    def of_heads(self) -> Neighbours:
        return self._where(~are_windows(self.grids))

    @cached_property
    def of_windows(self) -> Neighbours:
        return self._where(are_windows(self.grids))

    def _where(self, chosen: NDArray[np.bool_]) -> Neighbours:
        if chosen.all():
            return self
        return replace(self, values=self.values[chosen], counts=self.counts[chosen])

    @cached_property
    def grids(self) -> Grids:
        return np.ascontiguousarray(field_grid.tokens_of(self.values))

    @cached_property
    def _tiles(self) -> tuple[Grids, Grids, Grids]:
        grids = spread(self.grids)
        starts = np.arange(0, len(grids), TILE)
        return grids, np.minimum.reduceat(grids, starts), np.maximum.reduceat(grids, starts)

    def nearest(
        self, grids: Grids, count: int, step: Grids = STEP
    ) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
        """Distances to the nearest distinct grids, nearest first, and their indices."""
        return self._nearest(grids, count, step, np.zeros_like(self.counts))

    def _nearest(
        self, grids: Grids, count: int, step: Grids, extra: NDArray[np.int32]
    ) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
        shape = (len(grids), min(count, len(self.grids)))
        distances, indices = np.full(shape, _BEYOND, np.int32), np.zeros(shape, np.int32)
        _search(spread(grids), *self._tiles, REACH, step, extra, distances, indices)
        return distances, indices

    @staticmethod
    def distances(grid: Grids, grids: Grids) -> NDArray[np.float64]:
        """From one grid to each of the others, in the units of a score."""
        gaps = np.minimum(np.abs(spread(grids) - spread(grid)), REACH)
        return np.asarray(gaps @ STEP / UNIT)

    def mean_distance(
        self, distances: NDArray[np.int32], indices: NDArray[np.int32], flows: int = NEAREST
    ) -> NDArray[np.float32]:
        """The mean distance to the nearest flows. A grid counts once for each of its flows."""
        taken = np.diff(np.minimum(self.counts[indices].cumsum(1), flows), axis=1, prepend=0)
        mean: NDArray[np.float64] = (distances * taken).sum(1) / taken.sum(1)
        return (mean / UNIT).astype(np.float32)

    def score(self, grids: Grids) -> NDArray[np.float32]:
        return self.mean_distance(*self.nearest(grids, NEAREST))


# The casts keep the sums in 16-bit lanes, which the weights cannot overflow.
@njit(inline="always")
def _distance(grid: Grids, low: Grids, high: Grids, reach: Grids, step: Grids) -> int:
    """From a grid to the nearest point of a box."""
    total = np.int16(0)
    for at in range(POSITIONS):
        gap = max(np.int16(low[at] - grid[at]), np.int16(grid[at] - high[at]), np.int16(0))
        total = np.int16(total + np.int16(min(gap, reach[at]) * step[at]))
    return int(total)


@cached()
def _search(
    queries: Grids,
    grids: Grids,
    lows: Grids,
    highs: Grids,
    reach: Grids,
    steps: Grids,
    extra: NDArray[np.int32],
    distances: NDArray[np.int32],
    indices: NDArray[np.int32],
) -> None:
    """Looks in the most promising tile, then in each other one that could hold a nearer grid.

    A query's UNKNOWN tokens do not count, and each grid's `extra` is added to its distance.
    """
    tiles, last = len(lows), distances.shape[1] - 1
    bounds, step = np.empty(tiles, np.int32), np.empty_like(steps)
    for row in range(len(queries)):
        query, best, found = queries[row], distances[row], indices[row]
        for at in range(POSITIONS):
            step[at] = 0 if query[at] == UNKNOWN else steps[at]
        for tile in range(tiles):
            bounds[tile] = _distance(query, lows[tile], highs[tile], reach, step)
        first = int(bounds.argmin())
        for turn in range(tiles):
            tile = (first + turn) % tiles
            if bounds[tile] >= best[last]:
                continue
            for index in range(tile * TILE, min((tile + 1) * TILE, len(grids))):
                distance = _distance(query, grids[index], grids[index], reach, step) + extra[index]
                if distance < best[last]:
                    place = last
                    while place and best[place - 1] > distance:
                        best[place], found[place] = best[place - 1], found[place - 1]
                        place -= 1
                    best[place], found[place] = distance, index
