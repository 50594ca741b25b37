"""The flow table: owns the arrays that its kernel works on, and grows them on demand."""

import os
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from oddflow.traffic import tracking
from oddflow.traffic.clock import NO_TIME, pass_time
from oddflow.traffic.containers import NS_PER_SECOND
from oddflow.traffic.decode import DECODED
from oddflow.traffic.fragments import RING, TIMEOUT_NS
from oddflow.traffic.heads import FLOW, HEAD_PACKETS, PACKET, Heads
from oddflow.traffic.index import rehash
from oddflow.traffic.jit import Bytes, Record, Records
from oddflow.traffic.options import TrafficOptions
from oddflow.traffic.reasons import LONE_FRAGMENT
from oddflow.traffic.state import (
    CELL,
    CELL_BYTES,
    PIECE,
    QUEUES,
    SLOT,
    STATE,
    YOUNG,
    Memory,
    Output,
    Pieces,
)

FIRST_SIZE = 256
GROWTH = 4
BATCH_BYTES = 8 << 20
CACHE_LINE = 64


def _grown(array: Records, most: int) -> Records:
    """A longer copy that starts on a cache line. Its new part takes no memory until it is used."""
    length = GROWTH * len(array)
    length = most if 2 * length > most else length
    raw = np.empty(length * array.itemsize + CACHE_LINE, np.uint8)
    raw = raw[-raw.ctypes.data % CACHE_LINE :][: length * array.itemsize]
    raw[: array.nbytes] = array.view(np.uint8)
    return raw.view(array.dtype)


def _buckets(slots: int) -> Records:
    """A power of two, and at most about half full."""
    return np.zeros(2 << (slots - QUEUES - 2).bit_length(), np.int64)


class FlowTable:
    def __init__(self, options: TrafficOptions) -> None:
        self._options = options
        state = np.zeros(1, STATE)
        self.state: Record = state[0]
        self.state["snap"] = options.snap_bytes
        self.state["idle_ns"] = round(options.idle_seconds * NS_PER_SECOND)
        self.state["provisional_ns"] = round((options.provisional_seconds or 0) * NS_PER_SECOND)
        self.state["with_windows"] = options.windows
        self.state["max_flows"] = options.max_flows
        self.state["max_cells"] = options.pool_bytes // CELL.itemsize
        self.state["last_ns"] = self.state["told_ns"] = NO_TIME
        self.state["slots_made"] = QUEUES
        self.state["seed"] = np.frombuffer(os.urandom(STATE["seed"].itemsize), np.int64)
        slots = np.zeros(FIRST_SIZE, SLOT)
        slots["older"][:QUEUES] = slots["newer"][:QUEUES] = range(QUEUES)
        cells, young = np.empty(FIRST_SIZE, CELL), np.zeros(FIRST_SIZE, YOUNG)
        self._memory = Memory(state, slots, _buckets(FIRST_SIZE), cells, young)
        held = np.empty(RING * options.snap_bytes, np.uint8)
        self._pieces = Pieces(np.zeros(RING, PIECE), np.zeros(RING, np.int64), held)
        self._held = np.frombuffer(held.data.toreadonly(), np.uint8)
        self._out = self._output(min(FIRST_SIZE, options.batch_flows))

    def add(self, data: Bytes, packets: Records) -> Iterator[Heads]:
        """Takes DECODED packets that lie in read-only `data`. Yields each batch that fills."""
        at = 0
        while True:
            at, stop = tracking.track(
                self._memory, self._pieces, self._held, self._out, data, packets, at
            )
            if stop == tracking.DONE:
                return
            if stop == tracking.SLOTS_FULL:
                self._grow_slots()
            elif stop == tracking.CELLS_FULL:
                most = self.state["max_cells"] + self._options.snap_bytes // CELL_BYTES + 2
                self._memory = self._memory._replace(cells=_grown(self._memory.cells, most))
            else:
                yield from self.take()
                if len(self._out.flows) < self._options.batch_flows:
                    self._out = self._output(self._options.batch_flows)

    def take(self) -> Iterator[Heads]:
        """The heads that are ready, if there are any."""
        count, size = self.state["out_flows"], self.state["out_bytes"]
        if count:
            flows, packets, data = self._out
            # NumPy copies records field by field, which is many times slower than as bytes.
            heads = Heads(
                flows[:count].view(np.uint8).copy().view(FLOW),
                packets[:count].view(np.uint8).copy().view(PACKET),
                data[:size].copy(),
            )
            packets[:count].view(np.uint8).fill(0)
            self.state["out_flows"] = self.state["out_bytes"] = 0
            yield heads

    def advance(self, time_ns: int) -> Iterator[Heads]:
        """Lets time pass. Yields each batch that fills."""
        state = self.state
        state["flushing"] = pass_time(self._memory.state, time_ns, state["idle_ns"])
        state["sweep_at"] = -1
        yield from self.add(self._held, np.empty(0, DECODED))
        if state["pieces_waiting"]:
            self._give_up(abs(time_ns - self._pieces.ring["packet"]["time_ns"]) > TIMEOUT_NS)

    def flush(self) -> Iterator[Heads]:
        """Emits every head that waits, and gives up on fragments that wait."""
        if self.state["open"]:
            self.state["flushing"] = True
            yield from self.add(self._held, np.empty(0, DECODED))
        if self.state["pieces_waiting"]:
            self._give_up(np.ones(RING, bool))
        yield from self.take()

    def _give_up(self, pieces: NDArray[np.bool_]) -> None:
        ring = self._pieces.ring
        lone = np.flatnonzero(pieces & (ring["waiting"] != 0))
        ring["waiting"][lone] = ring["packet"]["datagram"][lone] = 0
        self.state["skipped"][LONE_FRAGMENT] += len(lone)
        self.state["pieces_waiting"] -= len(lone)

    def _output(self, flows: int) -> Output:
        head_bytes = HEAD_PACKETS * self._options.snap_bytes
        return Output(
            np.zeros(flows, FLOW),
            np.zeros((flows, HEAD_PACKETS), PACKET),
            np.empty(min(flows * head_bytes, BATCH_BYTES), np.uint8),
        )

    def _grow_slots(self) -> None:
        slots = _grown(self._memory.slots, QUEUES + self._options.max_flows + 1)
        buckets = _buckets(len(slots))
        rehash(self._memory.buckets, buckets)
        self._memory = self._memory._replace(slots=slots, buckets=buckets)
        if self._options.provisional_seconds:
            self._memory = self._memory._replace(young=_grown(self._memory.young, len(slots)))
