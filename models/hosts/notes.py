"""Facts about the baseline: how kernels write and find them, and how files hold them."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from oddflow.errors import ModelError
from oddflow.models.folder import Arrays
from oddflow.models.hosts.index import enter, find, host_key, word
from oddflow.models.hosts.measures import MEASURES, RECEIVED
from oddflow.models.hosts.state import NOTE
from oddflow.traffic.jit import Record, Records, fold, inline, kernel

FORMAT = 1

# A note whose kind is a measure holds a host's peaks. The learner also writes these:
USED = MEASURES  # somebody used this service of this address
POLL = MEASURES + 1  # `source` used it regularly
# And these are drawn from the others, when a watch takes up its habits:
POLLED = MEASURES + 2  # somebody used it regularly
POLLER = MEASURES + 3  # this host, or any, polls many addresses on the service
NEARBY = MEASURES + 4  # several addresses of this network were polled, one at about this period
PERIOD_STEPS = 8  # of NEARBY, in a factor of e


@inline
def note_key(kind: int, host: int, service: int, detail: int) -> int:
    return fold(fold(host, kind << 32 | service), detail)


@kernel
def look_up(state: Record, kind: int, host: int, service: int) -> int:
    return find(state, state.notes_table, note_key(kind, host, service, word(0)))


@inline
def anyone(state: Record) -> int:
    return fold(fold(state.seed, 0), 0)


@inline
def period_step(seconds: float) -> int:
    return int(np.log(seconds) * PERIOD_STEPS + 0.5)


@kernel
def write(state: Record, kind: int, key: int, service: int, flow: Record, rank: int) -> int:
    """The row of a note on the flow's source or, from RECEIVED on, its destination."""
    row, new = enter(state, state.notes_table, key, flow.start_ns, rank)
    note = state.notes[row]
    if new:
        state.notes[row] = state.notes[0]
        note.kind, note.ip_version, note.service = kind, flow.ip_version, service
        for half in range(2):
            note.address[half] = flow.dest_ip[half] if kind >= RECEIVED else flow.src_ip[half]
            note.source[half] = flow.src_ip[half] if kind >= USED else 0
    note.rank = max(note.rank, rank)
    return row


@kernel
def load(states: Records, notes: Records) -> None:
    """Of notes with one key, the last stays."""
    state = states[0]
    for note in notes:
        detail = period_step(note.period) if note.kind == NEARBY else 0
        if note.kind == POLL:
            detail = host_key(state, note.ip_version, note.source[0], note.source[1])
        host = host_key(state, note.ip_version, note.address[0], note.address[1])
        key = note_key(word(note.kind), host, word(note.service), detail)
        row, _ = enter(state, state.notes_table, key, word(0), word(note.rank))
        state.notes[row] = note


def pack(notes: NDArray[Any], **more: NDArray[Any]) -> Arrays:
    table = notes.copy().view(np.uint8).reshape(len(notes), NOTE.itemsize)
    return {"format": np.array([FORMAT], np.int64), "notes": table, **more}


def unpack(arrays: Arrays, *needed: str) -> NDArray[Any]:
    """A copy of the notes."""
    version = arrays.get("format", np.zeros(0)).ravel().tolist()
    if len(version) == 1 and version[0] > FORMAT:
        raise ModelError("the hosts' habits were saved by a newer oddflow: upgrade, or train again")
    table = arrays.get("notes", np.zeros(0))
    whole = table.dtype == np.uint8 and table.shape[1:] == (NOTE.itemsize,)
    if version != [FORMAT] or not whole or any(name not in arrays for name in needed):
        raise ModelError("the hosts' habits are damaged: train again")
    return table.copy().view(NOTE).ravel()
