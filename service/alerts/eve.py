"""Anomalous flows that no request waits for, written to eve.json as Suricata alerts."""

from __future__ import annotations

from oddflow.output import Record

# Rules in a SIEM match on these, so they never change. 1000000 to 1999999 is for local rules.
SIGNATURE_IDS = {"disenmamba": 1_900_001, "freeup": 1_900_002, "neighbours": 1_900_003}
SEVERITY = 2
WAIT_SECONDS = 0.25
# A batch can come twice when its producer could not tell whether the first sending worked.
REMEMBERED_BATCHES = 65_536


def eve_alert(record: Record, model: str) -> Record:
    """Suricata's `alert` event. The values in its metadata are arrays of strings."""
    flow = dict(record)
    del flow["anomalous"]
    scores = {name: score for name, score in flow.pop("scores").items() if score is not None}
    detector = max(scores, key=scores.__getitem__)
    metadata = {
        "score": [str(flow.pop("score"))],
        **{f"score_{name}": [str(score)] for name, score in scores.items()},
        "reason": [reason["text"] for reason in flow.pop("reasons")],
        "window": [str(flow.pop("window"))],
        "model": [model],
    }
    alert = {
        "action": "allowed",
        "gid": 1,
        "signature_id": SIGNATURE_IDS[detector],
        "rev": 1,
        "signature": f"ODDFLOW anomalous flow ({detector})",
        "category": "Potentially Bad Traffic",
        "severity": SEVERITY,
        "metadata": metadata,
    }
    return {**flow, "event_type": "alert", "alert": alert}
