"""`oddflow capture FILE...`: the flows of captures onto the bus, and a summary of their results."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from oddflow.captures import CaptureReader
from oddflow.errors import OddflowError
from oddflow.output import ResultSummary
from oddflow.prefetch import Prefetch
from oddflow.service.bus import Bus, Queue
from oddflow.service.bus.members import Workers
from oddflow.service.bus.messages import SNAP_BYTES, Origin
from oddflow.service.bus.producer import Producer, segments
from oddflow.service.capture.tap import FLUSH_SECONDS
from oddflow.service.metrics import Metrics, TrafficMeter
from oddflow.service.runtime import log, retry
from oddflow.traffic.options import TrafficOptions

PATIENCE_SECONDS = 60.0


def read_files(
    bus: Bus,
    metrics: Metrics,
    paths: Sequence[Path],
    traffic: TrafficOptions,
    sensor: str,
    patience: float | None,
    stop: threading.Event,
) -> dict[str, Any]:
    """Returns a summary when every flow is scored, or is on the bus after `stop`.

    `patience` is how long it outlasts the absence of the bus or of every scoring worker.
    """
    reader = CaptureReader(paths, replace(traffic, snap_bytes=SNAP_BYTES, records=True))
    patience = PATIENCE_SECONDS if patience is None else patience
    worker = retry(lambda: Workers.on(bus), patience, stop).newest
    log.info("capturing for model %s", worker.model)
    feed = Prefetch(segments(reader.steps(stop, TrafficMeter(metrics).update), reader.take_records))
    producer = Producer(
        bus, metrics, feed, Queue.FILE, Origin.FILE, patience=patience, sensor=sensor
    )
    results = ResultSummary(worker.model, worker.card.calibrated)
    for reply in producer.replies(stop.is_set):
        results.add(reply.results, reply.model)
    producer.hand_over(FLUSH_SECONDS)
    if producer.failures:
        raise OddflowError(
            f"{producer.failures} batches could not be scored; see the workers' logs"
        )
    summary = results.summary(reader.summary())
    if stop.is_set():
        summary["anomalous"] = None
        summary["notes"].append("Stopped. The flows that were open are on the bus.")
    return summary
