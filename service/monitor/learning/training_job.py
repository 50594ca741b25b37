"""One training at a time, seen through failures and restarts until it gives a model.

It runs in a process of its own, `oddflow.relearn`, so the gateway never imports torch.
"""

from __future__ import annotations

import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel, Field, ValidationError

from oddflow.errors import ModelError, OddflowError
from oddflow.service.bus.archive import Archive
from oddflow.service.metrics import Metrics
from oddflow.service.monitor.learning.training_set import TrainingSet, Trial
from oddflow.service.runtime import bugs, log
from oddflow.service.state import DamagedError, JsonStore, counting_errors

# In the job's folder:
TRAINING_SET = "training-set.safetensors"
PLAN = "plan.json"  # written last, so it marks a job that can be resumed
CURRENT = "current"  # the model in use, if there is one
MODEL = "model"
TRIAL = "trial.json"

# -P keeps the working folder out of the import path.
COMMAND = [sys.executable, "-P", "-m", "oddflow.relearn"]
# The pause after a failure doubles each time.
MIN_PAUSE_SECONDS = 30.0
MAX_PAUSE_SECONDS = 6 * 3600.0
MAX_ERROR_LENGTH = 500
# A compiler that the process started may hold its output open after it has ended.
LAST_OUTPUT_SECONDS = 5.0


class Plan(BaseModel, frozen=True):
    activate: bool
    replaces: str | None  # the model in use at the start; a later act of the operator's stands
    effort: float
    seed: int = 0
    false_alarm_rate: float


class Report(BaseModel):
    """One line of the training process's output."""

    progress: float = Field(default=0, ge=0, le=1)
    note: str | None = None
    error: str | None = None


@dataclass(frozen=True)
class Outcome:
    plan: Plan
    archive: Archive
    trial: Trial | None


class TrainingJob:
    """`inputs` gives a fresh training set, and the model that the new one is compared with."""

    def __init__(
        self,
        folder: Path,
        metrics: Metrics,
        device: str,
        inputs: Callable[[], tuple[TrainingSet, Archive | None]],
    ) -> None:
        self._folder = folder
        self._device = device
        self._inputs = inputs
        self._plan_store = JsonStore(folder / PLAN, Plan, metrics, "training")
        self._counting_errors = counting_errors(metrics, "training")
        self._process: TrainingProcess | None = None
        self._pause = MIN_PAUSE_SECONDS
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
        """Go on with the job that an earlier run of the service left, from its checkpoint."""
        with suppress(DamagedError):
            if plan := self._plan_store.load():
                self.begin(plan, fresh=not (self._folder / TRAINING_SET).exists())

    def begin(self, plan: Plan, fresh: bool = True) -> None:
        self.plan, self.retry_at = plan, None
        try:
            if fresh:
                self._prepare(plan)
            for draft in self._folder.rglob(".*"):  # of a write that was killed
                draft.unlink()
            self._process = TrainingProcess(self._folder, self._device)
        except Exception as error:  # whatever it was, the next try comes after a pause
            self._fail(error)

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
            return Outcome(plan, Archive.read(self._folder / MODEL), trial)
        except (OddflowError, OSError) as error:
            self._fail(error)
            return None

    def stop(self) -> None:
        """The files stay, for `resume`."""
        if self._process:
            self._process.stop()
        self._process = self.plan = self.retry_at = self.error = None
        self._pause = MIN_PAUSE_SECONDS

    def end(self) -> None:
        self.stop()
        self._clear()

    def _prepare(self, plan: Plan) -> None:
        training_set, current = self._inputs()
        self._clear()
        try:
            with self._counting_errors:
                training_set.write(self._folder / TRAINING_SET)
                if current:
                    current.write(self._folder / CURRENT)
            self._plan_store.save(plan)
        except OSError:
            self._clear()
            raise

    def _fail(self, error: Exception) -> None:
        if is_bug := not isinstance(error, OddflowError | OSError):
            bugs.add("learning")
        text = "training failed, and is tried again in %.0f s: %s"
        log.error(text, self._pause, error, exc_info=is_bug)
        self.error, self.retry_at = str(error), time.monotonic() + self._pause
        self._process, self._pause = None, min(2 * self._pause, MAX_PAUSE_SECONDS)

    def _clear(self) -> None:
        with suppress(OSError):  # first, so that what is left is never taken for a job
            (self._folder / PLAN).unlink()
        shutil.rmtree(self._folder, ignore_errors=True)


class TrainingProcess:
    def __init__(self, folder: Path, device: str) -> None:
        self.progress = 0.0
        self._last_error = ""
        self._process = subprocess.Popen(
            [*COMMAND, folder, device],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            process_group=0,  # Ctrl-C is for the service, which then ends this
        )
        self._listener = threading.Thread(target=self._listen, name="training", daemon=True)
        self._listener.start()

    def finished(self) -> bool:
        """Raises ModelError if it failed."""
        if (status := self._process.poll()) is None:
            return False
        self.stop()
        if status < 0:
            raise ModelError(f"the training process was ended by signal {-status}")
        if status:
            raise ModelError(self._last_error or f"the training process ended with status {status}")
        return True

    def stop(self) -> None:
        assert self._process.stdin
        self._process.kill()
        self._process.wait()
        self._process.stdin.close()
        self._listener.join(LAST_OUTPUT_SECONDS)

    def _listen(self) -> None:
        assert self._process.stdout
        with self._process.stdout as lines:
            for line in lines:
                try:
                    report = Report.model_validate_json(line)
                except ValidationError:  # a library's warning, or a traceback
                    report = Report(error=line.decode(errors="replace").strip())
                self.progress = max(self.progress, report.progress)
                self._last_error = (report.error or self._last_error)[:MAX_ERROR_LENGTH]
                if report.note:
                    log.info("%s", report.note)
