import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from oddflow import load
from oddflow.captures import CaptureReader
from oddflow.cli.evaluate import class_names, spread_captures
from oddflow.models.model import load as load_model
from oddflow.models.results import Thresholds
from oddflow.traffic.options import TrafficOptions
from oddflow.training.evaluation.baselines import Baselines
from tests.service.doubles import heads_from


@pytest.fixture
def evaluate(oddflow, trained_model, captures, monkeypatch):
    monkeypatch.chdir(captures)
    return lambda *args: oddflow(
        "evaluate", "--model", trained_model, "--normal", "ordinary.pcap", "--anomalous", *args
    )


def test_figures_follow_from_the_scores_that_users_get(evaluate, trained_model):
    status, output, _ = evaluate("tunnel.pcap", "probe.pcap", "--json")
    result, detector = json.loads(output), load(trained_model, "cpu")
    model = load_model(trained_model, "cpu")

    def freeup_scores(capture):
        """Not rounded, as those of `detector` are."""
        reader = CaptureReader([capture], TrafficOptions(model.card.snap_bytes, windows=False))
        return [s for heads in reader for s in model.judge(heads, Thresholds()).scores[:, 1]]

    records = detector.score("ordinary.pcap", false_alarm_rate=0.01)
    normal = [record for record in records if not record["window"]]
    assert (status, result["normal_flows"]) == (0, len(normal))
    alarms = result["false_alarms"]["verdict"]["set_to_0.01"]
    assert alarms["count"] == sum(flow["anomalous"] for flow in normal)
    for name in ("tunnel", "probe"):
        odd, measured = detector.score(f"{name}.pcap"), result["classes"][name]
        labels = [0] * len(normal) + [1] * len(odd)
        auc = roc_auc_score(labels, freeup_scores("ordinary.pcap") + freeup_scores(f"{name}.pcap"))
        assert measured["flows"] == 6
        assert measured["detectors"]["freeup"]["auc"] == pytest.approx(auc, abs=0.001)
        caught = measured["detectors"]["verdict"]["recall_set_to_0.001"]
        assert caught == sum(flow["anomalous"] for flow in odd) / 6
    assert result["mean"]["shape_neighbours"]["auc"] > 0.9
    assert evaluate("tunnel.pcap", "--json", "--anomalous", "probe.pcap")[1] == output


def test_the_report_stands_alone_and_file_names_stay_text(evaluate, tmp_path):
    (tmp_path / "in").mkdir()
    shutil.copy("probe.pcap", tmp_path / "in" / "<img src=x>$\\bad$\x1b[2J.pcap")
    status, table, _ = evaluate(tmp_path / "in", "--report", tmp_path / "out")
    page = (tmp_path / "out" / "index.html").read_text()
    assert status == 0
    assert "<img src=x>$\\bad$\\x1b[2J (6 flows)" in table
    assert "threshold from the test labels" in table
    assert "&lt;img src=x&gt;" in page
    assert page.count("<img") == page.count('src="data:image/png;base64,iVBOR') == 2


@pytest.mark.parametrize(
    ("capture", "message"),
    [
        ("empty.pcap", "empty.pcap has no flows"),
        ("missing.pcap", "missing.pcap: No such file"),
        (".", "ordinary.pcap is given twice, in --normal and in --anomalous"),
    ],
)
def test_unusable_input_is_named(evaluate, capture, message):
    status, output, notes = evaluate(capture)
    assert (status, output) == (1, "")
    assert message in notes


def test_starter_weights_have_no_thresholds_and_take_baselines_from_a_capture(oddflow, captures):
    _, output, notes = oddflow(
        *("evaluate", "--normal", captures / "ordinary.pcap", "--json"),
        *("--anomalous", captures / "tunnel.pcap", "--training", captures / "probe.pcap"),
    )
    result = json.loads(output)
    assert result["false_alarms"] == {}
    assert "isolation_forest" in result["mean"]
    assert "oddflow train" in notes


def test_each_capture_belongs_to_the_option_before_it():
    typed = "evaluate --anomalous=a b --normal c - --json"
    spread = "evaluate --anomalous=a --anomalous b --normal c --normal - --json"
    assert spread_captures(typed.split()) == spread.split()


def test_files_of_one_name_stay_two_classes():
    files = [Path("mon/scan.pcap"), Path("tue/scan.pcap.gz"), Path("v1.2.pcapng.zst")]
    assert list(class_names(files)) == ["mon/scan.pcap", "tue/scan.pcap.gz", "v1.2"]


def test_the_neighbour_baseline_is_the_mean_distance_to_three_training_flows():
    def heads(*payloads):
        made = heads_from([2000] * len(payloads))
        made.packets["payload"][:, 0] = payloads
        return made

    baselines = Baselines.from_heads(heads(0, 0, 0, 0, 7, 7))
    scores = baselines(heads(0, 7, 63))["shape_neighbours"]
    assert scores == pytest.approx(np.log(8) * np.array([0, 1 / 3, 4 / 3]), abs=1e-4)
