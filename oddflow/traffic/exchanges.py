"""Tells apart the exchanges that share a UDP tuple: each DNS name, and each DHCP client's lease.

What tells them apart becomes part of the flow's key, so exchanges may overlap in time.
"""

from oddflow.traffic.events import DHCP_PORTS, DNS_PORT
from oddflow.traffic.jit import Bytes, Record, be16, be32, fold, inline, le64, u8

# Beside TCP's flags, which UDP lacks: what the payload shows the packet to be.
LOOKUP, REPLY = 0x40, 0x80
# The bits of a key's `rest` that a UDP flow does not use.
_SHIFT, _MASK = 43, (1 << 20) - 1

_DNS_HEADER, _MAX_LABEL, _MAX_NAME = 12, 63, 255
_DHCP_COOKIE, _DHCP_COOKIE_AT, _DHCP_HARDWARE_AT = 0x63825363, 236, 28
_NTP_PORT, _NTP_SIZE, _NTP_SERVER = 123, 48, 4
_LOWER_CASE = 0x2020202020202020


@inline
def _question(payload: Bytes) -> int:
    """A hash of the name that a DNS message asks about, or 0 if it is no such message."""
    if len(payload) <= _DNS_HEADER or u8(payload, 2) & 0x78 or be16(payload, 4) != 1:
        return 0
    end = _DNS_HEADER
    while u8(payload, end):  # which reads 0 where the capture cut the name short
        if u8(payload, end) > _MAX_LABEL or end > _DNS_HEADER + _MAX_NAME:
            return 0
        end += 1 + u8(payload, end)
    end = min(end, len(payload))
    digest = 0
    for at in range(_DNS_HEADER, end, 8):
        # The eight bytes before this stretch's end, less those that come before its start.
        size = min(8, end - at)
        digest = fold(digest, (le64(payload, at + size - 8) | _LOWER_CASE) >> 8 * (8 - size))
    return digest | 1 << 32


@inline
def mark(packet: Record, data: Bytes) -> None:
    """Of a UDP packet."""
    ports = packet.rest >> 16 & 0xFFFF, packet.rest & 0xFFFF
    payload = data[packet.at + packet.payload_at : packet.at + packet.captured]
    exchange = 0
    if DNS_PORT in ports:
        exchange = _question(payload)
        if exchange:
            packet.flags = LOOKUP | u8(payload, 2) & REPLY
    elif ports[0] in DHCP_PORTS and be32(payload, _DHCP_COOKIE_AT) == _DHCP_COOKIE:
        exchange = fold(be32(payload, 4), le64(payload, _DHCP_HARDWARE_AT))
    elif ports[packet.side] == _NTP_PORT and len(payload) >= _NTP_SIZE:
        packet.flags = REPLY if u8(payload, 0) & 7 == _NTP_SERVER else 0
    packet.rest |= (exchange & _MASK) << _SHIFT


@inline
def unmarked(packet: Record) -> int:
    """A UDP packet's `rest` as it was before `mark`."""
    return int(packet.rest & ~(_MASK << _SHIFT))
