"""Results as JSON records. The command line, the gateway and the alerts all write these."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
import orjson
from cachetools import LRUCache
from numpy.typing import NDArray

from oddflow.models.card import STARTER_NOTE
from oddflow.models.results import DETECTORS, UNJUDGED, Results
from oddflow.rows import take_results
from oddflow.traffic.records import flow_records

if TYPE_CHECKING:
    from oddflow.traffic.stream import Summary

Record = dict[str, Any]

# Later digits are rounding noise, which differs between batch sizes and devices.
SCORE_DECIMALS = 3

# So few records stay in the CPU's cache between being made and being written.
ROWS_AT_ONCE = 1024

_VERDICTS = {1: True, 0: False, UNJUDGED: None}
# A flow that is odd again in a later window counts once, unless so many odd flows came between.
MAX_REMEMBERED_FLOWS = 100_000


def result_records(results: Results) -> list[Record]:
    """One record for each flow, in order. A detector that did not see a flow has None."""
    records: list[Record] = flow_records(results.flows)
    rows = zip(
        records,
        _rounded(results.score),
        results.anomalous.tolist(),
        _rounded(results.scores),
        strict=True,
    )
    for record, score, verdict, scores in rows:
        record["score"] = score
        record["anomalous"] = _VERDICTS[verdict]
        record["scores"] = dict(zip(DETECTORS, scores, strict=False))
        record["reasons"] = []
    for row, reasons in results.reasons.items():
        records[row]["reasons"] = reasons
    return records


def result_lines(results: Results) -> bytes:
    """The same records, as one line of JSON each."""
    starts = range(0, len(results), ROWS_AT_ONCE)
    rows = np.arange(len(results))
    parts = (take_results(results, rows[start : start + ROWS_AT_ONCE]) for start in starts)
    return b"".join([json_lines(result_records(part)) for part in parts])


def json_lines(records: Iterable[Record]) -> bytes:
    return b"".join([orjson.dumps(record, option=orjson.OPT_APPEND_NEWLINE) for record in records])


def _rounded(scores: NDArray[np.float32]) -> list[Any]:
    values = scores.astype(np.float64).round(SCORE_DECIMALS) + 0.0  # adding 0 turns -0.0 into 0.0
    missing = np.isnan(values)
    listed: list[Any] = (np.where(missing, None, values) if missing.any() else values).tolist()  # type: ignore[call-overload]
    return listed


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
