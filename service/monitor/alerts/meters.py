"""The metrics of incidents and alerts."""

from __future__ import annotations

from oddflow.service.metrics import Metrics
from oddflow.service.monitor.alerts.rules import ALL_DETECTORS

SEVERITIES = (1, 2, 3)


class Meters:
    def __init__(self, metrics: Metrics) -> None:
        labels = "detector", "severity"
        self.incidents = metrics.counter("incidents", "Incidents, when first judged.", *labels)
        self.alerts = metrics.counter("alerts", "Alerts, by the detector that leads.", *labels)
        self.suppressed = metrics.counter(
            "suppressed", "Flows and host findings that a rule held back.", "detector"
        )
        self.open = metrics.gauge("incidents_open", "Incidents that new flows can still join.")
        self.level = metrics.gauge("alert_level", "The severity score that alerts on the tap.")
        self.write_errors = metrics.write_errors
        for what in ("history", "suppressions"):
            self.write_errors.labels(what)
        for detector in ALL_DETECTORS:
            self.suppressed.labels(detector)
            for severity in SEVERITIES:
                self.incidents.labels(detector, severity)
                self.alerts.labels(detector, severity)
