"""The alert that shows whether an output works."""

import time

import numpy as np

from oddflow.output import Record
from oddflow.traffic.heads import FLOW
from oddflow.traffic.protocols import UDP
from oddflow.traffic.records import flow_records

SIGNATURE_ID = 1_900_000
_OF_THE_FLOW = (
    *("timestamp", "flow_id", "community_id", "proto"),
    *("src_ip", "src_port", "dest_ip", "dest_port"),
)


def trial_event(console_url: str = "") -> Record:
    """Its addresses are those set aside for documentation, so no rule can block a real host."""
    flow = np.zeros(1, FLOW)
    flow["start_ns"], flow["flow_id"], flow["ip_version"], flow["proto"] = time.time_ns(), 1, 4, UDP
    flow["src_ip"][0, :4], flow["src_port"] = (192, 0, 2, 1), 49152
    flow["dest_ip"][0, :4], flow["dest_port"] = (198, 51, 100, 1), 9
    [record] = flow_records(flow)
    metadata = {"reason": ["sent by `oddflow test-alert`; no such flow was seen"]}
    alert = {
        "action": "allowed",
        "gid": 1,
        "signature_id": SIGNATURE_ID,
        "rev": 1,
        "signature": "ODDFLOW test alert",
        "category": "Not Suspicious Traffic",
        "severity": 3,
        "metadata": metadata | ({"link": [f"{console_url}/#/incidents"]} if console_url else {}),
    }
    return {**{name: record[name] for name in _OF_THE_FLOW}, "event_type": "alert", "alert": alert}
