"""Crashes and outages, on real processes and a real Redis. The tests share the processes."""

import os
import signal
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import pytest

from oddflow.models.results import DEFAULT_FALSE_ALARM_RATE
from oddflow.service.bus.redis import SOCKET_SECONDS
from oddflow.service.gateway.streams import MAX_TABLE_BYTES
from tests.service.deployment import (
    LEASE,
    PCAP_HEADER,
    SUSPECT,
    Deployment,
    assert_same,
    eventually,
    metric,
    odd_packets,
    post,
    score_suspect,
)
from tests.service.doubles import capture_from
from tests.service.processes import HTTP, own_token, peak_mib
from tests.service.redis_server import RedisServer
from tests.tap.rig import assert_balanced
from tests.tap.wire import Samples

PASSWORD = "s3cret"
OUTAGE_SECONDS = float(os.environ.get("OUTAGE_SECONDS", LEASE + 1))


@pytest.fixture(scope="module")
def shared_site(program, trained_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("faults")
    with (
        RedisServer(program("redis-server"), folder, password=PASSWORD) as redis,
        Deployment(redis, trained_model, folder) as site,
    ):
        yield site


@pytest.fixture
def site(shared_site):
    shared_site.make_ready()
    yield shared_site
    for role in shared_site.roles:
        assert PASSWORD not in role.log
        assert "Traceback" not in role.log


@contextmanager
def one_result_each(site, flows):
    """The tap gets one result for each of so many flows, and so does the monitor."""
    results, monitored = site.tap("results_total"), site.monitored()
    yield
    eventually(lambda: site.tap("results_total") >= results + flows and site.idle())
    assert site.tap("results_total") - results == site.monitored() - monitored == flows


def scored_ports(url, ports):
    return sorted(flow["src_port"] for flow in post(url, PCAP_HEADER + odd_packets(ports)))


def test_roles_over_redis_score_as_the_command_does(site, trained_model):
    expected = score_suspect("--model", trained_model)
    assert_same(post(site.gateway.url, SUSPECT.read_bytes()), expected)
    with one_result_each(site, 50):
        site.feed(site.ports(50))
    for role in (site.gateway, site.capture):
        imported = {line.rpartition("|")[2].strip() for line in role.log.splitlines()}
        assert "numba" in imported
        assert not imported & {"torch", "onnxruntime"}


def test_a_worker_killed_under_load_leaves_every_flow_one_result(site):
    tapped, uploaded = site.ports(600), site.ports(600)
    marks = [site.mark("worker", "kill", ports[300]) for ports in (tapped, uploaded)]
    with one_result_each(site, len(tapped)), ThreadPoolExecutor() as threads:
        upload = threads.submit(scored_ports, site.gateway.url, uploaded)
        site.feed(tapped)
        assert upload.result() == uploaded
    assert not any(mark.exists() for mark in marks)
    assert metric(site.worker.url, "batches_reclaimed_total") > 0


def test_a_batch_that_kills_workers_is_set_aside_and_its_neighbours_are_scored(site):
    (poison,), neighbours = site.ports(1), site.ports(300)
    mark = site.mark("worker", "poison", poison)
    dropped = site.tap("flows_dropped_total", reason="set_aside")
    with one_result_each(site, len(neighbours)):
        site.feed([poison])
        site.worker.wait_for(mark.name)
        site.feed(neighbours)
    assert site.worker.log.count(mark.name) == 3
    assert metric(site.worker.url, "batches_set_aside_total", reason="failing") == 1
    assert site.tap("flows_dropped_total", reason="set_aside") == dropped + 1


@contextmanager
def killed(redis, *options):
    redis.stop()
    try:
        yield
    finally:
        redis.start(*options)


@pytest.mark.parametrize("kept", [False, True], ids=["empty", "appendonly"])
def test_redis_restarts_while_a_worker_has_a_batch(site, kept):
    options = ["--appendonly", "yes"] if kept else []
    if kept:
        site.redis.stop()
        site.redis.start(*options)
        site.make_ready()
    before, during, resent = site.ports(100), site.ports(100), site.tap("batches_resent_total")
    with one_result_each(site, 200):
        hold = site.mark("worker", "hold", before[0])
        site.feed(before)
        site.worker.wait_for(hold.name)
        with killed(site.redis, *options):
            site.feed(during)
        hold.unlink()
    assert (site.tap("batches_resent_total") == resent) == kept
    assert scored_ports(site.gateway.url, before) == before


@pytest.mark.parametrize(
    ("outage", "seconds"),
    [(killed, OUTAGE_SECONDS), (RedisServer.frozen, max(OUTAGE_SECONDS, SOCKET_SECONDS + 0.5))],
    ids=["killed", "frozen"],
)
def test_every_role_outlasts_an_outage_of_redis(site, outage, seconds):
    rounds = [site.ports(20) for _ in range(30)]
    with one_result_each(site, 600), outage(site.redis):
        for ports in rounds:
            site.feed(ports)
            time.sleep(seconds / len(rounds))
        eventually(lambda: HTTP.get(f"{site.worker.url}/readyz").status_code == 503)
        assert HTTP.get(f"{site.gateway.url}/healthz").is_success
    assert scored_ports(site.gateway.url, rounds[0]) == rounds[0]
    assert site.tap("flows_dropped_total", reason="shed") == 0


@pytest.fixture
def every_flow_is_odd(site):
    def put(**body):
        HTTP.put(f"{site.gateway.url}/thresholds", json=body, auth=own_token).raise_for_status()

    put(thresholds={"score": -1})
    yield
    put(false_alarm_rate=DEFAULT_FALSE_ALARM_RATE)


@pytest.mark.usefixtures("every_flow_is_odd")
def test_a_killed_gateway_loses_no_batch(site):
    with one_result_each(site, 10):
        site.feed(site.ports(10), pair=2)
    in_hand, later, results = site.ports(20), site.ports(30), site.tap("results_total")
    site.mark("gateway", "kill", in_hand[0])
    site.feed(in_hand, pair=3)
    assert site.gateway.process.wait(120) == -signal.SIGKILL
    site.feed(later, pair=4)
    eventually(lambda: site.tap("results_total") == results + 50)

    site.make_ready()
    assert site.monitored() == 50

    def flows_in_incidents(pair):
        return sum(each["flows"] for each in site.get("/alerts", ip=f"192.0.2.{pair}")["alerts"])

    eventually(lambda: list(map(flows_in_incidents, (2, 3, 4))) == [10, 20, 30])


def test_what_redis_loses_while_the_gateway_is_down_is_counted(site):
    lost, results = site.tap("results_lost_total"), site.tap("results_total")
    site.gateway.process.kill()
    site.gateway.process.wait()
    site.feed(site.ports(20))
    eventually(lambda: site.tap("results_total") == results + 20)
    with killed(site.redis):
        pass
    eventually(lambda: site.tap("results_lost_total") == lost + 20)


def test_a_small_redis_drains_after_the_worker_was_held_up(site):
    site.redis.run("CONFIG SET", "maxmemory", "16mb")
    used = site.redis.client().info("memory")["used_memory"]
    site.redis.run("SETRANGE", "ballast", (11 << 20) - used, "x")  # so that few flows fill it
    (first,), ports = site.ports(1), site.ports(600)
    with one_result_each(site, 1 + len(ports)):
        hold = site.mark("worker", "hold", first)
        site.feed([first])
        site.worker.wait_for(hold.name)
        site.feed(ports, size=600)
        site.capture.wait_for("near its maxmemory")
        hold.unlink()
    site.redis.run("CONFIG SET", "maxmemory", "0")


def test_many_large_streams_share_one_cap(site):
    url, capture = f"{site.gateway.url}/score", capture_from(range(1, 30_001))
    before = peak_mib(site.gateway)
    with httpx.Client(timeout=120) as http, ThreadPoolExecutor(16) as threads:

        def send(name):
            return http.post(url, params={"stream": name}, content=capture).status_code

        statuses = Counter(threads.map(send, range(64)))
        assert set(statuses) == {200, 429} and statuses[200] > 16
        assert peak_mib(site.gateway) - before < 2 * (MAX_TABLE_BYTES >> 20)
        for name in range(64):
            http.delete(url, params={"stream": name}).raise_for_status()
        assert send("later") == 200 and http.delete(url, params={"stream": "later"}).is_success


def test_the_counters_add_up_after_a_client_has_left(site):
    def value():
        return Samples(HTTP.get(f"{site.gateway.url}/metrics").text)

    ports, before = site.ports(300), value()
    hold = site.mark("worker", "hold", ports[0])
    with pytest.raises(httpx.ReadTimeout):
        HTTP.post(f"{site.gateway.url}/score", content=PCAP_HEADER + odd_packets(ports), timeout=1)
    eventually(lambda: value()("flows_dropped_total") == before("flows_dropped_total") + 300)
    hold.unlink()
    assert_balanced(after := value(), tap=False)
    assert after("flows_waiting") == after("flows_open") == 0


def test_every_role_stops_cleanly_and_the_taps_last_flows_are_scored(site):
    monitored, scored = site.monitored(), metric(site.worker.url, "flows_scored_total")
    site.feed(site.ports(31), packets=1)  # so they are still open
    assert site.capture.terminate() == 0
    eventually(lambda: site.monitored() == monitored + 31)
    eventually(lambda: metric(site.worker.url, "flows_scored_total") == scored + 31)
    assert (site.worker.terminate(), site.gateway.terminate()) == (0, 0)
