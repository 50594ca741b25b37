"""Which incident a detection belongs to.

A detection joins the lead of its host and peer. A new lead joins the incident of other hosts that
are doing the same with that peer, or else its host's incident, or else it opens one.
"""

from __future__ import annotations

from collections.abc import Iterator

from oddflow.behaviour.detection import Detection
from oddflow.behaviour.detector import Role
from oddflow.behaviour.detectors import BY_KIND
from oddflow.behaviour.tables import DAY, HOUR
from oddflow.behaviour.windows import MAX_PAUSE_NS
from oddflow.incidents.incident import Evidence, Incident
from oddflow.incidents.leads import (
    COUNTS,
    NOTABLE,
    Lead,
    detector_of,
    evidence_of,
    is_generic,
    nanoseconds,
    service_of,
)
from oddflow.incidents.story import MAX_HOSTS, MAX_LISTED, Story

IDLE_NS = HOUR  # an incident whose first lead has been quiet so long takes no new ones
MAX_OPEN_LEADS = 50_000  # beyond it, the weakest half close
MAX_LEADS = 128  # of one incident
MIN_COMMON, COMMON_SHARE = 3, 0.1  # so many hosts, and this share of all, make a change common

Event = tuple[str, str]  # a peer and a service


class Aggregator:
    def __init__(self, ids: Iterator[int]) -> None:
        self.noise: dict[str, float] = {}
        self.network_hosts = 0
        self._ids = ids
        self._leads: dict[tuple[str, str], Lead] = {}
        self._stories: dict[Lead, Story] = {}
        self._of_subject: dict[str, Story] = {}
        self._of_event: dict[Event, dict[Lead, None]] = {}

    @property
    def stories(self) -> list[Story]:
        return list(dict.fromkeys(self._stories.values()))

    @property
    def is_crowded(self) -> bool:
        return len(self._stories) > MAX_OPEN_LEADS

    def add(self, detection: Detection) -> list[Story]:
        """Returns the incidents that changed, the detection's own first."""
        evidence, now = evidence_of(detection), detection.row["time_ns"]
        lead = self._lead_for(evidence, now, detection.row["window_ns"])
        before = [lead.count(name) for name in COUNTS]
        lead.add(detection, evidence)
        alike = self._alike(lead, evidence, now)
        rescored = [lead]
        if len(alike) >= max(MIN_COMMON, COMMON_SHARE * self.network_hosts):
            service, count = service_of(evidence), len(alike)
            known = {each: each.prevalence.get(service, (1, 0))[0] for each in (*alike, lead)}
            rescored += [each for each in alike if known[each] < count / 1.1]
            for each in rescored:
                hosts = max(known[each], count)
                each.prevalence[service] = hosts, hosts / max(self.network_hosts, 1)
        for each in rescored:
            each.rescore(self.noise)
        left = self._stories.get(lead)
        story = self._place(lead, alike, now)
        added = (max(lead.count(name) - old, 0) for name, old in zip(COUNTS, before, strict=True))
        if not is_generic(lead.first) or story.leads == [lead]:
            story.add_traffic(detection.row["last_ns"], added)
        _list(story, detection)
        changed = [story, left, *map(self._stories.get, rescored)]
        stories = [each for each in dict.fromkeys(changed) if each]
        for one in stories:
            one.rerank()
        if len(story.leads) > MAX_LEADS:
            self._close(story.leads.pop())
        return stories

    def close_old(self, now: int) -> None:
        """Only frees memory: `add` tells for itself whether a lead is over."""
        leads = sorted(self._stories, key=lambda lead: (lead.sent, lead.score))
        crowded = len(leads) // 2 if self.is_crowded else 0
        for place, lead in enumerate(leads):
            if place < crowded or now > max(lead.ends_ns, lead.active_ns + IDLE_NS) + DAY:
                self._close(lead)

    def restore(self, incident: Incident) -> Story | None:
        """Opens a stored incident again."""
        story = Story(incident.id, verdict=incident.verdict, not_alerted=incident.not_alerted)
        story.sent_rank = incident.severity_score if incident.alerted else None
        story.hosts, story.peers = dict.fromkeys(incident.hosts), dict.fromkeys(incident.peers)
        story.ports = {port for low, high in incident.ports for port in range(low, high + 1)}
        for step in incident.timeline:
            story.add_traffic(nanoseconds(step.time), (getattr(step, name) for name in COUNTS))
        leads: dict[tuple[str, str], Lead] = {}
        for each in (each.model_copy() for each in incident.evidence if each.kind in BY_KIND):
            times = nanoseconds(each.first_seen), nanoseconds(each.last_seen)
            lead = leads.setdefault(_key(each), Lead(*_key(each), *times))
            lead.evidence[each.key], lead.active_ns = each, max(lead.active_ns, times[1])
            lead.sent |= each.sent
            lead.ends_ns = max(lead.ends_ns, times[0] + detector_of(each).window.length_ns)
            self._alike(lead, each, times[1])
        if not leads:
            return None
        story.leads = list(leads.values())
        for example in incident.examples:
            story.leads[0].add_example(example)
        for lead in story.leads:
            lead.rescore(self.noise)
            self._stories[lead] = self._of_subject[lead.subject] = story
        self._leads |= leads
        story.rerank()
        return story

    def _lead_for(self, evidence: Evidence, now: int, window_ns: int) -> Lead:
        """What comes back after a pause, or goes on for another day, is news again."""
        lead = self._leads.get(key := _key(evidence))
        if lead and window_ns - lead.active_ns > MAX_PAUSE_NS:
            is_over = True
        elif lead and window_ns >= lead.ends_ns:
            is_over = now - lead.active_ns > IDLE_NS or now - lead.began_ns >= DAY
        else:
            is_over = lead is not None and now < lead.began_ns - DAY  # files of another date
        if lead is None or is_over:
            lead = self._leads[key] = Lead(*key, now, now)
        return lead

    def _alike(self, lead: Lead, evidence: Evidence, now: int) -> list[Lead]:
        """The leads that began with this peer and service within hours of each other."""
        if not evidence.peer:
            return []
        leads = self._of_event.setdefault(_event(evidence), {})
        if len(leads) < MAX_LEADS:
            leads[lead] = None
        near = (other for other in leads if abs(other.began_ns - lead.began_ns) < 4 * IDLE_NS)
        return list({other.subject: other for other in near}.values())

    def _place(self, lead: Lead, alike: list[Lead], now: int) -> Story:
        def takes_leads(story: Story | None) -> bool:
            if story is None or story.verdict:
                return False
            top = story.leads[0]
            return abs(now - top.active_ns) <= IDLE_NS and now - top.began_ns < DAY

        own = self._stories.get(lead)
        titled = (self._stories.get(other) for other in alike if other is not lead)
        shared = [s for s in titled if s and takes_leads(s) and s.leads[0] in alike]
        if own and (not shared or own in shared or lead.sent or own.leads[0] is lead):
            return own
        if own:
            own.leads.remove(lead)
        is_harmless = detector_of(lead.first).role is Role.HARMLESS
        story = shared[0] if shared else None if is_harmless else self._of_subject.get(lead.subject)
        # Another host's incident is this host's only for what they both do.
        if not story or not (
            shared or (takes_leads(story) and story.leads[0].subject == lead.subject)
        ):
            story = Story(next(self._ids))
            if not is_harmless:
                self._of_subject[lead.subject] = story
        story.leads.append(lead)
        self._stories[lead] = story
        return story

    def _close(self, lead: Lead) -> None:
        story = self._stories.pop(lead, None)
        if self._leads.get((lead.subject, lead.peer)) is lead:
            del self._leads[lead.subject, lead.peer]
        if story and story.leads[0] is lead and self._of_subject.get(lead.subject) is story:
            del self._of_subject[lead.subject]
        for event in set(map(_event, lead.evidence.values())).intersection(self._of_event):
            self._of_event[event].pop(lead, None)
            if not self._of_event[event]:
                del self._of_event[event]


def _key(evidence: Evidence) -> tuple[str, str]:
    """A detector that names no peer has a lead of its own for each host."""
    return evidence.subject, evidence.peer or detector_of(evidence).name


def _event(evidence: Evidence) -> Event:
    return evidence.peer, service_of(evidence)


def _list(story: Story, detection: Detection) -> None:
    """Keeps what a search should find the incident by."""
    row, column = detection.row, detection.detector.window.listed
    values = row.get("listed") or ()
    if column == "dest_port":
        story.ports.update(values)
    elif column and detection.score >= NOTABLE / 2:
        into, limit = (story.hosts, MAX_HOSTS) if column == "src_ip" else (story.peers, MAX_LISTED)
        into |= dict.fromkeys(values[: limit - len(into)])
