"""From a tap's outbox to the bus. Outages and new models end here, and never reach the reader."""

from __future__ import annotations

import math
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from oddflow.service.bus import Bus, OverloadError, Queue, UnavailableError, messages
from oddflow.service.bus.findings import Origin
from oddflow.service.bus.in_flight import Flight
from oddflow.service.bus.producer import BATCHES_FOR_EACH_WORKER, FLEET_SECONDS, batch_flows_for
from oddflow.service.bus.workers import Fleet
from oddflow.service.capture.outbox import Outbox, size_of
from oddflow.service.capture.triage import cut
from oddflow.service.counters import SET_ASIDE, Count
from oddflow.service.metrics import Metrics
from oddflow.service.runtime import RETRY_SECONDS, Trouble, log, persist
from oddflow.traffic.heads import Heads

# Heads wait this long for company.
GATHER_SECONDS = 0.05
LIVE_BATCH = 4096
# A live tap puts its backlog on the bus, where the workers see it and hurry: up to this share of
# the outbox's limit. Attempts get less, or established flows would queue behind a flood.
FLIGHT_SHARE, ATTEMPTS_SHARE = 1 / 4, 1 / 16
FLIGHT_BATCHES, ATTEMPTS_BATCHES = 256, 192
# A worker with a new model refuses batches that were cut for the old one. It has announced that
# model after this share of a lease.
VERDICT_LEASES = 0.5


@dataclass
class _Batch:
    heads: Heads  # uncut
    start: int  # how many heads were taken before it
    snap_bytes: int = 0  # as it was sent
    verdict_at: float = math.inf  # once it is set aside


class Sender:
    """`patience` is how long it outlasts the absence of the bus or of every scoring worker."""

    def __init__(
        self,
        bus: Bus,
        metrics: Metrics,
        outbox: Outbox,
        lane: Queue,
        kept_bytes: int,
        patience: float,
    ) -> None:
        self.needed_bytes = 0  # of each packet, by the model in use; 0 until a worker is seen
        self._bus = bus
        self._books = metrics.books
        self._outbox = outbox
        self._lane = lane
        self._kept_bytes = kept_bytes
        self._patience = patience
        self._flight = Flight(bus, metrics)
        self._batches: dict[str, _Batch] = {}  # by ticket
        self._marks: deque[tuple[int, Callable[[], None]]] = deque()
        self._taken = 0
        self._batch_flows = LIVE_BATCH
        self._window = 0
        self._fleet_due = 0.0
        self._trouble = Trouble("sending flows")
        self._worked_at = time.monotonic()

    @property
    def idle(self) -> bool:
        return self._outbox.empty and not self._batches

    @property
    def marks_waiting(self) -> int:
        return len(self._marks)

    def after(self, mark: Callable[[], None] | None) -> None:
        """Call `mark` once every head so far is answered. For the thread that fills the outbox."""
        if mark:
            self._marks.append((self._outbox.added, mark))

    def step(self) -> None:
        """Takes a moment, and raises only when patience runs out."""
        try:
            self._exchange()
        except (UnavailableError, OverloadError) as error:
            if time.monotonic() - self._worked_at > self._patience:
                raise
            self._trouble.report(error)
            time.sleep(RETRY_SECONDS)
        else:
            self._trouble.clear()
            self._worked_at = time.monotonic()
            time.sleep(GATHER_SECONDS)

    def hand_over(self, seconds: float) -> None:
        """Put all that is left on the bus, which may stall for so long, and wait for no result."""
        self._batch_flows = max(self._batch_flows, LIVE_BATCH)
        self._flight.want_no_replies()
        try:
            if self._batches:
                persist(lambda: self._flight.audit(now=True), seconds)
            while self._batches or self._cut_next(attempts=True):
                persist(self._flight.put, seconds)
                self._flight.sent.clear()
                self._batches.clear()
        except (UnavailableError, OverloadError) as error:
            raise UnavailableError(f"stopped before the last flows were sent: {error}") from None
        self._call_marks()

    def _exchange(self) -> None:
        if self._batches:
            self._flight.collect(0)
            self._flight.audit()
        self._settle()
        self._watch_fleet()
        self._flight.put()
        while self._has_room(FLIGHT_SHARE, FLIGHT_BATCHES):
            if not self._cut_next(self._has_room(ATTEMPTS_SHARE, ATTEMPTS_BATCHES)):
                break
            self._flight.put()

    def _watch_fleet(self) -> None:
        if time.monotonic() > self._fleet_due:
            fleet = Fleet.on(self._bus)
            self.needed_bytes = fleet.snap_bytes
            if self._lane is not Queue.TAP:
                self._batch_flows = batch_flows_for(fleet)
            self._window = BATCHES_FOR_EACH_WORKER * len(fleet.workers)
            self._fleet_due = time.monotonic() + FLEET_SECONDS

    def _has_room(self, share: float, batches: int) -> bool:
        if self._lane is not Queue.TAP:
            return len(self._batches) < self._window
        size = sum(size_of(batch.heads) for batch in self._batches.values())
        return len(self._batches) < batches and size < share * self._outbox.limit_bytes

    def _cut_next(self, attempts: bool) -> bool:
        heads = self._outbox.take(self._batch_flows, attempts)
        if heads is None:
            return False
        self._add(_Batch(heads, self._taken))
        self._taken += len(heads)
        return True

    def _add(self, batch: _Batch) -> None:
        size = min(self.needed_bytes or self._kept_bytes, self._kept_bytes)
        body = messages.encode_batch(cut(batch.heads, size), size, time.time(), None, Origin.TAP)
        self._batches[self._flight.add(self._lane, body)] = _Batch(batch.heads, batch.start, size)

    def _settle(self) -> None:
        now = time.monotonic()
        for ticket, sent in list(self._flight.sent.items()):
            if sent.reply is None:
                continue
            batch, error = self._batches[ticket], sent.error
            if error and batch.snap_bytes < min(self.needed_bytes, self._kept_bytes):
                self._add(batch)
            elif error:
                batch.verdict_at = min(batch.verdict_at, now + VERDICT_LEASES * self._bus.lease)
                if now < batch.verdict_at:
                    continue
                log.error("%d heads are lost, because %s", len(batch.heads), error)
                self._books.settle(Count.of(batch.heads.flows), SET_ASIDE)
            else:
                self._books.settle(Count.of(batch.heads.flows))
            del self._flight.sent[ticket], self._batches[ticket]
        self._call_marks()

    def _call_marks(self) -> None:
        safe = min((batch.start for batch in self._batches.values()), default=self._taken)
        newest = None
        while self._marks and self._marks[0][0] <= safe:
            newest = self._marks.popleft()[1]
        if newest:
            newest()
