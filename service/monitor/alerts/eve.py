"""An incident as Suricata's `alert` event."""

from __future__ import annotations

from oddflow.output import Record
from oddflow.service.monitor.alerts.incident import Incident
from oddflow.service.monitor.alerts.wording import SIGNATURES, describe, flow_text

MOST_EXAMPLES = 3
_OF_THE_FLOW = (
    *("flow_id", "community_id", "proto", "src_ip", "src_port", "dest_ip", "dest_port"),
    *("icmp_type", "icmp_code", "vlan", "tunnel_id"),
)


def eve_alert(incident: Incident, occasion: str) -> Record:
    """The top-level fields are its oddest flow's. `occasion` is new, escalation or reminder.

    Suricata's own top-level `direction` is a packet's way within its flow, so the incident's is
    in the metadata, whose values are all arrays of strings.
    """
    said, flow = describe(incident), incident.examples[0].record
    lists = {
        "incident": [said["id"]],
        "occasion": [occasion],
        **{name: [said[name]] for name in ("summary", "flows", "first_seen", "direction")},
        **{name: [said[name]] for name in ("origin", "severity_score", "score")},
        **{f"score_{name}": [score] for name, score in said["scores"].items()},
        "detector": said["detectors"],
        "reason": said["reasons"],
        "example": [flow_text(example.record) for example in incident.examples[:MOST_EXAMPLES]],
        "window": [flow["window"]],
        "model": [said["model"]],
    }
    return {
        "timestamp": said["last_seen"],
        "event_type": "alert",
        **{name: flow[name] for name in _OF_THE_FLOW if name in flow},
        "alert": {
            "action": "allowed",
            "gid": 1,
            "signature_id": said["signature_id"],
            "rev": 1,
            "signature": said["signature"],
            "category": SIGNATURES[said["detectors"][0]][2],
            "severity": said["severity"],
            "metadata": {name: list(map(str, values)) for name, values in lists.items()},
        },
    }
