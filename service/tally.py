"""The summary of a scored capture, which is the same on every path."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any

from oddflow.models.card import STARTER_NOTE
from oddflow.models.results import UNJUDGED, Results
from oddflow.traffic.stream import Summary


@dataclass
class Tally:
    model: str
    calibrated: bool
    anomalous: int = 0

    def add(self, results: Results, model: str) -> None:
        self.model = model
        self.calibrated = bool((results.anomalous != UNJUDGED).any())
        self.anomalous += int((results.anomalous == 1).sum())

    def summary(self, traffic: Summary) -> dict[str, Any]:
        return {
            **asdict(traffic),
            "notes": [*traffic.notes, *([] if self.calibrated else [STARTER_NOTE])],
            "anomalous": self.anomalous if self.calibrated else None,
            "model": self.model,
        }
