"""What one flow's addresses and ports say about it."""

import numpy as np

from oddflow.models.hosts.index import host_key, word
from oddflow.models.hosts.measures import PLAIN, PORT_CLASS
from oddflow.traffic.heads import HEAD_PACKETS
from oddflow.traffic.jit import Record, inline
from oddflow.traffic.protocols import (
    EPHEMERAL,
    ICMP,
    ICMP_IS_REQUEST,
    ICMPV6,
    PORT_RANK,
    PRIVILEGED,
    UDP,
    WITH_PORTS,
)

HAS_PORTS = np.isin(np.arange(256), WITH_PORTS)
LATEST_NS = 1 << 62  # leaves room to add and subtract times
# Addresses are little-endian words, so a prefix is the low bits.
IPV4_24, IPV6_48 = (1 << 24) - 1, (1 << 48) - 1
_DHCP_PORTS = (67, 68, 546, 547)
_FIRST_DISCOVERY, _LAST_DISCOVERY = 130, 137  # ICMPv6 types: listeners, routers and neighbours


@inline
def start(flow: Record) -> int:
    return int(min(max(flow.start_ns, 0), LATEST_NS))


@inline
def source_key(state: Record, flow: Record) -> int:
    return host_key(state, flow.ip_version, flow.src_ip[0], flow.src_ip[1])


@inline
def dest_key(state: Record, flow: Record) -> int:
    return host_key(state, flow.ip_version, flow.dest_ip[0], flow.dest_ip[1])


@inline
def subnet_key(state: Record, flow: Record) -> int:
    """The destination's /24 or /112."""
    first = flow.dest_ip[0] & (IPV4_24 if flow.ip_version == 4 else -1)
    return host_key(state, flow.ip_version, first, flow.dest_ip[1] & IPV6_48)


@inline
def service(flow: Record) -> int:
    """The protocol and the destination port, or ICMP's type."""
    return word(flow.proto) << 16 | word(flow.dest_port if HAS_PORTS[flow.proto] else flow.src_port)


@inline
def port_class(flow: Record) -> int:
    return word(PORT_CLASS[flow.dest_port]) if HAS_PORTS[flow.proto] else PLAIN


@inline
def is_attempt(flow: Record) -> bool:
    """Unanswered, and not a stream that goes one way or is heard one way."""
    return not flow.answered and (flow.packets < HEAD_PACKETS or not HAS_PORTS[flow.proto])


@inline
def is_reply(flow: Record) -> bool:
    """An ICMP error, or a flow that was picked up from its server's side."""
    if flow.proto in (ICMP, ICMPV6):
        return not ICMP_IS_REQUEST[int(flow.proto == ICMPV6), flow.src_port & 0xFF]
    return bool(PORT_RANK[flow.src_port] <= PRIVILEGED and PORT_RANK[flow.dest_port] == EPHEMERAL)


@inline
def is_chatter(flow: Record) -> bool:
    """Multicast, broadcast, DHCP and neighbour discovery, which are regular and unanswered."""
    first, fourth = flow.dest_ip[0] & 0xFF, flow.dest_ip[0] >> 24 & 0xFF
    if flow.proto == UDP and flow.dest_port in _DHCP_PORTS:
        return True
    if flow.ip_version == 4:
        return bool(first >= 224 or (fourth == 255 and flow.proto == UDP and not flow.answered))
    discovery = flow.proto == ICMPV6 and _FIRST_DISCOVERY <= flow.src_port <= _LAST_DISCOVERY
    return bool(first == 0xFF or discovery)
