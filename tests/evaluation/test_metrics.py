import numpy as np
import pytest
from sklearn import metrics as sk

from oddflow.training.evaluation.compare import compare
from oddflow.training.evaluation.metrics import interval, separation


@pytest.mark.parametrize("decimals", [0, 1, 6])
def test_metrics_agree_with_scikit_learn_however_many_ties(decimals):
    rng = np.random.default_rng(decimals)
    normal, odd = rng.normal(0, 1, 3000).round(decimals), rng.normal(2, 1, 200).round(decimals)
    labels, scores = np.repeat([0, 1], [3000, 200]), np.concatenate([normal, odd])
    false_alarms, recall, _ = sk.roc_curve(labels, scores, drop_intermediate=False)
    precision, found, thresholds = sk.precision_recall_curve(labels, scores)
    flagged = scores >= thresholds[np.argmax(precision * found / (precision + found + 1e-12))]
    assert separation(normal, odd) == pytest.approx(
        {
            "auc": sk.roc_auc_score(labels, scores),
            "acc_at_test_threshold": sk.accuracy_score(labels, flagged),
            "macro_f1_at_test_threshold": sk.f1_score(labels, flagged, average="macro"),
            "average_precision": sk.average_precision_score(labels, scores),
            "recall_at_0.01": recall[false_alarms <= 0.01].max(),
            "recall_at_0.001": recall[false_alarms <= 0.001].max(),
        }
    )


@pytest.mark.parametrize(("tied_normal_flows", "recall"), [(1, 1.0), (2, 0.25)])
def test_a_tie_is_caught_whole_or_not_at_all(tied_normal_flows, recall):
    normal = np.repeat([0.0, 5.0], [100 - tied_normal_flows, tied_normal_flows])
    assert separation(normal, np.array([5.0, 5, 5, 6]))["recall_at_0.01"] == recall


def test_a_constant_score_is_chance():
    metrics = separation(np.ones(30), np.ones(10))
    assert (metrics["auc"], metrics["recall_at_0.01"]) == (0.5, 0)
    assert metrics["average_precision"] == metrics["acc_at_test_threshold"] == 0.25


def test_no_false_alarms_still_leaves_doubt():
    assert interval(0, 300) == pytest.approx((0, 1 - 0.025 ** (1 / 300)))


def test_own_thresholds_flag_scores_above_the_cutoff_and_classes_count_equally():
    def columns(*scores):
        return {"verdict": np.float32(scores), "baseline": np.float32(scores)}

    classes = {"one": columns(9), "four": columns(2, 2.5, 3, 3.5)}
    result = compare(columns(0, 2, 2.1, 3.1), classes, ["verdict"])
    alarms = result["false_alarms"]["verdict"]
    assert [alarms[f"set_to_{rate}"]["count"] for rate in (0.01, 0.001)] == [2, 1]
    assert result["mean"]["verdict"]["recall_set_to_0.01"] == (1 + 3 / 4) / 2
    assert result["mean"]["verdict"]["recall_set_to_0.001"] == (1 + 1 / 4) / 2
    assert "recall_set_to_0.01" not in result["mean"]["baseline"]
