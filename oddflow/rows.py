"""Joining and splitting results."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from oddflow.models.results import DETECTORS, Results
from oddflow.traffic.heads import FLOW, joined

_NOTHING = Results(
    np.zeros(0, FLOW),
    np.zeros(0, np.float32),
    np.zeros((0, len(DETECTORS)), np.float32),
    np.zeros(0, np.int8),
    {},
)


def concat_results(parts: Sequence[Results]) -> Results:
    if len(parts) <= 1:
        return parts[0] if parts else _NOTHING
    starts = accumulate(map(len, parts), initial=0)
    return Results(
        joined([part.flows for part in parts]),
        np.concatenate([part.score for part in parts]),
        np.concatenate([part.scores for part in parts]),
        np.concatenate([part.anomalous for part in parts]),
        {
            start + row: reasons
            for start, part in zip(starts, parts, strict=False)
            for row, reasons in part.reasons.items()
        },
    )


def take_results(results: Results, rows: NDArray[np.intp]) -> Results:
    """`rows` must ascend, without repeats."""
    if len(rows) == len(results):
        return results
    odd = np.flatnonzero(results.anomalous[rows] == 1)
    pairs = zip(odd.tolist(), rows[odd].tolist(), strict=True)
    return Results(
        results.flows.take(rows),
        results.score[rows],
        results.scores[rows],
        results.anomalous[rows],
        {place: results.reasons.get(row, []) for place, row in pairs},
    )
