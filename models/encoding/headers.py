"""Reads a flow's ports, and one packet's headers into a row. `data` is the packet as stored."""

from __future__ import annotations

from oddflow.models.encoding import fields as f
from oddflow.models.encoding.sheet import MISSING, Sheet, mix, put
from oddflow.traffic.jit import Bytes, Record, be16, be32, inline
from oddflow.traffic.protocols import FIN, ICMP, ICMPV6, RST, SYN, TCP, UDP

SNAP_BYTES = 512
ANY_PORT, SAME_PORT, SYSTEM_PORT = range(3)
PING_CLOCK_BYTES = 16  # ping's payload starts with the time
ECHO_TYPES = (0, 8, 128, 129)
IPV4_HEADER = 20
IPV6_HEADER = 40
TCP_HEADER = 20
LATER_FRAGMENT, EXTENDED = 8, 16  # bits of the IP_FLAGS field, above IPv4's own three
IN_ORDER, REPEATED, SKIPPED = range(3)
_END, _NOP, _MSS, _WINDOW_SCALE, _SACK = 0, 1, 2, 3, 5


@inline
def _read_ip(sheet: Sheet, row: int, packet: int, data: Bytes, transport_at: int) -> None:
    if len(data) < 9:
        return
    if data[0] >> 4 == 4:
        flags = data[6] >> 5
        flags += LATER_FRAGMENT * (be16(data, 6) & 0x1FFF != 0)
        flags += EXTENDED * (transport_at > IPV4_HEADER)
        put(sheet, row + f.TOS, data[1], packet, 1, 2)
        put(sheet, row + f.IP_FLAGS, flags, packet, 6, 8)
        put(sheet, row + f.TTL, data[8], packet, 8, 9)
    else:
        put(sheet, row + f.TOS, be16(data, 0) >> 4 & 0xFF, packet, 0, 2)
        put(sheet, row + f.IP_FLAGS, EXTENDED * (transport_at > IPV6_HEADER), packet, 6, 7)
        put(sheet, row + f.TTL, data[7], packet, 7, 8)


@inline
def _read_tcp(sheet: Sheet, row: int, packet: int, data: Bytes, at: int, payload_at: int) -> None:
    put(sheet, row + f.TCP_FLAGS, data[at + 13], packet, at + 13, at + 14)
    put(sheet, row + f.WINDOW, be16(data, at + 14), packet, at + 14, at + 16)
    option = at + TCP_HEADER
    stop = min(payload_at, len(data))
    layout = 0
    while option < stop and data[option] != _END:
        kind = data[option]
        size = 1 if kind == _NOP or option + 1 == stop else max(data[option + 1], 2)
        # SACK blocks come and go with packet loss, and bring their own padding. Padding counts
        # only in a handshake's options, which never start with it.
        if kind != _SACK and (kind != _NOP or data[at + TCP_HEADER] != _NOP):
            layout = mix(layout, kind)
        if kind == _MSS and option + 4 <= stop:
            put(sheet, row + f.MSS, be16(data, option + 2), packet, option, option + 4)
        elif kind == _WINDOW_SCALE and option + 3 <= stop:
            put(sheet, row + f.WINDOW_SCALE, data[option + 2], packet, option, option + 3)
        option += size
    put(sheet, row + f.OPTIONS, layout, packet, at + TCP_HEADER, stop)


@inline
def _read_sequence(
    sheet: Sheet, row: int, packet: int, data: Bytes, at: int, payload: int, due: int
) -> int:
    """Compares a sequence number with the one that its side was due to send. Returns the next."""
    flags, sequence = data[at + 13], be32(data, at + 4)
    ahead = 0 if due == MISSING or flags & RST else (sequence - due) & 0xFFFFFFFF
    order = IN_ORDER if not ahead else REPEATED if ahead >> 31 else SKIPPED
    put(sheet, row + f.SEQUENCE, order, packet, at + 4, at + 8)
    return due if order == REPEATED else sequence + payload + int(flags & (SYN | FIN) != 0)


@inline
def read_row(
    sheet: Sheet, row: int, index: int, packet: Record, data: Bytes, proto: int, due: int
) -> int:
    """`row` is a position. `due` is the sender's next sequence number, before and after."""
    at = 0 + packet.transport_at  # as a signed number
    put(sheet, row + f.DIRECTION, packet.from_server != 0, index, 0, 0)
    put(sheet, row + f.SIZE, packet.payload, index, 0, 0)
    _read_ip(sheet, row, index, data, at)
    if proto != TCP or packet.payload_at == at or at + 16 > len(data):
        return due
    _read_tcp(sheet, row, index, data, at, 0 + packet.payload_at)
    return _read_sequence(sheet, row, index, data, at, packet.payload, due)


@inline
def read_gap(sheet: Sheet, row: int, index: int, gap_ns: int) -> None:
    if row:
        put(sheet, row + f.GAP, max(gap_ns, 0) // 1_000_000, index, 0, 0)


@inline
def payload_start(flow: Record, packet: Record) -> int:
    """Where the steady part of a packet's payload starts. A later fragment has none."""
    if packet.payload_at == packet.transport_at and flow.proto in (TCP, UDP, ICMP, ICMPV6):
        return SNAP_BYTES
    is_ping = flow.proto in (ICMP, ICMPV6) and flow.src_port in ECHO_TYPES
    return int(packet.payload_at + PING_CLOCK_BYTES * is_ping)


@inline
def read_flow(sheet: Sheet, flow: Record, transport_at: int) -> None:
    proto, source, dest = flow.proto, flow.src_port, flow.dest_port
    proto_at = 9 if flow.ip_version == 4 else 6
    put(sheet, f.PROTOCOL, proto, 0, proto_at, proto_at + 1)
    put(sheet, f.IP_VERSION, flow.ip_version, 0, 0, 1)
    if proto in (ICMP, ICMPV6):
        service, at = source << 8 | dest, transport_at
    else:
        service, at = dest, transport_at + 2
        kind = SAME_PORT if source == dest else SYSTEM_PORT if source < 1024 else ANY_PORT
        put(sheet, f.SOURCE_PORT, kind, 0, transport_at, at)
    put(sheet, f.PORT_HIGH, service, 0, at, at + 2)
    put(sheet, f.PORT_LOW, service, 0, at, at + 2)
