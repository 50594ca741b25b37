"""The packets of heads and windows that wait."""

from oddflow.traffic.jit import Bytes, Record, Records, copy, inline
from oddflow.traffic.state import CELL_BYTES, Output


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
def drain(state: Record, cells: Records, flow: Record, out: Output) -> None:
    """Moves what waits to the next row of `out`, whose unused packets must be zero."""
    cell = cells[flow.first_cell]
    time_ns, to, count = max(cell.time_ns, 0), state.out_bytes, 0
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
    _free(state, cells, flow, count + flow.packets)


@inline
def _free(state: Record, cells: Records, flow: Record, count: int) -> None:
    cells[flow.last_cell].next = state.free_cell
    state.free_cell, flow.first_cell = flow.first_cell, 0
    state.cells_used -= count


@inline
def discard(state: Record, cells: Records, flow: Record) -> None:
    index, count = flow.first_cell, 1
    while index != flow.last_cell:
        index, count = cells[index].next, count + 1
    _free(state, cells, flow, count)
