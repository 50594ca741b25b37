"""The capture worker for files: captures in, batches of flow heads onto the bus."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from oddflow.captures import CaptureReader
from oddflow.errors import OddflowError
from oddflow.service.bus import Bus, Queue
from oddflow.service.bus.findings import Origin
from oddflow.service.bus.producer import Pipeline
from oddflow.service.bus.summary import Tally
from oddflow.service.bus.workers import Fleet
from oddflow.service.metrics import Metrics, TrafficMeter
from oddflow.service.runtime import log, persist
from oddflow.traffic.options import TrafficOptions

FILE_PATIENCE_SECONDS = 60.0
# How long a worker that was told to stop keeps trying to put its last flows on the bus.
FLUSH_SECONDS = 15.0


class CaptureWorker:
    """`patience` is how long it outlasts the absence of the bus or of every scoring worker."""

    def __init__(
        self,
        bus: Bus,
        metrics: Metrics,
        paths: Sequence[Path],
        options: TrafficOptions,
        patience: float | None = None,
    ) -> None:
        self._bus = bus
        self._metrics = metrics
        self._reader = CaptureReader(paths, options)
        self._patience = FILE_PATIENCE_SECONDS if patience is None else patience

    def run(self, stop: threading.Event) -> dict[str, Any]:
        """Returns a summary when every flow is scored, or is on the bus after `stop`."""
        fleet = persist(lambda: Fleet.on(self._bus), self._patience, stop)
        self._reader.options = replace(self._reader.options, snap_bytes=fleet.snap_bytes)
        pipeline = Pipeline(
            self._bus,
            self._metrics,
            self._reader.read(stop, TrafficMeter(self._metrics).update),
            lane=Queue.FILE,
            snap_bytes=fleet.snap_bytes,
            patience=self._patience,
            origin=Origin.FILE,
        )
        log.info("capturing for model %s", fleet.newest.model)
        tally = Tally(fleet.newest.model, fleet.newest.card["calibrated"])
        failed = 0
        for reply in pipeline.replies(stop.is_set):
            if reply.header.error:
                log.error(reply.header.error)
                failed += 1
            else:
                tally.add(reply.results, reply.header.model)

        persist(pipeline.hand_over, FLUSH_SECONDS)
        summary = tally.summary(self._reader.summary())
        if stop.is_set():
            summary["anomalous"] = None
            summary["notes"].append("Stopped. The flows that were open are on the bus.")
        if failed:
            raise OddflowError(f"{failed} batches could not be scored; see the workers' logs")
        return summary
