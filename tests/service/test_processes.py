"""The roles as real processes, with a trained model and the sample captures."""

import gzip
import json
import subprocess
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.conftest import ROOT
from tests.service.doubles import alerts_in
from tests.service.processes import Role, run_oddflow, wait_until

SUSPECT = ROOT / "samples" / "suspect.pcap.gz"
# Makes Python list every module that it imports, on standard error.
LIST_IMPORTS = {"PYTHONPROFILEIMPORTTIME": "1"}


def score(*args):
    done = run_oddflow("score", SUSPECT, "--json", *args)
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


def post(url):
    reply = httpx.post(f"{url}/score", content=SUSPECT.read_bytes(), timeout=120)
    return reply.raise_for_status().json()["flows"]


def numbers(record):
    return [record["score"], *record["scores"].values()]


def assert_same(records, expected):
    """Scores may round the other way in their last digit, between batches of different sizes."""
    assert len(records) == len(expected)
    for record, other in zip(records, expected, strict=True):
        assert numbers(record) == pytest.approx(numbers(other), abs=0.0011)
        assert record | {"score": 0, "scores": 0} == other | {"score": 0, "scores": 0}


def odd_ids(records):
    return sorted(record["flow_id"] for record in records if record.get("anomalous", True))


def imported(role):
    return {line.rpartition("|")[2].strip() for line in role.log.splitlines()}


@pytest.fixture(scope="module")
def expected(trained_model):
    records = score("--model", trained_model)
    assert 0 < len(odd_ids(records)) < len(records)
    return records


def test_one_process_scores_as_the_command_does(trained_model, expected, tmp_path):
    with Role("serve", "--model", trained_model, "--port", 0, "--state", tmp_path) as serve:
        assert_same(post(serve.url), expected)
        assert_same(score("--url", serve.url), expected)

        # The flows that are still open in a stream become alerts at SIGTERM.
        reply = httpx.post(f"{serve.url}/score?stream=s", content=SUSPECT.read_bytes(), timeout=120)
        assert serve.terminate() == 0
    assert alerts_in(tmp_path)
    assert odd_ids(reply.json()["flows"] + alerts_in(tmp_path)) == odd_ids(expected)


def test_roles_over_redis_score_as_the_command_does(trained_model, expected, redis_url, tmp_path):
    redis = ["--redis", redis_url]
    with (
        Role("gateway", *redis, "--port", 0, "--state", tmp_path, **LIST_IMPORTS) as gateway,
        Role("worker", *redis, "--model", trained_model, "--metrics-port", 0) as worker,
        Role("capture", "-", "--live", *redis, stdin=subprocess.PIPE, **LIST_IMPORTS) as capture,
    ):
        probe = f"{worker.url}/readyz"
        wait_until(lambda: httpx.get(probe).is_success)
        assert_same(post(gateway.url), expected)
        assert f"flows_scored_total {len(expected)}.0" in httpx.get(f"{worker.url}/metrics").text

        capture.process.stdin.write(gzip.decompress(SUSPECT.read_bytes()))
        capture.process.stdin.flush()
        assert capture.terminate() == 0
        assert f"{len(expected):,} flows" in capture.log
        wait_until(lambda: odd_ids(alerts_in(tmp_path)) == odd_ids(expected))

        assert (worker.terminate(), gateway.terminate()) == (0, 0)
        for role in (gateway, capture):
            assert "numba" in imported(role)
            assert not imported(role) & {"torch", "onnxruntime"}


def test_a_killed_workers_flows_are_scored_by_another(trained_model, expected, own_redis, tmp_path):
    redis = ["--redis", own_redis.url]
    server = own_redis.client()
    with (
        Role("gateway", *redis, "--port", 0, "--state", tmp_path) as gateway,
        Role("worker", *redis, "--model", trained_model) as doomed,
        ThreadPoolExecutor() as threads,
    ):
        url = gateway.url
        doomed.wait_for("is ready")
        wait_until(lambda: httpx.get(f"{url}/readyz").is_success)
        upload = threads.submit(post, url)
        wait_until(lambda: server.xpending("{oddflow}:queue:upload", "oddflow")["pending"])
        doomed.process.kill()
        with Role("serve", *redis, "--model", trained_model, "--port", 0, "--state", tmp_path):
            assert_same(upload.result(), expected)
