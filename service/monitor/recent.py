"""The scores of the flows that came lately, in bounded memory."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from oddflow.models.results import UNJUDGED, Results, Thresholds
from oddflow.service.bus.findings import Findings, lots
from oddflow.service.monitor.oddest import Oddest, OddFlow
from oddflow.traffic.heads import PROVISIONAL, REVISED

SLOT_SECONDS = 10
SLOTS = 360
# The histogram's edges are the rates that people choose, so that its counts are exact.
RATES = (0.1, *(float(f"{digit}e-{power}") for power in range(2, 7) for digit in (7, 5, 3, 2, 1)))
_CUTOFFS = np.array([Thresholds(rate).cutoffs()["score"] for rate in RATES], np.float32)
# A flow's bin is the number of cutoffs below its score. The last is for the starter weights.
_NO_VERDICT = len(RATES) + 1
# Provisional scores that are remembered, so that the revised ones can take their place. One that
# is overwritten stays counted as it first came.
_AWAITED = 1 << 19
_COUNTED = np.dtype([("lot", "f8"), ("slot", "i4"), ("bin", "u1"), ("anomalous", "u1")])


@dataclass(frozen=True)
class Counts:
    """The series have a value for each slot, oldest first. The last slot is still filling."""

    start: int  # Unix time
    flows: list[int]
    judged: list[int]
    anomalous: list[int]
    would_flag: list[int]  # for each of RATES, over all slots


class RecentFlows:
    """Flows count when they arrive, whatever their packets' time. Any thread may call this."""

    def __init__(self, clock: Callable[[], float] = time.time) -> None:
        self._clock = clock
        self._lock = threading.Lock()
        self._slots = np.full(SLOTS, -1)  # which slot each row of the ring holds
        self._counts = np.zeros((SLOTS, _NO_VERDICT + 1, 2), np.int64)  # [row, bin, anomalous]
        self._awaited = np.zeros(_AWAITED, _COUNTED)
        self._oddest = Oddest(SLOTS * SLOT_SECONDS)

    def add(self, findings: Findings) -> None:
        now, drawn = self._clock(), lots(findings.results.flows)
        with self._lock:
            self._count(findings.results, drawn, int(now // SLOT_SECONDS))
            self._oddest.add(findings, drawn, now)

    def counts(self) -> Counts:
        slots = np.arange(1 - SLOTS, 1) + int(self._clock() // SLOT_SECONDS)
        with self._lock:
            counts = self._counts[slots % SLOTS] * self._holds(slots)[:, None, None]
        by_bin = counts.sum(axis=2)
        return Counts(
            start=int(slots[0]) * SLOT_SECONDS,
            flows=by_bin.sum(axis=1).tolist(),
            judged=by_bin[:, :_NO_VERDICT].sum(axis=1).tolist(),
            anomalous=counts[:, :, 1].sum(axis=1).tolist(),
            would_flag=by_bin[:, 1:_NO_VERDICT].sum(axis=0)[::-1].cumsum()[::-1].tolist(),
        )

    def oddest(self) -> list[OddFlow]:
        """Highest score first."""
        with self._lock:
            return self._oddest.ranked(self._clock())

    def _count(self, results: Results, drawn: NDArray[np.float64], slot: int) -> None:
        if self._slots[slot % SLOTS] != slot:
            self._slots[slot % SLOTS], self._counts[slot % SLOTS] = slot, 0
        new = np.empty(len(results), _COUNTED)
        new["lot"], new["slot"], new["anomalous"] = drawn, slot, results.anomalous == 1
        bins = np.searchsorted(_CUTOFFS, results.score)
        new["bin"] = np.where(results.anomalous == UNJUDGED, _NO_VERDICT, bins)
        stage, places = results.flows["stage"], (drawn * _AWAITED).astype(np.intp)
        self._tally(new[stage != REVISED], 1)
        self._awaited[places[stage == PROVISIONAL]] = new[stage == PROVISIONAL]

        revised = np.flatnonzero(stage == REVISED)
        old = self._awaited[places[revised]]
        known = (old["lot"] == drawn[revised]) & self._holds(old["slot"])
        revised, old = revised[known], old[known]
        new["slot"][revised] = old["slot"]
        self._tally(old, -1)
        self._tally(new[revised], 1)
        self._awaited["lot"][places[revised]] = -1

    def _holds(self, slots: NDArray[np.integer]) -> NDArray[np.bool_]:
        held: NDArray[np.bool_] = self._slots[slots % SLOTS] == slots
        return held

    def _tally(self, flows: NDArray[np.void], change: int) -> None:
        where = flows["slot"] % SLOTS, flows["bin"], flows["anomalous"]
        np.add.at(self._counts.reshape(-1), np.ravel_multi_index(where, self._counts.shape), change)
