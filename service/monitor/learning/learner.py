"""Keeps the baseline, decides when to train on it, and hands the result to the model registry."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from oddflow.addresses import HomeNet
from oddflow.service.bus import UnavailableError
from oddflow.service.bus.archive import Archive
from oddflow.service.bus.control import ModelRef, Quota
from oddflow.service.bus.messages import Origin, RecordBatch, ScoredBatch
from oddflow.service.metrics import Metrics
from oddflow.service.monitor.control import ControlWriter
from oddflow.service.monitor.feedback import Feedback
from oddflow.service.monitor.learning.baseline import BaselineStore, Extent
from oddflow.service.monitor.learning.options import LearningOptions
from oddflow.service.monitor.learning.status import (
    KeptModel,
    Learning,
    Reporter,
    State,
    clock_time,
    learning_summary,
)
from oddflow.service.monitor.learning.training_job import Outcome, Plan, TrainingJob
from oddflow.service.monitor.learning.training_set import TrainingSet, Trial
from oddflow.service.monitor.registry import ConflictError
from oddflow.service.runtime import repeating

STEP_SECONDS = 0.5
# Flow records follow the scores of their flows, so training waits this long for the last of them.
RECORDS_SECONDS = 2.0
_NO_LIMIT = 10**15


def remaining(extent: Extent, options: LearningOptions) -> Quota:
    """Learning ends at the first of its targets, but not with too few flows to train on."""
    quota = Quota(
        flows=options.learn_flows - extent.flows_seen if options.learn_flows else _NO_LIMIT,
        seconds=options.target_seconds - extent.seconds if options.target_seconds else _NO_LIMIT,
    )
    if quota.open and not extent.full:
        return quota
    return Quota(flows=max(options.min_flows - extent.flows_held, 0), seconds=_NO_LIMIT)


class Learner:
    def __init__(
        self,
        state: Path,
        metrics: Metrics,
        options: LearningOptions,
        home: HomeNet,
        device: str,
        control: ControlWriter,
        feedback: Callable[[], Feedback],
    ) -> None:
        """Touches no file: the state folder is this process's only inside `running`."""
        self._open_baseline = partial(BaselineStore, state / "baseline", options, home, metrics)
        self._opened: BaselineStore | None = None
        self._options = options
        self._control = control
        self._registry = control.registry
        self._feedback = feedback
        self._reporter = Reporter(metrics)
        self._job = TrainingJob(state / "training", metrics, device, self._training_inputs)
        self._lock = threading.Lock()  # for the job
        self._due_since = math.inf

    @property
    def _baseline(self) -> BaselineStore:
        if (baseline := self._opened) is None:
            raise UnavailableError("this gateway does not learn")
        return baseline

    @contextmanager
    def running(self) -> Iterator[None]:
        self._opened = baseline = self._open_baseline()
        try:
            self._job.resume()
            self._step()
            with (
                repeating("learning", self._step, STEP_SECONDS),
                repeating("saving the baseline", baseline.save_if_due, STEP_SECONDS),
            ):
                yield
        finally:
            with self._lock:
                self._job.stop()
            self._opened = None
            self._reporter.clear()
            with suppress(OSError):  # it is counted
                baseline.save()

    def add_scores(self, batch: ScoredBatch) -> None:
        if batch.origin is Origin.TAP:
            self._baseline.add_scores(batch)

    def add_records(self, batch: RecordBatch) -> None:
        if batch.origin is Origin.TAP:
            self._baseline.add_records(batch)

    def publish_quota(self) -> None:
        """Call it before batches are acked, because a followed folder then reads on."""
        if not self._calibrated():
            self._ask_for_flows()

    def status(self) -> Learning:
        extent, manifest = self._baseline.extent(), self._registry.manifest
        model, thresholds, workers = (
            self._control.model,
            self._control.thresholds,
            self._control.workers,
        )
        rate = None if thresholds.raw else thresholds.false_alarm_rate
        drift = self._baseline.drift((model, rate) if model and workers else None)
        state, progress, summary = self._state(extent, drift.drifting)
        if trial := manifest.trial:
            stale = (trial.current, trial.false_alarm_rate) != (model, rate)
            trial = trial.model_copy(update={"stale": stale})
        refused = [reason for worker in workers for reason in worker.loader.refused]
        return Learning(
            state=state,
            summary=summary,
            progress=progress,
            flows=extent.flows_seen,
            baseline_flows=extent.flows_held,
            seconds=round(extent.seconds, 1),
            target_flows=self._options.learn_flows,
            target_seconds=self._options.target_seconds,
            drift=drift,
            current=self._kept(manifest.current),
            previous=self._kept(manifest.previous),
            candidate=self._kept(manifest.candidate, trial),
            error=self._job.error,
            refused=list(dict.fromkeys([*self._registry.refusals.reasons, *refused])),
        )

    def train(self, activate: bool) -> None:
        """Start training a candidate on the baseline as it is now."""
        with self._lock:
            if self._job.running:
                raise ConflictError("a model is being trained already")
            if (held := self._baseline.extent().flows_held) < (needed := self._options.min_flows):
                raise ConflictError(f"the tap has given {held} flows, and training needs {needed}")
            self._begin(activate)

    def _step(self) -> None:
        self._baseline.expire()
        with self._lock:
            if outcome := self._job.step():
                self._take(outcome)
            elif self._job.plan is None and self._training_is_due():
                self._due_since = min(self._due_since, time.monotonic())
                if time.monotonic() - self._due_since >= RECORDS_SECONDS:
                    self._begin(activate=True)
            else:
                self._due_since = math.inf
        self._ask_for_flows()
        self._reporter.show(self.status(), self._control.thresholds.false_alarm_rate)

    def _ask_for_flows(self) -> None:
        with self._control.lock:  # or a quota that was worked out earlier could be written later
            extent = self._baseline.extent()
            done = self._job.plan or self._calibrated()
            quota = Quota() if done else remaining(extent, self._options)
            self._control.ask_for(extent.share, None if self._has_only_profiles() else quota)

    def _current_id(self) -> str | None:
        return current.id if (current := self._registry.manifest.current) else None

    def _calibrated(self) -> bool:
        if current := self._registry.current:
            return current.card.calibrated
        return any(worker.card.calibrated for worker in self._control.workers)

    def _has_only_profiles(self) -> bool:
        """As a model that was trained on logs has. It judges hosts, and no single flow."""
        current = self._registry.current
        return bool(current and current.contents.profiles and not current.card.calibrated)

    def _watching(self) -> bool:
        return self._calibrated() or self._has_only_profiles()

    def _training_is_due(self) -> bool:
        """Not before a worker has said whether it was given a model."""
        if not self._control.workers or remaining(self._baseline.extent(), self._options).open:
            return False
        age = time.time() - self._registry.manifest.activated_ns / 1e9
        return not self._watching() or age >= (self._options.retrain_seconds or math.inf)

    def _begin(self, activate: bool) -> None:
        plan = Plan(
            activate=activate,
            replaces=self._current_id(),
            effort=self._options.learn_effort,
            false_alarm_rate=self._control.thresholds.false_alarm_rate,
        )
        self._job.begin(plan)

    def _training_inputs(self) -> tuple[TrainingSet, Archive | None]:
        current = self._registry.current if self._calibrated() else None
        drawn = self._baseline.draw()
        return TrainingSet.prepare(*drawn, self._feedback(), trial=current is not None), current

    def _take(self, outcome: Outcome) -> None:
        with self._control.changing() as registry:
            activate = outcome.plan.activate and outcome.plan.replaces == self._current_id()
            registry.add_trained(outcome.archive, outcome.trial, activate)
            with suppress(OSError):  # deleting the job's files makes room for the next try
                registry.save()
        self._job.end()

    def _state(self, extent: Extent, drifting: bool) -> tuple[State, float, str]:
        """With its progress, and in a sentence."""
        job = self._job
        if retry_at := job.retry_at:
            pause = clock_time(max(0, retry_at - time.monotonic()))
            return State.FAILED, 0, f"Training failed, and is tried again in {pause}."
        if job.plan:
            return State.TRAINING, job.progress, f"Training a model: {job.progress:.0%} done."
        if self._registry.is_unfit(self._control.workers):
            return State.FAILED, 0, "No worker can run the model that was chosen."
        if self._watching():
            summary = "Watching the traffic." if extent.flows_seen else "No tap has sent a flow."
            drift = "Far more flows are flagged than was set: the traffic has drifted."
            return State.WATCHING, 1, drift if drifting else summary
        if extent.flows_seen:
            return State.LEARNING, *learning_summary(extent, self._options)
        return State.WAITING, 0, "Waiting for a tap to learn from."

    def _kept(self, model: ModelRef | None, trial: Trial | None = None) -> KeptModel | None:
        if model is None or (archive := self._registry.archives.get(model.id)) is None:
            return None
        folder = str((self._registry.folder / model.id).absolute())
        return KeptModel(
            **dict(model), folder=folder, trained_on=archive.card.trained_on, trial=trial
        )
