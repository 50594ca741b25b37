"""The flow table's kernel: decoded packets in, heads out.

Every choice is made packet by packet, from the limits and never from the present size of an
array. So neither the cut of the batches nor the hash seed can change a result.
"""

from oddflow.traffic import fragments, index, pool, windows, young
from oddflow.traffic.clock import NO_TIME, tick
from oddflow.traffic.conversation import follow, guess_client, starts_anew
from oddflow.traffic.heads import FINAL, HEAD_PACKETS, PROVISIONAL, REVISED
from oddflow.traffic.jit import Bytes, Record, Records, inline, kernel, prefetch
from oddflow.traffic.state import (
    ATTEMPT,
    ATTEMPT_WAITING,
    CELL_BYTES,
    CLOSED,
    CONFIRMED,
    CONFIRMED_WAITING,
    IN_WINDOW,
    QUEUES,
    Memory,
    Output,
    Pieces,
)

DONE, OUTPUT_FULL, SLOTS_FULL, CELLS_FULL = range(4)
KEEP, FORGET, PREVIEW = range(3)  # what becomes of a flow that is due

LOOKAHEAD = 8  # packets between a prefetch and its use
REQUEUE_SHIFT = 30  # queues are in order to within a second, which spares most packets a move
# Attempts give way first, so a flood cannot push out real flows. They keep this share of the
# room, or no new flow could be confirmed in a table that is full of old ones.
ATTEMPTS_SHARE = 8
# Windows give way before any head, down to one for so many cells: a few percent of the pool. With
# none, a flood, or just a busy link, would hide every tunnel.
CELLS_FOR_A_WINDOW = 1024


@inline
def _open(memory: Memory, packet: Record, crowded: bool) -> int:
    state, slots = memory.state[0], memory.slots
    slot = state.free_slot
    if slot:
        state.free_slot = slots[slot].newer
    else:
        slot = state.slots_made
        state.slots_made += 1
    if not state.opened:
        state.id_base = pool.identity(packet, packet.time_ns) & index.LOW_HALF
    flow = slots[slot]
    flow.a0, flow.a1, flow.b0, flow.b1 = packet.a0, packet.a1, packet.b0, packet.b1
    flow.rest, flow.sequence, flow.flow_id = (
        packet.rest,
        packet.sequence,
        pool.new_id(state, packet),
    )
    flow.vlans, flow.tunnel_id, flow.client = packet.vlans, packet.tunnel_id, guess_client(packet)
    flow.first_cell = flow.packets = flow.sides = flow.fins = 0
    flow.handshake = flow.answered = flow.reset = flow.confirmed = flow.closed = False
    flow.crowded = crowded
    flow.hash = index.crowded_hash(state, packet) if crowded else packet.hash
    index.insert(memory.buckets, flow.hash << 32 | slot)
    windows.begin(flow, packet.time_ns, state.with_windows != 0)
    if state.provisional_ns:
        young.join(state, memory.young, slot)
    state.crowded += crowded
    state.opened += 1
    state.open += 1
    return int(slot)


@inline
def _complete(memory: Memory, slot: int, out: Output) -> None:
    """Emits a final head or a full window."""
    state, flow, stage = memory.state[0], memory.slots[slot], FINAL
    if flow.window:
        state.windows += 1
    else:
        state.emitted += 1
        if state.provisional_ns and not young.leave(memory.young, slot):
            stage = REVISED
    pool.free(state, memory.cells, flow, pool.emit(state, memory.cells, flow, stage, out))


@inline
def _preview(memory: Memory, slot: int, out: Output) -> None:
    state = memory.state[0]
    young.leave(memory.young, slot)
    prefetch(memory.slots, young.first(state, memory.young)[0])
    pool.emit(state, memory.cells, memory.slots[slot], PROVISIONAL, out)
    state.provisional += 1


@inline
def _retire(memory: Memory, slot: int, forget: bool, out: Output) -> None:
    """Emits the flow's head if that still waits. A flow that is kept emits no second one."""
    state, flow = memory.state[0], memory.slots[slot]
    index.dequeue(state, memory.slots, slot)
    index.prefetch_oldest(memory, flow.queue)
    if flow.queue == IN_WINDOW:
        pool.discard(state, memory.cells, flow)
    elif flow.first_cell:
        _complete(memory, slot, out)
    if forget:
        index.remove(memory.buckets, flow.hash << 32 | slot)
        flow.newer, state.free_slot = state.free_slot, slot
        state.crowded -= flow.crowded
        state.open -= 1
    else:
        index.enqueue(state, memory.slots, slot)


@inline
def _add(memory: Memory, slot: int, new: bool, packet: Record, data: Bytes, out: Output) -> None:
    state, flow = memory.state[0], memory.slots[slot]
    kept, was_closed = new or windows.keeps(flow, packet), flow.closed
    follow(flow, packet)
    if kept:
        pool.store(state, memory.cells, flow, packet, data)
        if flow.packets == HEAD_PACKETS or (flow.closed and not flow.window):
            _complete(memory, slot, out)
    # Data that goes on after a reset, which may have been forged, gets new windows.
    if flow.closed != was_closed and flow.first_cell:
        pool.discard(state, memory.cells, flow)
    if new or flow.queue != index.queue_for(flow) or (flow.active ^ state.now) >> REQUEUE_SHIFT:
        if not new:
            index.dequeue(state, memory.slots, slot)
        index.enqueue(state, memory.slots, slot)
    flow.active = state.now
    state.used += 1


@inline
def _oldest(slots: Records, queues: int) -> int:
    """The least recently active flow, or 0. `queues` has a bit for each queue to look in."""
    oldest = 0
    for queue in range(QUEUES):
        if queues >> queue & 1 and slots[queue].newer != queue:
            slot = slots[queue].newer
            if not oldest or slots[slot].active < slots[oldest].active:
                oldest = slot
    return oldest


@inline
def _sweep(memory: Memory) -> tuple[int, int]:
    """A flow whose time has come. If there is none, notes when to look again."""
    state, slots = memory.state[0], memory.slots
    slot, due = young.first(state, memory.young)
    if slot and state.now >= due:
        return slot, PREVIEW
    sweep_at = min(due - 1, state.now + state.idle_ns) if slot else state.now + state.idle_ns
    for queue in range(QUEUES):
        if state.queued[queue]:
            slot = slots[queue].newer
            if state.now - slots[slot].active > state.idle_ns:
                return slot, FORGET
            sweep_at = min(sweep_at, slots[slot].active + state.idle_ns)
    state.sweep_at = sweep_at
    return 0, KEEP


@inline
def _next_due(memory: Memory) -> tuple[int, int]:
    """A slot or 0, and what becomes of its flow."""
    state, slots = memory.state[0], memory.slots
    if state.flushing:
        if state.queued[ATTEMPT_WAITING] + state.queued[CONFIRMED_WAITING]:
            return _oldest(slots, 1 << ATTEMPT_WAITING | 1 << CONFIRMED_WAITING), KEEP
        state.flushing = False
    if state.now > state.sweep_at:
        slot, fate = _sweep(memory)
        if slot:
            return slot, fate
    queued = state.queued
    if state.open > state.max_flows:
        if queued[CLOSED]:
            return slots[CLOSED].newer, FORGET
        state.evicted += 1
        if (queued[ATTEMPT] + queued[ATTEMPT_WAITING]) * ATTEMPTS_SHARE > state.open:
            return _oldest(slots, 1 << ATTEMPT | 1 << ATTEMPT_WAITING), FORGET
        return _oldest(slots, 1 << CONFIRMED | 1 << CONFIRMED_WAITING | 1 << IN_WINDOW), FORGET
    if state.cells_used > state.max_cells:
        waiting = queued[ATTEMPT_WAITING] + queued[CONFIRMED_WAITING]
        if queued[IN_WINDOW] * CELLS_FOR_A_WINDOW > state.max_cells or not waiting:
            state.lost_windows += 1
            return slots[IN_WINDOW].newer, KEEP
        state.early += 1
        flooded = queued[ATTEMPT_WAITING] * ATTEMPTS_SHARE > waiting
        return slots[ATTEMPT_WAITING if flooded else CONFIRMED_WAITING].newer, KEEP
    return 0, KEEP


@inline
def _look_ahead(memory: Memory, packets: Records, at: int) -> None:
    if at + 2 * LOOKAHEAD < len(packets):
        mask = len(memory.buckets) - 1
        prefetch(memory.buckets, packets[at + 2 * LOOKAHEAD].hash & mask)
        prefetch(memory.slots, memory.buckets[packets[at + LOOKAHEAD].hash & mask] & index.LOW_HALF)


@inline
def _admit(state: Record, pieces: Pieces, packet: Record, data: Bytes) -> bool:
    """Counts the packet, and returns whether it goes to a flow now."""
    state.packets += 1
    if packet.carrier:
        fragments.note_carrier(state, pieces, packet)
    if not packet.skip and packet.datagram and not fragments.place(state, pieces, packet, data):
        return False
    if packet.skip:
        state.skipped[packet.skip] += 1
    return not packet.skip


@kernel
def track(
    memory: Memory, pieces: Pieces, held: Bytes, out: Output, data: Bytes, packets: Records, at: int
) -> tuple[int, int]:
    """Takes `packets[at:]`. Returns the index that it reached, and why it stopped.

    `held` is `pieces.data` with the type of `data`.
    """
    state, slots = memory.state[0], memory.slots
    if at == 0:
        for number in range(len(packets)):
            packets[number].hash = index.key_hash(state, packets[number])
    ticked = False
    while pool.has_room(state, out):
        slot, fate = _next_due(memory)
        if slot:
            if fate == PREVIEW:
                _preview(memory, slot, out)
            else:
                _retire(memory, slot, fate == FORGET, out)
            continue
        if not state.free_slot and state.slots_made == len(slots):
            return at, SLOTS_FULL
        if state.cells_used + state.snap // CELL_BYTES + 2 > len(memory.cells):
            return at, CELLS_FULL
        if state.releasing and fragments.can_release(state, pieces):
            packet, source = fragments.release(state, pieces), held
        elif at == len(packets):
            return at, DONE
        else:
            packet, source = packets[at], data
            if not ticked:
                if packet.time_ns == NO_TIME:
                    packet.time_ns = state.last_ns
                # After a silence every head is due. The flows stay, in case the time was wrong.
                state.flushing = tick(state, packet.time_ns, packet.interface, state.idle_ns)
                ticked = state.flushing != 0 or state.now > state.sweep_at
                if ticked:
                    continue
            _look_ahead(memory, packets, at)
            at, ticked = at + 1, False
            if not _admit(state, pieces, packet, data):
                continue
        slot, crowded = index.find(memory, packet)
        if slot and starts_anew(slots[slot], packet, state.idle_ns):
            crowded = crowded and (slots[slot].crowded != 0)
            _retire(memory, slot, True, out)
            slot = 0
        new = slot == 0
        _add(memory, _open(memory, packet, crowded) if new else slot, new, packet, source, out)
    return at, OUTPUT_FULL
