"""The compose file's services as local processes, with a tap, under Prometheus."""

import gzip
import json
import math
import re
import time

import httpx
import pytest

from tests.conftest import ROOT
from tests.deploy.files import alert_rules, compose_services, output_of, panels
from tests.deploy.stack import Stack, as_user
from tests.deploy.wazuh import findings_of, level_of
from tests.service.processes import ODDFLOW, environment

SAMPLES = ROOT / "samples"
GATEWAY, PROMETHEUS = "http://127.0.0.1:8000", "http://127.0.0.1:9090"
LONGEST_REPLAY_SECONDS = 90
ADDED_LABELS = {"__name__", "job", "instance", "role", "le"}
ONLY_WITH_FOLLOW = {"oddflow_files_lost_total"}
WHO_READS = {
    "gateway": {"token", "redis_url"},
    "redis": {"redis.conf"},
    "prometheus": {"token"},
    "grafana": {"grafana_password"},
}


def test_each_service_can_read_its_own_secrets_alone(root, program, open_folder):
    stack = Stack(compose_services(program, open_folder), open_folder)
    stack.run("setup")
    token = (open_folder / "secrets" / "token").read_text()
    stack.run("setup")  # every start runs it, when it can no longer read what it gave away
    assert (open_folder / "secrets" / "token").read_text() == token
    for name, expected in WHO_READS.items():
        user = as_user(stack.services[name].get("user", "10001:10001"))
        find = ["find", open_folder / "secrets", "-type", "f", "-readable", "-printf", "%f "]
        assert set(output_of(*user, *find, cwd="/").split()) == expected


# One test, because starting the services takes most of its time.
@pytest.mark.timeout(600)  # it may be the first to train the model and compile the kernels
def test_the_stack_scores_and_every_panel_has_data(
    trained_model, program, own_network, open_folder
):
    for name in ("curl", "wget", "redis-server", "prometheus"):
        program(name)
    compiled = kernels_in(compile_kernels())
    settings = f"ODDFLOW_MODEL={trained_model}\nODDFLOW_INTERFACE=tap0\nODDFLOW_FILTER=ip or ip6\n"
    services = compose_services(program, open_folder, "tap", settings=settings)
    output_of("ip", "link", "add", "tap0", "up", "type", "veth", "peer", "wire")
    output_of("ip", "link", "set", "wire", "up")
    capture = open_folder / "suspect.pcap"
    capture.write_bytes(gzip.decompress((SAMPLES / "suspect.pcap.gz").read_bytes()))

    with Stack(services, open_folder, NUMBA_DEBUG_CACHE="1", PYTHONUNBUFFERED="1") as stack:
        stack.run("setup")
        stack.start("redis")
        stack.start("gateway", "worker", "tap", "prometheus")
        assert httpx.get(f"{GATEWAY}/metrics").status_code == 401
        token = (open_folder / "secrets" / "token").read_text()
        headers = {"Authorization": f"Bearer {token}"}
        gateway = stack.enter_context(httpx.Client(base_url=GATEWAY, headers=headers, timeout=120))

        empty = {target["expr"] for panel in panels() for target in panel["targets"]}
        empty |= {"sum(oddflow_alerts_total) > 0", "sum(oddflow_flows_total{role='capture'}) > 0"}
        deadline = time.monotonic() + LONGEST_REPLAY_SECONDS
        while empty:
            assert time.monotonic() < deadline, empty
            output_of(program("tcpreplay"), "--pps=2000", "--intf1=wire", capture)
            scored = gateway.post("/score", content=capture.read_bytes()).raise_for_status().json()
            empty = {query for query in empty if not has_data(query)}

        assert {True, False} <= {flow["anomalous"] for flow in scored["flows"]}
        alert = json.loads((open_folder / "state" / "eve.json").read_text().splitlines()[0])
        assert level_of(alert) == {1: 12, 2: 8, 3: 5}[alert["alert"]["severity"]]
        [(_, title)] = findings_of(alert)
        assert title == f"{alert['alert']['signature']}: {alert['src_ip']}"
        up = {series["metric"]["role"]: series["value"][1] for series in ask("up")}
        assert up == {"gateway": "1", "worker": "1", "capture": "1"}
        check_rules()
        served = {name for name in api("metadata") if name.startswith("oddflow_")}
        series = ask('{__name__=~"oddflow_.*"}')
        for name in ("tap", "worker", "gateway"):
            stack.stop(name)
            assert set() < kernels_in(stack.log(name)) <= compiled
        check_state(open_folder / "state")
        check_manual(served, series)


def compile_kernels():
    command = [*ODDFLOW, "compile", SAMPLES / "normal.pcap.gz"]
    return output_of(*command, env=environment(NUMBA_DEBUG_CACHE="1"))


def kernels_in(log):
    """numba has a file for each kernel and each set of argument types."""
    return set(re.findall(r"[^/]+\.nbc", log))


def api(path, **params):
    return httpx.get(f"{PROMETHEUS}/api/v1/{path}", params=params).raise_for_status().json()["data"]


def ask(query):
    query = re.sub(r"\$__(rate_interval|interval|range)\b", "5m", query)
    return api("query", query=query)["result"]


def has_data(query):
    return any(math.isfinite(float(series["value"][1])) for series in ask(query))


def check_rules():
    """Prometheus has loaded each rule, and each selector in them finds a series."""
    loaded = [rule["name"] for group in api("rules")["groups"] for rule in group["rules"]]
    assert sorted(loaded) == sorted(rule["alert"] for rule in alert_rules())
    for rule in alert_rules():
        for selector in re.findall(r"\b(?:oddflow_\w+|up\b)(?:\{.*?\})?", rule["expr"]):
            # A counter by reason has no series until it counts.
            assert ask(selector) or selector in {*api("metadata"), *ONLY_WITH_FOLLOW}, selector


def check_state(state):
    """docs/security.md names all that is there, and only eve.json is for anyone but its owner."""
    manual = (ROOT / "docs" / "security.md").read_text()
    assert [path.name for path in state.iterdir() if f"`{path.name}" not in manual] == []
    modes = {path.name: path.stat().st_mode & 0o077 for path in state.rglob("*")}
    assert {name: mode for name, mode in modes.items() if mode} == {"eve.json": 0o040}


def check_manual(served, series):
    """docs/metrics.md has each metric that the roles serve, with its labels, and no other."""
    manual = (ROOT / "docs" / "metrics.md").read_text()
    assert all(f"`{rule['alert']}`" in manual for rule in alert_rules())
    cells = re.findall(r"^\| (`[a-z].*?) \|", manual, re.MULTILINE)
    listed = {
        f"oddflow_{name}": set(re.findall(r"\w+", labels))
        for name, labels in re.findall(r"`(\w+)(.*?)`", " ".join(cells))
    }
    assert (set(listed) - served, served - set(listed)) == (ONLY_WITH_FOLLOW, set())
    for labels in (each["metric"] for each in series):
        name = labels["__name__"]
        name = name if name in served else name.rpartition("_")[0]  # part of a histogram
        assert labels.keys() - ADDED_LABELS == listed[name], name
