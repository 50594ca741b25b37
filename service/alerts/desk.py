"""Takes findings, keeps incidents, and sends those that are worth an alert."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from oddflow.models.hosts.finding import HostFinding
from oddflow.output import Record, result_records
from oddflow.service.alerts.eve import eve_alert
from oddflow.service.alerts.feedback import Feedback
from oddflow.service.alerts.options import AlertOptions
from oddflow.service.findings import Findings
from oddflow.service.metrics import Metrics
from oddflow.traffic.heads import Heads


class AlertDesk:
    def __init__(
        self, state: Path, metrics: Metrics, options: AlertOptions, send: Callable[[Record], None]
    ) -> None:
        """Touches no file: the state folder is this process's only inside `running`."""
        self._send = send

    @contextmanager
    def running(self) -> Iterator[None]:
        yield

    def observe(self, findings: Findings, of_hosts: Sequence[HostFinding]) -> None:
        """The batch is acknowledged when this returns. A full disk is no error here."""
        for record in result_records(findings.results):
            if record["anomalous"]:
                self._send(eve_alert(record, findings.model))

    def feedback(self) -> Feedback:
        return Feedback(Heads.empty(), lambda flows: np.zeros(len(flows), bool), [])
