"""Everything that the desk holds while it runs. It has no clock, lock or thread of its own."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from oddflow.addresses import HomeNet
from oddflow.models.hosts.finding import HostFinding
from oddflow.output import Record
from oddflow.service.bus.findings import Findings, Origin
from oddflow.service.monitor.alerts.history import History
from oddflow.service.monitor.alerts.incident import Incident
from oddflow.service.monitor.alerts.intake import Intake
from oddflow.service.monitor.alerts.judge import Judge, is_due
from oddflow.service.monitor.alerts.meters import Meters
from oddflow.service.monitor.alerts.options import AlertOptions
from oddflow.service.monitor.alerts.parts import Batch
from oddflow.service.monitor.alerts.severity import rank_of
from oddflow.service.monitor.alerts.sightings import Sighting
from oddflow.service.monitor.alerts.suppressions import Suppressions

TIDY_SECONDS = 60.0
TIDY_AFTER_SAVES = 5000
# After a write has failed, the next try waits this long, since each one repeats the backlog.
RETRY_SECONDS = 5.0
_LEVEL_NOTE = "level"


class Office:
    def __init__(
        self,
        state: Path,
        options: AlertOptions,
        meters: Meters,
        send: Callable[[Record], None],
        now: float,
    ) -> None:
        self.suppressions = Suppressions(state, options.suppressions, meters, now)
        self.history = History(state, meters.write_errors.labels("history").inc)
        self._judge = Judge(options.alerts_a_day, self.history, self.suppressions, meters, send)
        self.level = self._judge.levels[Origin.TAP]
        self.level.restore(self.history.note(_LEVEL_NOTE) or [])
        self._home = HomeNet(options.home_net)
        self._last_id = self.history.last_id()
        self._intakes = {origin: Intake(origin, self._new_id) for origin in Origin}
        self._waiting: dict[Incident, None] = {}  # to be judged
        self._tidied_at = self._failed_at = -float("inf")
        for incident in self.history.still_open(now):
            self._intakes[incident.origin].resume(incident)
            if incident.waiting_since is not None:
                self._waiting[incident] = None

    @property
    def open_count(self) -> int:
        return sum(len(intake.open.by_id) for intake in self._intakes.values())

    def observe(self, findings: Findings, of_hosts: Sequence[HostFinding], now: float) -> None:
        if self.history.has_ticket(findings.ticket):
            return
        self._keep_up(now)
        # IDs follow the clock, so that none is used twice even if the history is lost.
        self._last_id = max(self._last_id, int(now * 1000))
        intake = self._intakes[findings.origin]
        results, odd = self.suppressions.sift(findings)
        batch = Batch(findings, results, self._new_id)
        intake.take_flows(batch, odd, now)
        intake.take_sightings(batch, [s for s in map(Sighting.of, of_hosts) if self._is_heard(s)])
        if not intake.changed:
            return
        for incident in intake.gone:
            self._discard(incident)
        for incident in intake.changed:
            self._note_change(incident, findings.model, now)
        intake.changed, intake.gone = {}, []
        for incident in intake.close_surplus():
            self.history.keep(incident)
        self.history.keep_ticket(findings.ticket)
        self._save(now)

    def tick(self, now: float, everything: bool = False) -> None:
        """Judge the incidents that have waited long enough."""
        self._keep_up(now)
        due = [incident for incident in self._waiting if everything or is_due(incident, now)]
        for incident in due:
            del self._waiting[incident]
            self.history.keep(incident)
        for incident in self._judge.judge(due, self._open_in, now):
            self._discard(incident)
        self._save(now)

    def close(self, now: float) -> None:
        try:
            self.tick(now, everything=True)
            self._tidy(now)
            self.history.flush(now)
        finally:
            self.history.database.close()

    def find(self, number: int) -> Incident | None:
        for intake in self._intakes.values():
            if incident := intake.open.by_id.get(number):
                return incident
        waiting = (incident for incident in self._waiting if incident.id == number)
        return next(waiting, None) or self.history.get(number)

    def set_verdict(self, incident: Incident, verdict: str | None, now: float) -> None:
        incident.verdict = verdict
        self.history.keep(incident)
        self._save(now)

    def _open_in(self, origin: Origin) -> Iterable[Incident]:
        return self._intakes[origin].open.by_id.values()

    def _new_id(self) -> int:
        self._last_id += 1
        return self._last_id

    def _is_heard(self, sighting: Sighting) -> bool:
        detector = sighting.finding.detector
        rule = self.suppressions.silencing(sighting.likely, sighting.examples).get(detector)
        if rule:
            self.suppressions.count(rule, detector, 1)
        return not rule

    def _note_change(self, incident: Incident, model: str, now: float) -> None:
        if not (incident.odd_flows or incident.reports or incident.told or incident.verdict):
            self._discard(incident)
            return
        incident.model, incident.changed_at = model, now
        if incident.waiting_since is None:
            incident.waiting_since = now
        self._waiting[incident] = None
        records = [example.record for example in incident.examples]
        directions = Counter(self._home.direction(r["src_ip"], r["dest_ip"]) for r in records)
        [(incident.direction, _)] = directions.most_common(1)
        incident.rank = rank_of(incident)
        self.history.keep(incident)

    def _discard(self, incident: Incident) -> None:
        self._intakes[incident.origin].open.remove(incident)
        self._waiting.pop(incident, None)
        self.history.drop(incident)

    def _keep_up(self, now: float) -> None:
        self.suppressions.refresh(now)
        crowded = self.history.saved_since_pruning >= TIDY_AFTER_SAVES
        if crowded or not 0 <= now - self._tidied_at < TIDY_SECONDS:
            self._tidy(now)

    def _tidy(self, now: float) -> None:
        self._tidied_at = now
        for intake in self._intakes.values():
            intake.close_idle(now)
        self.history.prune(now)
        self.history.keep_note(_LEVEL_NOTE, self.level.saved())
        self.suppressions.save()

    def _save(self, now: float) -> None:
        if self.history.database.replaced:
            self.history.database.replaced = False
            for intake in self._intakes.values():
                for incident in intake.open.by_id.values():
                    self.history.keep(incident)
        elif 0 <= now - self._failed_at < RETRY_SECONDS:
            return
        if not self.history.flush(now):
            self._failed_at = now
