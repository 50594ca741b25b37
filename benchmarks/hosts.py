"""The host detectors on generated traffic: python -m benchmarks.hosts [PART ...] [--seed N].

The parts are detection, chance, speed and flood. Rates are for each second of CPU time.
"""

import argparse
import resource
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np

from oddflow.models.hosts.habits import HabitLearner
from oddflow.models.hosts.watch import HostWatch, warm_up
from oddflow.traffic.protocols import ICMP, ICMPV6, TCP, UDP
from tests.hosts.office import (
    DAY,
    HOUR,
    SERVER,
    as_from_a_file,
    as_on_a_tap,
    beats,
    between,
    evenly,
    flows,
    incidents,
    learn,
    office,
    spoofed,
    together,
    watch,
)

SEED = 2027  # the tests, and all tuning, use others
TRIALS = 10
BASELINES = {"24 h": (0, DAY), "1 h": (11 * HOUR, HOUR), "20 s": (11 * HOUR, 20)}
FLOOD_FLOWS, FLOOD_BATCH = 10_000_000, 10_000
CHANCE_PAIRS, CHANCE_FLOWS = 1_000_000, 20


def scan(ports, seconds):
    def make(rng, source, target, start):
        tried = 1 + rng.permutation(ports)
        return flows(evenly(ports, seconds, start), source, target, tried, TCP, tried % 500 == 22)

    return make


def sweep(hosts, seconds, port, proto=TCP, alive=0.1, network="10.0.7.0", step=1):
    def make(rng, source, _, start):
        if ":" in network:
            source = "2001:db8:1::", rng.integers(1 << 62)
        targets, answered = (network, rng.permutation(hosts) * step), rng.random(hosts) < alive
        return flows(evenly(hosts, seconds, start), source, targets, port, proto, answered)

    return make


def hammer(count, seconds, port):
    return lambda rng, source, target, start: flows(
        start + rng.uniform(0, seconds, count), source, target, port
    )


def flood(count, seconds):
    return lambda rng, _, target, start: spoofed(rng, evenly(count, seconds, start), target)


def beacon(count, period, jitter=0.0, missed=0.0, burst=1, on_grid=False):
    def make(rng, source, target, start):
        times = beats(rng, count, period, 0 if on_grid else jitter, start)
        times += on_grid * period * rng.uniform(-jitter, jitter, count)
        times = times[rng.random(count) >= missed].repeat(burst)
        return flows(times + (burst > 1) * rng.uniform(0, 2, len(times)), source, target, 443)

    return make


ATTACKS = {
    "10,000 ports in 10 s": scan(10_000, 10),
    "100 ports in 1 s": scan(100, 1),
    "60 ports in 1 h": scan(60, HOUR),
    "Port 445 of a /24 in 5 s": sweep(254, 5, 445),
    "Port 443 of a /24 in 1 h": sweep(254, HOUR, 443),
    "Ping of a /24, 80% alive": sweep(254, 5, 8, ICMP, 0.8),
    "Ping of 500 IPv6 hosts in 10 min": sweep(500, 600, 128, ICMPV6, network="2001:db8:7::"),
    "UDP to 200 scattered hosts in 10 min": sweep(200, 600, 5060, UDP, 0, "99.0.0.0", 70_001),
    "SSH guessing, 300 flows in 5 min": hammer(300, 300, 22),
    "Web flood, 20,000 flows in 1 min": hammer(20_000, 60, 443),
    "Spoofed flood, 20,000 flows in 10 s": flood(20_000, 10),
    "12 beats of 0.5 s": beacon(12, 0.5),
    "12 beats of 60 s": beacon(12, 60),
    "12 beats of 1 h": beacon(12, HOUR),
    "12 beats of 60 s, 10% jitter": beacon(12, 60, 0.1),
    "12 beats of 60 s, 30% jitter": beacon(12, 60, 0.3),
    "24 beats of 60 s, 30% jitter": beacon(24, 60, 0.3),
    "24 beats, each up to 30% off a 60 s grid": beacon(24, 60, 0.3, on_grid=True),
    "16 beats of 60 s, 20% missed": beacon(16, 60, 0.02, missed=0.2),
    "12 beats of 60 s, 4 flows each": beacon(12, 60, 0.02, burst=4),
}


def _trials(habits, day, rng):
    """For each attack, the score and count of each trial that was caught. The attacker is one of
    the office's desktops. Each attack of a run has another, and its target in another /24.
    """
    caught = {name: [] for name in ATTACKS}
    for _ in range(TRIALS):
        attacks = {
            name: make(
                rng, ("10.0.1.1", at), ("198.18.0.1", 256 * at), DAY + rng.uniform(9, 11) * HOUR
            )
            for at, (name, make) in enumerate(ATTACKS.items())
        }
        for mark, attack in enumerate(attacks.values(), 1):
            attack["flow_id"] = mark
        found = incidents(watch(habits, as_on_a_tap(together(day, *attacks.values()))))
        for mark, (name, attack) in enumerate(attacks.items(), 1):
            own = [
                reports
                for reports in found.values()
                if any(mark in one.examples["flow_id"] for one in reports)
            ]
            if own:
                best = max(own, key=lambda reports: reports[-1].score)
                caught[name].append((best[-1].score, sum(one.flows for one in best) / len(attack)))
    return caught


def detection(seed):
    rng = np.random.default_rng(seed)
    first = office(seed, 0)
    habits = {name: learn(between(first, at, at + span)) for name, (at, span) in BASELINES.items()}
    days = [office(seed, day) for day in range(1, 6)]
    print(f"{statistics.mean(map(len, days)):,.0f} flows a day\n")
    print("| Baseline | False incidents a day | Scoring 6 or more | Highest |\n|---|---|---|---|")
    for name, learned in habits.items():
        scores = [
            reports[-1].score
            for day in days
            for reports in incidents(watch(learned, as_from_a_file(day, rng))).values()
        ]
        rates = (sum(score >= level for score in scores) / len(days) for level in (0, 6))
        print("|", name, *(f"| {rate:.1f}" for rate in rates), f"| {max(scores, default=0):.1f} |")
    day, brief = (_trials(habits[name], days[0], rng) for name in ("24 h", "20 s"))
    print(f"\n| Attack | Caught of {TRIALS} | Score | Flows counted | Caught, 20 s baseline |")
    print("|---|---|---|---|---|")
    for name, caught in day.items():
        score, share = np.median(caught or [(0, 0)], axis=0)
        print(f"| {name} | {len(caught)} | {score:.1f} | {share:.0%} | {len(brief[name])} |")


def chance(seed):
    """Beacons among contacts that the baseline never saw, and whose timing is random."""
    rng, habits = np.random.default_rng(seed), learn(office(seed, 0, desktops=2))
    pairs = CHANCE_PAIRS // 20
    print(f"| Gaps | Beacons in {CHANCE_PAIRS:,} contacts | Highest score |\n|---|---|---|")
    for name, draw in {
        "Exponential": lambda shape: rng.exponential(120, shape),
        "Log-normal, sigma 1": lambda shape: rng.lognormal(4.3, 1, shape),
    }.items():
        watcher, found = HostWatch(habits), []
        for part in range(CHANCE_PAIRS // pairs):
            times = (draw((pairs, CHANCE_FLOWS)).cumsum(axis=1) + part * HOUR).ravel()
            pair = np.arange(pairs).repeat(CHANCE_FLOWS)
            made = flows(times, ("10.0.0.0", pair // 10), ("20.0.0.0", pair + part * pairs), 443)
            found += watch(watcher, together(made))
        highest = max((one.score for one in found), default=0)
        print(f"| {name} | {len(incidents(found))} | {highest:.1f} |")


def speed(seed):
    first, second = office(seed, 0), office(seed, 1)
    habits = learn(first)
    attack = scan(60_000, 1)(np.random.default_rng(seed), "10.0.1.1", SERVER, 0)
    print("| Work | Batch | Flows a second | Time a batch |\n|---|---|---|---|")
    for work, take, made, batch in (
        ("Learning the office", HabitLearner().add, first, 4096),
        ("Watching the office", HostWatch(habits).observe, second, 4096),
        ("Watching the office", HostWatch(habits).observe, second[:20_000], 1),
        ("Watching a scan", HostWatch(habits).observe, attack, 4096),
    ):
        start = time.process_time()
        for at in range(0, len(made), batch):
            take(made[at : at + batch])
        rate = len(made) / (time.process_time() - start)
        print(f"| {work} | {batch:,} | {rate:,.0f} | {1e6 * batch / rate:,.0f} µs |")


def _resident_mib():
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 2**20


FLOODS = {
    "Random sources": spoofed,
    "65,536 sources": lambda rng, times: spoofed(rng, times, sources=1 << 16),
    "One source, random targets": lambda rng, times: flows(
        times, "10.0.1.66", ("64.0.0.0", rng.integers(1 << 30, size=len(times))), 23, TCP, False
    ),
    "65,536 sources, random targets": lambda rng, times: spoofed(
        rng, times, ("128.0.0.0", rng.integers(1 << 30, size=len(times))), 1 << 16
    ),
}


def _flooded(seed, name, learning):
    """An hourly beacon has seven beats before the flood, and its eighth after it."""
    warm_up()
    rng, seconds, grown = np.random.default_rng(seed), 0.0, []
    slow = flows(evenly(8, 8 * HOUR, -6.5 * HOUR), "10.0.1.1", "198.18.0.1", 443)
    before = _resident_mib()
    taker = HabitLearner() if learning else HostWatch({})
    take = taker.add if learning else taker.observe
    take(slow[:7])
    for at in range(0, FLOOD_FLOWS, FLOOD_BATCH):
        made = FLOODS[name](rng, (at + np.arange(FLOOD_BATCH)) * 600 / FLOOD_FLOWS)
        start = time.process_time()
        take(made)
        seconds += time.process_time() - start
        grown.append(_resident_mib() - before)
    if learning:
        take(slow[7:])
        kept = not watch(taker.habits(), slow)
    else:
        kept = any(one.detector == "beacon" for one in watch(taker, slow[7:]))
    return FLOOD_FLOWS / seconds, grown[len(grown) // 2], grown[-1], kept


def floods(seed):
    print(f"| Flood of {FLOOD_FLOWS:,} flows | While | Flows a second ", end="")
    print("| MiB halfway | MiB at the end | Slow beacon kept |\n|---|---|---|---|---|---|")
    for name in FLOODS:
        for learning in (False, True):
            with ProcessPoolExecutor(1, get_context("spawn")) as process:
                rate, half, end, kept = process.submit(_flooded, seed, name, learning).result()
            print(
                f"| {name} | {'learning' if learning else 'watching'} | {rate:,.0f} "
                f"| {half:.0f} | {end:.0f} | {'yes' if kept else 'no'} |",
                flush=True,
            )


PARTS = {"detection": detection, "chance": chance, "speed": speed, "flood": floods}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART")
    parser.add_argument("--seed", type=int, default=SEED)
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"no such part: {', '.join(sorted(unknown))}")
    warm_up()
    for part in options.parts or PARTS:
        PARTS[part](options.seed)
        print()


if __name__ == "__main__":
    main()
