"""Scored heads as rows that detectors can count, and any row as an incident's example flow."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import orjson
import polars as pl

from oddflow.behaviour.windows import TICK_NS, on_ticks
from oddflow.flow_json import flow_dicts
from oddflow.models.results import DETECTORS, UNJUDGED, Reason, Results
from oddflow.output import SCORE_DECIMALS
from oddflow.records import complete
from oddflow.rows import take_results
from oddflow.traffic.frames import from_flows

MAX_EXAMPLES = 8  # of one incident
_OF_A_RECORD = (
    "duration",
    "state",
    "pkts_toserver",
    "pkts_toclient",
    "bytes_toserver",
    "bytes_toclient",
)
c = pl.col


def scored_flows(results: Results) -> pl.DataFrame:
    """Those that the model could judge."""
    results = take_results(results, np.flatnonzero(results.anomalous != UNJUDGED))
    if not len(results):
        return pl.DataFrame()
    told = {row: each for row, each in results.reasons.items() if each}

    def of_reasons(text: Callable[[list[Reason]], str]) -> pl.Series:
        column = pl.repeat(None, len(results), dtype=pl.String, eager=True)
        return column.scatter(list(told), list(map(text, told.values()))) if told else column

    rows = from_flows(results.flows).with_columns(
        *(
            pl.Series(name, np.ascontiguousarray(scores), pl.Float64)
            .round(SCORE_DECIMALS)
            .fill_nan(None)
            for name, scores in zip(
                ("flow_score", *DETECTORS), (results.score, *results.scores.T), strict=True
            )
        ),
        time_ns=c("start_ns") + TICK_NS,  # by when its head is whole
        window=results.flows["window"].copy(),
        anomalous=results.anomalous == 1,
        reasons=of_reasons(lambda reasons: orjson.dumps(reasons).decode()),
        reason=of_reasons(lambda reasons: reasons[0]["text"]),
        trait=of_reasons(_trait),
    )
    return on_ticks(rows)


def _trait(reasons: list[Reason]) -> str:
    """The oddest field beside the name and the port, or "destination" if nothing else is odd."""
    fields = (each["field"] for each in reasons)
    return next(
        (each for each in fields if not each.startswith(("name", "dest_port"))), "destination"
    )


def examples(rows: pl.DataFrame) -> list[dict[str, Any]]:
    """As `flows --json` prints a flow, with what `score` says of it where that is known."""
    if rows.is_empty():
        return []
    flows = flow_dicts(complete(rows))
    if "pkts_toserver" not in rows or "flow_score" in rows:
        flows = [{k: v for k, v in flow.items() if k not in _OF_A_RECORD} for flow in flows]
    if "flow_score" not in rows:
        unscored: dict[str, Any] = {
            "score": None,
            "anomalous": None,
            "scores": dict.fromkeys(DETECTORS),
            "reasons": [],
        }
        return [flow | unscored for flow in flows]
    scores = rows.select(
        "window", "anomalous", "reasons", score="flow_score", scores=pl.struct(DETECTORS)
    )
    return [
        flow | scored | {"reasons": orjson.loads(scored["reasons"] or "[]")}
        for flow, scored in zip(flows, scores.iter_rows(named=True), strict=True)
    ]
