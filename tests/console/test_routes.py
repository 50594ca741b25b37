import gzip
import re
from datetime import datetime

import pytest

from oddflow.service.access import PAGES
from oddflow.service.gateway import hunt
from oddflow.service.gateway.page import STATIC
from tests.alerts.scenes import HOST, probes
from tests.packets import CLIENT, RAW, SERVER, START, ethernet, ip, pcap, udp
from tests.service.doubles import capture_from, heads_from, scored_from


def test_an_upload_is_explained_without_being_counted_again(service):
    front = service()
    first, second = capture_from([1010, 1090])[:-5], gzip.compress(capture_from([1020, 1095]))
    files = [("file", first), ("file", second)]
    flows = front.http.post("/score", files=files).json()["flows"]
    counted = re.compile(r"^oddflow_(?:packets|flows)_\S*total.*", re.MULTILINE)
    before = counted.findall(front.http.get("/metrics").text)
    assert len(flows) == 3 and before
    for flow in flows:
        found = front.http.post("/explain", params={"flow_id": flow["flow_id"]}, files=files).json()
        assert f"udp.srcport == {flow['src_port']}" in found["wireshark_filter"]
        [packet] = found["head"]
        assert packet["bytes"][40:44] == f"{flow['src_port']:04x}"
        assert (packet["from"], packet["fields"], found["model"]) == ("client", [], None)
    assert counted.findall(front.http.get("/metrics").text) == before


def test_a_later_window_is_explained_with_its_own_packets(service):
    http = service().http
    packets = [ip(CLIENT, SERVER, udp(1010, 9, b"%04d" % at)) for at in range(600)]
    capture = pcap([(float(at), ethernet(packet)) for at, packet in enumerate(packets)])
    later = next(f for f in http.post("/score", content=capture).json()["flows"] if f["window"])
    query = {name: later[name] for name in ("flow_id", "window")}
    head = http.post("/explain", params=query, content=capture).json()["head"]
    seconds = datetime.fromisoformat(later["timestamp"]).timestamp() - START
    assert bytes.fromhex(head[0]["bytes"]).endswith(b"%04d" % seconds)


@pytest.mark.parametrize(
    ("query", "body", "status"),
    [
        ("flow_id=1", capture_from([1010]), 400),
        ("flow_id=1", b"no capture at all, and long enough to tell", 400),
        ("flow_id=1", bytes(2000), 413),
        ("flow_id=1", gzip.compress(capture_from([1010] * 100)), 413),
        (f"flow_id={1 << 64}", b"", 422),
        ("flow_id=1&window=65536", b"", 422),
    ],
    ids=["absent", "no capture", "large", "large unpacked", "flow_id", "window"],
)
def test_explaining_has_the_limits_of_scoring(service, query, body, status):
    reply = service(upload_bytes=1000).http.post(f"/explain?{query}", content=body)
    assert reply.status_code == status, reply.text


def test_explaining_waits_its_turn_with_the_uploads(service):
    front = service(requests=1)
    with front.gateway.admitted():
        assert front.http.post("/explain?flow_id=1").status_code == 429


def test_a_hunt_that_cannot_give_every_flow_gives_those_of_its_incidents(service, monkeypatch):
    monkeypatch.setattr(hunt, "MAX_FLOWS", 20)
    others = [(0, ip(f"10.0.1.{host}", SERVER, udp(2000, 9))) for host in range(30)]
    found = service().http.post("/hunt", content=pcap(others + probes(at=300), RAW)).json()
    assert [flow["src_ip"] for flow in found["flows"]] == [HOST] * 20


def test_recent_flows_are_counted_listed_and_explained(service):
    front = service()
    front.gateway.monitor.recent.add(scored_from(heads_from([1010, 1090, 1035])))
    recent = front.http.get("/recent").json()
    assert [sum(recent["series"][name]) for name in ("flows", "anomalous")] == [3, 2]
    assert {"false_alarm_rate": 0.0001, "flows": 1} in recent["would_flag"]
    flows = front.http.get("/recent/flows?limit=2").json()["flows"]
    assert [(flow["src_port"], flow["has_packets"]) for flow in flows] == [(1090, 1), (1035, 1)]
    [packet] = front.http.get("/explain/recent?flow_id=1090").json()["head"]
    assert packet["bytes"] == bytes(range(28, 56)).hex()
    for gone in ("recent?flow_id=1090&window=1", "recent?flow_id=7", "alerts/7?flow_id=1090"):
        assert front.http.get(f"/explain/{gone}").status_code == 404


def test_the_page_has_only_its_own_files_and_needs_no_token(service):
    http = service(token="t0ken").http
    for path in ["/", "/docs", *(f"/static/{file.name}" for file in STATIC.iterdir())]:
        reply = http.get(path)
        assert PAGES.fullmatch(path) and reply.is_success, path
        assert not re.findall(r"https?://(?!www\.w3\.org/|attack\.mitre\.org/|\[)", reply.text), (
            path
        )
    assert http.get("/static/main.js").headers["content-type"].startswith("text/javascript")
    assert http.get("/static/routes.py").status_code == 404
    assert http.get("/static/..%2Froutes.py").status_code == 401
