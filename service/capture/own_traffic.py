"""Leaves oddflow's own traffic out of a tap."""

from __future__ import annotations

from collections.abc import Callable
from ipaddress import ip_address

import numpy as np

from oddflow.service.bus import Connection
from oddflow.traffic.jit import Bytes, Record, Records, inline, kernel
from oddflow.traffic.protocols import TCP, UDP
from oddflow.traffic.reasons import OWN_TRAFFIC

OWN = np.dtype([("client", "i8", 2), ("server", "i8", 2), ("version", "i8"), ("port", "i8")])


@inline
def _is_own(packet: Record, own: Records, ports: Bytes) -> bool:
    port_a, port_b = packet.rest >> 16 & 0xFFFF, packet.rest & 0xFFFF
    if not ports[port_a] | ports[port_b] or packet.rest >> 32 & 0xFF not in (TCP, UDP):
        return False
    a, b = (packet.a0, packet.a1), (packet.b0, packet.b1)
    for number in range(len(own)):
        entry = own[number]
        client, server = (entry.client[0], entry.client[1]), (entry.server[0], entry.server[1])
        if entry.version == packet.rest >> 40 & 0xFF and (
            (entry.port == port_b and a == client and b == server)
            or (entry.port == port_a and a == server and b == client)
        ):
            return True
    return False


@kernel
def _skip_own(packets: Records, own: Records, ports: Bytes) -> None:
    for number in range(len(packets)):
        packet = packets[number]
        if not packet.skip and _is_own(packet, own, ports):
            packet.skip = OWN_TRAFFIC


class OwnTrafficFilter:
    """It asks for the connections at each block, since a new one starts with its password."""

    def __init__(self, connections: Callable[[], set[Connection]]) -> None:
        self._connections = connections
        self._use(set())

    def __call__(self, data: Bytes, packets: Records) -> None:
        if (connections := self._connections()) != self._used:
            self._use(connections)
        _skip_own(packets, self._own, self._ports)

    def _use(self, connections: set[Connection]) -> None:
        rows = [
            (_words(client), _words(server), ip_address(server).version, port)
            for client, server, port in connections
        ]
        self._used, self._own = connections, np.array(rows, OWN)
        self._ports = np.zeros(1 << 16, np.uint8)
        self._ports[self._own["port"]] = 1


def _words(address: str) -> list[int]:
    """An address as the decoder's key has it."""
    words: list[int] = np.frombuffer(ip_address(address).packed.ljust(16, b"\0"), "<i8").tolist()
    return words
