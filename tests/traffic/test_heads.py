"""When a head comes out, time that passes without packets, and later windows."""

import numpy as np
import pytest

from oddflow.traffic.heads import Heads
from oddflow.traffic.options import TrafficOptions
from oddflow.traffic.stream import FlowStream
from tests.traffic import shorthand as p
from tests.traffic.reading import read
from tests.traffic.shorthand import START, connection, pcap, tcp, udp


class Tap:
    def __init__(self, **options):
        self.stream = FlowStream(TrafficOptions(deduplicate=False, **options))
        list(self.stream.feed(pcap([])))

    def send(self, *timed):
        return self._seen(self.stream.feed(pcap(timed)[24:]))

    def wait(self, seconds):
        return self._seen(self.stream.advance(START * 10**9 + round(seconds * 1e9)))

    @staticmethod
    def _seen(batches):
        return Heads.concat(list(batches)).flows["packets"].tolist()


def test_a_lone_packet_comes_out_after_two_seconds_and_never_again():
    tap = Tap()
    assert tap.wait(5000) == tap.send((0, udp())) == tap.wait(1.99) == []
    assert tap.wait(2) == [1]
    assert tap.send((3, udp())) == tap.wait(120) == tap.wait(1000) == []
    assert tap.stream.summary().flows == 1
    assert tap.stream.last_ns == (START + 3) * 10**9


def test_packets_that_trickle_do_not_put_off_the_head():
    assert read(pcap([(0.9 * at, udp()) for at in range(8)])).sizes == [3]


def test_a_head_has_two_seconds_of_packets_though_the_clock_stands():
    packets = [(50, udp(sport=1)), *[(0.9 * at, udp()) for at in range(8)]]
    assert sorted(read(pcap(packets)).sizes) == [1, 3]


def test_a_head_that_is_done_in_time_comes_once():
    tap = Tap()
    assert tap.send(*connection()) == [6]
    assert tap.wait(100) == tap.wait(200) == []


def test_packets_may_be_a_little_older_than_the_time_given():
    tap = Tap()
    tap.send((0, udp()))
    assert tap.wait(1) == tap.send((0.5, udp()), (0.6, udp(sport=1))) == []
    assert tap.wait(3) == [2, 1]


@pytest.mark.parametrize("step", [-1e6, -3600, -60, -5, 5, 60, 3600, 1e6])
def test_a_step_of_the_wall_clock_delays_no_first_score(step):
    tap = Tap()
    tap.send((0, udp()))
    seen = tap.wait(0.1) + tap.wait(step) + tap.send((step, udp(sport=1)))
    for tenth in range(1, 24):
        seen += tap.wait(step + tenth / 10)
    assert len(seen) == 2
    for second in range(3, 250):
        tap.wait(step + second)
    assert tap.stream.summary().flows == 2


def test_a_lone_fragment_falls_due_on_a_silent_link():
    tap = Tap()
    first, second = p.fragments(p.udp_segment(bytes(100), 1, 2), 64)
    tap.send((0, second))
    tap.wait(59)
    assert tap.stream.summary().skipped == {}
    tap.wait(61)
    assert tap.stream.summary().skipped == {"lone_fragment": 1}
    tap.send((59.9, first))
    assert tap.wait(64) == [1]


@pytest.mark.parametrize(
    ("packets", "answered"),
    [
        ([tcp("S")], False),
        ([tcp("S"), tcp("RA", reply=True)] * 2, False),
        ([tcp("A"), tcp("R", reply=True)], False),
        ([tcp("R", reply=True)], False),
        ([udp(), udp()], False),
        ([tcp("S"), tcp("SA", reply=True), tcp("R")], True),
        ([tcp("S"), tcp("A", reply=True), tcp("R")], True),
        ([tcp("PA", b"a"), tcp("PA", b"b", reply=True), tcp("R", reply=True)], True),
        ([tcp("PA", b"b", reply=True)], True),
        ([udp(), udp(reply=True)], True),
    ],
)
def test_answered_means_more_than_a_refusal(packets, answered):
    assert read(pcap(packets)).heads.flows["answered"].tolist() == [answered]


def window_starts(packets, **options):
    """In milliseconds, which is the index of a packet that has no time of its own."""
    flows = read(pcap(packets), **options).heads.flows
    assert flows["window"].tolist() == list(range(len(flows)))
    return ((flows["start_ns"][1:] - START * 10**9) // 10**6).tolist()


def test_windows_grow_further_apart():
    assert window_starts([udp()] * 3000) == [12, 68, 268, 1044]
    assert window_starts([udp()] * 3000, windows=False) == []


def test_only_a_full_window_comes_out():
    assert window_starts([udp()] * 19) == window_starts(connection([b"x"] * 16)) == []
    assert window_starts(connection([b"x"] * 17)) == [12]


def test_bare_acks_are_in_no_window():
    result = read(pcap([tcp("PA", b"data"), tcp("A", reply=True)] * 20))
    assert result.column("payload", 1) == [4] * 8
    assert window_starts([tcp("A"), tcp("A", reply=True)] * 100) == []


def test_an_early_head_brings_no_window_forward():
    packets = [udp(), *[udp(sport=1, data=bytes(200))] * 8, *[udp()] * 19]
    result = read(pcap(packets), pool_bytes=21 * 128)
    assert result.sizes == [1, 8, 8]
    assert result.heads.flows["start_ns"][2] == START * 10**9 + (8 + 12) * 10**6


def test_an_active_flow_has_a_window_every_minute():
    starts = window_starts([(at / 2, udp()) for at in range(7200)])
    assert np.diff([*starts, 3_600_000]).max() <= 60_000
    assert len(starts) < 66


def test_window_numbers_start_again_when_they_run_out():
    one = np.frombuffer(pcap([udp()])[24:], np.uint8)
    records = np.tile(one, (8 * 65_545, 1))
    records[:, :4] = (START + 60 * np.arange(len(records), dtype="<u4"))[:, None].view(np.uint8)
    stream = FlowStream(TrafficOptions(deduplicate=False))
    numbers = Heads.concat(list(stream.feed(pcap([]) + records.tobytes()))).flows["window"]
    assert numbers[65_534:65_538].tolist() == [65_534, 65_535, 7, 8]


def test_data_after_a_reset_is_still_looked_at():
    assert window_starts([*connection()[:3], tcp("R"), *[tcp("PA", b"xy")] * 16]) == [12]


def test_windows_give_way_before_heads():
    packets = [udp()] * 19 + [udp(sport=port) for port in range(1, 9)] + [udp()]
    summary = read(pcap(packets), pool_bytes=10 * 128).summary
    assert (summary.lost_windows, summary.windows, summary.early_heads) == (1, 0, 0)


def test_a_flood_does_not_hide_every_window():
    flood = [tcp("S", sport=port, src="10.9.9.9") for port in range(1, 2001)]
    packets = [udp()] * 14 + flood + [udp()] * 6
    summary = read(pcap(packets), pool_bytes=1024 * 128).summary
    assert summary.early_heads and summary.windows == 1
