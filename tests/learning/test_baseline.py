"""The sample of the tap, and its files."""

import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors import numpy as safetensors

from oddflow.addresses import HomeNet
from oddflow.behaviour.baseline import to_arrays
from oddflow.models.encoding.grid import SNAP_BYTES
from oddflow.service.bus.memory import MemoryBus
from oddflow.service.metrics import Metrics
from oddflow.service.monitor.learning.baseline import TOTALS, BaselineStore
from oddflow.service.monitor.learning.learner import remaining
from oddflow.service.monitor.learning.options import LearningOptions
from oddflow.service.monitor.learning.sampling import MAX_SLOTS, RollingSample
from oddflow.service.monitor.learning.status import learning_summary
from oddflow.settings import SettingsError
from oddflow.traffic.heads import Heads
from oddflow.traffic.storage import heads_to_arrays
from tests.conftest import ROOT
from tests.learning.tap import DAY, HOUR, MINUTE, damage, flows_at, judged, recorded, seconds_of
from tests.packets import connection, heads_of

LIMITS = (5000, 1000)


def feed(baseline, heads, anomalous=0):
    baseline.add(judged(heads, anomalous, baseline.share))
    baseline.expire()


def test_every_flow_of_a_day_has_the_same_chance():
    baseline = RollingSample(DAY, limits=LIMITS)
    for hour in range(24):
        busy = 8 <= hour < 18
        flows = 6000 if busy else 1000
        # Flagged flows always bring their packets, which must not raise their chance.
        odd = np.arange(flows) % 10 == 0
        feed(baseline, flows_at(hour * HOUR, HOUR, flows, dest_port=odd), odd)
        assert sum(slot.held for slot in baseline.slots.values()) < 2 * LIMITS[0]
    sample = baseline.heads()
    hours = seconds_of(sample) / HOUR
    assert (baseline.flows_seen, baseline.seconds) == (74_000, pytest.approx(DAY, abs=5))
    assert len(sample) == pytest.approx(LIMITS[0], rel=0.1)
    assert (np.diff(hours) >= 0).all()
    assert ((hours >= 8) & (hours < 18)).mean() == pytest.approx(60 / 74, abs=0.03)
    assert sample.flows["dest_port"].mean() == pytest.approx(0.1, abs=0.02)
    assert baseline.share < 0.2


def test_flagged_flows_are_not_favoured_when_workers_have_lost_the_share():
    baseline = RollingSample(DAY)
    odd = np.arange(20_000) % 10 == 0
    baseline.add(judged(flows_at(0, 1, 20_000, dest_port=odd), odd, share=0))
    assert baseline.heads().flows["dest_port"].mean() == pytest.approx(0.1, abs=0.05)


@pytest.mark.parametrize("hour_of_flood", [0, 1, 23])
def test_a_flood_does_not_push_out_the_day(hour_of_flood):
    baseline = RollingSample(DAY, limits=LIMITS)
    for hour in range(24):
        if hour == hour_of_flood:
            feed(baseline, flows_at(hour * HOUR, 10 * MINUTE, 200_000, dest_port=1))
        feed(baseline, flows_at(hour * HOUR, HOUR, 500))
    sample = baseline.heads()
    normal = sample.where(sample.flows["dest_port"] == 0)
    assert len(normal) > 0.95 * len(sample)
    assert np.bincount((seconds_of(normal) // HOUR).astype(int)).min() > 130


def test_a_flow_that_comes_twice_is_in_the_sample_once():
    baseline, heads = RollingSample(DAY), flows_at(0, 10, 100)
    for _ in range(2):
        baseline.add(judged(heads))
    assert len(baseline.heads()) == 100


def test_windows_have_a_share_of_their_own():
    baseline = RollingSample(DAY, limits=LIMITS)
    feed(baseline, flows_at(0, 100, 300))
    feed(baseline, flows_at(0, 100, 20_000, flow_id=7, window=np.arange(1, 20_001)))
    windows = baseline.heads().flows["window"]
    assert (baseline.flows_seen, (windows == 0).sum()) == (300, 300)
    assert 0.9 * LIMITS[1] < (windows > 0).sum() <= LIMITS[1]


def test_only_the_time_in_which_the_tap_delivered_counts():
    baseline = RollingSample(DAY)
    for start in (0, 5 * HOUR, -300 * DAY):  # an outage, and then older captures
        feed(baseline, flows_at(start, HOUR, 3600))
    feed(baseline, flows_at(3000 * DAY, 1, 1))  # one wild timestamp
    feed(baseline, flows_at(6 * HOUR, HOUR, 3600))
    assert baseline.seconds == pytest.approx(4 * HOUR, abs=5)


def test_the_baseline_rolls_on_but_keeps_enough_of_a_quiet_network():
    busy, quiet = RollingSample(HOUR), RollingSample(HOUR)
    for hour in range(3):
        feed(busy, flows_at(hour * HOUR, HOUR, 12_000))
        feed(quiet, flows_at(hour * HOUR, HOUR, 1000))
    assert seconds_of(busy.heads()).min() == pytest.approx(2 * HOUR, abs=MINUTE)
    assert len(quiet.heads()) == 3000


def test_a_scan_does_not_push_out_the_past_of_a_quiet_network():
    baseline = RollingSample(HOUR)
    for hour in range(3):
        feed(baseline, flows_at(hour * HOUR, HOUR, 1000))
    feed(baseline, flows_at(3 * HOUR, 5, 20_000, dest_port=1))
    assert (baseline.heads().flows["dest_port"] == 0).sum() == 3000


def test_scattered_times_fill_no_more_than_the_slots():
    baseline = RollingSample(300 * DAY)
    feed(baseline, flows_at(0, 2 * (MAX_SLOTS + 50) * DAY, MAX_SLOTS + 50))
    assert len(baseline.slots) == MAX_SLOTS and baseline.full


def test_packets_are_kept_only_as_far_as_training_reads():
    heads = flows_at(0, 1, 1)
    heads.packets["stored"][0, 0] = 1600
    data = np.arange(1600).astype(np.uint8)
    baseline = RollingSample(DAY)
    baseline.add(judged(Heads(heads.flows, heads.packets, data)))
    assert baseline.heads().data.tolist() == data[:SNAP_BYTES].tolist()


@pytest.mark.parametrize(
    ("options", "flows", "progress"),
    [
        ({}, 1000, 1 / 24),
        ({"learn_time": "2h"}, 1000, 0.5),
        ({"learn_flows": 100_000}, 1000, 0.01),
        ({"learn_flows": 1250, "learn_time": "2h"}, 1000, 0.8),
        ({"learn_flows": 9000, "learn_time": "30m"}, 1000, 1),
        ({"learn_flows": 300}, 300, 1),
        ({"learn_time": "30m"}, 400, 0.8),
    ],
)
def test_learning_ends_at_the_first_target_but_not_with_too_few(tmp_path, options, flows, progress):
    store = opened(tmp_path, **options)
    store.add_scores(judged(flows_at(0, HOUR, flows)))
    extent, options = store.extent(), LearningOptions(**options)
    reached, summary = learning_summary(extent, options)
    assert reached == pytest.approx(progress, rel=0.01)
    assert remaining(extent, options).open == (progress < 1)
    assert ("too few" in summary) == (remaining(extent, options).flows == 100) == (flows == 400)


def test_a_bad_length_of_time_names_its_option():
    with pytest.raises(SettingsError, match="--retrain-every: '7' is not"):
        LearningOptions(retrain_every="7")


def opened(folder, **options):
    return BaselineStore(folder, LearningOptions(**options), HomeNet(), Metrics(MemoryBus()))


@pytest.fixture
def saved(tmp_path):
    store = opened(tmp_path)
    store.add_scores(judged(flows_at(0, HOUR, 1200, vlan=(3, 4)), np.arange(1200) < 9))
    store.add_scores(judged(flows_at(0, HOUR, 50, window=1)))
    store.add_records(recorded(0, "10.0.0.1"))
    store.save()
    return store


@pytest.mark.parametrize("span", ["24h", "2h", "7d"])
def test_all_of_it_survives_a_restart_even_with_another_span(saved, tmp_path, span):
    opened(tmp_path, learn_time=span).save()
    again = opened(tmp_path, learn_time=span)
    (old, seen, observed), (new, seen_again, observed_again) = saved.draw(), again.draw()
    np.testing.assert_equal(heads_to_arrays(new), heads_to_arrays(old))
    np.testing.assert_equal(to_arrays(observed_again), to_arrays(observed))
    assert clients_in(again) == {"10.0.0.1"}
    assert seen == seen_again == 1200
    extent, drift = again.extent(), again.drift(("first", 0.001))
    assert (drift.flows, drift.flagged) == (1250, 9)
    assert extent.seconds == pytest.approx(HOUR, rel=0.02)


def test_a_batch_that_comes_again_after_a_restart_counts_once(tmp_path):
    scores, records = judged(flows_at(0, HOUR, 100)), recorded(0, "10.0.0.1")
    drawn = []
    for _ in range(2):
        store = opened(tmp_path)
        store.add_scores(scores)
        store.add_records(records)
        store.save()
        drawn.append(store.draw())
    assert drawn[1][1] == 100
    np.testing.assert_equal(*(to_arrays(observed) for *_, observed in drawn))


def clients_in(store):
    return set(store.draw()[2].contacts["src_ip"])


def roll_on(store, start, seconds, client):
    store.add_scores(judged(flows_at(start, seconds, 12_000)))
    store.add_records(recorded(start + seconds, client))
    store.expire()


def test_the_profiles_roll_on_with_the_sample(saved):
    roll_on(saved, HOUR, 22 * HOUR, "10.0.0.2")
    assert clients_in(saved) == {"10.0.0.1", "10.0.0.2"}
    roll_on(saved, 23 * HOUR, 6 * HOUR, "10.0.0.3")
    assert clients_in(saved) == {"10.0.0.2", "10.0.0.3"}


def test_the_habits_of_version_1_last_as_long_as_its_sample(tmp_path):
    shutil.copytree(ROOT / "tests/formats/1/state/baseline", folder := tmp_path / "baseline")
    store = opened(folder)
    known, start = clients_in(store), seconds_of(store.draw()[0]).max()
    roll_on(store, start, DAY - store.extent().seconds / 2, "10.9.9.1")
    store.save()
    store = opened(folder)
    assert known and clients_in(store) == {*known, "10.9.9.1"}
    roll_on(store, start + DAY, 2 * HOUR, "10.9.9.2")
    assert clients_in(store) == {"10.9.9.1", "10.9.9.2"}


def test_a_password_that_version_1_stored_is_masked_at_the_first_save(tmp_path, monkeypatch):
    def stored():
        return b"".join(path.read_bytes() for path in tmp_path.iterdir())

    with monkeypatch.context() as patch:
        patch.setattr(f"{RollingSample.__module__}.mask_credentials", lambda heads: heads)
        login = heads_of(connection(dest_port=21, data=[b"PASS hunter22\r\n"]))
        (store := opened(tmp_path)).add_scores(judged(login))
        store.save()
    assert b"hunter22" in stored()
    opened(tmp_path).save()
    assert b"hunter22" not in stored() and opened(tmp_path).extent().flows_held == 1


def test_a_save_writes_only_what_is_new_and_deletes_what_is_old(saved, tmp_path):
    def files():
        return {(path.name, path.stat().st_ino) for path in tmp_path.glob("slot-*")}

    before = files()
    saved.add_scores(judged(flows_at(HOUR - 1, 1, 5)))
    saved.save()
    assert (len(before), len(files() - before)) == (12, 1)
    saved.add_scores(judged(flows_at(2 * DAY, DAY + HOUR, 12_000)))
    saved.expire()
    saved.save()
    assert len(files()) <= 290 and not files() & before


def test_a_long_run_saves_its_slots_each_minute_and_its_profiles_seldom(tmp_path, monkeypatch):
    clock, written = SimpleNamespace(monotonic=lambda: 0), []
    module = "oddflow.service.monitor.learning.baseline"
    monkeypatch.setattr(f"{module}.time", clock)
    monkeypatch.setattr(f"{module}.write_arrays", lambda path, *_: written.append(path.name))
    store = opened(tmp_path)
    for second in range(0, HOUR, 10):
        clock.monotonic = lambda now=DAY + second: now
        store.add_scores(judged(flows_at(0, 1, 1)))
        store.save_if_due()
    assert (written.count(TOTALS), len(written)) == (4, 4 + 2 * 60)  # a slot, and its batches
    store.save(totals=False)
    store.save()  # as the service stops
    assert written.count(TOTALS) == 5


def test_a_damaged_file_costs_only_its_own_flows(saved, tmp_path):
    first, second, *_ = tmp_path.glob("slot-*")
    damage(first)
    second.write_bytes(b"")
    assert opened(tmp_path).extent().flows_seen == 1000


def test_a_file_from_a_newer_release_is_named(saved, tmp_path):
    path = next(tmp_path.glob("slot-*"))
    safetensors.save_file(safetensors.load_file(path) | {"format_version": np.array([99])}, path)
    with pytest.raises(SettingsError, match="newer oddflow"):
        opened(tmp_path)
