"""Which of a batch's flows bring their packets to the monitor."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from oddflow.models.results import Results

# Packets are ten times the size of results, so of a large batch only so many normal flows bring
# theirs, unless the baseline asks for more.
ALWAYS_WITH_PACKETS = 256
HIGHEST_WITH_PACKETS = 8  # for the console, which shows them before any flow can be anomalous


def draws(flows: NDArray[np.void]) -> NDArray[np.float64]:
    """A uniform number from 0 to 1 for each flow and window, the same in every process.

    The flows with the lowest draws are therefore a fair sample.
    """
    mixed = flows["flow_id"] ^ flows["window"].astype(np.uint64) << np.uint64(48)
    for odd in (0x9E3779B97F4A7C15, 0xD6E8FEB86659FD93):
        mixed = (mixed ^ mixed >> np.uint64(32)) * np.uint64(odd)
    drawn: NDArray[np.float64] = (mixed >> np.uint64(11)) / 2.0**53
    return drawn


def rows_with_packets(results: Results, share: float) -> NDArray[np.intp]:
    """Every anomalous flow, the highest scores, and a fair sample of the rest."""
    drawn, later = draws(results.flows), results.flows["window"] > 0
    cutoffs = np.ones(len(results))
    for kind in (later, ~later):  # apart, or the few windows would be lost among the heads
        if kind.sum() > ALWAYS_WITH_PACKETS:
            lowest_left_out = np.partition(drawn[kind], ALWAYS_WITH_PACKETS)[ALWAYS_WITH_PACKETS]
            cutoffs[kind] = max(share, lowest_left_out)
    cutoffs[np.argsort(-results.score)[:HIGHEST_WITH_PACKETS]] = 1
    return np.flatnonzero((drawn < cutoffs) | (results.anomalous == 1))
