"""Decides which incidents are sent, and when one is sent again."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from oddflow.output import Record
from oddflow.service.bus.findings import Origin
from oddflow.service.monitor.alerts.echoes import Repeats, answers_a_scan
from oddflow.service.monitor.alerts.eve import eve_alert
from oddflow.service.monitor.alerts.history import History
from oddflow.service.monitor.alerts.incident import Incident, Told
from oddflow.service.monitor.alerts.level import DAY_SECONDS, Level
from oddflow.service.monitor.alerts.meters import Meters
from oddflow.service.monitor.alerts.severity import SEVERE, rank_of, severity_of
from oddflow.service.monitor.alerts.subjects import Subject
from oddflow.service.monitor.alerts.suppressions import Suppressions

# An incident is judged when it has been quiet for the first time, or has waited for the second.
QUIET_SECONDS, HOLD_SECONDS = 3.0, 10.0
# For this long after its alert, a scan or flood is still arriving, and its growth is no news. The
# time must pass in its packets too, so final results that come minutes late are no news either.
SETTLING_SECONDS = 60.0
ESCALATION = 3.0  # in rank, and to a higher severity
# An incident that was held back competes again when it has grown, or has gone on for so long.
GROWTH, RETRY_SECONDS = 0.25, 3600.0


def is_due(incident: Incident, now: float) -> bool:
    waited, quiet = now - (incident.waiting_since or 0.0), now - incident.changed_at
    return not (0 <= waited < HOLD_SECONDS and quiet < QUIET_SECONDS)


class Judge:
    def __init__(
        self,
        alerts_a_day: float,
        history: History,
        suppressions: Suppressions,
        meters: Meters,
        send: Callable[[Record], None],
    ) -> None:
        self.levels = {origin: Level(alerts_a_day, origin is not Origin.TAP) for origin in Origin}
        self._history = history
        self._suppressions = suppressions
        self._meters = meters
        self._send = send
        self._repeats = Repeats()

    def judge(
        self,
        due: Sequence[Incident],
        open_in: Callable[[Origin], Iterable[Incident]],
        now: float,
    ) -> list[Incident]:
        """Returns those that a new rule has suppressed before they were ever judged."""
        suppressed, competing = [], []
        for incident in due:
            incident.waiting_since = None
            if self._is_suppressed(incident):
                suppressed += [] if incident.judged or incident.verdict else [incident]
            elif self._competes(incident, now) and not (
                self._repeats.is_one(incident, now)
                or answers_a_scan(incident, open_in(incident.origin))
            ):
                competing.append(incident)
        competing.sort(key=lambda incident: -incident.rank)
        for origin, level in self.levels.items():
            own = [incident for incident in competing if incident.origin is origin]
            self._compete(level, own, now)
        return suppressed

    def _compete(self, level: Level, highest_first: Sequence[Incident], now: float) -> None:
        for incident in highest_first:
            if incident.entered:
                level.withdraw(*incident.entered)
            incident.entered = now, incident.rank
        level.enter(now, [incident.rank for incident in highest_first])
        for incident in highest_first:
            if self._repeats.is_one(incident, now):  # of those that were sent just now
                level.withdraw(now, incident.rank)
            elif level.admits(now, incident.rank):
                self._tell(incident, now)
            else:
                break

    def _is_suppressed(self, incident: Incident) -> bool:
        examples = [Subject.of(example.record) for example in incident.examples]
        silenced = self._suppressions.silencing(incident.subject, examples)
        incident.muted = []
        detectors, flows = incident.detectors(), incident.odd_flows + len(incident.reports)
        incident.muted = sorted(silenced)
        if incident.detectors() or not detectors:
            return False
        incident.muted = []  # the history shows it as it was
        if not incident.judged:
            self._suppressions.count(silenced[detectors[0]], detectors[0], flows)
        return True

    def _competes(self, incident: Incident, now: float) -> bool:
        if not (detectors := incident.detectors()):
            return False
        # A file that is read again is no sign of a habit.
        on_tap = incident.origin is Origin.TAP
        verdicts = self._history.look_alikes(incident, now) if on_tap else []
        incident.look_alikes = 0 if "confirmed" in verdicts else len(verdicts)
        incident.rank = rank = rank_of(incident)
        if not incident.judged:
            incident.judged = True
            self._meters.incidents.labels(detectors[0], severity_of(rank)).inc()
        if incident.verdict == "normal" or ("normal" in verdicts and incident.look_alikes):
            return False
        if told := incident.told:
            since = min(now - told.at, (incident.last_ns - told.last_ns) / 1e9)
            if told.bulk and since < SETTLING_SECONDS:
                told.rank = max(told.rank, rank)
            if not _escalates(incident, told) and now - told.at < DAY_SECONDS:
                return False
        if not incident.entered or rank >= SEVERE:
            return True
        at, before = incident.entered
        return rank >= before + GROWTH or now - at >= RETRY_SECONDS

    def _tell(self, incident: Incident, now: float) -> None:
        told, rank = incident.told, incident.rank
        occasion = "new" if not told else "escalation" if _escalates(incident, told) else "reminder"
        self._send(eve_alert(incident, occasion))
        self._repeats.note(incident, now)
        incident.told = Told(now, incident.last_ns, rank, incident.bulk, incident.is_beacon)
        self._meters.alerts.labels(incident.detectors()[0], severity_of(rank)).inc()


def _escalates(incident: Incident, told: Told) -> bool:
    """That odd flows have turned out to be a beacon is news, whatever their rank."""
    rank = incident.rank
    worse = rank >= told.rank + ESCALATION and severity_of(rank) < severity_of(told.rank)
    return worse or ("beacon" in incident.host_scores() and not told.beacon)
