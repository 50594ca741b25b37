"""The one place where all findings meet: host detectors, incidents and learning.

It runs in a gateway. Of several gateways one is the monitor, and the others stand by.
"""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from oddflow.service.bus import ATTEMPTS, Bus, Delivery, Queue, UnavailableError, messages
from oddflow.service.bus.findings import Findings, Origin
from oddflow.service.bus.memory import MemoryBus
from oddflow.service.bus.registry import Catalogue
from oddflow.service.metrics import Metrics
from oddflow.service.monitor.alerts.desk import AlertDesk
from oddflow.service.monitor.alerts.options import AlertOptions
from oddflow.service.monitor.election import Election
from oddflow.service.monitor.hosts import HostWatches
from oddflow.service.monitor.learning.learner import Learner
from oddflow.service.monitor.learning.options import LearningOptions
from oddflow.service.monitor.outputs.delivery import Outputs
from oddflow.service.monitor.outputs.options import OutputOptions
from oddflow.service.monitor.recent import RecentFlows
from oddflow.service.runtime import log, repeating
from oddflow.settings import SettingsError

WAIT_SECONDS = 0.25
BATCHES_AT_ONCE = 16
# The last flows of a scan are reported this soon, though no batch follows them.
FLUSH_SECONDS = 1.0
# A batch can come twice when its producer could not tell whether the first sending worked.
REMEMBERED_BATCHES = 65_536


class Monitor:
    def __init__(
        self,
        bus: Bus,
        state: Path,
        metrics: Metrics,
        alerting: AlertOptions,
        learning: LearningOptions,
        outputs: OutputOptions,
    ) -> None:
        self.catalogue = Catalogue(bus)
        self.outputs = Outputs(state, metrics, outputs)
        self.desk = AlertDesk(state, metrics, alerting, self.outputs.send)
        self.learner = Learner(bus, state, metrics, learning, self.catalogue, self.desk.feedback)
        self.recent = RecentFlows()
        self._bus = bus
        self._state = state
        self._metrics = metrics
        self._election = Election(bus, state)
        if not self._election.has_folder and isinstance(bus, MemoryBus):
            raise SettingsError(f"another oddflow is using {state}: give this one its own --state")
        self._duties: ExitStack | None = None  # None while this gateway stands by
        self._hosts = HostWatches(self.catalogue)
        self._flush_at = 0.0
        self._seen: dict[str, None] = {}  # tickets, oldest first
        leading = metrics.gauge("monitor", "1 in the gateway that keeps the alerts and learns.")
        leading.set_function(lambda: self._duties is not None)

    @contextmanager
    def running(self) -> Iterator[None]:
        try:
            with suppress(UnavailableError):
                self._election.stand()
            self._follow_election()  # so that a fault in the state folder stops the start
            with (
                repeating("the monitor's election", self._election.stand, self._bus.lease / 6),
                repeating("the monitor", self._step, 0),
            ):
                yield
        finally:
            self._election.won = False
            self._follow_election()
            self._election.free_folder()

    def require(self) -> None:
        """For routes that only the monitor can answer."""
        if self._duties is None:
            raise UnavailableError("another gateway keeps the alerts and learns; ask that one")

    def _follow_election(self) -> None:
        if self._election.won and self._duties is None:
            with ExitStack() as duties:
                duties.enter_context(self.outputs.running())
                duties.enter_context(self.desk.running())
                duties.enter_context(self.learner.running())
                duties.callback(self._drain_hosts)
                self._duties = duties.pop_all()
            log.info("alerts and learning are kept in %s", self._state)
        elif not self._election.won and (ending := self._duties):
            self._duties = None
            ending.close()

    def _step(self) -> None:
        self._follow_election()
        if self._duties is None:
            time.sleep(WAIT_SECONDS)
            return
        queues = [Queue.FINDINGS]
        lapsed = self._bus.reclaim(queues)
        taken = [lapsed] if lapsed else self._bus.take(queues, BATCHES_AT_ONCE, WAIT_SECONDS)
        for delivery in taken:
            self._collect(delivery)
        if time.monotonic() >= self._flush_at:
            self._flush_hosts()

    def _flush_hosts(self) -> bool:
        """Reports a bounded number of findings. Returns whether there were any."""
        self._flush_at = time.monotonic() + FLUSH_SECONDS
        flushed = list(self._hosts.flush())
        for findings, of_hosts in flushed:
            self.desk.observe(findings, of_hosts)
        return bool(flushed)

    def _drain_hosts(self) -> None:
        while self._flush_hosts():
            pass

    def _collect(self, delivery: Delivery) -> None:
        ticket = delivery.message.ticket
        if ticket not in self._seen:
            if delivery.attempt > ATTEMPTS:
                self._set_aside(delivery, "failing", f"they failed {ATTEMPTS} times")
                return
            try:
                findings = messages.decode_findings(delivery.message.body)
            except messages.MessageError as error:
                self._set_aside(delivery, "unreadable", str(error))
                return
            self._observe(findings)
            self._seen[ticket] = None
            if len(self._seen) > REMEMBERED_BATCHES:
                del self._seen[next(iter(self._seen))]
        self._bus.finish(delivery)

    def _observe(self, findings: Findings) -> None:
        self.desk.observe(findings, self._hosts.observe(findings))
        if findings.origin is Origin.TAP:
            self.learner.observe(findings)
        if findings.origin is not Origin.UPLOAD:
            self.recent.add(findings)

    def _set_aside(self, delivery: Delivery, reason: str, why: str) -> None:
        log.error("findings were set aside: %s", why)
        if self._bus.finish(delivery, forward=(Queue.SET_ASIDE, delivery.message.body)):
            self._metrics.set_aside.labels(reason).inc()
