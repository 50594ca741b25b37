"""The flow log's rows.

A flow's records and its score arrive apart, in any order and perhaps twice. So a flow can
have rows in several files, and `merged` makes one row of them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl
import polars.selectors as cs

from oddflow import records
from oddflow.models.results import DETECTORS, UNJUDGED
from oddflow.output import SCORE_DECIMALS
from oddflow.rows import concat_results
from oddflow.service.bus.messages import RecordBatch, ScoredBatch
from oddflow.subnets import address_keys
from oddflow.traffic.frames import from_flows

FORMAT_VERSION = 1
# A head is scored 3 s before its flow's first record is made, at the most.
WAITED_JOINS = 2
ENDS = ("src", "dest")
_OF_A_HEAD = (
    *("flow_id", "start_ns", "end_ns", "proto", "src_ip", "src_port", "dest_ip", "dest_port"),
    *("app_proto", "name"),
)
_SCORES = {
    "score": pl.Float32(),
    "anomalous": pl.Boolean(),
    **dict.fromkeys(DETECTORS, pl.Float32()),
}
SCHEMA = pl.Schema(
    {
        **{name: dtype for name, dtype in records.SCHEMA.items() if name != "time_ns"},
        "state": pl.String(),
        **_SCORES,
        "sensor": pl.String(),
        # Forms that sort, so that a subnet is one range, and so is a domain with all below it.
        "name_key": pl.String(),
        "src_key": pl.Binary(),
        "dest_key": pl.Binary(),
    }
)


def name_keys(names: pl.Series) -> pl.Series:
    return names.str.reverse() + "."


def from_records(frame: pl.DataFrame) -> pl.DataFrame:
    keys = {f"{end}_key": _mapped(frame[f"{end}_ip"], address_keys) for end in ENDS}
    keys["name_key"] = _mapped(frame["name"], name_keys)
    frame = frame.with_columns(cs.enum().cast(pl.String), **keys)
    return frame.match_to_schema(SCHEMA, missing_columns="insert", extra_columns="ignore")


def _scored_heads(batches: Sequence[ScoredBatch]) -> pl.DataFrame:
    """What heads say of their flows. These rows have no `part`, so any record replaces them."""
    results = concat_results([batch.results for batch in batches])
    scores = {"score": results.score, **dict(zip(DETECTORS, results.scores.T, strict=True))}
    judged = pl.Series(results.anomalous)
    heads = from_flows(results.flows).select(
        *_OF_A_HEAD,
        *(pl.Series(*each).round(SCORE_DECIMALS).fill_nan(None) for each in scores.items()),
        anomalous=pl.when(judged != UNJUDGED).then(judged == 1),
        sensor=_sensors(batches, [len(batch.results) for batch in batches]),
    )
    return heads.filter(results.flows["window"] == 0)


def latest(rows: pl.DataFrame) -> pl.DataFrame:
    """Each flow's latest row."""
    order = rows.select("flow_id", "part").with_row_index().sort("part")
    return rows[order.filter(pl.col("flow_id").is_last_distinct())["index"]]


def merged(rows: pl.DataFrame, scores: pl.DataFrame | None = None) -> pl.DataFrame:
    """One row for each flow: its latest record, with its scores from `rows` or from `scores`."""
    scores = (rows if scores is None else scores).select("flow_id", *_SCORES)
    scores = scores.drop_nulls("score").unique("flow_id")
    return latest(rows.drop(*_SCORES)).join(scores, on="flow_id", how="left").select(rows.columns)


def thinned(flows: pl.DataFrame, keep: int) -> pl.DataFrame:
    """Takes from the busiest clients and services, so that a flood's flows go before any other."""
    groups = ["src_key", "answered"], ["dest_key", "dest_port", "answered"]
    places = [pl.int_range(pl.len()).over(group) for group in groups]
    return flows.sort("score", descending=True, nulls_last=True).bottom_k(
        keep, by=pl.max_horizontal(places)
    )


@dataclass
class _Waiting:
    heads: pl.DataFrame  # those that have met no record yet
    joins_left: int = WAITED_JOINS


class Joiner:
    """A score waits a little for its flow's record. If none comes, it gets a row of its own."""

    def __init__(self) -> None:
        self._waiting: list[_Waiting] = []

    def join(
        self, scored: Sequence[ScoredBatch], recorded: Sequence[RecordBatch], last: bool
    ) -> pl.DataFrame:
        if scored:
            self._waiting.append(_Waiting(_scored_heads(scored)))
        flows = SCHEMA.to_frame()
        if frames := [batch.records for batch in recorded]:
            sensors = _sensors(recorded, list(map(len, frames)))
            flows = from_records(pl.concat(frames, rechunk=True).with_columns(sensor=sensors))
        scores = [waiting.heads for waiting in self._waiting]
        parts = [flows]
        for waiting in self._waiting:
            waiting.heads = waiting.heads.join(flows.select("flow_id"), on="flow_id", how="anti")
            waiting.joins_left = -1 if last else waiting.joins_left - 1
            if waiting.joins_left < 0 and len(waiting.heads):
                parts.append(from_records(waiting.heads))
        self._waiting = [one for one in self._waiting if one.joins_left >= 0 and len(one.heads)]
        return merged(pl.concat(parts), pl.concat(scores) if scores else None)


def _sensors(batches: Sequence[ScoredBatch | RecordBatch], lengths: list[int]) -> pl.Series:
    names = pl.Series([batch.sensor or None for batch in batches], dtype=pl.String)
    return names.gather(np.repeat(np.arange(len(batches)), lengths))


def _mapped(column: pl.Series, convert: Callable[[pl.Series], pl.Series]) -> pl.Series:
    """Converts each distinct value once."""
    distinct = column.unique()
    return column.replace_strict(distinct, convert(distinct))
