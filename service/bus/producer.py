"""The one producer. Uploads, files and taps all put their heads and flow records on the bus here.

A batch is kept until it is acked, and is sent again if the bus loses it. An input that can wait is
read only as fast as the workers score it, and its records follow the scores of the heads before
them. A live tap's records go at once.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import count
from typing import TYPE_CHECKING, NamedTuple, Protocol
from uuid import uuid4

import numpy as np

from oddflow.errors import OddflowError
from oddflow.service.bus import Ack, Bus, Message, OverloadError, Queue, UnavailableError
from oddflow.service.bus.members import Workers
from oddflow.service.bus.messages import HeadBatch, Origin, RecordBatch, Reply, decode, encode
from oddflow.service.metrics import ABANDONED, DEAD_LETTER, LOST, Count, Metrics
from oddflow.service.runtime import RETRY_SECONDS, ErrorLog, log, retry
from oddflow.traffic.heads import FLOW, HEAD_PACKETS, PACKET, Heads

if TYPE_CHECKING:
    import polars as pl

# A request with no more flows than this goes ahead of the others.
MAX_QUICK_FLOWS = 64
# A batch holds about this much work, so that requests take turns and workers share one upload.
BATCH_SECONDS = 0.25
MIN_BATCH_FLOWS, MAX_BATCH_FLOWS = 128, 16_384
# The same after a restart, whatever the workers' speed, so that a batch ID means the same flows.
CHECKPOINTED_BATCH_FLOWS = 512
# Redis holds several copies of a batch while it takes it in, and may have little memory.
MAX_BATCH_BYTES = 2 << 20
MAX_BATCH_RECORDS = 8192
# Enough that a worker's next batch is on the bus while the last reply is being read.
BATCHES_FOR_EACH_WORKER = 3
# Batches that are kept behind a slow one, or until the monitor has stored them.
MAX_KEPT_BYTES = 64 << 20
# An input is gathered into a segment for this long, or up to this size.
SEGMENT_SECONDS = 0.1
MAX_SEGMENT_BYTES = 4 << 20
POLL_SECONDS = 0.05
ACK_SECONDS = 0.2
WORKERS_SECONDS = 0.5
AUDIT_SECONDS = 1.0
_FLOW_BYTES = FLOW.itemsize + HEAD_PACKETS * PACKET.itemsize


class Checkpoint(NamedTuple):
    """A saved place in an input, up to which a restart gives the same segments again."""

    name: str  # "<producer>-<number>", from which the segment's batch IDs are made
    stored: Callable[[], None]  # called once the monitor has stored all up to here


@dataclass(frozen=True)
class Segment:
    """What a stretch of the input gave."""

    heads: Heads = field(default_factory=Heads.empty)
    records: pl.DataFrame | None = None  # if there is a frame, even an empty one, it is sent
    time_ns: int = 0
    ended: bool = False
    checkpoint: Checkpoint | None = None  # needs `records`

    @property
    def count(self) -> Count:
        records = 0 if self.records is None else len(self.records)
        return Count.of(self.heads.flows)._replace(records=records)


class Feed(Protocol):
    """Where segments come from: a `Prefetch`, or a live tap's buffer."""

    error: Exception | None  # what ended it

    @property
    def ended(self) -> bool: ...

    def poll(self, wait: float) -> Segment | None: ...


def bytes_of(heads: Heads) -> int:
    return len(heads) * _FLOW_BYTES + len(heads.data)


def segments(
    batches: Iterable[Heads | None],
    take_records: Callable[[], pl.DataFrame] | None = None,
    ends: bool = True,
) -> Iterator[Segment]:
    """Gathers an input's heads. A None among them is a chance to give what has been gathered.

    What was read before a fault in the input comes out before the error.
    """
    gathered: list[Heads] = []

    def segment(ended: bool) -> Segment:
        heads = gathered[0] if len(gathered) == 1 else Heads.concat(gathered)
        gathered.clear()
        records = take_records() if take_records else None
        if records is None or (records.is_empty() and not ended):
            return Segment(heads)
        return Segment(heads, records, records["time_ns"][-1] if len(records) else 0, ended)

    size, due = 0, time.monotonic() + SEGMENT_SECONDS
    try:
        for heads in batches:
            if heads:
                gathered.append(heads)
                size += bytes_of(heads)
            if size > MAX_SEGMENT_BYTES or time.monotonic() > due:
                yield segment(ended=False)
                size, due = 0, time.monotonic() + SEGMENT_SECONDS
    except OddflowError:
        yield segment(ends)
        raise
    yield segment(ends)


@dataclass
class _Batch:
    message: Message
    queue: Queue  # where it is put
    count: Count
    durable: bool  # kept until the monitor has stored it, and not only until it is scored
    follows_heads: bool = False
    on_stored: Callable[[], None] | None = None
    place: tuple[Queue, str] | None = None  # its queue and entry, while it is on the bus
    answered: bool = False
    done: bool = False  # it has left the bus
    reply: bytes = b""

    @property
    def unscored(self) -> bool:
        at_monitor = (self.place[0] if self.place else self.queue) is Queue.MONITOR
        return not (self.done or at_monitor)


class Producer:
    """One thread at a time. After an error, any call may be made again, and nothing is lost.

    `patience` is how many seconds it outlasts the absence of the bus or of every worker.
    """

    def __init__(
        self,
        bus: Bus,
        metrics: Metrics,
        feed: Feed,
        queue: Queue,
        origin: Origin,
        *,
        patience: float,
        sensor: str = "",
        false_alarm_rate: float | None = None,
    ) -> None:
        self.workers: Workers | None = None  # as last seen
        self.failures = 0  # batches of heads that became dead letters
        self.last_failure = ""
        self.unstored_records = 0  # on the monitor's queue, and no longer kept here
        self._bus = bus
        self._counters = metrics.flows
        self._resent = metrics.resent
        self._feed = feed
        self._queue = queue
        self._live = queue is Queue.TAP
        self._origin = origin
        self._patience = patience
        self._sensor = sensor
        self._rate = false_alarm_rate
        self._name = self._inbox = uuid4().hex
        self._numbers = count()
        self._first = True
        self._kept: dict[str, _Batch] = {}  # by batch ID, in the order of the input
        self._unstored: dict[str, tuple[str, Count]] = {}  # their entries, so that a loss is seen
        self._batch_flows = MIN_BATCH_FLOWS
        self._workers_due = 0.0
        self._audit_due = time.monotonic() + AUDIT_SECONDS

    @property
    def finished(self) -> bool:
        return self._feed.ended and not self._kept

    @property
    def unscored(self) -> list[int]:
        """The bytes of each batch that awaits a worker."""
        return [len(batch.message.body) for batch in self._kept.values() if batch.unscored]

    def replies(self, stopped: Callable[[], bool]) -> Iterator[Reply]:
        """Each batch's reply, in order, until the end or `stopped()`. A tap gets none.

        An error of the feed comes last.
        """
        errors, worked_at = ErrorLog("sending flows"), time.monotonic()
        while not self.finished and not stopped():
            try:
                self._step()
            except (UnavailableError, OverloadError) as error:
                if time.monotonic() - worked_at > self._patience:
                    raise
                errors.report(error)
                time.sleep(RETRY_SECONDS)
            else:
                errors.clear()
                worked_at = time.monotonic()
            for body in self._release():
                yield decode(body, Reply)
        if self.finished and self._feed.error:
            raise self._feed.error

    def hand_over(self, seconds: float) -> None:
        """Put all that is left on the bus, which may stall for so long, and wait for no ack."""
        if self._kept:
            retry(self._audit, seconds)
        self._inbox = ""  # or acks would lie on the bus, outside its limits, until they expire
        self._batch_flows = MAX_BATCH_FLOWS
        while not self.finished:
            for batch in self._kept.values():
                if batch.place is None and not batch.done:
                    retry(lambda batch=batch: self._put(batch), seconds)  # type: ignore[misc]
            self.abandon()
            if segment := self._feed.poll(POLL_SECONDS):
                self._add(segment)

    def abandon(self) -> None:
        """Stop waiting for the batches that are in flight."""
        for batch in self._kept.values():
            if batch.queue is not Queue.MONITOR and not batch.answered:
                self._counters.drop(batch.count, ABANDONED)
        self._kept, self._unstored, self.unstored_records = {}, {}, 0

    def _step(self) -> None:
        """The feed is read, and acks are collected, even while the workers are away."""
        try:
            self._watch_workers()
        except UnavailableError:
            self._exchange()
            if not self._feed.ended or self.unscored:
                raise
        else:
            self._exchange()

    def _watch_workers(self) -> None:
        if time.monotonic() > self._workers_due:
            self.workers = Workers.on(self._bus)
            speed = min(worker.flows_per_second for worker in self.workers.all)
            flows = MAX_BATCH_FLOWS if self._live else int(speed * BATCH_SECONDS)
            self._batch_flows = min(max(flows, MIN_BATCH_FLOWS), MAX_BATCH_FLOWS)
            self._workers_due = time.monotonic() + WORKERS_SECONDS

    def _exchange(self) -> None:
        try:
            self._send()
            wait = POLL_SECONDS
            while self._wants_more() and (segment := self._feed.poll(wait)):
                self._add(segment)
                self._send()
                wait = 0
        finally:
            if self._kept or self._unstored:
                waits = any(batch.place for batch in self._kept.values()) and not self._wants_more()
                self._collect(ACK_SECONDS if waits and not self._releasable() else 0)
        self._send()  # so that the workers are busy while the caller writes out the replies
        if time.monotonic() > self._audit_due:
            self._audit()

    def _wants_more(self) -> bool:
        if self._feed.ended or self._live:  # a tap's buffer has its own limits
            return not self._feed.ended
        batches = self._kept.values()
        if any(batch.unscored and batch.place is None for batch in batches):
            return False
        return sum(len(batch.message.body) + len(batch.reply) for batch in batches) < MAX_KEPT_BYTES

    def _add(self, segment: Segment) -> None:
        if not self._live:  # a tap counts its flows as they enter its buffer
            self._counters.open(segment.count.flows)
            self._counters.enter(segment.count)
        checkpoint, records = segment.checkpoint, segment.records
        prefix = checkpoint.name if checkpoint else f"{self._name}-{next(self._numbers)}"
        size = CHECKPOINTED_BATCH_FLOWS if checkpoint else self._batch_flows
        for number, heads in enumerate(_cut(segment.heads, size)):
            quick = self._queue is Queue.UPLOAD and self._first and len(heads) <= MAX_QUICK_FLOWS
            self._first = False
            body = encode(HeadBatch(heads, self._origin, time.time(), self._rate, self._sensor))
            message = Message(f"{prefix}.{number}", self._inbox, body)
            queue = Queue.QUICK if quick else self._queue
            batch = _Batch(message, queue, Count.of(heads.flows), bool(checkpoint))
            self._kept[message.batch_id] = batch
        if records is None:
            return
        parts = list(records.iter_slices(MAX_BATCH_RECORDS)) or [records]
        for number, part in enumerate(parts):
            last = part is parts[-1]
            time_ns, ended = (
                segment.time_ns if last else part["time_ns"][-1],
                segment.ended and last,
            )
            batch_id = f"{prefix}.r{number}"
            body = encode(RecordBatch(batch_id, self._origin, self._sensor, part, time_ns, ended))
            self._kept[batch_id] = _Batch(
                Message(batch_id, self._inbox, body),
                Queue.MONITOR,
                Count(records=len(part)),
                durable=bool(checkpoint),
                follows_heads=ended or not self._live,
                on_stored=checkpoint.stored if checkpoint and last else None,
            )

    def _send(self) -> None:
        workers = len(self.workers.all) if self.workers else 1
        window = BATCHES_FOR_EACH_WORKER * workers * self._batch_flows
        unscored = 0  # heads before this batch
        for batch in self._kept.values():
            if batch.place is None and not batch.done:
                if batch.queue is Queue.MONITOR:
                    if not (batch.follows_heads and unscored):
                        self._put(batch)
                elif self._live or unscored < window:
                    self._put(batch)
            if batch.unscored:
                unscored += max(batch.count.flows + batch.count.windows, 1)

    def _put(self, batch: _Batch) -> None:
        message = replace(batch.message, inbox=self._inbox)
        batch.place = batch.queue, self._bus.put(batch.queue, message)

    def _collect(self, wait: float) -> None:
        while acks := self._bus.acks(self._name, wait):
            for ack in acks:
                (self._on_stored if ack.queue is Queue.MONITOR else self._on_scored)(ack)
            wait = 0

    def _on_scored(self, ack: Ack) -> None:
        batch = self._kept.get(ack.batch_id)
        if batch is None or not batch.unscored:
            return  # it was sent twice
        batch.done = ack.forwarded_to is not Queue.MONITOR
        batch.place = None if batch.done else (Queue.MONITOR, ack.entry)
        if batch.answered:
            return
        batch.answered = True
        if ack.forwarded_to is Queue.DEAD_LETTER:
            self.failures, self.last_failure = self.failures + 1, ack.reply.decode()
            log.error("%d flows could not be scored: %s", batch.count.flows, self.last_failure)
            self._counters.drop(batch.count, DEAD_LETTER)
        else:
            batch.reply = ack.reply
            self._counters.answer(batch.count)

    def _on_stored(self, ack: Ack) -> None:
        if (batch := self._kept.get(ack.batch_id)) and not batch.unscored:
            batch.done, batch.place, held = True, None, batch.count
        else:
            held = self._forget(ack.batch_id)
        if ack.forwarded_to is Queue.DEAD_LETTER:
            self._counters.lose(held, DEAD_LETTER)

    def _forget(self, batch_id: str) -> Count:
        _, held = self._unstored.pop(batch_id, ("", Count()))
        self.unstored_records -= held.records
        return held

    def _releasable(self) -> list[_Batch]:
        """Those that need no longer be kept. Only a live tap's may leave out of order."""
        free = []
        for batch in self._kept.values():
            if batch.done or (batch.place and not batch.unscored and not batch.durable):
                free.append(batch)
            elif not self._live:
                break
        return free

    def _release(self) -> Iterator[bytes]:
        for batch in self._releasable():
            del self._kept[batch.message.batch_id]
            if batch.place:
                self._unstored[batch.message.batch_id] = batch.place[1], batch.count
                self.unstored_records += batch.count.records
            if batch.on_stored:
                batch.on_stored()
            if batch.reply:
                yield batch.reply

    def _audit(self) -> None:
        """An ack deletes and tells in one step, so an entry that is gone with no ack was lost."""
        kept = ((batch_id, batch.place) for batch_id, batch in self._kept.items() if batch.place)
        unstored = ((name, (Queue.MONITOR, entry)) for name, (entry, _) in self._unstored.items())
        gone = [*self._gone(kept), *self._gone(unstored)]
        if gone:
            self._collect(0)
        lost = []
        for batch_id, place in gone:
            if (batch := self._kept.get(batch_id)) and batch.place == place:
                batch.place = None
                self._resent.inc()
            elif batch_id in self._unstored:
                lost.append(self._forget(batch_id))
        if any(total := Count(*map(sum, zip(*lost, strict=True)))):
            self._counters.lose(total, LOST)
            log.error("the bus lost %d results and %d flow records", total.flows, total.records)
        self._audit_due = time.monotonic() + AUDIT_SECONDS

    def _gone(
        self, places: Iterable[tuple[str, tuple[Queue, str]]]
    ) -> Iterator[tuple[str, tuple[Queue, str]]]:
        """Up to the oldest that the bus still holds. A later loss is found when it is oldest."""
        for batch_id, place in places:
            if self._bus.holds(*place):
                return
            yield batch_id, place


def _cut(heads: Heads, max_flows: int) -> Iterator[Heads]:
    ends = heads.offsets + np.arange(len(heads) + 1) * _FLOW_BYTES
    start = 0
    while start < len(heads):
        fitting = int(np.searchsorted(ends, ends[start] + MAX_BATCH_BYTES, "right")) - 1
        stop = min(start + max_flows, fitting)
        yield heads.slice(start, stop)
        start = stop
