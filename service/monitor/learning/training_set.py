"""The flows that a model is trained on, and those on which it is compared with the current one."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from pydantic import BaseModel, Field

from oddflow.behaviour.baseline import to_arrays
from oddflow.behaviour.profiles import Observed
from oddflow.incidents.review import review
from oddflow.service.monitor.feedback import Feedback
from oddflow.service.runtime import log
from oddflow.service.state import Arrays, group_of, nested, read_arrays, write_arrays
from oddflow.traffic.heads import HEAD_PACKETS, Heads
from oddflow.traffic.storage import heads_from_arrays, heads_to_arrays

FORMAT_VERSION = 2
# Training holds out whole tenths of the time. With a copy in each tenth, an example that was
# marked normal is both learned and calibrated for. The neighbour detector needs three.
MAX_COPIES, MIN_COPIES = 10, 3
# More copies than this would lower the thresholds for all other traffic.
COPIES_SHARE, MIN_COPIES_ROOM = 0.05, 200
# The trial takes runs of flows, as single ones would have twins in the training.
RUNS, ONE_RUN_IN = 100, 10
MAX_TRIED = 2000
_SETS = ("heads", "unseen", "confirmed", "marked_normal")


class Flagged(BaseModel):
    flows: int
    by_current: int
    by_candidate: int


class Trial(BaseModel):
    """How many flows the candidate flags, beside the model that was in use when it was trained."""

    current: str = Field(description="That model's ID.")
    false_alarm_rate: float
    unseen: Flagged = Field(description="Recent flows that it did not learn. Fewer is better.")
    confirmed: Flagged = Field(description="Flows of confirmed or blatant attacks. More is better.")
    marked_normal: Flagged = Field(description="Examples marked normal. Fewer is better.")
    stale: bool = Field(default=False, description="The model or the rate has changed since.")


@dataclass(frozen=True)
class TrainingSet:
    heads: Heads  # in order of time
    flows_seen: int
    profiles: Arrays
    unseen: Heads  # these three are for the trial
    confirmed: Heads
    marked_normal: Heads

    @staticmethod
    def prepare(
        sample: Heads, flows_seen: int, observed: Observed, feedback: Feedback, trial: bool
    ) -> TrainingSet:
        """Confirmed and blatant attacks are left out.

        Flows that were only flagged stay in: without its tail, each model would flag more.
        """
        reviewed = review(observed, feedback.confirmed)
        for line in reviewed.lines():
            log.info("baseline: %s", line)
        bad, profiles = reviewed.excludes(sample.flows), to_arrays(reviewed.observed)
        rows = np.flatnonzero(~bad)
        runs = np.arange(len(rows)) * RUNS // max(len(rows), 1)
        tried = (runs % ONE_RUN_IN == ONE_RUN_IN // 2) & trial
        heads = _with_copies(sample.take(rows[~tried]), feedback.normal)
        sets = sample.take(rows[tried]), sample.take(np.flatnonzero(bad)), feedback.normal
        return TrainingSet(
            heads, flows_seen, profiles, *(_at_most(part, MAX_TRIED) for part in sets)
        )

    def write(self, path: Path) -> None:
        saved = nested("profiles", self.profiles) | {"seen": np.array([self.flows_seen])}
        for name in _SETS:
            saved |= nested(name, heads_to_arrays(getattr(self, name)))
        write_arrays(path, saved, FORMAT_VERSION)

    @staticmethod
    def read(path: Path) -> TrainingSet:
        saved = read_arrays(path, FORMAT_VERSION)
        sets = {name: heads_from_arrays(group_of(name, saved)) for name in _SETS}
        profiles = group_of("profiles", saved) or group_of("habits", saved)  # version 1's name
        return TrainingSet(flows_seen=saved["seen"].item(), profiles=profiles, **sets)


def _at_most(heads: Heads, count: int) -> Heads:
    if len(heads) <= count:
        return heads
    return heads.take(np.arange(count) * len(heads) // count)


def _with_copies(sample: Heads, examples: Heads) -> Heads:
    """The sample, with copies of each example spread evenly through its time."""
    if not len(examples) or not len(sample):
        return sample
    room = max(int(COPIES_SHARE * len(sample)), MIN_COPIES_ROOM)
    examples = _at_most(examples, room // MIN_COPIES)
    times = min(room // len(examples), MAX_COPIES)
    copies = examples.take(np.tile(np.arange(len(examples)), times))
    places = (np.arange(len(copies)) + 0.5) * len(sample) / len(copies)
    shift = sample.flows["start_ns"][places.astype(np.intp)] - copies.flows["start_ns"]
    used = np.arange(HEAD_PACKETS) < copies.flows["packets"][:, None]
    copies.packets["time_ns"] += shift[:, None] * used
    copies.flows["start_ns"] += shift
    copies.flows["flow_id"] ^= np.arange(1, len(copies) + 1, dtype=np.uint64)
    joined = Heads.concat([sample, copies])
    return joined.take(np.argsort(joined.flows["start_ns"], kind="stable"))
