"""From detections to incidents and alerts, on packet time."""

import numpy as np
import pytest

from oddflow.behaviour.detection import TICK_RECORDS
from oddflow.hunting import HuntOptions, hunt
from oddflow.incidents.engine import Alert, Digest, Engine
from oddflow.incidents.eve import eve_event
from oddflow.incidents.rules import Rule
from oddflow.traffic.protocols import UDP
from tests.behaviour.flows import DAY, HOUR, beats, evenly, flows, hunted, learn, together
from tests.behaviour.site import (
    BACKUP,
    FILES,
    NOON,
    OUTSIDE,
    RESOLVER,
    WS,
    baseline,
    known,
    scan,
    tls,
    tunnel,
    upload,
    work,
)

HOST = WS[4]


def sent(found):
    return [each.incident for each in found.alerts if isinstance(each, Alert)]


def through(engine, *parts):
    engine.add_records(together(*parts))
    return engine.flush()


@pytest.mark.parametrize("tick_records", [TICK_RECORDS, 8])
def test_how_the_input_is_cut_changes_nothing(monkeypatch, tick_records):
    for module in "behaviour.detection", "incidents.engine":
        monkeypatch.setattr(f"oddflow.{module}.TICK_RECORDS", tick_records)
    beacon = tls(beats(np.random.default_rng(0), 50, 20, 0.2, NOON), WS[1], OUTSIDE, "c2.test")
    attacks = scan(WS[2], range(1, 400), seconds=200), tunnel(WS[3]), upload(WS[1], NOON + 600)
    records = together(work(WS[1], NOON, 1200), beacon, *attacks)
    whole = hunt([records], known(), HuntOptions())
    engine, updates = Engine(known(), 20), []
    for batch in records.iter_slices(61):
        engine.add_records(batch)
        updates.append(engine.advance())
    updates.append(engine.flush())
    incidents = {each.id: each for update in updates for each in update.incidents}
    assert [each for update in updates for each in update.alerts] == whole.alerts
    assert incidents == {each.id: each for each in whole.incidents} and len(incidents) == 3


def test_evidence_about_one_host_is_one_story():
    steps = (
        scan(HOST, range(1, 300)),
        flows([NOON + 300], HOST, BACKUP, 22),
        upload(HOST, NOON + 900),
    )
    [incident] = hunted(known(), *steps).incidents
    assert {"fan_out", "relationship", "upload"} <= set(incident.detectors)
    assert all(word in incident.summary for word in ("scanned", "first time", "sent 200 MB"))
    assert sum(step.flows for step in incident.timeline) == incident.flows == 301


def test_an_incident_that_becomes_severe_is_sent_as_severe():
    first, second = scan(HOST, range(1, 70)), scan(HOST, range(100, 10_100), NOON + 300, 20)
    alerts = sent(hunted(known(), first, second))
    assert alerts[0].severity == 3 and alerts[-1].severity == 1
    assert len({each.id for each in alerts}) == 1 and len(alerts) <= 3


def test_noise_never_silences_a_stronger_incident_and_the_rest_is_one_digest():
    noise = [scan(f"10.0.2.{n}", range(1, 70), NOON + 10 * n) for n in range(40)]
    later = work(WS[0], NOON + HOUR, 600)
    found = hunted(
        known(), *noise, upload(HOST, NOON + 600), tunnel(WS[1], NOON + 700), later, alerts_a_day=5
    )
    assert [each.detectors[0] for each in sent(found)] == ["fan_out"] * 5 + ["upload", "dns_tunnel"]
    [digest] = [each for each in found.alerts if isinstance(each, Digest)]
    held = [each for each in found.incidents if each.id in digest.summaries]
    assert len(held) == 35 and all("digest" in each.not_alerted for each in held)


def test_an_attack_a_day_for_a_month_alerts_every_day():
    times = NOON + np.arange(30) * DAY + np.random.default_rng(0).uniform(-4, 4, 30) * HOUR
    for attack in (lambda time: scan(HOST, range(1, 200), time), lambda time: upload(HOST, time)):
        assert len(sent(hunted(known(), *map(attack, times), alerts_a_day=10))) == 30


def test_the_alert_names_all_six_hosts_that_open_the_same_shell():
    shells = [
        flows([NOON + 7 * n], host, OUTSIDE, 4444, seconds=900, pkts_toserver=300)
        for n, host in enumerate(WS[:6])
    ]
    found = hunted(known(), *shells)
    assert len(found.incidents) == 1 and len(sent(found)) <= 4
    assert all(host in sent(found)[-1].summary for host in WS[:6])


def test_a_tunnel_is_sent_though_its_host_has_just_alerted():
    alerts = sent(hunted(known(), flows([NOON], HOST, BACKUP, 22), tunnel(HOST, NOON + 600)))
    assert alerts[0].detectors == ["relationship"] and "DNS tunnel" in alerts[-1].summary


def test_each_alert_of_a_story_is_about_what_is_new():
    steps = scan(HOST, range(1, 3000)), tunnel(HOST, NOON + 300), upload(HOST, NOON + 600)
    alerts = sent(hunted(known(), *steps))
    ends = [(each.detectors[0], each.examples[0]["dest_ip"]) for each in alerts]
    assert ends == [("fan_out", FILES), ("dns_tunnel", RESOLVER), ("upload", OUTSIDE)]


def test_a_second_target_of_a_scan_is_among_the_examples():
    scans = scan(HOST, range(1, 1000)), scan(HOST, range(1, 500), NOON + 1200, dest=BACKUP)
    [incident] = hunted(known(), *scans).incidents
    assert {each["dest_ip"] for each in incident.examples} == {FILES, BACKUP}


def test_a_common_change_on_a_server_does_not_excuse_another_use_of_it():
    rng = np.random.default_rng(0)
    polls = [flows(beats(rng, 20, 10, 0, NOON), host, BACKUP, 161, UDP) for host in WS]
    known_port = learn(together(baseline(), flows([9 * HOUR], WS[0], FILES, 161, UDP)))
    found = hunted(known_port, *polls, flows([NOON + 400], HOST, BACKUP, 22))
    assert "TCP port 22 for the first time" in sent(found)[-1].summary


def test_the_week_of_a_verdict_counts_from_the_verdict():
    engine = Engine(known(), 20)
    [old] = through(engine, upload(HOST)).incidents
    through(engine, work(HOST, NOON + 8 * DAY, 120))
    engine.set_verdict(old, "normal")
    [again] = through(engine, upload(HOST, NOON + 8 * DAY + 2 * HOUR)).incidents
    assert not again.alerted and "marked normal" in again.not_alerted
    assert through(engine, upload(HOST, NOON + 16 * DAY)).alerts


def test_a_few_regular_retries_do_not_title_an_incident():
    [incident] = hunted(known(), flows(evenly(5, 4, NOON), HOST, OUTSIDE, 5353, UDP)).incidents
    assert "beacon" in incident.detectors and "talked to" in incident.summary


def test_an_incident_that_was_not_sent_says_why():
    [incident] = hunted(known(), tls([NOON], HOST, OUTSIDE, "new.test")).incidents
    assert incident.not_alerted == "Its rank is below the threshold of 6.0."


def test_a_suppressed_domain_silences_only_itself():
    uploads = upload(WS[1]), upload(WS[2], name="notexample.net", dest="192.0.2.1")
    found = hunted(known(), *uploads, rules=[Rule.of({"domain": "example.net"})])
    assert [each.host for each in found.incidents] == [WS[2]]


def test_a_scan_begins_with_its_first_probe_and_not_with_earlier_refusals():
    refusals = flows(
        evenly(3, 60, NOON - 1800), HOST, FILES, np.array([81, 82, 83]), answered=False
    )
    [incident] = sent(hunted(known(), refusals, scan(HOST, range(1000, 1300))))
    assert f"{incident.first_seen:%T}" == "12:00:00" and len(incident.examples) == 8


def test_an_alert_has_suricatas_fields():
    [alert] = hunted(known(), upload(HOST)).alerts
    event = eve_event(alert, "sensor-1", "https://ids.example")
    assert event["host"] == "sensor-1" and event["tls"] == {"sni": "up.example.net"}
    assert event["flow"]["bytes_toserver"] == 200_000_000
    assert event["alert"]["metadata"]["link"] == ["https://ids.example/#/incidents/1"]
    assert event["alert"]["metadata"]["mitre_technique_id"] == ["T1048"]


def test_guessing_is_no_denial_of_service_and_a_link_local_host_is_at_home():
    guesses = flows(evenly(100, 60, NOON), "fe80::1", "fe80::2", 22)
    alert = hunted(known(), guesses, home_net=["10.0.0.0/8"]).alerts[-1]
    assert eve_event(alert)["alert"]["category"] == "Attempted User Privilege Gain"
    assert alert.incident.direction == "internal"
