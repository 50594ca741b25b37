"""The bytes of captures in, flow heads and records out, with no I/O."""

from __future__ import annotations

import re
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from oddflow.errors import CaptureError, LimitError
from oddflow.traffic.clock import NO_TIME
from oddflow.traffic.compression import MAGIC_SIZE, Member, is_compressed
from oddflow.traffic.decode import DECODED, decode
from oddflow.traffic.framing import BATCH_FRAMES, Framer
from oddflow.traffic.heads import Heads, copied
from oddflow.traffic.jit import Bytes, Records
from oddflow.traffic.options import MIB, TrafficOptions
from oddflow.traffic.reasons import REASONS
from oddflow.traffic.table import FlowTable
from oddflow.traffic.wild_times import LOOKAHEAD, TimeFilter

if TYPE_CHECKING:
    import polars as pl

MAX_NOTES = 100
FREE_BYTES = 128 * MIB  # unpacked before the compression ratio is held against a stream
_ZEROS = re.compile(b"\0*")

# Sees each batch of DECODED packets before the flow table does, and may set their `skip`.
Sieve = Callable[[Bytes, Records], None]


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
    provisional_heads: int = 0


class FlowStream:
    """Flows continue from one file to the next. Run each iterator to its end before the next call.

    After an error, `finish` still gives the flows that were read before it. With `records` in the
    options, a batch of heads may be empty: it is a chance to take the records that wait.
    """

    def __init__(self, options: TrafficOptions, sieve: Sieve | None = None) -> None:
        self._sieve = sieve
        self._limit = options.max_decompressed_bytes
        self._tzsp_ports = np.array(options.tzsp_ports, np.int64)
        self._framer = Framer(options.max_record_bytes)
        self._table = FlowTable(options)
        self._packets = np.empty(BATCH_FRAMES + LOOKAHEAD, DECODED)
        self._times = TimeFilter()
        self._member: Member | None = None
        self._after_member: bytes | None = None  # too few bytes to tell what follows a member
        self._decompressed = 0
        self._earned = FREE_BYTES  # what the members before this one may unpack to
        self._notes: list[str] = []
        self.first_ns: int | None = None  # the first packet's time

    def feed(self, chunk: bytes | memoryview) -> Iterator[Heads]:
        """Takes any slice of the input. `chunk` may be reused once the iterator has ended."""
        view = memoryview(chunk)
        try:
            while view:
                if self._member:
                    view = yield from self._unpack(self._member, view)
                elif self._after_member is not None:
                    view = self._look_past_member(self._after_member, view)
                elif view := (yield from self._read(view)):
                    self._member = Member(view)
        except (CaptureError, LimitError):
            self._member = self._after_member = None
            self._framer.reset()
            raise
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
    def memory_bytes(self) -> int:
        return self._table.memory_bytes

    @property
    def records_waiting(self) -> int:
        return self._table.records_waiting

    def take_records(self) -> pl.DataFrame:
        """The records made since the last call, with `oddflow.records.SCHEMA`."""
        from oddflow.traffic.totals_frame import to_frame  # scoring has no use for Polars

        return to_frame(*self._table.take_records())

    def end_file(self, name: str = "") -> None:
        """Says that a file ends here, so that the next one is read even if this one is cut off."""
        member, self._member, self._after_member = self._member, None, None
        note = self._framer.end_file()
        if member:
            self._earned += member.taken * member.max_ratio
            note = f"cut off in its compressed data; {self.summary().packets:,} packets read"
        if note and len(self._notes) < MAX_NOTES:
            self._notes.append(f"{name or 'the capture'} is {note}")

    def finish(self) -> Iterator[Heads]:
        """Ends the input, and with it every flow."""
        self.end_file()
        yield from self._release()
        yield from self._table.flush(end=True)

    def flush(self) -> Iterator[Heads]:
        """Emits the heads that wait. Their flows stay open, for input that will go on."""
        yield from self._release()
        yield from self._table.flush(end=False)

    def summary(self) -> Summary:
        state = self._table.state
        counts = state["skipped"].tolist()
        return Summary(
            packets=int(state["packets"]) + self._times.waiting,
            flows=int(state["emitted"]),
            skipped={name: counts[code] for code, name in REASONS.items() if counts[code]},
            notes=(*self._notes, *self._times.notes()),
            packets_in_flows=int(state["used"]),
            early_heads=int(state["early"]),
            evicted_flows=int(state["evicted"]),
            windows=int(state["windows"]),
            lost_windows=int(state["lost_windows"]),
            opened_flows=int(state["opened"]),
        )

    def _read(self, view: memoryview) -> Generator[Heads, None, memoryview]:
        """Reads plain bytes. Returns the rest of them if a compressed file starts there."""
        for data, frames in self._framer.feed(view):
            yield from self._track(data, frames)
        return self._framer.take_compressed()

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
        if self._sieve:
            self._sieve(data, packets)
        yield from self._table.add(data, packets)

    def _unpack(self, member: Member, view: memoryview) -> Generator[Heads, None, memoryview]:
        before = member.taken
        for piece in member.unpack(view):
            self._decompressed += len(piece)
            if self._decompressed > self._limit:
                raise LimitError(f"the capture unpacks to more than {self._limit:,} bytes")
            if self._decompressed > self._earned + member.taken * member.max_ratio:
                raise LimitError(
                    f"the capture unpacks to more than {member.max_ratio:,} times its size;"
                    " if that is right, unpack it first"
                )
            if (yield from self._read(memoryview(piece))):
                raise LimitError("the capture is compressed twice, and the limit is once")
        if member.ended:
            self._earned += member.taken * member.max_ratio
            self._member, self._after_member = None, b""
        return view[member.taken - before :]

    def _look_past_member(self, held: bytes, view: memoryview) -> memoryview:
        """Another member may go on in the middle of a record, where the framer would not look."""
        if held:
            view = memoryview(held + view)
        elif padding := _ZEROS.match(view):
            view = view[padding.end() :]
        if len(view) < MAGIC_SIZE:
            self._after_member = bytes(view)
            return view[:0]
        self._after_member = None
        self._member = Member(view) if is_compressed(view) else None
        return view
