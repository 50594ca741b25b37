"""The summary of a scored capture, which is the same on every path."""

from __future__ import annotations

from collections import OrderedDict
from dataclasses import asdict, dataclass, field
from typing import Any

from oddflow.models.card import STARTER_NOTE
from oddflow.models.results import UNJUDGED, Results
from oddflow.traffic.heads import is_flow, is_window
from oddflow.traffic.stream import Summary

# A flow that is odd again in a later window counts once, unless so many odd flows came between.
REMEMBERED_FLOWS = 100_000


@dataclass
class ResultSummary:
    model: str
    calibrated: bool
    anomalous: int = 0  # flows with an anomalous final result, in any window
    _odd_ids: OrderedDict[int, None] = field(default_factory=OrderedDict, repr=False)

    def add(self, results: Results, model: str) -> None:
        self.model = model
        self.calibrated = bool((results.anomalous != UNJUDGED).any())
        final = is_flow(results.flows)
        odd, ids = results.anomalous == 1, results.flows["flow_id"]
        self.anomalous += int((odd & final).sum())
        self._odd_ids.update(dict.fromkeys(ids[odd & final].tolist()))
        for flow_id in ids[odd & is_window(results.flows)].tolist():
            self.anomalous += flow_id not in self._odd_ids
            self._odd_ids[flow_id] = None
            self._odd_ids.move_to_end(flow_id)
        while len(self._odd_ids) > REMEMBERED_FLOWS:
            self._odd_ids.popitem(last=False)

    def summary(self, traffic: Summary) -> dict[str, Any]:
        return {
            **asdict(traffic),
            "notes": [*traffic.notes, *([] if self.calibrated else [STARTER_NOTE])],
            "anomalous": self.anomalous if self.calibrated else None,
            "model": self.model,
        }


Tally = ResultSummary  # old
