"""What a model says of a batch of flows, and the thresholds that it judges by."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TypedDict

import numpy as np
from numpy.typing import NDArray

DETECTORS = ("disenmamba", "freeup", "neighbours")
DEFAULT_FALSE_ALARM_RATE = 0.001
UNJUDGED = -1


@dataclass(frozen=True)
class Thresholds:
    """A false-alarm rate, or raw thresholds by name ("score" or a detector) that override it."""

    false_alarm_rate: float = DEFAULT_FALSE_ALARM_RATE
    raw: Mapping[str, float] = field(default_factory=dict)

    def cutoffs(self) -> Mapping[str, float]:
        """A flow is anomalous when any of these scores is above its cutoff."""
        return self.raw or {"score": float(-np.log10(self.false_alarm_rate))}


class Reason(TypedDict):
    packet: int  # counted from 1
    field: str
    text: str


@dataclass(frozen=True)
class Results:
    """A score of s means that one normal flow in 10**s looks as odd."""

    flows: NDArray[np.void]  # traffic.heads.FLOW, (n,)
    score: NDArray[np.float32]  # (n,); NaN where nothing could judge the flow
    scores: NDArray[np.float32]  # (n, len(DETECTORS)); NaN where a detector did not see the flow
    anomalous: NDArray[np.int8]  # (n,): 1, 0, or UNJUDGED with no score or with the starter
    reasons: Mapping[int, list[Reason]]  # by row, for the anomalous flows

    def __len__(self) -> int:
        return len(self.flows)
