"""A tap through slow workers, outages, floods and new models. A pipe feeds it."""

import os
import time
from contextlib import contextmanager

import pytest

from oddflow.errors import CaptureError
from oddflow.service.bus import Queue, UnavailableError
from oddflow.service.bus.findings import Origin
from oddflow.service.bus.memory import MemoryBus
from oddflow.service.bus.redis import RedisBus
from oddflow.service.bus.taps import taps_on
from oddflow.traffic.heads import PROVISIONAL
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
from tests.tap.rig import Findings, assert_balanced, datagram, finals, ports_of, tap_on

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


def flood(count, start=0.0):
    """SYNs within a second, of which every other is answered."""
    for number in range(count):
        ends, at = (f"172.16.{number >> 8}.{number & 255}", SERVER), start + number / count
        yield at, ethernet(ip(*ends, tcp(60000, 80, "S")))
        if number % 2:
            yield at, ethernet(ip(*ends[::-1], tcp(80, 60000, "SA", seq=1, ack=1001)))


def test_historic_packets_get_a_first_score_though_their_time_stands_still(piped):
    with worker_on(bus := MemoryBus()), piped(bus) as tap:
        findings = Findings(bus)
        for port in (1, 2):
            sent_at = time.monotonic()
            tap.write([datagram(port)])
            assert findings.wait_for(port)["stage"].tolist() == [PROVISIONAL] * port
            assert time.monotonic() - sent_at > 1.9
        tap.close()
        assert tap.result.result(60)["flows"] == tap.value("results_total") == 2
    assert {batch.origin for batch in findings.batches} == {Origin.TAP}


def test_the_books_balance(piped):
    lone = ethernet(fragments(CLIENT, SERVER, udp(9, 9, bytes(64)), 32)[1])
    long = talks([3], [b"x"] * 3000)
    frames = [*talks([1, 2]), *long, datagram(4), datagram(4), ethernet(bytes(28), kind=0x806)]
    with worker_on(bus := MemoryBus()) as worker, piped(bus) as tap:
        tap.write([*frames, lone, (9, datagram(5))])
        tap.wait_for("results_total", 3)
        assert_balanced(value := tap.samples())
        assert (value("flows_total"), value("flows_open"), value("fragments_waiting")) == (5, 2, 1)
        assert value("packets_skipped_total", reason="duplicate") == 1
        tap.close()
        tap.result.result(60)
    assert_balanced(value := tap.samples())
    assert (value("results_total"), value("flows_open"), value("fragments_waiting")) == (5, 0, 0)
    scored = [sample(worker, "flows_scored_total", protocol=name) for name in ("TCP", "UDP")]
    assert scored == [3, 2]
    for kind in ("provisional", "windows"):
        assert sample(worker, f"{kind}_scored_total") == value(f"{kind}_total") > 0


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
    flows = finals(Findings(bus).flows)
    assert (flows["packets"] == 8).sum() == 80
    assert_balanced(value := tap.samples())
    assert value("results_total") == len(flows) < value("flows_total") == 5081
    assert value("flows_waiting") == value("flows_open") == value("tap_warning") == 0
    assert value("established_flows_shed_total") == 0


def test_a_stopping_tap_gives_up_on_a_flood_but_not_on_established_flows(piped, monkeypatch):
    monkeypatch.setattr("oddflow.service.capture.live.FLUSH_SECONDS", 0)
    monkeypatch.setattr("oddflow.service.capture.sender.ATTEMPTS_BATCHES", 1)
    bus, model = MemoryBus(lease=3), PortModel()
    model.gate.clear()
    with worker_on(bus, model), piped(bus) as tap:
        tap.write([*flood(10_000), *((1, frame) for frame in talks(range(1, 21)))])
        tap.wait_for("flows_total", 10_020)
        tap.stop.set()
        wait_until(lambda: tap.value("flows_dropped_total", reason="shed"), 60)
        model.gate.set()
        tap.end()
    assert (finals(Findings(bus).at_rest())["packets"] == 8).sum() == 20
    assert tap.value("established_flows_shed_total") == tap.value("flows_open") == 0


def test_provisional_heads_give_way_before_final_ones(piped):
    open_flows = [frame for port in range(1000, 2000) for frame in talks([port])[:5]]
    with piped(MemoryBus(), buffer_mib=1) as tap:
        tap.write(talks(range(1, 1000)))
        tap.write([*((8, frame) for frame in open_flows), (11, datagram(9999))])
        wait_until(lambda: tap.value("provisional_dropped_total", reason="shed"), 60)
        assert (tap.value("flows_dropped_total"), tap.value("flows_waiting")) == (0, 999)
        tap.write((12, frame) for frame in talks(range(3000, 5000)))
        wait_until(lambda: tap.value("established_flows_shed_total"), 60)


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
    assert ports_of(Findings(bus).flows) == list(range(1, 21))
    assert_balanced(tap.samples())


def test_it_gives_up_only_if_told_to(piped):
    with piped(MemoryBus(), patience=0.2) as tap, pytest.raises(UnavailableError, match="worker"):
        tap.result.result(60)


def test_it_goes_on_after_a_batch_is_set_aside(piped):
    with worker_on(bus := MemoryBus(lease=1), PortModel(fails_on=13)), piped(bus) as tap:
        tap.write(talks([13]))
        tap.wait_for("flows_dropped_total", 1, reason="set_aside")
        tap.write(talks([14]))
        tap.wait_for("results_total", 1)
        assert_balanced(tap.samples())


def test_a_model_that_needs_more_bytes_loses_no_flow(piped):
    request = bytes(range(200)) * 5
    with worker_on(bus := MemoryBus(lease=30)):
        (status,) = bus.members()
    with piped(bus) as tap:
        bus.announce("old", status)  # ready, and too slow to take anything
        tap.write([*talks([1], [request, b"reply"]), *talks([2], [request])[:4]])
        wait_until(lambda: bus.depths()[Queue.TAP])
        with worker_on(bus, PortModel(snap_bytes=SNAP_BYTES * 5)):
            tap.wait_for("results_total", 1)
            tap.close()
            tap.result.result(60)
    findings = Findings(bus)
    assert ports_of(finals(findings.flows)) == [1, 2]
    assert {batch.heads.packets["stored"].max() for batch in findings.batches} == {SNAP_BYTES * 5}
    assert tap.value("flows_dropped_total") == 0


def test_flows_before_damage_are_scored_and_the_pipe_is_named(piped):
    with worker_on(bus := MemoryBus()), piped(bus) as tap:
        tap.write(pcap([datagram(1)]) + b"\xff" * 64)
        with pytest.raises(CaptureError, match="pipe: "):
            tap.result.result(60)
        assert ports_of(finals(Findings(bus).at_rest())) == [1]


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
