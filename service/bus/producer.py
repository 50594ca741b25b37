"""Uploads and files on the bus: heads go out in batches, and results come back in order."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Iterator

from oddflow.errors import OddflowError
from oddflow.service.bus import (
    ALERTING_LANES,
    Bus,
    OverloadError,
    Queue,
    UnavailableError,
    messages,
)
from oddflow.service.bus.backlog import Backlog
from oddflow.service.bus.findings import Origin
from oddflow.service.bus.in_flight import Flight
from oddflow.service.bus.workers import Fleet
from oddflow.service.counters import SET_ASIDE, Count
from oddflow.service.metrics import Metrics
from oddflow.service.runtime import RETRY_SECONDS, Trouble
from oddflow.traffic.heads import HEAD_PACKETS, Heads

# A request with no more flows than this goes ahead of the others.
QUICK_FLOWS = 64
# A batch holds about this much work, so that requests take turns and workers share one upload.
BATCH_SECONDS = 0.25
SMALLEST_BATCH = 128
LARGEST_BATCH = 16_384
LARGEST_BATCH_BYTES = 32 << 20
# Enough that a worker's next batch is on the bus while the last reply is being read.
BATCHES_FOR_EACH_WORKER = 3
# Where no window holds the sender back, batches are large so that they are few.
UNWATCHED_BATCH = 4096
REPLY_SECONDS = 0.2
FLEET_SECONDS = 0.5


class ModelChangedError(OddflowError):
    """The packets were cut for a model that needs fewer bytes than the one now in use."""


def batch_flows_for(fleet: Fleet) -> int:
    slowest = min(worker.flows_per_second for worker in fleet.workers)
    return min(max(int(slowest * BATCH_SECONDS), SMALLEST_BATCH), LARGEST_BATCH)


class Pipeline:
    """Keeps each batch until its reply comes, and sends it again if the bus loses it.

    An outage longer than `patience` seconds raises, but loses nothing: `replies` may be called
    again, and goes on where it stopped.
    """

    def __init__(
        self,
        bus: Bus,
        metrics: Metrics,
        source: Iterable[Heads],
        *,
        lane: Queue,
        snap_bytes: int,
        patience: float,
        false_alarm_rate: float | None = None,
        origin: Origin = Origin.UPLOAD,
    ) -> None:
        self._bus = bus
        self._metrics = metrics
        self._backlog = Backlog(source)
        self._lane = lane
        self._snap_bytes = snap_bytes
        self._patience = patience
        self._rate = false_alarm_rate
        self._origin = origin
        self._flight = Flight(bus, metrics)
        self._sent = self._flight.sent
        self._counts: dict[str, Count] = {}  # of the batches that are waited for, by ticket
        self._first = True
        self._closed = False
        self._batch_flows = SMALLEST_BATCH
        self._window = BATCHES_FOR_EACH_WORKER
        self._fleet_due = 0.0

    @property
    def finished(self) -> bool:
        return self._backlog.ended and not self._sent

    def replies(self, stopped: Callable[[], bool]) -> Iterator[messages.Reply]:
        """Each batch's reply, until the end or `stopped()`. An error of the source comes last."""
        trouble = Trouble("sending flows")
        worked_at = time.monotonic()
        while not self.finished and not stopped():
            try:
                self._step()
            except (UnavailableError, OverloadError) as error:
                if time.monotonic() - worked_at > self._patience:
                    raise
                trouble.report(error)
                time.sleep(RETRY_SECONDS)
            else:
                trouble.clear()
                worked_at = time.monotonic()
            while self._sent and (oldest := next(iter(self._sent.values()))).reply:
                del self._sent[oldest.message.ticket]
                count = self._counts.pop(oldest.message.ticket, Count())
                self._metrics.books.settle(count, SET_ASIDE if oldest.error else None)
                yield messages.decode_reply(oldest.reply)
        if self._closed:  # perhaps by another thread, while a batch was being cut
            self._stop_waiting()
        if self.finished and self._backlog.source.error:
            raise self._backlog.source.error

    def hand_over(self) -> None:
        """Stop waiting. All that is left goes on the bus, and its anomalies become alerts."""
        if self._lane not in ALERTING_LANES:
            self._lane = Queue.FILE
            for sent in self._sent.values():
                sent.lane, sent.entry, sent.reply = Queue.FILE, None, None
        self._batch_flows = max(self._batch_flows, UNWATCHED_BATCH)
        while not self.finished:
            self._flight.put()
            self._sent.clear()
            self._stop_waiting()
            self._backlog.fill(self._batch_flows)
            if self._backlog.flows:
                self._cut()

    def close(self) -> None:
        self._closed = True
        self._backlog.source.close()
        self._stop_waiting()

    def _step(self) -> None:
        """The source is read, and replies are collected, even while the workers are away."""
        try:
            self._watch_fleet()
        except UnavailableError:
            self._exchange()
            if not self._backlog.ended or not all(sent.reply for sent in self._sent.values()):
                raise
        else:
            self._exchange()

    def _exchange(self) -> None:
        self._backlog.fill(self._batch_flows)
        try:
            self._send()
        finally:
            if self._sent:
                self._flight.collect(0 if self._could_send_more() else REPLY_SECONDS)
        self._send()  # so that the workers are busy while the caller writes out the replies
        self._flight.audit()

    def _send(self) -> None:
        while self._backlog.is_due(self._batch_flows) and self._has_room():
            self._cut()
            self._backlog.fill(self._batch_flows, wait=0)
        self._flight.put()

    def _watch_fleet(self) -> None:
        if time.monotonic() < self._fleet_due:
            return
        fleet = Fleet.on(self._bus)
        if fleet.least_snap_bytes > self._snap_bytes:
            raise ModelChangedError("a new model needs more of each packet; start again")
        self._batch_flows = batch_flows_for(fleet)
        self._window = BATCHES_FOR_EACH_WORKER * len(fleet.workers)
        self._fleet_due = time.monotonic() + FLEET_SECONDS

    def _could_send_more(self) -> bool:
        backlog = self._backlog
        filling = not backlog.source.ended and backlog.flows < self._batch_flows
        return filling or (backlog.flows > 0 and self._has_room())

    def _has_room(self) -> bool:
        # Replies that wait behind a slow batch are held in memory, so they have a limit too.
        unanswered = sum(sent.reply is None for sent in self._sent.values())
        return unanswered < self._window and len(self._sent) < 4 * self._window

    def _cut(self) -> None:
        """Make the next batch from the oldest unsent flows."""
        fitting = LARGEST_BATCH_BYTES // (HEAD_PACKETS * self._snap_bytes)
        batch = self._backlog.take(min(self._batch_flows, fitting))
        small = self._lane is Queue.UPLOAD and self._first and len(batch) <= QUICK_FLOWS
        self._first = False
        body = messages.encode_batch(batch, self._snap_bytes, time.time(), self._rate, self._origin)
        ticket = self._flight.add(Queue.QUICK if small else self._lane, body)
        self._counts[ticket] = count = Count.of(batch.flows)
        self._metrics.books.open(count.flows)
        self._metrics.books.enter(count)

    def _stop_waiting(self) -> None:
        for ticket in list(self._counts):
            self._metrics.books.leave(self._counts.pop(ticket, Count()))
