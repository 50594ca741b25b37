"""The monitor: the one place where all scores and flow records meet.

It runs in the gateway that holds the deployment's state folder. Other gateways stand by.
"""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from cachetools import FIFOCache

from oddflow.addresses import HomeNet
from oddflow.models.folder import Contents
from oddflow.service.bus import MAX_ATTEMPTS, Bus, Delivery, Queue, UnavailableError, dead_letter
from oddflow.service.bus.archive import Archives
from oddflow.service.bus.control import Claim, ThresholdRequest, ask_monitor
from oddflow.service.bus.messages import MessageError, Origin, RecordBatch, ScoredBatch, decode
from oddflow.service.metrics import Metrics
from oddflow.service.monitor.claim import FolderClaim
from oddflow.service.monitor.control import ControlWriter
from oddflow.service.monitor.flow_log.log import FlowLog
from oddflow.service.monitor.flow_log.options import FlowLogOptions
from oddflow.service.monitor.incidents import IncidentManager
from oddflow.service.monitor.learning.learner import Learner
from oddflow.service.monitor.learning.options import LearningOptions
from oddflow.service.monitor.options import AlertOptions
from oddflow.service.monitor.outputs.options import OutputOptions
from oddflow.service.monitor.recent import RecentFlows
from oddflow.service.runtime import ErrorLog, log, repeating

WAIT_SECONDS = 0.25
MAX_BATCHES_TAKEN = 16
# A batch can come twice when its producer could not tell whether the first sending worked.
MAX_REMEMBERED_BATCHES = 65_536
TAKEOVER_SECONDS = 30.0


@dataclass(frozen=True)
class MonitorOptions:
    alerting: AlertOptions = field(default_factory=AlertOptions)
    outputs: OutputOptions = field(default_factory=OutputOptions)
    learning: LearningOptions = field(default_factory=LearningOptions)
    device: str = "auto"  # for training
    on_tap: Callable[[], object] = lambda: None  # called before each batch of a tap is kept
    flow_log: FlowLogOptions = field(default_factory=FlowLogOptions)


class Monitor:
    def __init__(
        self, bus: Bus, redis: str | None, state: Path, metrics: Metrics, options: MonitorOptions
    ) -> None:
        """`redis` is the URL of the bus, or None for one in memory."""
        self._bus = bus
        self._state = state
        self._metrics = metrics
        self._on_tap = options.on_tap
        self._claim = FolderClaim(bus, state, metrics, redis)
        self.archives = Archives(bus)
        self.control = ControlWriter(bus, state, metrics, self.archives)
        self.incidents = IncidentManager(
            state, metrics, options.alerting, options.outputs, self.current_model
        )
        home, feedback = HomeNet(options.alerting.home_net), self.incidents.feedback
        self.learner = Learner(
            state, metrics, options.learning, home, options.device, self.control, feedback
        )
        self.recent = RecentFlows()
        self.flow_log = FlowLog(state, metrics, options.flow_log)
        self._parts = ExitStack()
        self._active = threading.Event()
        self._standing_by = ""  # why, as it was last logged
        self._errors = ErrorLog("the monitor")
        self._unacked: dict[str, tuple[Delivery, float]] = {}  # by entry, with when each was added
        self._take_at = self._renew_at = 0.0
        self._seen: FIFOCache[tuple[type, str], None] = FIFOCache(MAX_REMEMBERED_BATCHES)
        gauge = metrics.gauge("monitor", "1 in the gateway that keeps the alerts and learns.")
        gauge.set_function(self._active.is_set)
        if claim := self._claim.held:
            self.control.open(claim)

    @contextmanager
    def running(self) -> Iterator[None]:
        try:
            self._follow_claim()  # so that a fault in the state folder stops the start
            with (
                repeating("checking the monitor's claim", self._claim.refresh, self._bus.lease / 6),
                repeating("the monitor", self._step, 0),
            ):
                yield
        finally:
            self._stop()
            self._claim.release()

    def require(self) -> None:
        """For routes that only the monitor can answer."""
        if not self._active.is_set():
            raise UnavailableError(self._claim.why_not)

    def current_model(self) -> tuple[str, Contents] | None:
        """Its ID and contents, or None while the starter weights rank."""
        current = self.control.registry.current
        return (current.card.id, current.contents) if current else None

    def set_thresholds(self, request: ThresholdRequest) -> None:
        if self._active.is_set():
            self.control.set_thresholds(request)
        else:
            ask_monitor(self._bus, request)

    def take_over(self) -> None:
        self._claim.take_over()
        if self._claim.held:
            self._active.wait(TAKEOVER_SECONDS)
        self.require()

    def _follow_claim(self) -> None:
        if claim := self._claim.held:
            if not self._active.is_set():
                self._start(claim)
            return
        self._stop()
        if (why := self._claim.why_not) != self._standing_by:
            self._standing_by = why
            log.warning("this gateway stands by: %s", why)

    def _start(self, claim: Claim) -> None:
        with ExitStack() as parts:
            parts.enter_context(self.control.running(claim))
            parts.enter_context(self.flow_log.running())
            parts.enter_context(self.incidents.running())
            parts.enter_context(self.learner.running())
            self._parts = parts.pop_all()
        with suppress(UnavailableError):
            # What the last monitor had taken comes first, once its leases have lapsed.
            if self._bus.depths()[Queue.MONITOR]:
                self._take_at = time.monotonic() + self._bus.lease
        self._standing_by = ""
        self._active.set()
        log.info("alerts and learning are kept in %s", self._state)

    def _stop(self) -> None:
        self._active.clear()
        added, self._unacked = self._unacked, {}
        self._parts.close()  # each stores what it has
        with suppress(UnavailableError):
            for delivery, _ in added.values():
                self._bus.ack(delivery)

    def _step(self) -> None:
        self._follow_claim()
        if not self._active.is_set():
            time.sleep(WAIT_SECONDS)
            return
        for delivery in self._take():
            # At its last try a batch is alone, so that one which kills gateways takes no other.
            if alone := delivery.attempt == MAX_ATTEMPTS:
                self._commit(math.inf)
            try:
                self._add(delivery)
            except Exception as error:
                self._errors.report(error)
                self._bus.release(delivery)
            if alone:
                self._commit(math.inf)
        self._commit(self.flow_log.flushed_at)

    def _take(self) -> list[Delivery]:
        if self._unacked and time.monotonic() > self._renew_at:
            self._bus.renew([delivery for delivery, _ in self._unacked.values()])
            self._renew_at = time.monotonic() + self._bus.lease / 6
        if lapsed := self._bus.reclaim([Queue.MONITOR]):
            return [lapsed]
        if time.monotonic() < self._take_at:
            time.sleep(WAIT_SECONDS)
            return []
        return self._bus.take([Queue.MONITOR], MAX_BATCHES_TAKEN, WAIT_SECONDS)

    def _commit(self, added_before: float) -> None:
        """An ack tells the producer that its batch is stored, and moves a followed folder on.

        Only on a full disk is a batch acked while its incidents wait in memory, so alerts go on.
        """
        if due := [delivery for delivery, at in self._unacked.values() if at < added_before]:
            self.incidents.commit()
            self.learner.publish_quota()
        for delivery in due:
            self._bus.ack(delivery)
            del self._unacked[delivery.entry]

    def _add(self, delivery: Delivery) -> None:
        if delivery.entry in self._unacked:  # its lease lapsed during an outage
            return
        if delivery.attempt > MAX_ATTEMPTS:
            self._give_up(delivery, "failing", f"it failed {MAX_ATTEMPTS} times")
            return
        try:
            batch = decode(delivery.message.body, ScoredBatch, RecordBatch)
        except MessageError as error:
            self._give_up(delivery, "unreadable", str(error))
            return
        assert isinstance(batch, ScoredBatch | RecordBatch)
        if batch.origin is Origin.TAP:
            self._on_tap()
        if (key := (type(batch), batch.batch_id)) not in self._seen:
            if isinstance(batch, ScoredBatch):
                self._add_scores(batch)
            else:
                self._add_records(batch)
            self._seen[key] = None
        if isinstance(batch, RecordBatch) and batch.records.is_empty():
            self._bus.ack(delivery)  # it only told the time, and a quiet tap's queue stays empty
        else:
            self._unacked[delivery.entry] = delivery, time.monotonic()

    def _add_scores(self, batch: ScoredBatch) -> None:
        self.flow_log.add_scores(batch)
        self.incidents.add_scores(batch)
        self.learner.add_scores(batch)
        if batch.origin is not Origin.UPLOAD:
            self.recent.add(batch)

    def _add_records(self, batch: RecordBatch) -> None:
        self.flow_log.add_records(batch)
        self.incidents.add_records(batch)
        self.learner.add_records(batch)

    def _give_up(self, delivery: Delivery, reason: str, why: str) -> None:
        if dead_letter(self._bus, delivery, why):
            self._metrics.set_aside.labels(reason).inc()
            log.error("a batch was set aside: %s", why)
