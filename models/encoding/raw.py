"""The papers' view of a flow: each packet's first bytes (DisenMamba, appendix A).

The link header is gone already. Addresses are zeroed, and a UDP header is padded to TCP's length.
"""

from __future__ import annotations

import numpy as np

from oddflow.models.encoding.headers import IPV4_HEADER, IPV6_HEADER, TCP_HEADER
from oddflow.traffic.heads import HEAD_PACKETS, Heads
from oddflow.traffic.jit import Bytes, Records, kernel
from oddflow.traffic.protocols import UDP

SNAP_BYTES = 1600


def encode(heads: Heads) -> Bytes:
    """Bytes, [flow, packet * SNAP_BYTES], padded with zeros."""
    out = np.zeros((len(heads), HEAD_PACKETS, SNAP_BYTES), np.uint8)
    _encode(heads.flows, heads.packets, heads.data, out)
    return out.reshape(len(heads), HEAD_PACKETS * SNAP_BYTES)


@kernel
def _encode(flows: Records, packets: Records, data: Bytes, out: Bytes) -> None:
    start = 0
    for row in range(len(flows)):
        first, last = (12, IPV4_HEADER) if flows[row].ip_version == 4 else (8, IPV6_HEADER)
        for index in range(HEAD_PACKETS):
            packet = packets[row, index]
            header = packet.payload_at - packet.transport_at
            padding = TCP_HEADER - header if flows[row].proto == UDP and header else 0
            for at in range(packet.stored):
                to = at + padding * (at >= packet.payload_at)
                if 0 <= to < SNAP_BYTES and not first <= at < last:
                    out[row, index, to] = data[start + at]
            start += packet.stored
