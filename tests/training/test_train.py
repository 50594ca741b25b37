import json
from dataclasses import replace

import numpy as np
import pytest
import torch

import oddflow
from oddflow.cli import main
from oddflow.errors import ModelError
from oddflow.models import folder
from oddflow.models.model import load
from oddflow.models.presets import PRESETS
from oddflow.models.results import Thresholds
from oddflow.training import fit, recipes, train
from oddflow.training.fit import Fit
from oddflow.training.recipes import Recipe
from oddflow.training.sample import Sample
from oddflow.training.train import Trainer, Watcher
from tests.models.flows import NORMAL, ODD_HOST, SUSPECT, read
from tests.traffic.shorthand import pcap, udp


@pytest.fixture(scope="module")
def sample():
    return Sample.draw([read(NORMAL)], 150)


def trainer(sample, seed=0):
    return Trainer(sample, PRESETS["default"], seed, effort=0.008)


def run(*args):
    with pytest.raises(SystemExit) as stop:
        main([str(arg) for arg in args])
    return stop.value.code


def test_an_interrupted_run_resumes_to_the_same_weights(sample, tmp_path, monkeypatch):
    monkeypatch.setattr(fit, "SECONDS_BETWEEN_SAVES", 0)
    steps, notes = [], []

    def interrupt(network, step, total):
        steps.append((network, step))
        if steps[-1] in (("disenmamba", 3), ("freeup", 2)):
            raise KeyboardInterrupt

    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            trainer(sample).train(tmp_path, Watcher(notes.append, interrupt))
    with pytest.raises(ModelError, match="did not finish"):
        load(tmp_path)
    trainer(sample).train(tmp_path, Watcher(notes.append, interrupt))
    assert len(steps) == len(set(steps))
    assert sum("Resuming" in note for note in notes) == 2
    assert not (tmp_path / folder.CHECKPOINT).exists()

    resumed = folder.read(tmp_path)[1].networks
    for seed, same in ((0, True), (1, False)):
        for name, straight in trainer(sample, seed).fits.items():
            straight.run(None, lambda *_: None)
            weights = straight.network.state_dict()
            stored = getattr(resumed, name)
            assert all(np.array_equal(stored[key], weights[key]) for key in stored) == same


def test_another_runs_checkpoint_is_not_taken_up(sample, tmp_path, monkeypatch):
    monkeypatch.setattr(fit, "SECONDS_BETWEEN_SAVES", 0)

    def interrupt(network, step, total):
        raise KeyboardInterrupt(step)

    for seed, first_step in ((0, 1), (0, 2), (1, 1)):
        with pytest.raises(KeyboardInterrupt, match=str(first_step)):
            trainer(sample, seed).train(tmp_path, Watcher(progress=interrupt))


def test_training_stops_when_held_out_flows_get_worse_and_keeps_the_best():
    network = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(network.weight)

    def objective(tokens, rng):
        return (network.weight - torch.tensor(tokens)).abs().mean()

    # Each step moves the weight by 1 towards 100, past the held-out flows at 3.
    recipe = Recipe(learning_rate=1, batch=4, epochs=50, patience=2)
    run = Fit(
        "line", network, objective, recipe, np.full((4, 1), 100.0), np.full((4, 1), 3.0), 0, 1
    )
    assert run.run(None, lambda *_: None) == {"steps": 5, "best_step": 3}
    assert network.weight.item() == pytest.approx(3)


def test_the_paper_preset_trains_warns_and_scores(sample, tmp_path, monkeypatch):
    paper = PRESETS["paper"]
    small = replace(
        paper,
        disenmamba=replace(paper.disenmamba, length=64, layers=1),
        freeup=replace(paper.freeup, width=8, latent=4),
    )
    monkeypatch.setattr(train, "LONG_SECONDS", 0)
    notes = []
    Trainer(sample, small, effort=0.03).train(tmp_path, Watcher(notes.append))
    assert "may take" in notes[0]
    model = load(tmp_path, "cpu")
    model.warm_up()
    results = model.judge(read(SUSPECT), Thresholds(0.2))
    assert (model.card.snap_bytes, model.card.detectors) == (1600, ["disenmamba", "freeup"])
    assert np.isfinite(results.scores[:, :2]).all()
    assert results.reasons
    assert all(results.reasons.values())


def test_the_paper_recipes_are_the_published_ones():
    disenmamba, freeup = recipes.RECIPES["paper"].values()
    assert (disenmamba.steps(1280, 1), disenmamba.rate_at(7, 500)) == (50 * 10, 1e-4)
    assert (freeup.steps(1280, 1), freeup.rate_at(7, 600)) == (60 * 10, 1e-3)


def test_calibrating_the_starter_gives_alerts_without_training(tmp_path, capfd):
    assert run("calibrate", NORMAL, "--out", tmp_path, "--max-flows", 800, "--json") == 0
    report = json.loads(capfd.readouterr().out)
    assert report["trained_on"]["calibrated_on"]["flows"] == 800
    records = oddflow.load(tmp_path).score(SUSPECT, false_alarm_rate=0.01)
    flagged = [record["src_ip"] == ODD_HOST for record in records if record["anomalous"]]
    assert sum(flagged) >= 10
    assert len(flagged) - sum(flagged) <= 6


def test_a_network_of_identical_flows_raises_no_false_alarm(tmp_path):
    (tmp_path / "same").write_bytes(pcap([udp(sport=30000 + n) for n in range(500)]))
    (tmp_path / "odd").write_bytes(pcap([udp(b"\xff" * 900, dport=4444, ttl=9)]))
    assert run("calibrate", tmp_path / "same", "--out", tmp_path) == 0
    detector = oddflow.load(tmp_path)
    assert not any(r["anomalous"] for r in detector.score(tmp_path / "same", false_alarm_rate=0.5))
    assert detector.score(tmp_path / "odd")[0]["anomalous"]


@pytest.mark.parametrize(
    ("extra", "message"),
    [([], "too few flows: found 1,"), (["--ablation", "no_such"], "no ablation is called")],
)
def test_train_refuses_at_the_start(tmp_path, capfd, extra, message):
    (tmp_path / "one").write_bytes(pcap([udp()]))
    assert run("train", tmp_path / "one", "--out", tmp_path / "model", *extra) == 1
    assert message in capfd.readouterr().err
    assert not (tmp_path / "model").exists()
