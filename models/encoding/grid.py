"""Measures flow heads into the field grid of the `default` preset."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from oddflow.models.encoding import applications as app
from oddflow.models.encoding import fields as f
from oddflow.models.encoding.headers import TCP_HEADER, read_ip, read_tcp
from oddflow.models.encoding.sheet import MISSING, VALUE, Bytes, Sheet, kernel, put, u16
from oddflow.traffic.heads import Heads
from oddflow.traffic.protocols import FIN, ICMP, ICMPV6, RST, SYN, TCP, UDP

SNAP_BYTES = 512
ANY_PORT, SAME_PORT, SYSTEM_PORT = range(3)
IN_ORDER, REPEATED, SKIPPED = range(3)
TEXT, MOSTLY_TEXT, STRUCTURED, DENSE = range(4)
CONTENT_BYTES = 64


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


@kernel
def _content(data: Bytes, at: int) -> int:
    size = min(len(data) - at, CONTENT_BYTES)
    text = small = 0
    for byte in data[at : at + size]:
        text += 32 <= byte < 127 or byte == 10 or byte == 13 or byte == 9
        small += byte < 4
    if 20 * text >= 19 * size:
        return TEXT
    if 8 * small >= size:
        return STRUCTURED
    return MOSTLY_TEXT if 10 * text >= 7 * size else DENSE


@kernel
def _copy(sheet: Sheet, position: int, count: int, packet: int, data: Bytes, at: int) -> None:
    for index in range(min(count, len(data) - at)):
        put(sheet, position + index, data[at + index], packet, at + index, at + index + 1)


@kernel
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
        _copy(sheet, f.REPLY, f.REPLY_BYTES, packet, data, at)
        return app.HTTP if app.read_http_reply(sheet, packet, data, at) else known
    if app.read_tls(sheet, packet, data, at):
        return app.TLS
    if proto in (TCP, UDP) and app.read_dns(sheet, packet, data, dns_at):
        return app.DNS
    _copy(sheet, f.REQUEST, f.REQUEST_BYTES, packet, data, at)
    return app.HTTP if app.read_http(sheet, packet, data, at) else known


@kernel
def _read_lead(
    sheet: Sheet, packet: int, data: Bytes, at: int, proto: int, application: int, first: bool
) -> None:
    """What kind of bytes a payload holds, and its first few unless they are random."""
    row = packet * f.COLUMNS
    if application == app.DNS:
        _copy(sheet, row + f.LEAD, f.LEAD_BYTES, packet, data, at + 2 + 2 * (proto == TCP))
    elif app.is_tls_record(data, at):
        _copy(sheet, row + f.LEAD, f.LEAD_BYTES, packet, data, at)
    elif application != app.TLS:
        content = _content(data, at)
        put(sheet, row + f.CONTENT, content, packet, at, min(at + CONTENT_BYTES, len(data)))
        if first or content != DENSE:
            _copy(sheet, row + f.LEAD, f.LEAD_BYTES, packet, data, at)


@kernel
def _read_flow(sheet: Sheet, flow: Any, transport_at: int) -> None:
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


@kernel
def _read_packets(sheet: Sheet, flow: Any, packets: NDArray[Any], stored: Bytes) -> None:
    application = app.UNKNOWN
    replies = spoken = start = 0
    client_next = server_next = MISSING  # the sequence number that each side is due to send
    for index in range(flow.packets):
        packet = packets[index]
        data = stored[start : start + min(packet.stored, SNAP_BYTES)]
        start += packet.stored
        row = index * f.COLUMNS
        reply = packet.from_server != 0
        at, payload_at = np.int64(packet.transport_at), np.int64(packet.payload_at)
        replies += reply
        put(sheet, row + f.DIRECTION, reply, index, 0, 0)
        put(sheet, row + f.SIZE, packet.payload, index, 0, 0)
        if index:
            gap_ms = max(packet.time_ns - packets[index - 1].time_ns, 0) // 1_000_000
            put(sheet, row + f.GAP, gap_ms, index, 0, 0)
        read_ip(sheet, index, data, at)
        if flow.proto == TCP and payload_at > at and at + 16 <= len(data):
            read_tcp(sheet, index, data, at, max(payload_at, at + TCP_HEADER))
            flags = data[at + 13]
            sequence = u16(data, at + 4) << 16 | u16(data, at + 6)
            due = server_next if reply else client_next
            ahead = 0 if due == MISSING or flags & RST else np.int32(sequence - due)
            order = IN_ORDER if ahead == 0 else REPEATED if ahead < 0 else SKIPPED
            put(sheet, row + f.SEQUENCE, order, index, at + 4, at + 8)
            if ahead >= 0:
                due = sequence + packet.payload + (flags & (SYN | FIN) != 0)
            client_next, server_next = (client_next, due) if reply else (due, server_next)
        later_fragment = payload_at == at and flow.proto in (TCP, UDP, ICMP, ICMPV6)
        if payload_at < len(data) and not later_fragment:
            first = not spoken & 1 << reply
            if first:
                spoken |= 1 << reply
                application = _read_opening(
                    sheet, index, data, payload_at, flow.proto, reply, application
                )
                put(sheet, f.APPLICATION, application, index, payload_at, payload_at)
            _read_lead(sheet, index, data, payload_at, flow.proto, application, first)
    put(sheet, f.REPLIES, replies, flow.packets - 1, 0, 0)


@kernel
def _encode(
    flows: NDArray[Any],
    packets: NDArray[Any],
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
