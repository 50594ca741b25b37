"""What the training process is given, and what it says of the model that it made."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from pydantic import BaseModel, Field

from oddflow.models.folder import Arrays
from oddflow.service.monitor.alerts.feedback import Feedback
from oddflow.service.monitor.learning import arrays
from oddflow.traffic.heads import FINAL, HEAD_PACKETS, Heads

# In the training folder:
LESSON = "lesson.safetensors"
PLAN = "plan.json"  # written last, so it marks a training that can be resumed
RIVAL = "rival"  # the model in use, if there is one
MODEL = "model"
TRIAL = "trial.json"

# Training holds out whole tenths of the time. With a copy in each tenth, an example that was
# marked normal is both learned and calibrated for. The neighbour detector needs three.
MOST_COPIES, FEWEST_COPIES = 10, 3
# More copies than this would lower the thresholds for all other traffic.
COPIES_SHARE, COPIES_AT_LEAST = 0.05, 200
# The trial takes runs of flows, as single ones would have twins in the training.
RUNS, ONE_RUN_IN = 100, 10
MOST_TRIED = 2000
_SETS = ("heads", "unseen", "confirmed", "marked_normal")


class Plan(BaseModel, frozen=True):
    format_version: int = arrays.FORMAT_VERSION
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


class Flagged(BaseModel):
    flows: int
    by_current: int
    by_candidate: int


class Trial(BaseModel):
    """How many flows the candidate flags, beside the model that was in use when it was trained."""

    current: str = Field(description="That model's ID.")
    false_alarm_rate: float
    unseen: Flagged = Field(description="Recent flows that it did not learn. Fewer is better.")
    confirmed: Flagged = Field(description="Flows of confirmed incidents. More is better.")
    marked_normal: Flagged = Field(description="Examples marked normal. Fewer is better.")


@dataclass(frozen=True)
class Lesson:
    heads: Heads  # in order of time
    flows_seen: int
    habits: Arrays
    unseen: Heads  # these three are for the trial
    confirmed: Heads
    marked_normal: Heads

    @staticmethod
    def prepare(
        sample: Heads, flows_seen: int, habits: Arrays, feedback: Feedback, trial: bool
    ) -> Lesson:
        """Flows that were only flagged stay in: without its tail, each model would flag more."""
        bad = feedback.confirmed(sample.flows)
        rows = np.flatnonzero(~bad)
        runs = np.arange(len(rows)) * RUNS // max(len(rows), 1)
        tried = (runs % ONE_RUN_IN == ONE_RUN_IN // 2) & trial
        heads = _with_copies(sample.take(rows[~tried]), feedback.normal)
        sets = sample.take(rows[tried]), sample.take(np.flatnonzero(bad)), feedback.normal
        return Lesson(heads, flows_seen, habits, *(_at_most(part, MOST_TRIED) for part in sets))

    def write(self, folder: Path) -> None:
        saved = arrays.nested("habits", self.habits) | {"seen": np.array([self.flows_seen])}
        for name in _SETS:
            saved |= arrays.nested(name, arrays.columns_of(getattr(self, name)))
        arrays.write(folder / LESSON, saved)

    @staticmethod
    def read(folder: Path) -> Lesson:
        saved = arrays.read(folder / LESSON)
        sets = {name: arrays.heads_of(arrays.group_of(name, saved)) for name in _SETS}
        habits = arrays.group_of("habits", saved)
        return Lesson(flows_seen=saved["seen"].item(), habits=habits, **sets)


def _at_most(heads: Heads, count: int) -> Heads:
    if len(heads) <= count:
        return heads
    return heads.take(np.arange(count) * len(heads) // count)


def _with_copies(sample: Heads, examples: Heads) -> Heads:
    """The sample, with copies of each example spread evenly through its time."""
    if not len(examples) or not len(sample):
        return sample
    room = max(int(COPIES_SHARE * len(sample)), COPIES_AT_LEAST)
    examples = _at_most(examples, room // FEWEST_COPIES)
    times = min(room // len(examples), MOST_COPIES)
    copies = examples.take(np.tile(np.arange(len(examples)), times))
    places = (np.arange(len(copies)) + 0.5) * len(sample) / len(copies)
    shift = sample.flows["start_ns"][places.astype(np.intp)] - copies.flows["start_ns"]
    used = np.arange(HEAD_PACKETS) < copies.flows["packets"][:, None]
    copies.packets["time_ns"] += shift[:, None] * used
    copies.flows["start_ns"] += shift
    copies.flows["flow_id"] ^= np.arange(1, len(copies) + 1, dtype=np.uint64)
    copies.flows["stage"] = FINAL
    joined = Heads.concat([sample, copies])
    return joined.take(np.argsort(joined.flows["start_ns"], kind="stable"))
