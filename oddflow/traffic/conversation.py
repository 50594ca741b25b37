"""Who opened a flow, when it is over, and when its tuple starts another."""

from oddflow.traffic.clock import NO_TIME
from oddflow.traffic.jit import Record, inline
from oddflow.traffic.protocols import (
    ACK,
    FIN,
    ICMP,
    ICMP_IS_REQUEST,
    ICMPV6,
    KNOWN_SERVICE,
    PORT_RANK,
    PRIVILEGED,
    RST,
    SCTP,
    SYN,
    TCP,
    UDP,
)

BOTH_SIDES = 3
SECOND_PAIR = 2  # where the second two bits of `sides` and of `fins` start
MAX_SYN_DATA = 0xFFFF  # a SYN-ACK may also acknowledge data that came with the SYN


@inline
def protocol(keyed: Record) -> int:
    return int(keyed.rest >> 32 & 0xFF)


@inline
def port(keyed: Record, side: int) -> int:
    return int(keyed.rest >> (0 if side else 16) & 0xFFFF)


@inline
def guess_client(packet: Record) -> int:
    """The client's side, judged by a flow's first packet without its flags."""
    sender, proto = int(packet.side), protocol(packet)
    source, dest = PORT_RANK[port(packet, sender)], PORT_RANK[port(packet, 1 - sender)]
    if proto in (TCP, SCTP):  # caught in mid-stream, either side is as likely to send first
        replying = source < dest
    else:  # the first datagram is nearly always the request
        replying = proto == UDP and source == KNOWN_SERVICE and dest > PRIVILEGED
    return 1 - sender if replying and not packet.to_group else sender


@inline
def starts_anew(flow: Record, packet: Record, idle_ns: int) -> bool:
    if flow.last_ns != NO_TIME and abs(packet.time_ns - flow.last_ns) > idle_ns:
        return True
    if packet.flags & (SYN | RST) != SYN:
        return False
    ending = flow.reset or flow.fins
    if packet.flags & ACK:  # only the answer to a new SYN was seen
        return bool(ending and (packet.sequence - flow.sequence) & 0xFFFFFFFF > MAX_SYN_DATA)
    if packet.sequence == flow.sequence:  # sent again, unless a whole connection came between
        return bool(flow.closed or (flow.fins and flow.confirmed))
    simultaneous = flow.handshake and packet.side != flow.client and not flow.confirmed
    return bool(ending or not simultaneous)


@inline
def is_answered(flow: Record) -> bool:
    return bool(flow.sides >> SECOND_PAIR + 1 - flow.client & 1)


@inline
def follow(flow: Record, packet: Record) -> None:
    """Brings the flow's state up to date with a packet."""
    side, flags, proto = packet.side, packet.flags, protocol(flow)
    if flags & SYN:
        if not flow.handshake:
            flow.client = 1 - side if flags & ACK else side
            flow.handshake, flow.sequence = True, packet.sequence
        flow.answered |= flags & ACK != 0
    elif flags & RST:
        flow.reset = True
        # A refused client may send its SYN again, and the connection that follows needs the head.
        flow.closed |= flow.confirmed or not flow.handshake
    elif flow.sides and (flow.answered or side == flow.client or not flow.handshake):
        flow.confirmed = True
    if proto in (ICMP, ICMPV6) and ICMP_IS_REQUEST[int(proto == ICMPV6), port(flow, side)]:
        flow.client = side
    # The last ACK belongs to the head, so two FINs alone do not close a flow.
    if flow.fins >> SECOND_PAIR + side & 1 and not flags & FIN:
        flow.closed = True
    if flags & FIN and not flow.fins >> side & 1:
        flow.fins |= 1 << side
        if flow.fins == BOTH_SIDES:
            flow.fins |= 1 << SECOND_PAIR + 1 - side
    flow.sides |= (1 if flags & RST else 1 | 1 << SECOND_PAIR) << side
    flow.segment[side] = packet.segment
    flow.last_ns = packet.time_ns
