"""The flow table's kernel: decoded packets in; heads, records and events out.

Every choice is made packet by packet, from the limits and never from the present size of an
array. So neither the cut of the batches nor the hash seed can change a result.
"""

from oddflow.traffic import (
    conversation,
    emit,
    exchanges,
    fragments,
    index,
    pool,
    timers,
    totals,
    windows,
)
from oddflow.traffic.clock import NO_TIME, tick
from oddflow.traffic.conversation import BOTH_SIDES, is_established, is_over, protocol
from oddflow.traffic.heads import HEAD_PACKETS
from oddflow.traffic.jit import Bytes, Record, Records, fold, inline, kernel, prefetch
from oddflow.traffic.protocols import UDP
from oddflow.traffic.state import (
    ATTEMPT,
    CELL_BYTES,
    CONFIRMED,
    DORMANT,
    IN_WINDOW,
    OVER,
    QUEUES,
    Memory,
    Output,
    Pieces,
)

DONE, HEADS_FULL, RECORDS_FULL, EVENTS_FULL, SLOTS_FULL, CELLS_FULL = range(6)
# What is due for a flow. To end it, the task is END plus the state of its last record.
END_HEAD, REPORT, LET_SLEEP, DROP_WINDOW, END = range(5)

SERIAL_BITS, ID_BITS = 32, 53
LOOKAHEAD = 8  # packets between a prefetch and its use
REQUEUE_SHIFT = 30  # queues are in order to within a second, which spares most packets a move
NEVER = (1 << 63) - 1
# Attempts give way first, so a flood cannot push out real flows. They keep this share of the
# room, or no new flow could be confirmed in a table that is full of old ones.
ATTEMPTS_SHARE = 8
# Windows give way before any head, down to one for so many cells: a few percent of the pool. With
# none, a flood, or just a busy link, would hide every tunnel.
CELLS_FOR_A_WINDOW = 1024


@inline
def _new_id(state: Record, packet: Record) -> int:
    """A serial number makes the ID unique in its stream, and hashes among other streams."""
    digest = fold(fold(max(packet.time_ns, 0), packet.a0 ^ packet.b1), packet.b0 ^ packet.a1)
    digest = fold(digest, exchanges.unmarked(packet) if protocol(packet) == UDP else packet.rest)
    if not state.opened and not state.id_base:
        state.id_base = digest & index.LOW_HALF
    serial = (state.id_base + state.opened) & ((1 << SERIAL_BITS) - 1)
    return int((digest << SERIAL_BITS | serial) & ((1 << ID_BITS) - 1))


@inline
def _open(memory: Memory, packet: Record, crowded: bool, out: Output) -> int:
    state, slots = memory.state[0], memory.slots
    slot = state.free_slot
    if slot:
        state.free_slot = slots[slot].newer
    else:
        slot = state.slots_made
        state.slots_made += 1
    prefetch(slots, state.free_slot or state.slots_made)
    flow = slots[slot]
    flow.a0, flow.a1, flow.b0, flow.b1 = packet.a0, packet.a1, packet.b0, packet.b1
    flow.rest, flow.flow_id = packet.rest, _new_id(state, packet)
    flow.vlans, flow.tunnel_id, flow.crowded = packet.vlans, packet.tunnel_id, crowded
    flow.first_cell = flow.packets = flow.next_byte[0] = flow.next_byte[1] = 0
    flow.hash = index.crowded_hash(state, packet) if crowded else packet.hash
    index.insert(memory.buckets, flow.hash << 32 | slot)
    conversation.begin(flow, packet)
    totals.begin(flow, packet)
    emit.begin(memory, slot, out)
    windows.begin(flow, packet.time_ns, state.with_windows != 0)
    timers.join(state, slots, slot, timers.HEAD, state.now)
    state.crowded += crowded
    state.opened += 1
    state.open += 1
    return int(slot)


@inline
def _add(memory: Memory, slot: int, new: bool, packet: Record, data: Bytes, out: Output) -> None:
    state, slots = memory.state[0], memory.slots
    flow = slots[slot]
    kept, was_closed = new or windows.keeps(flow, packet), flow.closed
    if kept:
        pool.store(state, memory.cells, flow, packet, data)
    totals.count(flow, packet)
    shown = emit.wants_payload(flow, packet)
    conversation.follow(flow, packet)
    if shown:
        if flow.handshake and flow.confirmed and not flow.payloads[0] | flow.payloads[1]:
            state.connections += 1
            state.one_way += flow.sides & BOTH_SIDES != BOTH_SIDES
        emit.payload(memory, slot, packet, out)
    if kept and (flow.packets == HEAD_PACKETS or (flow.closed and not flow.window)):
        emit.head(memory, slot, out)
    # Data that goes on after a reset, which may have been forged, gets new windows.
    if flow.closed != was_closed and flow.first_cell:
        pool.discard(state, memory.cells, flow)
    queue = index.queue_for(flow)
    if new or flow.queue != queue or (flow.active ^ state.now) >> REQUEUE_SHIFT:
        if not new:
            index.dequeue(state, slots, slot)
        index.enqueue(state, slots, slot, queue)
        state.sweep_at = min(state.sweep_at, state.now + state.timeout_ns[queue] + 1)
    if flow.due == timers.UNLISTED and state.with_records:
        timer = timers.NEXT_RECORD if flow.part else timers.FIRST_RECORD
        timers.join(state, slots, slot, timer, state.now)
    flow.active = state.now
    state.used += 1


@inline
def _do(memory: Memory, slot: int, task: int, out: Output) -> None:
    state, slots = memory.state[0], memory.slots
    flow = slots[slot]
    if flow.first_cell and not flow.window:
        emit.head(memory, slot, out)
    if task >= LET_SLEEP:
        index.dequeue(state, slots, slot)
        index.prefetch_oldest(memory, flow.queue)
        if flow.first_cell:
            pool.discard(state, memory.cells, flow)
        if task < END:
            index.enqueue(state, slots, slot, DORMANT if task == LET_SLEEP else CONFIRMED)
            return
    if flow.due != timers.UNLISTED:
        prefetch(memory.cells, slots[flow.later].first_cell)
        prefetch(slots, slots[flow.later].later)
    timers.leave(slots, slot)
    # A flow that is over is about to have its last record, and needs none before that.
    if state.with_records and (task >= END or not is_over(flow)):
        if task == END_HEAD:
            timers.join(state, slots, slot, timers.FIRST_RECORD, state.stamp)
        else:
            emit.record(memory, slot, max(task - END, totals.OPEN), out)
    if task >= END:
        emit.end(memory, slot, out)
        index.remove(memory.buckets, flow.hash << 32 | slot)
        flow.newer, state.free_slot = state.free_slot, slot
        state.crowded -= flow.crowded
        state.open -= 1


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
def _earliest(state: Record, slots: Records) -> tuple[int, int, int]:
    """The next timer or time-out: the clock's reading for it, its flow, and the task."""
    when, chosen, task = NEVER, 0, 0
    for timer in range(timers.LISTS):
        slot = slots[timer].later
        if slot != timer and slots[slot].due - state.stalled < when:
            when, chosen = slots[slot].due - state.stalled, slot
            task = END_HEAD if timer == timers.HEAD else REPORT
    for queue in range(QUEUES):
        slot = slots[queue].newer
        if slot != queue and slots[slot].active + state.timeout_ns[queue] + 1 < when:
            when, chosen = slots[slot].active + state.timeout_ns[queue] + 1, slot
            sleeps = queue != DORMANT and is_established(slots[slot])
            task = LET_SLEEP if sleeps else END + totals.TIMEOUT
    return when, chosen, task


@inline
def _to_evict(state: Record, slots: Records) -> int:
    if state.queued[OVER]:
        return int(slots[OVER].newer)
    flooded = state.queued[ATTEMPT] * ATTEMPTS_SHARE > state.open
    if state.queued[DORMANT] and not flooded:  # most likely dead, so this is no sign of overload
        return int(slots[DORMANT].newer)
    state.evicted += 1
    return _oldest(slots, 1 << ATTEMPT if flooded else 1 << CONFIRMED | 1 << IN_WINDOW)


@inline
def _next_due(memory: Memory) -> tuple[int, int]:
    """A slot or 0, and the task that is due for it."""
    state, slots = memory.state[0], memory.slots
    if state.now >= state.sweep_at:
        state.sweep_at, slot, task = _earliest(state, slots)
        if state.now >= state.sweep_at:
            state.stamp = max(state.stamp, state.sweep_at)
            return slot, task
    state.stamp = state.now
    first = slots[timers.HEAD].later  # the oldest flow whose head may still wait, or 0
    if state.ending:
        if first:
            return first, END_HEAD
        if state.open:
            return _oldest(slots, (1 << QUEUES) - 1), END + totals.END_OF_INPUT
        state.ending = 0
    if state.open > state.max_flows:
        return _to_evict(state, slots), END + totals.EVICTED
    if state.cells_used > state.max_cells:
        if state.queued[IN_WINDOW] * CELLS_FOR_A_WINDOW > state.max_cells or not first:
            state.lost_windows += 1
            return slots[IN_WINDOW].newer, DROP_WINDOW
        state.early += slots[first].first_cell != 0 and not slots[first].window
        return first, END_HEAD
    return 0, 0


@inline
def _due_before(state: Record, flow: Record, packet: Record) -> int:
    """The task that must be done for a flow before it meets this packet of its tuple, or -1."""
    if conversation.starts_anew(flow, packet, state.timeout_ns[CONFIRMED]):
        silent = packet.time_ns - flow.last_ns > state.timeout_ns[CONFIRMED]
        return END + (totals.TIMEOUT if silent else totals.CLOSED)
    # The head's timer goes by the clock, which stands still while packet time makes up a step back.
    waits = flow.first_cell and not flow.window
    return END_HEAD if waits and packet.time_ns - flow.start_ns >= timers.HEAD_NS else -1


@inline
def _lacking(memory: Memory, out: Output) -> int:
    """What there is no room for, of all that one task or packet may need, or DONE."""
    state = memory.state[0]
    if state.out_flows == len(out.flows):
        return HEADS_FULL
    if state.out_bytes + HEAD_PACKETS * state.snap > len(out.data):
        return HEADS_FULL
    if state.out_records == len(out.records):
        return RECORDS_FULL
    if state.out_events + 3 > len(out.events):
        return EVENTS_FULL
    if not state.free_slot and state.slots_made == len(memory.slots):
        return SLOTS_FULL
    if state.cells_used + state.snap // CELL_BYTES + 2 > len(memory.cells):
        return CELLS_FULL
    return DONE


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
def prepare(states: Records, data: Bytes, packets: Records) -> None:
    """Completes each packet's key, and hashes it."""
    for at in range(len(packets)):
        packet = packets[at]
        if not packet.skip and protocol(packet) == UDP and not packet.later:
            exchanges.mark(packet, data)
        packet.hash = index.key_hash(states[0], packet)


@kernel
def track(
    memory: Memory, pieces: Pieces, held: Bytes, out: Output, data: Bytes, packets: Records, at: int
) -> tuple[int, int]:
    """Takes `packets[at:]`. Returns the index that it reached, and why it stopped.

    `held` is `pieces.data` with the type of `data`. Each turn does one task or adds one packet.
    """
    state, slots = memory.state[0], memory.slots
    while True:
        stop = _lacking(memory, out)
        if stop:
            return at, stop
        slot, task = _next_due(memory)
        if not slot:
            released = (
                state.releasing != 0 and not state.admitted and fragments.can_release(state, pieces)
            )
            if released:
                packet, source = fragments.next_released(state, pieces), held
            elif at == len(packets):
                return at, DONE
            else:
                packet, source = packets[at], data
                if not state.admitted:
                    if packet.time_ns == NO_TIME:
                        packet.time_ns = state.last_ns
                    tick(state, max(packet.time_ns, 0))
                    if state.now >= state.sweep_at:
                        continue
                    state.stamp, state.last_ns = state.now, packet.time_ns
                    _look_ahead(memory, packets, at)
                    state.admitted = _admit(state, pieces, packet, data)
                    if not state.admitted:
                        at += 1
                        continue
            slot, crowded = index.find(memory, packet)
            task = _due_before(state, slots[slot], packet) if slot else -1
            if task < 0:
                new = slot == 0
                slot = _open(memory, packet, crowded, out) if new else slot
                _add(memory, slot, new, packet, source, out)
                if released:
                    fragments.release(state, pieces)
                else:
                    at, state.admitted = at + 1, False
                continue
        _do(memory, slot, task, out)
