"""Reads one packet's IP and TCP headers into its row. `data` is the packet as stored."""

from __future__ import annotations

from oddflow.models.encoding import fields as f
from oddflow.models.encoding.sheet import Bytes, Sheet, kernel, mix, put, u16
from oddflow.traffic.protocols import SYN

IPV4_HEADER = 20
IPV6_HEADER = 40
TCP_HEADER = 20
LATER_FRAGMENT, EXTENDED = 8, 16  # bits of the IP_FLAGS field, above IPv4's own three
_END, _NOP, _MSS, _WINDOW_SCALE, _SACK = 0, 1, 2, 3, 5


@kernel
def read_ip(sheet: Sheet, packet: int, data: Bytes, transport_at: int) -> None:
    if len(data) < 9:
        return
    row = packet * f.COLUMNS
    if data[0] >> 4 == 4:
        flags = data[6] >> 5
        flags += LATER_FRAGMENT * (u16(data, 6) & 0x1FFF != 0)
        flags += EXTENDED * (transport_at > IPV4_HEADER)
        put(sheet, row + f.TOS, data[1], packet, 1, 2)
        put(sheet, row + f.IP_FLAGS, flags, packet, 6, 8)
        put(sheet, row + f.TTL, data[8], packet, 8, 9)
    else:
        put(sheet, row + f.TOS, u16(data, 0) >> 4 & 0xFF, packet, 0, 2)
        put(sheet, row + f.IP_FLAGS, EXTENDED * (transport_at > IPV6_HEADER), packet, 6, 7)
        put(sheet, row + f.TTL, data[7], packet, 7, 8)


@kernel
def read_tcp(sheet: Sheet, packet: int, data: Bytes, at: int, payload_at: int) -> None:
    row = packet * f.COLUMNS
    put(sheet, row + f.TCP_FLAGS, data[at + 13], packet, at + 13, at + 14)
    put(sheet, row + f.WINDOW, u16(data, at + 14), packet, at + 14, at + 16)
    option = at + TCP_HEADER
    stop = min(payload_at, len(data))
    layout = 0
    while option < stop and data[option] != _END:
        kind = data[option]
        size = 1 if kind == _NOP or option + 1 == stop else max(data[option + 1], 2)
        # SACK blocks come and go with packet loss, and bring their own padding.
        if kind != _SACK and (kind != _NOP or data[at + 13] & SYN):
            layout = mix(layout, kind)
        if kind == _MSS and option + 4 <= stop:
            put(sheet, row + f.MSS, u16(data, option + 2), packet, option, option + 4)
        elif kind == _WINDOW_SCALE and option + 3 <= stop:
            put(sheet, row + f.WINDOW_SCALE, data[option + 2], packet, option, option + 3)
        option += size
    put(sheet, row + f.OPTIONS, layout, packet, at + TCP_HEADER, stop)
