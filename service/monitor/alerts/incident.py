"""An incident: odd flows and host findings that are one event to an analyst."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import orjson

from oddflow.models.hosts.finding import HOST_DETECTORS
from oddflow.models.results import DEFAULT_FALSE_ALARM_RATE, DETECTORS
from oddflow.output import Record
from oddflow.service.bus.findings import Origin
from oddflow.service.monitor.alerts.subjects import DENSE_FLOWS, PROBE, Subject

THRESHOLD = -math.log10(DEFAULT_FALSE_ALARM_RATE)
MOST_EXAMPLES = 8
LIKE_SCORES = 2.0  # what scores this much higher than a false alarm is not that false alarm again
# Volume is the most flows in about this long, so a trickle does not grow into an event.
PACE_NS = 600 * 10**9
IDLE_SECONDS = 3600
# A beacon can be slow, and a verdict should hold through the pauses of what it judged.
LONG_IDLE_SECONDS = 86_400


@dataclass(eq=False)
class Example:
    id: int  # under which the history keeps its packets
    record: Record
    evidence: bool  # False for a flow that only illustrates a host finding
    provisional: bool
    came_with_packets: bool
    packets: bytes | None = None  # until they are saved

    @property
    def flow(self) -> tuple[int, int]:
        return self.record["flow_id"], self.record["window"]


@dataclass
class Report:
    """What one host detector has said so far."""

    detector: str
    score: float
    text: str
    flows: int
    source: str | None = None  # whom the text is about, unless that is a flood's target


@dataclass
class Told:
    """The incident as its last alert had it."""

    at: float
    last_ns: int
    rank: float
    bulk: bool
    beacon: bool


@dataclass(eq=False)
class Incident:
    """Times that end in _ns are packet time. The others are the desk's clock."""

    id: int
    origin: Origin
    subject: Subject
    kind: str
    first_ns: int
    last_ns: int
    model: str = ""
    direction: str = "external"
    odd_flows: int = 0
    pace: float = 0.0
    peak_pace: float = 0.0
    examples: list[Example] = field(default_factory=list)
    # By detector and side, since a flood's sources and its target report the same flows.
    reports: dict[str, Report] = field(default_factory=dict)
    burst_ns: int = 0  # when its flows last came thick and fast
    since_burst: int = 0  # flows since then
    blind_ns: int | None = None  # flows that began by then may be counted, yet not remembered
    muted: list[str] = field(default_factory=list)  # detectors that a later rule suppressed
    last_leader: str = DETECTORS[-1]  # names an incident whose evidence was taken back
    changed_at: float = 0.0
    waiting_since: float | None = None  # when it first changed after it was last judged
    closed: bool = False  # before its time
    judged: bool = False
    look_alikes: int = 0
    rank: float = 0.0
    entered: tuple[float, float] | None = None  # when it last competed for an alert, and its rank
    told: Told | None = None
    verdict: str | None = None

    @property
    def flows(self) -> int:
        """Odd flows and each host detector are views of the same flows."""
        return max([self.odd_flows, *(report.flows for report in self._heard())])

    @property
    def is_beacon(self) -> bool:
        return any(report.detector == "beacon" for report in self.reports.values())

    @property
    def bulk(self) -> bool:
        """Whether its count and its detectors are bound to grow for a while."""
        counting = any(report.detector != "beacon" for report in self.reports.values())
        return counting or self.subject.wide or self.odd_flows >= DENSE_FLOWS

    @property
    def busy(self) -> bool:
        return self.peak_pace >= DENSE_FLOWS

    @property
    def idle_seconds(self) -> float:
        return LONG_IDLE_SECONDS if self.is_beacon or self.verdict else IDLE_SECONDS

    @property
    def open_until(self) -> float:
        if self.waiting_since is not None:
            return math.inf
        return 0.0 if self.closed else self.changed_at + self.idle_seconds

    def is_near(self, first_ns: int, last_ns: int) -> bool:
        return max(first_ns - self.last_ns, self.first_ns - last_ns) <= self.idle_seconds * 1e9

    def is_outgrown_by(self, score: float, flows: int) -> bool:
        """To call a false alarm normal must not excuse a later attack on the same service."""
        return self.verdict == "normal" and (
            score > self.score() + LIKE_SCORES
            or (not self.busy and self.pace + flows >= DENSE_FLOWS)
        )

    def host_scores(self) -> dict[str, float]:
        """In the order of HOST_DETECTORS: a scan has a high rate too, but is still a scan."""
        heard = sorted(self._heard(), key=lambda r: (HOST_DETECTORS.index(r.detector), r.score))
        return {report.detector: report.score for report in heard}

    def flow_scores(self) -> tuple[float, dict[str, float]]:
        """The oddest flow's score, and the peaks of the detectors that found any, highest first."""
        peak, found = 0.0, dict[str, float]()
        for record in (example.record for example in self.examples if example.evidence):
            scores = {name: score for name, score in record["scores"].items() if score is not None}
            leader = max(scores, key=scores.__getitem__, default=None)
            heard = {
                name: score
                for name, score in scores.items()
                if name not in self.muted and (name == leader or score > THRESHOLD)
            }
            ceiling = max(heard.values(), default=0.0) if leader in self.muted else math.inf
            peak = max(peak, min(record["score"], ceiling))
            found |= {name: max(score, found.get(name, score)) for name, score in heard.items()}
        return peak, dict(sorted(found.items(), key=lambda pair: -pair[1]))

    def detectors(self) -> list[str]:
        """The first one leads. Empty if nothing is left of the incident."""
        findings, (peak, of_flows) = self.host_scores(), self.flow_scores()
        detectors = [*findings, *of_flows]
        # A tunnel is busy too, but that is not what is wrong with it.
        if self.kind != PROBE and findings.get("rate", peak) < peak:
            detectors.sort(key=lambda name: name == "rate")
        return detectors

    def score(self) -> float:
        return max([self.flow_scores()[0], *self.host_scores().values()])

    def texts(self) -> list[str]:
        return [
            report.text
            if report.source in (None, self.subject.src_ip)
            else f"{report.source} {report.text}"
            for report in sorted(self._heard(), key=lambda r: -r.score)
        ]

    def _heard(self) -> list[Report]:
        return [report for report in self.reports.values() if report.detector not in self.muted]

    def extend(self, first_ns: int, last_ns: int, odd_flows: int = 0) -> None:
        self.pace *= math.exp(-max(0, last_ns - self.last_ns) / PACE_NS)
        self.pace += odd_flows / max(1, (last_ns - first_ns) / PACE_NS)
        self.peak_pace = max(self.peak_pace, self.pace)
        self.odd_flows += odd_flows
        self.first_ns, self.last_ns = min(self.first_ns, first_ns), max(self.last_ns, last_ns)

    def offer(self, examples: Iterable[Example]) -> None:
        """Keep the oddest, and of one flow only its oddest window."""
        latest = {example.flow: example for example in self.examples}
        for example in examples:
            known = latest.get(example.flow)
            # Training may be given only what the analyst saw.
            if _standing(example) > _standing(known) if known else self.verdict != "normal":
                latest[example.flow] = example
        best: dict[tuple[int, bool], Example] = {}
        for example in sorted(latest.values(), key=_worth, reverse=True):
            best.setdefault((example.record["flow_id"], example.provisional), example)
        self.examples = list(best.values())[:MOST_EXAMPLES]

    def retract(self, flows: int, replaced: Sequence[Example]) -> None:
        """Final results have found that some provisional ones were normal after all."""
        self.last_leader = next(iter(self.detectors()), self.last_leader)
        self.odd_flows = max(0, self.odd_flows - flows)
        for example in replaced if self.odd_flows else self.examples:
            example.evidence = False
        self.examples = [e for e in self.examples if e.evidence or self.reports] or self.examples
        self.offer([])

    def add_report(self, name: str, report: Report) -> None:
        if known := self.reports.get(name):
            flows = known.flows + report.flows
            report = report if report.score >= known.score else known
            report.flows = flows
        self.reports[name] = report

    def absorb(self, other: Incident) -> None:
        self.extend(other.first_ns, other.last_ns, other.odd_flows)
        self.offer(other.examples)
        for name, report in other.reports.items():
            self.add_report(name, report)
        if other.blind_ns is not None:
            self.blind_ns = max(self.blind_ns or 0, other.blind_ns)

    def to_json(self) -> bytes:
        examples = [vars(example) | {"packets": None} for example in self.examples]
        return orjson.dumps(vars(self) | {"subject": tuple(self.subject), "examples": examples})

    @staticmethod
    def from_json(text: bytes) -> Incident:
        saved: dict[str, Any] = orjson.loads(text)
        typed: dict[str, Any] = {
            "origin": Origin(saved["origin"]),
            "subject": Subject(*saved["subject"]),
            "examples": [Example(**example) for example in saved["examples"]],
            "reports": {name: Report(**report) for name, report in saved["reports"].items()},
            "entered": saved["entered"] and tuple(saved["entered"]),
            "told": saved["told"] and Told(**saved["told"]),
        }
        return Incident(**(saved | typed))


def _standing(example: Example) -> tuple[bool, ...]:
    """Of two examples of one flow and window, the greater replaces the other."""
    scored = example.record["score"] is not None
    return example.evidence, scored, not example.provisional, example.came_with_packets


def _worth(example: Example) -> tuple[bool, bool, float]:
    illustrates = example.evidence or example.came_with_packets
    return example.evidence, illustrates, example.record["score"] or 0.0
