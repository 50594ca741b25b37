"""Slices of pcap and pcapng files -> batches of frames."""

import struct
from collections.abc import Generator, Iterator
from typing import TypeAlias

import numpy as np

from oddflow.errors import CaptureError, LimitError
from oddflow.traffic import containers
from oddflow.traffic.compression import MAGIC_SIZE, Unpacker, is_compressed
from oddflow.traffic.containers import INTERFACE, PCAP_MAGICS, SECTION_BLOCK, SMALLEST_BLOCK
from oddflow.traffic.decode import FRAME
from oddflow.traffic.formats import not_a_capture
from oddflow.traffic.jit import Bytes, Records
from oddflow.traffic.options import TrafficOptions

Frames: TypeAlias = tuple[Bytes, Records]  # a buffer and its FRAMEs, valid until the next batch

BATCH_FRAMES = 2048  # few enough that a batch stays in the CPU's cache from stage to stage
MAX_INTERFACES = 1 << 16  # in one section
PCAP_HEADER_SIZE = 24
NANOSECOND_MAGIC, MODIFIED_MAGIC = 0xA1B23C4D, 0xA1B2CD34
BYTE_ORDERS = {b"\x1a\x2b\x3c\x4d": ">", b"\x4d\x3c\x2b\x1a": "<"}
TIME_RESOLUTION, TIME_OFFSET = 9, 14
_COMPRESSED = containers.GZIP_MAGIC << 8, containers.ZSTD_MAGIC
_MAGICS = [magic.to_bytes(4) for magic in (*PCAP_MAGICS, SECTION_BLOCK, *_COMPRESSED)]


def is_capture(start: bytes) -> bool:
    """Whether plain bytes start like a capture. One that is empty or cut off does."""
    return any(magic.startswith(start[:MAGIC_SIZE]) for magic in _MAGICS)


def _interface(block: bytes, order: str) -> tuple[int, int, int, int]:
    """An INTERFACE from its description block."""
    link_type, snap = struct.unpack_from(order + "H2xI", block, 8)
    rate, offset, at = 10**6, 0, 16
    while at + 8 <= len(block):
        code, size = struct.unpack_from(order + "HH", block, at)
        if code == 0:
            break
        if code == TIME_RESOLUTION and size == 1:
            rate = (2 if block[at + 4] & 0x80 else 10) ** (block[at + 4] & 0x7F)
        elif code == TIME_OFFSET and size == 8:
            (offset,) = struct.unpack_from(order + "q", block, at + 4)
        at += 4 + (size + 3) // 4 * 4
    return min(rate, 2**64 - 1), min(offset, 1 << 40), link_type, snap


class Framer:
    """For plain bytes. Only a record that spans two slices is copied."""

    def __init__(self, max_record_bytes: int) -> None:
        self._limit = max_record_bytes
        self._frames = np.empty(BATCH_FRAMES, FRAME)
        self._interfaces = np.empty(4, INTERFACE)
        self._compressed = memoryview(b"")
        self.reset()

    def reset(self) -> None:
        self._partial = bytearray()  # the start of a record
        self._wanted = 0  # the size that it must reach before another look
        self._offset = 0  # of that record, in its file
        self._order = ""  # until a file header is read
        self._pcap: tuple[int, int, int] | None = None  # walk_pcap's last arguments
        self._interface_count = 0

    def feed(self, chunk: memoryview) -> Iterator[Frames]:
        """Stops where a compressed file starts."""
        while chunk:
            if self._partial:
                missing = self._wanted - len(self._partial)
                self._partial += chunk[:missing]
                if len(self._partial) < self._wanted:
                    break
                view, chunk = memoryview(self._partial), chunk[missing:]
            else:
                view, chunk = chunk, chunk[:0]
            rest = yield from self._walk(view.toreadonly())
            if not self._wanted:
                self.reset()
                self._compressed = memoryview(b"".join((rest, chunk))) if chunk else rest
                return
            self._partial = bytearray(rest)

    @property
    def missing_zeros(self) -> int:
        """How many bytes the unfinished record lacks, if they could all be zeros. Otherwise 0."""
        have, missing = len(self._partial), self._wanted - len(self._partial)
        if self._pcap:
            return missing if have > self._pcap[0] else 0
        return missing if have > SMALLEST_BLOCK and missing < 4 else 0  # a block ends in its size

    def take_compressed(self) -> memoryview:
        """What `feed` left unread."""
        rest, self._compressed = self._compressed, memoryview(b"")
        return rest

    def end_file(self) -> str | None:
        """Makes ready for another file, and says so if this one was cut off."""
        partial, offset, started = self._partial, self._offset, self._order
        self.reset()
        if not partial:
            return None
        if not started and not is_capture(bytes(partial)):
            raise not_a_capture(bytes(partial))
        return f"cut off at byte {offset + len(partial):,}, in the record at byte {offset:,}"

    def _walk(self, view: memoryview) -> Generator[Frames, None, memoryview]:
        data, at = np.frombuffer(view, np.uint8), 0
        while True:
            count, reached, stop = self._walk_records(data, at)
            if count:
                yield data, self._frames[:count]
            self._offset += reached - at
            at = reached
            if stop == containers.HEADER:
                if is_compressed(view[at:]):
                    self._wanted = 0
                    return view[at:]
                stop = self._read_header(view[at:])
                if at + stop <= len(view):
                    self._offset += stop
                    at += stop
                    continue
            if stop == containers.DAMAGED:
                raise self._damaged()
            if stop == containers.TOO_LARGE:
                raise self._too_large()
            if stop != containers.FULL:
                self._wanted = stop
                return view[at:]

    def _walk_records(self, data: Bytes, at: int) -> tuple[int, int, int]:
        if not self._order:
            return 0, at, containers.HEADER if at + MAGIC_SIZE <= len(data) else MAGIC_SIZE
        common = data, at, self._frames, self._limit, self._order == ">"
        if self._pcap:
            return containers.walk_pcap(*common, *self._pcap)
        return containers.walk_pcapng(*common, self._interfaces[: self._interface_count])

    def _read_header(self, view: memoryview) -> int:
        """Returns the size of the header at the start of `view`, and reads it if it is whole."""
        magic = int.from_bytes(view[:MAGIC_SIZE])
        if magic in PCAP_MAGICS:
            if len(view) >= PCAP_HEADER_SIZE:
                self._start_pcap(view, ">" if magic >> 24 == 0xA1 else "<")
            return PCAP_HEADER_SIZE
        if magic == SECTION_BLOCK:
            return self._start_section(view) if len(view) >= SMALLEST_BLOCK else SMALLEST_BLOCK
        if not self._order:
            raise not_a_capture(view)
        return self._add_interface(view)

    def _start_pcap(self, view: memoryview, order: str) -> None:
        magic, link_type = struct.unpack_from(order + "I16xI", view)
        self._order, self._offset = order, 0
        self._pcap = (
            24 if magic == MODIFIED_MAGIC else 16,
            1 if magic == NANOSECOND_MAGIC else 1000,
            link_type & 0xFFFF,  # the high bits describe the frame check sequence
        )

    def _start_section(self, view: memoryview) -> int:
        order = BYTE_ORDERS.get(bytes(view[8:12]))
        if order is None:
            raise self._damaged() if self._order else not_a_capture(view)
        size: int = struct.unpack_from(order + "I", view, 4)[0]
        if size < SMALLEST_BLOCK:
            raise self._damaged()
        if size > self._limit:
            raise self._too_large()
        if size <= len(view):
            self._order, self._pcap, self._interface_count = order, None, 0
        return size

    def _add_interface(self, view: memoryview) -> int:
        size: int = struct.unpack_from(self._order + "I", view, 4)[0]
        if self._interface_count == MAX_INTERFACES:
            raise LimitError(f"a section has more than {MAX_INTERFACES:,} interfaces")
        if self._interface_count == len(self._interfaces):
            self._interfaces = np.resize(self._interfaces, 2 * self._interface_count)
        try:
            self._interfaces[self._interface_count] = _interface(bytes(view[:size]), self._order)
        except struct.error:
            raise self._damaged() from None
        self._interface_count += 1
        return size

    def _damaged(self) -> CaptureError:
        return CaptureError(f"the capture is damaged at byte {self._offset:,}")

    def _too_large(self) -> LimitError:
        return LimitError(
            f"the record at byte {self._offset:,} is damaged,"
            f" or larger than the limit of {self._limit:,} bytes"
        )


class CaptureParser:
    """For captures in any format and compression, which may be joined end to end."""

    def __init__(self, options: TrafficOptions) -> None:
        self._unpacker = Unpacker(options.max_decompressed_bytes)
        self._framer = Framer(options.max_record_bytes)
        self._packets = 0  # of this file

    @property
    def missing_zeros(self) -> int:
        return self._framer.missing_zeros

    def feed(self, chunk: bytes | memoryview) -> Iterator[Frames]:
        """After an error, the next slice is taken for the start of a file."""
        try:
            for piece in self._unpacker.feed(memoryview(chunk)):
                for data, frames in self._framer.feed(piece):
                    self._packets += len(frames)
                    yield data, frames
                if rest := self._framer.take_compressed():
                    self._unpacker.give_back(rest)
        except (CaptureError, LimitError):
            self._unpacker.end_file()
            self._framer.reset()
            raise

    def end_file(self) -> str | None:
        """Makes ready for another file, and says so if this one was cut off."""
        in_member, packets, self._packets = self._unpacker.compressed, self._packets, 0
        list(self._framer.feed(memoryview(self._unpacker.end_file())))
        note = self._framer.end_file()
        return f"cut off in its compressed data; {packets:,} packets read" if in_member else note
