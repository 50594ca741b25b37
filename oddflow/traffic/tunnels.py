"""Tunnel headers. Each reader returns the layer inside, its offset, and the tunnel's ID or 0.

A port number proves nothing, so OPAQUE is returned for whatever does not look like the tunnel.
"""

from typing import TypeAlias

from oddflow.traffic.jit import Bytes, Records, be16, be32, inline, u8
from oddflow.traffic.links import (
    ETHERNET,
    IP,
    MIN_ETHERTYPE,
    MPLS,
    OPAQUE,
    PPP,
    PRISM,
    WIFI,
    next_protocol,
)
from oddflow.traffic.protocols import (
    ETHERIP,
    ETHERNET_IN_IP,
    GRE,
    IP_IN_IP,
    IPV6_IN_IP,
    MPLS_IN_IP,
)
from oddflow.traffic.reasons import TUNNEL_FRAGMENT

Inside: TypeAlias = tuple[int, int, int]

L2TP_PORT, GTP_PORT, TEREDO_PORT, GRE_PORT, VXLAN_GPE_PORT = 1701, 2152, 3544, 4754, 4790
CAPWAP_PORT, GENEVE_PORT, MPLS_PORT = 5247, 6081, 6635
VXLAN_PORTS = (4789, 8472)  # the standard's, and Linux's default
ERSPAN_2, ERSPAN_3, WCCP = 0x88BE, 0x22EB, 0x883E
GRE_CHECKSUM, GRE_ROUTING, GRE_KEY, GRE_SEQUENCE, GRE_ACK = 0x8000, 0x4000, 0x2000, 0x1000, 0x80
ARUBA_FIRST, ARUBA_LAST, ARUBA_STEP = 0x8200, 0x8370, 0x10  # a type for each wireless network
CAPWAP_NATIVE, CAPWAP_FRAGMENT, CAPWAP_KEEP_ALIVE, CAPWAP_WIFI = 0x100, 0x80, 0x08, 1
GTP_USER_DATA = 0xFF
TZSP_PADDING, TZSP_END = 0, 1


@inline
def _gre(frame: Bytes, at: int) -> Inside:
    flags, kind = be16(frame, at), be16(frame, at + 2)
    version, key = flags & 7, 0
    if version > 1 or flags & GRE_ROUTING or kind < MIN_ETHERTYPE:
        return OPAQUE, at, 0
    at += 8 if flags & GRE_CHECKSUM else 4
    if flags & GRE_KEY:
        key = be16(frame, at + 2) if version else be32(frame, at)  # PPTP puts a length first
        at += 4
    if flags & GRE_SEQUENCE:
        at += 4
    if version and flags & GRE_ACK:
        at += 4
    session = be16(frame, at + 2) & 0x3FF
    if kind == ERSPAN_2:  # type I has no sequence number, and no header of its own
        return (ETHERNET, at + 8, session) if flags & GRE_SEQUENCE else (ETHERNET, at, key)
    if kind == ERSPAN_3:
        bits = be16(frame, at + 10)
        return IP if bits >> 10 & 0x1F == 2 else ETHERNET, at + (20 if bits & 1 else 12), session
    if kind == WCCP:  # version 2 adds a redirect header
        return IP, at if u8(frame, at) >> 4 == 4 else at + 4, key
    if ARUBA_FIRST <= kind <= ARUBA_LAST and kind % ARUBA_STEP == 0:
        return WIFI, at, key
    return kind, at, key


@inline
def _capwap(frame: Bytes, at: int) -> Inside:
    bits = be32(frame, at)
    size = 4 * (bits >> 19)
    if not 8 <= size < 128 or bits & CAPWAP_KEEP_ALIVE:  # a larger size has a preamble: DTLS's
        return OPAQUE, at, 0
    if bits & CAPWAP_FRAGMENT and be16(frame, at + 6) >> 3:
        return TUNNEL_FRAGMENT, at, 0
    if bits & CAPWAP_NATIVE:
        return WIFI if bits >> 9 & 0x1F == CAPWAP_WIFI else OPAQUE, at + size, 0
    return ETHERNET, at + size, 0


@inline
def _gtp(frame: Bytes, at: int) -> Inside:
    flags, teid = u8(frame, at), be32(frame, at + 4)
    if flags >> 4 != 3 or u8(frame, at + 1) != GTP_USER_DATA:
        return OPAQUE, at, 0
    at += 12 if flags & 7 else 8
    while flags & 4 and u8(frame, at - 1):  # each header ends with the type of the next
        if u8(frame, at) == 0:
            return OPAQUE, at, 0
        at += 4 * u8(frame, at)
    return IP, at, teid


@inline
def _tzsp(frame: Bytes, at: int) -> Inside:
    if u8(frame, at) != 1 or u8(frame, at + 1) > 1:
        return OPAQUE, at, 0
    kind = be16(frame, at + 2)
    layer = ETHERNET if kind == 1 else WIFI if kind == 18 else PRISM if kind == 119 else OPAQUE
    at += 4
    while at < len(frame) and u8(frame, at) != TZSP_END:
        at += 1 if u8(frame, at) == TZSP_PADDING else 2 + u8(frame, at + 1)
    return layer, at + 1, 0


@inline
def _l2tp(frame: Bytes, at: int) -> Inside:
    flags = be16(frame, at)
    if flags & 0xB40F != 2:  # a data message of version 2, with no reserved bit
        return OPAQUE, at, 0
    at += 4 if flags & 0x4000 else 2
    session = be32(frame, at)
    at += 8 if flags & 0x0800 else 4
    if flags & 0x0200:
        at += 2 + be16(frame, at)
    return PPP, at, session


@inline
def _teredo(frame: Bytes, at: int, end: int) -> Inside:
    if be16(frame, at) == 1:  # authentication
        at += 13 + u8(frame, at + 2) + u8(frame, at + 3)
    if be16(frame, at) == 0:  # origin
        at += 8
    whole = u8(frame, at) >> 4 == 6 and at + 40 + be16(frame, at + 4) == end
    return IP if whole else OPAQUE, at, 0


@inline
def inside_udp(frame: Bytes, at: int, tzsp_ports: Records) -> Inside:
    """`at` is the offset of the UDP header."""
    source, dest, end = be16(frame, at), be16(frame, at + 2), at + be16(frame, at + 4)
    at += 8
    for index in range(len(tzsp_ports)):
        if dest == tzsp_ports[index]:
            return _tzsp(frame, at)
    first, vni = u8(frame, at), be32(frame, at + 4) >> 8
    if dest in VXLAN_PORTS and first & 0x08:
        return ETHERNET, at + 8, vni
    if dest == VXLAN_GPE_PORT and first & 0x38 == 0x08:
        return next_protocol(u8(frame, at + 3)) if first & 0x04 else ETHERNET, at + 8, vni
    if dest == GENEVE_PORT and first >> 6 == 0 and be16(frame, at + 2) >= MIN_ETHERTYPE:
        return be16(frame, at + 2), at + 8 + 4 * first, vni
    if min(source, dest) < 1024:  # DNS or the like, whose client chanced on a tunnel's port
        return OPAQUE, at, 0
    if GTP_PORT in (source, dest):
        return _gtp(frame, at)
    if CAPWAP_PORT in (source, dest):
        return _capwap(frame, at)
    if L2TP_PORT in (source, dest):
        return _l2tp(frame, at)
    if TEREDO_PORT in (source, dest):
        return _teredo(frame, at, end)
    if dest == GRE_PORT:
        return _gre(frame, at)
    return MPLS if dest == MPLS_PORT else OPAQUE, at, 0


@inline
def inside_ip(frame: Bytes, at: int, proto: int) -> Inside:
    """`at` is the offset of the IP packet's payload."""
    if proto in (IP_IN_IP, IPV6_IN_IP):
        return IP, at, 0
    if proto == GRE:
        return _gre(frame, at)
    if proto == ETHERIP:
        return ETHERNET, at + 2, 0
    if proto == ETHERNET_IN_IP:
        return ETHERNET, at, 0
    return MPLS if proto == MPLS_IN_IP else OPAQUE, at, 0
