"""Packets of heads and windows that wait, and their emission."""

from oddflow.traffic.conversation import is_answered, port, protocol
from oddflow.traffic.heads import HEAD_PACKETS
from oddflow.traffic.jit import Bytes, Record, Records, copy, fold, inline
from oddflow.traffic.protocols import ICMP, ICMPV6
from oddflow.traffic.state import CELL_BYTES, Output

SERIAL_BITS, ID_BITS = 32, 53


@inline
def _add_cell(state: Record, cells: Records, flow: Record) -> int:
    index = state.free_cell
    if index:
        state.free_cell = cells[index].next
    else:
        state.cells_made += 1
        index = state.cells_made
    state.cells_used += 1
    if flow.first_cell:
        cells[flow.last_cell].next = index
    else:
        flow.first_cell = index
    flow.last_cell = index
    return int(index)


@inline
def store(state: Record, cells: Records, flow: Record, packet: Record, data: Bytes) -> None:
    stored = min(packet.captured, state.snap)
    cell = cells[_add_cell(state, cells, flow)]
    cell.time_ns, cell.length, cell.stored = packet.time_ns, packet.length, stored
    cell.transport_at, cell.payload_at = packet.transport_at, packet.payload_at
    cell.side = packet.side
    for at in range(0, stored, CELL_BYTES):
        if at:
            cell = cells[_add_cell(state, cells, flow)]
        copy(cell.data, 0, data, packet.at + at, min(stored - at, CELL_BYTES))
    flow.packets += 1


@inline
def identity(keyed: Record, time_ns: int) -> int:
    return fold(fold(fold(time_ns, keyed.a0 ^ keyed.b1), keyed.b0 ^ keyed.a1), keyed.rest)


@inline
def new_id(state: Record, packet: Record) -> int:
    # The serial number makes the ID unique in its stream, and the hashes among other streams.
    serial = (state.id_base + state.opened) & ((1 << SERIAL_BITS) - 1)
    digest = identity(packet, max(packet.time_ns, 0))
    return int((digest << SERIAL_BITS | serial) & ((1 << ID_BITS) - 1))


@inline
def _set_address(address: Bytes, first: int, second: int) -> None:
    for at in range(8):
        address[at], address[8 + at] = first >> 8 * at, second >> 8 * at


@inline
def _describe(row: Record, flow: Record, start_ns: int, stage: int) -> None:
    row.flow_id, row.start_ns, row.stage = flow.flow_id, start_ns, stage
    row.window, row.packets, row.answered = flow.window, flow.packets, is_answered(flow)
    row.ip_version, row.proto = flow.rest >> 40 & 0xFF, protocol(flow)
    _set_address(row.dest_ip if flow.client else row.src_ip, flow.a0, flow.a1)
    _set_address(row.src_ip if flow.client else row.dest_ip, flow.b0, flow.b1)
    row.src_port, row.dest_port = port(flow, flow.client), port(flow, 1 - flow.client)
    if row.proto in (ICMP, ICMPV6):
        row.dest_port = flow.sequence
    row.vlan[0], row.vlan[1], row.tunnel_id = flow.vlans, flow.vlans >> 16, flow.tunnel_id


@inline
def has_room(state: Record, out: Output) -> bool:
    """For two heads: one packet can end a flow, and be the whole of the next."""
    return bool(
        state.out_flows + 2 <= len(out.flows)
        and state.out_bytes + 2 * HEAD_PACKETS * state.snap <= len(out.data)
    )


@inline
def emit(state: Record, cells: Records, flow: Record, stage: int, out: Output) -> int:
    """Copies what waits to `out`, whose unused packets must be zero. Returns its count of cells."""
    cell = cells[flow.first_cell]
    time_ns, to, count = max(cell.time_ns, 0), state.out_bytes, 0
    _describe(out.flows[state.out_flows], flow, time_ns, stage)
    for number in range(flow.packets):
        if number:
            cell = cells[cell.next]
        packet, stored = out.packets[state.out_flows, number], cell.stored
        time_ns = max(time_ns, cell.time_ns)  # so that no gap is negative
        packet.time_ns, packet.stored = time_ns, stored
        packet.length, packet.payload = cell.length, cell.length - cell.payload_at
        packet.transport_at, packet.payload_at = cell.transport_at, cell.payload_at
        packet.from_server = cell.side != flow.client
        for at in range(0, stored, CELL_BYTES):
            if at:
                cell = cells[cell.next]
                count += 1
            copy(out.data, to + at, cell.data, 0, min(stored - at, CELL_BYTES))
        to += stored
    state.out_bytes = to
    state.out_flows += 1
    return int(count + flow.packets)


@inline
def free(state: Record, cells: Records, flow: Record, count: int) -> None:
    cells[flow.last_cell].next = state.free_cell
    state.free_cell, flow.first_cell = flow.first_cell, 0
    state.cells_used -= count


@inline
def discard(state: Record, cells: Records, flow: Record) -> None:
    index, count = flow.first_cell, 1
    while index != flow.last_cell:
        index, count = cells[index].next, count + 1
    free(state, cells, flow, count)
