import json
import shutil
import zlib

import numpy as np
import pytest

from benchmarks.detection.__main__ import main
from benchmarks.detection.data import LabelledSet, halves_of
from benchmarks.detection.experiments import make
from benchmarks.detection.plan import Run, plan
from oddflow.traffic.heads import FLOW


@pytest.fixture
def data(captures, tmp_path, request):
    folder = tmp_path / "data" / "demo"
    (folder / "anomalous").mkdir(parents=True)
    shutil.copy(request.config.rootpath / "samples" / "normal.pcap.gz", folder / "train.pcap.gz")
    shutil.copy(captures / "ordinary.pcap", folder / "normal.pcap.gz")
    for name in ("probe", "tunnel"):
        shutil.copy(captures / f"{name}.pcap", folder / "anomalous" / f"{name}.pcap.gz")
    return folder


def test_a_flows_half_follows_from_its_endpoints_in_either_order():
    flows = np.zeros((2, 40), FLOW)
    flows["src_ip"][0, :, 0] = flows["dest_ip"][1, :, 0] = 9
    flows["src_port"][0] = flows["dest_port"][1] = range(40)
    ends = (bytes(18) + b"\x09" + bytes(15) + bytes([port, 0]) for port in range(40))
    assert halves_of(flows.ravel()).tolist() == [zlib.crc32(end) % 2 for end in ends] * 2


def test_planted_flows_come_from_the_study_half_and_leave_the_test(data):
    shutil.copy(data / "normal.pcap.gz", data / "anomalous" / "many.pcap.gz")
    (data / "anomalous" / "tunnel.pcap.gz").unlink()
    labelled = LabelledSet(data, 64)
    clean, before = len(labelled.training.heads), len(labelled.classes["many"])
    [(name, planted)] = labelled.plant(seed=0).items()
    assert (name, len(planted)) == ("many", round(clean / 100))
    assert not halves_of(planted.flows).any()
    assert len(labelled.classes["many"]) == before - len(planted)
    training = labelled.training.heads.flows["flow_id"]
    places = np.flatnonzero(np.isin(training, planted.flows["flow_id"]))
    assert len(places) == len(planted)
    assert np.ptp(places) > clean / 2


def test_ablations_train_fourteen_networks_and_dirty_runs_need_clean_ones():
    assert len(plan(["ablations"], "default", 1, ["a"], [0])) == 1 + 8 + 1 + 4
    assert [run.kind for run in plan(["dirty", "main"], "default", 1, ["a"], [0])] == [
        "main",
        "dirty",
    ]


def test_tables_come_from_kept_results_and_show_one_half(data, trained_model, tmp_path, capsys):
    work = tmp_path / "work"
    runs = [Run(kind, "default", 0.004, "demo", 0) for kind in ("main", "dirty", "freeup")]
    for run in runs:
        shutil.copytree(trained_model, run.model_in(work))
        make(run, data, work, "cpu")
    result = json.loads(runs[0].result_in(work).read_text())
    assert result["model"] == json.loads((trained_model / "model.json").read_text())["id"]
    for half, auc in (("study", 0.123), ("published", 0.456)):
        result[half]["mean"]["verdict"] |= {"auc": auc, "recall_at_0.01": 0.5}
    runs[0].result_in(work).write_text(json.dumps(result))

    common = ["--work", str(work), "--effort", "0.004", "--seeds", "0"]
    assert main(["main", "dirty", "--data", str(data.parent), *common]) == 0
    tables, notes = capsys.readouterr()
    assert "0 runs to make" in notes
    assert "| Verdict | 12.3 / 50.0 | 12.3 / 50.0 |" in tables
    assert "(+0.0)" in tables  # one model stood for both the clean and the dirty one
    main(["main", "ablations", "--tables-only", "--half", "published", *common])
    tables = capsys.readouterr().out
    assert "| Verdict | 45.6 / 50.0 |" in tables
    assert "| FreeUp | `product_fusion` | 1 |" in tables
