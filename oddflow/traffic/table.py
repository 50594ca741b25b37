"""The flow table: owns the arrays that its kernel works on, and grows them on demand."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from oddflow.traffic import timers, tracking
from oddflow.traffic.clock import NO_TIME, pass_time
from oddflow.traffic.decode import DECODED
from oddflow.traffic.events import EVENT
from oddflow.traffic.fragments import RING, TIMEOUT_NS
from oddflow.traffic.heads import FLOW, HEAD_PACKETS, PACKET, Heads, copied, joined
from oddflow.traffic.index import rehash
from oddflow.traffic.jit import Bytes, Record, Records
from oddflow.traffic.names.namer import Namer
from oddflow.traffic.options import TrafficOptions
from oddflow.traffic.reasons import LONE_FRAGMENT
from oddflow.traffic.state import (
    CELL,
    CELL_BYTES,
    DORMANT,
    OVER,
    PIECE,
    QUEUES,
    SLOT,
    STATE,
    Memory,
    Output,
    Pieces,
)
from oddflow.traffic.totals import TOTALS

if TYPE_CHECKING:
    import polars as pl

LINGER_SECONDS = 5  # that a flow which is over waits for its late packets
ESTABLISHED_SECONDS = 7440  # outlasts TCP's default keep-alive, as RFC 5382 asks of a NAT
BATCH_RECORDS = BATCH_EVENTS = 4096
FIRST_SIZE = 256
GROWTH = 4
# Room past a limit: for the flow or packet that passes it, and for the one after that.
SPARE = 2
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
    return np.zeros(2 << (slots - QUEUES - SPARE - 1).bit_length(), np.int64)


class FlowTable:
    def __init__(self, options: TrafficOptions) -> None:
        self._options = options
        state = np.zeros(1, STATE)
        self.state: Record = state[0]
        self.state["snap"] = options.snap_bytes
        timeouts = np.full(QUEUES, options.idle_seconds, float)
        timeouts[OVER] = min(options.idle_seconds, LINGER_SECONDS)
        timeouts[DORMANT] = max(options.idle_seconds, ESTABLISHED_SECONDS)
        self.state["timeout_ns"] = np.rint(timeouts * 1e9)
        self.state["with_records"] = options.records
        self.state["with_windows"] = options.windows
        self.state["max_flows"] = options.max_flows
        self.state["max_cells"] = options.pool_bytes // CELL.itemsize
        self.state["last_ns"] = self.state["told_ns"] = NO_TIME
        self.state["slots_made"] = QUEUES
        self.state["seed"] = np.frombuffer(os.urandom(STATE["seed"].itemsize), np.int64)
        slots = np.zeros(FIRST_SIZE, SLOT)
        slots["older"][:QUEUES] = slots["newer"][:QUEUES] = range(QUEUES)
        slots["sooner"][: timers.LISTS] = slots["later"][: timers.LISTS] = range(timers.LISTS)
        self._memory = Memory(state, slots, _buckets(FIRST_SIZE), np.empty(FIRST_SIZE, CELL))
        held = np.empty(RING * options.snap_bytes, np.uint8)
        self._pieces = Pieces(np.zeros(RING, PIECE), np.zeros(RING, np.int64), held)
        self._held = np.frombuffer(held.data.toreadonly(), np.uint8)
        self._out = Output(
            *self._head_columns(min(FIRST_SIZE, options.batch_flows)),
            np.empty(BATCH_RECORDS, TOTALS),
            np.empty(BATCH_EVENTS, EVENT),
        )
        self._records: list[Records] = []
        self._namer = Namer(options)

    def add(self, data: Bytes, packets: Records) -> Iterator[Heads]:
        """Takes DECODED packets that lie in read-only `data`. Yields each batch that fills."""
        tracking.prepare(self._memory.state, data, packets)
        at = 0
        while True:
            at, stop = tracking.track(
                self._memory, self._pieces, self._held, self._out, data, packets, at
            )
            self._namer.label(self._out.events[: self.state["out_events"]], data, self._out.flows)
            self.state["out_events"] = 0
            if stop == tracking.DONE:
                return
            if stop == tracking.SLOTS_FULL:
                self._grow_slots()
            elif stop == tracking.CELLS_FULL:
                self._grow_cells()
            elif stop == tracking.RECORDS_FULL:
                self._set_records_aside()
                yield next(self.take(), Heads.empty())
            elif stop == tracking.HEADS_FULL:
                yield from self.take()
                if len(self._out.flows) < self._options.batch_flows:
                    columns = self._head_columns(self._options.batch_flows)
                    self._out = Output(*columns, self._out.records, self._out.events)

    def take(self) -> Iterator[Heads]:
        """The heads that are ready, if there are any."""
        count, size = self.state["out_flows"], self.state["out_bytes"]
        if count:
            flows, packets = self._out.flows[:count], self._out.packets[:count]
            heads = Heads(copied(flows), copied(packets), self._out.data[:size].copy())
            np.frombuffer(flows, np.uint8).fill(0)
            np.frombuffer(packets, np.uint8).fill(0)
            self.state["out_flows"] = self.state["out_bytes"] = 0
            yield heads

    @property
    def records_waiting(self) -> int:
        return sum(map(len, self._records)) + int(self.state["out_records"])

    def take_records(self) -> tuple[Records, dict[str, pl.Series]]:
        """TOTALS, and the columns that name them."""
        self._set_records_aside()
        parts, self._records = self._records, []
        return joined(parts), self._namer.take_columns()

    @property
    def memory_bytes(self) -> int:
        slots, cells = self.state["slots_made"], self.state["cells_made"]
        used = self._memory.slots[:slots], self._memory.cells[:cells], self._memory.buckets
        arrays = *used, *self._pieces, *self._out, *self._records
        return sum(array.nbytes for array in arrays) + self._namer.memory_bytes

    def advance(self, time_ns: int) -> Iterator[Heads]:
        """Lets time pass. Yields each batch that fills."""
        pass_time(self._memory.state, time_ns)
        self.state["sweep_at"] = -1
        yield from self.add(self._held, np.empty(0, DECODED))
        if self.state["pieces_waiting"]:
            self._give_up(abs(time_ns - self._pieces.ring["packet"]["time_ns"]) > TIMEOUT_NS)

    def finish(self) -> Iterator[Heads]:
        """Emits the heads that wait, ends every flow, and gives up on fragments."""
        if self.state["open"]:
            self.state["ending"] = True
            yield from self.add(self._held, np.empty(0, DECODED))
        if self.state["pieces_waiting"]:
            self._give_up(np.ones(RING, bool))
        yield from self.take()

    def _set_records_aside(self) -> None:
        self._records.append(copied(self._out.records[: self.state["out_records"]]))
        self.state["out_records"] = 0

    def _give_up(self, pieces: NDArray[np.bool_]) -> None:
        ring = self._pieces.ring
        lone = np.flatnonzero(pieces & (ring["waiting"] != 0))
        ring["waiting"][lone] = ring["packet"]["datagram"][lone] = 0
        self.state["skipped"][LONE_FRAGMENT] += len(lone)
        self.state["pieces_waiting"] -= len(lone)

    def _head_columns(self, flows: int) -> tuple[Records, Records, Bytes]:
        head_bytes = HEAD_PACKETS * self._options.snap_bytes
        return (
            np.zeros(flows, FLOW),
            np.zeros((flows, HEAD_PACKETS), PACKET),
            np.empty(min(flows * head_bytes, BATCH_BYTES), np.uint8),
        )

    def _grow_cells(self) -> None:
        packet_cells = self._options.snap_bytes // CELL_BYTES + 2
        most = self.state["max_cells"] + SPARE * packet_cells
        self._memory = self._memory._replace(cells=_grown(self._memory.cells, most))

    def _grow_slots(self) -> None:
        slots = _grown(self._memory.slots, QUEUES + self._options.max_flows + SPARE)
        buckets = _buckets(len(slots))
        rehash(self._memory.buckets, buckets)
        self._memory = self._memory._replace(slots=slots, buckets=buckets)
