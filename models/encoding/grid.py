"""Measures flow heads into the field grid of the `default` preset."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from oddflow.models.encoding import applications as app
from oddflow.models.encoding import fields as f
from oddflow.models.encoding import later
from oddflow.models.encoding.headers import read_ip, read_sequence, read_tcp
from oddflow.models.encoding.sheet import MISSING, VALUE, Sheet, copy_bytes, put
from oddflow.traffic.heads import Heads
from oddflow.traffic.jit import Bytes, Record, Records, inline, kernel
from oddflow.traffic.protocols import ICMP, ICMPV6, TCP, UDP

SNAP_BYTES = 512
ANY_PORT, SAME_PORT, SYSTEM_PORT = range(3)
NTP_STEADY_BYTES = 4  # clock readings follow
DENSE_STEADY_BYTES = 6  # enough for a type and a version, as in QUIC
PING_CLOCK_BYTES = 16  # ping's payload starts with the time
ECHO_TYPES = (0, 8, 128, 129)


def encode(heads: Heads) -> NDArray[np.int16]:
    """Tokens, [flow, position]."""
    return _run(heads, np.empty((1, f.POSITIONS, 4), np.int32))


def measure(heads: Heads) -> Sheet:
    """The values behind the tokens: a sheet for each flow."""
    sheets = np.zeros((len(heads), f.POSITIONS, 4), np.int32)
    _run(heads, sheets)
    return sheets


def tokens_of(values: NDArray[np.int32]) -> NDArray[np.int16]:
    """The tokens of measured values, [flow, position]."""
    return np.where(values == MISSING, np.int16(f.ABSENT), f.TOKENS[f.SCALES, values])


def _run(heads: Heads, sheets: Sheet) -> NDArray[np.int16]:
    tokens = np.empty((len(heads), f.POSITIONS), np.int16)
    _encode(heads.flows, heads.packets, heads.data, heads.offsets, f.TOKENS, sheets, tokens)
    return tokens


@inline
def _steady_bytes(data: Bytes, at: int, proto: int) -> int:
    """How many of a payload's first bytes can be the same in another flow, on another day."""
    if proto == UDP and app.is_ntp(data, at):
        return NTP_STEADY_BYTES
    return DENSE_STEADY_BYTES if app.content(data, at) == app.DENSE else f.OPENING_BYTES


@inline
def _read_opening(
    sheet: Sheet, packet: int, data: Bytes, at: int, proto: int, reply: bool, known: int
) -> int:
    """Reads the first payload that one side sends, and returns the application."""
    dns_at = at + 2 * (proto == TCP)  # over TCP, a length comes first
    if reply:
        if known == app.DNS and app.read_dns_reply(sheet, packet, data, dns_at):
            return known
        if app.read_tls_reply(sheet, packet, data, at):
            return app.TLS
        if app.read_http_reply(sheet, packet, data, at):
            copy_bytes(
                sheet, f.REPLY, min(app.before_date(data, at), f.OPENING_BYTES), packet, data, at
            )
            return app.HTTP
        copy_bytes(sheet, f.REPLY, _steady_bytes(data, at, proto), packet, data, at)
        return known
    if app.read_tls(sheet, packet, data, at):
        return app.TLS
    if proto in (TCP, UDP) and app.read_dns(sheet, packet, data, dns_at):
        return app.DNS
    copy_bytes(sheet, f.REQUEST, _steady_bytes(data, at, proto), packet, data, at)
    return app.HTTP if app.read_http(sheet, packet, data, at) else known


@inline
def _read_lead(
    sheet: Sheet, packet: int, data: Bytes, at: int, proto: int, application: int, first: bool
) -> None:
    """What kind of bytes a payload holds, and its first few unless they are random."""
    row = packet * f.COLUMNS
    if application == app.DNS:
        copy_bytes(sheet, row + f.LEAD, f.LEAD_BYTES, packet, data, at + 2 + 2 * (proto == TCP))
    elif app.is_tls_record(data, at):
        copy_bytes(sheet, row + f.LEAD, f.LEAD_BYTES, packet, data, at)
    elif application != app.TLS:
        content = app.content(data, at)
        put(sheet, row + f.CONTENT, content, packet, at, min(at + app.CONTENT_BYTES, len(data)))
        if first or content != app.DENSE:
            copy_bytes(sheet, row + f.LEAD, f.LEAD_BYTES, packet, data, at)


@inline
def _read_flow(sheet: Sheet, flow: Record, transport_at: int) -> None:
    proto, source, dest = flow.proto, flow.src_port, flow.dest_port
    proto_at = 9 if flow.ip_version == 4 else 6
    put(sheet, f.PROTOCOL, proto, 0, proto_at, proto_at + 1)
    put(sheet, f.IP_VERSION, flow.ip_version, 0, 0, 1)
    put(sheet, f.PACKETS, flow.packets, flow.packets - 1, 0, 0)
    if proto in (ICMP, ICMPV6):
        service, at = source << 8 | dest, transport_at
    else:
        service, at = dest, transport_at + 2
        kind = SAME_PORT if source == dest else SYSTEM_PORT if source < 1024 else ANY_PORT
        put(sheet, f.SOURCE_PORT, kind, 0, transport_at, at)
    put(sheet, f.PORT_HIGH, service, 0, at, at + 2)
    put(sheet, f.PORT_LOW, service, 0, at, at + 2)


@inline
def _read_payload(sheet: Sheet, packet: int, data: Bytes, at: int, proto: int, first: bool) -> None:
    """`first` is whether this side has sent no payload before."""
    application = max(sheet[f.APPLICATION, VALUE], app.UNKNOWN)
    if first:
        reply = sheet[packet * f.COLUMNS + f.DIRECTION, VALUE] != 0
        application = _read_opening(sheet, packet, data, at, proto, reply, application)
        put(sheet, f.APPLICATION, application, packet, at, at)
    _read_lead(sheet, packet, data, at, proto, application, first)


@inline
def _read_packets(sheet: Sheet, flow: Record, packets: Records, stored: Bytes) -> None:
    is_ping = flow.proto in (ICMP, ICMPV6) and flow.src_port in ECHO_TYPES
    replies = spoken = start = 0
    client_due = server_due = MISSING
    for index in range(flow.packets):
        packet = packets[index]
        data = stored[start : start + min(packet.stored, SNAP_BYTES)]
        start += packet.stored
        row, reply = index * f.COLUMNS, packet.from_server != 0
        at, payload_at = 0 + packet.transport_at, 0 + packet.payload_at  # as signed numbers
        replies += reply
        put(sheet, row + f.DIRECTION, reply, index, 0, 0)
        put(sheet, row + f.SIZE, packet.payload, index, 0, 0)
        if index:
            gap_ms = max(packet.time_ns - packets[index - 1].time_ns, 0) // 1_000_000
            put(sheet, row + f.GAP, gap_ms, index, 0, 0)
        read_ip(sheet, index, data, at)
        if payload_at == at and flow.proto in (TCP, UDP, ICMP, ICMPV6):
            continue  # a later fragment, which starts in the middle of a payload
        if flow.proto == TCP and at + 16 <= len(data):
            read_tcp(sheet, index, data, at, payload_at)
            due = server_due if reply else client_due
            due = read_sequence(sheet, index, data, at, packet.payload, due)
            client_due, server_due = (client_due, due) if reply else (due, server_due)
        payload_at += PING_CLOCK_BYTES * is_ping
        if payload_at < len(data):
            first = not spoken & 1 << reply
            if not flow.window:
                _read_payload(sheet, index, data, payload_at, flow.proto, first)
                spoken |= 1 << reply
            elif later.read_payload(sheet, index, data, payload_at, flow.proto, first):
                spoken |= 1 << reply
    put(sheet, f.REPLIES, replies, flow.packets - 1, 0, 0)
    if flow.window:
        later.summarise(sheet, flow.packets)


@kernel
def _encode(
    flows: Records,
    packets: Records,
    data: Bytes,
    offsets: NDArray[np.int64],
    token_table: Bytes,
    sheets: Sheet,
    tokens: NDArray[np.int16],
) -> None:
    for row in range(len(flows)):
        sheet = sheets[row % len(sheets)]
        for position in range(f.POSITIONS):
            sheet[position, VALUE] = MISSING
        _read_flow(sheet, flows[row], packets[row, 0].transport_at)
        _read_packets(sheet, flows[row], packets[row], data[offsets[row] : offsets[row + 1]])
        for position in range(f.POSITIONS):
            value = sheet[position, VALUE]
            absent = value == MISSING
            tokens[row, position] = f.ABSENT if absent else token_table[f.SCALES[position], value]
