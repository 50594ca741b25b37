import numpy as np
import pytest

from oddflow.models.calibration import Calibration, Tail
from oddflow.models.results import DETECTORS

RNG = np.random.default_rng


@pytest.mark.parametrize("draw", ["exponential", "normal", "gumbel"])
@pytest.mark.parametrize("rate", [0.1, 0.01, 0.001, 0.0001])
def test_a_score_is_minus_log10_of_the_false_alarm_rate(draw, rate):
    held_out, later = (
        getattr(RNG(seed), draw)(size=size) for seed, size in ((0, 4000), (1, 10**6))
    )
    realised = (Tail.fit(held_out, 1e-3)(later) > -np.log10(rate)).mean()
    # A normal tail is lighter than the fitted one, which errs on the quiet side.
    assert (0 if draw == "normal" and rate < 0.001 else rate / 2.5) <= realised <= 2 * rate


@pytest.mark.parametrize("outliers", [0, 1, 5, 100])
def test_rounding_does_not_flag_a_network_of_identical_flows(outliers):
    held_out = np.concatenate([np.full(2000, 3.0), 3 + RNG(0).uniform(0, 1e-4, outliers)])
    tail = Tail.fit(held_out, resolution=0.5)
    assert tail(np.array([3.0, 3.01])).max() < 0.05
    assert tail(np.array([6.0])) > 3


def test_a_crowd_of_equal_flows_is_not_flagged_if_it_outnumbers_the_rate():
    held_out = np.concatenate([RNG(0).random(1940), np.full(60, 50.0)])
    assert Tail.fit(held_out, 0.5)(np.array([50.0, 50.01])).max() < 2


def test_scores_rise_without_end_and_can_be_inverted():
    tail = Tail.fit(RNG(0).exponential(size=500), 0.01)
    raw = np.linspace(0.1, 40, 300)
    assert (np.diff(tail(raw)) > 0).all()
    np.testing.assert_allclose(tail.raw_at(tail(raw)), raw, rtol=1e-4)


def test_the_blend_keeps_the_rate_and_the_neighbours_judge_alone_when_they_must():
    held_out, later = (RNG(seed).exponential(size=(20000, 3)).astype("f4") for seed in (0, 1))
    names = ("disenmamba", "freeup", "neighbours")
    tails = {name: Tail.fit(held_out[:, at], 0.01) for at, name in enumerate(names)}
    calibration = Calibration.fit(held_out, tails, dict(zip(names, (0.5, 0.2, 0.3), strict=True)))
    assert (calibration(later)[0] > 2).mean() == pytest.approx(0.01, rel=0.3)
    later[:, :2] = np.nan
    verdict, scores = calibration(later)
    assert (verdict > 2).mean() == pytest.approx(0.01, rel=0.3)
    assert np.isnan(scores[:, :2]).all()


def test_what_the_neighbours_know_is_not_flagged_unless_the_folder_is_of_format_1():
    held_out = RNG(0).exponential(size=(5000, 3)).astype("f4")
    tails = {name: Tail.fit(held_out[:, at], 0.01) for at, name in enumerate(DETECTORS)}
    calibration = Calibration.fit(held_out, tails, dict.fromkeys(DETECTORS, 1 / 3))
    known, new = np.array([[[20, 20, 0]], [[20, 20, 5]]], "f4")
    saved = calibration.save()
    assert Calibration.restore(saved)(known)[0] < 1 < 3 < Calibration.restore(saved)(new)[0]
    del saved["max_ratio"]
    assert Calibration.restore(saved)(known)[0] > 3
