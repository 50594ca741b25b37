"""Finding a packet's flow, and the order in which flows give way."""

from oddflow.traffic.conversation import is_over
from oddflow.traffic.jit import Record, Records, inline, kernel, mix, prefetch
from oddflow.traffic.state import ATTEMPT, CONFIRMED, IN_WINDOW, OVER, Memory

LOW_HALF = 0xFFFFFFFF
# Flows that share a tuple share a hash, so that a reply with other tags finds its request. Past
# this many, the tags are hashed too: one tuple on a million VNIs must not make a long search.
MAX_NAMESAKES = 8


@inline
def key_hash(state: Record, packet: Record) -> int:
    seed = state.seed
    ends = mix(packet.a0 ^ seed[0], packet.a1 ^ seed[1])
    ends ^= mix(packet.b0 ^ seed[2], packet.b1 ^ seed[3])
    return mix(ends ^ seed[4], packet.rest ^ seed[5]) & LOW_HALF


@inline
def crowded_hash(state: Record, packet: Record) -> int:
    return mix(packet.hash ^ state.seed[0], packet.segment ^ state.seed[1]) & LOW_HALF


@inline
def _fit(flow: Record, packet: Record) -> int:
    """How well a packet's VLANs and tunnels fit a flow of the same tuple, from 0 to 3."""
    if flow.sides >> packet.side & 1:
        return 3 if flow.segment[packet.side] == packet.segment else 0
    if flow.segment[1 - packet.side] == packet.segment:
        return 2
    return 0 if flow.crowded else 1  # each direction may have tags, or a tunnel, of its own


@inline
def _opened_before(flow: Record, other: Record) -> bool:
    """The low half of an ID is a serial number, which wraps."""
    return bool((flow.flow_id - other.flow_id) >> 31 & 1)


@inline
def find(memory: Memory, packet: Record) -> tuple[int, bool]:
    """The packet's slot or 0, and whether a new flow for it would be crowded."""
    state, slots, buckets = memory.state[0], memory.slots, memory.buckets
    mask, wanted = len(buckets) - 1, packet.hash
    best, best_fit, namesakes = 0, 0, 0
    for _ in range(2):
        at = wanted & mask
        while buckets[at]:
            slot = buckets[at] & LOW_HALF
            flow = slots[slot]
            if buckets[at] >> 32 & LOW_HALF == wanted and not (
                flow.a0 ^ packet.a0
                | flow.a1 ^ packet.a1
                | flow.b0 ^ packet.b0
                | flow.b1 ^ packet.b1
                | flow.rest ^ packet.rest
            ):
                fit = _fit(flow, packet)
                if fit == 3:
                    return slot, flow.crowded != 0
                namesakes += not flow.crowded
                # The order of the buckets depends on the seed, so it must not break a tie.
                if fit > best_fit or (fit == best_fit > 0 and _opened_before(flow, slots[best])):
                    best, best_fit = slot, fit
            at = (at + 1) & mask
        if not state.crowded:
            break
        wanted = crowded_hash(state, packet)
    return best, namesakes >= MAX_NAMESAKES


@inline
def insert(buckets: Records, entry: int) -> None:
    mask = len(buckets) - 1
    at = entry >> 32 & mask
    while buckets[at]:
        at = (at + 1) & mask
    buckets[at] = entry


@inline
def remove(buckets: Records, entry: int) -> None:
    """Moves later entries back over the gap, so that no tombstones pile up."""
    mask = len(buckets) - 1
    gap = entry >> 32 & mask
    while buckets[gap] != entry:
        gap = (gap + 1) & mask
    at = (gap + 1) & mask
    while buckets[at]:
        if (at - (buckets[at] >> 32)) & mask >= (at - gap) & mask:
            buckets[gap], gap = buckets[at], at
        at = (at + 1) & mask
    buckets[gap] = 0


@kernel
def rehash(old: Records, new: Records) -> None:
    for at in range(len(old)):
        if old[at]:
            insert(new, old[at])


@inline
def queue_for(flow: Record) -> int:
    if flow.window and flow.first_cell:
        return IN_WINDOW
    if is_over(flow):
        return OVER
    return CONFIRMED if flow.confirmed else ATTEMPT


@inline
def enqueue(state: Record, slots: Records, slot: int, queue: int) -> None:
    flow = slots[slot]
    flow.queue = queue
    anchor = slots[flow.queue]
    flow.older, flow.newer = anchor.older, flow.queue
    slots[anchor.older].newer = slot
    anchor.older = slot
    state.queued[flow.queue] += 1


@inline
def dequeue(state: Record, slots: Records, slot: int) -> None:
    flow = slots[slot]
    slots[flow.older].newer = flow.newer
    slots[flow.newer].older = flow.older
    state.queued[flow.queue] -= 1


@inline
def prefetch_oldest(memory: Memory, queue: int) -> None:
    """The flow that gives way next has long left the CPU's cache."""
    oldest = memory.slots[memory.slots[queue].newer]
    prefetch(memory.buckets, oldest.hash & (len(memory.buckets) - 1))
    prefetch(memory.slots, oldest.newer)
