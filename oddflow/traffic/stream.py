"""The bytes of captures in, flow heads and records out, with no I/O."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from oddflow.traffic.clock import NO_TIME
from oddflow.traffic.coverage import CUTS, count_cuts, cut_warning, one_way_warning
from oddflow.traffic.decode import DECODED, decode
from oddflow.traffic.duplicates import Deduplicator
from oddflow.traffic.framing import BATCH_FRAMES, CaptureParser
from oddflow.traffic.heads import Heads, copied
from oddflow.traffic.jit import Bytes, Records
from oddflow.traffic.options import TrafficOptions
from oddflow.traffic.reasons import REASONS
from oddflow.traffic.table import FlowTable
from oddflow.traffic.wild_times import LOOKAHEAD, TimeFilter

if TYPE_CHECKING:
    import polars as pl

MAX_NOTES = 100
MIN_SNAP_BYTES = 512  # what the default model reads of a packet

# Sees each batch of DECODED packets before the flow table does, and may set their `skip`.
PacketFilter = Callable[[Bytes, Records], None]


@dataclass(frozen=True)
class Summary:
    """`opened_flows` is `flows` plus the heads that still wait.

    Once a stream is finished, `packets` is `packets_in_flows` plus all that were skipped.
    """

    packets: int = 0
    flows: int = 0  # heads, without later windows
    skipped: dict[str, int] = field(default_factory=dict)  # packets, by reason
    notes: tuple[str, ...] = ()
    packets_in_flows: int = 0
    early_heads: int = 0  # emitted before they were due, because the pool was full
    evicted_flows: int = 0  # forgotten while still open, because the table was full
    windows: int = 0  # later looks at long flows
    lost_windows: int = 0  # begun, and given up because the pool was full
    opened_flows: int = 0


class FlowStream:
    """Flows continue from one file to the next. Run each iterator to its end before the next call.

    After an error, `finish` still gives the flows that were read before it. With `records` in the
    options, a batch of heads may be empty: it is a chance to take the records that wait.
    """

    def __init__(self, options: TrafficOptions, packet_filter: PacketFilter | None = None) -> None:
        self._packet_filter = packet_filter
        self._tzsp_ports = np.array(options.tzsp_ports, np.int64)
        self._parser = CaptureParser(options)
        self._table = FlowTable(options)
        self._packets = np.empty(BATCH_FRAMES + LOOKAHEAD, DECODED)
        self._times = TimeFilter()
        self._deduplicator = Deduplicator() if options.deduplicate else None
        self.cuts = np.zeros(1, CUTS)  # a tap clears this now and then
        self._notes: list[str] = []
        self.first_ns: int | None = None  # the first packet's time

    def feed(self, chunk: bytes | memoryview) -> Iterator[Heads]:
        """Takes any slice of the input. `chunk` may be reused once the iterator has ended."""
        for data, frames in self._parser.feed(chunk):
            yield from self._track(data, frames)
        yield from self._table.take()

    def feed_frames(self, data: Bytes, frames: Records) -> Iterator[Heads]:
        """Takes FRAMEs that lie in read-only `data`, from a source that is no capture file."""
        for start in range(0, len(frames), BATCH_FRAMES):
            yield from self._track(data, copied(frames[start : start + BATCH_FRAMES]))
        yield from self._table.take()

    def advance(self, time_ns: int) -> Iterator[Heads]:
        """Says that packet time has reached `time_ns` with no packet. Emits the heads then due."""
        if self.first_ns is not None:
            yield from self._release()
            self._times.advance(time_ns)
            yield from self._table.advance(time_ns)
        yield from self._table.take()

    def settle(self) -> Iterator[Heads]:
        """Takes the packets that wait after a jump in time, for input that pauses here."""
        yield from self._release()
        yield from self._table.take()

    @property
    def last_ns(self) -> int | None:
        """The time of the last packet."""
        if (waiting_ns := self._times.last_waiting_ns()) != NO_TIME:
            return waiting_ns
        return None if self.first_ns is None else int(self._table.state["last_ns"])

    @property
    def time_ns(self) -> int:
        """The clock that dates the records: it never goes back, and none to come is older."""
        return int(self._table.state["stamp"])

    @property
    def serial(self) -> int:
        """Goes into the next flow's ID. A stream that takes over from another may set it."""
        return int(self._table.state["id_base"] + self._table.state["opened"])

    @serial.setter
    def serial(self, value: int) -> None:
        self._table.state["id_base"] = value - self._table.state["opened"]

    @property
    def memory_bytes(self) -> int:
        return sum(part.memory_bytes for part in (self._table, self._deduplicator) if part)

    @property
    def records_waiting(self) -> int:
        return self._table.records_waiting

    def take_records(self) -> pl.DataFrame:
        """The records made since the last call, with `oddflow.records.SCHEMA`."""
        from oddflow.traffic.frames import from_totals  # scoring has no use for Polars

        return from_totals(*self._table.take_records())

    def end_file(self, name: str = "") -> None:
        """Says that a file ends here, so that the next one is read even if this one is cut off."""
        if (note := self._parser.end_file()) and len(self._notes) < MAX_NOTES:
            self._notes.append(f"{name or 'the capture'} is {note}")

    def finish(self) -> Iterator[Heads]:
        """Ends the input, and with it every flow."""
        self.end_file()
        yield from self._release()
        yield from self._table.finish()

    def summary(self) -> Summary:
        state = self._table.state
        counts = state["skipped"].tolist()
        warnings = (
            self._times.warning(),
            cut_warning(self.cuts, MIN_SNAP_BYTES),
            one_way_warning(int(state["connections"]), int(state["one_way"])),
        )
        return Summary(
            packets=int(state["packets"]) + self._times.waiting,
            flows=int(state["emitted"]),
            skipped={name: counts[code] for code, name in REASONS.items() if counts[code]},
            notes=(*self._notes, *filter(None, warnings)),
            packets_in_flows=int(state["used"]),
            early_heads=int(state["early"]),
            evicted_flows=int(state["evicted"]),
            windows=int(state["windows"]),
            lost_windows=int(state["lost_windows"]),
            opened_flows=int(state["opened"]),
        )

    def _track(self, data: Bytes, frames: Records) -> Iterator[Heads]:
        if self.first_ns is None:
            self.first_ns = max(int(frames["time_ns"][0]), 0)
        yield from self._add(*self._times.settle(data, frames))

    def _release(self) -> Iterator[Heads]:
        if held := self._times.release():
            yield from self._add(*held)

    def _add(self, data: Bytes, frames: Records) -> Iterator[Heads]:
        packets = self._packets[: len(frames)]
        decode(data, frames, self._tzsp_ports, packets)
        count_cuts(packets, self.cuts)
        if self._packet_filter:
            self._packet_filter(data, packets)
        if self._deduplicator:
            self._deduplicator.mark(data, packets)
        yield from self._table.add(data, packets)
