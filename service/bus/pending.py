"""Until the traffic layer has these."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from oddflow.traffic.heads import FLOW, HEAD_PACKETS, PACKET, Heads


def flows_to_bytes(flows: NDArray[np.void]) -> bytes:
    return flows.tobytes()


def flows_from_bytes(buffer: Any) -> NDArray[np.void]:
    return np.frombuffer(bytearray(buffer), FLOW)


def heads_to_bytes(heads: Heads) -> bytes:
    return b"".join(
        [
            len(heads).to_bytes(8),
            heads.flows.tobytes(),
            heads.packets.tobytes(),
            heads.data.tobytes(),
        ]
    )


def heads_from_bytes(buffer: Any) -> Heads:
    count = int.from_bytes(buffer[:8])
    first = 8 + count * FLOW.itemsize
    second = first + count * HEAD_PACKETS * PACKET.itemsize
    packets = np.frombuffer(bytearray(buffer[first:second]), PACKET).reshape(count, HEAD_PACKETS)
    heads = Heads(
        flows_from_bytes(buffer[8:first]),
        packets,
        np.frombuffer(bytearray(buffer[second:]), np.uint8),
    )
    if heads.offsets[-1] != len(heads.data):
        raise ValueError("packet lengths that do not match its bytes")
    return heads


FLOW_V1 = np.dtype(
    [
        ("flow_id", "<u8"),
        ("start_ns", "<i8"),
        ("src_ip", "u1", 16),
        ("dest_ip", "u1", 16),
        ("src_port", "<u2"),
        ("dest_port", "<u2"),
        ("window", "<u2"),
        ("ip_version", "u1"),
        ("proto", "u1"),
        ("packets", "u1"),
        ("stage", "u1"),
        ("vlan", "<u2", 2),
        ("answered", "u1"),
        ("tunnel_id", "<u4"),
    ],
    align=True,
)


def upgrade_flows(old: NDArray[np.void]) -> NDArray[np.void]:
    flows = np.zeros(len(old), FLOW)
    for name in set(FLOW.names or ()) & set(FLOW_V1.names or ()):
        flows[name] = old[name]
    return flows


def take_records(stream: Any) -> Any:
    import polars as pl

    from oddflow.records import SCHEMA

    return pl.DataFrame(schema=SCHEMA)


def time_of(stream: Any) -> int:
    return stream.last_ns or 0


def backlog_quota(bus: Any) -> Any:
    return None
