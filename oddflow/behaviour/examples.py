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
from oddflow.traffic.names.protocols import APP_PROTOS
from oddflow.traffic.records import address_texts

MAX_EXAMPLES = 8  # of one incident
_COPIED = ("flow_id", "start_ns", "proto", "src_port", "dest_port", "answered", "midstream")
_OF_A_RECORD = (
    "duration",
    "state",
    "pkts_toserver",
    "pkts_toclient",
    "bytes_toserver",
    "bytes_toclient",
)
c = pl.col


def flow_frame(flows: Any) -> pl.DataFrame:
    """FLOWs in the form of records, with no counts."""
    rows = pl.DataFrame(
        {
            **{name: flows[name].copy() for name in _COPIED},
            **{
                end: pl.Series(address_texts(flows[end], flows["ip_version"]), dtype=pl.String)
                for end in ("src_ip", "dest_ip")
            },
            "app_proto": pl.Series(APP_PROTOS, dtype=pl.String)[
                flows["app_proto"].astype(np.uint32)
            ],
            "name": pl.Series(flows["name"].tolist(), dtype=pl.Binary).cast(pl.String),
            "vlan": flows["vlan"][:, 0].copy(),
            "inner_vlan": flows["vlan"][:, 1].copy(),
            "tunnel_id": flows["tunnel_id"].copy(),
        }
    )
    return complete(
        rows.with_columns(
            c("name").replace("", None),
            c("vlan", "inner_vlan", "tunnel_id").replace(0, None),
            end_ns="start_ns",
            time_ns=c("start_ns") + TICK_NS,  # by when its head is whole
        )
    )


def scored_flows(results: Results) -> pl.DataFrame:
    """Those that the model could judge."""
    told = {row: each for row, each in results.reasons.items() if each}

    def of_reasons(text: Callable[[list[Reason]], str]) -> pl.Series:
        column = pl.repeat(None, len(results), dtype=pl.String, eager=True)
        return column.scatter(list(told), list(map(text, told.values()))) if told else column

    rows = flow_frame(results.flows).with_columns(
        *(
            pl.Series(name, np.ascontiguousarray(scores), pl.Float64)
            .round(SCORE_DECIMALS)
            .fill_nan(None)
            for name, scores in zip(
                ("flow_score", *DETECTORS), (results.score, *results.scores.T), strict=True
            )
        ),
        window=results.flows["window"].copy(),
        anomalous=results.anomalous == 1,
        reasons=of_reasons(lambda reasons: orjson.dumps(reasons).decode()),
        reason=of_reasons(lambda reasons: reasons[0]["text"]),
        trait=of_reasons(_trait),
    )
    return on_ticks(rows.filter(pl.Series(results.anomalous != UNJUDGED)))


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
