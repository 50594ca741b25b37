"""A followed folder: nothing is read twice, and nothing is skipped."""

import bz2
import gzip
import json
import lzma
import os
import threading
from contextlib import suppress

import numpy as np
import polars as pl
import pytest
import zstandard

from oddflow.inputs import InputReader
from oddflow.records import SCHEMA
from oddflow.service.bus import Queue
from oddflow.service.bus.control import Quota
from oddflow.service.bus.memory import MemoryBus
from oddflow.service.bus.messages import Origin
from oddflow.service.bus.producer import Checkpoint
from oddflow.service.bus.redis import RedisBus
from oddflow.service.capture import capture_file, folder, follow, position
from oddflow.service.metrics import Metrics
from oddflow.settings import SettingsError
from oddflow.traffic import compression
from oddflow.traffic.heads import Heads
from oddflow.traffic.options import TrafficOptions
from oddflow.traffic.stream import FlowStream
from tests.alerts.scenes import probes
from tests.packets import CLIENT, RAW, SERVER, START, connection, ethernet, ip, pcap, pcapng, udp
from tests.service.doubles import PortModel, alerts_in, gateway_on, sample, worker_on
from tests.service.processes import wait_until
from tests.tap.rig import Collector, assert_balanced, datagram, ports_of, tap_on

OPTIONS = TrafficOptions(records=True)


@pytest.fixture
def captures(tmp_path):
    (path := tmp_path / "captures").mkdir()
    return path


@pytest.fixture
def no_waits(monkeypatch):
    monkeypatch.setattr(folder, "LOOK_SECONDS", 0)
    monkeypatch.setattr(folder, "LOOK_SECONDS_PER_FILE", 0)
    monkeypatch.setattr(capture_file, "GROWING_SECONDS", 0)
    monkeypatch.setattr(follow, "STEP_SECONDS", 0)
    monkeypatch.setattr(follow, "SEGMENT_SECONDS", 0.002)
    monkeypatch.setattr(follow, "SETTLE_NS", ())


@pytest.fixture
def start(captures, no_waits):
    """Starts a `Run`, as a new process would."""
    runs = []

    def make(**options):
        runs.append(Run(captures, **options))
        return runs[-1]

    yield make
    for run in runs:
        run.kill()


@pytest.fixture
def bytes_read(monkeypatch):
    sizes, pread = [], os.pread

    def counted(*args):
        sizes.append(len(chunk := pread(*args)))
        return chunk

    monkeypatch.setattr(os, "pread", counted)
    return sizes


class PausedError(Exception):
    pass


class Run:
    """The source alone. The test stands for the monitor, which `stores` each segment or none."""

    def __init__(self, path, stores=True):
        self.metrics = Metrics(MemoryBus())
        self.source = follow.Follower(path, path.parent, self.metrics, OPTIONS)
        self.stream, self.stopped = FlowStream(OPTIONS), threading.Event()
        self.stores, self.segments = stores, []
        self._keep(self.source.recall(self.stream, self.stopped))
        self._before = self.stream.summary().packets

    def read(self, quota=None):
        """Until there is nothing more to read now. Returns how many packets it has read in all."""
        idle_rounds, packets = 0, -1

        def ask_quota():
            nonlocal idle_rounds, packets
            before, packets = packets, self.stream.summary().packets
            idle_rounds = 0 if packets > before or self.source._folder.busy else idle_rounds + 1
            if idle_rounds > 3:
                raise PausedError
            return quota and quota()

        with suppress(PausedError):
            self._keep(self.source.segments(self.stream, self.stopped, ask_quota))
        return packets - self._before

    def stop(self):
        """Returns the flows' source ports, in the order in which they were opened."""
        self.stopped.set()
        self.read()
        self.source.close()
        flows = Heads.concat([segment.heads for segment in self.segments]).flows
        return flows["src_port"][np.argsort(flows["flow_id"] & 0xFFFFFFFF)].tolist()

    def kill(self):
        self.source._folder.close()
        self.source._file.close()

    def _keep(self, segments):
        for segment in segments:
            self.segments.append(segment)
            if self.stores:
                segment.checkpoint.stored()


def numbered(*ports):
    """One packet from each port, at that many milliseconds."""
    return [(port / 1000, datagram(port)) for port in ports]


def long_day():
    """Connections that overlap, and outlast files, for longer than is read again."""
    return sorted(
        (7 * port + 1.5 * step, ethernet(packet))
        for port in range(1, 120)
        for step, packet in enumerate(connection(port, data=[b"a", b"b"])[: 8 if port % 3 else 3])
    )


def assert_as_read_at_once(segments, captures):
    heads, records = zip(*InputReader([captures], OPTIONS), strict=True)
    ours = Heads.concat([segment.heads for segment in segments])
    assert ours.flows.tobytes() == Heads.concat(heads).flows.tobytes()
    assert pl.concat([segment.records for segment in segments]).equals(pl.concat(records))


@pytest.mark.parametrize("form", [pcap, pcapng])
def test_a_file_is_read_as_it_grows_by_any_amounts(start, captures, form):
    run, whole = start(), form(numbered(*range(1, 9)))
    with (captures / "a").open("wb", buffering=0) as file:
        for at in range(0, len(whole), 37):
            file.write(whole[at : at + 37])
            run.read()
    assert run.stop() == list(range(1, 9))


@pytest.mark.parametrize("form", [pcap, pcapng])
def test_a_preallocated_file_is_read_as_it_is_filled(start, captures, form):
    frames = [(port, ethernet(ip(CLIENT, SERVER, udp(port, 9, bytes(9))))) for port in range(1, 7)]
    (captures / "a").write_bytes(bytes(1 << 20))
    run = start()
    assert run.read() == 0
    with (captures / "a").open("r+b", buffering=0) as file:
        for count in (1, 3):
            os.pwrite(file.fileno(), form(frames[:count]), 0)
            assert run.read() == count
        assert run.stop() == [1, 2, 3]
        os.pwrite(file.fileno(), form(frames), 0)
    run = start()
    assert run.read() == 3
    assert run.stop() == [4, 5, 6]


def test_files_go_by_their_packets_and_a_late_one_is_not_skipped(start, captures, caplog):
    (captures / "day").mkdir()
    for name, port in {"ring10": 2, "ring2": 4, "day/ring": 3, ".partial": 9}.items():
        (captures / name).write_bytes(pcap(numbered(port)))
    (captures / "notes.txt").write_text("no capture at all")
    (captures / "empty").write_bytes(pcap([]))
    run = start()
    assert run.read() == 3
    (captures / "late").write_bytes(pcap(numbered(1)))
    (captures / "ring2").rename(captures / "renamed")
    assert run.read() == 4
    assert run.stop() == [2, 3, 4, 1]
    assert caplog.text.count("notes.txt is left out") == 1


def test_files_that_start_alike_are_all_read_and_a_copy_is_not(start, captures):
    files = {"a": (1, 2, 3, 4, 5), "b": (1, 6, 7, 8, 9), "c": (1, 2, 3, 4, 10), "d": (1, 2, 3)}
    for name, ports in files.items():
        (captures / name).write_bytes(pcap(numbered(*ports)))
    (captures / "copy").write_bytes(pcap(numbered(*files["b"])))
    run = start()
    assert run.read() == 15
    assert set(run.stop()) == set(range(1, 11))
    assert start().read() == 0


def test_names_are_reused_while_their_files_are_open(start, captures):
    run, port = start(), 1
    for turn in range(7):  # each longer than the last, so that the old offset lies inside it
        (captures / f"ring{turn % 2}").write_bytes(pcap(numbered(*range(port, port + turn + 1))))
        port += turn + 1
        assert run.read() == port - 1
    assert run.stop() == list(range(1, port))


@pytest.mark.parametrize("pack", [gzip.compress, bz2.compress, lzma.compress, zstandard.compress])
def test_compression_after_rotation_repeats_nothing_and_hides_nothing(start, captures, pack):
    plain, packed = captures / "a", captures / "a.z"
    plain.write_bytes(pcap(numbered(1, 2)))
    first = start()
    assert first.read() == 2
    whole = pack(pcap(numbered(1, 2, 3)))
    packed.write_bytes(whole[: len(whole) // 2])
    assert first.read() == 2
    assert first.stop() == [1, 2]
    packed.write_bytes(whole)
    plain.unlink()
    (captures / "b.z").write_bytes(pack(pcap(numbered(4))))
    second = start()
    assert second.read() == 2
    assert second.stop() == [3, 4]


def test_five_files_that_grow_at_once_are_merged_and_each_read_once(
    start, captures, monkeypatch, bytes_read
):
    monkeypatch.setattr(capture_file, "GROWING_SECONDS", 1000)
    run, ports = start(), range(1, 5001)
    wholes = [pcap(numbered(*ports[at::5])) for at in range(5)]
    for part in range(10):
        for at, whole in enumerate(wholes):
            with (captures / str(at)).open("ab") as file:
                file.write(whole[len(whole) * part // 10 : len(whole) * (part + 1) // 10])
            if part:
                run.read()
        run.read()
    monkeypatch.setattr(capture_file, "GROWING_SECONDS", 0)
    assert run.read() == len(ports)
    assert run.stop() == list(ports)
    assert sum(size for size in bytes_read if size > 4096) <= sum(map(len, wholes))


def test_old_files_are_neither_read_nor_saved_again(start, captures, bytes_read, monkeypatch):
    monkeypatch.setattr(folder, "LOOK_SECONDS", 1000)
    for port in range(1, 201):
        (captures / str(port)).write_bytes(pcap([(port * 10, datagram(port))]))
    run = start()
    assert run.read() == 200
    run.stop()
    bytes_read.clear()
    run = start()
    assert run.read() == 0 and len(bytes_read) < 200  # the last 5 minutes
    monkeypatch.setattr(folder, "LOOK_SECONDS", 0)
    run.source._folder._look_due = 0
    for port in (201, 202):  # a process's first save writes the whole position
        before = run.source._file.path.read_bytes()
        (captures / str(port)).write_bytes(pcap([(port * 10, datagram(port))]))
        assert run.read() == port - 200
    after = run.source._file.path.read_bytes()
    assert after.startswith(before) and len(after) < len(before) + 2000


def test_damage_and_bombs_cost_only_the_rest_of_their_files(start, captures, caplog, monkeypatch):
    monkeypatch.setattr(compression, "FREE_BYTES", 1 << 20)
    (captures / "a").write_bytes(pcap(numbered(*range(1, 200))) + b"\xff" * 99)
    (captures / "b").write_bytes(pcap(numbered(200, 201))[:-5])
    (captures / "c").write_bytes(pcap(numbered(202)))
    run = start()
    assert run.read() == 201
    (captures / "bomb").write_bytes(bz2.compress(pcap([(1, bytes(1 << 17))] * 100)))
    assert 201 < run.read() < 250
    assert caplog.text.count("the rest of") == 2 == sample(run.metrics, "files_lost_total")
    assert "times its size" in caplog.text


def test_a_deleted_file_is_read_to_its_end_and_a_missed_one_is_named(start, captures, caplog):
    for name, ports in {"a": range(1, 9000), "b": [9000], "c": [9001]}.items():
        (captures / name).write_bytes(pcap(numbered(*ports)))
    run = start()
    while not run.stream.summary().packets:
        list(run.source.step(run.stream))
    for name in "ab":
        (captures / name).unlink()
    assert run.read() == 9000
    assert "b went before it was read" in caplog.text and "a went" not in caplog.text


def test_a_folder_that_goes_away_or_fails_is_waited_for(start, captures, monkeypatch):
    def failing(*_):
        raise OSError(5, "Input/output error")

    (captures / "a").write_bytes(pcap(numbered(1)))
    run = start()
    assert run.read() == 1
    away = captures.rename(captures.with_name("away"))
    assert run.read() == 1 and not run.source.up
    (away / "b").write_bytes(pcap(numbered(2)))
    away.rename(captures)
    assert run.read() == 2 and run.source.up
    (captures / "b").write_bytes(pcap(numbered(2, 3)))
    with monkeypatch.context() as patch:
        patch.setattr(os, "pread", failing)
        assert run.read() == 2
    assert run.read() == 3


def test_the_flows_are_those_that_the_other_commands_read(start, captures):
    frames = long_day()
    for at in range(0, len(frames), 300):
        for side in (0, 1):
            part = frames[at : at + 300][side::2]
            (captures / f"{at}-{side}.gz").write_bytes(gzip.compress(pcap(part)))
    run = start()
    assert run.read() == len(frames)
    run.stop()
    assert_as_read_at_once(run.segments, captures)


def test_kills_give_each_flow_once_to_a_monitor_that_knows_its_batches(start, captures):
    frames, by_name = [frame for frame in long_day() if frame[0] < 280], {}
    for turn, stop in enumerate([*range(25, len(frames), 25), len(frames)]):
        first = (stop - 1) // 75 * 75
        (captures / str(first)).write_bytes(pcap(frames[first:stop]))
        run = start(stores=turn % 3 == 0)
        assert run.read() == (stop - 1) % 25 + 1
        run.stop() if stop == len(frames) else run.kill()
        for segment in run.segments:
            known = by_name.setdefault(segment.checkpoint.name, segment)
            assert known.heads.flows.tobytes() == segment.heads.flows.tobytes()
            assert known.records.equals(segment.records)
    assert_as_read_at_once(by_name.values(), captures)


def test_flows_keep_their_ids_when_only_the_last_minutes_are_read_again(start, captures):
    frames, segments = long_day(), []
    for stop in [*range(200, len(frames), 200), len(frames)]:
        (captures / "a").write_bytes(pcap(frames[:stop]))
        (run := start()).read()
        run.stop() if stop == len(frames) else run.kill()
        segments += run.segments
    records = pl.concat([segment.records for segment in segments])
    assert records["flow_id"].n_unique() == 119
    assert sorted(records.filter(part=0)["src_port"]) == list(range(1, 120))


def test_a_wild_last_packet_does_not_date_the_flows_in_a_silence(start, captures, monkeypatch):
    monkeypatch.setattr(follow, "SETTLE_NS", (0,))
    (captures / "a").write_bytes(pcap([*numbered(1, 2, 3), (2 * 10**9, datagram(4))]))
    (run := start()).read()
    assert run.stop() == [1, 2, 3, 4]
    assert max(segment.time_ns for segment in run.segments) < (START + 60) * 10**9


def test_unstored_flows_whose_file_has_gone_are_counted(start, captures):
    (captures / "a").write_bytes(pcap(numbered(1)))
    (run := start(stores=False)).read()
    run.stop()
    (captures / "a").unlink()
    assert sample(start().metrics, "files_lost_total") == 1


@pytest.mark.parametrize("quota", [Quota(flows=20, seconds=1e15), Quota(flows=10**15, seconds=60)])
def test_a_backlog_beyond_the_baselines_quota_waits_for_the_model(start, captures, quota):
    (captures / "a").write_bytes(pcap([(3 * port, datagram(port)) for port in range(1, 201)]))
    run = start()

    def left():
        summary = run.stream.summary()
        return Quota(flows=quota.flows - summary.flows, seconds=quota.seconds - 3 * summary.packets)

    assert 20 <= run.read(left) <= 23
    assert run.read() == 200


def test_a_full_disk_is_counted_and_the_position_is_saved_later(start, captures, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    (captures / "a").write_bytes(pcap(numbered(1)))
    run = start()
    with monkeypatch.context() as patch:
        patch.setattr(position, "replace_file", full)
        assert run.read() == 1 and run.segments
    assert sample(run.metrics, "write_errors_total", what="position") >= 1
    run.read()
    run.kill()
    assert start().read() == 0


def test_a_position_is_refused_if_it_is_in_use_newer_or_damaged(start, captures):
    (captures / "a").write_bytes(pcap(numbered(1)))
    (run := start()).read()
    with pytest.raises(SettingsError, match="another oddflow"):
        start()
    run.stop()
    (path,) = captures.parent.glob("follow-*.json")
    assert path.stat().st_mode & 0o777 == 0o600
    path.write_bytes(path.read_bytes() + b'{"places": {"torn by a cra')
    run = start()
    assert run.read() == 0
    run.kill()
    for text, message in {'{"version": 3}': "newer oddflow", "{": "damaged"}.items():
        path.write_text(text)
        with pytest.raises(SettingsError, match=message):
            start()


def test_it_goes_on_from_a_position_of_format_1(start, captures):
    key, size = "f8068c294b31b715b9c11144", len(pcap(numbered(1, 2)))
    (captures / "a").write_bytes(pcap(numbered(1, 2, 3)))
    (run := start()).kill()
    stretch = {"key": key, "start": 0, "stop": 2, "start_clock": 0, "stop_clock": 9}
    trail = [stretch | {"advanced_to": None, "flushed": True}]
    old = {"version": 1, "packets": {key: 2}, "sizes": {key: size}, "trail": trail, "last_ns": 9}
    run.source._file.path.write_text(json.dumps(old))
    run = start()
    assert run.read() == 1
    assert run.stop() == [3]


def test_it_waits_for_slow_workers_and_reports_the_last_flow_in_silence(captures, tmp_path):
    frames = [ethernet(packet) for port in range(1, 4001) for packet in connection(port)]
    (captures / "a").write_bytes(pcap([*frames, datagram(5000)]))
    bus, model = MemoryBus(), PortModel()
    model.gate.clear()
    with worker_on(bus, model), tap_on(bus, follow=captures, state=tmp_path, buffer_mib=1) as tap:
        wait_until(lambda: model.calls, 60)
        model.gate.set()
        monitor = Collector(bus)
        wait_until(lambda: 5000 in monitor.records["src_port"], 60)  # though no packet followed
        assert ports_of(monitor.flows) == [*range(1, 4001), 5000]
        tap.wait_for("results_total", 4001)
        assert_balanced(tap.samples())
        tap.stop.set()
        wait_until(lambda: monitor.received and tap.result.done(), 60)
    assert tap.value("flows_dropped_total") == 0
    assert {batch.origin for batch in monitor.received} == {Origin.TAP}
    assert monitor.records.schema == SCHEMA


def test_nothing_is_lost_when_redis_restarts_empty_while_the_monitor_is_away(
    captures, tmp_path, own_redis, monkeypatch
):
    monkeypatch.setattr("oddflow.service.capture.tap.STORE_SECONDS", 0)
    (captures / "a").write_bytes(pcap([(3 * port, datagram(port)) for port in range(1, 22)]))
    bus = RedisBus(own_redis.url)

    def restart_redis():
        wait_until(lambda: bus.depths()[Queue.MONITOR] >= 2, 60)
        own_redis.stop()
        own_redis.start()

    with worker_on(bus):
        with tap_on(bus, follow=captures, state=tmp_path) as tap:
            restart_redis()
            wait_until(lambda: bus.depths()[Queue.MONITOR] >= 2, 60)  # it has sent them again
            tap.end()
        restart_redis()
        with tap_on(bus, follow=captures, state=tmp_path):
            monitor = Collector(bus)
            assert ports_of(monitor.wait_for(21)) == list(range(1, 22))
            wait_until(lambda: len(monitor.records.filter(part=0)) == 21, 60)
            (path,) = tmp_path.glob("follow-*.json")
            wait_until(lambda: monitor.received and not position.read_position(path).unstored, 60)


def test_a_monitor_counts_once_what_it_stored_before_a_kill(captures, tmp_path, monkeypatch):
    monkeypatch.setattr(follow, "SETTLE_NS", ())
    monkeypatch.setattr(capture_file, "GROWING_SECONDS", 0)
    (state := tmp_path / "state").mkdir()
    later = probes([1], src="10.0.0.6", at=30)  # which ends the scan's heads
    (captures / "a").write_bytes(pcap(probes() + later, RAW))

    def flows_counted():
        bus = MemoryBus()
        with worker_on(bus), gateway_on(bus, state) as front:
            with tap_on(bus, follow=captures, state=tmp_path) as tap:
                wait_until(lambda: tap.value("results_total") >= 500, 60)
                tap.end()
            (incident,) = front.http.get("/alerts", params={"alerted": True}).json()["alerts"]
            return incident["flows"], front.http.get("/flows").json()["total"]

    with monkeypatch.context() as patch:  # as if it were killed before any ack came
        patch.setattr(follow, "Checkpoint", lambda name, _: Checkpoint(name, lambda: None))
        assert flows_counted() == (500, 501)
    assert flows_counted() == (500, 501)
    assert len(alerts_in(state)) == 1
