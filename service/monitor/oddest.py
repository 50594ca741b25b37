"""The flows that scored highest lately, with their packets."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from oddflow.output import Record, result_records
from oddflow.rows import take_results
from oddflow.service.bus.findings import Findings
from oddflow.traffic.heads import PROVISIONAL, REVISED, Heads

# Each period keeps its own, so that the list is still full when a burst of odd flows expires.
PERIODS = 6
KEPT_A_PERIOD = 100


@dataclass(frozen=True)
class OddFlow:
    period: int
    score: float
    record: Record
    head: Heads | None


class Oddest:
    def __init__(self, seconds: float) -> None:
        self._period_seconds = seconds / PERIODS
        self._flows: dict[float, OddFlow] = {}  # by lot, which stands for a flow and window
        self._model = ""
        self._period = -1
        self._bar = -np.inf  # the score to beat in this period

    def add(self, findings: Findings, lots: NDArray[np.float64], now: float) -> None:
        if findings.model != self._model:  # two models' scores do not compare
            self._model, self._flows, self._bar = findings.model, {}, -np.inf
        self._expire(now)
        results, stage = findings.results, findings.results.flows["stage"]
        revised, kept = lots[stage == REVISED], np.fromiter(self._flows, np.float64)
        if outdated := kept[np.isin(kept, revised)].tolist():
            for lot in outdated:
                del self._flows[lot]
            self._trim()
        rows = np.flatnonzero(results.score > self._bar)
        if not len(rows):
            return
        rows = np.sort(rows[np.argsort(-results.score[rows], kind="stable")[:KEPT_A_PERIOD]])
        for row, record in zip(rows, result_records(take_results(results, rows)), strict=True):
            lot = float(lots[row])
            if stage[row] != PROVISIONAL or (lot not in self._flows and lot not in revised):
                self._flows[lot] = OddFlow(
                    self._period, results.score[row], record, _head(findings, int(row))
                )
        self._trim()

    def ranked(self, now: float) -> list[OddFlow]:
        self._expire(now)
        return sorted(self._flows.values(), key=lambda flow: -flow.score)

    def _expire(self, now: float) -> None:
        if (period := int(now // self._period_seconds)) != self._period:
            self._period = period
            recent = range(period - PERIODS + 1, period + 1)
            self._flows = {lot: flow for lot, flow in self._flows.items() if flow.period in recent}
            self._trim()

    def _trim(self) -> None:
        ranked = sorted(
            ((flow.score, lot) for lot, flow in self._flows.items() if flow.period == self._period),
            reverse=True,
        )
        for _, lot in ranked[KEPT_A_PERIOD:]:
            del self._flows[lot]
        self._bar = ranked[KEPT_A_PERIOD - 1][0] if len(ranked) >= KEPT_A_PERIOD else -np.inf


def _head(findings: Findings, row: int) -> Heads | None:
    """A copy, which does not keep its batch alive."""
    place = np.searchsorted(findings.rows, [row])
    return findings.heads.take(place) if row in findings.rows[place[0] : place[0] + 1] else None
