import struct

import pytest

from benchmarks import traffic
from oddflow.traffic.options import TrafficOptions
from oddflow.traffic.stream import FlowStream
from tests.traffic import shorthand as p
from tests.traffic.reading import read
from tests.traffic.shorthand import CLIENT, SERVER, connection, pcap, tcp, udp

REFUSED = [tcp("S", seq=1), tcp("RA", reply=True)]


@pytest.mark.parametrize(
    ("packets", "sizes"),
    [
        pytest.param(connection([b"x"] * 12), [8], id="long"),
        pytest.param([*connection(), tcp("FA", reply=True), tcp("A")], [6], id="late ACK"),
        pytest.param([*connection(), tcp("R")], [6], id="late RST"),
        pytest.param(connection() + connection(seq=999), [6, 6], id="reuse"),
        pytest.param(connection() * 2, [6, 6], id="reuse with the same numbers"),
        pytest.param(connection()[:3] + connection(seq=999), [3, 6], id="reuse, close unseen"),
        pytest.param(connection() + connection(seq=1 << 30)[1:], [6, 5], id="reuse, SYN unseen"),
        pytest.param([tcp("S", seq=100), *connection()], [7], id="SYN sent again"),
        pytest.param(REFUSED * 3, [6], id="refused, and tried again"),
        pytest.param(REFUSED + connection(seq=1), [8], id="refused, then accepted"),
        pytest.param(REFUSED + connection(), [2, 6], id="refused, then reused"),
        pytest.param([tcp("S", seq=5), tcp("S", seq=9, reply=True)], [2], id="simultaneous open"),
        pytest.param([(0, udp()), (120, udp()), (240.1, udp())], [2, 1], id="idle"),
        pytest.param([(500, udp()), (0, udp()), (1, udp())], [1, 2], id="far back in time"),
        pytest.param([(5, udp()), (4, udp()), (6, udp())], [3], id="slightly back in time"),
    ],
)
def test_where_flows_begin_and_end(packets, sizes):
    assert read(pcap(packets)).sizes == sizes


@pytest.mark.parametrize(
    ("packets", "from_server"),
    [
        (connection(sport=80, dport=40000)[:2], [0, 1]),
        (connection(sport=80, dport=40000)[1:3], [1, 0]),
        (connection()[1::-1], [1, 0]),
        ([tcp("A", reply=True), tcp("A")], [1, 0]),
        ([tcp("A", dport=8080, sport=1500, reply=True)], [1]),
        ([tcp("A", sport=20, dport=40000)], [0]),
        ([udp(reply=True)], [1]),
        ([udp(sport=123, dport=123), udp(sport=123, dport=123, reply=True)], [0, 1]),
        ([udp(sport=700, dport=1048)], [0]),
        ([udp(sport=1900, dport=40000, dest="239.255.255.250")], [0]),
        ([p.ip(1, bytes(8), SERVER, CLIENT), p.ip(1, b"\x08" + bytes(7))], [1, 0]),
    ],
)
def test_the_source_is_the_side_that_opened_the_flow(packets, from_server):
    result = read(pcap(packets))
    assert (result.records[0]["src_ip"], result.column("from_server")) == (CLIENT, from_server)


def tagged(*pairs):
    return read(pcap([p.ethernet(udp(reply=reply), vlans=tags) for reply, tags in pairs], 1))


def test_vlans_split_a_tuple_but_not_an_exchange():
    result = tagged((0, []), (0, [5]), (0, [5, 6]), (1, [5, 6]), (1, [5]), (1, [5]))
    vlans = [tuple(record.get("vlan", ())) for record in result.records]
    assert dict(zip(vlans, result.sizes, strict=True)) == {(): 1, (5,): 3, (5, 6): 2}
    assert tagged((0, [5]), (1, []), (0, [5]), (1, [])).sizes == [4]
    assert tagged((0, []), (0, [0])).sizes == [2]


def test_one_tuple_in_thousands_of_tunnels():
    packets = [p.vxlan(p.ethernet(udp(reply=r)), vni) for r in (0, 1) for vni in range(1, 3001)]
    assert read(pcap(packets)).sizes == [2] * 3000


@pytest.mark.parametrize(
    "packets",
    [
        [udp()] * 8,
        connection(),
        [*connection()[:3], tcp("R")],
        [(0, udp()), (100, udp(sport=1)), (121, udp(sport=1))],
        [(0, udp()), (9999, udp(sport=1))],
    ],
)
def test_a_head_comes_out_as_soon_as_it_is_due(packets):
    assert sum(map(len, FlowStream(TrafficOptions()).feed(pcap(packets)))) == 1


def test_flows_still_idle_out_after_the_clock_jumps_back():
    packets = [(9999, udp())] + [(at, udp(sport=at + 1)) for at in range(0, 400, 100)]
    assert sum(map(len, FlowStream(TrafficOptions()).feed(pcap(packets)))) == 3


def test_one_wild_time_splits_no_other_flow():
    packets = [(0, udp()), (1e6, udp(sport=1)), (1, udp()), (2, udp())]
    assert read(pcap(packets)).summary.flows == 2


def test_interfaces_may_disagree_about_the_time():
    blocks = [
        p.packet_block(udp(sport=number + 1), (p.START + 3600 * number + at) * 10**6, number)
        for at in range(5)
        for number in (0, 1)
    ]
    assert read(p.section() + p.interface() * 2 + b"".join(blocks)).sizes == [5, 5]


def test_flow_ids_differ_without_timestamps():
    blocks = [p.block(3, struct.pack("<I", len(x)) + x) for x in connection() * 3]
    assert read(p.section() + p.interface() + b"".join(blocks)).sizes == [6, 6, 6]


def test_a_full_table_keeps_confirmed_flows_through_a_flood():
    flood = [tcp("S", sport=port, src="10.9.9.9") for port in range(1, 2001)]
    whole = connection([b"a", b"b"])
    result = read(pcap(whole[:3] + flood + whole[3:]), max_flows=100)
    assert sorted(result.sizes) == [1] * 2000 + [8]
    assert result.summary.evicted_flows == 2001 - 100


def test_a_table_full_of_old_flows_still_takes_new_ones():
    old = [udp(sport=port) for port in range(1, 101) for _ in range(2)]
    new = zip(*(connection(sport=port) for port in (1001, 1002)), strict=True)
    assert read(pcap(old + [x for turn in new for x in turn]), max_flows=100).sizes.count(6) == 2


def test_a_full_pool_emits_the_oldest_heads_early_and_once():
    packets = [udp(sport=port) for port in range(1, 21)] + [udp(sport=1)]
    result = read(pcap(packets), pool_bytes=10 * 128)
    assert [record["src_port"] for record in result.records] == list(range(1, 21))
    assert (result.summary.early_heads, result.sizes) == (10, [1] * 20)


@pytest.mark.parametrize("limits", [{}, {"max_flows": 700, "pool_bytes": 150_000}])
def test_results_do_not_depend_on_the_seed_or_on_batches(limits):
    capture = b"".join(traffic.short_flows(9000, per_second=20))
    whole = read(capture, **limits)
    chunks = [capture[at : at + 9999] for at in range(0, len(capture), 9999)]
    assert whole == read(*chunks, batch_flows=7, **limits)
    if limits:
        assert whole.summary.early_heads and whole.summary.evicted_flows
    else:
        assert sorted(whole.sizes) == [2] * 4500 + [8] * 4500


def test_batches_are_bounded():
    stream = FlowStream(TrafficOptions(batch_flows=100))
    batches = [*stream.feed(b"".join(traffic.short_flows(1000))), *stream.finish()]
    assert max(map(len, batches)) <= 100


def test_records_have_suricatas_fields():
    dns = udp(sport=54585, src="192.168.1.52", dest="8.8.8.8")
    echo = p.ip(1, b"\x08" + bytes(7), "192.168.0.89", "192.168.0.1")
    rsvp = p.ip(46, bytes(8), "10.1.12.2", "10.1.12.1")
    first, second, third = read(pcap([(0.25, dns), echo, rsvp])).records
    assert first == {
        "timestamp": "2023-11-14T22:13:20.250000+0000",
        "proto": "UDP",
        "src_ip": "192.168.1.52",
        "src_port": 54585,
        "dest_ip": "8.8.8.8",
        "dest_port": 53,
        "flow_id": first["flow_id"],
        "community_id": "1:d/FP5EW3wiY1vCndhwleRRKHowQ=",
        "window": 0,
    }
    assert (second["icmp_type"], second["icmp_code"]) == (8, 0)
    assert second["community_id"] == "1:X0snYXpgwiv9TZtqg64sgzUn6Dk="
    assert (third["proto"], third["community_id"]) == ("RSVP", "1:KHlLkgoJW7ifUTyTSgyVfkFHzKw=")
    assert "src_port" not in second | third
    assert read(b"").records == []
