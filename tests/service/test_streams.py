"""POST /score with a capture in chunks, and the client that is built on it."""

import gzip
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from oddflow.client import Client, ServiceError
from oddflow.service.bus import Queue
from oddflow.service.bus.memory import MemoryBus
from oddflow.service.bus.redis import RedisBus
from oddflow.settings import SettingsError
from tests.service.conftest import LEASE
from tests.service.doubles import (
    capture_from,
    gateway_on,
    leave_early,
    sample,
    worker_on,
)
from tests.service.processes import free_port, wait_until

PORTS = [1050, 1010, 1060, 1020, 1070]
CAPTURE = capture_from(PORTS, seconds_apart=200)
FIRST, REST = CAPTURE[:120], CAPTURE[120:]  # two packets and part of the third


def send(front, body, stream="s", **query):
    return front.http.post("/score", params={"stream": stream, **query}, content=body)


def ports_in(*replies):
    assert all(reply.is_success for reply in replies), [reply.text for reply in replies]
    return [flow["src_port"] for reply in replies for flow in reply.json()["flows"]]


def odd_flows_in_incidents(front):
    incidents = front.http.get("/alerts").json()["alerts"]
    return sum(flow["anomalous"] for incident in incidents for flow in incident["examples"])


def odd_flows_stored(state):
    with gateway_on(MemoryBus(), state) as front:
        return odd_flows_in_incidents(front)


def test_any_cuts_give_the_same_records_as_the_whole(service):
    front = service()
    whole = front.http.post("/score", content=CAPTURE).json()

    @settings(max_examples=25)
    @given(st.sampled_from([CAPTURE, gzip.compress(CAPTURE)]), st.lists(st.integers(0, 250)))
    def check(capture, cuts):
        ends = [0, *sorted(cuts[:4]), len(capture)]
        replies = [
            send(front, capture[ends[at] : ends[at + 1]], final=at == len(ends) - 2).json()
            for at in range(len(ends) - 1)
        ]
        assert [flow for reply in replies for flow in reply["flows"]] == whole["flows"]
        assert replies[-1]["summary"] == whole["summary"]

    check()


def test_a_repeat_gets_the_same_reply_and_anything_else_out_of_turn_409(service, model):
    front = service()
    first = send(front, FIRST, seq=0)
    assert ports_in(first) == [1050]
    assert send(front, FIRST, seq=0).content == first.content
    assert send(front, REST, seq=0).status_code == 409
    assert send(front, REST, seq=2).status_code == 409
    assert send(front, REST, stream="unknown", seq=1).status_code == 409
    last = send(front, REST, seq=1, final=True)
    assert send(front, REST, seq=1, final=True).content == last.content
    assert send(front, b"", seq=2).status_code == 409
    assert ports_in(first, last) == PORTS == [port for call in model.calls for port in call]
    assert ports_in(send(front, capture_from([5]), seq=0, final=True)) == [5]  # the name is free


def test_a_repeat_that_overtakes_its_first_sending_waits_for_it(service, model):
    front = service()
    model.gate.clear()
    with ThreadPoolExecutor() as threads:
        both = [threads.submit(send, front, FIRST, seq=0) for _ in range(2)]
        wait_until(lambda: model.calls)
        model.gate.set()
    assert [ports_in(reply.result()) for reply in both] == [[1050], [1050]]
    assert model.calls == [[1050]]


def test_a_chunk_that_got_no_reply_can_be_sent_again(tmp_path):
    bus = MemoryBus()
    with gateway_on(bus, tmp_path, outage_seconds=0.1) as front:
        with worker_on(bus):
            first = send(front, FIRST, seq=0)
        assert send(front, REST, seq=1).status_code == 503
        with worker_on(bus):
            assert send(front, b"", seq=2).status_code == 409
            assert ports_in(first, send(front, REST, seq=1), send(front, b"", final=True)) == PORTS


def test_open_streams_are_limited(service, tmp_path):
    front = service(streams=1)
    send(front, FIRST, stream="a")
    refused = send(front, FIRST, stream="b")
    assert (refused.status_code, refused.headers["Retry-After"]) == (429, "1")
    send(front, REST, stream="a", final=True)
    assert send(front, FIRST, stream="b").is_success
    assert front.http.delete("/score", params={"stream": "b"}).status_code == 204
    assert sample(front.metrics, "streams_open") == 0


def test_an_idle_stream_is_flushed_to_the_monitor(service):
    front = service(stream_idle_seconds=0.1)
    assert ports_in(send(front, CAPTURE, seq=0)) == PORTS[:-1]
    assert wait_until(lambda: odd_flows_in_incidents(front)) == 1
    assert send(front, b"", seq=1).status_code == 409


def test_results_that_the_client_never_saw_become_incidents(service, model):
    front = service(stream_idle_seconds=0.1)
    leave_early(front, model, "/score?stream=s", CAPTURE)
    wait_until(lambda: sample(front.metrics, "streams_flushed_total"))
    model.gate.set()
    wait_until(lambda: odd_flows_in_incidents(front) == 3)


def test_a_damaged_chunk_closes_the_stream_and_loses_no_flow(service):
    front = service()
    assert send(front, CAPTURE + b"\xff" * 64, seq=0).status_code in (400, 413)
    assert send(front, b"", seq=1).status_code == 409
    wait_until(lambda: odd_flows_in_incidents(front) == 3)


@pytest.mark.parametrize("end", ["stop", "damage", "timeout"])
def test_a_stream_without_alerts_raises_none_however_it_ends(tmp_path, model, end):
    bus = MemoryBus()
    with worker_on(bus, model), gateway_on(bus, tmp_path) as front:
        assert ports_in(send(front, FIRST, seq=0, alerts=False)) == [1050]
        if end == "damage":
            assert send(front, REST + b"\xff" * 64, seq=1).status_code in (400, 413)
        if end == "timeout":
            leave_early(front, model, "/score?stream=s&seq=1", REST)
            model.gate.set()
    assert not odd_flows_stored(tmp_path) and not sample(front.metrics, "streams_flushed_total")


def test_stopping_flushes_open_streams(tmp_path):
    bus = MemoryBus()
    with worker_on(bus), gateway_on(bus, tmp_path) as front:
        send(front, capture_from(PORTS))
    assert odd_flows_stored(tmp_path) == 3


def test_open_flows_wait_in_redis_if_the_workers_stopped_first(redis_url, tmp_path):
    bus = RedisBus(redis_url, lease=LEASE)
    with gateway_on(bus, tmp_path) as front, worker_on(bus):
        send(front, capture_from(PORTS))
    assert bus.depths()[Queue.FILE] == 1
    with gateway_on(bus, tmp_path) as front, worker_on(bus):
        wait_until(lambda: odd_flows_in_incidents(front) == 3)


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setattr("oddflow.client.CHUNK_BYTES", 100)
    monkeypatch.setattr("oddflow.client.RETRY_SECONDS", 0.01)
    path = tmp_path / "a.pcap"
    path.write_bytes(CAPTURE)
    return path


def test_the_client_scores_and_sets_thresholds(service, file):
    front = service(token="t0ken")
    with Client(front.url, "t0ken\n") as client:
        assert [flow["src_port"] for flow in client.score([file])] == PORTS
        assert client.summary["anomalous"] == 3
        assert sum(flow["anomalous"] for flow in client.score([file], 0.5)) == 5
        assert client.set_thresholds(thresholds={"score": 6.5}) == client.thresholds()
        assert sum(flow["anomalous"] for flow in client.score([file])) == 1
        assert client.model()["id"] == "first"
    with Client(front.url) as client, pytest.raises(ServiceError, match="401"):
        client.model()


def test_the_client_outlasts_chunks_slower_than_its_timeout(service, model, file, monkeypatch):
    monkeypatch.setattr("oddflow.client.READ_SECONDS", 0.1)
    model.seconds_a_flow = 0.15
    with Client(service().url, patience=0) as client:
        assert [flow["src_port"] for flow in client.score([file])] == PORTS


def test_a_client_that_stops_early_leaves_no_stream(service, file):
    front = service()
    with Client(front.url) as client:
        next(client.score([file]))
        assert sample(front.metrics, "streams_open") == 0


def test_a_damaged_file_of_the_clients_raises_no_alerts(file, tmp_path):
    file.write_bytes(CAPTURE + b"\xff" * 64)
    bus = MemoryBus()
    with (
        worker_on(bus),
        gateway_on(bus, tmp_path) as front,
        Client(front.url) as client,
        pytest.raises(ServiceError, match=r"a\.pcap: "),
    ):
        list(client.score([file]))
    assert not odd_flows_stored(tmp_path)


def test_the_client_names_what_is_wrong(file):
    client = Client(f"http://user:s3cret@127.0.0.1:{free_port()}")
    with client, pytest.raises(ServiceError, match=r"cannot reach the gateway at 127\.0\.0\.1"):
        list(client.score([file]))
    with pytest.raises(SettingsError, match="must look like"):
        Client("redis://127.0.0.1")
