"""What Compose makes of docker-compose.yml. test_stack.py runs it."""

import json
from pathlib import Path

import pytest
import yaml

from tests.conftest import ROOT
from tests.deploy.files import (
    DEPLOY,
    compose_services,
    dashboards,
    gib_for,
    image_environment,
    instructions,
    panels,
    parse,
)

ALWAYS = {"setup", "redis", "gateway", "worker", "prometheus", "grafana"}


@pytest.fixture(scope="module")
def services(program, tmp_path_factory):
    folder = tmp_path_factory.mktemp("compose")
    return compose_services(program, folder, "gpu", "tap", settings="ODDFLOW_INTERFACE=eth1\n")


@pytest.mark.parametrize(
    ("profiles", "added"), [([], []), (["gpu"], ["gpu-worker"]), (["tap"], ["tap"])]
)
def test_each_profile_adds_its_service(program, tmp_path, profiles, added):
    assert set(compose_services(program, tmp_path, *profiles)) == ALWAYS | set(added)


def test_ports_are_on_loopback_and_redis_has_none(services):
    published = {
        (name, port["host_ip"])
        for name, service in services.items()
        for port in service.get("ports", [])
    }
    assert published == {(name, "127.0.0.1") for name in ("gateway", "prometheus", "grafana")}
    assert services["redis"]["network_mode"] == "none"


def test_every_service_is_confined_and_has_no_secret_of_its_own(services):
    for service in services.values():
        assert service["read_only"] and service["cap_drop"] == ["ALL"]
        assert service["security_opt"] == ["no-new-privileges:true"]
        for name in service.get("environment", {}):
            assert name.endswith("_FILE") or not ("PASSWORD" in name or "TOKEN" in name)


def test_each_role_has_the_memory_that_the_manual_asks_for(services):
    for name in ("gateway", "worker", "gpu-worker", "tap"):
        assert int(services[name]["mem_limit"]) > gib_for(services[name]["command"][0]) * 2**30


def test_every_command_and_variable_is_known(services, monkeypatch):
    targets = {line.rpartition(" AS ")[2] for line in instructions("FROM")}
    ours = {name: each for name, each in services.items() if each["image"].startswith("oddflow:")}
    values = {
        name: parse(each["command"], image_environment() | each.get("environment", {}), monkeypatch)
        for name, each in ours.items()
    }
    assert values["tap"]["interface"] == "eth1"
    assert values["gpu-worker"]["device"] == "cuda"
    built = {each["image"]: each["build"]["target"] for each in ours.values() if "build" in each}
    assert built == {"oddflow:cpu": "cpu", "oddflow:cuda": "cuda"} and {"cpu", "cuda"} <= targets
    parse(json.loads(instructions("CMD")[0]), image_environment(), monkeypatch)


def test_grafana_finds_its_source_and_dashboards(services):
    grafana = services["grafana"]
    mounts = {
        volume["target"]: ROOT / "deploy" / volume["source"].rpartition("/deploy/")[2]
        for volume in grafana["volumes"]
        if volume["type"] == "bind"
    }
    [provider] = provisioned(mounts, "dashboards")["providers"]
    assert mounts[provider["options"]["path"]] == DEPLOY / "grafana" / "dashboards"
    home = Path(grafana["environment"]["GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"])
    assert (mounts[str(home.parent)] / home.name).is_file()

    [source] = provisioned(mounts, "datasources")["datasources"]
    assert source["url"] == f"http://prometheus:{services['prometheus']['ports'][0]['target']}"
    config = yaml.safe_load((DEPLOY / "prometheus" / "prometheus.yml").read_text())
    assert source["jsonData"]["timeInterval"] == config["global"]["scrape_interval"]


def provisioned(mounts, kind):
    [path] = mounts[f"/etc/grafana/provisioning/{kind}"].iterdir()
    return yaml.safe_load(path.read_text())


def test_panels_are_described_and_tile_their_dashboard():
    for panel in panels():
        assert panel["description"] and panel["fieldConfig"]["defaults"]["unit"]
    assert len({board["uid"] for board in dashboards()}) == 2
    for board in dashboards():
        assert len({panel["id"] for panel in board["panels"]}) == len(board["panels"])
        cells = [
            (box["y"] + y, box["x"] + x)
            for box in (panel["gridPos"] for panel in board["panels"])
            for y in range(box["h"])
            for x in range(box["w"])
        ]
        assert sorted(cells) == [divmod(number, 24) for number in range(len(cells))]
