"""Reads the incidents and packets of a version-1 history."""

from __future__ import annotations

from typing import Any

import numpy as np
import orjson

from oddflow.incidents.incident import Incident
from oddflow.incidents.leads import time_of
from oddflow.service.monitor.packets import FlowKey, flow_keys, pack_head
from oddflow.traffic.heads import HEAD_PACKETS, PACKET, Heads
from oddflow.traffic.names.namer import with_labels
from oddflow.traffic.records import PROTOCOL_NAMES
from oddflow.traffic.storage import FLOW_V1, check_packets, upgrade_flows

# Version 1 stored what it needed to go on with an incident, and worded it when asked. These are
# the numbers and words that it used.
_ODD_SCORE = 3.0
_MAX_REASONS = 6
_NO_PORT = -1
_SIGNATURES = {
    "fan_out": (1_900_004, "scan or sweep"),
    "rate": (1_900_005, "flood of connections"),
    "beacon": (1_900_006, "regular connections"),
    "disenmamba": (1_900_001, "anomalous flow"),
    "freeup": (1_900_002, "anomalous flow"),
    "neighbours": (1_900_003, "anomalous flow"),
}

Json = dict[str, Any]


def packets_of(packed: bytes) -> tuple[FlowKey, bytes]:
    """Packed again, which masks their credentials."""
    text, data = packed.split(b"\n", 1)
    flow, packets = np.zeros(1, FLOW_V1), np.zeros((1, HEAD_PACKETS), PACKET)
    for array, fields in zip((flow, packets), orjson.loads(text), strict=True):
        for name, values in fields.items():
            array[name] = values
    check_packets(head := Heads(upgrade_flows(flow), packets, np.frombuffer(data, np.uint8).copy()))
    return flow_keys(head)[0], pack_head(with_labels(head))


def incident_of(body: bytes) -> Incident:
    old = orjson.loads(body)
    src_ip, dest_ip, proto, port = old["subject"]
    odd = [example["record"] for example in old["examples"] if example["evidence"]]
    reports = [
        report for report in old["reports"].values() if report["detector"] not in old["muted"]
    ]
    reports.sort(key=lambda report: -report["score"])
    shared = {
        "first_seen": time_of(old["first_ns"]),
        "last_seen": time_of(old["last_ns"]),
        "proto": None if proto is None else PROTOCOL_NAMES[proto],
        "src_ip": src_ip,
        "dest_ip": dest_ip,
        "dest_port": None if port == _NO_PORT else port,
        "flows": max([old["odd_flows"], *(report["flows"] for report in reports)]),
    }
    of_hosts = {report["detector"]: report["score"] for report in reversed(reports)}
    peaks, flagging = _flow_scores(odd, old["muted"])
    peak = max((record["score"] for record in odd), default=0.0)
    detectors = [*(name for name in _SIGNATURES if name in of_hosts), *flagging]
    if old["kind"] != "probe" and of_hosts.get("rate", peak) < peak:
        detectors.sort(key=lambda name: name == "rate")
    detectors = detectors or [old["last_leader"]]
    signature_id, title = _SIGNATURES[detectors[0]]
    return Incident(
        **shared,
        **{name: old[name] for name in ("id", "direction", "origin", "verdict", "model")},
        severity=1 if old["rank"] >= 12 else 2 if old["rank"] >= 7 else 3,
        severity_score=old["rank"],
        score=max([peak, *of_hosts.values()]),
        scores=of_hosts | peaks,
        detectors=detectors,
        signature=f"ODDFLOW {title} ({detectors[0]})",
        signature_id=signature_id,
        summary=_summary(old, shared, of_hosts),
        host=src_ip or dest_ip,
        hosts=[src_ip or dest_ip] if src_ip or dest_ip else [],
        reasons=_reasons([_report_text(report, src_ip) for report in reports], odd),
        alerted=old["told"] is not None,
        examples=[example["record"] for example in old["examples"]],
    )


def _flow_scores(odd: list[Json], muted: list[str]) -> tuple[dict[str, float], list[str]]:
    """Each detector's highest score, and those that flagged a flow, the highest first."""
    peaks, flagging = dict[str, float](), set[str]()
    for record in odd:
        scores = {name: score for name, score in record["scores"].items() if score is not None}
        for name in [name for name in scores if name not in muted]:
            peaks[name] = max(scores[name], peaks.get(name, scores[name]))
            if scores[name] > _ODD_SCORE or scores[name] == max(scores.values()):
                flagging.add(name)
    return peaks, sorted(flagging, key=lambda name: (-peaks[name], name))


def _report_text(report: Json, src_ip: str | None) -> str:
    source = "" if report["source"] in (None, src_ip) else f"{report['source']} "
    return f"{source}{report['text']}"


def _reasons(texts: list[str], odd: list[Json]) -> list[str]:
    fields: set[str] = set()
    for record in odd:
        texts += [reason["text"] for reason in record["reasons"] if reason["field"] not in fields]
        fields |= {reason["field"] for reason in record["reasons"]}
    return list(dict.fromkeys(texts))[:_MAX_REASONS]


def _summary(old: Json, shared: Json, of_hosts: dict[str, float]) -> str:
    src_ip, dest_ip, proto, port = old["subject"]
    noun = "probe" if old["kind"] == "probe" and None in old["subject"] else "flow"
    words = [
        *(f"{shared['flows']:,}", "" if of_hosts else "odd", shared["proto"]),
        noun if shared["flows"] == 1 else f"{noun}s",
        f"from {src_ip or 'many hosts'} to {dest_ip or 'many hosts'}",
    ]
    ports = {_NO_PORT: "", None: "many ports"}.get(port, f"port {port}")
    parts = [" ".join(filter(None, words)), "many protocols" if proto is None else ports]
    return ", ".join(filter(None, [*parts, "at regular times" if "beacon" in of_hosts else ""]))
