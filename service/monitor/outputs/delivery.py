"""Delivers each alert to every output at least once, or counts its loss.

A delivery is stored before its first try, and until its receiver has taken it. Each receiver has a
queue and a thread, so that a slow one holds up nothing else.
"""

from __future__ import annotations

import hashlib
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import orjson

from oddflow.errors import OddflowError
from oddflow.output import Record
from oddflow.service.metrics import Metrics
from oddflow.service.monitor.outputs.eve_file import EveFile
from oddflow.service.monitor.outputs.options import OutputOptions
from oddflow.service.monitor.outputs.receiver import DeliveryError, Receiver, RefusedError, cause_of
from oddflow.service.monitor.outputs.syslog import Syslog
from oddflow.service.monitor.outputs.webhook import Webhook
from oddflow.service.monitor.store import Changes, Delivery, IncidentStore
from oddflow.service.runtime import ErrorLog, log
from oddflow.service.state import unless_full

MAX_WAITING = 10_000  # for each output
MAX_WAIT_SECONDS = 7 * 86_400
MIN_PAUSE_SECONDS, MAX_PAUSE_SECONDS = 0.5, 15.0
MAX_RETRY_AFTER_SECONDS = 600.0
SHUTDOWN_SECONDS = 3.0
KINDS = ("eve", "syslog", "webhook")
LOSS_REASONS = ("refused", "unreachable", "queue_full", "stopped")
_LOSSES = "losses"


def receivers(state: Path, options: OutputOptions) -> tuple[EveFile, list[Receiver]]:
    remote: list[Receiver] = [Syslog(url, options) for url in options.syslog_urls()]
    remote += [Webhook(url) for url in options.webhook_urls()]
    return EveFile(options.eve or state / "eve.json"), remote


class Outputs:
    def __init__(
        self, state: Path, metrics: Metrics, options: OutputOptions, store: IncidentStore
    ) -> None:
        self._file, remote = receivers(state, options)
        self._receivers: dict[str, Receiver] = {_key(each): each for each in (self._file, *remote)}
        self._store = store
        self._queues: dict[str, _Queue] = {}
        self._lock = threading.Lock()
        self._last_id = 0
        self._losses: Counter[str] = Counter()
        self._delivered = metrics.counter("alerts_delivered", "Alerts delivered.", "output")
        self._lost = metrics.counter("alerts_lost", "Alerts given up on.", "output", "reason")
        waiting = metrics.gauge("alerts_waiting", "Alerts not delivered yet.", "output")
        for kind in KINDS:
            self._delivered.labels(kind)
            waiting.labels(kind).set_function(lambda kind=kind: self._waiting(kind))  # type: ignore[misc]
            for reason in LOSS_REASONS:
                self._lost.labels(kind, reason)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Goes on with the deliveries that were waiting in the store."""
        if not self._file.has_reader:
            with unless_full():
                self._file.append(b"")  # a wrong path is an error now, and shippers find the file
        # Losses outlast the process, so that one just before a crash still reaches Prometheus.
        self._count(Counter[str](self._store.note(_LOSSES, orjson.loads) or {}) - self._losses)
        self._queues = {key: _Queue(each, self._finish) for key, each in self._receivers.items()}
        try:
            self.send(self._store.waiting_deliveries())
            yield
        finally:
            deadline = time.monotonic() + SHUTDOWN_SECONDS
            for queue in self._queues.values():
                queue.stop(deadline)
            self._queues = {}

    def deliveries(self, event: Record, incident: int | None) -> list[Delivery]:
        """One for each output, to be stored with the incident and then given to `send`."""
        first = max(self._last_id + 1, time.time_ns())
        self._last_id = first + len(self._receivers)
        occasion = next(iter(event["alert"]["metadata"].get("occasion", [])), "new")
        body, now = orjson.dumps(event), time.time()
        return [
            Delivery(number, incident, key, each.kind, each.place, occasion, now, body)
            for number, (key, each) in enumerate(self._receivers.items(), first)
        ]

    def send(self, deliveries: Iterable[Delivery]) -> None:
        for delivery in deliveries:
            if not (queue := self._queues.get(delivery.receiver)):
                self._finish(delivery, "stopped", "its output is no longer in the settings")
            elif not queue.put(delivery):
                self._finish(delivery, "queue_full", f"{MAX_WAITING:,} others were waiting")

    def error_of(self, delivery: Delivery) -> str | None:
        """Why it was lost, or why it is still waiting."""
        queue = self._queues.get(delivery.receiver)
        return queue.error if queue and delivery.state == "waiting" else delivery.error

    def _waiting(self, kind: str) -> int:
        return sum(queue.waiting for queue in self._queues.values() if queue.receiver.kind == kind)

    def _finish(self, delivery: Delivery, reason: str | None, error: str | None) -> None:
        """With no `reason`, it was delivered."""
        state = "lost" if reason else "sent"
        changes = Changes()
        changes.add_deliveries([delivery._replace(state=state, error=error, event=b"")])
        with self._lock:
            if reason:
                log.error("an alert was not sent to %s: %s", delivery.place, error)
                self._count(Counter([f"{delivery.output} {reason}"]))
                changes.notes[_LOSSES] = orjson.dumps(self._losses)
            self._store.save(changes)
        if not reason:
            self._delivered.labels(delivery.output).inc()

    def _count(self, losses: Counter[str]) -> None:
        self._losses += losses
        for labels, count in losses.items():
            self._lost.labels(*labels.split()).inc(count)


def _key(receiver: Receiver) -> str:
    return hashlib.sha256(f"{receiver.kind} {receiver.address}".encode()).hexdigest()[:16]


class _Queue:
    """One receiver's deliveries, in order. The first is tried until it is taken or too old."""

    def __init__(
        self, receiver: Receiver, finish: Callable[[Delivery, str | None, str | None], None]
    ) -> None:
        self.receiver = receiver
        self.error: str | None = None  # of the last try
        self._finish = finish
        self._errors = ErrorLog(f"sending alerts to {receiver.place}")
        self._changed = threading.Condition()
        self._deliveries: deque[Delivery] = deque()
        self._stopped = False
        threading.Thread(target=self._run, name=receiver.kind, daemon=True).start()

    @property
    def waiting(self) -> int:
        return len(self._deliveries)

    def put(self, delivery: Delivery) -> bool:
        with self._changed:
            if has_room := self.waiting < MAX_WAITING:
                self._deliveries.append(delivery)
                self._changed.notify_all()
            return has_room

    def stop(self, deadline: float) -> None:
        with self._changed:
            self._changed.wait_for(
                lambda: self.error or not self.waiting, deadline - time.monotonic()
            )
            self._stopped = True
            self._changed.notify_all()
            if left := self.waiting:
                log.warning("%d alerts for %s wait for the next start", left, self.receiver.place)

    def _run(self) -> None:
        pause = MIN_PAUSE_SECONDS
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self.waiting or self._stopped)
                if self._stopped:
                    return
                delivery = self._deliveries[0]
            error = self._try(delivery)
            with self._changed:
                if self._stopped:
                    return
                self.error = cause_of(error) if error else None
                self._changed.notify_all()
                reason = _loss_reason(delivery, error) if error else None
                if not error or reason:
                    self._finish(delivery, reason, self.error)
                    self._deliveries.popleft()
                    pause, self.error = MIN_PAUSE_SECONDS, None
                else:
                    asked = error.retry_after if isinstance(error, DeliveryError) else 0
                    wait = max(pause, min(asked, MAX_RETRY_AFTER_SECONDS))
                    self._changed.wait_for(lambda: self._stopped, wait)
                    pause = min(2 * pause, MAX_PAUSE_SECONDS)

    def _try(self, delivery: Delivery) -> Exception | None:
        try:
            self.receiver.deliver(orjson.loads(delivery.event))
        except Exception as error:
            self._errors.report(error)
            return error
        self._errors.clear()
        return None


def _loss_reason(delivery: Delivery, error: Exception) -> str | None:
    """None if it is worth another try."""
    if isinstance(error, RefusedError) or not isinstance(error, OddflowError | OSError):
        return "refused"
    return "unreachable" if time.time() - delivery.time > MAX_WAIT_SECONDS else None
