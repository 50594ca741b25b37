"""Scoring one upload: a whole capture, or one chunk of a stream."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import orjson

from oddflow.errors import OddflowError
from oddflow.output import result_lines
from oddflow.rows import take_results
from oddflow.service.bus import Bus, Message, Queue, messages
from oddflow.service.bus.findings import Findings, Origin
from oddflow.service.bus.producer import Pipeline
from oddflow.service.bus.summary import Tally
from oddflow.service.bus.workers import Fleet
from oddflow.service.gateway.spool import Spool
from oddflow.service.gateway.uploads import Chunk
from oddflow.service.metrics import Metrics, TrafficMeter
from oddflow.traffic.heads import Heads
from oddflow.traffic.options import TrafficOptions
from oddflow.traffic.stream import FlowStream


class BatchError(OddflowError):
    """Some flows could not be scored."""


@dataclass(frozen=True)
class Backend:
    """What a gateway scores with."""

    bus: Bus
    metrics: Metrics
    patience: float  # how long a request outlasts the absence of the bus or of every worker


class Capture:
    """The flow table and the totals that one or more uploads share."""

    def __init__(self, backend: Backend, options: TrafficOptions, fleet: Fleet) -> None:
        self.backend = backend
        self.snap_bytes = options.snap_bytes
        self.tally = Tally(fleet.newest.model, fleet.newest.card["calibrated"])
        self._flows: FlowStream | None = FlowStream(options)
        self._summary = self._flows.summary()
        self._meter = TrafficMeter(backend.metrics)

    def read(self, chunk: Chunk) -> Iterator[Heads]:
        flows = self._flows
        if flows is None:
            return
        try:
            for number, file in enumerate(chunk.files):
                if number:
                    flows.end_file(f"part {number}")
                for data in file.chunks():
                    yield from flows.feed(data)
                    yield Heads.empty()  # a job that was given up ends here, even with no flows
            if chunk.ends_file is not None:
                flows.end_file(chunk.ends_file)
            if chunk.final:
                yield from flows.finish()
                self._flows = None  # frees the table, while a stream keeps its last reply
        finally:
            self._summary = flows.summary()
            self._meter.update(self._summary)

    def summary(self) -> dict[str, Any]:
        return self.tally.summary(self._summary)


class Job:
    """One thread at a time. After an outage, `run` may be called again and loses nothing."""

    def __init__(self, capture: Capture, chunk: Chunk, keeps_odd: bool = False) -> None:
        self._capture = capture
        self._lines = Spool()
        self._odd: list[messages.Reply] = []  # of a stream, whose reply may never be read
        self._keeps_odd = keeps_odd
        self._summary = b""
        self._closed = False
        backend = capture.backend
        self._pipeline = Pipeline(
            backend.bus,
            backend.metrics,
            capture.read(chunk),
            lane=Queue.UPLOAD,
            snap_bytes=capture.snap_bytes,
            patience=backend.patience,
            false_alarm_rate=chunk.rate,
        )

    @property
    def done(self) -> bool:
        return bool(self._summary)

    @property
    def size(self) -> int:
        return self._lines.size

    def run(self, stopped: Callable[[], bool]) -> None:
        capture = self._capture
        for reply in self._pipeline.replies(lambda: self._closed or stopped()):
            if reply.header.error:
                raise BatchError(reply.header.error)
            self._lines.append(result_lines(reply.results))
            capture.tally.add(reply.results, reply.header.model)
            if self._keeps_odd and len(odd := np.flatnonzero(reply.results.anomalous == 1)):
                self._odd.append(messages.Reply(reply.header, take_results(reply.results, odd)))
        if self._pipeline.finished and not self.done and not self._closed:
            self._summary = orjson.dumps(capture.summary())

    def as_json(self) -> Iterator[bytes]:
        yield b'{"flows":['
        left = self._lines.size
        for chunk in self._lines.chunks():
            left -= len(chunk)
            # JSON escapes every line break inside a record, so these all lie between records.
            yield (chunk if left else chunk[:-1]).replace(b"\n", b",")
        yield b'],"summary":%b}' % self._summary

    def as_lines(self) -> Iterator[bytes]:
        yield from self._lines.chunks()
        yield b'{"summary":%b}\n' % self._summary

    def flush_to_alerts(self) -> None:
        """Nobody will read this job's reply. Safe to call again after an error."""
        self._pipeline.hand_over()
        while self._odd:
            header, results = self._odd[0].header, self._odd[0].results
            odd = Findings.without_packets(header.ticket, header.model, Origin.UPLOAD, results)
            message = Message(header.ticket, "", messages.encode_findings(odd))
            self._capture.backend.bus.put(Queue.FINDINGS, message)
            del self._odd[0]
        self._lines = Spool()

    def close(self) -> None:
        """Give up. Any thread may call this."""
        self._closed = True
        self._pipeline.close()
