"""POST /score with whole captures, and the routes that report on the service."""

import gzip
import re
import socket
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from oddflow.models.card import STARTER_NOTE
from oddflow.service.bus.memory import MemoryBus
from oddflow.service.bus.redis import RedisBus
from oddflow.service.gateway.schemas import Scored
from tests.conftest import ROOT
from tests.service.doubles import (
    PortModel,
    alerts_in,
    capture_from,
    gateway_on,
    leave_early,
    sample,
    worker_on,
)
from tests.service.processes import wait_until

CAPTURE = capture_from([1010, 1099])


def ports_in(reply):
    assert reply.status_code == 200, reply.text
    return [flow["src_port"] for flow in reply.json()["flows"]]


def test_a_capture_is_scored(bus, tmp_path):
    with worker_on(bus), gateway_on(bus, tmp_path) as front:
        reply = front.http.post("/score", content=CAPTURE).json()
    Scored.model_validate(reply, strict=True)
    calm, odd = reply["flows"]
    assert (calm["score"], calm["anomalous"], calm["reasons"]) == (1.0, False, [])
    assert (odd["src_ip"], odd["src_port"], odd["anomalous"]) == ("192.0.2.1", 1099, True)
    assert odd["scores"] == {"disenmamba": 7.425, "freeup": 4.95, "neighbours": 9.9}
    assert odd["reasons"] == [{"packet": 1, "field": "port", "text": "port 1099"}]
    expected = {"packets": 2, "flows": 2, "anomalous": 1, "model": "first", "notes": []}
    assert expected.items() <= reply["summary"].items()
    assert alerts_in(tmp_path) == []  # the caller has the result


def test_every_form_of_upload_gives_the_same_reply(service):
    http = service().http
    forms = [
        {"content": gzip.compress(CAPTURE)},
        {"content": iter([CAPTURE[:5], CAPTURE[5:]])},
        {"content": CAPTURE, "headers": {"Content-Type": "application/x-www-form-urlencoded"}},
        {"files": {"any name": ("a.pcap", CAPTURE)}, "data": {"comment": "ignored"}},
    ]
    plain = http.post("/score", content=CAPTURE).json()
    assert [http.post("/score", **form).json() for form in forms] == [plain] * len(forms)


def test_a_cut_off_part_does_not_spoil_the_next(service):
    parts = [("file", ("a", CAPTURE[:-3])), ("file", ("b", capture_from([7])))]
    reply = service().http.post("/score", files=parts)
    assert ports_in(reply) == [1010, 7]
    assert "part 1 is cut off" in reply.json()["summary"]["notes"][0]


def test_a_reply_too_large_for_memory_is_whole(service):
    ports = list(range(1, 20_001))
    assert ports_in(service().http.post("/score", content=capture_from(ports))) == ports


@pytest.mark.parametrize("body", [b"", capture_from([])])
def test_an_empty_capture_is_an_empty_result(service, body):
    assert ports_in(service().http.post("/score", content=body)) == []


def test_bad_requests_get_one_line_each(service):
    http = service(upload_bytes=2000).http
    refusals = [
        (400, "capture", {"content": b"name,port\nweb,80\n"}),
        (400, "no file", {"files": {"file": (None, "text")}}),
        (400, "multipart", {"content": b"x", "headers": {"Content-Type": "multipart/form-data"}}),
        (413, "2,000 bytes", {"content": bytes(2001)}),
        (413, "2,000 bytes", {"content": iter([bytes(1500)] * 2)}),
        (413, "unpacks", {"content": gzip.compress(capture_from([1] * 100))}),
        (422, "needs stream", {"params": {"seq": 0}}),
        (422, "false_alarm_rate", {"params": {"false_alarm_rate": "nan"}}),
    ]
    for status, words, request in refusals:
        reply = http.post("/score", **request)
        assert (reply.status_code, words in reply.json()["detail"]) == (status, True), reply.text
    assert ports_in(http.post("/score", content=CAPTURE)) == [1010, 1099]


def test_an_upload_that_stalls_gives_up_its_place(service, monkeypatch):
    monkeypatch.setattr("oddflow.service.gateway.uploads.SILENCE_SECONDS", 0.1)
    front = service(requests=1)
    with socket.create_connection(("127.0.0.1", httpx.URL(front.url).port), 10) as stalled:
        stalled.sendall(b"POST /score HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n")
        assert b" 408 " in stalled.recv(100)
    assert ports_in(front.http.post("/score", content=CAPTURE))


def test_overload_is_429_and_the_probes_still_answer(service, model):
    http = service(requests=1).http
    model.gate.clear()
    with ThreadPoolExecutor() as threads:
        first = threads.submit(http.post, "/score", content=CAPTURE)
        wait_until(lambda: model.calls)
        second = http.post("/score", content=CAPTURE)
        assert http.get("/readyz").status_code == 200
        model.gate.set()
    assert (second.status_code, second.headers["Retry-After"]) == (429, "1")
    assert ports_in(first.result())


def test_a_client_that_leaves_frees_its_place(service, model):
    front = service(requests=1)
    leave_early(front, model, "/score", CAPTURE)
    wait_until(lambda: front.http.post("/score").status_code == 200)


def test_no_worker_is_503(bus, tmp_path):
    with gateway_on(bus, tmp_path) as front:
        assert front.http.get("/healthz").status_code == 200
        for path in ("/readyz", "/model", "/thresholds"):
            assert front.http.get(path).status_code == 503
        assert front.http.post("/score", content=CAPTURE).status_code == 503
        with worker_on(bus):
            assert front.http.get("/readyz").status_code == 200
        assert front.http.get("/readyz").status_code == 503


def test_losing_redis_in_a_request_is_503_and_the_service_recovers(own_redis, tmp_path, model):
    bus = RedisBus(own_redis.url, lease=1)
    model.gate.clear()
    with worker_on(bus, model), gateway_on(bus, tmp_path, outage_seconds=0.2) as front:
        with ThreadPoolExecutor() as threads:
            running = threads.submit(front.http.post, "/score", content=CAPTURE)
            wait_until(lambda: model.calls)
            own_redis.stop()
        model.gate.set()
        assert running.result().status_code == 503
        assert "oddflow_bus_up 0.0" in front.http.get("/metrics").text
        own_redis.start()
        wait_until(lambda: front.http.get("/readyz").is_success)
        assert ports_in(front.http.post("/score", content=CAPTURE)) == [1010, 1099]


def test_a_batch_that_cannot_be_scored_fails_the_request(tmp_path):
    bus = MemoryBus()
    with worker_on(bus, PortModel(fails_on=1099)), gateway_on(bus, tmp_path) as front:
        reply = front.http.post("/score", content=CAPTURE)
    assert reply.status_code == 500 and "could not be scored" in reply.json()["detail"]


@pytest.mark.parametrize("model", [PortModel(calibrated=False)])
def test_an_uncalibrated_model_gives_no_verdict_and_says_why(service):
    reply = service().http.post("/score", content=CAPTURE).json()
    assert [flow["anomalous"] for flow in reply["flows"]] == [None, None]
    assert (reply["summary"]["anomalous"], reply["summary"]["notes"]) == (None, [STARTER_NOTE])


def test_the_model_and_the_routes_are_described(service):
    http = service().http
    model = http.get("/model").json()
    assert (model["id"], model["device"], len(model["workers"])) == ("first", "cpu", 1)
    paths = http.get("/openapi.json").json()["paths"]
    table = (ROOT / "docs" / "api.md").read_text().partition("\n## ")[0]
    listed = re.findall(r"`(?:[A-Z]+ )?(/[^`?]*)", table)
    assert set(listed) <= {*paths, "/docs", "/openapi.json"}
    manual = "".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
    assert [path for path in paths if path not in manual] == []
    assert "multipart/form-data" in paths["/score"]["post"]["requestBody"]["content"]


def test_metrics_count_what_went_through(tmp_path):
    bus = MemoryBus()
    not_ip = CAPTURE[24:40] + bytes(28)
    with worker_on(bus) as worker, gateway_on(bus, tmp_path) as front:
        for _ in range(2):
            reply = front.http.post("/score", content=CAPTURE + not_ip).json()
        text = front.http.get("/metrics").text
    (reason,) = reply["summary"]["skipped"]
    assert "oddflow_queue_batches" in {f.name for f in text_string_to_metric_families(text)}
    assert sample(front.metrics, "packets_total") == 6
    assert sample(front.metrics, "packets_skipped_total", reason=reason) == 2
    assert sample(front.metrics, "flows_total") == sample(front.metrics, "results_total") == 4
    assert sample(front.metrics, "score_request_seconds_count", status="200") == 2
    assert sample(worker, "anomalies_total", detector="neighbours", protocol="UDP") == 2
    assert [sample(worker, "score_bucket", le=le) for le in ("0.5", "1.0", "+Inf")] == [0, 2, 4]
    assert sample(worker, "batch_flows_sum") == 4
    assert sample(worker, "queue_lag_seconds_count", queue="quick") == 2
    assert sample(worker, "model_info", model="first", preset="default", device="cpu") == 1
