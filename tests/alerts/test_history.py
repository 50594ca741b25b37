"""What outlasts restarts, crashes, a full disk and time."""

import resource
import shutil
import sqlite3
from contextlib import closing, contextmanager

import numpy as np
import pytest

from oddflow.errors import OddflowError
from oddflow.service.bus.findings import Origin
from oddflow.service.monitor.alerts import history
from oddflow.service.monitor.alerts.ledger import Ledger
from oddflow.traffic.heads import PROVISIONAL, REVISED
from tests.alerts.scenes import HOST, OUTSIDER, SERVER, Scene, finding_of, findings_of, hosts
from tests.service.doubles import sample

DAY = 86_400


@contextmanager
def full_disk():
    """No write to any file succeeds. Python ignores the signal that comes with that."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_after_a_crash_a_batch_counts_once_and_a_held_incident_is_sent(
    scene, tmp_path_factory, tmp_path
):
    batch = findings_of(scene.probes(port=np.arange(100)))
    scene.desk.observe(batch, [])
    # The files of a desk that is still running are what kill -9 leaves.
    crashed = shutil.copytree(tmp_path, tmp_path_factory.mktemp("crashed"), dirs_exist_ok=True)
    with Scene(crashed, scene.now + DAY) as after:
        after.desk.observe(batch, [])
        after.wait()
        assert after.said("flows") == ["100"]


def test_open_incidents_go_on_after_a_restart_without_a_second_alert(scene):
    scan = scene.probes(port=np.arange(100), stage=PROVISIONAL)
    few = scene.flows(dest=OUTSIDER, n=3, stage=PROVISIONAL)
    scene.see(scan + few, finding_of("fan_out", scan))
    scene.wait()
    before = scene.incidents()
    scene.restart()
    assert scene.incidents() == before
    scene.wait(120)
    scene.see((scan + few[:2]).again(stage=REVISED) + few[2:].again(1, stage=REVISED))
    scene.see(scene.probes(port=np.arange(100, 150)))
    scene.wait()
    assert [flows for *_, flows in scene.outline()] == [150, 2] and len(scene.sent) == 2


@pytest.mark.parametrize("from_the_start", [False, True])
def test_a_full_disk_is_reported_alerts_go_on_and_all_is_saved_later(tmp_path, from_the_start):
    scene = None if from_the_start else Scene(tmp_path)
    with full_disk():
        scene = scene or Scene(tmp_path)
        scene.desk.suppress({"dest_port": 1})
        scene.see(scene.flows(port=[1, 2]))
        scene.wait()
        [number] = map(int, scene.said("incident"))
        assert scene.desk.set_verdict(number, "confirmed")["examples"][0]["has_packets"]
    with scene:
        assert sample(scene.metrics, "write_errors_total", what="history")
        assert sample(scene.metrics, "write_errors_total", what="suppressions")
        scene.wait(61)
        assert [incident["verdict"] for incident in scene.incidents()] == ["confirmed"]
        scene.restart()
        assert (
            len(scene.desk.packets(number)) == len(scene.desk.suppressions()["suppressions"]) == 1
        )


@pytest.mark.parametrize("kept_bytes", [0, 8192])
def test_a_damaged_history_is_kept_aside_and_a_new_one_begun(tmp_path, caplog, kept_bytes):
    with Scene(tmp_path) as scene:
        scene.see(scene.flows())
    path = tmp_path / "alerts.sqlite"
    path.write_bytes(damaged := path.read_bytes()[:kept_bytes].ljust(path.stat().st_size, b"x"))
    with Scene(tmp_path) as scene:
        scene.see(scene.flows(port=1))
        scene.wait()
        assert len(scene.sent) == len(scene.incidents()) == 1
    [aside] = tmp_path.glob("alerts.sqlite.damaged-*")
    assert aside.read_bytes() == damaged and str(aside) in caplog.text


def test_a_history_from_a_newer_version_is_refused_untouched(tmp_path):
    with closing(sqlite3.connect(path := tmp_path / "alerts.sqlite")) as connection:
        connection.execute("PRAGMA user_version = 2")
    before = path.read_bytes()
    with pytest.raises(OddflowError, match="newer"):
        Scene(tmp_path)
    assert path.read_bytes() == before


def test_packets_and_incidents_expire_and_what_matters_goes_last(scene):
    for port, score in ((1, 3.1), (2, 6), (3, 3.1)):
        scene.see(scene.flows(port=port, score=score))
    scene.wait()
    scene.desk.set_verdict(scene.incidents(port=3)[0]["id"], "normal")

    def left(days):
        scene.wait(days * DAY)
        return {i["dest_port"]: i["examples"][0]["has_packets"] for i in scene.incidents()}

    assert left(6) == {1: True, 2: True, 3: True}
    assert left(2) == {1: False, 2: False, 3: True}
    assert left(30) == {2: False, 3: True}
    assert left(365) == {}


def test_the_history_is_bounded_in_size(scene, monkeypatch):
    monkeypatch.setattr(history, "MOST_INCIDENTS", 10)
    monkeypatch.setattr(history, "PACKET_BYTES", 2000)
    scene.see(scene.flows())
    scene.wait()
    scene.see(scene.flows(src=hosts("10.1.0.0", 25), dest=hosts("10.2.0.0", 25), score=3.1))
    scene.wait()
    scene.wait(61)
    incidents = scene.incidents(order="severity")
    with_packets = [incident["examples"][0]["has_packets"] for incident in incidents]
    assert len(incidents) == 10 and incidents[0]["alerted"]
    assert with_packets[0] and sum(with_packets) <= 4


def test_an_incident_marked_normal_stops_alerting_and_feeds_training(scene):
    flows = scene.see(scene.flows(n=3))
    scene.see(scene.flows(), origin=Origin.FILE)
    for incident in scene.incidents():
        scene.desk.set_verdict(incident["id"], "normal")
    scene.wait()
    scene.restart()
    normal, given = scene.desk.feedback().normal, findings_of(flows).heads
    assert (normal.flows == given.flows).all() and (normal.packets == given.packets).all()
    assert bytes(normal.data) == bytes(given.data)
    for score in (6, 20):  # the same again is normal too, but not what is far odder
        scene.wait(2 * DAY)
        scene.see(scene.flows(score=score))
        scene.wait()
    assert scene.said("score") == ["20.0"]


@pytest.mark.parametrize("attack", [{"score": 9}, {"score": 4, "n": 300}])
def test_a_false_alarm_marked_normal_neither_hides_an_attack_nor_teaches_it(scene, attack):
    harmless = scene.see(scene.flows(score=4))
    scene.desk.set_verdict(scene.incidents()[0]["id"], "normal")
    scene.see(scene.flows(score=5))
    scene.wait()
    assert scene.sent == []
    scene.see(scene.flows(**attack))
    scene.wait()
    assert scene.said("flows") == [str(attack.get("n", 1))]
    assert scene.desk.feedback().normal.flows["flow_id"].tolist() == [harmless.flows["flow_id"][0]]


def test_confirmed_incidents_mask_their_flows_odd_or_not(scene):
    inside = scene.probes(port=np.arange(50), score=1)
    outside = scene.flows(dest=OUTSIDER) + scene.flows().again(start_ns=10**18)
    scene.see(inside + outside[:1], finding_of("fan_out", inside))
    [scan] = scene.incidents(detector="fan_out")
    scene.desk.set_verdict(scan["id"], "confirmed")
    feedback = scene.desk.feedback()
    assert feedback.confirmed((outside + inside).flows).tolist() == [False] * 2 + [True] * 50
    assert feedback.distrusted == [SERVER, HOST] and not len(feedback.normal)
    scene.desk.set_verdict(scan["id"], None)
    assert not scene.desk.feedback().confirmed(inside.flows).any()


def test_a_ledger_is_a_dictionary_that_forgets_the_oldest():
    random, ledger, expected = np.random.default_rng(0), Ledger(4000), {}
    for value in range(1, 60):
        keys = random.integers(0, 3000, random.integers(60), np.uint64)
        assert not ledger.put(keys, value)
        expected |= dict.fromkeys(keys.tolist(), value)
    assert ledger.get(np.arange(3000, dtype=np.uint64)).tolist() == [
        expected.get(key, 0) for key in range(3000)
    ]
    for start in range(10_000, 20_000, 100):
        ledger.put(np.arange(start, start + 100, dtype=np.uint64), 1)
    assert len(ledger) <= 4000
    assert ledger.get(np.uint64([10_000, 17_000, 19_999])).tolist() == [0, 1, 1]
