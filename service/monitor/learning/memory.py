"""All that is remembered of the tap's traffic, and its files in the state folder."""

from __future__ import annotations

import threading
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from oddflow.models.folder import Arrays
from oddflow.models.hosts.habits import HabitLearner
from oddflow.service.bus.findings import Findings
from oddflow.service.monitor.learning import arrays
from oddflow.service.monitor.learning.baseline import Baseline
from oddflow.service.monitor.learning.drift import Drift, DriftReport
from oddflow.service.monitor.learning.options import LearningOptions
from oddflow.service.monitor.learning.slots import Slot
from oddflow.service.runtime import log
from oddflow.traffic.heads import Heads

TOTALS = "totals.safetensors"
SLOT_FILES = "slot-*.safetensors"


@dataclass(frozen=True)
class Extent:
    """How much of the tap the baseline stands for."""

    flows_seen: int = 0
    flows_held: int = 0
    seconds: float = 0.0
    full: bool = False
    share: float = 1.0


class Memory:
    """Safe to share between threads, though only one may save."""

    def __init__(self, folder: Path, options: LearningOptions) -> None:
        self._folder = folder
        self._options = options
        self._lock = threading.Lock()
        self._forget()

    def _forget(self) -> None:
        self._baseline = Baseline(self._options.span_seconds, self._options.learn_flows or 0)
        self._drift = Drift(self._options.span_seconds)
        # Habits cannot forget a part of their past. So a second learner starts when the baseline
        # is whole, and takes the first one's place when it has seen a whole baseline itself.
        self._habits = [HabitLearner()]
        self._habits_since_ns = 0  # the arrival of the newest slot when the last learner started
        self._unsaved = False

    def load(self) -> None:
        """A damaged file costs only what it held."""
        self._forget()
        for draft in self._folder.glob(".*"):  # of a write that was killed
            draft.unlink()
        slots = filter(None, map(_read, self._folder.glob(SLOT_FILES)))
        self._baseline.restore(map(Slot.from_arrays, slots))
        if totals := _read(self._folder / TOTALS):
            self._drift.restore(arrays.group_of("drift", totals))
            learners, self._habits_since_ns = totals["habits"].tolist()
            saved = (arrays.group_of(f"habits-{number}", totals) for number in range(learners))
            self._habits = [HabitLearner(habits or None) for habits in saved]

    def add(self, findings: Findings) -> None:
        with self._lock:
            self._baseline.add(findings)
            self._drift.add(findings)
            for learner in self._habits:
                learner.add(findings.results.flows)
            self._unsaved = True

    def review(self, model: str | None) -> tuple[Extent, DriftReport]:
        """Forget what is old, and sum up the rest. `model` is the one in use, if that is known."""
        with self._lock:
            baseline, slots = self._baseline, len(self._baseline.slots)
            baseline.tidy()
            if len(baseline.slots) < slots:
                self._renew_habits()
            if model:
                self._drift.follow(model)
            extent = Extent(
                baseline.flows_seen,
                baseline.flows_held,
                baseline.seconds,
                baseline.full,
                baseline.share,
            )
            return extent, self._drift.report()

    def draw(self, distrusted: Collection[str], before: Arrays | None) -> tuple[Heads, int, Arrays]:
        """The sample, the number of flows that it stands for, and the hosts' habits."""
        with self._lock:
            habits = self._habits[0].habits(distrusted, before)
            return self._baseline.draw(), self._baseline.flows_seen, habits

    def save(self, totals: bool = True) -> None:
        """Writes the slots that have new flows, or far fewer than their files, and the totals."""
        with self._lock:
            if not self._unsaved:
                return
            self._unsaved = not totals
            slots = list(self._baseline.slots.values())
            saved = self._totals() if totals else None
        try:
            self._save_slots(slots)
            if saved:
                arrays.write(self._folder / TOTALS, saved)
        except OSError:
            self._unsaved = True
            raise

    def _totals(self) -> Arrays:
        totals = arrays.nested("drift", self._drift.to_arrays())
        totals["habits"] = np.array([len(self._habits), self._habits_since_ns])
        for number, learner in enumerate(self._habits):
            copies = {name: array.copy() for name, array in learner.save().items()}
            totals |= arrays.nested(f"habits-{number}", copies)
        return totals

    def _save_slots(self, slots: list[Slot]) -> None:
        paths = [self._folder / SLOT_FILES.replace("*", str(slot.arrived_ns)) for slot in slots]
        for gone in set(self._folder.glob(SLOT_FILES)).difference(paths):
            gone.unlink()
        for slot, path in zip(slots, paths, strict=True):
            if slot.unsaved or 2 * slot.held < slot.saved_flows:
                with self._lock:
                    saved, slot.unsaved, slot.saved_flows = slot.to_arrays(), False, slot.held
                try:
                    arrays.write(path, saved)
                except OSError:
                    slot.unsaved = True
                    raise

    def _renew_habits(self) -> None:
        arrivals = [slot.arrived_ns for slot in self._baseline.slots.values()]
        if arrivals[0] > self._habits_since_ns:
            self._habits = [self._habits[-1], HabitLearner()]
            self._habits_since_ns = arrivals[-1]


def _read(path: Path) -> Arrays | None:
    try:
        return arrays.read(path)
    except FileNotFoundError:
        return None
    except arrays.DamagedError as error:
        log.warning("%s; learning goes on without it", error)
        return None
