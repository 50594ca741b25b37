"""A host finding in the terms of incidents."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass

from oddflow.models.hosts.finding import HostFinding
from oddflow.service.monitor.alerts.parts import PROBE_PACKETS, is_probe
from oddflow.service.monitor.alerts.subjects import NO_PORT, PROBE, TALK, Subject
from oddflow.traffic.protocols import WITH_PORTS
from oddflow.traffic.records import flow_records

AGREEING_EXAMPLES = 3


@dataclass(frozen=True)
class Sighting:
    finding: HostFinding
    subject: Subject
    likely: Subject  # for suppressions: a host's rate may be all due to one suppressed flood
    kind: str
    examples: list[Subject]

    @staticmethod
    def of(finding: HostFinding) -> Sighting:
        """A finding about all of a host's flows gets the protocol of most of its examples, and
        a flood gets their port as well.
        """
        flows = finding.examples
        examples = [Subject.of(record) for record in flow_records(flows)]
        subject = Subject(finding.src_ip, finding.dest_ip, finding.proto, finding.dest_port)
        if subject.proto is None:
            subject = subject._replace(
                proto=Counter(e.proto for e in examples).most_common(1)[0][0]
            )
        if subject.proto not in WITH_PORTS:
            subject = subject._replace(dest_port=NO_PORT)
        likely = _as_most_examples(subject, examples) if finding.detector == "rate" else subject
        if len(examples) >= AGREEING_EXAMPLES:
            subject = subject._replace(dest_port=likely.dest_port)
        probes = is_probe(flows, flows["packets"] <= PROBE_PACKETS).sum()
        kind = PROBE if probes >= math.ceil(len(flows) / 2) else TALK
        return Sighting(finding, subject, likely, kind, examples)


def _as_most_examples(subject: Subject, examples: list[Subject]) -> Subject:
    """Fills in the fields on which more than half of the examples agree."""
    filled = []
    for known, values in zip(subject, zip(*examples, strict=True), strict=True):
        [(usual, votes)] = Counter(values).most_common(1)
        filled.append(usual if known is None and 2 * votes > len(examples) else known)
    return Subject._make(filled)
