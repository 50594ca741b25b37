"""Incidents that only repeat what other alerts say. They stay searchable, but are not sent."""

from __future__ import annotations

from collections.abc import Iterable

from oddflow.output import Record
from oddflow.service.bus.findings import Origin
from oddflow.service.monitor.alerts.incident import LIKE_SCORES, Incident
from oddflow.service.monitor.alerts.level import DAY_SECONDS
from oddflow.service.monitor.alerts.severity import SEVERE
from oddflow.service.monitor.alerts.subjects import PROBE, PROTOCOL_NUMBERS, Subject
from oddflow.traffic.protocols import ICMP, ICMPV6

# New software looks odd in the same way on every host that runs it. So many of them are told.
MOST_ALIKE = 3
# A router gives up on a silent address within seconds, and a scan's last flows are reported late.
ERRORS_LAG_NS = 30 * 10**9
# Unreachable, too big, time exceeded and bad parameter.
_ERROR_TYPES = {ICMP: (3, 11, 12), ICMPV6: (1, 2, 3, 4)}


class Repeats:
    """The last day's alerts for odd flows on the tap, by their service and what was odd."""

    def __init__(self) -> None:
        self._told: dict[tuple[Subject, str], list[tuple[float, float]]] = {}  # times and scores

    def is_one(self, incident: Incident, now: float) -> bool:
        if incident.rank >= SEVERE or incident.told or not _can_repeat(incident):
            return False
        told, least = self._told.get(_manner(incident), []), incident.score() - LIKE_SCORES
        return sum(now - at < DAY_SECONDS and score >= least for at, score in told) >= MOST_ALIKE

    def note(self, incident: Incident, now: float) -> None:
        if incident.told or not _can_repeat(incident):
            return
        manner = _manner(incident)
        # In order of their latest alerts, so that the stale ones are at the front.
        fresh = [each for each in self._told.pop(manner, []) if now - each[0] < DAY_SECONDS]
        self._told[manner] = [*fresh, (now, incident.score())]
        while now - self._told[oldest := next(iter(self._told))][-1][0] >= DAY_SECONDS:
            del self._told[oldest]


def answers_a_scan(incident: Incident, others: Iterable[Incident]) -> bool:
    """Whether it is the ICMP errors that closed ports and routers send back to a scanner."""
    scanner = incident.subject.dest_ip
    if not scanner or not all(_is_error(example.record) for example in incident.examples):
        return False
    return any(
        other.subject.src_ip == scanner
        and other.kind == PROBE
        and other.bulk
        and other.flows >= incident.flows
        and other.first_ns - ERRORS_LAG_NS <= incident.first_ns
        and incident.last_ns <= other.last_ns + ERRORS_LAG_NS
        for other in others
    )


def _is_error(flow: Record) -> bool:
    return flow.get("icmp_type") in _ERROR_TYPES.get(PROTOCOL_NUMBERS[flow["proto"]], ())


def _can_repeat(incident: Incident) -> bool:
    """Each host that scans, guesses, tunnels or beacons is news, and so is each file."""
    return incident.origin is Origin.TAP and not incident.reports and not incident.busy


def _manner(incident: Incident) -> tuple[Subject, str]:
    return incident.subject._replace(src_ip=None), incident.kind
