from dataclasses import replace

import numpy as np
import pytest

from oddflow.models.results import Thresholds
from oddflow.service.monitor.oddest import KEPT_A_PERIOD, PERIODS
from oddflow.service.monitor.recent import RATES, SLOT_SECONDS, SLOTS, RecentFlows
from oddflow.traffic.heads import FINAL, PROVISIONAL, REVISED
from tests.service.doubles import PortModel, findings_from, heads_from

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


def scored(ports, stage=FINAL, ids=None, window=0, **card):
    """A flow scores its port's last two digits, over 10."""
    heads = heads_from(ports)
    heads.flows["stage"], heads.flows["window"] = stage, window
    heads.flows["flow_id"] = ports if ids is None else ids
    return findings_from(heads, model=PortModel(**card))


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


def test_a_revised_flow_takes_the_place_of_its_provisional_one(recent, clock):
    recent.add(scored([90, 5], PROVISIONAL, ids=[1, 2]))
    clock.now += 12 * SLOT_SECONDS
    recent.add(scored([10, 95, 97], [REVISED, REVISED, FINAL], ids=[1, 2, 2], window=[0, 0, 1]))
    counts = recent.counts()
    assert (counts.flows[-13], counts.flows[-1], sum(counts.flows)) == (2, 1, 3)
    assert (counts.anomalous[-13], counts.would_flag[-1]) == (1, 2)
    assert ranked(recent) == [97, 95, 10]


@pytest.mark.parametrize("batches", [[[PROVISIONAL, REVISED]], [[REVISED], [PROVISIONAL]]])
def test_a_flow_counts_once_in_whatever_order_its_stages_come(recent, batches):
    for stages in batches:
        ports = [90 if stage == PROVISIONAL else 10 for stage in stages]
        recent.add(scored(ports, stages, ids=1))
    assert sum(recent.counts().flows) == 1
    assert ranked(recent) == [10]


def test_flows_are_forgotten_after_an_hour(recent, clock):
    recent.add(scored([90], PROVISIONAL))
    clock.now += HOUR - SLOT_SECONDS
    assert (recent.counts().flows[0], recent.counts().start, ranked(recent)) == (1, START, [90])
    clock.now += SLOT_SECONDS
    assert (sum(recent.counts().flows), ranked(recent)) == (0, [])
    recent.add(scored([20, 90], [FINAL, REVISED]))  # into the same row of the ring
    counts = recent.counts()
    assert (sum(counts.flows), sum(counts.anomalous), min(counts.would_flag)) == (1, 0, 0)


def test_only_so_many_of_the_oddest_are_kept(recent, clock):
    for step in range(4 * PERIODS):
        clock.now += HOUR // PERIODS // 2
        recent.add(scored(np.arange(1000) + 1000 * step))
    assert len(recent.oddest()) == PERIODS * KEPT_A_PERIOD
    assert min(port % 100 for port in ranked(recent)) == 90


def test_the_oddest_have_their_own_packets_if_those_came(recent):
    findings, rows = scored([70, 80, 90]), np.array([1])
    recent.add(replace(findings, rows=rows, heads=findings.heads.take(rows)))
    last, middle, first = recent.oddest()
    assert (first.head, last.head) == (None, None)
    assert middle.head.data.tolist() == list(range(28, 56))


def test_a_new_model_starts_a_new_ranking(recent):
    recent.add(scored([90], calibrated=False))
    recent.add(scored([10], id="second"))
    assert ranked(recent) == [10]
