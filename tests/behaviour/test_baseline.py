"""Learning, storing and reviewing a baseline."""

import numpy as np
import polars as pl
import pytest

from oddflow.behaviour import profiles, tables
from oddflow.behaviour.baseline import Baseline, from_arrays, to_arrays
from oddflow.behaviour.detector import ALERTING_SCORE
from oddflow.errors import ModelError
from oddflow.incidents.engine import Knowledge
from oddflow.incidents.review import review
from oddflow.models import folder
from tests.behaviour.flows import (
    DAY,
    EPOCH,
    HOUR,
    beats,
    evenly,
    flows,
    hunted,
    learn,
    observe,
    together,
)
from tests.behaviour.site import BACKUP, NOON, WS, baseline, known, scan, tls, tunnel, upload, work
from tests.conftest import ROOT


def summaries(knowledge, *parts):
    return [(each.summary, each.alerted) for each in hunted(knowledge, *parts).incidents]


def test_a_stored_baseline_judges_alike():
    again = Knowledge.of(from_arrays(to_arrays(observe(baseline()))), None)
    attacks = upload(WS[1]), scan(WS[2], range(1, 200))
    assert summaries(again, *attacks) == summaries(known(), *attacks)


def test_a_damaged_or_newer_baseline_is_refused():
    arrays = to_arrays(observe(baseline()))
    with pytest.raises(ModelError, match="damaged"):
        from_arrays(arrays | {"contacts": arrays["contacts"][:100]})
    with pytest.raises(ModelError, match="newer"):
        from_arrays(arrays | {"format": np.array([99])})


def test_what_a_host_did_in_the_baseline_is_usual_for_it_alone():
    knowledge = learn(together(baseline(), upload(WS[1], 10 * HOUR)))
    assert not hunted(knowledge, upload(WS[1])).alerts
    assert hunted(knowledge, upload(WS[2], name="up.other.test", dest="192.0.2.1")).alerts


def test_a_rolling_baseline_forgets():
    rolling = Baseline()
    rolling.add(together(upload(WS[1], 0), baseline()))
    rolling.forget_before((EPOCH + HOUR) * 10**9)
    assert hunted(Knowledge.of(rolling.observed(), None), upload(WS[1])).alerts


def test_training_leaves_out_what_is_blatant_and_lists_the_rest():
    attacks = scan(WS[1], range(1, 2000), 9 * HOUR), upload(WS[2], 10 * HOUR)
    reviewed = review(observe(together(baseline(), *attacks)))
    assert [(each.src_ip, each.kind) for each in reviewed.left_out] == [(WS[1], "port_scan")]
    assert reviewed.suspects[0].host == WS[2] and "sent 200 MB" in "".join(reviewed.lines())
    assert hunted(Knowledge.of(reviewed.observed, None), scan(WS[1], range(1, 300))).alerts


def test_an_hour_of_guessing_and_a_tunnel_in_the_baseline_still_alert_the_next_day():
    def attacks(start):
        return flows(evenly(600, HOUR, start), WS[1], BACKUP, 22), tunnel(WS[2], start, 400)

    reviewed = review(observe(together(baseline(), *attacks(9 * HOUR))))
    found = hunted(Knowledge.of(reviewed.observed, None), *attacks(NOON)).incidents
    assert {each.detectors[0] for each in found if each.alerted} == {"guessing", "dns_tunnel"}


def test_a_large_baseline_is_searched_like_a_small_one(monkeypatch):
    parts = work(WS[0], NOON), upload(WS[1]), flows([NOON], WS[2], BACKUP, 22)
    hashed = summaries(known(), *parts)
    monkeypatch.setattr(profiles, "MAX_HASHED_ROWS", 0)
    assert summaries(learn(baseline()), *parts) == hashed and len(hashed) == 2


def test_where_new_polls_are_common_a_new_poll_ranks_lower_and_other_evidence_does_not():
    rng = np.random.default_rng(0)

    def poll(number, start):
        address, name = f"192.0.2.{number}", f"app{number}.test"
        return tls(beats(rng, 60, 5 + number, 0, start), WS[number % 10], address, name)

    noisy = learn(together(baseline(), *(poll(n, 9 * HOUR + 300 * n) for n in range(30))))
    assert known().calibration == ({}, ALERTING_SCORE)
    assert hunted(known(), poll(77, NOON)).alerts and not hunted(noisy, poll(77, NOON)).alerts
    assert hunted(noisy, upload(WS[1])).alerts


def test_version_1_habits_feed_the_detectors_that_they_can():
    observed = from_arrays(folder.read(ROOT / "tests/formats/1/model")[1].profiles)
    usual = flows([DAY], "10.0.0.7", "10.0.1.1", 443)
    attacks = scan("10.0.0.8", range(1, 500)), upload("10.0.0.9")
    found = hunted(Knowledge.of(observed, None), usual, *attacks).incidents
    assert found[0].detectors == ["fan_out"] and found[0].alerted
    assert not any("upload" in each.detectors for each in found)  # it waits for a new baseline
    for home_net in None, ["192.168.0.0/16"]:
        assert not hunted(Knowledge.of(observed, home_net), usual).incidents


def test_a_flood_of_keys_is_bounded_and_does_not_push_out_a_beacon(monkeypatch):
    monkeypatch.setattr(tables, "MAX_ROWS", 400)
    table = tables.Table(HOUR * 10**9)
    table.put(
        pl.DataFrame({"key": pl.Series([7], dtype=pl.UInt64), "time_ns": 0, "repeated": True})
    )
    keys = pl.int_range(100, 5000, dtype=pl.UInt64, eager=True)
    table.put(pl.DataFrame({"key": keys, "time_ns": 1, "repeated": False}))
    assert len(table.rows) <= 400 and 7 in table.rows["key"]
