"""The scoring worker: takes batches from the bus, scores them and acks them."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING
from uuid import uuid4

import numpy as np

from oddflow.errors import ModelError
from oddflow.models.results import Results, Thresholds
from oddflow.rows import concat_results, take_results
from oddflow.service.bus import (
    MAX_ATTEMPTS,
    MONITORED_QUEUES,
    WORKER_QUEUES,
    Bus,
    Delivery,
    Queue,
    UnavailableError,
    dead_letter,
)
from oddflow.service.bus.control import ControlReader
from oddflow.service.bus.members import WorkerStatus
from oddflow.service.bus.messages import (
    HeadBatch,
    MessageError,
    Origin,
    Reply,
    ScoredBatch,
    decode,
    encode,
    rows_with_packets,
)
from oddflow.service.metrics import Metrics
from oddflow.service.runtime import RETRY_SECONDS, ErrorLog, bugs, log, repeating
from oddflow.service.worker.pacing import SLICE_SECONDS, Pace
from oddflow.traffic.heads import Heads

if TYPE_CHECKING:
    from oddflow.service.worker.loader import Loader

# How long a batch that would not fill one call of the model waits for more.
LINGER_SECONDS = 0.001
IDLE_SECONDS = 0.25
# Tap flows that are waiting must be through in about this long, with the networks or without.
TAP_SECONDS = 2.0
MAX_TAP_FLOWS = 262_144
MAX_BATCHES_TAKEN = 64
# A worker that is stuck for this long stops its heartbeat, so others take over its batches.
STALL_SECONDS = 120.0


@dataclass(frozen=True)
class _Work:
    delivery: Delivery
    batch: HeadBatch


class ScoringWorker:
    """It reports ready as soon as its loader is, and changes models between batches."""

    def __init__(self, bus: Bus, loader: Loader, false_alarm_rate: float, metrics: Metrics) -> None:
        self._bus = bus
        self._loader = loader
        self._model = loader.model
        self._rate = false_alarm_rate
        self._metrics = metrics
        self._name = uuid4().hex[:12]
        self._started_at = time.time()
        self._pace = Pace(self._model.device)
        self._control = ControlReader(bus)
        self._held: dict[tuple[Queue, str], Delivery] = {}
        self._active_at = time.monotonic()
        self._heartbeat_at = -math.inf
        self._reclaim_at = 0.0
        self._swaps = metrics.counter("model_swaps", "Changes of model without a restart.")
        self._show_model()

    @property
    def _announced(self) -> bool:
        """Until then, a change of model is part of starting."""
        return self._heartbeat_at > -math.inf

    def check_ready(self) -> None:
        if time.monotonic() - self._heartbeat_at > self._bus.lease:
            raise UnavailableError("this worker is not on the bus")

    def run(self, stop: threading.Event) -> None:
        """Work until `stop` is set, and finish the batches in hand."""
        errors = ErrorLog("scoring")
        try:
            with (
                self._loader.running(),
                repeating("the heartbeat", self.heartbeat, self._bus.lease / 12),
            ):
                while not stop.is_set():
                    try:
                        self._step()
                        errors.clear()
                    except UnavailableError as error:
                        errors.report(error)
                        self._held.clear()  # their leases lapse, and they are reclaimed
                        stop.wait(RETRY_SECONDS)
        finally:
            bugs.forget("scoring")
            try:
                self._bus.announce(self._name, None)
            except UnavailableError as error:
                errors.report(error)

    def heartbeat(self) -> None:
        """Tell the bus that this worker is ready, and renew the leases on its batches."""
        if time.monotonic() - self._active_at > STALL_SECONDS:
            raise ModelError(f"the model has not answered for {STALL_SECONDS:.0f} s")
        if not (self._announced or (self._loader.ready and self._model is self._loader.model)):
            return
        status = WorkerStatus(
            name=self._name,
            started_at=self._started_at,
            device=self._model.device,
            card=self._model.card,
            false_alarm_rate=self._rate,
            flows_per_second=self._pace.flows_per_second,
            loader=self._loader.status(),
        )
        self._bus.renew(list(self._held.values()))
        self._bus.announce(self._name, status.model_dump_json().encode())
        self._heartbeat_at = time.monotonic()
        self._control.read()  # so that an idle worker has the thresholds too, if Redis loses them

    def _step(self) -> None:
        self._active_at = time.monotonic()
        if not self._loader.ready:
            time.sleep(IDLE_SECONDS / 5)
            return
        self._swap()
        if self._active_at >= self._reclaim_at:
            if delivery := self._bus.reclaim(WORKER_QUEUES):
                # Alone, so that a batch which kills workers takes no other down with it.
                self._metrics.reclaimed.inc()
                self._score(self._accept([delivery]))
                return
            self._reclaim_at = self._active_at + self._bus.lease / 12
        # One batch from each queue that has any, so that none starves.
        for first in self._accept(self._bus.take(WORKER_QUEUES, wait=IDLE_SECONDS)):
            self._score(self._gather(first))

    def _swap(self) -> None:
        """No batch is in hand here."""
        model = self._loader.model
        if swapped := model is not self._model:
            if model.card.preset != self._model.card.preset:
                self._pace = Pace(model.device)
            self._swaps.inc(int(self._announced))
            with self._loader.device_lock:  # this frees the old model's graphs
                self._model = model
            self._show_model()
        if swapped or not self._announced:
            self.heartbeat()

    def _show_model(self) -> None:
        card = self._model.card
        self._metrics.model.clear()
        self._metrics.model.labels(card.id, card.preset, self._model.device).set(1)

    def _accept(self, deliveries: Sequence[Delivery]) -> list[_Work]:
        """Those that are fit to score. The rest become dead letters."""
        accepted = []
        for delivery in deliveries:
            if delivery.attempt > MAX_ATTEMPTS:
                self._give_up(delivery, "failing", f"it failed {MAX_ATTEMPTS} times")
                continue
            try:
                batch = decode(delivery.message.body, HeadBatch)
            except MessageError as error:
                self._give_up(delivery, "unreadable", str(error))
                continue
            self._held[delivery.queue, delivery.entry] = delivery
            self._metrics.lag.labels(delivery.queue).observe(max(0.0, time.time() - batch.sent_at))
            accepted.append(_Work(delivery, batch))
        return accepted

    def _gather(self, first: _Work) -> list[_Work]:
        """Add batches from the same queue, until there are enough flows or the time is up."""
        queue = first.delivery.queue
        wanted = MAX_TAP_FLOWS if queue is Queue.TAP else self._pace.slice_flows
        deadline = time.monotonic() + LINGER_SECONDS
        gathered, flows = [first], len(first.batch.heads)
        while flows < wanted:
            count = math.ceil((wanted - flows) * len(gathered) / max(flows, 1))
            more = self._accept(self._bus.take([queue], min(count, MAX_BATCHES_TAKEN)))
            gathered += more
            flows += sum(len(work.batch.heads) for work in more)
            if not more:
                if (left := deadline - time.monotonic()) <= 0:
                    break
                time.sleep(left)  # Redis times a blocking read to only a tenth of a second
        return gathered

    def _score(self, gathered: Sequence[_Work]) -> None:
        control = self._control.read()
        usual = control.thresholds.apply(self._model.card.id, self._rate)
        by_rate: dict[float | None, list[_Work]] = {}
        for work in gathered:
            by_rate.setdefault(work.batch.false_alarm_rate, []).append(work)
        for rate, group in by_rate.items():
            heads = [work.batch.heads for work in group]
            thresholds = Thresholds(rate) if rate else usual
            joined = heads[0] if len(heads) == 1 else Heads.concat(heads)
            results = self._score_in_slices(joined, thresholds, group[0].delivery)
            start = 0
            for work in group:
                stop = start + len(work.batch.heads)
                if results is None:
                    self._release(work.delivery)
                else:
                    own = take_results(results, np.arange(start, stop))
                    self._ack(work, own, thresholds, control.sampled_share)
                start = stop

    def _score_in_slices(
        self, heads: Heads, thresholds: Thresholds, first: Delivery
    ) -> Results | None:
        """Small requests are served between the slices. None if the model fails."""
        parts: list[Results] = []
        done = 0
        while done < len(heads):
            if parts and first.queue is not Queue.QUICK and first.attempt == 1:
                for quick in self._accept(self._bus.take([Queue.QUICK])):
                    self._score(self._gather(quick))
            size = budget = self._pace.slice_flows
            if first.queue is Queue.TAP:
                calls_left = max(1, round(TAP_SECONDS / SLICE_SECONDS) - len(parts))
                size = max(size, math.ceil((len(heads) - done) / calls_left))
            try:
                with self._loader.device_lock:
                    parts.append(self._call(heads.slice(done, done + size), thresholds, budget))
            except Exception:
                log.exception("scoring failed on a batch of %d flows", len(heads))
                bugs.add("scoring")
                return None
            done += size
        return concat_results(parts)

    def _call(self, heads: Heads, thresholds: Thresholds, budget: int) -> Results:
        started = time.monotonic()
        results = self._model.judge(heads, thresholds, budget if len(heads) > budget else None)
        self._active_at = time.monotonic()
        seconds = self._active_at - started
        self._pace.record(min(len(heads), budget), seconds)
        self._metrics.batch_flows.observe(len(heads))
        self._metrics.batch_seconds.observe(seconds)
        return results

    def _ack(self, work: _Work, results: Results, thresholds: Thresholds, share: float) -> None:
        delivery, batch, model = work.delivery, work.batch, self._model.card.id
        from_tap, forward = batch.origin is Origin.TAP, None
        if delivery.queue in MONITORED_QUEUES:
            rows = rows_with_packets(results, share if from_tap else 0)
            scored = ScoredBatch(
                batch_id=delivery.message.batch_id,
                model=model,
                origin=batch.origin,
                false_alarm_rate=None if thresholds.raw else thresholds.false_alarm_rate,
                results=results,
                rows=rows,
                heads=batch.heads.take(rows),
                sensor=batch.sensor,
            )
            forward = Queue.MONITOR, encode(scored)
        if self._bus.ack(delivery, b"" if from_tap else encode(Reply(model, results)), forward):
            self._metrics.count_scored(results)
        del self._held[delivery.queue, delivery.entry]

    def _release(self, delivery: Delivery) -> None:
        del self._held[delivery.queue, delivery.entry]
        self._bus.release(delivery)
        self._reclaim_at = 0
        # If the fault is the worker's, such as a lost GPU, this raises and ends the process.
        # Otherwise it would give up on every batch on the bus.
        with self._loader.device_lock:
            self._model.warm_up()

    def _give_up(self, delivery: Delivery, reason: str, why: str) -> None:
        if dead_letter(self._bus, delivery, why):
            self._metrics.set_aside.labels(reason).inc()
            log.error("a batch was set aside: %s", why)
