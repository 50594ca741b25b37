"""An incident in words and plain fields. No text here holds bytes from a payload."""

from __future__ import annotations

from datetime import UTC, datetime, timedelta

from oddflow.output import Record
from oddflow.service.monitor.alerts.incident import Incident
from oddflow.service.monitor.alerts.severity import severity_of
from oddflow.service.monitor.alerts.subjects import NO_PORT, OVERFLOW, PROBE
from oddflow.traffic.records import PROTOCOL_NAMES

MOST_REASONS = 6
_BAD_TRAFFIC = "Potentially Bad Traffic"
# Rules in a SIEM match on these, so they never change. 1000000 to 1999999 is for local rules.
# The categories are among Suricata's own.
SIGNATURES = {
    "disenmamba": (1_900_001, "anomalous flow", _BAD_TRAFFIC),
    "freeup": (1_900_002, "anomalous flow", _BAD_TRAFFIC),
    "neighbours": (1_900_003, "anomalous flow", _BAD_TRAFFIC),
    "fan_out": (1_900_004, "scan or sweep", "Detection of a Network Scan"),
    "rate": (1_900_005, "flood of connections", "Attempted Denial of Service"),
    "beacon": (1_900_006, "regular connections", _BAD_TRAFFIC),
}
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def describe(incident: Incident) -> Record:
    """The fields of the API's reply, but for the examples."""
    subject, detectors = incident.subject, incident.detectors() or [incident.last_leader]
    number, name, _ = SIGNATURES[detectors[0]]
    return {
        "id": incident.id,
        "first_seen": timestamp(incident.first_ns),
        "last_seen": timestamp(incident.last_ns),
        "severity": severity_of(incident.rank),
        "severity_score": incident.rank,
        "score": incident.score(),
        "scores": incident.host_scores() | _peaks(incident),
        "detectors": detectors,
        "signature": f"ODDFLOW {name} ({detectors[0]})",
        "signature_id": number,
        "summary": _summary(incident),
        "direction": incident.direction,
        "origin": incident.origin.value,
        "proto": None if subject.proto is None else PROTOCOL_NAMES[subject.proto],
        "src_ip": subject.src_ip,
        "dest_ip": subject.dest_ip,
        "dest_port": None if subject.dest_port == NO_PORT else subject.dest_port,
        "flows": incident.flows,
        "reasons": _reasons(incident),
        "alerted": incident.told is not None,
        "verdict": incident.verdict,
        "model": incident.model,
    }


def timestamp(time_ns: int) -> str:
    return f"{_EPOCH + timedelta(microseconds=time_ns // 1000):%Y-%m-%dT%H:%M:%S.%f%z}"


def flow_text(record: Record) -> str:
    source, dest = (_end(record[f"{end}_ip"], record.get(f"{end}_port")) for end in ("src", "dest"))
    return f"{record['timestamp']} {record['proto']} {source} -> {dest}"


def _end(address: str, port: int | None) -> str:
    if port is None:
        return address
    return f"[{address}]:{port}" if ":" in address else f"{address}:{port}"


def _peaks(incident: Incident) -> dict[str, float]:
    peaks: dict[str, float] = {}
    for example in incident.examples:
        for name, score in example.record["scores"].items() if example.evidence else ():
            if score is not None and name not in incident.muted:
                peaks[name] = max(score, peaks.get(name, score))
    return peaks


def _summary(incident: Incident) -> str:
    source, dest, proto, port = incident.subject
    flows, protocol = incident.flows, "" if proto is None else f"{PROTOCOL_NAMES[proto]} "
    odd = "" if incident.host_scores() else "odd "
    noun = ("probe" if incident.kind == PROBE and incident.subject.wide else "flow") + (
        "" if flows == 1 else "s"
    )
    text = f"{flows:,} {odd}{protocol}{noun} from {source or 'many hosts'} "
    text += f"to {dest or 'many hosts'}"
    if incident.kind == OVERFLOW:
        return f"{text}, too many at once to tell apart"
    if proto is None:
        text += ", many protocols"
    elif port != NO_PORT:
        text += ", many ports" if port is None else f", port {port}"
    if "beacon" in incident.host_scores():
        text += ", at regular times"
    return text if flows else f"{text}: later packets made them look normal"


def _reasons(incident: Incident) -> list[str]:
    """The host detectors' words, the oddest flow's reasons, then one for each further field."""
    texts, fields = incident.texts(), set[str]()
    for example in incident.examples:
        reasons = example.record["reasons"] if example.evidence else []
        texts += [reason["text"] for reason in reasons if reason["field"] not in fields]
        fields |= {reason["field"] for reason in reasons}
    return list(dict.fromkeys(texts))[:MOST_REASONS]
