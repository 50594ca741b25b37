"""A host finding in the terms of incidents."""

from __future__ import annotations

import math
import socket
from collections import Counter
from dataclasses import dataclass, replace
from ipaddress import ip_address

from oddflow.models.hosts.finding import HostFinding
from oddflow.service.alerts.parts import PROBE_PACKETS, is_probe
from oddflow.service.alerts.subjects import NO_PORT, PROBE, TALK, Subject
from oddflow.traffic.protocols import WITH_PORTS
from oddflow.traffic.records import flow_records

AGREEING_EXAMPLES = 3


@dataclass(frozen=True)
class Sighting:
    finding: HostFinding
    subject: Subject
    likely: Subject  # for suppressions, which must also match a report with few examples
    kind: str
    examples: list[Subject]

    @staticmethod
    def of(finding: HostFinding) -> Sighting:
        """A finding about all of a host's flows gets the protocol of most of its examples, and
        a flood gets their port as well.
        """
        flows = finding.examples
        examples = [Subject.of(record) for record in flow_records(flows)]
        proto, port, likely_port = finding.proto, finding.dest_port, finding.dest_port
        if proto is None:
            [(proto, _)] = Counter(example.proto for example in examples).most_common(1)
            [(usual, votes)] = Counter(example.dest_port for example in examples).most_common(1)
            if finding.detector == "rate" and port is None and 2 * votes > len(examples):
                port, likely_port = usual if votes >= AGREEING_EXAMPLES else None, usual
        if proto not in WITH_PORTS:
            port = likely_port = NO_PORT
        subject = Subject(_spelled(finding.src_ip), _spelled(finding.dest_ip), proto, port)
        probes = is_probe(flows, flows["packets"] <= PROBE_PACKETS).sum()
        kind = PROBE if probes >= math.ceil(len(flows) / 2) else TALK
        plain = replace(  # NumPy's numbers are not JSON
            finding,
            score=float(finding.score),
            flows=int(finding.flows),
            first_ns=int(finding.first_ns),
            last_ns=int(finding.last_ns),
        )
        return Sighting(plain, subject, subject._replace(dest_port=likely_port), kind, examples)


def _spelled(address: str | None) -> str | None:
    """As flow records spell it."""
    if address and ":" in address:
        return socket.inet_ntop(socket.AF_INET6, ip_address(address).packed)
    return address
