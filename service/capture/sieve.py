"""Packets that a tap leaves out: a mirror's second copies, and oddflow's own traffic.

A copy that came by another path (VLAN, interface or a hop more) is easy to tell, and so is one with
an IPv4 ID that its sender does not repeat. Otherwise it looks just like a duplicate ACK. But a
mirror copies every packet, from a flow's first on, and each only once. So such a repeat counts as
a copy only in a direction that has had copies from its start, or two packets running in pairs.

Floods and looped replays repeat packets too. So by one path, what keeps coming is no copy, and
neither is what comes far behind, unless the tap has lately had copies close behind.
"""

from __future__ import annotations

from collections.abc import Iterable
from ipaddress import ip_address

import numpy as np

from oddflow.service.bus.connections import Connection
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
    u8,
)
from oddflow.traffic.protocols import ACK, TCP, UDP
from oddflow.traffic.reasons import DUPLICATE, OWN_TRAFFIC, TRUNCATED

# Longer than a switch holds a copy, and shorter than a retransmission timer.
COPY_NS = 10_000_000
MOST_HOPS = 2
CLOSE_PACKETS = 64
LATELY_NS = 60 * 10**9
MOST_REPEATS = 8  # by one path; a mirror makes 7 of an ACK and its three duplicates
COMPARED_BYTES = 96  # after the IP header; the transport checksum stands for the rest
PLACES = 1 << 15  # in each table; a newcomer takes the place
_ODD = 0x2545F4914F6CDD1D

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
MIRROR = np.dtype([("packets", "u4"), ("active_until_ns", "i8")], align=True)
OWN = np.dtype([("client", "i8", 2), ("server", "i8", 2), ("version", "i8"), ("port", "i8")])
# Of the packets since the last look: how many were cut short, and the most bytes that one had.
CUTS = np.dtype([("cut", "i8"), ("longest", "i8")])


@inline
def _is_own(packet: Record, own: Records, ports: Bytes) -> bool:
    port_a, port_b = packet.rest >> 16 & 0xFFFF, packet.rest & 0xFFFF
    if not ports[port_a] | ports[port_b] or packet.rest >> 32 & 0xFF not in (TCP, UDP):
        return False
    a, b = (packet.a0, packet.a1), (packet.b0, packet.b1)
    for number in range(len(own)):
        entry = own[number]
        client, server = (entry.client[0], entry.client[1]), (entry.server[0], entry.server[1])
        if entry.version == packet.rest >> 40 & 0xFF and (
            (entry.port == port_b and a == client and b == server)
            or (entry.port == port_a and a == server and b == client)
        ):
            return True
    return False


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
def _is_copy(packet: Record, ip: Bytes, recent: Records, directions: Records, tap: Record) -> bool:
    key = fold(fold(packet.a0, packet.b0), packet.rest << 1 | packet.side)
    if packet.rest >> 40 & 0xFF == 4:
        ip_id, ttl = be16(ip, 4), u8(ip, 8)
        digest = _digest(ip, 20, fold(key, le32(ip, 4) << 24 ^ packet.length))
    else:
        key, ip_id, ttl = fold(fold(key, packet.a1), packet.b1), 0, u8(ip, 7)
        digest = _digest(ip, 40, fold(key, packet.length))
    direction, first = directions[key & (PLACES - 1)], recent[digest & (PLACES - 1)]
    if direction.key != key >> 32 & 0xFFFFFFFF:
        direction.key = key >> 32
        direction.packets = direction.copied = direction.paired = direction.ip_id = 0
    path = (packet.segment ^ packet.interface) & 0xFFFFFFFF
    hops = abs(ttl - first.ttl)
    repeat = first.digest == digest and abs(packet.time_ns - first.time_ns) <= COPY_NS
    if repeat and hops <= MOST_HOPS and (hops or path != first.path):
        return True
    first.repeats = min(first.repeats, MOST_REPEATS) + 1 if repeat else 0
    tap.packets += 1
    close = (tap.packets - first.place) & 0xFFFFFFFF <= CLOSE_PACKETS
    first.time_ns, first.place = packet.time_ns, tap.packets
    if 0 < first.repeats <= MOST_REPEATS and (close or packet.time_ns < tap.active_until_ns):
        bare_ack = packet.flags == ACK and packet.payload_at == packet.length
        second_pair = first.number == direction.paired and not first.repeat
        mirrored = direction.copied > 0 or (second_pair if first.number else not bare_ack)
        mirrored &= not packet.to_group  # discovery protocols send each message twice on purpose
        if not hops and (first.unique or (mirrored and first.number >= direction.copied)):
            direction.copied = max(direction.copied, first.number + 1)
            if close:
                tap.active_until_ns = packet.time_ns + LATELY_NS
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
def sift(
    data: Bytes,
    packets: Records,
    own: Records,
    ports: Bytes,
    recent: Records,
    directions: Records,
    mirror: Records,
    cuts: Records,
) -> None:
    seen = cuts[0]
    for number in range(len(packets)):
        packet = packets[number]
        if packet.skip:
            seen.cut += packet.skip == TRUNCATED
            continue
        # A tunnel packet in fragments has only the bytes of its first.
        seen.cut += packet.captured < packet.length and not packet.carrier
        seen.longest = max(seen.longest, packet.captured)
        ip = data[packet.at : packet.at + packet.captured]
        if _is_own(packet, own, ports):
            packet.skip = OWN_TRAFFIC
        elif packet.time_ns != NO_TIME and _is_copy(packet, ip, recent, directions, mirror[0]):
            packet.skip = DUPLICATE


class TapSieve:
    def __init__(self) -> None:
        self._recent = np.zeros(PLACES, RECENT)
        self._directions = np.zeros(PLACES, DIRECTION)
        self._mirror = np.zeros(1, MIRROR)
        self.cuts = np.zeros(1, CUTS)
        self.leave_out([])

    def __call__(self, data: Bytes, packets: Records) -> None:
        sift(data, packets, *self._own, self._recent, self._directions, self._mirror, self.cuts)

    def leave_out(self, connections: Iterable[Connection]) -> None:
        """Any thread may call this."""
        rows = [
            (_words(client), _words(server), ip_address(server).version, port)
            for client, server, port in connections
        ]
        own, ports = np.array(rows, OWN), np.zeros(1 << 16, np.uint8)
        ports[own["port"]] = 1
        self._own = own, ports


def _words(address: str) -> list[int]:
    """An address as the decoder's key has it."""
    words: list[int] = np.frombuffer(ip_address(address).packed.ljust(16, b"\0"), "<i8").tolist()
    return words
