"""Link headers: from the start of a frame, or of a tunnel's payload, to the IP header.

A *layer* names what starts at an offset. It is an EtherType, `LINK` plus a link type from
tcpdump.org's registry, one of the other names below, or a reason to stop.
"""

from oddflow.traffic.jit import Bytes, be16, be32, fold, inline, le16, le32, u8
from oddflow.traffic.reasons import (
    BAD_FRAME,
    BAD_RECORD,
    ENCRYPTED_LINK,
    NOT_IP,
    TOO_DEEP,
    TRUNCATED,
    UNKNOWN_LINK_TYPE,
)

MAX_LINK_HEADERS = 32  # tags and labels included

OPAQUE = 0x100  # nothing that we know; NOT_IP is kept for what is known to be something else
LLC = 0x101
IP = 0x0800  # either version: the header's first four bits tell
IPV6, MPLS, MPLS_MULTICAST, PPPOE, NSH = 0x86DD, 0x8847, 0x8848, 0x8864, 0x894F
BRIDGED, PPP_IN_GRE = 0x6558, 0x880B
VLAN_TAGS = (0x8100, 0x88A8, 0x9100, 0x9200, 0x9300)
PROVIDER_BRIDGE, VN_TAG, E_TAG, CISCO_METADATA, FABRIC_PATH = 0x88E7, 0x8926, 0x893F, 0x8909, 0x8903
MACSEC = 0x88E5
# ARP, RARP, slow protocols, PPPoE discovery, EAPOL, LLDP, PTP, CFM and loopback tests
LINK_CONTROL = (0x0806, 0x8035, 0x8809, 0x8863, 0x888E, 0x88CC, 0x88F7, 0x8902, 0x9000)
MIN_ETHERTYPE = 0x0600

LINK = 0x10000
NULL, ETHERNET, PPP, FDDI, PPP_HDLC, PPPOE_LINK = (LINK + n for n in (0, 1, 9, 10, 50, 51))
CISCO_HDLC, WIFI, FRAME_RELAY, LOOP, ENC = (LINK + n for n in (104, 105, 107, 108, 109))
SLL, PFLOG, PRISM, RADIOTAP, AVS, PPI = (LINK + n for n in (113, 117, 119, 127, 163, 192))
PPP_DIRECTED, MPLS_LINK, IPNET, NFLOG, SLL2 = (LINK + n for n in (204, 219, 226, 239, 276))
RAW_IP = tuple(LINK + n for n in (12, 14, 101, 228, 229))  # 12 and 14 are platforms' own values
ATM_LLC = tuple(LINK + n for n in (11, 100, 106))
PKTAP = (LINK + 149, LINK + 258)
PADDED_WIFI = 2 * LINK  # the driver has padded the 802.11 header to four bytes

AF_INET, AF_INET6 = 2, (10, 23, 24, 26, 28, 30)  # IPv6 has another value on each system
ARPHRD_WIFI, ARPHRD_PRISM, ARPHRD_RADIOTAP, ARPHRD_NETLINK = 801, 802, 803, 824
NFLOG_PAYLOAD = 9


@inline
def ethertype(value: int) -> int:
    return value if value >= MIN_ETHERTYPE else LLC  # a small value is an 802.3 length


@inline
def _family(value: int) -> int:
    return IP if value == AF_INET or value in AF_INET6 else OPAQUE


@inline
def _mpls(frame: Bytes, at: int) -> tuple[int, int]:
    if not u8(frame, at + 2) & 1:
        return MPLS, at + 4
    at += 4
    # Nothing names what lies under the last label, and a MAC address can start like an IP header.
    first, room = u8(frame, at), len(frame) - at
    bridged = be16(frame, at + 12) in (IP, IPV6, VLAN_TAGS[0], LINK_CONTROL[0])
    if 0x45 <= first <= 0x4F and (not bridged or be16(frame, at + 2) == room):
        return IP, at
    if first >> 4 == 6 and (not bridged or be16(frame, at + 4) + 40 == room):
        return IP, at
    control_word = first >> 4 == 0 and (not bridged or be16(frame, at) == 0)
    return ETHERNET, at + 4 if control_word else at


@inline
def _ppp(frame: Bytes, at: int) -> tuple[int, int]:
    if be16(frame, at) == 0xFF03:  # address and control may be left out
        at += 2
    size = 1 if u8(frame, at) & 1 else 2  # and the protocol cut to one byte
    protocol = u8(frame, at) if size == 1 else be16(frame, at)
    if protocol in (0x21, 0x57):
        return IP, at + size
    return MPLS if protocol in (0x281, 0x283) else OPAQUE, at + size


@inline
def _llc(frame: Bytes, at: int) -> tuple[int, int]:
    access_points = be16(frame, at)
    if access_points == 0x0606:
        return IP, at + 3
    if access_points != 0xAAAA:
        return NOT_IP if access_points == 0x4242 else OPAQUE, at  # spanning tree
    vendor, kind = be32(frame, at + 2) & 0xFFFFFF, be16(frame, at + 6)
    if vendor in (0, 0xF8) and kind >= MIN_ETHERTYPE:
        return kind, at + 8
    if vendor == 0x0080C2 and kind in (1, 7):  # RFC 2684 bridging
        return ETHERNET, at + 10
    return NOT_IP, at + 8


@inline
def _wifi(frame: Bytes, at: int, padded: bool) -> tuple[int, int]:
    kind, flags = u8(frame, at), u8(frame, at + 1)
    if kind & 3:  # no version, but the flags: Cisco's CAPWAP swaps these two bytes
        kind, flags = flags, kind
    if kind & 0x4F != 0x08 or le16(frame, at + 22) & 0xF:  # no data, or a later piece of it
        return NOT_IP, at
    size = 30 if flags & 3 == 3 else 24
    aggregate = False
    if kind & 0x80:  # QoS, then HT control if the order bit is set
        aggregate = u8(frame, at + size) & 0x80 != 0
        size += 6 if flags & 0x80 else 2
    at += (size + 3) & ~3 if padded else size
    if aggregate and be16(frame, at) != 0xAAAA:
        at += 14
    if u8(frame, at) < 4 and be16(frame, at + 6 + 6 * u8(frame, at)) == 0xAAAA:  # mesh control
        at += 6 + 6 * u8(frame, at)
    if flags & 0x40 and be32(frame, at) != 0xAAAA0300:
        # Some drivers decrypt a frame but leave its flag, and even its 8-byte cipher header.
        return (LLC, at + 8) if be32(frame, at + 8) == 0xAAAA0300 else (ENCRYPTED_LINK, at)
    return LLC, at


@inline
def _radiotap(frame: Bytes, at: int) -> tuple[int, int]:
    present, field = le32(frame, at + 4), 8
    while le32(frame, at + field - 4) >> 31:
        field += 4
    if present & 1:  # the timer, aligned to 8 bytes, comes before the flags
        field = ((field + 7) & ~7) + 8
    flags = u8(frame, at + field) if present & 2 else 0
    if flags & 0x40:  # failed its checksum
        return BAD_FRAME, at
    return PADDED_WIFI if flags & 0x20 else WIFI, at + le16(frame, at + 2)


@inline
def _nflog(frame: Bytes, at: int) -> tuple[int, int]:
    layer = _family(u8(frame, at))
    at += 4
    little = le16(frame, at + 2) < 0x100  # attributes are in the capturing host's byte order
    while at + 4 <= len(frame):
        size = le16(frame, at) if little else be16(frame, at)
        if (le16(frame, at + 2) if little else be16(frame, at + 2)) == NFLOG_PAYLOAD:
            return layer, at + 4
        if size < 4:
            return BAD_FRAME, at
        at += (size + 3) & ~3
    return TRUNCATED, at


@inline
def _cooked(hardware: int, protocol: int) -> int:
    if hardware == ARPHRD_RADIOTAP:
        return RADIOTAP
    if hardware == ARPHRD_PRISM:
        return PRISM
    if hardware == ARPHRD_WIFI:
        return WIFI
    if hardware == ARPHRD_NETLINK:
        return NOT_IP
    if protocol == 3:  # ETH_P_ALL: the whole frame follows
        return ETHERNET
    return ethertype(protocol)


@inline
def _after_link_header(frame: Bytes, at: int, layer: int) -> tuple[int, int]:
    if layer in RAW_IP:
        return IP, at
    if layer == SLL:
        return _cooked(be16(frame, at + 2), be16(frame, at + 14)), at + 16
    if layer == SLL2:
        return _cooked(be16(frame, at + 8), be16(frame, at)), at + 20
    if layer in (NULL, LOOP, ENC):  # the family is in either byte order
        return _family(u8(frame, at) | u8(frame, at + 3)), at + (12 if layer == ENC else 4)
    if layer in (PPP, PPP_HDLC, CISCO_HDLC):
        if layer == CISCO_HDLC or u8(frame, at) & 0x7F == 0x0F:
            return ethertype(be16(frame, at + 2)), at + 4
        return _ppp(frame, at)
    if layer in (WIFI, PADDED_WIFI):
        return _wifi(frame, at, layer == PADDED_WIFI)
    if layer == RADIOTAP:
        return _radiotap(frame, at)
    if layer == NFLOG:
        return _nflog(frame, at)
    if layer == PFLOG:
        return _family(u8(frame, at + 1)), at + ((u8(frame, at) + 3) & ~3)
    if layer in PKTAP:
        return LINK + le16(frame, at + 8), at + le32(frame, at)
    if layer == PPI:
        return LINK + le16(frame, at + 4), at + le16(frame, at + 2)
    if layer in (PRISM, AVS):  # the length is in either byte order
        return WIFI, at + min(le32(frame, at + 4), be32(frame, at + 4))
    if layer == FRAME_RELAY:
        if u8(frame, at + 2) != 3:  # Cisco's framing, not RFC 2427
            return ethertype(be16(frame, at + 2)), at + 4
        return IP if u8(frame, at + 3) in (0xCC, 0x8E) else OPAQUE, at + 4
    if layer == PPP_DIRECTED:
        return PPP, at + 1
    if layer == PPPOE_LINK:
        return PPPOE, at
    if layer == MPLS_LINK:
        return MPLS, at
    if layer == IPNET:
        return _family(u8(frame, at + 1)), at + 24
    if layer == FDDI:
        return LLC, at + 13
    return LLC if layer in ATM_LLC else UNKNOWN_LINK_TYPE, at


@inline
def _after_shim(frame: Bytes, at: int, layer: int) -> tuple[int, int]:
    if layer in (MPLS, MPLS_MULTICAST):
        return _mpls(frame, at)
    if layer == PPPOE:
        return PPP if u8(frame, at + 1) == 0 else NOT_IP, at + 6
    if layer == LLC:
        return _llc(frame, at)
    if layer == BRIDGED:
        return ETHERNET, at
    if layer == PPP_IN_GRE:
        return PPP, at
    if layer == PROVIDER_BRIDGE:
        return ETHERNET, at + 4
    if layer == FABRIC_PATH:
        return ETHERNET, at + 2
    if layer == VN_TAG:
        return ethertype(be16(frame, at + 4)), at + 6
    if layer in (E_TAG, CISCO_METADATA):
        return ethertype(be16(frame, at + 6)), at + 8
    if layer == NSH:
        return next_protocol(u8(frame, at + 3)), at + 4 * (u8(frame, at + 1) & 0x3F)
    if layer == MACSEC:
        if u8(frame, at) & 0x0C:
            return ENCRYPTED_LINK, at
        at += 14 if u8(frame, at) & 0x20 else 6
        return ethertype(be16(frame, at)), at + 2
    return NOT_IP if layer in LINK_CONTROL else OPAQUE, at


@inline
def next_protocol(value: int) -> int:
    """The layer for a next-protocol number of NSH or VXLAN-GPE."""
    return (OPAQUE, IP, IP, ETHERNET, NSH, MPLS)[value] if value <= 5 else OPAQUE


@inline
def find_ip(
    frame: Bytes, at: int, layer: int, segment: int, vlans: int
) -> tuple[int, int, int, int]:
    """Returns IP, OPAQUE or a reason; the offset; and `segment` and `vlans` with any tags added."""
    if layer == BAD_RECORD:
        return layer, at, segment, vlans
    for _ in range(MAX_LINK_HEADERS):
        if at >= len(frame):
            return TRUNCATED, at, segment, vlans
        if layer in (IP, IPV6):
            return IP, at, segment, vlans
        if layer == ETHERNET:
            layer, at = ethertype(be16(frame, at + 12)), at + 14
        elif layer <= OPAQUE:
            return layer, at, segment, vlans
        elif layer in VLAN_TAGS:
            vlan = be16(frame, at) & 0xFFF
            if vlan:  # 0 only carries a priority
                segment = fold(segment, vlan)
                if vlans >> 16 == 0:
                    vlans |= vlan << 16 if vlans else vlan
            layer, at = ethertype(be16(frame, at + 2)), at + 4
        elif layer >= LINK:
            layer, at = _after_link_header(frame, at, layer)
        else:
            layer, at = _after_shim(frame, at, layer)
    return TOO_DEEP, at, segment, vlans
