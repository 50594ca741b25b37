import json

import numpy as np
import pytest

from oddflow.training.evaluation.protocol import Protocol
from oddflow.training.evaluation.redundancy import cka
from oddflow.training.evaluation.tables import mean_and_spread
from tests.service.doubles import heads_from


def test_cka_agrees_with_its_definition_by_centred_gram_matrices():
    rng = np.random.default_rng(0)
    first = rng.normal(3, 1, (20, 5))
    second = first @ rng.normal(size=(5, 4)) + rng.normal(size=(20, 4))
    centring = np.eye(20) - 1 / 20
    k, m = (centring @ matrix @ matrix.T @ centring for matrix in (first, second))
    assert cka(first, second) == pytest.approx(
        (k * m).sum() / np.sqrt((k * k).sum() * (m * m).sum())
    )
    assert cka(first, 7 * first[:, ::-1] + 1) == pytest.approx(1)


def test_redundancy_compares_every_pair_in_every_layer(oddflow, trained_model, captures):
    command = ("redundancy", captures / "ordinary.pcap", "--model", trained_model, "--flows", 16)
    result = json.loads(oddflow(*command, "--json")[1])
    assert result["flows"] == 16
    for layer in result["layers"]:
        assert [len(kind["pairs"]) for kind in layer.values()] == [6, 4, 4, 6, 6, 16]
        assert all(0 < value < 1 for kind in layer.values() for value in kind["pairs"])
    assert f"{result['layers'][1]['shared-private']['mean']:.3f}" in oddflow(*command)[1]


def test_the_protocol_never_tests_on_training_flows_and_draws_anew_for_each_seed():
    normal, anomalous = heads_from(range(1, 200)), heads_from(range(1000, 1100))
    tested = []
    for draw in Protocol(120, 50, range(2)).draws([normal], [anomalous]):
        parts = (draw.training.heads, draw.normal, draw.anomalous)
        training, test, odd = (set(heads.flows["flow_id"].tolist()) for heads in parts)
        assert (len(training), len(test), len(odd), len(training | test)) == (120, 50, 50, 170)
        assert max(training | test) < 1000 <= min(odd)
        tested.append(test)
    assert tested[0] != tested[1]


def test_protocol_trains_and_tests_both_networks(oddflow, captures):
    command = ("protocol", "--normal", captures / "ordinary.pcap", "--anomalous")
    command += (captures / "tunnel.pcap", captures / "probe.pcap", "--preset", "default")
    status, _, notes = oddflow(*command)
    assert status == 1
    assert "too few normal flows" in notes
    assert "needs 15,000" in notes
    command += ("--train-flows", 100, "--test-flows", 12, "--seeds", 2, "--effort", 0.004)
    result = json.loads(oddflow(*command, "--ablation", "sum_fusion", "--json")[1])
    assert result["seeds"] == [0, 1]
    for network in ("disenmamba", "freeup"):
        assert len(result[network]["auc"]) == 2
        assert min(result[network]["acc_at_test_threshold"]) >= 0.5  # as flagging all would be


def test_the_spread_is_the_sample_standard_deviation():
    assert mean_and_spread([0.8, 0.9, 1.0]) == "90.0 ± 10.0"
