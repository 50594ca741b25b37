"""Prometheus metrics. Each process has one set, and no label holds an address or a port."""

from __future__ import annotations

import collections
import threading
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray
from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    disable_created_metrics,
)
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from oddflow.models.results import DETECTORS, Results
from oddflow.service.bus import Bus, UnavailableError
from oddflow.service.bus.members import ready_workers
from oddflow.service.runtime import bugs, log
from oddflow.traffic.reasons import REASONS

if TYPE_CHECKING:
    from oddflow.traffic.stream import Summary

SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
BATCH_FLOWS = tuple(4**power for power in range(10))
SCORES = (0.25, 0.5, 1.0, 1.5, 2.0, 2.5, 3.0, 3.5, 4.0, 5.0, 6.0, 8.0, 12.0)
NETWORKS = [column for column, name in enumerate(DETECTORS) if name != "neighbours"]
PROTOCOLS = {1: "ICMP", 6: "TCP", 17: "UDP", 58: "IPv6-ICMP", 132: "SCTP"}
PROTOCOL_LABELS = [*PROTOCOLS.values(), "other"]
_LABEL_OF_PROTOCOL = np.full(256, len(PROTOCOLS))
_LABEL_OF_PROTOCOL[list(PROTOCOLS)] = range(len(PROTOCOLS))
# Why there is no result: a full buffer, a batch that was given up on, a producer that stopped
# waiting, or a bus that lost it. The labels are as they were released.
SHED, DEAD_LETTER, ABANDONED, LOST = "shed", "set_aside", "abandoned", "lost"


class Metrics:
    def __init__(self, bus: Bus) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self.registry.register(_BusCollector(bus))
        self.registry.register(_BugCollector())
        self._scores = _ScoreHistogram()
        self.registry.register(self._scores)

        self.packets = self.counter("packets", "Packets read.")
        self.used = self.counter("packets_in_flows", "Packets that joined a flow.")
        self.skipped = self.counter("packets_skipped", "Packets that joined no flow.", "reason")
        for reason in REASONS.values():
            self.skipped.labels(reason)
        self.flows = FlowCounters(self)
        self.early = self.counter("heads_early", "Heads sent early, as their pool was full.")
        self.lost_windows = self.counter("windows_unfinished", "Windows given up by a full pool.")
        self.evicted = self.counter("flows_evicted", "Open flows dropped from a full table.")
        self.resent = self.counter("batches_resent", "Batches that the bus had lost.")

        self.scored = self.counter("flows_scored", "Flows scored.", "protocol")
        self.windows_scored = self.counter("windows_scored", "Later windows of long flows scored.")
        self.window_anomalies = self.counter("window_anomalies", "Anomalous later windows.")
        self.degraded = self.counter(
            "flows_without_networks", "Tap flows that the networks had no time for."
        )
        self.anomalies = self.counter(
            "anomalies", "Anomalous flows, by the detector that scored highest.",
            "detector", "protocol",
        )  # fmt: skip
        for protocol in PROTOCOL_LABELS:
            self.scored.labels(protocol)
            for detector in DETECTORS:
                self.anomalies.labels(detector, protocol)
        self.reclaimed = self.counter("batches_reclaimed", "Batches taken up for another try.")
        self.set_aside = self.counter("batches_set_aside", "Batches given up on.", "reason")
        self.lag = self.histogram(
            "queue_lag_seconds", "From sending a batch to a worker taking it.", SECONDS, "queue"
        )
        self.batch_flows = self.histogram(
            "batch_flows", "Flows in one call of the model.", BATCH_FLOWS
        )
        self.batch_seconds = self.histogram("batch_seconds", "One call of the model.", SECONDS)
        self.models_refused = self.counter("models_refused", "Damaged or unfit models.")
        self.model = self.gauge("model_info", "The model in use.", "model", "preset", "device")

        self.requests = self.histogram(
            "score_request_seconds", "POST /score, up to its reply.", SECONDS, "status"
        )
        self.streams = self.gauge("streams_open", "Chunk streams.")
        self.streams_flushed = self.counter("streams_flushed", "Streams flushed to alerts.")
        self.write_errors = self.counter("write_errors", "Failed writes of state.", "what")

    def count_scored(self, results: Results) -> None:
        """Each flow counts once, by its head. Later windows have counters of their own."""
        first, odd = results.flows["window"] == 0, results.anomalous == 1
        self.windows_scored.inc(int((~first).sum()))
        self.window_anomalies.inc(int((odd & ~first).sum()))
        self._scores.observe(results.score[first & np.isfinite(results.score)])
        self.degraded.inc(int((np.isnan(results.scores[:, NETWORKS]).all(axis=1) & first).sum()))
        labels = _LABEL_OF_PROTOCOL[results.flows["proto"]]
        for label, flows in enumerate(np.bincount(labels[first]).tolist()):
            self.scored.labels(PROTOCOL_LABELS[label]).inc(flows)
        odd &= first
        leaders = np.nan_to_num(results.scores[odd], nan=-np.inf).argmax(axis=1)
        pairs = collections.Counter(zip(leaders.tolist(), labels[odd].tolist(), strict=True))
        for (leader, label), flows in pairs.items():
            self.anomalies.labels(DETECTORS[leader], PROTOCOL_LABELS[label]).inc(flows)

    def counter(self, name: str, text: str, *labels: str) -> Counter:
        return Counter(f"oddflow_{name}_total", text, labels, registry=self.registry)

    def gauge(self, name: str, text: str, *labels: str) -> Gauge:
        return Gauge(f"oddflow_{name}", text, labels, registry=self.registry)

    def histogram(
        self, name: str, text: str, buckets: tuple[float, ...], *labels: str
    ) -> Histogram:
        return Histogram(f"oddflow_{name}", text, labels, buckets=buckets, registry=self.registry)


class Refusals:
    """Logs and counts the refusal of a model once, however often it is tried."""

    def __init__(self, metrics: Metrics) -> None:
        self._counter = metrics.models_refused
        self.reasons: list[str] = []  # the last few, since a model was accepted

    def add(self, error: Exception) -> None:
        if (reason := str(error)) not in self.reasons:
            log.error("a model was refused: %s", reason)
            self._counter.inc()
            self.reasons = [*self.reasons[-2:], reason]

    def clear(self) -> None:
        self.reasons = []


class TrafficMeter:
    """Turns the running totals of one capture into increments of the process's counters."""

    def __init__(self, metrics: Metrics) -> None:
        self._metrics = metrics
        self._seen: dict[Counter, int] = {}

    def update(self, summary: Summary) -> None:
        totals = self._totals(summary)
        for counter, total in totals.items():
            counter.inc(total - self._seen.get(counter, 0))
        self._seen |= totals

    def start_from(self, summary: Summary) -> None:
        """Leave out what an earlier process has counted."""
        self._seen = self._totals(summary)

    def _totals(self, summary: Summary) -> dict[Counter, int]:
        metrics = self._metrics
        totals = {
            metrics.packets: summary.packets,
            metrics.used: summary.packets_in_flows,
            metrics.early: summary.early_heads,
            metrics.lost_windows: summary.lost_windows,
            metrics.evicted: summary.evicted_flows,
        }
        return totals | {metrics.skipped.labels(why): n for why, n in summary.skipped.items()}


class _ScoreHistogram(Collector):
    """The library's histogram takes one value at a time, which is too slow for every flow."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._counts = np.zeros(len(SCORES) + 1, np.int64)
        self._sum = 0.0

    def observe(self, scores: NDArray[np.float32]) -> None:
        counts = np.bincount(np.searchsorted(SCORES, scores), minlength=len(self._counts))
        with self._lock:
            self._counts += counts
            self._sum += float(scores.sum(dtype=np.float64))

    def collect(self) -> Iterator[Metric]:
        with self._lock:
            counts, total = self._counts.cumsum().tolist(), self._sum
        buckets = list(zip([*map(str, SCORES), "+Inf"], counts, strict=True))
        yield HistogramMetricFamily("oddflow_score", "Scores of flows.", buckets, total)


class _BugCollector(Collector):
    def collect(self) -> Iterator[Metric]:
        """One series from the start, so that Prometheus sees the first bug as an increase."""
        text = "Errors in oddflow's own code. The log has their tracebacks."
        yield CounterMetricFamily("oddflow_internal_errors", text, bugs.count)


class _BusCollector(Collector):
    def __init__(self, bus: Bus) -> None:
        self._bus = bus

    def collect(self) -> Iterator[Metric]:
        up = 0
        with suppress(UnavailableError):
            depths = GaugeMetricFamily(
                "oddflow_queue_batches", "Batches that are not finished.", labels=["queue"]
            )
            for queue, depth in self._bus.depths().items():
                depths.add_metric([queue], depth)
            yield depths
            yield GaugeMetricFamily(
                "oddflow_workers", "Ready workers.", len(ready_workers(self._bus))
            )
            up = 1
        yield GaugeMetricFamily("oddflow_bus_up", "Whether the bus answers.", up)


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
    """A producer's: every flow that it takes in has a result, is dropped, is open or waits."""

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
