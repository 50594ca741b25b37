"""A batch of flow heads: the first packets of each flow, as columns."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from oddflow.compiling import cached
from oddflow.traffic.jit import copy

HEAD_PACKETS = 8

FLOW = np.dtype(
    [
        ("flow_id", "<u8"),  # below 2**53, so that JSON readers keep it exact
        ("start_ns", "<i8"),
        ("src_ip", "u1", 16),  # the side that opened the flow; IPv4 fills the first 4 bytes
        ("dest_ip", "u1", 16),
        ("src_port", "<u2"),  # ICMP: the type
        ("dest_port", "<u2"),  # ICMP: the code
        ("window", "<u2"),  # 0 for a flow's first packets, then one more for each later look
        ("ip_version", "u1"),
        ("proto", "u1"),
        ("packets", "u1"),  # in this head, 1 to HEAD_PACKETS
        ("vlan", "<u2", 2),  # the first packet's two outermost tags; 0 where it has none
        ("answered", "u1"),  # the server has sent a packet other than a reset (SCTP: an abort)
        ("midstream", "u1"),  # its opening was not seen, so its ends may be swapped
        ("tunnel_id", "<u4"),  # its innermost VNI, GRE key, TEID or session; 0 where it has none
        ("app_proto", "u1"),  # an index into names.protocols.APP_PROTOS; 0 where it is unknown
        ("own_name", "u1"),  # the name was read from this flow, and not from an earlier lookup
        ("name", "S253"),  # printable ASCII; empty where it has none
        ("ja4", "S36"),
    ],
    align=True,
)

PACKET = np.dtype(
    [
        ("time_ns", "<i8"),
        ("length", "<u4"),  # of the innermost IP packet on the wire
        ("payload", "<u4"),  # bytes after the transport header, on the wire
        ("stored", "<u2"),  # bytes kept in Heads.data, from the IP header on
        ("transport_at", "<u2"),  # offsets from the IP header; either may lie past `stored`
        ("payload_at", "<u2"),  # equals transport_at when there is no transport header
        ("from_server", "u1"),
    ],
    align=True,
)


def copied(records: NDArray[np.void]) -> NDArray[np.void]:
    """NumPy's `copy` goes field by field, which is many times slower."""
    return records.repeat(1, axis=0)


def joined(parts: Sequence[NDArray[np.void]]) -> NDArray[np.void]:
    """One or more arrays of records of one type, as one."""
    raw = np.concatenate([part.view(f"V{part.itemsize}") for part in parts])
    return raw.view(parts[0].dtype)


@dataclass(frozen=True)
class Heads:
    """`flows[i]` owns `packets[i]`, whose unused slots are zero.

    `data` holds the stored bytes of every packet back to back, in the order of `packets`.
    """

    flows: NDArray[np.void]  # FLOW, (n,)
    packets: NDArray[np.void]  # PACKET, (n, HEAD_PACKETS)
    data: NDArray[np.uint8]

    def __len__(self) -> int:
        return len(self.flows)

    @cached_property
    def offsets(self) -> NDArray[np.int64]:
        """Where each flow's bytes start in `data`, then where the last one's end."""
        offsets = np.zeros(len(self) + 1, np.int64)
        np.cumsum(self.packets["stored"].sum(axis=1, dtype=np.int64), out=offsets[1:])
        return offsets

    def take(self, rows: NDArray[np.integer[Any]]) -> Heads:
        """The flows at these indices, in this order."""
        data = _gather(self.data, self.offsets[rows], self.offsets[rows + 1])
        return Heads(self.flows.take(rows), self.packets.take(rows, axis=0), data)

    def where(self, chosen: NDArray[np.bool_]) -> Heads:
        return self if chosen.all() else self.take(np.flatnonzero(chosen))

    def slice(self, start: int, stop: int) -> Heads:
        """Consecutive flows, without a copy."""
        stop = min(stop, len(self))
        data = self.data[self.offsets[start] : self.offsets[stop]]
        return Heads(self.flows[start:stop], self.packets[start:stop], data)

    def cut(self, snap_bytes: int) -> Heads:
        """The heads that a flow table with this smaller `snap_bytes` would have made."""
        stored = self.packets["stored"].ravel().astype(np.int64)
        starts, packets = np.cumsum(stored) - stored, copied(self.packets)
        packets["stored"] = np.minimum(packets["stored"], snap_bytes)
        data = _gather(self.data, starts, starts + packets["stored"].ravel())
        return Heads(self.flows, packets, data)

    @staticmethod
    def empty() -> Heads:
        return Heads(np.zeros(0, FLOW), np.zeros((0, HEAD_PACKETS), PACKET), np.zeros(0, np.uint8))

    @staticmethod
    def concat(batches: Sequence[Heads]) -> Heads:
        if not batches:
            return Heads.empty()
        return Heads(
            joined([batch.flows for batch in batches]),
            joined([batch.packets for batch in batches]),
            np.concatenate([batch.data for batch in batches]),
        )


@cached()
def _gather(
    data: NDArray[np.uint8], starts: NDArray[np.int64], stops: NDArray[np.int64]
) -> NDArray[np.uint8]:
    out = np.empty((stops - starts).sum(), np.uint8)
    at = 0
    for row in range(len(starts)):
        size = stops[row] - starts[row]
        copy(out, at, data, starts[row], size)
        at += size
    return out
