"""Turns a case into a finding, in plain words."""

from __future__ import annotations

import socket
from typing import Any

from oddflow.models.hosts.finding import HOST_DETECTORS, HostFinding
from oddflow.models.hosts.measures import (
    BEACON,
    HOSTS,
    MARKED,
    OPENED,
    PORTS,
    RECEIVED,
    REPEATS,
    SCATTER,
    SECOND,
    SUBNET,
    WINDOW_SECONDS,
)
from oddflow.models.hosts.state import EXAMPLES
from oddflow.traffic.heads import FLOW
from oddflow.traffic.protocols import ICMP, ICMPV6, WITH_PORTS
from oddflow.traffic.records import PROTOCOL_NAMES

_FAN_OUT, _RATE, _BEACON = HOST_DETECTORS
_SWEEP = _FAN_OUT, "source service", "tried {contacts:,} hosts {service}"
# The detector, what the flows share, and what the host did.
_KINDS = {
    PORTS: (_FAN_OUT, "source dest proto", "tried {ports:,} ports of {dest}"),
    SUBNET: _SWEEP,
    HOSTS: _SWEEP,
    SCATTER: (_FAN_OUT, "source", "tried {contacts:,} ports on various hosts"),
    REPEATS: (_RATE, "source dest service", "opened {flows:,} flows to {dest} {service}"),
    OPENED: (_RATE, "source", "opened {flows:,} flows"),
    RECEIVED: (_RATE, "dest", "received {flows:,} flows"),
    BEACON: (_BEACON, "source dest service", "contacted {dest} {service}"),
}
_PINGS = ((ICMP, 8), (ICMPV6, 128))


def _length(seconds: float) -> str:
    for unit, size in (("days", 86_400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{round(seconds / size, 1 if seconds < 10 * size else 0):g} {unit}"
    return f"{max(round(seconds, 1 if seconds < 10 else 0), 0.1):g} s"


def _service(flow: Any) -> str:
    proto = int(flow["proto"])
    if proto in WITH_PORTS:
        return f"on {PROTOCOL_NAMES[proto]} port {flow['dest_port']}"
    if (proto, flow["src_port"]) in _PINGS:
        return "by ping"
    return f"over protocol {PROTOCOL_NAMES[proto]}"


def _habit(evidence: Any, usual: Any) -> str:
    measure, count, window = evidence["measure"], evidence["count"], evidence["window"]
    if not evidence["note"]:
        return "it did nothing like that in the baseline"
    peak = int(usual["peaks"][count, window]) + (measure == REPEATS)
    who = "hosts here usually" if usual["shared"] else "usually"
    what = "" if count != MARKED else " first contacts" if measure == RECEIVED else " unanswered"
    if not peak:
        return f"{who} none{what}"
    where = " in one subnet" if measure == SUBNET else ""
    during = _length(min(WINDOW_SECONDS[window], usual["baseline_seconds"]))
    return f"{who} at most {peak:,}{what}{where} in {during}"


def _details(case: Any, baseline_seconds: float) -> str:
    evidence = case["evidence"][0]
    during = _length((case["last_ns"] - case["first_ns"]) / SECOND)
    if evidence["measure"] == BEACON:
        habit = "nobody used that service in the baseline"
        if evidence["note"]:
            habit = "in the baseline that service was used, but not regularly"
        elif baseline_seconds < evidence["period"]:
            habit += ", which was shorter than one period"
        jitter = max(evidence["jitter"], 0.01)
        rhythm = f"every {_length(evidence['period'])}, to within {jitter:.0%}"
        return f"{rhythm}: {case['flows']:,} flows in {during}; {habit}"
    marked = f"{100 * case['marked'] // case['flows']}% unanswered or refused"
    if evidence["measure"] == RECEIVED:
        marked = f"{case['marked']:,} of them first contacts"
    return f"in {during}, {marked}; {_habit(evidence, case['usual'][0])}"


def finding(case: Any, baseline_seconds: float) -> HostFinding:
    evidence = case["evidence"][0]
    detector, shared, deed = _KINDS[evidence["measure"]]
    examples = case["examples"].view(FLOW)[: min(case["shown"], EXAMPLES)].copy()
    flow = examples[0]
    family, size = (socket.AF_INET, 4) if flow["ip_version"] == 4 else (socket.AF_INET6, 16)
    source, dest = (socket.inet_ntop(family, flow[end][:size]) for end in ("src_ip", "dest_ip"))
    deed = deed.format(
        flows=case["flows"],
        contacts=case["contacts"],
        ports=min(case["contacts"], 1 << 16),  # a port counts again after an hour
        dest=dest,
        service=_service(flow),
    )
    has_port = "service" in shared and flow["proto"] in WITH_PORTS
    return HostFinding(
        detector,
        round(float(evidence["score"]), 2),
        f"{deed} {_details(case, baseline_seconds)}",
        source if "source" in shared else None,
        dest if "dest" in shared else None,
        int(flow["proto"]) if "service" in shared or "proto" in shared else None,
        int(flow["dest_port"]) if has_port else None,
        int(case["pending"]),
        int(case["first_ns"]),
        int(case["last_ns"]),
        examples,
    )
