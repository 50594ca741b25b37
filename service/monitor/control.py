"""Writes the control record, from what the state folder holds."""

from __future__ import annotations

import errno
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from oddflow.models.results import DEFAULT_FALSE_ALARM_RATE, Thresholds
from oddflow.service.bus import Bus, UnavailableError
from oddflow.service.bus.archive import Archives
from oddflow.service.bus.control import (
    SETTING,
    Claim,
    Control,
    ControlReader,
    Quota,
    Selection,
    ThresholdRequest,
    ThresholdSettings,
    waiting_requests,
)
from oddflow.service.bus.members import Workers, WorkerStatus, ready_workers
from oddflow.service.metrics import Metrics
from oddflow.service.monitor.registry import Registry
from oddflow.service.runtime import repeating
from oddflow.service.state import DamagedError, JsonStore
from oddflow.settings import SettingsError

STEP_SECONDS = 0.25


class ControlWriter:
    """Any thread may call it."""

    def __init__(self, bus: Bus, state: Path, metrics: Metrics, archives: Archives) -> None:
        self.registry = Registry(state / "models", archives, metrics)
        self.workers: list[WorkerStatus] = []  # as last seen
        self._bus = bus
        self._archives = archives
        self._reader = ControlReader(bus)
        self._store = JsonStore(state / "thresholds.json", ThresholdSettings, metrics, "thresholds")
        self.lock = threading.RLock()
        self._claim: Claim | None = None  # None while this gateway is not the monitor
        self._thresholds = self._saved = ThresholdSettings()
        self._sampled_share = 1.0
        self._quota: Quota | None = Quota()
        self._answers: dict[str, int] = {}

    @property
    def model(self) -> str | None:
        """The ID of the model in use, if that is known."""
        if current := self.registry.manifest.current:
            return current.id
        return workers[-1].model if (workers := self.workers) else None

    @property
    def thresholds(self) -> Thresholds:
        rate = workers[-1].false_alarm_rate if (workers := self.workers) else None
        return self._thresholds.apply(self.model or "", rate or DEFAULT_FALSE_ALARM_RATE)

    def open(self, claim: Claim) -> None:
        """Read the state folder and publish it, so that a worker starts with the right model."""
        with self.lock:
            try:
                self._thresholds = self._saved = self._store.load() or ThresholdSettings()
            except DamagedError as error:
                raise SettingsError(f"{error}; delete it, and set the thresholds again") from None
            self.registry.load()
            self._claim = claim
            with suppress(UnavailableError):
                shared = self._reader.read()
                if shared.claim and shared.claim.takeovers < claim.takeovers:
                    self._adopt(shared)
                self._publish()

    @contextmanager
    def running(self, claim: Claim) -> Iterator[None]:
        if claim != self._claim:
            self.open(claim)
        try:
            with suppress(UnavailableError, OSError):
                self._step()
            with repeating("writing the control record", self._step, STEP_SECONDS):
                yield
        finally:
            with self.lock, suppress(OSError):
                self._claim = None
                self._save()

    @contextmanager
    def changing(self) -> Iterator[Registry]:
        """What the block does to the registry is published when it ends."""
        with self.lock:
            with suppress(UnavailableError):
                self._follow_workers()  # a change of --model that came first must count first
            yield self.registry
            with suppress(UnavailableError):  # then the next step does it
                self._publish()

    def set_thresholds(self, request: ThresholdRequest) -> None:
        with self.lock:
            self._follow_workers()
            self._apply(request)
            self._publish()

    def ask_for(self, sampled_share: float, quota: Quota | None) -> None:
        """What the baseline wants. A new quota is on the bus when this returns."""
        with self.lock:
            changed = quota != self._quota
            self._sampled_share, self._quota = sampled_share, quota
            if changed:
                with suppress(UnavailableError):
                    self._publish()

    def _step(self) -> None:
        with self.lock:
            try:
                self._follow_workers()
                requests = waiting_requests(self._bus) if self.workers else ()
                self._answers = {request.id: self._answer(request) for request in requests}
                self._publish()
            finally:
                self._save()

    def _follow_workers(self) -> None:
        self.workers = ready_workers(self._bus)
        self.registry.follow(self.workers)

    def _answer(self, request: ThresholdRequest) -> int:
        if request.id in self._answers:
            return self._answers[request.id]
        try:
            self._apply(request)
        except OSError as error:
            return error.errno or errno.EIO
        return 0

    def _apply(self, request: ThresholdRequest) -> None:
        """Stored before it counts, so a full disk refuses it."""
        wanted = ThresholdSettings()
        if not request.reset:
            wanted = ThresholdSettings(
                false_alarm_rate=request.false_alarm_rate or self._thresholds.false_alarm_rate,
                raw=request.raw,
                model=self.model or Workers.on(self._bus).newest.model,
            )
        self._store.save(wanted)
        self._thresholds = self._saved = wanted

    def _adopt(self, shared: Control) -> None:
        self.registry.adopt(shared.models)
        if shared.thresholds != ThresholdSettings():
            self._thresholds = shared.thresholds

    def _publish(self) -> None:
        manifest, thresholds = self.registry.manifest, self._thresholds
        if thresholds.raw and manifest.current and manifest.current.id != thresholds.model:
            self._thresholds = ThresholdSettings(false_alarm_rate=thresholds.false_alarm_rate)
        shared = self._reader.published()
        if not self._claim or (shared and shared.claim and shared.claim.rank > self._claim.rank):
            return  # another gateway is the monitor now
        self._archives.keep(self.registry.archives[model] for model in manifest.ids)
        record = Control(
            claim=self._claim,
            models=Selection(
                current=manifest.current, previous=manifest.previous, given=manifest.given
            ),
            thresholds=self._thresholds,
            sampled_share=self._sampled_share,
            quota=self._quota,
            answers=self._answers,
        )
        if record != shared:
            self._bus.set_setting(SETTING, record.model_dump_json().encode())

    def _save(self) -> None:
        self.registry.save()
        if self._thresholds != self._saved:
            self._store.save(self._thresholds)
            self._saved = self._thresholds
