"""Compares the share of flows that are flagged with the share that was asked for."""

from __future__ import annotations

import math

import numpy as np
from pydantic import BaseModel, Field

from oddflow.models.results import UNJUDGED
from oddflow.service.bus.messages import ScoredBatch
from oddflow.service.monitor.learning.sampling import by_period
from oddflow.service.state import Arrays

PERIODS = 24
MIN_PERIODS = 8
MIN_PERIOD_SECONDS = 5
# A scan or a flood is brief and drift is not, so the worst periods are left out.
WORST_SHARE = 0.25
# Drift begins at so many times the set rate, and ends at so many.
BEGINS, ENDS = 3, 2
# Odd flows come in bunches, so the excess must be far more than chance gives to single ones.
DEVIATIONS = 4
MIN_IN_EXCESS = 10


class DriftReport(BaseModel):
    drifting: bool = False
    alarm_rate: float | None = Field(default=None, description="The share that was flagged.")
    lasting_alarm_rate: float | None = Field(
        default=None, description="The same, without the worst quarter of the time."
    )
    false_alarm_rate: float | None = Field(default=None, description="The share that was set.")
    flows: int = Field(default=0, description="Judged by the model and the rate in use.")
    flagged: int = 0
    window_seconds: float


class Drift:
    """One thread at a time."""

    def __init__(self, span_seconds: float) -> None:
        self._width_ns = int(max(span_seconds / PERIODS, MIN_PERIOD_SECONDS) * 1e9)
        self._model = ""
        self._rate: float | None = None  # None with raw thresholds, which promise no rate
        self._drifting = False
        # By number, in the order of their arrival: flows, and those flagged.
        self._periods: dict[int, list[int]] = {}

    def follow(self, model: str, rate: float | None) -> None:
        """A new model or rate starts with a clean record."""
        if (model, rate) != (self._model, self._rate):
            self._model, self._rate, self._drifting, self._periods = model, rate, False, {}

    def add(self, batch: ScoredBatch) -> None:
        judged_by = batch.model, batch.false_alarm_rate
        if not self._model:
            self.follow(*judged_by)
        if judged_by != (self._model, self._rate) or self._rate is None:
            return
        for number, rows in by_period(batch.results.flows, self._width_ns):
            anomalous = batch.results.anomalous[rows]
            period = self._periods.setdefault(number, [0, 0])
            period[0] += int((anomalous != UNJUDGED).sum())
            period[1] += int((anomalous == 1).sum())
            if len(self._periods) > PERIODS:
                del self._periods[next(iter(self._periods))]

    def report(self) -> DriftReport:
        window = PERIODS * self._width_ns / 1e9
        periods = np.array([period for period in self._periods.values() if period[0]])
        if not len(periods) or self._rate is None:
            self._drifting = False
            return DriftReport(false_alarm_rate=self._rate, window_seconds=window)
        excess = periods[:, 1] - BEGINS * self._rate * periods[:, 0]
        lasting = periods[np.argsort(excess)[: len(periods) - int(WORST_SHARE * len(periods))]]
        lasting_flows, lasting_flagged = lasting.sum(axis=0).tolist()
        allowed = lasting_flows * self._rate * (ENDS if self._drifting else BEGINS)
        if not self._drifting:
            allowed += max(DEVIATIONS * math.sqrt(allowed), MIN_IN_EXCESS)
        self._drifting = len(periods) >= MIN_PERIODS and lasting_flagged > allowed
        flows, flagged = periods.sum(axis=0).tolist()
        return DriftReport(
            drifting=self._drifting,
            alarm_rate=flagged / flows,
            lasting_alarm_rate=lasting_flagged / lasting_flows,
            false_alarm_rate=self._rate,
            flows=flows,
            flagged=flagged,
            window_seconds=window,
        )

    def to_arrays(self) -> Arrays:
        """The third count is how many flows the rate allowed."""
        rate = self._rate or 0
        return {
            "model": np.frombuffer(self._model.encode(), np.uint8),
            "drifting": np.array([self._drifting]),
            "starts_ns": np.array(list(self._periods), np.int64) * self._width_ns,
            "counts": np.array([[*counts, counts[0] * rate] for counts in self._periods.values()]),
        }

    def restore(self, saved: Arrays) -> None:
        counts = saved["counts"].reshape(-1, 3)
        flows, _, allowed = counts.sum(axis=0).tolist()
        if flows:
            self.follow(saved["model"].tobytes().decode(), float(f"{allowed / flows:.12g}"))
            numbers = (saved["starts_ns"] // self._width_ns).tolist()
            self._periods = dict(zip(numbers, counts[:, :2].astype(int).tolist(), strict=True))
            self._drifting = saved["drifting"].item()
