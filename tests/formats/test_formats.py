"""What users stored with any format version opens whole. `make.py` made each folder here."""

import json
import shutil
from pathlib import Path

import pytest

import oddflow
from oddflow.models import folder
from oddflow.output import result_records
from oddflow.service.bus.memory import MemoryBus
from oddflow.service.bus.messages import HeadBatch, ScoredBatch, decode
from oddflow.service.capture.position import PositionFile
from oddflow.service.metrics import Metrics
from oddflow.traffic.records import flow_records
from tests.service.processes import Role, wait_until

VERSIONS = sorted(path.parent for path in Path(__file__).parent.glob("*/expected.json"))


@pytest.fixture(params=VERSIONS, ids=lambda path: path.name)
def stored(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "stored", symlinks=True)


@pytest.fixture
def expected(stored):
    return json.loads((stored / "expected.json").read_text())


def column(records, name):
    return [record[name] for record in records]


def test_the_present_version_has_a_fixture():
    assert str(folder.FORMAT_VERSION) in [path.name for path in VERSIONS]


def test_a_model_folder_scores_as_it_did(stored, expected):
    flows, before = (
        oddflow.load(stored / "model", "cpu").score(stored / "probe.pcap"),
        expected["flows"],
    )
    for name in ("flow_id", "window", "anomalous"):
        assert column(flows, name) == column(before, name)
    assert column(flows, "score") == pytest.approx(column(before, "score"), abs=0.02, rel=0.01)
    contents = folder.read(stored / "model")[1]
    assert contents.profiles and contents.calibration.windows


def test_a_service_goes_on_with_its_model_baseline_thresholds_and_rules(stored, expected):
    with Role("serve", "--state", stored / "state", "--port", 0) as serve:
        http = serve.client()
        assert http.get("/model").json()["id"] == expected["model"]
        learned = wait_until(lambda: http.get("/learning").json()["flows"])
        assert learned == expected["flows_learned"]
        assert http.get("/thresholds").json().items() >= expected["thresholds"].items()
        [rule] = http.get("/suppressions").json()["suppressions"]
        assert rule.items() >= expected["suppressions"]["suppressions"][0].items()
        incident = http.get(f"/alerts/{expected['incident']['id']}").json()
        for name in ("summary", "verdict", "flows", "first_seen", "alerted"):
            assert incident[name] == expected["incident"][name]
        assert serve.terminate() == 0
        assert "WARNING" not in serve.log and "ERROR" not in serve.log


def test_a_followed_folder_keeps_its_place(stored, expected, tmp_path):
    """The file is named after the folder, so it takes the name that a new one would have."""
    [old] = (stored / "state").glob("follow-*.json")
    (state := tmp_path / "new").mkdir()
    (place := PositionFile(state, tmp_path, Metrics(MemoryBus()))).close()
    place.path.write_bytes(old.read_bytes())
    (place := PositionFile(state, tmp_path, Metrics(MemoryBus()))).close()
    assert sorted(each.packets for each in place.position.places.values()) == expected.get(
        "packets_read", [60, 26805]
    )


def test_queued_flows_and_findings_are_read(stored, expected):
    flows = flow_records(decode((stored / "batch").read_bytes(), HeadBatch).heads.flows)
    assert column(flows, "community_id") == column(expected["flows"], "community_id")
    scored = result_records(decode((stored / "findings").read_bytes(), ScoredBatch).results)
    for record, before in zip(scored, expected["flows"], strict=True):
        assert record.items() >= before.items()
