"""Learning and swapping, as an operator runs them."""

import gzip
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

import oddflow
from oddflow.models import folder
from tests.conftest import ROOT
from tests.service.doubles import alerts_in, capture_from
from tests.service.processes import START_SECONDS, Role, wait_until

NORMAL, SUSPECT = (ROOT / "samples" / f"{name}.pcap.gz" for name in ("normal", "suspect"))
NICENESS_AT = 16  # in /proc/PID/stat, after the name


def until(http, path, condition, seconds=START_SECONDS):
    def met():
        reply = http.get(path)
        return reply.is_success and condition(reply.json()) and reply.json()

    return wait_until(met, seconds)


def status_of(pid):
    """The fields of a process that still runs."""
    with suppress(FileNotFoundError, ProcessLookupError):
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
        return fields if fields[0] != "Z" else None
    return None


def child_of(role):
    pids = [int(path.name) for path in Path("/proc").glob("[0-9]*")]
    parent = [str(role.process.pid)]
    return next((pid for pid in pids if (status_of(pid) or [])[1:2] == parent), None)


@pytest.mark.timeout(900)
def test_a_sidecar_learns_and_trains_through_two_kills(tmp_path):
    state, captures = tmp_path / "state", tmp_path / "captures"
    captures.mkdir()
    command = ["serve", "--port", 0, "--state", state, "--follow", captures]
    command += ["--learn-flows", 1500, "--learn-effort", 0.05, "--device", "cpu"]
    normal = gzip.decompress(NORMAL.read_bytes())
    (captures / "1.pcap").write_bytes(normal[: len(normal) // 3])

    with Role(*command):
        wait_until((state / "baseline" / "totals.safetensors").exists, START_SECONDS)

    with Role(*command) as service, service.client() as http:
        status = until(http, "/learning", lambda _: True)
        assert status["state"] == "learning" and 0 < status["progress"] < 1
        (captures / "1.pcap").write_bytes(normal)
        (captures / "2.pcap.gz").write_bytes(SUSPECT.read_bytes())  # it must wait for the model
        child = wait_until(lambda: child_of(service), START_SECONDS)
        wait_until(lambda: int(status_of(child)[NICENESS_AT]) > os.nice(0))
        assert Path(f"/proc/{child}/cmdline").read_bytes().endswith(b"\0cpu\0")
        assert "libtorch" not in Path(f"/proc/{service.process.pid}/maps").read_text()
    try:
        wait_until(lambda: not status_of(child))
    except AssertionError:
        os.kill(child, signal.SIGKILL)
        raise

    with Role(*command) as service, service.client() as http:
        until(http, "/learning", lambda status: 0 < status["progress"] < 1, 600)
        model = until(http, "/model", lambda model: model["calibrated"], 600)
        assert model["learning"]["error"] is None and model["trained_on"]["flows"] > 1000
        summary = http.post("/score", content=SUSPECT.read_bytes()).json()["summary"]
        assert summary["model"] == model["id"] and summary["anomalous"] > 0
        [shell] = until(http, "/flows?port=4444", lambda found: found["total"])["flows"]
        assert shell["anomalous"]
        assert wait_until(lambda: alerts_in(state), 60)
        assert service.terminate() == 0
    card, contents = folder.read(state / "models" / "current")
    assert card.id == model["id"] and contents.profiles
    assert oddflow.load(model["learning"]["current"]["folder"])


def test_swaps_under_load_lose_no_flow_and_outlast_redis(own_redis, tmp_path, write_model):
    given, redis = tmp_path / "given", ["--redis", own_redis.url]
    first = write_model(given, "first")
    ports, done = list(range(1, 400)), threading.Event()

    def load():
        """The models that have scored."""
        models = set()
        while not done.is_set():
            reply = http.post("/score", content=capture_from(ports)).raise_for_status().json()
            assert sorted(flow["src_port"] for flow in reply["flows"]) == ports
            assert None not in {flow["anomalous"] for flow in reply["flows"]}
            models.add(reply["summary"]["model"])
            done.wait(0.02)
        return models

    def both_run(model):
        until(http, "/model", lambda now: [w["model"] for w in now["workers"]] == [model] * 2)

    with ExitStack() as stack:
        gateway = stack.enter_context(Role("gateway", *redis, "--port", 0, "--state", tmp_path))
        # The second worker shares nothing with the others but Redis.
        workers = [
            stack.enter_context(Role("worker", *redis, *m)) for m in (["--model", given], [])
        ]
        http = stack.enter_context(gateway.client())
        both_run(first)
        loading = stack.enter_context(ThreadPoolExecutor()).submit(load)
        stack.callback(done.set)
        both_run(second := write_model(given, "second"))
        http.post("/model/rollback").raise_for_status()
        both_run(first)
        done.set()
        assert loading.result() == {first, second}

        own_redis.stop()
        own_redis.start()
        both_run(first)
        until(http, "/learning", lambda status: status["previous"]["id"] == second)
        wait_until(lambda: http.post("/model/rollback").is_success)
        both_run(second)
        assert all(worker.process.poll() is None for worker in workers)
        assert not any("set aside" in worker.log for worker in workers)
