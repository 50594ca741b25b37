"""Chooses the flows that are held out for early stopping and calibration.

Flows that come together are alike, so holding out single flows would promise fewer false alarms
than new traffic gives. Whole blocks of time are held out. Blocks differ widely in how much new
traffic they bring, and the networks can be trained only once, so the neighbour detector, which is
cheap to refit, tries every block. The blocks that are most typical of the whole are held out.

Windows are split apart from heads, and by whole flows: two windows of one flow are nearly twins.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np
from numpy.typing import NDArray

from oddflow.errors import ModelError
from oddflow.models.calibration import MIN_IN_TAIL, Tail
from oddflow.models.encoding.fields import VERSION
from oddflow.models.neighbours.search import RESOLUTION, Neighbours
from oddflow.traffic.heads import Heads

Span = tuple[float, float]  # from one flow's start to another's, in Unix seconds

MIN_FLOWS = 100
MIN_LONG_FLOWS = 50  # to judge windows, of which there must be MIN_FLOWS
BLOCKS = 10
HELD_OUT_BLOCKS = 2
COMPARED_SCORES = np.array([1.5, 2.0, 2.5, 3.0])
NEARLY = 0.75
TOO_EASY = 3  # blocks that would set thresholds too low are this much worse than the reverse


@dataclass(frozen=True)
class Split:
    learned: Heads
    held_out: Heads
    novelty: Tail  # of each flow's distance from the flows of the other blocks
    learned_spans: list[Span]
    heads: Heads
    blocks: NDArray[np.intp]

    def novelty_in(self, grid_version: int) -> Tail:
        """A model that is calibrated again keeps the grid that it was trained on."""
        if grid_version == VERSION:
            return self.novelty
        return Tail.fit(_distances(self.heads, self.blocks, grid_version), RESOLUTION)


def split(heads: Heads, learned_before: Sequence[Span] = ()) -> Split:
    """`heads` are in order of time.

    Networks find the flows that they learned before too familiar, so those are not held out.
    """
    if len(heads) < MIN_FLOWS:
        raise ModelError(
            f"too few flows: found {len(heads)}, and a model needs at least {MIN_FLOWS} "
            "(several thousand is better)"
        )
    blocks = np.arange(len(heads)) * BLOCKS // len(heads)
    return _split(heads, blocks, heads.flows["start_ns"] / 1e9, learned_before)


def split_windows(windows: Heads, learned_before: Sequence[Span] = ()) -> Split | None:
    """None if they are too few to set a threshold by."""
    _, first, flow = np.unique(windows.flows["flow_id"], return_index=True, return_inverse=True)
    if len(first) < MIN_LONG_FLOWS or len(windows) < MIN_FLOWS:
        return None
    blocks = (np.argsort(np.argsort(first)) * BLOCKS // len(first))[flow]
    # The spans are those of heads. Windows may have been learned from the time between them too.
    learned = [(min(learned_before)[0], max(learned_before)[1])] if learned_before else []
    return _split(windows, blocks, windows.flows["start_ns"][first][flow] / 1e9, learned)


def _distances(heads: Heads, blocks: NDArray[np.intp], grid_version: int) -> NDArray[np.float32]:
    distances = np.empty(len(heads), np.float32)
    for block in range(BLOCKS):
        others = Neighbours.fit(heads.where(blocks != block), grid_version)
        distances[blocks == block] = others.score(others.encode(heads.where(blocks == block)))
    return distances


def _split(
    heads: Heads,
    blocks: NDArray[np.intp],
    seconds: NDArray[np.float64],
    learned_before: Sequence[Span],
) -> Split:
    distances = _distances(heads, blocks, VERSION)
    novelty = Tail.fit(distances, RESOLUTION)

    def mismatch(held: NDArray[np.bool_]) -> float:
        thresholds = Tail.fit(distances[held], RESOLUTION).raw_at(COMPARED_SCORES)
        excess = novelty(thresholds) - COMPARED_SCORES
        return float(np.maximum(excess, -TOO_EASY * excess).sum())

    # Blocks side by side would leave a fifth of the day unseen.
    choices = [c for c in combinations(range(BLOCKS), HELD_OUT_BLOCKS) if min(np.diff(c)) > 1]
    unseen = np.ones(len(heads), bool)
    for first, last in learned_before:
        unseen &= (seconds < first) | (seconds > last)
    masks = [np.isin(blocks, choice) for choice in choices]
    if (most := max((mask & unseen).sum() for mask in masks)) >= MIN_IN_TAIL:
        masks = [mask & unseen for mask in masks if (mask & unseen).sum() > NEARLY * most]
    held = min(masks, key=mismatch)
    learned, held_out = (heads.take(np.flatnonzero(rows)) for rows in (~held, held))
    edges = np.flatnonzero(np.diff(~held, prepend=False, append=False)).reshape(-1, 2)
    spans = [(float(seconds[start]), float(seconds[stop - 1])) for start, stop in edges]
    return Split(learned, held_out, novelty, spans, heads, blocks)
