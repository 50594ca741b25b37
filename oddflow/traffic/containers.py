"""Kernels that walk the records of pcap and pcapng files.

Each fills `frames` from `data[at:]` and returns how many it found, the offset that it reached,
and why it stopped: a positive number is the size of a record that is not all there yet.
"""

import numpy as np

from oddflow.traffic.clock import NO_TIME
from oddflow.traffic.decode import NO_LINK
from oddflow.traffic.jit import Bytes, Record, Records, be16, be32, inline, kernel, le16, le32

FULL, HEADER, DAMAGED, TOO_LARGE = 0, -1, -2, -3

NS_PER_SECOND = 10**9
LATEST_NS = 1 << 62  # in 2116; differences between times must not overflow

# The first four bytes of a file, read in network order.
PCAP_MAGICS = (0xA1B2C3D4, 0xA1B23C4D, 0xA1B2CD34, 0xD4C3B2A1, 0x4D3CB2A1, 0x34CDB2A1)
SECTION_BLOCK, GZIP_MAGIC, ZSTD_MAGIC = 0x0A0D0D0A, 0x1F8B08, 0x28B52FFD
ZSTD_SKIPPABLE, ZSTD_SKIPPABLE_MASK = 0x502A4D18, 0xF0FFFFFF
BZIP2_MAGIC, XZ_MAGIC = 0x425A68, 0xFD377A58
INTERFACE_BLOCK, OLD_PACKET_BLOCK, SIMPLE_PACKET_BLOCK, PACKET_BLOCK = 1, 2, 3, 6
SMALLEST_BLOCK = 12

INTERFACE = np.dtype(
    [("ticks_per_second", "u8"), ("offset_s", "i8"), ("link_type", "i4"), ("snap", "u4")],
    align=True,
)


@inline
def _u32(data: Bytes, at: int, big: bool) -> int:
    return be32(data, at) if big else le32(data, at)


@inline
def _starts_file(magic: int) -> bool:
    return (
        magic in PCAP_MAGICS
        or magic in (SECTION_BLOCK, ZSTD_MAGIC, XZ_MAGIC)
        or magic >> 8 == GZIP_MAGIC
        or (magic >> 8 == BZIP2_MAGIC and 0x31 <= magic & 0xFF <= 0x39)
        or magic & ZSTD_SKIPPABLE_MASK == ZSTD_SKIPPABLE
    )


@kernel
def walk_pcap(
    data: Bytes,
    at: int,
    frames: Records,
    limit: int,
    big: bool,
    header_size: int,
    ns_per_tick: int,
    link_type: int,
) -> tuple[int, int, int]:
    for count in range(len(frames)):
        if at + header_size > len(data):
            return count, at, header_size
        captured, length = _u32(data, at + 8, big), _u32(data, at + 12, big)
        # A time can equal a magic number, but no file header has sound lengths after it.
        if not 0 < captured <= length <= limit:
            if _starts_file(be32(data, at)):
                return count, at, HEADER
            if captured > limit:
                return count, at, TOO_LARGE
        if at + header_size + captured > len(data):
            return count, at, header_size + captured
        frame = frames[count]
        seconds, ticks = _u32(data, at, big), _u32(data, at + 4, big)
        frame.time_ns = seconds * NS_PER_SECOND + ticks * ns_per_tick
        frame.at, frame.captured, frame.length = at + header_size, captured, length
        frame.link_type, frame.interface = link_type, 0
        if not captured | length:  # a crash can leave zeros at the end of a file
            frame.link_type, frame.time_ns = NO_LINK, NO_TIME
        at += header_size + captured
    return len(frames), at, FULL


@inline
def _time_ns(high: int, low: int, interface: Record) -> int:
    ticks, rate = np.uint64(high << 32 | low), interface.ticks_per_second
    seconds = int(np.int64(min(ticks // rate, np.uint64(LATEST_NS)))) + interface.offset_s
    if not 0 <= seconds < LATEST_NS // NS_PER_SECOND:
        return NO_TIME
    return int(seconds * NS_PER_SECOND + int(ticks % rate * (NS_PER_SECOND / rate)))


@inline
def _read_block(frame: Record, block: Bytes, kind: int, big: bool, interfaces: Records) -> None:
    simple = kind == SIMPLE_PACKET_BLOCK
    frame.at = 12 if simple else 28
    room = len(block) - 4 - frame.at
    number = 0 if simple else _u32(block, 8, big)
    if kind == OLD_PACKET_BLOCK:
        number = be16(block, 8) if big else le16(block, 8)
    frame.interface, frame.time_ns, frame.captured, frame.link_type = number, NO_TIME, 0, NO_LINK
    if number >= len(interfaces):
        return
    interface = interfaces[number]
    if simple:
        frame.length = _u32(block, 8, big)
        captured = min(frame.length, room, interface.snap or room)
    else:
        captured, frame.length = _u32(block, 20, big), _u32(block, 24, big)
        frame.time_ns = _time_ns(_u32(block, 12, big), _u32(block, 16, big), interface)
    if 0 <= captured <= room:
        frame.captured, frame.link_type = captured, interface.link_type


@kernel
def walk_pcapng(
    data: Bytes, at: int, frames: Records, limit: int, big: bool, interfaces: Records
) -> tuple[int, int, int]:
    count = 0
    while count < len(frames):
        if at + SMALLEST_BLOCK > len(data):
            return count, at, SMALLEST_BLOCK
        kind, size = _u32(data, at, big), _u32(data, at + 4, big)
        if kind != PACKET_BLOCK and _starts_file(be32(data, at)):
            return count, at, HEADER
        if size < SMALLEST_BLOCK or size % 4:
            return count, at, DAMAGED
        if size > limit:
            return count, at, TOO_LARGE
        if at + size > len(data):
            return count, at, size
        if _u32(data, at + size - 4, big) != size:
            return count, at, DAMAGED
        if kind == INTERFACE_BLOCK:
            return count, at, HEADER
        if kind in (PACKET_BLOCK, SIMPLE_PACKET_BLOCK, OLD_PACKET_BLOCK):
            _read_block(frames[count], data[at : at + size], kind, big, interfaces)
            frames[count].at += at
            count += 1
        at += size
    return count, at, FULL
