"""Flow heads as JSON records with Suricata's field names, made a column at a time."""

import socket
from typing import Any

import numpy as np
from numpy.typing import NDArray

from oddflow.traffic.community_id import community_ids, rows_as_bytes
from oddflow.traffic.names.protocols import APP_PROTOS
from oddflow.traffic.protocols import ICMP, ICMPV6, WITH_PORTS

# fmt: off
_NAMES = {
    1: "ICMP", 2: "IGMP", 4: "IP-in-IP", 6: "TCP", 17: "UDP", 33: "DCCP", 41: "IPv6", 46: "RSVP",
    47: "GRE", 50: "ESP", 51: "AH", 58: "IPv6-ICMP", 59: "IPv6-NoNxt", 88: "EIGRP", 89: "OSPFIGP",
    103: "PIM", 112: "VRRP", 115: "L2TP", 132: "SCTP", 136: "UDPLite",
}
# fmt: on
PROTOCOL_NAMES = np.array([_NAMES.get(number, str(number)) for number in range(256)], object)
_HAS_PORTS = np.isin(np.arange(256), WITH_PORTS)


def address_texts(addresses: NDArray[np.uint8], versions: NDArray[np.uint8]) -> list[str]:
    texts = list(map(socket.inet_ntoa, rows_as_bytes(addresses[:, :4])))
    long = np.flatnonzero(versions == 6)
    for row, address in zip(long.tolist(), rows_as_bytes(addresses[long]), strict=True):
        texts[row] = socket.inet_ntop(socket.AF_INET6, address)
    return texts


def _timestamps(times_ns: NDArray[np.int64]) -> list[str]:
    texts = (times_ns // 1000).astype("datetime64[us]").astype("S26")
    return np.strings.add(texts, b"+0000 ").tobytes().decode().split()


def flow_records(flows: NDArray[Any]) -> list[dict[str, Any]]:
    """One record for each FLOW. Ports, `vlan`, `tunnel_id` and `midstream` may be absent."""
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
            address_texts(flows["src_ip"], flows["ip_version"]),
            flows["src_port"].tolist(),
            address_texts(flows["dest_ip"], flows["ip_version"]),
            flows["dest_port"].tolist(),
            flows["flow_id"].tolist(),
            community_ids(flows),
            flows["window"].tolist(),
            strict=True,
        )
    ]
    labels = zip(records, flows["app_proto"].tolist(), flows["name"].tolist(), strict=True)
    for record, app_proto, name in labels:
        record["app_proto"], record["name"] = APP_PROTOS[app_proto], name.decode() or None
    for row, proto in _where(flows["proto"], ~_HAS_PORTS[flows["proto"]]):
        record = records[row]
        kind, code = record.pop("src_port"), record.pop("dest_port")
        if proto in (ICMP, ICMPV6):
            record["icmp_type"], record["icmp_code"] = kind, code
    for row, tags in _where(flows["vlan"], flows["vlan"][:, 0] != 0):
        records[row]["vlan"] = tags if tags[1] else tags[:1]
    for row, tunnel_id in _where(flows["tunnel_id"], flows["tunnel_id"] != 0):
        records[row]["tunnel_id"] = tunnel_id
    for row in np.flatnonzero(flows["midstream"]).tolist():
        records[row]["midstream"] = True
    return records


def _where(column: NDArray[Any], chosen: NDArray[np.bool_]) -> "zip[tuple[int, Any]]":
    return zip(np.flatnonzero(chosen).tolist(), column[chosen].tolist(), strict=True)
