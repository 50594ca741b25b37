"""Anomalous flows that no request waits for, written to eve.json as Suricata alerts."""

from __future__ import annotations

import os
import threading
from collections.abc import Sequence
from pathlib import Path

from oddflow.output import Record, json_lines, result_records
from oddflow.service import messages
from oddflow.service.bus import Bus, Delivery, Queue
from oddflow.service.loops import log
from oddflow.service.metrics import Metrics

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


class Alerts:
    def __init__(self, bus: Bus, state: Path, metrics: Metrics) -> None:
        self._bus = bus
        self._path = state / "eve.json"
        self._metrics = metrics
        self._lock = threading.Lock()
        self._written: dict[str, None] = {}  # tickets, oldest first

    def collect(self) -> None:
        """Write the next findings on the bus. They stay there until they are on disk."""
        queues = [Queue.FINDINGS]
        lapsed = self._bus.reclaim(queues)
        for delivery in [lapsed] if lapsed else self._bus.take(queues, 16, WAIT_SECONDS):
            self._collect(delivery)

    def write(self, records: Sequence[Record], model: str) -> None:
        """Append an alert for each record: all of them, or none if the disk is full."""
        lines = json_lines(eve_alert(record, model) for record in records)
        # Opened each time, so that logrotate needs no signal.
        with self._lock, open(self._path, "ab", buffering=0, opener=_private) as file:
            start = file.tell()
            try:
                written = 0
                while written < len(lines):
                    written += file.write(lines[written:])
                os.fsync(file.fileno())
            except OSError:
                file.truncate(start)
                raise
        self._metrics.alerts.inc(len(records))

    def _collect(self, delivery: Delivery) -> None:
        ticket = delivery.message.ticket
        if ticket not in self._written:
            try:
                findings = messages.decode_reply(delivery.message.body)
            except messages.MessageError as error:
                log.error("findings were set aside: %s", error)
                self._bus.finish(delivery, forward=(Queue.SET_ASIDE, delivery.message.body))
                self._metrics.set_aside.labels("unreadable").inc()
                return
            self.write(result_records(findings.results), findings.header.model)
            self._written[ticket] = None
            if len(self._written) > REMEMBERED_BATCHES:
                del self._written[next(iter(self._written))]
        self._bus.finish(delivery)


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o640)
