"""Takes findings, keeps incidents, and sends those that are worth an alert. Any thread may call."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from oddflow.models.hosts.finding import HostFinding
from oddflow.output import Record
from oddflow.service.bus import UnavailableError
from oddflow.service.bus.findings import Findings
from oddflow.service.metrics import Metrics
from oddflow.service.monitor.alerts.feedback import Feedback, feedback_of
from oddflow.service.monitor.alerts.incident import Incident
from oddflow.service.monitor.alerts.meters import Meters
from oddflow.service.monitor.alerts.office import Office
from oddflow.service.monitor.alerts.options import AlertOptions
from oddflow.service.monitor.alerts.rules import Rule
from oddflow.service.monitor.alerts.search import Search
from oddflow.service.monitor.alerts.wording import describe
from oddflow.service.runtime import repeating
from oddflow.traffic.heads import Heads

TICK_SECONDS = 0.25


class AlertDesk:
    def __init__(
        self,
        state: Path,
        metrics: Metrics,
        options: AlertOptions,
        send: Callable[[Record], None],
        clock: Callable[[], float] = time.time,
    ) -> None:
        """Touches no file: the state folder is this process's only inside `running`."""
        self._state = state
        self._options = options
        self._send = send
        self._clock = clock
        self._meters = Meters(metrics)
        self._lock = threading.Lock()
        self._office: Office | None = None
        self._meters.open.set_function(self._gauge(lambda office: office.open_count))
        self._meters.level.set_function(self._gauge(lambda office: office.level.value(clock())))

    @contextmanager
    def running(self) -> Iterator[None]:
        """On the way out, every incident that is being held is judged."""
        office = Office(self._state, self._options, self._meters, self._send, self._clock())
        self._office = office
        try:
            with repeating("judging incidents", self.tick, TICK_SECONDS):
                yield
        finally:
            with self._lock:
                self._office = None
                office.close(self._clock())

    def observe(self, findings: Findings, of_hosts: Sequence[HostFinding]) -> None:
        """The batch is acknowledged when this returns. A full disk is no error here."""
        with self._inside() as office:
            office.observe(findings, of_hosts, self._clock())

    def tick(self) -> None:
        with self._inside() as office:
            office.tick(self._clock())

    def search(self, search: Search) -> Record:
        with self._inside() as office:
            incidents, total = office.history.search(search, self._clock())
            alerts = [_reply(office, incident) for incident in incidents]
            return {"alerts": alerts, "total": total, "level": office.level.value(self._clock())}

    def incident(self, incident_id: int) -> Record | None:
        with self._inside() as office:
            incident = office.find(incident_id)
            return _reply(office, incident) if incident else None

    def packets(self, incident_id: int) -> Heads:
        """Of those examples that still have theirs."""
        with self._inside() as office:
            incident = office.find(incident_id)
            return Heads.concat(office.history.packets(incident) if incident else [])

    def example(self, incident_id: int, flow_id: int, window: int) -> Heads | None:
        heads = self.packets(incident_id)
        for row, flow in enumerate(heads.flows[["flow_id", "window"]].tolist()):
            if flow == (flow_id, window):
                return heads.slice(row, row + 1)
        return None

    def set_verdict(self, incident_id: int, verdict: str | None) -> Record | None:
        with self._inside() as office:
            if not (incident := office.find(incident_id)):
                return None
            office.set_verdict(incident, verdict, self._clock())
            return _reply(office, incident)

    def feedback(self) -> Feedback:
        with self._inside() as office:
            history = office.history
            return feedback_of(history.normal_packets(), history.confirmed_on_the_tap())

    def suppressions(self) -> Record:
        with self._inside() as office:
            office.suppressions.refresh(self._clock())
            return office.suppressions.listing()

    def suppress(self, fields: Mapping[str, object]) -> Record:
        """Raises SettingsError if the fields make no rule."""
        with self._inside() as office:
            now = self._clock()
            return office.suppressions.add(Rule.of(fields, now), now)

    def unsuppress(self, rule_id: str) -> bool:
        """Raises SettingsError for a rule from the file."""
        with self._inside() as office:
            return office.suppressions.delete(rule_id, self._clock())

    @contextmanager
    def _inside(self) -> Iterator[Office]:
        with self._lock:
            if self._office is None:
                raise UnavailableError("this gateway does not keep the alerts")
            yield self._office

    def _gauge(self, read: Callable[[Office], float]) -> Callable[[], float]:
        def value() -> float:
            with suppress(UnavailableError), self._inside() as office:
                return read(office)
            return 0.0

        return value


def _reply(office: Office, incident: Incident) -> Record:
    kept = office.history.with_packets(incident)
    examples = [
        example.record | {"has_packets": example.id in kept, "provisional": example.provisional}
        for example in incident.examples
    ]
    return describe(incident) | {"examples": examples}
