"""Models that a worker or a gateway would not use."""

from __future__ import annotations

from weakref import WeakKeyDictionary

from prometheus_client import Counter

from oddflow.service.metrics import Metrics
from oddflow.service.runtime import log

# In `oddflow serve` both roles count into one set of metrics.
_counters: WeakKeyDictionary[Metrics, Counter] = WeakKeyDictionary()


class Refusals:
    """Logs and counts a refusal once, however often the model is tried."""

    def __init__(self, metrics: Metrics) -> None:
        if metrics not in _counters:
            _counters[metrics] = metrics.counter("models_refused", "Damaged or unfit models.")
        self._counter = _counters[metrics]
        self.reasons: list[str] = []  # since a model was last accepted

    def add(self, error: Exception) -> None:
        if (reason := str(error)) not in self.reasons:
            log.error("a model was refused: %s", reason)
            self._counter.inc()
            self.reasons = [*self.reasons[-2:], reason]

    def clear(self) -> None:
        self.reasons = []
