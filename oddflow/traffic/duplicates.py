"""Finds the second copies that a mirror makes, or that a capture on several interfaces holds.

A copy that came by another path (VLAN, interface or a hop more) is easy to tell, and so is one with
an IPv4 ID that its sender does not repeat. Otherwise it looks just like a duplicate ACK. But a
mirror copies every packet, from a flow's first on, and each only once. So such a repeat counts as
a copy only in a direction that has had copies from its start, or two packets running in pairs.

Floods and looped replays repeat packets too. So by one path, what keeps coming is no copy, nor is
what comes after time went back, nor what comes far behind, unless copies lately came close behind.
"""

import numpy as np

from oddflow.traffic.clock import NO_TIME
from oddflow.traffic.jit import (
    Bytes,
    Record,
    Records,
    be16,
    fold,
    inline,
    kernel,
    le32,
    le64,
    mix,
    prefetch,
    u8,
)
from oddflow.traffic.protocols import ACK
from oddflow.traffic.reasons import DUPLICATE

# Longer than a switch holds a copy, and shorter than a retransmission timer.
COPY_NS = 10_000_000
MAX_HOPS = 2
CLOSE_PACKETS = 64
LATELY_NS = 60 * 10**9
MAX_REPEATS = 8  # by one path; a mirror makes 7 of an ACK and its three duplicates
COMPARED_BYTES = 96  # after the IP header; the transport checksum stands for the rest
PLACES = 1 << 15  # in each table; a newcomer takes the place
LOOKAHEAD = 16  # packets between a prefetch and its use
_ODD = 0x2545F4914F6CDD1D

# What tells a packet's direction, and the packet itself, from others.
IDENTITY = np.dtype([(name, "i8") for name in ("key", "digest", "ip_id", "ttl")])
RECENT = np.dtype(
    [
        ("digest", "i8"),
        ("time_ns", "i8"),
        ("path", "u4"),
        ("number", "u4"),  # in its direction, from 0
        ("place", "u4"),  # among all packets
        ("ttl", "u1"),
        ("repeat", "u1"),
        ("repeats", "u1"),  # by its own path, kept or not
        ("unique", "u1"),  # its IPv4 ID tells it from the packet before
    ],
    align=True,
)
DIRECTION = np.dtype(
    [
        ("key", "u4"),
        ("packets", "u4"),
        ("copied", "u4"),  # one more than the number of the last packet that had a copy
        ("paired", "u4"),  # and of the last that was kept as the second of a pair
        ("ip_id", "u4"),
    ]
)
MIRROR = np.dtype(
    [
        ("packets", "u4"),
        ("rewound_at", "u4"),  # the count of packets when an interface's time last went back
        ("active_until_ns", "i8"),
        ("last_ns", "i8"),
        ("interface", "i8"),
    ],
    align=True,
)


@inline
def _digest(ip: Bytes, start: int, digest: int) -> int:
    stop = min(len(ip), start + COMPARED_BYTES)
    for at in range(start, stop - 8, 8):
        digest = mix(digest ^ le64(ip, at), _ODD)
    if stop - start >= 8:
        return mix(digest ^ le64(ip, stop - 8), _ODD)
    for at in range(start, stop):
        digest = mix(digest ^ u8(ip, at), _ODD)
    return digest


@inline
def _identify(seen: Record, packet: Record, ip: Bytes) -> None:
    key = fold(fold(packet.a0, packet.b0), packet.rest << 1 | packet.side)
    if packet.rest >> 40 & 0xFF == 4:
        ip_id, ttl = be16(ip, 4), u8(ip, 8)
        digest = _digest(ip, 20, fold(key, le32(ip, 4) << 24 ^ packet.length))
    else:
        key, ip_id, ttl = fold(fold(key, packet.a1), packet.b1), 0, u8(ip, 7)
        digest = _digest(ip, 40, fold(key, packet.length))
    seen.key, seen.digest, seen.ip_id, seen.ttl = key, digest, ip_id, ttl


@inline
def _is_copy(
    packet: Record, seen: Record, recent: Records, directions: Records, mirror: Record
) -> bool:
    key, digest, ip_id, ttl = seen.key, seen.digest, seen.ip_id, seen.ttl
    direction, first = directions[key & (PLACES - 1)], recent[digest & (PLACES - 1)]
    if direction.key != key >> 32 & 0xFFFFFFFF:
        direction.key = key >> 32
        direction.packets = direction.copied = direction.paired = direction.ip_id = 0
    path = (packet.segment ^ packet.interface) & 0xFFFFFFFF
    hops = abs(ttl - first.ttl)
    repeat = first.digest == digest and abs(packet.time_ns - first.time_ns) <= COPY_NS
    if repeat and hops <= MAX_HOPS and (hops or path != first.path):
        return True
    behind = (mirror.packets - first.place) & 0xFFFFFFFF
    repeat &= behind < (mirror.packets - mirror.rewound_at) & 0xFFFFFFFF
    first.repeats = min(first.repeats, MAX_REPEATS) + 1 if repeat else 0
    mirror.packets += 1
    close = behind < CLOSE_PACKETS
    first.time_ns, first.place = packet.time_ns, mirror.packets
    if 0 < first.repeats <= MAX_REPEATS and (close or packet.time_ns < mirror.active_until_ns):
        bare_ack = packet.flags == ACK and packet.payload_at == packet.length
        second_pair = first.number == direction.paired and not first.repeat
        mirrored = direction.copied > 0 or (second_pair if first.number else not bare_ack)
        mirrored &= not packet.to_group  # discovery protocols send each message twice on purpose
        if not hops and (first.unique or (mirrored and first.number >= direction.copied)):
            direction.copied = max(direction.copied, first.number + 1)
            if close:
                mirror.active_until_ns = packet.time_ns + LATELY_NS
            return True
        if not first.repeat:
            direction.paired = direction.packets + 1
    first.repeat = repeat
    first.digest, first.path, first.ttl = digest, path, ttl
    first.number, first.unique = direction.packets, ip_id != 0 and ip_id != direction.ip_id
    direction.packets += 1
    direction.ip_id = ip_id
    return False


@kernel
def _mark(
    data: Bytes,
    packets: Records,
    identities: Records,
    recent: Records,
    directions: Records,
    mirrors: Records,
) -> None:
    """In two passes, so that neither waits for memory."""
    for number in range(len(packets)):
        packet, seen = packets[number], identities[number]
        ahead = packets[min(number + LOOKAHEAD, len(packets) - 1)].at
        prefetch(data, ahead + 56)
        prefetch(data, ahead + 20 + COMPARED_BYTES - 1)
        if not packet.skip:
            _identify(seen, packet, data[packet.at : packet.at + packet.captured])
    mirror = mirrors[0]
    for number in range(len(packets)):
        packet, coming = packets[number], identities[min(number + LOOKAHEAD, len(packets) - 1)]
        prefetch(recent, coming.digest & (PLACES - 1))
        prefetch(directions, coming.key & (PLACES - 1))
        if packet.skip or packet.time_ns == NO_TIME:
            continue
        if packet.interface == mirror.interface and packet.time_ns < mirror.last_ns - COPY_NS:
            mirror.rewound_at = mirror.packets
        mirror.last_ns, mirror.interface = packet.time_ns, packet.interface
        if _is_copy(packet, identities[number], recent, directions, mirror):
            packet.skip = DUPLICATE


class Deduplicator:
    def __init__(self) -> None:
        self._tables = np.zeros(PLACES, RECENT), np.zeros(PLACES, DIRECTION), np.zeros(1, MIRROR)
        self._identities = np.zeros(0, IDENTITY)

    def mark(self, data: Bytes, packets: Records) -> None:
        """Sets `skip` in each DECODED packet that is a copy."""
        if len(self._identities) < len(packets):
            self._identities = np.zeros(len(packets), IDENTITY)
        _mark(data, packets, self._identities, *self._tables)

    @property
    def memory_bytes(self) -> int:
        return sum(table.nbytes for table in self._tables)
