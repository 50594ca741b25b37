"""Cuts a batch's odd flows into parts that each belong to one incident, a column at a time.

A flood becomes one part here, so the work in Python that follows does not grow with its flows.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from oddflow.models.results import DETECTORS, UNJUDGED, Results
from oddflow.output import result_records
from oddflow.service.bus.findings import Findings
from oddflow.service.monitor.alerts.incident import MOST_EXAMPLES, Example
from oddflow.service.monitor.alerts.packets import pack_head
from oddflow.service.monitor.alerts.subjects import (
    ALIKE,
    BURST_NS,
    DENSE_FLOWS,
    OVERFLOW,
    PROBE,
    SHAPES,
    Shape,
    Subject,
    service_ports,
)
from oddflow.traffic.heads import PROVISIONAL
from oddflow.traffic.protocols import ICMP, ICMPV6, TCP

Rows = NDArray[np.intp]
Labels = NDArray[np.uint64]

# Smaller groups are left to `OpenIncidents`, which knows what came in earlier batches.
CROWD = 32
# A handshake and its reset, or two pings and their replies.
PROBE_PACKETS = 4
_NARROW = Shape(frozenset(Subject._fields), "", 0, None)
_OVERFLOW = Shape(frozenset({"proto"}), OVERFLOW, 0, None)
_SHAPES = (_NARROW, *SHAPES, _OVERFLOW)


@dataclass(frozen=True)
class Part:
    rows: Rows  # of the batch's results, the oddest first
    subject: Subject
    kind: str
    first_ns: int
    last_ns: int
    examples: list[Example]


class Batch:
    """Findings, with the scores that suppressions have left."""

    def __init__(self, findings: Findings, results: Results, new_id: Callable[[], int]) -> None:
        self.findings = findings
        self.results = results
        self.flows: NDArray[Any] = results.flows
        self._new_id = new_id
        self.head_of = np.full(len(results), -1)  # for each row, its place in findings.heads
        self.head_of[findings.rows] = np.arange(len(findings.rows))

    def probing(self, rows: Rows) -> NDArray[np.bool_]:
        places = self.head_of[rows]
        silent = self.flows["packets"][rows] <= PROBE_PACKETS
        seen = (places >= 0) & (self.flows["proto"][rows] == TCP)
        packets = self.findings.heads.packets[places[seen]]
        data = packets["payload"] > 0
        # SSH, FTP and SMTP servers greet whoever connects.
        greetings = (data & (packets["from_server"] > 0)).any(axis=1)
        silent[seen] = data.sum(axis=1) <= greetings
        return is_probe(self.flows[rows], silent)

    def examples(self, rows: Rows, evidence: bool) -> list[Example]:
        results, listed = self.results, rows.tolist()
        reasons = {place: results.reasons.get(row, []) for place, row in enumerate(listed)}
        scores = results.score[rows], results.scores[rows]
        records = result_records(
            Results(self.flows[rows], *scores, results.anomalous[rows], reasons)
        )
        examples = []
        for record, row in zip(records, listed, strict=True):
            place, provisional = int(self.head_of[row]), self.flows["stage"][row] == PROVISIONAL
            packets = pack_head(self.findings.heads.slice(place, place + 1)) if place >= 0 else None
            examples.append(
                Example(self._new_id(), record, evidence, bool(provisional), place >= 0, packets)
            )
        return examples

    def unscored_examples(self, flows: NDArray[np.void]) -> list[Example]:
        """Of flows that are not in this batch."""
        scores = np.full((len(flows), len(DETECTORS)), np.nan, np.float32)
        unjudged = np.full(len(flows), UNJUDGED, np.int8)
        records = result_records(Results(flows, scores[:, 0], scores, unjudged, {}))
        return [Example(self._new_id(), record, False, False, False) for record in records]

    def parts_by(self, rows: Rows, labels: NDArray[Any]) -> list[Part]:
        """One for each label, in their order."""
        return self._parts(rows, labels, np.zeros(len(rows), np.intp), self.probing(rows))

    def parts(self, rows: Rows, most: int) -> list[Part]:
        """The wide ones first. Past `most`, the weakest are lumped together by protocol."""
        flows, probing = self.flows[rows], self.probing(rows)
        columns = {
            "src_ip": _hashed_addresses(flows, "src_ip"),
            "dest_ip": _hashed_addresses(flows, "dest_ip"),
            "proto": flows["proto"],
            "dest_port": service_ports(flows),
        }
        labels, shapes = mixed(*columns.values()), np.zeros(len(rows), np.intp)
        if len(rows) >= CROWD:
            reasons = np.zeros(len(rows), np.int64)
            talking = rows[~probing].tolist()
            reasons[~probing] = np.fromiter(map(hash, map(self._field, talking)), np.int64)
            _label_crowds(labels, shapes, columns, flows["start_ns"], probing, reasons)
            weakest = _weakest(labels, self.results.score[rows], most)
            labels[weakest], shapes[weakest] = flows["proto"][weakest], len(_SHAPES) - 1
        parts = self._parts(rows, labels, shapes, probing)
        return sorted(parts, key=lambda part: (-part.subject.count(None), part.first_ns))

    def _field(self, row: int) -> str:
        reasons = self.results.reasons.get(row)
        return reasons[0]["field"] if reasons else ""

    def _parts(
        self, rows: Rows, labels: NDArray[Any], shapes: Rows, probing: NDArray[np.bool_]
    ) -> list[Part]:
        if not len(rows):
            return []
        order = np.lexsort((-self.results.score[rows], labels))
        starts = np.flatnonzero(np.append(True, labels[order][1:] != labels[order][:-1]))
        groups = np.split(order, starts[1:])
        shown = np.concatenate([group[:MOST_EXAMPLES] for group in groups])
        examples = iter(self.examples(rows[shown], evidence=True))
        times = self.flows["start_ns"][rows[order]]
        firsts, lasts = np.minimum.reduceat(times, starts), np.maximum.reduceat(times, starts)
        parts = []
        for group, first_ns, last_ns in zip(groups, firsts.tolist(), lasts.tolist(), strict=True):
            own = [next(examples) for _ in range(min(len(group), MOST_EXAMPLES))]
            shape, talker = _SHAPES[shapes[group[0]]], group[probing[group].argmin()]
            kind = shape.kind
            if kind in (ALIKE, _NARROW.kind):
                kind = PROBE if probing[talker] else ALIKE + self._field(int(rows[talker]))
            subject = shape.widen(Subject.of(own[0].record))
            parts.append(Part(rows[group], subject, kind, first_ns, last_ns, own))
        return parts


def is_probe(flows: NDArray[Any], silent: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Unanswered, or answered with no more than a handshake or a ping's reply."""
    proto = flows["proto"]
    probing: NDArray[np.bool_] = (flows["answered"] == 0) | (
        silent & ((proto == TCP) | (proto == ICMP) | (proto == ICMPV6))
    )
    return probing


def mixed(*columns: NDArray[Any]) -> Labels:
    """A 64-bit hash of each row."""
    hashes = np.zeros(len(columns[0]), np.uint64)
    for column in columns:
        hashes = (hashes ^ column.astype(np.uint64)) * np.uint64(0x9E3779B97F4A7C15)
        hashes ^= hashes >> np.uint64(32)
    return hashes


def _hashed_addresses(flows: NDArray[Any], end: str) -> Labels:
    return mixed(flows["ip_version"], *np.ascontiguousarray(flows[end]).view(np.uint64).T)


def _label_crowds(
    labels: Labels,
    shapes: Rows,
    columns: dict[str, NDArray[Any]],
    times: NDArray[np.int64],
    probing: NDArray[np.bool_],
    reasons: NDArray[np.int64],
) -> None:
    """Where many labels fit one shape, give them one label and that shape."""
    _, places, counts = np.unique(labels, return_inverse=True, return_counts=True)
    dense = counts[places] >= DENSE_FLOWS
    for number, shape in enumerate(SHAPES, 1):
        wide = [shape.shared <= other.shared and shape.takes(True, 0) for other in _SHAPES]
        fits = np.where(shapes, np.take(wide, shapes), ~dense | shape.takes(False, DENSE_FLOWS))
        rows = np.flatnonzero(fits & (probing == (shape.kind == PROBE)))
        needed = max(CROWD, shape.members)
        if len(rows) < needed:
            continue
        shared = [columns[name][rows] for name in sorted(shape.shared)]
        alike = [reasons[rows]] if shape.kind == ALIKE else []
        wider = mixed(np.full(len(rows), number), *shared, *alike)
        groups = mixed(wider, times[rows] // BURST_NS) if shape.burst else wider
        crowded = _with_many_labels(groups, labels[rows], needed)
        labels[rows[crowded]], shapes[rows[crowded]] = wider[crowded], number


def _with_many_labels(groups: Labels, labels: Labels, needed: int) -> NDArray[np.bool_]:
    """Which rows are in a group that has at least so many distinct labels."""
    # With the group in the high bits, one plain sort brings each group's labels together.
    low_bits = np.uint64(24)
    groups = groups >> low_bits
    pairs = np.sort(groups << low_bits | labels >> (np.uint64(64) - low_bits))
    owners = pairs[np.append(True, pairs[1:] != pairs[:-1])] >> low_bits
    ends = owners[needed - 1 :]
    return np.isin(groups, np.unique(ends[ends == owners[: len(ends)]]))


def _weakest(labels: Labels, scores: NDArray[np.float32], most: int) -> NDArray[np.bool_]:
    _, places, counts = np.unique(labels, return_inverse=True, return_counts=True)
    peaks = np.zeros(len(counts), np.float32)
    np.maximum.at(peaks, places, scores)
    weak = np.zeros(len(counts), bool)
    weak[np.argsort(-peaks - np.log2(counts))[most:]] = True
    return weak[places]
