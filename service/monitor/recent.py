"""The last hour's scores, in memory: their counts, and the highest with their packets."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from oddflow.models.results import UNJUDGED, Results, Thresholds
from oddflow.output import Record, result_records
from oddflow.rows import take_results
from oddflow.service.bus.messages import ScoredBatch
from oddflow.traffic.heads import Heads

SLOT_SECONDS = 10
SLOTS = 360
# The histogram's edges are the rates that people choose, so that its counts are exact.
RATES = (0.1, *(float(f"{digit}e-{power}") for power in range(2, 7) for digit in (7, 5, 3, 2, 1)))
_CUTOFFS = np.array([Thresholds(rate).cutoffs()["score"] for rate in RATES], np.float32)
# Each period keeps its own oddest flows, so that the list is still full when a burst expires.
PERIODS = 6
MAX_ODDEST = 100


@dataclass(frozen=True)
class Counts:
    """The series have a value for each slot, oldest first. The last slot is still filling."""

    start: int  # Unix time
    flows: list[int]
    judged: list[int]
    anomalous: list[int]
    model: str  # the last two are of this model's scores alone
    judged_by_model: int
    would_flag: list[int]  # for each of RATES


@dataclass(frozen=True)
class OddFlow:
    score: float
    record: Record
    head: Heads | None


class RecentFlows:
    """Flows count when they arrive, whatever their packets' time. Any thread may call this."""

    def __init__(self, clock: Callable[[], float] = time.time) -> None:
        self.model = ""
        self._clock = clock
        self._lock = threading.Lock()
        self._slots = np.full(SLOTS, -1)  # which slot each row of the two rings holds
        self._totals = np.zeros((SLOTS, 3), np.int64)  # flows, judged, anomalous
        self._histogram = np.zeros((SLOTS, len(RATES) + 1), np.int64)  # by cutoffs below the score
        self._oddest: dict[int, list[OddFlow]] = {}  # by period, highest score first

    def add(self, batch: ScoredBatch) -> None:
        slot = self._slot()
        with self._lock:
            if batch.model != self.model:  # two models' scores do not compare
                self.model, self._histogram[:], self._oddest = batch.model, 0, {}
            self._count(batch.results, slot)
            self._rank(batch, slot * PERIODS // SLOTS)

    def counts(self) -> Counts:
        slots = np.arange(1 - SLOTS, 1) + self._slot()
        rows = slots % SLOTS
        with self._lock:
            held = self._slots[rows] == slots
            flows, judged, anomalous = (self._totals[rows] * held[:, None]).T.tolist()
            histogram, model = self._histogram[rows[held]].sum(axis=0), self.model
        by_model, *would_flag = histogram[::-1].cumsum()[::-1].tolist()
        start = int(slots[0]) * SLOT_SECONDS
        return Counts(start, flows, judged, anomalous, model, by_model, would_flag)

    def oddest(self) -> list[OddFlow]:
        """Highest score first."""
        with self._lock:
            self._expire(self._slot() * PERIODS // SLOTS)
            flows = [flow for period in self._oddest.values() for flow in period]
        return sorted(flows, key=lambda flow: -flow.score)

    def _slot(self) -> int:
        return int(self._clock() // SLOT_SECONDS)

    def _count(self, results: Results, slot: int) -> None:
        row = slot % SLOTS
        if self._slots[row] != slot:
            self._slots[row], self._totals[row], self._histogram[row] = slot, 0, 0
        scores = results.score[results.anomalous != UNJUDGED]
        self._totals[row] += len(results), len(scores), np.count_nonzero(results.anomalous == 1)
        bins = np.searchsorted(_CUTOFFS, scores)
        self._histogram[row] += np.bincount(bins, minlength=len(RATES) + 1)

    def _rank(self, batch: ScoredBatch, period: int) -> None:
        self._expire(period)
        kept, scores = self._oddest.setdefault(period, []), batch.results.score
        rows = np.flatnonzero(scores > (kept[-1].score if len(kept) == MAX_ODDEST else -np.inf))
        if not len(rows):
            return
        rows = np.sort(rows[np.argsort(-scores[rows], kind="stable")[:MAX_ODDEST]])
        for row, record in zip(
            rows, result_records(take_results(batch.results, rows)), strict=True
        ):
            place = np.flatnonzero(batch.rows == row)
            head = batch.heads.take(place) if len(place) else None  # a copy, so the batch can go
            record |= {"has_packets": head is not None, "false_alarm_rate": batch.false_alarm_rate}
            kept.append(OddFlow(scores[row], record, head))
        kept.sort(key=lambda flow: -flow.score)
        del kept[MAX_ODDEST:]

    def _expire(self, period: int) -> None:
        for old in self._oddest.keys() - range(period - PERIODS + 1, period + 1):
            del self._oddest[old]
