"""The summary of a scored capture, which is the same on every path."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from typing import Any

from cachetools import LRUCache

from oddflow.models.card import STARTER_NOTE
from oddflow.models.results import UNJUDGED, Results
from oddflow.traffic.stream import Summary

# A flow that is odd again in a later window counts once, unless so many odd flows came between.
MAX_REMEMBERED_FLOWS = 100_000


@dataclass
class ResultSummary:
    model: str
    calibrated: bool
    anomalous: int = 0  # flows with an anomalous result, in any window
    _odd_ids: LRUCache[int, None] = field(default_factory=lambda: LRUCache(MAX_REMEMBERED_FLOWS))

    def add(self, results: Results, model: str) -> None:
        self.model = model
        self.calibrated |= bool((results.anomalous != UNJUDGED).any())
        odd = results.flows[["flow_id", "window"]][results.anomalous == 1]
        for flow_id, window in odd.tolist():
            self.anomalous += not window or flow_id not in self._odd_ids
            self._odd_ids[flow_id] = None

    def summary(self, traffic: Summary) -> dict[str, Any]:
        return {
            **asdict(traffic),
            "notes": [*traffic.notes, *([] if self.calibrated else [STARTER_NOTE])],
            "anomalous": self.anomalous if self.calibrated else None,
            "model": self.model,
        }
