import numpy as np
import pytest

from oddflow.models.hosts.watch import HostWatch
from oddflow.traffic.protocols import TCP, UDP
from tests.hosts.office import (
    DAY,
    HOUR,
    RESOLVER,
    beats,
    between,
    evenly,
    flows,
    incidents,
    learn,
    together,
    watch,
)

MORNING = DAY + 9 * HOUR
DESKTOP, LAPTOP, STRANGE = "10.0.1.3", "10.0.1.200", "198.18.0.7"


def regular(dest, port, period=60, count=12, proto=TCP, source=DESKTOP, start=MORNING):
    return flows(evenly(count, count * period, start), source, dest, port, proto)


def score(habits, made):
    return max((one.score for one in watch(habits, made)), default=0)


@pytest.mark.parametrize("period", [0.5, 60, HOUR])
def test_a_dozen_clean_beats_from_a_host_that_browses(habits, today, period):
    found = watch(habits, together(today, regular(STRANGE, 443, period)))
    assert list(incidents(found)) == [("beacon", DESKTOP, STRANGE, TCP, 443)]
    assert sum(one.flows for one in found) == 12
    assert 6 <= found[-1].score <= 7


def test_a_beacon_is_told_at_its_eighth_beat_and_is_never_blatant(habits):
    made, watcher = regular(STRANGE, 443, count=500), HostWatch(habits)
    assert watcher.observe(made[:7]) == []
    (first,) = watcher.observe(made[7:8])
    assert first.text == (
        f"contacted {STRANGE} on TCP port 443 every 60 s, to within 1%: 8 flows in 7 min; "
        "nobody used that service in the baseline"
    )
    assert first.score < score(watcher, made[8:]) < 10


@pytest.mark.parametrize(
    ("count", "jitter", "missed", "burst"),
    [(12, 0.1, 0, 1), (18, 0.3, 0, 1), (18, 0.02, 0.25, 1), (12, 0.02, 0, 3), (16, 0.02, 0, 6)],
)
def test_untidy_beacons(habits, rng, count, jitter, missed, burst):
    caught = 0
    for _ in range(20):
        times = beats(rng, count, 60, jitter, MORNING)[rng.random(count) >= missed].repeat(burst)
        made = together(flows(times + rng.uniform(0, 2, len(times)), DESKTOP, STRANGE, 443))
        found = watch(habits, made)
        caught += bool(found)
        assert all(45 < int(one.text.split("every ")[1].split()[0]) < 75 for one in found)
    assert caught >= 19


def test_the_order_of_beats_and_a_wild_time_do_not_matter(habits, rng):
    made = regular(STRANGE, 443, count=13)
    made["start_ns"][12] = 2**62
    for _ in range(10):
        assert 6 <= score(habits, rng.permutation(made)) <= 7


def test_a_rhythm_that_begins_after_random_flows_or_a_night(habits, rng):
    earlier = flows(DAY - rng.uniform(0, HOUR, 100), DESKTOP, STRANGE, 443)
    assert score(habits, together(earlier, regular(STRANGE, 443))) >= 6


@pytest.mark.parametrize(("mean_gap", "burst"), [(0.3, 1), (2, 1), (100, 1), (100, 4)])
def test_random_flows_are_no_beacons(rng, mean_gap, burst):
    pairs, count = 3000, 50
    times = rng.exponential(mean_gap, (pairs, count)).cumsum(axis=1).repeat(burst)
    times += rng.exponential(0.5, len(times))
    pair = np.arange(pairs).repeat(count * burst)
    made = together(flows(times, ("10.0.0.0", pair), ("20.0.0.0", pair * 256), 443))
    assert score({}, made) < 4


@pytest.mark.parametrize(
    "made",
    [
        regular("129.9.9.9", 123, 64, proto=UDP),
        regular("52.2.2.2", 993, 20, source=LAPTOP),
        regular(RESOLVER, 53, 30, proto=UDP, source=LAPTOP),
        regular("52.1.1.253", 443, 120),
        regular("52.3.3.3", 443, 4 * HOUR, source=LAPTOP),
        regular("10.0.77.1", 161, 300, proto=UDP, source="10.0.0.4"),
        regular("239.255.255.250", 1900, proto=UDP),
        regular("ff02::fb", 5353, proto=UDP, source="fe80::1"),
    ],
    ids=["pool", "mail", "resolver", "moved", "too slow to prove", "device", "SSDP", "mDNS"],
)
def test_ordinary_polling_is_quiet(habits, made):
    assert watch(habits, made) == []


def test_what_only_resembles_ordinary_polling_is_not(habits):
    assert score(habits, regular("52.1.1.253", 443, 30)) >= 6
    assert score(habits, regular(STRANGE, 53, proto=UDP)) >= 6
    assert score(habits, regular("52.2.2.2", 4444)) >= 6


def test_a_service_that_was_used_at_random_scores_less(rng):
    baseline = flows(rng.uniform(0, HOUR, 30), LAPTOP, STRANGE, 443)
    assert 4 <= score(learn(together(baseline)), regular(STRANGE, 443)) <= 5
    assert score(learn(baseline[:1]), regular(STRANGE, 443)) == 0


def test_a_baseline_of_seconds_gives_no_storm_and_still_shows_a_beacon(yesterday, today):
    brief = learn(between(yesterday, 11 * HOUR, 11 * HOUR + 20))
    assert len(incidents(watch(brief, today))) <= 15
    assert score(brief, regular(STRANGE, 443, 1)) >= 6
    assert 5 <= score(brief, regular(STRANGE, 443, 60)) < 6


def test_many_bots_are_no_custom_that_the_baseline_could_have_seen(habits, yesterday):
    bots = together(*(regular(STRANGE, 443, 5, source=("10.0.1.1", at)) for at in range(8)))
    assert len(incidents(watch(habits, bots))) == 8
    assert score(learn(between(yesterday, 11 * HOUR, 11 * HOUR + 20)), bots) >= 6
