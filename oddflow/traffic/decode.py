"""The packet decoder: frames anywhere in a buffer -> the innermost IP packet of each.

It keeps no state and knows no file format, so any source that can fill FRAME can feed it.
"""

import numpy as np

from oddflow.traffic.jit import (
    Bytes,
    Record,
    Records,
    be16,
    be32,
    fold,
    inline,
    kernel,
    le32,
    le64,
    prefetch,
    u8,
)
from oddflow.traffic.links import IP, LINK, OPAQUE, find_ip
from oddflow.traffic.protocols import (
    ACK,
    AH,
    DCCP,
    DESTINATION_OPTIONS,
    FRAGMENT,
    HOP_BY_HOP,
    ICMP,
    ICMP_COUNTERPART,
    ICMPV6,
    NO_NEXT_HEADER,
    ROUTING,
    RST,
    SCTP,
    SHIM6,
    SYN,
    TCP,
    UDP,
    WITH_PORTS,
)
from oddflow.traffic.reasons import (
    BAD_IP_HEADER,
    BAD_RECORD,
    BAD_TRANSPORT_HEADER,
    NOT_IP,
    TOO_DEEP,
    TRUNCATED,
    TUNNEL_FRAGMENT,
)
from oddflow.traffic.tunnels import inside_ip, inside_udp

MAX_TUNNELS = 8
MAX_EXTENSION_HEADERS = 16  # of 2 KiB at most, so that offsets fit 16 bits
NO_LINK = BAD_RECORD - LINK  # the link type of a record that contradicts itself
SCTP_INIT, SCTP_INIT_ACK, SCTP_ABORT, SCTP_SHUTDOWN_COMPLETE = 1, 2, 6, 14

FRAME = np.dtype(
    [
        ("time_ns", "i8"),  # or NO_TIME
        ("at", "i8"),
        ("captured", "u4"),
        ("length", "u4"),
        ("link_type", "i4"),
        ("interface", "u4"),
    ],
    align=True,
)

# The two ends are in an order that does not depend on who sent the packet: side 0, then side 1.
# `rest` is, from the top: 1 for a one-way message from side 1, then the IP version and the
# protocol in a byte each, then the two ports.
KEY_FIELDS = [("a0", "i8"), ("a1", "i8"), ("b0", "i8"), ("b1", "i8"), ("rest", "i8")]

DECODED = np.dtype(
    [
        *KEY_FIELDS,
        ("time_ns", "i8"),
        ("at", "i8"),  # of the IP header, in the buffer
        ("segment", "i8"),  # a hash of all VLAN and tunnel IDs
        ("datagram", "i8"),  # for a fragment, a hash that all its pieces share; else 0
        ("carrier", "i8"),  # the same for a fragmented tunnel packet around this one
        ("hash", "u4"),  # of the key; the flow table fills it in
        ("captured", "u4"),
        ("length", "u4"),
        ("sequence", "u4"),  # the opener's first sequence number, as this packet has it; ICMP: code
        ("vlans", "u4"),
        ("tunnel_id", "u4"),
        ("interface", "u4"),
        ("transport_at", "u2"),
        ("payload_at", "u2"),
        ("side", "u1"),  # of the sender
        ("flags", "u1"),  # TCP's, or their like for SCTP
        ("later", "u1"),  # a fragment other than the first: it has no ports
        ("to_group", "u1"),  # multicast or broadcast
        ("skip", "u1"),  # a reason, or 0
    ],
    align=True,
)


@inline
def _network(ip: Bytes, on_wire: int) -> tuple[int, int, int, int, int, bool]:
    """A reason or 0, length, protocol, transport offset, fragment ID or 0, and `later`."""
    version, fragment, later = u8(ip, 0) >> 4, 0, False
    if version == 4:
        at, proto = 4 * (u8(ip, 0) & 0xF), u8(ip, 9)
        length = be16(ip, 2) or on_wire  # segmentation offload leaves it 0
        if be16(ip, 6) & 0x3FFF:
            fragment, later = 1 << 32 | proto << 16 | be16(ip, 4), be16(ip, 6) & 0x1FFF != 0
        smallest = 20
    else:
        at, proto, length = 40, u8(ip, 6), 40 + be16(ip, 4)
        if length == 40 and proto != NO_NEXT_HEADER:  # a jumbogram, or offload again
            length = on_wire
        smallest = 40
    if version not in (4, 6) or at < smallest:
        return BAD_IP_HEADER, 0, 0, 0, 0, False
    if len(ip) < smallest:
        return TRUNCATED, 0, 0, 0, 0, False
    for _ in range(MAX_EXTENSION_HEADERS + 1):
        if at > length:
            return BAD_IP_HEADER, 0, 0, 0, 0, False
        options = proto in (HOP_BY_HOP, ROUTING, DESTINATION_OPTIONS, SHIM6, FRAGMENT)
        if later or not (proto == AH or (version == 6 and options)):
            return 0, length, proto, at, fragment, later
        if at + 8 > len(ip):
            return TRUNCATED, 0, 0, 0, 0, False
        size = 4 * (u8(ip, at + 1) + 2) if proto == AH else 8 * (u8(ip, at + 1) + 1)
        if proto == FRAGMENT:
            size = 8
            if be16(ip, at + 2) & 0xFFF9:
                fragment, later = 1 << 32 | be32(ip, at + 4), be16(ip, at + 2) >> 3 != 0
        proto, at = u8(ip, at), at + size
    return TOO_DEEP, 0, 0, 0, 0, False


@inline
def _transport(header: Bytes, proto: int) -> tuple[int, int, int, int]:
    """The header's size, its smallest lawful size, and DECODED's `flags` and `sequence`."""
    if proto == TCP:
        flags = u8(header, 13)
        sequence = be32(header, 4) if flags & SYN else be32(header, 4) - 1
        if flags & SYN and flags & ACK:
            sequence = be32(header, 8) - 1
        return 4 * (u8(header, 12) >> 4) if len(header) > 12 else 20, 20, flags, sequence
    if proto == SCTP:
        chunk = u8(header, 12)
        if chunk == SCTP_INIT:
            return 12, 12, SYN, be32(header, 16)
        if chunk == SCTP_INIT_ACK:
            return 12, 12, SYN | ACK, be32(header, 4)
        return 12, 12, RST if chunk in (SCTP_ABORT, SCTP_SHUTDOWN_COMPLETE) else 0, 0
    if proto == DCCP:
        return 4 * u8(header, 4) if len(header) > 4 else 12, 12, 0, 0
    if proto in WITH_PORTS:
        return 8, 8, 0, 0
    if proto in (ICMP, ICMPV6):
        return max(4, min(8, len(header))), 4, 0, u8(header, 1)
    return 0, 0, 0, 0


@inline
def _set_key(packet: Record, ip: Bytes, header: Bytes, proto: int) -> None:
    version = u8(ip, 0) >> 4
    if version == 4:
        a0, a1, b0, b1 = le32(ip, 12), 0, le32(ip, 16), 0
        packet.to_group = u8(ip, 16) >= 224 or u8(ip, 19) == 255
    else:
        a0, a1, b0, b1 = le64(ip, 8), le64(ip, 16), le64(ip, 24), le64(ip, 32)
        packet.to_group = u8(ip, 24) == 255
    source, dest, one_way = 0, 0, False
    if proto in WITH_PORTS:
        source, dest = be16(header, 0), be16(header, 2)
    elif proto in (ICMP, ICMPV6):
        source = u8(header, 0)
        dest = ICMP_COUNTERPART[int(proto == ICMPV6), source]
        if dest < 0:
            dest, one_way = u8(header, 1), True
    swap = a0 > b0 if a0 != b0 else a1 > b1 if a1 != b1 else source > dest
    if swap:
        a0, a1, source, b0, b1, dest = b0, b1, dest, a0, a1, source
    packet.a0, packet.a1, packet.b0, packet.b1, packet.side = a0, a1, b0, b1, swap
    packet.rest = int(one_way and swap) << 48 | version << 40 | proto << 32 | source << 16 | dest


@inline
def _read_ip(packet: Record, ip: Bytes, on_wire: int, segment: int) -> int:
    """Fills in `packet` and returns 0, or leaves it as it was and returns a reason."""
    reason, length, proto, at, fragment, later = _network(ip, on_wire)
    if reason:
        return reason
    header = ip[at:length]
    size, flags, sequence = 0, 0, 0
    if not later:
        size, smallest, flags, sequence = _transport(header, proto)
        if size < smallest or (at + size > length and not fragment):
            return BAD_TRANSPORT_HEADER
        if smallest and len(header) < (4 if proto in WITH_PORTS else 2):
            return TRUNCATED
    _set_key(packet, ip, header, proto)
    if fragment:
        addresses = fold(fold(fold(fold(segment, packet.a0), packet.a1), packet.b0), packet.b1)
        sender = packet.side if packet.a0 != packet.b0 or packet.a1 != packet.b1 else 0
        fragment = fold(addresses, fragment << 1 | sender) | 1
    packet.datagram, packet.later = fragment, later
    packet.length, packet.captured = length, min(length, len(ip))
    packet.transport_at, packet.payload_at = at, min(at + size, length)
    packet.flags, packet.sequence = flags, sequence
    return 0


@inline
def _decode_frame(
    packet: Record, frame: Bytes, on_wire: int, link_type: int, tzsp_ports: Records
) -> int:
    layer, at, segment, vlans, tunnel_id, carrier = LINK + link_type, 0, 0, 0, 0, 0
    for depth in range(MAX_TUNNELS + 1):
        layer, at, segment, vlans = find_ip(frame, at, layer, segment, vlans)
        reason = _read_ip(packet, frame[at:], on_wire - at, segment) if layer == IP else layer
        if reason and depth and reason not in (NOT_IP, TUNNEL_FRAGMENT):
            return 0  # it only looked like a tunnel, so the packet around it stands
        packet.carrier = carrier
        if reason:
            return NOT_IP if reason == OPAQUE else reason
        packet.at, packet.segment = at, segment
        packet.vlans, packet.tunnel_id = vlans, tunnel_id
        proto = packet.rest >> 32 & 0xFF
        if proto == TCP or packet.later:
            return 0
        on_wire = at + packet.length
        frame = frame[:on_wire]
        if proto == UDP:
            layer, at, inner_id = inside_udp(frame, at + packet.transport_at, tzsp_ports)
        else:
            layer, at, inner_id = inside_ip(frame, at + packet.transport_at, proto)
        if layer == OPAQUE:
            return 0
        carrier = carrier or packet.datagram
        if inner_id:
            segment, tunnel_id = fold(segment, -inner_id), inner_id
    return TOO_DEEP


@kernel
def decode(data: Bytes, frames: Records, tzsp_ports: Records, packets: Records) -> None:
    """Fills `packets[i]` (DECODED) from `frames[i]` (FRAME)."""
    for index in range(len(frames)):
        frame, packet = frames[index], packets[index]
        prefetch(data, frames[min(index + 8, len(frames) - 1)].at + 48)
        packet.skip = _decode_frame(
            packet,
            data[frame.at : frame.at + frame.captured],
            max(frame.length, frame.captured),
            frame.link_type,
            tzsp_ports,
        )
        packet.at += frame.at
        packet.time_ns, packet.interface = frame.time_ns, frame.interface
