"""Scoring one upload: a whole capture, or one chunk of a stream."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import orjson

from oddflow.captures import CaptureReader
from oddflow.chunks import Upload
from oddflow.errors import CaptureError, LimitError, OddflowError
from oddflow.output import ResultSummary, result_lines
from oddflow.prefetch import Prefetch
from oddflow.service.bus import Bus, Queue
from oddflow.service.bus.members import Workers
from oddflow.service.bus.messages import SNAP_BYTES, Origin
from oddflow.service.bus.producer import POLL_SECONDS, Producer, Segment, segments
from oddflow.service.gateway.uploads import Chunk, ObjectSpool, Spool
from oddflow.service.metrics import Metrics, TrafficMeter
from oddflow.traffic.heads import Heads
from oddflow.traffic.options import TrafficOptions
from oddflow.traffic.stream import MAX_NOTES, FlowStream


class BatchError(OddflowError):
    """Some flows could not be scored."""


@dataclass(frozen=True)
class Backend:
    """What a gateway scores with."""

    bus: Bus
    metrics: Metrics
    patience: float  # how long a request outlasts the absence of the bus or of every worker


class Capture:
    """The flow table and the totals that one or more uploads share.

    With `alerts`, what its client does not see goes to the monitor, so it makes flow records too.
    """

    def __init__(
        self,
        backend: Backend,
        options: TrafficOptions,
        *,
        alerts: bool = False,
    ) -> None:
        worker = Workers.on(backend.bus).newest
        self.backend = backend
        self.alerts = alerts
        self.results = ResultSummary(worker.model, worker.card.calibrated)
        self._options = replace(options, snap_bytes=SNAP_BYTES, records=alerts)
        self._flows: FlowStream | None = FlowStream(self._options)
        self._empty_bytes = self._flows.memory_bytes
        self._summary = self._flows.summary()
        self._meter = TrafficMeter(backend.metrics)
        self._file_bytes = 0  # of the file that is being read
        self._damage = ""  # why the rest of that file is skipped
        self._notes: list[str] = []

    @property
    def memory_bytes(self) -> int:
        """What its flows have added to an empty table."""
        return flows.memory_bytes - self._empty_bytes if (flows := self._flows) else 0

    def read(self, chunk: Chunk) -> Iterator[Segment]:
        if flows := self._flows:
            records = flows.take_records if self.alerts else None
            yield from segments(self._heads(flows, chunk), records, ends=False)

    def summary(self) -> dict[str, Any]:
        notes = (*self._notes, *self._summary.notes)
        return self.results.summary(replace(self._summary, notes=notes))

    def _heads(self, flows: FlowStream, chunk: Chunk) -> Iterator[Heads | None]:
        try:
            whole = chunk.final and not self._file_bytes and not chunk.skip_damaged
            merges = whole and len(chunk.files) > 1
            yield from (self._merged if merges else self._in_turn)(flows, chunk)
            if chunk.ends_file is not None or (chunk.final and self._damage):
                self._end_file(flows, chunk.ends_file or "", chunk)
            if chunk.final:
                yield from flows.finish()
                self._flows = None  # frees the table, while a stream keeps its last reply
            else:
                yield from flows.settle()
        finally:
            self._summary = flows.summary()
            self._meter.update(self._summary)

    def _merged(self, flows: FlowStream, chunk: Chunk) -> Iterator[Heads | None]:
        """Whole files may overlap in time, as those of a link's two directions do."""
        files = [Upload(f"part {n}", file.chunks) for n, file in enumerate(chunk.files, 1)]
        reader = CaptureReader(files, self._options)
        for data, frames in reader.frames():
            yield from flows.feed_frames(data, frames)
            yield None
        self._notes += reader.summary().notes

    def _in_turn(self, flows: FlowStream, chunk: Chunk) -> Iterator[Heads | None]:
        for number, file in enumerate(chunk.files):
            if number:
                self._end_file(flows, f"part {number}", chunk)
            for data in file.chunks():
                yield from self._feed(flows, data, chunk)
                yield None  # a job that was given up ends here, even with no flows

    def _feed(self, flows: FlowStream, data: bytes, chunk: Chunk) -> Iterator[Heads]:
        self._file_bytes += len(data)
        try:
            if not self._damage:
                yield from flows.feed(data)
        except (CaptureError, LimitError) as error:
            if not chunk.skip_damaged:
                raise
            self._damage = str(error)

    def _end_file(self, flows: FlowStream, name: str, chunk: Chunk) -> None:
        try:
            flows.end_file(name)
        except (CaptureError, LimitError) as error:
            if not chunk.skip_damaged:
                raise
            self._damage = str(error)
        name = name or "the capture"
        if self._damage:
            self._notes.append(f"{name}: {self._damage}; the rest of it was not read")
        elif chunk.skip_damaged and not self._file_bytes:
            self._notes.append(f"{name} is empty")
        del self._notes[MAX_NOTES:]
        self._file_bytes, self._damage = 0, ""


class Job:
    """One thread at a time. After an outage, `run` may be called again and loses nothing."""

    def __init__(self, capture: Capture, chunk: Chunk) -> None:
        self._capture = capture
        self._lines = Spool()
        self._segments = ObjectSpool[Segment]()  # in case the reply is never read
        self._summary = b""
        self._closed = False
        self._running = threading.Lock()
        self._feed = Prefetch(self._keeping(capture.read(chunk)))
        backend = capture.backend
        self._producer = Producer(
            backend.bus,
            backend.metrics,
            self._feed,
            Queue.UPLOAD,
            Origin.UPLOAD,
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
        capture, producer = self._capture, self._producer
        with self._running:
            for reply in producer.replies(
                lambda: self._closed or producer.failures > 0 or stopped()
            ):
                self._lines.append(result_lines(reply.results))
                capture.results.add(reply.results, reply.model)
        if producer.failures:
            raise BatchError(f"a batch could not be scored: {producer.last_failure}")
        if producer.finished and not self.done and not self._closed:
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

    def abandon(self) -> ObjectSpool[Segment]:
        """Nobody will read the reply. Returns all that the chunk holds, for the monitor."""
        while not self._feed.ended:
            self._feed.poll(POLL_SECONDS)
        self.close()
        return self._segments

    def close(self) -> None:
        """Give up. Any thread may call this."""
        self._closed = True
        with self._running:
            self._feed.close()
            self._producer.abandon()

    def _keeping(self, read: Iterator[Segment]) -> Iterator[Segment]:
        for segment in read:
            if self._capture.alerts:
                self._segments.append(segment)
            yield Segment(segment.heads)
