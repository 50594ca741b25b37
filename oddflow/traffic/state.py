"""The memory of a flow table. Slots and cells are linked by index, and index 0 means none."""

from typing import NamedTuple

import numpy as np

from oddflow.traffic.clock import CLOCK_FIELDS
from oddflow.traffic.decode import DECODED, KEY_FIELDS
from oddflow.traffic.jit import Bytes, Records
from oddflow.traffic.reasons import REASONS

# Every flow is in one queue, least recently active first. The first slots are the queues' anchors.
# A flow is confirmed once it is more than an attempt. An established connection that has been
# silent for the idle time is dormant.
OVER, ATTEMPT, CONFIRMED, IN_WINDOW, DORMANT = range(5)
QUEUES = 5

SLOT = np.dtype(
    [
        *KEY_FIELDS,
        ("segment", "i8", 2),  # of each side's packets
        ("last_ns", "i8"),
        ("active", "i8"),  # the clock's reading at the last packet
        ("flow_id", "i8"),
        ("due", "i8"),  # its timer's
        ("start_ns", "i8"),
        ("end_ns", "i8"),
        ("spoke_ns", "i8"),  # when the client last sent more than a keep-alive
        ("sent", "i8", 2),  # packets, by each side
        ("sent_bytes", "i8", 2),
        ("pauses", "f8"),  # the seconds before the client's bursts, in all
        ("changes", "f8"),  # and from each pause to the next, in all
        ("pause", "f8"),  # the latest
        ("bursts", "u4"),
        ("part", "u4"),  # records so far
        ("hash", "u4"),
        ("older", "u4"),
        ("newer", "u4"),  # or the next free slot
        ("sooner", "u4"),  # in its list of timers
        ("later", "u4"),
        ("first_cell", "u4"),  # 0 while neither the head nor a window waits
        ("last_cell", "u4"),
        ("sequence", "u4"),
        ("next_byte", "u4", 2),  # the TCP sequence number after each side's latest data
        ("vlans", "u4"),
        ("tunnel_id", "u4"),
        ("window", "u2"),  # the latest to begin
        ("gap", "u2"),  # packets to pass over before the next
        ("payloads", "u1", 2),  # that the namer has seen of each side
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
        ("midstream", "u1"),
        ("lookup", "u1"),  # of one DNS name
        ("always_shown", "u1"),  # to the namer
        ("spare", "u1", 11),  # up to four whole cache lines
    ],
    align=True,
)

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
    *("snap", "with_windows", "with_records", "max_flows", "max_cells"),  # settings
    *("packets", "used", "opened", "emitted", "early", "evicted", "windows", "lost_windows"),
    *("connections", "one_way"),  # seen from their handshake to their first data; and by one side
    *("open", "slots_made", "free_slot", "crowded", "cells_used", "cells_made", "free_cell"),
    *("out_flows", "out_bytes", "out_records", "out_events", "id_base", "sweep_at", "ending"),
    "stamp",  # the time of what is emitted now: a timer's, or else the clock's
    "admitted",  # the next packet is counted, but not yet in its flow
    *("pieces_made", "pieces_waiting", "releasing", "released_by"),
)
STATE = np.dtype(
    [
        *[(name, "i8") for name in _NUMBERS],
        *CLOCK_FIELDS,
        ("seed", "i8", 6),
        ("queued", "i8", QUEUES),
        ("timeout_ns", "i8", QUEUES),
        ("skipped", "i8", len(REASONS) + 1),
    ],
    align=True,
)


class Memory(NamedTuple):
    state: Records  # one STATE
    slots: Records
    buckets: Records  # open addressing: a slot's hash in the high half, and its index in the low
    cells: Records


class Pieces(NamedTuple):
    ring: Records
    buckets: Records
    data: Bytes  # `snap` bytes for each place in the ring


class Output(NamedTuple):
    """The columns of a batch of heads, the records and the events, while they are being filled."""

    flows: Records
    packets: Records
    data: Bytes
    records: Records
    events: Records
