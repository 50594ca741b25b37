"""From a capture worker to the monitor, and which gateway that is."""

import threading
import time

import pytest

from oddflow.errors import CaptureError
from oddflow.service import state
from oddflow.service.bus import Message, Queue, UnavailableError
from oddflow.service.bus.memory import MemoryBus
from oddflow.service.bus.messages import encode_findings
from oddflow.service.bus.redis import RedisBus
from oddflow.service.capture.worker import CaptureWorker
from oddflow.service.metrics import Metrics
from oddflow.service.monitor.election import Election
from oddflow.settings import SettingsError
from oddflow.traffic.options import TrafficOptions
from tests.service.conftest import LEASE
from tests.service.doubles import (
    alerts_in,
    capture_from,
    findings_from,
    gateway_on,
    heads_from,
    sample,
    worker_on,
)
from tests.service.processes import wait_until


def capture(bus, *paths, **options):
    return CaptureWorker(bus, Metrics(bus), paths, TrafficOptions(), **options).run(
        threading.Event()
    )


def test_odd_flows_wait_for_a_gateway_and_become_an_alert(bus, tmp_path):
    (tmp_path / "a.pcap").write_bytes(capture_from([1010, 1099]))
    with worker_on(bus):
        summary = capture(bus, tmp_path / "a.pcap")
    assert (summary["flows"], summary["anomalous"]) == (2, 1)
    with gateway_on(bus, tmp_path):
        wait_until(lambda: not any(bus.depths().values()))
    [event] = alerts_in(tmp_path)
    assert (event["src_port"], event["alert"]["metadata"]["reason"]) == (1099, ["port 1099"])


def test_a_bad_file_is_named_after_the_flows_before_it_are_scored(tmp_path):
    (tmp_path / "a.pcap").write_bytes(capture_from([1099]))
    (tmp_path / "b.txt").write_text("no capture at all")
    bus = MemoryBus()
    with worker_on(bus), pytest.raises(CaptureError, match=r"b\.txt"):
        capture(bus, tmp_path / "a.pcap", tmp_path / "b.txt")
    assert bus.depths()[Queue.FINDINGS] == 1


def test_a_capture_worker_does_not_wait_for_ever(tmp_path):
    with pytest.raises(UnavailableError, match="no scoring worker"):
        capture(MemoryBus(), tmp_path, patience=0)


def test_findings_that_come_twice_count_once_and_damaged_ones_are_set_aside(bus, tmp_path):
    findings = findings_from(heads_from([98, 99]))
    message = Message(findings.ticket, "", encode_findings(findings))
    for each in (message, Message("junk", "", b"junk"), message):
        bus.put(Queue.FINDINGS, each)
    with gateway_on(bus, tmp_path) as front:
        wait_until(lambda: not bus.depths()[Queue.FINDINGS])
        assert [each["flows"] for each in front.http.get("/alerts").json()["alerts"]] == [2]
        assert wait_until(lambda: front.http.get("/learning").json()["flows"]) == 2
    assert sample(front.metrics, "batches_set_aside_total", reason="unreadable") == 1


def test_the_monitor_keeps_its_post_when_redis_loses_it(shared_redis, redis_url, tmp_path):
    bus = RedisBus(redis_url, lease=LEASE)
    monitor, other = (Election(bus, state.open_state(tmp_path / name)) for name in "ab")
    monitor.stand()
    other.stand()
    time.sleep(LEASE)
    monitor.stand()
    other.stand()
    shared_redis.client().flushall()
    other.stand()
    monitor.stand()
    assert (monitor.won, other.won) == (True, False)
    wait_until(lambda: other.stand() or other.won)
    monitor.stand()
    assert not monitor.won


def test_two_services_never_share_a_state_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(state, "DEFAULT_STATE", tmp_path / "oddflow")
    with gateway_on(MemoryBus(), first := state.open_state(None)):
        assert state.open_state(None) == tmp_path / "oddflow-2"
        with pytest.raises(SettingsError, match="its own --state"), gateway_on(MemoryBus(), first):
            pass
    assert state.open_state(None) == first


def test_the_state_folder_is_private(tmp_path):
    (tmp_path / "old").mkdir(mode=0o755)
    for folder in (tmp_path / "old", tmp_path / "new" / "state"):
        assert state.open_state(folder).stat().st_mode & 0o777 == 0o700
