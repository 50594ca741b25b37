"""Which flows and findings are one incident."""

import numpy as np
import pytest

from oddflow.models.hosts.watch import HostWatch
from oddflow.service.bus.findings import Origin
from oddflow.service.monitor.alerts import intake
from oddflow.traffic.heads import PROVISIONAL, REVISED
from tests.alerts.scenes import (
    HOST,
    ICMP,
    OUTSIDER,
    RESOLVER,
    SERVER,
    UDP,
    false_alarms,
    finding_of,
    findings_of,
    flows_at,
    hosts,
)

SERVICE = "src_ip dest_ip proto dest_port"
RANDOM = np.random.default_rng(0)
SPOOFED = RANDOM.integers(1 << 24, 223 << 24, 3000)
ATTACKS = {
    "scan": ({"port": np.arange(1, 3001)}, (HOST, SERVER, "TCP", None)),
    "scan over IPv6": (
        {"src": "fd00::1", "dest": "fd00::2", "port": np.arange(1, 3001)},
        ("fd00::1", "fd00::2", "TCP", None),
    ),
    "sweep": ({"dest": hosts("10.2.0.0", 3000), "port": 445}, (HOST, None, "TCP", 445)),
    "ping sweep": (
        {"dest": hosts("10.2.0.0", 3000), "proto": ICMP, "port": 0, "answered": SPOOFED % 2},
        (HOST, None, "ICMP", None),
    ),
    "block scan": (
        {"dest": hosts("10.2.0.0", 30).repeat(100), "port": np.arange(3000) % 100},
        (HOST, None, "TCP", None),
    ),
    "flood": ({"n": 3000, "port": 80}, (HOST, SERVER, "TCP", 80)),
    "spoofed flood": ({"src": SPOOFED, "port": 80}, (None, SERVER, "TCP", 80)),
    "spoofed flood at random ports": (
        {"src": SPOOFED, "port": SPOOFED % 65536, "proto": UDP},
        (None, SERVER, "UDP", None),
    ),
    "flood at a subnet": (
        {"src": SPOOFED, "dest": hosts("10.2.0.0", 3000), "port": 80},
        (None, None, "TCP", 80),
    ),
    "web flood by a botnet": (
        {"src": np.tile(SPOOFED[:100], 30), "port": 80, "answered": 1},
        (None, SERVER, "TCP", 80),
    ),
}


def in_batches(scene, scored, sizes, watch=None):
    for start, stop in zip([0, *sizes], [*sizes, len(scored.flows)], strict=True):
        batch = scored[start:stop].again(start_ns=round(scene.now * 1e9))
        scene.see(batch, *(watch.observe(batch.flows) if watch else []))
        scene.wait(0.5)


@pytest.mark.parametrize("cuts", [[], [1, 2, 5, 20, 45, 300, 2000, 2990, 2999]])
@pytest.mark.parametrize("attack", ATTACKS)
def test_an_attack_is_one_alert_however_it_is_cut(scene, attack, cuts):
    fields, subject = ATTACKS[attack]
    in_batches(scene, scene.flows(**{"answered": 0} | fields), cuts)
    scene.wait()
    assert scene.outline() == [(*subject, 3000)]
    assert scene.said("flows") == ["3000"]


@pytest.mark.parametrize("score", [1, 7])
@pytest.mark.parametrize("attack", ["scan", "sweep", "flood", "spoofed flood"])
def test_the_host_detectors_add_no_second_alert_and_no_flows(scene, attack, score):
    fields, subject = ATTACKS[attack]
    watch = HostWatch({})
    in_batches(scene, scene.probes(score=score, **fields), [*range(100, 3000, 100)], watch)
    scene.see(scene.flows()[:0], *watch.flush())
    scene.wait()
    [(*found, flows)] = scene.outline()
    assert tuple(found) == subject and 2990 <= flows <= 3000
    assert len(scene.sent) == 1
    assert scene.incidents()[0]["detectors"][0] == ("rate" if "flood" in attack else "fan_out")


@pytest.mark.parametrize("findings_first", [False, True])
def test_a_scan_a_tunnel_and_a_beacon_of_one_host_are_three(scene, findings_first):
    scan = scene.probes(port=np.arange(1, 10_001), stage=PROVISIONAL)
    tunnel = scene.flows(
        dest=RESOLVER, port=53, proto=UDP, n=40, score=9, answered=np.arange(40) % 2
    )
    beacon = scene.probes(dest=OUTSIDER, n=12, score=1)
    findings = [
        finding_of("rate", scan, shared="src_ip"),
        finding_of("fan_out", scan),
        finding_of("beacon", beacon, 6, SERVICE),
    ]
    for finding in findings if findings_first else []:
        scene.see(beacon[:0], finding)
    scene.see(scan[:5000] + tunnel[:20] + beacon)
    scene.see(scan[5000:] + tunnel[20:], *([] if findings_first else findings))
    scene.wait()
    scene.wait(120)
    scene.see(scan.again(12, stage=REVISED))
    scene.wait()
    assert sorted((dest, flows) for _, dest, _, _, flows in scene.outline()) == [
        (SERVER, 10_000),
        (RESOLVER, 40),
        (OUTSIDER, 12),
    ]
    assert sorted(event["alert"]["signature_id"] for event in scene.sent) == [
        1900003,
        1900004,
        1900006,
    ]


def test_a_scan_hides_nothing_that_its_host_does_later(scene):
    scan = scene.probes(port=np.arange(1, 5001))
    scene.see(scan, finding_of("fan_out", scan))
    scene.wait()
    scene.see(scene.flows(port=4444, score=8))
    scene.see(scene.probes(port=80, n=500))
    beacon = scene.probes(port=8443, n=10, score=1)
    scene.see(beacon, finding_of("beacon", beacon, 6, SERVICE))
    scene.wait()
    assert [port for *_, port, _ in scene.outline()] == [None, 4444, 80, 8443]
    assert len(scene.sent) == 4


def test_a_slow_scan_alerts_once_under_the_id_of_its_first_probe(scene):
    for port in range(1, 30):
        scene.see(scene.probes(port=port))
        scene.wait(45)
    assert scene.outline() == [(HOST, SERVER, "TCP", None, 29)]
    assert scene.said("incident") == [str(scene.incidents()[0]["id"])]


def test_false_alarms_at_one_resolver_do_not_swallow_a_tunnel(scene):
    scene.see(scene.flows(src=SPOOFED[:100], dest=RESOLVER, port=53, proto=UDP, score=3.2))
    for _ in range(60):
        scene.see(false_alarms(RANDOM, scene.now, 2))
        scene.wait(2)
    scene.see(scene.flows(dest=RESOLVER, port=53, proto=UDP, n=30, score=9))
    scene.wait()
    assert [incident["flows"] for incident in scene.incidents(ip=HOST, alerted=True)] == [30]


def test_a_flow_counts_once_through_its_stages_and_windows(scene):
    flows = scene.flows(n=50, stage=PROVISIONAL)
    scene.see(flows[:40] + flows[:10].again(stage=REVISED) + flows[40:].again(1))
    scene.wait(120)
    scene.see(flows[10:].again(stage=REVISED))
    for window in (1, 2):
        scene.see(flows.again(stage=0, window=window))
    scene.wait()
    assert scene.outline() == [(HOST, SERVER, "TCP", 443, 50)]
    assert scene.said("flows") == ["40"]


@pytest.mark.parametrize("order", ["in turn", "overtaken", "together"])
def test_a_normal_final_result_withdraws_an_incident(scene, order):
    early = scene.flows(n=3, stage=PROVISIONAL, score=9)
    final = early.again(1, stage=REVISED)
    for batch in {"in turn": [early, final], "overtaken": [final, early]}.get(
        order, [early + final]
    ):
        scene.see(batch)
    scene.wait()
    assert scene.outline() == scene.sent == []


def test_final_results_replace_provisional_scores(scene):
    early = scene.see(scene.flows(stage=PROVISIONAL, score=[20, 15, 5]))
    scene.see(early[:2].again([1, 4], stage=REVISED))
    scene.wait()
    assert (scene.said("flows"), scene.said("score")) == (["2"], ["5.0"])
    scene.see(early[2:].again(1, stage=REVISED))
    assert [(i["flows"], i["score"], i["alerted"]) for i in scene.incidents()] == [(1, 4, True)]


def test_an_incident_that_was_sent_stays_when_its_flows_prove_normal(scene):
    early = scene.see(scene.flows(stage=PROVISIONAL))
    scene.wait()
    scene.see(early.again(1, stage=REVISED))
    scene.wait()
    [incident] = scene.incidents()
    assert incident["flows"] == 0 and "look normal" in incident["summary"]
    assert len(scene.sent) == 1


@pytest.mark.parametrize("limit", ["REMEMBERED_OF_ONE", "REMEMBERED_FLOWS"])
def test_a_flood_too_large_to_remember_still_counts_once(scene, monkeypatch, limit):
    monkeypatch.setattr(intake, limit, 1000)
    scene.restart()
    flood = scene.probes(src=SPOOFED, stage=PROVISIONAL)
    for stage in (PROVISIONAL, REVISED):
        for start in range(0, 3000, 500):
            scene.see(flood[start : start + 500].again(stage=stage))
        scene.wait(120)
    assert scene.outline() == [(None, SERVER, "TCP", 443, 3000)]
    assert len(scene.sent) == 1


def test_too_many_incidents_at_once_are_lumped_but_for_the_worst(scene, monkeypatch):
    monkeypatch.setattr(intake, "OPENED_AT_ONCE", 50)
    monkeypatch.setattr(intake, "MOST_OPEN", 40)
    scene.see(scene.flows(src=SPOOFED, dest=SPOOFED[::-1], score=3.2) + scene.flows(score=9))
    scene.wait()
    counts = sorted(flows for *_, flows in scene.outline())
    assert counts == [1] * 50 + [2951]
    assert scene.incidents(ip=HOST)[0]["alerted"]
    assert scene.metrics.registry.get_sample_value("oddflow_incidents_open") <= 40


def test_an_incident_is_held_until_it_is_quiet_or_for_ten_seconds(scene):
    scene.see(scene.flows(port=1))
    for second in range(1, 12):
        scene.see(scene.flows(dest=OUTSIDER))
        scene.wait(1)
        assert len(scene.sent) == (second >= 3) + (second >= 10)
    assert scene.said("flows") == ["1", "10"]
    scene.see(scene.flows(dest=RESOLVER))
    scene.close()
    assert len(scene.sent) == 3


def test_an_incident_is_sent_again_when_it_escalates_and_once_a_day(scene):
    for score in (5, 5.5, 6.5, 25, 30):
        scene.see(scene.flows(score=score))
        scene.wait()
    assert scene.said("occasion") == ["new", "escalation"]
    for _ in range(50):
        scene.wait(1800)
        scene.see(scene.flows())
    assert scene.said("occasion") == ["new", "escalation", "reminder"]
    scene.wait()
    scene.wait(7200)
    scene.see(scene.flows())
    scene.wait()
    assert scene.said("occasion")[3:] == ["new"] and len(scene.incidents()) == 2


def test_a_scan_that_turns_blatant_later_is_sent_again(scene):
    for score in (5, 6, 14):
        scan = scene.probes(port=np.arange(100), score=1)
        scene.see(scan, finding_of("fan_out", scan, score))
        scene.wait(50)
    assert [event["alert"]["severity"] for event in scene.sent] == [3, 1]


def test_odd_flows_that_turn_out_to_be_a_beacon_are_sent_once_more(scene):
    for beat in range(12):
        flow = scene.flows(score=9)
        scene.see(flow, *([finding_of("beacon", flow, 6, SERVICE)] if beat > 7 else []))
        scene.wait(30)
    assert [event["alert"]["signature_id"] for event in scene.sent] == [1900003, 1900006]
    assert len(set(scene.said("incident"))) == 1


def test_a_busy_tunnel_is_not_called_a_flood(scene):
    tunnel = scene.flows(dest=RESOLVER, port=53, proto=UDP, n=500, score=9)
    scene.see(tunnel, finding_of("rate", tunnel, 5, SERVICE))
    assert [incident["detectors"] for incident in scene.incidents()] == [["neighbours", "rate"]]


def test_files_alert_apart_from_the_tap_and_from_other_years(scene):
    scene.see(scene.flows())
    for year, origin in enumerate([Origin.FILE, Origin.FILE, Origin.UPLOAD]):
        scene.see(flows_at(1e9 + year * 4e7), origin=origin)
    scene.see(scene.flows(), origin=Origin.UPLOAD)
    scene.wait()
    assert sorted(scene.said("origin")) == ["file", "file", "tap", "upload", "upload"]
    level = scene.level()
    scene.see(false_alarms(RANDOM, 1e9, 25), origin=Origin.FILE)
    scene.wait()
    assert scene.level() == level


@pytest.mark.parametrize(("from_server", "incidents"), [(1, 1), (0, 2)])
def test_a_greeting_that_a_connect_scan_draws_is_part_of_it(scene, from_server, incidents):
    scene.see(scene.probes(port=np.arange(100, 200)))
    greeted = findings_of(scene.flows(port=22))
    greeted.heads.packets["from_server"][:, 0] = from_server
    scene.desk.observe(greeted, [])
    scene.wait()
    assert len(scene.outline()) == len(scene.sent) == incidents


@pytest.mark.parametrize(
    ("reply", "later", "sent"),
    [
        ({"src": SERVER, "src_port": 3}, 0, False),  # port unreachable
        ({"src": hosts("10.2.0.0", 50), "src_port": 3}, 0, False),
        ({"src": SPOOFED, "src_port": 3}, 0, True),  # more errors than probes
        ({"src": SERVER, "src_port": 8}, 0, True),  # a ping
        ({"src": SERVER, "src_port": 3, "dest": RESOLVER}, 0, True),
        ({"src": SERVER, "src_port": 3}, 600, True),
    ],
)
def test_the_errors_that_a_scan_draws_are_no_second_alert(scene, reply, later, sent):
    scene.see(scene.probes(port=np.arange(100, 200), proto=UDP))
    scene.wait(later)
    scene.see(scene.probes(**{"dest": HOST, "proto": ICMP, "port": 0, "score": 9} | reply))
    scene.wait()
    assert [i["alerted"] for i in scene.incidents() if i["proto"] == "ICMP"] == [sent]
    assert len(scene.sent) == 1 + sent


def test_a_reason_names_its_source_where_the_incident_has_many(scene):
    for source in hosts("10.1.0.0", 6):
        scan = scene.probes(src=[source], port=np.arange(100), score=1)
        scene.see(scan, finding_of("fan_out", scan, 9 if source % 256 == 3 else 5))
    [incident] = scene.incidents()
    assert (incident["src_ip"], incident["reasons"]) == (None, ["10.1.0.3 what fan_out saw"])
