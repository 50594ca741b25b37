"""A tap's heads that wait to be sent, in bounded memory."""

from __future__ import annotations

import threading
from collections import deque

import numpy as np
from numpy.typing import NDArray

from oddflow.service.counters import SHED, Count
from oddflow.service.metrics import Metrics
from oddflow.traffic.heads import PROVISIONAL, Heads

# The order in which heads give way.
ATTEMPTS, PROVISIONALS, FINALS = range(3)
# What Python spends on one batch of heads, however small.
OVERHEAD_BYTES = 1024


def size_of(heads: Heads) -> int:
    return heads.flows.nbytes + heads.packets.nbytes + heads.data.nbytes + OVERHEAD_BYTES


class Outbox:
    """One thread adds, and another takes.

    When it is full it sheds, the oldest of the lowest rank first. If it is `patient` it keeps
    everything in order, and whoever adds must wait for room.
    """

    def __init__(self, metrics: Metrics, limit_bytes: int, patient: bool) -> None:
        self.limit_bytes = limit_bytes
        self.added = 0  # heads
        self.shed_flows = 0
        self._books = metrics.books
        self._established = metrics.counter(
            "established_flows_shed", "Shed flows that were more than an attempt."
        )
        self._patient = patient
        self._lock = threading.Lock()
        self._ranks: list[deque[Heads]] = [deque(), deque(), deque()]
        self._bytes = 0

    @property
    def empty(self) -> bool:
        return not self._bytes

    @property
    def full(self) -> bool:
        return self._bytes > self.limit_bytes

    def add(self, heads: Heads, established: NDArray[np.bool_]) -> None:
        if self._patient:
            parts = {FINALS: heads}
        else:
            ranks = np.where(heads.flows["stage"] == PROVISIONAL, PROVISIONALS, FINALS)
            ranks[~established] = ATTEMPTS
            present = np.flatnonzero(np.bincount(ranks)).tolist()
            parts = {rank: heads.where(ranks == rank) for rank in present}
        with self._lock:
            self.added += len(heads)
            for rank, part in parts.items():
                self._ranks[rank].append(part)
                self._bytes += size_of(part)
            while self.full and not self._patient:
                self._shed(next(filter(None, self._ranks)))

    def shed_attempts(self) -> None:
        with self._lock:
            while self._ranks[ATTEMPTS]:
                self._shed(self._ranks[ATTEMPTS])

    def take(self, size: int, attempts: bool = True) -> Heads | None:
        """`size` heads at most, from the highest rank down."""
        batch: list[Heads] = []
        with self._lock:
            for waiting in reversed(self._ranks[0 if attempts else PROVISIONALS :]):
                parts = []
                while waiting and size:
                    heads = self._pop(waiting)
                    if len(heads) > size:
                        waiting.appendleft(heads.slice(size, len(heads)))
                        self._bytes += size_of(waiting[0])
                        heads = heads.slice(0, size)
                    parts.append(heads)
                    size -= len(heads)
                batch = parts + batch  # so that a provisional head stands before its revision
        if not batch:
            return None
        return batch[0] if len(batch) == 1 else Heads.concat(batch)

    def _shed(self, waiting: deque[Heads]) -> None:
        count = Count.of(self._pop(waiting).flows)
        self._books.settle(count, SHED)
        self.shed_flows += count.flows
        if waiting is self._ranks[FINALS]:
            self._established.inc(count.flows)

    def _pop(self, waiting: deque[Heads]) -> Heads:
        self._bytes -= size_of(waiting[0])
        return waiting.popleft()
