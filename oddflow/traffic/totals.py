"""What a flow record counts: packets and bytes each way, and the client's bursts."""

import numpy as np

from oddflow.traffic.clock import NO_TIME
from oddflow.traffic.conversation import is_keep_alive, protocol, was_accepted
from oddflow.traffic.jit import Record, inline
from oddflow.traffic.protocols import SYN, TCP

# In the order of oddflow.records.STATES, which cannot be imported without Polars.
OPEN, CLOSED, RESET, TIMEOUT, EVICTED, END_OF_INPUT = range(6)
MIN_PAUSE_NS = 900_000_000  # so that a ping or SYN every second counts, for all its jitter

TOTALS = np.dtype(
    [
        *[(name, "i8") for name in ("time_ns", "flow_id", "start_ns", "end_ns")],
        *[(f"{unit}_to{end}", "i8") for unit in ("pkts", "bytes") for end in ("server", "client")],
        ("src_ip", "u1", 16),
        ("dest_ip", "u1", 16),
        ("src_port", "u2"),
        ("dest_port", "u2"),
        ("vlan", "u2", 2),
        ("tunnel_id", "u4"),
        ("part", "u4"),
        ("bursts", "u4"),
        ("burst_jitter", "f4"),  # NaN with fewer than two pauses
        ("ip_version", "u1"),
        ("proto", "u1"),
        ("state", "u1"),
        ("answered", "?"),
        ("midstream", "?"),
    ],
    align=True,
)


@inline
def begin(flow: Record, packet: Record) -> None:
    flow.start_ns = flow.end_ns = max(packet.time_ns, 0)
    flow.sent[0] = flow.sent[1] = flow.sent_bytes[0] = flow.sent_bytes[1] = 0
    flow.part = flow.bursts = flow.pause = flow.pauses = flow.changes = 0
    flow.spoke_ns = NO_TIME


@inline
def count(flow: Record, packet: Record) -> None:
    """The flow has not followed the packet yet."""
    flow.sent[packet.side] += 1
    flow.sent_bytes[packet.side] += packet.length
    flow.end_ns = max(flow.end_ns, packet.time_ns)
    bare = protocol(flow) == TCP and packet.length == packet.payload_at and not packet.flags & SYN
    if packet.side != flow.client or bare or is_keep_alive(flow, packet):
        return
    if flow.spoke_ns != NO_TIME and packet.time_ns - flow.spoke_ns >= MIN_PAUSE_NS:
        pause = (packet.time_ns - flow.spoke_ns) / 1e9
        if flow.bursts:
            flow.changes += abs(pause - flow.pause)
        flow.bursts += 1
        flow.pause, flow.pauses = pause, flow.pauses + pause
    flow.spoke_ns = max(flow.spoke_ns, packet.time_ns)


@inline
def write(row: Record, flow: Record, time_ns: int, state: int) -> None:
    """All of a TOTALS row but the flow's ends."""
    client, server, bursts = flow.client, 1 - flow.client, flow.bursts
    row.time_ns, row.state, row.part = time_ns, state, flow.part
    row.start_ns, row.end_ns, row.answered = flow.start_ns, flow.end_ns, was_accepted(flow)
    row.pkts_toserver, row.pkts_toclient = flow.sent[client], flow.sent[server]
    row.bytes_toserver, row.bytes_toclient = flow.sent_bytes[client], flow.sent_bytes[server]
    row.vlan[0], row.vlan[1], row.tunnel_id = flow.vlans, flow.vlans >> 16, flow.tunnel_id
    row.bursts, row.burst_jitter = bursts, np.nan
    if bursts > 1:
        row.burst_jitter = flow.changes / (bursts - 1) / (flow.pauses / bursts)
    flow.part += 1
