"""A followed folder: nothing is read twice, and nothing is skipped."""

import bz2
import gzip
import lzma
import threading

import numpy as np
import pytest
import zstandard

from oddflow.service.bus.memory import MemoryBus
from oddflow.service.bus.messages import Origin
from oddflow.service.capture import folder as folder_module
from oddflow.service.capture.folder import Folder
from oddflow.service.capture.position import PositionFile
from oddflow.service.metrics import Metrics
from oddflow.settings import SettingsError
from oddflow.traffic.heads import FLOW, PROVISIONAL
from oddflow.traffic.options import PROVISIONAL_SECONDS, TrafficOptions
from oddflow.traffic.stream import FlowStream
from tests.packets import connection, ethernet, pcap, pcapng, read
from tests.service.doubles import PortModel, sample, worker_on
from tests.service.processes import wait_until
from tests.tap.rig import Findings, assert_balanced, datagram, finals, ports_of, tap_on


@pytest.fixture
def captures(tmp_path, monkeypatch):
    for pause in ("LOOK_SECONDS", "MARK_SECONDS", "STEP_SECONDS"):
        monkeypatch.setattr(folder_module, pause, 0.001)
    (folder := tmp_path / "captures").mkdir()
    return folder


class Follower:
    """The source alone, stepped by the test."""

    def __init__(self, folder):
        self.metrics = Metrics(MemoryBus())
        store = PositionFile(folder.parent, folder, self.metrics)
        self.source = Folder(folder, store, TrafficOptions.max_record_bytes)
        self.stream = FlowStream(TrafficOptions(provisional_seconds=PROVISIONAL_SECONDS))
        self.source.recall(self.stream, threading.Event())
        self.flows = np.zeros(0, FLOW)
        self._before = self.stream.summary().packets

    def read(self, steps=40):
        """Returns how many packets it has read in all."""
        for _ in range(steps):
            self._keep(self.source.step(self.stream))
        return self.stream.summary().packets - self._before

    def save(self):
        wait_until(self.source.mark)()

    def end(self, how):
        if how == "stop":
            self._keep(self.source.finish(self.stream))
        self.save()
        self.source.close()
        return self.flows

    def _keep(self, batches):
        self.flows = np.concatenate([self.flows, *(heads.flows for heads in batches)])


def numbered(*ports):
    """One packet from each port, at that many milliseconds."""
    return [(port / 1000, datagram(port)) for port in ports]


def order_of(follower):
    flows = finals(follower.end("stop"))
    return flows["src_port"][np.argsort(flows["flow_id"] & 0xFFFFFFFF)].tolist()


@pytest.mark.parametrize("form", [pcap, pcapng])
def test_a_file_is_read_as_it_grows_by_any_amounts(captures, form):
    follower, whole = Follower(captures), form(numbered(*range(1, 9)))
    with (captures / "a").open("wb", buffering=0) as file:
        for at in range(0, len(whole), 37):
            file.write(whole[at : at + 37])
            follower.read(5)
    assert follower.read() == 8
    assert order_of(follower) == list(range(1, 9))


def test_files_go_by_their_packets_and_a_late_one_is_not_skipped(captures, caplog):
    (captures / "day").mkdir()
    for name, port in {"ring10": 2, "ring2": 4, "day/ring": 3, ".partial": 9}.items():
        (captures / name).write_bytes(pcap(numbered(port)))
    (captures / "notes.txt").write_text("no capture at all")
    (captures / "empty").write_bytes(pcap([]))
    follower = Follower(captures)
    assert follower.read() == 3
    (captures / "late").write_bytes(pcap(numbered(1)))
    (captures / "ring2").rename(captures / "renamed")
    assert follower.read() == 4
    assert order_of(follower) == [2, 3, 4, 1]
    assert caplog.text.count("notes.txt is left out") == 1


def test_names_are_reused_while_their_files_are_open(captures):
    follower, port = Follower(captures), 1
    for turn in range(7):  # each longer than the last, so that the old offset lies inside it
        (captures / f"ring{turn % 2}").write_bytes(pcap(numbered(*range(port, port + turn + 1))))
        port += turn + 1
        assert follower.read() == port - 1
    assert order_of(follower) == list(range(1, port))


@pytest.mark.parametrize("pack", [gzip.compress, bz2.compress, lzma.compress, zstandard.compress])
def test_compression_after_rotation_repeats_nothing_and_hides_nothing(captures, pack):
    plain, packed = captures / "a", captures / "a.z"
    plain.write_bytes(pcap(numbered(1, 2)))
    first = Follower(captures)
    assert first.read() == 2
    whole = pack(pcap(numbered(1, 2, 3)))
    packed.write_bytes(whole[:-12])
    assert first.read() == 2
    assert ports_of(finals(first.end("stop"))) == [1, 2]
    packed.write_bytes(whole)
    plain.unlink()
    (captures / "b.z").write_bytes(pack(pcap(numbered(4))))
    second = Follower(captures)
    assert second.read() == 2
    assert order_of(second) == [3, 4]


def test_a_deleted_file_is_read_to_its_end_and_a_missed_one_is_named(captures, caplog):
    for name, ports in {"a": range(1, 9000), "b": [9000], "c": [9001]}.items():
        (captures / name).write_bytes(pcap(numbered(*ports)))
    follower = Follower(captures)
    assert 0 < follower.read(2) < 8999
    for name in "ab":
        (captures / name).unlink()
    assert follower.read() == 9000
    assert "b went before it was read" in caplog.text and "a went" not in caplog.text


def test_damage_costs_only_the_rest_of_its_file(captures, caplog):
    (captures / "a").write_bytes(pcap(numbered(*range(1, 200))) + b"\xff" * 99)
    (captures / "b").write_bytes(pcap(numbered(200, 201))[:-5])
    (captures / "c").write_bytes(pcap(numbered(202)))
    assert Follower(captures).read() == 201
    assert caplog.text.count("the rest of") == 1


def test_a_folder_that_goes_away_is_waited_for(captures):
    (captures / "a").write_bytes(pcap(numbered(1)))
    follower = Follower(captures)
    assert follower.read() == 1
    away = captures.rename(captures.with_name("away"))
    assert follower.read() == 1 and not follower.source.up
    (away / "b").write_bytes(pcap(numbered(2)))
    away.rename(captures)
    assert follower.read() == 2 and follower.source.up


def long_day():
    """Connections that overlap, and outlast files, for longer than is read again."""
    return sorted(
        (7 * port + 5 * step, ethernet(packet))
        for port in range(1, 120)
        for step, packet in enumerate(connection(port, data=[b"a", b"b"])[: 8 if port % 3 else 4])
    )


@pytest.mark.parametrize("how", ["stop", "crash"])
def test_restarts_give_each_flow_one_final_head(captures, how):
    frames, flows = long_day(), []
    for stop in [*range(70, len(frames), 70), len(frames)]:
        start = (stop - 1) // 210 * 210
        (captures / str(start)).write_bytes(pcap(frames[start:stop]))
        follower = Follower(captures)
        assert follower.read() == (stop - 1) % 70 + 1
        flows.append(follower.end("stop" if stop == len(frames) else how))
    flows = np.concatenate(flows)
    assert ports_of(finals(flows)) == list(range(1, 120))
    if how == "crash":  # no flow is cut in two, either
        whole = read(pcap(frames))[0].flows
        columns = ["src_port", "packets", "start_ns"]
        assert sorted(finals(flows)[columns].tolist()) == sorted(whole[columns].tolist())
        assert ports_of(flows[flows["stage"] == PROVISIONAL]) == list(range(1, 120))


def test_a_full_disk_is_counted_and_the_position_is_saved_later(captures, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    (captures / "a").write_bytes(pcap(numbered(1)))
    follower = Follower(captures)
    follower.read()
    with monkeypatch.context() as patch:
        patch.setattr("oddflow.service.capture.position.replace_file", full)
        follower.save()
    assert sample(follower.metrics, "write_errors_total", what="position") == 1
    follower.end("crash")
    assert Follower(captures).read() == 0


def test_a_position_is_refused_if_it_is_in_use_newer_or_damaged(captures):
    (captures / "a").write_bytes(pcap(numbered(1)))
    follower = Follower(captures)
    follower.read()
    with pytest.raises(SettingsError, match="another oddflow"):
        Follower(captures)
    follower.end("stop")
    (path,) = captures.parent.glob("follow-*.json")
    for text, message in {'{"version": 2}': "newer version", "{": "damaged"}.items():
        path.write_text(text)
        with pytest.raises(SettingsError, match=message):
            Follower(captures)


def test_it_waits_for_slow_workers_and_saves_only_what_is_scored(captures, tmp_path):
    frames = [ethernet(packet) for port in range(1, 4001) for packet in connection(port)]
    (captures / "a").write_bytes(pcap([*frames, datagram(5000)]))
    bus, model = MemoryBus(), PortModel()
    model.gate.clear()
    with worker_on(bus, model), tap_on(bus, follow=captures, state=tmp_path, buffer_mib=1) as tap:
        wait_until(lambda: model.calls and tap.value("flows_waiting") > 1500, 60)
        assert tap.value("packets_total") < len(frames)
        assert not any('"stop"' in path.read_text() for path in tmp_path.glob("follow-*.json"))
        model.gate.set()
        findings = Findings(bus)
        assert findings.wait_for(4001)[-1]["stage"] == PROVISIONAL  # though no packet followed
        tap.wait_for("results_total", 4000)
        assert_balanced(tap.samples())
    assert tap.value("flows_dropped_total") == 0
    assert {batch.origin for batch in findings.batches} == {Origin.TAP}
    assert not any(np.isnan(batch.results.scores).any() for batch in findings.batches)
