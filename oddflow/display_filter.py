"""A display filter that finds one flow's packets in Wireshark 4."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from oddflow.traffic.heads import Heads
from oddflow.traffic.protocols import (
    DCCP,
    ICMP,
    ICMP_COUNTERPART,
    ICMPV6,
    SCTP,
    TCP,
    UDP,
    UDP_LITE,
)
from oddflow.traffic.records import flow_records

_WITH_PORTS = {TCP: "tcp", UDP: "udp", SCTP: "sctp", DCCP: "dccp", UDP_LITE: "udp"}
# Each ICMP's name, and its types that quote a packet, whose IP header is then the innermost one.
_ICMP = {ICMP: ("icmp", (3, 4, 5, 11, 12)), ICMPV6: ("icmpv6", (1, 2, 3, 4, 137))}
_EXTENSIONS = (
    *(f"ipv6.{name}.nxt" for name in ("hopopts", "dstopts", "routing", "fraghdr")),
    "ah.next_header",
)
_TUNNEL_IDS = ("vxlan.vni", "geneve.vni", "gre.key", "erspan.spanid", "gtp.teid")
_FRAGMENT = {4: "ip.flags.mf == 1", 6: "ipv6.fraghdr"}


def wireshark_filter(head: Heads, capture: Iterable[Heads] = ()) -> str:
    """Given the flow's `capture`, it also leaves out other flows between the same ports."""
    flow = head.flows[0]
    tests = [_directions(head), *_protocol(head), *_apart(flow, _namesakes(flow, capture))]
    return " && ".join(tests)


def _directions(head: Heads) -> str:
    [record], flow = flow_records(head.flows), head.flows[0]
    proto, kind, version = int(flow["proto"]), int(flow["src_port"]), int(flow["ip_version"])
    ip, transport = "ip" if version == 4 else "ipv6", _WITH_PORTS.get(proto)
    # Counted from the inside, so that a tunnel's addresses are never taken for the flow's.
    layer = -2 if proto in _ICMP and kind in _ICMP[proto][1] else -1

    def direction(sender: str, receiver: str, kind: int) -> str:
        ends = {"src": sender, "dst": receiver}
        tests = [f"{ip}.{end}#[{layer}] == {record[f'{side}_ip']}" for end, side in ends.items()]
        own = []
        if transport:
            own = [
                f"{transport}.{end}port == {record[f'{side}_port']}" for end, side in ends.items()
            ]
        elif proto in _ICMP:
            own = [f"{_ICMP[proto][0]}.type#1 == {kind}"]
        if own and _has_fragments(head):  # only the fragment that completes a packet has its ports
            header = transport or _ICMP[proto][0]
            own = [_any([f"({' && '.join(own)})", f"({_FRAGMENT[version]} && !{header})"])]
        return f"({' && '.join(tests + own)})"

    reply = int(ICMP_COUNTERPART[int(proto == ICMPV6), kind]) if proto in _ICMP else 0
    replies = [direction("dest", "src", reply)] if reply >= 0 else []
    return _any([direction("src", "dest", kind), *replies])


def _has_fragments(head: Heads) -> bool:
    stored = head.packets["stored"][0, : head.flows["packets"][0]].astype(np.intp)
    starts = np.cumsum(stored) - stored
    if head.flows["ip_version"][0] == 4:
        return bool((head.data[starts + 6] & 0x20).any())
    return bool((head.packets["transport_at"][0] > 40).any())


def _protocol(head: Heads) -> list[str]:
    proto, version = int(head.flows["proto"][0]), head.flows["ip_version"][0]
    if proto in _ICMP:
        return []
    if proto in _WITH_PORTS:
        return ["!icmp" if version == 4 else "!icmpv6"]  # an error that quotes it is another flow
    fields = ("ip.proto", "ah.next_header") if version == 4 else ("ipv6.nxt", *_EXTENSIONS)
    return [_any([f"{field} == {proto}" for field in fields])]


def _namesakes(flow: np.void, capture: Iterable[Heads]) -> NDArray[Any]:
    """The first heads of the flows with the same addresses and ports, its own included."""
    found = [np.zeros(0, flow.dtype)]
    for heads in capture:
        flows = heads.flows[(heads.flows["proto"] == flow["proto"]) & (heads.flows["window"] == 0)]
        for ends in (("src", "dest"), ("dest", "src")):
            same = np.ones(len(flows), np.bool_)
            for theirs, ours in zip(ends, ("src", "dest"), strict=True):
                same &= flows[f"{theirs}_port"] == flow[f"{ours}_port"]
                same &= (flows[f"{theirs}_ip"] == flow[f"{ours}_ip"]).all(axis=1)
            found.append(flows[same])
    return np.concatenate(found)


def _apart(flow: np.void, namesakes: NDArray[Any]) -> list[str]:
    """What tells the flow from its namesakes: its tags, its tunnel or its time."""
    tests = []
    same_tags = (namesakes["vlan"] == flow["vlan"]).all(axis=1)
    if not same_tags.all():
        tags = [tag for tag in flow["vlan"].tolist() if tag]
        tests += [_any([f"vlan.id == {tag}", f"ieee8021ad.id == {tag}"]) for tag in tags]
        tests += [f"!vlan.id#{len(tags) + 1}"] if len(tags) < 2 else []
    same_tunnel = namesakes["tunnel_id"] == flow["tunnel_id"]
    if not same_tunnel.all():
        tunnel = flow["tunnel_id"]
        present = _any([f"{field} == {tunnel}" if tunnel else field for field in _TUNNEL_IDS])
        tests.append(present if tunnel else f"!{present}")
    starts = namesakes["start_ns"][same_tags & same_tunnel]
    own_start = starts[starts <= flow["start_ns"]].max(initial=0)
    if (starts < own_start).any():
        tests.append(f"frame.time_epoch >= {_seconds(own_start)}")
    if len(later := starts[starts > own_start]):
        tests.append(f"frame.time_epoch < {_seconds(later.min())}")
    return tests


def _any(tests: list[str]) -> str:
    return tests[0] if len(tests) == 1 else f"({' || '.join(tests)})"


def _seconds(time_ns: int) -> str:
    return f"{time_ns // 10**9}.{time_ns % 10**9:09}"
