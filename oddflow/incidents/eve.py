"""An alert as Suricata's `alert` event."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import Any

from oddflow.incidents.engine import Alert, Digest
from oddflow.incidents.incident import Incident, timestamp
from oddflow.incidents.leads import time_of
from oddflow.incidents.signatures import DIGEST, SIGNATURES, Signature

MAX_EXAMPLES, MAX_DIGESTED = 3, 50
_OF_THE_FLOW = (
    *("flow_id", "community_id", "proto", "src_ip", "src_port", "dest_ip", "dest_port"),
    *("icmp_type", "icmp_code", "vlan", "tunnel_id", "app_proto"),
)
_TOTALS = ("pkts_toserver", "pkts_toclient", "bytes_toserver", "bytes_toclient")
_NAMED = {"http": "hostname", "tls": "sni", "quic": "sni"}
# A text may quote a name that its incident does not list. An address has no letter after a dot.
_DOMAIN = re.compile(r"[\w.-]*\w\.[^\W\d][\w-]*(?:\.[\w-]+)*")

Event = dict[str, Any]


def eve_event(alert: Alert | Digest, sensor: str = "", console_url: str = "") -> Event:
    """The top-level fields are those of the incident's first example.

    Suricata's own top-level `direction` is a packet's way within its flow, so the incident's is
    in the metadata, whose values are all arrays of strings.
    """
    if isinstance(alert, Digest):
        return _digest(alert, sensor, console_url)
    incident, flow = alert.incident, alert.incident.examples[0]
    technique = [incident.technique] if incident.technique else []
    facts = incident.model_dump(mode="json", exclude={"evidence", "timeline", "examples"})
    singles = ("summary", "flows", "first_seen", "direction", "origin", "severity_score", "score")
    metadata: dict[str, Iterable[Any]] = {
        "incident": [incident.id],
        "occasion": [alert.occasion],
        **{name: [facts[name]] for name in (*singles, "bytes_toserver", "bytes_toclient")},
        **{f"score_{name}": [score] for name, score in incident.scores.items()},
        "detector": incident.detectors,
        "reason": incident.reasons,
        "example": map(_flow_text, incident.examples[:MAX_EXAMPLES]),
        "window": [flow["window"]],
        "model": [incident.model],
        "host": incident.hosts,
        "name": incident.names,
        "mitre_technique_id": [each.id for each in technique],
        "mitre_technique_name": [each.name for each in technique],
        "link": [f"{console_url}/#/incidents/{incident.id}"] * bool(console_url),
    }
    fields = {name: flow[name] for name in _OF_THE_FLOW if flow.get(name) is not None}
    if flow.get("pkts_toserver") is not None:
        fields["flow"] = {name: flow[name] for name in _TOTALS} | {"start": flow["timestamp"]}
    signature = SIGNATURES[incident.detectors[0]]._replace(text=incident.signature)
    event = _event(facts["last_seen"], sensor, signature, incident.severity, metadata)
    return event | fields | _name_field(flow)


def without_names(incident: Incident, own_names: Iterable[str]) -> Incident:
    """For outputs that must not learn which domains people visit, or their hosts' names."""
    flows = [flow.get("name") for flow in incident.examples]
    names = {*incident.names, *own_names, *filter(None, flows)}
    names |= {each.peer for each in incident.evidence if each.name and each.peer}

    def blank(text: str) -> str:
        text = _DOMAIN.sub("[name]", text)
        for name in sorted(names, key=len, reverse=True):
            text = re.sub(rf"(?<!\w){re.escape(name)}(?!\w)", "[name]", text)
        return text

    return incident.model_copy(
        update={
            "summary": blank(incident.summary),
            "reasons": list(map(blank, incident.reasons)),
            "names": [],
            "examples": [flow | {"name": None} for flow in incident.examples],
        }
    )


def _digest(digest: Digest, sensor: str, console_url: str) -> Event:
    count = len(digest.summaries)
    metadata: dict[str, Iterable[Any]] = {
        "occasion": ["digest"],
        "summary": [f"{count:,} more incident{'s' * (count > 1)} passed the day's ceiling"],
        "incident": list(digest.summaries)[:MAX_DIGESTED],
        "reason": list(digest.summaries.values())[:MAX_DIGESTED],
        "link": [f"{console_url}/#/incidents"] * bool(console_url),
    }
    signature = DIGEST._replace(text=f"ODDFLOW {DIGEST.text}")
    return _event(timestamp(time_of(digest.time_ns)), sensor, signature, 3, metadata)


def _event(
    time: str,
    sensor: str,
    signature: Signature,
    severity: int,
    metadata: Mapping[str, Iterable[Any]],
) -> Event:
    lists = {name: list(map(str, values)) for name, values in metadata.items()}
    return {
        "timestamp": time,
        "event_type": "alert",
        **({"host": sensor} if sensor else {}),
        "alert": {
            "action": "allowed",
            "gid": 1,
            "signature_id": signature.id,
            "rev": 1,
            "signature": signature.text,
            "category": signature.category,
            "severity": severity,
            "metadata": {
                name: values for name, values in lists.items() if values or name == "reason"
            },
        },
    }


def _name_field(flow: Event) -> Event:
    name, protocol = flow.get("name"), flow.get("app_proto")
    if name and protocol == "dns":
        return {"dns": {"version": 3, "type": "request", "queries": [{"rrname": name}]}}
    return {protocol: {_NAMED[protocol]: name}} if name and protocol in _NAMED else {}


def _flow_text(flow: Event) -> str:
    source, dest = (_end(flow[f"{end}_ip"], flow.get(f"{end}_port")) for end in ("src", "dest"))
    return f"{flow['timestamp']} {flow['proto']} {source} -> {dest}"


def _end(address: str, port: int | None) -> str:
    if port is None:
        return address
    return f"[{address}]:{port}" if ":" in address else f"{address}:{port}"
