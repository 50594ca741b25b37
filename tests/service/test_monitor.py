"""From a capture worker to eve.json."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from oddflow.errors import CaptureError
from oddflow.service.bus import Queue, UnavailableError
from oddflow.service.bus.memory import MemoryBus
from oddflow.service.metrics import Metrics
from oddflow.service.state import open_state
from oddflow.service.tap.worker import CaptureWorker
from oddflow.traffic.options import TrafficOptions
from tests.service.doubles import (
    alerts_in,
    capture_from,
    gateway_on,
    sample,
    worker_on,
)
from tests.service.processes import wait_until


def capture(bus, *paths, stop=None, **options):
    worker = CaptureWorker(bus, Metrics(bus), paths, TrafficOptions(), **options)
    return worker.run(stop or threading.Event())


def test_odd_flows_wait_for_a_gateway_and_become_eve_alerts(bus, tmp_path):
    (tmp_path / "a.pcap").write_bytes(capture_from([1010, 1099]))
    with worker_on(bus):
        summary = capture(bus, tmp_path / "a.pcap")
    assert (summary["flows"], summary["anomalous"]) == (2, 1)
    with gateway_on(bus, tmp_path) as front:
        (event,) = wait_until(lambda: alerts_in(tmp_path))
    assert event.pop("community_id").startswith("1:") and event.pop("flow_id")
    assert event == {
        "timestamp": "2027-01-15T08:00:00.000001+0000",
        "event_type": "alert",
        "proto": "UDP",
        "src_ip": "192.0.2.1",
        "src_port": 1099,
        "dest_ip": "192.0.2.2",
        "dest_port": 53,
        "alert": {
            "action": "allowed",
            "gid": 1,
            "signature_id": 1900003,
            "rev": 1,
            "signature": "ODDFLOW anomalous flow (neighbours)",
            "category": "Potentially Bad Traffic",
            "severity": 2,
            "metadata": {
                "score": ["9.9"],
                "score_disenmamba": ["7.425"],
                "score_freeup": ["4.95"],
                "score_neighbours": ["9.9"],
                "reason": ["port 1099"],
                "window": ["0"],
                "model": ["first"],
            },
        },
    }
    assert sample(front.metrics, "alerts_delivered_total", output="eve") == 1
    assert set(bus.depths().values()) == {0}


def test_a_quiet_pipe_is_scored_as_it_comes_and_flushed_on_stop(bus, tmp_path):
    os.mkfifo(tap := tmp_path / "tap")
    stop = threading.Event()
    with worker_on(bus) as metrics, gateway_on(bus, tmp_path), ThreadPoolExecutor() as threads:
        running = threads.submit(capture, bus, tap, stop=stop, live=True)
        with tap.open("wb", buffering=0) as pipe:
            pipe.write(capture_from([1050, 1060], seconds_apart=200))
            assert len(wait_until(lambda: alerts_in(tmp_path))) == 1
            stop.set()
            assert running.result()["flows"] == 2
        wait_until(lambda: len(alerts_in(tmp_path)) == 2)
    assert sample(metrics, "queue_lag_seconds_count", queue="tap") == 2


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


def test_the_state_folder_is_private(tmp_path):
    (tmp_path / "old").mkdir(mode=0o755)
    for folder in (tmp_path / "old", tmp_path / "new" / "state"):
        assert open_state(folder).stat().st_mode & 0o777 == 0o700
