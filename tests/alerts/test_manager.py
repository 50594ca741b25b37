"""Traffic becomes stored incidents and alerts, through restarts, crashes and a full disk."""

import json
import shutil
import sqlite3
import stat
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import polars as pl
import pytest

from oddflow.behaviour.windows import TICK_NS
from oddflow.incidents.eve import without_names
from oddflow.service.bus.messages import Origin, RecordBatch
from oddflow.service.monitor import store
from oddflow.service.monitor.outputs.options import OutputOptions
from tests.alerts.scenes import (
    DAY,
    HOST,
    OUTSIDER,
    PASSWORD,
    SERVER,
    SITE,
    Scene,
    batches_of,
    feed,
    full_disk,
    probes,
    requests,
    stored_incident,
)
from tests.outputs.receivers import web_server
from tests.service.doubles import sample
from tests.service.processes import free_port, wait_until

VERSION_1 = Path(__file__).parents[1] / "formats" / "1"


def test_a_scan_is_stored_sent_and_counted(tmp_path):
    with Scene(tmp_path, outputs=OutputOptions(console_url="https://ids.example/")) as scene:
        scene.see(probes())
        [event], [incident] = scene.sent(), scene.incidents(port=3389, alerted=True)
        assert (event["host"], event["src_ip"], incident.flows) == ("hall", HOST, 500)
        assert scene.said("link") == [f"https://ids.example/#/incidents/{incident.id}"]
        assert [(each.output, each.state) for each in incident.deliveries] == [("eve", "sent")]
        for name in ("alerts_total", "incidents_total"):
            assert sample(scene.metrics, name, detector="fan_out") == 1
        assert sample(scene.metrics, "incidents_open") == 1 < sample(scene.metrics, "alert_level")


def test_a_sweep_is_found_by_its_30th_host_and_each_alert_names_its_sensor(scene):
    sweep = probes([445], [f"10.1.0.{host}" for host in range(1, 251)], src="10.0.0.7")
    feed(scene.manager, batches_of(probes(at=-60)[:1], sensor="hall"))
    feed(scene.manager, batches_of(sweep, sensor="cellar") + batches_of(probes(), sensor="hall"))
    scene.rest()
    assert [incident.src_ip for incident in scene.incidents(ip="10.1.0.30")] == ["10.0.0.7"]
    assert {e["src_ip"]: e["host"] for e in scene.sent()} == {"10.0.0.7": "cellar", HOST: "hall"}


@pytest.mark.parametrize("origin", Origin)
def test_a_commit_between_the_scores_and_the_records_of_a_scan_adds_no_alert(scene, origin):
    for batch in batches_of(probes(), score=8, origin=origin, ended=True):
        feed(scene.manager, [batch])
    assert [event["alert"]["signature"] for event in scene.sent()] == [
        "ODDFLOW scan or sweep (fan_out)"
    ]


@pytest.mark.parametrize("judged", [False, True])
def test_after_a_crash_an_acked_scan_is_sent_once_and_counts_once(scene, judged):
    feed(scene.manager, batches := batches_of(probes()))
    if judged:
        scene.rest()
    assert len(scene.sent()) == judged
    scene.crash()
    feed(scene.manager, batches)
    scene.rest()
    [incident] = scene.incidents()
    assert scene.said("flows") == ["500"] and incident.flows == 500
    if judged:
        flows = scene.manager.packets(incident.id).flows["flow_id"]
        assert sorted(flows) == sorted(example["flow_id"] for example in incident.examples)


def test_an_escalation_that_is_being_held_outlasts_a_crash(scene):
    scene.see(probes(range(100)))
    assert [event["alert"]["severity"] for event in scene.sent()] == [2]
    feed(scene.manager, batches := batches_of(probes(range(3000, 4000), at=120)))
    next_tick = batches[1].records["time_ns"].max() + TICK_NS
    feed(scene.manager, [RecordBatch("time", Origin.TAP, "hall", pl.DataFrame(), next_tick)])
    assert scene.incidents()[0].severity == 1 and len(scene.sent()) == 1
    scene.crash()
    scene.rest()
    assert scene.said("occasion") == ["new", "escalation"]


def test_a_restart_repeats_no_digest(tmp_path):
    with Scene(tmp_path, alerts_a_day=0) as scene:
        scene.see(probes(range(100)))
        scene.restart()
        scene.see(probes([1], src="10.0.0.7", at=1.5 * DAY))
        assert scene.said("occasion") == ["digest"]


def test_rows_that_wait_for_their_tick_outlast_two_crashes(scene):
    for first in range(3000, 3600, 100):
        feed(scene.manager, batches_of(probes(range(first, first + 100))))
        if first in (3200, 3400):
            scene.crash()
    scene.rest()
    scene.crash()
    scene.rest()
    assert [incident.flows for incident in scene.incidents()] == [600]
    # A crash may repeat a delivery.
    assert set(zip(scene.said("flows"), scene.said("occasion"), strict=True)) == {("600", "new")}


def test_alerts_go_on_with_damaged_profiles_and_notes(tmp_path, caplog):
    with Scene(tmp_path) as scene:
        scene.see(probes())
    with closing(sqlite3.connect(tmp_path / "alerts.sqlite")) as history, history:
        history.execute("UPDATE notes SET value = 'x'")
        history.execute("UPDATE unjudged SET rows = x'00' WHERE name = 'records tap'")
    with Scene(tmp_path, model=lambda: ("first", SimpleNamespace(profiles={"x": 1}))) as scene:
        scene.see(probes(src="10.0.0.7", at=60))
        assert len(scene.sent()) == sample(scene.metrics, "history_unreadable_total") == 2
    assert "train again" in caplog.text


def test_an_open_incident_goes_on_after_a_restart_without_a_second_alert(scene):
    scene.see(probes())
    scene.sent()
    before = scene.incidents()
    scene.restart()
    scene.rest()
    assert scene.incidents() == before
    scene.see(probes(range(4000, 4500), at=120))
    assert [incident.flows for incident in scene.incidents()] == [1000] and len(scene.sent()) == 1


def test_the_api_shows_who_has_taken_an_alert(tmp_path):
    def states():
        return {each.output: each.state for each in scene.incidents()[0].deliveries}

    port = free_port()
    with Scene(tmp_path, outputs=OutputOptions(webhook=[f"http://127.0.0.1:{port}"])) as scene:
        scene.see(probes())
        scene.sent()
        assert "refused" in wait_until(lambda: scene.incidents()[0].deliveries[1].error)
        assert states() == {"eve": "sent", "webhook": "waiting"}
        scene.crash()
        with web_server(port=port) as (_, taken):
            wait_until(lambda: states()["webhook"] == "sent")
        assert [body["alert"] for *_, body in taken] == [event["alert"] for event in scene.sent()]


def test_no_file_holds_a_password_or_is_open_to_others(scene):
    scene.manager.suppress({"dest_port": 1})
    scene.see(requests(), score=9)
    [incident] = scene.incidents(name="odd.example")
    assert SITE.encode() in scene.manager.packets(incident.id).data.tobytes() and scene.sent()
    for file in scene.state.iterdir():
        assert PASSWORD not in file.read_bytes()
        assert stat.S_IMODE(file.stat().st_mode) == (0o640 if file.name == "eve.json" else 0o600)


@pytest.mark.parametrize("hidden", [False, True])
def test_names_can_be_left_out_of_alerts_and_digests(tmp_path, monkeypatch, hidden):
    monkeypatch.setattr("oddflow.incidents.engine.LEARNING_THRESHOLD", 3)
    with Scene(tmp_path, outputs=OutputOptions(hide_names=hidden), alerts_a_day=1) as scene:
        scene.see(requests(2), score=9)
        scene.see(requests(2, src="10.0.0.7", at=DAY / 4), score=9)
        assert scene.said("occasion") == ["new", "digest"]
        assert ["odd.example" in json.dumps(event) for event in scene.sent()] == [not hidden] * 2
        assert len(scene.incidents(name=SITE)) == 2


def test_no_name_is_left_in_a_text_though_the_incident_does_not_list_it():
    summary = "ws (10.0.0.66) browsed 1.5 MB of a.b-1.example, such as 0x7.xn--p1ai. It did"
    blank = without_names(stored_incident(1, summary=summary), ["ws"]).summary
    assert blank == "[name] (10.0.0.66) browsed 1.5 MB of [name], such as [name]. It did"


def test_the_week_of_a_verdict_counts_from_the_verdict_and_outlasts_a_restart(scene):
    scene.see(probes())
    [old] = scene.incidents()
    scene.see(probes(at=8 * DAY, src="10.0.0.7")[:1])
    scene.manager.set_verdict(old.id, "normal")
    scene.restart()
    scene.see(probes(at=8 * DAY + 7200))
    assert len(scene.sent()) == 1 and "marked normal" in scene.incidents()[0].not_alerted
    scene.see(probes(at=16 * DAY))
    assert len(scene.sent()) == 2


def test_training_hears_only_of_the_taps_verdicts_and_the_examples_that_were_seen(scene):
    scene.see(requests(3), score=9)
    scene.see(probes(src="10.0.0.7"))
    scene.see(requests(3, src="10.0.0.8"), score=9, origin=Origin.FILE, ended=True)
    for incident in scene.incidents():
        verdict = "confirmed" if incident.src_ip == "10.0.0.7" else "normal"
        scene.manager.set_verdict(incident.id, verdict)
    seen = [example["flow_id"] for example in scene.incidents(ip=HOST)[0].examples]
    scene.see(requests(at=60), score=12)
    scene.restart()
    feedback = scene.manager.feedback()
    assert sorted(feedback.normal.flows["flow_id"]) == sorted(seen) != []
    assert [incident.src_ip for incident in feedback.confirmed] == ["10.0.0.7"]


@pytest.mark.parametrize("from_the_start", [False, True])
def test_on_a_full_disk_alerts_go_on_and_rules_and_verdicts_are_refused(
    tmp_path, monkeypatch, from_the_start
):
    monkeypatch.setattr(store, "RETRY_SECONDS", 0)
    batches = batches_of(probes())
    with (
        web_server() as (url, taken),
        Scene(tmp_path, outputs=OutputOptions(webhook=[url])) as scene,
    ):
        with full_disk():
            if from_the_start:
                scene.state = tmp_path / "new"
                scene.state.mkdir()
                scene.restart()
            feed(scene.manager, batches)
            scene.rest()
            [number] = map(int, wait_until(lambda: taken)[0][2]["alert"]["metadata"]["incident"])
            with pytest.raises(OSError):
                scene.manager.suppress({"dest_port": 1})
            with pytest.raises(OSError):
                scene.manager.set_verdict(number, "normal")
            assert scene.manager.incident(number).examples[0]["has_packets"]
        assert sample(scene.metrics, "write_errors_total", what="history")
        assert sample(scene.metrics, "write_errors_total", what="suppressions")
        assert not scene.manager.suppressions().suppressions
        scene.restart()
        assert [incident.verdict for incident in scene.incidents()] == [None]
        assert len(scene.manager.packets(number)) and len(scene.sent()) == len(taken) == 1


def test_a_version_1_state_opens_whole(tmp_path):
    expected = json.loads((VERSION_1 / "expected.json").read_text())
    before, state = expected["incident"], shutil.copytree(VERSION_1 / "state", tmp_path / "state")
    sent = (state / "eve.json").read_text()
    with Scene(state, expected["made_at"]) as scene:
        scene.restart()
        [found] = scene.incidents(ip="10.0.0.9", verdict="confirmed", port=45)
        incident = found.model_dump(mode="json")
        for example in before["examples"]:
            del example["provisional"]
        assert {name: incident[name] for name in before} == before
        assert len(scene.manager.packets(found.id)) == 8
        [rule] = scene.manager.suppressions().suppressions
        assert rule.model_dump().items() >= expected["suppressions"]["suppressions"][0].items()
    assert (state / "eve.json").read_text() == sent
    assert stat.S_IMODE((state / "alerts.sqlite").stat().st_mode) == 0o600


def test_a_rule_silences_counts_once_outlasts_a_restart_and_expires(scene):
    rule = scene.manager.suppress({"src_ip": HOST, "dest_ip": SERVER, "expires": "8h"})
    scene.see(probes() + probes(range(4000, 4500), at=10))
    scene.restart()
    [kept] = scene.manager.suppressions().suppressions
    assert (kept.id, scene.incidents(), scene.sent()) == (rule.id, [], []) and kept.suppressed == 1
    scene.see(probes(targets=[OUTSIDER], at=3600))
    scene.rest(8 * 3600)
    scene.see(probes(at=8 * 3600))
    listing = scene.manager.suppressions()
    assert (listing.suppressions, listing.suppressed, len(scene.sent())) == ([], 1, 2)
