"""From a capture worker to the monitor, and which gateway that is."""

import threading
from contextlib import ExitStack

import pytest

from oddflow.errors import CaptureError
from oddflow.service import state
from oddflow.service.bus import Message, Queue, UnavailableError
from oddflow.service.bus.memory import MemoryBus
from oddflow.service.bus.messages import encode
from oddflow.service.bus.redis import RedisBus
from oddflow.service.capture.files import read_files
from oddflow.service.metrics import Metrics
from oddflow.service.monitor.recent import RecentFlows
from oddflow.traffic.options import TrafficOptions
from tests.service.conftest import LEASE
from tests.service.doubles import (
    capture_from,
    gateway_on,
    heads_from,
    sample,
    scored_from,
    worker_on,
)
from tests.service.processes import wait_until


def capture(bus, *paths, patience=None):
    stop = threading.Event()
    return read_files(bus, Metrics(bus), paths, TrafficOptions(), "sensor", patience, stop)


def is_monitor(front):
    return sample(front.metrics, "monitor") == 1


def test_odd_flows_wait_for_a_gateway_and_become_an_incident(bus, tmp_path):
    (tmp_path / "a.pcap").write_bytes(capture_from([1010, 1099]))
    with worker_on(bus):
        summary = capture(bus, tmp_path / "a.pcap")
    assert (summary["flows"], summary["anomalous"]) == (2, 1)
    with gateway_on(bus, tmp_path) as front:
        [incident] = wait_until(lambda: front.http.get("/alerts").json()["alerts"])
    assert incident["examples"][0]["src_port"] == 1099 and "port 1099" in incident["reasons"][0]


def test_a_bad_file_is_named_after_the_flows_before_it_are_scored(tmp_path):
    (tmp_path / "a.pcap").write_bytes(capture_from([1099]))
    (tmp_path / "b.txt").write_text("no capture at all")
    bus = MemoryBus()
    with worker_on(bus), pytest.raises(CaptureError, match=r"b\.txt"):
        capture(bus, tmp_path / "a.pcap", tmp_path / "b.txt")
    assert bus.depths()[Queue.MONITOR]


def test_a_capture_worker_does_not_wait_for_ever(tmp_path):
    with pytest.raises(UnavailableError, match="no scoring worker"):
        capture(MemoryBus(), tmp_path, patience=0)


def test_a_batch_that_comes_twice_counts_once_and_a_damaged_one_is_set_aside(bus, tmp_path):
    batch = scored_from(heads_from([98, 99]))
    message = Message(batch.batch_id, "", encode(batch))
    for each in (message, Message("junk", "", b"junk"), message):
        bus.put(Queue.MONITOR, each)
    with gateway_on(bus, tmp_path) as front:
        wait_until(lambda: not bus.depths()[Queue.MONITOR])
        assert front.http.get("/learning").json()["flows"] == 2
    assert sample(front.metrics, "batches_set_aside_total", reason="unreadable") == 1
    bus.put(Queue.MONITOR, message)
    with gateway_on(bus, tmp_path) as front:
        wait_until(lambda: not bus.depths()[Queue.MONITOR])
        assert front.http.get("/learning").json()["flows"] == 2


def test_a_batch_that_meets_a_bug_is_counted_and_holds_up_no_other(tmp_path, monkeypatch):
    monkeypatch.setattr(RecentFlows, "add", lambda _, batch: 1 / (len(batch.results) - 1))
    with gateway_on(bus := MemoryBus(), tmp_path) as front:
        before = sample(front.metrics, "internal_errors_total")
        for batch in (scored_from(heads_from(ports)) for ports in ([1], [2, 3])):
            bus.put(Queue.MONITOR, Message(batch.batch_id, "", encode(batch)))
        wait_until(lambda: not bus.depths()[Queue.MONITOR])
        assert sample(front.metrics, "internal_errors_total") == before + 3
    assert sample(front.metrics, "batches_set_aside_total") == 1


def test_a_gateway_on_the_same_folder_takes_over(redis_url, tmp_path):
    bus = RedisBus(redis_url, lease=LEASE)
    with ExitStack() as first:
        first.enter_context(gateway_on(bus, tmp_path))
        with gateway_on(bus, tmp_path) as second:
            assert second.http.post("/monitor/takeover").status_code == 503
            first.close()
            wait_until(lambda: is_monitor(second))


def test_a_new_folder_that_finds_redis_empty_gives_way_to_the_deployments(
    shared_redis, redis_url, tmp_path_factory
):
    bus = RedisBus(redis_url, lease=LEASE)
    old, new = (tmp_path_factory.mktemp("state") for _ in range(2))
    with gateway_on(bus, old):
        shared_redis.client().flushall()
    shared_redis.client().flushall()
    with gateway_on(bus, new) as newcomer, gateway_on(bus, old) as monitor:
        wait_until(lambda: is_monitor(monitor) and not is_monitor(newcomer))


@pytest.mark.parametrize(("before", "after"), [(None, 0o700), (0o755, 0o750), (0o750, 0o750)])
def test_other_users_are_kept_out_of_the_state_folder(tmp_path, before, after):
    if before:
        (tmp_path / "state").mkdir()
        (tmp_path / "state").chmod(before)
    assert state.open_state(tmp_path / "state").stat().st_mode & 0o777 == after
