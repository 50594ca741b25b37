"""The routes, on a gateway that has seen a scan and a tunnel."""

import json
import subprocess

import numpy as np
import pytest

from oddflow.service.bus.memory import MemoryBus
from tests.alerts.scenes import (
    HOST,
    OUTSIDER,
    RESOLVER,
    SECRET,
    SERVER,
    START,
    UDP,
    finding_of,
    findings_of,
    flows_at,
)
from tests.service.doubles import gateway_on, sample


@pytest.fixture(scope="module")
def front(tmp_path_factory):
    with gateway_on(MemoryBus(), tmp_path_factory.mktemp("state")) as front:
        scan = flows_at(START, OUTSIDER, port=np.arange(1, 101), score=1, answered=0)
        tunnel = flows_at(START + 60, dest=RESOLVER, port=53, proto=UDP, n=2)
        findings = findings_of(scan + tunnel, field="name_length")
        front.gateway.monitor.desk.observe(findings, [finding_of("fan_out", scan)])
        yield front


def find(front, **query):
    reply = front.http.get("/alerts", params=query)
    assert reply.is_success and SECRET not in reply.content
    return reply.json()["alerts"]


@pytest.mark.parametrize(
    ("query", "protocols"),
    [
        ({}, "UDP TCP"),
        ({"order": "severity"}, "TCP UDP"),
        ({"limit": 1, "offset": 1}, "TCP"),
        ({"severity": 1}, "TCP"),
        ({"ip": RESOLVER}, "UDP"),
        ({"ip": "203.0.113.77/24"}, "TCP"),
        ({"port": 53, "detector": "neighbours", "origin": "tap"}, "UDP"),
        ({"detector": "fan_out"}, "TCP"),
        ({"verdict": "normal"}, ""),
        ({"since": "2027-01-15T09:00:30+01:00"}, "UDP"),
        ({"since": "2027-01-15T09:00:30 01:00"}, "UDP"),
        ({"since": "0001-01-01"}, "UDP TCP"),
        ({"since": "9999-12-31"}, ""),
        ({"q": f"NAME_length {HOST}"}, "UDP"),
        ({"q": "%"}, ""),
        ({"q": "' OR 1=1; DROP TABLE incidents --\0"}, ""),
    ],
)
def test_search(front, query, protocols):
    assert [incident["proto"] for incident in find(front, **query)] == protocols.split()


@pytest.mark.parametrize(
    ("method", "path", "body", "status"),
    [
        ("GET", f"/alerts?offset={10**30}", None, 422),
        ("GET", "/alerts?ip=%00", None, 422),
        ("GET", "/alerts?since=yesterday", None, 422),
        ("GET", f"/alerts/{10**30}", None, 422),
        ("GET", "/alerts/1", None, 404),
        ("GET", "/alerts/1/pcap", None, 404),
        ("PUT", "/alerts/1/verdict", {"verdict": "normal"}, 404),
        ("PUT", "/alerts/1/verdict", {}, 422),
        ("POST", "/suppressions", {"comment": "all", "ip": " ", "proto": None}, 422),
        ("POST", "/suppressions", {"dest_port": 10**30}, 422),
        ("POST", "/suppressions", {"ip": HOST, "dest_prot": 1}, 422),
        ("POST", "/suppressions", {"ip": HOST, "expires": "2001-01-01"}, 422),
        ("POST", "/suppressions", {"ip": HOST, "expires": "9999-12-31T23:59-12:00"}, 422),
        ("POST", "/suppressions", {"ip": HOST, "comment": "\ud800"}, 422),
        ("DELETE", "/suppressions/%00", None, 404),
    ],
)
def test_bad_requests_are_refused(front, method, path, body, status):
    reply = front.http.request(method, path, content=json.dumps(body))
    assert reply.status_code == status and isinstance(reply.json()["detail"], str)


def test_a_verdict_is_set_and_taken_back(front):
    [incident] = find(front, port=53)
    path = f"/alerts/{incident['id']}"
    for verdict in ("confirmed", None):
        reply = front.http.put(f"{path}/verdict", json={"verdict": verdict}).json()
        assert reply["verdict"] == front.http.get(path).json()["verdict"] == verdict
        assert len(find(front, verdict="confirmed")) == bool(verdict)


def test_a_rule_is_added_listed_and_deleted(front):
    wanted = {"src_ip": "192.0.2.9/24", "proto": "udp", "dest_port": None, "comment": "<b>\0"}
    reply = front.http.post("/suppressions", json=wanted)
    rule = reply.json()
    assert (reply.status_code, rule["src_ip"], rule["comment"]) == (201, "192.0.2.0/24", "<b>\0")
    assert front.http.get("/suppressions").json()["suppressions"] == [rule]
    assert front.http.delete(f"/suppressions/{rule['id']}").status_code == 204
    assert front.http.get("/suppressions").json()["suppressions"] == []


def test_tshark_reads_the_packets_of_a_host_finding(front, program):
    [scan] = find(front, detector="fan_out")
    pcap = front.http.get(f"/alerts/{scan['id']}/pcap").content
    command = [program("tshark"), "-r", "-", "-Tfields", "-eip.src", "-etcp.dstport"]
    lines = subprocess.run(command, input=pcap, capture_output=True, check=True).stdout.decode()
    ports = [example["dest_port"] for example in scan["examples"]]
    assert sorted(lines.splitlines()) == sorted(f"{OUTSIDER}\t{port}" for port in ports)
    head = front.gateway.monitor.desk.example(scan["id"], scan["examples"][2]["flow_id"], 0)
    assert len(ports) == 8 and head.flows["dest_port"].tolist() == [ports[2]]


def test_the_eve_event(scene):
    scan = scene.probes(src=OUTSIDER, port=[21, 22, 23, 25], score=[4, 7, 5, 6])
    scene.see(scan, finding_of("fan_out", scan, 10))
    scene.wait()
    [event], [incident], time = scene.sent, scene.incidents(), "2027-01-15T08:00:00.000000+0000"
    assert event == {
        "timestamp": time,
        "event_type": "alert",
        "flow_id": scan.flows["flow_id"][1],
        "community_id": incident["examples"][0]["community_id"],
        "proto": "TCP",
        "src_ip": OUTSIDER,
        "src_port": 32769,
        "dest_ip": SERVER,
        "dest_port": 22,
        "alert": {
            "action": "allowed",
            "gid": 1,
            "signature_id": 1900004,
            "rev": 1,
            "signature": "ODDFLOW scan or sweep (fan_out)",
            "category": "Detection of a Network Scan",
            "severity": 1,
            "metadata": {
                "incident": [str(incident["id"])],
                "occasion": ["new"],
                "summary": [f"4 TCP probes from {OUTSIDER} to {SERVER}, many ports"],
                "flows": ["4"],
                "first_seen": [time],
                "direction": ["inbound"],
                "origin": ["tap"],
                "severity_score": ["12.5"],
                "score": ["10.0"],
                "score_fan_out": ["10.0"],
                "score_disenmamba": ["2.0"],
                "score_freeup": ["1.0"],
                "score_neighbours": ["7.0"],
                "detector": ["fan_out", "neighbours"],
                "reason": ["what fan_out saw", "packet 1, odd ttl"],
                "example": [
                    f"{time} TCP {OUTSIDER}:{source} -> {SERVER}:{port}"
                    for source, port in ((32769, 22), (32771, 25), (32770, 23))
                ],
                "window": ["0"],
                "model": ["first"],
            },
        },
    }
    for name in ("alerts_total", "incidents_total"):
        assert sample(scene.metrics, name, detector="fan_out", severity="1") == 1
