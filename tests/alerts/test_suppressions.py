import numpy as np
import pytest

from oddflow.errors import OddflowError
from oddflow.service.monitor.alerts.rules import read_rules
from oddflow.settings import SettingsError
from oddflow.traffic.heads import PROVISIONAL, REVISED
from tests.alerts.scenes import (
    HOST,
    ICMP,
    OUTSIDER,
    RESOLVER,
    SERVER,
    UDP,
    Scene,
    finding_of,
    hosts,
)
from tests.service.doubles import sample

CLEAN = """\
# The scanner, and backups
src_ip=10.9.0.0/24 # our scanner
dest_ip=2001:db8::5 dest_port=8000-8099 proto=TCP expires=2030-01-01T18:00
ip=10.0.0.7
detector=fan_out dest_port=445
"""
AS_TYPED = """\ufeff\r
  # The scanner, and backups\r
\tSRC = 10.9.0.77/24   #   our scanner \r
Dest-IP: "2001:DB8::5/128", Port: 8000:8099; protocol\u00a0tcp expires 2030-01-01 19:00+01:00\r
10.0.0.7,\r
\r
--detector=Fan-Out port=445"""


def test_a_file_as_typed_reads_like_a_clean_one(tmp_path):
    (tmp_path / "clean").write_text(CLEAN)
    (tmp_path / "typed").write_bytes(AS_TYPED.encode())
    rules = read_rules(tmp_path / "clean")
    assert read_rules(tmp_path / "typed") == rules and len(rules) == 4
    assert rules[1].fields() == {
        **dict.fromkeys(["ip", "src_ip", "detector"]),
        "dest_ip": "2001:db8::5",
        "dest_port": "8000-8099",
        "proto": "TCP",
        "comment": "",
        "expires": "2030-01-01T18:00:00+00:00",
    }
    assert (rules[0].comment, rules[2].fields()["ip"]) == ("our scanner", "10.0.0.7")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("src=10.0.0.300", "not an address"),
        ("port=80,443", "one value"),
        ("port=70000", "not a port"),
        ("10.0.0.1 10.0.0.2", "twice"),
        ("port=", "no value"),
        ("expires=2030-01-01 # all", "at least one"),
        ("port=1 expires=7d", "not a time"),
        ("port=1 expires=01/02/2030", "not a time"),
        ("proto=icmp port=8", "no ports"),
        ("detector=snort", "not one of"),
    ],
)
def test_a_bad_line_stops_the_start_and_is_named(tmp_path, line, cause):
    (file := tmp_path / "rules").write_text(f"port=1\n\n{line}\n")
    with pytest.raises(SettingsError, match=f"rules, line 3: .*{cause}"):
        Scene(tmp_path, suppressions=file)


def test_the_file_is_followed_and_a_bad_edit_keeps_the_old_rules(tmp_path, caplog):
    (file := tmp_path / "rules").write_text("port=1")
    with Scene(tmp_path, suppressions=file) as scene:
        for edit in ("port=1\nport=2", "port=1\nprot=3"):
            file.write_text(edit)
            scene.see(scene.flows(port=[1, 2]))
        listing = scene.desk.suppressions()
        assert [rule["suppressed"] for rule in listing["suppressions"]] == [2, 2]
        assert "line 2" in listing["file_error"] and "line 2" in caplog.text
        with pytest.raises(SettingsError, match="delete it there"):
            scene.desk.unsuppress(listing["suppressions"][0]["id"])
        file.write_text("")
        scene.see(scene.flows(port=1))
        assert len(scene.incidents()) == 1 and not scene.desk.suppressions()["file_error"]


@pytest.mark.parametrize(
    ("rule", "hidden"),
    [
        ({"src_ip": "10.0.0.64/26"}, "web dns ping"),
        ({"dest_ip": HOST}, "inbound"),
        ({"ip": "203.0.113.0/24"}, "web inbound"),
        ({"ip": "0.0.0.0/0"}, "web dns ping inbound"),
        ({"ip": "a00::/8"}, "six"),
        ({"dest_port": "0-53"}, "dns inbound"),
        ({"proto": "icmp"}, "ping"),
        ({"src_ip": HOST, "proto": "tcp", "dest_port": 443, "detector": "neighbours"}, "web"),
        ({"src_ip": HOST, "detector": "beacon"}, ""),
    ],
)
def test_a_rule_hides_what_matches_all_its_fields(scene, rule, hidden):
    flows = {
        "web": scene.flows(dest=OUTSIDER),
        "dns": scene.flows(dest=RESOLVER, proto=UDP, port=53),
        "ping": scene.flows(proto=ICMP, port=0),
        "inbound": scene.flows(src=OUTSIDER, dest=HOST, port=22),
        "six": scene.flows(src="a00:42::", dest="a00:a::"),  # its bytes begin as 10.0.0.66's do
    }
    scene.desk.suppress(rule)
    scene.see(sum(flows.values(), scene.flows()[:0]))
    shown = {incident["examples"][0]["flow_id"] for incident in scene.incidents()}
    assert [
        name for name in flows if flows[name].flows["flow_id"][0] not in shown
    ] == hidden.split()
    assert sample(scene.metrics, "suppressed_total") == len(hidden.split())


def test_suppressing_one_detector_hides_nothing_that_others_found(scene):
    for detector in ("neighbours", "rate"):
        scene.desk.suppress({"detector": detector})
    scene.see(scene.flows(port=1, score=9) + scene.flows(port=2, score=9, scores=[5, 1, 9]))
    scan = scene.probes(dest=OUTSIDER, port=np.arange(50))
    scene.see(scan, finding_of("fan_out", scan, 8), finding_of("rate", scan, 12))
    scene.wait()
    assert [event["alert"]["metadata"]["detector"] for event in scene.sent] == [
        ["fan_out"],
        ["disenmamba"],
    ]
    assert scene.said("score") == ["8.0", "5.0"]


def test_a_rule_reaches_incidents_that_are_being_held(scene):
    scene.see(scene.flows(port=1, n=3) + scene.flows(port=2, score=9, scores=[5, 1, 9]))
    scene.desk.suppress({"detector": "neighbours"})
    scene.wait()
    assert scene.said("score") == ["5.0"] and len(scene.incidents()) == 1
    assert scene.desk.suppressions()["suppressed"] == 3


@pytest.mark.parametrize("shared", ["dest_ip", "src_ip", "dest_ip proto dest_port"])
def test_a_rule_from_an_incidents_fields_silences_it(scene, shared):
    def flood(examples):
        flows = scene.probes(n=50, src=HOST if "src" in shared else hosts("198.18.0.0", 50))
        scene.see(flows, finding_of("rate", flows[:examples], shared=shared, flows=50))
        scene.wait()
        scene.wait(7200)

    flood(4)
    [incident] = scene.incidents()
    scene.desk.suppress(
        {name: incident[name] for name in ("src_ip", "dest_ip", "proto", "dest_port")}
    )
    flood(4)
    flood(1)
    assert len(scene.sent) == len(scene.incidents()) == 1


def test_a_rule_for_one_port_or_host_does_not_hide_a_scan_that_touched_it(scene):
    scene.desk.suppress({"dest_port": 80})
    scene.desk.suppress({"src_ip": OUTSIDER, "dest_ip": "10.0.0.0/8"})
    scan, sweep = scene.probes(port=80, score=1), scene.probes(src=OUTSIDER, score=1)
    scene.see(scan, finding_of("fan_out", scan), finding_of("fan_out", sweep, shared="src_ip"))
    assert scene.outline() == [(HOST, SERVER, "TCP", None, 1)]


def test_rules_count_a_flow_once_outlast_a_restart_and_expire(scene):
    rule = scene.desk.suppress({"dest_port": 443, "comment": "tonight", "expires": "8h"})
    flows = scene.see(scene.flows(n=5, stage=PROVISIONAL))
    scene.see(flows.again(stage=REVISED))
    scene.restart()
    assert scene.desk.suppressions()["suppressions"] == [rule | {"suppressed": 5}]
    scene.wait(8 * 3600 + 1)
    scene.see(scene.flows())
    assert len(scene.incidents()) == 1
    assert scene.desk.suppressions() == {"suppressions": [], "suppressed": 5, "file_error": None}


@pytest.mark.parametrize(("text", "cause"), [('{"format": 2}', "newer"), ('{"for', "damaged")])
def test_saved_rules_that_cannot_be_read_stop_the_start(tmp_path, text, cause):
    (tmp_path / "suppressions.json").write_text(text)
    with pytest.raises(OddflowError, match=cause):
        Scene(tmp_path)
