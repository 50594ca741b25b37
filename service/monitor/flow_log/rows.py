"""The flow log's rows.

A flow's records and its score arrive apart, in any order and perhaps twice. So a flow can
have rows in several files, and `merged` makes one row of them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from oddflow import records
from oddflow.addresses import address_key
from oddflow.models.results import DETECTORS, UNJUDGED, Results
from oddflow.output import SCORE_DECIMALS
from oddflow.rows import concat_results
from oddflow.service.bus.messages import RecordBatch, ScoredBatch
from oddflow.traffic.names.protocols import APP_PROTOS
from oddflow.traffic.records import address_texts

FORMAT_VERSION = 1
# A head is scored 3 s before its flow's first record is made, at the most.
WAITED_JOINS = 2
ENDS = ("src", "dest")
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
    keys = {f"{end}_key": _mapped(frame[f"{end}_ip"], _address_keys) for end in ENDS}
    keys["name_key"] = _mapped(frame["name"], name_keys)
    frame = frame.with_columns(pl.col("state").cast(pl.String), **keys)
    return frame.match_to_schema(SCHEMA, missing_columns="insert", extra_columns="ignore")


def from_heads(flows: NDArray[Any], sensor: pl.Series) -> pl.DataFrame:
    """What heads say of their flows. These rows have no `part`, so any record replaces them."""
    copied = ("flow_id", "start_ns", "proto", "src_port", "dest_port")
    frame = pl.DataFrame({name: flows[name].copy() for name in copied}).with_columns(
        end_ns="start_ns",
        src_ip=pl.Series(address_texts(flows["src_ip"], flows["ip_version"])),
        dest_ip=pl.Series(address_texts(flows["dest_ip"], flows["ip_version"])),
        app_proto=pl.Series(APP_PROTOS, dtype=pl.String).gather(flows["app_proto"].copy()),
        name=pl.Series(flows["name"].tolist()).cast(pl.String).replace("", None),
    )
    return from_records(records.complete(frame).with_columns(sensor=sensor))


def scores_of(results: Results) -> pl.DataFrame:
    """Those of each flow's head, with its `row` in `results`."""
    scores = {"score": results.score, **dict(zip(DETECTORS, results.scores.T, strict=True))}
    more = {"flow_id": results.flows["flow_id"].copy(), "anomalous": results.anomalous}
    frame = pl.DataFrame(scores | more).with_row_index("row").filter(results.flows["window"] == 0)
    return frame.with_columns(
        pl.col(*scores).round(SCORE_DECIMALS).fill_nan(None),
        anomalous=pl.when(pl.col("anomalous") != UNJUDGED).then(pl.col("anomalous") == 1),
    )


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
    results: Results
    sensors: pl.Series
    scores: pl.DataFrame  # those that have met no record yet
    joins_left: int = WAITED_JOINS


class Joiner:
    """A score waits a little for its flow's record. If none comes, it gets a row of its own."""

    def __init__(self) -> None:
        self._waiting: list[_Waiting] = []

    def join(
        self, scored: Sequence[ScoredBatch], recorded: Sequence[RecordBatch], last: bool
    ) -> pl.DataFrame:
        if results := [batch.results for batch in scored]:
            joined = concat_results(results)
            sensors = _sensors(scored, list(map(len, results)))
            self._waiting.append(_Waiting(joined, sensors, scores_of(joined)))
        flows = SCHEMA.to_frame()
        if frames := [batch.records for batch in recorded]:
            sensors = _sensors(recorded, list(map(len, frames)))
            flows = from_records(pl.concat(frames, rechunk=True).with_columns(sensor=sensors))
        scores = [waiting.scores for waiting in self._waiting]
        parts = [flows]
        for waiting in self._waiting:
            waiting.scores = waiting.scores.join(flows.select("flow_id"), on="flow_id", how="anti")
            waiting.joins_left = -1 if last else waiting.joins_left - 1
            if waiting.joins_left < 0 and len(alone := waiting.scores["row"].to_numpy()):
                parts.append(from_heads(waiting.results.flows[alone], waiting.sensors[alone]))
        self._waiting = [one for one in self._waiting if one.joins_left >= 0 and len(one.scores)]
        return merged(pl.concat(parts), pl.concat(scores) if scores else None)


def _sensors(batches: Sequence[ScoredBatch | RecordBatch], lengths: list[int]) -> pl.Series:
    names = pl.Series([batch.sensor or None for batch in batches], dtype=pl.String)
    return names.gather(np.repeat(np.arange(len(batches)), lengths))


def _address_keys(addresses: pl.Series) -> pl.Series:
    return pl.Series(list(map(address_key, addresses.to_list())), dtype=pl.Binary)


def _mapped(column: pl.Series, convert: Callable[[pl.Series], pl.Series]) -> pl.Series:
    """Converts each distinct value once."""
    distinct = column.unique()
    return column.replace_strict(distinct, convert(distinct))
