"""A tap through slow workers, outages and floods. A pipe feeds it."""

import os
import time
from contextlib import contextmanager
from itertools import count

import pytest

from oddflow.errors import CaptureError
from oddflow.service.bus import UnavailableError
from oddflow.service.bus.members import taps_on
from oddflow.service.bus.memory import MemoryBus
from oddflow.service.bus.messages import Origin
from oddflow.service.bus.redis import RedisBus
from tests.packets import (
    CLIENT,
    SERVER,
    connection,
    ethernet,
    fragments,
    ip,
    pcap,
    tcp,
    udp,
)
from tests.service.doubles import SNAP_BYTES, PortModel, sample, worker_on
from tests.service.processes import wait_until
from tests.tap.rig import Collector, assert_balanced, datagram, finals, ports_of, tap_on

pytestmark = pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")


@pytest.fixture
def piped(tmp_path):
    @contextmanager
    def start(bus, **options):
        os.mkfifo(path := tmp_path / "pipe")
        with tap_on(bus, path, **options) as tap, path.open("wb") as pipe:

            def write(frames, **options):
                pipe.write(frames if isinstance(frames, bytes) else pcap(frames, **options))
                pipe.flush()

            tap.write, tap.close = write, pipe.close
            yield tap

    return start


def talks(ports, data=(b"request", b"reply")):
    return [ethernet(packet) for port in ports for packet in connection(port, data=data)]


def flood(syns, start=0.0):
    """SYNs within a second, of which every other is answered."""
    for number in range(syns):
        ends, at = (f"172.16.{number >> 8}.{number & 255}", SERVER), start + number / syns
        yield at, ethernet(ip(*ends, tcp(60000, 80, "S")))
        if number % 2:
            yield at, ethernet(ip(*ends[::-1], tcp(80, 60000, "SA", seq=1, ack=1001)))


def test_historic_packets_are_scored_though_their_time_stands_still(piped):
    with worker_on(bus := MemoryBus()), piped(bus) as tap:
        monitor = Collector(bus)
        for port in (1, 2):
            sent_at = time.monotonic()
            tap.write([datagram(port)])
            assert ports_of(monitor.wait_for(port))[-1] == port
            assert time.monotonic() - sent_at > 1.9
        tap.close()
        assert tap.result.result(60)["flows"] == tap.value("results_total") == 2
    assert {batch.origin for batch in monitor.batches} == {Origin.TAP}


def test_the_counters_add_up(piped):
    lone = ethernet(fragments(CLIENT, SERVER, udp(9, 9, bytes(64)), 32)[1])
    long = talks([3], [b"x"] * 3000)
    frames = [*talks([1, 2]), *long, datagram(4), datagram(4), ethernet(bytes(28), kind=0x806)]
    with worker_on(bus := MemoryBus()) as worker, piped(bus) as tap:
        tap.write([*frames, lone, (9, datagram(5))])
        tap.wait_for("results_total", 4)
        assert_balanced(value := tap.samples())
        assert (value("flows_total"), value("flows_open"), value("fragments_waiting")) == (5, 1, 1)
        assert value("packets_skipped_total", reason="duplicate") == 1
        tap.close()
        tap.result.result(60)
    assert_balanced(value := tap.samples())
    assert (value("results_total"), value("flows_open"), value("fragments_waiting")) == (5, 0, 0)
    scored = [sample(worker, "flows_scored_total", protocol=name) for name in ("TCP", "UDP")]
    assert scored == [3, 2]
    assert sample(worker, "windows_scored_total") == value("windows_total") > 0
    assert len(Collector(bus).records) == value("records_total") >= 5


def test_a_flood_is_shed_and_established_flows_are_scored(piped):
    bus, model = MemoryBus(), PortModel()
    model.gate.clear()
    with worker_on(bus, model), piped(bus, buffer_mib=1) as tap:
        for second in range(0, 12, 3):
            ports = range(100 * second + 1, 100 * second + 21)
            tap.write([*flood(5000, second), *((second + 1, frame) for frame in talks(ports))])
        tap.write([(200, datagram(9999))])
        wait_until(lambda: tap.value("flows_dropped_total", reason="shed"), 60)
        model.gate.set()
        tap.close()
        tap.result.result(60)
    flows = finals((monitor := Collector(bus)).flows)
    assert (flows["packets"] == 8).sum() == 80
    assert_balanced(value := tap.samples())
    assert value("results_total") == len(flows) < value("flows_total") == 5081
    assert value("flows_waiting") == value("flows_open") == value("tap_warning") == 0
    assert value("established_flows_shed_total") == 0
    assert len(monitor.records) + value("records_dropped_total") == value("records_total")


def test_a_stopping_tap_gives_up_on_a_flood_but_not_on_established_flows(piped, monkeypatch):
    monkeypatch.setattr("oddflow.service.capture.tap.FLUSH_SECONDS", 0)
    monkeypatch.setattr("oddflow.service.capture.buffer.ATTEMPTS_IN_FLIGHT", (1, 1))
    bus, model = MemoryBus(lease=3), PortModel()
    model.gate.clear()
    with worker_on(bus, model), piped(bus) as tap:
        tap.write([*flood(10_000), *((1, frame) for frame in talks(range(1, 21)))])
        tap.wait_for("flows_total", 10_020)
        tap.stop.set()
        wait_until(lambda: tap.value("flows_dropped_total", reason="shed"), 60)
        model.gate.set()
        tap.end()
    assert (finals(Collector(bus).at_rest())["packets"] == 8).sum() == 20
    assert tap.value("established_flows_shed_total") == tap.value("flows_open") == 0


def test_established_flows_and_records_are_shed_last_and_counted(piped, monkeypatch):
    monkeypatch.setattr("oddflow.service.capture.tap.FLUSH_SECONDS", 0)
    with piped(MemoryBus(max_messages=0), buffer_mib=1) as tap:
        rounds = count()

        def is_shedding():
            """The sender holds a batch of any size, so no fixed input is sure to overflow."""
            number = next(rounds)
            ports = range(1000 * (number % 60) + 1, 1000 * (number % 60) + 1001)
            tap.write((10 * number, frame) for frame in talks(ports))
            shed = tap.value("records_dropped_total", reason="shed")
            return shed and tap.value("established_flows_shed_total")

        wait_until(is_shedding, 60)
        tap.close()


def test_records_need_no_worker_and_a_quiet_tap_still_tells_the_time(piped):
    with piped(bus := MemoryBus(lease=1), sensor_name="dmz") as tap:
        monitor = Collector(bus)
        assert wait_until(lambda: taps_on(bus))[0].last_packet_at is None
        tap.write([*talks([1]), (10, datagram(2))])
        (record,) = wait_until(lambda: monitor.records.to_dicts())
        assert (record["src_port"], record["state"]) == (1, "closed")

        def quiet_times():
            times = {b.time_ns for b in monitor.record_batches if b.records.is_empty()}
            return len([time_ns for time_ns in times if time_ns > record["time_ns"]]) > 1

        wait_until(quiet_times)
        (status,) = taps_on(bus)
        assert status.idle_seconds == pytest.approx(time.time() - status.last_packet_at, abs=2)
        assert {status.sensor} == {batch.sensor for batch in monitor.received} == {"dmz"}


def test_what_redis_loses_before_the_monitor_has_it_is_counted(piped, own_redis):
    with worker_on(bus := RedisBus(own_redis.url, lease=1)), piped(bus) as tap:
        monitor = Collector(bus)
        tap.write([*talks(range(1, 4)), (10, ethernet(bytes(28), kind=0x806))])
        wait_until(lambda: len(monitor.flows) == len(monitor.records) == 3)
        tap.write([*((20, frame) for frame in talks(range(4, 9))), (30, talks([9])[0])])
        tap.wait_for("results_total", 9)
        own_redis.run("FLUSHALL")
        tap.wait_for("results_lost_total", 6)
        assert tap.value("records_dropped_total", reason="lost") == 5


def test_it_reads_through_an_outage_and_loses_nothing(piped, own_redis):
    bus = RedisBus(own_redis.url, lease=1)
    own_redis.stop()
    model = PortModel()
    with piped(bus) as tap:
        tap.write(talks(range(1, 11)))
        tap.wait_for("flows_waiting", 10)
        own_redis.start()
        model.gate.clear()
        with worker_on(bus, model):
            wait_until(lambda: model.calls)
            own_redis.stop()  # with a batch that is not finished
            model.gate.set()
            tap.write((1, frame) for frame in talks(range(11, 21)))
            tap.wait_for("flows_waiting", 20)
            own_redis.start()
            tap.wait_for("results_total", 20)
    assert ports_of(Collector(bus).flows) == list(range(1, 21))
    assert_balanced(tap.samples())


def test_it_gives_up_only_if_told_to(piped):
    with piped(MemoryBus(), patience=0.2) as tap, pytest.raises(UnavailableError, match="worker"):
        tap.result.result(60)


def test_it_goes_on_after_a_dead_letter(piped):
    with worker_on(bus := MemoryBus(lease=1), PortModel(fails_on=13)), piped(bus) as tap:
        tap.write(talks([13]))
        tap.wait_for("flows_dropped_total", 1, reason="set_aside")
        tap.write(talks([14]))
        tap.wait_for("results_total", 1)
        assert_balanced(tap.samples())


def test_flows_before_damage_are_scored_and_the_pipe_is_named(piped):
    with worker_on(bus := MemoryBus()), piped(bus) as tap:
        tap.write(pcap([datagram(1)]) + b"\xff" * 64)
        with pytest.raises(CaptureError, match="pipe: "):
            tap.result.result(60)
        assert ports_of(finals(Collector(bus).at_rest())) == [1]


@pytest.mark.parametrize("side", [CLIENT, SERVER])
def test_one_direction_is_warned_of_once_until_it_is_mended(piped, caplog, side):
    sender = bytes(map(int, side.split(".")))
    with worker_on(bus := MemoryBus(lease=1)), piped(bus) as tap:
        tap.write([*(f for f in talks(range(1, 61)) if f[26:30] == sender), (5, datagram(1))])
        tap.wait_for("tap_warning", 1, kind="one_direction")
        wait_until(lambda: any("one_direction" in status.warnings for status in taps_on(bus)))
        tap.write((6, frame) for frame in talks(range(100, 300)))
        tap.wait_for("tap_warning", 0)
    assert caplog.text.count("one direction only") == 1


def test_scans_are_not_one_direction(piped):
    probes = [("S", b""), ("A", b""), ("FPU", b""), ("SA", b""), ("PA", b"junk"), ("S", b"junk")]
    frames = [
        (turn / 10, ethernet(ip(CLIENT, SERVER, tcp(kind, port, flags, data))))
        for turn in range(3)
        for kind, (flags, data) in enumerate(probes, 1)
        for port in range(2000, 2100)
    ]
    with worker_on(bus := MemoryBus()), piped(bus) as tap:
        tap.write(frames)
        tap.close()
        assert tap.result.result(60)["flows"] == 600
    assert tap.value("tap_warning") == 0


@pytest.mark.parametrize(("snap", "warned"), [(96, 1), (SNAP_BYTES + 14, 0)])
def test_a_snap_length_below_the_models_is_warned_of(piped, caplog, snap, warned):
    with worker_on(bus := MemoryBus()), piped(bus) as tap:
        tap.write(talks(range(1, 21), [bytes(500), b"reply"]), snap=snap)
        tap.wait_for("results_total", 20)
        tap.end()
    assert tap.value("tap_warning", kind="truncated") == warned
    assert caplog.text.count(f"cut to {snap - 14} bytes") == warned
