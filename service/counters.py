"""A producer's counters: every flow that it takes in has a result, is dropped, is open or waits."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from oddflow.service.metrics import Metrics

# Why there is no result: a full buffer, a batch that was given up on, a producer that stopped
# waiting, or a bus that lost it. The labels are as they were released.
SHED, DEAD_LETTER, ABANDONED, LOST = "shed", "set_aside", "abandoned", "lost"


class Count(NamedTuple):
    """What a batch holds."""

    flows: int = 0
    windows: int = 0
    records: int = 0

    @staticmethod
    def of(flows: NDArray[np.void]) -> Count:
        windows = int(np.count_nonzero(flows["window"]))
        return Count(len(flows) - windows, windows)


class FlowCounters:
    def __init__(self, metrics: Metrics) -> None:
        counter, gauge = metrics.counter, metrics.gauge
        self._flows = counter("flows", "Flows taken in.")
        self._windows = counter("windows", "Later windows of long flows taken in.")
        self._records = counter("records", "Flow records taken in.")
        self._open = gauge("flows_open", "Flows whose head is still to come.")
        self._waiting = gauge("flows_waiting", "Flows whose head awaits its result.")
        self._results = counter("results", "Flows whose result came back.")
        self._results_lost = counter("results_lost", "Results that never reached the monitor.")
        self._dropped = (
            counter("flows_dropped", "Flows that got no result.", "reason"),
            counter("windows_dropped", "Later windows that got no result.", "reason"),
            counter("records_dropped", "Flow records that never reached the monitor.", "reason"),
        )
        for reason in (SHED, DEAD_LETTER, ABANDONED):
            self.drop(Count(), reason)
        self.lose(Count(), LOST)

    def open(self, flows: int) -> None:
        self._flows.inc(flows)
        self._open.inc(flows)

    def enter(self, count: Count) -> None:
        """These now wait. Their flows were opened before."""
        self._open.dec(count.flows)
        self._waiting.inc(count.flows)
        self._windows.inc(count.windows)
        self._records.inc(count.records)

    def answer(self, count: Count) -> None:
        self._waiting.dec(count.flows)
        self._results.inc(count.flows)

    def drop(self, count: Count, reason: str) -> None:
        """These waited in vain."""
        self._waiting.dec(count.flows)
        for counter, number in zip(self._dropped, count, strict=True):
            counter.labels(reason).inc(number)

    def lose(self, count: Count, reason: str) -> None:
        """These were on the monitor's queue, so the flows have been counted as answered."""
        self._results_lost.inc(count.flows)
        self._dropped[-1].labels(reason).inc(count.records)
