"""The alert desk on one core: python -m benchmarks.alerts [--days N] [--incidents N].

It times floods, normal traffic and searches of a full history, on made-up findings. With --days,
it counts the alerts of that many days of false alarms instead, on a made-up clock.
"""

import argparse
import resource
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from oddflow.service.monitor.alerts.history import MOST_INCIDENTS
from oddflow.service.monitor.alerts.search import Search
from oddflow.traffic.heads import PROVISIONAL, REVISED
from tests.alerts.scenes import START, Scene, Scored, false_alarms, findings_of, hosts

BATCH = 4096
FLOOD_BATCHES = 256
DAY = 86_400
SEARCHES = [
    {},
    {"order": "severity"},
    {"alerted": True},
    {"offset": 100_000},
    {"ip": "10.1.0.77"},
    {"ip": "10.0.0.0/8"},
    {"port": 22},
    {"q": "198.18.3.4 ttl"},
]
RANDOM = np.random.default_rng(0)


@contextmanager
def new_scene() -> Iterator[tuple[Scene, Path]]:
    with tempfile.TemporaryDirectory() as folder, Scene(Path(folder)) as scene:
        yield scene, Path(folder)


def spoofed() -> np.ndarray:
    return RANDOM.integers(1 << 24, 223 << 24, BATCH)


def normal(scene: Scene) -> Scored:
    """Every flow comes at both stages, and one in a thousand is odd."""
    flows = scene.flows(n=BATCH // 2 - 2, score=1) + false_alarms(RANDOM, scene.now, 2)
    return flows.again(stage=PROVISIONAL) + flows.again(stage=REVISED)


TRAFFIC: dict[str, Callable[[Scene], Scored]] = {
    "Normal traffic, 0.1% odd": normal,
    "A flood from spoofed sources": lambda scene: scene.probes(src=spoofed()),
    "A scan of random hosts and ports": lambda scene: scene.probes(
        dest=spoofed(), port=spoofed() % 65536
    ),
    "Every flow odd, none related": lambda scene: scene.flows(src=spoofed(), dest=spoofed()),
}


def throughput() -> None:
    print(
        "| Traffic | Results a second | Incidents | Alerts | Peak memory |\n|---|---|---|---|---|"
    )
    for name, make in TRAFFIC.items():
        with new_scene() as (scene, _):
            seconds = 0.0
            for _ in range(FLOOD_BATCHES):
                findings = findings_of(make(scene))
                started = time.process_time()
                scene.desk.observe(findings, [])
                scene.wait(0.02)
                seconds += time.process_time() - started
            scene.wait()
            incidents = scene.desk.search(Search(limit=0))["total"]
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
        rate = BATCH * FLOOD_BATCHES / seconds
        print(f"| {name} | {rate:,.0f} | {incidents:,} | {len(scene.sent)} | {peak} MiB |")


def searches(incidents: int) -> None:
    with new_scene() as (scene, folder):
        started = time.process_time()
        for _ in range(incidents // 1000):
            sources = RANDOM.permutation(hosts("10.1.0.0", 20_000))[:1000]
            servers = RANDOM.choice(hosts("198.18.0.0", 5000), 1000)
            scene.see(scene.flows(src=sources, dest=servers, score=RANDOM.uniform(3.1, 6, 1000)))
            scene.wait()
            scene.wait(4000)
        rate = incidents / (time.process_time() - started)
        size = sum(file.stat().st_size for file in folder.iterdir()) >> 20
        print(f"\n{incidents:,} incidents, {rate:,.0f} a second, in {size} MiB")
        print("\n| Search | Matches | Time |\n|---|---|---|")
        for query in SEARCHES:
            seconds = []
            for _ in range(5):
                started = time.process_time()
                total = scene.desk.search(Search(**query))["total"]
                seconds.append(time.process_time() - started)
            print(f"| {query} | {total:,} | {1000 * statistics.median(seconds):.0f} ms |")


def budget(days: int) -> None:
    print("| Flows a second | Heavy tail | First hour | Each day |\n|---|---|---|---|")
    for flows_a_second in (1, 30, 1000):
        for heavy_share in (0, 0.15):
            with new_scene() as (scene, _):
                times, step = [], 10 if flows_a_second > 100 else 60
                while scene.now < START + days * DAY:
                    if number := RANDOM.poisson(flows_a_second * 0.001 * step):
                        scene.see(false_alarms(RANDOM, scene.now, number, heavy_share))
                    times += [scene.now - START] * (len(scene.sent) - len(times))
                    scene.wait(step)
            daily = np.bincount(np.array(times, int) // DAY, minlength=days)[:days].tolist()
            first = sum(at < 3600 for at in times)
            print(f"| {flows_a_second} | {heavy_share:.0%} | {first} | {daily} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--days", type=int)
    parser.add_argument("--incidents", type=int, default=MOST_INCIDENTS)
    arguments = parser.parse_args()
    if arguments.days:
        budget(arguments.days)
    else:
        throughput()
        searches(arguments.incidents)
