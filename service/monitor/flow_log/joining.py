"""Joining batches of scores and of records into the rows of one file."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from oddflow.models.results import Results
from oddflow.rows import concat_results
from oddflow.service.bus.messages import RecordBatch, ScoredBatch
from oddflow.service.monitor.flow_log import rows

# A head is scored 3 s before its flow's first record is made, at the most.
WAITED_JOINS = 2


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
            self._waiting.append(_Waiting(joined, sensors, rows.scores_of(joined)))
        flows = rows.SCHEMA.to_frame()
        if frames := [batch.records for batch in recorded]:
            sensors = _sensors(recorded, list(map(len, frames)))
            flows = rows.from_records(pl.concat(frames, rechunk=True).with_columns(sensor=sensors))
        scores = [waiting.scores for waiting in self._waiting]
        parts = [flows]
        for waiting in self._waiting:
            waiting.scores = waiting.scores.join(flows.select("flow_id"), on="flow_id", how="anti")
            waiting.joins_left = -1 if last else waiting.joins_left - 1
            if waiting.joins_left < 0 and len(alone := waiting.scores["row"].to_numpy()):
                parts.append(rows.from_heads(waiting.results.flows[alone], waiting.sensors[alone]))
        self._waiting = [one for one in self._waiting if one.joins_left >= 0 and len(one.scores)]
        return rows.merged(pl.concat(parts), pl.concat(scores) if scores else None)


def _sensors(batches: Sequence[ScoredBatch | RecordBatch], lengths: list[int]) -> pl.Series:
    names = pl.Series([batch.sensor or None for batch in batches], dtype=pl.String)
    return names.gather(np.repeat(np.arange(len(batches)), lengths))
