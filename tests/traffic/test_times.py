"""Packet times that are wild, step back, or come from clocks that disagree."""

import pytest

from tests.traffic import shorthand as p
from tests.traffic.reading import read, stream_for
from tests.traffic.shorthand import START, connection, pcap, udp

YEAR = 365 * 86_400


@pytest.mark.parametrize("wild", [76 * YEAR, 3600, -3600, -START])
@pytest.mark.parametrize("places", [[0], [1], [20], [20, 21, 22], [5, 30], [38]])
def test_a_wild_time_dates_nothing_else(wild, places):
    packets = [(wild if at in places else at / 10, udp(sport=at % 4 + 1)) for at in range(40)]
    result = read(pcap(packets))
    assert result == read(pcap([]), *(pcap([packet])[24:] for packet in packets))
    if places == [0] and wild < 0:  # nothing tells it from a packet before a silence
        result.frame = result.frame.filter(result.frame["start_ns"] >= START * 10**9)
    else:
        assert result.summary.notes[0].endswith(f"that of the packet before: {len(places)}")
    assert len(result.last) == 4
    for column in "time_ns", "start_ns", "end_ns":
        assert result.frame[column].is_between(START * 10**9, (START + 4) * 10**9).all()


def test_a_last_packet_cannot_prove_a_silence_of_years():
    def last_time(seconds):
        return read(pcap([(0, udp()), (1, udp()), (seconds, udp(sport=1))])).frame["time_ns"][-1]

    assert last_time(76 * YEAR) == (START + 1) * 10**9
    assert last_time(86_400) == (START + 86_400) * 10**9


def test_a_real_silence_passes_in_full():
    result = read(pcap([(600 * at, udp(dport=9)) for at in range(30)]))
    timeouts = result.frame.filter(state="timeout")
    assert (timeouts["time_ns"] - timeouts["end_ns"]).to_list() == [120 * 10**9 + 1] * 29
    assert result.summary.notes == ()


def test_flows_still_idle_out_after_time_steps_back():
    packets = [(9999, udp())] * 2 + [(at, udp(sport=at + 1)) for at in range(0, 400, 10)]
    last = read(pcap(packets)).last
    assert last["start_ns"][0] == START * 10**9
    assert (last["state"] == "timeout").sum() == 1 + 27


def test_time_that_is_told_releases_the_packets_after_a_jump():
    stream = stream_for()
    assert not list(stream.feed(pcap([(0, udp()), (1, udp()), (900, udp(sport=1))])))
    assert (stream.last_ns, stream.summary().packets) == ((START + 900) * 10**9, 3)
    assert sum(map(len, stream.advance(stream.last_ns + 2 * 10**9))) == 2
    assert stream.time_ns == (START + 902) * 10**9


@pytest.mark.parametrize("skew", [121, -121, 30, 3600])
def test_interfaces_whose_clocks_disagree_split_no_flow_and_get_a_note(skew):
    packets = [packet for port in range(2000, 2020) for packet in connection([b"a"], sport=port)]
    blocks = []
    for at, packet in enumerate(packets):
        from_server = int(packet[20:22] == (80).to_bytes(2))
        ticks = (START + skew * from_server) * 10**6 + 1000 * at
        blocks.append(p.packet_block(packet, ticks, from_server))
    summary = read(p.section() + p.interface() * 2 + b"".join(blocks)).summary
    assert summary.flows == 20
    (note,) = summary.notes
    assert note.startswith(f"the clock of interface {int(skew > 0)} is {abs(skew):,} s ahead")
