"""The heads that wait and have not yet come out as provisional, oldest first."""

from oddflow.traffic.jit import Record, Records, inline

ANCHOR = 0
UNLISTED = -1


@inline
def join(state: Record, young: Records, slot: int) -> None:
    entry, last = young[slot], young[ANCHOR].older
    entry.due = state.now + state.stalled + state.provisional_ns
    entry.older, entry.newer = last, ANCHOR
    young[last].newer = young[ANCHOR].older = slot
    state.sweep_at = min(state.sweep_at, state.now + state.provisional_ns - 1)


@inline
def leave(young: Records, slot: int) -> bool:
    """Returns whether the head was still listed."""
    entry = young[slot]
    if entry.due == UNLISTED:
        return False
    young[entry.older].newer, young[entry.newer].older = entry.newer, entry.older
    entry.due = UNLISTED
    return True


@inline
def first(state: Record, young: Records) -> tuple[int, int]:
    """The oldest one's slot or 0, and the clock's reading at which it is due."""
    slot = young[ANCHOR].newer
    return int(slot), young[slot].due - state.stalled
