"""Learning, saving, and what a flood may cost."""

import numpy as np
import pytest
from safetensors import numpy as safetensors

from oddflow.errors import ModelError
from oddflow.models.hosts import counting, notes, state
from oddflow.models.hosts.habits import HabitLearner
from oddflow.models.hosts.watch import HostWatch, warm_up
from oddflow.traffic.protocols import TCP
from tests.hosts.office import (
    DAY,
    HOUR,
    SERVER,
    as_on_a_tap,
    evenly,
    flows,
    learn,
    spoofed,
    together,
    watch,
)

INTRUDER = "10.0.1.3"


def sweep(source, start):
    return flows(evenly(200, 5, start), source, ("10.0.7.0", np.arange(200)), 445, TCP, False)


def beacon(source, start):
    return flows(evenly(20, 1200, start), source, "198.18.0.7", 443)


def detectors(habits, *made):
    return {one.detector for one in watch(habits, together(*made))}


def test_habits_repeat_whatever_the_batches(yesterday):
    arriving, learner = as_on_a_tap(yesterday), HabitLearner()
    for part in np.array_split(arriving, 37):
        learner.add(part)
    assert safetensors.save(learner.habits()) == safetensors.save(learn(arriving))


def test_learning_goes_on_after_a_restart(yesterday, today):
    learner = HabitLearner()
    for part in np.array_split(yesterday, 3):
        before = safetensors.save(learner.habits())
        learner = HabitLearner(safetensors.load(safetensors.save(learner.save())))
        assert safetensors.save(learner.habits()) == before
        learner.add(part)
    assert watch(safetensors.load(safetensors.save(learner.habits())), today) == []


def test_the_baseline_is_as_long_as_its_traffic():
    made = flows([*evenly(100, 20), 5 * DAY, -900 * DAY], INTRUDER, SERVER, 80)
    assert learn(made)["seconds"] == [20]


def test_an_attack_in_the_baseline_excuses_only_its_source(yesterday):
    habits = learn(together(yesterday, sweep(INTRUDER, HOUR), sweep("10.0.1.4", HOUR)))
    assert detectors(habits, sweep(INTRUDER, DAY)) == set()
    assert watch(habits, sweep("10.0.1.5", DAY))[-1].score > 7


@pytest.mark.parametrize("source", [INTRUDER, "2001:db8::"])
def test_a_distrusted_host_keeps_its_former_habits(yesterday, source):
    attacks = [sweep(source, HOUR), beacon(source, HOUR)]
    if ":" in source:
        for attack in attacks:
            attack["ip_version"] = 6
    learner = HabitLearner()
    learner.add(together(yesterday, *attacks))
    assert detectors(learner.habits(), *attacks) == set()
    assert detectors(learner.habits([source]), *attacks) == {"fan_out", "beacon"}
    before = learn(together(yesterday, attacks[0]))
    assert detectors(learner.habits([source], before), *attacks) == {"beacon"}


def test_new_hosts_may_do_what_their_peers_do(rng):
    def busy(source, start):
        return flows(start + rng.uniform(0, 60, 100), source, SERVER, 5432)

    habits = learn(together(*(busy(("10.0.2.0", at), 0) for at in range(4))))
    assert detectors({}, busy(INTRUDER, DAY)) == {"rate"}
    assert detectors(habits, busy(INTRUDER, DAY)) == set()


def test_a_privacy_address_inherits_from_its_network(rng):
    def busy(source, start):
        return flows(start + rng.uniform(0, 60, 100), source, "2001:db8::5", 22)

    habits = learn(busy("2001:db8:1:0:8a3c:11d2:7e90:44b1", 0))
    assert detectors(habits, busy("2001:db8:1:0:51f0:9c2e:1a7:d3c8", DAY)) == set()
    assert detectors(habits, busy("2001:db8:2:0:51f0:9c2e:1a7:d3c8", DAY)) == {"rate"}


def test_a_learner_that_saw_nothing_gives_the_floors():
    habits = HabitLearner(HabitLearner().save()).habits()
    assert detectors(habits, sweep(INTRUDER, 0)) == {"fan_out"}


@pytest.mark.parametrize("reader", [HostWatch, HabitLearner])
def test_newer_and_damaged_habits_are_refused(reader):
    good = HabitLearner().save() | HabitLearner().habits()
    with pytest.raises(ModelError, match="newer"):
        reader(good | {"format": good["format"] + 1})
    with pytest.raises(ModelError, match="damaged"):
        reader(good | {"notes": np.zeros((3, 5), np.uint8)})


def test_warming_up_leaves_nothing_to_compile(habits, today):
    warm_up()
    HabitLearner(HabitLearner().save()).add(today[:100])
    read_only = today[:200:2]
    read_only.flags.writeable = False
    watch(habits, read_only)
    assert [len(kernel.signatures) for kernel in (counting.count, notes.load)] == [1, 1]


def shrunk(taker, cap):
    """With caps that a short flood overruns many times."""
    for name in ("strangers", "hosts", "contacts", "tallies", "rhythms", "notes"):
        taker._state[f"{name}_table"]["cap"] = cap
    return taker


@pytest.mark.parametrize("kind", ["spoofed", "pool", "sweep"])
def test_a_flood_stays_in_the_caps_and_pushes_out_no_slow_beacon(rng, kind):
    times, cap = evenly(400_000, 60), 1 << 14
    if kind == "sweep":
        targets = "64.0.0.0", rng.integers(1 << 30, size=len(times))
        flood = flows(times, "10.0.1.66", targets, 23, TCP, False)
    else:
        flood = spoofed(rng, times, sources=30_000 if kind == "pool" else 1 << 30)
    slow = flows(evenly(8, 8 * HOUR, -1.5 * HOUR), INTRUDER, "198.18.0.7", 443)
    made = together(slow, flood)
    watcher, learner = shrunk(HostWatch({}), cap), shrunk(HabitLearner(), cap)
    assert [one.flows for one in watch(watcher, made) if one.detector == "beacon"] == [8]
    learner.add(made)
    faster = flows(evenly(12, 12), INTRUDER, "198.18.0.7", 443)
    assert watch(learner.habits(), faster) == []
    for taker in (watcher, learner):
        used = [len(state.rows(taker._state, name)) for name in ("strangers", "contacts")]
        assert 0.99 * cap < max(used) <= cap
