"""The open incidents of one origin: which one new flows join, and when several become one."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import takewhile

from oddflow.service.bus.findings import Origin
from oddflow.service.monitor.alerts.incident import Incident
from oddflow.service.monitor.alerts.parts import Part
from oddflow.service.monitor.alerts.subjects import (
    BURST_NS,
    DENSE_FLOWS,
    PROBE,
    SHAPES,
    Shape,
    Subject,
    wider_keys,
)

Key = tuple[Subject, str]

# A burst goes on while it has as many flows in this long as it took to begin.
BURST_PAUSE_NS = 2 * BURST_NS
# A host detector reports only now and then, so its word holds for longer.
FINDING_PAUSE_NS = 120 * 10**9
_ANY_KIND = ""  # a narrow incident takes every kind of flow


class OpenIncidents:
    def __init__(
        self,
        origin: Origin,
        new_id: Callable[[], int],
        merged: Callable[[Incident, Incident], None],
    ) -> None:
        """`merged` is told of each incident that is gone, and of the one that took it in."""
        self.by_id: dict[int, Incident] = {}
        self.opened = 0
        self._origin = origin
        self._new_id = new_id
        self._merged = merged
        self._by_subject: dict[Subject, dict[str, Incident]] = {}  # then by kind
        self._members: dict[Key, dict[Incident, None]] = {}  # of wider incidents to be, in order

    def add(self, incident: Incident) -> None:
        subject, kind = _key(incident.subject, incident.kind)
        if former := self._find(subject, kind):
            former.closed = True
            self.remove(former)
        self.by_id[incident.id] = incident
        self._by_subject.setdefault(subject, {})[kind] = incident
        for _, key in wider_keys(subject, incident.kind):
            self._members.setdefault(key, {})[incident] = None

    def remove(self, incident: Incident) -> None:
        if self.by_id.pop(incident.id, None) is None:
            return
        subject, kind = _key(incident.subject, incident.kind)
        del self._by_subject[subject][kind]
        if not self._by_subject[subject]:
            del self._by_subject[subject]
        for _, key in wider_keys(subject, incident.kind):
            del self._members[key][incident]
            if not self._members[key]:
                del self._members[key]

    def for_flows(self, part: Part) -> Incident:
        """The incident that these odd flows belong to, which may be a new and empty one."""
        subject, kind, first_ns, last_ns = part.subject, part.kind, part.first_ns, part.last_ns
        flows, score = len(part.rows), part.examples[0].record["score"]

        def is_open(incident: Incident) -> bool:
            return incident.is_near(first_ns, last_ns) and not incident.is_outgrown_by(score, flows)

        own = self._find(*_key(subject, kind))
        if own and is_open(own):
            if subject.wide:
                own.burst_ns = max(own.burst_ns, last_ns)
            elif own.kind == PROBE and kind != PROBE:
                self._change(own, subject, kind)
            return own
        for shape, key in wider_keys(subject, kind):
            wider = self._find(*key)
            if wider and is_open(wider) and shape.takes(subject.wide, flows):
                if not shape.burst:
                    return wider
                if first_ns <= wider.burst_ns + BURST_PAUSE_NS:
                    wider.since_burst += flows
                    if wider.since_burst >= shape.members:
                        wider.burst_ns, wider.since_burst = max(wider.burst_ns, last_ns), 0
                    return wider
        return self._open(subject, kind, first_ns, last_ns)

    def for_finding(
        self,
        detector: str,
        subject: Subject,
        kind: str,
        examples: Sequence[Subject],
        first_ns: int,
        last_ns: int,
    ) -> Incident:
        """A finding about a busy host can be vague, so its examples decide where it belongs."""
        votes = Counter(incident for example in examples for incident in self._covering(example))
        votes.update(dict.fromkeys(self._covering(subject), len(examples)))

        def fits(incident: Incident) -> bool:
            other = incident.subject
            excused = incident.bulk or detector in incident.host_scores()
            if incident.verdict == "normal" and not excused:
                return False
            if other == subject or detector == "beacon":
                return other == subject
            if not incident.bulk or 2 * votes[incident] < len(examples):
                return False
            if not other.wide:
                return True
            if other.src_ip is None and (
                other.dest_ip is None or first_ns > incident.burst_ns + BURST_PAUSE_NS
            ):
                return False
            # A flood at one port is not part of a scan that once tried that port.
            of_its_own = not subject.wide and other.dest_port is None
            return not of_its_own and (incident.kind == PROBE) == (kind == PROBE)

        fitting = [each for each in votes if each.is_near(first_ns, last_ns) and fits(each)]
        incident = max(
            fitting, key=lambda each: (each.subject == subject, each.flows), default=None
        )
        incident = incident or self._open(subject, kind, first_ns, last_ns)
        if _is_explained_by(incident, subject) and not self._find(*_key(subject, kind)):
            self._change(incident, subject, kind)
        incident.burst_ns = max(incident.burst_ns, last_ns + FINDING_PAUSE_NS)
        return incident

    def gather(self, incident: Incident, first_ns: int, last_ns: int) -> Incident:
        """After `incident` has grown in that time, join it with those that are one with it."""
        if incident.is_beacon:
            return incident
        own = incident.subject, incident.kind
        for shape in SHAPES if incident.subject.wide and incident.verdict != "normal" else ():
            if shape.key(*own) == own:
                members = self._near_members(shape, own, first_ns, last_ns)
                self._merge(incident, [each for each in members if _is_taken(shape, each)])
        for shape, key in wider_keys(*own):
            # Most incidents have no kin, and this is the quick way to see that.
            if len(self._members[key]) == 1:
                continue
            members = _enough(shape, self._near_members(shape, key, first_ns, last_ns))
            if incident in members:
                wider = self._unite(key, members, first_ns, last_ns)
                return self.gather(wider, first_ns, last_ns) if _is_free(incident) else incident
        return incident

    def _unite(self, key: Key, members: list[Incident], first_ns: int, last_ns: int) -> Incident:
        wider = self._find(*key)
        if not wider or not wider.is_near(first_ns, last_ns) or wider.verdict == "normal":
            # One that was sent keeps its ID, so that the alert still leads to it.
            wider = min(members, key=lambda each: (each.told is None, each.id))
            self._change(wider, *key)
        wider.burst_ns = max(wider.burst_ns, last_ns)
        self._merge(wider, members)
        return wider

    def _merge(self, wider: Incident, members: Sequence[Incident]) -> None:
        for member in members:
            if member is not wider and _is_free(member):
                self.remove(member)
                wider.absorb(member)
                self._merged(member, wider)
        self._merged(wider, wider)

    def _near_members(self, shape: Shape, key: Key, first_ns: int, last_ns: int) -> list[Incident]:
        def near(member: Incident) -> bool:
            if shape.burst:
                return first_ns - BURST_NS <= member.first_ns <= last_ns + BURST_NS
            return member.is_near(first_ns, last_ns)

        newest = takewhile(near, reversed(self._members.get(key, {})))
        return [member for member in newest if not member.is_beacon and not member.verdict]

    def _covering(self, subject: Subject) -> Iterator[Incident]:
        for wider in {subject, *(shape.widen(subject) for shape in SHAPES)}:
            yield from self._by_subject.get(wider, {}).values()

    def _find(self, subject: Subject, kind: str) -> Incident | None:
        return self._by_subject.get(subject, {}).get(kind)

    def _open(self, subject: Subject, kind: str, first_ns: int, last_ns: int) -> Incident:
        incident = Incident(self._new_id(), self._origin, subject, kind, first_ns, last_ns)
        incident.burst_ns = last_ns
        self.add(incident)
        self.opened += 1
        return incident

    def _change(self, incident: Incident, subject: Subject, kind: str) -> None:
        self.remove(incident)
        incident.subject, incident.kind = subject, kind
        self.add(incident)


def _key(subject: Subject, kind: str) -> Key:
    return subject, kind if subject.wide else _ANY_KIND


def _is_free(incident: Incident) -> bool:
    """Whether it may vanish into another. One that an alert names must stay."""
    return incident.told is None


def _is_explained_by(incident: Incident, narrower: Subject) -> bool:
    """Whether all that is known is a host's high rate, and this is what its flows were."""
    detectors = {report.detector for report in incident.reports.values()}
    shown = (Subject.of(example.record) for example in incident.examples)
    vague = detectors == {"rate"} and not incident.odd_flows and incident.subject.covers(narrower)
    return vague and all(map(narrower.covers, shown))


def _is_heavy(incident: Incident) -> bool:
    return incident.subject.wide or incident.flows >= DENSE_FLOWS


def _is_taken(shape: Shape, incident: Incident) -> bool:
    return shape.takes(incident.subject.wide, incident.flows)


def _enough(shape: Shape, members: list[Incident]) -> list[Incident]:
    """Those that become one incident of this shape, if they are enough."""
    if shape.heavy_members and sum(map(_is_heavy, members)) >= shape.heavy_members:
        return members
    taken = [member for member in members if _is_taken(shape, member)]
    # The first probe of a slow scan may have alerted. The second must not.
    sent = any(member.told and not _is_heavy(member) for member in taken)
    slow_scan = sent and shape.kind == PROBE and shape.members == shape.heavy_members
    return taken if len(taken) + slow_scan >= shape.members else []
