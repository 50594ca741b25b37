"""Old."""

import numpy as np

from oddflow.traffic.heads import HEAD_PACKETS, Heads
from oddflow.traffic.jit import Bytes, Records, copy, kernel


@kernel
def _cut(packets: Records, data: Bytes, snap_bytes: int, out: Bytes) -> int:
    at = to = 0
    for row in range(len(packets)):
        for number in range(HEAD_PACKETS):
            packet = packets[row, number]
            kept = min(packet.stored, snap_bytes)
            if kept:
                copy(out, to, data, at, kept)
            at, to, packet.stored = at + packet.stored, to + kept, kept
    return to


def cut(heads: Heads, snap_bytes: int) -> Heads:
    """The heads that a flow table with this `snap_bytes` would have made."""
    packets = heads.packets.view(np.uint8).copy().view(heads.packets.dtype)
    data = np.empty_like(heads.data)
    return Heads(heads.flows, packets, data[: _cut(packets, heads.data, snap_bytes, data)])
