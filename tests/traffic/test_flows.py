import random
import struct
from itertools import chain

import pytest

from tests.traffic import shorthand as p
from tests.traffic.reading import read, stream_for
from tests.traffic.shorthand import CLIENT, SERVER, connection, dns, pcap, tcp, udp

REFUSED = [tcp("S", seq=1), tcp("RA", reply=True)]


def packets_by_flow(result):
    last = result.last.sort("time_ns", "start_ns")
    return (last["pkts_toserver"] + last["pkts_toclient"]).to_list()


@pytest.mark.parametrize(
    ("packets", "sizes"),
    [
        pytest.param(connection([b"x"] * 12), [18], id="long"),
        pytest.param([*connection(), tcp("FA", reply=True), tcp("A")], [8], id="late ACK"),
        pytest.param([*connection(), tcp("R")], [7], id="late RST"),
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
        pytest.param([(500, udp()), (501, udp()), (0, udp())], [1, 2], id="far back in time"),
        pytest.param([(5, udp()), (4, udp()), (6, udp())], [3], id="slightly back in time"),
        pytest.param([*connection(), (9, tcp("R"))], [6, 1], id="too late"),
        pytest.param([*connection()[:3], (2000, tcp("PA", b"hi"))], [4], id="silent"),
        pytest.param([*connection()[:3], (3000, tcp("PA", b"hi"))], [3, 1], id="silent too long"),
        pytest.param([*connection()[:3], (7200, tcp("A", b"k", seq=100))], [4], id="keep-alive"),
        pytest.param([*connection()[:3], (8000, tcp("A"))], [3, 1], id="keep-alive too late"),
        pytest.param([*connection()[:3], (200, tcp("S", seq=100))], [3, 1], id="silent, reused"),
    ],
)
def test_where_flows_begin_and_end(packets, sizes):
    assert packets_by_flow(read(pcap(packets))) == sizes


@pytest.mark.parametrize(
    ("packets", "from_server"),
    [
        (connection(sport=80, dport=40000)[:2], [0, 1]),
        (connection(sport=80, dport=40000)[1:3], [1, 0]),
        (connection()[1::-1], [1, 0]),
        ([tcp("A", reply=True), tcp("A")], [1, 0]),
        ([tcp("PA", b"data", dport=8080, sport=1500, reply=True)], [1]),
        ([tcp("A", sport=1500, reply=True), tcp("A", sport=1500)], [1, 0]),
        ([tcp("A", sport=20, dport=40000)], [0]),
        ([dns("example.com", reply=True)], [1]),
        ([dns("example.com", reply=True, sport=53)], [1]),
        ([udp(b"\x24" + bytes(47), dport=123, reply=True)], [1]),
        ([udp(dport=443, reply=True), udp(dport=443)], [1, 0]),
        ([udp(sport=123, dport=54415, dest="10.0.0.127")] * 3, [0, 0, 0]),  # the broadcast of a /25
        ([udp(sport=123, dport=123), udp(sport=123, dport=123, reply=True)], [0, 1]),
        ([udp(sport=700, dport=1048)], [0]),
        ([udp(sport=1900, dport=40000, dest="239.255.255.250")], [0]),
        ([p.ip(1, bytes(8), SERVER, CLIENT), p.ip(1, b"\x08" + bytes(7))], [1, 0]),
    ],
)
def test_the_source_is_the_side_that_opened_the_flow(packets, from_server):
    result = read(pcap(packets))
    assert (result.records[0]["src_ip"], result.column("from_server")) == (CLIENT, from_server)


@pytest.mark.parametrize("source", [53, 80, 123, 443])
@pytest.mark.parametrize(
    ("probe", "ports"),
    [
        (lambda **ports: [udp(b"", **ports)] * 2, [2000, 50000]),
        (lambda **ports: [udp(b"\x06probe", **ports)], [2000, 50000]),
        (lambda **ports: [tcp("S", **ports), tcp("RA", reply=True, **ports)], [2000, 50000]),
        (lambda **ports: [tcp("FPU", **ports), tcp("RA", reply=True, **ports)], [2000, 50000]),
        (lambda **ports: [tcp("A", **ports), tcp("R", reply=True, **ports)], [1000, 2000]),
    ],
)
def test_a_scanner_is_the_source_whatever_its_port(source, probe, ports):
    result = read(pcap([packet for port in ports for packet in probe(sport=source, dport=port)]))
    assert result.last.select("src_ip", "dest_port").rows() == [(CLIENT, port) for port in ports]


@pytest.mark.parametrize(
    ("packets", "midstream"),
    [
        (connection(), False),
        (connection()[1::-1], False),
        (connection()[1:], True),
        (connection([b"a", b"b"])[4:], True),
        ([tcp("FPU")], False),
        ([udp(), udp(reply=True)], False),
        ([udp(dport=443, reply=True), udp(dport=443)], True),
        ([dns("example.com", reply=True)], True),
    ],
)
def test_a_flow_whose_opening_was_missed_says_so(packets, midstream):
    result = read(pcap(packets))
    assert result.last["midstream"].to_list() == [midstream]
    assert result.records[0].get("midstream", False) == midstream


def lookup(name, at):
    steps = [(False, 1), (False, 28), (True, 1), (True, 28)]  # of both kinds of address at once
    return [(at, dns(name, reply, ident=kind, kind=kind)) for reply, kind in steps]


@pytest.mark.parametrize(("second", "at"), [("a.test", 25), ("b.test", 25), ("b.test", 0.1)])
def test_lookups_from_one_port_are_flows_of_their_own(second, at):
    assert read(pcap(lookup("a.test", 0) + lookup(second, at))).sizes == [4, 4]


def test_each_query_of_a_tunnel_from_one_port_is_seen_with_its_own_reply():
    names = [f"{'x' * 60}.{number:04}.t.test" for number in range(50)]
    result = read(pcap([dns(name, reply) for reply in (False, True) for name in names]))
    assert result.last.select("pkts_toserver", "pkts_toclient").rows() == [(1, 1)] * 50


@pytest.mark.parametrize(
    "packets",
    [
        [dns("Example.COM"), dns("example.com", reply=True)],
        [(0, dns("a.test")), (5, dns("a.test")), (15, dns("a.test")), dns("a.test", reply=True)],
        [udp(random.Random(seed).randbytes(80)) for seed in range(30)],
    ],
    ids=["another case", "asked again", "no DNS at all"],
)
def test_what_stays_one_flow_on_the_dns_port(packets):
    assert packets_by_flow(read(pcap(packets))) == [len(packets)]


def test_each_dhcp_client_has_a_flow_of_its_own():
    def message(client):
        body = b"\1\1\6\0" + bytes(24) + client.to_bytes(6) + bytes(202) + b"\x63\x82\x53\x63"
        return udp(body, 68, 67, src="0.0.0.0", dest="255.255.255.255")

    assert read(pcap([message(client) for client in range(20)] * 2)).sizes == [2] * 20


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
    assert packets_by_flow(read(pcap(packets))) == [2] * 3000


@pytest.mark.parametrize(
    "packets",
    [
        [udp()] * 8,
        connection(),
        [*connection()[:3], tcp("R")],
        [(0, udp()), (1, udp(sport=1)), (2, udp(sport=1))],
    ],
)
def test_a_head_comes_out_as_soon_as_it_is_due(packets):
    assert sum(map(len, stream_for().feed(pcap(packets)))) == 1


def test_flow_ids_differ_without_timestamps():
    blocks = [p.block(3, struct.pack("<I", len(x)) + x) for x in connection() * 3]
    assert read(p.section() + p.interface() + b"".join(blocks)).sizes == [6, 6, 6]


def test_a_full_table_keeps_confirmed_flows_through_a_flood():
    flood = [tcp("S", sport=port, src="10.9.9.9") for port in range(1, 2001)]
    whole = connection([b"a", b"b"])
    result = read(pcap(whole[:3] + flood + whole[3:]), max_flows=100)
    assert sorted(packets_by_flow(result)) == [1] * 2000 + [8]
    assert result.summary.evicted_flows == (result.last["state"] == "evicted").sum() == 2001 - 100


def test_silent_connections_give_way_to_active_ones_but_not_to_a_flood():
    silent = [packet for port in range(1, 51) for packet in connection(sport=port)[:3]]
    later = [(200, udp(sport=port)) for port in range(1, 61) for _ in range(2)]
    result = read(pcap(silent + later), max_flows=100)
    assert result.last.filter(state="evicted")["proto"].to_list() == [6] * 10
    assert not result.summary.evicted_flows
    flood = [(200, tcp("S", sport=port, src="10.9.9.9")) for port in range(1, 501)]
    evicted = read(pcap(silent + flood), max_flows=100).last.filter(state="evicted")
    assert set(evicted["src_ip"]) == {"10.9.9.9"}


def test_a_table_full_of_old_flows_still_takes_new_ones():
    old = [udp(sport=port) for port in range(1, 101) for _ in range(2)]
    new = zip(*(connection(sport=port) for port in (1001, 1002)), strict=True)
    assert read(pcap(old + [x for turn in new for x in turn]), max_flows=100).sizes.count(6) == 2


def test_a_full_pool_emits_the_oldest_heads_early_and_once():
    packets = [udp(sport=port) for port in range(1, 21)] + [udp(sport=1)]
    result = read(pcap(packets), pool_bytes=10 * 128)
    assert [record["src_port"] for record in result.records] == list(range(1, 21))
    assert (result.summary.early_heads, result.sizes) == (10, [1] * 20)


@pytest.mark.parametrize("cells", range(300, 304))
def test_a_pool_that_has_grown_to_its_limit_goes_on(cells):
    packets = [udp(bytes(500), sport=port) for port in range(1, 201)]
    assert read(pcap(packets), pool_bytes=cells * 128, snap_bytes=512).sizes == [1] * 200


@pytest.mark.parametrize("limits", [{}, {"max_flows": 700, "pool_bytes": 20_000}])
def test_results_do_not_depend_on_the_seed_or_on_batches(limits):
    packets = [udp(sport=port, dport=9) for port in range(1, 5001)] * 2
    random.Random(0).shuffle(packets)
    capture = pcap(packets)
    whole = read(capture, **limits)
    chunks = [capture[at : at + 9999] for at in range(0, len(capture), 9999)]
    assert whole == read(*chunks, batch_flows=7, **limits)
    if limits:
        assert whole.summary.early_heads and whole.summary.evicted_flows
    else:
        assert packets_by_flow(whole) == [2] * 5000


def test_batches_and_the_records_that_wait_are_bounded():
    stream, taken = stream_for(batch_flows=100), []
    packets = [udp(sport=port) for port in range(1, 9001)]
    for heads in chain(stream.feed(pcap(packets)), stream.finish()):
        assert len(heads) <= 100
        taken.append(len(stream.take_records()))
    assert max(*taken, stream.records_waiting) <= 4096


def test_records_have_suricatas_fields():
    query = udp(sport=54585, src="192.168.1.52", dest="8.8.8.8")
    echo = p.ip(1, b"\x08" + bytes(7), "192.168.0.89", "192.168.0.1")
    rsvp = p.ip(46, bytes(8), "10.1.12.2", "10.1.12.1")
    first, second, third = read(pcap([(0.25, query), echo, rsvp])).records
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
        "app_proto": None,
        "name": None,
    }
    assert (second["icmp_type"], second["icmp_code"]) == (8, 0)
    assert second["community_id"] == "1:X0snYXpgwiv9TZtqg64sgzUn6Dk="
    assert (third["proto"], third["community_id"]) == ("RSVP", "1:KHlLkgoJW7ifUTyTSgyVfkFHzKw=")
    assert "src_port" not in second | third
    assert read(b"").records == []
