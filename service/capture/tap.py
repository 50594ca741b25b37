"""A tap at work: one thread reads the source, one sends, and one announces the tap's status.

An interface or a pipe is never made to wait, so it is read into a buffer that sheds. A followed
folder is read as fast as its flows are scored, and its place moves on once they are stored.
"""

from __future__ import annotations

import math
import os
import socket
import sys
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any
from uuid import uuid4

import numpy as np
from numpy.typing import NDArray
from platformdirs import user_state_path

from oddflow.errors import OddflowError
from oddflow.prefetch import Prefetch
from oddflow.service.bus import Bus, Group, OverloadError, Queue, UnavailableError
from oddflow.service.bus.members import OwnConnections, TapStatus, backlog_quota
from oddflow.service.bus.memory import MemoryBus
from oddflow.service.bus.messages import SNAP_BYTES, Origin
from oddflow.service.bus.producer import MAX_BATCH_RECORDS, Feed, Producer, Segment
from oddflow.service.capture.buffer import Buffer
from oddflow.service.capture.follow import Follower
from oddflow.service.capture.health import ATTEMPT, Health, classify
from oddflow.service.capture.interface import Interface
from oddflow.service.capture.options import TapOptions
from oddflow.service.capture.own_traffic import OwnTrafficFilter
from oddflow.service.capture.pipe import Pipe
from oddflow.service.capture.source import STEP_SECONDS, Source, warm_up
from oddflow.service.metrics import Metrics, TrafficMeter
from oddflow.service.runtime import log, repeating
from oddflow.service.state import open_state
from oddflow.traffic.heads import Heads
from oddflow.traffic.options import MIB, TrafficOptions
from oddflow.traffic.stream import FlowStream, Summary

# How long a tap that was told to stop keeps trying to put its last flows on the bus.
FLUSH_SECONDS = 15.0
# How long a folder that was told to stop waits for its last flows to be stored.
STORE_SECONDS = 5.0
# Flow records are gathered for this long. With none, a batch still tells the monitor the time.
RECORDS_SECONDS = 0.5
# A tap that loses something says so this often at most.
COMPLAINT_SECONDS = 60.0
# A packet that is not read in time is lost, while all other work can wait.
READER_NICENESS = -10


def open_tap(
    bus: Bus,
    metrics: Metrics,
    own: OwnConnections,
    options: TapOptions,
    pipes: Sequence[Path],
    state: Path | None,
    traffic: TrafficOptions,
    patience: float,
) -> Tap:
    """`patience` is how long it outlasts the absence of the bus or of every scoring worker."""
    source: Source
    if options.follow:
        # Not the first free state folder, as for a gateway: that may be another after a restart.
        state = open_state(state or user_state_path("oddflow"))
        source = Follower(options.follow, state, metrics, traffic)
        return _FolderTap(bus, metrics, source, own, options, traffic, patience)
    source = Interface(options.interface, options.filter) if options.interface else Pipe(pipes)
    return _LiveTap(bus, metrics, source, own, options, traffic, patience)


class Tap(ABC):
    def __init__(
        self,
        bus: Bus,
        metrics: Metrics,
        source: Source,
        own: OwnConnections,
        options: TapOptions,
        traffic: TrafficOptions,
        patience: float,
    ) -> None:
        traffic = replace(traffic, snap_bytes=SNAP_BYTES, records=True)
        self._bus = bus
        self._metrics = metrics
        self._source = source
        self._own = own
        self._sensor = options.sensor
        self._patience = patience
        self._name = uuid4().hex
        self._buffer = Buffer(metrics, options.buffer_mib * MIB)
        self._producer: Producer | None = None
        self._meter = TrafficMeter(metrics)
        self._health = Health(metrics, source.name)
        self._stream = FlowStream(traffic, OwnTrafficFilter(own.known))
        self._recalled = self._stream.summary()  # what an earlier process has counted
        self._packets = 0
        self._last_packet_at: float | None = None
        self._idle_since = time.monotonic()
        self._dropped = metrics.counter("packets_dropped", "Lost before being read.", "reason")
        self._counted_drops = dict.fromkeys(source.dropped, 0)
        self._fragments = metrics.gauge("fragments_waiting", "Fragments that await their first.")
        metrics.gauge("tap_up", "1 while the tap can read.").set_function(lambda: source.up)
        self._complained = (0, 0)
        self._complaint_due = 0.0
        self._stopped_at = math.inf
        warm_up(traffic)
        self._count()

    def open(self) -> None:
        """From here on packets are kept for `run`, unless the source or the bus is away."""
        self._meet()
        self._source.open()

    def run(self, stop: threading.Event) -> dict[str, Any]:
        """Returns a summary once the input has ended and is scored, or is on the bus after `stop`.

        A fault in the input is raised once the flows before it are on the bus.
        """
        try:
            with repeating("the tap's heartbeat", self._beat, self._bus.lease / 12):
                self._work(stop)
        finally:
            self._complain()
            self._source.close()
            with suppress(UnavailableError):
                self._bus.announce(self._name, None, Group.TAPS)
        summary = self._stream.summary()
        flows = summary.flows - self._recalled.flows
        return asdict(summary) | {"packets": self._packets, "flows": flows}

    @abstractmethod
    def _work(self, stop: threading.Event) -> None: ...

    def _producer_of(self, feed: Feed, queue: Queue) -> Producer:
        options: dict[str, Any] = {"patience": self._patience, "sensor": self._sensor}
        self._producer = Producer(self._bus, self._metrics, feed, queue, Origin.TAP, **options)
        return self._producer

    def _seconds_since(self, stop: threading.Event) -> float:
        if stop.is_set():
            self._stopped_at = min(self._stopped_at, time.monotonic())
        return time.monotonic() - self._stopped_at

    def _may_hand_over(self) -> bool:
        """A bus in memory ends with the process, so flows are no safer on it than here."""
        return not (isinstance(self._bus, MemoryBus) and self._bus.members())

    def _hand_over(self, producer: Producer) -> None:
        try:
            producer.hand_over(FLUSH_SECONDS)
        except (UnavailableError, OverloadError) as error:
            raise UnavailableError(f"stopped before the last flows were sent: {error}") from None

    def _inspect(self, heads: Heads) -> NDArray[np.bool_]:
        """Returns which flows are established."""
        classes = classify(heads)
        self._health.see_flows(classes[heads.flows["window"] == 0])
        return np.not_equal(classes, ATTEMPT)

    def _count(self) -> Summary:
        summary = self._stream.summary()
        self._meter.update(summary)
        if (packets := summary.packets - self._recalled.packets) > self._packets:
            self._packets, self._last_packet_at = packets, time.time()
            self._idle_since = time.monotonic()
        placed = summary.packets_in_flows + sum(summary.skipped.values())
        self._fragments.set(summary.packets - placed)
        for reason, total in self._source.dropped.items():
            self._dropped.labels(reason).inc(total - self._counted_drops[reason])
            self._counted_drops[reason] = total
        if workers := self._producer and self._producer.workers:
            self._health.see_cuts(self._stream.cuts, workers.newest.card.snap_bytes)
        return summary

    def _meet(self) -> None:
        self._own.read_announced()
        with suppress(UnavailableError):  # the producer reports that
            self._source.meet(self._bus)

    def _beat(self) -> None:
        self._meet()
        status = TapStatus(
            name=self._source.name,
            host=socket.gethostname(),
            sensor=self._sensor,
            up=self._source.up,
            packets=self._packets,
            last_packet_at=self._last_packet_at,
            idle_seconds=round(time.monotonic() - self._idle_since, 1),
            packets_dropped=self._source.dropped,
            flows_shed=self._buffer.shed_flows,
            warnings=self._health.warnings,
        )
        if time.monotonic() > self._complaint_due:
            self._complain()
        with suppress(UnavailableError):
            self._bus.announce(self._name, status.model_dump_json().encode(), Group.TAPS)

    def _complain(self) -> None:
        lost = sum(self._source.dropped.values()), self._buffer.shed_flows
        if lost != self._complained:
            log.warning("%s: %d packets dropped and %d flows shed so far", self._source.name, *lost)
            self._complained, self._complaint_due = lost, time.monotonic() + COMPLAINT_SECONDS


class _LiveTap(Tap):
    _opened = 0  # flows that are counted

    def _work(self, stop: threading.Event) -> None:
        producer = self._buffer.producer = self._producer_of(self._buffer, Queue.TAP)
        with (
            repeating("stopping the tap", lambda: self._hurry(stop), self._bus.lease / 12),
            ThreadPoolExecutor(1, "tap") as thread,
        ):
            reading = thread.submit(self._read, stop)

            def may_leave() -> bool:
                left = stop.is_set() and self._may_hand_over()
                return reading.done() and (left or reading.exception() is not None)

            try:
                list(producer.replies(may_leave))
            except BaseException:
                stop.set()
                raise
            self._hand_over(producer)
        reading.result()

    def _hurry(self, stop: threading.Event) -> None:
        """A flood must not keep a stopping process until it is killed, with its last alerts."""
        if self._seconds_since(stop) > FLUSH_SECONDS:
            self._buffer.shed_attempts()

    def _read(self, stop: threading.Event) -> None:
        if sys.platform == "linux":  # where each thread has its own priority
            with suppress(PermissionError):
                os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), READER_NICENESS)
        source, stream, records_due = self._source, self._stream, 0.0
        try:
            while not stop.is_set() and not source.ended:
                self._add_heads(source.step(stream))
                if time.monotonic() > records_due:
                    self._add_records(ended=False)
                    records_due = time.monotonic() + RECORDS_SECONDS
            if source.ended:
                log.warning("%s has ended", source.name)
            self._add_heads(source.finish(stream))
            self._add_records(ended=not stop.is_set())
        except OddflowError:
            self._add_heads(stream.finish())
            self._add_records(ended=True)
            raise
        finally:
            self._buffer.close()

    def _add_heads(self, batches: Iterable[Heads]) -> None:
        for heads in batches:
            if len(heads):
                self._count_opened()
                self._buffer.add_heads(heads, self._inspect(heads))
            if self._stream.records_waiting >= MAX_BATCH_RECORDS:  # a full table may end at once
                self._add_records(ended=False)
        self._count_opened()

    def _count_opened(self) -> None:
        opened = self._count().opened_flows
        self._metrics.flows.open(opened - self._opened)
        self._opened = opened

    def _add_records(self, ended: bool) -> None:
        if self._stream.first_ns is not None:
            records = self._stream.take_records()
            time_ns = self._stream.time_ns
            self._buffer.add_records(Segment(records=records, time_ns=time_ns, ended=ended))


class _FolderTap(Tap):
    _source: Follower

    def _work(self, stop: threading.Event) -> None:
        feed = Prefetch(self._segments(stop))
        producer = self._producer_of(feed, Queue.FILE)

        def may_leave() -> bool:
            return self._seconds_since(stop) > STORE_SECONDS and self._may_hand_over()

        try:
            list(producer.replies(may_leave))
            self._hand_over(producer)
        finally:
            stop.set()
            while not feed.ended:  # the source must not be closed under its reader
                feed.poll(STEP_SECONDS)
        if feed.error:
            raise feed.error

    def _segments(self, stop: threading.Event) -> Iterator[Segment]:
        yield from self._source.recall(self._stream, stop)
        if stop.is_set():
            return
        self._recalled = self._stream.summary()
        self._meter.start_from(self._recalled)
        for segment in self._source.segments(self._stream, stop, lambda: backlog_quota(self._bus)):
            self._count()
            self._inspect(segment.heads)
            yield segment
