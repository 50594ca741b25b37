"""Joins the start of a client's stream from pieces that come in any order.

The buffers are a ring. So a flow that never completes its opening holds nothing for long, and
one loses its buffer only after MAX_BUFFERS newer flows have needed one.
"""

import numpy as np

from oddflow.traffic.jit import Bytes, Records, copy, inline
from oddflow.traffic.names.quic import MAX_CONNECTION_ID
from oddflow.traffic.names.views import returns_view

MAX_BUFFERS = 4096
MAX_BYTES = 17 * 1024  # a full TLS record
MAX_PIECES = 96  # that wait beyond a gap; Chromium shuffles a QUIC hello in dozens

BUFFER = np.dtype(
    [
        ("serial", "i8"),
        ("filled", "i4"),  # bytes from the start, with no gap
        ("waiting", "i4"),
        ("id_size", "i4"),  # QUIC: of the connection ID that made the keys, or -1
        ("id", "u1", MAX_CONNECTION_ID),
        ("pieces", "i2", (MAX_PIECES, 2)),  # start and stop
    ],
    align=True,
)


@inline
def begin(buffers: Records, serial: int) -> None:
    buffer = buffers[serial % MAX_BUFFERS]
    buffer.serial, buffer.filled, buffer.waiting, buffer.id_size = serial, 0, 0, -1


@inline
def is_held(buffers: Records, serial: int) -> bool:
    return bool(serial and buffers[serial % MAX_BUFFERS].serial == serial)


@inline
def add(buffers: Records, streams: Bytes, serial: int, offset: int, piece: Bytes) -> None:
    place = serial % MAX_BUFFERS
    buffer = buffers[place]
    start, stop = max(offset, buffer.filled), min(offset + len(piece), MAX_BYTES)
    if start >= stop or (start > buffer.filled and buffer.waiting == MAX_PIECES):
        return
    copy(streams, place * MAX_BYTES + start, piece, start - offset, stop - start)
    pieces, index = buffer.pieces, 0
    if start > buffer.filled:
        pieces[buffer.waiting, 0], pieces[buffer.waiting, 1] = start, stop
        buffer.waiting += 1
        return
    buffer.filled = stop
    while index < buffer.waiting:
        if pieces[index, 0] > buffer.filled:
            index += 1
            continue
        buffer.filled = max(buffer.filled, pieces[index, 1])
        buffer.waiting -= 1
        last = buffer.waiting
        pieces[index, 0], pieces[index, 1], index = pieces[last, 0], pieces[last, 1], 0


@returns_view
def joined(buffers: Records, streams: Bytes, serial: int) -> Bytes:
    """The stream up to its first gap."""
    place = serial % MAX_BUFFERS
    size = buffers[place].filled if is_held(buffers, serial) else 0
    return streams[place * MAX_BYTES : place * MAX_BYTES + size]
