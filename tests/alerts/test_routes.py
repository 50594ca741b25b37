"""The routes, on a gateway with three stored incidents and a scan."""

import json
import subprocess

import pytest

from oddflow.service.bus.memory import MemoryBus
from oddflow.service.metrics import Metrics
from oddflow.service.monitor.store import Changes, IncidentStore
from tests.alerts.scenes import HOST, OUTSIDER, batches_of, feed, probes, stored_incident
from tests.service.doubles import gateway_on

STORED = [
    stored_incident(1, src_ip="192.168.0.1", names=["cdn.example.com"], summary="ws4.corp calls"),
    stored_incident(2, src_ip="192.168.0.10", names=["badexample.com"], severity_score=5),
    stored_incident(3, src_ip="2001:db8::1", dest_port=53, origin="file", summary="443 flows"),
]


@pytest.fixture(scope="module")
def front(tmp_path_factory):
    state = tmp_path_factory.mktemp("state")
    with (history := IncidentStore(state, Metrics(MemoryBus()))).opened():
        history.save(Changes({incident.id: incident for incident in STORED}))
    with gateway_on(MemoryBus(), state) as front:
        scan = batches_of(probes(targets=[OUTSIDER], at=-60), ended=True)
        feed(front.gateway.monitor.incidents, scan)
        yield front


def find(front, **query):
    return front.http.get("/alerts", params=query).raise_for_status().json()["alerts"]


def named(incidents):
    return " ".join("scan" if each["id"] > 3 else str(each["id"]) for each in incidents)


@pytest.mark.parametrize(
    ("query", "found"),
    [
        ({}, "3 2 1 scan"),
        ({"order": "severity"}, "scan 2 3 1"),
        ({"limit": 1, "offset": 1}, "2"),
        ({"id": 2}, "2"),
        ({"severity": 3, "origin": "tap", "detector": "beacon"}, "2 1"),
        ({"alerted": True}, "scan"),
        ({"verdict": "normal"}, ""),
        ({"ip": "192.168.0.1"}, "1"),
        ({"ip": "192.168.0.77/24"}, "2 1"),
        ({"ip": "2001:DB8::/32"}, "3"),
        ({"port": 3389}, "scan"),
        ({"port": 3500}, ""),
        ({"name": "Example.com"}, "1"),
        ({"since": "2023-11-14T23:13:22+01:00"}, "3 2"),
        ({"since": "2023-11-14T23:13:21 01:00", "until": "2023-11-14T22:13:22"}, "2 1"),
        ({"since": "0001-01-01", "until": "9999-12-31", "ip": " "}, "3 2 1 scan"),
        ({"q": "192.168.0.1"}, "1"),
        ({"q": "3389"}, "scan"),
        ({"q": "443"}, "2 1"),
        ({"q": "3"}, "3"),
        ({"q": "example.com"}, "1"),
        ({"q": "WS4.corp, call"}, "1"),
        ({"q": "c%e"}, ""),
        ({"q": "' OR 1=1; DROP TABLE incidents --\0"}, ""),
    ],
)
def test_search(front, query, found):
    assert named(find(front, **query)) == found


@pytest.mark.parametrize(
    ("method", "path", "body", "status"),
    [
        ("GET", f"/alerts?offset={10**30}", None, 422),
        ("GET", "/alerts?ip=%00", None, 422),
        ("GET", "/alerts?since=yesterday", None, 422),
        ("GET", "/alerts?src_ip=10.0.0.1", None, 422),
        ("GET", "/alerts?detector=snort", None, 422),
        ("GET", f"/alerts/{10**30}", None, 422),
        ("GET", "/alerts/9", None, 404),
        ("GET", "/alerts/9/pcap", None, 404),
        ("PUT", "/alerts/9/verdict", {"verdict": "normal"}, 404),
        ("PUT", "/alerts/9/verdict", {}, 422),
        ("POST", "/suppressions", {"comment": "all", "proto": None}, 422),
        ("POST", "/suppressions", {"src_ip": " ", "dest_port": 22}, 422),
        ("POST", "/suppressions", {"dest_port": 10**30}, 422),
        ("POST", "/suppressions", {"ip": HOST, "dest_prot": 1}, 422),
        ("POST", "/suppressions", {"ip": HOST, "expires": "2001-01-01"}, 422),
        ("POST", "/suppressions", {"ip": HOST, "expires": "9999-12-31T23:59-12:00"}, 422),
        ("POST", "/suppressions", {"ip": HOST, "comment": "\ud800"}, 422),
        ("POST", "/suppressions/preview", {"ip": "10.9.0.4/2"}, 422),
        ("DELETE", "/suppressions/%00", None, 404),
    ],
)
def test_bad_requests_are_refused(front, method, path, body, status):
    reply = front.http.request(method, path, content=json.dumps(body))
    assert reply.status_code == status and isinstance(reply.json()["detail"], str)


def risky(front):
    return [host.ip for host in front.gateway.monitor.incidents.host_risks()]


def test_a_verdict_is_set_and_taken_back(front):
    for verdict in ("confirmed", "normal", None):
        reply = front.http.put("/alerts/2/verdict", json={"verdict": verdict}).json()
        assert reply["verdict"] == front.http.get("/alerts/2").json()["verdict"] == verdict
        assert named(find(front, verdict=verdict or "none", ip="192.168.0.10")) == "2"
        assert ("192.168.0.10" in risky(front)) == (verdict != "normal")
    assert risky(front) == [HOST, "192.168.0.10", "192.168.0.1", "2001:db8::1"]


def test_a_rule_is_previewed_added_once_shown_and_deleted(front):
    def preview():
        return front.http.post("/suppressions/preview", json=wanted).json()

    wanted = {"src_ip": "192.168.0.9/24", "proto": "tcp", "dest_port": None}
    assert (named(preview()["alerts"]), preview()["total"]) == ("2 1", 2)
    assert not preview()["duplicate_of"] and not find(front, id=1)[0]["suppressed_by"]
    for comment in ("first", "<b>\0"):
        reply = front.http.post("/suppressions", json=wanted | {"comment": comment})
    rule = reply.json()
    assert (reply.status_code, rule["src_ip"], rule["comment"]) == (201, "192.168.0.0/24", "<b>\0")
    assert front.http.get("/suppressions").json()["suppressions"] == [rule]
    assert preview()["duplicate_of"] == rule["id"] and risky(front) == [HOST, "2001:db8::1"]
    assert [each["suppressed_by"] for each in find(front)] == [None, rule["id"], rule["id"], None]
    assert front.http.delete(f"/suppressions/{rule['id']}").status_code == 204
    assert front.http.get("/suppressions").json()["suppressions"] == []


def test_tshark_reads_the_packets_of_a_scan(front, program):
    [scan] = find(front, detector="fan_out")
    pcap = front.http.get(f"/alerts/{scan['id']}/pcap").content
    command = [program("tshark"), "-r", "-", "-Tfields", "-eip.src", "-etcp.dstport"]
    lines = subprocess.run(command, input=pcap, capture_output=True, check=True).stdout.decode()
    ports = [example["dest_port"] for example in scan["examples"]]
    assert sorted(lines.splitlines()) == sorted(f"{HOST}\t{port}" for port in ports)
    head = front.gateway.monitor.incidents.example(scan["id"], scan["examples"][-1]["flow_id"], 0)
    assert head.flows["dest_port"].tolist() == ports[-1:]
