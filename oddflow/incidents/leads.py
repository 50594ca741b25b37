"""A lead: all the evidence about one host and one peer. Different detectors' scores add up here."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from functools import cached_property
from typing import Any

from oddflow.behaviour.detection import Detection
from oddflow.behaviour.detector import Detector, Role
from oddflow.behaviour.detectors import BY_KIND
from oddflow.behaviour.examples import MAX_EXAMPLES
from oddflow.incidents.incident import Evidence
from oddflow.models.results import DETECTORS as MODELS
from oddflow.traffic.protocols import WITH_PORTS
from oddflow.traffic.records import PROTOCOL_NAMES

MAX_EVIDENCE = 24  # of one lead. The weakest goes first.
HARMLESS_SCORE = 1.0
MAJORITY = 0.5
NOTABLE = 3.0  # a weaker lead is left out of the story
FAINT = 1.0  # such evidence, like three regular intervals, makes a misleading title
COUNTS = ("flows", "bytes_toserver", "bytes_toclient")
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


@dataclass(eq=False)
class Lead:
    subject: str
    peer: str
    began_ns: int
    active_ns: int
    ends_ns: int = 0  # when the last of its detectors' windows does
    evidence: dict[str, Evidence] = field(default_factory=dict)  # by its `key`
    examples: dict[tuple[int, int], dict[str, Any]] = field(default_factory=dict)
    score: float = 0.0
    # By service: the hosts that began the same with this peer, at about the same time, and
    # their share of all hosts.
    prevalence: dict[str, tuple[int, float]] = field(default_factory=dict)
    sent: bool = False
    _counted: dict[str, tuple[int, tuple[int, ...]]] = field(default_factory=dict)

    def add(self, detection: Detection, new: Evidence) -> None:
        """Evidence keeps its highest score, and adds up its windows' counts."""
        window_ns, totals = detection.row["window_ns"], tuple(getattr(new, n) for n in COUNTS)
        last_window_ns, counted = self._counted.get(new.key, (None, ()))
        self._counted[new.key] = window_ns, totals
        if old := self.evidence.get(new.key):
            if window_ns == last_window_ns:
                totals = tuple(now - before for now, before in zip(totals, counted, strict=True))
            times = min(old.first_seen, new.first_seen), max(old.last_seen, new.last_seen)
            sums = [getattr(old, name) + more for name, more in zip(COUNTS, totals, strict=True)]
            if (new.score < old.score and window_ns != last_window_ns) or new.score < old.score - 1:
                new = old
            new.score = max(new.score, old.score)
            new.first_seen, new.last_seen = times
            new.flows, new.bytes_toserver, new.bytes_toclient = sums
        self.evidence[new.key] = new
        if len(self.evidence) > MAX_EVIDENCE:
            weakest = min(self.evidence.values(), key=lambda each: each.score).key
            del self.evidence[weakest]
            self._counted.pop(weakest, None)
        vars(self).pop("first", None)
        self.active_ns = detection.row["time_ns"]
        self.ends_ns = max(self.ends_ns, window_ns + detection.detector.window.length_ns)
        for example in detection.row["examples"]:
            self.add_example(example)

    def add_example(self, example: dict[str, Any]) -> None:
        """Keeps the first flow of each address and port, then the oddest, then the earliest."""
        key = example["flow_id"], example["window"]
        earlier = self.examples.get(key, {})
        scored = earlier if example["score"] is None and earlier else example
        self.examples[key] = earlier | example | {name: scored[name] for name in _OF_A_SCORE}
        if len(self.examples) > MAX_EXAMPLES:
            ends = Counter(map(_ends, self.examples.values()))
            servers = Counter(each["dest_ip"] for each in self.examples.values())
            worth = {
                key: (-ends[_ends(each)], -servers[each["dest_ip"]], each["score"] or 0)
                for key, each in self.examples.items()
            }
            del self.examples[min(reversed(worth), key=worth.__getitem__)]

    def ranked(self) -> list[Evidence]:
        """The strongest first, and context last. Of each service, a detector's best stands."""
        best: dict[tuple[str, str], Evidence] = {}
        for each in sorted(self.evidence.values(), key=_order):
            best.setdefault((detector_of(each).name, service_of(each)), each)
        return list(best.values())

    @cached_property
    def first(self) -> Evidence:
        return min(self.evidence.values(), key=_order)

    @property
    def group(self) -> str:
        """The leads that are ranked alike: those of one detector, or all that have only context."""
        detector = detector_of(self.first)
        return "context" if detector.role is Role.CONTEXT else detector.name

    def share(self, evidence: Evidence) -> float:
        """Of a change's score, where many hosts make it together.

        Intruders also strike several. So a peer that is new to the network needs most of its hosts,
        and a service that is new to it is never excused.
        """
        service = service_of(evidence)
        hosts, of_all = self.prevalence.get(service, (1, 0))
        is_change = detector_of(evidence).role in (Role.CHANGE, Role.CONTEXT)
        is_suspect = f"new_peer {service}" in self.evidence and of_all < MAJORITY
        if not is_change or is_suspect or f"new_service {service}" in self.evidence:
            return 1
        return 1 / (1 + math.log2(hosts))

    def rescore(self, noise: dict[str, float]) -> None:
        """`noise` is how much too high each group's leads were in the baseline's replay."""
        best: dict[str, float] = {}
        for each in self.evidence.values():
            sign = detector_of(each).sign or detector_of(each).name
            best[sign] = max(each.score * self.share(each), best.get(sign, 0))
        first = detector_of(self.first)
        total = max(sum(best.values()) - noise.get(self.group, 0), HARMLESS_SCORE)
        self.score = HARMLESS_SCORE if first.role is Role.HARMLESS else total

    def count(self, name: str) -> int:
        """Detectors count the same flows, so this is the highest of their sums."""
        sums = Counter[str]()
        for each in self.evidence.values():
            sums[each.kind] += getattr(each, name)
        return max(sums.values(), default=0)


_OF_A_SCORE = ("score", "scores", "anomalous", "reasons")
_PLACES = {kind: place for place, kind in enumerate(BY_KIND)}


def _order(evidence: Evidence) -> tuple[bool, float, int]:
    # "An odd flow" says less than "a beacon", unless the beacon is faint.
    score = min(evidence.score, NOTABLE) if is_generic(evidence) else evidence.score
    is_minor = detector_of(evidence).role is Role.CONTEXT or score < FAINT
    return is_minor, -score, _PLACES[evidence.kind]


def service_of(evidence: Evidence) -> str:
    """What its key has beside its kind."""
    return evidence.key.partition(" ")[2]


def is_generic(evidence: Evidence) -> bool:
    """The flow models say that flows are odd, and not what they are."""
    return evidence.detector in MODELS


def _ends(example: dict[str, Any]) -> tuple[str, int | None]:
    return example["dest_ip"], example.get("dest_port")


def detector_of(evidence: Evidence) -> Detector:
    return BY_KIND[evidence.kind]


def evidence_of(detection: Detection) -> Evidence:
    detector, score, row = detection
    text, usual = detector.describe(row)
    shared = {name: row[name] for name in detector.fields}
    if "proto" in shared:
        shared["proto"] = PROTOCOL_NAMES[row["proto"]]
    if row["proto"] not in WITH_PORTS:
        shared.pop("dest_port", None)
    inbound = row["direction"] == "inbound"
    service = row["service"] if "dest_port" in detector.fields else None
    parts = [service, None if detector.peer else shared.get("dest_ip")]
    name = detector.name
    if name == "flow_models":
        name = max(MODELS, key=lambda model: row[f"sum_{model}"])
    return Evidence(
        key=" ".join(map(str, [detector.kind, *(part for part in parts if part is not None)])),
        kind=detector.kind,
        detector=name,
        subject=row[detector.subject] if detector.subject else "",
        peer=row[detector.peer] if detector.peer else "",
        direction=row["direction"],
        text=text,
        usual=usual,
        score=score,
        first_seen=time_of(row["first_ns"]),
        last_seen=time_of(row["last_ns"]),
        name=_name(detection),
        flows=row["flows"],
        bytes_toserver=row["received" if inbound else "sent"],
        bytes_toclient=row["sent" if inbound else "received"],
        **shared,
    )


def _name(detection: Detection) -> str | None:
    """A lookup's question says nothing of the resolver, unless the detector is about domains."""
    detector, _, row = detection
    if row["lookup"]:
        return row["domain"] if detector.peer in ("domain", "topic") else None
    return row["name"] if detector.peer or detector.subject == "target" else None


def time_of(time_ns: int) -> datetime:
    return _EPOCH + timedelta(microseconds=time_ns // 1000)


def nanoseconds(time: datetime) -> int:
    return (time - _EPOCH) // timedelta(microseconds=1) * 1000
