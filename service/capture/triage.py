"""What a tap makes of a head before sending it: its worth, its direction and its size."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from oddflow.traffic.heads import HEAD_PACKETS, Heads
from oddflow.traffic.jit import Bytes, Record, Records, copy, inline, kernel, u8
from oddflow.traffic.protocols import ACK, RST, SYN, TCP

# TWO_WAY and ONE_WAY are TCP connections that were seen from their handshake to their first data.
# Data proves that the handshake was completed, which no scan or flood does for a silent peer.
ATTEMPT, ESTABLISHED, TWO_WAY, ONE_WAY = range(4)
_FLAGS_AT = 13


@inline
def _nature(flow: Record, packets: Records, data: Bytes, at: int) -> int:
    if flow.window or flow.proto != TCP:
        return ESTABLISHED if flow.answered else ATTEMPT
    sides, opened, acknowledged, has_data = 0, False, False, False
    for number in range(flow.packets):
        packet = packets[number]
        flags = u8(data[at : at + packet.stored], packet.transport_at + _FLAGS_AT)
        at += packet.stored
        sides |= 1 << packet.from_server
        opened |= number == 0 and flags & SYN != 0
        if flags & (SYN | RST | ACK) == ACK:
            acknowledged |= not packet.from_server
            has_data |= packet.payload > 0
    if opened and has_data:
        return TWO_WAY if sides == 3 else ONE_WAY
    # A flood of SYNs to an open port is answered too, but its senders never acknowledge that.
    return ESTABLISHED if flow.answered and acknowledged else ATTEMPT


@kernel
def _natures(flows: Records, packets: Records, data: Bytes, out: Bytes) -> None:
    at = 0
    for row in range(len(flows)):
        out[row] = _nature(flows[row], packets[row], data, at)
        for number in range(flows[row].packets):
            at += packets[row, number].stored


def natures(heads: Heads) -> NDArray[np.uint8]:
    out = np.empty(len(heads), np.uint8)
    _natures(heads.flows, heads.packets, heads.data, out)
    return out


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
