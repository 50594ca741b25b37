"""How learning stands, as the API, the metrics and the log tell it."""

from __future__ import annotations

import time
from enum import StrEnum
from typing import Any, Literal

from pydantic import BaseModel, Field

from oddflow.service.metrics import Metrics
from oddflow.service.monitor.learning.baseline import Extent
from oddflow.service.monitor.learning.drift import DriftReport
from oddflow.service.monitor.learning.options import LearningOptions
from oddflow.service.monitor.learning.training_set import Trial
from oddflow.service.runtime import log

# Progress is logged in so many steps, and no more often than this.
LOGGED_STEPS = 10
LOG_SECONDS = 10.0


class State(StrEnum):
    WAITING = "waiting"  # no model, and no flow from a tap yet
    LEARNING = "learning"
    TRAINING = "training"
    WATCHING = "watching"
    FAILED = "failed"  # the last training did, or no worker can run the model; it is tried again


class KeptModel(BaseModel):
    id: str
    source: Literal["learned", "given"] = Field(description="From the tap, or with --model.")
    folder: str = Field(description="On the gateway. `oddflow score --model` opens it.")
    trained_on: dict[str, Any]
    trial: Trial | None = Field(default=None, description="Only a candidate has one.")


class Learning(BaseModel):
    state: State
    summary: str = Field(description="The state in a sentence.")
    progress: float = Field(ge=0, le=1, description="Of learning, or of training while it runs.")
    flows: int = Field(description="Tap flows that the baseline stands for.")
    baseline_flows: int = Field(description="Those of them that it holds.")
    seconds: float = Field(description="The time in which the tap delivered them.")
    target_flows: int | None = Field(description="Learning ends at this, or at target_seconds.")
    target_seconds: float | None
    drift: DriftReport
    current: KeptModel | None = Field(description="Null while the starter weights rank.")
    previous: KeptModel | None = Field(description="What a rollback goes back to.")
    candidate: KeptModel | None = Field(description="Trained, and waiting to be activated.")
    error: str | None = Field(description="Why the last training failed.")
    refused: list[str] = Field(description="Why models were refused, since the last good one.")


def learning_summary(extent: Extent, options: LearningOptions) -> tuple[float, str]:
    """How far the first baseline is, from 0 to 1 and in words."""
    by_time = extent.seconds / options.target_seconds if options.target_seconds else 0
    by_flows = extent.flows_seen / options.learn_flows if options.learn_flows else 0
    reached, enough = max(by_time, by_flows, extent.full), extent.flows_held / options.min_flows
    if reached >= 1 > enough:
        return enough, (
            f"Learning goes on past its end, since {extent.flows_held:,} flows are too few: "
            f"a model needs {options.min_flows:,}."
        )
    flows, span = f"{extent.flows_seen:,}", clock_time(extent.seconds)
    if options.learn_flows:
        flows += f" of {options.learn_flows:,}"
    if options.target_seconds:
        span += f" of {clock_time(options.target_seconds)}"
    return min(reached, enough, 1.0), (
        f"Learning this network: {flows} flows in {span}. "
        "Until a model is trained on them, only blatant attacks alert."
    )


def clock_time(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}"


class Reporter:
    """Keeps the metrics up to date, and logs what has changed."""

    def __init__(self, metrics: Metrics) -> None:
        self._states = metrics.gauge("learning_state", "1 for the present state.", "state")
        self._progress = metrics.gauge("learning_progress", "Of learning or training, 0 to 1.")
        self._flows = metrics.gauge("baseline_flows", "Flows in the baseline's sample.")
        self._alarm_rate = metrics.gauge("alarm_rate", "The share of recent tap flows flagged.")
        self._set_rate = metrics.gauge("false_alarm_rate", "The share that was set for them.")
        self._drift = metrics.gauge("drift", "1 while far more flows are flagged than was set.")
        self._logged = State.WAITING, 0
        self._logged_at = 0.0
        self._drifting = False
        self.clear()

    def clear(self) -> None:
        """A gateway that stands by shows zeros, so that the maximum is the monitor's value."""
        for gauge in (self._progress, self._flows, self._alarm_rate, self._set_rate, self._drift):
            gauge.set(0)
        for state in State:
            self._states.labels(state).set(0)

    def show(self, status: Learning, set_rate: float) -> None:
        drift = status.drift
        for state in State:
            self._states.labels(state).set(state is status.state)
        self._progress.set(status.progress)
        self._flows.set(status.baseline_flows)
        self._alarm_rate.set(drift.alarm_rate or 0)
        self._set_rate.set(set_rate)
        self._drift.set(drift.drifting)
        self._log_progress(status)
        self._log_drift(drift)

    def _log_progress(self, status: Learning) -> None:
        step, now = (status.state, int(status.progress * LOGGED_STEPS)), time.monotonic()
        due = status.state is not self._logged[0] or now - self._logged_at > LOG_SECONDS
        if step != self._logged and due:
            self._logged, self._logged_at = step, now
            if status.state in (State.LEARNING, State.TRAINING):
                log.info("%s", status.summary)

    def _log_drift(self, drift: DriftReport) -> None:
        if drift.drifting and not self._drifting:
            log.warning(
                "drift: %.3g%% of flows are flagged, where %.3g%% was set. If the traffic is "
                "normal, retrain with POST /model/train.",
                100 * (drift.lasting_alarm_rate or 0),
                100 * (drift.false_alarm_rate or 0),
            )
        elif self._drifting and not drift.drifting:
            log.info("the drift is over")
        self._drifting = drift.drifting
