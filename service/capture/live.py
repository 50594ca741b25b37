"""A tap at work: one thread reads the source, one sends the heads, and one tells the others."""

from __future__ import annotations

import math
import socket
import threading
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any
from uuid import uuid4

from oddflow.errors import OddflowError
from oddflow.models.presets import PRESETS
from oddflow.service.bus import Bus, Group, Queue, UnavailableError
from oddflow.service.bus.connections import Connection, OwnConnections
from oddflow.service.bus.memory import MemoryBus
from oddflow.service.bus.taps import TapStatus
from oddflow.service.capture import triage
from oddflow.service.capture.health import Health
from oddflow.service.capture.outbox import Outbox
from oddflow.service.capture.sender import Sender
from oddflow.service.capture.sieve import TapSieve
from oddflow.service.capture.source import STEP_SECONDS, Source
from oddflow.service.capture.warming import warm_up
from oddflow.service.capture.worker import FLUSH_SECONDS
from oddflow.service.counters import Count
from oddflow.service.metrics import Metrics, TrafficMeter
from oddflow.service.runtime import log, repeating
from oddflow.traffic.heads import Heads, first_seen
from oddflow.traffic.options import PROVISIONAL_SECONDS, TrafficOptions
from oddflow.traffic.stream import FlowStream

# A tap keeps enough of each packet for any model, and cuts it when it is sent. So it can start
# before a worker does, and a new model loses none of the flows that are open.
KEPT_BYTES = max(preset.snap_bytes for preset in PRESETS.values())
# A source that can wait keeps only this much in memory, in heads and in positions to save.
READ_AHEAD_BYTES = 8 << 20
MOST_MARKS = 32
# A tap that loses something says so this often at most.
COMPLAINT_SECONDS = 60.0


class Tap:
    """`patience` is how long it outlasts the absence of the bus or of every scoring worker."""

    def __init__(
        self,
        bus: Bus,
        metrics: Metrics,
        source: Source,
        own: OwnConnections,
        options: TrafficOptions,
        buffer_bytes: int,
        patience: float,
    ) -> None:
        options = replace(options, snap_bytes=KEPT_BYTES, provisional_seconds=PROVISIONAL_SECONDS)
        self._bus = bus
        self._source = source
        self._own = own
        self._name = uuid4().hex
        self._books = metrics.books
        self._meter = TrafficMeter(metrics)
        self._health = Health(metrics, source.name)
        self._sieve = TapSieve()
        self._left_out: set[Connection] = set()
        self._stream = FlowStream(options, self._sieve)
        self._recalled = self._stream.summary()
        limit = min(buffer_bytes, READ_AHEAD_BYTES) if source.patient else buffer_bytes
        self._outbox = Outbox(metrics, limit, source.patient)
        lane = Queue.FILE if source.patient else Queue.TAP
        self._sender = Sender(bus, metrics, self._outbox, lane, KEPT_BYTES, patience)
        self._packets = self._opened = 0
        self._dropped = metrics.counter("packets_dropped", "Lost before being read.", "reason")
        self._counted_drops = dict.fromkeys(source.dropped, 0)
        self._fragments = metrics.gauge("fragments_waiting", "Fragments that await their first.")
        metrics.gauge("tap_up", "1 while the tap can read.").set_function(lambda: source.up)
        self._complained = (0, 0)
        self._complaint_due = 0.0
        self._stopped_at = math.inf
        warm_up(options)
        self._keep_books()

    def open(self) -> None:
        """From here on packets are kept for `run`, unless the source or the bus is away."""
        self._meet()
        self._source.open()

    def run(self, stop: threading.Event) -> dict[str, Any]:
        """Returns a summary once the input has ended and is scored, or is on the bus after `stop`.

        A fault in the input is raised once the flows before it are on the bus.
        """
        try:
            with (
                repeating("the tap's heartbeat", self._beat, self._bus.lease / 12),
                repeating("stopping the tap", lambda: self._hurry(stop), self._bus.lease / 12),
                ThreadPoolExecutor(1, "tap") as thread,
            ):
                reading = thread.submit(self._read, stop)
                try:
                    while not reading.done():
                        self._sender.step()
                    while not (reading.exception() or self._sender.idle or self._may_leave(stop)):
                        self._sender.step()
                except BaseException:
                    stop.set()
                    raise
                self._sender.hand_over(FLUSH_SECONDS)
        finally:
            self._complain()
            self._source.close()
            with suppress(UnavailableError):
                self._bus.announce(self._name, None, Group.TAPS)
        reading.result()
        return asdict(self._stream.summary()) | {
            "packets": self._packets,
            "flows": self._stream.summary().flows - self._recalled.flows,
        }

    def _may_leave(self, stop: threading.Event) -> bool:
        """A bus in memory ends with the process, so flows on it are no safer than in the outbox."""
        return stop.is_set() and not (isinstance(self._bus, MemoryBus) and self._bus.members())

    def _hurry(self, stop: threading.Event) -> None:
        """A flood must not keep a stopping process until it is killed, with its last alerts."""
        if stop.is_set():
            self._stopped_at = min(self._stopped_at, time.monotonic())
        if time.monotonic() > self._stopped_at + FLUSH_SECONDS:
            self._outbox.shed_attempts()

    def _read(self, stop: threading.Event) -> None:
        source, stream = self._source, self._stream
        source.recall(stream, stop)
        self._recalled = stream.summary()
        self._opened = self._recalled.flows
        self._meter.start_from(self._recalled)
        try:
            while not stop.is_set() and not source.ended:
                if source.patient and self._outbox.full:
                    stop.wait(STEP_SECONDS)
                else:
                    self._take_in(source.step(stream))
                    if self._sender.marks_waiting < MOST_MARKS:
                        self._sender.after(source.mark())
            if source.ended:
                log.warning("%s has ended", source.name)
            self._take_in(source.finish(stream))
            self._sender.after(source.mark())
        except OddflowError:
            self._take_in(stream.finish())
            raise

    def _take_in(self, batches: Iterable[Heads]) -> None:
        for heads in filter(len, batches):
            natures = triage.natures(heads)
            self._health.see_flows(natures[first_seen(heads.flows)])
            self._keep_books()
            self._books.enter(Count.of(heads.flows))
            self._outbox.add(heads, natures != triage.ATTEMPT)
        self._health.see_cuts(self._sieve.cuts, self._sender.needed_bytes)
        self._keep_books()

    def _keep_books(self) -> None:
        summary = self._stream.summary()
        self._meter.update(summary)
        self._books.open(summary.opened_flows - self._opened)
        self._opened = summary.opened_flows
        self._packets = summary.packets - self._recalled.packets
        placed = summary.packets_in_flows + sum(summary.skipped.values())
        self._fragments.set(summary.packets - placed)
        for reason, total in self._source.dropped.items():
            self._dropped.labels(reason).inc(total - self._counted_drops[reason])
            self._counted_drops[reason] = total

    def _meet(self) -> None:
        if (connections := self._own.of_every_role()) != self._left_out:
            self._sieve.leave_out(connections)
            self._left_out = connections
        with suppress(UnavailableError):  # the sender reports that
            self._source.meet(self._bus)

    def _beat(self) -> None:
        self._meet()
        status = TapStatus(
            name=self._source.name,
            host=socket.gethostname(),
            up=self._source.up,
            packets=self._packets,
            packets_dropped=self._source.dropped,
            flows_shed=self._outbox.shed_flows,
            warnings=self._health.warnings,
        )
        if time.monotonic() > self._complaint_due:
            self._complain()
        with suppress(UnavailableError):
            self._bus.announce(self._name, status.model_dump_json().encode(), Group.TAPS)

    def _complain(self) -> None:
        lost = sum(self._source.dropped.values()), self._outbox.shed_flows
        if lost != self._complained:
            log.warning("%s: %d packets dropped and %d flows shed so far", self._source.name, *lost)
            self._complained, self._complaint_due = lost, time.monotonic() + COMPLAINT_SECONDS
