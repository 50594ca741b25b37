import subprocess

import pytest

from tests.traffic import shorthand as p
from tests.traffic.reading import read
from tests.traffic.wrappings import (
    CLOSED_TO_TSHARK,
    EVERY_FRAME,
    FRAME,
    INNER,
    LINKS,
    OUTER,
    TUNNELS,
    H,
    gre,
    over_udp,
)

V6 = {"src": "2001:db8::1", "dest": "2001:db8::2"}


@pytest.mark.parametrize("name", LINKS)
def test_link_headers_and_padding_are_dropped(name):
    link_type, frame = LINKS[name]
    assert read(p.pcap([frame], link_type)).data == INNER


@pytest.mark.parametrize("name", TUNNELS)
def test_the_innermost_packet_makes_the_flow(name):
    tunnel_id, packet = TUNNELS[name]
    result = read(p.pcap([packet]))
    assert (result.data, result.records[0].get("tunnel_id")) == (INNER, tunnel_id)


def test_capwap_counts_a_split_frame_once_and_leaves_its_own_messages_as_a_flow():
    first, later = H("00100280 00070000") + FRAME[:48], H("001002c0 00070030") + FRAME[48:]
    result = read(p.pcap([over_udp(5247, first), over_udp(5247, later)]))
    assert (result.sizes, result.column("length")) == ([1], [len(INNER)])
    assert result.summary.skipped == {"tunnel_fragment": 1}
    for own in H("00100008 00000000"), H("01000000 17fefd00"):  # a keep-alive, and DTLS
        assert read(p.pcap([over_udp(5247, own + FRAME)])).records[0]["dest_port"] == 5247


def test_tshark_finds_the_same_packet_in_the_fixtures(program, tmp_path):
    links, frames = zip(*EVERY_FRAME.values(), strict=True)
    blocks = [p.packet_block(frame, 1, number) for number, frame in enumerate(frames)]
    path = tmp_path / "all.pcapng"
    path.write_bytes(p.section() + b"".join([*map(p.interface, links), *blocks]))
    command = [program("tshark"), "-nr", path, "-Tfields", "-Eoccurrence=l", "-eudp.dstport"]
    ports = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    missed = {name for name, port in zip(EVERY_FRAME, ports, strict=True) if port != "9999"}
    assert missed <= CLOSED_TO_TSHARK


@pytest.mark.parametrize("port", [1701, 2152, 3544, 4754, 4789, 4790, 6081, 6635, 37008])
@pytest.mark.parametrize("source", [53, 50000])
def test_other_traffic_on_a_tunnel_port_is_a_flow_of_its_own(port, source):
    packet = p.udp(H("0800 8180 0001 0001 0000 0000") + b"\7example\3org\0" * 4, source, port)
    assert read(p.pcap([packet])).data == packet


def test_tzsp_on_another_port_needs_the_setting():
    capture = p.pcap([p.udp(H("0100 0001 01") + FRAME, dport=31337)])
    assert read(capture).records[0]["dest_port"] == 31337
    assert read(capture, tzsp_ports=(31337,)).data == INNER


def nested(depth):
    return p.ip(4, nested(depth - 1), **OUTER) if depth else INNER


@pytest.mark.parametrize(
    ("reason", "link_type", "frame"),
    [
        ("not_ip", 1, p.ethernet(bytes(28), kind=0x0806)),
        ("not_ip", 101, p.vxlan(p.ethernet(bytes(28), kind=0x0806))),
        ("encrypted_link", 105, H("0841") + bytes(60)),
        ("unknown_link_type", 147, INNER),
        ("truncated", 1, FRAME[:10]),
        ("truncated", 101, INNER[:19]),
        ("truncated", 101, INNER[:23]),
        ("bad_frame", 127, H("0000 0900 02000000 40") + bytes(40)),
        ("bad_ip_header", 101, b"\x44" + INNER[1:]),
        ("bad_ip_header", 101, p.udp(length=19)),
        ("bad_transport_header", 101, p.ip(6, bytes(20))),
        ("bad_transport_header", 101, p.ip(17, bytes(6))),
        ("too_deep", 101, nested(9)),
        ("too_deep", 1, p.ethernet(INNER, vlans=[1] * 40)),
        ("lone_fragment", 101, p.ip(17, bytes(16), fragment=2)),
    ],
)
def test_an_unused_packet_is_counted_by_reason(reason, link_type, frame):
    result = read(p.pcap([frame], link_type))
    assert (result.summary.skipped, result.sizes) == ({reason: 1}, [])


def test_eight_tunnels_are_within_the_limit():
    assert read(p.pcap([nested(8)])).data == INNER


def test_extension_headers_are_passed():
    chain = H("2b00" + "00" * 6 + "3300" + "00" * 6 + "1101" + "00" * 10)
    result = read(p.pcap([p.ip(0, chain + p.udp_segment(b"abc", 40000, 53), **V6)]))
    assert (result.records[0]["proto"], result.records[0]["src_ip"]) == ("UDP", V6["src"])
    assert [result.column(n) for n in ("transport_at", "payload_at", "payload")] == [
        [68],
        [76],
        [3],
    ]


@pytest.mark.parametrize("ends", [{}, V6])
def test_an_offload_frame_has_its_length_on_the_wire(ends):
    result = read(p.pcap([p.tcp("A", bytes(70_000), length=0, **ends)], snap=100))
    assert (result.column("payload"), result.column("stored")) == ([70_000], [100])


@pytest.mark.parametrize("snap", [0, 1, 104, 105, 208, 256, 1600])
def test_packets_are_cut_to_the_snap_length(snap):
    packets = [p.udp(bytes(range(256)) * 7), p.udp(reply=True)]
    assert read(p.pcap(packets), snap_bytes=snap).data == b"".join(x[:snap] for x in packets)


@pytest.mark.parametrize("ends", [{}, V6])
@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0), (1, 0, 2)])
def test_fragments_join_their_flow_in_any_order(ends, order):
    pieces = p.fragments(p.udp_segment(bytes(range(100)), 40000, 53), 40, **ends)
    result = read(p.pcap([pieces[at] for at in order]))
    assert (result.data, result.records[0]["dest_port"]) == (b"".join(pieces), 53)
    assert result.column("payload_at")[1:] == result.column("transport_at")[1:]
    assert result.column("time_ns") == sorted(result.column("time_ns"))


@pytest.mark.parametrize("step", [1, -1])
def test_a_fragmented_tunnel_packet_is_one_packet(step):
    pieces = p.fragments(gre("0000 0800", p.udp(bytes(300)))[20:], 128, proto=47, **OUTER)
    result = read(p.pcap(pieces[::step]))
    assert (result.column("length"), result.summary.skipped) == ([328], {"tunnel_fragment": 2})


def test_a_flood_of_lone_fragments_is_counted():
    pieces = [p.ip(17, bytes(16), ident=number, fragment=2) for number in range(5000)]
    assert read(p.pcap(pieces)).summary.skipped == {"lone_fragment": 5000}
