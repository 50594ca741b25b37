"""A tap leaves out oddflow's own connections, and no others."""

import pytest

from oddflow.service.bus import Connection, Group
from oddflow.service.bus.members import OwnConnections
from oddflow.service.bus.memory import MemoryBus
from oddflow.service.capture.own_traffic import OwnTrafficFilter
from oddflow.traffic.options import TrafficOptions
from oddflow.traffic.stream import FlowStream
from tests.packets import (
    CLIENT,
    CLIENT6,
    SERVER,
    SERVER6,
    connection,
    ethernet,
    pcap,
)
from tests.service.processes import wait_until


def skipped(frames, own=()):
    """Frames with no time come 20 µs apart."""
    stream = FlowStream(TrafficOptions(), OwnTrafficFilter(lambda: set(own)))
    timed = [f if isinstance(f, tuple) else (at * 20e-6, f) for at, f in enumerate(frames)]
    list(stream.feed(pcap(timed)))
    return stream.summary().skipped


@pytest.mark.parametrize(
    ("us", "redis", "other"),
    [(CLIENT, SERVER, "10.0.0.7"), (SERVER, CLIENT, "10.0.0.1"), (CLIENT6, SERVER6, "2001:db8::7")],
)
def test_only_our_own_connections_are_left_out(us, redis, other):
    own = [Connection(us, redis, 6379)]

    def left_out(client, server, port):
        return skipped(map(ethernet, connection(40000, port, client=client, server=server)), own)

    assert left_out(us, redis, 6379) == {"own_traffic": 6}
    assert left_out(other, redis, 6379) == {}
    assert left_out(us, other, 6379) == {}
    assert left_out(us, redis, 22) == {}
    assert left_out(redis, us, 6379) == {}


def test_roles_announce_their_connections_and_a_tap_remembers_them():
    bus, endpoints = MemoryBus(lease=0.3), [("localhost", 514)]
    bus.announce("junk", b'[["nonsense", "10.0.0.1", 70000]]', Group.CONNECTIONS)
    tap = OwnConnections(bus, list)

    def known():
        tap.read_announced()
        return tap.known()

    first, second = (Connection("127.0.0.1", "127.0.0.1", port) for port in (514, 6379))
    with OwnConnections(bus, lambda: endpoints).announcing():
        wait_until(lambda: first in known())
        endpoints = [("127.0.0.1", 6379)]
        wait_until(lambda: second in known())
    wait_until(lambda: not bus.members(Group.CONNECTIONS))
    assert {first, second} <= known()
