"""Flows as dictionaries with Suricata's field names, made a column at a time."""

import socket
from binascii import b2a_base64
from hashlib import sha1
from typing import Any

import numpy as np
from numpy.typing import NDArray

from oddflow.traffic.heads import PROVISIONAL
from oddflow.traffic.protocols import ICMP, ICMP_COUNTERPART, ICMPV6, SCTP, TCP, UDP, WITH_PORTS

# fmt: off
_NAMES = {
    1: "ICMP", 2: "IGMP", 4: "IP-in-IP", 6: "TCP", 17: "UDP", 33: "DCCP", 41: "IPv6", 46: "RSVP",
    47: "GRE", 50: "ESP", 51: "AH", 58: "IPv6-ICMP", 59: "IPv6-NoNxt", 88: "EIGRP", 89: "OSPFIGP",
    103: "PIM", 112: "VRRP", 115: "L2TP", 132: "SCTP", 136: "UDPLite",
}
# fmt: on
PROTOCOL_NAMES = np.array([_NAMES.get(number, str(number)) for number in range(256)], object)
_HAS_PORTS = np.isin(np.arange(256), WITH_PORTS)
_PORTS_ARE_HASHED = np.isin(np.arange(256), (TCP, UDP, SCTP, ICMP, ICMPV6))
_ADDRESS_BYTES = {4: 4, 6: 16}


def _rows(matrix: NDArray[np.uint8]) -> list[bytes]:
    rows: list[bytes] = np.ascontiguousarray(matrix).view(f"V{matrix.shape[1]}").ravel().tolist()
    return rows


def _addresses(addresses: NDArray[np.uint8], versions: NDArray[np.uint8]) -> list[str]:
    texts = list(map(socket.inet_ntoa, _rows(addresses[:, :4])))
    long = np.flatnonzero(versions == 6)
    for row, address in zip(long.tolist(), _rows(addresses[long]), strict=True):
        texts[row] = socket.inet_ntop(socket.AF_INET6, address)
    return texts


def _timestamps(times_ns: NDArray[np.int64]) -> list[str]:
    texts = (times_ns // 1000).astype("datetime64[us]").astype("S26")
    return np.strings.add(texts, b"+0000 ").tobytes().decode().split()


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
    return _rows(np.hstack([*parts, low[:, size:], high[:, size:]] if with_ports else parts))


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


def flow_records(flows: NDArray[Any]) -> list[dict[str, Any]]:
    """One record for each FLOW. Ports, `vlan`, `tunnel_id` and `provisional` may be absent."""
    records: list[dict[str, Any]] = [
        {
            "timestamp": timestamp,
            "proto": proto,
            "src_ip": src_ip,
            "src_port": src_port,
            "dest_ip": dest_ip,
            "dest_port": dest_port,
            "flow_id": flow_id,
            "community_id": digest,
            "window": window,
        }
        for timestamp, proto, src_ip, src_port, dest_ip, dest_port, flow_id, digest, window in zip(
            _timestamps(flows["start_ns"]),
            PROTOCOL_NAMES[flows["proto"]].tolist(),
            _addresses(flows["src_ip"], flows["ip_version"]),
            flows["src_port"].tolist(),
            _addresses(flows["dest_ip"], flows["ip_version"]),
            flows["dest_port"].tolist(),
            flows["flow_id"].tolist(),
            community_ids(flows),
            flows["window"].tolist(),
            strict=True,
        )
    ]
    for row, proto in _where(flows["proto"], ~_HAS_PORTS[flows["proto"]]):
        record = records[row]
        kind, code = record.pop("src_port"), record.pop("dest_port")
        if proto in (ICMP, ICMPV6):
            record["icmp_type"], record["icmp_code"] = kind, code
    for row, tags in _where(flows["vlan"], flows["vlan"][:, 0] != 0):
        records[row]["vlan"] = tags if tags[1] else tags[:1]
    for row, tunnel_id in _where(flows["tunnel_id"], flows["tunnel_id"] != 0):
        records[row]["tunnel_id"] = tunnel_id
    for row in np.flatnonzero(flows["stage"] == PROVISIONAL).tolist():
        records[row]["provisional"] = True
    return records


def _where(column: NDArray[Any], chosen: NDArray[np.bool_]) -> "zip[tuple[int, Any]]":
    return zip(np.flatnonzero(chosen).tolist(), column[chosen].tolist(), strict=True)
