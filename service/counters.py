"""A producer's books: every flow that it takes in is answered, dropped, open or waiting."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from oddflow.traffic.heads import is_flow, is_window

if TYPE_CHECKING:
    from oddflow.service.metrics import Metrics

SHED, SET_ASIDE = DROP_REASONS = ("shed", "set_aside")


class Count(NamedTuple):
    """Heads, by kind."""

    flows: int = 0
    windows: int = 0
    provisional: int = 0

    @staticmethod
    def of(flows: NDArray[np.void]) -> Count:
        final, windows = int(is_flow(flows).sum()), int(is_window(flows).sum())
        return Count(final, windows, len(flows) - final - windows)


class Books:
    def __init__(self, metrics: Metrics) -> None:
        self._flows = metrics.counter("flows", "Flows taken in.")
        self._windows = metrics.counter("windows", "Later windows of long flows taken in.")
        self._provisional = metrics.counter("provisional", "Provisional heads taken in.")
        self._open = metrics.gauge("flows_open", "Flows whose final head is still to come.")
        self._waiting = metrics.gauge("flows_waiting", "Flows whose final head awaits its result.")
        self._results = metrics.counter("results", "Flows whose final result came back.")
        self._dropped = [
            metrics.counter("flows_dropped", "Flows that got no final result.", "reason"),
            metrics.counter("windows_dropped", "Later windows that got no result.", "reason"),
            metrics.counter("provisional_dropped", "Provisional heads with no result.", "reason"),
        ]
        for counter in self._dropped:
            for reason in DROP_REASONS:
                counter.labels(reason)

    def open(self, flows: int) -> None:
        self._flows.inc(flows)
        self._open.inc(flows)

    def enter(self, count: Count) -> None:
        """These heads, of flows that were opened before, now wait."""
        self._open.dec(count.flows)
        self._waiting.inc(count.flows)
        self._windows.inc(count.windows)
        self._provisional.inc(count.provisional)

    def settle(self, count: Count, reason: str | None = None) -> None:
        """These heads got their results or, with a reason, never will."""
        self.leave(count)
        if reason is None:
            self._results.inc(count.flows)
        else:
            for counter, heads in zip(self._dropped, count, strict=True):
                counter.labels(reason).inc(heads)

    def leave(self, count: Count) -> None:
        """These heads stay on the bus, and this process no longer waits for their results."""
        self._waiting.dec(count.flows)
