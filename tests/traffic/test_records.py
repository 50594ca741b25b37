"""Flow records: when they come, what they count, and their JSON."""

import polars as pl
import pytest

from oddflow.flow_json import flow_dicts
from oddflow.records import STATES, complete
from oddflow.traffic import totals
from tests.traffic import shorthand as p
from tests.traffic.reading import read
from tests.traffic.shorthand import CLIENT, SERVER, START, connection, dns, pcap, tcp, udp

OPENING = connection([b"hello"])[:4]  # the client's next byte is number 106


def timeline(packets):
    """The second, state and packets of each record, when the link is watched for a day."""
    frame = read(pcap([*packets, (86_400, udp(dport=9))])).frame.filter(pl.col("dest_port") != 9)
    seconds = (pl.col("time_ns") - START * 10**9) // 10**9
    return frame.select(seconds, "state", pl.col("pkts_toserver") + pl.col("pkts_toclient")).rows()


@pytest.mark.parametrize(
    ("packets", "expected"),
    [
        (connection(), [(5, "closed", 6)]),
        ([*OPENING, tcp("R")], [(5, "reset", 5)]),
        ([tcp("S"), tcp("RA", reply=True)], [(5, "reset", 2)]),
        ([dns("a.test"), dns("a.test", reply=True)], [(5, "closed", 2)]),
        ([tcp("S")], [(5, "open", 1), (120, "timeout", 1)]),
        (OPENING, [(5, "open", 4), (7440, "timeout", 4)]),
        (
            [(at, udp()) for at in (0, 10, 50, 90, 205)],
            [
                (5, "open", 1),
                (70, "open", 3),
                (150, "open", 4),
                (265, "open", 5),
                (325, "timeout", 5),
            ],
        ),
        (
            [tcp("S", seq=100), tcp("RA", reply=True), (3, OPENING[0]), *OPENING[1:]],
            [(6, "open", 6), (7443, "timeout", 6)],
        ),
    ],
)
def test_when_records_come(packets, expected):
    assert timeline(packets) == expected


def test_the_kernels_states_are_those_of_the_schema():
    assert [getattr(totals, state.upper()) for state in STATES] == list(range(len(STATES)))


def test_bytes_are_those_on_the_wire():
    capture = pcap(connection([bytes(100), bytes(1000)]), snap=60)
    (record,) = read(capture).last.to_dicts()
    assert (record["pkts_toserver"], record["bytes_toserver"]) == (5, 5 * 40 + 100)
    assert (record["pkts_toclient"], record["bytes_toclient"]) == (3, 3 * 40 + 1000)
    assert (record["end_ns"] - record["start_ns"], record["answered"]) == (7 * 10**6, True)


def bursts(packets):
    result = read(pcap(packets))
    assert result.summary.flows == 1
    return result.last.select("bursts", "burst_jitter").row(0)


@pytest.mark.parametrize(
    "send",
    [
        lambda number: tcp("PA", b"beat", seq=106 + 4 * number),
        lambda number: tcp("PA", b"k", seq=106 + number),
        lambda _: tcp("S"),
        lambda _: udp(),
        lambda _: p.ip(1, b"\x08" + bytes(7)),
    ],
    ids=["TCP", "single bytes", "SYN", "UDP", "ping"],
)
def test_a_client_that_sends_after_each_pause_has_bursts(send):
    assert bursts([(30 * at, send(at)) for at in range(11)]) == (10, 0)
    assert bursts([(0.5 * at, send(at)) for at in range(11)]) == (0, None)
    assert bursts([(at, send(at)) for at in (0, 10, 40, 50, 80)]) == (4, 1)


@pytest.mark.parametrize("data", [b"", b"\0"])
def test_keep_alives_make_one_connection_with_no_burst_and_no_window(data):
    probe = tcp("A", data, seq=105), tcp("A", reply=True)
    packets = OPENING + [(180 * at, packet) for at in range(1, 21) for packet in probe]
    assert bursts(packets) == (0, None)
    assert read(pcap(packets)).sizes == [4]


def test_neither_the_server_nor_a_udp_keep_alive_makes_a_burst():
    pushes = [(20 * at, packet) for at in range(1, 9) for packet in (udp(reply=True), udp(b"\xff"))]
    assert bursts([udp(), *pushes]) == (0, None)


def test_the_json_of_a_record_has_every_field_of_its_head():
    packets = [
        (0.25, p.ethernet(udp(), vlans=[5, 6])),
        p.ethernet(p.ip(1, b"\x03\x01" + bytes(6)), vlans=[7]),
        p.ethernet(p.ip(46, bytes(8))),
        p.ethernet(tcp("A", src="2001:db8::1", dest="::ffff:1.2.3.4")),
        p.ethernet(p.vxlan(p.ethernet(udp(sport=9)), vni=77)),
    ]
    result = read(pcap(packets, 1))
    flows = flow_dicts(result.last)
    assert len(flows) == len(packets)
    for head, flow in zip(result.records, flows, strict=True):
        counts = {"pkts_toserver": 1, "pkts_toclient": 0, "bytes_toclient": 0, "duration": 0}
        assert flow == head | counts | {
            key: flow[key] for key in ("bytes_toserver", "state", "ja4")
        }
    assert flow_dicts(result.last.clear()) == []


def test_the_json_of_a_log_keeps_any_name_as_text():
    name = 'a"b\\c\n\u2028é'
    row = {"start_ns": 0, "end_ns": 1_500_000_000, "proto": 6, "src_port": 1, "dest_port": 2}
    records = complete(pl.DataFrame([row | {"src_ip": CLIENT, "dest_ip": SERVER, "name": name}]))
    (flow,) = flow_dicts(records)
    assert (flow["name"], flow["duration"], flow["app_proto"]) == (name, 1.5, None)
    assert flow["timestamp"] == "1970-01-01T00:00:00.000000+0000"


def test_a_capture_of_one_direction_or_of_cut_packets_gets_a_note():
    packets = [x for port in range(2000, 2020) for x in connection([bytes(600)] * 2, sport=port)]
    assert read(pcap(packets)).summary.notes == read(pcap(packets, snap=512)).summary.notes == ()
    assert "cut to 128 bytes" in read(pcap(packets, snap=128)).summary.notes[0]
    for port_at in 20, 22:
        half = [packet for packet in packets if packet[port_at : port_at + 2] == (80).to_bytes(2)]
        result = read(pcap(half))
        assert "in one direction only" in result.summary.notes[0]
        assert result.last["answered"].all()
    scan = [tcp("S", b"data", dport=port) for port in range(1, 99)]
    result = read(pcap(scan * 2))
    assert not result.summary.notes and not result.last["answered"].any()
