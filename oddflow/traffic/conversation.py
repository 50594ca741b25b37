"""Who opened a flow, when it is over, and when its tuple starts another."""

from oddflow.traffic.clock import NO_TIME
from oddflow.traffic.exchanges import LOOKUP, REPLY
from oddflow.traffic.jit import Record, inline
from oddflow.traffic.protocols import (
    ACK,
    EPHEMERAL,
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
# Programs that hold a connection open speak at least every half hour. Only TCP's own keep-alive is
# slower, so data after a longer silence is a new flow, and gets a head of its own.
MAX_SILENCE_NS = 40 * 60 * 10**9
MAX_SYN_DATA = 0xFFFF  # a SYN-ACK may also acknowledge data that came with the SYN


@inline
def protocol(keyed: Record) -> int:
    return int(keyed.rest >> 32 & 0xFF)


@inline
def ip_version(keyed: Record) -> int:
    return int(keyed.rest >> 40 & 7)


@inline
def port(keyed: Record, side: int) -> int:
    return int(keyed.rest >> (0 if side else 16) & 0xFFFF)


@inline
def _looks_like_server(keyed: Record, side: int) -> bool:
    """By the ports alone, which a scanner may choose so as to pass for a server."""
    own, other = PORT_RANK[port(keyed, side)], PORT_RANK[port(keyed, 1 - side)]
    if protocol(keyed) in (TCP, SCTP):
        return bool(own < other)
    return bool(protocol(keyed) == UDP and own == KNOWN_SERVICE and other > PRIVILEGED)


@inline
def begin(flow: Record, packet: Record) -> None:
    """At a flow's first packet. Its sender is the client, unless the packet is plainly a reply."""
    sender, proto, flags = int(packet.side), protocol(packet), packet.flags
    flow.sides = flow.fins = 0
    flow.handshake = flow.answered = flow.reset = flow.confirmed = flow.closed = False
    flow.sequence, flow.lookup = packet.sequence, proto == UDP and flags & LOOKUP != 0
    replying = False
    if proto == UDP:
        flow.midstream = replying = flags & REPLY != 0 and not packet.to_group
    elif proto in (TCP, SCTP):
        flow.midstream = flags & (ACK | RST) != 0 or (proto == SCTP and not flags & SYN)
        # A scan has no data, and seldom goes to the ports that clients use.
        probe = packet.length == packet.payload_at and not flags & RST
        probe &= PORT_RANK[port(packet, 1 - sender)] < EPHEMERAL
        replying = flow.midstream != 0 and not probe and _looks_like_server(packet, sender)
    else:
        flow.midstream = False
    if flags & SYN:
        replying = flags & ACK != 0
    flow.client = 1 - sender if replying else sender


@inline
def is_answered(flow: Record) -> bool:
    return bool(flow.sides >> SECOND_PAIR + 1 - flow.client & 1)


@inline
def was_accepted(flow: Record) -> bool:
    """A client that sends data after its SYN was answered, even if only its packets are seen."""
    return is_answered(flow) or bool(
        flow.handshake and flow.confirmed and flow.payloads[flow.client]
    )


@inline
def is_over(flow: Record) -> bool:
    """Closed, reset, refused, or a lookup with all its answers. Only late packets should follow."""
    if flow.lookup:
        return bool(flow.sent[1 - flow.client] >= flow.sent[flow.client])
    return bool(flow.reset or flow.fins & BOTH_SIDES == BOTH_SIDES)


@inline
def is_established(flow: Record) -> bool:
    """A connection that its ends keep through a silence, and whose close would be seen."""
    half_seen = flow.fins and flow.sides & BOTH_SIDES != BOTH_SIDES
    return bool(
        protocol(flow) in (TCP, SCTP) and flow.confirmed and not (half_seen or is_over(flow))
    )


@inline
def is_keep_alive(flow: Record, packet: Record) -> bool:
    """TCP sends its last byte again. Over UDP, programs send one byte or none."""
    size = packet.length - packet.payload_at
    if size > 1:
        return False
    if protocol(flow) == TCP:
        return bool(size and (packet.sequence + 2) & 0xFFFFFFFF == flow.next_byte[packet.side])
    return protocol(flow) == UDP and not packet.later


@inline
def starts_anew(flow: Record, packet: Record, idle_ns: int) -> bool:
    apart_ns = 0 if flow.last_ns == NO_TIME else abs(packet.time_ns - flow.last_ns)
    if apart_ns > idle_ns and not is_established(flow):
        return True
    if apart_ns > max(idle_ns, MAX_SILENCE_NS) and packet.length > packet.payload_at:
        return not is_keep_alive(flow, packet)
    if packet.flags & (SYN | RST) != SYN:
        return False
    ending = flow.reset or flow.fins or apart_ns > idle_ns
    if packet.flags & ACK:  # only the answer to a new SYN was seen
        return bool(ending and (packet.sequence - flow.sequence) & 0xFFFFFFFF > MAX_SYN_DATA)
    if packet.sequence == flow.sequence:  # sent again, unless a whole connection came between
        return bool(flow.closed or (ending and flow.confirmed))
    simultaneous = flow.handshake and packet.side != flow.client and not flow.confirmed
    return bool(ending or not simultaneous)


@inline
def _correct_client(flow: Record, packet: Record) -> None:
    side, flags, proto = packet.side, packet.flags, protocol(flow)
    if flags & SYN and not flow.handshake:
        flow.client = 1 - side if flags & ACK else side
    elif proto in (ICMP, ICMPV6):
        if ICMP_IS_REQUEST[int(proto == ICMPV6), port(flow, side)]:
            flow.client = side
    elif side != flow.client and not (flow.handshake or flow.lookup or flags & RST):
        # Both sides talk, so the first packet was no probe, and the ports can be believed.
        swapped = _looks_like_server(flow, flow.client)
        flow.client ^= swapped
        flow.midstream |= swapped


@inline
def follow(flow: Record, packet: Record) -> None:
    """Brings the flow's state up to date with a packet."""
    side, flags = packet.side, packet.flags
    if flow.first_cell and not flow.window:  # the ends never change once a head has named them
        _correct_client(flow, packet)
    if flags & SYN:
        if not flow.handshake:
            flow.handshake, flow.sequence = True, packet.sequence
        flow.answered |= flags & ACK != 0
        flow.midstream &= flags & ACK != 0
        flow.reset &= flow.closed  # a refused client tries again
    elif flags & RST:
        flow.reset = True
        # A refused client may send its SYN again, and the connection that follows needs the head.
        flow.closed |= flow.confirmed or not flow.handshake
    elif flow.sides and (flow.answered or side == flow.client or not flow.handshake):
        flow.confirmed = True
    # The last ACK belongs to the head, so two FINs alone do not close a flow.
    if flow.fins >> SECOND_PAIR + side & 1 and not flags & FIN:
        flow.closed = True
    if flags & FIN and not flow.fins >> side & 1:
        flow.fins |= 1 << side
        if flow.fins == BOTH_SIDES:
            flow.fins |= 1 << SECOND_PAIR + 1 - side
    size = packet.length - packet.payload_at
    if (size or flags & (SYN | ACK) == SYN) and not is_keep_alive(flow, packet):
        flow.next_byte[side] = packet.sequence + 1 + size
    flow.sides |= (1 if flags & RST else 1 | 1 << SECOND_PAIR) << side
    flow.segment[side] = packet.segment
    flow.last_ns = packet.time_ns
