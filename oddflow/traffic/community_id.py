"""Community ID, the hash of a flow's tuple that Zeek, Suricata and Wireshark also give."""

from binascii import b2a_base64
from hashlib import sha1
from typing import Any

import numpy as np
from numpy.typing import NDArray

from oddflow.traffic.protocols import ICMP, ICMP_COUNTERPART, ICMPV6, SCTP, TCP, UDP

# What it reads of a flow. FLOW has these fields too.
TUPLE = np.dtype(
    [
        ("src_ip", "u1", 16),
        ("dest_ip", "u1", 16),
        ("src_port", "u2"),
        ("dest_port", "u2"),
        ("ip_version", "u1"),
        ("proto", "u1"),
    ]
)
_PORTS_ARE_HASHED = np.isin(np.arange(256), (TCP, UDP, SCTP, ICMP, ICMPV6))
_ADDRESS_BYTES = {4: 4, 6: 16}


def rows_as_bytes(matrix: NDArray[np.uint8]) -> list[bytes]:
    rows: list[bytes] = np.ascontiguousarray(matrix).view(f"V{matrix.shape[1]}").ravel().tolist()
    return rows


def _hash_inputs(flows: NDArray[Any], size: int, with_ports: bool) -> list[bytes]:
    """Community ID's input for flows of one layout: seed, addresses, protocol, 0 and ports."""
    proto, source, dest = flows["proto"], flows["src_port"], flows["dest_port"]
    icmp = (proto == ICMP) | (proto == ICMPV6)
    counterpart = ICMP_COUNTERPART[(proto == ICMPV6).astype(np.intp), source & 0xFF]
    dest = np.where(icmp & (counterpart >= 0), counterpart, dest)
    ends = np.empty((2, len(flows), size + 2), np.uint8)
    for end, address, port in zip(ends, ("src_ip", "dest_ip"), (source, dest), strict=True):
        end[:, :size] = flows[address][:, :size]
        end[:, size], end[:, size + 1] = port >> 8, port & 0xFF
    first, second = ends.view(f"S{size + 2}")
    swap = (first > second) & ~(icmp & (counterpart < 0))[:, None]
    low, high = np.where(swap, ends[::-1], ends)
    zeros = np.zeros((len(flows), 2), np.uint8)
    parts = [zeros, low[:, :size], high[:, :size], proto[:, None], zeros[:, :1]]
    return rows_as_bytes(
        np.hstack([*parts, low[:, size:], high[:, size:]] if with_ports else parts)
    )


def community_ids(flows: NDArray[Any]) -> list[str]:
    """Version 1 of Corelight's flow hash, with seed 0."""
    ids = np.empty(len(flows), object)
    layouts = 2 * flows["ip_version"] + _PORTS_ARE_HASHED[flows["proto"]]
    for layout in set(layouts.tolist()):
        rows = np.flatnonzero(layouts == layout)
        inputs = _hash_inputs(flows.take(rows), _ADDRESS_BYTES[layout // 2], layout % 2)
        # With a zero byte after it a digest is 28 whole characters, so one call encodes them all.
        digests = b"\0".join([sha1(text, usedforsecurity=False).digest() for text in inputs])
        encoded = np.frombuffer(b2a_base64(digests + b"\0", newline=False), "S28").astype("S27")
        ids[rows] = np.strings.add(np.strings.add(b"1:", encoded), b"= ").tobytes().decode().split()
    texts: list[str] = ids.tolist()
    return texts
