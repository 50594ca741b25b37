"""One training at a time, seen through failures and restarts until it gives a model."""

from __future__ import annotations

import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError

from oddflow.errors import OddflowError
from oddflow.files import replace_file
from oddflow.service.bus.archive import Parcel
from oddflow.service.metrics import Metrics
from oddflow.service.monitor.learning.lesson import MODEL, PLAN, RIVAL, TRIAL, Lesson, Plan, Trial
from oddflow.service.monitor.learning.process import TrainingProcess
from oddflow.service.runtime import log

# The pause after a failure doubles each time.
FIRST_PAUSE_SECONDS = 30.0
LONGEST_PAUSE_SECONDS = 6 * 3600.0


@dataclass(frozen=True)
class Outcome:
    plan: Plan
    parcel: Parcel
    trial: Trial | None


class Course:
    """`material` gives a fresh lesson, and the model that the new one is compared with."""

    def __init__(
        self, folder: Path, metrics: Metrics, material: Callable[[], tuple[Lesson, Parcel | None]]
    ) -> None:
        self._folder = folder
        self._material = material
        self._write_errors = metrics.write_errors.labels("training")
        self._process: TrainingProcess | None = None
        self._pause = FIRST_PAUSE_SECONDS
        self.plan: Plan | None = None  # of the training that runs, or waits for another try
        self.retry_at: float | None = None
        self.error: str | None = None  # stands until a training succeeds

    @property
    def running(self) -> bool:
        return self._process is not None

    @property
    def progress(self) -> float:
        return process.progress if (process := self._process) else 0.0

    def resume(self) -> None:
        """Go on from the checkpoint, if an earlier run of the service left a training."""
        with suppress(FileNotFoundError, ValidationError):
            plan = Plan.model_validate_json((self._folder / PLAN).read_bytes())
            self._attempt(plan, self._remove_drafts)

    def begin(self, plan: Plan) -> None:
        self._attempt(plan, lambda: self._prepare(plan))

    def step(self) -> Outcome | None:
        """Call `end` once the outcome is safe."""
        if (plan := self.plan) is None:
            return None
        if self._process is None:
            if time.monotonic() >= (self.retry_at or 0):
                # With fresh flows and another seed, as the same ones might fail the same way.
                self.begin(plan.model_copy(update={"seed": plan.seed + 1}))
            return None
        try:
            if not self._process.finished():
                return None
            trial = None
            with suppress(FileNotFoundError, ValidationError):
                trial = Trial.model_validate_json((self._folder / TRIAL).read_bytes())
            return Outcome(plan, Parcel.read(self._folder / MODEL), trial)
        except (OddflowError, OSError) as error:
            self._fail(error)
            return None

    def stop(self) -> None:
        """The files stay, for `resume`."""
        if self._process:
            self._process.stop()
        self._process = self.plan = self.retry_at = self.error = None
        self._pause = FIRST_PAUSE_SECONDS

    def end(self) -> None:
        self.stop()
        self._clear()

    def _attempt(self, plan: Plan, prepare: Callable[[], None]) -> None:
        self.plan, self.retry_at = plan, None
        try:
            prepare()
            self._process = TrainingProcess(self._folder)
        except Exception as error:  # whatever it was, the next try comes after a pause
            if isinstance(error, OSError):
                self._write_errors.inc()
            self._fail(error)

    def _prepare(self, plan: Plan) -> None:
        lesson, rival = self._material()
        self._clear()
        try:
            lesson.write(self._folder)
            if rival:
                rival.write(self._folder / RIVAL)
            replace_file(self._folder / PLAN, plan.model_dump_json().encode())
        except OSError:
            self._clear()
            raise

    def _fail(self, error: Exception) -> None:
        expected = isinstance(error, OddflowError | OSError)
        log.error(
            "training failed, and is tried again in %.0f s: %s",
            self._pause,
            error,
            exc_info=not expected,
        )
        self.error, self.retry_at = str(error), time.monotonic() + self._pause
        self._process, self._pause = None, min(2 * self._pause, LONGEST_PAUSE_SECONDS)

    def _remove_drafts(self) -> None:
        """Those of a write that was killed."""
        for draft in self._folder.rglob(".*"):
            draft.unlink()

    def _clear(self) -> None:
        with suppress(OSError):  # first, so that what is left is never taken for a training
            (self._folder / PLAN).unlink()
        shutil.rmtree(self._folder, ignore_errors=True)
