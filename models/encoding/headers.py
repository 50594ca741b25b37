"""Reads one packet's IP and TCP headers into its row. `data` is the packet as stored."""

from __future__ import annotations

from oddflow.models.encoding import fields as f
from oddflow.models.encoding.sheet import MISSING, Sheet, mix, put
from oddflow.traffic.jit import Bytes, be16, be32, inline
from oddflow.traffic.protocols import FIN, RST, SYN

IPV4_HEADER = 20
IPV6_HEADER = 40
TCP_HEADER = 20
LATER_FRAGMENT, EXTENDED = 8, 16  # bits of the IP_FLAGS field, above IPv4's own three
IN_ORDER, REPEATED, SKIPPED = range(3)
_END, _NOP, _MSS, _WINDOW_SCALE, _SACK = 0, 1, 2, 3, 5


@inline
def read_ip(sheet: Sheet, packet: int, data: Bytes, transport_at: int) -> None:
    if len(data) < 9:
        return
    row = packet * f.COLUMNS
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
def read_tcp(sheet: Sheet, packet: int, data: Bytes, at: int, payload_at: int) -> None:
    row = packet * f.COLUMNS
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
def read_sequence(sheet: Sheet, packet: int, data: Bytes, at: int, payload: int, due: int) -> int:
    """Compares a sequence number with the one that its side was due to send. Returns the next."""
    flags, sequence = data[at + 13], be32(data, at + 4)
    ahead = 0 if due == MISSING or flags & RST else (sequence - due) & 0xFFFFFFFF
    order = IN_ORDER if not ahead else REPEATED if ahead >> 31 else SKIPPED
    put(sheet, packet * f.COLUMNS + f.SEQUENCE, order, packet, at + 4, at + 8)
    return due if order == REPEATED else sequence + payload + int(flags & (SYN | FIN) != 0)
