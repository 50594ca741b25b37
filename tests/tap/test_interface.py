"""Real interfaces, in namespaces of the tests' own."""

import fcntl
import os
import socket
import struct
import subprocess
import time
from contextlib import ExitStack

import numpy as np
import pytest

from oddflow.service.bus.members import taps_on
from oddflow.service.bus.memory import MemoryBus
from oddflow.service.bus.redis import RedisBus
from oddflow.service.capture import ring
from oddflow.service.capture.device import Device, check_interface
from oddflow.settings import SettingsError
from oddflow.traffic.heads import Heads
from tests.packets import (
    CLIENT,
    SERVER,
    connection,
    ethernet,
    fragments,
    ip,
    pcap,
    read,
    tcp,
    udp,
)
from tests.service.doubles import SNAP_BYTES, worker_on
from tests.service.processes import ODDFLOW, environment, wait_until
from tests.service.redis_server import RedisServer, relay
from tests.tap.rig import Collector, assert_balanced, datagram, finals, ports_of, tap_on
from tests.tap.wire import FEED, TAP, Namespace

TUNSETIFF, TUN_WITHOUT_HEADER = 0x400454CA, 0x1001


@pytest.fixture
def bus():
    with worker_on(made := MemoryBus()):
        yield made


@pytest.fixture
def start(wire, bus):
    with ExitStack() as stack:

        def tap(interface=TAP, on=bus, **options):
            with wire.inside():
                return stack.enter_context(tap_on(on, interface=interface, **options))

        yield tap


def flushed(tap, bus):
    tap.end()
    return finals(Collector(bus).at_rest())


def test_an_interface_gives_the_heads_that_a_file_gives(wire, bus, start, tmp_path):
    big = ip(CLIENT, SERVER, tcp(5, 443, "A", bytes(range(250)) * 200), length=0)  # as TSO makes
    frames = [
        *map(ethernet, connection(1, data=[b"a" * 1400, b"b"])),
        datagram(2, vlans=[10]),
        datagram(3, vlans=[4000, 20]),
        ethernet(b"\x20\x1e" + datagram(4, vlans=[40])[12:], kind=0x88A8),
        ethernet(big),
        ethernet(bytes(28), kind=0x0806),
    ]
    (tmp_path / "a.pcap").write_bytes(capture := pcap(frames))
    tap = start()
    assert "promiscuity 1" in wire.ip(f"-d link show {TAP}")
    wire.replay(tmp_path / "a.pcap")
    tap.end()
    monitor = Collector(bus)
    monitor.at_rest()
    heads = Heads.concat([batch.heads for batch in monitor.batches])
    heads = heads.cut(SNAP_BYTES)
    heads = heads.take(np.argsort(heads.flows["src_port"]))
    expected, summary = read(capture, snap_bytes=SNAP_BYTES)
    expected = expected.take(np.argsort(expected.flows["src_port"]))
    assert heads.flows["vlan"].tolist() == [[0, 0], [10, 0], [4000, 20], [30, 40], [0, 0]]
    assert heads.data.tobytes() == expected.data.tobytes()
    for column in ("length", "payload", "stored", "from_server"):
        assert heads.packets[column].tolist() == expected.packets[column].tolist()
    assert abs(heads.flows["start_ns"] / 1e9 - time.time()).max() < 600
    assert tap.value("packets_total") == summary.packets
    assert tap.value("packets_skipped_total", reason="not_ip") == 1
    assert tap.value("tap_warning") == 0
    assert "promiscuity 0" in wire.ip(f"-d link show {TAP}")


def test_one_packet_on_a_silent_link_is_scored_once(wire, bus, start):
    tap, monitor = start(), Collector(bus)
    sent_at = time.monotonic()
    wire.send([datagram(7)])
    assert ports_of(monitor.wait_for(1)) == [7]
    assert time.monotonic() - sent_at >= 2
    tap.wait_for("results_total", 1)
    assert_balanced(tap.samples())
    (status,) = wait_until(lambda: taps_on(bus))
    assert (status.name, status.up, status.packets, status.warnings) == (TAP, True, 1, {})
    tap.end()
    assert ports_of(monitor.at_rest()) == monitor.records["src_port"].to_list() == [7]
    assert taps_on(bus) == []


@pytest.mark.parametrize(
    ("text", "ports"), [("udp src port 1 or 2", [1, 2]), ("vlan 10 and udp", [2])]
)
def test_a_filter_sees_past_a_tag_and_sees_the_tag(wire, bus, start, text, ports):
    tap = start(filter=text)
    wire.send([datagram(1), datagram(2, vlans=[10]), datagram(3, vlans=[11]), datagram(4)])
    assert ports_of(flushed(tap, bus)) == ports


def test_it_survives_the_interface_going_down_and_being_made_again(wire, bus, start):
    tap = start()
    wire.send([datagram(1)])
    wire.ip(f"link set {TAP} down")
    tap.wait_for("tap_up", 0)
    wire.bring_up()
    wire.send([datagram(2)])
    tap.wait_for("tap_up", 1)
    wire.ip(f"link del {TAP}")
    tap.wait_for("tap_up", 0)
    wire.plug()
    tap.wait_for("tap_up", 1)
    wire.send([datagram(3)])
    assert ports_of(flushed(tap, bus)) == [1, 2, 3]


def test_a_filtered_tap_waits_for_an_interface_that_is_down(wire, bus, start):
    wire.ip(f"link set {TAP} down")
    with wire.inside():
        check_interface(TAP, "udp src port 2")
    tap = start(filter="udp src port 2")
    assert tap.value("tap_up") == 0
    wire.bring_up()
    tap.wait_for("tap_up", 1)
    wire.send([datagram(1), datagram(2)])
    assert ports_of(flushed(tap, bus)) == [2]


def test_packets_that_find_the_ring_full_are_counted(wire, bus, monkeypatch):
    monkeypatch.setattr(ring, "BLOCKS", ring.BLOCKS_AT_ONCE)
    frame = ethernet(ip(CLIENT, SERVER, udp(1, 2, bytes(1400))))
    read_ring, sent = ring.Ring.wait, []

    def late(self, seconds):
        if not sent:
            sent.append(wire.send([frame] * 8000))
        return read_ring(self, seconds)

    monkeypatch.setattr(ring.Ring, "wait", late)
    with wire.inside(), tap_on(bus, interface=TAP) as tap:
        wait_until(lambda: sent)
        tap.end()
    dropped = tap.value("packets_dropped_total", reason="kernel")
    assert dropped > 2000 and tap.value("packets_total") + dropped == 8000


@pytest.mark.parametrize("interface", ["lo", "any"])
def test_loopback_packets_count_once(wire, bus, start, interface):
    tap = start(interface, filter="udp dst port 7777")
    with wire.inside(), socket.socket(type=socket.SOCK_DGRAM) as client:
        for port in (7777, 7778):
            client.sendto(b"hello", ("127.0.0.1", port))
    (flow,) = flushed(tap, bus)
    assert (flow["dest_port"], flow["packets"], tap.value("packets_total")) == (7777, 1, 1)


def test_any_drops_the_second_sight_of_a_packet(wire, bus, start):
    tap = start("any")
    wire.send([datagram(1)])  # seen leaving one end of the pair, and reaching the other
    assert ports_of(flushed(tap, bus)) == [1]
    assert tap.value("packets_skipped_total", reason="duplicate") == 1


def test_an_interface_with_no_link_header(wire, bus, start):
    with wire.inside():
        try:
            tunnel = os.open("/dev/net/tun", os.O_RDWR)
        except OSError:
            pytest.skip("there is no /dev/net/tun")
        fcntl.ioctl(tunnel, TUNSETIFF, struct.pack("16sH22x", b"tun0", TUN_WITHOUT_HEADER))
    try:
        wire.ip("link set tun0 up")
        tap = start("tun0", filter="udp")
        os.write(tunnel, ip(CLIENT, SERVER, udp(1, 53)))
        os.write(tunnel, ip("2001:db8::1", "2001:db8::2", udp(2, 53)))
        os.write(tunnel, ip(CLIENT, SERVER, tcp(3, 80, "S")))
        assert ports_of(flushed(tap, bus)) == [1, 2]
    finally:
        os.close(tunnel)


def conversations():
    """Between many pairs of hosts, with tags, both IP versions and fragments."""
    for host in range(1, 61):
        ends = (f"10.0.1.{host}", SERVER) if host % 2 else (f"2001:db8::{host}", "2001:db8:1::9")
        tags = [[], [5], [5, 6]][host % 3]
        yield ethernet(ip(*ends, udp(40000 + host, 9999, b"query")), vlans=tags)
        for piece in fragments(*ends[::-1], udp(9999, 40000 + host, bytes(500)), 256):
            yield ethernet(piece, vlans=tags)


def test_taps_on_one_redis_share_the_packets_and_strangers_each_see_all(
    wire, start, program, tmp_path, caplog
):
    caplog.set_level("INFO", "oddflow")
    with wire.inside(), ExitStack() as stack:
        redis = stack.enter_context(RedisServer(program("redis-server"), tmp_path))
        ours, theirs = RedisBus(redis.url), RedisBus(f"{redis.url}/1")
        for bus in (ours, theirs):
            stack.enter_context(worker_on(bus))
        spelled_otherwise = RedisBus(redis.url.replace("127.0.0.1", "localhost"))
        taps = [start(on=bus) for bus in (ours, spelled_otherwise, theirs)]
        # A Redis that has lost its data may meet a new tap before the old ones.
        ours.set_setting("fanout", b"of a newcomer")
        wait_until(lambda: caplog.text.count("capturing on") == 5)
        wire.send(conversations())
        counts = [tap.end()["packets"] for tap in taps]
        assert sum(counts[:2]) == counts[2] == 180 and min(counts) > 45
        for bus in (ours, theirs):
            flows = finals(Collector(bus).at_rest())
            assert ports_of(flows) == list(range(40001, 40061)) and set(flows["packets"]) == {3}


def test_rings_share_packets_that_have_no_link_header(wire):
    with wire.inside():
        device = Device.find("any")
        rings = [ring.Ring(device, device.program(None, 100), group=7) for _ in range(2)]
    for host in range(1, 41):
        ends = f"10.0.1.{host}", SERVER
        wire.send(ethernet(ip(*way, udp(1, 2, bytes(host)))) for way in (ends, ends[::-1]))
    lengths = [[], []]

    def all_read():
        for each, seen in zip(rings, lengths, strict=True):
            with each.frames() as frames:
                seen += frames["length"].tolist()
        return sum(map(len, lengths)) == 160  # leaving one end of the pair, and reaching the other

    wait_until(all_read)
    for each in rings:
        each.close()
    assert all(lengths) and not set(lengths[0]) & set(lengths[1])


@pytest.mark.parametrize("rewritten", [False, True], ids=["direct", "as through a ClusterIP"])
def test_our_own_redis_traffic_is_left_out_and_that_of_others_is_not(
    wire, start, program, tmp_path, rewritten
):
    with Namespace() as far, ExitStack() as stack:
        wire.ip(f"link set {FEED} netns {far.path}")
        for command in (f"addr add 10.9.0.2/24 dev {FEED}", f"link set {FEED} up"):
            far.ip(command)
        for address in ("10.9.0.1", "10.9.0.3"):
            wire.ip(f"addr add {address}/24 dev {TAP}")
        with far.inside():
            options = "--bind", "127.0.0.1", "10.9.0.2", "--protected-mode", "no"
            redis = stack.enter_context(RedisServer(program("redis-server"), tmp_path, *options))
        stack.enter_context(wire.inside())
        place = f"10.9.0.2:{redis.port}"
        if rewritten:  # neither the address nor the port that is dialled is on the wire
            place = f"127.0.0.1:{stack.enter_context(relay([redis.port], host='10.9.0.2'))}"
        stack.enter_context(worker_on(bus := RedisBus(f"redis://{place}")))
        tap = start(on=bus)
        tap.wait_for("tap_up", 1)
        with socket.create_connection(("10.9.0.2", redis.port), 30, ("10.9.0.3", 0)) as other:
            other.sendall(b"PING\r\n")
            assert other.recv(100) == b"+PONG\r\n"
        (flow,) = flushed(tap, bus)
        assert bytes(flow["src_ip"][:4]) == socket.inet_aton("10.9.0.3") and flow["answered"]
        assert tap.value("packets_skipped_total", reason="own_traffic") > 10


@pytest.mark.parametrize(
    ("prefix", "args", "message"),
    [
        (["setpriv", "--bounding-set", "-net_raw"], ["--interface", TAP], "needs CAP_NET_RAW"),
        ([], ["--interface", "eth9"], f"no interface 'eth9'; there are: lo, {FEED}, {TAP}"),
        ([], ["--interface", TAP, "--filter", "tcp prot 80"], "--filter: "),
        ([], ["--filter", "tcp"], "--filter needs --interface"),
        ([], ["--interface", TAP, "-"], "exclude each other"),
        ([], ["--follow", __file__], "needs a folder"),
        ([], [__file__], "is no pipe"),
    ],
)
def test_faults_are_told_before_anything_heavy_is_loaded(wire, prefix, args, message):
    command = [*prefix, *ODDFLOW, "serve", *args]
    with wire.inside():
        variables = environment(PYTHONPROFILEIMPORTTIME="1")
        done = subprocess.run(command, capture_output=True, text=True, env=variables, timeout=60)
    assert done.returncode == 1 and message in done.stderr.splitlines()[-1]
    assert "numba" not in done.stderr


def test_other_systems_are_pointed_to_a_pipe(monkeypatch):
    monkeypatch.setattr("sys.platform", "darwin")
    with pytest.raises(SettingsError, match=r"needs Linux.*tcpdump"):
        check_interface("en0", None)
