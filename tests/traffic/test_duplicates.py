"""Which packets are a mirror's copies, and which only look like them."""

import gzip

import pytest

from tests.conftest import ROOT
from tests.packets import (
    CLIENT,
    CLIENT6,
    SERVER,
    SERVER6,
    connection,
    ethernet,
    fragments,
    ip,
    pcap,
    tcp,
    udp,
)
from tests.packets import read as read_heads
from tests.traffic.reading import read

BOTH_VERSIONS = pytest.mark.parametrize("ends", [(CLIENT, SERVER), (CLIENT6, SERVER6)])


def skipped(frames):
    """Frames with no time come 20 µs apart."""
    timed = [f if isinstance(f, tuple) else (at * 20e-6, f) for at, f in enumerate(frames)]
    return read_heads(pcap(timed), deduplicate=True)[1].skipped


def with_duplicate_acks(client, server):
    """A connection in which one ACK comes three more times, alike in every byte."""
    packets = connection(data=[b"request", b"reply"], client=client, server=server)
    ack = ip(client, server, tcp(40000, 80, "A", seq=1008, ack=5006))
    return [*packets[:5], *[ack] * 4, *packets[5:]]


def routed(packet):
    at = 8 if packet[0] >> 4 == 4 else 7
    checksum = b"\xab\xcd" if at == 8 else packet[10:12]
    return packet[:at] + bytes([packet[at] - 1]) + packet[at + 1 : 10] + checksum + packet[12:]


COPIES = {
    "same": ethernet,
    "vlan": lambda packet: ethernet(packet, vlans=[20]),
    "mac": lambda packet: bytes(12) + ethernet(packet)[12:],
    "routed": lambda packet: ethernet(routed(packet), vlans=[30]),
    "hop": lambda packet: ethernet(routed(packet)),
    "padded": lambda packet: ethernet(packet) + b"trailer",
}


@BOTH_VERSIONS
@pytest.mark.parametrize("copy", COPIES.values(), ids=COPIES)
@pytest.mark.parametrize("burst", [1, 3])
def test_each_mirrored_copy_is_dropped_and_nothing_else(ends, copy, burst):
    packets = with_duplicate_acks(*ends)
    frames = []
    for at in range(0, len(packets), burst):
        group = packets[at : at + burst]
        frames += [*map(ethernet, group), *map(copy, group)]
    assert skipped(frames) == {"duplicate": len(packets)}


@BOTH_VERSIONS
def test_duplicate_acks_stay_even_in_mid_stream(ends):
    packets = with_duplicate_acks(*ends)
    assert skipped(map(ethernet, packets)) == {}
    assert skipped(map(ethernet, packets[5:])) == {}


@BOTH_VERSIONS
def test_a_mirror_is_noticed_in_mid_stream_from_its_second_pair(ends):
    acks = [ethernet(ip(*ends, tcp(1, 80, "A", ack=number))) for number in range(10)]
    assert skipped(copy for ack in acks for copy in (ack, ack)) == {"duplicate": 9}
    assert skipped(copy for ack in acks for copy in (ack, ack, ack)) == {}


@BOTH_VERSIONS
def test_retransmissions_stay(ends):
    syn, *rest = map(ethernet, connection(data=[b"request"], client=ends[0], server=ends[1]))
    assert skipped([(0, syn), (0.2, syn), (1.0, syn)]) == {}
    assert skipped([syn, *rest[:3], rest[2]]) == {}  # a fast one


def test_announcements_that_are_sent_twice_stay_unless_their_id_shows_a_copy():
    for ident, expected in {0: {}, 7: {"duplicate": 1}}.items():
        notice = ethernet(ip(CLIENT, "239.255.255.250", udp(1900, 1900, b"NOTIFY"), ident=ident))
        assert skipped([notice, notice]) == expected


def test_a_sender_that_repeats_its_ip_id_keeps_its_duplicate_acks():
    segments = [tcp(1, 80, "S"), *[tcp(1, 80, "A")] * 3]
    assert skipped(ethernet(ip(CLIENT, SERVER, part, ident=1)) for part in segments) == {}


def test_a_fresh_ip_id_proves_every_copy_even_in_mid_stream():
    acks = [ethernet(ip(CLIENT, SERVER, tcp(1, 80, "A"), ident=n)) for n in (7, 8, 8, 8, 9)]
    assert skipped(acks) == {"duplicate": 2}


def test_packets_that_differ_in_one_byte_stay():
    for size in (1, 7, 8, 9, 60):
        for at in range(size):
            texts = bytes(size), bytes(at) + b"x" + bytes(size - at - 1)
            assert skipped(ethernet(ip(CLIENT, SERVER, udp(1, 2, text))) for text in texts) == {}


@BOTH_VERSIONS
def test_fragments_are_told_apart(ends):
    pieces = list(map(ethernet, fragments(*ends, udp(1, 2, bytes(600)), 200)))
    assert skipped(pieces) == {}
    assert skipped(copy for piece in pieces for copy in (piece, piece)) == {"duplicate": 4}


def test_a_recording_with_every_packet_twice_gives_the_flows_of_the_plain_one():
    capture = gzip.decompress((ROOT / "samples" / "suspect.pcap.gz").read_bytes())
    parts, at = [capture[:24]], 24
    while at < len(capture):
        end = at + 16 + int.from_bytes(capture[at + 8 : at + 12], "little")
        parts, at = [*parts, capture[at:end] * 2], end
    plain, twice = (read(data, deduplicate=True) for data in (capture, b"".join(parts)))
    assert plain.summary.skipped == {}
    assert twice.summary.skipped == {"duplicate": plain.summary.packets}
    assert twice.finals() == plain.finals()
    assert twice.frame.equals(plain.frame)


@pytest.mark.parametrize("ident", [0, 7])
@pytest.mark.parametrize("gap", [1e-6, 0.003, 0.008])
def test_a_flood_of_one_packet_is_no_mirror(ident, gap):
    syn = ethernet(ip(CLIENT, SERVER, tcp(1, 80, "S"), ident=ident))
    assert skipped((number * gap, syn) for number in range(1000))["duplicate"] <= 8


def queries(count):
    return [ethernet(ip(CLIENT, SERVER, udp(1, 53, b"query"), ident=n + 1)) for n in range(count)]


def test_a_capture_that_is_replayed_in_a_loop_is_no_mirror():
    assert skipped(queries(100) * 20) == {}
    assert skipped(queries(20) * 200)["duplicate"] <= 8 * 20


def test_a_mirrors_copies_may_fall_far_behind():
    first, *queued = queries(101)
    assert skipped([first, first, *queued, *queued])["duplicate"] >= 99  # two may share a place


def test_a_capture_that_is_joined_to_itself_is_no_mirror():
    once = [(at / 100, query) for at, query in enumerate(queries(5))]
    assert skipped(once * 2) == {}
