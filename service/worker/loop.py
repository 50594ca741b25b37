"""The scoring worker: takes batches from the bus, judges them and replies."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING
from uuid import uuid4

import numpy as np

from oddflow.errors import ModelError
from oddflow.models.results import Results, Thresholds
from oddflow.rows import concat_results, take_results
from oddflow.service.bus import (
    ALERTING_LANES,
    ATTEMPTS,
    LANES,
    Bus,
    Delivery,
    Queue,
    UnavailableError,
    messages,
)
from oddflow.service.bus.findings import Findings, Origin, rows_with_packets, sampled_share
from oddflow.service.bus.thresholds import Override, newest_override
from oddflow.service.bus.workers import WorkerStatus
from oddflow.service.metrics import Metrics
from oddflow.service.runtime import RETRY_SECONDS, Trouble, log, repeating
from oddflow.service.worker.pacing import SLICE_SECONDS, Pace
from oddflow.traffic.heads import Heads

if TYPE_CHECKING:
    from oddflow.models.model import Model
    from oddflow.service.worker.loader import ModelSupply

# How long a batch that would not fill one call of the model waits for company.
LINGER_SECONDS = 0.001
IDLE_SECONDS = 0.25
# Tap flows that are waiting must be through in about this long, with the networks or without.
TAP_SECONDS = 2.0
TAP_FLOWS = 262_144
MOST_BATCHES = 64
# A worker that is stuck for this long stops its heartbeat, so others take over its batches.
STALL_SECONDS = 120.0


@dataclass(frozen=True)
class _Work:
    delivery: Delivery
    batch: messages.Batch
    model: Model


class ScoringWorker:
    """It reports ready as soon as its supply is, and changes models between batches."""

    def __init__(
        self, bus: Bus, supply: ModelSupply, false_alarm_rate: float, metrics: Metrics
    ) -> None:
        self._bus = bus
        self._supply = supply
        self._models = supply.models
        self._rate = false_alarm_rate
        self._metrics = metrics
        self._name = uuid4().hex[:12]
        self._started_at = time.time()
        self._pace = Pace(self._model.device)
        self._override = Override()
        self._held: dict[tuple[Queue, str], Delivery] = {}
        self._active_at = time.monotonic()
        self._announced_at = -math.inf
        self._reclaim_at = 0.0
        self._swaps = metrics.counter("model_swaps", "Changes of model without a restart.")
        self._show_model()

    @property
    def _model(self) -> Model:
        return self._models[0]

    @property
    def _announced(self) -> bool:
        """Until then, a change of model is part of starting."""
        return self._announced_at > -math.inf

    def check_ready(self) -> None:
        if time.monotonic() - self._announced_at > self._bus.lease:
            raise UnavailableError("this worker is not on the bus")

    def run(self, stop: threading.Event) -> None:
        """Work until `stop` is set, and finish the batches in hand."""
        trouble = Trouble("scoring")
        try:
            with (
                self._supply.running(),
                repeating("the heartbeat", self.beat, self._bus.lease / 12),
            ):
                while not stop.is_set():
                    try:
                        self._step()
                        trouble.clear()
                    except UnavailableError as error:
                        trouble.report(error)
                        self._held.clear()  # their leases lapse, and they are reclaimed
                        stop.wait(RETRY_SECONDS)
        finally:
            try:
                self._bus.announce(self._name, None)
            except UnavailableError as error:
                trouble.report(error)

    def beat(self) -> None:
        """Tell the bus that this worker is ready, and still has its batches."""
        if time.monotonic() - self._active_at > STALL_SECONDS:
            raise ModelError(f"the model has not answered for {STALL_SECONDS:.0f} s")
        if not (self._announced or (self._supply.ready and self._models is self._supply.models)):
            return
        card = self._model.card
        status = WorkerStatus(
            name=self._name,
            started_at=self._started_at,
            device=self._model.device,
            card=asdict(card),
            snap_bytes=card.snap_bytes,
            least_snap_bytes=self._models[-1].card.snap_bytes,
            model=card.id,
            false_alarm_rate=self._rate,
            flows_per_second=self._pace.flows_per_second,
            stock=self._supply.stock(),
        )
        self._bus.renew(list(self._held.values()))
        self._bus.announce(self._name, status.model_dump_json().encode())
        self._announced_at = time.monotonic()

    def _step(self) -> None:
        self._active_at = time.monotonic()
        if not self._supply.ready:
            time.sleep(IDLE_SECONDS / 5)
            return
        self._swap()
        if self._active_at >= self._reclaim_at:
            if delivery := self._bus.reclaim(LANES):
                # Alone, so that a batch which kills workers takes no other down with it.
                self._metrics.reclaimed.inc()
                self._score(self._accept([delivery]))
                return
            self._reclaim_at = self._active_at + self._bus.lease / 12
        # One batch from each lane that has any, so that no lane starves.
        for first in self._accept(self._bus.take(LANES, wait=IDLE_SECONDS)):
            self._score(self._gather(first))

    def _swap(self) -> None:
        """No batch is in hand here."""
        models = self._supply.models
        if swapped := models is not self._models:
            if models[0].card.preset != self._model.card.preset:
                self._pace = Pace(self._model.device)
            self._swaps.inc(int(self._announced))
            with self._supply.turn:  # this frees the old model's graphs
                self._models = models
            self._show_model()
        if swapped or not self._announced:
            self.beat()

    def _show_model(self) -> None:
        card = self._model.card
        self._metrics.model.clear()
        self._metrics.model.labels(card.id, card.preset, self._model.device).set(1)

    def _accept(self, deliveries: Sequence[Delivery]) -> list[_Work]:
        """Those that are fit to score. The rest are set aside."""
        accepted = []
        for delivery in deliveries:
            try:
                batch = messages.decode_batch(delivery.message.body)
            except messages.MessageError as error:
                self._set_aside(delivery, "unreadable", str(error))
                continue
            fit = [m for m in self._models if m.card.snap_bytes <= batch.header.snap_bytes]
            if delivery.attempt > ATTEMPTS:
                self._set_aside(delivery, "failing", f"it failed {ATTEMPTS} times")
            elif not fit:
                self._set_aside(delivery, "cut_short", "its packets were cut for another model")
            else:
                self._held[delivery.queue, delivery.entry] = delivery
                lag = max(0.0, time.time() - batch.header.sent_at)
                self._metrics.lag.labels(delivery.queue).observe(lag)
                accepted.append(_Work(delivery, batch, fit[0]))
        return accepted

    def _gather(self, first: _Work) -> list[_Work]:
        """Add batches from the same lane, until there are enough flows or the time is up."""
        lane = first.delivery.queue
        wanted = TAP_FLOWS if lane is Queue.TAP else self._pace.slice_flows
        deadline = time.monotonic() + LINGER_SECONDS
        gathered, flows = [first], len(first.batch.heads)
        while flows < wanted:
            count = math.ceil((wanted - flows) * len(gathered) / max(flows, 1))
            more = self._accept(self._bus.take([lane], min(count, MOST_BATCHES)))
            gathered += more
            flows += sum(len(work.batch.heads) for work in more)
            if not more:
                if (left := deadline - time.monotonic()) <= 0:
                    break
                time.sleep(left)  # Redis times a blocking read to only a tenth of a second
        return gathered

    def _score(self, gathered: Sequence[_Work]) -> None:
        self._override = newest_override(self._bus, self._override)
        groups: dict[tuple[Model, float | None], list[_Work]] = {}
        for work in gathered:
            groups.setdefault((work.model, work.batch.header.false_alarm_rate), []).append(work)
        for (model, rate), group in groups.items():
            usual = self._override.apply(model.card.id, self._rate)
            heads = [work.batch.heads for work in group]
            thresholds = Thresholds(rate) if rate else usual
            joined = heads[0] if len(heads) == 1 else Heads.concat(heads)
            results = self._judge(joined, thresholds, group[0])
            start = 0
            for work in group:
                stop = start + len(work.batch.heads)
                if results is None:
                    self._release(work.delivery)
                else:
                    self._finish(work, take_results(results, np.arange(start, stop)), thresholds)
                start = stop

    def _judge(self, heads: Heads, thresholds: Thresholds, first: _Work) -> Results | None:
        """Judge in short calls, serving small requests between them. None if the model fails."""
        parts: list[Results] = []
        lane, done = first.delivery.queue, 0
        while done < len(heads):
            if parts and lane is not Queue.QUICK and first.delivery.attempt == 1:
                for quick in self._accept(self._bus.take([Queue.QUICK])):
                    self._score(self._gather(quick))
            size = budget = self._pace.slice_flows
            if lane is Queue.TAP:
                calls_left = max(1, round(TAP_SECONDS / SLICE_SECONDS) - len(parts))
                size = max(size, math.ceil((len(heads) - done) / calls_left))
            try:
                with self._supply.turn:
                    part = heads.slice(done, done + size)
                    parts.append(self._call(first.model, part, thresholds, budget))
            except Exception:
                log.exception("scoring failed on a batch of %d flows", len(heads))
                return None
            done += size
        return concat_results(parts)

    def _call(self, model: Model, heads: Heads, thresholds: Thresholds, budget: int) -> Results:
        started = time.monotonic()
        results = model.judge(heads, thresholds, budget if len(heads) > budget else None)
        self._active_at = time.monotonic()
        seconds = self._active_at - started
        if model is self._model:
            self._pace.record(min(len(heads), budget), seconds)
        self._metrics.batch_flows.observe(len(heads))
        self._metrics.batch_seconds.observe(seconds)
        return results

    def _finish(self, work: _Work, results: Results, thresholds: Thresholds) -> None:
        delivery, origin = work.delivery, work.batch.header.origin
        ticket, model = delivery.message.ticket, work.model.card.id
        forward = None
        if delivery.queue in ALERTING_LANES:
            rate = None if thresholds.raw else thresholds.false_alarm_rate
            rows = rows_with_packets(results, sampled_share(self._bus, origin))
            heads = work.batch.heads.take(rows)
            findings = Findings(ticket, model, origin, rate, results, rows, heads)
            forward = Queue.FINDINGS, messages.encode_findings(findings)
        if origin is Origin.TAP:
            reply = messages.encode_receipt(ticket)
        else:
            reply = messages.encode_results(ticket, model, results)
        if self._bus.finish(delivery, reply, forward):
            self._metrics.count_scored(results)
        del self._held[delivery.queue, delivery.entry]

    def _release(self, delivery: Delivery) -> None:
        del self._held[delivery.queue, delivery.entry]
        self._bus.release(delivery)
        self._reclaim_at = 0
        # If the fault is the worker's, such as a lost GPU, this raises and ends the process.
        # Otherwise it would set aside every batch on the bus.
        with self._supply.turn:
            self._model.warm_up()

    def _set_aside(self, delivery: Delivery, reason: str, why: str) -> None:
        message = delivery.message
        reply = messages.encode_receipt(message.ticket, f"a batch was set aside: {why}")
        if self._bus.finish(delivery, reply, (Queue.SET_ASIDE, message.body)):
            self._metrics.set_aside.labels(reason).inc()
            log.error("a batch was set aside: %s", why)
