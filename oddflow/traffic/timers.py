"""When each flow's head or next record is due.

A flow is in one list at most. All in a list wait equally long, so joining at its end keeps it in
order. The first slots are the lists' anchors.
"""

from oddflow.traffic.jit import Record, Records, inline
from oddflow.traffic.options import HEAD_SECONDS

HEAD, FIRST_RECORD, NEXT_RECORD = range(3)
LISTS = 3
HEAD_NS = round(HEAD_SECONDS * 10**9)
# The wait for the first record starts when that for the head ends, so it comes after 5 s in all.
DELAYS_NS = (HEAD_NS, 5 * 10**9 - HEAD_NS, 60 * 10**9)
UNLISTED = -1


@inline
def join(state: Record, slots: Records, slot: int, timer: int, from_ns: int) -> None:
    flow, last = slots[slot], slots[timer].sooner
    flow.due = from_ns + state.stalled + DELAYS_NS[timer]
    flow.sooner, flow.later = last, timer
    slots[last].later = slots[timer].sooner = slot
    state.sweep_at = min(state.sweep_at, from_ns + DELAYS_NS[timer])


@inline
def leave(slots: Records, slot: int) -> None:
    flow = slots[slot]
    if flow.due != UNLISTED:
        slots[flow.sooner].later, slots[flow.later].sooner = flow.later, flow.sooner
        flow.due = UNLISTED
