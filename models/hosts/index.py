"""From hashed keys to rows, in tables that grow to a cap and then give up what matters least.

There is no clock. A row's age is its distance from the flow at hand, either way, so a wild time
can cost one row, and the rows of a file from another date are simply old.
"""

from collections.abc import Callable
from typing import cast

import numpy as np

from oddflow.models.hosts.measures import MINUTE
from oddflow.models.hosts.state import WAYS
from oddflow.traffic.jit import Record, fold, inline, kernel, prefetch

# Ranks. A full table gives up the lowest, so a flood takes one slot of a set and then only its own.
CROWD = 0  # came with a flood or a scan
ATTEMPT = 1  # one unanswered flow
ORDINARY = 2
PRECIOUS = 3
_SLOTS_A_LINE = 4  # of the cache
_MINUTES = 1 << 16  # slots tell the time modulo this

# Numba compiles a function again for each constant and each width of integer that it is called
# with, and mixes signed and unsigned ones into floats. This makes any of them a plain int64.
word = cast(Callable[[int], int], np.int64)


@inline
def host_key(state: Record, ip_version: int, first: int, second: int) -> int:
    return fold(fold(state.seed + ip_version, first), second)


@inline
def expect(state: Record, table: Record, key: int) -> None:
    """Starts to fetch a key's slots, so that the waits for several keys overlap."""
    first = table.start + (key & table.mask) * WAYS
    for at in range(first, first + WAYS, _SLOTS_A_LINE):
        prefetch(state.slots, at)


@inline
def find(state: Record, table: Record, key: int) -> int:
    """The key's row, or 0."""
    first = table.start + (key & table.mask) * WAYS
    for at in range(first, first + WAYS):
        slot = state.slots[at]
        if slot.key == key or not slot.row:
            return word(slot.row)
    return 0


@inline
def _double(state: Record, table: Record) -> None:
    sets = table.mask + 1
    for group in range(sets):
        first = stay = table.start + group * WAYS
        move = first + sets * WAYS
        for at in range(first, first + WAYS):
            slot = state.slots[at]
            if not slot.row:
                break
            if slot.key & sets:
                to, move = move, move + 1
            else:
                to, stay = stay, stay + 1
            state.slots[to] = slot
            if to != at:
                slot.row = 0
    table.mask += sets


@inline
def _spare(state: Record, table: Record, first: int, minute: int) -> int:
    """The slot of a full set to use again, or -1 if the table should grow instead."""
    spare, lowest = first, _MINUTES << 8
    for at in range(first, first + WAYS):
        slot = state.slots[at]
        age = abs((minute - slot.minute + _MINUTES // 2) % _MINUTES - _MINUTES // 2)
        if 0 < table.hours * 60 < age:
            return at
        if slot.rank * _MINUTES - age < lowest:
            spare, lowest = at, slot.rank * _MINUTES - age
    return spare if (table.mask + 1) * WAYS == table.cap else -1


@kernel
def enter(state: Record, table: Record, key: int, time_ns: int, rank: int) -> tuple[int, bool]:
    """The key's row, and whether it is new. A new row may hold another key's leavings."""
    minute = time_ns // MINUTE % _MINUTES
    while True:
        at = first = table.start + (key & table.mask) * WAYS
        while at < first + WAYS and state.slots[at].row and state.slots[at].key != key:
            at += 1
        if at == first + WAYS:
            at = _spare(state, table, first, minute)
        if at >= 0:
            break
        _double(state, table)
    slot = state.slots[at]
    new = slot.key != key or not slot.row
    if not slot.row:
        table.rows += 1
        slot.row = table.rows
    if not new:
        rank = max(word(slot.rank), ORDINARY if rank == ATTEMPT else rank)
    slot.key, slot.minute, slot.rank = key, minute, rank
    return word(slot.row), new
