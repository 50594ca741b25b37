"""Keeps the baseline, trains on it, and says which model the workers use."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from oddflow.errors import OddflowError
from oddflow.models.results import DEFAULT_FALSE_ALARM_RATE
from oddflow.service.bus import Bus, UnavailableError
from oddflow.service.bus.archive import Parcel
from oddflow.service.bus.choice import Named
from oddflow.service.bus.findings import Findings, ask_for_share
from oddflow.service.bus.refusals import Refusals
from oddflow.service.bus.registry import Catalogue
from oddflow.service.bus.thresholds import Override, newest_override
from oddflow.service.bus.workers import WorkerStatus, ready_workers
from oddflow.service.metrics import Metrics
from oddflow.service.monitor.alerts.feedback import Feedback
from oddflow.service.monitor.learning.course import Course, Outcome
from oddflow.service.monitor.learning.lesson import Lesson, Plan, Trial
from oddflow.service.monitor.learning.memory import Memory
from oddflow.service.monitor.learning.options import LearningOptions
from oddflow.service.monitor.learning.progress import clock_time, in_words, progress_of
from oddflow.service.monitor.learning.saving import SaveSchedule
from oddflow.service.monitor.learning.shelf import Shelf
from oddflow.service.monitor.learning.status import Display, KeptModel, Learning, State
from oddflow.service.runtime import log, repeating
from oddflow.service.saving import Saving

STEP_SECONDS = 0.5


class NotNowError(OddflowError):
    """The request does not fit the state of learning."""


class Learner:
    def __init__(
        self,
        bus: Bus,
        state: Path,
        metrics: Metrics,
        options: LearningOptions,
        catalogue: Catalogue,
        feedback: Callable[[], Feedback],
    ) -> None:
        """Writes no file: the state folder is this process's only inside `running`.

        It does put the saved models on the bus, where a worker that starts next finds them.
        """
        self._bus = bus
        self._options = options
        self._feedback = feedback
        self._display = Display(metrics)
        self._refusals = Refusals(metrics)
        self._memory = Memory(state / "baseline", options)
        self._shelf = Shelf(state / "models", bus, catalogue, self._refusals)
        self._course = Course(state / "training", metrics, self._material)
        self._saving_memory = Saving("baseline", metrics)
        self._saving_shelf = Saving("models", metrics)
        self._lock = threading.Lock()  # for the shelf and the course
        self._extent, self._drift = self._memory.review(None)
        self._workers: list[WorkerStatus] = []
        self._rate = DEFAULT_FALSE_ALARM_RATE
        self._shelf.load()
        with suppress(UnavailableError):
            self._shelf.share()

    @contextmanager
    def running(self) -> Iterator[None]:
        self._memory.load()
        self._shelf.load()
        schedule = SaveSchedule(self._memory, self._saving_memory)
        try:
            self._course.resume()
            with suppress(UnavailableError):
                self._step()
            with (
                repeating("learning", self._step, STEP_SECONDS),
                repeating("keeping the baseline", schedule.step, STEP_SECONDS),
            ):
                yield
        finally:
            with self._lock:
                self._course.stop()
                self._save_shelf()
            with self._saving_memory():
                self._memory.save()
            self._display.clear()

    def observe(self, findings: Findings) -> None:
        """Takes each batch of the tap once. A full disk is no error here."""
        self._memory.add(findings)

    def status(self) -> Learning:
        """Waits for nothing, and is at most a step behind."""
        extent, ledger = self._extent, self._shelf.ledger
        state, progress, summary = self._state()
        refused = [reason for worker in self._workers for reason in worker.stock.refused]
        return Learning(
            state=state,
            summary=summary,
            progress=progress,
            flows=extent.flows_seen,
            baseline_flows=extent.flows_held,
            seconds=round(extent.seconds, 1),
            target_flows=self._options.learn_flows,
            target_seconds=self._options.target_seconds,
            drift=self._drift,
            current=self._kept(ledger.choice.current),
            previous=self._kept(ledger.choice.previous),
            candidate=self._kept(ledger.candidate, ledger.trial),
            error=self._course.error,
            refused=list(dict.fromkeys([*self._refusals.reasons, *refused])),
        )

    def train(self, activate: bool) -> None:
        """Start training a candidate on the baseline as it is now."""
        with self._lock:
            if self._course.running:
                raise NotNowError("a model is being trained already")
            self._review()
            if (held := self._extent.flows_held) < (fewest := self._options.fewest_flows):
                raise NotNowError(f"the tap has given {held} flows, and training needs {fewest}")
            self._begin(activate)

    def activate(self) -> None:
        self._act(self._shelf.activate, "there is no candidate: train one with POST /model/train")

    def roll_back(self) -> None:
        self._act(self._shelf.roll_back, "there is no previous model")

    def _act(self, act: Callable[[], bool], refusal: str) -> None:
        with self._lock:
            self._look_at_bus()  # a change of --model that came first must count first
            if not act():
                raise NotNowError(refusal)
            self._save_shelf()
            with suppress(UnavailableError):  # then the next step does it
                self._shelf.share()

    def _step(self) -> None:
        with self._lock:
            try:
                self._look_at_bus()
                ask_for_share(self._bus, self._extent.share)
            except UnavailableError:
                self._workers = []
                raise
            finally:  # training and saving go on while the bus is away
                self._review()
                if outcome := self._course.step():
                    self._take(outcome)
                elif self._course.plan is None and self._training_is_due():
                    self._begin(activate=True)
                self._save_shelf()
                self._display.show(self.status(), self._rate)

    def _look_at_bus(self) -> None:
        self._workers = workers = ready_workers(self._bus)
        self._shelf.share(workers)
        if workers:
            override = newest_override(self._bus, Override())
            self._rate = override.false_alarm_rate or workers[-1].false_alarm_rate

    def _review(self) -> None:
        model = self._current_id() or (self._workers[-1].model if self._workers else None)
        self._extent, self._drift = self._memory.review(model)

    def _current_id(self) -> str | None:
        return current.card.id if (current := self._shelf.current) else None

    def _calibrated(self) -> bool:
        if current := self._shelf.current:
            return current.card.calibrated
        return any(worker.card["calibrated"] for worker in self._workers)

    def _training_is_due(self) -> bool:
        """Not before a worker has said whether it was given a model."""
        if not self._workers or progress_of(self._extent, self._options) < 1:
            return False
        age = time.time() - self._shelf.ledger.choice.changed_ns / 1e9
        return not self._calibrated() or age >= (self._options.retrain_seconds or math.inf)

    def _begin(self, activate: bool) -> None:
        plan = Plan(
            activate=activate,
            replaces=self._current_id(),
            effort=self._options.learn_effort,
            false_alarm_rate=self._rate,
        )
        self._course.begin(plan)

    def _material(self) -> tuple[Lesson, Parcel | None]:
        rival = self._shelf.current if self._calibrated() else None
        feedback = self._feedback()
        drawn = self._memory.draw(feedback.distrusted, rival.contents.habits if rival else None)
        return Lesson.prepare(*drawn, feedback, trial=rival is not None), rival

    def _take(self, outcome: Outcome) -> None:
        self._shelf.add_candidate(outcome.parcel, outcome.trial)
        if outcome.plan.activate and outcome.plan.replaces == self._current_id():
            self._shelf.activate()
        else:
            log.info("model %s waits for POST /model/activate", outcome.parcel.card.id)
        self._save_shelf()
        self._course.end()

    def _save_shelf(self) -> None:
        with self._saving_shelf():
            self._shelf.save()

    def _state(self) -> tuple[State, float, str]:
        """With its progress, and in a sentence."""
        course, extent = self._course, self._extent
        if retry_at := course.retry_at:
            pause = clock_time(max(0, retry_at - time.monotonic()))
            return State.FAILED, 0, f"Training failed, and is tried again in {pause}."
        if course.plan:
            return State.TRAINING, course.progress, f"Training a model: {course.progress:.0%} done."
        if self._shelf.is_unfit(self._workers):
            return State.FAILED, 0, "No worker can run the model that was chosen."
        if self._calibrated():
            summary = "Watching the traffic." if extent.flows_seen else "No tap has sent a flow."
            drift = "Far more flows are flagged than was set: the traffic has drifted."
            return State.WATCHING, 1, drift if self._drift.drifting else summary
        if extent.flows_seen:
            progress = progress_of(extent, self._options)
            return State.LEARNING, progress, in_words(extent, self._options)
        return State.WAITING, 0, "Waiting for a tap to learn from. Until then there are no alerts."

    def _kept(self, model: Named | None, trial: Trial | None = None) -> KeptModel | None:
        if model is None or (parcel := self._shelf.parcels.get(model.id)) is None:
            return None
        folder, trained_on = str((self._shelf.folder / model.id).absolute()), parcel.card.trained_on
        return KeptModel(**dict(model), folder=folder, trained_on=trained_on, trial=trial)
