"""Turns the findings of one origin into changes to its incidents, counting each flow once."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from oddflow.service.bus.findings import Origin
from oddflow.service.monitor.alerts.grouping import OpenIncidents
from oddflow.service.monitor.alerts.incident import MOST_EXAMPLES, Example, Incident, Report
from oddflow.service.monitor.alerts.ledger import Ledger
from oddflow.service.monitor.alerts.parts import Batch, Part, Rows, mixed
from oddflow.service.monitor.alerts.sightings import Sighting
from oddflow.service.monitor.alerts.subjects import PROBE, Columns
from oddflow.traffic.heads import PROVISIONAL, REVISED

REMEMBERED_FLOWS = 1 << 20
# Past this, a flood's flows are not remembered, or they would push out everyone else's.
REMEMBERED_OF_ONE = 1 << 17
# Workers overtake each other by seconds at most.
REMEMBERED_REVISIONS = 1 << 17
REMEMBERED_MERGERS = 1 << 16
# A flow's entry is its incident's ID times this, plus 1 + its window while that is provisional.
WINDOWS = 1 << 17

MOST_OPEN = 10_000
# A model that flags everything must not bring the monitor to a halt.
OPENED_A_SECOND, OPENED_AT_ONCE, PARTS_IN_ANY_BATCH = 100, 2000, 32


class Intake:
    def __init__(self, origin: Origin, new_id: Callable[[], int]) -> None:
        self.open = OpenIncidents(origin, new_id, self._merged)
        self.changed: dict[Incident, None] = {}  # the caller empties these two
        self.gone: list[Incident] = []
        self._counted = Ledger(REMEMBERED_FLOWS)
        self._revised = Ledger(REMEMBERED_REVISIONS)
        self._successors: dict[int, int] = {}  # by the ID of an incident that was merged
        self._allowance, self._allowed_at = float(OPENED_AT_ONCE), 0.0

    def resume(self, incident: Incident) -> None:
        """After a restart, only its examples tell which flows an incident has counted."""
        self.open.add(incident)
        shown = [example for example in incident.examples if example.evidence]
        shown.sort(key=lambda example: example.provisional)
        ids, windows = np.array([example.flow for example in shown], np.int64).reshape(-1, 2).T
        provisional = np.array([example.provisional for example in shown], bool)
        self._remember(ids.astype(np.uint64), incident.id * WINDOWS + provisional * (windows + 1))
        if incident.odd_flows > len(set(ids.tolist())):
            incident.blind_ns = incident.last_ns

    def take_flows(self, batch: Batch, odd: Rows, now: float) -> None:
        """`odd` are the anomalous rows that no rule suppresses."""
        flows = batch.flows
        if len(revised := np.flatnonzero(flows["stage"] == REVISED)):
            self._revised.put(_heads_of(flows[revised]), 1)
        early = odd[flows["stage"][odd] == PROVISIONAL]
        if len(early):
            odd = np.setdiff1d(odd, early[self._revised.get(_heads_of(flows[early])) > 0], True)
        if len(odd):
            self._take_odd(batch, odd, now)
        if len(revised):
            self._retract(flows[revised[batch.results.anomalous[revised] != 1]])

    def take_sightings(self, batch: Batch, sightings: Sequence[Sighting]) -> None:
        for sighting in sorted(sightings, key=lambda each: each.subject.count(None)):
            finding, span = sighting.finding, (sighting.finding.first_ns, sighting.finding.last_ns)
            incident = self.open.for_finding(
                finding.detector, sighting.subject, sighting.kind, sighting.examples, *span
            )
            side = "source" if finding.src_ip else "target"
            report = Report(
                finding.detector, finding.score, finding.text, finding.flows, finding.src_ip
            )
            incident.add_report(f"{finding.detector} at the {side}", report)
            incident.extend(*span)
            incident.offer(_illustrations(batch, sighting, incident))
            self.changed[incident] = None
            self.open.gather(incident, *span)

    def close_idle(self, now: float) -> None:
        for incident in [each for each in self.open.by_id.values() if each.open_until <= now]:
            self.open.remove(incident)

    def close_surplus(self) -> list[Incident]:
        """The stalest of the least important, a tenth at a time."""
        if len(self.open.by_id) <= MOST_OPEN:
            return []
        ordered = sorted(
            self.open.by_id.values(),
            key=lambda each: (bool(each.told or each.verdict), each.bulk, each.changed_at),
        )
        surplus = ordered[: len(ordered) - MOST_OPEN * 9 // 10]
        for incident in surplus:
            incident.closed = True
            self.open.remove(incident)
        return surplus

    def _take_odd(self, batch: Batch, odd: Rows, now: float) -> None:
        flows = batch.flows
        entries = np.zeros(len(flows), np.int64)
        entries[odd] = self._counted.get(flows["flow_id"][odd])
        owners = np.zeros(len(flows), np.int64)  # the ID of each row's incident
        owners[odd] = self._owners(entries[odd])
        known, fresh = odd[owners[odd] > 0], odd[owners[odd] == 0]
        for part in batch.parts_by(known, owners[known]):
            self._add(self.open.by_id[owners[part.rows[0]]], part, 0)
        # A provisional result leaves the entry as it is, and a final one makes it firm.
        firm = known[flows["stage"][known] != PROVISIONAL]
        news = [(firm, owners[firm] * WINDOWS)]

        earned = max(0.0, now - self._allowed_at) * OPENED_A_SECOND
        self._allowance, self._allowed_at = min(self._allowance + earned, OPENED_AT_ONCE), now
        opened, most = self.open.opened, max(int(self._allowance), PARTS_IN_ANY_BATCH)
        for part in batch.parts(fresh, most) if len(fresh) else []:
            span, own = (part.first_ns, part.last_ns), flows[part.rows]
            incident = self.open.for_flows(part)
            self._add(incident, part, _uncounted(own, incident))
            if incident.odd_flows > REMEMBERED_OF_ONE:
                incident.blind_ns = incident.last_ns
            else:
                pending = (own["stage"] == PROVISIONAL) * (own["window"].astype(np.int64) + 1)
                news.append((part.rows, incident.id * WINDOWS + pending))
            self.open.gather(incident, *span)
        self._allowance = max(0.0, self._allowance - (self.open.opened - opened))
        rows, values = map(np.concatenate, zip(*news, strict=True))
        firm_first = np.argsort(values % WINDOWS > 0, kind="stable")
        self._remember(flows["flow_id"][rows[firm_first]], values[firm_first])

    def _add(self, incident: Incident, part: Part, flows: int) -> None:
        incident.extend(part.first_ns, part.last_ns, flows)
        incident.offer(part.examples)
        self.changed[incident] = None

    def _retract(self, normal: NDArray[Any]) -> None:
        """Take back the odd provisional results that these final ones replace."""
        entries = self._counted.get(normal["flow_id"])
        normal, entries = normal[entries > 0], entries[entries > 0]
        owners = self._owners(entries)
        withdrawn = entries % WINDOWS == normal["window"].astype(np.int64) + 1
        self._remember(normal["flow_id"][withdrawn], np.zeros(withdrawn.sum(), np.int64))
        for owner in np.unique(owners[owners > 0]).tolist():
            incident, own = self.open.by_id[owner], normal[owners == owner]
            flows = int(withdrawn[owners == owner].sum())
            replaced = [
                example
                for example in incident.examples
                if example.evidence
                and example.provisional
                and example.flow[1] in own["window"][own["flow_id"] == example.flow[0]]
            ]
            if flows or replaced:
                incident.retract(flows, replaced)
                self.changed[incident] = None

    def _owners(self, entries: NDArray[np.int64]) -> NDArray[np.int64]:
        """The open incident that has counted each flow, or 0."""
        ids, places = np.unique(entries // WINDOWS, return_inverse=True)
        return np.array([self._owner(each) for each in ids.tolist()], np.int64)[places]

    def _owner(self, incident: int) -> int:
        while incident in self._successors:
            incident = self._successors[incident]
        return incident if incident in self.open.by_id else 0

    def _remember(self, ids: NDArray[np.uint64], entries: NDArray[np.int64]) -> None:
        for forgotten in self._counted.put(ids, entries):
            for owner in np.unique(self._owners(forgotten)).tolist():
                if incident := self.open.by_id.get(owner):
                    incident.blind_ns = incident.last_ns

    def _merged(self, member: Incident, wider: Incident) -> None:
        self.changed[wider] = None
        if member is not wider:
            self.changed.pop(member, None)
            self.gone.append(member)
            self._successors[member.id] = wider.id
            if len(self._successors) > REMEMBERED_MERGERS:
                del self._successors[next(iter(self._successors))]


def _heads_of(flows: NDArray[Any]) -> NDArray[np.uint64]:
    return mixed(flows["flow_id"], flows["window"])


def _uncounted(flows: NDArray[Any], incident: Incident) -> int:
    """Of flows that no ledger knows. Where the incident has forgotten some, repeats are guessed."""
    if incident.blind_ns is not None:
        revised = (flows["stage"] == REVISED) & (flows["start_ns"] <= incident.blind_ns)
        flows = flows[~revised & (flows["window"] == 0)]
    return len(np.unique(flows["flow_id"]))


def _illustrations(batch: Batch, sighting: Sighting, incident: Incident) -> list[Example]:
    """The finding's own examples, and flows like them that have their packets along."""
    own = sighting.finding.examples
    fitting = incident.subject.mask(Columns.of(own))
    own = own[fitting] if fitting.any() or incident.examples else own
    rows = batch.findings.rows
    columns = Columns.of(batch.flows[rows])
    alike = sighting.subject.mask(columns) & incident.subject.mask(columns)
    if sighting.subject.wide:
        alike &= batch.probing(rows) == (sighting.kind == PROBE)
    here = np.flatnonzero(np.isin(batch.flows["flow_id"], own["flow_id"]))
    chosen = np.union1d(here[:MOST_EXAMPLES], rows[alike][:MOST_EXAMPLES])
    earlier = own[~np.isin(own["flow_id"], batch.flows["flow_id"][here])]
    return batch.examples(chosen, evidence=False) + batch.unscored_examples(earlier)
