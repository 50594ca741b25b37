import subprocess
import sys
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
import torch

import oddflow
from oddflow.errors import CaptureError, ModelError
from oddflow.models import devices, folder, raw_scores
from oddflow.models.devices import choose_device
from oddflow.models.encoding import fields as f
from oddflow.models.encoding import grid
from oddflow.models.model import load
from oddflow.models.presets import PRESETS
from oddflow.models.results import Thresholds
from oddflow.models.scoring import HALVES, hide, telling_absences
from oddflow.models.torch_networks import TorchNetworks
from tests.models.flows import ODD_HOST, SUSPECT, read


@pytest.fixture
def model(trained_model):
    return load(trained_model, "cpu")


def test_the_odd_host_is_flagged_with_reasons_and_few_others_are(trained_model):
    records = oddflow.load(trained_model).score(SUSPECT)
    odd = [record for record in records if record["src_ip"] == ODD_HOST]
    assert len(odd) == 12
    assert all(record["anomalous"] and record["reasons"] for record in odd)
    assert sum(record["anomalous"] is True for record in records) <= len(odd) + 2
    assert all(None not in record["scores"].values() for record in records if not record["window"])


def test_the_starter_ranks_but_never_alerts():
    records = oddflow.load().score(SUSPECT, false_alarm_rate=0.5)
    assert {(r["anomalous"], r["scores"]["neighbours"]) for r in records} == {(None, None)}
    assert len({record["score"] for record in records}) > 50


def test_a_flows_scores_do_not_depend_on_its_batch_or_the_cache(model):
    heads = read(SUSPECT)
    together = model.judge(heads, Thresholds())
    for row in range(0, len(heads), 23):
        model.raw_scores.forget()
        for _ in ("computed", "cached"):
            alone = model.judge(heads.slice(row, row + 1), Thresholds())
            np.testing.assert_array_equal(alone.scores[0], together.scores[row])
            assert alone.score[0] == together.score[row]
            assert alone.reasons.get(0) == together.reasons.get(row)
    assert len(model.judge(heads.slice(0, 0), Thresholds())) == 0


def test_the_fast_engines_agree_with_torch(model):
    tokens = grid.encode(read(SUSPECT))[::8]
    expected = TorchNetworks.stored(model.contents.networks, "cpu", "reference")(tokens)
    np.testing.assert_allclose(model.engines.networks(tokens), expected, rtol=1e-3, atol=1e-3)


def test_passing_any_raw_threshold_flags_a_flow(model):
    results = model.judge(read(SUSPECT), Thresholds(raw={"score": 12, "freeup": 1}))
    expected = (results.score > 12) | (results.scores[:, 1] > 1)
    assert 0 < expected.sum() < len(results)
    assert results.anomalous.tolist() == expected.tolist()
    assert list(results.reasons) == np.flatnonzero(expected).tolist()


def test_on_a_budget_the_networks_take_the_most_suspicious(model):
    heads = read(SUSPECT)
    hurried = model.judge(heads, Thresholds(), network_budget=5)
    seen, near = ~np.isnan(hurried.scores[:, 0]), hurried.scores[:, 2]
    assert len(np.unique(grid.encode(heads)[seen], axis=0)) == 5
    assert near[seen].min() >= near[~seen].max()
    np.testing.assert_array_equal(hurried.score[~seen], near[~seen])
    assert not np.isnan(model.judge(heads, Thresholds()).scores).any()
    assert not np.isnan(model.judge(heads, Thresholds(), network_budget=0).scores).any()


def test_the_budget_holds_without_neighbours():
    heads = read(SUSPECT)
    hurried = load(device="cpu").judge(heads, Thresholds(), network_budget=5)
    seen = ~np.isnan(hurried.scores[:, 0])
    assert len(np.unique(grid.encode(heads)[seen], axis=0)) == 5
    assert np.isnan(hurried.score).tolist() == (~seen).tolist()


def test_warming_up_catches_engines_that_disagree_with_the_reference(model, tmp_path):
    model.warm_up()
    networks = model.contents.networks
    weights = networks.disenmamba | {"head.weight": -networks.disenmamba["head.weight"]}
    folder.write(tmp_path, replace(model.contents, networks=replace(networks, disenmamba=weights)))
    with pytest.raises(ModelError, match="disagree"):
        load(tmp_path).warm_up()


def test_the_two_masks_hide_each_field_once_and_in_all_packets_together():
    assert (HALVES.sum(0) == 1).all()
    np.testing.assert_array_equal(HALVES, HALVES[:, f.FIRST_OF_ITS_KIND])
    tokens = np.arange(1, 257, dtype=np.int16)[None]
    shown, targets = (part.ravel() for part in hide(tokens, HALVES[:1]))
    assert shown.tolist() == np.where(HALVES[0], 257, tokens[0]).tolist()
    assert targets.tolist() == np.where(HALVES[0], tokens[0], -1).tolist()


def test_only_a_field_of_the_whole_flow_is_asked_for_when_it_is_absent():
    absences = telling_absences(PRESETS["default"].disenmamba)
    tokens = np.full((1, f.POSITIONS), f.ABSENT, np.int16)
    tokens[0, f.TTL] = 64
    asked = np.flatnonzero(hide(tokens, True, absences)[1] >= 0)
    assert asked.tolist() == [f.TTL, *range(f.PROTOCOL, f.NAME)]


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a GPU")
def test_asking_for_cuda_without_it_is_an_error():
    with pytest.raises(ModelError, match="CUDA was asked for"):
        oddflow.load(device="cuda")


@pytest.fixture
def two_gpus(monkeypatch):
    """Returns Triton's driver."""
    driver = Mock()
    monkeypatch.setitem(sys.modules, "triton.runtime", Mock(driver=driver))
    monkeypatch.setattr(devices, "_has_driver", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda gpu: (9, 0))
    return driver.active


def test_a_gpu_is_chosen_by_its_number(two_gpus):
    assert [choose_device(name) for name in ("auto", "CUDA:1")] == ["cuda", "cuda:1"]
    with pytest.raises(ModelError, match="the last GPU here is cuda:1"):
        choose_device("cuda:2")
    with pytest.raises(ModelError, match="must be auto, cpu"):
        choose_device("cuda:-1")


def test_a_gpu_without_a_c_compiler_is_passed_over(two_gpus, caplog):
    two_gpus.get_current_target.side_effect = RuntimeError("Failed to find C compiler.")
    assert choose_device("auto") == "cpu"
    assert [record.levelname for record in caplog.records] == ["WARNING"]
    assert "needs a C compiler" in caplog.text
    with pytest.raises(ModelError, match="needs a C compiler"):
        choose_device("cuda")


def test_scoring_on_a_cpu_never_imports_torch():
    program = f"import oddflow, sys; oddflow.load(device='cpu').score({str(SUSPECT)!r})"
    subprocess.run(
        [sys.executable, "-c", f"{program}; assert 'torch' not in sys.modules"], check=True
    )


def test_python_callers_hear_of_bad_input(tmp_path):
    (tmp_path / "text").write_text("no capture at all, only some words")
    (tmp_path / "cut").write_bytes(SUSPECT.read_bytes()[:20000])
    detector = oddflow.load()
    with pytest.raises(CaptureError):
        detector.score(tmp_path / "text")
    with pytest.warns(UserWarning, match="cut off"):
        assert detector.score(tmp_path / "cut")


def test_a_batch_that_goes_through_in_parts_scores_the_same(trained_model, model, monkeypatch):
    monkeypatch.setattr(raw_scores, "PART_GRIDS", 16)
    in_parts = load(trained_model, "cpu").raw_scores(read(SUSPECT))
    np.testing.assert_array_equal(in_parts, model.raw_scores(read(SUSPECT)))
