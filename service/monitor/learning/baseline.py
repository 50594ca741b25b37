"""The baseline store: all that is remembered of the tap's traffic, and its files."""

from __future__ import annotations

import hashlib
import threading
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from cachetools import FIFOCache

from oddflow.addresses import HomeNet
from oddflow.behaviour.baseline import Baseline, to_arrays
from oddflow.behaviour.profiles import Observed
from oddflow.service.bus.messages import RecordBatch, ScoredBatch
from oddflow.service.metrics import Metrics
from oddflow.service.monitor.learning.drift import Drift, DriftReport
from oddflow.service.monitor.learning.options import LearningOptions
from oddflow.service.monitor.learning.sampling import RollingSample, Slot
from oddflow.service.runtime import log
from oddflow.service.state import (
    Arrays,
    DamagedError,
    counting_errors,
    group_of,
    nested,
    read_arrays,
    write_arrays,
)
from oddflow.traffic.heads import Heads

FORMAT_VERSION = 2
TOTALS = "totals.safetensors"
SLOT_FILES = "slot-*.safetensors"
SLOT_BATCHES = "batches.safetensors"
MAX_BATCHES = 4096  # more than a followed folder sends again after a crash
# Saves grow rarer as a run grows longer: a kill loses a twentieth of it, up to the limits below.
# They also take no more than a twentieth of the time.
SAVE_SHARE = 0.05
MAX_SLOT_PAUSE_SECONDS = 60.0
# The totals are written whole, and can be tens of megabytes. Each minute, that wears out a disk.
MAX_TOTALS_PAUSE_SECONDS = 900.0


@dataclass(frozen=True)
class Extent:
    """How much of the tap the baseline stands for."""

    flows_seen: int = 0
    flows_held: int = 0
    seconds: float = 0.0
    full: bool = False
    share: float = 1.0


class _LatestBatches:
    """Saved with what they added, so that one which comes again after a restart counts once."""

    def __init__(self, saved: Arrays) -> None:
        self._digests: FIFOCache[int, None] = FIFOCache(MAX_BATCHES)
        self._digests.update(dict.fromkeys(saved["batches"].tolist() if "batches" in saved else ()))

    def add(self, batch_id: str) -> bool:
        """False if it has come before."""
        digest = int.from_bytes(hashlib.blake2b(batch_id.encode(), digest_size=7).digest())
        new, self._digests[digest] = digest not in self._digests, None
        return new

    def to_arrays(self) -> Arrays:
        return {"batches": np.array(list(self._digests), np.int64)}


class BaselineStore:
    """Safe to share between threads, though only one may save."""

    def __init__(
        self, folder: Path, options: LearningOptions, home: HomeNet, metrics: Metrics
    ) -> None:
        """Reads the folder. A damaged file costs only what it held."""
        self._folder = folder
        self._counting_errors = counting_errors(metrics, "baseline")
        self._lock = threading.Lock()
        self._sample = RollingSample(options.span_seconds, options.learn_flows or 0)
        self._drift = Drift(options.span_seconds)
        self._opened_at = self._slots_due = self._totals_due = time.monotonic()
        for draft in folder.glob(".*"):  # of a write that was killed
            draft.unlink()
        self._sample.restore(
            map(Slot.from_arrays, filter(None, map(_read, folder.glob(SLOT_FILES))))
        )
        self._unsaved = any(slot.unsaved for slot in self._sample.slots.values())
        if totals := _read(folder / TOTALS) or {}:
            self._drift.restore(group_of("drift", totals))
        self._scored = _LatestBatches(_read(folder / SLOT_BATCHES) or {})
        self._recorded = _LatestBatches(totals)
        # Version 1's habits have no times. They go together, once the sample has rolled past them.
        habits = group_of("habits-0", totals)
        self._undated_until_ns = (
            self._sample.times_ns[1] if habits else int(totals.get("undated_until_ns", [0])[0])
        )
        self._profiles = Baseline(home, habits or group_of("profiles", totals))

    def add_scores(self, batch: ScoredBatch) -> None:
        with self._lock:
            if self._scored.add(batch.batch_id):
                self._sample.add(batch)
                self._drift.add(batch)
                self._unsaved = True

    def add_records(self, batch: RecordBatch) -> None:
        with self._lock:
            if len(batch.records) and self._recorded.add(batch.batch_id):
                self._profiles.add(batch.records)
                self._unsaved = True

    def expire(self) -> None:
        with self._lock:
            if self._sample.expire() and self._sample.times_ns[0] > self._undated_until_ns:
                self._profiles.forget_before(self._sample.times_ns[0])

    def extent(self) -> Extent:
        with self._lock:
            sample = self._sample
            return Extent(
                sample.flows_seen, sample.flows_held, sample.seconds, sample.full, sample.share
            )

    def drift(self, in_use: tuple[str, float | None] | None) -> DriftReport:
        """`in_use` is the model's ID and the false-alarm rate, once those are known."""
        with self._lock:
            if in_use:
                self._drift.follow(*in_use)
            return self._drift.report()

    def draw(self) -> tuple[Heads, int, Observed]:
        """The sample, the number of flows that it stands for, and what the hosts did."""
        with self._lock:
            return self._sample.heads(), self._sample.flows_seen, self._profiles.observed()

    def save_if_due(self) -> None:
        if (started := time.monotonic()) < self._slots_due:
            return
        totals = started >= self._totals_due
        try:
            self.save(totals)
        finally:
            ended = time.monotonic()
            pause = max((ended - self._opened_at) * SAVE_SHARE, (ended - started) / SAVE_SHARE)
            self._slots_due = ended + min(pause, MAX_SLOT_PAUSE_SECONDS)
        if totals:
            self._totals_due = ended + min(pause, MAX_TOTALS_PAUSE_SECONDS)

    def save(self, totals: bool = True) -> None:
        """Writes the slots that have new flows, or far fewer than their files, and the totals."""
        with self._lock:
            if not self._unsaved:
                return
            self._unsaved = not totals
            slots, batches = list(self._sample.slots.values()), self._scored.to_arrays()
        try:
            with self._counting_errors:
                self._save_slots(slots)
                write_arrays(self._folder / SLOT_BATCHES, batches, FORMAT_VERSION)
                if totals:
                    self._save_totals()
        except OSError:
            self._unsaved = True
            raise

    def _save_totals(self) -> None:
        with self._lock:
            drift, observed = self._drift.to_arrays(), self._profiles.observed()
            batches = self._recorded.to_arrays()
        totals = nested("drift", drift) | {"undated_until_ns": np.array([self._undated_until_ns])}
        totals |= batches
        if observed.kinds:
            totals |= nested("profiles", to_arrays(observed))
        write_arrays(self._folder / TOTALS, totals, FORMAT_VERSION)

    def _save_slots(self, slots: list[Slot]) -> None:
        paths = [self._folder / SLOT_FILES.replace("*", str(slot.arrived_ns)) for slot in slots]
        for gone in set(self._folder.glob(SLOT_FILES)).difference(paths):
            gone.unlink()
        for slot, path in zip(slots, paths, strict=True):
            if slot.unsaved or 2 * slot.held < slot.saved_flows:
                with self._lock:
                    saved, slot.unsaved, slot.saved_flows = slot.to_arrays(), False, slot.held
                try:
                    write_arrays(path, saved, FORMAT_VERSION)
                except OSError:
                    slot.unsaved = True
                    raise


def _read(path: Path) -> Arrays | None:
    try:
        return read_arrays(path, FORMAT_VERSION)
    except FileNotFoundError:
        return None
    except DamagedError as error:
        log.warning("%s; learning goes on without it", error)
        return None
