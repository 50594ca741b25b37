import numpy as np
import pytest

from oddflow.models.results import UNJUDGED
from oddflow.service.monitor.learning.drift import Drift
from tests.learning.tap import DAY, HOUR, flows_at, judged


def watch(rates, flows=2000, drift=None, first_hour=0, **options):
    """The report after each hour, in which flows are flagged at random at that hour's rate."""
    drift, rng, reports = drift or Drift(DAY), np.random.default_rng(0), []
    for hour, rate in enumerate(rates, first_hour):
        count = flows[hour] if isinstance(flows, list) else flows
        drift.add(judged(flows_at(hour * HOUR, HOUR, count), rng.random(count) < rate, **options))
        reports.append(drift.report())
    return reports


@pytest.mark.parametrize("flows", [5, 100, 5000])
def test_chance_and_a_small_excess_are_no_drift(flows):
    assert not any(report.drifting for report in watch([0.002] * 200, flows))


def test_a_scan_or_a_flood_shows_in_the_rate_but_is_no_drift():
    rates, flows = [0.001] * 48, [2000] * 48
    rates[3:5] = [0.9] * 2
    rates[30:35], flows[30:35] = [0.9] * 5, [50_000] * 5
    reports = watch(rates, flows)
    assert not any(report.drifting for report in reports)
    assert reports[-1].alarm_rate > 0.5 > 0.002 > reports[-1].lasting_alarm_rate


@pytest.mark.parametrize(("flows", "rate"), [(5000, 0.01), (100, 0.05)])
def test_a_lasting_rise_is_drift_until_it_ends(flows, rate):
    reports = watch([0.001] * 24 + [rate] * 24 + [0.001] * 24, flows)
    drifting = [report.drifting for report in reports]
    assert not any(drifting[:30]) and all(drifting[42:56]) and not drifting[-1]
    assert np.count_nonzero(np.diff(drifting)) == 2
    assert reports[47].alarm_rate == pytest.approx(rate, rel=0.2)
    assert (reports[47].false_alarm_rate, reports[47].flows) == (0.001, 24 * flows)


def test_the_rate_that_was_set_is_the_measure():
    assert not watch([0.05] * 24, rate=0.05)[-1].drifting
    assert watch([0.05] * 24, rate=None)[-1].flows == 0


@pytest.mark.parametrize("now", [("second", 0.001), ("first", 0.01), ("first", None)])
def test_a_new_model_or_rate_starts_with_a_clean_record(now):
    drift = Drift(DAY)
    assert watch([0.05] * 24, drift=drift)[-1].drifting
    drift.follow(*now)
    late = watch([0.05], drift=drift, first_hour=24)[-1]
    assert (late.drifting, late.flows, late.false_alarm_rate) == (False, 0, now[1])


def test_a_flow_counts_only_if_it_was_judged():
    drift = Drift(DAY)
    drift.add(judged(flows_at(0, 1, 5), [1, 0, 0, UNJUDGED, UNJUDGED]))
    assert (drift.report().flows, drift.report().flagged) == (3, 1)
