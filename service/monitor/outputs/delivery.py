"""Each receiver has a queue and a thread, so that a slow one holds up nothing else."""

from __future__ import annotations

import math
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from oddflow.output import Record
from oddflow.service.metrics import Metrics
from oddflow.service.monitor.outputs.eve_file import EveFile
from oddflow.service.monitor.outputs.options import OutputOptions
from oddflow.service.monitor.outputs.receiver import DeliveryError, Receiver, RefusedError
from oddflow.service.monitor.outputs.syslog import Syslog
from oddflow.service.monitor.outputs.webhook import Webhook
from oddflow.service.runtime import Trouble, log
from oddflow.service.state import unless_full

QUEUE_LIMIT = 10_000
# With the pause doubling between them, these tries span about four minutes.
TRIES = 10
FIRST_PAUSE_SECONDS = 1.0
LONGEST_PAUSE_SECONDS = 60.0
LONGEST_FILE_PAUSE_SECONDS = 2.0
FLUSH_SECONDS = 3.0


def receivers(state: Path, options: OutputOptions) -> tuple[EveFile, list[Receiver]]:
    remote: list[Receiver] = [Syslog(url) for url in options.syslog_urls()]
    remote += [Webhook(url) for url in options.webhook_urls()]
    return EveFile(options.eve or state / "eve.json"), remote


class Outputs:
    def __init__(self, state: Path, metrics: Metrics, options: OutputOptions) -> None:
        self._file, remote = receivers(state, options)
        books = _Books(metrics)
        # A disk that is full will have room again, so the file is never given up on.
        self._to_file = _Courier(self._file, books, math.inf, LONGEST_FILE_PAUSE_SECONDS)
        self._to_remote = [_Courier(each, books, TRIES, LONGEST_PAUSE_SECONDS) for each in remote]

    @contextmanager
    def running(self) -> Iterator[None]:
        if not self._file.has_reader:
            with unless_full():
                self._file.append(b"")  # a wrong path is an error now, and shippers find the file
        couriers = [self._to_file, *self._to_remote]
        for courier in couriers:
            courier.start()
        try:
            yield
        finally:
            deadline = time.monotonic() + FLUSH_SECONDS
            for courier in couriers:
                courier.stop(deadline)

    def send(self, event: Record) -> None:
        """Never raises. Unless the disk is full, a plain file has the event when this returns."""
        for courier in self._to_remote:
            courier.put(event)
        if self._file.has_reader:
            self._to_file.put(event)
        else:
            self._to_file.deliver_or_put(event)


class _Books:
    def __init__(self, metrics: Metrics) -> None:
        self.delivered = metrics.counter("alerts_delivered", "Alerts delivered.", "output")
        self.lost = metrics.counter("alerts_lost", "Alerts given up on.", "output", "reason")
        self.waiting = metrics.gauge("alerts_waiting", "Alerts not delivered yet.", "output")


class _Courier:
    def __init__(self, receiver: Receiver, books: _Books, tries: float, longest: float) -> None:
        self._receiver = receiver
        self._tries = tries
        self._longest_pause = longest
        self._delivered = books.delivered.labels(receiver.kind)
        self._waiting = books.waiting.labels(receiver.kind)
        reasons = ("refused", "unreachable", "queue_full", "stopped")
        self._lost = {reason: books.lost.labels(receiver.kind, reason) for reason in reasons}
        self._trouble = Trouble(f"sending alerts to {receiver.place}")
        self._changed = threading.Condition()
        self._events: deque[Record] = deque()  # the first is the one being delivered
        self._stop = threading.Event()

    def start(self) -> None:
        self._stop = threading.Event()
        name = self._receiver.kind
        threading.Thread(target=self._run, args=[self._stop], name=name, daemon=True).start()

    def stop(self, deadline: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._events, deadline - time.monotonic())
            self._stop.set()
            if left := len(self._events):
                log.error("%d alerts were not sent to %s", left, self._receiver.place)
                self._lost["stopped"].inc(left)
                self._waiting.dec(left)
                self._events.clear()
            self._changed.notify_all()

    def put(self, event: Record) -> None:
        with self._changed:
            if len(self._events) >= QUEUE_LIMIT:
                self._lost["queue_full"].inc()
                return
            self._events.append(event)
            self._waiting.inc()
            self._changed.notify_all()

    def deliver_or_put(self, event: Record) -> None:
        with self._changed:
            if self._events or self._try(event):
                self.put(event)

    def _run(self, stop: threading.Event) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._events or stop.is_set())
                if stop.is_set():
                    return
                event = self._events[0]
            self._persist(event, stop)
            with self._changed:
                if not stop.is_set():
                    self._events.popleft()
                    self._waiting.dec()
                    self._changed.notify_all()

    def _persist(self, event: Record, stop: threading.Event) -> None:
        pause, tries = FIRST_PAUSE_SECONDS, 1
        while error := self._try(event):
            refused = isinstance(error, RefusedError)
            if refused or tries >= self._tries:
                log.error("an alert was not sent to %s: %s", self._receiver.place, error)
                self._lost["refused" if refused else "unreachable"].inc()
                return
            asked = error.retry_after if isinstance(error, DeliveryError) else 0
            if stop.wait(min(max(pause, asked), self._longest_pause)):
                return
            pause, tries = min(2 * pause, self._longest_pause), tries + 1

    def _try(self, event: Record) -> Exception | None:
        try:
            self._receiver.deliver(event)
        except Exception as error:
            self._trouble.report(error)
            return error
        self._trouble.clear()
        self._delivered.inc()
        return None
