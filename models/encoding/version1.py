"""Version 1 of the grid, for the models that were trained on it. Its tokens must never change.

It has a row for every packet, copies payload bytes as they are, and knows DNS, TLS and HTTP by
looser tests of its own, from the stored bytes alone.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from oddflow.models.encoding import applications as app
from oddflow.models.encoding import fields as f
from oddflow.models.encoding import headers, windows
from oddflow.models.encoding.sheet import MISSING, VALUE, Sheet, clear, mix, put, to_tokens
from oddflow.traffic.jit import Bytes, Record, Records, be16, inline, kernel, u8
from oddflow.traffic.names import dns, http, tls
from oddflow.traffic.names.protocols import DNS, HTTP, TLS, UNKNOWN
from oddflow.traffic.names.text import COLON, CR, constant, find, starts_with
from oddflow.traffic.protocols import TCP, UDP

_HOST = constant(b"host: ")


@inline
def _copy(sheet: Sheet, position: int, count: int, packet: int, data: Bytes, at: int) -> None:
    for place in range(at, min(at + count, len(data))):
        put(sheet, position + place - at, data[place], packet, place, place + 1)


@inline
def _is_tls(data: Bytes, at: int) -> bool:
    return at + 5 <= len(data) and 20 <= data[at] <= 23 and data[at + 1] == 3 and data[at + 2] <= 4


@inline
def _is_ntp(data: Bytes, at: int) -> bool:
    version, mode = u8(data, at) >> 3 & 7, u8(data, at) & 7
    plausible = u8(data, at + 1) <= 16 and u8(data, at + 2) <= 17
    return len(data) - at >= 48 and 1 <= version <= 4 and 1 <= mode <= 5 and plausible


@inline
def _read_dns(sheet: Sheet, packet: int, data: Bytes, at: int) -> tuple[int, int]:
    """Each of these readers returns where the host name starts and stops, or zeros."""
    name = end = at + dns.HEADER
    counts = u8(data, at + 6) | u8(data, at + 8) | u8(data, at + 10)
    if name >= len(data) or not 1 <= be16(data, at + 4) <= 8 or counts:
        return 0, 0
    while 0 < u8(data, end) <= dns.MAX_LABEL:
        end += u8(data, end) + 1
    if u8(data, end) or (end + 5 > len(data) and end - name < dns.MAX_LABEL):
        return 0, 0
    app.read_dns_query(sheet, packet, data, at, end)
    return name + 1, max(min(end, len(data)), name + 1)


@inline
def _read_hello(sheet: Sheet, packet: int, data: Bytes, at: int) -> tuple[int, int]:
    start, session = app.ciphers_at(data, at, tls.CLIENT_HELLO), at + app.TLS_SESSION_AT
    if not start:
        return 0, 0
    put(sheet, f.TLS_VERSION, be16(data, at + 9), packet, at + 9, at + 11)
    put(sheet, f.TLS_SESSION, data[session], packet, session, start)
    stop = start + 2 + be16(data, start)
    count = digest = 0
    for place in range(start + 2, min(stop, len(data) - 1), 2):
        cipher = be16(data, place)
        if cipher & 0x0F0F != 0x0A0A:
            if not count:
                put(sheet, f.TLS_FIRST_CIPHER, cipher, packet, place, place + 2)
            count, digest = count + 1, mix(digest, cipher)
    put(sheet, f.TLS_CIPHER_COUNT, count, packet, start, stop)
    put(sheet, f.TLS_CIPHERS, digest, packet, start, stop)
    extension = stop + u8(data, stop) + 3
    while extension + 9 <= len(data):
        if be16(data, extension) == tls.SERVER_NAME:
            return extension + 9, min(extension + 9 + be16(data, extension + 7), len(data))
        extension += 4 + be16(data, extension + 2)
    return 0, 0


@inline
def _is_http(data: Bytes, at: int) -> bool:
    path = at + http.target(data[at:])
    version = find(data, path, len(data), ord(" ")) + 1
    if version + len(http.VERSION) >= len(data):
        return path > at and u8(data, path) == ord("/")
    return path > at and starts_with(data, version, http.VERSION)


@inline
def _read_http(sheet: Sheet, packet: int, data: Bytes, at: int) -> tuple[int, int]:
    line, start, stop = app.read_http(sheet, packet, data, at), 0, 0
    while line < len(data) and data[line] != CR:
        end = find(data, line, len(data), CR)
        if starts_with(data, line, _HOST):
            start, stop = line + len(_HOST), find(data, line + len(_HOST), end, COLON)
        line = end + 2
    return start, stop


@inline
def _read_message(sheet: Sheet, flow: Record, packet: int, data: Bytes, at: int) -> tuple[int, int]:
    """Returns its application or UNKNOWN, and how many of its bytes a head copies."""
    dns_at, found, name = at + 2 * (flow.proto == TCP), UNKNOWN, (0, 0)
    steady = app.steady_bytes(data, at, flow.proto == UDP and _is_ntp(data, at))
    if sheet[packet * f.COLUMNS + f.DIRECTION, VALUE]:
        if sheet[f.APPLICATION, VALUE] == DNS and app.read_dns_reply(sheet, packet, data, dns_at):
            return DNS, 0
        if _is_tls(data, at):
            app.read_server_hello(sheet, packet, data, at)
            return TLS, 0
        dated = app.read_http_reply(sheet, packet, data, at)
        return (HTTP, dated) if dated else (UNKNOWN, steady)
    if _is_tls(data, at):
        found, name = TLS, _read_hello(sheet, packet, data, at)
    elif flow.proto in (TCP, UDP):
        name = _read_dns(sheet, packet, data, dns_at)
        found = DNS if name[0] else UNKNOWN
    if not found and _is_http(data, at):
        found, name = HTTP, _read_http(sheet, packet, data, at)
    if name[0]:
        app.read_name(sheet, packet, data, name[0], name[1], found == DNS)
    return found, 0 if found in (DNS, TLS) else steady


@inline
def _read_payload(
    sheet: Sheet, flow: Record, packet: int, data: Bytes, at: int, first: bool
) -> bool:
    """`first` is whether this side has had no message read. Returns whether it has now."""
    row, known, is_tls = packet * f.COLUMNS, sheet[f.APPLICATION, VALUE], _is_tls(data, at)
    found, steady, content = UNKNOWN, 0, app.content(data, at)
    if first and not (flow.window and is_tls):
        found, steady = _read_message(sheet, flow, packet, data, at)
    if flow.window:
        found, content = (TLS, app.DENSE) if is_tls else (found, content)
        if found > known:
            put(sheet, f.APPLICATION, found, packet, at, at)
    elif first:
        known = found or max(known, UNKNOWN)
        put(sheet, f.APPLICATION, known, packet, at, at)
        opening = f.REPLY if sheet[row + f.DIRECTION, VALUE] else f.REQUEST
        _copy(sheet, opening, steady, packet, data, at)
    is_dns = known == DNS and not flow.window
    is_plain = not (is_dns or is_tls or known == TLS)
    if flow.window or is_plain:
        put(sheet, row + f.CONTENT, content, packet, at, min(at + app.CONTENT_BYTES, len(data)))
    if is_dns or is_tls or (is_plain and not flow.window and (first or content != app.DENSE)):
        skipped = (4 if flow.proto == TCP else 2) * is_dns
        _copy(sheet, row + f.LEAD, f.LEAD_BYTES, packet, data, at + skipped)
    return not flow.window or found in (DNS, HTTP)


@kernel
def encode(
    flows: Records,
    packets: Records,
    stored: Bytes,
    offsets: NDArray[np.int64],
    token_table: Bytes,
    sheets: Sheet,
    tokens: NDArray[np.int16],
) -> None:
    for number in range(len(flows)):
        sheet, flow, start = sheets[number % len(sheets)], flows[number], offsets[number]
        clear(sheet)
        headers.read_flow(sheet, flow, packets[number, 0].transport_at)
        replies, spoken, due = 0, 0, (MISSING, MISSING)
        for index in range(0 + flow.packets):
            packet, row = packets[number, index], index * f.COLUMNS
            data, side = (
                stored[start : start + min(packet.stored, headers.SNAP_BYTES)],
                packet.from_server != 0,
            )
            start, replies = start + packet.stored, replies + side
            following = headers.read_row(
                sheet, row, index, packet, data, flow.proto, due[int(side)]
            )
            due = (due[0], following) if side else (following, due[1])
            headers.read_gap(sheet, row, index, packet.time_ns - packets[number, index - 1].time_ns)
            at = headers.payload_start(flow, packet)
            if at < len(data):
                spoken |= (
                    _read_payload(sheet, flow, index, data, at, not spoken >> side & 1) << side
                )
        put(sheet, f.PACKETS, flow.packets, flow.packets - 1, 0, 0)
        put(sheet, f.REPLIES, replies, flow.packets - 1, 0, 0)
        if flow.window:
            windows.summarise(sheet, 0 + flow.packets)
        to_tokens(sheet, token_table, f.ABSENT, tokens[number])
