"""The memory of a flow table. Slots and cells are linked by index, and index 0 means none."""

from typing import NamedTuple

import numpy as np

from oddflow.traffic.clock import CLOCK_FIELDS
from oddflow.traffic.decode import DECODED, KEY_FIELDS
from oddflow.traffic.jit import Bytes, Records
from oddflow.traffic.reasons import REASONS

# Every flow is in one queue, least recently active first. The first slots are the queues' anchors.
# A flow is confirmed once it is more than an attempt, and waits until its head is emitted.
CLOSED, ATTEMPT, ATTEMPT_WAITING, CONFIRMED, CONFIRMED_WAITING, IN_WINDOW = range(6)
QUEUES = 6

SLOT = np.dtype(
    [
        *KEY_FIELDS,
        ("segment", "i8", 2),  # of each side's packets
        ("last_ns", "i8"),
        ("active", "i8"),  # the clock's reading at the last packet
        ("flow_id", "i8"),
        ("hash", "u4"),
        ("older", "u4"),
        ("newer", "u4"),  # or the next free slot
        ("first_cell", "u4"),  # 0 while neither the head nor a window waits
        ("last_cell", "u4"),
        ("sequence", "u4"),
        ("vlans", "u4"),
        ("tunnel_id", "u4"),
        ("window", "u2"),  # the latest to begin
        ("gap", "u2"),  # packets to pass over before the next
        ("phase", "u1"),  # where in a minute the flow began
        ("queue", "u1"),
        ("packets", "u1"),  # in the head or window
        ("client", "u1"),  # a side
        ("sides", "u1"),  # a bit for each side that has sent a packet; then one that is no reset
        ("fins", "u1"),  # a bit for each side that has sent a FIN; then that owes the last ACK
        ("handshake", "u1"),  # a SYN or SYN-ACK has shown who the client is
        ("answered", "u1"),  # by a SYN-ACK
        ("reset", "u1"),
        ("confirmed", "u1"),
        ("closed", "u1"),
        ("crowded", "u1"),  # indexed by its segment too
    ],
    align=True,
)  # two cache lines

# A slot's place among the heads that may yet be provisional. Only a tap needs this memory.
YOUNG = np.dtype([("due", "i8"), ("older", "u4"), ("newer", "u4")], align=True)

# A waiting packet is a chain of cells, of which the first has its description.
CELL_BYTES = 104
CELL = np.dtype(
    [
        ("time_ns", "i8"),
        ("length", "u4"),
        ("next", "u4"),
        ("stored", "u2"),
        ("transport_at", "u2"),
        ("payload_at", "u2"),
        ("side", "u2"),
        ("data", "u1", CELL_BYTES),
    ],
    align=True,
)

# A remembered first fragment, or a later one that waits for it. Links count pieces ever added.
PIECE = np.dtype(
    [("packet", DECODED), ("in_bucket", "i8"), ("sibling", "i8"), ("waiting", "i8")], align=True
)

_NUMBERS = (
    *("snap", "idle_ns", "provisional_ns", "with_windows", "max_flows", "max_cells"),  # settings
    *("packets", "used", "opened", "emitted", "early", "evicted"),  # the books
    *("provisional", "windows", "lost_windows"),
    *("open", "slots_made", "free_slot", "crowded", "cells_used", "cells_made", "free_cell"),
    *("out_flows", "out_bytes", "id_base", "sweep_at", "flushing"),
    *("pieces_made", "pieces_waiting", "releasing", "released_by"),
)
STATE = np.dtype(
    [
        *[(name, "i8") for name in _NUMBERS],
        *CLOCK_FIELDS,
        ("seed", "i8", 6),
        ("queued", "i8", QUEUES),
        ("skipped", "i8", len(REASONS) + 1),
    ],
    align=True,
)


class Memory(NamedTuple):
    state: Records  # one STATE
    slots: Records
    buckets: Records  # open addressing: a slot's hash in the high half, and its index in the low
    cells: Records
    young: Records


class Pieces(NamedTuple):
    ring: Records
    buckets: Records
    data: Bytes  # `snap` bytes for each place in the ring


class Output(NamedTuple):
    """The columns of a batch of heads, while it is being filled."""

    flows: Records
    packets: Records
    data: Bytes
