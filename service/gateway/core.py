"""The gateway without its routes: admission, requests in threads, and background work."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from oddflow.models.results import Thresholds
from oddflow.service.bus import MONITORED_QUEUES, Bus, OverloadError, Queue, UnavailableError
from oddflow.service.bus.control import ControlReader
from oddflow.service.bus.members import Workers
from oddflow.service.bus.memory import MemoryBus
from oddflow.service.gateway.jobs import Backend, Capture, Job
from oddflow.service.gateway.limits import Limits
from oddflow.service.gateway.streams import Streams
from oddflow.service.gateway.uploads import Chunk
from oddflow.service.metrics import Metrics
from oddflow.service.monitor.loop import Monitor
from oddflow.service.runtime import repeating, retry
from oddflow.traffic.names.credentials import mask_credentials
from oddflow.traffic.options import TrafficOptions
from oddflow.traffic.records import flow_records
from oddflow.traffic.stream import FlowStream

FLUSH_SECONDS = 0.5
# At shutdown, requests that are running get this long to end.
DRAIN_SECONDS = 4.0
# An open stream keeps room for one batch of heads, so its batches are small.
STREAM_BATCH_FLOWS = 512
_ONE_PACKET = bytes.fromhex(
    "d4c3b2a1 0200 0400 00000000 00000000 ffff0000 65000000"  # pcap, raw IP
    "01000000 00000000 1c000000 1c000000"  # a record of 28 bytes
    "4500001c 00000000 40110000 c0000201 c0000202"  # IPv4
    "c000 0035 0008 0000"  # UDP
)


class Gateway:
    def __init__(
        self,
        bus: Bus,
        metrics: Metrics,
        traffic: TrafficOptions,
        limits: Limits,
        monitor: Monitor,
    ) -> None:
        self.bus = bus
        self.metrics = metrics
        self.limits = limits
        self.monitor = monitor
        self.traffic = traffic
        self._control = ControlReader(bus)
        self.threads = ThreadPoolExecutor(limits.requests, "request")
        self._backend = Backend(bus, metrics, limits.outage_seconds)
        self.streams = Streams(metrics, limits.streams, limits.stream_idle_seconds)
        self._places = threading.BoundedSemaphore(limits.requests)
        self._stop_at = math.inf

    def warm_up(self) -> None:
        """Load or compile the kernels that the first request would wait for."""
        flows = FlowStream(self.traffic)
        for heads in [*flows.feed(_ONE_PACKET), *flows.finish()]:
            flow_records(heads.flows)
            mask_credentials(heads)

    @contextmanager
    def running(self) -> Iterator[None]:
        """On the way out, open streams are flushed."""
        with self.monitor.running():
            with repeating("flushing streams", self.streams.flush, FLUSH_SECONDS):
                yield
            self.threads.shutdown()
            retry(lambda: self.streams.flush(everything=True), self.limits.outage_seconds)
            # What is left in Redis waits there for the next process.
            if isinstance(self.bus, MemoryBus):
                self._wait_for_alerts()

    def drain(self) -> None:
        self._stop_at = time.monotonic() + DRAIN_SECONDS

    def workers(self) -> Workers:
        return Workers.on(self.bus)

    def thresholds(self) -> Thresholds:
        """Those of the current model, which a worker may still be loading."""
        worker, control = self.workers().newest, self._control.read()
        model = control.models.current.id if control.models.current else worker.model
        return control.thresholds.apply(model, worker.false_alarm_rate)

    @contextmanager
    def admitted(self) -> Iterator[None]:
        if not self._places.acquire(blocking=False):
            raise OverloadError(f"{self.limits.requests} uploads are running, which is the limit")
        try:
            yield
        finally:
            self._places.release()

    def check_ready(self, stream: str | None) -> None:
        """Refuse before the upload. A repeat in a known stream needs no worker."""
        if stream is None or stream not in self.streams:
            self.workers()

    def score(self, stream: str | None, chunk: Chunk, client_left: Callable[[], bool]) -> Job:
        """Blocks until every flow of the chunk that can be scored yet has been."""
        if stream is None:
            capture = self._new_capture(False, max_decompressed_bytes=self.limits.upload_bytes)
            with closing(Job(capture, chunk)) as job:
                return self._run(job, client_left)
        new_capture = partial(self._new_capture, chunk.alerts, batch_flows=STREAM_BATCH_FLOWS)
        with self.streams.job(stream, chunk, new_capture) as (owner, job):
            self._run(job, client_left)
            owner.unseen = owner.unseen and client_left()
            return job

    def _run(self, job: Job, client_left: Callable[[], bool]) -> Job:
        job.run(lambda: client_left() or time.monotonic() > self._stop_at)
        if not job.done:
            raise UnavailableError("the gateway stopped before every flow was scored")
        return job

    def _new_capture(self, alerts: bool, **limits: Any) -> Capture:
        return Capture(self._backend, replace(self.traffic, **limits), alerts=alerts)

    def _wait_for_alerts(self) -> None:
        moved_at, waiting = time.monotonic(), math.inf
        while any((depths := self.bus.depths())[q] for q in (*MONITORED_QUEUES, Queue.MONITOR)):
            is_scoring = any(depths[queue] for queue in MONITORED_QUEUES) and self.bus.members()
            if is_scoring or depths[Queue.MONITOR] < waiting:
                moved_at = time.monotonic()
            waiting = depths[Queue.MONITOR]
            if time.monotonic() - moved_at > self.limits.outage_seconds:
                raise UnavailableError("stopped before the last alerts could be written")
            time.sleep(FLUSH_SECONDS / 10)
