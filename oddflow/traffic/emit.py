"""Writes what the flow table puts out: heads, records, and the events that the namer reads."""

from oddflow.traffic import events, pool, totals
from oddflow.traffic.conversation import (
    ip_version,
    is_answered,
    is_keep_alive,
    is_over,
    port,
    protocol,
)
from oddflow.traffic.jit import Bytes, Record, inline
from oddflow.traffic.protocols import ICMP, ICMPV6, TCP, UDP
from oddflow.traffic.state import Memory, Output


@inline
def _set_address(address: Bytes, first: int, second: int) -> None:
    for at in range(8):
        address[at] = first >> 8 * at
    for at in range(8):
        address[8 + at] = second >> 8 * at


@inline
def _describe(row: Record, flow: Record) -> None:
    """Fills in the fields that FLOW, TOTALS and EVENT share."""
    row.flow_id, row.midstream = flow.flow_id, flow.midstream != 0
    row.ip_version, row.proto = ip_version(flow), protocol(flow)
    _set_address(row.dest_ip if flow.client else row.src_ip, flow.a0, flow.a1)
    _set_address(row.src_ip if flow.client else row.dest_ip, flow.b0, flow.b1)
    row.src_port, row.dest_port = port(flow, flow.client), port(flow, 1 - flow.client)
    if row.proto in (ICMP, ICMPV6):
        row.dest_port = flow.sequence


@inline
def _add_event(memory: Memory, slot: int, kind: int, out: Output) -> int:
    state = memory.state[0]
    event = out.events[state.out_events]
    _describe(event, memory.slots[slot])
    event.kind, event.slot, event.time_ns = kind, slot, state.stamp
    state.out_events += 1
    return int(state.out_events - 1)


@inline
def begin(memory: Memory, slot: int, out: Output) -> None:
    flow = memory.slots[slot]
    _add_event(memory, slot, events.OPEN, out)
    flow.payloads[0] = flow.payloads[1] = 0
    flow.always_shown = port(flow, 0) in events.ALWAYS_SHOWN or port(flow, 1) in events.ALWAYS_SHOWN


@inline
def end(memory: Memory, slot: int, out: Output) -> None:
    _add_event(memory, slot, events.END, out)


@inline
def wants_payload(flow: Record, packet: Record) -> bool:
    """Whether the namer should see this packet. The flow has not followed it yet."""
    tcp_client = protocol(flow) == TCP and packet.side == flow.client
    most = events.MAX_TCP_CLIENT_PAYLOADS if tcp_client else events.MAX_PAYLOADS
    if flow.payloads[packet.side] >= most and not flow.always_shown:
        return False
    if packet.length == packet.payload_at or packet.later:
        return False
    return protocol(flow) in (TCP, UDP) and not is_keep_alive(flow, packet)


@inline
def payload(memory: Memory, slot: int, packet: Record, out: Output) -> None:
    flow, event = memory.slots[slot], out.events[_add_event(memory, slot, events.PAYLOAD, out)]
    event.at, event.length = packet.at + packet.payload_at, packet.length - packet.payload_at
    event.size = max(0, 0 + packet.captured - packet.payload_at)  # as signed numbers
    event.sequence, event.start = packet.sequence + 1, flow.sequence + 1
    event.from_server, event.number = packet.side != flow.client, flow.payloads[packet.side]
    flow.payloads[packet.side] = min(event.number + 1, 0xFF)


@inline
def head(memory: Memory, slot: int, out: Output) -> None:
    """Emits the head or the window that waits."""
    state, flow = memory.state[0], memory.slots[slot]
    row = out.flows[state.out_flows]
    _describe(row, flow)
    pool.drain(state, memory.cells, flow, out)
    row.start_ns = out.packets[state.out_flows, 0].time_ns
    row.window, row.packets, row.answered = flow.window, flow.packets, is_answered(flow)
    row.vlan[0], row.vlan[1], row.tunnel_id = flow.vlans, flow.vlans >> 16, flow.tunnel_id
    out.events[_add_event(memory, slot, events.HEAD, out)].row = state.out_flows
    state.out_flows += 1
    state.windows += flow.window != 0
    state.emitted += flow.window == 0


@inline
def record(memory: Memory, slot: int, flow_state: int, out: Output) -> None:
    state, flow = memory.state[0], memory.slots[slot]
    if is_over(flow):  # by itself, whatever it is that ends the wait for late packets
        flow_state = totals.RESET if flow.reset else totals.CLOSED
    row = out.records[state.out_records]
    _describe(row, flow)
    totals.write(row, flow, state.stamp, flow_state)
    out.events[_add_event(memory, slot, events.RECORD, out)].last = flow_state != totals.OPEN
    state.out_records += 1
