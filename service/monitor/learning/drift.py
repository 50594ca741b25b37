"""Compares the share of flows that are flagged with the share that was asked for."""

from __future__ import annotations

import math

import numpy as np
from pydantic import BaseModel, Field

from oddflow.models.folder import Arrays
from oddflow.models.results import UNJUDGED
from oddflow.service.bus.findings import Findings
from oddflow.service.monitor.learning.slots import by_slot
from oddflow.traffic.heads import PROVISIONAL

PERIODS = 24
FEWEST_PERIODS = 8
SHORTEST_PERIOD_SECONDS = 5
# A scan or a flood is brief and drift is not, so the worst periods are left out.
WORST_SHARE = 0.25
# Drift begins at so many times the set rate, and ends at so many.
BEGINS, ENDS = 3, 2
# Odd flows come in bunches, so the excess must be far more than chance gives to single ones.
DEVIATIONS = 4
FEWEST_IN_EXCESS = 10


class DriftReport(BaseModel):
    drifting: bool = False
    alarm_rate: float | None = Field(default=None, description="The share that was flagged.")
    lasting_alarm_rate: float | None = Field(
        default=None, description="The same, without the worst quarter of the time."
    )
    false_alarm_rate: float | None = Field(default=None, description="The share that was set.")
    flows: int = Field(default=0, description="Judged by the model in use, in the window.")
    flagged: int = 0
    window_seconds: float


class Drift:
    """One thread at a time."""

    def __init__(self, span_seconds: float) -> None:
        self._width_ns = int(max(span_seconds / PERIODS, SHORTEST_PERIOD_SECONDS) * 1e9)
        self._model = ""
        self._drifting = False
        # By number, in the order of their arrival: flows, those flagged, and those expected to be.
        self._periods: dict[int, list[float]] = {}

    def follow(self, model: str) -> None:
        """A new model starts with a clean record."""
        if model != self._model:
            self._model, self._drifting, self._periods = model, False, {}

    def add(self, findings: Findings) -> None:
        """Raw thresholds and the starter weights promise no rate, so they are not counted."""
        self.follow(self._model or findings.model)
        flows, verdicts = findings.results.flows, findings.results.anomalous
        rate = findings.false_alarm_rate
        if findings.model != self._model or rate is None or UNJUDGED in verdicts:
            return
        counted = flows["stage"] != PROVISIONAL
        for number, rows in by_slot(flows, self._width_ns, self._periods):
            judged = verdicts[rows[counted[rows]]]
            period = self._periods.setdefault(number, [0, 0, 0])
            for place, count in enumerate((len(judged), int(judged.sum()), len(judged) * rate)):
                period[place] += count
            if len(self._periods) > PERIODS:
                del self._periods[next(iter(self._periods))]

    def report(self) -> DriftReport:
        window = PERIODS * self._width_ns / 1e9
        periods = np.array([period for period in self._periods.values() if period[0]])
        if not len(periods):
            self._drifting = False
            return DriftReport(window_seconds=window)
        excess = periods[:, 1] - BEGINS * periods[:, 2]
        lasting = periods[np.argsort(excess)[: len(periods) - int(WORST_SHARE * len(periods))]]
        lasting_flows, lasting_flagged, allowed = lasting.sum(axis=0).tolist()
        allowed *= ENDS if self._drifting else BEGINS
        if not self._drifting:
            allowed += max(DEVIATIONS * math.sqrt(allowed), FEWEST_IN_EXCESS)
        self._drifting = len(periods) >= FEWEST_PERIODS and lasting_flagged > allowed
        flows, flagged, expected = periods.sum(axis=0).tolist()
        return DriftReport(
            drifting=self._drifting,
            alarm_rate=flagged / flows,
            lasting_alarm_rate=lasting_flagged / lasting_flows,
            false_alarm_rate=float(f"{expected / flows:.6g}"),
            flows=int(flows),
            flagged=int(flagged),
            window_seconds=window,
        )

    def to_arrays(self) -> Arrays:
        return {
            "model": np.frombuffer(self._model.encode(), np.uint8),
            "drifting": np.array([self._drifting]),
            "starts_ns": np.array(list(self._periods), np.int64) * self._width_ns,
            "counts": np.array(list(self._periods.values()), np.float64),
        }

    def restore(self, saved: Arrays) -> None:
        self._model, self._drifting = saved["model"].tobytes().decode(), saved["drifting"].item()
        numbers = (saved["starts_ns"] // self._width_ns).tolist()
        self._periods = dict(zip(numbers, saved["counts"].tolist(), strict=True))
