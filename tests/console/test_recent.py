from dataclasses import replace

import numpy as np
import pytest

from oddflow.models.results import Thresholds
from oddflow.service.monitor.recent import (
    MAX_ODDEST,
    PERIODS,
    RATES,
    SLOT_SECONDS,
    SLOTS,
    RecentFlows,
)
from tests.service.doubles import PortModel, heads_from, scored_from

START = 1_800_000_000
HOUR = SLOTS * SLOT_SECONDS


class Clock:
    now = START

    def __call__(self):
        return self.now


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def recent(clock):
    return RecentFlows(clock)


def scored(ports, **card):
    """A flow scores its port's last two digits, over 10."""
    return scored_from(heads_from(ports), model=PortModel(**card))


def ranked(recent):
    return [flow.record["src_port"] for flow in recent.oddest()]


def test_each_rate_would_flag_what_the_model_flags_at_it(recent):
    ports = np.arange(1000, 1300)  # some scores equal a cutoff
    recent.add(scored(ports))
    judge = PortModel().judge
    flagged = [judge(heads_from(ports), Thresholds(rate)).anomalous.sum() for rate in RATES]
    counts = recent.counts()
    assert counts.would_flag == flagged
    assert (counts.flows[-1], counts.judged[-1], counts.anomalous[-1]) == (300, 300, 207)


def test_flows_without_a_verdict_are_ranked_but_never_flagged(recent):
    recent.add(scored([10, 90], calibrated=False))
    counts = recent.counts()
    assert (sum(counts.flows), sum(counts.judged), sum(counts.would_flag)) == (2, 0, 0)
    assert ranked(recent) == [90, 10]


def test_flows_are_forgotten_after_an_hour(recent, clock):
    recent.add(scored([90]))
    clock.now += HOUR - SLOT_SECONDS
    assert (recent.counts().flows[0], recent.counts().start, ranked(recent)) == (1, START, [90])
    clock.now += SLOT_SECONDS
    assert (sum(recent.counts().flows), ranked(recent)) == (0, [])
    recent.add(scored([20]))  # into the same row of the ring
    counts = recent.counts()
    assert (sum(counts.flows), sum(counts.anomalous), min(counts.would_flag)) == (1, 0, 0)


def test_only_so_many_of_the_oddest_are_kept(recent, clock):
    for step in range(4 * PERIODS):
        clock.now += HOUR // PERIODS // 2
        recent.add(scored(np.arange(1000) + 1000 * step))
    assert len(recent.oddest()) == PERIODS * MAX_ODDEST
    assert min(port % 100 for port in ranked(recent)) == 90


def test_the_oddest_have_their_own_packets_if_those_came(recent):
    findings, rows = scored([70, 80, 90]), np.array([1])
    recent.add(replace(findings, rows=rows, heads=findings.heads.take(rows)))
    last, middle, first = recent.oddest()
    assert (first.head, last.head) == (None, None)
    assert middle.head.data.tolist() == list(range(28, 56))


def test_a_new_model_starts_a_new_ranking_and_a_new_histogram(recent):
    recent.add(scored([90]))
    recent.add(scored([5], id="second"))
    counts = recent.counts()
    assert (ranked(recent), sum(counts.flows)) == ([5], 2)
    assert (counts.model, counts.judged_by_model, max(counts.would_flag)) == ("second", 1, 0)
