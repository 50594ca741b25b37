"""What a live tap has read and not yet sent, in bounded memory.

Heads of established flows go out before attempts, and a full buffer sheds the oldest attempts
first. Flow records have a share of their own, so that neither kind crowds out the other.
"""

from __future__ import annotations

import threading
import time
from collections import deque
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from oddflow.service.bus.producer import Segment, bytes_of
from oddflow.service.metrics import SHED, Count, Metrics
from oddflow.traffic.heads import Heads

if TYPE_CHECKING:
    from oddflow.service.bus.producer import Producer

RECORDS_SHARE = 1 / 4
SEGMENT_FLOWS = 4096
# The backlog goes on the bus first, where the workers see it and hurry: up to this share of the
# buffer's size, and this many batches. Attempts get less, or other flows would queue behind them.
ESTABLISHED_IN_FLIGHT = 1 / 4, 256
ATTEMPTS_IN_FLIGHT = 1 / 16, 192
# Beyond this, a flood's records would fill the bus before the monitor has read them.
MAX_RECORDS_IN_FLIGHT = 500_000
# What Python spends on one batch, however small.
OVERHEAD_BYTES = 1024


def _size_of(item: Heads | Segment) -> int:
    if isinstance(item, Heads):
        return bytes_of(item) + OVERHEAD_BYTES
    return OVERHEAD_BYTES + (0 if item.records is None else int(item.records.estimated_size()))


class Buffer:
    """One thread adds, and `producer` polls from another."""

    producer: Producer

    def __init__(self, metrics: Metrics, max_bytes: int) -> None:
        self.error: Exception | None = None
        self.shed_flows = 0
        self._max_bytes = max_bytes
        self._counters = metrics.flows
        self._established_shed = metrics.counter(
            "established_flows_shed", "Shed flows that were more than an attempt."
        )
        self._lock = threading.Lock()
        self._attempts: deque[Heads] = deque()
        self._established: deque[Heads] = deque()
        self._records: deque[Segment] = deque()
        self._head_bytes = self._record_bytes = 0
        self._closed = False

    @property
    def ended(self) -> bool:
        return self._closed and not self._head_bytes and not self._records

    def close(self) -> None:
        """Nothing more will be added."""
        self._closed = True

    def add_heads(self, heads: Heads, established: NDArray[np.bool_]) -> None:
        self._counters.enter(Count.of(heads.flows))
        kinds = (self._established, established), (self._attempts, ~established)
        parts = [(waiting, heads.where(chosen)) for waiting, chosen in kinds if chosen.any()]
        with self._lock:
            for waiting, part in parts:
                waiting.append(part)
                self._head_bytes += _size_of(part)
            while self._head_bytes > self._max_bytes * (1 - RECORDS_SHARE):
                self._shed(self._attempts or self._established)

    def add_records(self, segment: Segment) -> None:
        self._counters.enter(segment.count)
        with self._lock:
            self._records.append(segment)
            self._record_bytes += _size_of(segment)
            while self._record_bytes > self._max_bytes * RECORDS_SHARE and len(self._records) > 1:
                self._counters.drop(self._pop_records().count, SHED)

    def shed_attempts(self) -> None:
        with self._lock:
            while self._attempts:
                self._shed(self._attempts)

    def poll(self, wait: float) -> Segment | None:
        time.sleep(wait)  # so that heads go in company
        in_flight = self.producer.unscored
        kinds = (self._established, ESTABLISHED_IN_FLIGHT), (self._attempts, ATTEMPTS_IN_FLIGHT)
        parts: list[Heads] = []
        with self._lock:
            for waiting, (share, batches) in kinds:
                if len(in_flight) < batches and sum(in_flight) < share * self._max_bytes:
                    parts += self._take(waiting, SEGMENT_FLOWS - sum(map(len, parts)))
            # The end of the input follows the last head.
            due = self._records and not (self._records[0].ended and self._head_bytes)
            if due and self.producer.unstored_records < MAX_RECORDS_IN_FLIGHT:
                segment = self._pop_records()
            elif parts:
                segment = Segment()
            else:
                return None
        return replace(segment, heads=parts[0] if len(parts) == 1 else Heads.concat(parts))

    def _take(self, waiting: deque[Heads], flows: int) -> list[Heads]:
        parts = []
        while waiting and flows:
            heads = self._pop_heads(waiting)
            if len(heads) > flows:
                waiting.appendleft(heads.slice(flows, len(heads)))
                self._head_bytes += _size_of(waiting[0])
            parts.append(heads.slice(0, flows))
            flows -= len(parts[-1])
        return parts

    def _shed(self, waiting: deque[Heads]) -> None:
        count = Count.of(self._pop_heads(waiting).flows)
        self._counters.drop(count, SHED)
        self.shed_flows += count.flows
        if waiting is self._established:
            self._established_shed.inc(count.flows)

    def _pop_heads(self, waiting: deque[Heads]) -> Heads:
        self._head_bytes -= _size_of(waiting[0])
        return waiting.popleft()

    def _pop_records(self) -> Segment:
        self._record_bytes -= _size_of(self._records[0])
        return self._records.popleft()
