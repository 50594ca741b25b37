"""Who the monitor is, and what outlasts its faults, on real processes."""

import json
import signal
import subprocess
import sys
import time
from contextlib import ExitStack

import pytest

from oddflow.service.bus.redis import RedisBus
from tests.packets import RAW as RAW_IP
from tests.packets import connection, pcap
from tests.service import processes
from tests.service.deployment import SUSPECT, eventually, metric, odd_packets
from tests.service.doubles import worker_on
from tests.service.processes import HTTP, Role, own_token

LEASE = 1.0
BURST = 30_000  # flows
RAW = {"false_alarm_rate": 0.001, "thresholds": {"score": 7}}
# oddflow with short waits, and with a bug in learning for as long as the file $BUG exists.
# Its workers keep their first guess of the networks' speed, so a burst is too much on any machine.
HURRIED = f"""
import os
from oddflow.cli import main
from oddflow.service import bus, runtime, state
bus.LEASE_SECONDS, state.LOCK_SECONDS = {LEASE}, float(os.environ.get("LOCK_SECONDS", 60))
runtime.BUG_SECONDS, runtime.LASTING_BUG_SECONDS = 3, 1
from oddflow.service.monitor.learning.baseline import BaselineStore
BaselineStore.expire = lambda _: os.path.exists(os.environ.get("BUG", "")) and 1 / 0
from oddflow.service.worker.pacing import Pace
Pace.record = lambda *_: None
main()
"""


@pytest.fixture
def start(monkeypatch):
    monkeypatch.setattr(processes, "ODDFLOW", [sys.executable, "-c", HURRIED])
    with ExitStack() as stack:
        yield lambda *args, **options: stack.enter_context(Role(*args, **options))


def get(role, route):
    return HTTP.get(f"{role.url}{route}", auth=own_token)


def test_only_the_gateway_on_the_deployments_folder_is_the_monitor(
    start, own_redis, trained_model, tmp_path
):
    def gateway(folder):
        return start("gateway", *redis, "--port", 0, "--state", tmp_path / folder)

    def serves(role):
        """The thresholds that it reports, once it scores with the trained model."""
        eventually(lambda: get(role, "/model").json().get("calibrated"))
        reply = HTTP.post(f"{role.url}/score", content=SUSPECT.read_bytes(), timeout=120)
        assert reply.json()["summary"]["anomalous"] is not None
        return get(role, "/thresholds").json()

    redis = "--redis", own_redis.url
    worker = start("worker", *redis, "--model", trained_model, "--device", "cpu")
    first = gateway("first")
    HTTP.post(f"{first.url}/suppressions", json={"dest_port": 873}).raise_for_status()
    second = gateway("second")
    serves(second)
    assert HTTP.put(f"{second.url}/thresholds", json=RAW).json() == RAW

    first.process.send_signal(signal.SIGSTOP)
    own_redis.client().flushall()
    time.sleep(3 * LEASE)
    assert (serves(second), metric(second.url, "monitor")) == (RAW, 0)

    # Everything starts again on an empty Redis: a worker with no model first, the monitor last.
    for role in (first, second, worker):
        role.process.kill()
        role.process.wait()
    own_redis.client().flushall()
    start("worker", *redis, "--device", "cpu").wait_for("is ready")
    second = gateway("second")
    assert "another state folder" in get(second, "/alerts").json()["detail"]
    first = gateway("first")
    assert len(get(first, "/suppressions").json()["suppressions"]) == 1
    assert (serves(second), metric(second.url, "monitor")) == (RAW, 0)


def test_a_bug_shows_and_a_worker_with_an_unreadable_status_is_skipped(start, own_redis, tmp_path):
    bug, bus = tmp_path / "bug", RedisBus(own_redis.url, lease=600)
    bus.announce("stranger", json.dumps({"name": "stranger"}).encode())
    options = "--redis", own_redis.url, "--port", 0, "--state", tmp_path / "state"
    gateway = start("gateway", *options, BUG=str(bug))
    assert "another version" in get(gateway, "/model").json()["detail"]

    def probes():
        return [get(gateway, route).status_code for route in ("/readyz", "/healthz")]

    with worker_on(RedisBus(own_redis.url, lease=2)):
        assert len(get(gateway, "/model").json()["workers"]) == metric(gateway.url, "workers") == 1
        assert probes() == [200, 200] and metric(gateway.url, "internal_errors_total") == 0
        assert get(gateway, "/model?verbose=1").status_code == 422
        bug.touch()
        eventually(lambda: probes() == [503, 503])
        assert metric(gateway.url, "internal_errors_total") > 1
        bug.unlink()
        eventually(lambda: probes() == [200, 200])
    assert gateway.log.count("ZeroDivisionError") == 1


def test_a_quick_restart_waits_for_the_default_folder_or_refuses(start, tmp_path):
    def serve(**variables):
        return start("serve", "--port", 0, XDG_STATE_HOME=str(tmp_path), **variables)

    old = serve()
    assert old.url
    impatient, new = serve(LOCK_SECONDS="0.1"), serve()
    assert impatient.process.wait(120) == 1 and "another oddflow is using" in impatient.log
    new.wait_for("waiting for another oddflow")
    assert old.terminate() == 0
    assert get(new, "/learning").is_success
    assert [path.name for path in tmp_path.iterdir()] == ["oddflow"]


def test_a_log_shipper_can_read_the_alerts_and_nothing_else(start, trained_model, tmp_path):
    (state := tmp_path / "state").mkdir()
    state.chmod(0o750)
    (state / "thresholds.json").write_text('{"false_alarm_rate": 0.01}')
    (state / "thresholds.json").chmod(0o644)  # as version 1 left it
    options = "--model", trained_model, "--port", 0, "--state", state
    serve = start("serve", *options, "-", stdin=subprocess.PIPE)
    HTTP.post(
        f"{serve.url}/suppressions", json={"dest_port": 873}, auth=own_token
    ).raise_for_status()
    serve.process.stdin.write(SUSPECT.read_bytes())
    serve.process.stdin.flush()
    eventually(lambda: get(serve, "/learning").json()["flows"])
    assert serve.terminate() == 0
    files = [path for path in state.rglob("*") if path.is_file()]
    assert {"baseline", "models", "alerts.sqlite"} <= {path.name for path in state.iterdir()}
    assert [path.name for path in files if path.stat().st_mode & 0o077] == ["eve.json"]
    assert state.stat().st_mode & 0o777 == 0o750 and (state / "eve.json").stat().st_size


def test_on_the_first_day_a_burst_is_kept_from_the_networks_and_no_password_is_stored(
    start, tmp_path
):
    serve = start("serve", "--port", 0, "--state", tmp_path, "-", stdin=subprocess.PIPE)
    login = connection(dest_port=21, data=[b"USER me\r\n", b"331\r\n", b"PASS hunter22\r\n"])
    serve.process.stdin.write(pcap(login, RAW_IP))
    serve.process.stdin.flush()
    eventually(lambda: get(serve, "/learning").json()["baseline_flows"])
    serve.process.stdin.write(odd_packets(range(1, BURST + 1), packets=1))
    serve.process.stdin.flush()
    eventually(lambda: metric(serve.url, "results_total") == 1 + BURST)
    assert metric(serve.url, "flows_without_networks_total") > 0
    assert serve.terminate() == 0
    stored = b"".join(path.read_bytes() for path in (tmp_path / "baseline").iterdir())
    assert b"PASS xxxxxxxx" in stored and b"hunter22" not in stored
