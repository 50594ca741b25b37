"""The kernel of today's grid. A flow's protocol, name and JA4 are those that the namer gave it.

Two rules keep chance out of the grid. TLS, HTTP and QUIC have rows only as far as the server's
first message, and the client's first message has one row however it was cut. And a field that was
not captured is marked so, which is not the same as one that the flow lacks.
"""

from __future__ import annotations

import string

import numpy as np
from numpy.typing import NDArray

from oddflow.models.encoding import applications as app
from oddflow.models.encoding import fields as f
from oddflow.models.encoding import headers, windows
from oddflow.models.encoding.headers import SNAP_BYTES
from oddflow.models.encoding.sheet import (
    MISSING,
    PACKET,
    START,
    STOP,
    UNCAPTURED,
    VALUE,
    Sheet,
    clear,
    digest_text,
    mix,
    put,
    put_kinds,
    to_tokens,
)
from oddflow.traffic.heads import HEAD_PACKETS
from oddflow.traffic.jit import Bytes, Record, Records, be16, be32, inline, kernel, u8
from oddflow.traffic.names import dns, http, tls
from oddflow.traffic.names.protocols import DHCP, DNS_FORMAT, HTTP, MODBUS, NTP, QUIC, SSH, TLS
from oddflow.traffic.names.text import constant, find, starts_with
from oddflow.traffic.names.views import returns_view
from oddflow.traffic.protocols import ACK, RST, SYN, TCP

NONE = HEAD_PACKETS  # as a packet's index
PSH = 0x08
MAX_WORD = 32
FLOW_FIELDS = HEAD_PACKETS * f.COLUMNS  # their first position
_IN_WORD = np.isin(range(256), constant(f"{string.ascii_letters}{string.digits}-_.".encode()))


@returns_view
def _stored(packets: Records, stored: Bytes, index: int) -> Bytes:
    start = 0
    for before in range(index):
        start += packets[before].stored
    return stored[start : start + min(packets[index].stored, SNAP_BYTES)]


@inline
def _first_messages(flow: Record, packets: Records, stored: Bytes) -> tuple[int, int, int, int]:
    """The client's first packet with data, the one that starts its message, the message's size,
    and the server's first packet with data."""
    first = request = NONE
    low = high = base = 0
    for index in range(0 + flow.packets):
        packet = packets[index]
        if not packet.payload:
            continue
        if packet.from_server:
            return first, request, high - low, index
        sequence = be32(_stored(packets, stored, index), packet.transport_at + 4)
        if first == NONE:
            first, request, base = index, index, sequence
        place = ((sequence - base + (1 << 31)) & 0xFFFFFFFF) - (1 << 31) if flow.proto == TCP else 0
        if place < low:
            request, low = index, place
        high = max(high, place + packet.payload)
    return first, request, high - low, NONE


@inline
def _read_own_name(sheet: Sheet, flow: Record, index: int, data: Bytes, at: int) -> None:
    """A name from an earlier lookup is left out: whether that was seen is a matter of chance."""
    name = flow.name[: find(flow.name, 0, len(flow.name), 0) * flow.own_name]
    if not len(name):
        return
    app.read_name(sheet, index, name, 0, len(name), False)
    label = name[: find(name, 0, len(name), ord("."))]
    while at + len(name) <= len(data) and not starts_with(data, at, label):
        at += 1
    is_stored = at + len(name) <= len(data)
    for position in range(f.NAME_LENGTH, f.REQUEST):
        if position < f.DNS_TYPE or position >= f.NAME:
            cell = sheet[position]
            cell[START], cell[STOP] = (cell[START] + at) * is_stored, (cell[STOP] + at) * is_stored


@inline
def _read_ja4(sheet: Sheet, ja4: Bytes, index: int, data: Bytes, at: int) -> None:
    """Its extensions are left out, since a resumed session has others."""
    start, ciphers = app.ciphers_at(data, at, tls.CLIENT_HELLO), 0
    stop = min(start + 2 + be16(data, start), len(data) - 1) if start else 0
    for place in range(11, 23):
        ciphers = mix(ciphers, u8(ja4, place))
    version = 0x301 + (u8(ja4, 2) & 15) if u8(ja4, 1) == ord("1") else 0x300
    put(sheet, f.TLS_VERSION, version, index, 0, 0)
    put(sheet, f.TLS_CIPHER_COUNT, 10 * (u8(ja4, 4) & 15) + (u8(ja4, 5) & 15), index, start, stop)
    put(sheet, f.TLS_CIPHERS, ciphers, index, start, stop)
    put(sheet, f.TLS_ALPN, be16(ja4, 8), index, 0, 0)


@inline
def _read_first_word(sheet: Sheet, index: int, data: Bytes, at: int) -> None:
    """A command, or an SSH client's name. One byte of its digest is too little to give it away."""
    end = at + 1
    while end < at + MAX_WORD and _IN_WORD[u8(data, end)]:
        end += 1
    put(sheet, f.FIRST_WORD, digest_text(data, at, end) & 0xFF, index, at, end)


@inline
def _read_message(sheet: Sheet, flow: Record, index: int, data: Bytes, at: int, reply: bool) -> int:
    """Returns how many of its first bytes are steady, or -1 if it is no DNS or HTTP message."""
    if flow.app_proto in DNS_FORMAT:
        at = len(data) - len(dns.in_stream(data[at:])) if flow.proto == TCP else at
        end = at + dns.name_end(data[at:])
        if end == at:
            return -1
        if reply or dns.is_reply(data[at:]):
            app.read_dns_reply(sheet, index, data, at)
        else:
            app.read_dns_query(sheet, index, data, at, end)
            if flow.window and at + dns.HEADER < end < len(data):  # each query has its own name
                app.read_name(sheet, index, data, at + dns.HEADER + 1, end, True)
        return 0
    if flow.app_proto == HTTP and reply:
        return app.read_http_reply(sheet, index, data, at) or -1
    if flow.app_proto == HTTP and http.is_request(data[at:]):
        app.read_http(sheet, index, data, at)
        return f.OPENING_BYTES
    return -1


@inline
def _read_payload(
    sheet: Sheet, flow: Record, row: int, index: int, data: Bytes, at: int, spoken: int
) -> int:
    """`spoken` has a bit for each side whose first message has been read, before and after."""
    reply, kind = int(sheet[row + f.DIRECTION, VALUE]), flow.app_proto
    is_first, is_record = not spoken >> reply & 1, flow.proto == TCP and tls.is_record(data[at:])
    steady = _read_message(sheet, flow, index, data, at, reply > 0) if is_first else -1
    content = app.DENSE if is_record else app.content(data, at)
    is_plain = not (is_record or kind in DNS_FORMAT or kind in (TLS, QUIC))
    if flow.window or is_plain:
        put(sheet, row + f.CONTENT, content, index, at, min(at + app.CONTENT_BYTES, len(data)))
    if flow.window:  # nothing there is an opening, so only a message that proves itself is read
        put_kinds(sheet, row + f.LEAD, f.LEAD_BYTES * is_record, index, data, at)
        return spoken | (steady >= 0) << reply
    if kind in DNS_FORMAT or kind == MODBUS:
        at += 4 if kind != MODBUS and flow.proto == TCP else 2  # a length, and an ID
    if kind != QUIC and (is_first or is_record or content != app.DENSE or kind in DNS_FORMAT):
        put_kinds(sheet, row + f.LEAD, f.LEAD_BYTES, index, data, at)
    if is_first and is_record:
        app.read_server_hello(sheet, index, data, at)
    elif is_first and is_plain:
        steady = steady if steady >= 0 else app.steady_bytes(data, at, kind in (NTP, DHCP))
        put_kinds(sheet, f.REPLY if reply else f.REQUEST, steady, index, data, at)
        if not reply and kind == DHCP:
            app.read_dhcp_request(sheet, index, data, at)
        # What follows a server's prompt may be a password.
        elif not reply and (kind in (HTTP, SSH) or (content == app.TEXT and not spoken)):
            _read_first_word(sheet, index, data, at)
    return spoken | 1 << reply


@inline
def _forget(sheet: Sheet, start: int, stop: int, value: int) -> None:
    for position in range(start, stop):
        sheet[position, VALUE] = value


@inline
def _doubt(sheet: Sheet, start: int, stop: int) -> None:
    """The fields that were not found may lie in what was not captured."""
    for position in range(start, stop):
        if sheet[position, VALUE] == MISSING:
            sheet[position, VALUE] = UNCAPTURED


@inline
def _note_cut(sheet: Sheet, row: int, index: int, size: int) -> None:
    """A packet was captured only as far as `size`, so what was read up to there may go on."""
    _doubt(sheet, row + f.TTL, row + f.COLUMNS)
    for position in range(f.POSITIONS):
        cell = sheet[position]
        if cell[VALUE] >= 0 and cell[PACKET] == index and cell[STOP] >= size:
            cell[VALUE] = UNCAPTURED


@inline
def _tcp_flags(packets: Records, stored: Bytes, index: int) -> int:
    return u8(_stored(packets, stored, index), packets[index].transport_at + 13)


@inline
def _lacks_packets(flow: Record, packets: Records, stored: Bytes) -> bool:
    """Whether a connection's start, or one of its directions, went unseen.

    A probe has no start either, but it carries no data and gets only a reset for an answer.
    """
    acknowledging = data = resets = replies = 0
    for index in range(0 + flow.packets):
        flags, side = _tcp_flags(packets, stored, index), int(packets[index].from_server)
        acknowledging |= (flags & (ACK | RST) == ACK) << side
        data, resets, replies = data | packets[index].payload, resets | flags & RST, replies | side
    opening = _tcp_flags(packets, stored, 0)
    if not opening & ACK:
        return bool(opening & SYN and acknowledging == 1 and not replies)
    return acknowledging == 3 or bool(acknowledging and data and not resets)


@inline
def _has_hello(flow: Record, packets: Records, stored: Bytes, index: int) -> bool:
    payload = _stored(packets, stored, index)[packets[index].payload_at :]
    return bool(flow.ja4[0] or flow.app_proto == QUIC or tls.is_hello(payload, tls.CLIENT_HELLO))


@inline
def _read_rows(sheet: Sheet, flow: Record, packets: Records, stored: Bytes) -> bool:
    """Returns whether a payload was cut short."""
    first, request, size, reply = _first_messages(flow, packets, stored)
    is_brief = not flow.window and flow.app_proto in (TLS, HTTP, QUIC) and first < reply
    has_hello = is_brief and _has_hello(flow, packets, stored, request)
    row = replies = spoken = last_ns = index = 0
    due, is_cut = (MISSING, MISSING), False
    for index in range(min(flow.packets, reply + 1) if is_brief else 0 + flow.packets):
        packet, data = packets[index], _stored(packets, stored, index)
        side, whole = int(packet.from_server), 0 + packet.length
        is_between = is_brief and first <= index < reply and index != request
        if is_between and (packet.payload or u8(data, packet.transport_at + 13) == ACK):
            continue
        following = headers.read_row(sheet, row, index, packet, data, flow.proto, due[side])
        if flow.app_proto != QUIC or not is_brief:
            headers.read_gap(sheet, row, index, packet.time_ns - last_ns)
        at, before = headers.payload_start(flow, packet), spoken
        if at < len(data):
            spoken = _read_payload(sheet, flow, row, index, data, at, spoken)
        if is_brief and packet.payload:
            sheet[row + f.TCP_FLAGS, VALUE] |= PSH * (flow.proto == TCP)
            if flow.app_proto == HTTP and index == request:
                put(sheet, row + f.SIZE, size, index, 0, 0)
                whole = packet.payload_at + size
            elif has_hello:
                # A hello's size changes with its random fillers, and its start may stand alone.
                sheet[row + f.SIZE, VALUE] = MISSING
                _forget(sheet, row + f.LEAD, row + f.COLUMNS, MISSING)
            if index == request and flow.proto == TCP:
                following += size - packet.payload
        if len(data) < min(whole, SNAP_BYTES):
            _note_cut(sheet, row, index, len(data))
            is_cut |= packet.payload > 0 and not before >> side & 1
        due = (due[0], following) if side else (following, due[1])
        row, replies, last_ns = row + f.COLUMNS, replies + side, packet.time_ns
    put(sheet, f.PACKETS, row // f.COLUMNS, index, 0, 0)
    put(sheet, f.REPLIES, replies, index, 0, 0)
    if is_brief and reply == NONE and flow.packets == HEAD_PACKETS:  # the reply came too late
        _forget(sheet, f.PACKETS, f.REPLIES + 1, UNCAPTURED)
        _doubt(sheet, row, FLOW_FIELDS)
        return True
    return is_cut


@inline
def _read_labels(sheet: Sheet, flow: Record, packets: Records, stored: Bytes) -> bool:
    """Returns whether there was a hello of which not all was captured."""
    _, request, _, reply = _first_messages(flow, packets, stored)
    index = request if request != NONE else reply
    if index == NONE:
        return False
    data, at = _stored(packets, stored, index), 0 + packets[index].payload_at
    put(sheet, f.APPLICATION, flow.app_proto, index, 0, 0)
    if not flow.window or sheet[f.HTTP_PATH, VALUE] >= 0:
        _read_own_name(sheet, flow, index, data, at)
    if flow.window:
        return False
    if flow.ja4[0]:
        _read_ja4(sheet, flow.ja4, index, data, at)
        return False
    return _has_hello(flow, packets, stored, index)


@inline
def _geometric_mean_size(packets: Records) -> int:
    """Of the payloads. One full segment would hide several keystrokes from the plain mean."""
    logs, count = 0.0, 0
    for index in range(len(packets)):
        if packets[index].payload:
            logs, count = logs + np.log(packets[index].payload), count + 1
    return min(round(np.exp(logs / count)), f.MAX_VALUE) if count else 0


@inline
def _begins_record(sheet: Sheet) -> bool:
    """Whether any packet of a window does. Only those have their first bytes in the grid."""
    found = False
    for row in range(0, FLOW_FIELDS, f.COLUMNS):
        found |= sheet[row + f.LEAD, VALUE] != MISSING
    return found


@inline
def _read(sheet: Sheet, flow: Record, packets: Records, stored: Bytes) -> None:
    headers.read_flow(sheet, flow, packets[0].transport_at)
    in_doubt = _read_rows(sheet, flow, packets, stored)
    in_doubt |= _read_labels(sheet, flow, packets, stored)
    if flow.window:
        windows.summarise(sheet, 0 + flow.packets)
        sheet[f.MEAN_SIZE, VALUE] = _geometric_mean_size(packets[: flow.packets])
        if flow.app_proto == TLS and not _begins_record(sheet):  # it may be TLS no longer
            sheet[f.APPLICATION, VALUE] = MISSING
    elif flow.proto == TCP and _lacks_packets(flow, packets, stored):
        # Nothing says which row a packet would have had, unless it is the SYN.
        in_doubt, opening = True, _tcp_flags(packets, stored, 0) & (SYN | ACK)
        _forget(sheet, f.COLUMNS * (opening == SYN), FLOW_FIELDS, UNCAPTURED)
        _forget(sheet, f.PACKETS, f.REPLIES + 1, UNCAPTURED)
        if not opening & SYN:
            _forget(sheet, f.REQUEST, f.POSITIONS, UNCAPTURED)
            sheet[f.FIRST_WORD, VALUE] = UNCAPTURED
    if in_doubt:
        _doubt(sheet, f.APPLICATION, f.POSITIONS)
    if (in_doubt or (flow.window and flow.midstream)) and not flow.app_proto:
        sheet[f.APPLICATION, VALUE] = UNCAPTURED


@kernel
def encode(
    flows: Records,
    packets: Records,
    data: Bytes,
    offsets: NDArray[np.int64],
    token_table: Bytes,
    uncaptured: int,
    sheets: Sheet,
    tokens: NDArray[np.int16],
) -> None:
    """`uncaptured` is the token for a field that was not captured."""
    for row in range(len(flows)):
        sheet = sheets[row % len(sheets)]
        clear(sheet)
        _read(sheet, flows[row], packets[row], data[offsets[row] : offsets[row + 1]])
        to_tokens(sheet, token_table, uncaptured, tokens[row])
